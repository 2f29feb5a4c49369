"""Multipliers, prices and conflicts of geometric programs, compared with closed forms and finite differences."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import maximize, minimize
from pytest import approx

import cvxcases as cc

METHODS = ["cvxcases", None]


def build_box_problem(wall, floor):
    """Maximize the volume of a box with limited wall and floor areas.

    The optimal volume is `wall sqrt(floor) / 4`, with a square floor.
    """
    h, w, d = (cp.Variable(pos=True, name=name) for name in "hwd")
    constraints = {"wall": 2 * (h * w + h * d) <= wall, "floor": floor >= w * d, "height": h <= 3 * w}
    return maximize(h * w * d, *(constraint.set_label(label) for label, constraint in constraints.items()))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e12])
def test_box_prices_match_closed_form_in_any_unit(method, unit):
    problem = build_box_problem(100 * unit**2, 16 * unit**2)
    problem.solve(method=method, gp=True, solver="CLARABEL")
    assert cc.duals(problem).to_dict() == approx({"wall": 1, "floor": 0.5, "height": 0}, abs=1e-4)
    assert cc.shadow_prices(problem).to_dict() == approx({"wall": unit, "floor": 3.125 * unit, "height": 0}, 1e-5, 0)
    report = cc.sensitivity(problem)
    assert (report["floor"].up, report["floor"].down) == approx([3.125 * unit] * 2, 1e-5, 0)
    assert (report["floor"].slack, report["height"].slack) == approx((0, 5.75 * unit), 1e-4, 0)
    assert np.isnan(report["floor"].increase)
    assert len(report) == 3


@pytest.mark.parametrize("method", METHODS)
def test_slopes_in_coefficients_exponents_and_bounds_match_closed_form(method):
    a, upper_bound = cp.Parameter(pos=True, value=2.0), cp.Parameter(pos=True, value=4.0)
    p = cp.Parameter(nonneg=True, value=3.0)
    x, y = cp.Variable(pos=True), cp.Variable(pos=True, bounds=[None, upper_bound])
    problem = minimize(a * x**p / y, x >= a)  # the optimal value is a^(p + 1) / upper_bound
    problem.solve(method=method, gp=True, solver="CLARABEL")
    report = cc.sensitivity(problem)
    assert len(report) == 5
    for key, slope in ((a, 8), (p, 4 * np.log(2)), (upper_bound, -1), (y, -1), (problem.constraints[0], 6)):
        assert (report[key].up, report[key].down) == approx((slope, slope), rel=1e-5)
    assert (a.value, p.value, upper_bound.value) == (2, 3, 4)
    assert cc.duals(problem)[y] == approx(-1, rel=1e-5)
    a.value = 2.5
    for function in (cc.duals, cc.shadow_prices, cc.sensitivity):
        with pytest.raises(ValueError, match="Parameter has changed"):
            function(problem)


def test_slope_in_parameter_used_as_factor_and_exponent_matches_closed_form():
    p, q, x = cp.Parameter(pos=True, value=2.0), cp.Parameter(value=1.0), cp.Variable(pos=True)
    problem = minimize(p * x**p * x**q, x >= 3)
    cc.solve(problem, gp=True)
    report = cc.sensitivity(problem)
    assert (report[p].up, report[q].down) == approx((27 + 54 * np.log(3), 54 * np.log(3)), rel=1e-6)


def test_one_sided_slopes_differ_at_breakpoint_of_monomial_program():
    x = cp.Variable(2, pos=True, bounds=[1, np.array([50, 7])])
    first, second = x[0] >= 3, cp.Constant(9) <= x[0] ** 2
    problem = minimize(x[0] ** 3, first, second, x[1] == 2 * x[0])
    cc.solve(problem, gp=True)
    report = cc.sensitivity(problem)
    assert (report[first].up, report[first].down, report[second].up, report[second].down) == approx((27, 0, 4.5, 0))
    assert np.isnan(report[first].increase)  # the value is linear only in logarithms
    assert report[x].slack == approx([2, 1])


@pytest.mark.parametrize("seed", range(2))
def test_slopes_match_finite_differences_from_cvxpy(seed):
    rng = np.random.default_rng(seed)
    A, weights, gains = rng.normal(size=(5, 4)), rng.uniform(1, 9, 5), rng.uniform(0.5, 2, (3, 4))
    base_data = {"caps": rng.uniform(3, 6, 3), "level": np.array(0.1), "added": np.zeros((2, 2)), "weights": weights}

    def build_problem(caps, level, added, weights):
        x, t = cp.Variable(4, pos=True), cp.Variable((2, 2), pos=True)
        ratios = cp.reshape(x, (2, 2), "C") + np.array([[1.0, 2.0], [3.0, 4.0]])
        constraints = {"caps": gains @ x <= caps, "level": cp.Constant(level) == cp.prod(x), "added": ratios <= t}
        objective = weights @ cp.gmatmul(A, x) + cp.sum(t)
        problem = minimize(objective, *(constraint.set_label(label) for label, constraint in constraints.items()))
        # Adding a constant to `t` in its constraint lowers the objective by the same amount.
        return problem, -np.sum(added)

    def compute_optimum(name, step):
        problem, constant = build_problem(**base_data | {name: base_data[name] + step})
        return constant + problem.solve(
            gp=True, solver="CLARABEL", tol_gap_rel=1e-11, tol_gap_abs=1e-11, tol_feas=1e-11
        )

    problem, _ = build_problem(**base_data | {"weights": cp.Parameter(5, "weights", pos=True, value=weights)})
    cc.solve(problem, gp=True)
    report = cc.sensitivity(problem)
    for name, value in base_data.items():
        steps = 1e-4 * np.eye(value.size).reshape(-1, *value.shape)
        secants = [(compute_optimum(name, step) - compute_optimum(name, -step)) / 2e-4 for step in steps]
        slopes = np.reshape(secants, value.shape)
        assert report[name].up == approx(slopes, rel=1e-3, abs=1e-4)
        assert report[name].down == approx(slopes, rel=1e-3, abs=1e-4)


def test_conflicts_are_detected_without_solving():
    x, y = cp.Variable(2, pos=True, bounds=[None, 3], name="x"), cp.Variable(pos=True)
    area, spread = (cp.prod(x) >= 10).set_label("area"), (y + 4 / y <= 3.9).set_label("spread")
    problem = minimize(y, area, spread, x[0] * y <= 100)
    weights_by_members = {tuple(sorted(conflict.members)): conflict.weights for conflict in cc.conflicts(problem)}
    bounds = (("x: upper bound", (0,)), ("x: upper bound", (1,)))
    assert weights_by_members == {(("area", ()), *bounds): approx([1, 1, 1]), (("spread", ()),): [1]}
    assert problem.status is None
    assert cc.conflicts(build_box_problem(100, 16)) == []
    with pytest.raises(ValueError, match="geometric program"):
        cc.relaxation(problem)
    for function in (cc.duals, cc.sensitivity):
        with pytest.raises(ValueError, match="not been solved"):
            function(problem)
    cc.solve(problem, gp=True)
    with pytest.raises(ValueError, match="conflicts"):
        cc.shadow_prices(problem)


def test_price_is_independent_of_gp_for_convex_geometric_program():
    x = cp.Variable(pos=True)
    problem = minimize(x**2, (x >= 3).set_label("floor"))
    for gp in (True, False):
        cc.solve(problem, gp=gp)
        assert cc.shadow_prices(problem)["floor"] == approx(6)
        assert cc.duals(problem)["floor"] == approx(2 if gp else 6)
