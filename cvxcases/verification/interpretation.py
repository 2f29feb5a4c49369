"""One interpretation of a model's data: a conic program, its verified bounds, and the scales that `tol` applies to."""

import math
from typing import NamedTuple

import numpy as np

from cvxcases._utils.linalg import Vector
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.program import ConicProgram, compute_inexact_magnitudes
from cvxcases.core.rounding import ROUNDING_LEVEL, compute_backward_error, gamma
from cvxcases.verification.bounds import VerifiedBounds
from cvxcases.verification.residuals import compute_min_variable_units, compute_row_scales, compute_variable_units
from cvxcases.verification.small_entries import NO_SMALL_ENTRIES, SmallEntries
from cvxcases.verification.tolerance import DEFAULT_TOL, LogarithmicScales, ToleranceScales

# A cone's entry must exceed its uncertainty by this factor for the first-order effect of the residuals to be valid.
MIN_RESOLVED_RATIO = 1e3
MAX_UNRESOLVED_TERM = 1e-3 * DEFAULT_TOL  # relative: a smaller product of slack and multiplier cannot move a bound


class BoundSummary(NamedTuple):
    """Bounds on the minimized objective, and the magnitudes of the model at the best point."""

    lower: float
    upper: float
    scales: ToleranceScales
    variable_units: Vector  # for each entry of `x`
    min_objective_term: float
    variable_terms: float  # the magnitude of the objective without its constant

    def compute_spread(self, value: float) -> float:
        """Return the largest possible distance between `value` and the optimum."""
        return max(self.upper, value) - min(self.lower, value) if math.isfinite(value) else math.inf

    def compute_allowed_error(self, value: float, tol: float) -> float:
        return tol * self.scales.compute_scale(value, self.lower, self.upper)

    def is_closed(self, tol: float) -> bool:
        return self.upper - self.lower <= self.compute_allowed_error(self.upper, tol) < math.inf

    def compute_kkt_scale(self, value: float) -> float:
        """Return the magnitude of the optimum, without a constant term, which would widen the KKT tolerance.

        At an optimum of zero, solvers stop at an absolute gap. A scale below 1 there counts by its square root.
        """
        magnitude = min(abs(self.upper if math.isfinite(self.upper) else value), self.variable_terms)
        zero_scale = self.scales.compute_zero_scale(self.lower, self.upper)
        return max(magnitude, zero_scale, math.sqrt(zero_scale))


