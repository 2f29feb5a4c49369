"""The entries of a conic program that could be rounding errors of zeros, such as `sin(pi)`.

Magnitude alone cannot show that: a Poisson tail or a price per byte is as small. So nothing here determines a result.
`analysis.py` verifies the stored data first, and uses these entries only to form its alternatives.

An entry is a candidate if it is small relative to its array. Its `relative_size` is then measured in the units that
the other entries give to its row and its variable, so rescaling a row or a variable does not change it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector, compute_entry_rows
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.program import INFINITE_BOUND, ROUNDOFF_ERROR, ConicProgram, map_entries
from cvxcases.verification.residuals import compute_row_maxima


class SmallEntries(NamedTuple):
    """Entries of `[[A, b], [c', 0]]`: the row after the last is the objective, and the column after the last is `b`.

    `relative_size` is nan where the other entries do not determine the units of the row or of the variable.
    """

    row: Array
    column: Array
    value: Vector
    relative_size: Vector

    @property
    def size(self) -> int:
        return len(self.value)

    def select_entries(self, is_selected: Array) -> SmallEntries:
        return SmallEntries(*(field[is_selected] for field in self))

    def split_blocks(self, program: ConicProgram) -> tuple[sp.csr_array, Vector, Vector]:
        """Return the entries in the shapes of `A`, `b` and `c`."""
        row_count, column_count = program.A.shape
        augmented = sp.csr_array((self.value, (self.row, self.column)), shape=(row_count + 1, column_count + 1))
        return (
            augmented[:-1, :-1],
            augmented[:-1, [column_count]].toarray().ravel(),
            augmented[[row_count], :-1].toarray().ravel(),
        )


NO_SMALL_ENTRIES = SmallEntries(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0))


def find_small_entries(
    model: CanonicalProblem, program: ConicProgram, threshold: float, max_magnitude: float
) -> SmallEntries:
    """Return the entries that are at most `threshold` times their array, and at most `max_magnitude`."""
    row_count, column_count = program.A.shape
    is_small_A, is_small_b, is_small_c = _find_candidates(model, program, threshold, max_magnitude)
    if not (is_small_A.any() or is_small_b.any() or is_small_c.any()):
        return NO_SMALL_ENTRIES
    A_rows, A_columns = compute_entry_rows(program.A)[is_small_A], program.A.indices[is_small_A]
    b_rows, c_columns = np.flatnonzero(is_small_b), np.flatnonzero(is_small_c)
    entries = SmallEntries(
        row=np.r_[A_rows, b_rows, np.full(c_columns.size, row_count)],
        column=np.r_[A_columns, np.full(b_rows.size, column_count), c_columns],
        value=np.r_[program.A.data[is_small_A], program.b[b_rows], program.c[c_columns]],
        relative_size=np.zeros(0),
    )
    row_scales, variable_scales = _compute_natural_scales(zero_entries(program, entries))
    relative_size = np.abs(entries.value) * variable_scales[entries.column] / row_scales[entries.row]
    # A row without variables has no unit that could make its constant significant.
    has_no_variables = np.bincount(program.lead_rows, program.row_entry_counts, row_count)[program.lead_rows] == 0
    relative_size[np.r_[has_no_variables, False][entries.row]] = 0.0
    return entries._replace(relative_size=relative_size)


def zero_entries(program: ConicProgram, entries: SmallEntries) -> ConicProgram:
    if not entries.size:
        return program
    A, b, c = entries.split_blocks(program)
    return replace(program, A=sp.csr_array(program.A - A), b=program.b - b, c=program.c - c)


def _find_candidates(
    model: CanonicalProblem, program: ConicProgram, threshold: float, max_magnitude: float
) -> tuple[Array, Array, Array]:
    """Return masks for the stored entries of `A`, for `b` and for `c`.

    The array of a coefficient is its row, that of a constant is its constraint, and that of a cost is the objective.
    A whole row, or a scalar constant, has no array of its own. It is compared with 1, at the level of rounding only.
    """
    coefficients, rows = program.slack.magnitudes.data, program.entries.row
    constants, costs = np.abs(program.b), np.abs(program.c)
    roundoff = min(threshold, ROUNDOFF_ERROR)
    # The coefficients of auxiliary variables are not the user's data.
    row_maxima = compute_row_maxima(program.slack.magnitudes, np.where(model.columns.copies > 0, 1.0, 0.0))
    row_scale = compute_row_maxima(program.slack.magnitudes, np.ones(costs.size))
    constraint_maxima = _compute_group_maxima(row_maxima, model.row_groups)
    is_small_row = np.maximum(row_scale, constants) <= roundoff * np.maximum(constraint_maxima, 1.0)
    is_small_row &= row_scale > 0
    is_small_A = (coefficients <= threshold * row_maxima[rows]) | (is_small_row & (model.constraint_index_by_row >= 0))[
        rows
    ]

    finite_constants = np.where(constants < INFINITE_BOUND, constants, 0.0)
    in_variable_units = finite_constants / np.where(row_maxima > 0, row_maxima, 1.0)
    model_maximum = in_variable_units.max(where=row_maxima > 0, initial=1.0)
    is_small_b = constants <= threshold * _compute_group_maxima(finite_constants, model.row_groups)
    is_small_b |= (in_variable_units <= roundoff * model_maximum) | is_small_row

    objective_maximum = max(costs.max(initial=0.0), program.P.diagonal().max(initial=0.0), abs(program.d))
    is_small_c = costs <= threshold * objective_maximum
    return (
        is_small_A & (coefficients > 0) & (coefficients <= max_magnitude),
        is_small_b & (constants > 0) & (constants <= max_magnitude),
        is_small_c & (costs > 0) & (costs <= max_magnitude),
    )


def _compute_natural_scales(program: ConicProgram) -> tuple[Vector, Vector]:
    """Return the scale of each row and of the objective, then that of each variable and of the constant 1.

    A constant gives its row a scale, a row gives one to its variables, and those give one to their other rows. The
    objective then passes its median term on to the variables that are left. A scale is nan if no path reaches it.
    """
    row_count, column_count = program.A.shape
    lead_rows = program.lead_rows  # the rows of a cone share one scale
    cone_sum = sp.csr_array((np.ones(row_count), (lead_rows, np.arange(row_count))), shape=(row_count, row_count))
    by_rows = sp.csr_array(cone_sum @ program.slack.magnitudes)
    by_columns = map_entries(by_rows.T, np.reciprocal)
    constants = cone_sum @ np.where(np.abs(program.b) < INFINITE_BOUND, np.abs(program.b), 0.0)
    row_scales = np.where(constants > 0, constants, np.nan)
    variable_scales = np.full(column_count, np.nan)

    def propagate_scales(rows: Array) -> None:
        while rows.size:
            columns = _assign_neighbor_scales(by_rows[rows].indices, by_columns, row_scales, variable_scales, np.fmin)
            rows = _assign_neighbor_scales(by_columns[columns].indices, by_rows, variable_scales, row_scales, np.fmax)

    propagate_scales(np.flatnonzero(constants))
    costs, curvatures = np.abs(program.c), program.P.diagonal()
    terms = np.r_[costs * variable_scales + curvatures * variable_scales**2, abs(program.d)]
    objective_scale = float(np.median(terms[terms > 0])) if (terms > 0).any() else np.nan
    from_objective = np.fmin(objective_scale / costs, np.sqrt(objective_scale / curvatures))
    columns = np.flatnonzero(np.isnan(variable_scales) & np.isfinite(from_objective))
    variable_scales[columns] = from_objective[columns]
    propagate_scales(
        _assign_neighbor_scales(by_columns[columns].indices, by_rows, variable_scales, row_scales, np.fmax)
    )
    return np.r_[row_scales[lead_rows], objective_scale], np.r_[variable_scales, 1.0]


def _assign_neighbor_scales(
    neighbors: Array, factors: sp.csr_array, source_scales: Vector, scales: Vector, reduction: np.ufunc
) -> Array:
    """Set `scales[i]` to the `reduction` of `factors[i, j] source_scales[j]`, for each `i` in `neighbors` without one.

    Return the indices that received a scale.
    """
    indices = np.unique(neighbors[np.isnan(scales[neighbors])])
    if indices.size:
        block = factors[indices]
        scales[indices] = reduction.reduceat(block.data * source_scales[block.indices], block.indptr[:-1])
    return indices[~np.isnan(scales[indices])]


def _compute_group_maxima(values: Vector, groups: Array) -> Vector:
    """Return, for each row, the largest value in its group."""
    maxima = np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(maxima, groups, values)
    return maxima[groups]
