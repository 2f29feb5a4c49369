"""`CaseProblem.solve` reports a fallback solver, returns `optimal` only if certified, and leaves no stale state."""

import cvxpy as cp
import numpy as np
import pytest
from table import noisy, y

import cvxcases as cc
from cvxcases.cases import formulation
from cvxcases.cases.hinge.methods import HingeMethods


@pytest.fixture
def problem():
    problem = cc.svm_primal(noisy, y)
    problem.solve()
    return problem


@pytest.fixture
def faulty_structured_method(monkeypatch, problem):
    """Make the structured method return a suboptimal point, after `problem` has been solved correctly."""
    monkeypatch.setattr(HingeMethods, "_generate_raw_solutions", lambda *_: [(np.ones(4), 0.0, np.full(40, 0.5), 1)])


def test_solve_falls_back_to_a_general_solver(problem, faulty_structured_method):
    assert problem.value == pytest.approx(problem.solve())
    assert problem.status == "optimal"
    assert problem.solver_stats.solver_name == "PIQP"
    assert cc.certify(problem).ok


def test_uncertified_solution_has_status_optimal_inaccurate(problem, faulty_structured_method, monkeypatch):
    monkeypatch.setattr(formulation, "FALLBACK_NONZEROS", 10)
    with pytest.warns(UserWarning, match="could not be certified"):
        problem.solve()
    assert problem.status == "optimal_inaccurate"
    assert not cc.certify(problem).ok


def test_interrupted_solve_clears_the_previous_solution(problem, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(HingeMethods, "_generate_raw_solutions", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        problem.solve()
    assert problem.status is None
    assert problem.value is None
    with pytest.raises(ValueError, match="not been solved"):
        _ = problem.result
    with pytest.raises(ValueError, match="not been solved"):
        cc.certify(problem)


def test_mutating_a_variable_value_affects_certify_but_not_result(problem):
    weights = problem.result.weights
    problem.var_dict["w"].value[0] += 1
    assert not cc.certify(problem).ok
    assert (problem.result.weights == weights).all()


def test_solver_options_require_an_explicit_solver(problem, capsys):
    with pytest.raises(TypeError, match="max_iter is an option for a solver"):
        problem.solve(max_iter=5)
    problem.solve(verbose=True)
    assert "CVXCASES" in capsys.readouterr().out


def test_infeasible_socp_is_certified():
    problem = cc.socp([1.0], [([[1.0]], [0], [0], 1), ([[1.0]], [-5], [0], 1)])
    assert problem.solve() == np.inf
    assert problem.status == cp.INFEASIBLE
    assert cc.certify(problem).ok
    with pytest.raises(ValueError, match="infeasible"):
        _ = problem.result
