"""Which interpretation of a model's data a certificate is about, and whether the model is ambiguous.

1. A coefficient that cancels in the user's expression is zero, and a row may miss by the data error of its terms.
   That is the `stored` interpretation. If it has a verified optimum, it is selected.
2. Otherwise a fallback is selected, if it has an optimum. It has zeros for the entries that are small in any units.
3. An alternative has zeros for every entry that could be a rounding error, or a larger data error. It is never
   selected. If its result differs from the selected one, the model is ambiguous.

Everything here reads verified bounds. A solver that fails or returns wrong points can leave an interpretation without
a result, but cannot give it a false one.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from cvxcases._utils.linalg import TINY, Vector
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.program import INFINITE_BOUND, MAX_ABSOLUTE_ERROR, ROUNDOFF_ERROR, ConicProgram
from cvxcases.verification.cancellation import drop_cancelled_coefficients, has_tiny_entries
from cvxcases.verification.interpretation import Interpretation
from cvxcases.verification.residuals import compute_row_scales, compute_variable_units
from cvxcases.verification.small_entries import NO_SMALL_ENTRIES, SmallEntries, find_small_entries, zero_entries
from cvxcases.verification.tolerance import AMBIGUOUS_ERROR, DEFAULT_DATA_ERROR, DEFAULT_TOL
from cvxcases.verification.weak_duality import compute_weighted_row_errors

SOLVER_FEASIBILITY_TOL = 1e-6  # a solver resolves a larger entry, so it is never a candidate for zero
MIN_SIGNIFICANT_SIZE = 1e-9  # an entry with this `relative_size` is small only because of its units
# `data_error = AMBIGUOUS_ERROR` is tried if it could change the lower bound by this fraction of the objective's terms.
MIN_DEPENDENCE_EFFECT = 1e-4
MAX_ERROR_UNDERESTIMATE = 4.0  # the error bounds are kept unless the written terms give more than this multiple


class AmbiguityCause(Enum):
    SMALL_ENTRIES = auto()  # the alternative has zeros for them, and no limit on what `data_error` allows
    DEPENDENT_EQUATIONS = auto()  # the alternative has `data_error = AMBIGUOUS_ERROR`


class Alternative(NamedTuple):
    cause: AmbiguityCause
    interpretation: Interpretation


class ProblemAnalysis:
    """The interpretations of a canonical problem at one `data_error`. Each is created when it is first needed."""

    def __init__(self, model: CanonicalProblem, data_error: float) -> None:
        self._model = model
        self._canonical_program = model.program
        self._data_error = data_error
        program = replace(model.program, data_error=data_error, limits_data_error=data_error <= DEFAULT_DATA_ERROR)
        self._stored = Interpretation(model, program)
        self._has_written_terms = not data_error
        self._has_tiny_entries = bool(data_error) and has_tiny_entries(program, model.max_data_magnitude)
        self._small_entries: dict[tuple[float, float], SmallEntries] = {}
        self._fallbacks: list[Interpretation] | None = None
        self._alternatives: dict[str, Interpretation] = {}
        if self._has_tiny_entries:
            self.use_written_terms()

    @property
    def model(self) -> CanonicalProblem:
        return self._model

    @property
    def data_error(self) -> float:
        return self._data_error

    @property
    def is_current(self) -> bool:
        """Whether the model still has the Parameter values that were analyzed."""
        return self._model.program is self._canonical_program

    @property
    def has_written_terms(self) -> bool:
        return self._has_written_terms

    @property
    def stored(self) -> Interpretation:
        return self._stored

    def use_written_terms(self) -> None:
        """Take each entry's data error from the terms that it was written in, and not only from its own magnitude.

        That costs a second canonicalization, so it is done only for tiny entries or after a failure. If it changes the
        program, `stored` is replaced.
        """
        if self._has_written_terms:
            return
        self._has_written_terms = True
        program, errors = drop_cancelled_coefficients(self._stored.program, *self._model.terms)
        has_more_error = not program.error_bounds.is_within(self._stored.program.error_bounds, MAX_ERROR_UNDERESTIMATE)
        if errors.any() or has_more_error or self._has_tiny_entries:
            self._stored = Interpretation(self._model, program, errors)
            self._small_entries, self._fallbacks, self._alternatives = {}, None, {}
            self._stored = self._build_interpretation(NO_SMALL_ENTRIES)

    def get_exact_interpretation(self) -> Interpretation:
        """Return the interpretation that `data_error=0` selects."""
        if "exact" not in self._alternatives:
            self._alternatives["exact"] = Interpretation(self._model, self._canonical_program)
        return self._alternatives["exact"]

    def list_fallbacks(self) -> list[Interpretation]:
        """Return the interpretations that may replace `stored`. Each has more zeros than the one before it."""
        if self._fallbacks is None:
            self._fallbacks = []
            zeroed_count = 0
            for threshold in (min(ROUNDOFF_ERROR, self._data_error), self._data_error):
                entries = self._find_negligible_entries(threshold)
                if entries.size > zeroed_count:
                    self._fallbacks.append(self._build_interpretation(entries))
                    zeroed_count = entries.size
        return self._fallbacks

    def select_interpretation(self, tol: float) -> Interpretation:
        selected = self._stored
        if not selected.has_optimum(tol):
            for fallback in self.list_fallbacks():
                if self._can_replace(selected, fallback, tol):
                    selected = fallback
        return selected

    def list_alternatives(self, tol: float) -> list[Alternative]:
        """Return the alternatives whose result could differ from the selected one. Usually there are none."""
        selected, alternatives = self.select_interpretation(tol), []
        if without_small_entries := self._build_small_entry_alternative(selected, tol):
            alternatives.append(Alternative(AmbiguityCause.SMALL_ENTRIES, without_small_entries))
        if self._should_check_dependent_equations(selected, tol):
            alternatives.append(
                Alternative(AmbiguityCause.DEPENDENT_EQUATIONS, self._build_coarse_alternative(selected))
            )
        return alternatives

    def find_ambiguity(self, tol: float) -> Alternative | None:
        """Return an alternative that contradicts the selected interpretation, or None."""
        selected = self.select_interpretation(tol)
        for alternative in self.list_alternatives(tol):
            if alternative.cause is AmbiguityCause.SMALL_ENTRIES:
                is_ambiguous = _has_different_result(selected, alternative.interpretation, tol)
            else:
                is_ambiguous = _has_dependent_equation(selected, alternative.interpretation, tol)
            if is_ambiguous:
                return alternative
        return None

    def select_reported_interpretation(self, tol: float) -> Interpretation:
        """Return the interpretation whose solution is written to the problem.

        That is the selected one, unless only an alternative has an optimum. Nearly dependent equations are the
        exception: their alternative is preferred, since every solver ignores the redundant equation.
        """
        selected, ambiguity = self.select_interpretation(tol), self.find_ambiguity(tol)
        if not (ambiguity and ambiguity.interpretation.has_optimum(tol)):
            return selected
        if ambiguity.cause is AmbiguityCause.SMALL_ENTRIES and selected.has_optimum(tol):
            return selected
        return ambiguity.interpretation

    def drop_insignificant_entries(self, interpretation: Interpretation) -> ConicProgram:
        """Return the program without the entries at rounding level that have no effect on its verified solution."""
        entries = _merge_entries(interpretation.zeroed_entries, self._find_roundoff_entries())
        if entries.size == interpretation.zeroed_entries.size:
            return interpretation.program
        is_zeroed = np.arange(entries.size) < interpretation.zeroed_entries.size
        is_zeroed |= compute_entry_effects(interpretation, entries) <= self._data_error
        return zero_entries(self._stored.program, entries.select_entries(is_zeroed))

    def _can_replace(self, selected: Interpretation, fallback: Interpretation, tol: float) -> bool:
        if selected.has_optimum(tol):
            return False
        if fallback.has_optimum(tol):
            if not self._has_negligible_row_changes(fallback):
                return False
            if selected.bounds.has_no_optimum:
                return True
            return self._is_roundoff_equivalent(selected, fallback, tol)
        # A conflict among small entries must not hide the real conflict, or the real ray.
        return selected.bounds.is_infeasible and fallback.bounds.has_no_optimum

    def _is_roundoff_equivalent(self, selected: Interpretation, fallback: Interpretation, tol: float) -> bool:
        """Return whether `fallback` can replace an interpretation that has neither a verified optimum nor a ray.

        Its zeros must be at the level of rounding. Unless the exact data has a ray, no verified bound may contradict
        its optimum, and a zeroed cost must be negligible even if its variable takes the model's largest magnitude.
        """
        entries, program, summary = fallback.zeroed_entries, fallback.program, fallback.summarize_points()
        if entries.size > self._find_negligible_entries(min(ROUNDOFF_ERROR, self._data_error)).size:
            return False
        allowed_error = summary.compute_allowed_error(summary.upper, tol)
        exact_bounds = self.get_exact_interpretation().bounds
        if exact_bounds.has_no_optimum:
            return True
        for bounds in (selected.bounds, exact_bounds):
            if bounds.lower.value > summary.upper + allowed_error or bounds.upper.value < summary.lower - allowed_error:
                return False
        extents = compute_variable_units(
            program.select_rows(program.is_curved | (program.b < INFINITE_BOUND)),
            fallback.bounds.get_solution()[0],
            0.0,
        )
        return bool(np.abs(entries.value[entries.row == len(program.b)]).sum() * extents.max() <= allowed_error / 10)

    def _has_negligible_row_changes(self, fallback: Interpretation) -> bool:
        """Return whether the zeroed entries move each row by less than the limits on data error, at the solution."""
        program, x = fallback.program, fallback.bounds.get_solution()[0]
        A, b, _ = fallback.zeroed_entries.split_blocks(program)
        terms = program.slack.compute_terms(x)
        relative_limit = ROUNDOFF_ERROR if program.limits_data_error else self._data_error
        return bool((np.abs(A @ x - b) <= np.maximum(relative_limit * terms, self._max_zeroed_magnitude)).all())

    @property
    def _max_zeroed_magnitude(self) -> float:
        return max(MAX_ABSOLUTE_ERROR, self._data_error)

    def _find_entries(self, threshold: float, max_magnitude: float) -> SmallEntries:
        if not self._has_tiny_entries:
            return NO_SMALL_ENTRIES
        key = threshold, max_magnitude
        if key not in self._small_entries:
            self._small_entries[key] = find_small_entries(self._model, self._stored.program, *key)
        return self._small_entries[key]

    def _find_roundoff_entries(self) -> SmallEntries:
        """Return the entries that are at the level of rounding in their array, and within `data_error` in any units."""
        entries = self._find_entries(min(ROUNDOFF_ERROR, self._data_error), MAX_ABSOLUTE_ERROR)
        return entries.select_entries(entries.relative_size <= self._data_error)

    def _find_negligible_entries(self, threshold: float) -> SmallEntries:
        """Return the entries that are within `data_error` in any units. A constant that only loosens a cone is kept."""
        entries, program = self._find_entries(threshold, self._max_zeroed_magnitude), self._stored.program
        if not entries.size:
            return entries
        is_lower_bounded = np.zeros(len(program.b) + 1, bool)
        for cone in program.cones:
            is_lower_bounded[cone.rows] = cone.is_scale & (cone.kind != "zero")
        loosens_cone = is_lower_bounded[entries.row] & (entries.column == program.c.size) & (entries.value > 0)
        return entries.select_entries((entries.relative_size <= self._data_error) & ~loosens_cone)

    def _build_interpretation(self, entries: SmallEntries, *, removes_limits: bool = False) -> Interpretation:
        program = zero_entries(self._stored.program, entries)
        if removes_limits:
            program = replace(program, limits_data_error=False)
        roundoff = self._find_roundoff_entries()
        constant_rows = roundoff.row[roundoff.column == program.c.size]
        scale_program = program
        if constant_rows.size:
            scale_program = replace(
                program, b=np.where(np.isin(np.arange(len(program.b)), constant_rows), 0.0, program.b)
            )
        return Interpretation(self._model, program, self._stored.cancellation_errors, entries, scale_program)

    def _build_small_entry_alternative(self, selected: Interpretation, tol: float) -> Interpretation | None:
        """Return the alternative without the entries that are small in any units, if its result could differ."""
        if not self._data_error:
            return None
        has_optimum = selected.has_optimum(tol)
        if has_optimum:
            entries = self._find_entries(min(ROUNDOFF_ERROR, self._data_error), MAX_ABSOLUTE_ERROR)
        else:
            entries = self._find_entries(self._data_error, SOLVER_FEASIBILITY_TOL)
        entries = entries.select_entries(~(entries.relative_size >= MIN_SIGNIFICANT_SIZE))
        if has_optimum:
            entries = _merge_entries(selected.zeroed_entries, entries)
            remaining = entries.select_entries(np.arange(entries.size) >= selected.zeroed_entries.size)
            if not remaining.size or compute_entry_effects(selected, remaining).sum() <= min(tol, DEFAULT_TOL) / 10:
                return None
        elif not (entries.size or _is_data_error_limited(selected)):
            return None
        key = f"without small entries: {has_optimum}, {selected.zeroed_entries.size}"
        if key not in self._alternatives:
            self._alternatives[key] = self._build_interpretation(entries, removes_limits=True)
            copy_verified_ray(selected, self._alternatives[key])
        return self._alternatives[key]

    def _build_coarse_alternative(self, selected: Interpretation) -> Interpretation:
        key = f"coarse: {selected.zeroed_entries.size}"
        if key not in self._alternatives:
            coarse = replace(self._canonical_program, data_error=AMBIGUOUS_ERROR)
            program, errors = drop_cancelled_coefficients(
                zero_entries(coarse, selected.zeroed_entries), *self._model.terms
            )
            self._alternatives[key] = Interpretation(self._model, program, errors, selected.zeroed_entries)
        return self._alternatives[key]

    def _should_check_dependent_equations(self, selected: Interpretation, tol: float) -> bool:
        """Return whether coarsely rounded equations would explain the conflict, the multipliers, or the failure."""
        program, bounds = selected.program, selected.bounds
        if not (0 < self._data_error < AMBIGUOUS_ERROR and program.is_equation.any()) or bounds.is_unbounded:
            return False
        error_ratio = AMBIGUOUS_ERROR / self._data_error
        if bounds.is_infeasible and bounds.infeasibility_ray:
            row_errors = compute_weighted_row_errors(
                replace(program, limits_data_error=False), bounds.infeasibility_ray.z
            )
            return error_ratio * row_errors[program.is_equation].sum() > bounds.ray_margin.value
        # Rounding errors in a long row partly cancel.
        row_errors = bounds.lower.data_error_effects / np.sqrt(np.maximum(program.row_entry_counts, 1))
        if error_ratio * row_errors[program.is_equation].sum() > MIN_DEPENDENCE_EFFECT:
            return True
        if selected.has_optimum(tol):
            return False
        return bool(program.bound_slack_error(np.ones(program.c.size))[program.is_equation].any())


def copy_verified_ray(source: Interpretation, target: Interpretation) -> None:
    """Verify the ray of `source` for `target` too, which usually avoids solving `target`."""
    if source.bounds.is_infeasible and source.bounds.infeasibility_ray:
        target.bounds.update_infeasibility_ray(source.bounds.infeasibility_ray)
    elif source.bounds.is_unbounded and source.bounds.unbounded_ray and source.bounds.primal:
        target.bounds.update_upper_bound(source.bounds.primal)
        target.bounds.update_unbounded_ray(source.bounds.unbounded_ray)


def compute_entry_effects(interpretation: Interpretation, entries: SmallEntries) -> Vector:
    """Return, for each entry, the relative KKT residual that zeroing it would leave at the solution.

    If their sum is far below `tol`, that solution is also optimal without the entries.
    """
    program, summary = interpretation.program, interpretation.summarize_points()
    x, _, z = interpretation.bounds.get_solution()
    extents = np.maximum(compute_variable_units(program, x, default=0.0), summary.variable_units)
    objective_scale = summary.compute_allowed_error(summary.upper, 1.0) + TINY
    row_scales = np.r_[compute_row_scales(program, x, summary.variable_units) + TINY, objective_scale]
    magnitudes = np.abs(entries.value)
    row_effects = magnitudes * np.r_[np.abs(x), 1.0][entries.column] / row_scales[entries.row]
    gradient_effects = magnitudes * np.r_[np.abs(z), 1.0][entries.row] * np.r_[extents, 1.0][entries.column]
    return np.maximum(row_effects, gradient_effects / objective_scale)


def _merge_entries(first: SmallEntries, second: SmallEntries) -> SmallEntries:
    """Return `first`, followed by the other entries of `second`."""
    if not first.size:
        return second
    is_new = ~np.isin(second.row + 1j * second.column, first.row + 1j * first.column)
    return SmallEntries(*map(np.concatenate, zip(first, second.select_entries(is_new), strict=True)))


def _is_data_error_limited(interpretation: Interpretation) -> bool:
    """Return whether `limit_data_error` could have decided that there is no optimum."""
    program, bounds = interpretation.program, interpretation.bounds
    if not program.limits_data_error:
        return False
    if bounds.has_no_optimum:
        return True
    x, dual_x, z = bounds.get_solution()
    allowed_error = np.r_[program.bound_slack_error(x), program.bound_gradient_error(np.r_[dual_x.high, z])]
    return bool((allowed_error >= MAX_ABSOLUTE_ERROR).any())


def _has_different_result(selected: Interpretation, alternative: Interpretation, tol: float) -> bool:
    if selected.bounds.has_no_optimum:  # a ray is certified only if it does not depend on the small entries
        return not alternative.bounds.has_no_optimum
    if not alternative.has_optimum(tol):
        return False
    if not selected.has_optimum(tol):
        return True
    first, second = selected.summarize_points(), alternative.summarize_points()
    allowed_error = max(first.compute_allowed_error(first.upper, tol), second.compute_allowed_error(second.upper, tol))
    return max(first.lower - second.upper, second.lower - first.upper) > allowed_error


def _has_dependent_equation(selected: Interpretation, coarse: Interpretation, tol: float) -> bool:
    """Return whether `coarse` has a better optimum because an equation holds only to its larger data error."""
    program, row = selected.program, coarse.most_perturbed_row
    if row is None or row == len(program.b) or not program.is_equation[row]:
        return False
    if not (coarse.has_optimum(tol) and coarse.backward_error > program.data_error):
        return False
    summary = coarse.summarize_points()
    return selected.summarize_points().upper > summary.upper + summary.compute_allowed_error(summary.upper, tol)
