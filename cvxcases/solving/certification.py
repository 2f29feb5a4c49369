"""Find the points that verification needs for the values on a problem, and return its certificate."""

import math
from functools import partial

import cvxpy as cp
import numpy as np

from cvxcases.canonicalization.problems import UnverifiableError
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.refinement.feasibility_restoration import FeasibilityRestorer
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.solving.auxiliary_programs import build_evaluation, generate_auxiliary_iterates, solve_inner_program
from cvxcases.solving.diagnosis import select_advice
from cvxcases.solving.formulation_protocol import get_formulation
from cvxcases.solving.geometric import get_solved_convex_problem, require_convex_solution
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.record import get_problem_solver, get_solve_record
from cvxcases.solving.settings import Settings
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.cross_check import evaluate_objective
from cvxcases.verification.inner_programs import InnerSolver
from cvxcases.verification.kkt import AuxiliarySolver, KktConditions
from cvxcases.verification.solution import RAY_CLAIMS, reject_claim, verify_solution

SOLVE_ADVICE = "cvxcases.solve(problem) rescales and refines, and returns a certified solution if it finds one."


def certify_any_solution(problem: cp.Problem, settings: Settings) -> Certificate:
    """Implement `certify`. The advice of a failure never recommends the call that has just failed."""
    advice, record = SOLVE_ADVICE, get_solve_record(problem)
    if record.failure_advice and record.parameters and not record.parameters.has_changed():
        advice = record.failure_advice
    try:
        return certify_values(get_solved_convex_problem(problem), settings, advice)
    except UnverifiableError as error:
        return reject_claim(problem, str(error))


def certify_values(
    problem: cp.Problem, settings: Settings, advice: str, solver: ProblemSolver | None = None
) -> Certificate:
    """Return the certificate for the status and values on a convex problem. A failure's reason ends with `advice`.

    `solver` is the one that found those values, if any.
    """
    tol, formulation = settings.tol, get_formulation(problem)
    if formulation and problem.status not in RAY_CLAIMS:
        certificate = formulation.certify_values(problem, tol, advice)
        if certificate is not None:
            return certificate

    if solver is None:
        solver = get_problem_solver(problem, settings)
        if problem.status not in RAY_CLAIMS:
            require_convex_solution(problem, solver.model.variables)
        # With other curved cones, the solvers rely on centering for the last digits of the bounds.
        centers_first = any(cone.is_curved and cone.kind != "soc" for cone in solver.model.program.cones)
        solver.tighten_bounds(math.nan, tol, centers_first=centers_first)
    if problem.status in RAY_CLAIMS:
        solver.minimize_conflict(problem, tol)

    def verify_values() -> Certificate:
        return verify_solution(problem, solver.analysis, tol, select_advice(advice), *_list_point_sources(solver, tol))

    certificate = verify_values()
    if certificate.ok or problem.status in RAY_CLAIMS:
        return certificate
    if _tighten_bounds_at_values(solver, tol):
        certificate = verify_values()
    may_overstate_gain = 0 < certificate.primal_residual <= tol and certificate.stationarity <= tol
    if not certificate.ok and may_overstate_gain and _verify_stored_multipliers(problem, solver, tol):
        certificate = verify_values()
    return certificate


def measure_kkt_conditions(problem: cp.Problem, settings: Settings) -> KktConditions:
    """Return the KKT conditions at the values on `problem`, with the best auxiliary multipliers that can be found."""
    solver, tol = get_problem_solver(problem, settings), settings.tol
    require_convex_solution(problem, solver.model.variables)
    _tighten_bounds_at_values(solver, tol)
    interpretation = solver.analysis.select_reported_interpretation(tol)
    return KktConditions(problem, interpretation, tol, *_list_point_sources(solver, tol))


def _list_point_sources(solver: ProblemSolver, tol: float) -> tuple[InnerSolver, AuxiliarySolver, Iterate]:
    """Return the last three arguments of `KktConditions`."""
    return solve_inner_program, partial(generate_auxiliary_iterates, tol), solver.get_reported_solver(tol).best_iterate


def _verify_stored_multipliers(problem: cp.Problem, solver: ProblemSolver, tol: float) -> bool:
    """Refine the multipliers on `problem` to a dual point, and return whether that was verified.

    If the optimal multipliers are unbounded, ours may be huge, and overstate what a tiny violation gains.
    """
    interpretation = solver.analysis.select_reported_interpretation(tol)
    kkt = KktConditions(problem, interpretation, tol, *_list_point_sources(solver, tol))
    program = interpretation.program
    s = np.where(program.is_equation, 0.0, kkt.s)
    iterate = Iterate(SolverStatus.SOLVED, kkt.dual_x, s, kkt.completed_multipliers.z)
    restorer = FeasibilityRestorer(program, ProgramTransform.from_program(program), iterate)
    return restorer.restore_dual_point(interpretation.bounds.update_lower_bound)


def _tighten_bounds_at_values(solver: ProblemSolver, tol: float) -> bool:
    """Run strategies until the bounds decide on the objective at the stored values. Return whether any ran."""
    iterate_count = solver.iterate_count
    solver.tighten_bounds(evaluate_objective(solver.model, build_evaluation(solver.model)), tol)
    return solver.iterate_count > iterate_count
