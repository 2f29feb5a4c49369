"""`certify` on small problems for which solvers or CVXPY return incorrect results.

The tests set the incorrect values explicitly, so that they are independent of upstream fixes.
"""

import json
import pickle
from dataclasses import FrozenInstanceError

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import MODELS, certify_planted_values, maximize, minimize
from cvxpy.transforms.partial_optimize import partial_optimize

from cvxcases import certify, duality_gap, duals, solve, svm_primal
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solving.record import get_problem_solver
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint


def test_hinge_loss_is_certified_only_at_its_optimum():
    X, y = np.array([[2, 1], [-1, -1], [1, -2], [-2, 1], [1, 1]]), np.array([1, -1, 1, -1, -1])
    w, v = cp.Variable(2), cp.Variable()
    problem = minimize(cp.mean(cp.pos(1 - cp.multiply(y, X @ w + v))))
    assert not certify_planted_values(problem, {w: [0, 0], v: 0}).ok
    for solver in ("HIGHS", "SCIPY", "PIQP", "CLARABEL"):
        value = problem.solve(solver=solver)
        assert certify(problem).ok == (value < 1e-7)
    assert value == pytest.approx(0, abs=1e-7)


def test_suboptimal_point_is_rejected_with_badly_scaled_variables():
    x = cp.Variable(2)
    problem = minimize(cp.sum_squares(x / 2e5 + [-0.5, 0.5]), x >= 0, cp.sum(x) == 5e4)
    assert not certify_planted_values(problem, {x: [2.5e4, 2.5e4]}, [[0, 0], -1.25e-6]).ok
    accepted = certify_planted_values(problem, {x: [5e4, 0]}, [[0, 7.5e-6], 2.5e-6])
    assert accepted.ok
    assert accepted.primal_value == pytest.approx(0.3125)


def test_suboptimal_point_is_rejected_with_tiny_objective():
    x, A = cp.Variable(2), 1e-6 * np.array([[2, 1], [1, 3], [0, 1]])
    problem = minimize(cp.sum_squares(A @ x - A @ [1, 2]))
    assert not certify_planted_values(problem, {x: [0.01, 0.02]}).ok
    assert not certify_planted_values(problem, {x: [1.01, 2]}).ok
    assert certify_planted_values(problem, {x: [1, 2]}).ok


def test_small_violation_of_exponential_constraint_is_rejected():
    u, t, optimum = cp.Variable(), cp.Variable(), np.exp(20)
    problem = minimize(t, (cp.exp(u) <= t).set_label("curve"), u >= 20)
    rejected = certify_planted_values(problem, {u: 20, t: 0.9973 * optimum}, [1, optimum])
    assert not rejected.ok
    assert "primal feasibility" in rejected.reason
    assert "'curve'" in rejected.reason
    assert certify_planted_values(problem, {u: 20, t: optimum}, [1, optimum]).ok


def test_error_in_small_semidefinite_block_is_rejected():
    """The violation is tiny relative to the largest entry, as is typical of control problems."""
    t = cp.Variable()
    problem = minimize(t, cp.diag(cp.hstack([t - 18, 1e9 * t])) >> 0)
    multiplier = [np.diag([1.0, 0.0])]
    assert not certify_planted_values(problem, {t: 17.78}, multiplier).ok
    assert not certify_planted_values(problem, {t: 18.057}, multiplier).ok
    assert certify_planted_values(problem, {t: 18}, multiplier).ok


def test_domain_violation_is_accepted_only_within_tolerance():
    q = cp.Variable(4)
    problem = maximize(30 * np.arange(4) @ q + cp.sum(cp.entr(q)), cp.sum(q) == 1)
    accepted = certify_planted_values(problem, {q: [-1e-9, -1e-9, 0, 1 + 2e-9]}, [89])
    assert accepted.ok
    assert accepted.primal_value == pytest.approx(90)
    assert "domain of entr" in certify_planted_values(problem, {q: [-1e-2, 0, 0, 1.01]}, [89]).reason


