"""Dual coordinate descent with shrinking, in random order, for

    minimize  |w|^2 / 2 + cost . max(0, r),   r = c - Z w.

A step increases the dual objective in one `alpha_i` and maintains `w = Z'alpha`, so its cost is the nonzeros of one
row. With an intercept, the last entry of `w` is not penalized. Its dual equation `(Z'alpha)[-1] = 0` is then enforced
by an augmented Lagrangian, whose multiplier is updated after each pass. The method converges slowly when the rows are
strongly correlated or the cost is large, and then stops early.

Hsieh, Chang, Lin, Keerthi and Sundararajan (2008), "A dual coordinate descent method for large-scale linear SVM".
"""

import numpy as np

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import TINY, Array, Matrix, Vector, compute_squared_norms, get_csr_arrays
from cvxcases.cases.box_dual import PrimalDual

TOLERANCE = 3e-9  # on each entry of r. The resulting duality gap is about twice this
RELAXATION = 1.3  # times the exact step. Over-relaxation helps if the rows are correlated, and hurts otherwise
# Times the maximum violation in the previous pass. A row that is farther from leaving its bound becomes inactive.
SHRINK_FACTOR = 0.5
# All rows become active again at this multiple of the maximum violation in the last full pass. A smaller factor makes
# full passes rarer, but wastes more steps.
UNSHRINK_FACTOR = 0.01

# Work is counted in nonzeros.
STEP_OVERHEAD = 20  # the fixed work of one step
WORK_PER_CALL = 5e7  # between checks of the deadline

# The method has stalled if the maximum violation falls by less than `MIN_REDUCTION_FACTOR` within one stall window.
# The window is the work of `MIN_STALL_PASS_COUNT` full passes, plus one pass for each `DIMENSION_PER_STALL_PASS` of the
# smaller dimension of Z, which counts up to `MAX_STALL_DIMENSION`.
MIN_REDUCTION_FACTOR = 10.0
MIN_STALL_PASS_COUNT = 20
DIMENSION_PER_STALL_PASS = 25
MAX_STALL_DIMENSION = 2000


def run_coordinate_descent(
    Z: Matrix, c: Vector, cost: Vector, intercept: bool, start: PrimalDual
) -> tuple[PrimalDual, bool]:
    """Iterate from `start` until convergence, a stall or the deadline. Return the iterate, and whether it converged."""
    row_count = len(c)
    alpha = start.a.copy()
    iterations = start.iterations
    multiplier = start.w[-1] if intercept else 0.0
    w = alpha @ Z
    w[-1] += multiplier
    step_sizes = RELAXATION / (compute_squared_norms(Z, axis=1) + TINY)
    problem_data = *get_csr_arrays(Z), c, cost, step_sizes, intercept
    order = np.arange(row_count, dtype=np.uint32)
    active_count, max_violation, unshrink_threshold = row_count, np.inf, np.inf
    # Newton's method runs after a stall. Its steps cost more on a larger matrix, which justifies more passes here.
    stall_pass_count = MIN_STALL_PASS_COUNT + min(*Z.shape, MAX_STALL_DIMENSION) / DIMENSION_PER_STALL_PASS
    window_work = stall_pass_count * (Z.size + STEP_OVERHEAD * row_count)
    remaining_work = window_work
    window_start_violation = c.max()
    table = IterationTable("coordinate descent", "max violation", "active rows")
    while active_count and has_time_remaining():
        state = active_count, max_violation, unshrink_threshold, multiplier, iterations
        state = _run_passes(*problem_data, w, alpha, order, *state, min(remaining_work, WORK_PER_CALL))
        active_count, max_violation, unshrink_threshold, multiplier, iterations = state
        table.add_row(iterations, max_violation, active_count)
        remaining_work -= WORK_PER_CALL
        if remaining_work <= 0:
            if not max_violation * MIN_REDUCTION_FACTOR <= window_start_violation:
                break
            remaining_work = window_work
            window_start_violation = max_violation
    return PrimalDual(w, alpha, iterations), not active_count


@jit
def _run_passes(
    values: Vector,
    columns: Array,
    row_starts: Array,
    c: Vector,
    cost: Vector,
    step_sizes: Vector,
    has_intercept: bool,
    w: Vector,
    alpha: Vector,
    order: Array,
    active_count: int,
    max_violation: float,
    unshrink_threshold: float,
    multiplier: float,
    pass_count: int,
    remaining_work: float,
) -> tuple[int, float, float, float, int]:
    """Run passes over the rows `order[:active_count]` until convergence, or until `remaining_work` is used up.

    `values`, `columns` and `row_starts` are the CSR arrays of `Z`, with `columns` empty if it is dense. `w`, `alpha`
    and `order` are updated in place. Return the new values of the five arguments from `active_count` to `pass_count`.
    `active_count` is 0 on convergence.
    """
    while remaining_work > 0 and active_count:
        _shuffle_prefix(order, active_count, pass_count)
        is_full_pass = active_count == len(c)
        shrink_threshold = SHRINK_FACTOR * max_violation
        kept_count, max_violation = 0, 0.0
        for k in range(active_count):
            i = order[k]
            start, end = row_starts[i], row_starts[i + 1]
            remaining_work -= end - start + STEP_OVERHEAD
            score = 0.0
            if columns.size:
                for j in range(start, end):
                    score += values[j] * w[columns[j]]
            else:
                for j in range(end - start):
                    score += values[start + j] * w[j]
            r = c[i] - score
            if (alpha[i] == 0 and r < -shrink_threshold) or (alpha[i] == cost[i] and r > shrink_threshold):
                continue
            # The rows that stay active are moved to the front of `order`.
            order[k], order[kept_count] = order[kept_count], i
            kept_count += 1
            new_alpha = min(max(alpha[i] + r * step_sizes[i], 0.0), cost[i])
            change = new_alpha - alpha[i]
            if change != 0:
                alpha[i] = new_alpha
                max_violation = max(max_violation, abs(r))
                if columns.size:
                    for j in range(start, end):
                        w[columns[j]] += change * values[j]
                else:
                    for j in range(end - start):
                        w[j] += change * values[start + j]
        if has_intercept:
            multiplier, w[-1] = w[-1], 2 * w[-1] - multiplier
            # That update changes each r by the same magnitude, since the last column of Z is constant up to sign.
            intercept_entry = values[row_starts[1] - np.uint64(1)]
            max_violation = max(max_violation, abs((w[-1] - multiplier) * intercept_entry))
        if is_full_pass:
            unshrink_threshold = max(UNSHRINK_FACTOR * max_violation, TOLERANCE / 2)
        if is_full_pass and max_violation <= TOLERANCE:
            active_count = 0
        elif kept_count and max_violation > unshrink_threshold:
            active_count = kept_count
        else:
            active_count = len(c)
        pass_count += 1
    return active_count, max_violation, unshrink_threshold, multiplier, pass_count


@jit
def _shuffle_prefix(order: Array, count: int, seed: int) -> None:
    """Shuffle `order[:count]` in place, by the Fisher-Yates algorithm with a linear congruential generator."""
    for k in range(count):
        seed = (seed + 1) * 6364136223846793005
        swap_index = ((seed >> 33) & 0x7FFFFFFF) * (k + 1) >> 31
        order[k], order[swap_index] = order[swap_index], order[k]
