"""The adapter for Clarabel. It checks the memory requirement first, and stops at the time limit or on a signal."""

from collections.abc import Generator, Iterator
from typing import Any

import clarabel
import numpy as np
import qdldl
import scipy.sparse as sp

from cvxcases._utils.limits import (
    BYTES_PER_NONZERO,
    IterationTable,
    has_available_memory,
    has_time_remaining,
    require_memory,
)
from cvxcases._utils.linalg import Array
from cvxcases.core.cones import Semidefinite
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.preconditioning import convert_to_standard_form

# Iterative refinement takes a third of Clarabel's time. On well-conditioned data, feasibility restoration replaces it.
NO_REFINEMENT_OPTIONS = {"iterative_refinement_enable": False}
# Clarabel's default regularization of 1e-8 dominates the data along a direction in which that is nearly singular.
HIGH_ACCURACY_OPTIONS: dict[str, Any] = {
    "static_regularization_constant": 1e-20,
    "iterative_refinement_max_iter": 50,
    "iterative_refinement_stop_ratio": 1.1,
    "iterative_refinement_reltol": 1e-15,
    "iterative_refinement_abstol": 1e-15,
    "chordal_decomposition_enable": False,
}
# With a relative tolerance, which an optimum of zero never meets, the solver also stops at this absolute gap.
MIN_ABSOLUTE_GAP = 1e-13
# Relative accuracy is harder to reach on an optimum below 1, so its tolerance is up to this many times larger.
SMALL_OPTIMUM_TOL_FACTOR = 10
# Up to this order a semidefinite cone is cheap with or without chordal decomposition, so its cliques are not computed.
MAX_SMALL_CONE_ORDER = 12
# For each semidefinite cone, Clarabel forms a dense square block of the KKT matrix with one row for each of its rows.
BYTES_PER_BLOCK_ENTRY = 55

STATUS_BY_CLARABEL_STATUS = {
    "Solved": SolverStatus.SOLVED,
    "PrimalInfeasible": SolverStatus.INFEASIBLE,
    "AlmostPrimalInfeasible": SolverStatus.INFEASIBLE,
    "DualInfeasible": SolverStatus.UNBOUNDED,
    "AlmostDualInfeasible": SolverStatus.UNBOUNDED,
}
# Each function converts a `Cone` of that kind to a list of Clarabel's cones.
CONE_CONVERTER_BY_KIND = {
    "zero": lambda cone: [clarabel.ZeroConeT(cone.rows.size)],
    "nonneg": lambda cone: [clarabel.NonnegativeConeT(cone.rows.size)],
    "soc": lambda cone: [clarabel.SecondOrderConeT(cone.rows.shape[1])] * len(cone.rows),
    "psd": lambda cone: [clarabel.PSDTriangleConeT(cone.order)] * len(cone.rows),
    "exp": lambda cone: [clarabel.ExponentialConeT()] * len(cone.rows),
    "power": lambda cone: [_build_power_cone(alpha, cone.rows.shape[1]) for alpha in cone.alpha],
}


def run_clarabel(program: ConicProgram, tol: float, *, is_tol_relative: bool = False, **options: Any) -> Iterate:
    """Solve `program` to the tolerance `tol`, and return the last iterate. `options` are Clarabel's settings.

    Clarabel's gap tolerance is absolute for an optimum below 1. With `is_tol_relative` it is relative there too.
    Raise `TooLargeError` if the estimated memory is not available, even with chordal decomposition.
    """
    require_memory(
        estimate_memory_bytes(program, uses_chordal_decomposition=True),
        "Solving this problem with Clarabel",
        "Make its semidefinite cones smaller, or use problem.solve(solver='SCS'), whose solution is not certified.",
    )
    uses_chordal_decomposition = options.get("chordal_decomposition_enable", True)
    if not has_available_memory(estimate_memory_bytes(program, uses_chordal_decomposition=uses_chordal_decomposition)):
        options = options | {"chordal_decomposition_enable": True}
    standard_program, restore_iterate = convert_to_standard_form(program)
    return restore_iterate(_solve_standard_form(standard_program, tol, is_tol_relative, options))


def convert_status(clarabel_status: Any) -> SolverStatus:
    """Return the `SolverStatus` that corresponds to `clarabel_status`."""
    return STATUS_BY_CLARABEL_STATUS.get(str(clarabel_status), SolverStatus.UNFINISHED)


def estimate_memory_bytes(program: ConicProgram, *, uses_chordal_decomposition: bool) -> float:
    """Return an estimate of the memory that Clarabel requires for `program`.

    `uses_chordal_decomposition` assumes chordal decomposition, which splits a semidefinite cone into its sparsity
    pattern's cliques.
    """
    block_entry_count = sum(
        dimension**2 for dimension in _generate_block_dimensions(program, uses_chordal_decomposition)
    )
    return BYTES_PER_NONZERO * (program.A.nnz + program.P.nnz) + BYTES_PER_BLOCK_ENTRY * block_entry_count


def estimate_block_operations(program: ConicProgram) -> float:
    """Return the operation count, per iteration, of factorizing the dense blocks of the semidefinite cones."""
    return sum(dimension**3 for dimension in _generate_block_dimensions(program, uses_chordal_decomposition=True)) / 3


