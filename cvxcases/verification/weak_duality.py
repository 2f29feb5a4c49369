"""Bounds and rays from weak duality, for `min x'Px / 2 + c'x + d` subject to `b - Ax` in `K`, with `P` semidefinite.

A feasible `x` gives an upper bound on the optimum. Any `x` and any `z` in the dual cone of `K` with `Px + A'z + c = 0`
give the lower bound `d - b'z - x'Px / 2`. Each equation must hold to within `ROUNDING_LEVEL` of its terms plus its data
error, so each result is exact for data that differs from the stored data by at most that amount. A lower bound or a ray
that could be an artifact of data error is rejected.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import TINY, Triplets, Vector
from cvxcases.core.program import AffineMap, ConicProgram
from cvxcases.core.rounding import (
    ROUNDING_LEVEL,
    DoubleDouble,
    Enclosure,
    bound_sum_error,
    compute_backward_error,
    two_sum,
)

MAX_OBJECTIVE_ERROR = 1e-10  # relative: an objective with a larger rounding bound is recomputed in extended precision
MAX_DATA_ERROR_EFFECT = 0.1  # relative to the objective's terms: a lower bound with a larger effect is rejected
MIN_PRUNED_ENTRY_COUNT = 20_000  # in a matrix with more entries, it is faster to remove the rows of weight zero first
MAGNITUDE_PASS_COUNT = 3  # a variable that this many passes do not connect to a constant has the typical magnitude 0


class PrimalPoint(NamedTuple):
    """A primal point `x`, and a slack `s` in `K` that approximates `b - Ax`."""

    x: DoubleDouble
    s: Vector


class DualPoint(NamedTuple):
    """`xz` is `x` followed by the multipliers. `z` approximates those multipliers, and is in the dual cone of `K`."""

    xz: DoubleDouble
    z: Vector


class Bound(NamedTuple):
    """A bound `value` that is exact for data within `backward_error` of the stored data.

    `perturbed_row` is the equation that uses the largest fraction of its data error, or None if rounding explains every
    residual. It indexes the slack for an upper bound, and the gradient of the Lagrangian for a lower bound.
    """

    value: float
    backward_error: float = 0.0
    perturbed_row: int | None = None
    residual: Vector | float = 0.0  # at least the magnitude of each equation's residual
    data_error_effects: Vector | float = 0.0  # for a lower bound, the result of `compute_data_error_effects`


NO_LOWER_BOUND = Bound(-math.inf)
NO_UPPER_BOUND = Bound(math.inf)


def enclose_objective(program: ConicProgram, x: DoubleDouble) -> Enclosure:
    """Return an enclosure of the objective of `program` at `x`."""
    return _enclose_quadratic(program, x, program.c, x, program.d)


def compute_upper_bound(program: ConicProgram, point: PrimalPoint, multipliers: Vector | float = 0.0) -> Bound:
    """Return the objective at `point` as an upper bound, or `NO_UPPER_BOUND` if `point` is not feasible.

    The bound is valid for any `multipliers`. The residuals, weighted by them, are added to it, which removes the
    first-order effect of the backward error.
    """
    residual = program.slack(point.x).add_enclosure(-point.s).magnitude
    backward_error, perturbed_row = _measure_backward_error(
        program, program.slack, program.bound_slack_error, point.x.value, residual
    )
    if backward_error == math.inf or not all(cone.contains(point.s[cone.rows]).all() for cone in program.cones):
        return NO_UPPER_BOUND
    value = enclose_objective(program, point.x).upper + (np.abs(multipliers) * residual).sum()
    return Bound(float(value), backward_error, perturbed_row, residual) if value < math.inf else NO_UPPER_BOUND


def compute_lower_bound(program: ConicProgram, point: DualPoint, feasible_x: Vector | None = None) -> Bound:
    """Return the dual objective at `point` as a lower bound. `feasible_x` is as in `compute_data_error_effects`.

    The result is `NO_LOWER_BOUND` if `point` is not dual feasible, or if data error could have produced the bound.
    """
    bound = _bound_dual_objective(program, point)
    if bound.value == -math.inf:
        return bound
    effects = compute_data_error_effects(program, point, feasible_x)
    if effects.sum() > MAX_DATA_ERROR_EFFECT:
        return NO_LOWER_BOUND
    return bound._replace(data_error_effects=effects)


def verify_infeasibility_ray(program: ConicProgram, ray: DualPoint) -> Bound | None:
    """Return the margin `-b'z` if `ray` proves that no `x` is feasible, and otherwise None.

    That requires `A'z = 0`, with `z` in the dual cone, and a margin that exceeds the rounding and the data error.
    """
    bound = _bound_dual_objective(program.without_objective, ray)
    if bound.value == -math.inf:
        return None
    rounding_error = ROUNDING_LEVEL * np.abs(ray.z) @ np.abs(program.b)
    return bound if bound.value > rounding_error + compute_weighted_row_errors(program, ray.z).sum() else None


def verify_unbounded_ray(program: ConicProgram, ray: PrimalPoint) -> Bound | None:
    """Return the slope `c'x` if `ray` is a recession direction along which the objective falls, and otherwise None.

    The slope must be negative by more than the rounding and the data error.
    """
    bound = compute_upper_bound(program.recession_program, ray)
    if bound.value == math.inf:
        return None
    x = np.abs(ray.x.value)
    multipliers = _estimate_magnitudes(program.entries.T, program.c, x)
    cost_errors = program.limit_data_error(program.error_bounds.c + multipliers @ program.error_bounds.A)
    slope_error = (ROUNDING_LEVEL * np.abs(program.c) + cost_errors) @ x
    slope = _enclose_dot_product(program.c, ray.x).upper
    return bound._replace(value=slope) if slope < -slope_error else None


def compute_weighted_row_errors(program: ConicProgram, z: Vector) -> Vector:
    """Return the data error of each row times `|z|`, at an `x` of the magnitude that the rows' constants imply."""
    z = np.abs(z)
    return z * program.bound_slack_error(_estimate_magnitudes(program.entries, program.b, z))


