"""`SolveRecord`: all that cvxcases keeps on a `cvxpy.Problem` between calls."""

import time
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import cvxpy as cp

from cvxcases.canonicalization.canonical_problem import canonicalize_problem
from cvxcases.canonicalization.geometric import LogProblem
from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.settings import DEFAULT_SETTINGS, Settings
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR

RECORD_ATTRIBUTE = "_cvxcases_record"


@dataclass(frozen=True)
class SolveRecord:
    """The first two fields are caches, which save time. The others describe the solve that gave `solution`.

    Those have their defaults if the values on the problem came from another solver.
    """

    problem_solver: ProblemSolver | None = None
    log_problem: LogProblem | None = None  # the convex form of a geometric program
    solution: Any = None  # `problem.solution` after that solve
    parameters: ParameterValues | None = None
    data_error: float = DEFAULT_DATA_ERROR
    is_geometric: bool = False
    failure_advice: str | None = None  # the likely cause, if the result was not certified

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        """Pickle it without the caches. A problem that another solver solved then unpickles without cvxcases."""
        if self.solution is None:
            return NoneType, ()
        outcome = self.solution, self.parameters, self.data_error, self.is_geometric, self.failure_advice
        return SolveRecord, (None, None, *outcome)


EMPTY_RECORD = SolveRecord()


def get_solve_record(problem: cp.Problem) -> SolveRecord:
    record = getattr(problem, RECORD_ATTRIBUTE, None) or EMPTY_RECORD
    if record.solution is not None and record.solution is not problem.solution:
        return SolveRecord(record.problem_solver, record.log_problem)
    return record


def update_solve_record(problem: cp.Problem, **changes: Any) -> None:
    setattr(problem, RECORD_ATTRIBUTE, replace(get_solve_record(problem), **changes))


def get_problem_solver(problem: cp.Problem, settings: Settings = DEFAULT_SETTINGS) -> ProblemSolver:
    """Canonicalize `problem` at its current Parameter values, and return the solver for the result.

    Every tool starts here, so all of them see the same conic program. The previous solver and its verified bounds are
    reused if nothing has changed and `settings.warm_start` allows it.
    """
    solver = get_solve_record(problem).problem_solver
    start_time = time.perf_counter()
    try:
        model = canonicalize_problem(problem, solver.model if solver else None)
    except BaseException:
        update_solve_record(problem, problem_solver=None)  # its model may be partly updated
        raise
    if solver is None or not settings.warm_start or not solver.is_valid_for(model, settings.data_error):
        solver = ProblemSolver(model, settings.data_error)
        update_solve_record(problem, problem_solver=solver)
    solver.canonicalization_time = time.perf_counter() - start_time
    return solver
