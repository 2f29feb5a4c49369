"""The linear maps from a conic program's `x` and `z` to the values and the multipliers of the user's problem."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, Triplets, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.affine import NO_INDICES, NO_VALUES, AffineExpression, ComplexExpression, Shape
from cvxcases.canonicalization.assembly import stack_blocks
from cvxcases.canonicalization.builder import Operand, is_complex, is_data
from cvxcases.canonicalization.constraints import arrange_cone_entries
from cvxcases.canonicalization.problems import ELEMENTWISE_CONSTRAINTS, list_expressions


class Layout:
    """`matrix` maps a conic vector to the components of some arrays with `shapes`.

    The components of an array are its entries in C order, or their real and imaginary parts if it `is_complex`. Those
    of array `k` begin at `starts[k]`. `copies` counts the components that depend on each entry of the vector.
    """

    def __init__(self, matrix: Triplets, shapes: list[Shape], is_complex: list[bool]) -> None:
        self.matrix, self.shapes, self.is_complex = matrix, shapes, is_complex
        self.starts = _compute_starts(shapes, is_complex)
        self.copies = np.bincount(matrix.col, minlength=matrix.shape[1])

    def scatter(self, vector: Vector) -> list[Array]:
        """Return the arrays for a conic `vector`."""
        components = self.matrix.times(vector)
        return [
            (components[start:end].view(complex) if is_complex else components[start:end]).reshape(shape)
            for (start, end), shape, is_complex in zip(pairwise(self.starts), self.shapes, self.is_complex, strict=True)
        ]

    def gather(self, arrays: Iterable[Any]) -> Vector:
        """Return the conic vector that gives `arrays`, with zeros in the entries that they do not depend on."""
        components = np.concatenate([NO_VALUES, *map(_list_components, arrays, self.is_complex)])
        squared_norms = np.bincount(self.matrix.row, self.matrix.data**2, self.matrix.shape[0])
        scaled_components = components / np.where(squared_norms > 0, squared_norms, 1.0)
        return self.matrix.T.times(scaled_components) / np.maximum(self.copies, 1)

    def apply_adjoint(self, array_by_index: dict[int, Array]) -> Vector:
        """Apply the adjoint of `scatter` to some of the arrays. The others are zero."""
        components, starts = np.zeros(self.starts[-1]), self.starts
        for index, array in array_by_index.items():
            components[starts[index] : starts[index + 1]] = _list_components(array, self.is_complex[index])
        return self.matrix.T.times(components)

    def locate_entries(self, indices: Array) -> tuple[Array, Array]:
        """For each of `indices` into the vector, return the array that depends on it and its first entry that does."""
        components = self._first_components[indices]
        array_indices = self._start_array.searchsorted(components, side="right") - 1
        return array_indices, (components - self._start_array[array_indices]) // self._component_counts[array_indices]

    @cached_property
    def _start_array(self) -> Array:
        return np.array(self.starts)

    @cached_property
    def _component_counts(self) -> Array:
        return np.where(self.is_complex, 2, 1)

    @cached_property
    def _first_components(self) -> Array:
        components = np.full(self.matrix.shape[1], self.matrix.shape[0])
        np.minimum.at(components, self.matrix.col, self.matrix.row)
        return components


def build_variable_layout(operands: Sequence[Operand], new_columns: Array, column_count: int) -> Layout:
    """Return the layout in `x` of the variables with `operands`. `new_columns` is as in `Assembly`."""
    shapes, are_complex = [operand.shape for operand in operands], [is_complex(operand) for operand in operands]
    starts = _compute_starts(shapes, are_complex)
    rows, columns, coefficients = [NO_INDICES], [NO_INDICES], [NO_VALUES]
    for operand, start in zip(operands, starts, strict=False):
        if is_data(operand):  # it has no entries
            continue
        parts = operand if isinstance(operand, ComplexExpression) else (operand,)
        for offset, part in enumerate(parts):
            rows.append((part.rows if len(parts) == 1 else 2 * part.rows) + (start + offset))
            columns.append(part.columns)
            coefficients.append(part.coefficients)
    shape = starts[-1], column_count
    matrix = Triplets(np.concatenate(rows), new_columns[np.concatenate(columns)], np.concatenate(coefficients), shape)
    return Layout(matrix, shapes, are_complex)


def build_multiplier_layout(
    constraints: Sequence[cp.Constraint], are_complex: Sequence[bool], first_rows: Array, row_count: int
) -> Layout:
    """Return the layout in `z` of the multipliers of `constraints`, whose rows begin at `first_rows`.

    It is the adjoint of the map from a constraint's expressions to its rows. That map is found by arranging expressions
    whose columns are the numbers of the multipliers' components.
    """
    shapes: list[Shape] = []
    is_complex: list[bool] = []
    is_plain = np.zeros(len(constraints), bool)  # whether a constraint's rows are its entries
    starts, blocks = [0], []
    for index, (constraint, is_complex_constraint) in enumerate(zip(constraints, are_complex, strict=True)):
        own_shapes = [expression.shape for expression in list_expressions(constraint)]
        shapes += own_shapes
        is_complex += [is_complex_constraint] * len(own_shapes)
        start = starts[-1]
        if type(constraint) in ELEMENTWISE_CONSTRAINTS and not is_complex_constraint:
            is_plain[index] = True
            start += math.prod(own_shapes[0])
        else:
            placeholders = []
            for shape in own_shapes:
                placeholders.append(_build_placeholder(start, shape, is_complex_constraint))
                start += math.prod(shape) * (2 if is_complex_constraint else 1)
            blocks.append(arrange_cone_entries(constraint, placeholders))
        starts.append(start)

    sizes = np.diff(starts)
    components = np.flatnonzero(is_plain.repeat(sizes))
    rows = components + (first_rows - np.array(starts)[:-1])[is_plain].repeat(sizes[is_plain])
    matrix = Triplets(components, rows, np.ones(rows.size), (starts[-1], row_count))
    if blocks:
        terms, _ = stack_blocks(blocks, first_rows[~is_plain], row_count)
        summed = Triplets.from_blocks(matrix.shape, (matrix, 0, 0), (terms.T, 0, 0)).tocsr()
        summed.eliminate_zeros()
        matrix = Triplets.from_matrix(summed)
    return Layout(matrix, shapes, is_complex)


def _build_placeholder(start: int, shape: Shape, is_complex: bool) -> AffineExpression | ComplexExpression:
    indices = np.arange(math.prod(shape)).reshape(shape)
    if not is_complex:
        return AffineExpression.from_columns(np.asarray(start + indices))
    return ComplexExpression(*(AffineExpression.from_columns(np.asarray(start + 2 * indices + k)) for k in (0, 1)))


def _compute_starts(shapes: list[Shape], is_complex: list[bool]) -> list[int]:
    sizes = (math.prod(shape) * (2 if flag else 1) for shape, flag in zip(shapes, is_complex, strict=True))
    return list(accumulate(sizes, initial=0))


def _list_components(array: Any, is_complex: bool) -> Vector:
    return np.array(array, complex).ravel().view(float) if is_complex else np.asarray(array).real.ravel()
