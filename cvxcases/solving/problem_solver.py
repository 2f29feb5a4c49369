"""Decide which interpretation of a problem's data needs the next solver run.

Usually there is one interpretation, the stored data. `verification.analysis` defines the others. Nothing here decides
a result: each choice only reads the bounds that are verified so far.
"""

import math

import cvxpy as cp
import numpy as np

from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solving.constraint_subsets import ConstraintSubsets
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.verification.analysis import AmbiguityCause, ProblemAnalysis, copy_verified_ray
from cvxcases.verification.interpretation import BoundSummary, Interpretation
from cvxcases.verification.tolerance import DEFAULT_TOL
from cvxcases.verification.weak_duality import DualPoint

CLOSED_FRACTION = 0.05  # of the tolerance: narrower bounds would hardly change a certificate
NEARLY_CLOSED_TOL = 1e-4  # a first iterate with this gap needs more digits, and not the written terms
RESOLVED_FRACTION = 1e-12  # of the smallest objective term: bounds this close to zero hide no significant optimum
COARSE_TRANSFORM_COUNT = 1  # solvers work at the accuracy of the coarse interpretation, so they succeed early or never


class ProblemSolver:
    """A `ProblemAnalysis`, with a `FallbackSolver` for each of its interpretations.

    Where a method takes `value`, that is the objective at a point that is to be certified, and the bounds must decide
    whether it is optimal. With `value = nan`, they must agree with each other to `tol`.
    """

    def __init__(self, model: CanonicalProblem, data_error: float) -> None:
        self.model = model
        self.canonicalization_time = 0.0  # of the last call
        self.analysis = ProblemAnalysis(model, data_error)
        self._solvers: dict[Interpretation, FallbackSolver] = {}
        self._has_minimal_conflict = False

    @property
    def iterate_count(self) -> int:
        return sum(solver.iterate_count for solver in self._solvers.values())

    def is_valid_for(self, model: CanonicalProblem, data_error: float) -> bool:
        return self.model is model and self.analysis.is_current and self.analysis.data_error == data_error

    def get_solver(self, interpretation: Interpretation) -> FallbackSolver:
        if interpretation not in self._solvers:
            self._solvers[interpretation] = FallbackSolver(interpretation.program, interpretation.bounds)
        return self._solvers[interpretation]

    def get_reported_solver(self, tol: float) -> FallbackSolver:
        """Return the solver of the interpretation whose solution is stored on the problem."""
        return self.get_solver(self.analysis.select_reported_interpretation(tol))

    def select_next_solver(self, value: float, tol: float) -> FallbackSolver | None:
        """Return the solver that should run its next strategy, or None if no further run would change the result."""
        self._use_written_terms_after_failure(tol)
        return (
            self._select_stored_solver(value, tol)
            or self._select_fallback_solver(value, tol)
            or self._select_alternative_solver(tol)
        )

    def tighten_bounds(self, value: float, tol: float, *, centers_first: bool = True) -> Interpretation:
        """Run strategies while they could change the result. Return the interpretation that is reported."""
        while solver := self.select_next_solver(value, tol):
            solver.run_next_strategy(tol, centers_first=centers_first)
        return self.analysis.select_reported_interpretation(tol)

    def process_external_iterate(self, iterate: Iterate, tol: float) -> bool:
        """Refine an iterate of the stored data. Return whether the bounds now agree to `tol`, or a ray is verified."""
        self.get_solver(self.analysis.stored).process_iterate(iterate)
        self._use_written_terms_after_failure(tol)
        return self._is_decided(self.analysis.stored, math.nan, tol)

    def discard_iterates(self) -> None:
        if self.iterate_count:
            self.analysis = ProblemAnalysis(self.model, self.analysis.data_error)
            self._solvers, self._has_minimal_conflict = {}, False

    def minimize_conflict(self, problem: cp.Problem, tol: float) -> None:
        """Spend at most one solve on an infeasibility ray with fewer entries, so that the reason names only those."""
        solver = self.get_reported_solver(tol)
        if self._has_minimal_conflict or solver.has_vertex_ray:
            return
        if not solver.bounds.is_infeasible or not solver.iterate_count:
            return
        self._has_minimal_conflict = True
        subsets = ConstraintSubsets(problem, self.model, solver.program)
        suspects = subsets.find_suspect_entries(subsets.all_entries, solver)
        if suspects.size == subsets.all_entries.size:
            return
        ray = subsets.solve_feasibility(suspects).bounds.infeasibility_ray
        if ray:
            column_count = solver.program.c.size
            is_kept = np.r_[np.ones(column_count, bool), subsets.mask_rows(suspects)]
            high, low = np.zeros((2, is_kept.size))
            high[is_kept], low[is_kept] = ray.xz
            xz = DoubleDouble(high, low)
            solver.bounds.update_infeasibility_ray(DualPoint(xz, xz.value[column_count:]))

    def select_feasibility_program(self) -> ConicProgram:
        """Return the data for a question about the constraints alone: as stored if that is feasible, as in `solve`."""
        self.analysis.use_written_terms()
        programs = [each.program for each in (self.analysis.stored, *self.analysis.list_fallbacks())]
        for program in programs[:-1]:
            if FallbackSolver(program.without_objective).solve_until(lambda bounds: bounds.primal, DEFAULT_TOL).primal:
                return program
        return programs[-1]

    def _select_stored_solver(self, value: float, tol: float) -> FallbackSolver | None:
        """Return the stored data's solver. After its first failure, the first fallback goes first and may replace it.

        Small constants and costs that are equivalent to zeros would only lead to a ray or to the same optimum. A small
        coefficient can give the stored data another optimum, so then its solver stops only at a ray of the exact data.
        """
        analysis = self.analysis
        if self._is_decided(analysis.stored, value, tol):
            return None
        stored_solver = self.get_solver(analysis.stored)
        if stored_solver.iterate_count and analysis.list_fallbacks():
            fallback = analysis.list_fallbacks()[0]
            self._copy_best_iterate(stored_solver, self.get_solver(fallback))
            if solver := self._get_undecided_solver(fallback, value, tol):
                return solver
            can_replace = True
            if _has_zeroed_coefficient(fallback):
                if solver := self._select_exact_solver(tol):
                    return solver
                can_replace = analysis.get_exact_interpretation().bounds.has_no_optimum
            if can_replace and analysis.select_interpretation(tol) is fallback and fallback.has_optimum(tol):
                return None
        return stored_solver if stored_solver.can_continue else None

    def _select_fallback_solver(self, value: float, tol: float) -> FallbackSolver | None:
        """Return the solver of the selected fallback, or of the first undecided one while there is no optimum."""
        for fallback in self.analysis.list_fallbacks():
            selected = self.analysis.select_interpretation(tol)
            if selected is fallback or not selected.has_optimum(tol):
                copy_verified_ray(selected, fallback)
                if solver := self._get_undecided_solver(fallback, value, tol):
                    return solver
        return None

    def _select_alternative_solver(self, tol: float) -> FallbackSolver | None:
        """Return the solver of an alternative that could still show the model to be ambiguous."""
        for cause, alternative in self.analysis.list_alternatives(tol):
            if cause is AmbiguityCause.DEPENDENT_EQUATIONS:
                self.get_solver(alternative).max_transform_count = COARSE_TRANSFORM_COUNT
            if solver := self._get_undecided_solver(alternative, math.nan, tol):
                return solver
            if self.analysis.find_ambiguity(tol):  # its reason states the result of the exact data
                return self._select_exact_solver(tol)
        return None

    def _select_exact_solver(self, tol: float) -> FallbackSolver | None:
        """Return the solver for `data_error=0`, unless the stored interpretation's points or ray hold there too."""
        stored, exact = self.analysis.stored, self.analysis.get_exact_interpretation()
        if not exact.bounds.primal:
            copy_verified_ray(stored, exact)
            if stored.has_optimum(tol) and stored.bounds.primal and stored.bounds.dual:
                exact.bounds.update_upper_bound(stored.bounds.primal, stored.bounds.dual.z)
                exact.bounds.update_lower_bound(stored.bounds.dual)
        return None if exact.has_optimum(tol) else self._get_undecided_solver(exact, math.nan, tol)

    def _get_undecided_solver(self, interpretation: Interpretation, value: float, tol: float) -> FallbackSolver | None:
        solver = self.get_solver(interpretation)
        return solver if solver.can_continue and not self._is_decided(interpretation, value, tol) else None

    @staticmethod
    def _copy_best_iterate(source: FallbackSolver, target: FallbackSolver) -> None:
        """Start `target` from the best iterate of `source`, since their programs differ only in small entries."""
        if not target.iterate_count and not source.best_iterate.is_ray:
            target.process_iterate(source.best_iterate)

    def _use_written_terms_after_failure(self, tol: float) -> None:
        """If the written terms change only the data error, the new solver continues from the best iterate."""
        stored = self.analysis.stored
        solver = self.get_solver(stored)
        if self.analysis.has_written_terms or not solver.iterate_count:
            return
        failure_tol = NEARLY_CLOSED_TOL if solver.iterate_count == 1 else DEFAULT_TOL
        if stored.summarize_points().is_closed(max(tol, failure_tol)):
            return
        self.analysis.use_written_terms()
        replacement = self.analysis.stored
        if replacement is not stored and solver.best_iterate.iterations and not replacement.cancellation_errors.any():
            self.get_solver(replacement).process_iterate(solver.best_iterate)

    def _is_decided(self, interpretation: Interpretation, value: float, tol: float) -> bool:
        if interpretation.bounds.has_no_optimum:
            return True
        if not self.get_solver(interpretation).iterate_count:
            return False
        return _is_conclusive(interpretation.summarize_points(), value, tol)


def _has_zeroed_coefficient(interpretation: Interpretation) -> bool:
    """Return whether one of the zeroed entries is in `A`, and not in `b` or `c`."""
    row_count, column_count = interpretation.program.A.shape
    entries = interpretation.zeroed_entries
    return bool(((entries.row < row_count) & (entries.column < column_count)).any())


def _is_conclusive(summary: BoundSummary, value: float, tol: float) -> bool:
    """Return whether narrower bounds would leave the certificate for `value` as it is. For nan, whether they agree."""
    lower, upper, scales = summary.lower, summary.upper, summary.scales
    if scales.is_about_zero(lower, upper):
        return max(-lower, upper) <= scales.resolution or upper - lower < RESOLVED_FRACTION * summary.min_objective_term
    allowed = summary.compute_allowed_error(min(abs(lower), abs(upper)), tol)
    if summary.compute_spread(value) <= allowed < math.inf:
        return True
    is_near = lower - allowed <= value <= upper + allowed
    return upper - lower <= allowed * (CLOSED_FRACTION if is_near else 0.5) < math.inf