class Interpretation:
    """`program` is the model's data without its cancelled coefficients, and without `zeroed_entries`.

    `cancellation_errors` is the backward error of the first change in each row, and then in the objective.
    The units of rows and variables come from `scale_program`, in which a constant at the level of rounding is zero.
    """

    def __init__(
        self,
        model: CanonicalProblem,
        program: ConicProgram,
        cancellation_errors: Vector | None = None,
        zeroed_entries: SmallEntries = NO_SMALL_ENTRIES,
        scale_program: ConicProgram | None = None,
    ) -> None:
        self._model = model
        self._bounds = VerifiedBounds(program)
        self._cancellation_errors = np.zeros(len(program.b) + 1) if cancellation_errors is None else cancellation_errors
        self._zeroed_entries = zeroed_entries
        self._scale_program = scale_program or program
        self._summary: tuple[int, BoundSummary] | None = None
        self._is_sensitive: tuple[int, bool] | None = None

    @property
    def model(self) -> CanonicalProblem:
        return self._model

    @property
    def bounds(self) -> VerifiedBounds:
        return self._bounds

    @property
    def program(self) -> ConicProgram:
        return self._bounds.program

    @property
    def scale_program(self) -> ConicProgram:
        return self._scale_program

    @property
    def cancellation_errors(self) -> Vector:
        return self._cancellation_errors

    @property
    def zeroed_entries(self) -> SmallEntries:
        return self._zeroed_entries

    @property
    def backward_error(self) -> float:
        from_zeroing = np.nanmax(self._zeroed_entries.relative_size, initial=0.0)
        from_changes = max(self._cancellation_errors.max(), from_zeroing, self._model.backward_error)
        return max(self._bounds.backward_error, float(from_changes))

    @property
    def most_perturbed_row(self) -> int | None:
        """The row that needs the most data error, if any does. The row after the last is the objective."""
        upper = self._bounds.upper
        if upper.perturbed_row is not None and upper.backward_error >= self._cancellation_errors.max():
            return upper.perturbed_row
        return int(self._cancellation_errors.argmax()) if self._cancellation_errors.any() else None

    def has_optimum(self, tol: float) -> bool:
        """Return whether the bounds of a certificate agree to `tol`."""
        return self.summarize_points().is_closed(tol) and self.summarize_bounds(tol).is_closed(tol)

    def summarize_bounds(self, tol: float) -> BoundSummary:
        """Return the bounds for a certificate. Unless they confirm each other, each is exact or infinite.

        They confirm each other if they agree to `tol`, and no cone could magnify their residuals.
        """
        summary, update_count = self.summarize_points(), self._bounds.update_count
        if summary.is_closed(tol):
            if self._is_sensitive is None or self._is_sensitive[0] != update_count:
                self._is_sensitive = update_count, self._has_unresolved_entries(summary)
            if not self._is_sensitive[1]:
                return summary
        lower, upper = self._bounds.compute_exact_interval()
        return summary._replace(lower=lower, upper=upper)

    def summarize_points(self) -> BoundSummary:
        """Return the bounds of the best points, which may hold only for nearby data."""
        if self._summary is None or self._summary[0] != self._bounds.update_count:
            self._summary = self._bounds.update_count, self._compute_summary()
        return self._summary[1]

    def _has_unresolved_entries(self, summary: BoundSummary) -> bool:
        """Return whether a curved cone has a scale entry that is positive, but no larger than the residuals.

        The true entry may be zero, and a root or a logarithm then turns the residuals into a far larger error. If the
        bounds agree to the default tolerance, the multipliers are accurate enough to show which entries matter.
        """
        program, bounds = self.program, self._bounds
        cones = [cone for cone in program.cones if cone.is_curved and cone.kind != "soc"]
        if not (cones and bounds.primal and bounds.dual):
            return False
        s, z = bounds.primal.s, bounds.dual.z
        # The residuals can pass through any number of rows, so the largest relative one applies to every entry.
        x, dual_xz = bounds.primal.x.value, bounds.dual.xz.value
        primal_error = compute_backward_error(
            bounds.upper.residual - gamma(4) * np.abs(s), program.slack.compute_terms(x)
        )
        dual_error = compute_backward_error(
            bounds.lower.residual + np.zeros(x.size), program.gradient.compute_terms(dual_xz)
        )
        row_scales = compute_row_scales(self._scale_program, x, summary.variable_units)
        s_uncertainty = primal_error * row_scales
        z_uncertainty = (
            dual_error * summary.compute_kkt_scale(summary.upper) / np.where(row_scales > 0, row_scales, np.inf)
        )
        min_term = 0.0
        if summary.is_closed(DEFAULT_TOL):
            min_term = summary.compute_allowed_error(summary.upper, MAX_UNRESOLVED_TERM)
        for cone in cones:
            rows = cone.rows
            is_unresolved = cone.is_scale & (s[rows] <= MIN_RESOLVED_RATIO * s_uncertainty[rows])
            is_dual_scale = cone.to_dual(np.broadcast_to(cone.is_scale.astype(float), rows.shape)) != 0
            is_unresolved |= is_dual_scale & (np.abs(z[rows]) <= MIN_RESOLVED_RATIO * z_uncertainty[rows])
            if (is_unresolved & (np.abs(s[rows] * z[rows]) > min_term)).any():
                return True
        return False

    def _compute_summary(self) -> BoundSummary:
        program, bounds = self.program, self._bounds
        x, _, z = bounds.get_solution()
        lower, upper = bounds.interval
        if self._model.is_logarithmic:
            return BoundSummary(lower, upper, LogarithmicScales(), np.ones(x.size), math.inf, 1.0)
        largest_variable = np.abs(x[self._model.columns.copies > 0]).max(initial=1.0)
        extents = compute_variable_units(self._scale_program, x, default=largest_variable)
        curvature = program.P.diagonal()
        cost = np.maximum(np.abs(program.c) - program.error_bounds.c, 0.0)
        # Units above 1 may be offsets, with which the tolerance would accept any value.
        units = np.maximum(np.minimum(extents, largest_variable), np.abs(x))
        capped_units = np.minimum(extents, 1.0)
        capped_terms = cost * capped_units + curvature * capped_units**2 / 2
        if not capped_terms.any():
            return BoundSummary(lower, upper, ToleranceScales(1.0), units, math.inf, math.inf)
        terms = float(cost @ extents + curvature @ extents**2 / 2)
        # The value of the data at the multipliers. A multiplier that is not attained must not inflate it.
        data_value = float(np.abs(z) @ np.abs(program.b))
        if min(abs(lower), abs(upper)) <= 10 * ROUNDING_LEVEL * (data_value + terms) or lower <= 0 <= upper:
            data_value += float(
                (compute_inexact_magnitudes(program.c) + np.abs(z) @ compute_inexact_magnitudes(program.A)) @ np.abs(x)
            )
            min_units = np.minimum(compute_min_variable_units(self._scale_program, x), extents)
            data_value = min(data_value, float(cost @ min_units + curvature @ min_units**2 / 2))
        from_rounding = 10 * ROUNDING_LEVEL * (data_value + abs(program.d))
        from_data_error = min(2 * float(np.abs(z) @ program.error_bounds.b), program.data_error * min(terms, 1.0))
        crossing = bounds.lower.value - bounds.upper.value  # only data error makes it positive
        from_data_error = max(from_data_error, min(2 * crossing, program.data_error * terms))
        min_term = min(float(capped_terms[capped_terms > 0].min()), 1.0)
        scales = ToleranceScales(terms, max(from_rounding, from_data_error))
        return BoundSummary(lower, upper, scales, units, min_term, float(cost @ units + curvature @ units**2))
