"""From a solver's iterate to verified bounds: choose the refinement that its status calls for."""

from dataclasses import dataclass
from functools import partial

from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.refinement.active_set import polish_iterate
from cvxcases.refinement.feasibility_restoration import FeasibilityRestorer
from cvxcases.refinement.rays import refine_infeasibility_ray, refine_unbounded_ray
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.verification.bounds import VerifiedBounds


@dataclass
class RefinementResult:
    """What `refine_iterate` did. The points and rays themselves are in the `VerifiedBounds`."""

    verified_point_count: int = 0  # of the primal point and the dual point
    factorization_count: int = 0
    has_vertex_ray: bool = False  # a Farkas ray that is a vertex involves no more rows than it needs
    needs_better_active_set: bool = False  # whether polishing another iterate could still give an exact solution


def refine_iterate(
    bounds: VerifiedBounds,
    iterate: Iterate,
    transform: ProgramTransform | None = None,
    *,
    polishes_first: bool = True,
    centers_first: bool = True,
) -> RefinementResult:
    """Turn a finite `iterate` into points or a ray that are feasible to rounding, and pass them to `bounds`.

    `transform` is the change of variables in which the solver ran, if any. A program with only linear cones is polished
    to an exact solution. Without `polishes_first`, that is tried only if the cheaper feasibility restoration fails.
    `centers_first` is the same choice for centering, which makes the points of any other program more accurate.
    """
    program, result = bounds.program, RefinementResult()
    if iterate.status is SolverStatus.INFEASIBLE:
        transform = transform or ProgramTransform.from_program(program)
        result.has_vertex_ray = refine_infeasibility_ray(bounds, transform, iterate)
        return result
    if iterate.status is SolverStatus.UNBOUNDED:
        if not bounds.dual:
            refine_unbounded_ray(bounds, iterate)
        return result

    can_polish = not program.is_curved.any()
    result.needs_better_active_set = can_polish
    if can_polish and polishes_first:
        is_verified, result.needs_better_active_set = polish_iterate(bounds, iterate)
        if is_verified:
            result.verified_point_count = 2
            return result

    restorer = FeasibilityRestorer(program, transform or ProgramTransform.from_program(program), iterate)
    is_point_verified = _restore_feasibility(bounds, restorer, iterate, centers_first)
    result.verified_point_count = sum(is_point_verified)
    result.factorization_count = restorer.factorization_count
    if can_polish and not polishes_first and not all(is_point_verified):
        is_verified, result.needs_better_active_set = polish_iterate(bounds, iterate)
        if is_verified:
            result.verified_point_count = 2
    return result


def _restore_feasibility(
    bounds: VerifiedBounds, restorer: FeasibilityRestorer, iterate: Iterate, centers_first: bool
) -> list[bool]:
    """Return whether the primal point was verified, and then whether the dual point was, if one is needed."""
    update_upper_bound = partial(bounds.update_upper_bound, multipliers=iterate.z)
    centers_first = centers_first and bounds.program.has_objective  # otherwise the iterate is far from the boundary
    if centers_first and restorer.restore_from_center(update_upper_bound, bounds.update_lower_bound):
        return [True, True]
    is_point_verified = [restorer.restore_primal_point(update_upper_bound)]
    if bounds.width > 0 and bounds.program.has_objective:
        is_point_verified.append(restorer.restore_dual_point(bounds.update_lower_bound))
    if centers_first or all(is_point_verified):
        return is_point_verified
    is_verified = restorer.restore_from_center(update_upper_bound, bounds.update_lower_bound)
    return [True, True] if is_verified else is_point_verified
