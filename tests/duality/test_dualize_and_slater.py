"""The structure and pickling of the problem that `dualize` returns, and the results of `slater`."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MODELS, minimize, with_variables

from cvxcases import certify, dualize, slater


def test_dual_is_vectorized_and_has_quadratic_objective():
    x = cp.Variable((50, 3))
    dual = dualize(minimize(cp.sum_squares(x - 1), *(cp.norm(row) <= 1 for row in x)))
    assert [constraint.label for constraint in dual.constraints] == ["stationarity", "nonneg", "soc_4"]
    assert dual.objective.expr.is_quadratic()
    assert not dual.objective.expr.is_affine()


def test_recover_raises_if_dual_is_unsolved_or_stale():
    problem = MODELS["lp parameter"]()
    dual = dualize(problem)
    with pytest.raises(ValueError, match="not solved"):
        dual.recover()
    dual.solve()
    assert problem.status is None
    assert problem.variables()[0].value is None
    problem.parameters()[1].value = 5.0
    with pytest.raises(ValueError, match="Parameter has changed"):
        dual.recover()


def test_pickling_preserves_solution_of_dual():
    problem = MODELS["lasso"]()
    value, dual = problem.solve(), dualize(problem)
    dual.solve(solver="CLARABEL")
    unpickled = pickle.loads(pickle.dumps(dual))
    assert unpickled.value == pytest.approx(value)
    assert certify(unpickled).ok


def test_slater_maximizes_margin():
    x = cp.Variable(2, name="x")
    result = slater(minimize(x[0], cp.norm(x) <= 5, x[0] == 3))
    assert result.holds
    assert result.margin == pytest.approx(2)
    assert result.point[x] == pytest.approx([3, 0], abs=1e-4)
    assert result.point["x"] is result.point[x]
    assert x.value is None


def test_affine_inequalities_need_not_be_strict():
    x = cp.Variable()
    assert slater(minimize(x, x >= 1, x <= 1)).margin == np.inf
    assert slater(minimize(x, x >= 1, x <= 1, x**2 <= 2)).margin == pytest.approx(1)


@pytest.mark.parametrize("name", MODELS)
def test_slater_holds_on_the_catalogue(name):
    assert slater(MODELS[name]()).holds


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_slater_is_invariant_to_scaling(scale):
    x = cp.Variable(2)
    assert slater(minimize(x[0], scale * cp.norm(x) <= scale)).holds
    assert not slater(minimize(x[0], scale * cp.norm(x) <= scale, x[0] >= 1)).holds


@pytest.mark.parametrize(
    "build_problem",
    [
        with_variables(())(lambda x: minimize(x, x**2 <= 0)),
        with_variables(())(lambda x: minimize(x, x >= 1, x <= 0)),
        with_variables(())(lambda x: minimize(x, cp.sqrt(x) >= 0, x <= 0)),
        with_variables(2)(lambda x: minimize(x[1], cp.SOC(x[0], x))),
        with_variables((2, 2), PSD=True)(lambda X: minimize(X[0, 1], X[0, 0] == 0)),
    ],
)
def test_slater_fails_without_strictly_feasible_point(build_problem):
    result = slater(build_problem())
    assert not result.holds
    assert result.margin <= 0
    assert result.point is None
