"""Arrays of affine functions of a conic program's variable `x`: the result of canonicalizing an expression.

Entries are numbered in C order. No method modifies its operands, so expressions may share arrays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Matrix, Vector, to_dense

Shape = tuple[int, ...]

MAX_SMALL_SIZE = 64  # up to this many terms, zeros and duplicates cost less to keep than to remove
MAX_UNMERGED_SUMMANDS = 8
NO_INDICES, NO_VALUES = np.zeros(0, int), np.zeros(0)


class AffineExpression:
    """Entry `i` is `constant[i]` plus the sum of `coefficients[k] * x[columns[k]]` over all `k` with `rows[k] == i`.

    Terms may be in any order, and may have duplicates. A `constant` of None is zero. With `is_selection`, entry `i` is
    exactly `x[columns[i]]`, as for a variable or a slice of one.
    """

    __slots__ = ("_indices", "_sorted", "coefficients", "columns", "constant", "is_selection", "rows", "shape", "size")

    def __init__(
        self,
        shape: Shape,
        rows: Array,
        columns: Array,
        coefficients: Vector,
        constant: Vector | None = None,
        is_selection: bool = False,
    ) -> None:
        self.shape = shape
        self.size = math.prod(shape)
        self.rows = rows
        self.columns = columns
        self.coefficients = coefficients
        self.constant = constant
        self.is_selection = is_selection
        self._indices: Array | None = None
        self._sorted: tuple[Array, Array, Vector] | None = None

    @classmethod
    def from_columns(cls, columns: Array) -> Self:
        """Return `x[columns]`, in the shape of `columns`."""
        size = columns.size
        rows, ones = _get_unit_terms(size) if size <= MAX_SMALL_SIZE else (np.arange(size), np.ones(size))
        return cls(columns.shape, rows, columns.ravel(), ones, None, True)

    @classmethod
    def from_constant(cls, value: Matrix) -> Self:
        array = to_dense(value)
        return cls(array.shape, NO_INDICES, NO_INDICES, NO_VALUES, array.ravel())

    @classmethod
    def from_shape(cls, shape: Shape) -> Self:
        """Return zeros."""
        return cls(shape, NO_INDICES, NO_INDICES, NO_VALUES)

    @property
    def indices(self) -> Array:
        """The number of each entry, in the expression's shape. It is cached, so indexing costs only what it selects."""
        if self._indices is None:
            self._indices = np.arange(self.size).reshape(self.shape)
        return self._indices

    @property
    def is_zero(self) -> bool:
        return not (self.coefficients.any() or (self.constant is not None and self.constant.any()))

    def reshape(self, shape: Shape) -> Self:
        if shape == self.shape:
            return self
        return type(self)(shape, self.rows, self.columns, self.coefficients, self.constant, self.is_selection)

    def broadcast_to(self, shape: Shape) -> Self:
        if math.prod(shape) == self.size:
            return self.reshape(shape)
        if self.size == 1 and self.constant is not None and not self.rows.size:
            return type(self)(shape, NO_INDICES, NO_INDICES, NO_VALUES, self.constant.repeat(math.prod(shape)))
        if self.size == 1:
            return self.select_entries(np.zeros(shape, int))
        return self.select_entries(np.broadcast_to(self.indices, shape))

    def select_entries(self, indices: Array) -> Self:
        """Return the entries with the numbers `indices`, in the shape of `indices`."""
        if self.is_selection:
            return self.from_columns(self.columns[indices])
        flat_indices = indices.ravel()
        constant = None if self.constant is None else self.constant[flat_indices]
        if flat_indices.size == self.size:
            new_rows = np.full(self.size, -1)
            new_rows[flat_indices] = np.arange(self.size)
            if new_rows.min(initial=0) >= 0:  # a permutation needs no sorting
                return type(self)(indices.shape, new_rows[self.rows], self.columns, self.coefficients, constant)

        row_starts, columns, coefficients = self._sort_terms()
        starts = row_starts[flat_indices]
        counts = row_starts[flat_indices + 1] - starts
        rows = np.arange(flat_indices.size).repeat(counts)
        terms = np.arange(rows.size) + (starts + counts - counts.cumsum())[rows]
        return type(self)(indices.shape, rows, columns[terms], coefficients[terms], constant)

    def scatter_entries(self, indices: Array, shape: Shape) -> Self:
        """Return an expression of `shape` in which entry `indices[i]` has entry `i` added. Other entries are zero."""
        constant = None if self.constant is None else np.bincount(indices, self.constant, math.prod(shape))
        return type(self)(shape, indices[self.rows], self.columns, self.coefficients, constant)

    def sum_entries(self, axis: int | Shape | None = None) -> Self:
        """Return the sum over `axis`, which keeps a length of 1, or the sum of all entries as a scalar."""
        if axis is None or not self.shape:
            total = self.scatter_entries(np.zeros(self.size, int), ())
        else:
            axes = np.lib.array_utils.normalize_axis_tuple(axis, len(self.shape))
            shape = tuple(1 if k in axes else length for k, length in enumerate(self.shape))
            targets = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), self.shape)
            total = self.scatter_entries(targets.ravel(), shape)
        return total if self.is_selection else total.merge_duplicates()

    def merge_duplicates(self) -> Self:
        """Return the same expression without duplicate terms, unless it is small. Every later use would copy them."""
        if self.rows.size <= MAX_SMALL_SIZE:
            return self
        row_starts, columns, coefficients = self._sort_terms()
        rows = np.arange(self.size).repeat(np.diff(row_starts))
        return type(self)(self.shape, rows, columns, coefficients, self.constant)

    def __neg__(self) -> Self:
        constant = None if self.constant is None else -self.constant
        return type(self)(self.shape, self.rows, self.columns, -self.coefficients, constant)

    def __add__(self, other: AffineExpression) -> AffineExpression:
        return add_summands((self, other), _broadcast_shapes(self.shape, other.shape))

    def __sub__(self, other: AffineExpression) -> AffineExpression:
        return self + -other

    def multiply_entries(self, factors: Any) -> Self:
        """Return the elementwise product with a number or a real array, with broadcasting."""
        if isinstance(factors, float | int) or not factors.shape:
            constant = None if self.constant is None else self.constant * factors
            return type(self)(self.shape, self.rows, self.columns, self.coefficients * factors, constant)
        shape = _broadcast_shapes(self.shape, factors.shape)
        operand = self.broadcast_to(shape)
        if sp.issparse(factors) and factors.shape == shape:
            nonzeros = factors.tocoo()
            indices = np.ravel_multi_index(nonzeros.coords, shape)
            return operand.select_entries(indices).multiply_entries(nonzeros.data).scatter_entries(indices, shape)
        factors = to_dense(factors)
        factors = (factors if factors.shape == shape else np.broadcast_to(factors, shape)).ravel()
        constant = None if operand.constant is None else operand.constant * factors
        coefficients = factors if operand.is_selection else operand.coefficients * factors[operand.rows]
        return type(self)(shape, operand.rows, operand.columns, coefficients, constant)._drop_zero_terms()

    def apply_matrix(self, matrix: Matrix) -> Self:
        """Return `matrix @ X`, where `X` is this expression reshaped to have as many rows as `matrix` has columns."""
        row_count, inner_count = matrix.shape
        column_count = self.size // inner_count
        shape = row_count, column_count
        constant = None
        if self.constant is not None:
            constant = (matrix @ self.constant.reshape(inner_count, column_count)).ravel()
        is_dense = isinstance(matrix, np.ndarray)

        if self.is_selection and column_count == 1:  # the matrix holds the coefficients
            if not is_dense:
                nonzeros = matrix.tocoo()
                return type(self)(shape, nonzeros.row.astype(int), self.columns[nonzeros.col], nonzeros.data)
            rows = np.arange(row_count).repeat(inner_count)
            columns = self.columns[None].repeat(row_count, axis=0).ravel()
            return type(self)(shape, rows, columns, matrix.ravel())._drop_zero_terms()

        inner_indices, outer_indices = np.divmod(self.rows, column_count)
        if is_dense and self.rows.size <= 2 * self.size:  # with so few terms, duplicates cannot accumulate
            rows = (column_count * np.arange(row_count)[:, None] + outer_indices).ravel()
            columns = self.columns[None].repeat(row_count, axis=0).ravel()
            coefficients = (matrix[:, inner_indices] * self.coefficients).ravel()
            return type(self)(shape, rows, columns, coefficients, constant)._drop_zero_terms()

        # One matrix product, in which each pair of a column of `X` and an entry of `x` is a column of the operand.
        pairs, pair_indices = np.unique(self.columns * column_count + outer_indices, return_inverse=True)
        operand_size = inner_count * pairs.size
        if is_dense and operand_size <= 4 * self.rows.size + MAX_SMALL_SIZE**2:
            operand = np.bincount(inner_indices * pairs.size + pair_indices, self.coefficients, operand_size)
            product = matrix @ operand.reshape(inner_count, pairs.size)
        else:
            coordinates = inner_indices, pair_indices
            product = matrix @ sp.csr_array((self.coefficients, coordinates), shape=(inner_count, pairs.size))
        if is_dense:
            product_rows, product_columns = product.nonzero()
            coefficients = product[product_rows, product_columns]
        else:
            nonzeros = product.tocoo()
            product_rows, product_columns, coefficients = nonzeros.row.astype(int), nonzeros.col, nonzeros.data
        columns, outer_indices = np.divmod(pairs, column_count)
        rows = column_count * product_rows + outer_indices[product_columns]
        return type(self)(shape, rows, columns[product_columns], coefficients, constant)

    def _drop_zero_terms(self) -> Self:
        if self.rows.size <= MAX_SMALL_SIZE or self.coefficients.all():
            return self
        terms = self.coefficients.nonzero()[0]
        return type(self)(self.shape, self.rows[terms], self.columns[terms], self.coefficients[terms], self.constant)

    def _sort_terms(self) -> tuple[Array, Array, Vector]:
        """Return the terms in CSR format: the start of each entry's terms, their columns and their coefficients."""
        if self._sorted is None:
            if self.rows.size <= MAX_SMALL_SIZE:
                order = self.rows.argsort(kind="stable")
                row_starts = self.rows[order].searchsorted(np.arange(self.size + 1))
                self._sorted = row_starts, self.columns[order], self.coefficients[order]
            else:
                shape = self.size, self.columns.max() + 1
                matrix = sp.csr_array((self.coefficients, (self.rows, self.columns)), shape=shape)
                self._sorted = matrix.indptr, matrix.indices.astype(int, copy=False), matrix.data
        return self._sorted


