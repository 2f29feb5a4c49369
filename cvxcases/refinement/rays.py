"""Refinement of a solver's approximate infeasibility or unboundedness ray, until it holds to rounding error."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.refinement.feasibility_restoration import FeasibilityRestorer
from cvxcases.solvers.highs_adapter import run_simplex
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.verification.bounds import VerifiedBounds
from cvxcases.verification.weak_duality import Bound, DualPoint

ZERO_THRESHOLDS = (1e-6, 0.0)  # in turn, multipliers that contribute below this fraction of the largest are set to zero


def refine_infeasibility_ray(bounds: VerifiedBounds, transform: ProgramTransform, iterate: Iterate) -> bool:
    """Refine `iterate.z` to a Farkas ray, with `A'z = 0` and `b'z < 0`, and submit it to `bounds`.

    `transform` is the change of variables in which the solver ran. Return whether the verified ray is a vertex on
    linear rows alone, so that its support is minimal.
    """
    program = bounds.program.without_objective
    row_magnitudes = abs(transform.program.A).sum(axis=1) + np.abs(transform.program.b)
    contributions = np.abs(iterate.z @ transform.E_inverse) * row_magnitudes
    # For each row: the largest contribution in its cone, and the smallest among that cone's scale entries.
    max_contributions = contributions.copy()
    min_scale_contributions = contributions.copy()
    is_scale = np.zeros(len(contributions), bool)
    for cone in program.cones:
        is_scale[cone.rows] = cone.is_scale
        max_contributions[cone.rows] = contributions[cone.rows].max(axis=1, keepdims=True)
        scale_contributions = np.abs(cone.from_dual(contributions[cone.rows]))[:, cone.is_scale]
        min_scale_contributions[cone.rows] = scale_contributions.min(axis=1, keepdims=True)
    # The scale entries of a nonlinear cone are nonnegative. With the linear rows they form a linear relaxation, which
    # contains any conflict with the domain of an atom.
    linear_cones = ConicProgram.from_linear_data(program.c, program.A, program.b, program.is_equation).cones
    linear_program = replace(program, cones=linear_cones)
    for threshold in ZERO_THRESHOLDS:
        cutoff = threshold * contributions.max()
        is_kept = max_contributions >= cutoff
        is_in_relaxation = is_kept & is_scale
        vertex = _find_vertex_ray(linear_program.select_rows(is_in_relaxation)) if is_in_relaxation.any() else None
        if vertex is not None:
            z = np.zeros(len(contributions))
            z[is_in_relaxation] = vertex
            if _restore_and_verify_ray(bounds, linear_program, z != 0, iterate._replace(s=np.abs(1 / z), z=z)):
                return not program.is_curved[z != 0].any()
        if _restore_and_verify_ray(bounds, program, is_kept, iterate):
            break
        # Retry without the nonlinear cones whose multiplier has a negligible scale entry, and so is near the boundary.
        is_interior = is_kept & (~program.is_curved | (min_scale_contributions >= cutoff))
        if (is_kept != is_interior).any() and _restore_and_verify_ray(bounds, program, is_interior, iterate):
            break
    return False


def _restore_and_verify_ray(bounds: VerifiedBounds, program: ConicProgram, is_kept: Array, iterate: Iterate) -> bool:
    """Restore `A'z = 0` on the rows `is_kept`, starting from `iterate`. Return whether `bounds` verified the ray."""
    subprogram = program.select_rows(is_kept)
    column_count = program.c.size
    x = DoubleDouble.from_sum(np.zeros(column_count))
    initial_iterate = iterate._replace(x=x, s=iterate.s[is_kept], z=iterate.z[is_kept])

    def verify_ray(ray: DualPoint) -> Bound | None:
        """Pad `ray` with zero multipliers for the removed rows, and submit it to `bounds`."""
        high, low = np.zeros((2, column_count + len(is_kept)))
        high[column_count:][is_kept] = ray.xz.high[column_count:]
        low[column_count:][is_kept] = ray.xz.low[column_count:]
        return bounds.update_infeasibility_ray(DualPoint(DoubleDouble(high, low), (high + low)[column_count:]))

    restorer = FeasibilityRestorer(subprogram, ProgramTransform.from_program(subprogram), initial_iterate)
    return restorer.restore_dual_point(verify_ray)


def _find_vertex_ray(program: ConicProgram) -> Vector | None:
    """Return a basic solution `z` of `A'z = 0`, `b'z = -1` for the linear `program`, or None if none is found.

    The simplex method minimizes the 1-norm of the scaled `z`. An equation's multiplier is free in sign, so it is split
    into two nonnegative variables.
    """
    if np.where(program.is_equation, program.b == 0, program.b >= 0).all():  # the origin is feasible
        return None
    transform = ProgramTransform.from_program(program).equilibrate_data()
    scaled_program = transform.program
    identity = sp.eye_array(len(program.b), format="csr")
    split_to_multipliers = sp.vstack([identity, -identity[program.is_equation]])
    augmented_matrix = sp.hstack([scaled_program.A, sp.csr_array(scaled_program.b[:, None])])
    equation_matrix = (split_to_multipliers @ augmented_matrix).T
    equation_count, variable_count = equation_matrix.shape
    equation_rhs = np.r_[np.zeros(program.c.size), -1.0]
    A = sp.vstack([equation_matrix, -sp.eye_array(variable_count)], format="csr")
    b = np.r_[equation_rhs, np.zeros(variable_count)]
    is_equation = np.arange(len(b)) < equation_count
    ray_program = ConicProgram.from_linear_data(np.ones(variable_count), A, b, is_equation)
    iterate = run_simplex(ray_program, options={})  # any vertex suffices
    if iterate is None:
        return None
    split_z = iterate.x.high
    return np.where(split_z > 1e-12 * split_z.max(), split_z, 0.0) @ split_to_multipliers @ transform.E


def refine_unbounded_ray(bounds: VerifiedBounds, iterate: Iterate) -> None:
    """Refine `iterate.x` to a direction with `-Ax` in the cones, `Px = 0` and `c'x < 0`, and submit it to `bounds`."""
    recession_program = bounds.program.recession_program
    padding = np.zeros(len(recession_program.b) - len(bounds.program.b))  # for the rows `Px = 0`
    initial_iterate = iterate._replace(s=np.r_[iterate.s, padding], z=np.r_[iterate.z, padding])
    restorer = FeasibilityRestorer(recession_program, ProgramTransform.from_program(recession_program), initial_iterate)
    restorer.restore_primal_point(bounds.update_unbounded_ray)
