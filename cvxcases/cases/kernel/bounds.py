"""Weak duality and the KKT conditions for the kernel SVM. With `s = alpha y`, and `|w|^2 = s'K s >= 0`,

    sum(alpha) - |w|^2 / 2   <=   optimum   <=   |w|^2 / 2 + cost . max(0, 1 - y (K s + b)).

The lower bound requires `0 <= alpha <= cost` and `sum(s) = 0`. The upper bound holds for any `s` and `b`. The scores
`K s` are enclosed using the error bound that a `KernelMatrix` has for each entry. A kernel that is semidefinite only
on the subspace `sum(s) = 0` is passed here as an `AnchoredMatrix`, which is semidefinite everywhere.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import get_remaining_seconds
from cvxcases._utils.linalg import Array, Vector, compute_inf_norm, make_read_only
from cvxcases.cases.hinge.bounds import balance_multipliers
from cvxcases.cases.hinge.kkt import SvmPoint, measure_hinge_conditions
from cvxcases.cases.kernel.double_double import compute_precise_scores
from cvxcases.cases.kernel.matrix import KernelMatrix
from cvxcases.core.rounding import Enclosure, bound_sum_error, gamma, round_down, round_up
from cvxcases.verification.report import OptimalityReport
from cvxcases.verification.residuals import CANCELLATION_WEIGHT, KktMeasurements, Residual, compute_max_residual
from cvxcases.verification.tolerance import DEFAULT_TOL

# A margin between this and 1 is attributed to rounding. Any positive value gives a valid bound.
MIN_RESCALED_MARGIN = 1 - 1e-5
MAX_SINGLE_BLOCK_ROW_COUNT = 1100  # a matrix of up to this many rows is stored, as one block of at most 10 MB
NEGLIGIBLE_ERROR = DEFAULT_TOL / 10  # a smaller error in the bounds at a point does not justify more passes over K
MAX_CORRECTED_RESIDUAL = 1e-3  # nor does a point whose multipliers differ from its margins by more than this
ACTIVE_BOUND_TOL = 1e-9  # an alpha this close to a bound, relative to its scale, does not determine the intercept


@dataclass(frozen=True)
class SvmBatch:
    """Several SVM problems, concatenated so that they are bounded together.

    Problem `p` has the entries `starts[p]:starts[p + 1]` of each vector, and `K_ii <= feature_norms_i^2`.
    """

    y: Vector
    cost: Vector
    feature_norms: Vector
    starts: Array

    @property
    def sample_counts(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    def reduce_by_problem(self, sample_values: Vector, operation: np.ufunc = np.add) -> Vector:
        """Return the sum of `sample_values` over each problem, or their reduction by another `operation`."""
        return operation.reduceat(sample_values, self.starts[:-1])

    def expand_to_samples(self, problem_values: Vector) -> Vector:
        """Return each of `problem_values` repeated for every sample of its problem."""
        return np.repeat(problem_values, self.sample_counts)

    def compute_bounds(self, s: Vector, b: Vector, scores: Enclosure) -> tuple[Vector, Vector]:
        """Return a lower and an upper bound on the optimum of each problem. `scores` must enclose `K s`."""
        terms, n = s * scores.value, self.sample_counts
        score_error = self.reduce_by_problem(np.abs(s) * scores.radius)
        summation_error = bound_sum_error(self.reduce_by_problem(np.abs(terms)), n)
        squared_norm = Enclosure(self.reduce_by_problem(terms), round_up(score_error + summation_error, n + 1))
        penalty = squared_norm.upper / 2  # at least |w|^2 / 2
        lower = self._compute_lower_bound(s, penalty, scores.magnitude)
        upper = self._compute_upper_bound(penalty, scores.add_enclosure(self.expand_to_samples(b)))
        return lower, upper

    def _compute_upper_bound(self, penalty: Vector, decision_values: Enclosure) -> Vector:
        """Return the primal objective at `(w, b)`, or at a multiple that raises the margins just below 1 up to 1.

        Without that rescaling, rounding errors in the margins, times a large cost, would dominate the objective on
        separable data. `decision_values` encloses `K s + b`.
        """
        margins = Enclosure(self.y * decision_values.value, decision_values.radius).lower

        def bound_objective(factor: Vector) -> Vector:
            shortfalls = 1 - round_down(self.expand_to_samples(factor) * margins, 1)
            loss = self.reduce_by_problem(self.cost * np.maximum(shortfalls, 0.0))
            return round_up(factor * factor * np.maximum(penalty, 0.0) + loss, self.sample_counts + 4)

        rescaled_margins = np.where(margins > MIN_RESCALED_MARGIN, margins, 1.0)
        min_margin = self.reduce_by_problem(rescaled_margins, np.minimum).clip(max=1.0)
        return np.minimum(bound_objective(np.ones(len(min_margin))), bound_objective(round_up(1 / min_margin, 6)))

    def _compute_lower_bound(self, s: Vector, penalty: Vector, score_magnitudes: Vector) -> Vector:
        """Return the dual objective, minus a bound on its decrease when `sum(s) = 0` is restored.

        That is done by reducing the multipliers of the class with the larger sum, by a fraction of at most `theta`.
        """
        alpha, n = s * self.y, self.sample_counts
        alpha_sum = self.reduce_by_problem(np.abs(s))
        linear_term = round_down(alpha_sum, n)
        imbalance = Enclosure(self.reduce_by_problem(s), bound_sum_error(alpha_sum, n)).magnitude
        theta = 2 * imbalance / np.where(alpha_sum > 0, linear_term, 1.0)
        first_order_loss = theta * self.reduce_by_problem(alpha * (1 + score_magnitudes))
        second_order_loss = (theta * self.reduce_by_problem(alpha * self.feature_norms)) ** 2 / 2
        loss = first_order_loss + second_order_loss
        lower = round_down(linear_term - round_up(np.maximum(penalty, 0.0) + loss, 2 * n + 8), 3)
        is_in_box = self.reduce_by_problem((alpha >= 0) & (alpha <= self.cost), np.logical_and)
        return np.where(is_in_box, np.fmax(lower, 0.0), 0.0)  # alpha = 0 is always feasible


class KernelScores:
    """Enclosures of `K s` for a sequence of vectors `s`, updated incrementally.

    Only the columns where `s` changed are computed, so the certificate reuses the solver's last pass over `K`. A solver
    may request the scores of any `s`, but every array that is cached here is read-only to it.

    `whole` holds all entries of `matrix` if it has at most `MAX_SINGLE_BLOCK_ROW_COUNT` rows, and is otherwise None.
    """

    def __init__(self, matrix: KernelMatrix) -> None:
        self.matrix = matrix
        row_count = len(matrix.relative_errors)
        zero = np.zeros(row_count)
        self._store_scores(zero, Enclosure(zero, zero))
        self.stored_matrix = (
            matrix.compute_block(np.arange(row_count)) if row_count <= MAX_SINGLE_BLOCK_ROW_COUNT else None
        )

    def compute_scores(self, s: Vector) -> Enclosure:
        """Return an enclosure of `K s`."""
        cached_s, scores = self._cache
        change = s - cached_s
        if change.any():
            is_small_change = np.abs(change).sum() < np.abs(s).sum()
            if is_small_change:
                scores = scores.add_enclosure(*self._enclose_product(change))
            else:
                scores = self._enclose_product(s)
            self._store_scores(s.copy(), scores)
        return scores

    def refine_scores(self) -> None:
        """Recompute the cached scores in double-double precision, which takes about fifty times as long."""
        s, scores = self._cache
        precise_scores = compute_precise_scores(self.matrix, s)
        is_tighter = precise_scores.radius < scores.radius
        self._store_scores(s, Enclosure(*np.where(is_tighter, precise_scores, scores)))

    def _store_scores(self, s: Vector, scores: Enclosure) -> None:
        self._cache = s, Enclosure(make_read_only(scores.value), make_read_only(scores.radius))

    def _enclose_product(self, s: Vector) -> Enclosure:
        """Return an enclosure of `K s`, without using the cache."""
        matrix = self.matrix
        rows, columns = np.arange(len(s)), np.flatnonzero(s)
        # A term is rounded in the change of `s`, within its tile, and in the sum over tiles. Adding zero is exact.
        tile_width = matrix.panel_width if self.stored_matrix is None else len(s)
        rounding_count = 2 + min(len(columns), tile_width) + len(columns) // tile_width
        value, radius = np.zeros(len(s)), np.zeros(len(s))
        row_errors = matrix.relative_errors + gamma(rounding_count)
        nonzero_s, column_errors = s[columns], matrix.relative_errors[columns]

        def accumulate_rows(row_slice: slice) -> None:
            for tile_rows, tile_columns, tile in matrix.iter_tiles(rows[row_slice], columns):
                _accumulate_tile(
                    tile,
                    nonzero_s[tile_columns],
                    row_errors[row_slice][tile_rows],
                    column_errors[tile_columns],
                    value[row_slice][tile_rows],
                    radius[row_slice][tile_rows],
                )

        if self.stored_matrix is None:
            matrix.run_on_row_slices(accumulate_rows, len(rows), len(columns))
        else:
            _accumulate_tile(self.stored_matrix, s, row_errors, matrix.relative_errors, value, radius)
        radius += matrix.absolute_errors * np.sum(matrix.absolute_errors * np.abs(s))
        return Enclosure(value, round_up(radius, len(columns) + rounding_count + 6))


def compute_batch_scores(matrix: KernelMatrix, block: Array, rows: Array, starts: Array, s: Vector) -> Enclosure:
    """Return an enclosure of the scores of each problem in an `SvmBatch` with the given `starts`.

    `block` holds all entries of `matrix`, and `rows` holds the index in `block` of each sample of the batch.
    """
    value, radius = np.zeros(len(s)), np.zeros(len(s))
    sample_counts = np.diff(starts)
    relative_errors, absolute_errors = matrix.relative_errors[rows], matrix.absolute_errors[rows]
    n = int(sample_counts.max())
    _accumulate_batch(block, rows, starts, s, relative_errors + gamma(n), relative_errors, value, radius)
    radius += absolute_errors * np.repeat(np.add.reduceat(absolute_errors * np.abs(s), starts[:-1]), sample_counts)
    return Enclosure(value, round_up(radius, n + 6))


@jit
def _accumulate_tile(
    K: Array, s: Vector, row_errors: Vector, column_errors: Vector, value: Vector, radius: Vector
) -> None:
    """Add `K s` to `value`, and the sum over `j` of `|K_ij s_j| (row_errors_i + column_errors_j)` to `radius_i`."""
    for i in range(K.shape[0]):
        total, error, row_error = 0.0, 0.0, row_errors[i]
        for j in range(K.shape[1]):
            term = K[i, j] * s[j]
            total += term
            error += abs(term) * (row_error + column_errors[j])
        value[i] += total
        radius[i] += error


@jit
def _accumulate_batch(
    K: Array,
    rows: Array,
    starts: Array,
    s: Vector,
    row_errors: Vector,
    column_errors: Vector,
    value: Vector,
    radius: Vector,
) -> None:
    """Do what `_accumulate_tile` does for each problem of a batch, on the submatrix of its `rows` in `K`."""
    for problem in range(len(starts) - 1):
        for j in range(starts[problem], starts[problem + 1]):
            if s[j] != 0:
                for i in range(np.uint64(starts[problem]), np.uint64(starts[problem + 1])):  # unsigned is faster
                    term = K[rows[j], np.uint64(rows[i])] * s[j]
                    value[i] += term
                    radius[i] += abs(term) * (row_errors[i] + column_errors[j])


class SvmMeasurements(NamedTuple):
    """The intercept, bounds and KKT residuals of an `SvmBatch`. Each field has an entry for each problem.

    Estimators' pickles store these fields by name, and those of 0.2.0 by position, so neither may change.
    """

    b: Vector  # the intercept
    value: Vector  # the dual objective
    lower: Vector
    upper: Vector
    violation: Vector  # the maximum by which a margin is on the wrong side of 1 for its alpha, relative to its terms
    imbalance: Vector  # |alpha.y| / sum(alpha)

    @classmethod
    def from_solution(cls, batch: SvmBatch, s: Vector, scores: Enclosure) -> Self:
        """Choose the intercepts for `s = alpha y`, and measure the result. `scores` must enclose `K s`.

        If no alpha is strictly within its bounds, the intercept is the midpoint of the interval of optimal ones.
        """
        alpha = np.abs(s)
        gradient = batch.y - scores.value
        is_positive = batch.y > 0

        def compute_intercept_limits(min_distance: Vector | float) -> tuple[Vector, Vector]:
            """Return the lower and upper limit that each sample's KKT condition puts on `b`.

            The gradient is a lower limit where `s` can increase by more than `min_distance`, and an upper limit where
            `s` can decrease by that much.
            """
            alpha_can_increase, alpha_can_decrease = alpha < batch.cost - min_distance, alpha > min_distance
            s_can_increase = np.where(is_positive, alpha_can_increase, alpha_can_decrease)
            s_can_decrease = np.where(is_positive, alpha_can_decrease, alpha_can_increase)
            return np.where(s_can_increase, gradient, -np.inf), np.where(s_can_decrease, gradient, np.inf)

        max_alpha = batch.expand_to_samples(batch.reduce_by_problem(alpha, np.maximum))
        lower_limits, upper_limits = compute_intercept_limits(ACTIVE_BOUND_TOL * np.minimum(batch.cost, max_alpha))
        b = (batch.reduce_by_problem(lower_limits, np.maximum) + batch.reduce_by_problem(upper_limits, np.minimum)) / 2

        lower_limits, upper_limits = compute_intercept_limits(0.0)
        b_by_sample = batch.expand_to_samples(b)
        excess = np.maximum(lower_limits - b_by_sample, b_by_sample - upper_limits).clip(min=0.0)
        violation = batch.reduce_by_problem(excess / _compute_margin_scales(batch, alpha, b_by_sample), np.maximum)
        alpha_sum = batch.reduce_by_problem(alpha)
        imbalance = np.abs(batch.reduce_by_problem(s)) / np.where(alpha_sum > 0, alpha_sum, 1.0)
        value = alpha_sum - batch.reduce_by_problem(s * scores.value) / 2
        lower, upper = batch.compute_bounds(s, b, scores)
        return cls(b, value, lower, upper, violation, imbalance)

    @property
    def gap(self) -> Vector:
        """The width of the interval that contains the bounds and `value`, relative to `value`."""
        width = np.maximum(self.upper, self.value) - np.minimum(self.lower, self.value)
        return np.divide(width, self.value, out=np.full(len(width), np.inf), where=self.value > 0)

    @property
    def error(self) -> Vector:
        """The maximum of the gap and the residuals. It is infinite where one of them is NaN."""
        return np.fmin(np.maximum(self.gap, np.maximum(self.violation, self.imbalance)), np.inf)

    def build_report(
        self, problem_index: int, box_conditions: KktMeasurements | None = None, unverified_assumption: str = ""
    ) -> OptimalityReport:
        """Return the report of one problem of the batch.

        `box_conditions` has the KKT conditions on supplied multipliers of `0 <= alpha <= cost`. By default those
        multipliers are implied by complementarity. If the matrix has an `unverified_assumption`, the upper bound is
        infinite.
        """
        b, value, lower, upper, violation, imbalance = (float(field[problem_index]) for field in self)
        kkt = box_conditions or KktMeasurements(is_primal=False)
        kkt.stationarity.setdefault("alpha", Residual(violation, violation))
        kkt.add_dual_equation("balance", Residual(imbalance, imbalance), "b", b)
        return OptimalityReport.from_measurements(
            kkt, value, (lower, np.inf if unverified_assumption else upper), diagnosis=unverified_assumption
        )


def measure_with_multipliers(
    scores: KernelScores, batch: SvmBatch, point: SvmPoint, solve_kernel_system: Callable[[Vector], Vector]
) -> tuple[SvmMeasurements, KktMeasurements]:
    """Measure a `batch` of one problem at a `point` that includes multipliers. Also return their KKT conditions.

    The lower bound is evaluated at a feasible point near `point.alpha`, and the upper bound at the `w` that the
    multipliers imply. `solve_kernel_system(rhs)` helps to find that `w`: it proposes a `v` with `K v` near `rhs`.
    """
    y, alpha, b = batch.y, point.alpha, np.array([point.b])
    s = alpha * y
    alpha_sum = np.abs(s).sum()
    if np.abs(s) @ scores.compute_scores(s).radius > NEGLIGIBLE_ERROR * alpha_sum:
        scores.refine_scores()
    value = alpha.sum() - s @ scores.compute_scores(s).value / 2
    lower, upper = batch.compute_bounds(s, b, scores.compute_scores(s))

    primal_s = s  # the coefficients of `w` in the feature space
    score_residual = y * (1 - point.xi + point.surplus) - b - scores.compute_scores(s).value
    if NEGLIGIBLE_ERROR < compute_inf_norm(score_residual) < MAX_CORRECTED_RESIDUAL and get_remaining_seconds():
        # A conic solver's alpha has half as many correct digits as its multipliers, which imply a better w nearby.
        primal_s = s + solve_kernel_system(score_residual)
        upper = batch.compute_bounds(primal_s, b, scores.compute_scores(primal_s))[1]
    shortfalls = 1 - y * (scores.compute_scores(primal_s).value + b)

    if value - lower[0] > NEGLIGIBLE_ERROR * value:
        feasible_s = balance_multipliers(alpha, batch.cost, y) * y
        lower = np.fmax(lower, batch.compute_bounds(feasible_s, b, scores.compute_scores(feasible_s))[0])

    term_magnitudes = np.abs(shortfalls) + _compute_margin_scales(batch, alpha, b)
    box_conditions = measure_hinge_conditions(point, batch.cost, shortfalls, term_magnitudes, is_primal=False)
    violation = box_conditions.stationarity["alpha"].relative
    imbalance = compute_max_residual(abs(s.sum()), alpha_sum).relative
    measurements = SvmMeasurements(b, np.array([value]), lower, upper, np.array([violation]), np.array([imbalance]))
    return measurements, box_conditions


def _compute_margin_scales(batch: SvmBatch, alpha: Vector, b: Vector | float) -> Vector:
    """Return the magnitude of the terms of each margin, which is the scale for its relative residual."""
    max_weighted_norm = batch.reduce_by_problem(np.abs(alpha) * batch.feature_norms, np.maximum)
    largest_term = batch.expand_to_samples(max_weighted_norm) * batch.feature_norms
    return 1 + np.abs(b) + CANCELLATION_WEIGHT * largest_term
