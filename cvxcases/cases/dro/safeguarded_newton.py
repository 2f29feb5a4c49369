"""The DRO loss of each row: solve `KL(softmax(t s)) = rho` by Newton's method on `log t`, safeguarded by bisection.

The iteration is vectorized over the rows, and converged rows are removed. It is slow if the scores differ by many
orders of magnitude: `KL` is then flat over long intervals of `log t`, where only bisection makes progress.

The dual is from Hu and Hong (2013), "Kullback-Leibler divergence constrained distributionally robust optimization".
"""

from typing import NamedTuple

import numpy as np

from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import TINY, Array, Matrix, Vector, split_into_row_blocks
from cvxcases.cases.dro.bounds import Scores

KL_TOL = 1e-9  # the relative tolerance on KL; the relative error of the loss is about the same
# A row that has stalled because of rounding errors stops at this iteration count, or at this bracket width in log t.
MAX_ITERATION_COUNT = 200
MIN_BRACKET_WIDTH = 1e-14
MAX_STEP = 50.0  # in log t. The step limit doubles up to this, so that a score of -1e9 costs few iterations
# Converged rows are removed when the fraction of unconverged rows falls below this. Above it, selecting the rows costs
# more than recomputing the converged ones.
COMPACTION_THRESHOLD = 0.6


class DroSolution(NamedTuple):
    """Each row's worst-case distribution `p`, temperature `beta`, and `level = beta log mean exp(s / beta)`."""

    p: Matrix
    beta: Vector
    level: Vector
    iteration_count: int


def finalize_distributions(scores: Scores, rho: Vector, p: Matrix, beta: Vector) -> Vector:
    """Overwrite the rows of `p` that have a closed form, and normalize all its rows in place.

    Return `beta` with the exact temperatures of those rows, which are infinite or zero.
    """
    is_uniform, is_saturated = _find_closed_form_rows(scores, rho)
    p[is_uniform] = 1.0
    p[is_saturated] = np.where(scores.shifted[is_saturated] == 0, 1.0, 0.0)
    p *= 1 / (scores.apply_mask(p) @ scores.ones)[:, None]
    return np.where(is_uniform, np.inf, np.where(is_saturated, 0.0, beta))


def _find_closed_form_rows(scores: Scores, rho: Vector) -> tuple[Array, Array]:
    """Return masks of the rows where `p` is uniform on all classes, and where it is uniform on the highest scores."""
    return rho == 0, (rho >= scores.max_kl) & (rho > 0)


def run_safeguarded_newton(scores: Scores, rho: Vector, relative_tol: float = KL_TOL) -> DroSolution:
    """Return the solution for each row. With `relative_tol = 0`, only rounding errors limit the accuracy of `KL`."""
    is_uniform, is_saturated = _find_closed_form_rows(scores, rho)
    p = np.empty_like(scores.shifted)
    log_t, L = np.zeros(len(rho)), np.zeros(len(rho))
    rows = np.flatnonzero(~is_uniform & ~is_saturated)
    # The target is slightly below rho, so that p can be verified as feasible.
    tol = np.minimum(relative_tol * np.minimum(rho, scores.max_kl - rho) + scores.estimate_kl_error(rho), rho / 4)
    target_kl, tol, max_kl = (rho - 2 * tol)[rows], tol[rows], scores.max_kl[rows]
    # The iterate is x = log t. For small t, KL is about t^2 variance / 2; for larger t it is below that.
    mean_squares = np.vecdot(scores.shifted, scores.shifted) / scores.class_counts
    variance = np.maximum(mean_squares - scores.shifted_mean**2, TINY)
    x = np.log(2 * target_kl / variance[rows]) / 2 + target_kl / 10
    low, high = np.full(rows.size, -np.inf), np.full(rows.size, np.inf)  # the bracket of the root
    previous_x = previous_slope = np.full(rows.size, np.nan)
    iteration = 0
    table = IterationTable("Safeguarded Newton method", "remaining rows")
    while rows.size:
        iteration += 1
        log_t[rows] = x
        kl, kl_slope, L[rows] = _evaluate_divergence(scores, np.exp(x), rows, p)
        table.add_row(iteration, rows.size)
        if iteration == MAX_ITERATION_COUNT or not has_time_remaining():
            break
        is_unconverged = (np.abs(kl - target_kl) > tol) & (high - low > MIN_BRACKET_WIDTH)
        low, high = np.where(kl < target_kl, x, low), np.where(kl < target_kl, high, x)
        # The Newton step is on the log-odds of KL / max_kl, which is closer to linear in x than KL is.
        slope = kl_slope * max_kl / (kl * (max_kl - kl))
        step = np.log(target_kl * (max_kl - kl) / ((max_kl - target_kl) * kl)) / slope
        # Halley's correction, with the second derivative estimated from the last two slopes.
        correction = step * (slope - previous_slope) / (2 * slope * (x - previous_x))
        step /= np.where(np.abs(correction) < 0.5, 1 + correction, 1.0)
        max_step = min(2.0**iteration, MAX_STEP)
        next_x = x + np.clip(step, -max_step, max_step)
        outside = np.flatnonzero(~((low < next_x) & (next_x < high)))
        if outside.size:  # bisect where the Newton step leaves the bracket
            midpoints = (low[outside] + high[outside]) / 2
            next_x[outside] = np.clip(midpoints, x[outside] - max_step, x[outside] + max_step)
        previous_x, previous_slope = x, slope
        x = np.where(is_unconverged, next_x, x)
        if is_unconverged.mean() < COMPACTION_THRESHOLD:
            state = rows, target_kl, tol, max_kl, x, low, high, previous_x, previous_slope
            rows, target_kl, tol, max_kl, x, low, high, previous_x, previous_slope = (
                array[is_unconverged] for array in state
            )
    beta = finalize_distributions(scores, rho, p, np.exp(-log_t))
    level = scores.row_max + np.where(is_uniform, scores.shifted_mean, beta * L)
    return DroSolution(p, beta, level, iteration)


def _evaluate_divergence(scores: Scores, t: Vector, rows: Vector, p: Matrix) -> tuple[Vector, Vector, Vector]:
    """Return `KL(softmax(t s))`, its derivative in `log t`, and `L = log mean exp(t shifted)`, for the selected `rows`.

    Those rows of `p` are overwritten with the unnormalized weights `exp(t shifted)`.
    """
    has_all_rows = rows.size == len(p)
    exp_sums, first_moments, second_moments = np.empty((3, rows.size))
    for block in split_into_row_blocks(p[: rows.size]):
        block_rows = block if has_all_rows else rows[block]
        z = scores.shifted[block_rows] * t[block, None]
        weights = scores.apply_mask(np.exp(z, out=p[block] if has_all_rows else None), block_rows)
        if not has_all_rows:
            p[block_rows] = weights
        exp_sums[block] = weights @ scores.ones
        first_moments[block] = np.vecdot(weights, z)
        second_moments[block] = np.vecdot(weights, np.square(z, out=z))
    first_moments /= exp_sums
    L = scores.enclose_log_mean_exp(t, exp_sums, rows).value
    return first_moments - L, second_moments / exp_sums - first_moments**2, L