def test_incorrect_multiplier_is_rejected():
    x = cp.Variable()
    problem = minimize(x**2, x >= 1)
    assert "stationarity" in certify_planted_values(problem, {x: 1}, [50]).reason
    assert certify_planted_values(minimize(x**2, x <= 1), {x: 1}, [-2]).dual_residual > 0.1
    certificate = certify_planted_values(minimize(x, x >= 1, x >= 1), {x: 1}, [3, -2])
    assert "multipliers are at fault: dual feasibility" in certificate.reason
    assert certify_planted_values(problem, {x: 1}, [2]).ok


def test_suboptimal_point_is_rejected_with_large_objective_constant():
    x = cp.Variable()
    assert not certify_planted_values(minimize(x + 1e12, x >= 1), {x: 2}, [1]).ok


def test_tiny_variables_are_not_treated_as_rounding_error():
    x = cp.Variable()
    problem = minimize(x, x >= 6e-10)
    assert not certify_planted_values(problem, {x: 3e-10}, [1]).ok
    assert certify_planted_values(problem, {x: 6e-10}, [1]).ok


@pytest.mark.parametrize("loss", [cp.square, cp.abs])
def test_small_gradient_far_from_optimum_is_rejected(loss):
    x = cp.Variable()
    problem = minimize(loss(x / 1e8 - 1) + 1)
    assert not certify_planted_values(problem, {x: 0}).ok
    assert certify_planted_values(problem, {x: 1e8}).ok


def test_value_is_not_treated_as_zero_with_large_penalty():
    w, xi = cp.Variable(), cp.Variable()
    problem = minimize(w**2 / 2 + 1e8 * xi, w + xi >= 1, xi >= 0)
    assert not certify_planted_values(problem, {w: 1.02, xi: 0}, [1.02, 1e8 - 1.02]).ok
    assert certify_planted_values(problem, {w: 1, xi: 0}, [1, 1e8 - 1]).ok


def test_violated_entry_is_rejected_with_large_offset():
    x, t = cp.Variable(), cp.Variable()
    points = 1e9 + np.array([0.0, 2.0, 12.0])
    problem = minimize(t, points - x <= t, x - points <= t)
    assert not certify_planted_values(problem, {x: 1e9 + 1, t: 1}, [[0, 0.5, 0], [0.5, 0, 0]]).ok
    assert certify_planted_values(problem, {x: 1e9 + 6, t: 6}, [[0, 0, 0.5], [0.5, 0, 0]]).ok


@pytest.mark.parametrize(
    "build_problem",
    [
        lambda x: minimize(x**3 + x, x >= 0),
        lambda x: minimize(x, x >= 1, x <= np.inf),
        lambda x: minimize(x**2, x >= 0),
        lambda x: minimize(cp.abs(x - 3)),
        lambda x: minimize(0, x >= 1),
        lambda x: minimize(3 * x, *[x >= 1] * 2),
    ],
)
def test_correct_solutions_of_degenerate_problems_are_certified(build_problem):
    problem = build_problem(cp.Variable())
    problem.solve(solver="CLARABEL")
    certificate = certify(problem)
    assert certificate.ok, certificate.reason


def test_mixed_integer_and_nonconvex_problems_raise():
    n, x = cp.Variable(integer=True), cp.Variable(pos=True)
    cases = [
        (minimize(n, n >= 0.5), {}, "mixed-integer"),
        (minimize(cp.sqrt(x), x >= 2), {"qcp": True}, "not convex"),
    ]
    for problem, options, message in cases:
        problem.solve(**options)
        with pytest.raises(ValueError, match=message):
            certify(problem)


def test_unsolved_problem_and_invalid_arguments_raise():
    problem = MODELS["lp"]()
    with pytest.raises(ValueError, match="not been solved"):
        certify(problem)
    with pytest.raises(ValueError, match="tol"):
        certify(problem, tol=-1)
    with pytest.raises(TypeError, match="problem"):
        certify("problem")
    with pytest.raises(ValueError, match="primal has not been solved"):
        duality_gap(problem, problem)


