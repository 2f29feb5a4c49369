"""Sequential minimal optimization (SMO), accelerated by Newton steps, on a stored block `K` of the kernel matrix:

    maximize  y.s - s'K s / 2   subject to   lower <= s <= upper,   sum(s) fixed.

Here `s = alpha y` and `gradient = y - K s`. At the optimum, no entry that can increase has a larger gradient than an
entry that can decrease. The largest such difference is the KKT violation. Each SMO step updates the pair of entries
with the largest gain in the objective. SMO soon identifies the free entries, which are strictly within their bounds,
but converges slowly if their block is ill-conditioned. An active-set Newton step on the free entries is insensitive
to conditioning, but its cost is cubic in their number.

Fan, Chen and Lin (2005), "Working set selection using second order information for training support vector machines".
Scheinberg (2006), "An efficient implementation of an active set method for SVMs".
"""

from typing import Any

import numpy as np
from scipy.linalg.lapack import dpotrf

from cvxcases._utils.jit import jit
from cvxcases._utils.linalg import Array, Vector
from cvxcases._utils.threads import limit_blas_threads

INDEX_MASK = 2**13 - 1  # the bits of `_pack_sort_key` that hold the index. A block has at most this many rows
ZERO_TOL = 1e-15  # a curvature or a distance to a bound below this, relative to its terms, is treated as zero
# The step limit of `run_smo_batch`. A problem that needs more steps is solved separately, with Newton steps.
BATCH_BASE_STEP_COUNT, BATCH_STEPS_PER_ROW = 3000, 10
# Relative to the diagonal. The smallest that lets a singular block be factored is used.
REGULARIZATIONS = (1e-13, 1e-10, 1e-7, 1e-4)
# Blocking bounds times entries of the block, after which a Newton step returns so that it can be interrupted.
MAX_NEWTON_WORK = 2 * 10**9


@jit
def run_smo(K: Array, lower: Vector, upper: Vector, s: Vector, gradient: Vector, tol: float, max_steps: int) -> int:
    """Update `s` and `gradient` in place until the KKT violation is at most `tol`, and return the number of steps."""
    n = len(s)
    i, j, step = 0, 0, 0.0
    diagonal, gradient_floor = np.empty(n), np.inf  # subtracting the floor makes the sort keys nonnegative
    for k in range(n):
        diagonal[k], gradient_floor = K[k, k], min(gradient_floor, gradient[k])
    for step_count in range(max_steps + 1):
        # Apply the previous step to the gradient. Select i, which has the largest gradient and can increase.
        best_key = -1
        for k in range(n):
            gradient[k] -= step * (K[i, k] - K[j, k])
            best_key = max(best_key, _pack_sort_key(gradient[k] - gradient_floor if s[k] < upper[k] else -1.0, k))
        if best_key < 0 or step_count == max_steps:
            break
        # Select j, which can decrease and gives the largest gain together with i.
        i, best_key = best_key & INDEX_MASK, -1
        gradient_i, diagonal_i = gradient[i], diagonal[i]
        min_curvature = ZERO_TOL * diagonal[i] + 1e-100
        for k in range(n):
            slope, curvature = gradient_i - gradient[k], diagonal_i + diagonal[k] - 2 * K[i, k]
            gain = slope * slope / (curvature if curvature > min_curvature else min_curvature)
            best_key = max(best_key, _pack_sort_key(gain if (s[k] > lower[k]) & (slope > tol) else -1.0, k))
        if best_key < 0:
            break
        j = best_key & INDEX_MASK
        curvature = max(diagonal_i + diagonal[j] - 2 * K[i, j], min_curvature)
        max_increase, max_decrease = upper[i] - s[i], s[j] - lower[j]
        step = min((gradient_i - gradient[j]) / curvature, max_increase, max_decrease)
        # An entry that ends within rounding error of its bound is set to the bound exactly.
        snap_distance = step + ZERO_TOL * (abs(s[i]) + abs(s[j]) + step)
        s[i] = upper[i] if max_increase <= snap_distance else s[i] + step
        s[j] = lower[j] if max_decrease <= snap_distance else s[j] - step
        # Entry j can now increase, so the gradient of the next i is above this.
        gradient_floor = gradient[j] - step * (K[i, j] - K[j, j]) - tol
    return step_count


@jit
def _pack_sort_key(value: float, index: int) -> Any:
    """Return an integer that sorts as a positive `value` does, with `index` in its lowest bits.

    A maximum over these keys is an argmax that vectorizes. The key of a negative `value` is negative.
    """
    return (np.float64(value).view(np.int64) & ~INDEX_MASK) | index


@jit
def run_smo_batch(K: Array, rows: Array, starts: Array, y: Vector, cost: Vector, s: Vector, tol: float) -> Array:
    """Solve several problems from `s = 0`, in place, and return the number of steps of each.

    Problem `p` has the entries `starts[p]:starts[p + 1]` of `rows`, `y`, `cost` and `s`. `rows` holds the index of
    each sample in `K`.
    """
    step_counts, workspace = np.zeros(len(starts) - 1, np.int64), np.empty(0)
    for problem in range(len(step_counts)):
        start, stop = starts[problem], starts[problem + 1]
        n, problem_rows = stop - start, rows[start:stop]
        workspace = workspace if len(workspace) >= n * n else np.empty(n * n)  # newly allocated memory is slow
        block = workspace[: n * n].reshape(n, n)
        lower, upper, gradient = np.empty(n), np.empty(n), np.empty(n)
        for i in range(n):
            bound = y[start + i] * cost[start + i]
            lower[i], upper[i] = min(bound, 0.0), max(bound, 0.0)
            gradient[i], row = y[start + i], K[problem_rows[i]]
            for j in range(n):
                block[i, j] = row[np.uint64(problem_rows[j])]  # an unsigned index avoids the test for a negative one
        max_steps = BATCH_BASE_STEP_COUNT + BATCH_STEPS_PER_ROW * n
        step_counts[problem] = run_smo(block, lower, upper, s[start:stop], gradient, tol, max_steps)
    return step_counts


