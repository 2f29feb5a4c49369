"""The values, signs and indexing of `duals` and `shadow_prices`."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import C, maximize, minimize

from cvxcases import duals, shadow_prices, solve

TARGET = np.array([-3.0, 4.0])


@pytest.mark.parametrize("loss", [cp.sum_squares, lambda r: cp.sum(cp.huber(r, 10))])
@pytest.mark.parametrize(
    ("attribute", "expected"), [({"nonneg": True}, [6, 0]), ({"nonpos": True}, [0, 8]), ({"bounds": [-1, 1]}, [4, -6])]
)
def test_multipliers_of_variable_attributes_match_closed_form(loss, attribute, expected):
    x = cp.Variable(2, name="x", **attribute)
    problem = minimize(loss(x - TARGET))
    problem.solve(solver="CLARABEL")
    assert duals(problem)[x] == pytest.approx(expected, abs=1e-5)
    assert duals(problem)["x"] == pytest.approx(expected, abs=1e-5)


def test_multiplier_of_psd_attribute_matches_closed_form():
    X = cp.Variable((3, 3), PSD=True)
    problem = minimize(cp.trace(C @ X), cp.trace(X) == 1)
    problem.solve(solver="CLARABEL")
    assert duals(problem)[X] == pytest.approx(C - np.linalg.eigvalsh(C)[0] * np.eye(3), abs=1e-6)


@pytest.mark.parametrize("solver", ["CLARABEL", "HIGHS"])
def test_duplicated_constraint_gets_total_multiplier(solver):
    x = cp.Variable()
    lower_bound = x >= 1
    problem = minimize(3 * x, lower_bound, lower_bound)
    problem.solve(solver=solver)
    assert duals(problem)[lower_bound] == pytest.approx(3)


def test_lookup_by_label_requires_unique_label():
    x = cp.Variable(2)
    constraints = [(x[0] >= 1).set_label("a"), (x[1] >= 1).set_label("b"), (x[1] <= 2).set_label("b")]
    problem = minimize(2 * x[0] + x[1], *constraints)
    problem.solve()
    multipliers = duals(problem)
    assert multipliers["a"] == pytest.approx(2)
    assert list(multipliers) == constraints
    assert "c" not in multipliers
    with pytest.raises(KeyError, match="2 entries"):
        multipliers["b"]


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize(
    "build_constraint",
    [
        lambda x, b: x == b,
        lambda x, b: cp.Constant(b) == x,
        lambda x, b: x >= b,
        lambda x, b: cp.Constant(b) <= x,
        lambda x, b: -x <= b - 6,
        lambda x, b: cp.Constant(b - 6) >= -x,
        lambda x, b: cp.NonNeg(x - b),
        lambda x, b: x * np.eye(1) >> b * np.eye(1),
    ],
)
def test_prices_match_finite_differences(sense, build_constraint):
    def solve_with_bound(b):
        x = cp.Variable()
        problem = minimize(x**2, build_constraint(x, b)) if sense > 0 else maximize(-(x**2), build_constraint(x, b))
        problem.solve(solver="CLARABEL")
        return problem

    problem = solve_with_bound(3.0)
    slope = (solve_with_bound(3.01).value - solve_with_bound(2.99).value) / 0.02
    assert abs(slope) == pytest.approx(6, rel=1e-4)
    assert shadow_prices(problem)[problem.constraints[0]] == pytest.approx(slope, rel=1e-4)


def test_prices_are_correct_after_inaccurate_solve():
    purchases = cp.Variable(3)
    weight_error = (np.array([30_000, 90_000, 30_000]) + purchases) / 200_000 - [0.5, 0.3, 0.2]
    problem = minimize(cp.sum_squares(weight_error), purchases >= 0, (cp.sum(purchases) == 50_000).set_label("cash"))
    problem.solve(solver="OSQP")
    assert shadow_prices(problem)["cash"] == pytest.approx(2 * (0.4 - 0.5) / 200_000)


def test_error_for_infeasible_problem_suggests_conflicts():
    x = cp.Variable()
    problem = minimize(x, x >= 1, x <= 0)
    solve(problem)
    with pytest.raises(ValueError, match="conflicts"):
        duals(problem)