def _generate_block_dimensions(program: ConicProgram, uses_chordal_decomposition: bool) -> Iterator[float]:
    """Yield the dimension of the dense block of each semidefinite cone or, with `uses_chordal_decomposition`, of each
    clique.
    """
    cones = [cone for cone in program.cones if isinstance(cone, Semidefinite)]
    if not cones:
        return
    is_nonzero = (program.row_entry_counts > 0) | (program.b != 0)
    for cone in cones:
        is_split = uses_chordal_decomposition and cone.order > MAX_SMALL_CONE_ORDER
        for rows in cone.rows:
            orders = _estimate_clique_sizes(cone, is_nonzero[rows]).tolist() if is_split else [cone.order]
            for order in orders:
                yield order * (order + 1) / 2


def _estimate_clique_sizes(cone: Semidefinite, is_nonzero: Array) -> Array:
    """Return the clique sizes of the Cholesky factor of the sparsity pattern `is_nonzero`, a mask of `cone`'s entries.

    A column of the factor with one entry fewer than the previous column is counted in that column's clique.
    """
    if is_nonzero.mean() > 0.5:
        return np.array([cone.order])
    i, j, _ = cone.triangle
    pattern = sp.csc_array((np.ones(is_nonzero.sum()), (j[is_nonzero], i[is_nonzero])), shape=(cone.order, cone.order))
    factor = qdldl.Solver(sp.csc_array(pattern + cone.order * sp.eye_array(cone.order)), upper=True).factors()[0]
    column_counts = np.diff(factor.indptr) + 1
    return column_counts[np.r_[True, column_counts[1:] != column_counts[:-1] - 1]]


def _solve_standard_form(program: ConicProgram, tol: float, is_tol_relative: bool, options: dict[str, Any]) -> Iterate:
    """Run Clarabel on `program`, which is in standard form. If Clarabel panics, the iterate's `x` is nan."""
    settings = clarabel.DefaultSettings()
    gap_tol = MIN_ABSOLUTE_GAP if is_tol_relative else tol  # the termination callback applies the relative tolerance
    default_options = {"verbose": False, "tol_gap_abs": gap_tol, "tol_gap_rel": gap_tol, "tol_feas": tol}
    for name, value in (default_options | options).items():
        setattr(settings, name, value)
    # Clarabel requires the rows of each cone to be consecutive.
    row_order = np.concatenate([np.zeros(0, int), *(cone.rows.ravel() for cone in program.cones)])
    A = program.reorder_rows(row_order)
    cones = [converted for cone in program.cones for converted in CONE_CONVERTER_BY_KIND[cone.kind](cone)]
    exceptions: list[BaseException] = []
    termination_check = _check_termination(exceptions, tol if is_tol_relative else 0.0)
    next(termination_check)  # advance to the first `yield`, inside the generator's `try`
    try:
        # `P` is symmetric, so its CSR arrays equal the CSC arrays that Clarabel reads.
        solver = clarabel.DefaultSolver(program.P, program.c, A, program.b[row_order], cones, settings)
        solver.set_termination_callback(termination_check.send)
        solution = solver.solve()
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # a Rust panic, whose class cannot be imported
            raise
        solution = None
    if exceptions:
        raise exceptions[0]
    if solution is None:
        return Iterate(SolverStatus.UNFINISHED, DoubleDouble.from_sum(np.nan * program.c), program.b, program.b)
    x = DoubleDouble.from_sum(np.array(solution.x))
    s, z = np.empty((2, row_order.size))
    s[row_order] = solution.s
    z[row_order] = solution.z
    return Iterate(convert_status(solution.status), x, s, z, solution.iterations)


def _check_termination(exceptions: list[BaseException], relative_tol: float) -> Generator[bool, Any, None]:
    """Receive Clarabel's `info` after each iteration, and yield whether to stop. `send` is the termination callback.

    It stops at the time limit, at a gap and residuals within `relative_tol` (never, if that is 0), and on an exception.
    Clarabel discards an exception from its callback, so that is appended to `exceptions` for the caller to raise.

    This must be a generator in order to handle signals. A signal that arrives during Clarabel's native code stays
    pending until Python code runs again, which is on entry to the callback. A plain function would get the handler's
    exception, such as `KeyboardInterrupt`, before it entered its `try`, and Clarabel would discard it. A generator
    resumes at a `yield` that is already inside its `try`.
    """
    table = IterationTable("Clarabel", "objective", "relative gap", "primal residual", "dual residual")
    try:
        info = yield False
        while True:
            objective_magnitude = abs(info.cost_primal)
            gap_scale = max(objective_magnitude, min(SMALL_OPTIMUM_TOL_FACTOR * objective_magnitude, 1.0))
            is_solved = (
                max(info.res_primal, info.res_dual) < relative_tol
                and info.gap_abs < relative_tol * gap_scale
                and info.ktratio < 1
            )
            table.add_row(info.iterations, info.cost_primal, info.gap_rel, info.res_primal, info.res_dual)
            info = yield is_solved or not has_time_remaining()
    except GeneratorExit:
        raise
    except BaseException as exception:
        exceptions.append(exception)
        yield True


def _build_power_cone(alpha: Array, dimension: int) -> Any:
    """Return Clarabel's power cone with the exponents `alpha`. It is the generalized one unless `dimension` is 3."""
    if dimension == 3:
        return clarabel.PowerConeT(alpha[0])
    return clarabel.GenPowerConeT(list(alpha), dimension - len(alpha))
