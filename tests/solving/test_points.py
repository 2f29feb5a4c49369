"""Accuracy of the variables' values: exact for a linear or quadratic program, and six digits with nonlinear cones."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import minimize
from pytest import approx
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from cvxcases import certify, solve
from cvxcases.solving.record import get_problem_solver


@pytest.mark.parametrize("shape", [(20, 12), (100, 150), (300, 200)])
def test_lasso_solution_has_exact_zeros(shape):
    rng = np.random.default_rng(0)
    X, expected_weights = rng.standard_normal(shape), np.zeros(shape[1])
    expected_weights[:5] = rng.uniform(1, 2, 5)
    # The residual that makes the planted weights optimal, provided that no other column is as correlated with it.
    residual = np.linalg.lstsq(X[:, :5].T, np.ones(5), rcond=None)[0]
    X[:, 5:] /= np.maximum(1.5 * np.abs(residual @ X[:, 5:]), 1.0)
    w = cp.Variable(shape[1])
    assert solve(minimize(cp.sum_squares(X @ w - X @ expected_weights - residual) / 2 + cp.norm1(w))).ok
    assert not w.value[5:].any()
    assert w.value[:5] == approx(expected_weights[:5], rel=1e-9)


@pytest.mark.parametrize("n", [4, 12, 40])
@pytest.mark.parametrize("max_cost", [2, 100])
def test_assignment_is_integral_even_with_ties(n, max_cost):
    cost = np.random.default_rng(n).integers(1, max_cost + 1, (n, n))
    assignment = cp.Variable((n, n), nonneg=True)
    problem = minimize(
        cp.sum(cp.multiply(cost, assignment)), cp.sum(assignment, axis=0) == 1, cp.sum(assignment, axis=1) == 1
    )
    assert solve(problem).ok
    assert set(assignment.value.ravel()) == {0, 1}
    assert problem.value == cost[linear_sum_assignment(cost)].sum()


def test_solution_is_exact_with_variables_of_very_different_magnitudes():
    large, small = cp.Variable(2, nonneg=True), cp.Variable(2, bounds=[0, 5])
    inactive_constraint = small[0] <= 3
    assert solve(minimize([1, 2] @ (large + small), cp.sum(large) >= 1e7, cp.sum(small) >= 1, inactive_constraint)).ok
    assert large.value.tolist() == [1e7, 0]
    assert small.value.tolist() == [1, 0]
    assert inactive_constraint.dual_value == 0


def test_decaying_solution_is_not_truncated_to_zero():
    """The regulator of `x' = x + u` with unit costs multiplies the state by `2 - phi` in each step."""
    x, u = cp.Variable(61), cp.Variable(60)
    decay_factor = (3 - np.sqrt(5)) / 2
    problem = minimize(cp.sum_squares(x) + cp.sum_squares(u), x[0] == 1, x[1:] == x[:-1] + u, cp.abs(u) <= 2)
    assert solve(problem).ok
    assert get_problem_solver(problem).analysis.stored.bounds.has_complementary_pair
    assert x.value[:45] == approx(decay_factor ** np.arange(45), rel=1e-9, abs=0)


def test_small_violation_of_a_row_forced_to_zero_is_tolerated():
    x = cp.Variable(3, nonneg=True)
    problem = minimize(cp.sum_squares(x - 2), x[0] + x[1] == 0, x[1] + x[2] <= 1)
    solve(problem)
    x.value = x.value + np.array([5e-10, 0, 0])
    assert certify(problem).ok


# Each of these returns an objective with weights `w`, its minimizer on `sum(x) = 1`, and that constraint's multiplier.
def build_log_objective(w, x):
    return -w @ cp.log(x), w / w.sum(), w.sum()


def build_entropy_objective(w, x):
    return -w @ x - cp.sum(cp.entr(x)), softmax(w), np.log(np.exp(w).sum()) - 1


def build_sqrt_objective(w, x):
    return -w @ cp.sqrt(x), w**2 / (w @ w), np.sqrt(w @ w) / 2


def build_power_objective(w, x):
    expected_x = w ** (1 / 0.7) / np.sum(w ** (1 / 0.7))
    return -w @ cp.power(x, 0.3, approx=False), expected_x, 0.3 * w[0] * expected_x[0] ** -0.7


@pytest.mark.parametrize("n", [3, 30, 200])
@pytest.mark.parametrize(
    "build_objective", [build_log_objective, build_entropy_objective, build_sqrt_objective, build_power_objective]
)
def test_budget_allocation_and_multiplier_match_the_closed_form(build_objective, n):
    x = cp.Variable(n)
    objective, expected_x, expected_multiplier = build_objective(np.random.default_rng(n).uniform(0.5, 2, n), x)
    budget = cp.sum(x) == 1
    assert solve(minimize(objective, budget)).ok
    assert x.value == approx(expected_x, abs=1e-6 * expected_x.max())
    assert budget.dual_value == approx(expected_multiplier, rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_log_det_solution_is_the_inverse_covariance(seed):
    S = np.cov(np.random.default_rng(seed).standard_normal((5, 20)))
    K = cp.Variable((5, 5), symmetric=True)
    assert solve(minimize(cp.trace(S @ K) - cp.log_det(K))).ok
    assert K.value == approx(np.linalg.inv(S), abs=1e-6 * np.abs(K.value).max())


def test_optimum_that_cancels_to_zero_in_mixed_units_is_certified():
    x = cp.Variable(2, nonneg=True)
    problem = minimize(2 * x[0] - 2e-4 * x[1], x[0] - 1e-4 * x[1] == 0, 0.7 * x[0] >= 0.3, x[0] <= 9)
    assert solve(problem).ok
    assert problem.value == approx(0, abs=1e-14)


def test_empty_constraint_with_its_constant_first_is_ignored():
    x = cp.Variable(2)
    assert solve(minimize(cp.sum(x), x[:0] >= 2, x >= 1)).ok
    assert x.value.tolist() == [1, 1]
