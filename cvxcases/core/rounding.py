"""Rounding error bounds and extended-precision products. Every verified bound takes its rounding error from here.

The bounds assume IEEE double precision, rounding to nearest, and no underflow. An overflow gives inf or nan, which
proves nothing and which no certificate accepts. The *terms* of a sum are the magnitudes of its summands, added up:
`|A||x| + |b|` for `Ax - b`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import (
    EPS,
    SUM_BLOCK_LENGTH,
    Array,
    Matrix,
    Vector,
    split_into_row_blocks,
    split_into_slices,
    to_dense,
)

ROUNDING_LEVEL = 1e-15  # the largest backward error that counts as rounding: the last decimal digit of the data
UNIT_ROUNDOFF = EPS / 2  # u: one operation returns `exact (1 + delta)` with `|delta| <= u`
LIBRARY_ROUNDING_COUNT = 8  # NumPy's logarithms, exponentials and powers are accurate to 4 ulps, which is `8 u`
SPLIT_BLOCK_SIZE = 1_000_000  # entries in a block of `enclose_split_product`: more needs memory, fewer needs more calls
DOUBLE_DOUBLE_BLOCK_SIZE = 12_000  # entries in a block of the double-double product: a dozen such arrays fit in cache
MAX_DOUBLE_DOUBLE_SIZE = 10_000  # up to this many entries, that product costs little more than the split product


def gamma(operation_count: Any) -> Any:
    """Return the error constant `gamma_n = n u / (1 - n u)` for `n = operation_count`.

    It bounds the relative error of `n` consecutive roundings. It also bounds the error of a sum of `n` products, in any
    order, relative to the sum of their magnitudes.
    """
    return operation_count * UNIT_ROUNDOFF / (1 - operation_count * UNIT_ROUNDOFF)


def round_up(computed: Any, operation_count: Any) -> Any:
    """Return an upper bound on the exact value of `computed`, whose relative error is at most `gamma(operation_count)`.

    That holds for products, quotients, roots and sums of one sign, and for one sum or difference of exact numbers.
    The two additional operations cover the rounding in this function.
    """
    return computed + gamma(operation_count + 2) * abs(computed)


def round_down(computed: Any, operation_count: Any) -> Any:
    """Return a lower bound on the exact value of `computed`, under the assumptions of `round_up`."""
    return computed - gamma(operation_count + 2) * abs(computed)


def compute_backward_error(residual: Array, terms: Array) -> float:
    """Return the componentwise backward error: the smallest `omega` with `residual <= omega terms`, or infinity.

    With `residual = |Ax - b|` and `terms = |A||x| + |b|`, `x` solves the equations exactly after a relative change of
    at most `omega` in each entry of `A` and `b` (Oettli and Prager).
    """
    if not np.isfinite(residual + terms).all():
        return np.inf
    is_nonzero = residual > 0
    if not terms[is_nonzero].all():
        return np.inf
    return float((residual[is_nonzero] / terms[is_nonzero]).max(initial=0.0))


class Enclosure(NamedTuple):
    """A midpoint-radius interval: each exact entry is within `radius` of `value`. Either field may be a scalar."""

    value: Any
    radius: Any

    @property
    def lower(self) -> Any:
        """A lower bound on the exact quantity."""
        return round_down(self.value - self.radius, 1)

    @property
    def upper(self) -> Any:
        """An upper bound on the exact quantity."""
        return round_up(self.value + self.radius, 1)

    @property
    def magnitude(self) -> Any:
        """An upper bound on the absolute value of the exact quantity."""
        return round_up(abs(self.value) + self.radius, 1)

    def add_enclosure(self, value: Any, radius: Any = 0.0) -> Enclosure:
        """Return an enclosure of the sum with an exact `value`, or with another enclosure: `a.add_enclosure(*b)`."""
        total = self.value + value
        return Enclosure(total, round_up(self.radius + radius + gamma(1) * abs(total), 4))


def bound_sum_error(sizes: Any, terms: Any) -> Any:
    """Bound the rounding error of a sum of products.

    `terms` is the number of products, and `sizes` is the computed sum of their magnitudes.
    """
    return round_up(gamma(terms) * sizes, terms + 2)


def bound_norm(vector: Array) -> float:
    """Return an upper bound on the Euclidean norm of `vector`."""
    return float(round_up(np.sqrt(np.vdot(vector, vector)), vector.size + 1))


def enclose_product(matrix: Matrix, other: Array) -> Enclosure:
    """Enclose `matrix @ other`, whose error is at most `gamma_n |matrix| |other|`. Either factor may be a vector."""
    return Enclosure(matrix @ other, bound_sum_error(abs(matrix) @ abs(other), matrix.shape[-1]))


def combine_rows(weights: Array, matrix: Matrix) -> tuple[Array, float]:
    """Return `weights @ matrix`, and a factor `g` such that its error is at most `g |weights| |matrix|`.

    Adding zero is exact, so zero weights do not count. A long sum is computed in blocks, which limits the number of
    roundings that any term passes through.
    """
    row_count = len(weights)
    if row_count <= SUM_BLOCK_LENGTH or sp.issparse(matrix):
        return weights @ matrix, gamma(int(np.count_nonzero(weights)))
    block_sums = [weights[block] @ matrix[block] for block in split_into_slices(row_count, SUM_BLOCK_LENGTH)]
    return np.sum(block_sums, axis=0), gamma(SUM_BLOCK_LENGTH + row_count // SUM_BLOCK_LENGTH)


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the rounded `a + b` and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    b_virtual = total - a
    return total, (a - (total - b_virtual)) + (b - b_virtual)


class DoubleDouble(NamedTuple):
    """A vector in double-double precision, which represents the exact sum `high + low`."""

    high: Vector
    low: Vector

    @classmethod
    def from_sum(cls, a: Vector, b: Vector | float = 0.0) -> DoubleDouble:
        """Return the exact `a + b`, normalized so that `low` is below one ulp of `high`."""
        return cls(*two_sum(a, b))

    @property
    def value(self) -> Vector:
        """The vector rounded to double precision."""
        return self.high + self.low


def two_product(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the rounded `a * b` and its exact rounding error (Dekker's TwoProduct)."""
    product = a * b
    a_high, a_low = _split_significand(a)
    b_high, b_low = _split_significand(b)
    return product, a_low * b_low - (((product - a_high * b_high) - a_low * b_high) - a_high * b_low)


