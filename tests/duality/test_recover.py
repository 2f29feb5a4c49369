"""`dualize` and `recover` with infinite bounds, changed data, and atoms that CVXPY canonicalizes inexactly."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import maximize, minimize, with_variables

from cvxcases import certify, dualize, lagrangian


def solve_dual(problem):
    dual = dualize(problem)
    dual.solve(solver="CLARABEL")
    return dual


@pytest.mark.parametrize("bound", [1e20, 1e30, np.inf])
@pytest.mark.parametrize("as_attribute", [False, True])
def test_huge_bound_is_treated_as_infinite(bound, as_attribute):
    x = cp.Variable(2, bounds=[-bound, np.array([1, bound])] if as_attribute else None)
    bounds = [] if as_attribute else [x <= [1, bound]]
    problem = cp.Problem(cp.Maximize(cp.sum(x)), [x[1] <= 3, *bounds])
    dual = solve_dual(problem)
    dual.recover()
    assert dual.value == pytest.approx(4)
    assert x.value == pytest.approx([1, 3])


def build_with_cone_exponent(p, x):
    return cp.Problem(cp.Minimize(cp.sum(x)), [cp.PowCone3D(x[0], x[1], 2.0, p)])


def build_with_perspective(p, x):
    s = cp.Variable(nonneg=True)
    return cp.Problem(cp.Minimize(cp.perspective(cp.sum_squares(x - p), s)), [s == 1, x <= 0])


def build_with_huber_threshold(p, x):
    return cp.Problem(cp.Minimize(cp.sum(cp.huber(x, p))), [x >= 1])


def build_with_variable_bound(p, x):
    return cp.Problem(cp.Minimize(cp.Variable(bounds=[p, 1])))


@pytest.mark.parametrize(
    "build_problem",
    [build_with_cone_exponent, build_with_perspective, build_with_huber_threshold, build_with_variable_bound],
)
def test_recover_detects_change_of_nested_parameter(build_problem):
    p = cp.Parameter(nonneg=True, value=0.3)
    problem = build_problem(p, cp.Variable(2))
    dual = solve_dual(problem)
    p.value = 0.6
    with pytest.raises(ValueError, match="Parameter has changed"):
        dual.recover()
    assert problem.status is None
    assert pickle.loads(pickle.dumps(dual)).status is None
    p.value = 0.3
    dual.recover()
    assert problem.value == pytest.approx(dual.value, rel=1e-6)


def test_recover_detects_change_of_sparse_parameter():
    A, x = cp.Parameter((2, 2), sparsity=([0, 1], [0, 1])), cp.Variable(2)
    A.value_sparse = sp.coo_array(np.diag([1.0, 2.0]))
    problem = cp.Problem(cp.Minimize(cp.sum(x)), [A @ x >= 1])
    dual = solve_dual(problem)
    dual.recover()
    assert x.value == pytest.approx([1, 0.5])
    A.value_sparse = sp.coo_array(np.diag([1.0, 3.0]))
    with pytest.raises(ValueError, match="Parameter has changed"):
        dual.recover()


def test_recover_overwrites_geometric_solution():
    x = cp.Variable(pos=True)
    problem = cp.Problem(cp.Minimize(x**2), [x >= 2])
    problem.solve(gp=True)
    solve_dual(problem).recover()
    assert certify(problem).ok
    assert problem.constraints[0].dual_value == pytest.approx(4, rel=1e-4)


# CVXPY's canonicalization of each problem is not equivalent to it. Each value is a builder and the true optimum.
INEXACT_CANONICALIZATIONS = {
    "complex squares": (
        with_variables((4, 3), complex=True)(
            lambda Z: minimize(cp.real(Z[0, 0]), cp.sum_squares(Z, axis=1) <= 7, Z == 1 + 1j)
        ),
        1,
    ),
    "small eigenvalue": (
        with_variables(2)(lambda x: maximize(x[1], cp.quad_form(x, np.diag([1, 1e-11])) <= 1)),
        1e11**0.5,
    ),
    "eigenvalues": (
        with_variables((2, 2), symmetric=True)(lambda X: minimize(cp.lambda_sum_largest(X, 3), X >> np.eye(2))),
        2,
    ),
    "selections": (with_variables(2)(lambda x: minimize(cp.sum(x), x[[True, True]] == [1, 2], x[[1, 1]] == 2)), 3),
    "exponent": (with_variables(())(lambda x: minimize(cp.power(x, 1.0004), x >= 1e3)), 1e3**1.0004),
    "p-norm": (with_variables(9)(lambda x: minimize(cp.pnorm(x, 1.667), cp.sum(x) == 9)), 9 ** (1 / 1.667)),
}
DUAL_BUILDERS = {"dualize": dualize, "lagrangian": lambda problem: lagrangian(problem).dual()}


@pytest.mark.parametrize("method", DUAL_BUILDERS)
@pytest.mark.parametrize("name", INEXACT_CANONICALIZATIONS)
def test_dual_is_of_the_model_as_written(name, method):
    build_problem, optimum = INEXACT_CANONICALIZATIONS[name]
    assert DUAL_BUILDERS[method](build_problem()).solve(solver="CLARABEL") == pytest.approx(optimum, rel=1e-6)


@pytest.mark.parametrize("name", INEXACT_CANONICALIZATIONS)
def test_recover_gives_the_value_of_the_model_as_written(name):
    build_problem, optimum = INEXACT_CANONICALIZATIONS[name]
    problem = build_problem()
    solve_dual(problem).recover()
    assert problem.value == pytest.approx(optimum, rel=1e-6)


@pytest.mark.parametrize("method", DUAL_BUILDERS)
@pytest.mark.parametrize("atom", ["loggamma", "log_normcdf"])
def test_dual_of_approximated_atom_raises(atom, method):
    expression = getattr(cp, atom)(cp.Variable())
    with pytest.raises(ValueError, match=atom):
        DUAL_BUILDERS[method](minimize(expression if expression.is_convex() else -expression))


def test_recover_detects_constant_modified_in_place():
    x, cap = cp.Variable(2), cp.Constant([4.0, 5.0])
    dual = solve_dual(maximize(cp.sum(x), x <= cap))
    cap.value[0] = 3.0
    with pytest.raises(ValueError, match="has changed"):
        dual.recover()
