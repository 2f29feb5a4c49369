"""A sequence of linear programs over one polyhedron, solved by HiGHS's primal simplex method with warm starts."""

from typing import Any

import highspy
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector
from cvxcases._utils.threads import WorkerThread

LP_TOL = 1e-9
ZERO_THRESHOLD = 1e-12
MIN_RAY_SLOPE = 1e-3  # an objective with a smaller relative slope along a known ray gets its own linear program
HIGHS_OPTIONS: dict[str, Any] = {
    "output_flag": False,
    "threads": 1,
    "presolve": "off",
    "solver": "simplex",
    "simplex_strategy": 4,  # the primal simplex method, which takes half the time on these programs
    "small_matrix_value": ZERO_THRESHOLD,
    "primal_feasibility_tolerance": LP_TOL,
    "dual_feasibility_tolerance": LP_TOL,
}
# `d = 0` is feasible, so "unbounded or infeasible" means unbounded.
UNBOUNDED_STATUSES = (highspy.HighsModelStatus.kUnbounded, highspy.HighsModelStatus.kUnboundedOrInfeasible)


class SimplexSolver:
    """Solve linear programs over `M d = 0` and `d >= lower`. The result is NaN if HiGHS fails."""

    def __init__(self, M: sp.csr_array, lower: Vector, worker: WorkerThread) -> None:
        self.M, self.lower, self.worker = M, lower, worker
        self.is_fixed = np.zeros(lower.size, bool)
        # One ray often serves many objectives: in a network, all node prices can increase together.
        self._last_ray = np.zeros(lower.size)
        self.highs: Any = highspy.Highs()  # its type stubs lack some methods
        for name, value in HIGHS_OPTIONS.items():
            self.highs.setOptionValue(name, value)
        self.highs.setOptionValue("simplex_iteration_limit", 1000 + 20 * sum(M.shape))
        self.highs.addVars(lower.size, lower, np.full(lower.size, np.inf))
        self.highs.addRows(M.shape[0], np.zeros(M.shape[0]), np.zeros(M.shape[0]), M.nnz, M.indptr, M.indices, M.data)

    def set_fixed_columns(self, is_fixed: Array) -> None:
        """Fix `d[is_fixed]` at zero, and restore the bounds of the other columns."""
        changed = np.flatnonzero(is_fixed != self.is_fixed)
        self.is_fixed = is_fixed
        lower = np.where(is_fixed[changed], 0.0, self.lower[changed])
        upper = np.where(is_fixed[changed], 0.0, np.inf)
        self.highs.changeColsBounds(changed.size, changed, lower, upper)

    def maximize_objective(self, columns: Array, weights: Vector) -> tuple[float, Vector]:
        """Return the maximum of `weights @ d[columns]`, and the maximizer `d`, which is zero unless that is finite."""
        if self._last_ray[columns] @ weights > MIN_RAY_SLOPE * np.abs(weights).sum():
            return np.inf, np.zeros(self.lower.size)
        self.highs.changeColsCost(columns.size, columns, -weights)
        maximum = self.solve_program()
        if maximum == np.inf and not self._store_accurate_ray():
            self.highs.clearSolver()  # the updated factorization may have lost accuracy
            maximum = self.solve_program()
            if maximum == np.inf and not self._store_accurate_ray():
                maximum = np.nan
        d = np.array(self.highs.getSolution().col_value) if np.isfinite(maximum) else np.zeros(self.lower.size)
        self.highs.changeColsCost(columns.size, columns, 0 * weights)
        return maximum, d

    def _store_accurate_ray(self) -> bool:
        """Store HiGHS's ray and return True, if it passes a tighter test, which tells nearly parallel rows apart."""
        _, has_ray, ray = self.worker.run(self.highs.getPrimalRay)  # this call may solve again
        violation = np.r_[np.abs(self.M @ ray), -ray[np.isfinite(self.lower)]].max(initial=0.0)
        if not (has_ray and violation <= 10 * ZERO_THRESHOLD * np.abs(ray).max()):
            return False
        self._last_ray = ray / np.abs(ray).max()
        return True

    def compute_max_step(self, rows: Array, values: Vector, is_fixed: Array) -> float:
        """Return the largest `t` with `M d = t r` and `d[is_fixed] = 0`, where `r` has `values` in `rows`."""
        self.set_fixed_columns(is_fixed)
        scale = float(np.abs(values).max())
        self.highs.addCol(-1.0, 0.0, np.inf, rows.size, rows, -values / scale)
        scaled_step = self.solve_program()
        # Fix the column of `t` instead of deleting it, so that the basis stays valid.
        self.highs.changeColBounds(self.highs.getNumCol() - 1, 0.0, 0.0)
        return scaled_step / scale

    def solve_program(self) -> float:
        """Return the maximum of the negated costs: nonnegative, infinite if it is unbounded, or NaN on failure."""
        for _ in range(2):  # the second attempt is a cold start
            self.worker.run(self.highs.run)
            status = self.highs.getModelStatus()
            if status in UNBOUNDED_STATUSES:
                return np.inf
            if status == highspy.HighsModelStatus.kOptimal:
                return max(0.0, -self.highs.getObjectiveValue())
            self.highs.clearSolver()
        return np.nan
