"""Multipliers for a solver that returns only a primal point, as SCIP does for second-order cones."""

import numpy as np

from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.refinement.feasibility_restoration import FeasibilityRestorer
from cvxcases.solvers.preconditioning import ProgramTransform

RELATIVE_MARGIN = 1e-8  # the distance from the boundary at which the barrier is evaluated


def estimate_multipliers(program: ConicProgram, iterate: Iterate) -> Iterate:
    """Return `iterate` with the `z` that solves `Px + c + A'z = 0` with the least norm in the barrier's metric at `s`.

    That metric makes the multipliers of inactive rows expensive, so the estimate tends to optimal multipliers as `x`
    tends to a nondegenerate optimum. I. I. Dikin, "Iterative solution of problems of linear and quadratic
    programming", 1967.
    """
    x = iterate.x.value
    terms = program.slack.compute_terms(x)
    s = program.shift_into_cones(iterate.s, RELATIVE_MARGIN, RELATIVE_MARGIN * (terms + RELATIVE_MARGIN * terms.max()))
    barrier_parameter = RELATIVE_MARGIN * (np.abs(program.c) @ np.abs(x) + x @ (program.P @ x) or 1.0)
    z = np.zeros(s.size)
    for cone in program.cones:
        if cone.kind != "zero":
            z[cone.rows] = barrier_parameter * cone.compute_conjugate_point(s[cone.rows])
    restorer = FeasibilityRestorer(program, ProgramTransform.from_program(program), iterate._replace(s=s, z=z))
    projection = restorer.project_multipliers()
    return iterate if projection is None else iterate._replace(z=projection.z)
