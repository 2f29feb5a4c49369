"""The proximal bundle method, for the exact robust problem

    minimize  max over corners k of  cost . max(0, c_k - A u)  +  ridge |w|^2 / 2,   u = (w, b),   |w| <= limit.

A corner and a subset of its rows define a cut: the cost-weighted sum of their residuals, which is affine in `u` and is
a lower bound on the loss. Each step minimizes the maximum of the cuts, plus a proximal term around the best point so
far. That subproblem is in `u` alone, regardless of the number of rows. Cuts come from a pool of corners, which is
extended from the set of all corners whenever the method has converged on it. The method is slow with many features,
since each feature doubles the cost of a pass over all corners.

Kiwiel (1990), "Proximity control in bundle methods for convex nondifferentiable minimization".
"""

from typing import NamedTuple

import clarabel
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import IterationTable, has_time_remaining, report_progress
from cvxcases._utils.linalg import TINY, Array, Vector, to_dense
from cvxcases.cases.hinge.bounds import WorstCaseHingeProblem

POOL_INCREMENT = 200  # corners added at once. More make each step slower, and passes over all corners rarer
# More cuts need fewer steps, each with a larger subproblem.
CUTS_PER_STEP = 20
RECENT_CUT_COUNT = 200  # this many of the newest cuts are kept even if they are inactive
TOLERANCE = 1e-11  # on the predicted decrease, relative to the objective
SERIOUS_STEP_FRACTION = 0.1  # a step that achieves this fraction of the predicted decrease moves the proximal center
# The factors on the proximal weight after a serious step and after a null step.
SERIOUS_STEP_FACTOR = 0.3
NULL_STEP_FACTOR = 1.2
MIN_PROXIMAL_WEIGHT = 1e-4
METRIC_REGULARIZATION = 1e-12  # times a column's mean square: the minimum curvature, needed for collinear columns
INACTIVE_MULTIPLIER_TOL = 1e-10  # a cut or corner with a smaller multiplier is not part of the solution
MAX_CONSTRAINT_DISTANCE = 1e3  # in steps. A more distant constraint is omitted, since it would only harm the scaling
# The solution is scaled up by this fraction, which absorbs rounding errors in its margins and is negligible in its
# objective.
SOLUTION_SCALE_UP = 1e-10
MAX_ITERATIONS = 300  # for one pool
MAX_SUBPROBLEM_ITERATIONS = 50


class MinimaxSolution(NamedTuple):
    """The result of the bundle method. `b` is the intercept for the uncentered samples.

    `corner_weights` has an entry, and `alpha` a row, for each of the active `corners`.
    """

    w: Vector
    b: float
    corners: Array
    corner_weights: Vector
    alpha: Array
    iterations: int


def run_proximal_bundle(problem: WorstCaseHingeProblem) -> MinimaxSolution:
    """Return the solution of `problem`, or the best point so far if the deadline passes."""
    bundle = Bundle(problem)
    pool = np.empty(0, int)
    while True:
        losses = problem.bound_corner_losses(*bundle.compute_classifier())
        if pool.size:
            pool_has_worst_corner = losses.max() <= losses[pool].max() * (1 + TOLERANCE)
            if pool_has_worst_corner or not has_time_remaining():
                return bundle.build_solution()
            report_progress("adding corners")
        pool = np.union1d(pool, np.argsort(-losses)[:POOL_INCREMENT])
        bundle.minimize_over_pool(pool)


