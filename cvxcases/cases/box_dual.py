"""The interior-point method on the form that the SVM, the classifier and the dual-norm problem share:

    minimise  sum_i max(low_i r_i, high_i r_i) + penalty(w),   r = c - Z w.

Its dual variable `a` lies in the box `low <= a <= high`, so a Newton step needs only the features-by-features normal
equations. It is poor when that matrix is large, and gains nothing from a nearby answer. The steps, and
their papers, are in `solving/interior_point.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import Array, Matrix, build_weighted_gram, compute_squared_norms, factor_cholesky
from cvxcases.solvers.interior_point.cone_variables import (
    ConeVariables,
    Orthant,
    SecondOrder,
    take_predictor_corrector_step,
)

# Relative gaps: where a vertex is first tried, where a problem with a cone stops, and where rounding takes over.
NEAR, CLOSE, FLOOR = 1e-8, 1e-11, 1e-14
THETA_DAMPING = 1e-9  # caps theta: more keeps the Newton matrix better conditioned, but slows the last steps
FIRST_GAP = 3.0  # times the starting loss: starting too near the boundary costs far more steps than starting too far
VERTEX_TOLERANCE = 1e-11  # on each r, relative to the largest c
VERTEX_REFINEMENTS = 3
MAX_ITERATIONS = 150
# With no penalty, this much of a typical inactive row is added to the diagonal. It fades with the gap. More steadies
# the columns that few rows pin down, but slows their steps.
REGULARISATION = 1e-2
STATIONARY = 1e-13  # a gradient this small relative to its terms is rounding
SIDES = np.array([[1.0], [-1.0]])

Solve = Callable[[Array, Array], tuple[Array, Array]]


class PrimalDual(NamedTuple):
    """A primal point `w`, and the dual point `a`."""

    w: Array
    a: Array
    iterations: int


@dataclass
class FeatureSystem:
    """`r = c - Z w` with the penalty `linear.w + sum ridge w^2 / 2`."""

    Z: Matrix
    c: Array
    ridge: Array
    linear: Array | float = 0.0

    def __post_init__(self) -> None:
        self.transposed, self.gram = self.Z.T, build_weighted_gram(self.Z)
        self.mean_squares = compute_squared_norms(self.Z, axis=0) / len(self.c)
        self.mean_squares[self.mean_squares == 0] = 1.0

    def residuals(self, w: Array, a: Array) -> tuple[Array, Array, float]:
        """`r`, the gradient `e` of the Lagrangian in `w`, and the penalty."""
        shrink = self.ridge * w
        penalty = float(w @ (self.linear + shrink / 2))
        return self.c - self.Z @ w, self.linear + shrink - self.transposed @ a, penalty

    def factor(self, theta: Array, curvature: Array | None) -> Solve:
        """A function from `(h, e)` to the step `(dw, da)` that cancels `e` and has `da = theta (h + dr)`."""
        matrix = self.gram(theta)
        diagonal = np.einsum("ii->i", matrix)
        if curvature is not None:
            matrix += curvature
        elif self.ridge.any():
            diagonal += self.ridge
        else:
            diagonal += self.mean_squares * (REGULARISATION / np.mean(1 / theta))
        inverse = factor_cholesky(matrix)

        def solve(h: Array, e: Array) -> tuple[Array, Array]:
            dw = inverse(self.transposed @ (theta * h) - e)
            return dw, theta * (h - self.Z @ dw)

        return solve

    def is_stationary(self, e: Array, a: Array) -> bool:
        return bool((np.abs(e) <= STATIONARY * np.sqrt(self.mean_squares) * a.sum()).all())


class Box(Orthant):
    """The slacks `s = (a - low, high - a)`, and their multipliers `z`, the negative and positive parts of `r`."""

    def __init__(self, r: Array, low: Array, high: Array, mu: float) -> None:
        # The point on the central path for this r: s z = mu and z[1] - z[0] = r.
        least = mu / (high - low)
        smaller = least + 2 * least**2 / (np.sqrt(r**2 + 4 * least**2) + np.abs(r))
        z = smaller + np.maximum(SIDES * -r, 0.0)
        super().__init__(mu / z, z)
        self.low, self.high, self.a = low, high, low + self.s[0]

    def snapped(self) -> Array:
        """`a`, put on the bounds that it is heading for."""
        is_bound = self.is_vanishing().any(axis=0)
        return np.where(is_bound, np.where(self.s[0] < self.s[1], self.low, self.high), self.a)

    def theta(self, size: float) -> Array:
        """It is capped, so that rounding in the free rows cannot swamp the rest of the Newton matrix."""
        ratio = self.prepare()
        return 1 / (ratio[0] + ratio[1] + THETA_DAMPING * size / np.abs(self.a).max())

    def move(self, step: float) -> None:
        self.a = self.a + step * self.ds[0]
        super().move(step)


def solve_box_dual(
    system: FeatureSystem, w: Array, low: Array, high: Array, *, in_cone: bool = False
) -> tuple[PrimalDual, Array]:
    """Follow the central path from `w` to the optimum, which is an exact vertex whenever one can be found.

    If `in_cone`, `w` must stay in the second-order cone, whose multiplier is the second result.
    """
    r, _, penalty = system.residuals(w, (low + high) / 2)
    start = FIRST_GAP * float(np.mean((high - low) * np.abs(r))) or float(np.mean(high - low))
    box = Box(r, low, high, max(start, penalty) if in_cone else start)
    cone = SecondOrder.from_central_path(w.copy(), box.gap() / box.degree) if in_cone else None
    pairs: list[ConeVariables] = [box, cone] if cone else [box]
    size, dw = float(np.abs(system.c).max()), w

    def direction(mu: float | None, share: float) -> float:
        nonlocal dw
        corrector = box.corrector(mu)
        h = r if corrector is None else r + corrector[0] - corrector[1]
        # Infeasibility falls no faster than the gap, which keeps w bounded where the optimal set is not.
        dw, da = solve(h, share * (e - cone.z) - cone.right_side(mu) if cone else share * e)
        return max(box.complete(SIDES * da), cone.complete(dw) if cone else 0.0)

    table = IterationTable("Interior-point method", "objective", "gap")
    for iteration in range(1, MAX_ITERATIONS):
        if not has_time_remaining():
            break
        r, e, penalty = system.residuals(w, box.a)
        value = abs(float(np.maximum(low * r, high * r).sum()) + penalty)
        if value == 0:  # nothing is lower, and a = 0 proves it
            return PrimalDual(w, np.zeros_like(r), iteration), cone.z if cone else 0 * w
        solve = system.factor(box.theta(size), cone.curvature() if cone else None)
        if not (step := take_predictor_corrector_step(pairs, direction)):
            break
        w, gap = w + step * dw, sum(pair.gap() for pair in pairs)
        table.add_row(iteration, value, gap)
        if gap <= NEAR * value and not cone and (vertex := _vertex(system, solve, w, box)):
            return PrimalDual(*vertex, iteration), 0 * w
        if gap <= (CLOSE if cone else FLOOR) * value:
            break
    return PrimalDual(w, box.a, iteration), cone.z if cone else 0 * w


def _vertex(system: FeatureSystem, solve: Solve, w: Array, box: Box) -> tuple[Array, Array] | None:
    """Put `a` on the bounds that it is heading for, and solve `r = 0` on the rest with the last factorisation."""
    a = box.snapped()
    is_free = (a > box.low) & (a < box.high)
    for _ in range(VERTEX_REFINEMENTS):
        r, e, _ = system.residuals(w, a)
        dw, da = solve(np.where(is_free, r, 0.0), e)
        w, a = w + dw, np.clip(np.where(is_free, a + da, a), box.low, box.high)
    r, e, _ = system.residuals(w, a)
    violation = np.maximum(np.where(a < box.high, r, 0.0), np.where(a > box.low, -r, 0.0)).max()
    return (w, a) if violation <= VERTEX_TOLERANCE * np.abs(system.c).max() and system.is_stationary(e, a) else None
