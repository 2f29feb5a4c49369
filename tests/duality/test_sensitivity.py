"""Slopes and ranges, compared with another solver's optimal values for the perturbed model."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MAY_BE_UNCERTIFIED, MODELS, C, maximize, minimize
from pytest import approx
from scipy.optimize import linprog

import cvxcases as cc
from cvxcases import sensitivity, shadow_prices, solve
from cvxcases._utils import limits

TIGHT_OPTIONS = {"solver": "CLARABEL", "tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-12}


def build_dispatch_problem(demand=150.0):
    power = cp.Variable(3, bounds=[0, np.array([100, 50, 200])], name="power")
    return minimize([20, 35, 80] @ power, (cp.sum(power) == demand).set_label("demand"))


def generate_degenerate_lp(seed):
    """Return the data of `min c'x` with `Ax <= b`, `Ex = e` and `x >= lower`, and `E` separately.

    The data is small integers, with more binding rows than variables, and with ties among the costs.
    """
    rng = np.random.default_rng(seed)
    A, E, x = rng.integers(-2, 3, (7, 4)), rng.integers(-1, 2, (1, 4)), rng.integers(0, 3, 4)
    is_binding = rng.random(7) < 0.6
    c = -(is_binding * rng.integers(0, 2, 7)) @ A + (x == 0) * rng.integers(0, 2, 4) + E[0]
    data = {"b": A @ x + ~is_binding * rng.integers(1, 4, 7), "e": E @ x, "c": c, "lower": np.zeros(4), "A": A}
    return {name: value.astype(float) for name, value in data.items()}, E


def compute_lp_minimum(data, E):
    bounds = [(lower, None) for lower in data["lower"]]
    result = linprog(data["c"], data["A"], data["b"], E, data["e"], bounds, options={"presolve": False})
    return {0: result.fun, 2: np.inf, 3: -np.inf}[result.status]


def flatten_arrays(value):
    """Return a number, an array or a list of arrays as one vector."""
    return np.hstack([*map(np.ravel, value)]) if isinstance(value, list) else np.ravel(value)


@pytest.mark.parametrize("seed", [*range(12), 203])
def test_slopes_and_ranges_of_degenerate_lp_match_linprog(seed):
    data, E = generate_degenerate_lp(seed)
    sense, rng = (-1) ** seed, np.random.default_rng(seed)
    is_rescaled = seed % 3 == 2
    row_scales = 10.0 ** rng.integers(-4, 5, 7) if is_rescaled else np.ones(7)
    column_scales = 10.0 ** rng.integers(-4, 5, 4) if is_rescaled else np.ones(4)
    x, c = cp.Variable(4, nonneg=True), cp.Parameter(4, value=data["c"] * column_scales)
    inequality = (row_scales[:, None] * data["A"] * column_scales) @ x <= row_scales * data["b"]
    equation = (E * column_scales) @ x == data["e"]
    problem = (minimize if sense > 0 else maximize)(sense * (c @ x), inequality, equation)
    assert solve(problem).ok
    report, base_value = sensitivity(problem), compute_lp_minimum(data, E)
    assert shadow_prices(problem)[inequality] == approx(report[inequality].up)

    def compute_value_change(name, index, step):
        perturbed = data[name].copy()
        perturbed[index] += step
        return compute_lp_minimum(data | {name: perturbed}, E) - base_value

    targets = {
        "b": (inequality, row_scales),
        "e": (equation, np.ones(1)),
        "c": (c, column_scales),
        "lower": (x, 1 / column_scales),
    }
    for name, (key, units) in targets.items():
        item = report[key]
        for k, unit in enumerate(units):
            for sign, slope, slope_range in ((1, item.up[k], item.increase[k]), (-1, item.down[k], item.decrease[k])):
                rate, max_step = sense * sign * slope * unit, slope_range / unit
                assert (max_step == 0) == np.isinf(rate)
                step = 1e-3 if np.isinf(rate) else min(max_step, 1e3)
                assert compute_value_change(name, k, sign * step) == approx(rate * step, abs=1e-7), (name, k, sign)
                if not np.isinf(rate) and max_step < np.inf:  # the slope is not valid beyond its range
                    step = max_step + 0.1
                    assert compute_value_change(name, k, sign * step) != approx(rate * step, abs=1e-7), (name, k, sign)


@pytest.mark.parametrize("seed", range(4))
def test_slopes_in_matrix_of_degenerate_lp_match_secants(seed):
    data, E = generate_degenerate_lp(seed)
    x, A = cp.Variable(4, nonneg=True), cp.Parameter((7, 4), value=data["A"])
    solve(problem := minimize(data["c"] @ x, A @ x <= data["b"], E @ x == data["e"]))
    item, base_value = sensitivity(problem)[A], compute_lp_minimum(data, E)
    assert np.isnan(item.increase).all()
    for index in np.ndindex(A.shape):
        for step, slope in ((1e-5, item.up[index]), (-1e-5, item.down[index])):
            perturbed = data["A"].copy()
            perturbed[index] += step
            secant = (compute_lp_minimum(data | {"A": perturbed}, E) - base_value) / step
            if abs(secant) > 1e3:  # the optimal value is discontinuous
                assert not np.isfinite(slope), (index, step)
            else:
                assert slope == approx(secant, abs=1e-2), (index, step)


NONLINEAR_TERMS = {
    "quadratic": lambda x: cp.sum_squares(x) / 10,
    "norm": lambda x: cp.norm(x + 1),
    "exponential": lambda x: cp.log_sum_exp(x),
    "power": lambda x: cp.sum(cp.power(x + 5, 1.5, approx=False)) / 10,
    "semidefinite": lambda x: cp.lambda_max(cp.diag(x) + np.ones((4, 4))),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("term_name", NONLINEAR_TERMS)
def test_slopes_of_degenerate_nonlinear_model_match_secants(term_name, seed):
    data, E = generate_degenerate_lp(seed)
    x, b, c = cp.Variable(4, nonneg=True), cp.Parameter(7, value=data["b"]), cp.Parameter(4, value=data["c"])
    inequality = data["A"] @ x <= b
    problem = minimize(c @ x + NONLINEAR_TERMS[term_name](x), inequality, E @ x == data["e"])
    options = {"solver": "SCS", "eps": 1e-10} if term_name == "exponential" else TIGHT_OPTIONS
    base_value = problem.solve(**options)
    report = sensitivity(problem)
    assert report[inequality].up == approx(report[b].up, abs=1e-6)
    for parameter, values in ((b, data["b"]), (c, data["c"])):
        for k in range(values.size):
            for step, slope in ((1e-3, report[parameter].up[k]), (-1e-3, report[parameter].down[k])):
                parameter.value = values + step * (np.arange(values.size) == k)
                assert slope == approx((problem.solve(**options) - base_value) / step, abs=5e-3), (k, step)
        parameter.value = values


@pytest.mark.parametrize("name", MODELS)
def test_slopes_bound_multipliers_for_each_catalog_model(name):
    problem = MODELS[name]()
    problem.solve(solver="CLARABEL")
    report, multipliers = sensitivity(problem), cc.duals(problem)
    for key in problem.constraints:
        up = np.abs(flatten_arrays(report[key].up))
        down = np.abs(flatten_arrays(report[key].down))
        y = np.abs(flatten_arrays(multipliers[key]))
        assert not np.isnan(up + down).any()
        assert y[up == down] == approx(up[up == down], rel=5e-3, abs=2e-3)
        assert (y <= np.maximum(up, down) * 1.005 + 2e-3).all()
    assert len(report.to_pandas()) >= len(report)


def test_one_sided_slopes_differ_at_breakpoint():
    solve(problem := build_dispatch_problem())
    item = sensitivity(problem)["demand"]
    assert (item.up, item.down, item.increase, item.decrease, item.slack) == (80, 35, 200, 50, 0)
    assert str(shadow_prices(problem)).split() == ["entry", "shadow", "price", "demand", "80"]
    assert 35 <= abs(cc.duals(problem)["demand"]) <= 80


def test_duplicate_constraint_has_zero_slope_when_relaxed():
    x = cp.Variable(2, nonneg=True)
    problem = minimize([35, 50] @ x, cp.sum(x) >= 60, cp.sum(x) >= 60)
    problem.solve(solver="CLARABEL")
    assert [(item.up, item.down) for item in map(sensitivity(problem).get, problem.constraints)] == [(35, 0)] * 2


def test_nearer_declared_bound_is_perturbed():
    x = cp.Variable(4, bounds=[np.array([0, 0, 0, 2]), np.array([1, 9, 5, 2])])
    solve(problem := minimize([1, 2, 3, 7] @ x, cp.sum(x[:3]) == 8))
    item = sensitivity(problem)[x]
    assert item.slack.tolist() == [0, 2, 0, 0]
    assert item.up.tolist() == [-1, 0, 1, 7]
    assert item.increase.tolist() == [7, np.inf, 5, np.inf]
    assert item.decrease.tolist() == [1, 2, 2, np.inf]


@pytest.mark.parametrize(
    ("build_constraint", "expected"),
    [(lambda x: x[0] <= 1, -1), (lambda x: cp.sum_squares(x) <= 1, -0.5), (lambda x: cp.exp(x[0] - 1) <= 1, -1)],
)
def test_one_sided_slopes_differ_for_tangent_curved_constraints(build_constraint, expected):
    x = cp.Variable(2)
    solve(problem := minimize(-x[0], cp.norm(x) <= 1, build_constraint(x)))
    ball, second = map(sensitivity(problem).get, problem.constraints)
    assert (ball.up, second.up) == (0, 0)
    assert (ball.down, second.down) == approx((-1, expected), rel=1e-4)


def test_one_sided_slopes_differ_at_repeated_eigenvalue():
    t, shift = cp.Variable(), cp.Parameter(3, value=[2.0, 2.0, 1.0])
    solve(problem := minimize(t, t * np.eye(3) >> cp.diag(shift)))
    report = sensitivity(problem)
    assert report[shift].up == approx([1, 1, 0], abs=1e-4)
    assert report[shift].down == approx([0, 0, 0], abs=1e-4)
    assert report[problem.constraints[0]].up[0] == approx([1, 0.5, 0], abs=1e-4)


@MAY_BE_UNCERTIFIED
def test_shadow_price_raises_if_secants_do_not_converge():
    x = cp.Variable(2)
    solve(problem := minimize(x[1] + 1, (cp.norm(x) <= 1).set_label("ball"), x[0] >= 1))
    with pytest.raises(cp.SolverError):
        shadow_prices(problem)["ball"]


def test_slack_is_measured_on_original_expression():
    x = cp.Variable(2)
    constraints = cp.norm1(x) <= 10, cp.norm(x) <= 7, cp.SOC(9, x), x <= [np.inf, 6], x >= [3, 4]
    solve(problem := minimize(cp.sum(x), *constraints))
    slacks = [sensitivity(problem)[constraint].slack for constraint in constraints]
    assert [*slacks[:2], slacks[2][0], *slacks[3]] == approx([3, 2, 4, np.inf, 2])
    assert slacks[4].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("attributes", "value", "build_model"),
    [
        ({"nonneg": True}, 0.7, lambda p, x: minimize(cp.sum_squares(x - [1, 2, 0.1]) + p * cp.norm1(x))),
        ({"pos": True}, 0.7, lambda p, x: minimize(cp.sum(x) / p + p**2, cp.norm(x) <= cp.exp(p))),
        ({}, [1.0, 2, 3, 4], lambda p, x: minimize([1, 2, 3] @ x, x >= cp.sum(p) + p[:3] * p[3])),
        ({}, [1.0, 2, 3, 4], lambda p, x: minimize([1, 2, 3] @ x + p[3], x >= cp.cumsum(p)[1:])),
        ({}, 0.0, lambda p, x: minimize(cp.sum(x), x >= cp.abs(p))),
        ({}, 0.5, lambda p, x: minimize(cp.sum_squares(x - cp.Variable(3, bounds=[p, None])), x <= 0)),
        ({"nonneg": True}, 0.5, lambda p, x: minimize(cp.sum(cp.huber(x, p)), cp.sum(x) == 6)),
        ({}, 0.3, lambda p, x: maximize(x[2], cp.PowCone3D(x[0], x[1], x[2], p), x[0] + x[1] <= 1)),
        ({"PSD": True}, C @ C + np.eye(3), lambda p, x: minimize(cp.quad_form(x, p), cp.sum(x) == 1)),
        ({"symmetric": True}, C, lambda p, x: minimize(cp.lambda_max(p + cp.diag(x)) + cp.sum_squares(x))),
        ({"complex": True}, 1 + 2j, lambda p, x: minimize(cp.abs(x[0] - p) + cp.sum_squares(x))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*DPP")
def test_parameter_slopes_match_secants(attributes, value, build_model):
    value = np.array(value)
    p = cp.Parameter(value.shape, value=value, **attributes)
    solve(problem := build_model(p, cp.Variable(3)))
    item = sensitivity(problem)[p]
    assert np.array_equal(p.value, value)

    def compute_optimum(new_value):
        parameter = cp.Parameter(value.shape, value=new_value, **attributes)
        return build_model(parameter, cp.Variable(3)).solve(**TIGHT_OPTIONS)

    units = [1, 1j] if p.is_complex() else [1]
    for index in np.ndindex(value.shape):
        direction = np.zeros(value.shape)
        direction[index] = 1.0
        direction = (direction + direction.T) / 2
        for step, slope in ((1e-4, item.up), (-1e-4, item.down)):
            secants = [
                (compute_optimum(value + step * unit * direction) - compute_optimum(value)) / step * unit
                for unit in units
            ]
            assert np.asarray(slope)[index] == approx(sum(secants), rel=2e-3, abs=2e-3)


def test_parameter_slope_of_svm_problem_matches_secant():
    X, y = [[1, 1], [3, 2], [-1, -1], [-2, -1], [0.5, 0.2]], [1, 1, -1, -1, -1]
    problem = cc.svm_primal(X, y, C=cp.Parameter(nonneg=True, value=0.3))
    problem.solve()
    (weight,) = problem.parameters()
    slope = sensitivity(problem)[weight].up
    assert slope == approx((cc.svm_primal(X, y, C=0.30001).solve(**TIGHT_OPTIONS) - problem.value) / 1e-5, rel=1e-3)


def test_shadow_prices_are_independent_of_stored_values():
    problem = build_dispatch_problem(120.0)
    problem.solve(solver="CLARABEL")
    minimize(cp.sum(problem.variables()[0]), *problem.constraints).solve(solver="CLARABEL")
    assert shadow_prices(problem)["demand"] == 35
    with pytest.raises(ValueError, match="no longer"):
        cc.duals(problem)


def test_report_is_unchanged_by_later_solve():
    demand = cp.Parameter(value=120.0)
    solve(problem := build_dispatch_problem(demand))
    report = sensitivity(problem)
    demand.value = 200.0
    with pytest.raises(ValueError, match="Parameter has changed"):
        sensitivity(problem)
    solve(problem)
    assert [(report[key].up, report[key].increase) for key in ("demand", demand)] == [(35, 30)] * 2
    assert demand.value == 200


@pytest.mark.parametrize("nonlinear_term", [lambda x: 0, lambda x: cp.norm(x[2:] - 1) / 10])
def test_price_of_small_subproblem_is_accurate_despite_large_one(nonlinear_term):
    x = cp.Variable(4, nonneg=True)
    small_demand = x[2] + x[3] == 1
    solve(problem := minimize([1, 2, 3, 4] @ x + nonlinear_term(x), x[0] + x[1] == 1e7, small_demand))
    assert shadow_prices(problem)[small_demand] == approx(3, rel=1e-3)


def test_report_converts_to_text_html_data_frame_and_json():
    x, cost = cp.Variable(30), cp.Parameter(value=2.0, name="cost")
    solve(problem := minimize(cost * cp.sum(x), (x <= 9).set_label("=cap"), (x[:2] >= 1).set_label("<b>"), x[2:] == 0))
    report = sensitivity(problem)
    assert str(report).splitlines()[1].split() == ["<b>[0]", "0", "2", "2", "8", "inf"]
    assert str(report).endswith("(41 more)")
    assert "<b>" not in report._repr_html_()
    frame = report.to_pandas()
    assert len(frame) == 61
    assert frame.iloc[0].tolist() == ["=cap", (0,), 8, 0, 0, np.inf, 8]
    assert json.loads(json.dumps(report.to_dict()))["cost"]["up"] == 2


def test_lookup_reports_progress(monkeypatch):
    solve(problem := build_dispatch_problem())
    report, messages = sensitivity(problem), []
    monkeypatch.setattr(limits.Deadline, "show_progress", lambda self, message: messages.append(message))
    assert "demand" in report
    assert not messages
    report["demand"]
    assert "slope 1 of 1" in messages


def test_ranges_of_nondegenerate_lp_match_linprog():
    rng, x = np.random.default_rng(0), cp.Variable(12, nonneg=True)
    A, b, c = rng.uniform(0, 1, (24, 12)), rng.uniform(5, 6, 24), rng.uniform(1, 2, 12)
    shift, price = cp.Parameter(12, value=np.zeros(12)), cp.Parameter(12, value=c)
    inequality = A @ x <= b + cp.hstack([shift, 2 * shift])
    solve(problem := maximize(price @ x, inequality))
    report, zero = sensitivity(problem), np.zeros((24, 24))
    directions = {
        inequality: (np.eye(24), zero[:, :12]),
        price: (zero, np.eye(12)),
        shift: (np.c_[np.eye(12), 2 * np.eye(12)], zero[:, :12]),
    }
    for key, (rhs_directions, price_directions) in directions.items():
        item = report[key]
        assert np.array_equal(item.up, item.down)
        for k, slope in enumerate(item.up):
            for end in (item.increase[k], -item.decrease[k]):
                steps = np.clip(end, -1e3, 1e3) * np.array([1 - 1e-9, 1.01])
                results = [linprog(-c - t * price_directions[k], A, b + t * rhs_directions[k]) for t in steps]
                values = [result.fun or np.inf for result in results]
                is_linear = np.isclose(values, -problem.value - slope * steps, rtol=1e-9, atol=0)
                assert is_linear.tolist() == [True, np.isinf(end)], (key, k)


def test_bounds_are_never_negative_zero():
    x = cp.Variable(nonneg=True)
    certificate = solve(maximize(-x))
    assert not np.signbit([certificate.lower, certificate.upper, certificate.primal_value]).any()


@pytest.mark.parametrize("is_equation", [True, False])
def test_nearly_parallel_rows_are_not_treated_as_dependent(is_equation):
    def compute_slopes(start):
        days, p = start + np.arange(6.0), cp.Variable(6)
        mean = days @ p == start + 1 if is_equation else days @ p <= start + 1
        solve(problem := minimize(cp.sum_squares(p - [0, 0, 0, 1, 0, 0]), cp.sum(p) == 1, mean, p >= 0))
        return sensitivity(problem)[mean].up, sensitivity(problem)[mean].down

    slopes = np.array(compute_slopes(1.7e9))
    is_checked = is_equation | ~np.isnan(slopes)
    assert slopes[is_checked] == approx(np.array(compute_slopes(0.0))[is_checked], rel=1e-5)


def test_parameter_lookup_raises_after_bounds_change():
    x, cost = cp.Variable(2, bounds=[np.ones(2), 5]), cp.Parameter(value=2.0)
    solve(problem := minimize(cost * cp.sum(x)))
    report = sensitivity(problem)
    x.bounds[0][0] = 3
    with pytest.raises(ValueError, match="has changed since"):
        report[cost]


def test_nan_slope_has_reason():
    x, weight = cp.Variable(), cp.Parameter(value=0.0, name="weight")
    solve(problem := minimize(cp.sqrt(weight) + cp.abs(x - 1) + 1))
    report = sensitivity(problem)
    assert np.isnan([report[weight].up, report[weight].down]).all()
    assert "did not converge" in report[weight].reason
    assert "did not converge" in str(report)


def test_down_slope_is_nan_for_nonnegative_weight_at_zero():
    x, weight = cp.Variable(2), cp.Parameter(nonneg=True, value=0.0)
    solve(problem := minimize(cp.sum_squares(x - 1) + weight * cp.norm1(x)))
    item = sensitivity(problem)[weight]
    assert item.up == approx(2)
    assert np.isnan(item.down)


def test_results_are_equal_after_pickling():
    solve(problem := build_dispatch_problem(120.0))
    for function in (cc.duals, shadow_prices, sensitivity):
        assert pickle.loads(pickle.dumps(function(problem))).to_dict() == function(problem).to_dict()


def test_prices_benchmark_reports_degenerate_models():
    script = Path(__file__).parents[2] / "examples/benchmarks/prices.py"
    process = subprocess.run([sys.executable, script, "--quick"], capture_output=True, text=True, check=True)
    assert process.stdout.count("degenerate") == 4


def test_shadow_prices_convert_to_data_frame():
    solve(problem := build_dispatch_problem())
    assert shadow_prices(problem).to_pandas().values.tolist() == [["demand", (), 80]]


def test_misspelled_label_error_lists_closest_matches():
    x = cp.Variable()
    constraints = [(x >= k).set_label(f"floor {k}") for k in range(30)]
    solve(problem := minimize(x, *constraints, (x <= 99).set_label("charge")))
    with pytest.raises(KeyError, match=r"among \['charge', .* or 21 others"):
        shadow_prices(problem)["Charge"]


def test_large_semidefinite_projector_raises_too_large_error(monkeypatch):
    monkeypatch.setattr(sys.modules["cvxcases.duality.sensitivity.optimum"], "MAX_PROJECTOR_NONZEROS", 2)
    X = cp.Variable((4, 4), PSD=True)
    unit_diagonal = cp.diag(X) == 1
    solve(problem := minimize(cp.sum_squares(X + np.ones((4, 4))), unit_diagonal))
    with pytest.raises(cc.TooLargeError, match="duals"):
        shadow_prices(problem)[unit_diagonal]


def test_breakpoint_is_detected_despite_rounding_in_mixed_units():
    """After rounding, the demand requires 6e-17 from the expensive `x[1]`, which is 6e-11 in its own unit."""
    x = cp.Variable(2, nonneg=True)
    demand = x[0] + 1e-6 * x[1] >= 0.1 + 0.2
    solve(problem := minimize(x[0] + 2e-6 * x[1], x[0] <= 0.3, demand))
    item = sensitivity(problem)[demand]
    assert (item.up, item.down) == approx((2, 1))
