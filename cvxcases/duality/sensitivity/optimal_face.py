"""The optimal face of a program or of its dual, as a polyhedron around one optimal point.

One rank test finds the entries that are constant on the face, which most entries are. Every other query is a linear
program that HiGHS warm-starts from the previous basis, unless the ratio test of one basis answers it.
The method is slow if thousands of entries are degenerate, because each of them needs its own linear program.

B. Jansen, J. J. de Jong, C. Roos and T. Terlaky, "Sensitivity analysis in linear programming: just be careful!",
European Journal of Operational Research 101, 1997.
"""

from contextlib import suppress
from typing import NamedTuple

import highspy
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvxcases._utils.limits import report_progress
from cvxcases._utils.linalg import Array, Triplets, Vector
from cvxcases._utils.threads import WorkerThread, cached_property
from cvxcases.duality.sensitivity.simplex import LP_TOL, ZERO_THRESHOLD, SimplexSolver
from cvxcases.solvers.kkt_solver import KktSolver
from cvxcases.verification.residuals import compute_row_maxima

# A singular value below these counts as zero. The normal of a curved cone is accurate to half of the digits at best.
POLYHEDRAL_RANK_TOL, CURVED_RANK_TOL = 1e-6, 2e-4
PROJECTION_COUNT = 6  # the iterations of the regularized projection onto a null space
MAX_SEPARATE_LP_COUNT = 10  # up to this many directions, a linear program for each is cheaper than more ratio tests


class EntryMasks(NamedTuple):
    """Boolean masks over the entries of a face's point."""

    is_nonnegative: Array
    is_fixed: Array
    is_curved: Array


