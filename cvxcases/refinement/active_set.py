"""Polishing: the exact optimum of a linear or quadratic program, from an estimate of its active set.

The active rows are treated as equations, and their KKT system is solved with iterative refinement in extended
precision. Violated rows then enter the active set, rows with a negative multiplier leave it, and the system is solved
again. This gives exact zeros, and requires no strictly feasible point. It performs poorly when many rows have both a
small slack and a small multiplier, since the initial estimate is then inaccurate.

B. Stellato et al., "OSQP: an operator splitting solver for quadratic programs", 2020, on polishing.
"""

import numpy as np

from cvxcases._utils.limits import has_time_remaining
from cvxcases._utils.linalg import TINY, Array, Triplets, Vector
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.highs_adapter import run_simplex
from cvxcases.solvers.kkt_solver import SMALL_SIZE, KktSolver
from cvxcases.verification.bounds import VerifiedBounds
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint

MAX_ACTIVE_SET_ITERATIONS = 6
DIVERGENCE_FACTOR = 10  # stop when the count of misclassified rows exceeds this multiple of its minimum so far
MAX_REFINEMENT_STEPS = 12
SMALL_ENTRY_PASS_COUNT = 6
# These are for the scaled KKT system. Without pivoting, a smaller value leaves only rounding error in the pivot of a
# linearly dependent row. A small system is factorized with pivoting.
UNPIVOTED_REGULARIZATION = 1e-7
PIVOTED_REGULARIZATION = 1e-11
# Entries below these fractions of the largest are set to zero. The second is tried if verification then fails.
COARSE_ZERO_THRESHOLD = 1e-11
FINE_ZERO_THRESHOLD = 1e-14


def polish_iterate(bounds: VerifiedBounds, iterate: Iterate) -> tuple[bool, bool]:
    """Compute the exact primal-dual pair near `iterate`, and submit it to `bounds`. A linear program's is a vertex.

    Return whether it was verified, and whether a more accurate iterate could still help. That cannot help once the KKT
    system of a consistent active set has been solved.
    """
    program = bounds.program
    x, z = iterate.x.value, iterate.z
    is_active = _estimate_active_set(program, iterate) if iterate.is_active is None else iterate.is_active
    is_active = program.is_equation | is_active
    needs_vertex = not program.P.nnz
    min_misclassified_count = np.inf
    for _ in range(MAX_ACTIVE_SET_ITERATIONS):
        if not has_time_remaining():
            break
        try:
            system = ActiveSetSystem(program, is_active)
        except RuntimeError:  # a zero pivot
            break
        solution = system.solve(x, z)
        is_misclassified = system.find_misclassified_rows(solution, COARSE_ZERO_THRESHOLD)
        if not is_misclassified.any() and needs_vertex:
            needs_vertex = False
            if vertex := _find_optimal_vertex(system, solution):
                x, z, is_active = vertex
                continue
        if not is_misclassified.any():
            refined_solution = system.refine_in_extended_precision(solution)
            for zero_threshold in (COARSE_ZERO_THRESHOLD, FINE_ZERO_THRESHOLD, FINE_ZERO_THRESHOLD**1.5):
                if _verify_solution(bounds, system, refined_solution, zero_threshold):
                    return True, False
            is_misclassified = system.find_misclassified_rows(refined_solution.value, 0.0)
        if not is_misclassified.any():
            if not system.has_converged:
                return False, True
            refined_solution = system.refine_in_extended_precision(system.recover_small_entries(solution))
            return _verify_solution(bounds, system, refined_solution, 0.0), False
        if not system.has_converged:  # the equations are inconsistent, so `solution` lies far along some ray
            is_misclassified = _find_blocking_rows(program, is_misclassified, is_active, (x, z), solution)
        misclassified_count = int(np.count_nonzero(is_misclassified))
        if misclassified_count > DIVERGENCE_FACTOR * min_misclassified_count:
            break
        is_active = is_active ^ is_misclassified
        min_misclassified_count = min(min_misclassified_count, misclassified_count)
    return False, True


