"""Dikin's affine scaling step, which corrects the multipliers of a hinge problem to satisfy the dual equation.

It solves one weighted least-squares problem, in which each `alpha` may move in proportion to its distance from its
bounds. It performs poorly far from the optimum, where the step leaves the box `0 <= alpha <= cost`, and when too few
rows are free to absorb the residual.

Dikin (1967), "Iterative solution of problems of linear and quadratic programming".
"""

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

from cvxcases._utils.linalg import Array, Vector, compute_squared_norms, to_dense
from cvxcases.cases.hinge.bounds import HingeProblem, compute_exact_grid_spacing

# An alpha at its cost may still move by this fraction of itself, since the point can be scaled back into the box.
UPPER_BOUND_RELAXATION = 1e-6
MAX_DENSE_ENTRY_COUNT = 4_000_000  # a larger sparse system is solved iteratively, by LSQR
MAX_LSQR_ITERATIONS = 1000


def compute_affine_scaling_step(
    problem: HingeProblem, alpha: Vector, correction: Vector, residual: Vector, is_interior: Array, free_rows_only: bool
) -> Vector:
    """Return `correction` plus the step of minimum scaled norm that cancels `residual` and preserves `alpha.y = 0`.

    `residual` is that of the dual equation, and only its entries in the mask `is_interior` are canceled. With
    `free_rows_only`, the entries of `alpha` that are at or very near a bound do not move.
    """
    y = problem.samples.y
    correction = correction.copy()
    bound_distances = np.minimum(alpha, problem.cost - alpha + UPPER_BOUND_RELAXATION * alpha)
    min_distance = 2 * UPPER_BOUND_RELAXATION * alpha.max() if free_rows_only else 0.0
    rows = np.flatnonzero(bound_distances > min_distance)
    if not rows.size:
        return correction

    block = problem.samples.X[rows][:, is_interior]
    row_scales = np.sqrt(bound_distances[rows])
    intercept_count = 1 if problem.has_intercept else 0
    intercept_column = np.ones((rows.size, intercept_count))
    rhs = np.append(-residual[is_interior], np.zeros(intercept_count))
    is_large_and_sparse = sp.issparse(block) and rows.size * rhs.size > MAX_DENSE_ENTRY_COUNT
    if is_large_and_sparse:
        block = sp.diags_array(row_scales) @ sp.hstack([block, intercept_column], format="csr")
    else:
        block = np.hstack([to_dense(block), intercept_column]) * row_scales[:, None]
    column_norms = np.sqrt(compute_squared_norms(block, axis=0))
    column_norms[column_norms == 0] = 1.0
    equations, rhs = (block / column_norms).T, rhs / column_norms
    if is_large_and_sparse:
        step = lsqr(equations.tocsr(), rhs, atol=0.0, btol=0.0, conlim=0.0, iter_lim=MAX_LSQR_ITERATIONS)[0]
    else:
        step = scipy.linalg.lstsq(equations, rhs, lapack_driver="gelsy", check_finite=False)[0]
    correction[rows] += y[rows] * row_scales * step

    if problem.has_intercept and np.isfinite(correction).all():
        # Sums are exact on this grid, so the row that is farthest from its bounds can absorb the imbalance exactly.
        spacing = compute_exact_grid_spacing(np.abs(correction).sum())
        farthest_row = rows[row_scales.argmax()]
        correction = np.rint(correction / spacing) * spacing
        correction[farthest_row] -= y[farthest_row] * (correction @ y)
    return correction
