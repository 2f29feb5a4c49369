"""The entries of a problem's constraints, as sets of rows of its conic program."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvxcases._utils.linalg import Array, Vector
from cvxcases.canonicalization.canonical_problem import CanonicalProblem, Entry
from cvxcases.canonicalization.problems import list_labeled_constraints


class ConstraintRowIndex:
    """An entry is one equation, inequality or cone of a constraint, identified by the index of its first row.

    `entry_by_row` is -1 for an auxiliary row, which an atom added. Auxiliary rows form components that share no
    auxiliary column. A component applies while an entry that uses it does. One that no constraint uses belongs to the
    objective, and is an entry itself, which stands for the objective's domain.
    """

    def __init__(self, problem: cp.Problem, model: CanonicalProblem) -> None:
        self.model = model
        lead_rows = model.program.lead_rows
        labels = [*(label for _, label in list_labeled_constraints(problem)), "domain of the objective"]
        self._label_by_row = np.array(labels, object)[model.constraint_index_by_row]
        self.entry_by_row = np.where(model.constraint_index_by_row >= 0, lead_rows, -1)
        real_rows, imaginary_rows = model.complex_row_pairs
        self.entry_by_row[imaginary_rows] = real_rows
        for attribute in model.attributes:
            self._label_by_row[attribute.rows] = attribute.label
            self.entry_by_row[attribute.rows] = lead_rows[attribute.rows]
        self.is_auxiliary = self.entry_by_row < 0
        self._label_auxiliary_components()
        self.all_entries = np.unique(self.entry_by_row[self.entry_by_row >= 0])

    def _label_auxiliary_components(self) -> None:
        """Set `_component_by_row` and `_component_usage` (rows by components), and add the objective's entries."""
        program, is_auxiliary_column = self.model.program, self.model.columns.copies == 0
        row_count, lead_rows = len(program.b), program.lead_rows
        auxiliary_rows = np.flatnonzero(self.is_auxiliary)
        magnitudes = program.slack.magnitudes[:, is_auxiliary_column]
        row_to_cone = sp.csr_array(
            (np.ones(auxiliary_rows.size), (lead_rows[auxiliary_rows], auxiliary_rows)), shape=(row_count, row_count)
        )
        links = row_to_cone @ magnitudes
        count, components = connected_components(sp.block_array([[None, links], [links.T, None]]), directed=False)
        self._component_by_row = components[lead_rows]
        column_to_component = sp.eye_array(count, format="csr")[components[row_count:]]
        user_rows = sp.diags_array(np.where(self.is_auxiliary, 0.0, 1.0))
        self._component_usage = user_rows @ magnitudes @ column_to_component

        costs = (np.abs(program.c) + program.P.diagonal())[is_auxiliary_column]
        is_in_objective = (costs @ column_to_component > 0) | (self._component_usage.sum(axis=0) == 0)
        rows = auxiliary_rows[is_in_objective[self._component_by_row[auxiliary_rows]]]
        _, first, inverse = np.unique(self._component_by_row[rows], return_index=True, return_inverse=True)
        self.entry_by_row[rows] = rows[first][inverse]
        self._domain_entries = np.sort(rows[first])

    def get_entry_name(self, entry: int) -> Entry:
        if not self.is_auxiliary[entry]:
            return Entry(self._label_by_row[entry], self.model.locate_row(entry))
        index = int(np.searchsorted(self._domain_entries, entry))
        return Entry(self._label_by_row[entry], (index,) if self._domain_entries.size > 1 else ())

    def mask_rows(self, entries: Array) -> Array:
        """Return whether each row belongs to one of `entries`, or to a component that they use."""
        is_entry_row = np.isin(self.entry_by_row, entries)
        is_used_component = np.where(is_entry_row, 1.0, 0.0) @ self._component_usage > 0
        return is_entry_row | (self.is_auxiliary & is_used_component[self._component_by_row])

    def find_support(self, entries: Array, z: Vector) -> Array:
        """Return those of `entries` that the multipliers `z` involve, if only through the domain of an atom."""
        direct_support = np.intersect1d(entries, self.entry_by_row[z != 0])
        is_uncovered = np.zeros(self._component_usage.shape[1])
        is_uncovered[self._component_by_row[(z != 0) & ~self.mask_rows(direct_support)]] = 1.0
        domain_support = np.intersect1d(entries, self.entry_by_row[self._component_usage @ is_uncovered > 0])
        return np.union1d(direct_support, domain_support)

    def compute_weights(self, entries: Array, z: Vector) -> dict[int, float]:
        """Return each entry's largest multiplier, relative to the largest among `entries`."""
        weights = np.zeros(len(z) + 1)
        np.maximum.at(weights, self.entry_by_row, np.abs(z))
        return dict(zip(entries.tolist(), (weights[entries] / (weights[entries].max() or 1.0)).tolist(), strict=True))
