"""Elastic programs: extra variables relax the constraints, and the objective is their sum.

J. Chinneck, "Feasibility and infeasibility in optimization", 2008, chapter 6.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.canonicalization.internals import nodes
from cvxcases.core.cones import Nonnegative
from cvxcases.core.program import ConicProgram, DataErrorBounds


def compute_relaxation_direction(model: CanonicalProblem) -> Vector:
    """Return the change in each row that relaxes its cone by one of the user's units."""
    direction = np.zeros(len(model.constraint_index_by_row))
    for cone in model.program.cones:
        direction[cone.rows] = cone.interior_direction
    # The second row of an `RSOC` is twice its second argument.
    is_second_row = np.arange(direction.size) == model.program.lead_rows + 1
    is_doubled = is_second_row & model.mask_rows_where(lambda constraint: type(constraint) is nodes.RSOC)
    return np.where(is_doubled, 2 * direction, direction)


def build_elastic_program(program: ConicProgram, columns: sp.sparray, lower_bound: float) -> ConicProgram:
    """Return `min sum(e)` subject to `b - Ax + columns e` in the cones and `e >= lower_bound`, in `(x, e)`."""
    n, k = program.c.size, columns.shape[1]
    A = sp.hstack([program.A, -columns], format="csr")
    c = np.r_[np.zeros(n), np.ones(k)]
    A_error = sp.hstack([program.error_bounds.A, sp.csr_array(columns.shape)], format="csr")
    error_bounds = DataErrorBounds(A_error, program.error_bounds.b, np.zeros(n + k))
    elastic = replace(program, P=sp.csr_array((n + k, n + k)), c=c, d=0.0, A=A, written_error_bounds=error_bounds)
    if lower_bound == -np.inf:
        return elastic
    return elastic.append_rows(Nonnegative, -sp.eye_array(k, n + k, k=n, format="csr"), np.full(k, -lower_bound))


def build_relaxation_program(program: ConicProgram, direction: Vector) -> tuple[ConicProgram, Array]:
    """Return the elastic program in which each cone moves along `direction`, and an equation also moves against it.

    The second result is, for each elastic variable, the first row of its cone.
    """
    rows = np.flatnonzero(direction)
    lead_rows, column_by_row = np.unique(program.lead_rows[rows], return_inverse=True)
    columns = sp.csc_array((direction[rows], (rows, column_by_row)), shape=(len(direction), len(lead_rows)))
    is_equation = program.is_equation[lead_rows]
    elastic = build_elastic_program(program, sp.hstack([columns, -columns[:, is_equation]]), lower_bound=0.0)
    return elastic, np.r_[lead_rows, lead_rows[is_equation]]
