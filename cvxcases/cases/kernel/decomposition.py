"""The decomposition method for the dual of the kernel SVM, in the notation of `smo.py`.

Each round solves the problem on a working set of rows, and then updates the gradient of the other rows. Only the
working set's block of `K` is ever stored.

A coarse phase finds an approximate solution first, in single precision where that is accurate enough. After it the
working set contains every free row, so that a few exact solves complete the solution. Convergence is slow if more
rows are free than fit in a block, as with a large `C` on noisy data: each round then partly reverses an earlier one.

Joachims (1999), "Making large-scale SVM learning practical".
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import IterationTable, has_time_remaining, report_progress
from cvxcases._utils.linalg import SINGLE_EPS, Array, Vector
from cvxcases.cases.kernel.bounds import MAX_SINGLE_BLOCK_ROW_COUNT
from cvxcases.cases.kernel.matrix import DotProductMatrix, KernelMatrix, Panel, RbfMatrix
from cvxcases.cases.kernel.smo import run_smo, take_newton_step
from cvxcases.core.rounding import Enclosure

# Tolerances on the KKT violation.
COARSE_TOL = 5e-3  # ends the coarse phase, after which the set of free rows is assumed to be known
FINAL_TOL = 5e-8  # ends the method. The duality gap is then at most about three times this
EXACT_BLOCK_TOL = 1e-10  # of an exact solve on a block
VIOLATION_REDUCTION = 0.1  # any other solve on a block reduces the violation by this factor,
MAX_BLOCK_TOL = 0.4  # and at least to this value
SHRINKING_MARGIN = 0.05  # a row becomes inactive once its gradient is this far from being in any violating pair

# The rows of a working set. More rows need fewer rounds, but the cost of a block is quadratic in their number.
MIN_VIOLATOR_COUNT = 200  # for each direction, increase and decrease. More are added if many rows are free
RANDOM_ROW_COUNT = 400  # in early rounds the largest violators are clustered, and a step on them alone overshoots
MAX_COARSE_FREE_COUNT = 1000  # free rows, in the coarse phase
MAX_FREE_COUNT = 3000  # and after it
MOVEMENT_DECAY = 0.3  # per round, of the weight of a past change in keeping its row in the working set
MAX_ACTIVE_PER_FREE_ROW = 2.5  # up to this ratio, the working set contains every active row
MAX_BLOCK_ROW_COUNT = 5500  # with its Cholesky factor, such a block takes 500 MB

STALL_PASS_COUNT = 10  # passes without progress before the method stops, unless rounding is known to be the cause
BASE_PASS_LIMIT = 100  # passes over all rows, plus one for every ten rows. Only rounding errors make so many necessary
MAX_SMO_CALL_WORK = 100_000_000  # SMO steps times rows, between two checks of the deadline
MAX_SMO_CALL_COUNT = 60  # on one block, before its gradient is recomputed

# The RBF kernel in single precision is accurate enough for the coarse phase, and more than twice as fast.
FLOAT32_EXP2_COEFFICIENTS = tuple(np.float32(math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1))
MIN_FLOAT32_EXPONENT = np.float32(-40)  # far enough from underflow that a product with an entry is not subnormal
MAX_FLOAT32_MARGIN_ERROR = 0.02  # with a larger error, the coarse phase would save little of the exact work


@dataclass
class DualIterate:
    """A point `s` with its bounds `lower <= s <= upper`, and the `gradient` of the dual objective there."""

    lower: Vector
    upper: Vector
    s: Vector
    gradient: Vector

    def select_rows(self, rows: Array) -> DualIterate:
        """Return a copy that is restricted to `rows`."""
        return DualIterate(self.lower[rows], self.upper[rows], self.s[rows], self.gradient[rows])

    def compute_slopes(self) -> tuple[Vector, Vector]:
        """Return the slopes of the objective as each entry of `s` increases, and as it decreases.

        A slope is minus infinity if a bound prevents that move.
        """
        increase_slopes = np.where(self.s < self.upper, self.gradient, -np.inf)
        decrease_slopes = np.where(self.s > self.lower, -self.gradient, -np.inf)
        return increase_slopes, decrease_slopes

    def compute_violation(self) -> float:
        """Return the KKT violation, which is the largest slope of a feasible move of two entries."""
        return float(sum(slopes.max(initial=-np.inf) for slopes in self.compute_slopes()))

    def find_free_rows(self) -> Array:
        return np.flatnonzero((self.s > self.lower) & (self.s < self.upper))


def run_decomposition(
    matrix: KernelMatrix,
    stored_matrix: Array | None,
    compute_scores: Callable[[Vector], Enclosure],
    y: Vector,
    cost: Vector,
    initial_s: Vector,
) -> tuple[Vector, int]:
    """Return the optimal `s = alpha y`, starting from a feasible `initial_s`, and the number of SMO steps.

    `stored_matrix` holds all entries of `matrix` if that is small, and `compute_scores(s)` returns `K s`.
    """
    lower, upper = np.minimum(y * cost, 0.0), np.maximum(y * cost, 0.0)
    iterate = DualIterate(lower, upper, initial_s.copy(), y - compute_scores(initial_s).value)
    step_count, stall_count = 0, 0
    best_objective, best_violation = -np.inf, np.inf
    recent_movement = np.zeros(len(y))  # of each entry of `s`, with exponential decay
    if stored_matrix is None:
        step_count += _run_rounds(_select_coarse_matrix(matrix, cost), iterate, recent_movement, is_coarse=True)
    table = IterationTable("kernel SVM decomposition", "dual objective", "KKT violation", "SMO steps")
    for iteration in range(BASE_PASS_LIMIT + len(y) // 10):
        scores, score_errors = compute_scores(iterate.s)
        iterate.gradient = y - scores
        objective = np.sum(iterate.s * (y - scores / 2))
        violation = iterate.compute_violation()
        table.add_row(iteration, objective, violation, step_count)
        has_improved = violation < 0.9 * best_violation or (
            objective > best_objective and violation > score_errors.min()
        )
        stall_count = 0 if has_improved else stall_count + 1
        has_stalled = stall_count >= (STALL_PASS_COUNT if violation > score_errors.max() else 1)
        if has_stalled or not (violation > FINAL_TOL and has_time_remaining()):
            break
        best_objective = max(objective, best_objective)
        best_violation = min(violation, best_violation)
        if stored_matrix is None:
            step_count += _run_rounds(matrix, iterate, recent_movement, is_coarse=False)
        else:
            step_count += _solve_block(stored_matrix, iterate, EXACT_BLOCK_TOL)
    return iterate.s, step_count


def _run_rounds(matrix: KernelMatrix, iterate: DualIterate, recent_movement: Vector, *, is_coarse: bool) -> int:
    """Solve one working set after another, with shrinking of the active rows. Return the number of SMO steps.

    `iterate` and `recent_movement` are updated in place. On return, `iterate.gradient` is stale.
    """
    n, step_count = len(iterate.s), 0
    rng = np.random.default_rng(0)
    active_rows = rng.permutation(n) if is_coarse else np.arange(n)  # the order breaks ties
    target_violation = COARSE_TOL if is_coarse else FINAL_TOL
    max_free_count = MAX_COARSE_FREE_COUNT if is_coarse else MAX_FREE_COUNT
    for _ in range(50 + n // 50):
        increase_slopes, decrease_slopes = iterate.select_rows(active_rows).compute_slopes()
        violation = increase_slopes.max() + decrease_slopes.max()
        if not (violation > target_violation and has_time_remaining()):
            break
        report_progress(f"kernel SVM, {np.count_nonzero(iterate.s):,} support vectors, violation {violation:.1e}")

        may_increase = increase_slopes + decrease_slopes.max() > -SHRINKING_MARGIN
        may_decrease = decrease_slopes + increase_slopes.max() > -SHRINKING_MARGIN
        active_rows = active_rows[may_increase | may_decrease]
        is_selected, has_all_free_rows = _select_working_set(
            iterate.select_rows(active_rows), recent_movement[active_rows], max_free_count, violation > 1, rng
        )
        working_rows, other_rows = active_rows[is_selected], active_rows[~is_selected]

        tol = min(VIOLATION_REDUCTION * violation, MAX_BLOCK_TOL)
        if not other_rows.size or (has_all_free_rows and violation < COARSE_TOL):
            tol = COARSE_TOL / 2 if is_coarse else EXACT_BLOCK_TOL
        block_iterate = iterate.select_rows(working_rows)
        step_count += _solve_block(matrix.compute_block(working_rows), block_iterate, tol)

        change = block_iterate.s - iterate.s[working_rows]
        iterate.s[working_rows] = block_iterate.s
        iterate.gradient[working_rows] = block_iterate.gradient
        recent_movement *= MOVEMENT_DECAY
        recent_movement[working_rows] += np.abs(change)
        if not (is_coarse or 0 < 2 * len(other_rows) < n):
            break  # the caller's pass over all rows costs little more, and the certificate requires that pass anyway
        is_changed = change != 0
        iterate.gradient[other_rows] -= matrix.multiply_vector(other_rows, working_rows[is_changed], change[is_changed])
    return step_count


def _select_working_set(
    iterate: DualIterate, recent_movement: Vector, max_free_count: int, add_random_rows: bool, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Return a mask of the rows in the working set, and whether it contains every free row."""
    n, free_rows = len(iterate.s), iterate.find_free_rows()
    if n <= max(MAX_SINGLE_BLOCK_ROW_COUNT, min(MAX_ACTIVE_PER_FREE_ROW * len(free_rows), MAX_BLOCK_ROW_COUNT)):
        return np.ones(n, bool), True
    is_selected = rng.random(n) < RANDOM_ROW_COUNT / n if add_random_rows else np.zeros(n, bool)
    has_all_free_rows = len(free_rows) <= max_free_count
    if has_all_free_rows:
        kept_rows = free_rows
        violator_count = max(MIN_VIOLATOR_COUNT, len(free_rows) // 3)
    else:  # keep the free rows with the largest recent movement, so that a round does not reverse the previous one
        kept_rows = free_rows[_find_largest(recent_movement[free_rows], max_free_count // 2)]
        violator_count = max_free_count * 3 // 5
    is_selected[kept_rows] = True
    for slopes in iterate.compute_slopes():
        slopes[is_selected] = -np.inf
        is_selected[_find_largest(slopes, violator_count)] = True
    return is_selected, has_all_free_rows


def _find_largest(keys: Vector, count: int) -> Array:
    """Return the indices of the `count` largest `keys`, excluding those that are minus infinity."""
    indices = np.flatnonzero(keys > -np.inf)
    return indices if len(indices) <= count else indices[np.argpartition(keys[indices], -count)[-count:]]


def _solve_block(K: Array, iterate: DualIterate, tol: float) -> int:
    """Update `iterate` in place until its violation is at most `tol`, and return the number of SMO steps.

    A Newton step is taken whenever SMO has run for about as long as that step would take.
    """
    n, arrays = len(K), (K, iterate.lower, iterate.upper, iterate.s, iterate.gradient)
    total_step_count, steps_since_newton = 0, 0
    max_steps_per_call = min(4 * n, MAX_SMO_CALL_WORK // n)
    for _ in range(MAX_SMO_CALL_COUNT):
        step_count = run_smo(*arrays, tol, max_steps_per_call)
        total_step_count += step_count
        steps_since_newton += step_count
        if step_count < max_steps_per_call or not has_time_remaining():
            break
        free_count = len(iterate.find_free_rows())
        report_progress(f"kernel SVM, {free_count:,} samples on the margin")
        # Both sides estimate nanoseconds. Far from the optimum, a Newton step has many blocking bounds.
        if steps_since_newton * n > free_count**3 / 150 + free_count**2 * (2 if tol == EXACT_BLOCK_TOL else 20):
            take_newton_step(*arrays)
            steps_since_newton = 0
    return total_step_count


def _select_coarse_matrix(matrix: KernelMatrix, cost: Vector) -> KernelMatrix:
    """Return a single-precision version of `matrix` if that is accurate enough, and otherwise `matrix`.

    The estimated error of its product with any `|s| <= cost` must be below `MAX_FLOAT32_MARGIN_ERROR`.
    """
    if not isinstance(matrix, RbfMatrix) or matrix.has_far_samples or not 1e-20 < matrix.rate < 1e20:
        return matrix
    errors = SINGLE_EPS * cost * (1 + matrix.row_terms)
    return Float32RbfMatrix(matrix) if np.sum(np.square(errors)) < MAX_FLOAT32_MARGIN_ERROR**2 else matrix


class Float32RbfMatrix(DotProductMatrix):
    """A square `RbfMatrix` in single precision. It has no error bounds, and only the coarse phase uses it."""

    def __init__(self, matrix: RbfMatrix) -> None:
        self.A = self.B = matrix.A.astype(np.float32)
        self.panel_width = matrix.panel_width
        self.nanoseconds_per_entry = matrix.nanoseconds_per_entry / 2.5
        self.scale = np.float32(2 * matrix.rate)
        self.norm_terms = matrix.row_terms.astype(np.float32)

    def build_panel(self, columns: Array) -> Panel:
        dot_product_panel = self.build_dot_product_panel(columns)
        column_terms = self.norm_terms[columns]

        def compute_tile(rows: Array) -> Array:
            tile = dot_product_panel(rows)
            _apply_exp2_float32(tile, self.scale, self.norm_terms[rows], column_terms)
            return tile

        return compute_tile


@jit
def _apply_exp2_float32(tile: Array, scale: np.float32, row_terms: Array, column_terms: Array) -> None:
    """Set `tile = 2^t`, with `t = max(scale tile - row_terms - column_terms, MIN_FLOAT32_EXPONENT)`."""
    for i in range(tile.shape[0]):
        row_term = row_terms[i]
        for j in range(tile.shape[1]):
            t = scale * tile[i, j] - row_term - column_terms[j]
            t = t if t > MIN_FLOAT32_EXPONENT else MIN_FLOAT32_EXPONENT
            integer_part = np.rint(t)
            fraction, series = t - integer_part, np.float32(0)
            for coefficient in FLOAT32_EXP2_COEFFICIENTS:  # Horner's scheme
                series = series * fraction + coefficient
            tile[i, j] = series * np.int32((np.int32(integer_part) + 127) << 23).view(np.float32)