@pytest.mark.parametrize(
    "build_constraint",
    [
        lambda x: cp.PowCone3DApprox(x, 1.0, 1.0, 0.3),
        lambda x: cp.RelEntrConeQuad(cp.Constant(1.0), x, cp.Constant(0.0), 3, 3),
        lambda x: cp.SOC(x, (x - 1) * np.array([1j, 1])),
        lambda x: x * np.ones((2, 2, 2, 2)) >> 0,
    ],
)
def test_unusable_multiplier_is_replaced(build_constraint):
    x = cp.Variable()
    problem = minimize(x, build_constraint(x))
    problem.solve(solver="CLARABEL")
    certificate = certify(problem)
    assert certificate.ok
    assert "no usable multiplier" in certificate.reason
    with pytest.raises(ValueError, match="no usable multiplier"):
        duals(problem)
    x.value = x.value + 0.1
    assert not certify(problem).ok


def test_solution_is_rejected_after_parameter_change():
    x, lower_bound = cp.Variable(), cp.Parameter(value=1.0)
    problem = minimize(x, x >= lower_bound)
    problem.solve()
    lower_bound.value = 0.5
    assert not certify(problem).ok


@pytest.mark.parametrize("name", ["lasso", "perspective", "psd variable", "lp parameter"])
def test_certify_does_not_modify_problem(name):
    problem = MODELS[name]()
    problem.solve(solver="SCS")

    def get_state():
        values = [v.value for v in problem.variables()] + [c.dual_value for c in problem.constraints]
        return pickle.dumps([values, problem.status, problem.value]), problem._cache.key, id(problem._solver_cache)

    initial_state = get_state()
    certify(problem)
    assert get_state() == initial_state


def test_extended_case_is_certified_as_written():
    base = svm_primal([[0, 1], [1, 0], [2, 3], [3, 1]], [0, 0, 1, 1])
    base.solve()
    extended = cp.Problem(base.objective, [*base.constraints, cp.norm1(base.var_dict["w"]) <= 0.5])
    extended.solve(solver="CLARABEL")
    assert extended.value > base.value
    assert certify(extended).ok
    assert not certify(base).ok


def test_certificate_is_immutable_serializable_and_escaped():
    x = cp.Variable(2)
    problem = minimize(cp.sum(x), (x >= 1).set_label("<b>floor</b>\n"))
    certificate = certify_planted_values(problem, {x: [1, 0.5]}, [[1, 1]])
    assert not certificate
    assert "entry [1]" in certificate.reason
    assert "off by 0.5" in certificate.reason
    assert "<b>" not in certificate._repr_html_()
    assert "&lt;b&gt;floor" in certificate._repr_html_()
    assert "<b>floor</b>\\n" in str(certificate)
    assert json.loads(json.dumps(certificate.to_dict()))["constraints"][0]["primal_residual"] > 0.1
    with pytest.raises(FrozenInstanceError):
        certificate.ok = True


def test_nonfinite_values_are_rejected():
    x = cp.Variable(2)
    for objective in (cp.sum(x), cp.norm1(x)):
        assert not certify_planted_values(minimize(objective, x >= 1), {x: [1, np.nan]}, [[1, 1]]).ok
        assert not certify_planted_values(minimize(objective, x >= 1), {x: [1, 1]}, [[1, np.nan]]).ok


def test_bounds_are_checked_for_variable_only_in_empty_constraint():
    unused, x = cp.Variable(1, bounds=[2, 3]), cp.Variable()
    problem = cp.Problem(cp.Minimize(x), [x >= 1, unused[np.array([False])] <= 0])
    problem.solve(solver="CLARABEL")
    assert certify(problem).ok
    unused.save_value(np.array([4.0]))
    assert not certify(problem).ok


def test_partial_optimize_objective_is_certified():
    x, t = cp.Variable(2), cp.Variable(2)
    norm1 = partial_optimize(cp.Problem(cp.Minimize(cp.sum(t)), [-t <= x, x <= t]), [t], [x], solver="CLARABEL")
    problem = cp.Problem(cp.Minimize(norm1), [x == [3, -4]])
    problem.solve(solver="CLARABEL")
    certificate = certify(problem)
    assert certificate.ok
    assert certificate.lower <= 7 <= certificate.upper


