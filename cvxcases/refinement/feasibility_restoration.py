"""Turning a solver's nearly feasible answer into points that are feasible to rounding, by Dikin steps.

Each step projects onto the equations in the metric of the barrier, so that entries near the boundary barely move.
Where there is no interior, some must move all the same. Those are held at zero, and the step is taken again. A matrix
is held at its optimal rank instead. It is poor where any other curved cone has no interior.

I. I. Dikin, "Iterative solution of problems of linear and quadratic programming", Soviet Mathematics Doklady 8, 1967.
"""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from cvxcases._utils.limits import has_time_remaining
from cvxcases._utils.linalg import Array, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.core.cones import Semidefinite
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import ROUNDING_LEVEL, DoubleDouble
from cvxcases.refinement.centering import centred
from cvxcases.refinement.projection_system import PivotingOptions, ProjectionSystem
from cvxcases.refinement.projection_targets import ZERO_FLOOR, DualTarget, PrimalTarget, ProjectionTarget
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.verification.weak_duality import Bound

REGULARISATION = 1e-14
LOW_RANK_STEPS = 3
CENTRED_ENTRIES = 250  # in semidefinite cones, whose centring takes a dense factorisation at each step
LARGE_ENTRIES = 1000  # in semidefinite cones, from which a factorisation with pivoting takes seconds
MARGIN = 1e-13  # inside a curved cone, relative to the point's size


Offer = Callable[[Any], Bound | None]  # hands a point to the checker, which says what it proves


class Step(NamedTuple):
    """Less `regularisation` solves nearly dependent equations, and more copes with dependent ones."""

    regularisation: float | None  # None for a factorisation that does not pivot, and so uses BLAS
    lowers_rank: bool = False  # whether it starts by taking the semidefinite cones to their optimal rank
    keeps_noise: bool = False  # whether residuals within the noise stay, since removing them may leave the cone


QUICK = Step(None)
CAREFUL = Step(REGULARISATION), Step(REGULARISATION), Step(1e-24), Step(REGULARISATION)