def compute_data_error_effects(program: ConicProgram, point: DualPoint, feasible_x: Vector | None) -> Vector:
    """Return the data error in each row of `A` times its multiplier in `point`, relative to the objective's terms.

    If rows are linearly dependent except for their data error, very large multipliers cancel and enforce that error as
    a constraint. The error in `b` is ignored, and `x` has its typical magnitude, so that a large offset does not count.
    An entry that is smaller but nonzero in `feasible_x`, a verified feasible point, has that magnitude instead.
    """
    z = np.abs(point.z)
    if not (program.data_error and program.error_bounds.A.data.any()):
        return 0 * z
    typical_x = _estimate_magnitudes(program.entries, program.b, z)
    max_x = np.maximum(typical_x, np.abs(point.xz.value[: program.c.size]))
    if feasible_x is not None:
        typical_x = np.where(feasible_x != 0, np.minimum(typical_x, np.abs(feasible_x)), typical_x)
    objective_terms = (np.abs(program.c) + program.curvature_magnitudes @ max_x) @ max_x
    return z * (program.error_bounds.A @ typical_x) / (objective_terms + TINY)


def _estimate_magnitudes(A: Triplets, constants: Vector, weights: Vector) -> Vector:
    """Return, for each column of `A`, the magnitude at which its variable balances the `constants` of its rows.

    The rows are averaged with `weights`. A column whose rows have no constant balances the terms of the columns that
    received a magnitude in an earlier pass.
    """
    column_count = A.shape[1]
    magnitudes = np.zeros(column_count)
    terms = np.abs(constants)
    if len(A.data) > MIN_PRUNED_ENTRY_COUNT and not weights.all():
        has_weight = weights > 0
        A = A.select_submatrix(has_weight, np.ones(column_count, bool))
        terms, weights = terms[has_weight], weights[has_weight]
    abs_A = A._replace(data=np.abs(A.data))
    is_in_weighted_row = np.bincount(A.col, weights.take(A.row), column_count) > 0
    for _ in range(MAGNITUDE_PASS_COUNT):
        weighted_terms = np.bincount(A.col, (weights * terms).take(A.row), column_count)
        weighted_coefficients = abs_A.T.times(np.where(terms > 0, weights, 0.0))
        magnitudes = np.where(magnitudes > 0, magnitudes, weighted_terms / (weighted_coefficients + TINY))
        if magnitudes[is_in_weighted_row].all():
            break
        terms = abs_A.times(magnitudes)
    return magnitudes