class ComplexExpression(NamedTuple):
    """`real + 1j * imag`."""

    real: AffineExpression
    imag: AffineExpression

    @property
    def shape(self) -> Shape:
        return self.real.shape


def add_summands(summands: Sequence[Any], shape: Shape) -> AffineExpression:
    """Return the sum, broadcast to `shape`, of at least one expression and any number of real arrays."""
    expressions: list[AffineExpression] = []
    constant = None
    for summand in summands:
        if isinstance(summand, AffineExpression):
            expression = summand if summand.shape == shape else summand.broadcast_to(shape)
            if expression.rows.size or not expressions:
                expressions.append(expression)
            values = expression.constant
        else:
            array = to_dense(summand)
            values = (array if array.shape == shape else np.broadcast_to(array, shape)).ravel()
        if values is not None:
            constant = values if constant is None else constant + values

    first = expressions[0]
    if len(expressions) == 1:
        return type(first)(shape, first.rows, first.columns, first.coefficients, constant)
    rows = np.concatenate([expression.rows for expression in expressions])
    columns = np.concatenate([expression.columns for expression in expressions])
    coefficients = np.concatenate([expression.coefficients for expression in expressions])
    total = type(first)(shape, rows, columns, coefficients, constant)
    return total if len(expressions) <= MAX_UNMERGED_SUMMANDS else total.merge_duplicates()


