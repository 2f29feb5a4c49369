"""The verified bounds and rays of one conic program. Solvers propose points, and only those that pass are kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from cvxcases._utils.linalg import Vector, make_read_only
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble, round_down, round_up
from cvxcases.verification import weak_duality
from cvxcases.verification.exact_feasibility import bound_dual_correction, bound_primal_correction
from cvxcases.verification.weak_duality import NO_LOWER_BOUND, NO_UPPER_BOUND, Bound, DualPoint, PrimalPoint

DATA_ERROR_PENALTY = 1e-9  # between bounds this close, the one that needs no data error is preferred

Point = TypeVar("Point", PrimalPoint, DualPoint)


@dataclass
class VerifiedPoint(Generic[Point]):
    """A point that is feasible to rounding or to data error, with the bound that it gives.

    `correction` is how much that bound changes at an exactly feasible point. It is None until it has been computed.
    """

    point: Point
    bound: Bound
    correction: float | None = None


class VerifiedBounds:
    """The results of verifying points of `program`.

    The `update_` methods are the only way to change a result. Each returns what its point proves, or None.
    """

    def __init__(self, program: ConicProgram) -> None:
        self._program = program
        self._primal_points: list[VerifiedPoint[PrimalPoint]] = []
        self._dual_points: list[VerifiedPoint[DualPoint]] = []
        self._primal: PrimalPoint | None = None
        self._dual: DualPoint | None = None
        self._upper, self._lower = NO_UPPER_BOUND, NO_LOWER_BOUND
        self._complementary_pair: tuple[PrimalPoint, DualPoint] | None = None
        self._infeasibility_ray: DualPoint | None = None
        self._unbounded_ray: PrimalPoint | None = None
        self._ray_margin = Bound(0.0)
        self._estimate = Iterate.from_zeros(program)
        self._update_count = 0
        if not program.c.any():  # `x = 0` and `z = 0` are dual feasible
            xz = np.zeros(sum(program.A.shape))
            origin = _freeze_point(DualPoint(DoubleDouble(xz, xz), np.zeros(len(program.b))))
            self._dual_points.append(VerifiedPoint(origin, Bound(program.d), correction=0.0))
            self._select_points()

    @property
    def program(self) -> ConicProgram:
        return self._program

    @property
    def update_count(self) -> int:
        """A counter that is incremented whenever a result may have changed."""
        return self._update_count

    @property
    def upper(self) -> Bound:
        return self._upper

    @property
    def lower(self) -> Bound:
        return self._lower

    @property
    def primal(self) -> PrimalPoint | None:
        """The point that gives `upper`."""
        return self._primal

    @property
    def dual(self) -> DualPoint | None:
        """The point that gives `lower`."""
        return self._dual

    @property
    def infeasibility_ray(self) -> DualPoint | None:
        return self._infeasibility_ray

    @property
    def unbounded_ray(self) -> PrimalPoint | None:
        return self._unbounded_ray

    @property
    def ray_margin(self) -> Bound:
        """The value of the strict inequality that the last accepted ray proves."""
        return self._ray_margin

    @property
    def has_complementary_pair(self) -> bool:
        return self._complementary_pair is not None

    @property
    def backward_error(self) -> float:
        return max(self._lower.backward_error, self._upper.backward_error, self._ray_margin.backward_error)

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds in ascending order. They cross only if the optimum depends on the residuals that they allow."""
        lower, upper = sorted((self._lower.value, self._upper.value))
        return lower, upper

    @property
    def width(self) -> float:
        return abs(self._upper.value - self._lower.value)

    @property
    def is_infeasible(self) -> bool:
        return self._infeasibility_ray is not None and self._primal is None

    @property
    def is_unbounded(self) -> bool:
        return self._unbounded_ray is not None and self._primal is not None and self._dual is None

    @property
    def has_no_optimum(self) -> bool:
        return self.is_infeasible or self.is_unbounded

    def update_upper_bound(self, point: PrimalPoint, multipliers: Vector | float = 0.0) -> Bound | None:
        """The residuals, weighted by the multipliers `multipliers`, are added to the bound. Any weights are valid."""
        bound = weak_duality.compute_upper_bound(self._program, point, multipliers)
        if bound.value == math.inf or self._is_contradicted_by_ray(bound):
            return None
        if bound.perturbed_row is not None:  # `_select_points` weights such residuals by the verified multipliers
            bound = weak_duality.compute_upper_bound(self._program, point)
        self._primal_points.append(VerifiedPoint(_freeze_point(point), bound))
        self._select_points()
        return bound

    def update_lower_bound(self, point: DualPoint) -> Bound | None:
        bound = weak_duality.compute_lower_bound(self._program, point, self._primal.x.value if self._primal else None)
        if bound.value == -math.inf:
            return None
        self._dual_points.append(VerifiedPoint(_freeze_point(point), bound))
        self._select_points()
        return bound

    def update_complementary_pair(self, primal: PrimalPoint, dual: DualPoint) -> bool:
        """Verify a pair in which each row has a zero slack or a zero multiplier. `get_solution` prefers it."""
        if (np.where(self._program.is_equation, 0.0, primal.s) * dual.z).any():
            return False
        if not (self.update_upper_bound(primal, dual.z) and self.update_lower_bound(dual)):
            return False
        self._complementary_pair = self._primal_points[-1].point, self._dual_points[-1].point
        return True

    def update_infeasibility_ray(self, ray: DualPoint) -> Bound | None:
        if margin := weak_duality.verify_infeasibility_ray(self._program, ray):
            self._infeasibility_ray, self._ray_margin = _freeze_point(ray), margin
            self._primal_points = [
                primal for primal in self._primal_points if not self._is_contradicted_by_ray(primal.bound)
            ]
            self._complementary_pair = None
            self._select_points()
        return margin

    def update_unbounded_ray(self, ray: PrimalPoint) -> Bound | None:
        if margin := weak_duality.verify_unbounded_ray(self._program, ray):
            self._unbounded_ray, self._ray_margin = _freeze_point(ray), margin
            self._update_count += 1
        return margin

    def update_estimate(self, iterate: Iterate) -> None:
        """Record an unverified iterate. `get_solution` uses it only in place of a missing verified point."""
        self._estimate = Iterate.from_zeros(self._program) if iterate.is_ray else iterate
        self._update_count += 1

    def get_solution(self) -> tuple[Vector, DoubleDouble, Vector]:
        """Return the primal `x`, then the dual point's own `x` and its `z`."""
        primal, dual = self._complementary_pair or (self._primal, self._dual)
        x = primal.x.value if primal else self._estimate.x.high
        if not dual:
            return x, self._estimate.x, self._estimate.z
        return x, DoubleDouble(dual.xz.high[: x.size], dual.xz.low[: x.size]), dual.z

    def list_verified_multipliers(self) -> list[tuple[Vector, float]]:
        """Return the `z` of each verified dual point, and how far its bound is below `lower`."""
        return [(dual.point.z, max(self._lower.value - dual.bound.value, 0.0)) for dual in self._dual_points]

    def compute_exact_interval(self) -> tuple[float, float]:
        """Return the best bounds whose points have an exactly feasible point nearby. Either may be infinite."""
        lower = -self._compute_exact_bound(self._dual_points, bound_dual_correction, sign=-1.0)
        upper = self._compute_exact_bound(self._primal_points, bound_primal_correction, sign=1.0)
        if self._upper.perturbed_row is not None:  # the lower bound must hold for the perturbed data too
            lower = min(lower, self._lower.value)
        return float(round_down(lower, 1)), float(round_up(upper, 1))

    def _compute_exact_bound(
        self, points: list[VerifiedPoint[Any]], bound_correction: Callable[[ConicProgram, Any], float], sign: float
    ) -> float:
        """Return `sign` times the bound."""
        for verified in sorted(points, key=lambda verified: sign * verified.bound.value):
            if verified.correction is None:
                verified.correction = bound_correction(self._program, verified.point)
            if verified.correction < math.inf:
                return sign * verified.bound.value + verified.correction
        return math.inf

    def _is_contradicted_by_ray(self, upper: Bound) -> bool:
        """Return whether the residuals of `upper`, weighted by the infeasibility ray, exceed half of its margin.

        A point can be so large that the rounding of its terms covers the conflict. It is then not accepted as feasible.
        """
        if not self._infeasibility_ray:
            return False
        return _sum_weighted_residuals(self._infeasibility_ray, upper) > self._ray_margin.value / 2

    def _select_points(self) -> None:
        """Select the best primal point and the best dual point.

        A primal point that needs data error is feasible for a perturbed `b`. Both bounds are then widened by the
        perturbation, weighted by the multipliers, so that they hold for the stored and for the perturbed data.
        """
        self._update_count += 1
        self._primal, self._upper = None, NO_UPPER_BOUND
        self._dual, self._lower = None, NO_LOWER_BOUND
        for primal in self._primal_points:
            if _rank_bound(primal.bound, 1.0) < _rank_bound(self._upper, 1.0):
                self._primal, self._upper = primal.point, primal.bound
        needs_data_error = self._upper.perturbed_row is not None
        for dual in self._dual_points:
            lower = dual.bound
            if needs_data_error:
                lower = lower._replace(value=lower.value - _sum_weighted_residuals(dual.point, self._upper))
            if _rank_bound(lower, -1.0) < _rank_bound(self._lower, -1.0):
                self._dual, self._lower = dual.point, lower
        if needs_data_error and self._dual:
            self._upper = self._upper._replace(
                value=self._upper.value + _sum_weighted_residuals(self._dual, self._upper)
            )


def _sum_weighted_residuals(dual: DualPoint, upper: Bound) -> float:
    return float((np.abs(dual.z) * upper.residual).sum())


def _rank_bound(bound: Bound, sign: float) -> tuple[float, bool]:
    """Return a key that sorts the better bound first: the smaller for `sign = 1`, and the larger for -1."""
    needs_data_error = bound.perturbed_row is not None
    return sign * bound.value + (DATA_ERROR_PENALTY * abs(bound.value) if needs_data_error else 0.0), needs_data_error


def _freeze_point(point: Point) -> Point:
    """Return a read-only copy, so that the solver cannot change a point after it has been verified."""
    (high, low), cone_point = point
    return type(point)(
        DoubleDouble(make_read_only(high.copy()), make_read_only(low.copy())), make_read_only(cone_point.copy())
    )
