"""Candidate solutions: how they are read from verified bounds, stored on a problem, and ranked."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import cvxpy as cp

from cvxcases._utils.linalg import Vector
from cvxcases.canonicalization import internals
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.iterate import SolverStatus
from cvxcases.solving.formulation_protocol import get_formulation
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.verification.certificate import Certificate

Candidate = TypeVar("Candidate")


class CandidateSolution(NamedTuple):
    """A CVXPY status with a conic primal point `x` and multipliers `z`. If it is infeasible, `z` is the Farkas ray."""

    status: str
    x: Vector | None
    z: Vector | None
    solver_name: str
    iteration_count: int


def build_candidate(problem_solver: ProblemSolver, tol: float) -> CandidateSolution:
    """Return the best solution so far, polished if possible. Without a verified point or ray, it is a solver's own."""
    interpretation = problem_solver.analysis.select_reported_interpretation(tol)
    solver = problem_solver.get_solver(interpretation)
    if interpretation.has_optimum(tol):
        solver.polish_solution(tol)
    bounds, iterate = solver.bounds, solver.best_iterate
    status, x, z = cp.OPTIMAL, None, None
    if bounds.is_infeasible or (iterate.status is SolverStatus.INFEASIBLE and not bounds.primal):
        status = cp.INFEASIBLE
        z = bounds.infeasibility_ray.z if bounds.infeasibility_ray else None
    elif bounds.is_unbounded or (iterate.status is SolverStatus.UNBOUNDED and not bounds.dual):
        status = cp.UNBOUNDED
    else:
        x, _, z = bounds.get_solution()
    return CandidateSolution(status, x, z, iterate.solver, solver.solver_iteration_count)


def store_candidate(problem: cp.Problem, model: CanonicalProblem, candidate: CandidateSolution) -> None:
    """Put the values and the status of `candidate` on `problem`, where verification reads them."""
    store_values(problem, model, candidate.x, candidate.z)
    internals.set_status(problem, candidate.status)


def store_values(problem: cp.Problem, model: CanonicalProblem, x: Vector | None, z: Vector | None) -> None:
    """Replace the solution on `problem` by the conic point `x` and the multipliers `z`, in the user's variables."""
    internals.clear_solution(problem, model.variables)
    internals.discard_geometric_compilation(problem)
    model.write_solution(x, z)
    if formulation := get_formulation(problem):
        formulation.record_solution(problem)


def rank_certificate(certificate: Certificate) -> tuple[bool, float]:
    """Return a key that sorts certificates from the best to the worst."""
    error = certificate.gap + certificate.primal_residual
    return not certificate.ok, math.inf if math.isnan(error) else error


def select_best_candidate(
    candidates: Iterable[Candidate], verify_candidate: Callable[[Candidate], Certificate], target_gap: float = math.inf
) -> tuple[Candidate, Certificate] | None:
    """Return the first of a structured method's `candidates` that is certified with a gap of at most `target_gap`.

    If there is none, return the best, or None if there are no candidates. They should be lazy, with the cheapest first.
    """
    best = None
    for candidate in candidates:
        certificate = verify_candidate(candidate)
        if best is None or rank_certificate(certificate) < rank_certificate(best[1]):
            best = candidate, certificate
        if certificate.ok and not certificate.gap > target_gap:
            break
    return best
