"""Stack the cones of a `ProgramBuilder` into the matrices of a conic program."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Triplets, Vector
from cvxcases.canonicalization.affine import NO_INDICES, NO_VALUES, AffineExpression
from cvxcases.canonicalization.builder import ConeBlock, ProgramBuilder
from cvxcases.canonicalization.quadratic_terms import (
    ObjectiveTerm,
    add_objective_term,
    add_quadratic_cone,
    build_objective_matrix,
)
from cvxcases.core.cones import Cone, Exponential, Nonnegative, Power, Semidefinite, Zero
from cvxcases.core.program import ConicProgram

KIND_ORDER = {kind: index for index, kind in enumerate(("zero", "nonneg", "soc", "rsoc", "psd", "exp", "power"))}
CONE_TYPES: dict[str, type[Cone]] = {"zero": Zero, "nonneg": Nonnegative, "psd": Semidefinite, "exp": Exponential}
FIXED_EXPONENTS = {"soc": [1.0], "rsoc": [0.5, 0.5]}


class Assembly(NamedTuple):
    """The linear data of a program, whose rows are sorted by the kind and size of their cone.

    `first_rows` and `row_counts` locate each of the builder's blocks. `new_columns` maps the builder's columns to the
    program's, which omit the epigraph variables of `objective_terms`. `costs` is `c` in the builder's columns.
    """

    A: sp.csr_array
    b: Vector
    c: Vector
    d: float
    cones: tuple[Cone, ...]
    first_rows: Array
    row_counts: Array
    new_columns: Array
    objective_terms: list[ObjectiveTerm]
    costs: Vector

    def has_same_layout(self, other: "Assembly") -> bool:
        return (
            np.array_equal(self.first_rows, other.first_rows)
            and np.array_equal(self.row_counts, other.row_counts)
            and np.array_equal(self.new_columns, other.new_columns)
        )


def assemble_linear_data(builder: ProgramBuilder, objective: AffineExpression, is_in_objective: list[bool]) -> Assembly:
    """Add the quadratic terms to `builder`, in the objective where `is_in_objective`, and stack all of its blocks."""
    objective_terms = []
    for term, is_objective_term in zip(builder.quadratic_terms, is_in_objective, strict=True):
        if is_objective_term:
            objective_terms.append(add_objective_term(builder, term))
        else:
            add_quadratic_cone(builder, term)
    builder.column_count = max(builder.column_count, 1)  # solvers need a variable
    is_kept = np.ones(builder.column_count, bool)
    is_kept[np.concatenate([NO_INDICES, *(term.epigraph.columns for term, _ in objective_terms)])] = False
    new_columns = np.maximum(is_kept.cumsum() - 1, 0)

    cones, first_rows, row_counts = _assign_cone_rows(builder.blocks)
    entries, b = stack_blocks(builder.blocks, first_rows, int(row_counts.sum()))
    columns = new_columns.astype(np.int32)[entries.col] if objective_terms else entries.col.astype(np.int32)
    costs = np.bincount(objective.columns, objective.coefficients, builder.column_count).astype(float, copy=False)
    c = costs[is_kept]
    A = sp.csr_array((-entries.data, (entries.row.astype(np.int32), columns)), shape=(b.size, c.size))
    A.eliminate_zeros()
    d = 0.0 if objective.constant is None else float(objective.constant[0])
    return Assembly(A, b, c, d, cones, first_rows, row_counts, new_columns, objective_terms, costs)


def build_program(builder: ProgramBuilder, assembly: Assembly) -> ConicProgram:
    """Return the program of `assembly`. `Ax <= inf` becomes `0 <= 1`, and `Ax <= -inf` becomes `0 <= -1`."""
    A, b, column_count = assembly.A, assembly.b, assembly.c.size
    if assembly.objective_terms:
        P = build_objective_matrix(
            builder, assembly.objective_terms, assembly.costs, assembly.new_columns, column_count
        )
    else:
        P = sp.csr_array((column_count, column_count))
    is_infinite = np.isinf(b)
    if is_infinite.any():
        A = sp.csr_array(sp.diags_array(np.where(is_infinite, 0.0, 1.0)) @ A)
        A.sum_duplicates()
        b = np.where(is_infinite, np.sign(b), b)
    return ConicProgram(P, assembly.c, assembly.d, A, b, assembly.cones)


def stack_blocks(blocks: Sequence[ConeBlock], first_rows: Array, row_count: int) -> tuple[Triplets, Vector]:
    """Return the terms and the constants of all entries of `blocks`, which start at `first_rows`."""
    rows, columns, coefficients, offsets = [NO_INDICES], [NO_INDICES], [NO_VALUES], [0]
    constants = np.zeros(row_count)
    for block, offset in zip(blocks, first_rows.tolist(), strict=True):
        is_interleaved = block.cone_count > 1 and len(block.parts) > 1
        for part in block.parts:
            if is_interleaved:
                width = part.size // block.cone_count
                cone_size = sum(each.size for each in block.parts) // block.cone_count
                part_rows = (cone_size * np.arange(block.cone_count)[:, None] + np.arange(width)).ravel()
                rows.append(part_rows[part.rows])
                if part.constant is not None:
                    constants[offset + part_rows] = part.constant
            else:
                width = part.size
                rows.append(part.rows)
                if part.constant is not None:
                    constants[offset : offset + width] = part.constant
            columns.append(part.columns)
            coefficients.append(part.coefficients)
            offsets.append(offset)
            offset += width
    all_rows = np.concatenate(rows)
    all_rows += np.repeat(offsets, [len(each) for each in rows])
    return Triplets(all_rows, np.concatenate(columns), np.concatenate(coefficients), (row_count, 0)), constants


def _assign_cone_rows(blocks: list[ConeBlock]) -> tuple[tuple[Cone, ...], Array, Array]:
    """Return a `Cone` for each kind and size, and the first row and the row count of each block."""
    row_counts = np.array([sum([part.size for part in block.parts]) for block in blocks], int)
    indices_by_key: dict[tuple[str, int], list[int]] = {}
    for index, (block, row_count) in enumerate(zip(blocks, row_counts.tolist(), strict=True)):
        if row_count:
            indices_by_key.setdefault((block.kind, row_count // block.cone_count), []).append(index)

    cones: list[Cone] = []
    first_rows, start = np.zeros(len(blocks), int), 0
    for kind, size in sorted(indices_by_key, key=lambda key: (KIND_ORDER[key[0]], key[1])):
        indices = indices_by_key[kind, size]
        ends = start + row_counts[indices].cumsum()
        first_rows[indices] = ends - row_counts[indices]
        rows = np.arange(start, ends[-1]).reshape(-1, size)
        if kind == "power":
            cones.append(Power(rows, np.concatenate([blocks[index].alpha for index in indices])))
        elif kind in FIXED_EXPONENTS:
            cones.append(Power(rows, np.tile(FIXED_EXPONENTS[kind], (len(rows), 1))))
        else:
            cones.append(CONE_TYPES[kind](rows))
        start = int(ends[-1])
    return tuple(cones), first_rows, row_counts
