"""Changes of coordinates that improve a problem's conditioning, by removing offsets and collinearity from columns."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import lapack

from cvxcases._utils.linalg import EPS, Array, Matrix, compute_gram, compute_squared_norms, to_dense
from cvxcases.core.rounding import enclose_split_product

OFFSET_SAMPLE_SIZE = 1000  # rows from which the offset of a column is estimated
# The squared mean of a column, as a fraction of its mean square. A smaller offset loses less than one digit, which does
# not justify a copy of the data.
MIN_OFFSET_FRACTION = 0.99
MAX_UNROTATED_CONDITION = 1e6  # of X'X. Below this, Newton's method is accurate enough without a rotation
RANK_TOLERANCE = 10 * EPS  # times sqrt(rows + columns). A shorter direction is rounding error in the data


def compute_offsets(X: Matrix, rows: Array | slice = slice(None)) -> Array | None:
    """Return the shift to subtract from each column of `X`, or None if no column is dominated by its offset.

    The shift is estimated from `rows`, which is an index array or `slice(None)`. It is nonzero only in the columns that
    are dominated by their offset. Those are dense, so sparse data stays sparse.
    """
    if isinstance(rows, slice):
        sample = _sample_rows(X, OFFSET_SAMPLE_SIZE)
    else:
        sample = X[_sample_rows(rows, OFFSET_SAMPLE_SIZE)]
    sample_size = sample.shape[0]
    mean = np.ones(sample_size) @ sample / sample_size
    has_offset = mean**2 > MIN_OFFSET_FRACTION * compute_squared_norms(sample, axis=0) / sample_size
    if not has_offset.any():
        return None
    # The median is an entry of the column, so a constant column becomes exactly zero.
    shift = np.zeros(X.shape[1])
    shift[has_offset] = np.sort(to_dense(sample[:, has_offset]), axis=0)[(sample_size - 1) // 2]
    return shift


def factor_if_well_conditioned(products: Array, limit: float) -> Array | None:
    """Return the Cholesky factor `R` of the Gram matrix `products = R'R`.

    Return None if the matrix is singular, or if its condition number exceeds `limit` after scaling to a unit diagonal.
    """
    scales = np.sqrt(products.diagonal())
    if not scales.all():
        return None
    scaled_gram = products / scales / scales[:, None]
    factor, error_code = lapack.dpotrf(scaled_gram)
    if error_code:
        return None
    one_norm = np.abs(scaled_gram).sum(axis=0).max()
    reciprocal_condition = lapack.dpocon(factor, one_norm)[0]
    if reciprocal_condition * limit < 1:
        return None
    return factor * scales


class FeatureRotation(NamedTuple):
    """The rotated features `Z = X V`, where `V` has orthonormal columns. If `V` is None, `Z` is `X` itself.

    `V` omits the directions in which `X` is zero to within rounding error.
    """

    Z: Matrix
    V: Array | None = None

    def to_rotated(self, w: Array) -> Array:
        """Return the weights on the columns of `Z` that correspond to the weights `w` on those of `X`."""
        return w if self.V is None else w @ self.V

    def to_original(self, z: Array) -> Array:
        """Return the weights on the columns of `X` that correspond to the weights `z` on those of `Z`."""
        return z if self.V is None else self.V @ z


def rotate_features(X: Matrix, shift: Array | None = None, tolerance: float = RANK_TOLERANCE) -> FeatureRotation:
    """Return a rotation that makes the columns of `X` nearly orthogonal, unless `X` is sparse or well conditioned.

    A rotation preserves `|w|`. The columns may still have very different norms, to which a Cholesky factorization is
    insensitive. `shift` has already been subtracted from the rows of `X`, and `tolerance` sets the numerical rank.
    """
    n, d = X.shape
    if sp.issparse(X):
        return FeatureRotation(X)
    if n >= d:
        sample_gram = compute_gram(_sample_rows(X, 4 * d + 200))
        if factor_if_well_conditioned(sample_gram, MAX_UNROTATED_CONDITION) is not None:
            return FeatureRotation(X)
    column_norms = np.sqrt(compute_squared_norms(X, axis=0))
    # A shifted column still has the rounding errors of its original magnitude.
    shift_scales = 0.0 if shift is None else np.abs(shift) * (2 * EPS / RANK_TOLERANCE)
    scales = np.where(column_norms > 0, column_norms, 1.0) + shift_scales
    R, pivots = scipy.linalg.qr(X / scales, mode="raw", pivoting=True, overwrite_a=True, check_finite=False)[1:]
    R = R[:, np.argsort(pivots)]
    rank = max(1, int(np.sum(np.abs(R).max(axis=1) > tolerance * np.sqrt(n + d))))
    row_space_basis = (R[:rank] * scales).T
    # With the features sorted by decreasing norm, Householder reflections keep the small entries of V accurate.
    norm_order = np.argsort(-column_norms)
    sorted_V = scipy.linalg.qr(row_space_basis[norm_order], mode="economic", pivoting=True)[0]
    V = sorted_V[np.argsort(norm_order)]
    return FeatureRotation(enclose_split_product(X, V).value, V)


def _sample_rows(X: Matrix, row_count: int) -> Matrix:
    """Return between `row_count` and twice as many evenly spaced rows of `X`, or all of them if there are fewer."""
    return X if X.shape[0] < 2 * row_count else X[:: X.shape[0] // row_count]
