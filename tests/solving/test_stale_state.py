"""No result depends on state that an earlier call, or an edit, has left on a problem."""

import multiprocessing
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import MODELS, maximize, minimize
from pytest import approx
from table import noisy, y

from cvxcases import certify, solve, svm_dual


@pytest.mark.parametrize("run_first", [solve, lambda problem: problem.solve(solver="CLARABEL")])
@pytest.mark.parametrize("transform", [lambda a: a, lambda a: (2 * a) / 2, lambda a: cp.sqrt(cp.square(a))])
def test_constant_edited_in_place_is_canonicalized_again(transform, run_first):
    a, x = cp.Constant(np.ones(2)), cp.Variable(2)
    run_first(problem := minimize(cp.sum(x), transform(a) @ x >= 3, x >= 0, x <= 1))
    assert problem.status == "infeasible"
    a.value[1] = 6.0
    assert not certify(problem).ok
    assert solve(problem).ok
    assert problem.value == approx(0.5)


@pytest.mark.parametrize("run_first", [solve, lambda problem: problem.solve(solver="CLARABEL")])
@pytest.mark.parametrize("convert", [np.array, sp.csc_array])
def test_edited_coefficient_of_a_variable_at_zero_is_detected(convert, run_first):
    a, x = cp.Constant(convert([[2.0, 1.0]])), cp.Variable(2, nonneg=True)
    run_first(problem := minimize(cp.sum(x), a @ x >= 2))
    a.value[0, 1] = 4.0
    certificate = certify(problem)
    assert not certificate.ok
    assert certificate.upper == approx(0.5)


@pytest.mark.parametrize("build_cone", [lambda t, x: x <= t, cp.SOC, lambda t, x: cp.norm(x) <= t])
def test_edited_bound_of_a_cone_is_used_by_the_next_solve(build_cone):
    x, limit = cp.Variable(1), cp.Constant(np.array([2.0]))
    assert solve(problem := maximize(cp.sum(x), build_cone(limit, x))).ok
    limit.value[0] = 1.0
    assert not certify(problem).ok
    assert solve(problem).ok
    assert problem.value == approx(1)


def test_edit_that_changes_a_sign_is_rejected():
    weights, x = cp.Constant(np.ones(2)), cp.Variable(2)
    problem = minimize(weights @ cp.abs(x) + 1, x <= 1, x >= -1)
    assert solve(problem).ok
    weights.value[0] = -1.0
    assert not certify(problem).ok
    with pytest.raises(ValueError, match="edited in place"):
        solve(problem)


def test_nan_problem_value_is_reported_with_the_correct_value():
    x = cp.Variable()
    problem = minimize(x**1.5 + x + 1)
    problem.solve(solver="CLARABEL")
    x.value = -1e-10
    problem.solution.primal_vars[x.id] = x.value
    problem._value = np.nan
    certificate = certify(problem)
    assert certificate.ok
    assert "problem.value is nan" in certificate.reason
    assert "the value is 1," in certificate.reason


def build_problem_with_many_optima():
    x = cp.Variable(2, name="x")
    return minimize(cp.square(cp.sum(x) - 2) + cp.sum(x), x >= 0, x[0] + 2 * x[1] <= 2)


@pytest.mark.parametrize("solver", ["CLARABEL", "OSQP", "SCS"])
def test_cold_solve_equals_the_solve_of_a_new_problem(solver):
    new_problem = build_problem_with_many_optima()
    solve(new_problem)
    problem = build_problem_with_many_optima()
    problem.solve(solver=solver)
    certify(problem)
    solve(problem, solver=solver)
    problem.solve(method="cvxcases", warm_start=False)
    assert problem.var_dict["x"].value.tolist() == new_problem.var_dict["x"].value.tolist()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_cold_solve_of_a_builder_equals_a_new_one(kernel):
    C = cp.Parameter(pos=True, value=30.0)
    problem = svm_dual(noisy, y, C, kernel=kernel)
    problem.solve()
    C.value = 0.7
    problem.solve(warm_start=False)
    new_problem = svm_dual(noisy, y, 0.7, kernel=kernel)
    new_problem.solve()
    assert problem.result.alpha.tolist() == new_problem.result.alpha.tolist()


def test_solve_discards_the_derivative_of_an_earlier_solution():
    x, target = cp.Variable(), cp.Parameter(value=1.0)
    problem = minimize(cp.square(x - target))
    problem._solver_cache[cp.DIFFCP] = {}  # as `requires_grad=True` leaves it
    problem.solve(method="cvxcases")
    for differentiate in (problem.backward, problem.derivative):
        with pytest.raises(ValueError, match="requires_grad"):
            differentiate()


@pytest.mark.filterwarnings("ignore:.*(sparse CVXPY|SCIPY|backend)")
@pytest.mark.parametrize("name", MODELS)
def test_unpacking_the_solution_changes_nothing(name):
    solve(problem := MODELS[name]())
    multipliers = [dual for constraint in problem.constraints for dual in constraint.dual_variables]
    expected = [dual.value for dual in multipliers]
    problem.unpack(problem.solution)
    for dual, value in zip(multipliers, expected, strict=True):
        assert np.array_equal(dual.value, value)


HIGHS_AFTER_SOLVE_SCRIPT = """
import multiprocessing, threading, cvxpy as cp, cvxcases

def solve_integer_program():
    n = cp.Variable(4, integer=True)
    cp.Problem(cp.Maximize([5, 4, 3, 7] @ n), [[2, 3, 1, 4] @ n <= 9.5, n >= 0]).solve(solver="HIGHS", threads=2)

x = cp.Variable((3, 3), nonneg=True)
problem = cp.Problem(cp.Minimize(cp.sum(x)), [cp.sum(x, 0) == 1, cp.sum(x, 1) == 1])
cvxcases.solve(problem)
cvxcases.solve(problem, solver="HIGHS", threads=4)
repr(cvxcases.sensitivity(problem))
child = multiprocessing.get_context("fork").Process(target=solve_integer_program, daemon=True)
child.start()
child.join(100)
print(threading.active_count(), child.exitcode, problem.solve(solver="HIGHS", threads=3))
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_highs_scheduler_is_not_started_on_the_calling_thread():
    output = subprocess.check_output([sys.executable, "-c", HIGHS_AFTER_SOLVE_SCRIPT], text=True)
    assert output.split() == ["1", "0", "3.0"]