def _bound_dual_objective(program: ConicProgram, point: DualPoint) -> Bound:
    """Return the dual objective at `point` minus its residuals weighted by `|x|`, or `NO_LOWER_BOUND` if infeasible."""
    column_count = program.c.size
    high, low = point.xz
    x = DoubleDouble(high[:column_count], low[:column_count])
    z = DoubleDouble(high[column_count:], low[column_count:])
    # The exact `z` need not be in the dual cone. It is within this relative distance of `point.z`, which must be.
    rounded_z, rounding_error = two_sum(*z)
    cone_distance = compute_backward_error(np.abs(rounded_z - point.z) + np.abs(rounding_error), np.abs(point.z))
    residual = program.gradient(point.xz).magnitude
    backward_error, perturbed_row = _measure_backward_error(
        program, program.gradient, program.bound_gradient_error, point.xz.value, residual, cone_distance
    )
    is_in_dual_cone = all(cone.contains(cone.from_dual(point.z[cone.rows])).all() for cone in program.cones)
    if backward_error == math.inf or not is_in_dual_cone:
        return NO_LOWER_BOUND
    value = -(_enclose_quadratic(program, x, program.b, z, -program.d).upper + np.abs(x.value) @ residual)
    return Bound(float(value), backward_error, perturbed_row, residual) if math.isfinite(value) else NO_LOWER_BOUND


def _measure_backward_error(
    program: ConicProgram,
    equations: AffineMap,
    bound_data_error: Callable[[Vector], Vector],
    v: Vector,
    residual: Vector,
    prior_error: float = 0.0,
) -> tuple[float, int | None]:
    """Return `Bound.backward_error` and `Bound.perturbed_row` for the `residual` of `equations` at `v`.

    The error is infinite if a residual exceeds the rounding of its terms plus `bound_data_error(v)`. `prior_error` is a
    backward error that the caller has already incurred, and counts toward `ROUNDING_LEVEL`.
    """
    terms = equations.compute_terms(v)
    backward_error = compute_backward_error(residual, terms) + prior_error
    if backward_error <= ROUNDING_LEVEL:
        return backward_error, None
    if not (program.data_error and prior_error <= ROUNDING_LEVEL and np.isfinite(terms).all()):
        return math.inf, None
    allowed_excess = bound_data_error(v)
    excess = residual - (ROUNDING_LEVEL - prior_error) * terms
    if not (excess <= allowed_excess).all():
        return math.inf, None
    fractions = np.maximum(excess, 0.0) / (allowed_excess + TINY)
    return max(program.data_error * float(fractions.max()), ROUNDING_LEVEL), int(fractions.argmax())


def _enclose_dot_product(a: Vector, v: DoubleDouble, constant: float = 0.0) -> Enclosure:
    """Return an enclosure of `a'v + constant`, computed in extended precision."""
    row = sp.csr_array((a, np.arange(a.size), [0, a.size]))
    value, radius = AffineMap(row, np.array([constant]))(v)
    return Enclosure(value.item(), radius.item())


def _enclose_quadratic(
    program: ConicProgram, x: DoubleDouble, a: Vector, v: DoubleDouble, constant: float
) -> Enclosure:
    """Return an enclosure of `x'Px / 2 + a'v + constant`, computed in extended precision if its terms cancel."""
    P = program.P
    rounded_x, rounded_v = x.value, v.value
    value = a @ rounded_v + constant
    terms = np.abs(a) @ np.abs(rounded_v) + abs(constant)
    if P.nnz:
        value += rounded_x @ (P @ rounded_x) / 2
        terms += np.abs(rounded_x) @ (program.curvature_magnitudes @ np.abs(rounded_x)) / 2
    # Each product passes through the rounding of its factors, and then through at most both sums.
    radius = bound_sum_error(terms, 2 * rounded_x.size + rounded_v.size + 4)
    if radius <= MAX_OBJECTIVE_ERROR * abs(value):
        return Enclosure(value, radius)
    Px, Px_radius = AffineMap(P, 0 * rounded_x)(x)
    total = _enclose_dot_product(a, v, constant).add_enclosure(*_enclose_dot_product(Px / 2, x))
    return total.add_enclosure(0.0, Px_radius @ np.abs(rounded_x))