class Bundle:
    """The proximal center `u`, which is the best point so far, and the cuts.

    Cut `j` has the corner `cut_corners[j]`, the multiplier `cut_multipliers[j]`, and the row `cut_costs[j]`, which
    equals `cost` on the samples in the cut and 0 on the others.
    """

    def __init__(self, problem: WorstCaseHingeProblem) -> None:
        self.problem, self.nominal = problem, problem.nominal
        samples, cost = self.nominal.samples, self.nominal.cost
        sample_count, self.feature_count = samples.X.shape
        X = to_dense(samples.X)
        columns = np.c_[X, np.ones(sample_count)] if self.nominal.has_intercept else X
        self.A = samples.y[:, None] * columns
        is_weight = np.arange(self.A.shape[1]) < self.feature_count
        self.ridge = np.where(is_weight, self.nominal.ridge, 0.0)
        self.u = np.zeros(len(is_weight))
        self.iterations = 0
        self.table = IterationTable("proximal bundle", "objective", "model decrease", "proximal weight")
        self.cut_corners = np.empty(0, int)
        self.cut_costs = np.empty((0, sample_count))
        self.cut_multipliers = np.empty(0)
        # The metric measures a step by its change in the margins relative to their magnitude, and by its change in w
        # relative to the limit. `metric_factor` is its triangular factor.
        column_mean_squares = cost @ self.A**2
        margin_scale = cost @ (1 + np.abs(problem.Z).sum(axis=1))
        diagonal = METRIC_REGULARIZATION * np.where(column_mean_squares > 0, column_mean_squares, 1.0) / margin_scale**2
        diagonal[is_weight] += 1 / self.nominal.limit**2
        scaled_A = np.sqrt(cost)[:, None] * self.A / margin_scale
        self.metric_factor = np.linalg.qr(np.r_[scaled_A, np.diag(np.sqrt(diagonal))], "r")

    def minimize_over_pool(self, pool: Array) -> None:
        """Iterate until the cuts predict no decrease in the worst-case objective over the corners in `pool`."""
        target_margins = self.problem.compute_target_margins(pool)
        cost = self.nominal.cost
        trial_u = self.u
        objective, predicted_decrease, proximal_weight = np.inf, 0.0, 1.0
        for _ in range(MAX_ITERATIONS):
            r = target_margins - self.A @ trial_u
            losses = np.maximum(r, 0.0) @ cost
            trial_objective = losses.max() + self.ridge @ trial_u**2 / 2
            if trial_objective <= objective - SERIOUS_STEP_FRACTION * predicted_decrease:
                self.u, objective = trial_u, trial_objective
                proximal_weight = max(SERIOUS_STEP_FACTOR * proximal_weight, MIN_PROXIMAL_WEIGHT)
            else:
                proximal_weight *= NULL_STEP_FACTOR

            # Add a cut for each of the largest distinct losses, and drop the cuts that are both old and inactive.
            new_cut_indices = np.unique(-losses, return_index=True)[1][:CUTS_PER_STEP]
            cut_count = len(self.cut_multipliers)
            is_recent = np.arange(cut_count) >= cut_count - RECENT_CUT_COUNT
            is_kept = (self.cut_multipliers > INACTIVE_MULTIPLIER_TOL) | is_recent
            self.cut_corners = np.r_[self.cut_corners[is_kept], pool[new_cut_indices]]
            self.cut_costs = np.r_[self.cut_costs[is_kept], np.where(r[new_cut_indices] > 0, cost, 0.0)]

            offsets = np.vecdot(self.cut_costs, target_margins[np.searchsorted(pool, self.cut_corners)])
            slopes = self.cut_costs @ self.A
            trial_u, self.cut_multipliers = self._solve_subproblem(offsets, slopes, objective or 1.0, proximal_weight)
            predicted_decrease = objective - np.max(offsets - slopes @ trial_u) - self.ridge @ trial_u**2 / 2
            self.iterations += 1
            self.table.add_row(self.iterations, objective, predicted_decrease, proximal_weight)
            if not objective:  # zero is the minimum, and empty cuts certify it
                self.cut_costs[:] = 0.0
                break
            if not (predicted_decrease > TOLERANCE * objective and has_time_remaining()):
                break

    def _solve_subproblem(
        self, offsets: Vector, slopes: Array, objective_scale: float, proximal_weight: float
    ) -> tuple[Vector, Vector]:
        """Minimize `t + penalty + proximal term` subject to `t >= offsets - slopes u` and the limit.

        Return `u` and the multipliers of the cuts. The quadratic program is divided by `objective_scale`, and is posed
        in coordinates `z` in which its Hessian is the identity. Its constraints are `G (z, t) <= h`.
        """
        u, d, cut_count = self.u, self.feature_count, len(offsets)
        proximal_factor = np.sqrt(proximal_weight) * self.metric_factor
        hessian_factor = np.r_[proximal_factor, np.diag(np.sqrt(self.ridge / objective_scale))]
        T = np.linalg.inv(np.linalg.qr(hessian_factor, "r"))  # the step is T z
        cut_values = (offsets - slopes @ u) / objective_scale
        cut_rows = [-slopes @ T / objective_scale, -np.ones((cut_count, 1))]
        limit_rows = [np.r_[T[:d], -T[:d]], np.zeros((2 * d, 1))]
        G = np.block([cut_rows, limit_rows])
        h = np.r_[cut_values.max() - cut_values, self.nominal.limit - np.r_[u[:d], -u[:d]]]
        row_norms = np.linalg.norm(G, axis=1)
        kept_rows = np.flatnonzero(h < MAX_CONSTRAINT_DISTANCE * row_norms)
        scaled_G = sp.csc_array(G[kept_rows] / row_norms[kept_rows, None])
        scaled_h = h[kept_rows] / row_norms[kept_rows]
        P = sp.diags_array(np.r_[np.ones(len(u)), 0.0], format="csc")
        q = np.r_[self.ridge * u @ T / objective_scale, 1.0]

        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.max_iter = MAX_SUBPROBLEM_ITERATIONS
        settings.tol_feas = settings.tol_gap_abs = settings.tol_gap_rel = TOLERANCE / 10
        cones = [clarabel.NonnegativeConeT(len(kept_rows))]
        solution = clarabel.DefaultSolver(P, q, scaled_G, scaled_h, cones, settings).solve()
        multipliers = np.zeros(len(h))
        multipliers[kept_rows] = solution.z / row_norms[kept_rows]
        return u + T @ solution.x[:-1], multipliers[:cut_count]

    def compute_classifier(self) -> tuple[Vector, float]:
        """Return `w` and the intercept for the uncentered samples, scaled up so that rounding errors cause no loss."""
        w, b = np.split(self.u * (1 + SOLUTION_SCALE_UP), [self.feature_count])
        offset = self.nominal.samples.enclose_intercept_offset(w).value
        return self.nominal.clip_weights(w), float(b.sum() - offset)

    def build_solution(self) -> MinimaxSolution:
        """Return the classifier, with the multipliers of the cuts summed by corner and normalized."""
        corners, corner_index_by_cut = np.unique(self.cut_corners, return_inverse=True)
        # A row for each corner and a column for each cut.
        is_cut_of_corner = corner_index_by_cut == np.arange(len(corners))[:, None]
        cut_weights = np.where(is_cut_of_corner, np.fmax(self.cut_multipliers, TINY), 0.0)
        is_active = cut_weights.sum(axis=1) > INACTIVE_MULTIPLIER_TOL * cut_weights.sum()
        cut_weights = cut_weights[is_active] / cut_weights[is_active].sum()
        w, b = self.compute_classifier()
        alpha = cut_weights @ self.cut_costs
        return MinimaxSolution(w, b, corners[is_active], cut_weights.sum(axis=1), alpha, self.iterations)