def _split_significand(a: Any) -> tuple[Any, Any]:
    """Return two numbers with 26 significant bits each whose sum is exactly `a`."""
    scaled = (2.0**27 + 1) * a
    high = scaled - (scaled - a)
    return high, a - high


def enclose_double_double_product(matrix: Matrix, vector: Array, offset: Any = 0.0) -> Enclosure:
    """Enclose `matrix @ vector + offset` as if it were computed in twice the precision.

    The radius is `u |value|` plus about `n^2 u^2` times the terms, for rows of `n` entries. Each product is split
    exactly into a multiple of a power of two that is fixed for its row, and a remainder. The multiples sum exactly.
    This takes about 25 passes over the nonzeros, so the rows are processed in blocks that fit in cache.
    """
    matrix = matrix.tocsr() if sp.issparse(matrix) else sp.csr_array(matrix)
    row_starts = matrix.indptr
    entry_counts = row_starts[1:] - row_starts[:-1]
    exact_sums, remainder_sums, remainder_magnitudes = np.zeros((3, len(entry_counts)))
    nonempty_rows = entry_counts.nonzero()[0]
    blocks = [nonempty_rows]
    if row_starts[-1] > DOUBLE_DOUBLE_BLOCK_SIZE:
        boundaries = np.arange(DOUBLE_DOUBLE_BLOCK_SIZE, row_starts[-1], DOUBLE_DOUBLE_BLOCK_SIZE)
        blocks = np.split(nonempty_rows, np.searchsorted(row_starts[nonempty_rows], boundaries))
    for rows in filter(len, blocks):
        start, end = row_starts[rows[0]], row_starts[rows[-1] + 1]
        products, errors = two_product(matrix.data[start:end], vector.take(matrix.indices[start:end]))
        exact_sums[rows], remainder_sums[rows], remainder_magnitudes[rows] = _sum_row_products(
            products, errors, row_starts[rows] - start, entry_counts[rows]
        )
    total, total_error = two_sum(exact_sums, offset)
    radius = bound_sum_error(remainder_magnitudes + np.abs(total_error), int(entry_counts.max(initial=0)) + 1)
    return Enclosure(remainder_sums + total_error, radius).add_enclosure(total)


