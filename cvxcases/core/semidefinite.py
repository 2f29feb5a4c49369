"""Prove that a matrix is positive semidefinite with a floating-point Cholesky factorization.

If the factorization of `M`, of order `n` and with a unit diagonal, runs to completion, then `R'R = M + dM` with
`|dM| <= gamma_(n+1) |R|'|R|`, and the columns of `R` have a norm of about 1. So no eigenvalue of `M` is below
`-n gamma_(n+1) / (1 - gamma_(n+1))`.

If the factorization still completes after that amount is subtracted from the diagonal, `M` is positive definite. The
test cannot prove that a singular matrix is semidefinite, unless its zero rows are the only cause of the singularity.

S. M. Rump, "Verification of positive definiteness", BIT Numerical Mathematics 46, 2006.
"""

from typing import Any

import numpy as np
import qdldl
import scipy.sparse as sp
from scipy.linalg.lapack import dpotrf

from cvxcases._utils.linalg import Array
from cvxcases.core.rounding import bound_norm, enclose_product, enclose_split_product, gamma, round_up


def bound_cholesky_error(order: Any) -> Any:
    """Return how negative an eigenvalue can be if the factorization of a matrix of this `order` completes.

    This is the bound in the module docstring, with eight more roundings in each entry for scaling and shifting.
    """
    return order * gamma(order + 9) / (1 - gamma(order + 9))


def is_semidefinite(matrix: Array) -> bool:
    """Return whether the symmetric `matrix` is proved semidefinite, which means definite without its zero rows.

    If an eigenvalue is within `bound_cholesky_error` of zero, the test is applied to `V'MV` in extended precision, with
    `V` the eigenvectors. That matrix is definite only if `M` is. It is nearly diagonal, so scaling it to a unit
    diagonal makes it well conditioned.
    """
    nonzero_rows = np.flatnonzero(matrix.any(axis=1))
    matrix = matrix[nonzero_rows][:, nonzero_rows]
    cholesky_error = bound_cholesky_error(nonzero_rows.size)
    if _has_cholesky_factor(matrix, -cholesky_error):
        return True
    if not _has_cholesky_factor(matrix, 2 * cholesky_error):
        return False

    scale = np.exp2(-np.frexp(np.sqrt(matrix.diagonal()))[1])  # powers of two, so the scaling is exact
    matrix = matrix * scale * scale[:, None]
    _, V = np.linalg.eigh(matrix)
    MV = enclose_split_product(matrix, V)
    propagated_error = enclose_product(np.abs(V.T), MV.radius).upper
    diagonalized = enclose_split_product(V.T, MV.value).add_enclosure(0.0, propagated_error)
    if not (diagonalized.value.diagonal() > 0).all():
        return False
    roots = np.sqrt(diagonalized.value.diagonal())
    product_error = bound_norm(np.maximum(diagonalized.radius, diagonalized.radius.T) / roots / roots[:, None])
    return _has_cholesky_factor(diagonalized.value, -cholesky_error - round_up(product_error, 4))


def _has_cholesky_factor(matrix: Array, shift: float) -> bool:
    """Return whether the factorization completes for `matrix` scaled to a unit diagonal, plus `shift` times `I`."""
    if not ((matrix.diagonal() > 0).all() and np.isfinite(matrix).all()):
        return False
    roots = np.sqrt(matrix.diagonal())
    if not roots.size:
        return True
    _, error_code = dpotrf(matrix / roots / roots[:, None] + shift * np.eye(roots.size))
    return not error_code


def is_semidefinite_to_rounding(matrix: sp.csr_array) -> bool:
    """Return whether `matrix` is semidefinite after a relative increase of `3 bound_cholesky_error` in its diagonal.

    A computed singular matrix, such as the covariance of few samples, is semidefinite only in this sense. The shift is
    twice the error bound, with which the factorization of every semidefinite matrix completes.
    """
    diagonal = matrix.diagonal()
    if np.count_nonzero(matrix.data) == np.count_nonzero(diagonal > 0):  # a nonnegative diagonal matrix
        return True
    nonzero_rows = np.flatnonzero(np.bincount(matrix.indices, np.abs(matrix.data)))
    if not (diagonal[nonzero_rows] > 0).all():
        return False
    order = nonzero_rows.size
    if order < diagonal.size:
        matrix = matrix[nonzero_rows][:, nonzero_rows]
    shift = 2 * bound_cholesky_error(order)
    if 10 * matrix.nnz > order**2:  # a density above 10%
        return _has_cholesky_factor(matrix.toarray(), shift)
    scale = sp.diags_array(diagonal[nonzero_rows] ** -0.5)
    shifted = scale @ matrix @ scale + shift * sp.eye_array(order)
    try:
        pivots = qdldl.Solver(sp.csc_array(shifted)).factors()[1]
    except RuntimeError:  # a zero pivot
        return False
    return bool((pivots > 0).all())
