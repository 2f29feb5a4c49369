"""A geometric program is solved and verified as its `LogProblem`. This moves solutions between the two."""

import cvxpy as cp

from cvxcases.canonicalization.convexity import require_geometric
from cvxcases.canonicalization.geometric import LogProblem, is_only_geometric
from cvxcases.canonicalization.internals import (
    clear_solution,
    get_dense_value,
    is_solved_by_cvxpy_as_geometric,
    set_compilation_time,
)
from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.canonicalization.problems import build_unsolved_error
from cvxcases.solving.record import SolveRecord, get_solve_record, update_solve_record


def is_solved_as_geometric(problem: cp.Problem) -> bool:
    """Return whether the values on `problem` came from a solve with `gp=True`, ours or CVXPY's."""
    return get_solve_record(problem).is_geometric or is_solved_by_cvxpy_as_geometric(problem)


def require_convex_solution(problem: cp.Problem, variables: list[cp.Variable] | None = None) -> None:
    """Raise unless the `variables` of `problem` have values, and its multipliers belong to its own constraints."""
    if is_solved_as_geometric(problem):
        raise ValueError("problem was solved with gp=True, so its multipliers belong to its logarithmic form.")
    if any(get_dense_value(variable) is None for variable in variables or problem.variables()):
        raise build_unsolved_error(problem)


def get_log_problem(problem: cp.Problem) -> LogProblem:
    require_geometric(problem)
    log_problem = get_solve_record(problem).log_problem
    if log_problem is None or log_problem.has_changed_bounds():
        log_problem = LogProblem(problem)
        update_solve_record(problem, log_problem=log_problem)
    return log_problem


def get_solved_convex_problem(problem: cp.Problem) -> cp.Problem:
    """Return the convex problem that the values on `problem` solve: itself, or its `LogProblem` with those values."""
    if is_solved_as_geometric(problem) or (problem.status is None and is_only_geometric(problem)):
        return copy_solution_to_log_problem(problem)
    return problem


def copy_solution_to_log_problem(problem: cp.Problem) -> LogProblem:
    log_problem = get_log_problem(problem)
    log_problem.copy_solution_from(problem)
    record = get_solve_record(problem)
    _copy_record(record, log_problem, record.parameters, is_geometric=False)
    return log_problem


def copy_solution_from_log_problem(log_problem: LogProblem, problem: cp.Problem) -> None:
    clear_solution(problem)
    log_problem.copy_solution_to(problem)
    set_compilation_time(problem, log_problem.compilation_time)
    _copy_record(get_solve_record(log_problem), problem, ParameterValues.from_problem(problem), is_geometric=True)


def _copy_record(
    record: SolveRecord, target: cp.Problem, parameters: ParameterValues | None, *, is_geometric: bool
) -> None:
    update_solve_record(
        target,
        solution=target.solution,
        parameters=parameters,
        data_error=record.data_error,
        is_geometric=is_geometric,
        failure_advice=record.failure_advice,
    )
