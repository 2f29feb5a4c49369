"""The duality tools on mixed-integer problems, compared with the same model with constants for its integers."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import minimize
from pytest import approx

from cvxcases import certify, conflicts, duals, relaxation, sensitivity, shadow_prices, solve


def build_unit_commitment(is_on, demand=120.0):
    power = cp.Variable(3, nonneg=True, name="power")
    constraints = {"demand": cp.sum(power) >= demand, "capacity": power <= cp.multiply([100, 50, 200], is_on)}
    cost = [20, 35, 80] @ power + np.array([100, 200, 300]) @ is_on
    return minimize(cost, *(constraint.set_label(label) for label, constraint in constraints.items()))


def build_binary_variable(kind):
    """Return a variable with three binary entries, declared as `kind`, and the constraints that this requires."""
    if kind == "finite set":
        is_on = cp.Variable(3, name="on")
        return is_on, [cp.FiniteSet(is_on, [0, 1])]
    attributes_by_kind = {
        "boolean": {"boolean": True},
        "listed": {"boolean": [(0,), (1,), (2,)]},
        "integer": {"integer": True, "bounds": [0, 1]},
    }
    return cp.Variable(3, name="on", **attributes_by_kind[kind]), []


@pytest.mark.parametrize("kind", ["boolean", "listed", "integer", "finite set"])
def test_prices_are_for_fixed_integers(kind):
    is_on, binary_constraints = build_binary_variable(kind)
    problem = build_unit_commitment(is_on) + minimize(0, *binary_constraints)
    fixed_problem = build_unit_commitment(np.array([1, 1, 0]))
    problem.solve(solver="HIGHS")
    solve(fixed_problem)
    initial_values = [variable.value.copy() for variable in problem.variables()]
    assert shadow_prices(problem)["demand"] == 35
    assert duals(problem)["demand"] == 35
    assert duals(problem)["capacity"][:2] == approx([15, 0])
    actual, expected = sensitivity(problem).to_dict(), sensitivity(fixed_problem).to_dict()
    assert {label: actual[label] for label in expected} == expected
    for function in (duals, shadow_prices, sensitivity):
        assert "integers are fixed" in str(function(problem))
        assert "integers are fixed" in function(problem)._repr_html_()
    assert all(map(np.array_equal, initial_values, [variable.value for variable in problem.variables()]))


def test_only_the_listed_entries_are_fixed():
    x = cp.Variable((2, 2), integer=[(0, 1)])
    lower_bound = x >= 0.5
    problem = minimize(cp.sum(x), lower_bound)
    problem.solve(solver="HIGHS")
    assert shadow_prices(problem)[lower_bound].tolist() == [[1, 0], [1, 1]]


def test_prices_raise_if_integer_solution_is_missing_or_stale():
    is_on, demand = cp.Variable(3, boolean=True), cp.Parameter(value=120.0)
    problem = build_unit_commitment(is_on, demand)
    with pytest.raises(ValueError, match="not been solved"):
        shadow_prices(problem)
    problem.solve(solver="HIGHS")
    assert sensitivity(problem)[demand].increase == 30
    demand.value = 90.0
    with pytest.raises(ValueError, match="Parameter has changed"):
        shadow_prices(problem)
    problem.solve(solver="HIGHS")
    minimize(-cp.sum(is_on)).solve(solver="HIGHS")
    with pytest.raises(ValueError, match="no longer"):
        shadow_prices(problem)


@pytest.mark.parametrize("kind", ["boolean", "listed"])
def test_conflicts_and_relaxation_use_continuous_relaxation(kind):
    problem = build_unit_commitment(build_binary_variable(kind)[0], 400.0)
    result = conflicts(problem)
    (conflict,) = result
    assert {label for label, _ in conflict.members} == {"demand", "capacity", "on: upper bound"}
    assert "continuous relaxation" in str(result)
    amounts = relaxation(problem)
    assert sum(map(np.sum, amounts.values())) == approx(50)
    assert list(relaxation(problem, ["demand"])) == problem.constraints[:1]


@pytest.mark.parametrize("function", [conflicts, relaxation])
def test_feasible_continuous_relaxation_warns(function):
    n = cp.Variable(integer=True)
    with pytest.warns(UserWarning, match="only its integers"):
        result = function(minimize(n, n >= 0.2, n <= 0.8))
    assert "only its integers" in str(result)


@pytest.mark.parametrize("function", [solve, certify])
def test_mixed_integer_error_suggests_a_solver(function):
    problem = build_unit_commitment(cp.Variable(3, boolean=True))
    problem.solve(solver="HIGHS")
    with pytest.raises(ValueError, match=r'problem.solve\(solver="HIGHS"\)'):
        function(problem)
