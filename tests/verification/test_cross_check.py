"""The cross-check detects an incorrect canonicalization by evaluating the user's own expressions."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MAY_BE_UNCERTIFIED, maximize
from pytest import approx

from cvxcases import certify, solve
from cvxcases.canonicalization import canonical_problem
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.core.program import map_entries


@pytest.fixture
def miscompile_7_as_1(monkeypatch):
    """Inject a fault that replaces each coefficient of magnitude 7 in `A` and `c` by its sign."""
    build_program = canonical_problem.build_program

    def build_faulty_program(*arguments):
        program = build_program(*arguments)
        A = map_entries(program.A, lambda data: np.where(np.abs(data) == 7, np.sign(data), data))
        return replace(program, A=A, c=np.where(np.abs(program.c) == 7, np.sign(program.c), program.c))

    monkeypatch.setattr(canonical_problem, "build_program", build_faulty_program)


@pytest.mark.parametrize(
    "build_problem",
    [
        lambda x: maximize(x[1], x[0] + 7 * x[1] <= 4),
        lambda x: maximize(x[1], cp.norm(cp.multiply([1, 7], x)) <= 4),
        lambda x: maximize(x[1], cp.SOC(4, cp.multiply([1, 7], x))),
        lambda x: maximize(7 * x[1], x <= 1),
    ],
)
@MAY_BE_UNCERTIFIED
def test_miscompiled_coefficient_is_not_certified(miscompile_7_as_1, build_problem):
    assert not solve(build_problem(cp.Variable(2, nonneg=True))).ok


@MAY_BE_UNCERTIFIED
def test_reason_names_miscompiled_constraint_even_if_inactive(miscompile_7_as_1):
    x = cp.Variable(2, nonneg=True)
    certificate = solve(maximize(cp.sum(x), x <= 1, (7 * x[0] <= 3).set_label("cap")))
    assert "'cap' differs from its canonical form" in certificate.reason
    assert (certificate.lower, certificate.upper) == (-np.inf, np.inf)


@MAY_BE_UNCERTIFIED
def test_parameter_loop_detects_miscompilation_that_did_not_affect_earlier_solutions(miscompile_7_as_1):
    x, profit = cp.Variable(2, nonneg=True), cp.Parameter(2)
    problem = maximize(profit @ x, x[0] + 7 * x[1] <= 4)
    for profit.value in ([1, 0.1], [2, 0.1], [3, 0.1]):  # x[1] is 0 at these optima, so its coefficient has no effect
        assert solve(problem).ok
    profit.value = [0.1, 1]
    assert not solve(problem).ok


def test_parameter_loop_reevaluates_only_constraints_that_can_change(monkeypatch):
    x, budget = cp.Variable(3), cp.Parameter()
    fixed_constraints = [x[0] <= 1, x[1] <= x[0]]
    changing_constraints = [cp.sum(x) <= budget, cp.cumsum(x) >= -9, cp.abs(x[2]) <= 5]
    problem = maximize(np.array([3, 2, 1]) @ x, *fixed_constraints, *changing_constraints)
    for budget.value in (1, 2):
        assert solve(problem).ok
    evaluated_ids = []
    evaluate = Evaluation.__call__

    def record_evaluation(self, root):
        evaluated_ids.append(id(root))
        return evaluate(self, root)

    monkeypatch.setattr(Evaluation, "__call__", record_evaluation)
    budget.value = 3
    assert solve(problem).ok
    assert problem.value == approx(6)
    is_evaluated = [id(constraint.args[0]) in evaluated_ids for constraint in problem.constraints]
    assert is_evaluated == [False, False, True, True, True]


def test_certify_detects_constant_modified_after_parameter_loop():
    x, profit, cap = cp.Variable(2), cp.Parameter(2), cp.Constant([4.0, 5.0])
    problem = maximize(profit @ x, x <= cap)
    for profit.value in ([1, 2], [2, 1], [3, 1]):
        assert solve(problem).ok
    cap.value[0] = 3.0
    assert not certify(problem).ok