class ActiveSetSystem:
    """The factorized KKT system of the rows `is_active` of `program`, in the unknowns `xz = (x, z)`.

    An active row with one entry is a variable bound. It is eliminated: it fixes its variable, and its multiplier
    cancels that variable's gradient. The system consists of the free columns and the general rows, which are the active
    rows with several entries. `has_multiplier` marks the bound rows and the general rows, and `has_converged` is
    whether the latest iterative refinement converged.
    """

    def __init__(self, program: ConicProgram, is_active: Array) -> None:
        self.program = program
        self.is_active = is_active
        A = program.A
        self.column_count = A.shape[1]
        entry_counts = program.row_entry_counts
        singleton_rows = np.flatnonzero(is_active & (entry_counts == 1))
        # Of several active bounds on one variable only the first is used, and an equation has priority.
        singleton_rows = singleton_rows[np.argsort(~program.is_equation[singleton_rows], kind="stable")]
        bound_row_by_column = np.full(self.column_count, -1)
        bound_row_by_column[A.indices[A.indptr[singleton_rows[::-1]]]] = singleton_rows[::-1]
        is_free = bound_row_by_column < 0
        is_general = is_active & (entry_counts > 1)
        self.fixed_columns = (~is_free).nonzero()[0]
        self.bound_rows = bound_row_by_column[self.fixed_columns]
        self.bound_coefficients = A.data[A.indptr[self.bound_rows]]
        self.free_columns = is_free.nonzero()[0]
        self.general_rows = is_general.nonzero()[0]
        self.has_multiplier = is_general.copy()
        self.has_multiplier[self.bound_rows] = True

        # Scale the rows to norm 1, then the objective to the median magnitude of the constraints, then the columns.
        reduced_A = program.entries.select_submatrix(is_general, is_free)
        reduced_P = Triplets.from_matrix(program.P).select_submatrix(is_free, is_free)
        self.row_scale = _compute_inverse_norms(np.bincount(reduced_A.row, reduced_A.data**2, self.general_rows.size))
        reduced_A.data[:] *= self.row_scale[reduced_A.row]
        squared_norms = np.bincount(reduced_A.col, reduced_A.data**2, self.free_columns.size)
        P_diagonal = reduced_P.diagonal()
        self.objective_scale = 1.0
        if reduced_P.data.size:
            ratios = np.sort((squared_norms / P_diagonal)[(P_diagonal > 0) & (squared_norms > 0)])
            if ratios.size:
                self.objective_scale = float(ratios[ratios.size // 2])
        self.column_scale = _compute_inverse_norms(squared_norms + self.objective_scale * P_diagonal)
        reduced_A.data[:] *= self.column_scale[reduced_A.col]
        reduced_P.data[:] *= self.objective_scale * self.column_scale[reduced_P.row] * self.column_scale[reduced_P.col]

        self.kkt_solver = KktSolver(reduced_P, reduced_A)
        self.regularization = PIVOTED_REGULARIZATION if self.kkt_solver.size <= SMALL_SIZE else UNPIVOTED_REGULARIZATION
        self.kkt_solver.factor(
            np.full(self.free_columns.size, self.regularization), np.full(self.general_rows.size, self.regularization)
        )

    def solve(self, x: Vector, z: Vector) -> Vector:
        """Return the solution `xz` nearest to `(x, z)`, in double precision and with its small entries set to zero."""
        xz = np.concatenate([x, np.where(self.has_multiplier, z, 0.0)])
        xz[self.fixed_columns] = self.program.b[self.bound_rows] / self.bound_coefficients
        return self.zero_small_entries(self._refine_solution(xz, 1e-9), COARSE_ZERO_THRESHOLD)

    def recover_small_entries(self, xz: Vector) -> Vector:
        """Return `xz` after several passes of refinement, each of which resolves smaller entries.

        A decaying solution, as in optimal control, has tiny entries that are not rounding errors.
        """
        for _ in range(SMALL_ENTRY_PASS_COUNT):
            xz = self._refine_solution(xz, 0.1)
        return xz

    def _refine_solution(self, xz: Vector, reduction_factor: float) -> Vector:
        """Return `xz` with its residuals, computed in double precision, reduced by `reduction_factor`."""
        program = self.program
        slack = program.b - program.A @ xz[: self.column_count]
        gradient = program.gradient.G @ xz + program.c
        return xz + self._compute_correction(slack, gradient, reduction_factor)

    def refine_in_extended_precision(self, xz: Vector) -> DoubleDouble:
        """Return `xz` together with the correction for its residuals, which are computed in extended precision."""
        slack = self.program.slack(DoubleDouble(xz[: self.column_count], np.zeros(self.column_count))).value
        gradient = self.program.gradient(DoubleDouble(xz, 0 * xz)).value
        return DoubleDouble(xz, self._compute_correction(slack, gradient, 1e-9))

    def zero_small_entries(self, xz: Vector, threshold: float) -> Vector:
        """Return `xz` with zeros for the entries of `x`, and of `z`, up to `threshold` times that vector's largest.

        Variables that a bound fixes are unchanged.
        """
        magnitudes = np.abs(xz)
        x_magnitudes = magnitudes[: self.column_count]
        is_small = magnitudes <= threshold * magnitudes[self.column_count :].max(initial=0.0)
        is_small[: self.column_count] = x_magnitudes <= threshold * x_magnitudes.max()
        is_small[self.fixed_columns] = False
        return np.where(is_small, 0.0, xz) + 0.0  # the addition converts -0.0 to 0.0

    def find_misclassified_rows(self, xz: Vector, tol: float) -> Array:
        """Return the mask of the inequalities that are active with a negative multiplier, or inactive and violated.

        `tol` is the violation that is tolerated, relative to the magnitude of the row's terms.
        """
        program = self.program
        x, z = xz[: self.column_count], xz[self.column_count :]
        is_violated = program.b - program.A @ x < -max(tol, 1e-15) * program.slack.compute_terms(x)
        is_misclassified = np.where(self.is_active, z < 0, is_violated) & ~program.is_equation
        # If an unused active bound is violated, it is tighter than the bound that fixes its variable: release that one.
        is_violated_unused_bound = self.is_active & ~self.has_multiplier & is_violated
        if is_violated_unused_bound.any():
            columns = program.A[is_violated_unused_bound].indices
            is_misclassified[self.bound_rows[np.isin(self.fixed_columns, columns)]] = True
        return is_misclassified & ~program.is_equation

    def find_undetermined_columns(self) -> Array:
        """Return the indices of the variables that the active rows do not determine.

        This is inverse iteration: the inverse of the regularized system amplifies the directions of the null space.
        """
        free_count = self.free_columns.size
        direction = _generate_generic_weights(free_count)
        for _ in range(3):
            rhs = np.concatenate([direction, np.zeros(self.general_rows.size)])
            direction = self.regularization * self.kkt_solver.solve(rhs)[:free_count]
        return self.free_columns[np.abs(direction) > 1e-6]

    def _compute_correction(self, slack: Vector, gradient: Vector, reduction_factor: float) -> Vector:
        """Return the step in `xz` that cancels `gradient` and the active rows' `slack`, and set `has_converged`.

        Iterative refinement runs until the residual has decreased by `reduction_factor`, or stalls.
        """
        program = self.program
        column_count = self.column_count
        free_count = self.free_columns.size
        step = np.zeros(column_count + len(slack))
        initial_norm = 0.0
        previous_norm = np.inf
        slack_residual = slack
        gradient_residual = gradient
        for _ in range(MAX_REFINEMENT_STEPS):
            rhs_x = -self.objective_scale * self.column_scale * gradient_residual[self.free_columns]
            rhs_z = self.row_scale * slack_residual[self.general_rows]
            rhs = np.concatenate([rhs_x, rhs_z])
            residual_norm = float(np.abs(rhs).max(initial=0.0))
            initial_norm = initial_norm or residual_norm
            if not reduction_factor * initial_norm < residual_norm < 0.7 * previous_norm:
                break
            previous_norm = residual_norm
            scaled_step = self.kkt_solver.solve(rhs)
            step[self.free_columns] += self.column_scale * scaled_step[:free_count]
            step[column_count + self.general_rows] += self.row_scale * scaled_step[free_count:] / self.objective_scale
            slack_residual = slack - program.A @ step[:column_count]
            gradient_residual = gradient + program.gradient.G @ step
        self.has_converged = residual_norm <= np.sqrt(reduction_factor) * initial_norm
        step[column_count + self.bound_rows] -= gradient_residual[self.fixed_columns] / self.bound_coefficients
        return step


def _estimate_active_set(program: ConicProgram, iterate: Iterate) -> Array:
    """Return the mask of the rows whose multiplier at `iterate` exceeds their slack, each relative to a typical one."""
    x = iterate.x.high
    row_norms = program.row_sums + TINY
    s = np.abs(iterate.s) / row_norms
    z = np.abs(iterate.z) * row_norms
    primal_dual_ratio = np.abs(x).sum() / (np.abs(program.c + program.P @ x).sum() + TINY)
    if not 0 < primal_dual_ratio < 1e30:
        primal_dual_ratio = 1.0
    has_zero_slack = iterate.s <= FINE_ZERO_THRESHOLD * program.slack.compute_terms(x)  # as at a degenerate vertex
    return has_zero_slack | (z * primal_dual_ratio > s)


def _find_blocking_rows(
    program: ConicProgram, is_misclassified: Array, is_active: Array, start: tuple[Vector, Vector], end_xz: Vector
) -> Array:
    """Return the mask of the misclassified rows whose slack or multiplier reaches zero first: the ratio test.

    The step goes from `start`, a pair `(x, z)`, to `end_xz`. Ratios up to 3 times the smallest count as ties.
    """
    start_x, start_z = start
    end_x, end_z = np.split(end_xz, [program.c.size])
    start_values = np.where(is_active, start_z, program.b - program.A @ start_x)
    end_values = np.where(is_active, end_z, program.b - program.A @ end_x)
    changes = np.abs(start_values - end_values) + TINY
    ratios = np.where(is_misclassified, np.maximum(start_values, 0.0) / changes, np.inf)
    return is_misclassified & (ratios <= 3 * ratios.min())


def _verify_solution(
    bounds: VerifiedBounds, system: ActiveSetSystem, solution: DoubleDouble, zero_threshold: float
) -> bool:
    """Submit `solution` to `bounds` as a complementary pair, and return whether it was verified.

    Its entries up to `zero_threshold` times the largest are first set to zero.
    """
    program = bounds.program
    column_count = system.column_count
    is_zero = system.zero_small_entries(solution.value, zero_threshold) == 0
    xz = DoubleDouble(np.where(is_zero, 0.0, solution.high), np.where(is_zero, 0.0, solution.low))
    x = DoubleDouble(xz.high[:column_count], xz.low[:column_count])
    z = xz.value[column_count:]
    s = np.where(system.has_multiplier | program.is_equation, 0.0, np.maximum(program.slack(x).value, 0.0))
    return bounds.update_complementary_pair(PrimalPoint(x, s), DualPoint(xz, z))


def _find_optimal_vertex(system: ActiveSetSystem, xz: Vector) -> tuple[Vector, Vector, Array] | None:
    """Return a vertex `x` of the optimal face that contains `xz`, with `z` and the mask of its active rows.

    Return None if the face is a single point, or if no vertex is found.
    """
    columns = system.find_undetermined_columns()
    if not columns.size:
        return None
    program = system.program
    x, z = np.split(xz.copy(), [system.column_count])
    A = program.A[:, columns]
    rows = np.flatnonzero(np.diff(A.indptr))
    A = A[rows]
    is_equation = system.is_active[rows]
    slack = np.where(is_equation, 0.0, (program.b - program.A @ x)[rows])
    # With generic weights, the weighted sum of the slacks has its minimum at a unique vertex.
    weights = np.where(is_equation, 0.0, _generate_generic_weights(rows.size) / abs(A).sum(axis=1))
    face_program = ConicProgram.from_linear_data(-weights @ A, A, slack, is_equation)
    if not weights.any():
        return None
    iterate = run_simplex(face_program)
    if iterate is None:
        return None
    is_active = system.is_active.copy()
    is_active[rows] |= iterate.s <= 1e-9 * face_program.slack.compute_terms(iterate.x.high)
    x[columns] += iterate.x.high
    return x, z, is_active


def _generate_generic_weights(size: int) -> Vector:
    """Return `size` deterministic numbers between 1 and 2, no small subset of which has a simple linear relation."""
    return 1 + np.sqrt(np.arange(size) + np.pi) * 1e3 % 1


def _compute_inverse_norms(squared_norms: Vector) -> Vector:
    """Return `1 / sqrt(squared_norms)`, with 1 for a norm of zero."""
    return 1 / np.sqrt(np.where(squared_norms > 0, squared_norms, 1.0))