def take_newton_step(K: Array, lower: Vector, upper: Vector, s: Vector, gradient: Vector) -> None:
    """Take an active-set Newton step on the free entries of `s`. Update `s` and `gradient` in place."""
    free = np.flatnonzero((s > lower) & (s < upper))
    if len(free) < 2:
        return
    with limit_blas_threads(len(free) ** 2):  # idle BLAS threads spin, which slows the threads that compute the kernel
        for regularization in REGULARIZATIONS:
            block = _gather_upper_triangle(K, free, regularization)
            factor, error_code = dpotrf(block.T, lower=True, clean=False, overwrite_a=True)
            if not error_code:
                previous_s = s.copy()
                s[free] = _run_active_set_steps(factor.T, lower[free], upper[free], s[free], gradient[free])
                gradient -= (s - previous_s) @ K
                return


@jit
def _gather_upper_triangle(K: Array, rows: Array, regularization: float) -> Array:
    """Return the upper triangle of `K[rows][:, rows]`, with a regularized diagonal. The rest is uninitialized."""
    block, mean_diagonal = np.empty((len(rows), len(rows))), 1e-100
    for row in rows:
        mean_diagonal += K[row, row] / len(rows)
    for i, row in enumerate(rows):
        for j in range(i, len(rows)):
            block[i, j] = K[row, rows[j]]
        block[i, i] += regularization * (block[i, i] + mean_diagonal)
    return block


@jit
def _run_active_set_steps(R: Array, lower: Vector, upper: Vector, s: Vector, gradient: Vector) -> Vector:
    """Move `s` along the Newton direction to the first bound, fix that entry, and repeat until a full step is feasible.

    `R'R` is the Cholesky factorization of the block. The direction is `R^-1 (g - b e)`, where `R'g = gradient`,
    `R'e = 1`, and `b` is the multiplier that keeps `sum(s)` constant. Return `s`. Both `R` and `s` are overwritten.
    """
    n = len(s)
    g, e, direction = gradient - gradient[0], np.ones(n), np.zeros(n)
    for i in range(n):  # forward substitution
        g[i], e[i] = g[i] / R[i, i], e[i] / R[i, i]
        _subtract_multiple(g[i + 1 :], g[i], R[i, i + 1 :])
        _subtract_multiple(e[i + 1 :], e[i], R[i, i + 1 :])
    for _ in range(min(n - 1, MAX_NEWTON_WORK // n**2)):
        _subtract_multiple(g, _compute_dot(e, g) / _compute_dot(e, e), e)
        step, blocking_index, direction_sum, nonzero_count = 1.0, -1, 0.0, 0
        for i in range(n - 1, -1, -1):  # back substitution
            direction[i] = (g[i] - _compute_dot(R[i, i + 1 :], direction[i + 1 :])) / R[i, i]
            if direction[i] != 0:
                direction_sum, nonzero_count = direction_sum + direction[i], nonzero_count + 1
        for i in range(n):  # ratio test
            # If R is ill-conditioned, rounding errors make the sum of the direction nonzero.
            direction[i] -= direction_sum / nonzero_count if direction[i] != 0 else 0.0
            distance = (upper[i] if direction[i] > 0 else lower[i]) - s[i]
            if abs(distance) < step * abs(direction[i]):
                step, blocking_index = distance / direction[i], i
        for i in range(n):
            s[i] = min(max(s[i] + step * direction[i], lower[i]), upper[i])
            g[i] *= 1 - step
        if blocking_index < 0:
            break
        s[blocking_index] = upper[blocking_index] if direction[blocking_index] > 0 else lower[blocking_index]
        _delete_from_factor(R, g, e, blocking_index)
    return s


@jit
def _delete_from_factor(R: Array, g: Vector, e: Vector, index: int) -> None:
    """Remove entry `index` from the Cholesky factor `R`, by Givens rotations of its row into the rows below.

    The rotations are also applied to `g` and `e`. Row `index` becomes a row of the identity.
    """
    for i in range(index):
        R[i, index] = 0.0
    for i in range(index + 1, len(R)):
        if R[index, i] != 0:
            norm = np.sqrt(R[i, i] ** 2 + R[index, i] ** 2)
            cos, sin = R[i, i] / norm, R[index, i] / norm
            kept, deleted = R[i, i:], R[index, i:]
            for k in range(len(kept)):
                kept[k], deleted[k] = cos * kept[k] + sin * deleted[k], cos * deleted[k] - sin * kept[k]
            g[i], g[index] = cos * g[i] + sin * g[index], cos * g[index] - sin * g[i]
            e[i], e[index] = cos * e[i] + sin * e[index], cos * e[index] - sin * e[i]
            R[index, i] = 0.0
    R[index, index], g[index], e[index] = 1.0, 0.0, 0.0


@jit
def _compute_dot(a: Vector, b: Vector) -> float:
    total = 0.0
    for k in range(len(a)):
        total += a[k] * b[k]
    return total


@jit
def _subtract_multiple(a: Vector, factor: float, b: Vector) -> None:
    """Set `a -= factor b`."""
    for k in range(len(a)):
        a[k] -= factor * b[k]
