"""`solve`: canonicalize, run strategies until a solution is verified, and store that solution on the problem."""

import math
import time
import warnings
from typing import Any

import cvxpy as cp

from cvxcases._utils.limits import has_time_remaining
from cvxcases._utils.log import is_logging_enabled, log_message
from cvxcases.canonicalization import internals
from cvxcases.canonicalization.internals import SolverStats
from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.canonicalization.problems import get_objective_sign, require_problem
from cvxcases.solving.candidates import build_candidate, rank_certificate, store_candidate
from cvxcases.solving.certification import certify_values
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.diagnosis import diagnose_failure
from cvxcases.solving.formulation_protocol import SolveResult, get_formulation
from cvxcases.solving.geometric import copy_solution_from_log_problem, get_log_problem
from cvxcases.solving.named_solver import run_named_solver
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.record import get_problem_solver, update_solve_record
from cvxcases.solving.settings import Settings, parse_solve_options
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, DEFAULT_TOL

METHOD = "cvxcases"  # the `method` argument of `cvxpy.Problem.solve`
POSITIONAL_ARGUMENTS = ("solver", "warm_start", "verbose")  # of `cvxpy.Problem.solve`
MAX_INACCURATE_ERROR = 1e-3  # at the time limit, a larger gap or residual has the status "user_limit"


def solve(
    problem: cp.Problem,
    *,
    solver: Any = None,
    gp: bool = False,
    tol: float = DEFAULT_TOL,
    data_error: float = DEFAULT_DATA_ERROR,
    time_limit: float | None = None,
    warm_start: bool = True,
    verbose: bool = False,
    **options: Any,
) -> Certificate:
    """Solve a convex problem, and prove that the solution is optimal.

    The solver that suits the problem's structure runs first. If its solution cannot be verified, Clarabel runs on
    rescaled forms of the problem. The values, the multipliers and the status are stored on `problem`, as in CVXPY.

    Parameters
    ----------
    problem : cvxpy.Problem
        A convex, continuous problem.
    solver : str or solver instance, optional
        An installed CVXPY solver that runs first. If its solution cannot be verified, the default strategies follow.
        ``problem.solver_stats.solver_name`` is the solver whose solution was kept.
    gp : bool
        Whether `problem` is a geometric program. The value and the bounds are not in logarithms.
    tol : float
        The relative tolerance of the certificate, between 0 and 1.
    data_error : float
        The error of the data, relative to the terms that it was written in. With 0, the data is exact.
    time_limit : float, optional
        The seconds after which the best solution so far is kept. Canonicalization and single iterations are not
        interrupted.
    warm_start : bool
        Whether results that earlier calls verified for `problem` may be reused. With ``False``, the result is that of a
        new problem.
    verbose : bool
        Whether to print the log of iterations and certificates, which also goes to the logger ``"cvxcases"``.
    **options
        The options of `solver`, and the other keywords of ``cvxpy.Problem.solve``.

    Returns
    -------
    Certificate
        If it is not ``ok``, there is a warning that names the likely cause, and the status ends in ``_inaccurate``.
        If the time limit was reached far from the optimum, the status is ``user_limit``.

    Raises
    ------
    ValueError
        If `problem` is not convex and continuous, a Parameter has no value, or an option is out of range.
    cvxpy.SolverError
        If `solver` is not installed, or does not support the problem's cones.
    TooLargeError
        If a solver would need more memory than is available.

    Examples
    --------
    >>> x = cp.Variable()
    >>> problem = cp.Problem(cp.Minimize(x), [cp.log(x) >= 40])
    >>> solve(problem).ok, f"{problem.value:.4e}"
    (True, '2.3539e+17')
    """
    require_problem(problem)
    named_solver = parse_solve_options(problem, solver, verbose, gp, **options)
    settings = Settings(tol, data_error, time_limit, warm_start, verbose, gp, named_solver)
    with enter_solve_context(problem, settings), internals.clear_solution_on_error(problem):
        if settings.gp:
            log_problem = get_log_problem(problem)
            certificate = _solve_convex_problem(log_problem, settings)
            copy_solution_from_log_problem(log_problem, problem)
        else:
            certificate = _solve_convex_problem(problem, settings)
    if not certificate.ok:
        bounds = f"The optimum is between {certificate.lower:.10g} and {certificate.upper:.10g}."
        warnings.warn(f"The answer could not be certified: {certificate.reason} {bounds}", stacklevel=2)
    return certificate


