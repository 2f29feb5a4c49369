"""Slater's condition: some feasible point satisfies every non-affine inequality strictly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import ROUNDING_LEVEL
from cvxcases.duality.mappings import ByObject
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.elastic import build_elastic_program, compute_relaxation_direction
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.solving.record import get_problem_solver
from cvxcases.verification.bounds import VerifiedBounds
from cvxcases.verification.tolerance import DEFAULT_TOL

# The point of maximum margin may be on the boundary of an atom's domain, so it is averaged with an interior point.
INTERIOR_POINT_WEIGHT = 1e-7
# Relative to the terms of each row. With 1, the cone of a constant row would have no interior.
MAX_INTERIOR_MARGIN = 0.1


@dataclass(frozen=True)
class Slater:
    """The result of `slater`. Its truth value is `holds`.

    Attributes
    ----------
    holds : bool
        Whether Slater's condition holds.
    margin : float
        The slack that every non-affine inequality has at `point`, in that inequality's units. It is infinite if there
        are no such inequalities, and not positive if the condition fails.
    point : mapping or None
        A strictly feasible point, indexed by variable or name. It is None unless the condition holds.
    """

    holds: bool
    margin: float
    point: Mapping[cp.Variable | str, Array] | None

    def __bool__(self) -> bool:
        return self.holds


def slater(problem: cp.Problem) -> Slater:
    """Search for a strictly feasible point, which guarantees strong duality and the existence of multipliers.

    The point must also be in the interior of the domain of every atom.

    Parameters
    ----------
    problem : cvxpy.Problem
        A continuous convex problem. It need not be solved, and is not modified.

    Returns
    -------
    Slater
        Its `holds` is true only if a point is verified to be strictly feasible by more than the rounding error.

    Raises
    ------
    ValueError
        If `problem` is not convex and continuous.

    Examples
    --------
    >>> x = cp.Variable(2)
    >>> slater(cp.Problem(cp.Minimize(0), [cp.norm(x) <= 1, x[0] >= 1])).holds
    False
    """
    with enter_solve_context(problem):
        problem_solver = get_problem_solver(problem)
        model, program = problem_solver.model, problem_solver.select_feasibility_program()
        is_strict = np.isin(model.constraint_index_by_row, model.nonaffine_constraints) | program.is_curved
        direction = np.where(is_strict, compute_relaxation_direction(model), 0.0)
        # The margin is measured in the user's constraints and variable attributes, and not in auxiliary rows.
        is_user_row = model.constraint_index_by_row >= 0
        is_user_row[[row for variable in model.variables for row in model.get_attribute_rows(variable)]] = True
        margin, max_margin_point = _maximize_margin(program, np.where(is_user_row, direction, 0.0))
        point = _find_interior_point(program, direction) if margin > 0 else None
    if point is None:
        return Slater(False, min(margin, 0.0), None)
    if max_margin_point is not None:
        point = (1 - INTERIOR_POINT_WEIGHT) * max_margin_point[: program.c.size] + INTERIOR_POINT_WEIGHT * point
        margin = (1 - INTERIOR_POINT_WEIGHT) * margin
    values = model.unpack_values(point).items()
    return Slater(True, margin, ByObject((variable, variable.name(), value) for variable, value in values))


def _build_margin_solver(program: ConicProgram, direction: Vector, max_margin: float) -> FallbackSolver:
    """Return a solver whose optimal value is minus the largest margin along `direction`, capped at `max_margin`."""
    return FallbackSolver(build_elastic_program(program, sp.csc_array(direction[:, None]), lower_bound=-max_margin))


def _maximize_margin(program: ConicProgram, direction: Vector) -> tuple[float, Vector | None]:
    """Return the largest margin along `direction`, or 1 if it is unbounded, and a point that attains it."""
    if not direction.any():
        return math.inf, None

    def has_converged(bounds: VerifiedBounds) -> bool:
        return bounds.width <= DEFAULT_TOL * abs(bounds.lower.value) < math.inf

    bounds = _build_margin_solver(program, direction, math.inf).solve_until(has_converged, DEFAULT_TOL)
    if not (bounds.dual or bounds.is_infeasible):
        bounds = _build_margin_solver(program, direction, 1.0).solve_until(has_converged, DEFAULT_TOL)
    return -bounds.upper.value, bounds.primal.x.value if bounds.primal else None


def _find_interior_point(program: ConicProgram, direction: Vector) -> Vector | None:
    """Return a feasible point whose margin exceeds the rounding and data errors of the rows where `direction != 0`.

    Return None if no such point is found.
    """
    column_count, is_strict = program.c.size, direction != 0
    row_scales = program.slack.compute_terms(np.ones(column_count))
    row_scales = np.where(row_scales > 0, row_scales, 1.0)

    def has_interior_point(bounds: VerifiedBounds) -> bool:
        if not bounds.primal:
            return False
        x = bounds.primal.x.value[:column_count]
        slack_errors = 10 * ROUNDING_LEVEL * program.slack.compute_terms(x) + program.bound_slack_error(x)
        return -bounds.upper.value > (slack_errors / row_scales)[is_strict].max(initial=0.0)

    direction = np.where(is_strict, program.shift_into_cones(direction * row_scales, margin=0.5), 0.0)
    solver = _build_margin_solver(program, direction, MAX_INTERIOR_MARGIN)
    bounds = solver.solve_until(lambda bounds: has_interior_point(bounds) or bounds.lower.value >= 0, DEFAULT_TOL)
    return bounds.primal.x.value[:column_count] if bounds.primal and has_interior_point(bounds) else None
