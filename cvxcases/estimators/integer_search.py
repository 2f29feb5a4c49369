"""Local search for the integer weights `q`, the step and the intercept `b` that minimize

    cost . max(0, 1 - y (step Z q + b)) + ridge |step q|^2 / 2,  subject to |q| <= max_integer.

`Z` is the feature matrix, `y` has the labels as -1 and +1, and `cost` has the sample weights, which sum to 1.

The unrounded weights are rounded by the nearest-plane algorithm, which propagates each weight's rounding error to the
weights that are not yet rounded. Coordinate descent then changes single integers by 1, and refits the step and `b`.
The result is poor with two or three bits and correlated features, where an improvement requires a simultaneous change
of several integers.

Babai (1986), "On Lovász' lattice reduction and the nearest lattice point problem".
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import solve_triangular

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import Array, Matrix, Vector, compute_gram, compute_squared_norms, split_into_slices

# Candidate steps, relative to the smallest step that clips no weight. A smaller step reduces the rounding error, but
# clips the largest weights.
RELATIVE_STEPS = np.geomspace(0.15, 1.2, 10)
MAX_CURVATURE_SCORE = 3.0  # a sample with a larger |score| has under 1% of the peak curvature, and is skipped for speed
MAX_SWEEP_COUNT = 10  # passes of coordinate descent over all the weights
MIN_RELATIVE_DECREASE = 1e-4  # coordinate descent stops when a sweep reduces the objective by less than this fraction
ELLIPSOID_ITERATION_COUNT = 80  # each iteration is one pass over the samples, and ten gain about half a digit
BLOCK_SIZE = 256  # weights per Cholesky factorization. Larger blocks round correlated features better, at a cubic cost
RELATIVE_DAMPING = 1e-8  # this fraction of the diagonal is added, so that collinear columns factorize with ridge = 0


class ScaledWeights(NamedTuple):
    """A linear classifier with weights `step * q` and intercept `b`. `q` is integer-valued once it is rounded."""

    q: Vector
    step: float
    b: float


class FeatureMatrix:
    """The matrix `Z` (dense or CSR), its CSC copy `columns`, and the 1-norm of each row, `row_norms`."""

    def __init__(self, Z: Matrix) -> None:
        self.row_norms = abs(Z).sum(axis=1)
        if sp.issparse(Z):
            self.Z = sp.csr_array(Z)
            self.columns = sp.csc_array(Z)
        else:
            # Store every entry: SciPy's conversion searches for zeros, which takes ten times as long.
            row_count, column_count = Z.shape
            row_indices = np.tile(np.arange(row_count), column_count)
            column_starts = row_count * np.arange(column_count + 1)
            self.Z = Z
            self.columns = sp.csc_array((Z.ravel("F"), row_indices, column_starts))


@dataclass(frozen=True, eq=False)
class IntegerSearch:
    """One binary classification problem over integer weights, and its local search. See the module docstring."""

    features: FeatureMatrix
    y: Vector
    cost: Vector
    ridge: float
    bits: int
    fit_intercept: bool
    fixed_step: float | None  # None if the search optimizes the step

    @property
    def max_integer(self) -> int:
        """The largest magnitude of an integer weight."""
        return 2 ** (self.bits - 1) - 1

    def build_constant_classifier(self) -> ScaledWeights:
        """Return the best classifier with zero weights. Its intercept predicts the class with the larger total cost."""
        b = np.sign(np.round(self.cost @ self.y, 12)) if self.fit_intercept else 0.0
        return ScaledWeights(np.zeros(self.features.Z.shape[1]), self.fixed_step or 1.0, float(b))

    def find_integer_weights(self, w: Vector, b: float) -> ScaledWeights:
        """Round the unrounded optimum `w, b` with each candidate step, and return the best result after descent."""
        steps = np.array([self.fixed_step]) if self.fixed_step else RELATIVE_STEPS * np.abs(w).max() / self.max_integer
        # The hinge loss has no second derivative, so the metric uses that of log(1 + exp(-2 margin)) / 2.
        abs_scores = np.abs(self.features.Z @ w + b)
        curvature = np.where(abs_scores < MAX_CURVATURE_SCORE, self.cost * (1 - np.tanh(abs_scores) ** 2) / 2, 0.0)
        integers = round_by_nearest_plane(
            self.features.Z, curvature, self.ridge, w, steps, self.max_integer, self.fit_intercept
        )
        candidates = [
            self.fit_step_and_intercept(ScaledWeights(q, step, b)) for q, step in zip(integers, steps, strict=True)
        ]
        return self.run_coordinate_descent(min(candidates, key=self.compute_objective))

    def compute_scores(self, weights: ScaledWeights) -> Vector:
        """Return `step Z q + b`, the score of each training sample."""
        return self.features.Z @ (weights.step * weights.q) + weights.b

    def compute_loss(self, weights: ScaledWeights) -> float:
        """Return the mean hinge loss of `weights`, weighted by `cost`."""
        return float(self.cost @ np.maximum(1 - self.y * self.compute_scores(weights), 0.0))

    def compute_objective(self, weights: ScaledWeights) -> float:
        """Return the hinge loss of `weights` plus the ridge penalty."""
        return self.compute_loss(weights) + self.ridge * weights.step**2 * float(weights.q @ weights.q) / 2

    def run_coordinate_descent(self, weights: ScaledWeights) -> ScaledWeights:
        """Return `weights` after sweeps that change single integers by 1, each followed by a refit."""
        table = IterationTable("Integer coordinate descent", "objective")
        objective = self.compute_objective(weights)
        Z = self.features.columns
        for iteration in range(1, MAX_SWEEP_COUNT + 1):
            q = weights.q.copy()
            residuals = 1 - self.y * self.compute_scores(weights)
            scaled_y = weights.step * self.y
            scaled_ridge = self.ridge * weights.step**2
            _run_sweep(Z.data, Z.indices, Z.indptr, scaled_y, self.cost, scaled_ridge, self.max_integer, q, residuals)
            weights = self.fit_step_and_intercept(weights._replace(q=q))

            previous_objective = objective
            objective = self.compute_objective(weights)
            table.add_row(iteration, objective)
            if objective >= previous_objective * (1 - MIN_RELATIVE_DECREASE) or not has_time_remaining():
                break
        return weights

    def fit_step_and_intercept(self, weights: ScaledWeights) -> ScaledWeights:
        """Return `weights` with the step and the intercept that minimize the objective for its integers."""
        w = weights.step * weights.q
        scores = self.features.Z @ w
        mean_score = self.cost @ scores if self.fit_intercept else 0.0
        scores -= mean_score
        # The initial ellipse lets the step grow by a small factor, and the intercept in proportion to the scores.
        scale_radius = 4.0 if w.any() and not self.fixed_step else 0.0
        intercept_radius = 4 * (1 + np.abs(scores).max()) if self.fit_intercept else 0.0
        radii = np.array([scale_radius, intercept_radius])
        scaled_ridge = self.ridge * float(w @ w)
        scale, b = _run_ellipsoid_method(
            self.y * scores, self.y, self.cost, scaled_ridge, weights.b + mean_score, radii
        )
        return ScaledWeights(weights.q, scale * weights.step, b - scale * mean_score)


@jit
def _run_sweep(
    data: Vector,
    indices: Array,
    indptr: Array,
    scaled_y: Vector,
    cost: Vector,
    scaled_ridge: float,
    max_integer: int,
    q: Vector,
    residuals: Vector,
) -> None:
    """Run one pass of coordinate descent, which updates `q` and `residuals = 1 - y * score` in place.

    `data`, `indices` and `indptr` are the CSC arrays of `Z`. `scaled_y` is `step y`, and `scaled_ridge` is
    `step^2 ridge`.
    """
    for j in range(len(q)):
        # The changes in the objective for q[j] + 1 and for q[j] - 1.
        increment_delta = scaled_ridge * (0.5 + q[j])
        decrement_delta = scaled_ridge * (0.5 - q[j])
        for k in range(indptr[j], indptr[j + 1]):
            i = indices[k]
            margin_change = scaled_y[i] * data[k]
            loss = max(residuals[i], 0.0)
            increment_delta += cost[i] * (max(residuals[i] - margin_change, 0.0) - loss)
            decrement_delta += cost[i] * (max(residuals[i] + margin_change, 0.0) - loss)
        direction = 1 if increment_delta < decrement_delta else -1
        if min(increment_delta, decrement_delta) < -1e-12 and abs(q[j] + direction) <= max_integer:
            q[j] += direction
            for k in range(indptr[j], indptr[j + 1]):
                residuals[indices[k]] -= direction * scaled_y[indices[k]] * data[k]


@jit
def _run_ellipsoid_method(
    margins: Vector, y: Vector, cost: Vector, ridge: float, b: float, radii: Vector
) -> tuple[float, float]:
    """Return the `t > 0` and `b` that minimize `cost . max(0, 1 - t margins - y b) + ridge t^2 / 2`.

    The search region is the ellipse `(t, b) + axes u`, `|u| <= 1`, which starts at `t = 1` and the given `b` with the
    semi-axes `radii`. Each iteration cuts it in half along a subgradient, and encloses the remaining half in a new
    ellipse. A zero radius fixes that variable.
    """
    t = 1.0
    axes = np.diag(radii)
    best_objective = np.inf
    best_point = (t, b)
    for _ in range(ELLIPSOID_ITERATION_COUNT):
        objective = ridge * t * t / 2
        gradient_t, gradient_b = ridge * t, 0.0
        for i in range(len(y)):
            residual = 1 - t * margins[i] - y[i] * b
            active_cost = cost[i] if residual > 0 else 0.0
            objective += active_cost * residual
            gradient_t -= active_cost * margins[i]
            gradient_b -= active_cost * y[i]
        if t <= 0:  # a feasibility cut
            gradient_t, gradient_b = -1.0, 0.0
        elif objective < best_objective - 1e-14:
            best_objective = objective
            best_point = (t, b)

        # (u, v) is the unit normal of the cut, in the coordinates in which the ellipse is the unit disk.
        u = gradient_t * axes[0, 0] + gradient_b * axes[1, 0]
        v = gradient_t * axes[0, 1] + gradient_b * axes[1, 1]
        norm = np.hypot(u, v)
        if norm < 1e-12:
            break
        u, v = u / norm, v / norm
        t -= (axes[0, 0] * u + axes[0, 1] * v) / 3
        b -= (axes[1, 0] * u + axes[1, 1] * v) / 3
        for k in range(2):  # scale by 2/3 along the normal, and by 2/sqrt(3) along the tangent
            normal_component = axes[k, 0] * u + axes[k, 1] * v
            tangent_component = axes[k, 1] * u - axes[k, 0] * v
            axes[k, 0] = normal_component * 2 / 3
            axes[k, 1] = tangent_component * 2 / np.sqrt(3)
    return best_point


def round_by_nearest_plane(
    Z: Matrix, curvature: Vector, ridge: float, w: Vector, steps: Vector, max_integer: int, center: bool
) -> Array:
    """Return, for each of `steps`, a row of integers `|q| <= max_integer` that approximately minimizes `e'He`.

    `e = w - step q` is the rounding error, and `H = Z' diag(curvature) Z + ridge I`. With `center`, the columns of `Z`
    are centered first, since an intercept absorbs the mean. The weights are rounded in decreasing order of
    `w[j]^2 H[j, j]`. `H` is formed one diagonal block at a time, so the cost scales with the nonzero count of `Z`.
    """
    rows = np.flatnonzero(curvature)
    sqrt_curvature = np.sqrt(curvature[rows])
    Z = sp.diags_array(sqrt_curvature) @ Z[rows]
    # Centering projects out this unit vector.
    intercept_direction = sqrt_curvature / np.linalg.norm(sqrt_curvature) if center else np.zeros(len(rows))
    means = intercept_direction @ Z
    squared_norms = compute_squared_norms(Z, axis=0)
    if sp.issparse(Z):
        Z = Z.tocsc()
    # Compare in single precision, so that rounding errors do not determine the order of equal columns.
    priorities = np.float32(w**2 * (squared_norms - means**2 + ridge))
    order = np.argsort(-priorities, kind="stable")

    integers = np.zeros((len(steps), len(w)))
    score_errors = np.zeros((len(rows), len(steps)))  # Z e, over the blocks that are already rounded
    for block_slice in split_into_slices(len(w), BLOCK_SIZE):
        block = order[block_slice][::-1]  # back substitution runs from the last column to the first
        columns = Z[:, block]
        block_means = means[block]
        damping = np.where(squared_norms[block] > 0, RELATIVE_DAMPING * squared_norms[block], 1.0)
        H = compute_gram(columns) - np.outer(block_means, block_means) + np.diag(ridge + damping)
        R = np.linalg.cholesky(H).T
        cross_terms = columns.T @ score_errors - np.outer(block_means, intercept_direction @ score_errors)
        propagated_errors = solve_triangular(R, cross_terms, trans="T")
        targets = np.ascontiguousarray((R @ w[block] + propagated_errors.T) / steps[:, None])
        integers[:, block] = _solve_triangular_with_rounding(np.ascontiguousarray(R), targets, max_integer)
        score_errors += columns @ (w[block] - steps[:, None] * integers[:, block]).T
    return integers


@jit
def _solve_triangular_with_rounding(R: Array, targets: Array, max_integer: int) -> Array:
    """Return a row `q` with `R q ~ target` for each row of `targets`, where `R` is upper triangular.

    This is back substitution, with each entry rounded and clipped to `max_integer` before the next is computed.
    """
    q = np.zeros(targets.shape)
    for k in range(len(targets)):
        for j in range(len(R) - 1, -1, -1):
            remainder = targets[k, j]
            for i in range(j + 1, len(R)):
                remainder -= R[j, i] * q[k, i]
            q[k, j] = min(max(np.rint(remainder / R[j, j]), -max_integer), max_integer)
    return q