def _sum_row_products(
    products: Vector, errors: Vector, row_starts: Array, entry_counts: Array
) -> tuple[Vector, Vector, Vector]:
    """Split each `products + errors` into a high part and a remainder.

    Return, for each row, the exact sum of the high parts, the sum of the remainders, and the sum of their magnitudes.
    """
    # Adding a power of two above twice the row's terms rounds each product to a grid on which partial sums are exact.
    shifts = np.ldexp(4.0, np.frexp(np.add.reduceat(np.abs(products), row_starts))[1]).repeat(entry_counts)
    high_parts = (shifts + products) - shifts
    remainders = (products - high_parts) + errors
    return (
        np.add.reduceat(high_parts, row_starts),
        np.add.reduceat(remainders, row_starts),
        np.add.reduceat(np.abs(remainders), row_starts),
    )


def enclose_split_product(matrix: Matrix, other: Array) -> Enclosure:
    """Enclose `matrix @ other` with about six more digits where its largest terms cancel, using only BLAS products.

    Each factor is split into a high part and a small low part. The high parts have so few bits that their products
    and sums are exact.
    """
    if matrix.size <= SPLIT_BLOCK_SIZE:
        return _enclose_split_block(matrix, other)
    blocks = [_enclose_split_block(matrix[rows], other) for rows in split_into_row_blocks(matrix, SPLIT_BLOCK_SIZE)]
    values, radii = zip(*blocks, strict=True)
    return Enclosure(np.concatenate(values), np.concatenate(radii))


def enclose_product_within(matrix: Matrix, vector: Array, max_radius: Any) -> Enclosure:
    """Enclose `matrix @ vector` with the split product, and in double-double where its radius exceeds `max_radius`.

    A sparse or small `matrix` always uses the double-double product.
    """
    if sp.issparse(matrix) or matrix.size <= MAX_DOUBLE_DOUBLE_SIZE:
        return enclose_double_double_product(matrix, vector)
    value, radius = enclose_split_product(matrix, vector)
    inaccurate_rows = np.flatnonzero(radius > max_radius)
    if inaccurate_rows.size:
        value[inaccurate_rows], radius[inaccurate_rows] = enclose_double_double_product(matrix[inaccurate_rows], vector)
    return Enclosure(value, radius)


def _enclose_split_block(matrix: Matrix, other: Array) -> Enclosure:
    """Compute `enclose_split_product` for one block of rows."""
    inner_dimension = matrix.shape[1]
    magnitudes = abs(matrix)
    bit_count = (52 - inner_dimension.bit_length()) // 2
    # Each column has its own scale, a power of two, so that a small column does not fall entirely in the low part.
    column_scales = np.ldexp(1.0, np.frexp(to_dense(magnitudes.max(axis=0)))[1])
    if sp.issparse(matrix):
        high = sp.csr_array(matrix, copy=True)
        high.data = _extract_high_bits(high.data, column_scales[high.indices], bit_count)
    else:
        high = _extract_high_bits(matrix, column_scales, bit_count)
    if other.ndim > 1:
        column_scales = column_scales[:, None]
    product_scales = np.ldexp(1.0, np.frexp(np.abs(other * column_scales).max(axis=0))[1])
    other_high = _extract_high_bits(other, product_scales / column_scales, bit_count)
    low, other_low = matrix - high, other - other_high
    magnitudes = magnitudes @ np.abs(other_low) + abs(low) @ np.abs(other_high)
    low_products = Enclosure(matrix @ other_low + low @ other_high, bound_sum_error(magnitudes, inner_dimension + 1))
    return low_products.add_enclosure(high @ other_high)


def _extract_high_bits(entries: Array, scales: Array, bit_count: int) -> Array:
    """Round `entries`, which are below `scales` in magnitude, to multiples of `scales / 2^bit_count`."""
    shift = 1.5 * 2.0 ** (52 - bit_count) * scales  # its ulp is that spacing
    high = entries + shift
    high -= shift
    return high