def _solve_convex_problem(problem: cp.Problem, settings: Settings) -> Certificate:
    start_time = time.perf_counter()
    if formulation := get_formulation(problem):  # a builder's problem has its own structured method
        internals.clear_solution(problem)
        result = formulation.solve_problem(problem, settings)
        parameters = ParameterValues.from_problem(problem)
    else:
        problem_solver = prepare_problem_solver(problem, settings)
        result = run_strategies(problem, problem_solver, settings)
        parameters = problem_solver.model.parameters
    _store_result(problem, result, parameters, settings, time.perf_counter() - start_time)
    return result.certificate


def prepare_problem_solver(problem: cp.Problem, settings: Settings) -> ProblemSolver:
    """Canonicalize `problem`, and run the solver that the user named, if any."""
    problem_solver = get_problem_solver(problem, settings)
    if settings.named_solver:
        run_named_solver(problem, problem_solver, settings.named_solver, settings.tol)
    return problem_solver


def run_strategies(problem: cp.Problem, problem_solver: ProblemSolver, settings: Settings) -> SolveResult:
    """Run one strategy after another until a solution is certified. Leave the best solution on `problem`.

    A candidate is verified in the user's own expressions, exactly as `certify` would verify it. That costs more than
    the bounds on the conic program, so it is done only when those need no further strategy.
    """
    tol, setup_time = settings.tol, problem_solver.canonicalization_time
    candidates = []
    while True:
        solver = problem_solver.select_next_solver(math.nan, tol)
        if solver is None:
            candidate = build_candidate(problem_solver, tol)
            iterate_count = problem_solver.iterate_count
            store_candidate(problem, problem_solver.model, candidate)
            certificate = certify_values(problem, settings, "", problem_solver)
            log_certificate(candidate.solver_name, certificate, settings)
            if certificate.ok:
                return SolveResult(certificate, candidate.solver_name, candidate.iteration_count, None, setup_time)
            candidates.append((rank_certificate(certificate), candidate))
            if problem_solver.analysis.find_ambiguity(tol):  # more accuracy cannot resolve that
                break
            if problem_solver.iterate_count > iterate_count:  # verification ran a strategy, so there is a new candidate
                continue
            solver = problem_solver.get_reported_solver(tol)
            if not solver.can_continue:
                break
        solver.run_next_strategy(tol)

    _, candidate = min(candidates, key=lambda pair: pair[0])
    advice = diagnose_failure(problem_solver, tol)
    store_candidate(problem, problem_solver.model, candidate)
    certificate = certify_values(problem, settings, advice, problem_solver)
    return SolveResult(certificate, candidate.solver_name, candidate.iteration_count, advice, setup_time)


def log_certificate(solver_name: str, certificate: Certificate, settings: Settings) -> None:
    if is_logging_enabled(settings.verbose):
        log_message(f"Solution from {solver_name}:\n{certificate}", settings.verbose)


def _store_result(
    problem: cp.Problem, result: SolveResult, parameters: ParameterValues, settings: Settings, total_time: float
) -> None:
    """Set the status, the value, the statistics and the `SolveRecord` of a problem that already has its values."""
    certificate = result.certificate
    value = certificate.primal_value
    if certificate.claim == "infeasible":
        value = get_objective_sign(problem) * math.inf
    elif certificate.claim == "unbounded":
        value = -get_objective_sign(problem) * math.inf
    setup_time = result.canonicalization_time
    stats = SolverStats(result.solver_name, total_time - setup_time, None, result.iteration_count, certificate)
    internals.store_outcome(problem, _select_status(certificate), value, stats, parameters.variables)
    internals.set_compilation_time(problem, setup_time)
    update_solve_record(
        problem,
        solution=problem.solution,
        parameters=parameters,
        data_error=settings.data_error,
        failure_advice=None if certificate.ok else result.failure_advice,
    )


def _select_status(certificate: Certificate) -> str:
    if certificate.ok:
        return certificate.claim
    is_near = certificate.gap <= MAX_INACCURATE_ERROR and certificate.primal_residual <= MAX_INACCURATE_ERROR
    if certificate.claim == "optimal" and not is_near and not has_time_remaining():
        return cp.USER_LIMIT
    return f"{certificate.claim}_inaccurate"


def solve_as_cvxpy_method(problem: cp.Problem, *args: Any, **options: Any) -> Any:
    """Implement `problem.solve(method="cvxcases", ...)`, which returns the value."""
    if len(args) > len(POSITIONAL_ARGUMENTS):
        raise TypeError(f"solve takes only {', '.join(POSITIONAL_ARGUMENTS)} by position. Pass the rest by name.")
    solve(problem, **dict(zip(POSITIONAL_ARGUMENTS, args, strict=False)), **options)
    return problem.value


cp.Problem.register_solve(METHOD, solve_as_cvxpy_method)
