"""The core-set method for the minimum enclosing ball of a set of balls.

Each iteration scans for the balls that are not yet enclosed, adds the farthest of them to the core set, and solves the
problem on the core set. A scan is one matrix-vector product with the centers. The core set is solved with dense linear
algebra, so the method is slow if the support has thousands of balls, as on a sphere in many dimensions.

Kumar, Mitchell and Yildirim (2003), "Approximate minimum enclosing balls in high dimensions using core-sets".
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from cvxcases._utils.limits import IterationTable, has_time_remaining, report_progress
from cvxcases._utils.linalg import Matrix, Vector, compute_squared_norms
from cvxcases.cases.ball.bounds import Balls

# In d dimensions a scan adds up to `2 d + EXTRA_BALL_COUNT` balls, and at most `MAX_ADDED_BALL_COUNT`. Adding more
# would save scans, but slow down each solve on the core set.
EXTRA_BALL_COUNT = 100
MAX_ADDED_BALL_COUNT = 300
SCAN_TOL = 1e-11  # the relative violation above which a scan treats a ball as not enclosed
CORE_SET_TOL = 1e-13  # the relative violation at which a solve on the core set stops
# Both limits are far above the usual counts. They only end a run that has stalled because of rounding errors.
MAX_SCAN_COUNT = 200
MAX_INNER_ITERATION_COUNT = 60


class CoreSetSolution(NamedTuple):
    """The enclosing ball, and the multipliers `(lam, u)` of the balls with the indices `support`."""

    center: Vector
    radius: float
    support: Vector
    lam: Vector
    u: Matrix
    scan_count: int


def run_core_set_method(balls: Balls) -> CoreSetSolution:
    """Return the minimum enclosing ball of `balls`, or the last iterate if the time limit is reached."""
    dimension = balls.shifted_centers.shape[1]
    max_added_count = min(2 * dimension + EXTRA_BALL_COUNT, MAX_ADDED_BALL_COUNT)
    center, radius = np.zeros(dimension), 0.0
    core_set, weights = np.zeros(0, int), np.zeros(0)
    table = IterationTable("Core-set method", "core set size", "radius")
    for scan_count in range(1, MAX_SCAN_COUNT):
        required_radii, _ = balls.estimate_required_radii(center)
        required_radii[core_set] = 0.0
        threshold = radius * (1 + SCAN_TOL) if core_set.size else -1.0
        violators = np.flatnonzero(required_radii > threshold)
        if not violators.size:
            break
        if violators.size > max_added_count:
            violators = violators[np.argpartition(required_radii[violators], -max_added_count)[-max_added_count:]]
        core_set = np.r_[core_set, violators]
        step, radius, weights = _solve_core_set(balls.shifted_centers[core_set] - center, balls.radii[core_set], radius)
        center = center + step
        table.add_row(scan_count, core_set.size, radius)
        if not has_time_remaining():
            break
    support, weights = core_set[weights > 0], weights[weights > 0]
    # The weighted mean of the centers is `center`, so these u_i sum to zero.
    u = weights[:, None] * (balls.shifted_centers[support] - center)
    lam = np.sqrt(compute_squared_norms(u, axis=1))
    if support.size > 1:
        lam, u = lam / lam.sum(), u / lam.sum()
    else:
        lam, u = np.ones(1), 0 * u
    return CoreSetSolution(center + balls.origin, radius, support, lam, u, scan_count)


def _solve_core_set(x: Matrix, radii: Vector, radius_lower_bound: float) -> tuple[Vector, float, Vector]:
    """Return the center and the radius that enclose the balls `(x, radii)`, and weights with `weights @ x = center`.

    For a fixed `r`, the center `c` that minimizes `max |x_i - c|^2 - (r - radii_i)^2` comes from one nonnegative
    least-squares problem. Its weights give a better lower bound `r`, and this iteration converges quadratically.
    """
    largest_index = int(radii.argmax())
    max_radius = radii[largest_index]
    radius_gaps = max_radius - radii
    if (np.sqrt(compute_squared_norms(x - x[largest_index], axis=1)) <= radius_gaps).all():  # it contains all others
        return x[largest_index], float(max_radius), np.eye(1, len(x), largest_index)[0]
    # The unknown is `r - max_radius`, so that very large radii cause no loss of precision.
    excess_radius = max(radius_lower_bound - max_radius, 0.0)
    center = np.zeros(x.shape[1])
    nnls_rhs = np.eye(1, x.shape[1] + 2, x.shape[1] + 1)[0]
    for _ in range(MAX_INNER_ITERATION_COUNT):
        offsets = x - center
        squared_distances = compute_squared_norms(offsets, axis=1)
        length_scale = np.sqrt(squared_distances.max())
        scaled_violations = (squared_distances - (excess_radius + radius_gaps) ** 2) / length_scale**2
        nnls_matrix = np.vstack([offsets.T / length_scale, np.ones(len(x)), 1 + scaled_violations / 2])
        weights = nnls(nnls_matrix, nnls_rhs, maxiter=MAX_INNER_ITERATION_COUNT * len(x))[0]
        weights /= weights.sum()
        center = center + weights @ offsets
        squared_distances = compute_squared_norms(x - center, axis=1)
        # Solve sum(weights (|x - c|^2 - (r - radii)^2)) = 0, which is e^2 + 2 mean_gap e = constant in the unknown e.
        mean_gap = weights @ radius_gaps
        constant = weights @ (squared_distances - radius_gaps**2)
        denominator = mean_gap + np.sqrt(max(mean_gap**2 + constant, 0.0))
        excess_radius = max(excess_radius, constant / (denominator or 1.0))
        max_violation = (np.sqrt(squared_distances) - radius_gaps).max() - excess_radius
        if max_violation <= CORE_SET_TOL * length_scale:
            break
        report_progress("Core-set method, solving on the core set")
        if not has_time_remaining():
            break
    return center, float(max_radius + excess_radius), weights