class FeasibilityRestorer:
    """Offers the points that one iterate gives, and says whether the checker took one."""

    def __init__(self, program: ConicProgram, coordinates: ProgramTransform, iterate: Iterate) -> None:
        self.program, self.coordinates, self.x = program, coordinates, iterate.x
        columns, rows = (np.add.reduceat(np.abs(M.data), M.indptr[:-1]) for M in (coordinates.T, coordinates.E))
        self.x_size = _largest_in_units(self.x.high, columns)
        self.s_size, self.z_size = _largest_in_units(iterate.s, 1 / rows), _largest_in_units(iterate.z, rows)
        self.s, self.z, self.has_margins = iterate.s, iterate.z, iterate.has_margins
        if not self.has_margins:
            self.s = program.shift_into_cones(iterate.s, MARGIN, ZERO_FLOOR * self.s_size)
            self.z = program.shift_into_cones(iterate.z, MARGIN, ZERO_FLOOR * self.z_size, dual=True)
        self.factorization_count = 0
        self.is_quick = self.has_margins  # whether only the first system is tried, as the cones may be huge

    def restore_from_center(self, update_upper_bound: Offer, update_lower_bound: Offer) -> bool:
        """Whether centring steps gave two points that the first factorisation could repair."""
        if self.has_margins or not self.program.is_curved.any() or self._matrix_entries > CENTRED_ENTRIES:
            return False
        if not (
            found := centred(self.program, Iterate(SolverStatus.SOLVED, self.x, self.s, self.z), self._newton_system)
        ):
            return False
        quick = copy(self)
        quick.x, quick.s, quick.z, quick.is_quick = found.x, found.s, found.z, True
        if self._matrix_entries:
            quick._first_system = self._newton_system(found.s, found.z)
        return quick.restore_primal_point(update_upper_bound) and quick.restore_dual_point(update_lower_bound)

    @property
    def _matrix_entries(self) -> int:
        return sum(cone.rows.size for cone in self.program.cones if cone.kind == "psd")

    def _newton_system(self, s: Vector, z: Vector) -> ProjectionSystem | None:
        """The first system has the curvature of every cone but a semidefinite one."""
        if not self._matrix_entries:
            return self._first_system
        pivoting = PivotingOptions(REGULARISATION, np.ones(len(s)), False)
        return self._factored(s, z, None if self._matrix_entries > LARGE_ENTRIES else pivoting, scales_matrices=True)

    def restore_primal_point(self, offer: Offer) -> bool:
        side = PrimalTarget(self.program, self.x_size, self.s_size)
        if not self.program.is_equation.any() and any(map(offer, side.feasible_points(self.x, 0.0))):
            return True
        return self._steps(side, self.x, self.s, offer)

    def restore_dual_point(self, offer: Offer) -> bool:
        side = DualTarget(self.program, np.r_[self.x_size, self.z_size], self.z_size)
        return self._steps(side, DoubleDouble(np.r_[self.x.high, self.z], np.r_[self.x.low, 0 * self.z]), self.z, offer)

    def project_multipliers(self) -> Iterate | None:
        """Return the iterate after one projection onto the dual equations, which is not verified."""
        if not self._first_system:
            return None
        step = self._first_system.step(self.program.gradient.G @ np.r_[self.x.value, self.z] + self.program.c)
        dx, dz = np.split(step, [self.program.c.size])
        return Iterate(SolverStatus.UNFINISHED, DoubleDouble.from_sum(self.x.value, dx), self.s, self.z + dz)

    def _steps(self, side: ProjectionTarget, v: DoubleDouble, target: Vector, offer: Offer) -> bool:
        """`target` is inside the cones, and `v` is moved until its own point in them is near that.

        After a point that needs the noise in the data, one more step looks for a point that does not.
        """
        is_proved = False
        for step in self._plan():
            if step is not QUICK and not has_time_remaining():
                break
            if step.lowers_rank and not is_proved:
                v, target = self._of_low_rank(side, v)
            system = self._first_system if step is QUICK else self._careful_system(side, v, target, step.regularisation)
            if system and (moved := side.project(system, v, target, keeps_noise=step.keeps_noise)):
                bound = next(filter(None, map(offer, side.candidates(moved))), None)
                if is_proved or (bound and bound.perturbed_row is None):
                    return True
                is_proved, v = bound is not None, DoubleDouble.from_sum(*moved)
                if not self.is_quick:
                    target = side.shortened(target, side.point(v))
        return is_proved

    def _plan(self) -> tuple[Step, ...]:
        if self.is_quick:
            return (QUICK,)
        if not self._matrix_entries:
            return QUICK, *CAREFUL
        if self._matrix_entries > LARGE_ENTRIES:  # pivoting takes twenty times as long
            return QUICK, Step(None), Step(None), Step(None, lowers_rank=True), Step(REGULARISATION, keeps_noise=True)
        first = Step(None if self._matrix_entries > CENTRED_ENTRIES else REGULARISATION, lowers_rank=True)
        return QUICK, first, Step(REGULARISATION, keeps_noise=True), *CAREFUL[2:]

    def _of_low_rank(self, side: ProjectionTarget, v: DoubleDouble) -> tuple[DoubleDouble, Vector]:
        """Newton's method among matrices of the optimal rank: drop the small eigenvalues, project, and drop again."""
        target, other = (self.z, self.s) if side.is_dual else (self.s, self.z)
        cones = [cone for cone in self.program.cones if isinstance(cone, Semidefinite)]
        ranks = [_ranks(cone, target / np.abs(target).max(), other / np.abs(other).max()) for cone in cones]
        system = self._newton_system(self.s, self.z)
        for step in range(LOW_RANK_STEPS):
            if step and system and (moved := side.project(system, v, target)):
                v = DoubleDouble.from_sum(*moved)
                target = side.point(v)
            target = self.program.shift_into_cones(target, 0.0, side.floor, dual=side.is_dual)
            for cone, rank in zip(cones, ranks, strict=True):
                target[cone.rows] = _truncated(cone, target[cone.rows], rank)
            target = self.program.shift_into_cones(target, ROUNDING_LEVEL, side.floor, dual=side.is_dual)
        return v, target

    def _careful_system(
        self, side: ProjectionTarget, v: DoubleDouble, target: Vector, regularisation: float | None
    ) -> ProjectionSystem | None:
        """In the barrier's own metric at the target."""
        partner = side.partner(target, mu=self.s @ self.z / max(np.sum(~self.program.is_equation), 1))
        s, z = (partner, target) if side.is_dual else (target, partner)
        pivoting = PivotingOptions(regularisation, side.leeway(v), side.is_dual) if regularisation else None
        return self._factored(s, z, pivoting, scales_matrices=True)

    @cached_property
    def _first_system(self) -> ProjectionSystem | None:
        """Near the central path one metric, and so one factorisation, serves both sides."""
        return self._factored(self.s, self.z, is_euclidean=self.has_margins)

    def _factored(
        self, s: Vector, z: Vector, pivoting: PivotingOptions | None = None, **metric: bool
    ) -> ProjectionSystem | None:
        self.factorization_count += 1
        try:
            return ProjectionSystem(self.coordinates, s, z, pivoting, **metric)
        except (np.linalg.LinAlgError, RuntimeError):  # singular, or not finite
            return None


def _ranks(cone: Semidefinite, own: Vector, other: Vector) -> Array:
    """How many eigenvalues of each matrix are larger than the complementary matrix is in their direction."""
    values, vectors = np.linalg.eigh(cone.unpack(own[cone.rows]))
    return np.count_nonzero(values > np.sum(vectors * (cone.unpack(other[cone.rows]) @ vectors), axis=1), axis=1)


def _truncated(cone: Semidefinite, entries: Array, ranks: Array) -> Array:
    values, vectors = np.linalg.eigh(cone.unpack(entries))
    kept = np.where(np.arange(cone.order)[::-1] < ranks[:, None], np.maximum(values, 0.0), 0.0)
    return cone.pack(vectors * kept[:, None] @ vectors.mT)


def _largest_in_units(v: Vector, units: Vector) -> Vector:
    """The largest entry, or else 1, restated in each entry's own unit."""
    return units * np.max(np.abs(v) / units, initial=1.0)
