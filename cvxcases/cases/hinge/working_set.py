"""A working-set method around the interior-point method, for

    minimize  sum_i cost_i max(0, r_i) + sum_j ridge_j w_j^2 / 2,   r = c - Z w,   |w| <= limit.

Only the rows near the breakpoint `r = 0` determine the solution. If there are many rows, Newton's method finds those
first: the hinge is smoothed over a band `|r| < width`, as in the Huber loss, and the band narrows from step to step.
The rows nearest to the breakpoint become the working set, on which the problem is solved exactly. Any other row whose
`r` changes sign is added to the set. The method is slow with many columns, since each step factors their Gram matrix.

Chapelle (2007), "Training a support vector machine in the primal", has Newton's method on the smoothed hinge.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import Array, Matrix, Vector, compute_gram, factor_cholesky, to_dense
from cvxcases.cases.box_dual import VERTEX_TOLERANCE, FeatureSystem, PrimalDual, solve_box_dual

# The target size of the working set. More rows make each solve slower, and a second solve rarer.
TARGET_ROWS_PER_COLUMN = 10
MIN_TARGET_SIZE = 400
SUBSAMPLE_STRIDE = 7  # the first Newton steps use one row in this many. More is cheaper, but gives a worse start
SUBSAMPLE_MIN_ROWS_PER_COLUMN = 100 * SUBSAMPLE_STRIDE
QUANTILE_SAMPLE_FACTOR = 10  # times the target size: enough rows to estimate the width of the band
# The band's row count is divided by this after a short step. A larger factor needs fewer widths, with more steps each.
BAND_REDUCTION_FACTOR = 3.0
# Thresholds on the mean change in r, relative to the width: for a short step, and for the final step.
SHORT_STEP_THRESHOLD = 0.5
FINAL_STEP_THRESHOLD = 0.15
MIN_BAND_FRACTION = 0.7  # of the target size. The band is not narrowed further
# Without these two limits, ties in r would collapse the band.
MAX_WIDTH_REDUCTION = 10.0  # the factor in one step
MIN_WIDTH = 1e-6  # relative to c
MIN_CURVATURE = 0.1  # relative to that of one typical row, for a column with no nonzero in the band
# A more accurate line search costs passes over the rows, and saves few Newton steps.
LINE_SEARCH_TOLERANCE = 0.3  # relative to the initial slope
MAX_LINE_SEARCH_ITERATIONS = 8
MIN_BACKTRACK_FACTOR = 0.1
MAX_COPIED_ROW_FRACTION = 0.15  # copying a smaller fraction of the rows is faster than multiplying by all of them
MAX_NEWTON_ITERATIONS = 60
# A block with a higher density or fewer columns multiplies faster as a dense array.
MAX_SPARSE_DENSITY = 0.2
MIN_SPARSE_COLUMN_COUNT = 50


def run_working_set_method(
    rows: SignedRows, c: Vector, cost: Vector, ridge: Vector, limit: Vector, start: Vector
) -> PrimalDual:
    """Return the solution for the matrix `Z = rows`, or the last iterate if the deadline passes.

    `start` is the `w` of a previous solution, or zero.
    """
    n, d = len(c), rows.column_count
    target_size = int(max(TARGET_ROWS_PER_COLUMN * d, np.sqrt(n * d), MIN_TARGET_SIZE))
    w, r, iterations = np.zeros(d), c, 0
    in_working_set = np.ones(n, bool)
    # With neither ridge nor limit, a subset of sparse rows would not determine the weights of rare features.
    if n > 2 * target_size and (ridge.any() or np.isfinite(limit).any() or not sp.issparse(rows.X)):
        w, r, iterations = run_smoothing_newton(rows, c, cost, ridge, limit, start, target_size)
        in_working_set = np.abs(r) <= np.partition(np.abs(r), target_size)[target_size]
    has_loss = r > 0
    initial_distances = np.abs(r)
    table = IterationTable("working set", "crossed rows")
    while True:  # this terminates, because the working set grows in each iteration
        solution = _solve_on_working_set(rows, c, cost, ridge, limit, w, in_working_set, has_loss & ~in_working_set)
        iterations += solution.iterations
        r = c - rows.multiply_vector(solution.w)
        crossed_rows = np.flatnonzero(~in_working_set & (np.where(has_loss, -r, r) > VERTEX_TOLERANCE * c))
        table.add_row(iterations, crossed_rows.size)
        if not (crossed_rows.size and has_time_remaining()):
            return solution._replace(iterations=iterations)
        max_added_count = max(in_working_set.sum() // 2, target_size)
        if crossed_rows.size > max_added_count:
            # Add the rows that change sign first on the segment from `w` to the solution.
            crossing_ratios = initial_distances[crossed_rows] / np.abs(r[crossed_rows])
            crossed_rows = crossed_rows[np.argpartition(crossing_ratios, max_added_count)[:max_added_count]]
        in_working_set[crossed_rows] = True


def _solve_on_working_set(
    rows: SignedRows,
    c: Vector,
    cost: Vector,
    ridge: Vector,
    limit: Vector,
    w: Vector,
    in_working_set: Array,
    is_aggregated: Array,
) -> PrimalDual:
    """Solve on the working set from `w`, and return the solution with a multiplier for every row.

    The rows in the mask `is_aggregated`, which are outside the set and have a loss, are replaced by their weighted
    mean. The other rows outside the set are omitted. That can only decrease the objective, so the solution is exact if
    `r` changes sign in no row outside the set.
    """
    working_rows = np.flatnonzero(in_working_set)
    aggregated_costs = np.where(is_aggregated, cost, 0.0)
    total_cost = aggregated_costs.sum()
    extra_rows = np.empty((0, rows.column_count))
    reduced_c, reduced_cost = c[working_rows], cost[working_rows]
    if total_cost:
        extra_rows = rows.multiply_transposed(aggregated_costs / total_cost)[None, :]
        reduced_c = np.append(reduced_c, aggregated_costs @ c / total_cost)
        reduced_cost = np.append(reduced_cost, total_cost)
    bounded_columns = np.flatnonzero(np.isfinite(limit))
    if bounded_columns.size:
        # An exact penalty: each bound is one more hinge, whose slope exceeds any slope of the loss in that weight.
        scales = np.sqrt(np.where(rows.mean_squares > 0, rows.mean_squares, 1.0)[bounded_columns])
        bound_rows = np.eye(rows.column_count)[bounded_columns] * scales[:, None]
        extra_rows = np.vstack([extra_rows, bound_rows, -bound_rows])
        reduced_c = np.append(reduced_c, np.tile(-limit[bounded_columns] * scales, 2))
        penalty_cost = 2 * np.sqrt(len(c) * cost @ cost)
        reduced_cost = np.append(reduced_cost, np.full(2 * bounded_columns.size, penalty_cost))
    system = FeatureSystem(rows.build_block(working_rows, extra_rows), reduced_c, ridge)
    (w, reduced_alpha, iterations), _ = solve_box_dual(system, w, np.zeros_like(reduced_cost), reduced_cost)
    # The multiplier of the aggregated row is distributed in proportion to the costs.
    alpha = aggregated_costs * (reduced_alpha[working_rows.size] / total_cost) if total_cost else aggregated_costs
    alpha[working_rows] = reduced_alpha[: working_rows.size]
    return PrimalDual(np.clip(w, -limit, limit), alpha, iterations)


def run_smoothing_newton(
    rows: SignedRows, c: Vector, cost: Vector, ridge: Vector, limit: Vector, w: Vector, target_size: int
) -> tuple[Vector, Vector, int]:
    """Iterate from `w` until the band contains about `target_size` rows. Return `w`, `r` and the iteration count."""
    n = len(c)
    if not w.any() and n > SUBSAMPLE_MIN_ROWS_PER_COLUMN * rows.column_count:
        subsample = slice(None, None, SUBSAMPLE_STRIDE)
        subsample_rows = SignedRows(
            rows.X[subsample].copy(), rows.y[subsample], rows.has_intercept, rows.X_mean_squares
        )
        subsample_cost = SUBSAMPLE_STRIDE * cost[subsample]
        w = run_smoothing_newton(subsample_rows, c[subsample], subsample_cost, ridge, limit, w, target_size)[0]
    w = np.clip(w, -limit, limit)
    r = c - rows.multiply_vector(w)
    if w.any():
        band_size, width = float(4 * target_size), 0.0
    else:
        band_size, width = float(n), 2 * float(c.max())
    quantile_stride = n // (2 * QUANTILE_SAMPLE_FACTOR * target_size) * 2 + 1  # odd, in case the classes alternate
    iterations = 0
    alpha, Zt_alpha = np.zeros(n), np.zeros(rows.column_count)
    table = IterationTable("smoothing Newton", "band width", "slope", "step length")
    while iterations < MAX_NEWTON_ITERATIONS and has_time_remaining():
        iterations += 1
        if w.any():
            distances = np.abs(r[::quantile_stride])
            rank = int(min(band_size / n, 1.0) * (distances.size - 1))
            quantile = float(np.partition(distances, rank)[rank])
            width = max(min(quantile, c.mean()), width / MAX_WIDTH_REDUCTION, MIN_WIDTH * c.mean())

        previous_alpha = alpha
        alpha = _compute_smoothed_multipliers(r, cost, width)
        Zt_alpha += rows.multiply_transposed(alpha - previous_alpha)
        gradient = ridge * w - Zt_alpha
        # The Hessian is estimated from a subsample of the band, if that is large.
        band = np.flatnonzero(np.abs(r) < width)
        stride = max(1, band.size // (2 * target_size))
        band = band[::stride]
        hessian = compute_gram(rows.build_block(band), cost[band] * (stride * 0.5 / width))
        np.einsum("ii->i", hessian)[:] += ridge + rows.mean_squares * (MIN_CURVATURE * stride * cost.mean() / width)
        dw = _compute_projected_newton_step(hessian, gradient, -limit - w, limit - w)
        dz = rows.multiply_vector(dw)

        # Regula falsi on the directional derivative.
        initial_slope, step = float(gradient @ dw), 1.0
        for _ in range(MAX_LINE_SEARCH_ITERATIONS):
            trial_alpha = _compute_smoothed_multipliers(r - step * dz, cost, width)
            slope = float(ridge * (w + step * dw) @ dw - trial_alpha @ dz)
            if slope <= -LINE_SEARCH_TOLERANCE * initial_slope or initial_slope >= 0:
                break
            step *= max(initial_slope / (initial_slope - slope), MIN_BACKTRACK_FACTOR)
        w, r = w + step * dw, r - step * dz
        table.add_row(iterations, width, initial_slope, step)

        relative_change = step * float(np.abs(dz[band]).mean()) / width if band.size else 0.0
        if band_size <= target_size and relative_change < FINAL_STEP_THRESHOLD:
            break
        if relative_change < SHORT_STEP_THRESHOLD:
            band_size = max(band_size / BAND_REDUCTION_FACTOR, target_size * MIN_BAND_FRACTION)
    return w, r, iterations


def _compute_smoothed_multipliers(r: Vector, cost: Vector, width: float) -> Vector:
    """Return the derivative of the smoothed loss in `r`, which rises linearly from 0 to `cost` over `|r| < width`."""
    return cost * np.clip(r * (0.5 / width) + 0.5, 0.0, 1.0)


def _compute_projected_newton_step(hessian: Array, gradient: Vector, low: Vector, high: Vector) -> Vector:
    """Return a Newton step within `low <= step <= high`. Entries that violate a bound are fixed at it, repeatedly."""
    step = np.zeros_like(gradient)
    is_free = ~(((low >= 0) & (gradient > 0)) | ((high <= 0) & (gradient < 0)))
    while is_free.any():
        step[is_free] = 0.0
        step[is_free] = -factor_cholesky(hessian[is_free][:, is_free])((gradient + hessian @ step)[is_free])
        is_violated = (step < low) | (step > high)
        step = np.clip(step, low, high)
        is_free = is_free & ~is_violated
        if not is_violated.any():
            break
    return step


@dataclass
class SignedRows:
    """The matrix `Z = diag(y) [X, 1]`, or `diag(y) X` with no intercept. It is never formed in full."""

    X: Matrix
    y: Vector
    has_intercept: bool
    X_mean_squares: Vector  # of each column of X. `mean_squares` has those of Z

    def __post_init__(self) -> None:
        self.mean_squares = np.append(self.X_mean_squares, 1.0) if self.has_intercept else self.X_mean_squares
        self.column_count = len(self.mean_squares)

    def multiply_vector(self, w: Vector) -> Vector:
        """Return `Z w`."""
        return self.y * (self.X @ w[:-1] + w[-1] if self.has_intercept else self.X @ w)

    def multiply_transposed(self, a: Vector) -> Vector:
        """Return `Z' a`."""
        X, y = self.X, self.y
        if np.count_nonzero(a) < MAX_COPIED_ROW_FRACTION * len(a):
            rows = np.flatnonzero(a)
            X, y, a = X[rows], y[rows], a[rows]
        signed_a = a * y
        return np.append(signed_a @ X, signed_a.sum()) if self.has_intercept else signed_a @ X

    def build_block(self, rows: Array, extra_rows: Matrix | None = None) -> Matrix:
        """Return `Z[rows]` stacked above `extra_rows`. The result is dense, unless sparse products would be faster."""
        X, y = self.X[rows], self.y[rows, None]
        row_count, feature_count = X.shape
        if extra_rows is None:
            extra_rows = np.empty((0, self.column_count))
        has_low_density = sp.issparse(X) and X.nnz < MAX_SPARSE_DENSITY * row_count * feature_count
        if has_low_density and feature_count > MIN_SPARSE_COLUMN_COUNT:
            signed_X = sp.diags_array(y[:, 0]) @ X
            return sp.vstack([sp.hstack([signed_X, y]) if self.has_intercept else signed_X, extra_rows], format="csr")
        block = np.empty((row_count + extra_rows.shape[0], self.column_count))
        np.multiply(to_dense(X), y, out=block[:row_count, :feature_count])
        block[:row_count, feature_count:] = y
        block[row_count:] = to_dense(extra_rows)
        return block
