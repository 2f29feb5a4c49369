"""Curtis-Reid scaling: a least-squares fit of factors that bring the logarithms of the nonzeros near to zero.

The fit is iteratively reweighted, with less weight on entries that remain far from 1. It gives a poor scaling where
many entries are negligible.

A. R. Curtis and J. K. Reid, "On the automatic scaling of matrices for Gaussian elimination", IMA Journal of Applied
Mathematics 10, 1972.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import cg

from cvxcases._utils.linalg import Vector
from cvxcases.core.cones import Cone, Nonnegative
from cvxcases.core.program import ConicProgram

# The weight of `b[i]` in an inequality that is inactive at the origin, where it may be a huge substitute for infinity.
INACTIVE_BOUND_WEIGHT = 1e-3
REGULARIZATION = 1e-6  # selects the factors nearest to 1 where the fit is underdetermined
MAX_CG_ITERATIONS = 100
FIT_COUNT = 3
OUTLIER_RESIDUAL = 4.0  # an entry whose base-2 logarithm has this residual gets half its weight in the next fit


def compute_curtis_reid_scaling(program: ConicProgram, scales_each_row: bool) -> tuple[Vector, Vector, float]:
    """Return the scale factors of the rows, the columns and the objective: powers of two, where the cones allow.

    Without `scales_each_row`, all rows of one cone get the same factor.
    """
    row_count, column_count = program.A.shape
    A = program.A.tocoo()
    # `parameter_map` maps the unknowns to the base-2 logarithms of the factors: rows, then columns, then the objective.
    row_parameter_map = _build_row_parameter_map(program, scales_each_row)
    parameter_map = sp.block_diag([row_parameter_map, sp.eye_array(column_count + 1)], format="csr")
    is_inactive = np.zeros(row_count, bool)
    for cone in program.cones:
        is_inactive[cone.rows] = isinstance(cone, Nonnegative) & (program.b[cone.rows] > 0)

    # The design matrix has one row for each of `entries`, which gives the logarithm of that entry's total factor.
    objective_map = parameter_map[row_count + np.full(column_count, column_count)]
    column_map = parameter_map[row_count + np.arange(column_count)]
    design_matrix = sp.vstack(
        [
            parameter_map[A.row] + parameter_map[row_count + A.col],
            parameter_map[:row_count],
            objective_map + column_map,
            objective_map + 2 * column_map,
        ]
    )
    entries = np.r_[A.data, program.b, program.c, program.P.diagonal()]
    weights = np.r_[np.ones(A.nnz), np.where(is_inactive, INACTIVE_BOUND_WEIGHT, 1.0), np.ones(2 * column_count)]
    weights[entries == 0] = 0.0
    log_magnitudes = np.log2(np.where(entries != 0, np.abs(entries), 1.0))

    parameters = np.zeros(parameter_map.shape[1])
    residuals = 0 * log_magnitudes
    for _ in range(FIT_COUNT):
        weighted_transpose = design_matrix.T @ sp.diags_array(weights / (1 + (residuals / OUTLIER_RESIDUAL) ** 2))
        normal_matrix = weighted_transpose @ design_matrix + REGULARIZATION * sp.eye_array(len(parameters))
        preconditioner = sp.diags_array(1 / normal_matrix.diagonal())
        rhs = -weighted_transpose @ log_magnitudes
        parameters = cg(normal_matrix, rhs, parameters, rtol=1e-8, maxiter=MAX_CG_ITERATIONS, M=preconditioner)[0]
        residuals = log_magnitudes + design_matrix @ parameters

    factors = np.exp2(parameter_map @ np.rint(parameters))
    row_factors = factors[:row_count]
    # Scale each inactive inequality down until its `b[i]` is at most 1.
    row_factors[is_inactive] /= np.exp2(np.ceil(np.log2(np.maximum(row_factors * program.b, 1.0))))[is_inactive]
    return row_factors, factors[row_count:-1], float(factors[-1])


def _build_row_parameter_map(program: ConicProgram, scales_each_row: bool) -> sp.csr_array:
    """Return the matrix that maps free parameters to the logarithms of row factors that preserve every cone."""
    blocks = [sp.csr_array((0, 0))]
    rows = [np.zeros(0, int)]
    for cone in program.cones:
        blocks.append(cone.build_symmetry_map() if scales_each_row else Cone.build_symmetry_map(cone))
        rows.append(cone.rows.ravel())
    return sp.block_diag(blocks, format="csr")[np.argsort(np.concatenate(rows))]
