"""The adapter for PIQP, which solves linear and quadratic programs.

It calls PIQP directly, because on a small program CVXPY's interface takes as long as the solve.
"""

from functools import partial
from typing import Any

import numpy as np
import piqp

from cvxcases._utils.limits import report_progress
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.variable_bounds import VariableBounds, solve_with_variable_bounds

MAX_DENSE_ENTRIES = 5000  # up to this number of rows times columns, PIQP's dense solver is faster than its sparse one


def run_piqp(program: ConicProgram, options: dict[str, Any]) -> Iterate:
    """Solve `program`, which must have only linear constraints, and return the last iterate.

    `options` are PIQP's settings. The status is `SOLVED` or `UNFINISHED`, so the iterate is never a ray.
    """
    report_progress("PIQP")
    if len(program.b) * program.c.size <= MAX_DENSE_ENTRIES:
        return _call_piqp(program, (), options, is_dense=True)
    return solve_with_variable_bounds(program, partial(_call_piqp, options=options, is_dense=False))


def _call_piqp(program: ConicProgram, bounds: VariableBounds, options: dict[str, Any], is_dense: bool) -> Iterate:
    """Run PIQP's dense or sparse solver on `program` with the variable `bounds`, and return its last iterate."""
    solver = piqp.DenseSolver() if is_dense else piqp.SparseSolver()
    for name, value in options.items():
        setattr(solver.settings, name, value)
    is_equation = program.is_equation
    b = program.b
    if is_dense:
        P = program.P.toarray()
        A = program.A.toarray()
        A_equations = A[is_equation]
        A_inequalities = A[~is_equation]
    else:
        P = program.P.T  # `P` is symmetric, so this converts CSR to CSC without a copy
        A_equations = program.A[is_equation].tocsc()
        A_inequalities = program.A[~is_equation].tocsc()
    solver.setup(P, program.c, A_equations, b[is_equation], A_inequalities, None, b[~is_equation], *bounds)
    status = SolverStatus.SOLVED if solver.solve() == piqp.PIQP_SOLVED else SolverStatus.UNFINISHED
    result = solver.result
    x = DoubleDouble(np.array(result.x), np.zeros(program.c.size))
    s, z = np.zeros((2, len(b)))
    s[~is_equation] = result.s_u
    z[~is_equation] = result.z_u
    z[is_equation] = result.y
    return Iterate(status, x, s, z, result.info.iter, "PIQP")
