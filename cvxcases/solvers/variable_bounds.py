"""Passing single-variable inequalities to a solver as variable bounds, which can halve its time."""

from collections.abc import Callable

import numpy as np

from cvxcases._utils.linalg import Vector
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram

VariableBounds = tuple[Vector, ...]  # `(lower, upper)`, or empty for no bounds


def solve_with_variable_bounds(
    program: ConicProgram, solve_program: Callable[[ConicProgram, VariableBounds], Iterate]
) -> Iterate:
    """Call `solve_program` with each single-entry inequality as a variable bound. Return an iterate of `program`.

    The multipliers of those rows are recovered from the gradient of the Lagrangian. If the bounds are inconsistent,
    they are passed as rows. `program` must have only linear constraints.
    """
    A = program.A
    is_bound = (program.row_entry_counts == 1) & ~program.is_equation
    bound_rows = np.flatnonzero(is_bound)
    columns = A.indices[A.indptr[bound_rows]]
    coefficients = A.data[A.indptr[bound_rows]]
    bound_values = program.b[bound_rows] / coefficients
    lower, upper = np.outer([-np.inf, np.inf], np.ones(program.c.size))
    np.maximum.at(lower, columns[coefficients < 0], bound_values[coefficients < 0])
    np.minimum.at(upper, columns[coefficients > 0], bound_values[coefficients > 0])
    if not bound_rows.size or (lower > upper).any():
        return solve_program(program, ())

    iterate = solve_program(program.select_rows(~is_bound), (lower, upper))
    is_infeasible = iterate.status is SolverStatus.INFEASIBLE
    x = iterate.x.high
    z = np.zeros(len(program.b))
    z[~is_bound] = iterate.z
    c = 0.0 if is_infeasible else program.c  # a Farkas ray does not involve the objective
    gradient = program.gradient.G @ np.concatenate([x, z]) + c
    is_tightest = bound_values == np.where(coefficients < 0, lower[columns], upper[columns])
    multipliers = np.where(is_tightest, np.maximum(-gradient[columns] / coefficients, 0.0), 0.0)
    # Duplicate bounds on one variable divide its gradient equally.
    duplicate_counts = np.maximum(np.bincount(columns[multipliers > 0], minlength=x.size), 1)
    z[bound_rows] = multipliers / duplicate_counts[columns]
    s = np.where(program.is_equation | is_infeasible, 0.0, program.b - A @ x)
    return iterate._replace(s=s, z=z)
