"""Kernel matrices that are computed one tile at a time and never stored, with an error bound for each entry.

A tile is a small rectangular submatrix. A panel is a set of columns whose data has been gathered once, so that the
tiles of many different rows can be computed from it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.jit import jit
from cvxcases._utils.linalg import (
    Array,
    Matrix,
    Vector,
    compute_squared_norms,
    convert_to_csr,
    make_read_only,
    split_into_slices,
    to_dense,
)
from cvxcases._utils.threads import cached_property, map_in_parallel
from cvxcases.core.rounding import gamma as gamma_n
from cvxcases.core.rounding import round_up, two_sum

TILE_SIZE = 256  # rows and columns. Larger tiles exceed the cache, and smaller ones are dominated by Python overhead
MIN_PARALLEL_NANOSECONDS = 5e6  # less work than this does not justify starting threads
MAX_TASK_NANOSECONDS = 2e8  # the time for which a thread works before it can be interrupted
MIN_DENSITY_FOR_BLAS = 1 / 3  # the fraction of nonzeros at which BLAS is faster than the sparse product
MAX_PANEL_ENTRY_COUNT = 1_000_000  # in the dense copy of a few long sparse rows
MAX_SCALED_SQUARED_NORM = 4096.0  # above this `gamma |x|^2 / log 2`, expanding `|x - z|^2` loses too many digits
MIN_EXPONENT = -100.0  # smaller entries are set to 2^-100, so that the solvers see no subnormal numbers
# 2^f = sum (f log 2)^k / k!. For |f| <= 1/2 the truncation error is below 3 u of the sum, with u the unit roundoff.
EXP2_COEFFICIENTS = tuple(math.log(2) ** k / math.factorial(k) for k in range(13))
EXP2_ROUNDING_COUNT = 36  # `apply_exp2` is as accurate as this many roundings; docs/proofs.md counts them

Panel = Callable[[Array], Array]  # maps row indices to the entries of those rows in the panel's columns


class KernelMatrix(ABC):
    """The matrix `K_ij = k(A_i, B_j)` of a kernel `k` on the samples `A` and `B`.

    If `B` is `A`, the computed matrix `K~` satisfies

        |K~_ij - K_ij| <= (relative_errors_i + relative_errors_j) |K~_ij| + absolute_errors_i absolute_errors_j,

    and `feature_norms` bounds the norm of each sample in the feature space: `K_ii <= feature_norms_i^2`.
    """

    feature_norms: Vector
    relative_errors: Vector
    absolute_errors: Vector
    offsets: Vector | None = None  # `r`, if this matrix is the user's kernel minus `r_i + r_j`
    unverified_assumption = ""  # why the matrix is not known to be semidefinite; empty if it is known to be
    nanoseconds_per_entry = 0.0  # an estimate. Zero keeps all work on the caller's thread
    panel_width = TILE_SIZE  # the maximum number of columns in a panel

    @abstractmethod
    def build_panel(self, columns: Array) -> Panel:
        """Return a function that computes `K[rows][:, columns]` from `rows`."""

    def compute_intercept_terms(self, s: Vector, rows: Array | slice = slice(None)) -> Vector:
        """Return a term for each of `rows`. Their sum converts this matrix's intercept to that of the user's kernel.

        `s` is `alpha y` on those rows.
        """
        return np.zeros(len(s)) if self.offsets is None else -s * self.offsets[rows]

    def iter_tiles(self, rows: Array, columns: Array) -> Iterator[tuple[slice, slice, Array]]:
        """Yield `(tile_rows, tile_columns, tile)` for each tile. The two slices index `K[rows][:, columns]`."""
        for tile_columns in split_evenly(len(columns), self.panel_width):
            panel = self.build_panel(columns[tile_columns])
            max_height = max(TILE_SIZE, self.panel_width) ** 2 // (tile_columns.stop - tile_columns.start)
            for tile_rows in split_evenly(len(rows), max_height):
                yield tile_rows, tile_columns, panel(rows[tile_rows])

    def run_on_row_slices(self, task: Callable[[slice], None], row_count: int, column_count: int) -> None:
        """Call `task` on slices that cover the rows of a block of the given shape, in parallel if the block is large.

        In both cases BLAS uses one thread, because a tile is too small to divide among threads.
        """
        max_length = row_count
        if row_count * column_count * self.nanoseconds_per_entry >= MIN_PARALLEL_NANOSECONDS:
            rows_per_task = int(MAX_TASK_NANOSECONDS / (column_count * self.nanoseconds_per_entry))
            max_length = min((row_count + 1) // 2, max(rows_per_task, TILE_SIZE))
        map_in_parallel(task, split_evenly(row_count, max_length))

    def multiply_vector(self, rows: Array, columns: Array, vector: Vector) -> Vector:
        """Return `K[rows][:, columns] @ vector`."""
        product = np.zeros(len(rows))

        def accumulate_rows(row_slice: slice) -> None:
            for tile_rows, tile_columns, tile in self.iter_tiles(rows[row_slice], columns):
                product[row_slice][tile_rows] += tile @ vector[tile_columns].astype(tile.dtype)

        self.run_on_row_slices(accumulate_rows, len(rows), len(columns))
        return product

    def compute_block(self, rows: Array) -> Array:
        """Return `K[rows][:, rows]`, computed from its lower triangle.

        The result is read-only, because the solver and the verification of its solution both use it.
        """
        K = np.empty((len(rows), len(rows)))
        strips = split_evenly(len(rows), max(TILE_SIZE // 2, min(self.panel_width, len(rows) // 12)))

        def fill_strips(strip_slice: slice) -> None:
            for strip in strips[strip_slice]:
                trailing_block = K[strip.start :, strip.start :]
                for tile_rows, tile_columns, tile in self.iter_tiles(rows[strip.start :], rows[strip]):
                    trailing_block[tile_rows, tile_columns] = tile
                    trailing_block[tile_columns, tile_rows] = tile.T

        is_serial = K.size / 2 * self.nanoseconds_per_entry < MIN_PARALLEL_NANOSECONDS
        map_in_parallel(fill_strips, split_into_slices(len(strips), len(strips) if is_serial else 1))
        return make_read_only(K)


class UserKernelMatrix(KernelMatrix):
    """A precomputed or callable kernel. The values of `get_entries(rows, columns)` are treated as exact."""

    def __init__(self, get_entries: Callable[[Array, Array], Array], row_count: int) -> None:
        self.get_entries = get_entries
        self.relative_errors = np.zeros(row_count)
        self.absolute_errors = np.zeros(row_count)

    @cached_property
    def feature_norms(self) -> Vector:
        all_rows = np.arange(len(self.relative_errors))
        row_groups = (all_rows[row_slice] for row_slice in split_into_slices(len(all_rows), TILE_SIZE // 4))
        diagonal = np.abs(np.concatenate([self.build_panel(rows)(rows).diagonal() for rows in row_groups]))
        return round_up(np.sqrt(diagonal * (1 + 2 * self.relative_errors) + self.absolute_errors**2), 4)

    def build_panel(self, columns: Array) -> Panel:
        return lambda rows: np.ascontiguousarray(self.get_entries(rows, columns))


class AnchoredMatrix(UserKernelMatrix):
    """The matrix `K_ij - r_i - r_j`, with `r_i = K_ia - K_aa / 2` for one row `a`, the `anchor`.

    On the subspace `sum(s) = 0` it has the same quadratic form as `K`, and it is semidefinite everywhere if `K` is
    semidefinite on that subspace. Each value of `get_entries` is assumed to be within `entry_error` of `K`.
    """

    offsets: Vector

    def __init__(
        self, get_entries: Callable[[Array, Array], Array], row_count: int, anchor: int, entry_error: float
    ) -> None:
        super().__init__(get_entries, row_count)
        anchor_column = get_entries(np.arange(row_count), np.array([anchor]))[:, 0]
        self.offsets, self.offset_errors = two_sum(anchor_column, -anchor_column[anchor] / 2)
        self.input_error = 4 * entry_error  # each entry combines four of the user's entries
        self.relative_errors[:] = gamma_n(1) / 2
        self.absolute_errors[:] = round_up(math.sqrt(2 * gamma_n(2) * np.abs(self.offsets).max() + self.input_error), 4)

    def build_panel(self, columns: Array) -> Panel:
        user_panel = super().build_panel(columns)
        return lambda rows: user_panel(rows) - (self.offsets[rows, None] + self.offsets[columns])


class DotProductMatrix(KernelMatrix):
    """A kernel that is computed from `A B'`. Each dot product has at most `term_count` nonzero terms."""

    def __init__(self, A: Matrix, B: Matrix) -> None:
        self.A, self.B = _convert_to_fastest_format(A, B)
        self.term_count = A.shape[1]
        self.nanoseconds_per_entry = 2 + A.shape[1] / 20
        # Long rows are expensive to gather, so a wider panel reuses each of them more often.
        self.panel_width = TILE_SIZE * min(1 + A.shape[1] // TILE_SIZE, 3)
        if sp.issparse(self.B):
            self.term_count = max(int(np.diff(samples.indptr).max(initial=1)) for samples in (self.A, self.B))
            self.nanoseconds_per_entry = 2 + self.A.nnz / (8 * self.A.shape[0] + 1)
            width_by_features = MAX_PANEL_ENTRY_COUNT // self.B.shape[1]
            width_by_nonzeros = math.isqrt(MAX_PANEL_ENTRY_COUNT // self.term_count)
            self.panel_width = min(TILE_SIZE, max(width_by_features, width_by_nonzeros, 1))

    def build_dot_product_panel(self, columns: Array) -> Panel:
        """Return a function that computes `A[rows] @ B[columns].T` from `rows`."""
        A, B = self.A, self.B
        if not sp.issparse(B):
            transposed = B.take(columns, axis=0).T
            return lambda rows: A.take(rows, axis=0) @ transposed
        panel, panel_row_by_feature = _gather_dense_panel(B.data, B.indices, B.indptr, columns, B.shape[1])
        return lambda rows: _multiply_sparse_rows(A.data, A.indices, A.indptr, rows, panel, panel_row_by_feature)


class PolynomialMatrix(DotProductMatrix):
    """The polynomial kernel `(gamma x.z + coef0)^degree`."""

    def __init__(self, A: Matrix, B: Matrix, gamma: float, coef0: float, degree: int) -> None:
        super().__init__(A, B)
        self.gamma, self.coef0, self.degree = gamma, coef0, degree
        # By Cauchy-Schwarz, the magnitudes of the terms of `gamma x_i.x_j + coef0` sum to at most sqrt(base_i base_j).
        rounding_count = degree * (self.term_count + 3)
        base = gamma * compute_squared_norms(self.A, axis=1) + abs(coef0)
        power = math.prod([base] * degree, start=np.ones(len(base)))
        self.feature_norms = round_up(np.sqrt(power), rounding_count + 1)
        self.relative_errors = np.zeros(len(base))
        self.absolute_errors = round_up(math.sqrt(gamma_n(rounding_count)) * self.feature_norms, 4)

    def build_panel(self, columns: Array) -> Panel:
        dot_product_panel = self.build_dot_product_panel(columns)

        def compute_tile(rows: Array) -> Array:
            tile = dot_product_panel(rows)
            _raise_to_power(tile, self.gamma, self.coef0, self.degree)
            return tile

        return compute_tile


class RbfMatrix(DotProductMatrix):
    """The RBF kernel `exp(-gamma |x - z|^2) = 2^(2 rate x.z - rate |x|^2 - rate |z|^2)`, with `rate = gamma / log 2`.

    `row_terms` and `column_terms` hold `rate |x|^2` for the samples of `A` and `B`. A sample is "far" from the origin
    if that exceeds `MAX_SCALED_SQUARED_NORM`.
    """

    def __init__(self, A: Matrix, B: Matrix, gamma: float) -> None:
        super().__init__(A, B)
        self.gamma, self.rate = gamma, gamma / math.log(2)
        self.row_terms, self.column_terms = self._compute_norm_terms()
        if self.row_terms.max(initial=0.0) > MAX_SCALED_SQUARED_NORM:
            super().__init__(*_subtract_feature_offsets(A, B))
            self.row_terms, self.column_terms = self._compute_norm_terms()

        # The magnitudes of the exponent's terms sum to at most 2 (row_terms_i + column_terms_j).
        exponent_error = 2 * gamma_n(self.term_count + 6)
        exp2_error = gamma_n(EXP2_ROUNDING_COUNT // 2)
        self.relative_errors = exponent_error * np.minimum(self.row_terms, MAX_SCALED_SQUARED_NORM) + exp2_error
        self.absolute_errors = np.full(A.shape[0], 2.0 ** (MIN_EXPONENT / 2 + 1))
        self.feature_norms = np.where(np.isfinite(4 * self.row_terms), 1.0, np.inf)  # no bound holds after an overflow

        # The entries of a far sample are first overestimated. Those above 2^MIN_EXPONENT are then recomputed.
        self.is_far_row = self.row_terms > MAX_SCALED_SQUARED_NORM
        self.is_far_column = self.column_terms > MAX_SCALED_SQUARED_NORM
        self.has_far_samples = self.is_far_row.any() or self.is_far_column.any()
        self.row_terms = self.row_terms * np.where(self.is_far_row, 1 - 3 * exponent_error, 1.0)
        self.column_terms = self.column_terms * np.where(self.is_far_column, 1 - 3 * exponent_error, 1.0)

    def _compute_norm_terms(self) -> tuple[Vector, Vector]:
        row_terms = self.rate * compute_squared_norms(self.A, axis=1)
        column_terms = row_terms if self.B is self.A else self.rate * compute_squared_norms(self.B, axis=1)
        return row_terms, column_terms

    def build_panel(self, columns: Array) -> Panel:
        dot_product_panel = self.build_dot_product_panel(columns)
        column_terms = self.column_terms[columns]

        def compute_tile(rows: Array) -> Array:
            tile = dot_product_panel(rows)
            apply_exp2(tile, 2 * self.rate, self.row_terms[rows], column_terms)
            if self.has_far_samples:
                is_far = self.is_far_row[rows, None] | self.is_far_column[columns]
                i, j = np.divmod(np.flatnonzero(is_far & (tile > 2.0**MIN_EXPONENT)), len(columns))
                for chunk in split_into_slices(len(i), 1 + MAX_PANEL_ENTRY_COUNT // self.term_count):
                    tile[i[chunk], j[chunk]] = self._compute_from_differences(rows[i[chunk]], columns[j[chunk]])
            return tile

        return compute_tile

    def _compute_from_differences(self, rows: Array, columns: Array) -> Vector:
        """Return `K[rows[k], columns[k]]` for each `k`, from `x - z`, which avoids cancellation in the exponent."""
        entries = compute_squared_norms(self.A[rows] - self.B[columns], axis=1)
        apply_exp2(entries[None], -self.rate, np.zeros(1), np.zeros(len(rows)))
        return entries


def split_evenly(count: int, max_length: int) -> list[slice]:
    """Return the fewest slices of at most `max_length` that cover `range(count)`, with nearly equal lengths."""
    if not count:
        return []
    length = math.ceil(count / math.ceil(count / max_length))
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def _convert_to_fastest_format(A: Matrix, B: Matrix) -> tuple[Matrix, Matrix]:
    """Return `A` and `B` both dense or both CSR, whichever multiplies faster.

    Features that neither uses may be dropped. If `B` is `A`, the two results are the same object.
    """
    sampled_rows = A if sp.issparse(A) else A[:: 1 + len(A) // TILE_SIZE]
    nonzero_count = A.nnz if sp.issparse(A) else np.count_nonzero(sampled_rows)
    is_dense = nonzero_count > MIN_DENSITY_FOR_BLAS * math.prod(sampled_rows.shape)
    is_small = not (sp.issparse(A) or sp.issparse(B)) and min(len(A), len(B)) < 2 * TILE_SIZE
    matrices = [A] if B is A else [A, B]
    if is_dense or is_small:
        matrices = [np.ascontiguousarray(to_dense(matrix)) for matrix in matrices]
        return matrices[0], matrices[-1]
    matrices = [convert_to_csr(matrix) for matrix in matrices]
    feature_count = A.shape[1]
    index_arrays = [matrix.indices for matrix in matrices]
    if feature_count > sum(map(len, index_arrays)) > 0:
        used_features = np.unique(np.concatenate(index_arrays))
        feature_count = len(used_features)
        index_arrays = [np.searchsorted(used_features, indices) for indices in index_arrays]
    for k, matrix in enumerate(matrices):  # each array gets a fixed type, so that Numba compiles the loops only once
        arrays = matrix.data.copy(), index_arrays[k].astype(np.intp), matrix.indptr.astype(np.intp)
        matrices[k] = sp.csr_array(arrays, (matrix.shape[0], feature_count))
    return matrices[0], matrices[-1]


def _subtract_feature_offsets(A: Matrix, B: Matrix) -> tuple[Matrix, Matrix]:
    """Subtract its minimum from each feature whose values in `A` are within a factor of two of each other.

    In `A` that subtraction is exact, by Sterbenz's lemma.
    """
    minimum, maximum = to_dense(A.min(axis=0)), to_dense(A.max(axis=0))
    has_offset = np.where(minimum > 0, maximum <= 2 * minimum, minimum >= 2 * maximum)
    shift = sp.csr_array(np.where(has_offset, minimum, 0.0)[None])
    matrices = [A] if B is A else [A, B]
    shifted = [matrix - sp.csr_array(np.ones((matrix.shape[0], 1))) @ shift for matrix in matrices]
    return shifted[0], shifted[-1]


@jit
def apply_exp2(tile: Array, scale: float, row_terms: Vector, column_terms: Vector) -> None:
    """Set `tile = 2^t`, with `t = scale tile - row_terms - column_terms` clipped to `[MIN_EXPONENT, 0]`.

    Unlike the C library's exponential, this one vectorizes, and its error bound can be derived.
    """
    powers_of_two, c = np.empty(tile.shape[1]), EXP2_COEFFICIENTS
    for i in range(tile.shape[0]):
        row_term = row_terms[i]
        for j in range(tile.shape[1]):
            t = scale * tile[i, j] - row_term - column_terms[j]
            t = t if t > MIN_EXPONENT else MIN_EXPONENT
            t = t if t < 0.0 else 0.0
            integer_part = np.rint(t)
            tile[i, j] = t - integer_part
            # 2^integer_part, written directly to the exponent bits of a float64.
            powers_of_two[j] = np.int64((np.int64(np.int32(integer_part)) + 1023) << 52).view(np.float64)
        for j in range(tile.shape[1]):  # Estrin's scheme, whose short dependency chains execute in parallel
            f = tile[i, j]
            f2 = f * f
            f4 = f2 * f2
            low = c[0] + c[1] * f + (c[2] + c[3] * f) * f2
            middle = c[4] + c[5] * f + (c[6] + c[7] * f) * f2
            high = c[8] + c[9] * f + (c[10] + c[11] * f) * f2 + c[12] * f4
            tile[i, j] = powers_of_two[j] * (low + (middle + high * f4) * f4)


@jit
def _raise_to_power(tile: Array, scale: float, constant: float, degree: int) -> None:
    """Set `tile = (scale tile + constant)^degree`, by repeated multiplication."""
    base = np.empty(tile.shape[1])
    for i in range(tile.shape[0]):
        row = tile[i]
        for j in range(len(row)):
            base[j], row[j] = scale * row[j] + constant, 1.0
        for _ in range(degree):
            for j in range(len(row)):
                row[j] *= base[j]


@jit
def _gather_dense_panel(
    data: Vector, indices: Array, indptr: Array, rows: Array, feature_count: int
) -> tuple[Array, Array]:
    """Return `rows` of a CSR matrix as the columns of a dense panel, and the panel's row index for each feature.

    Every feature that none of `rows` uses is mapped to row 0 of the panel, which is zero.
    """
    panel_row_by_feature, panel_row_count = np.zeros(feature_count, np.int32), 1
    for row in rows:
        for k in range(indptr[row], indptr[row + 1]):
            if not panel_row_by_feature[indices[k]]:
                panel_row_by_feature[indices[k]] = panel_row_count
                panel_row_count += 1
    panel = np.zeros((panel_row_count, len(rows)), data.dtype)
    for j, row in enumerate(rows):
        for k in range(indptr[row], indptr[row + 1]):
            panel[panel_row_by_feature[indices[k]], j] = data[k]
    return panel, panel_row_by_feature


@jit
def _multiply_sparse_rows(
    data: Vector, indices: Array, indptr: Array, rows: Array, panel: Array, panel_row_by_feature: Array
) -> Array:
    """Return the dot products of `rows` of a CSR matrix with the columns of a `panel` from `_gather_dense_panel`."""
    tile = np.zeros((len(rows), panel.shape[1]), data.dtype)
    values, panel_rows = np.zeros(len(panel) + 4, data.dtype), np.zeros(len(panel) + 4, np.int32)
    for i, row in enumerate(rows):
        count = 0  # of the features that both this row and the panel use
        for k in range(indptr[row], indptr[row + 1]):
            values[count], panel_rows[count] = data[k], panel_row_by_feature[indices[k]]
            count += 1 if panel_rows[count] else 0
        for k in range(count, count + 3):  # pad to a multiple of four with the panel's zero row
            panel_rows[k] = 0
        for k in range(0, count, 4):  # unrolled, so that the tile is read and written less often
            a, b, c, d = values[k], values[k + 1], values[k + 2], values[k + 3]
            p, q, r, s = panel_rows[k], panel_rows[k + 1], panel_rows[k + 2], panel_rows[k + 3]
            for j in range(panel.shape[1]):
                tile[i, j] += a * panel[p, j] + b * panel[q, j] + c * panel[r, j] + d * panel[s, j]
    return tile