def test_clarabel_solution_is_certified_with_one_solve(monkeypatch):
    """The multipliers of the norm's auxiliary cone are made consistent with the stored ones by a projection."""
    rng, x = np.random.default_rng(0), cp.Variable(1000)
    A, gain = rng.standard_normal((1000, 30)), rng.standard_normal(1000)
    problem = cp.Problem(cp.Maximize(gain @ x), [cp.norm(x @ A) <= 1, cp.sum(x) == 1, x >= 0])
    problem.solve(solver="CLARABEL")
    monkeypatch.setattr("cvxcases.solving.auxiliary_programs.select_initial_strategies", None)
    assert certify(problem).ok
    assert get_problem_solver(problem).iterate_count == 1


def test_objective_value_with_complex_dtype_is_certified():
    """CVXPY stores a complex `problem.value` on some problems whose objective is real."""
    z = cp.Variable((2, 2), imag=True)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.multiply(sp.csr_array(1j * np.eye(2)), z))), [z == 2j])
    problem.solve(solver="CLARABEL")
    assert np.iscomplexobj(problem.value)
    assert certify(problem).ok


@pytest.mark.parametrize(
    ("restrict", "expected"),
    [
        (lambda x: (0, [(cp.cumsum(x) <= 5).set_label("stock")]), "'stock', entry [1]"),
        (lambda x: (cp.transforms.indicator([cp.norm(x) <= 5]), []), "domain of indicator"),
        (lambda x: (cp.transforms.indicator([cp.cumsum(x) == [1, 2, 3]]), []), "domain of indicator"),
        (lambda x: (partial_optimize(minimize(0, cp.abs(x) <= (y := cp.Variable()), y <= 2), [y]), []), "domain of"),
        (lambda x: (0, [cp.RelEntrConeQuad(x[:1], cp.Constant([1.0]), cp.Constant([2.0]), 3, 3)]), "relentrconequad"),
    ],
)
def test_violation_that_auxiliary_variables_would_hide_is_detected(restrict, expected):
    """The objective does not depend on `x`, and each row that restricts `x` also has an auxiliary variable."""
    x, t = cp.Variable(3), cp.Variable()
    term, constraints = restrict(x)
    problem = minimize(t + term + 0 * cp.sum(x), t >= 1, *constraints)
    assert solve(problem).ok
    assert certify(problem).ok
    x.value = np.array([4.0, 4.0, -9.0])
    assert not certify(problem).ok
    assert expected in certify(problem).reason


def test_huge_optimal_multipliers_do_not_reject_a_point_whose_own_are_small():
    x = cp.Variable()
    problem = minimize(x, x >= 1, x <= 1)  # `(1 + t, t)` are optimal multipliers for every `t >= 0`
    bounds = get_problem_solver(problem).analysis.stored.bounds
    z = np.array([1 + 2.0**20, 2.0**20])
    primal = PrimalPoint(DoubleDouble.from_sum(np.ones(1)), np.zeros(2))
    assert bounds.update_complementary_pair(primal, DualPoint(DoubleDouble.from_sum(np.r_[1.0, z]), z))
    assert certify_planted_values(problem, {x: 1 - 1e-8}, [1.0, 0.0]).ok
    assert not certify_planted_values(problem, {x: 1 - 1e-8}, z).ok


def test_solve_after_certify_returns_an_accurate_point():
    """`certify` leaves an iterate that is not centered, whose point has about half the digits of its value."""
    x, cost = cp.Variable(3), np.array([3.0, -4.0, 12.0])
    problem = minimize(cost @ x, cp.norm(x - 1) <= 2, cp.norm(x[:2]) <= 5, x[0] + x[1] <= 9)
    problem.solve(solver="CLARABEL")
    assert certify(problem).ok
    solver = get_problem_solver(problem).get_reported_solver(1e-6)
    assert solver._needs_centering
    assert solve(problem).ok
    assert not solver._needs_centering
    assert x.value == pytest.approx(1 - 2 * cost / 13, abs=1e-7)
