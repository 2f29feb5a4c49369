"""A quadratic term that only the objective uses goes into the matrix `P`. Any other becomes a rotated cone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Matrix, Triplets, Vector
from cvxcases.canonicalization.builder import ClippedMatrix, ProgramBuilder, QuadraticTerm
from cvxcases.canonicalization.quadratic_forms import (
    SlightlyIndefiniteError,
    factor_semidefinite,
    find_nearest_semidefinite,
    get_convexity_sign,
    require_semidefinite,
)


class ObjectiveTerm(NamedTuple):
    """A `term` that goes into `P`, with the columns that hold its `x`."""

    term: QuadraticTerm
    columns: Array


def mask_objective_terms(builder: ProgramBuilder) -> list[bool]:
    """Return, for each quadratic term, whether its epigraph variable is in no cone and in no other term."""
    if not builder.quadratic_terms:
        return []
    is_constrained = np.zeros(builder.column_count, bool)
    columns = [part.columns for block in builder.blocks for part in block.parts]
    is_constrained[np.concatenate([*columns, *(term.x.columns for term in builder.quadratic_terms)])] = True
    return [not is_constrained[term.epigraph.columns].any() for term in builder.quadratic_terms]


def add_quadratic_cone(builder: ProgramBuilder, term: QuadraticTerm) -> None:
    x = term.x
    if term.matrix is not None:
        builder.record_dependencies(term.atom.args[1:])  # type: ignore[union-attr]
        x = x.apply_matrix(builder.convert_data(factor_semidefinite(_clip_eigenvalues(builder, term))))
    builder.add_cones("rsoc", term.epigraph, builder.build_constant(term.divisor, term.epigraph.shape), x)


def add_objective_term(builder: ProgramBuilder, term: QuadraticTerm) -> ObjectiveTerm:
    """Copy `x` into new variables, unless it is a selection. Its Gram matrix would square its condition number."""
    x = term.x
    if not x.is_selection:
        x = builder.add_variable(x.shape)
        builder.add_equations(x - term.x)
    return ObjectiveTerm(term, x.columns)


def build_objective_matrix(
    builder: ProgramBuilder, terms: Sequence[ObjectiveTerm], costs: Vector, new_columns: Array, column_count: int
) -> sp.csr_array:
    """Return `P`. `costs` has the weight of each epigraph variable, and `new_columns` renumbers the columns."""
    P = _sum_terms(terms, [term.matrix for term, _ in terms], costs, new_columns, column_count)
    if all(term.matrix is None for term, _ in terms) and (P.data >= 0).all():
        return P
    try:
        if np.isfinite(P.data).all():  # otherwise the caller reports the NaN
            require_semidefinite(P)
    except SlightlyIndefiniteError:
        matrices = [None if term.matrix is None else _clip_eigenvalues(builder, term) for term, _ in terms]
        P = _sum_terms(terms, matrices, costs, new_columns, column_count)
        require_semidefinite(P)
    return P


def _sum_terms(
    terms: Sequence[ObjectiveTerm], matrices: list[Matrix | None], costs: Vector, new_columns: Array, column_count: int
) -> sp.csr_array:
    rows, columns, values = [], [], []
    for (term, x_columns), matrix in zip(terms, matrices, strict=True):
        weights, x_columns = 2 * costs[term.epigraph.columns], new_columns[x_columns]
        if matrix is None:
            rows.append(x_columns)
            columns.append(x_columns)
            values.append((weights / term.divisor).repeat(x_columns.size // weights.size))
        else:
            entries = _list_nonzeros((matrix + matrix.T) / 2)
            rows.append(x_columns[entries.row])
            columns.append(x_columns[entries.col])
            values.append(weights * entries.data)
    coordinates = np.concatenate(rows).astype(np.int32), np.concatenate(columns).astype(np.int32)
    P = sp.csr_array((np.concatenate(values), coordinates), shape=(column_count, column_count))
    P.eliminate_zeros()
    if P.nnz < coordinates[0].size and any(matrix is not None for matrix in matrices):
        P = sp.csr_array((P + P.T) / 2)  # duplicates may have been summed in another order in each triangle
    return P


def _list_nonzeros(matrix: Matrix) -> Triplets:
    if sp.issparse(matrix):
        return Triplets.from_matrix(sp.csr_array(matrix))
    rows, columns = matrix.nonzero()
    return Triplets(rows, columns, matrix[rows, columns], matrix.shape)


def _clip_eigenvalues(builder: ProgramBuilder, term: QuadraticTerm) -> Matrix:
    """Return the nearest semidefinite matrix to that of `term`, and record any change."""
    assert term.matrix is not None
    matrix, backward_error = find_nearest_semidefinite(term.matrix)
    builder.clipped_matrices.pop(id(term.atom), None)
    if backward_error:
        builder.record_dependencies(term.atom.args[1:])  # type: ignore[union-attr]
        builder.clipped_matrices[id(term.atom)] = ClippedMatrix(get_convexity_sign(term.atom) * matrix, backward_error)
    return matrix
