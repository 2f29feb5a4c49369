"""Prove that an exactly feasible point exists near a point that is feasible to rounding.

A point with residuals of 1e-26 is feasible for nearby data, and that data can have another optimum: if the constraints
force `x = 0`, then `x = 1e-26` gives `x^(1/8) = 5e-4`. A bound that the opposite bound does not confirm therefore
needs a point that is feasible for the stored data.

Let `B d = -r` be the equations that have no slack, with `r` their residuals. If no eigenvalue of `B B'` is below
`t > 0`, they have a solution with `|d|_2 <= |r|_2 / sqrt(t)`. If every cone contains the box that this radius spans,
the corrected point is feasible. The proof fails where such equations are dependent, unless all of them hold exactly.

C. Jansson, "Rigorous lower and upper bounds in linear programming", SIAM Journal on Optimization 14, 2004.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector, compute_entry_rows, compute_gram, compute_squared_norms
from cvxcases.core.cones import Zero
from cvxcases.core.program import AffineMap, ConicProgram
from cvxcases.core.rounding import ROUNDING_LEVEL, DoubleDouble, Enclosure, bound_norm, gamma, round_up, two_product
from cvxcases.core.semidefinite import is_semidefinite
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint

MAX_FACTORED_ROW_COUNT = 2000  # more equations must have a diagonally dominant `B B'`, which needs no factorization
EIGENVALUE_CANDIDATES = (1e-4, 1e-8, 1e-12)  # the values of `t` that are tried, for rows of length about 1


class FeasibilityConditions(NamedTuple):
    """`rows(v)` must be zero where `is_equation`, and `contains_box(values, radius)` must hold for the other rows.

    `extents` is the scale of each row within its cone. It is zero for a row that has no slack.
    """

    rows: AffineMap
    is_equation: Array
    extents: Vector
    contains_box: Callable[[Vector, Vector], bool]


def bound_primal_correction(program: ConicProgram, point: PrimalPoint) -> float:
    """Return how much the objective can rise between `point` and an exactly feasible point; infinity if unproved."""

    def contains_box(s: Vector, radius: Vector) -> bool:
        return all(cone.contains_box(s[cone.rows], radius[cone.rows]).all() for cone in program.cones)

    extents = np.zeros(len(program.b))
    for cone in program.cones:
        extents[cone.rows] = cone.compute_extents(point.s[cone.rows])
    conditions = FeasibilityConditions(program.slack, program.is_equation, extents, contains_box)
    radius = _compute_correction_radius(conditions, point.x)
    if radius is None:
        return math.inf
    slope = np.abs(program.c) + program.curvature_magnitudes @ (np.abs(point.x.value) + radius)
    return float(round_up(slope @ radius, 2 * radius.size + 4))


def bound_dual_correction(program: ConicProgram, point: DualPoint) -> float:
    """Return how much the dual objective can fall between `point` and an exactly feasible one; infinity if unproved."""
    row_count, column_count = program.A.shape
    cones = [cone for cone in program.cones if not isinstance(cone, Zero)]

    # The rows are the gradient of the Lagrangian, followed by `z`.
    def contains_box(values: Vector, radius: Vector) -> bool:
        z, z_radius = values[column_count:], radius[column_count:]
        boxes = ((cone, cone.from_dual(z[cone.rows]), np.abs(cone.from_dual(z_radius[cone.rows]))) for cone in cones)
        return all(cone.contains_box(center, round_up(extent, 1)).all() for cone, center, extent in boxes)

    z_extents = np.full(row_count, np.inf)  # the multiplier of an equation is free
    for cone in cones:
        z_extents[cone.rows] = np.abs(cone.to_dual(cone.compute_extents(cone.from_dual(point.z[cone.rows]))))
    selection = sp.eye_array(row_count, column_count + row_count, k=column_count)
    rows = AffineMap(sp.vstack([program.gradient.G, selection], format="csr"), np.r_[program.c, np.zeros(row_count)])
    is_equation = np.arange(column_count + row_count) < column_count
    conditions = FeasibilityConditions(rows, is_equation, np.r_[np.zeros(column_count), z_extents], contains_box)
    radius = _compute_correction_radius(conditions, point.xz)
    if radius is None:
        return math.inf
    x_slope = program.curvature_magnitudes @ (np.abs(point.xz.value) + radius)[:column_count]
    return float(round_up(np.r_[x_slope, np.abs(program.b)] @ radius, 2 * radius.size + 4))


def _compute_correction_radius(conditions: FeasibilityConditions, v: DoubleDouble) -> Vector | None:
    """Return a radius for each entry of `v` within which an exactly feasible point lies, or None."""
    rows = conditions.rows
    terms = rows.compute_terms(v.value)
    values, errors = _enclose_rows(rows, v)
    is_zero = (values == 0) & (errors == 0)
    if is_zero[conditions.is_equation].all() and conditions.contains_box(values, errors):
        return np.zeros(len(v.high))

    is_tight = conditions.is_equation | (conditions.extents <= ROUNDING_LEVEL * terms)
    # A bound that holds exactly, or a row whose terms are all zero, stays exact if its variables are fixed.
    fixes_variables = is_tight & is_zero & ((np.diff(rows.G.indptr) == 1) | (terms == 0))
    is_free = fixes_variables.astype(float) @ rows.magnitudes == 0
    is_corrected = is_tight & (rows.magnitudes @ is_free.astype(float) > 0)
    if not is_zero[is_tight & ~is_corrected].all():
        return None

    # Each variable moves in proportion to the smallest change that would use up one of its rows.
    capacities = np.where(is_tight, terms, conditions.extents)
    weights = np.full(len(v.high), np.inf)
    np.fmin.at(weights, rows.magnitudes.indices, capacities[compute_entry_rows(rows.magnitudes)] / rows.magnitudes.data)
    weights = np.where(is_free & np.isfinite(weights), _round_to_power_of_two(weights), 0.0)
    B = sp.csr_array(rows.G[is_corrected] @ sp.diags_array(weights))
    length = _bound_solution_norm(B, (np.abs(values) + errors)[is_corrected])
    if length == math.inf:
        return None
    radius = length * weights
    row_radius = round_up(errors + rows.magnitudes @ radius, len(radius) + 1)
    is_inside = conditions.contains_box(np.where(is_tight, 0.0, values), np.where(is_tight, 0.0, row_radius))
    return radius if is_inside else None


def _enclose_rows(rows: AffineMap, v: DoubleDouble) -> Enclosure:
    """Return `rows(v)`, with a radius of zero where it is exactly zero."""
    values, errors = map(np.array, rows(v))
    for row in np.flatnonzero((np.abs(values) <= errors) & (errors > 0)).tolist():
        span = slice(*rows.G.indptr[row : row + 2])
        products = [two_product(rows.G.data[span], vector[rows.G.indices[span]]) for vector in (v.high, v.low)]
        values[row] = math.fsum([rows.h[row], *np.ravel(products)])  # the exact sum, rounded once
        errors[row] = 0.0
    # This covers that rounding, and the one in `contains_box`.
    return Enclosure(values, round_up(errors + gamma(2) * np.abs(values), 2))


def _bound_solution_norm(B: sp.csr_array, residuals: Vector) -> float:
    """Return at least the norm of the shortest solution of `B d = r` for any `|r| <= residuals`, or infinity."""
    if not residuals.any():
        return 0.0
    lengths = _round_to_power_of_two(np.sqrt(compute_squared_norms(B, axis=1)))
    eigenvalue = _bound_smallest_eigenvalue(sp.csr_array(sp.diags_array(1 / lengths) @ B))
    if not eigenvalue > 0:
        return math.inf
    return float(round_up(bound_norm(residuals / lengths) / math.sqrt(eigenvalue), 4))


def _bound_smallest_eigenvalue(B: sp.csr_array) -> float:
    """Return at most the smallest eigenvalue of `B B'`, where no row of `B` is longer than 1."""
    row_count, column_count = B.shape
    row_sums = round_up(abs(B) @ (np.ones(row_count) @ abs(B)), row_count + column_count)
    diagonal = compute_squared_norms(B, axis=1) * (1 - gamma(column_count + 4))
    gershgorin_bound = float((2 * diagonal - row_sums).min())
    if gershgorin_bound >= EIGENVALUE_CANDIDATES[-1] or row_count > MAX_FACTORED_ROW_COUNT:
        return gershgorin_bound
    # Each entry of the product is within this error, and so each eigenvalue is within `row_count` times it.
    entry_error = gamma(int(np.diff(B.indptr).max()) + 4)
    product = compute_gram(sp.csr_array(B.T))
    for eigenvalue in EIGENVALUE_CANDIDATES:
        shifted = product - (eigenvalue + row_count * entry_error) * np.eye(row_count)
        if shifted.diagonal().min() > 0 and is_semidefinite(shifted):
            return eigenvalue
    return 0.0


def _round_to_power_of_two(values: Vector) -> Vector:
    """Round up, so that scaling by the result is exact."""
    return np.ldexp(1.0, np.frexp(values)[1])
