"""Newton steps that bring an interior point's `x` and `z` as near the optimum as its value is.

On a curved boundary, an error in `x` changes the value only by its square, so a gap of 1e-8 leaves four digits. At
the optimum, each cone's multiplier is normal to the boundary at its slack, as it is on the central path. A step makes
it so, and then restores the equations along the boundary. The steps gain little where a row is only just active.

J. Nocedal and S. J. Wright, "Numerical Optimization", 2006, on Newton's method on the KKT conditions.
"""

from collections.abc import Callable

import numpy as np

from cvxcases._utils.linalg import TINY, Array, Vector
from cvxcases.core.cones import Cone, Semidefinite
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.refinement.projection_system import ProjectionSystem

MAX_STEPS, HALVINGS = 6, 3
ACTIVE = 1e-3  # a cone is at its boundary if `s'z` is this small, relative to its terms
ALIGNED = 3e-7  # a multiplier this near the normal needs no further step
CENTRAL = 3e-4  # nor does a semidefinite one this near the central path
SHRINK, LEAST_DEPTH = 1 / 30, 1e-12  # of an active cone's `s'z`, and of its terms: what it keeps as a margin


def centred(
    program: ConicProgram, iterate: Iterate, system_at: Callable[[Vector, Vector], ProjectionSystem | None]
) -> Iterate | None:
    """From an iterate that is inside the cones. None if the steps do not converge."""
    x, s, z = iterate.x.value, iterate.s.copy(), iterate.z.copy()
    boundaries = [Boundary(cone, s, z) for cone in program.cones if cone.kind != "zero"]
    errors: list[float] = []
    while True:
        start = s.copy(), z.copy()
        errors.append(max(boundary.align(s, z) for boundary in boundaries))
        is_diverging = not errors[-1] < 2 * errors[0]
        if len(errors) > 1 and (errors[-1] < 1 or len(errors) > MAX_STEPS or is_diverging):
            has_converged = errors[-1] < max(1.0, errors[0] / 10) and s @ z <= 1.5 * iterate.s @ iterate.z
            return iterate._replace(x=DoubleDouble.from_sum(x), s=s, z=z) if has_converged else None
        if not (system := system_at(*start)):
            return None
        gradient = program.gradient.G @ np.concatenate([x, z]) + program.c
        dx, dz = np.split(system.step(gradient, program.b - program.A @ x - s), [x.size])
        new_s = np.where(program.is_equation, 0.0, program.b - program.A @ (x + dx))
        new_z = z + dz
        for _ in range(HALVINGS):
            if all(boundary.admits(start[0], new_s) and boundary.admits(start[1], new_z) for boundary in boundaries):
                break
            dx, new_s, new_z = dx / 2, (start[0] + new_s) / 2, (start[1] + new_z) / 2
        x = x + dx
        for boundary in boundaries:
            boundary.keep_inside(s, new_s, dual=False)
            boundary.keep_inside(z, new_z, dual=True)
        s, z = new_s, new_z


class Boundary:
    """Some cones, split into those that are `active` on a curved boundary at `(s, z)` and the `others`."""

    def __init__(self, cone: Cone, s: Vector, z: Vector) -> None:
        s, z = s[cone.rows], z[cone.rows]
        closeness = np.vecdot(s, z) / (
            np.vecdot(cone.compute_extents(s), cone.compute_extents(cone.from_dual(z))) + TINY
        )
        is_active = closeness < ACTIVE
        self.active, self.others = cone.select_cones(is_active), cone.select_cones(~is_active)
        self.mu = (np.vecdot(s, z) / cone.is_scale.sum())[is_active, None]
        self.margin = np.maximum(SHRINK * closeness[is_active], LEAST_DEPTH)

    def admits(self, old: Vector, new: Vector) -> bool:
        """Whether an active semidefinite cone stays well inside. `align` can bring any other back."""
        cone = self.active
        return not isinstance(cone, Semidefinite) or bool(cone.contains(new[cone.rows] - old[cone.rows] / 4).all())

    def keep_inside(self, old: Vector, new: Vector, *, dual: bool) -> None:
        """Undo the step in those of the others that it took most of the way out."""
        cone = self.others
        left = new[cone.rows] - old[cone.rows] / 10
        rows = cone.rows[~cone.contains(cone.from_dual(left) if dual else left)]
        new[rows] = old[rows]

    def align(self, s: Vector, z: Vector) -> float:
        """Put each multiplier along the normal at its slack, and say how far that moved them, in tolerances."""
        cone = self.active
        if not cone.rows.size:
            return 0.0
        slack, units = s[cone.rows], cone.compute_extents(s[cone.rows])
        given = z[cone.rows] * units
        if isinstance(cone, Semidefinite):  # it has many normals, of which the central path picks one
            slack = cone.shift_to_interior(slack, LEAST_DEPTH)
            fitted = cone.compute_conjugate_point(slack) * units * self.mu
        else:
            on_tangent_plane = slack - units * given * _multiple(given, slack / units)
            slack = cone.shift_to_interior(on_tangent_plane, self.margin)
            normal = cone.compute_conjugate_point(slack) * units
            fitted = normal * _multiple(normal, given)
        s[cone.rows], z[cone.rows] = slack, fitted / units
        tolerance = CENTRAL if isinstance(cone, Semidefinite) else ALIGNED
        return float(np.sqrt(np.sum((fitted - given) ** 2) / (np.sum(given**2) + TINY))) / tolerance


def _multiple(direction: Array, target: Array) -> Array:
    """For each row, the multiple of the direction that is nearest to the target."""
    return (np.vecdot(direction, target) / np.vecdot(direction, direction))[:, None]
