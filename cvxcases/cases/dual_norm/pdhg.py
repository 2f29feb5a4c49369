"""`min |Ax - y|_1 + mu |x|_2` by the primal-dual hybrid gradient method (PDHG), which needs only products with `A`.

It finds the saddle point of `u.(Ax - y) + mu |x|_2` over `|u|_inf <= 1`. Each row and column has its own step size
(diagonal preconditioning). Each iterate is averaged with an anchor point (Halpern's iteration, with reflection). A
restart moves the anchor and updates the primal weight, which balances the primal and the dual step sizes. The method is
slow for a small `mu`, and each additional digit of accuracy costs as much as the previous one.

Pock and Chambolle (2011), "Diagonal preconditioning for first order primal-dual algorithms in convex optimization".
Lu and Yang (2024), "Restarted Halpern PDHG for linear programming".
"""

import numpy as np

from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import Matrix, Vector, compute_norm

GAP_TOL = 1e-7  # relative; only a tenth of the default tolerance, because of the cost of each additional digit
CHECK_INTERVAL = 40  # iterations between checks of the gap and the restart criteria; a check costs about one iteration
RESTART_DECAY = 0.2  # restart when the step norm falls below this fraction of its value at the last restart
RESTART_FRACTION = 0.36  # or when the iterations since the last restart exceed this fraction of all iterations
MIN_RELATIVE_SUM = 1e-12  # of a row or column of |A|, relative to the largest, so that an empty one has a finite step


def run_pdhg(A: Matrix, y: Vector, mu: float, max_iterations: int) -> tuple[Vector, Vector, int, bool]:
    """Return `x`, `u`, the iteration count, and whether the relative gap reached `GAP_TOL`. `A` must be sparse."""
    A_transposed, abs_A = A.T.tocsr(), abs(A)
    # With step sizes from these sums, the method converges for any `primal_weight`.
    column_sums, row_sums = (
        np.maximum(sums, MIN_RELATIVE_SUM * sums.max()) for sums in (abs_A.sum(axis=0), abs_A.sum(axis=1))
    )
    x, u, x_norm = np.zeros(A.shape[1]), np.zeros(len(y)), 0.0
    primal_weight = mu * np.sqrt(len(y)) / compute_norm(y)
    restart_iteration = 0
    table = IterationTable("PDHG", "objective", "relative gap")
    while True:
        tau, sigma = 1 / (primal_weight * column_sums), primal_weight / row_sums
        x_anchor, u_anchor = x, u
        thresholds = mu * tau
        k = 0  # iterations since the last restart
        while True:
            x_next, x_norm = _apply_norm_prox(x - tau * (A_transposed @ u), thresholds, x_norm)
            x_reflected = 2 * x_next - x
            u_next = np.clip(u + sigma * (A @ x_reflected - y), -1.0, 1.0)
            if k % CHECK_INTERVAL == 0:
                iteration = restart_iteration + k
                objective = np.abs(A @ x_next - y).sum() + mu * compute_norm(x_next)
                # The dual value is -u.y, after scaling u so that |A'u| <= mu.
                gap = 1 + u_next @ y * mu / max(mu, compute_norm(A_transposed @ u_next)) / objective
                table.add_row(iteration, objective, gap)
                if gap <= GAP_TOL or iteration >= max_iterations or not has_time_remaining():
                    return x_next, u_next, iteration, bool(gap <= GAP_TOL)
                x_step_norm = compute_norm((x_next - x) / np.sqrt(tau))
                u_step_norm = compute_norm((u_next - u) / np.sqrt(sigma))
                step_norm = np.hypot(x_step_norm, u_step_norm)
                if k == 0:
                    initial_step_norm = step_norm
                elif step_norm < RESTART_DECAY * initial_step_norm or k > RESTART_FRACTION * iteration:
                    break
            k += 1
            x = x_reflected + (x_anchor - x_reflected) / (k + 1)
            u = (2 * u_next - u) * (k / (k + 1)) + u_anchor / (k + 1)
        x, u = x_next, u_next
        restart_iteration += k
        x_distance = compute_norm((x - x_anchor) * np.sqrt(column_sums))
        u_distance = compute_norm((u - u_anchor) * np.sqrt(row_sums))
        if x_distance and u_distance:
            primal_weight = np.sqrt(primal_weight * u_distance / x_distance)


def _apply_norm_prox(v: Vector, thresholds: Vector, x_norm: float) -> tuple[Vector, float]:
    """Return the proximal point of the 2-norm, `x = v |x| / (|x| + thresholds)`, and `|x|`.

    The equation for `|x|` is solved approximately, by one Newton step from the previous value `x_norm`.
    """
    reciprocals = 1 / (x_norm + thresholds)
    direction = v * reciprocals
    direction_norm = compute_norm(direction)  # 1 at a nonzero solution
    if direction_norm:
        newton_step = (direction_norm - 1) * direction_norm**2 / float(direction @ (direction * reciprocals))
        x_norm = max(x_norm + newton_step, 0.0)
    return v * x_norm / (x_norm + thresholds), x_norm
