"""The augmented Lagrangian method with semismooth Newton steps, for

    minimize  |w|^2 / 2 + cost . max(0, r),   r = c - Z w.

With an intercept, the last entry of `w` is not penalized. Each outer iteration fixes the multipliers `a` and minimizes
the smooth function whose gradient is `w - Z'alpha`, where `alpha = clip(a + sigma r, 0, cost)`. Then `a` is set to
`alpha`, and `sigma` is increased. Only the free rows, which are those that are not clipped, enter the Newton matrix
`I + sigma Z'Z`. The method performs poorly when the ridge is weak relative to the data, since that matrix is then
ill-conditioned.

Li, Sun and Toh (2018), "A highly efficient semismooth Newton augmented Lagrangian method for solving Lasso problems".
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import MAX_DENSE_ORDER, IterationTable, has_time_remaining
from cvxcases._utils.linalg import (
    Array,
    Matrix,
    Vector,
    compute_norm,
    compute_squared_norms,
    factor_cholesky,
    get_csr_arrays,
    to_dense,
)
from cvxcases.cases.box_dual import PrimalDual

TOLERANCE = 1e-10  # on each entry of r
GRADIENT_TOLERANCE = 3e-9  # on the gradient, relative to w
# Factors on sigma. Larger ones need fewer outer iterations, with more Newton steps in each.
SIGMA_GROWTH = 1.5
SIGMA_GROWTH_IF_SOLVED = 5.0
# These are divided by the mean squared row norm. A larger sigma needs fewer outer iterations, but makes them harder,
# and loses digits in each step.
INITIAL_SIGMA = 10.0
MAX_SIGMA = 1e10
INTERCEPT_PROXIMAL_WEIGHT = 1e-4  # this proximal term keeps the Newton matrix positive definite when no row is free
LINE_SEARCH_TOLERANCE = 0.1  # relative to the initial slope. Less takes more evaluations, for slightly fewer steps
CG_TOLERANCE = 0.05  # relative to the gradient. Less takes more matrix-vector products, for fewer steps
SMALL_FEATURE_COUNT = 200  # up to this many, the Newton matrix is always factored: the alternatives have more overhead
# The cost model of the linear solvers, in units of one nonzero read by a sparse matrix-vector product.
CG_ITERATION_OVERHEAD = 30_000
DENSE_ENTRY_COST = 15
FLOP_COST = 1 / 30
MAX_ITERATIONS = 400
MAX_CG_ITERATIONS = 1000


def run_semismooth_newton(Z: Matrix, c: Vector, cost: Vector, intercept: bool, start: PrimalDual) -> PrimalDual:
    """Iterate from `start`, and return the last iterate. A sparse `Z` must have sorted column indices in each row."""
    w, a, iterations = start
    n, d = Z.shape
    is_penalized = np.arange(d) < (d - 1 if intercept else d)
    curvature = np.where(is_penalized, 1.0, INTERCEPT_PROXIMAL_WEIGHT)
    proximal_center = np.where(is_penalized, 0.0, w)
    system = NewtonSystem(Z, curvature)
    csr_arrays = system.csr_arrays
    values = csr_arrays[0]
    mean_squared_row_norm = np.vdot(values, values) / n or 1.0
    mean_cost = cost.mean(where=cost < np.inf)
    sigma = min(mean_cost, INITIAL_SIGMA / mean_squared_row_norm)
    max_sigma = MAX_SIGMA / mean_squared_row_norm
    unclipped = a + sigma * (c - Z @ w)
    alpha, Zt_alpha, is_free = np.zeros(n), np.zeros(d), np.zeros(n, bool)
    _update_multipliers(*csr_arrays, unclipped, cost, alpha, Zt_alpha, is_free)
    table = IterationTable("semismooth Newton", "sigma", "slope", "step length")
    for _ in range(MAX_ITERATIONS):
        iterations += 1
        penalty_gradient = curvature * (w - proximal_center)
        gradient = penalty_gradient - Zt_alpha
        dw, is_exact = system.compute_step(is_free, sigma, -gradient)
        slope = gradient @ dw
        step_length = _run_line_search(
            unclipped, Z @ dw, cost, sigma, slope, penalty_gradient @ dw, curvature * dw @ dw
        )
        w = w + dw * step_length
        crossing_count = _update_multipliers(*csr_arrays, unclipped, cost, alpha, Zt_alpha, is_free)
        is_subproblem_solved = not crossing_count and is_exact
        table.add_row(iterations, sigma, slope, step_length)
        if not (np.isfinite(slope) and has_time_remaining()):
            break

        # An outer iteration ends when the Newton decrement is small relative to the change in the multipliers.
        change = alpha - a
        objective_scale = c @ alpha
        if not (is_subproblem_solved or -slope <= max(change @ change / sigma, TOLERANCE**2 * objective_scale)):
            continue
        if intercept:
            proximal_center[-1] = w[-1]
        if np.abs(change).max() > TOLERANCE * sigma:
            growth = min(SIGMA_GROWTH_IF_SOLVED if is_subproblem_solved else SIGMA_GROWTH, max_sigma / sigma)
            unclipped = alpha + growth * (unclipped - a)
            a = alpha.copy()
            sigma = growth * sigma
            _update_multipliers(*csr_arrays, unclipped, cost, alpha, Zt_alpha, is_free)
        elif compute_norm(np.where(is_penalized, w, 0.0) - Zt_alpha) ** 2 <= GRADIENT_TOLERANCE**2 * objective_scale:
            break
    return PrimalDual(w, alpha, iterations)


class NewtonSystem:
    """The linear system `(diag(curvature) + sigma F'F) x = rhs`, where `F` holds the free rows of `Z`."""

    def __init__(self, Z: Matrix, curvature: Vector) -> None:
        self.Z, self.curvature = Z, curvature
        self.is_sparse = sp.issparse(Z)
        self.csr_arrays = get_csr_arrays(Z)
        self.gram: Array | None = None  # Z'Z over the rows in the mask `is_in_gram`
        self.is_in_gram = np.zeros(Z.shape[0], bool)
        self.cg_iteration_count = 10.0  # in the last conjugate gradient solve, as an estimate for the next

    def compute_step(self, is_free: Array, sigma: float, rhs: Vector) -> tuple[Vector, bool]:
        """Solve by the method of lowest estimated cost. Return `x`, and whether that method was a direct one."""
        feature_count = len(rhs)
        free_count = int(np.count_nonzero(is_free))
        if feature_count <= SMALL_FEATURE_COUNT:
            return self._solve_in_feature_space(is_free, sigma, rhs), True
        matrix_order = min(feature_count, free_count)
        direct_cost = matrix_order**2 * (DENSE_ENTRY_COST + matrix_order * FLOP_COST / 3)
        cg_cost = self.cg_iteration_count * (2 * self.Z.size * free_count / len(is_free) + CG_ITERATION_OVERHEAD)
        if matrix_order > MAX_DENSE_ORDER or (self.is_sparse and direct_cost > cg_cost):
            return self._solve_by_conjugate_gradients(self.Z[is_free], sigma, rhs), False
        if feature_count <= min(2 * free_count, MAX_DENSE_ORDER):
            return self._solve_in_feature_space(is_free, sigma, rhs), True
        return self._solve_in_sample_space(self.Z[is_free], sigma, rhs), True

    def _solve_in_feature_space(self, is_free: Array, sigma: float, rhs: Vector) -> Vector:
        """Factor the Newton matrix itself. `F'F` is updated only with the rows that have entered or left `F`."""
        if self.gram is None:
            self.gram = np.zeros((len(rhs), len(rhs)))
        changed_rows = np.flatnonzero(is_free != self.is_in_gram)
        signs = np.where(is_free[changed_rows], 1.0, -1.0)
        self.is_in_gram = is_free.copy()
        if self.is_sparse:
            _add_outer_products(*self.csr_arrays, changed_rows, signs, self.gram)
        elif changed_rows.size:
            block = self.Z.take(changed_rows, axis=0)
            self.gram += (block.T * signs) @ block
        matrix = sigma * self.gram
        matrix.ravel()[:: len(rhs) + 1] += self.curvature
        return factor_cholesky(matrix)(rhs)

    def _solve_in_sample_space(self, F: Matrix, sigma: float, rhs: Vector) -> Vector:
        """Apply the Woodbury identity, which factors a matrix whose order is the number of free rows."""
        x = rhs / self.curvature
        if not F.shape[0]:
            return x
        scaled_F = F / np.sqrt(self.curvature)
        matrix = to_dense(scaled_F @ scaled_F.T)
        matrix.ravel()[:: len(matrix) + 1] += 1 / sigma
        return x - factor_cholesky(matrix)(F @ x) @ F / self.curvature

    def _solve_by_conjugate_gradients(self, F: Matrix, sigma: float, rhs: Vector) -> Vector:
        """Solve approximately, with a Jacobi preconditioner. A failure makes later steps prefer a direct method."""
        Ft = F.T
        self.cg_iteration_count = 0

        def apply_matrix(x: Vector) -> Vector:
            self.cg_iteration_count += 1
            return self.curvature * x + Ft @ (sigma * (F @ x))

        matrix = LinearOperator((len(rhs), len(rhs)), apply_matrix, dtype=float)
        diagonal = self.curvature + sigma * compute_squared_norms(F, axis=0)
        preconditioner = LinearOperator(matrix.shape, lambda x: x / diagonal, dtype=float)
        x, error_code = cg(matrix, rhs, M=preconditioner, rtol=CG_TOLERANCE, maxiter=MAX_CG_ITERATIONS)
        if error_code:
            self.cg_iteration_count = np.inf
        return x


@jit
def _run_line_search(
    unclipped: Vector,
    dz: Vector,
    cost: Vector,
    sigma: float,
    initial_slope: float,
    penalty_slope: float,
    penalty_curvature: float,
) -> float:
    """Return a step length of at most 1 along `dw`, where `dz = Z dw`, and advance `unclipped` by it in place.

    It applies Newton's method, safeguarded by bisection, to the directional derivative. `initial_slope` is that
    derivative at step 0, and `penalty_slope` and `penalty_curvature` are the first two derivatives of the penalty.
    """
    step, low, high = 1.0, 0.0, 1.0
    for _ in range(40):
        slope, curvature = penalty_slope + step * penalty_curvature, penalty_curvature
        for i in range(len(dz)):
            trial = unclipped[i] - step * sigma * dz[i]
            alpha = min(max(trial, 0.0), cost[i])
            slope -= alpha * dz[i]
            curvature += (sigma if alpha == trial else 0.0) * dz[i] ** 2  # this form lets the loop vectorize
        if abs(slope) <= -LINE_SEARCH_TOLERANCE * initial_slope or (slope < 0 and step == 1) or not initial_slope < 0:
            break
        low, high = (low, step) if slope > 0 else (step, high)
        step -= slope / curvature
        if not low < step < high:
            step = (low + high) / 2
    for i in range(len(dz)):
        unclipped[i] -= step * sigma * dz[i]
    return step


@jit
def _update_multipliers(
    values: Vector,
    columns: Array,
    row_starts: Array,
    unclipped: Vector,
    cost: Vector,
    alpha: Vector,
    Zt_alpha: Vector,
    is_free: Array,
) -> int:
    """Update `alpha = clip(unclipped, 0, cost)`, `Zt_alpha = Z'alpha` and `is_free` in place.

    `values`, `columns` and `row_starts` are the CSR arrays of `Z`, with `columns` empty if it is dense. Return the
    number of rows that have reached or left a bound.
    """
    crossing_count = 0
    for i in range(len(alpha)):
        new_alpha = min(max(unclipped[i], 0.0), cost[i])
        change = new_alpha - alpha[i]
        if change != 0:
            if not (is_free[i] and new_alpha == unclipped[i]):
                crossing_count += 1
            start, end = row_starts[i], row_starts[i + 1]
            if columns.size:
                for j in range(start, end):
                    Zt_alpha[columns[j]] += change * values[j]
            else:
                for j in range(end - start):
                    Zt_alpha[j] += change * values[start + j]
        alpha[i], is_free[i] = new_alpha, new_alpha == unclipped[i]
    return crossing_count


@jit
def _add_outer_products(
    values: Vector, columns: Array, row_starts: Array, rows: Array, signs: Vector, gram: Array
) -> None:
    """Add `signs[k] z z'` to the lower triangle of `gram`, for each row `z = Z[rows[k]]`.

    `values`, `columns` and `row_starts` are the CSR arrays of a sparse `Z`, with sorted column indices in each row.
    """
    for k in range(len(rows)):
        start = row_starts[rows[k]]
        for i in range(start, row_starts[rows[k] + 1]):
            column, signed_value = columns[i], signs[k] * values[i]
            for j in range(start, i + np.uint64(1)):
                gram[column, columns[j]] += signed_value * values[j]
