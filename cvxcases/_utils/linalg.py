"""Linear algebra helpers that accept both dense and sparse matrices."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf

from cvxcases._utils.threads import map_in_parallel

Array: TypeAlias = NDArray[Any]
Vector: TypeAlias = NDArray[Any]  # one-dimensional float64
Matrix: TypeAlias = Any  # a float64 ndarray or csr_array; SciPy has no type annotations

EPS = float(np.finfo(float).eps)
SINGLE_EPS = float(np.finfo(np.float32).eps)
TINY = float(np.finfo(float).tiny)
SUM_BLOCK_LENGTH = 1024  # rows in one block of a long sum: a shorter block has less rounding error but needs more calls
MAX_STORED_PRODUCT_COUNT = 10_000_000  # in `build_weighted_gram`, at 16 bytes each
# Up to this order LAPACK factors a matrix on one thread, and SciPy's wrapper has less overhead than NumPy's.
MAX_SINGLE_THREADED_ORDER = 127


def compute_norm(vector: Array) -> float:
    """Return the Euclidean norm of `vector`."""
    return float(np.sqrt(np.vdot(vector, vector)))


def compute_inf_norm(values: Any) -> float:
    """Return the largest magnitude in `values`, or 0 if it is empty."""
    values = np.asarray(values)
    if values.size > 1000 and not np.iscomplexobj(values):  # two passes are faster than allocating `abs(values)`
        return float(max(values.max(), -values.min()))
    return float(np.abs(values).max(initial=0.0))


def to_dense(matrix: Matrix) -> Array:
    """Return `matrix` as an ndarray. A dense one is not copied."""
    if type(matrix) is np.ndarray:  # `issparse` is slow for a dense argument
        return matrix
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def convert_to_csr(X: Matrix) -> sp.csr_array:
    """Return `X` in CSR format. For a dense `X`, this is several times faster than SciPy's conversion."""
    if sp.issparse(X):
        return X
    flat_indices = np.flatnonzero(X != 0).astype(sp.get_index_dtype(maxval=X.size))
    row_starts = np.searchsorted(flat_indices, np.arange(0, X.size + 1, X.shape[1])).astype(flat_indices.dtype)
    return sp.csr_array((X.take(flat_indices), flat_indices % X.shape[1], row_starts), X.shape)


def make_read_only(array: Array) -> Array:
    """Mark `array` as read-only and return it, so that verification code can share it with a solver."""
    array.setflags(write=False)
    return array


def subtract_row(X: Matrix, shift: Array) -> Matrix:
    """Return `X` with `shift` subtracted from each row. A sparse `X` fills in only where `shift` is nonzero."""
    if sp.issparse(X):
        return X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(shift[None, :])
    return X - shift


