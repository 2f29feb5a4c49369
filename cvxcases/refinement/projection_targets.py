"""The primal and the dual side of a repair: the equations that each must meet, and the cones that it must stay in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from cvxcases._utils.linalg import TINY, Array, Vector
from cvxcases.core.cones import Cone, Zero
from cvxcases.core.program import AffineMap, ConicProgram
from cvxcases.core.rounding import ROUNDING_LEVEL, DoubleDouble
from cvxcases.refinement.projection_system import ProjectionSystem
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint

REFINEMENTS, BISECTIONS = 30, 14
RESIDUAL_GOAL = 1e-20  # of an equation's terms: so far below rounding that ill-conditioning cannot magnify it
CLEARANCE = 1e-3  # the fraction of the way to the boundary that a shortened step leaves
FALL = 0.5  # an entry that one step takes below this fraction of itself is held at zero
DROP_TOLERANCE, ZERO_FLOOR = 1e-9, 1e-30  # of the largest entry: what may be dropped, and what stands for zero
MAX_DROP_PASSES = 10  # dropping one equation's tiny entries may call for dropping its neighbours'


class ProjectionTarget(ABC):
    """Unknowns `v` that must meet some `equations`, and whose `point` must lie in the cones or in their duals."""

    name: str
    is_dual: bool
    equations: AffineMap

    def __init__(self, program: ConicProgram, size: Vector, point_size: Vector) -> None:
        self.program = program
        self.size = size
        self.floor = ZERO_FLOOR * point_size
        self.equations = program.gradient if self.is_dual else program.slack
        self.noise = program.bound_gradient_error if self.is_dual else program.bound_slack_error

    @abstractmethod
    def point(self, v: DoubleDouble) -> Vector: ...

    @abstractmethod
    def project(
        self, system: ProjectionSystem, v: DoubleDouble, target: Vector, *, keeps_noise: bool = False
    ) -> DoubleDouble | None:
        """`v`, moved so that the equations hold and its point is near the target."""

    @abstractmethod
    def in_cones(self, v: DoubleDouble) -> tuple[PrimalPoint | DualPoint, Vector]:
        """`v` with its point moved inside the cones, and the sizes of the residuals that are left."""

    def terms(self, v: DoubleDouble) -> Vector:
        """Of each equation, with a floor for those whose entries are all tiny."""
        terms = self.equations.compute_terms(np.abs(v.high) + DROP_TOLERANCE * self.size)
        if self.program.written_error_bounds and self.program.data_error:  # some terms may have cancelled
            terms += self.noise(v.high) / self.program.data_error
        return terms

    def leeway(self, v: DoubleDouble) -> Vector:
        """How far each equation may miss."""
        return ROUNDING_LEVEL * self.terms(v) + self.noise(v.high)

    def candidates(self, v: DoubleDouble) -> Iterator[PrimalPoint | DualPoint]:
        yield from self.feasible_points(v, 0.0)
        if self.program.data_error:
            yield from self.feasible_points(v, self.noise(v.high))

    def feasible_points(self, v: DoubleDouble, noise: Vector | float) -> Iterator[PrimalPoint | DualPoint]:
        """`v`, if it is feasible once its tiny entries are dropped: as it is, which is quick to check, then tidied.

        An equation whose terms must all be zero holds only once they are exactly that.
        """
        equations = self.equations
        for _ in range(MAX_DROP_PASSES):
            found, residual = self.in_cones(v)
            v, inside = found
            is_off = ~(residual <= 0.85 * (ROUNDING_LEVEL * equations.compute_terms(v.value)) + noise)
            if not is_off.any():
                yield from (found, type(found)(DoubleDouble.from_sum(*v), inside))
                return
            if (np.abs(equations.h) > noise)[is_off].any():
                return
            was_tidy, v = np.array_equal(v.high, v.value), DoubleDouble.from_sum(*v)
            is_involved = np.where(is_off, 1.0, 0.0) @ equations.magnitudes > 0
            is_dropped = is_involved & (np.abs(v.high) < DROP_TOLERANCE * self.size)
            if was_tidy and not v.high[is_dropped].any():
                return
            v = DoubleDouble(*np.where(is_dropped, 0.0, v))

    def partner(self, point: Vector, mu: float) -> Vector:
        """The other side's point on the central path."""
        partner = np.zeros_like(point)
        for cone in self._barrier_cones():
            mapped = cone.from_dual if self.is_dual else np.asarray
            partner[cone.rows] = mu * mapped(cone.compute_conjugate_point(mapped(point[cone.rows])))
        return partner

    def shortened(self, start: Vector, end: Vector) -> Vector:
        """The next target: as much of the step from `start` to `end` as stays inside the cones."""
        point = end.copy()
        for cone in self._barrier_cones():
            a, b = (cone.from_dual(v[cone.rows]) if self.is_dual else v[cone.rows] for v in (start, end))
            stop = _stop_short(cone, a, b, self.floor[cone.rows])
            is_moved = (stop != b).any(axis=1)
            point[cone.rows[is_moved]] = (cone.to_dual(stop) if self.is_dual else stop)[is_moved]
        return self.program.shift_into_cones(point, ROUNDING_LEVEL, self.floor, dual=self.is_dual)

    def _beyond_noise(self, v: DoubleDouble, residual: Vector) -> Vector:
        return np.where(np.abs(residual) <= self.noise(v.high) / 2, 0.0, residual)

    def _barrier_cones(self) -> list[Cone]:
        return [cone for cone in self.program.cones if not isinstance(cone, Zero)]

    def _refined(
        self, v: DoubleDouble, start: Vector, step_for: Callable[[Vector], Vector], terms: Vector, is_held: Array
    ) -> DoubleDouble | None:
        """`v` plus a step, which is refined until the held equations hold far below rounding or stop improving."""
        step, residual, best, least = np.zeros(len(v.high)), start, None, np.inf
        for _ in range(REFINEMENTS):
            step = step + step_for(residual)
            residual = start + self.equations.G @ step
            error = np.max(np.abs(residual[is_held]) / (terms[is_held] + TINY), initial=0.0)
            last = least
            if error <= least:
                best, least = step, error
            if not error <= 0.7 * last or (error < RESIDUAL_GOAL and last < np.inf):
                break
        if best is None or not (least < 1 and np.isfinite(best).all()):
            return None
        return DoubleDouble(v.high, v.low + best)


