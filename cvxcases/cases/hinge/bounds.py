"""Trusted: weak duality for the linear SVM and the robust classifiers, and bounds on the loss of integer weights.

    minimize  ridge |w|^2 / 2 + cost . max(0, r)   over  |w| <= limit,   where  r = c - y (X w + b)
    maximize  c.alpha - h(X'(alpha y))             over  0 <= alpha <= cost,  alpha.y = 0

`r` holds the margin residuals, which are positive where a margin is violated. `h` is the conjugate of the penalty:
`h(v)` is the maximum of `v.w - ridge |w|^2 / 2` over `|w| <= limit`. The objective of any primal point is an upper
bound on the optimum, and that of any dual point is a lower bound. With neither ridge nor limit, `h` is finite only
where the dual equation `X'(alpha y) = 0` holds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import (
    Array,
    Matrix,
    Vector,
    compute_squared_norms,
    make_read_only,
    split_into_row_blocks,
    subtract_row,
    to_dense,
)
from cvxcases._utils.threads import cached_property
from cvxcases.core.rounding import (
    ROUNDING_LEVEL,
    Enclosure,
    bound_norm,
    bound_sum_error,
    combine_rows,
    compute_backward_error,
    enclose_product,
    enclose_product_within,
    gamma,
    round_down,
    round_up,
)

MAX_SCORE_ERROR = 2e-9  # relative to c. Scores with a larger error bound are computed in extra precision
# Relative to c: the largest residual that is removed by scaling a point up. Any value below 1/2 gives a valid bound.
MAX_SCALE_UP = 1e-6
TABLE_BITS = 8  # features in the inner table of corners. More need fewer calls, but the table outgrows the CPU cache


@dataclass(frozen=True)
class HingeProblem:
    """The problem in the module docstring, on centered samples. With no intercept, `b = 0` and `alpha.y` is free.

    The bounds are valid for any exact `c` within `c_error`, any cost within `n + 1` rounding errors for `n` samples,
    and any limit within one rounding error.
    """

    samples: CenteredSamples
    c: Vector
    cost: Vector
    ridge: float = 1.0
    limit: float = math.inf
    has_intercept: bool = True
    c_error: Vector | float = 0.0

    def clip_weights(self, w: Vector) -> Vector:
        """Return the projection of `w` on `|w| <= limit`."""
        return np.clip(w, -self.limit, self.limit)

    def enclose_margins(self, w: Vector) -> Enclosure:
        """Return an enclosure of `y (X w)`, for the centered `X`."""
        scores, radius = self.samples.enclose_scores(w, max_radius=MAX_SCORE_ERROR * max(self.c.min(), 1.0))
        return Enclosure(self.samples.y * scores, radius)

    def enclose_centered_residuals(self, margins: Enclosure, b: Enclosure) -> Enclosure:
        """Return an enclosure of `r = c - margins - y b`, where `b` is the intercept of the centered problem."""
        # Two subtractions. The third rounding error is the limit's: shrinking a point by it adds at most `u c` to `r`,
        # where `u` is the unit roundoff.
        rounding_error = gamma(3) * (np.abs(self.c) + np.abs(margins.value) + abs(b.value))
        radius = round_up(rounding_error + self.c_error + (margins.radius + b.radius), 7)
        return Enclosure(self.c - margins.value - self.samples.y * b.value, radius)

    def enclose_residuals(self, w: Vector, b: float) -> Enclosure:
        """Return an enclosure of `r = c - y (X w + b)`, for the original, uncentered `X`."""
        margins = self.enclose_margins(w)
        centered_b = self.samples.enclose_intercept_offset(w).add_enclosure(b)
        return self.enclose_centered_residuals(margins, centered_b)

    def bound_loss(self, w: Vector, b: float) -> float:
        """Return an upper bound on the loss `cost . max(0, r)` at `w` and `b`."""
        loss = self.cost @ np.maximum(self.enclose_residuals(w, b).upper, 0.0)
        return float(round_up(loss, 2 * len(self.c) + 1))

    def compute_upper_bound(self, w: Vector, r: Enclosure) -> float:
        """Return an upper bound on the optimum, from a `w` within the limit and its residuals `r` for any intercept."""
        can_scale_up = np.abs(w).max() * (1 + 2 * MAX_SCALE_UP) <= self.limit
        penalty = round_up(self.ridge / 2 * (w @ w), w.size + 1) if self.ridge else 0.0
        objective = bound_primal_objective(penalty, r.upper, self.c, self.cost, can_scale_up=can_scale_up)
        return float(round_up(objective, len(self.c) + 1))

    def bound_conjugate(self, magnitudes: Vector) -> float:
        """Return an upper bound on `h(v)` for every `v` with `|v| <= magnitudes`."""
        w = np.minimum(magnitudes / self.ridge, self.limit) if self.ridge else np.full(magnitudes.size, self.limit)
        return float(round_up(w @ (magnitudes - self.ridge / 2 * w), magnitudes.size + 5))


class HingeMultipliers:
    """A dual point `alpha + correction`, constructed from any `alpha`.

    The correction is stored separately, because it can be too small to add to `alpha` in floating point.
    """

    def __init__(self, problem: HingeProblem, alpha: Vector) -> None:
        cost, y = problem.cost, problem.samples.y
        alpha = balance_multipliers(alpha, cost, y) if problem.has_intercept else np.minimum(np.fmax(alpha, 0.0), cost)
        self.problem = problem
        self.alpha = make_read_only(alpha)
        self.correction = make_read_only(np.zeros(len(y)))
        self.row_combination = problem.samples.enclose_row_combination(self.alpha)  # X'(alpha y)
        self.backward_error = math.inf  # of the equation X'(alpha y) = 0

    def apply_correction(self, correction: Vector) -> bool:
        """Move to `alpha + correction`, and recompute `row_combination` in extra precision.

        Return False and change nothing if `|correction|` exceeds `alpha`, or if it would violate `alpha.y = 0`.
        """
        samples = self.problem.samples
        support = np.flatnonzero(self.alpha)
        corrected_rows = np.flatnonzero(correction)
        if not (np.abs(correction) <= self.alpha).all():
            return False
        # `fsum` returns zero only if the exact sum is zero.
        if self.problem.has_intercept and math.fsum(correction[corrected_rows] * samples.y[corrected_rows]):
            return False
        rows = np.concatenate([support, corrected_rows])
        entries = np.concatenate([self.alpha[support], correction[corrected_rows]])
        self.correction = make_read_only(correction.copy())
        self.row_combination, term_magnitudes = samples.enclose_precise_row_combination(rows, entries)
        self.backward_error = round_up(compute_backward_error(self.row_combination.magnitude, term_magnitudes), 1)
        return True

    def compute_lower_bound(self) -> float:
        """Return a lower bound on the optimum that accounts for all rounding errors."""
        problem = self.problem
        is_conjugate_finite = problem.ridge or problem.limit < math.inf
        if not is_conjugate_finite:
            return 0.0
        return self._bound_dual_objective(problem.bound_conjugate(self.row_combination.magnitude))

    def compute_perturbed_lower_bound(self, w: Vector) -> float:
        """Return a lower bound on the optimum for some matrix within `backward_error` of `X`, componentwise.

        For that matrix the dual equation holds exactly (Oettli and Prager), and `h(0) = 0`. Subtracting
        `|X'(alpha y)|.|w|` also keeps the bound below the objective at `w` for `X` itself. The result is 0 if
        `backward_error` exceeds `ROUNDING_LEVEL`.
        """
        if not self.backward_error <= ROUNDING_LEVEL:
            return 0.0
        return self._bound_dual_objective(enclose_product(self.row_combination.magnitude, np.abs(w)).upper)

    def _bound_dual_objective(self, h: float) -> float:
        """Return a lower bound on `c.alpha - h` after the point is scaled down to `alpha <= cost`, or 0 if higher.

        The conjugate is convex and zero at the origin, so it decreases by at least the same factor.
        """
        problem = self.problem
        alpha = self.alpha + self.correction
        n = len(alpha)
        # Adding the correction is one more rounding error in each term.
        error = round_up((gamma(n + 1) * np.abs(problem.c) + problem.c_error) @ alpha, n + 5)
        max_cost_ratio = round_up(np.max(alpha / problem.cost, where=alpha > 0, initial=1.0), n + 3)
        value = round_down((Enclosure(problem.c @ alpha, error).lower - h) / max_cost_ratio, 2)
        return float(value) if value > 0 else 0.0


def bound_primal_objective(penalty: float, r: Vector, c: Vector, cost: Vector, *, can_scale_up: bool = True) -> float:
    """Return an upper bound on the optimum, from upper bounds on the `penalty` and the residuals `r` at some point.

    With `can_scale_up`, that point divided by `1 - theta` is also tried. Its residuals are
    `(r - theta c) / (1 - theta)`, which removes the tiny positive ones. On separable data with a large `cost`, rounding
    errors in the margins would otherwise dominate the value.
    """
    value = penalty + cost @ np.maximum(r, 0.0)
    relative_residuals = r / c
    theta = round_up(relative_residuals.max(where=relative_residuals < MAX_SCALE_UP, initial=0.0), 8)
    if can_scale_up and theta:
        loss = cost @ np.maximum(r - round_down(theta * c, 1), 0.0)
        value = min(value, (penalty / (1 - theta) + loss) / (1 - theta))
    return float(round_up(value, len(r) + 6))


def balance_multipliers(alpha: Vector, cost: Vector, y: Vector) -> Vector:
    """Return a point near `alpha` that satisfies `0 <= alpha <= cost` and `alpha.y = 0` exactly.

    The class with the larger sum is scaled down. Then each entry is rounded down to a grid on which every sum is exact,
    and the remaining imbalance is subtracted from the first entries of the class that has the excess.
    """
    alpha = np.minimum(np.fmax(alpha, 0.0), cost)
    positive_sum = alpha @ np.maximum(y, 0.0)
    negative_sum = alpha @ np.maximum(-y, 0.0)
    smaller_sum = min(positive_sum, negative_sum)
    if not smaller_sum:
        return np.zeros_like(alpha)
    spacing = compute_exact_grid_spacing(2 * smaller_sum)
    class_scales = np.where(y > 0, smaller_sum / positive_sum, smaller_sum / negative_sum)
    alpha = np.floor(alpha * class_scales / spacing) * spacing
    imbalance = alpha @ y
    excess_rows = np.flatnonzero(alpha * y * np.sign(imbalance) > 0)
    remaining_sums = np.maximum(np.cumsum(alpha[excess_rows]) - abs(imbalance), 0.0)
    alpha[excess_rows] = np.minimum(remaining_sums, alpha[excess_rows])
    return alpha


def compute_exact_grid_spacing(total: float) -> float:
    """Return a power of two whose multiples add exactly, provided that their magnitudes sum to at most `2 total`."""
    return math.ldexp(1.0, math.frexp(total)[1] - 52)


class CenteredSamples:
    """The samples `X = original_X - shift`, and their labels `y = -1` or `+1`.

    With an intercept, any shift gives an equivalent problem: `b` absorbs `shift.w`, and `X'(alpha y)` does not change
    while `alpha.y = 0`. The stored difference is rounded once, and the enclosures include that error.
    """

    def __init__(self, X: Matrix, y: Vector, shift: Vector | None) -> None:
        self.original_X, self.y, self.shift = X, y, shift
        self.X = X if shift is None else subtract_row(X, shift)
        self.column_norms = round_up(np.sqrt(compute_squared_norms(self.X, axis=0)), len(y) + 1)  # upper bounds
        self.max_row_entry_count = int(np.diff(self.X.indptr).max()) if sp.issparse(X) else X.shape[1]

    @cached_property
    def is_centering_inexact(self) -> Array:
        """A mask of the columns whose centering may be rounded. A difference below `shift / 2` is exact (Sterbenz)."""
        is_inexact = np.zeros(self.X.shape[1], bool)
        if self.shift is not None:
            shifted_columns = np.flatnonzero(self.shift)
            max_differences = to_dense(abs(self.X[:, shifted_columns]).max(axis=0))
            is_inexact[shifted_columns] = max_differences >= np.abs(self.shift[shifted_columns]) / 2
        return is_inexact

    def enclose_intercept_offset(self, w: Vector) -> Enclosure:
        """Return an enclosure of `shift.w`, which is the centered problem's intercept minus the original one's."""
        return Enclosure(0.0, 0.0) if self.shift is None else enclose_product(self.shift, w)

    def enclose_scores(self, w: Vector, max_radius: float) -> Enclosure:
        """Return an enclosure of the centered `X w`, in extra precision if its radius would exceed `max_radius`."""
        # No entry exceeds the norm of its column. Centering is one more rounding error in each term.
        radius = round_up(gamma(self.max_row_entry_count + 1) * (self.column_norms @ np.abs(w)), w.size + 2)
        if radius <= max_radius:
            return Enclosure(self.X @ w, radius)
        scores = enclose_product_within(self.X, w, max_radius)
        if self.is_centering_inexact.any():
            weight_magnitudes = np.where(self.is_centering_inexact, np.abs(w), 0.0)
            centering_error = round_up(gamma(1) * (abs(self.X) @ weight_magnitudes), w.size + 2)
            scores = scores.add_enclosure(0.0, centering_error)
        return scores

    def enclose_row_combination(self, alpha: Vector) -> Enclosure:
        """Return an enclosure of `X'(alpha y)`, for the centered `X`."""
        value, relative_error = combine_rows(alpha * self.y, self.X)
        # By the Cauchy-Schwarz inequality, the magnitudes of a column's terms sum to at most |alpha| times its norm.
        return Enclosure(value, round_up((relative_error + gamma(2)) * bound_norm(alpha), 4) * self.column_norms)

    def enclose_precise_row_combination(self, rows: Array, alpha: Vector) -> tuple[Enclosure, Vector]:
        """Return an enclosure of `X'(alpha y)` in extra precision, and the magnitude of each column's terms.

        `alpha` holds the entries at the indices `rows`, and entries at a repeated index are summed. Only the columns
        whose centering is exact are centered, which makes their entries smaller. So the second result is a lower bound
        on the magnitude of each column's terms in `original_X`.
        """
        block = self.original_X[rows]
        if self.shift is not None:
            block = subtract_row(block, np.where(self.is_centering_inexact, 0.0, self.shift))
        # The magnitude of each row's total is divided evenly among its repetitions.
        entry_magnitudes = np.abs(np.bincount(rows, alpha))[rows] / np.bincount(rows)[rows]
        term_magnitudes = entry_magnitudes @ abs(block)
        combination = enclose_product_within(block.T, alpha * self.y[rows], gamma(2) * term_magnitudes)
        return combination, round_down(term_magnitudes, len(rows) + 1)


@dataclass(frozen=True)
class WorstCaseHingeProblem:
    """The hinge problem under the worst perturbation of the weights, of at most `epsilon` in each.

    The loss is convex in the perturbation, so its maximum is at `epsilon s` for a corner `s` of `[-1, 1]^d`. The
    `nominal` problem has `c = 1`, and the problem at corner `s` has `c = 1 - Z s`, where `Z = epsilon diag(y) X`. Any
    convex combination of the corners' losses is at most the worst-case loss, and is the loss of one `HingeProblem`.
    Corners are identified by their indices, which `decode_corners` converts to signs.
    """

    nominal: HingeProblem
    epsilon: float

    @cached_property
    def Z(self) -> Array:
        return self.epsilon * self.nominal.samples.y[:, None] * to_dense(self.nominal.samples.original_X)

    def compute_target_margins(self, corners: Array) -> Array:
        """Return `c` at each of the `corners`, one in each row."""
        return 1 - decode_corners(corners, self.Z.shape[1]) @ self.Z.T

    def bound_corner_losses(self, w: Vector, b: float) -> Vector:
        """Return an upper bound on the loss of `w` and `b` at each of the `2^d` corners, in the order of indices."""
        Z, cost = self.Z, self.nominal.cost
        n, d = Z.shape
        r = self.nominal.enclose_residuals(w, b).upper
        # Each r - Z s below is a sum of d + 1 terms, which have already been rounded once.
        r = round_up(r + bound_sum_error(np.abs(r) + np.abs(Z).sum(axis=1), d + 3), 1)
        # An index splits into low and high bits, so two small tables give every sum with one subtraction.
        low_bit_count = min(d, TABLE_BITS)
        high_bit_count = d - low_bit_count
        low_table = r - decode_corners(np.arange(2**low_bit_count), low_bit_count) @ Z[:, :low_bit_count].T
        losses = np.zeros((2**high_bit_count, 2**low_bit_count))
        for sample_slice in split_into_row_blocks(low_table.T):
            low_block = low_table[:, sample_slice].copy()
            high_block = decode_corners(np.arange(len(losses)), high_bit_count) @ Z[sample_slice, low_bit_count:].T
            for loss_row, high_row in zip(losses, high_block, strict=True):
                loss_row += np.maximum(low_block - high_row, 0.0) @ cost[sample_slice]
        return round_up(losses.ravel(), 2 * n + 1)  # the rounding errors of the sum and of the cost

    def compute_upper_bound(self, w: Vector, corner_losses: Vector) -> float:
        """Return an upper bound on the optimum, from a `w` within the limit and its `corner_losses`."""
        return float(round_up(corner_losses.max() + self.nominal.ridge / 2 * (w @ w), w.size + 2))

    def build_mixture(self, corners: Array, corner_weights: Vector) -> HingeProblem:
        """Return the problem whose loss is the mean of the losses at `corners`, weighted by `corner_weights`.

        It repeats each sample once for each corner, and its optimum is a lower bound on the worst-case optimum.
        """
        nominal, samples = self.nominal, self.nominal.samples
        corner_count = len(corners)
        corner_weights = np.fmax(corner_weights, 0.0)
        # Rounding down makes their sum at most 1.
        corner_weights = round_down(corner_weights / (corner_weights.sum() or 1.0), corner_count + 1)
        repeated_X = np.tile(to_dense(samples.original_X), (corner_count, 1))
        return replace(
            nominal,
            samples=CenteredSamples(repeated_X, np.tile(samples.y, corner_count), samples.shift),
            c=self.compute_target_margins(corners).ravel(),
            c_error=np.tile(bound_sum_error(1 + np.abs(self.Z).sum(axis=1), self.Z.shape[1] + 2), corner_count),
            cost=np.outer(corner_weights, nominal.cost).ravel(),
        )


def decode_corners(indices: Array, d: int) -> Array:
    """Return the corners of `[-1, 1]^d` with these `indices`, one in each row. Entry `j` is -1 if bit `j` is set."""
    return 1.0 - 2.0 * (indices[:, None] >> np.arange(d) & 1)


def bound_integer_loss(X: Matrix, signs: Array, weight: Vector, coef: Array, intercept: Vector) -> Vector:
    """Return an upper bound on the mean of `max(0, 1 - y (x.coef + intercept))` for each classifier.

    A classifier is a row of `coef`, an entry of `intercept`, and a row `y` of `signs`. The mean is over the rows `x` of
    `X`, weighted by `weight`. The bound holds for the exact scores and for any evaluation of them in double precision.
    That includes `(x / scale).integers * step + intercept`, where `coef` is `step * integers / scale` rounded twice.
    """
    n, d = X.shape
    # A term of a score is rounded at most d + 5 times. That is counted twice: for this evaluation and for the user's.
    error = 2 * bound_sum_error(abs(X) @ np.abs(coef.T) + np.abs(intercept), d + 5)
    residuals = Enclosure(-signs.T * (X @ coef.T + intercept), error).add_enclosure(1.0)
    # A term of the mean is rounded at most 2n + 2 times (the residual, its weight and both sums), also counted twice.
    return round_up(weight @ np.maximum(residuals.upper, 0.0) / weight.sum(), 4 * n + 4)


def bound_suboptimality(loss: Vector, ridge: float, weights: Array, lower: Vector) -> Vector:
    """Return, for each row of `weights`, an upper bound on its suboptimality among all integer weights.

    The objective is `loss + ridge |weights|^2 / 2`. All integer weights are feasible in the unrounded problem, so their
    objective is at least that problem's lower bound `lower`, and at least zero.
    """
    objective = round_up(loss + ridge / 2 * (weights**2).sum(axis=1), weights.shape[1] + 4)
    return round_up(objective - np.maximum(lower, 0.0), 1)
