"""Optimal values and slopes in Parameters, compared with new problems in which the Parameters are constants."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import maximize, minimize
from pytest import approx

from cvxcases import sensitivity, shadow_prices, solve

pytestmark = pytest.mark.filterwarnings("ignore:.*DPP")

STEP = 1e-3
TIGHT_OPTIONS = {"solver": "CLARABEL", "tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
# Each is positive and smooth for arguments between 1 and 2, and is valid with `gp=True` too.
POSITIVE_FUNCTIONS = {
    "identity": lambda a, b: b,
    "square": lambda a, b: b**2,
    "product": lambda a, b: a * b,
    "product with a square": lambda a, b: a * b**2,
    "root": lambda a, b: cp.sqrt(a + b),
    "reciprocal": lambda a, b: b**-1,
    "quotient": lambda a, b: a / b,
    "exponential": lambda a, b: cp.exp(b),
    "norm": lambda a, b: cp.norm(cp.hstack([a, b])),
    "maximum": lambda a, b: cp.maximum(a / 4, b),
}
CONVEX_MODELS = {
    "offset": lambda x, p: minimize(x + p, x >= 1),
    "constant": lambda x, p: minimize(x, x >= p),
    "cost": lambda x, p: minimize(p * x, x >= 2),
    "coefficient": lambda x, p: maximize(x, p * x <= 3),
    "target": lambda x, p: minimize(cp.square(x - p) + 2 * x + 9),
    "denominator": lambda x, p: minimize(cp.quad_over_lin(x, p) - x + 9),
    "radius": lambda x, p: maximize(x, cp.norm(cp.hstack([x, 0.1])) <= p),
}
GEOMETRIC_MODELS = {
    "side": lambda x, p: maximize(x, 2 * x <= p),
    "factor": lambda x, p: maximize(x, p * x <= 3),
    "posynomial": lambda x, p: minimize(x + p / x),
    "objective": lambda x, p: minimize(p * x, x >= 2),
}
MODELS = [(False, name) for name in CONVEX_MODELS] + [(True, name) for name in GEOMETRIC_MODELS]


@pytest.mark.parametrize("function_name", POSITIVE_FUNCTIONS)
@pytest.mark.parametrize(("gp", "model_name"), MODELS)
def test_value_and_slopes_match_new_solves(gp, model_name, function_name):
    build_model = (GEOMETRIC_MODELS if gp else CONVEX_MODELS)[model_name]
    function = POSITIVE_FUNCTIONS[function_name]
    rng = np.random.default_rng([*model_name.encode(), *function_name.encode()])

    def compute_optimum(values):
        data = float(function(*map(cp.Constant, values)).value)
        return build_model(cp.Variable(pos=gp), data).solve(gp=gp, **TIGHT_OPTIONS)

    parameters = [cp.Parameter(pos=True), cp.Parameter(pos=True)]
    problem = build_model(cp.Variable(pos=gp), function(*parameters))
    for values in rng.uniform(1, 2, (2, 2)):  # the second solve reuses the first one's canonicalization
        for parameter, value in zip(parameters, values, strict=True):
            parameter.value = value
        assert solve(problem, gp=gp).ok
        assert problem.value == approx(compute_optimum(values), rel=2e-6)
    report = sensitivity(problem)
    for parameter, step in zip(parameters, STEP * np.eye(2), strict=True):
        if any(parameter is other for other in problem.parameters()):
            slope = (compute_optimum(values + step) - compute_optimum(values - step)) / (2 * STEP)
            assert report[parameter].up == approx(slope, rel=1e-4, abs=1e-6)
            assert report[parameter].down == approx(slope, rel=1e-4, abs=1e-6)


def test_range_is_unknown_in_a_parameter_that_is_squared():
    x, a, b = cp.Variable(), cp.Parameter(value=1.0, nonneg=True), cp.Parameter(value=2.0)
    solve(problem := minimize(x, x >= a * b**2))
    report = sensitivity(problem)
    assert report[b].up == approx(4)
    assert np.isnan(report[b].increase)
    assert report[a].increase == np.inf


@pytest.mark.parametrize("offset", [1e-3, 1e-5, 1e-7, 0.0, -1e-7, -1e-5])
def test_price_of_weakly_active_row_matches_closed_form(offset):
    x, limit = cp.Variable(2), np.sqrt(0.5) + offset
    upper_bound = x[0] <= limit
    solve(problem := maximize(cp.sum(x), cp.norm(x) <= 1, upper_bound))
    expected = 1 - limit / np.sqrt(1 - limit**2) if offset < 0 else 0.0
    assert shadow_prices(problem)[upper_bound] == approx(expected, rel=1e-2, abs=0.0)


@pytest.mark.parametrize("offset", [1e-3, 1e-7, -1e-7])
def test_price_of_weakly_active_cone_is_zero_or_unknown(offset):
    x, radius = cp.Variable(2), np.sqrt(0.5)
    disk = cp.norm(x - [0, radius]) <= radius + offset
    solve(problem := maximize(cp.sum(x), cp.norm(x) <= 1, disk))
    item = sensitivity(problem)[disk]
    if offset > 0:
        assert item.up == 0
    else:
        assert np.isnan(item.up)
        assert "too close to binding" in item.reason


@pytest.mark.parametrize("weight", [1e3, 1e6, 1e9])
def test_slope_in_small_objective_term_is_not_zero(weight):
    x, y = cp.Variable(2), cp.Variable()
    lower_bound = x[0] >= 1
    solve(smooth_problem := minimize(cp.norm(x) + weight * y, lower_bound, x[1] >= 1, y >= 1))
    assert sensitivity(smooth_problem)[lower_bound].up == approx(np.sqrt(0.5), rel=1e-5)
    upper_bound = x[0] <= 1
    solve(nonsmooth_problem := maximize(x[0] + weight * y, cp.norm(x) <= 1, upper_bound, y <= 1))
    down = sensitivity(nonsmooth_problem)[upper_bound].down
    assert down == approx(1, rel=1e-3) or np.isnan(down)