def split_into_row_blocks(matrix: Matrix, entries: int = 50_000) -> list[slice]:
    """Return slices of the rows of `matrix` with about `entries` stored entries each. The default fits in cache."""
    return split_into_slices(matrix.shape[0], max(1, entries * matrix.shape[0] // max(matrix.size, 1)))


def compute_squared_norms(matrix: Matrix, axis: int) -> Array:
    """Return the squared Euclidean norm of each column (`axis=0`) or each row (`axis=1`) of `matrix`."""
    if sp.issparse(matrix):
        squares = sp.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        return squares @ np.ones(matrix.shape[1]) if axis else np.ones(matrix.shape[0]) @ squares
    return np.einsum("ij,ij->i" if axis else "ij,ij->j", matrix, matrix)


def compute_gram(matrix: Matrix, weights: Array | None = None) -> Array:
    """Return the Gram matrix `matrix' diag(weights) matrix` as a dense array."""
    row_count, column_count = matrix.shape
    if sp.issparse(matrix) or row_count < 4 * SUM_BLOCK_LENGTH or column_count > 200:
        return _compute_block_gram(matrix, weights)
    # Row blocks of a tall matrix fit in cache, and an even number of them parallelizes better than one BLAS product.
    block_count = row_count // (4 * SUM_BLOCK_LENGTH) * 2
    blocks = split_into_slices(row_count, -(-row_count // block_count))

    def compute_block(rows: slice) -> Array:
        return _compute_block_gram(matrix[rows], None if weights is None else weights[rows])

    return np.sum(map_in_parallel(compute_block, blocks), 0)


def _compute_block_gram(matrix: Matrix, weights: Array | None) -> Array:
    if weights is not None:
        roots = np.sqrt(weights)
        matrix = sp.diags_array(roots) @ matrix if sp.issparse(matrix) else matrix * roots[:, None]
    return to_dense(matrix.T @ matrix)


def build_weighted_gram(matrix: Matrix) -> Callable[[Array], Array]:
    """Return the function `weights -> compute_gram(matrix, weights)`, optimized for repeated calls.

    For a sparse `matrix`, the products of the entries within each row are precomputed, unless there are more than
    about `MAX_STORED_PRODUCT_COUNT`.
    """
    if not sp.issparse(matrix):
        return partial(compute_gram, matrix)
    entry_counts = np.diff(matrix.indptr)
    if np.square(entry_counts, dtype=float).sum() > 2 * MAX_STORED_PRODUCT_COUNT:
        return partial(compute_gram, matrix)
    row_count, column_count = matrix.shape
    # Each entry is paired with itself and with the later entries of its row.
    pair_counts = np.repeat(matrix.indptr[1:], entry_counts) - np.arange(matrix.nnz)
    pair_starts = np.r_[0, np.cumsum(pair_counts)]
    second_entries = np.arange(pair_starts[-1]) - np.repeat(pair_starts[:-1] - np.arange(matrix.nnz), pair_counts)
    products = np.repeat(matrix.data, pair_counts) * matrix.data[second_entries]
    products[pair_starts[:-1]] /= 2  # adding the transpose doubles the diagonal
    flat_indices = np.repeat(matrix.indices * np.int64(column_count), pair_counts) + matrix.indices[second_entries]
    products_by_row = sp.csc_array(
        (products, flat_indices, pair_starts[matrix.indptr]), (column_count * column_count, row_count)
    )

    def compute_weighted_gram(weights: Array) -> Array:
        triangle = (products_by_row @ weights).reshape(column_count, column_count)
        return triangle + triangle.T

    return compute_weighted_gram


def split_into_slices(rows: int, length: int) -> list[slice]:
    """Return consecutive slices of `length` indices that cover `range(rows)`."""
    return [slice(start, start + length) for start in range(0, rows, length)]


def get_csr_arrays(matrix: Matrix) -> tuple[Array, Array, Array]:
    """Return the CSR values, column indices and row pointers of `matrix`, for compiled loops.

    The column indices of a dense `matrix` are empty. Indices are unsigned, so Numba omits its test for negative ones.
    """
    if sp.issparse(matrix):
        return matrix.data, matrix.indices.astype(np.int32, copy=False).view(np.uint32), matrix.indptr.astype(np.uint64)
    return matrix.ravel(), np.empty(0, np.uint32), np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.uint64)


def factor_cholesky(matrix: Array) -> Callable[[Array], Array]:
    """Factor the semidefinite `matrix` from its lower triangle, and return the function that solves with it.

    If the factorization fails, the diagonal is regularized in place by increasing amounts. If every attempt fails, the
    returned function gives NaN.
    """
    if len(matrix) <= MAX_SINGLE_THREADED_ORDER:
        upper_factor, error_code = dpotrf(matrix.T, clean=False)
        if not error_code:
            return partial(_solve_cholesky, upper_factor)
    diagonal = np.einsum("ii->i", matrix)  # a writable view
    diagonal[diagonal <= 0] = 1.0
    for regularization in (1e-15, 1e-13, 1e-11, 1e-8, 1e-5, 1e-2, 1.0):
        diagonal *= 1 + regularization
        with suppress(np.linalg.LinAlgError):
            # SciPy's wheels bundle a second BLAS, whose threads would compete with NumPy's.
            return partial(_solve_cholesky, np.linalg.cholesky(matrix).T)
    return lambda rhs: np.full(rhs.shape, np.nan)


def _solve_cholesky(upper_factor: Array, rhs: Array) -> Array:
    return dtrsv(upper_factor, dtrsv(upper_factor, rhs, trans=1))


def bisect_intervals(predicate: Callable[[Array], Array], start: Array, end: Array, step_count: int) -> Array:
    """Bisect each interval `step_count` times, and return the point nearest `end` at which `predicate` was true.

    `predicate` is assumed to be true at `start`.
    """
    for _ in range(step_count):
        midpoint = (start + end) / 2
        is_true = predicate(midpoint)
        start = np.where(is_true, midpoint, start)
        end = np.where(is_true, end, midpoint)
    return start


def compute_entry_rows(matrix: sp.csr_array) -> Array:
    """Return the row index of each stored entry of `matrix`."""
    return np.arange(matrix.shape[0]).repeat(matrix.indptr[1:] - matrix.indptr[:-1])


class Triplets(NamedTuple):
    """A sparse matrix in coordinate (COO) format, without validation.

    Constructing a SciPy sparse array can take longer than solving a small problem.
    """

    row: Array
    col: Array
    data: Array
    shape: tuple[int, int]

    @classmethod
    def from_matrix(cls, matrix: sp.csr_array) -> Triplets:
        return cls(compute_entry_rows(matrix), matrix.indices, matrix.data, matrix.shape)

    @classmethod
    def from_blocks(cls, shape: tuple[int, int], *blocks: tuple[Triplets, int, int]) -> Triplets:
        """Assemble `blocks`, each given as `(block, row_offset, column_offset)`. Only `tocsr` sums duplicates."""
        rows = np.concatenate([block.row + row_offset for block, row_offset, _ in blocks])
        columns = np.concatenate([block.col + column_offset for block, _, column_offset in blocks])
        return cls(rows, columns, np.concatenate([block.data for block, _, _ in blocks]), shape)

    @classmethod
    def from_diagonal(cls, entries: Array) -> Triplets:
        indices = np.arange(len(entries))
        return cls(indices, indices, entries, (len(entries), len(entries)))

    def tocsr(self) -> sp.csr_array:
        return sp.csr_array((self.data, (self.row, self.col)), shape=self.shape)

    @property
    def T(self) -> Triplets:
        return Triplets(self.col, self.row, self.data, (self.shape[1], self.shape[0]))

    def times(self, vector: Array) -> Array:
        """Return the product of the matrix and `vector`."""
        return np.bincount(self.row, self.data * vector.take(self.col), self.shape[0]).astype(float, copy=False)

    def select_submatrix(self, has_row: Array, has_column: Array) -> Triplets:
        """Return the submatrix of the rows and columns in the masks `has_row` and `has_column`."""
        kept_entries = (has_row.take(self.row) & has_column.take(self.col)).nonzero()[0]
        new_rows = has_row.cumsum() - 1
        new_columns = has_column.cumsum() - 1
        shape = int(np.count_nonzero(has_row)), int(np.count_nonzero(has_column))
        return Triplets(
            new_rows[self.row[kept_entries]], new_columns.take(self.col[kept_entries]), self.data[kept_entries], shape
        )

    def diagonal(self) -> Array:
        """Return the main diagonal, which must have no duplicate entries."""
        values = np.zeros(self.shape[0])
        is_diagonal = self.row == self.col
        values[self.row[is_diagonal]] = self.data[is_diagonal]
        return values
