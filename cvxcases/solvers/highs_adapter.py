"""The adapter for the simplex method of HiGHS, which gives a vertex of a linear program."""

from functools import partial
from typing import Any

import highspy
import numpy as np

from cvxcases._utils.limits import get_remaining_seconds, report_progress
from cvxcases._utils.threads import WorkerThread
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.preconditioning import convert_to_standard_form
from cvxcases.solvers.variable_bounds import VariableBounds, solve_with_variable_bounds

FIXED_OPTIONS = {"output_flag": False, "threads": 1, "primal_feasibility_tolerance": 1e-10}
DEFAULT_OPTIONS = {"simplex_iteration_limit": 20_000, "dual_feasibility_tolerance": 1e-10}


def run_simplex(program: ConicProgram, options: dict[str, Any] = DEFAULT_OPTIONS) -> Iterate | None:
    """Return an optimal vertex of the linear `program`, or None if HiGHS, with those `options`, does not find one."""
    report_progress("simplex method")
    standard_program, restore_iterate = convert_to_standard_form(program)
    iterate = solve_with_variable_bounds(standard_program, partial(_call_highs, options=options))
    return restore_iterate(iterate) if iterate.status is SolverStatus.SOLVED else None


def _call_highs(program: ConicProgram, bounds: VariableBounds, options: dict[str, Any]) -> Iterate:
    A, b, column_count = program.A, program.b, program.c.size
    highs: Any = highspy.Highs()  # its type stubs lack some methods
    for name, value in (FIXED_OPTIONS | options | {"time_limit": get_remaining_seconds() + 1e-6}).items():
        highs.setOptionValue(name, value)
    highs.addVars(column_count, *(bounds or np.outer([-np.inf, np.inf], np.ones(column_count))))
    highs.changeColsCost(column_count, np.arange(column_count), program.c)
    row_status = highs.addRows(b.size, np.where(program.is_equation, b, -np.inf), b, A.nnz, A.indptr, A.indices, A.data)
    if row_status != highspy.HighsStatus.kError:  # it rejects very large coefficients
        with WorkerThread() as worker:
            worker.run(highs.run)
    if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return Iterate.from_zeros(program)
    solution = highs.getSolution()
    x, z = np.array(solution.col_value), -np.array(solution.row_dual)
    s = np.where(program.is_equation, 0.0, b - A @ x)
    return Iterate(
        SolverStatus.SOLVED, DoubleDouble.from_sum(x), s, z, highs.getInfo().simplex_iteration_count, "HIGHS"
    )