class PrimalTarget(ProjectionTarget):
    """`v` is `x`, and `b - Ax` must lie in the cones."""

    name, is_dual = "primal", False

    def point(self, v: DoubleDouble) -> Vector:
        return self.equations(v).value

    def project(
        self, system: ProjectionSystem, v: DoubleDouble, target: Vector, *, keeps_noise: bool = False
    ) -> DoubleDouble | None:
        terms = self.terms(v)
        is_held = self.program.is_equation | (np.abs(target) < RESIDUAL_GOAL * terms)
        residual = self.point(v) - target
        residual = self._beyond_noise(v, residual) if keeps_noise else residual
        return self._refined(v, residual, system.primal_steps(), terms, is_held)

    def in_cones(self, v: DoubleDouble) -> tuple[PrimalPoint, Vector]:
        s = self.program.shift_into_cones((slack := self.equations(v)).value)
        return PrimalPoint(v, s), np.abs(slack.value - s) + slack.radius


class DualTarget(ProjectionTarget):
    """`v` is `(x, z)`, and `z` must lie in the dual cones."""

    name, is_dual = "dual", True

    def point(self, v: DoubleDouble) -> Vector:
        return v.value[self.program.c.size :]

    def project(
        self, system: ProjectionSystem, v: DoubleDouble, target: Vector, *, keeps_noise: bool = False
    ) -> DoubleDouble | None:
        v, terms = self._at(v, target), self.terms(v)
        residual = self._beyond_noise(v, self.equations(v).value) if keeps_noise else self.equations(v).value
        return self._refined(v, residual, system.step, terms, np.ones(len(terms), bool))

    def in_cones(self, v: DoubleDouble) -> tuple[DualPoint, Vector]:
        v = self._at(v, inside := self.program.shift_into_cones(self.point(v), dual=True))
        return DualPoint(v, inside), self.equations(v).magnitude

    def _at(self, v: DoubleDouble, z: Vector) -> DoubleDouble:
        n = self.program.c.size
        is_new = np.r_[np.zeros(n, bool), z != self.point(v)]
        return DoubleDouble(np.where(is_new, np.r_[v.high[:n], z], v.high), np.where(is_new, 0.0, v.low))


def _stop_short(cone: Cone, a: Array, b: Array, floor: Array) -> Array:
    """`b`, except that an entry which fell most of the way to zero is held there, and no cone nears its boundary."""
    has_fallen = cone.is_scale & ((b < FALL * a) | (a <= 2 * floor))
    held = cone.project_onto_face(b, has_fallen, floor)
    if not cone.is_curved:
        return held
    step = (1 - CLEARANCE) * cone.compute_max_step(a, b - a, np.full(len(a), 2.0), BISECTIONS)
    return np.where(has_fallen.any(axis=1, keepdims=True), held, np.where(step < 1, a + step * (b - a), b))
