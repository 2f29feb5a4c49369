"""Decide whether a constraint binds, where both its slack and its multiplier are small.

An interior-point method leaves `s z = mu`, so a row that is almost active gets a slack and a multiplier of about
`sqrt(mu)`, whichever of them should be zero. Without that row, or with it as an equation, the program is strictly
complementary, and its solution is accurate. An active-set iteration over the weakly active rows finds which applies.
A curved cone cannot become an equation, so its multiplier stays unknown if the solution without it violates it.

J. Nocedal and S. J. Wright, "Numerical Optimization", 2006, on strict complementarity and active-set methods.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvxcases._utils.linalg import TINY, Array, Vector
from cvxcases.core.cones import Nonnegative, Zero
from cvxcases.core.program import ConicProgram
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.verification.residuals import compute_row_maxima
from cvxcases.verification.tolerance import DEFAULT_TOL

# These are relative: a slack to the size of its row, and a multiplier to the terms of the gradient that it is in.
RELATIVE_ZERO_TOL = 1e-9  # a smaller slack or multiplier is zero, at the accuracy of a centered solution
WEAK_ACTIVITY_TOL = 1e-3  # a larger slack shows that the multiplier is zero, and conversely
SEPARATION_RATIO = 1e4  # if one of the two is this many times the other, the smaller is zero
MAX_ITERATION_COUNT = 5
BISECTION_COUNT = 40


class RowScales(NamedTuple):
    """The magnitude of each row, and the magnitude of the terms of each entry of the Lagrangian's gradient."""

    row_sizes: Vector
    gradient_terms: Vector


class ResolvedSolution(NamedTuple):
    """`is_unknown` marks the rows whose multiplier could not be distinguished from zero."""

    x: Vector
    z: Vector
    is_unknown: Array


def resolve_weakly_active_rows(program: ConicProgram, x: Vector, z: Vector, scales: RowScales) -> ResolvedSolution:
    """Return a solution in which each weakly active row has a slack or a multiplier of zero, or is marked unknown."""
    is_weak = _find_weakly_active_rows(program, x, z, scales)
    best = ResolvedSolution(x, z, is_weak)
    # In `norm(x) <= t <= r`, the row and the cone share one slack. With the row as an equation, the cone has all of it.
    for is_fixed in (np.zeros_like(is_weak), is_weak & ~program.is_curved):
        if best.is_unknown.any():
            resolved = _iterate_active_set(program, is_weak, is_fixed, scales) or best
            best = min(best, resolved, key=lambda solution: np.count_nonzero(solution.is_unknown))
    return best


def _iterate_active_set(
    program: ConicProgram, is_weak: Array, is_fixed: Array, scales: RowScales
) -> ResolvedSolution | None:
    """Return the solution that an active-set iteration converges to, or None if it fails.

    It starts with the `is_fixed` rows as equations, and without the other `is_weak` rows.
    """
    is_removed, is_unknown = is_weak & ~is_fixed, np.zeros_like(is_weak)
    for _ in range(MAX_ITERATION_COUNT):
        solution = _solve_with_active_set(program, is_removed, is_fixed)
        if solution is None:
            break
        new_x, new_z = solution
        is_violated = is_removed & (_compute_relative_slacks(program, new_x, scales) < -RELATIVE_ZERO_TOL)
        has_multiplier = compute_relative_multipliers(program, new_z, scales) > RELATIVE_ZERO_TOL
        is_released = is_fixed & (new_z < 0) & has_multiplier
        if not (is_violated.any() or is_released.any()):
            # If a cone was restored, the other weakly active rows can be as inaccurate as before.
            is_unknown = is_weak & ~is_removed if is_unknown.any() else is_unknown
            return ResolvedSolution(new_x, np.where(is_fixed, np.maximum(new_z, 0.0), new_z), is_unknown)
        is_unknown |= is_violated & program.is_curved
        is_fixed = (is_fixed & ~is_released) | (is_violated & ~program.is_curved)
        is_removed = (is_removed & ~is_violated) | is_released
    return None


def compute_relative_multipliers(program: ConicProgram, z: Vector, scales: RowScales) -> Vector:
    """Return, for each row, its multiplier's largest fraction of the terms of an entry of the gradient."""
    return np.abs(z) * compute_row_maxima(program.slack.magnitudes, 1 / (scales.gradient_terms + TINY))


def _find_weakly_active_rows(program: ConicProgram, x: Vector, z: Vector, scales: RowScales) -> Array:
    """Return a mask of the inequality rows whose slack and multiplier are both small, and of similar magnitude."""
    slacks = np.maximum(_compute_relative_slacks(program, x, scales), 0.0)
    multipliers = compute_relative_multipliers(program, z, scales)
    for cone in program.cones:
        multipliers[cone.rows] = multipliers[cone.rows].max(axis=1, keepdims=True)
    larger, smaller = np.maximum(slacks, multipliers), np.minimum(slacks, multipliers)
    is_small = (larger > RELATIVE_ZERO_TOL) & (larger < WEAK_ACTIVITY_TOL)
    return ~program.is_equation & is_small & (SEPARATION_RATIO * smaller > larger)


def _compute_relative_slacks(program: ConicProgram, x: Vector, scales: RowScales) -> Vector:
    """Return each row's relative slack. For a curved cone it is the signed distance to the boundary, within 1."""
    s = program.b - program.A @ x
    slacks = s / scales.row_sizes
    for cone in program.cones:
        if cone.is_curved:
            inward = scales.row_sizes[cone.rows] * cone.interior_direction
            distances = cone.compute_max_step(
                s[cone.rows] + inward, -inward, np.full(len(inward), 2.0), BISECTION_COUNT
            )
            slacks[cone.rows] = distances - 1
    return slacks


def _solve_with_active_set(program: ConicProgram, is_removed: Array, is_fixed: Array) -> tuple[Vector, Vector] | None:
    """Return `x` and `z` without the `is_removed` rows and with the `is_fixed` rows as equations, or None."""
    is_equation = program.is_equation | is_fixed
    linear_cones = [
        Zero(np.flatnonzero(is_equation)[:, None]),
        Nonnegative(np.flatnonzero(~(is_equation | program.is_curved))[:, None]),
    ]
    cones = [*(cone for cone in linear_cones if cone.rows.size), *(cone for cone in program.cones if cone.is_curved)]
    reduced_program = replace(program, cones=tuple(cones)).select_rows(~is_removed)
    solver = FallbackSolver(reduced_program, max_transform_count=2)
    bounds = solver.solve_until(lambda bounds: _is_gap_closed(bounds.interval), DEFAULT_TOL)
    if not _is_gap_closed(bounds.interval):
        return None
    x, _, kept_z = bounds.get_solution()
    z = np.zeros(len(program.b))
    z[~is_removed] = kept_z
    return x, z


def _is_gap_closed(interval: tuple[float, float]) -> bool:
    """Return whether `interval` is narrower than `DEFAULT_TOL`, which is relative unless the interval contains 0."""
    lower, upper = interval
    return upper - lower <= DEFAULT_TOL * (1.0 if lower <= 0 <= upper else abs(upper)) < math.inf