def concatenate_entries(expressions: Sequence[AffineExpression]) -> AffineExpression:
    """Return a vector with the entries of each of `expressions` in turn."""
    expression_type = type(expressions[0])
    columns = np.concatenate([expression.columns for expression in expressions])
    if all(expression.is_selection for expression in expressions):
        return expression_type.from_columns(columns)
    starts = np.cumsum([0, *(expression.size for expression in expressions)])
    rows = np.concatenate([expression.rows for expression in expressions])
    rows += starts[:-1].repeat([expression.rows.size for expression in expressions])
    coefficients = np.concatenate([expression.coefficients for expression in expressions])
    constant = np.zeros(starts[-1])
    for expression, start in zip(expressions, starts.tolist(), strict=False):
        if expression.constant is not None:
            constant[start : start + expression.size] = expression.constant
    return expression_type((constant.size,), rows, columns, coefficients, constant)


def join_columns(expressions: Sequence[AffineExpression], row_count: int) -> AffineExpression:
    """Return the matrix `[X_1, X_2, ...]`, where `X_i` is each of `expressions` reshaped to `row_count` rows."""
    joined = concatenate_entries(expressions)
    if row_count == 1:
        return joined.reshape((1, joined.size))
    ends = np.cumsum([expression.size for expression in expressions])
    blocks = np.split(joined.indices, ends[:-1])
    return joined.select_entries(np.hstack([block.reshape(row_count, -1) for block in blocks]))


def _broadcast_shapes(first: Shape, second: Shape) -> Shape:
    if first == second or not second:
        return first
    return np.broadcast_shapes(first, second) if first else second


@lru_cache(maxsize=MAX_SMALL_SIZE + 1)
def _get_unit_terms(size: int) -> tuple[Array, Vector]:
    """Return the rows and the coefficients of a selection."""
    rows, ones = np.arange(size), np.ones(size)
    rows.flags.writeable = ones.flags.writeable = False
    return rows, ones