class OptimalFace:
    """The points `point + B d` with `M d = 0`, whose `is_nonnegative` entries are nonnegative.

    The `is_fixed` entries keep their values. An `is_curved` entry lies in a cone that is omitted here, so in those
    entries the polyhedron is an outer approximation of the face.

    `B` scales the entries, and may combine those that have no sign constraint. `row_transform` does the same for a
    right-hand side of `M d = 0`.
    """

    def __init__(
        self,
        M: sp.sparray,
        B: sp.sparray,
        row_transform: sp.sparray,
        point: Vector,
        masks: EntryMasks,
        worker: WorkerThread,
    ) -> None:
        self.worker = worker
        self.is_nonnegative, self.is_fixed, self.is_curved = masks
        self.B = sp.csr_array(B)
        self.lower = np.where(self.is_nonnegative, -point / B.diagonal(), -np.inf)  # the lower bounds on `d`
        self.M, row_factors = _normalize_rows(M)
        row_scaling = sp.diags_array(row_factors, format="csr")[: row_transform.shape[0]]
        self._rhs_transform = sp.csr_array(row_transform.T @ row_scaling)
        self._maximum_cache: dict[tuple[bytes, bytes], tuple[float, Array]] = {}

    @cached_property
    def is_varying(self) -> Array:
        """A mask of the point's entries that vary over the face. It may include some that are constant."""
        return abs(self.B) @ np.where(self._is_free, 1.0, 0.0) > 0

    @cached_property
    def _is_free(self) -> Array:
        """A mask of the entries of `d` that the equations and `is_fixed` do not force to be zero."""
        return ~(np.abs(self._null_space_samples).max(axis=0) < LP_TOL)

    @cached_property
    def _null_space_samples(self) -> Array:
        """Two random vectors, projected onto the null space of the columns of `M` that are not fixed."""
        M, _ = _normalize_rows(self.M[:, ~self.is_fixed])
        m, n = M.shape
        tol = CURVED_RANK_TOL if (self.is_curved & ~self.is_fixed).any() else POLYHEDRAL_RANK_TOL
        samples = np.where(self.is_fixed, 0.0, np.random.default_rng(0).standard_normal((2, self.lower.size)))
        with suppress(RuntimeError):  # a zero pivot
            kkt_solver = KktSolver(Triplets.from_matrix(sp.csr_array((n, n))), Triplets.from_matrix(M))
            kkt_solver.factor(np.full(n, tol), np.full(m, tol))
            for _ in range(PROJECTION_COUNT):
                for sample in samples:
                    sample[~self.is_fixed] -= kkt_solver.solve(np.r_[np.zeros(n), M @ sample[~self.is_fixed]])[:n]
        return samples

    @cached_property
    def _is_polyhedral(self) -> Array:
        """A mask of the entries of `d` that no chain of equations connects to a free curved entry."""
        pattern = abs(self.M) @ sp.diags_array(self._is_free.astype(float))
        pattern.eliminate_zeros()
        _, components = connected_components(sp.block_array([[None, pattern.T], [pattern, None]]), directed=False)
        column_components = components[: self.lower.size]
        return ~np.isin(column_components, column_components[self._is_free & self.is_curved])

    def compute_max_increase(self, indices: Array, weights: Vector) -> tuple[float, Array]:
        """Return the maximum increase of `weights @ point[indices]` over the face, or NaN if it is unknown.

        Also return a mask of the `is_nonnegative` entries that are positive at the maximizer.
        """
        objective = self.B[indices].T @ weights
        columns = np.flatnonzero(self._is_free & (objective != 0))
        if not columns.size:
            return 0.0, self.is_nonnegative & (self.lower < 0)
        column_weights = objective[columns]
        if not self._is_polyhedral[columns].all():
            # The terms may cancel, as those of the two copies of a Hermitian matrix do.
            terms = self._null_space_samples[:, columns] * column_weights
            is_constant = (np.abs(terms.sum(axis=1)) <= CURVED_RANK_TOL * np.abs(terms).sum(axis=1)).all()
            return 0.0 if is_constant else np.nan, self.is_nonnegative
        scale = float(np.abs(column_weights).max())
        unit_weights = column_weights / scale
        key = columns.tobytes(), unit_weights.tobytes()
        if key not in self._maximum_cache:
            is_included, solver = self._reduced_solver
            maximum, reduced_d = solver.maximize_objective(np.cumsum(is_included)[columns] - 1, unit_weights)
            d = np.zeros(self.lower.size)
            d[is_included] = reduced_d
            tolerance = LP_TOL * np.abs(d) + np.where(d != 0, ZERO_THRESHOLD / 10 * np.abs(d).max(), 0.0)
            is_positive = d - self.lower > tolerance
            self._maximum_cache[key] = maximum, np.packbits(self.is_nonnegative & is_positive)
        maximum, packed_mask = self._maximum_cache[key]
        return scale * maximum, np.unpackbits(packed_mask, count=self.lower.size).view(bool)

    def compute_max_steps(self, directions: sp.csr_array, is_fixed: Array | None = None) -> Vector:
        """Return, for each row `r` of `directions`, the largest `t` for which `M d = t r` has a feasible `d`.

        `is_fixed` marks the entries of `d` that must be zero. It defaults to the face's own mask.
        """
        directions = sp.csr_array(directions @ self._rhs_transform)
        is_fixed = self.is_fixed if is_fixed is None else is_fixed
        max_steps = np.where(self._find_trivially_unbounded(directions, is_fixed), np.inf, np.nan)
        if np.isnan(max_steps).any() and is_fixed is self.is_fixed:
            has_one_nonzero = np.diff(directions.indptr) == 1
            offsets = directions.indptr[:-1][has_one_nonzero]
            rows, rates = directions.indices[offsets], directions.data[offsets]
            ratio_test_steps = self._unit_vector_steps[np.where(rates > 0, 0, 1), rows] / np.abs(rates)
            max_steps[has_one_nonzero] = np.fmax(max_steps[has_one_nonzero], ratio_test_steps)
            is_pending = np.isnan(max_steps) & ~has_one_nonzero
            if is_pending.sum() > MAX_SEPARATE_LP_COUNT:
                max_steps[is_pending] = self._run_ratio_tests(directions[is_pending])[0, self.M.shape[0] :]
        for k in np.flatnonzero(np.isnan(max_steps)):
            report_progress(f"range {k + 1} of {len(max_steps)}")
            nonzeros = slice(*directions.indptr[k : k + 2])
            rows, values = directions.indices[nonzeros], directions.data[nonzeros]
            max_steps[k] = self._full_solver.compute_max_step(rows, values, is_fixed)
        return max_steps

    @cached_property
    def _reduced_solver(self) -> tuple[Array, SimplexSolver]:
        """The mask of the free polyhedral columns, and a solver over only those, to optimize over the face."""
        is_included = self._is_free & self._is_polyhedral
        M, _ = _normalize_rows(self.M[:, is_included])
        return is_included, SimplexSolver(M[np.diff(M.indptr) > 0], self.lower[is_included], self.worker)

    @cached_property
    def _full_solver(self) -> SimplexSolver:
        """A solver over all the columns, for a nonzero right-hand side."""
        return SimplexSolver(self.M, self.lower, self.worker)

    def _find_trivially_unbounded(self, directions: sp.csr_array, is_fixed: Array) -> Array:
        """Return a mask of the `directions` that need only an increase of entries that each appear in one row.

        An example is the relaxation of a nonbinding constraint, which only increases its slack.
        """
        direction_indices, rows, rates, (direction_count, _) = Triplets.from_matrix(directions)
        singletons = self._column_singletons
        is_usable = ~is_fixed[singletons.col]
        has_singleton = np.zeros((2, self.M.shape[0]), bool)  # by sign, positive first, and by row
        has_singleton[np.where(singletons.data > 0, 0, 1)[is_usable], singletons.row[is_usable]] = True
        is_blocking = ~has_singleton[np.where(rates > 0, 0, 1), rows]
        return np.bincount(direction_indices[is_blocking], minlength=direction_count) == 0

    @cached_property
    def _column_singletons(self) -> Triplets:
        """The entries of `M` that are the only nonzero in their column."""
        entries = Triplets.from_matrix(self.M)
        is_singleton = np.bincount(entries.col)[entries.col] == 1
        return Triplets(entries.row[is_singleton], entries.col[is_singleton], entries.data[is_singleton], entries.shape)

    @cached_property
    def _unit_vector_steps(self) -> Array:
        return self._run_ratio_tests(sp.csr_array((0, self.M.shape[0])))

    def _run_ratio_tests(self, directions: sp.csr_array) -> Array:
        """Return the maximum steps from one basis: forward in row 0, and backward in row 1.

        There is a column for each unit vector, and then one for each row of `directions`. A step is NaN if the leaving
        variable varies over the face, because another basis may then allow a longer step.
        """
        m = self.M.shape[0]
        n = np.count_nonzero(~self.is_fixed)
        direction_count = directions.shape[0]
        M = sp.hstack([self.M[:, ~self.is_fixed], -directions.T], format="csr")
        solver = SimplexSolver(M, np.r_[self.lower[~self.is_fixed], np.zeros(direction_count)], self.worker)
        solver.set_fixed_columns(np.arange(n + direction_count) >= n)
        basis = highspy.HighsBasis()
        basic, nonbasic = highspy.HighsBasisStatus.kBasic, highspy.HighsBasisStatus.kLower
        basis.col_status = [basic] * n + [nonbasic] * direction_count
        basis.row_status = [nonbasic] * m
        solver.highs.setBasis(basis)  # HiGHS removes or adds variables to make it a valid basis
        unknown_steps = np.full((2, m + direction_count), np.nan)
        if solver.solve_program() != 0:
            return unknown_steps
        _, ranging = solver.highs.getRanging()
        if not ranging.valid:
            return unknown_steps
        basis = solver.highs.getBasis()
        is_basic = [status == basic for status in basis.row_status + basis.col_status[n:]]
        records = (ranging.row_bound_up, ranging.col_bound_up), (ranging.row_bound_dn, ranging.col_bound_dn)
        end = n + direction_count
        steps = np.abs([rows.value_[:m] + columns.value_[n:end] for rows, columns in records])
        leaving_variables = np.array([rows.ou_var_[:m] + columns.ou_var_[n:end] for rows, columns in records])
        constant_variables = np.flatnonzero(~self._is_free[~self.is_fixed])
        is_maximal = np.isinf(steps) | np.isin(leaving_variables, constant_variables)
        return np.where(is_maximal & np.logical_not(is_basic), steps, np.nan)


def _normalize_rows(M: sp.sparray) -> tuple[sp.csr_array, Vector]:
    """Return `M` with each row's largest magnitude scaled to about 1, and the row factors, which are powers of two."""
    M = sp.csr_array(M)
    row_maxima = compute_row_maxima(abs(M), np.ones(M.shape[1]))
    factors = np.exp2(-np.rint(np.log2(np.where(row_maxima > 0, row_maxima, 1.0))))
    return sp.csr_array(sp.diags_array(factors) @ M), factors
