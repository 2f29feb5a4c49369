"""Margins that make the low-accuracy iterates of a solver such as SCS verifiable, on large semidefinite cones.

With `e` in the interior of the cones, the solver is given `b - eps e` and `c + delta A'e`. Adding `eps e` to its `s`
and `delta e` to its `z` leaves both in the interior by a margin, which absorbs the projection onto the equations. This
works poorly where the primal or the dual has no interior.
"""

from dataclasses import replace

import numpy as np

from cvxcases._utils.linalg import compute_inf_norm
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram

MARGIN_GAP_FRACTION = 0.2  # each margin may add this fraction of the tolerance to the gap


class Margins:
    """The margins for the relative gap `tol`, estimated from `initial_iterate`.

    `program` is the shifted program. Its residuals must be below `min_margin`, or `relative_margin` of their terms.
    """

    def __init__(self, program: ConicProgram, initial_iterate: Iterate, tol: float) -> None:
        x, s, z = initial_iterate.x.high, initial_iterate.s, initial_iterate.z
        e = np.zeros(len(program.b))
        for cone in program.cones:
            e[cone.rows] = 0.0 if cone.kind == "zero" else cone.interior_direction
        quadratic_term = x @ (program.P @ x) / 2
        term_magnitude = np.abs(program.c) @ np.abs(x) + quadratic_term
        objective_scale = max(abs(quadratic_term + program.c @ x + program.d), 1e-3 * term_magnitude, 1e-6)
        allowed_gap = MARGIN_GAP_FRACTION * tol * objective_scale
        eps = allowed_gap / max(float(e @ z), 1e-3)
        delta = allowed_gap / max(float(e @ s), 1e-3)
        self._s_margin, self._z_margin = eps * e, delta * e
        self.min_margin = min(eps, delta)
        # SCS scales its relative tolerance by the largest term. Its absolute tolerance would be too strict for the gap.
        primal_scale = max(*map(compute_inf_norm, (program.A @ x, s, program.b)), 1e-3)
        dual_scale = max(*map(compute_inf_norm, (z @ program.A, program.P @ x, program.c)), 1e-3)
        self.relative_margin = min(eps / primal_scale, delta / dual_scale, MARGIN_GAP_FRACTION * tol)
        self.program = replace(program, b=program.b - self._s_margin, c=program.c + self._z_margin @ program.A)

    def restore_iterate(self, iterate: Iterate) -> Iterate:
        """Convert an iterate of the shifted program to one of the original program."""
        if iterate.is_ray:
            return iterate
        return iterate._replace(s=iterate.s + self._s_margin, z=iterate.z + self._z_margin, has_margins=True)
