"""The rows of a program that the user did not write as constraints, but that hold only the user's variables."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array
from cvxcases.canonicalization.layout import Layout
from cvxcases.core.cones import Nonnegative, Semidefinite
from cvxcases.core.program import ConicProgram

DOMAIN = "domain"
LOWER, UPPER, MATRIX, OTHER = range(4)


class Attribute(NamedTuple):
    """The `rows` of a bound or a cone that `variable` was declared with, or of an atom's domain."""

    variable: cp.Variable
    kind: str
    rows: Array

    @property
    def label(self) -> str:
        return f"{self.variable.name()}: {self.kind}"


def list_attributes(
    program: ConicProgram, is_candidate: Array, columns: Layout, variables: list[cp.Variable]
) -> list[Attribute]:
    """Group the cones with `is_candidate` rows by their first variable and their kind. Constant cones are omitted."""
    A, attributes = program.A, []
    for cone in program.cones:
        rows = cone.rows[is_candidate[cone.rows[:, 0]]]
        entry_counts = program.row_entry_counts[rows]
        has_entries = entry_counts.any(axis=1)
        if not has_entries.any():
            continue
        rows, entry_counts = rows[has_entries], entry_counts[has_entries]
        first_entries = A.indptr[rows[np.arange(len(rows)), entry_counts.argmax(axis=1)]]
        variable_indices, _ = columns.locate_entries(A.indices[first_entries])
        is_bound = isinstance(cone, Nonnegative) & (entry_counts[:, 0] == 1)
        cone_kind = MATRIX if isinstance(cone, Semidefinite) else OTHER
        kinds = np.where(is_bound, np.where(A.data[first_entries] < 0, LOWER, UPPER), cone_kind)

        keys = (OTHER + 1) * variable_indices + kinds
        order = keys.argsort(kind="stable")
        unique_keys, starts = np.unique(keys[order], return_index=True)
        sorted_rows, ends = rows[order], [*starts[1:].tolist(), len(order)]
        for key, start, end in zip(unique_keys.tolist(), starts.tolist(), ends, strict=True):
            variable_index, kind = divmod(key, OTHER + 1)
            variable = variables[variable_index]
            attributes.append(Attribute(variable, _get_attribute_name(variable, kind), sorted_rows[start:end].ravel()))
    return attributes


def _get_attribute_name(variable: cp.Variable, kind: int) -> str:
    """Rows that `variable` was not declared with are the domain of some atom."""
    declared, has_bounds = variable.attributes, variable.bounds is not None
    if kind == UPPER and (has_bounds or declared["nonpos"] or declared["neg"]):
        return "upper bound"
    if kind == LOWER and (has_bounds or declared["nonneg"] or declared["pos"]):
        return "lower bound"
    if kind == MATRIX and (declared["PSD"] or declared["NSD"]):
        return "PSD" if declared["PSD"] else "NSD"
    return DOMAIN
