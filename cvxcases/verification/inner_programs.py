"""The value of an atom that is itself an optimization problem: a support function, or `partial_optimize`.

Evaluating one takes a solver, which the caller supplies. Only its points are used, and only if they meet the KKT
conditions. No bound depends on this value.
"""

import math
from collections.abc import Callable

import numpy as np

from cvxcases._utils.linalg import compute_inf_norm
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.verification.tolerance import DEFAULT_TOL
from cvxcases.verification.weak_duality import enclose_objective

InnerSolver = Callable[[ConicProgram], Iterate]


def compute_inner_minimum(solve_program: InnerSolver, program: ConicProgram) -> float:
    """Return the objective at the solver's point, or nan if its residuals or its gap exceed `DEFAULT_TOL`."""
    iterate = solve_program(program)
    if not iterate.is_finite:
        return math.nan
    x, s = iterate.x.value, program.shift_into_cones(iterate.s)
    z = program.shift_into_cones(iterate.z, dual=True)
    xz = np.r_[x, z]
    value = float(enclose_objective(program, iterate.x).value)
    primal_residual = compute_inf_norm(program.b - program.A @ x - s)
    dual_residual = compute_inf_norm(program.gradient.G @ xz + program.c)
    errors = (
        primal_residual / (1 + compute_inf_norm(program.slack.compute_terms(x))),
        dual_residual / (1 + compute_inf_norm(program.gradient.compute_terms(xz))),
        abs(s @ z) / (1 + abs(value)),
    )
    return value if all(error <= DEFAULT_TOL for error in errors) else math.nan
