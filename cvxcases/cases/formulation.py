"""The base class of a built-in case: its model, and how `solve` and `certify` use its structured method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import cvxpy as cp
import numpy as np

from cvxcases._utils.limits import BYTES_PER_NONZERO, has_available_memory, has_time_remaining, require_memory
from cvxcases._utils.threads import limit_blas_threads
from cvxcases.cases.cutting_planes import solve_with_cutting_planes
from cvxcases.solving.candidates import rank_certificate, select_best_candidate
from cvxcases.solving.diagnosis import diagnose_case_failure, select_advice
from cvxcases.solving.formulation_protocol import SolveResult
from cvxcases.solving.settings import OWN_SOLVER_NAME, Settings
from cvxcases.solving.solve import log_certificate, prepare_problem_solver, run_strategies
from cvxcases.verification.case import VerifiableCase
from cvxcases.verification.certificate import Certificate

FALLBACK_NONZEROS = 5_000_000  # Clarabel would take minutes on more, so an uncertified solution is kept instead
TARGET_GAP_FRACTION = 1e-2  # of `tol`: a structured method continues with its next candidate until the gap is below it

Point = TypeVar("Point")
Result = TypeVar("Result", covariant=True)


class CaseFormulation(VerifiableCase[Point], ABC, Generic[Point, Result]):
    """The primal or the dual of a case. It is built from `data` alone, so only that is pickled."""

    data: Any
    objective: cp.Minimize | cp.Maximize
    nonzero_count: int  # in the model
    settings: tuple[Any, ...] = ()  # hyperparameters, each with a `validate_value` method

    # What a case defines.

    @abstractmethod
    def build_result(self, point: Point) -> Result:
        """Return `problem.result` for `point`."""

    def generate_candidates(self) -> Iterator[tuple[Point, int]]:
        """Yield the structured method's points with their iteration counts, the cheapest first."""
        yield from ()

    def discard_warm_start(self) -> None:
        """Make the next `generate_candidates` start as that of a new problem does."""

    def add_cuts(self, point: Point) -> bool:
        """Add the constraints that `point` violates to a model that holds only some. Return whether there were any."""
        return False

    @property
    def work_estimate(self) -> float:
        """The size of the computation, which decides whether BLAS gets more than one thread."""
        return self.nonzero_count

    # The `Formulation` protocol of `solve` and `certify`.

    def solve_problem(self, problem: cp.Problem, settings: Settings) -> SolveResult:
        """Run the structured method, unless a solver is named. If it fails, run the general strategies."""
        self.reset_solution()
        if not settings.warm_start:
            self.discard_warm_start()
        structured = None if settings.named_solver else self._run_structured_method(settings)
        if structured is None:
            self.require_solver_memory()
            return self._run_general_strategies(problem, settings)

        point, result = structured
        if not result.certificate.ok and has_time_remaining() and self._can_use_general_solver():
            objective = self.objective
            general_result = self._run_general_strategies(problem, settings)
            has_new_cuts = self.objective is not objective  # then `point` is for a smaller model
            if has_new_cuts or rank_certificate(general_result.certificate) < rank_certificate(result.certificate):
                return general_result
        self._update_problem(problem)
        self.store_point(problem, point)
        return result

    def certify_values(self, problem: cp.Problem, tol: float, advice: str) -> Certificate | None:
        """If the values fail, the structured method's first point supplies bounds that show by how much."""
        with self.enter_numerical_context():
            certificate = self.verify_values(problem, tol, select_advice(advice))
            if certificate is None or certificate.ok or self.has_cached_report():
                return certificate
            candidate = next(self.generate_candidates(), None)
            if candidate is None:
                return certificate
            return self.verify_values(problem, tol, select_advice(advice), reference_point=candidate[0])

    def require_solver_memory(self) -> None:
        work = f"A general solver, on this model of {self.nonzero_count:,} nonzeros,"
        require_memory(BYTES_PER_NONZERO * self.nonzero_count, work, "Call solve() with no solver named.")

    # What `CaseProblem` calls.

    @contextmanager
    def enter_numerical_context(self) -> Iterator[None]:
        """Limit the BLAS threads to what the problem's size uses, and suppress NumPy's floating-point warnings."""
        with limit_blas_threads(self.work_estimate), np.errstate(all="ignore"):
            yield

    def initialize_problem(self, problem: cp.Problem) -> None:
        """Replace the model of `problem` by this formulation's current one."""
        constraints = [constraint.set_label(label) for label, constraint in self.constraints.items()]
        problem.__dict__ = {"_case": self}  # CVXPY caches facts about the old model there
        self.solution = None
        cp.Problem.__init__(problem, self.objective, constraints)

    def reset_solution(self) -> None:
        """Discard the last solution, and validate the hyperparameters for the next solve."""
        self.solution = None
        for setting in self.settings:
            setting.validate_value()

    def add_violated_cuts(self, problem: cp.Problem) -> bool:
        """Add the cuts that the last solution violates to `problem`. Return whether there were any."""
        if self.solution is None or not self.add_cuts(self.build_point(self.solution.values)):
            return False
        self.initialize_problem(problem)
        return True

    def _run_structured_method(self, settings: Settings) -> tuple[Point, SolveResult] | None:
        """Return the best point, which is not on the problem yet, or None if the case has no structured method."""

        def verify_candidate(candidate: tuple[Point, int]) -> Certificate:
            certificate = self.verify_point(candidate[0], settings.tol, diagnose_case_failure(settings.tol))
            log_certificate(OWN_SOLVER_NAME, certificate, settings)
            return certificate

        with self.enter_numerical_context():
            best = select_best_candidate(
                self.generate_candidates(), verify_candidate, TARGET_GAP_FRACTION * settings.tol
            )
        if best is None:
            return None
        (point, iteration_count), certificate = best
        return point, SolveResult(certificate, OWN_SOLVER_NAME, iteration_count, diagnose_case_failure(settings.tol))

    def _run_general_strategies(self, problem: cp.Problem, settings: Settings) -> SolveResult:
        self._update_problem(problem)
        if type(self).add_cuts is CaseFormulation.add_cuts:  # the model holds all of its constraints
            problem_solver = prepare_problem_solver(problem, settings)
        else:
            problem_solver = solve_with_cutting_planes(problem, settings, self.add_violated_cuts)
        return run_strategies(problem, problem_solver, settings)

    def _update_problem(self, problem: cp.Problem) -> None:
        if problem.objective is not self.objective:  # the structured method added cuts
            self.initialize_problem(problem)

    def _can_use_general_solver(self) -> bool:
        return self.nonzero_count <= FALLBACK_NONZEROS and has_available_memory(BYTES_PER_NONZERO * self.nonzero_count)
