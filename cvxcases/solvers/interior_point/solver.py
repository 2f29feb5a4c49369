"""The interior-point method on any programme with linear and second-order cones, whose Newton system has a border.

It starts outside the feasible set, and has no test for infeasibility: where it stops gaining, it gives way.

L. Vandenberghe, "The CVXOPT linear and quadratic cone program solvers", 2010, has the starting point.
"""

from contextlib import suppress

import numpy as np

from cvxcases._utils.limits import IterationTable, has_time_remaining
from cvxcases._utils.linalg import TINY, Array, Triplets, Vector, compute_inf_norm
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.interior_point.cone_variables import (
    ConeVariables,
    Orthant,
    SecondOrder,
    excess,
    take_predictor_corrector_step,
)
from cvxcases.solvers.kkt_solver import KktSolver

NAME = "CVXCASES"
REGULARISATION = 1e-9
MAX_ITERATIONS = 80
STALL_TOLERANCE_FACTOR = 1e3  # on a stall, return the best iterate if its error is below this multiple of the tolerance
STALL_ITERATION_COUNT = 8  # the gap must halve within this many iterations


def supports_program(program: ConicProgram) -> bool:
    return all(cone.kind in ("zero", "nonneg", "soc") for cone in program.cones) and not program.is_equation.all()


class InteriorPointSolver:
    """Each pair has the multiplier as its `s`, and the slack as its `z`, since the Newton system gives `dz`."""

    def __init__(self, program: ConicProgram) -> None:
        self.program, (m, self.n) = program, program.A.shape
        self.A, self.A_transposed, self.b = program.A, program.A.T, program.b
        self.linear = np.flatnonzero(~(program.is_equation | program.is_curved))
        self.curved = [np.ascontiguousarray(cone.rows.T) for cone in program.cones if cone.is_curved]
        # A cone's part of the matrix is a diagonal, plus one outer product and minus another. Each takes a column.
        self.count = sum(rows.shape[1] for rows in self.curved)
        self.varying = 2 * int(program.is_curved.sum())
        entries = program.entries
        if self.count:
            rows = np.concatenate([each.ravel() for each in self.curved])
            cone_of = np.unique(program.lead_rows[rows], return_inverse=True)[1]
            vectors = Triplets(rows, cone_of, np.zeros(rows.size), (m, self.count))
            blocks = (entries, 0, 0), (vectors, 0, self.n), (vectors, 0, self.n + self.count)
            entries = Triplets.from_blocks((m, self.n + 2 * self.count), *blocks)
        P = Triplets.from_matrix(program.P)._replace(shape=(entries.shape[1],) * 2)
        self.steps = 0  # since the last iterate
        self.system = KktSolver(P, entries, self.varying)
        self.top = np.concatenate([np.full(self.n, REGULARISATION), np.ones(self.count), -np.ones(self.count)])
        self._gaps: list[float] = []  # one for each iteration
        self._error = np.inf  # of the current iterate
        self._min_error = np.inf  # of the iterates that were kept in case of a stall
        self._has_stopped = False
        self._table = IterationTable("Interior-point method", "gap", "relative error")

    def solve_to_tolerance(self, tolerance: float) -> Iterate | None:
        """Continue from the last call until the relative error is at most `tolerance`.

        On a stall, return the best iterate if it is near that. Return None if there is no new iterate to verify.
        """
        if self._has_stopped or self._error <= tolerance:
            return None
        best = None
        with suppress(RuntimeError):  # a zero pivot
            while self._run_iteration():
                if len(self._gaps) == 1:  # the starting point
                    continue
                if self._error <= tolerance:
                    iterate = self._iterate()
                    self.steps = 0
                    return iterate
                if self._error < min(self._min_error, STALL_TOLERANCE_FACTOR * tolerance):
                    best, self._min_error = self._iterate(), self._error
        self._has_stopped = True
        return best

    def _run_iteration(self) -> bool:
        """Take a step and measure the error. Return False instead if the method has stalled or reached a limit."""
        gaps = self._gaps
        has_stalled = len(gaps) > STALL_ITERATION_COUNT and not gaps[-1] < max(gaps[-STALL_ITERATION_COUNT:]) / 2
        has_lost_digits = self._error > 10 * self._min_error
        if not gaps:
            self._start()
        elif has_stalled or has_lost_digits or not self._step():
            return False
        if len(gaps) >= MAX_ITERATIONS or not has_time_remaining():
            return False
        self._error = self._measure()
        gaps.append(float(self.s @ self.z))
        self._table.add_row(len(gaps) - 1, gaps[-1], self._error)
        return True

    def _start(self) -> None:
        """From the least-squares point, moved inside the cones."""
        self.system.factor(self.top, np.where(self.program.is_equation, REGULARISATION, 1.0), np.zeros(self.varying))
        self.x, self.z = self._solve(-self.program.c, self.b)
        self.s = np.where(self.program.is_equation, 0.0, -self.z)
        inward = np.zeros(len(self.b))
        inward[np.concatenate([self.linear, *(rows[0] for rows in self.curved)])] = 1.0
        for v in (self.s, self.z):
            outside = np.concatenate([-v[self.linear], *(excess(v[rows]) for rows in self.curved)]).max()
            v += max(1.5 * outside, 0.0) * inward
        gap = self.s @ self.z + TINY**0.1
        s_shift, z_shift = (gap / (2 * inward @ other + TINY**0.05) for other in (self.z, self.s))
        self.s += s_shift * inward
        self.z += z_shift * inward
        self.rows = [self.linear, *self.curved] if self.linear.size else self.curved
        self.pairs: list[ConeVariables] = [
            (Orthant if rows.ndim == 1 else SecondOrder)(self.z[rows], self.s[rows]) for rows in self.rows
        ]

    def _measure(self) -> float:
        """The largest of the relative gap and the two residuals."""
        program, x = self.program, self.x
        Ax, Px, Az = self.A @ x, program.P @ x, self.A_transposed @ self.z
        self.primal_residual, self.dual_residual = Ax + self.s - self.b, Px + Az + program.c
        terms = abs(x @ Px) / 2 + np.abs(program.c) @ np.abs(x)
        value = max(abs(x @ Px / 2 + program.c @ x + program.d), 1e-3 * terms, 1e-9)
        primal = compute_inf_norm(self.primal_residual) / max(compute_inf_norm(Ax), compute_inf_norm(self.b), TINY)
        dual = compute_inf_norm(self.dual_residual) / max(
            compute_inf_norm(Az), compute_inf_norm(program.c), compute_inf_norm(Px), 1e-9
        )
        return max(self.s @ self.z / value, primal, dual)

    def _step(self) -> float:
        self.steps += 1
        bottom, plus, minus = np.full(len(self.b), REGULARISATION), [], []
        for rows, pair in zip(self.rows, self.pairs, strict=True):
            if isinstance(pair, Orthant):
                bottom[rows] += pair.prepare()
            else:
                m, scale = pair.prepare()
                u, v = _sparse_form(m, scale)
                bottom[rows] += 1 / scale
                plus.append(u.ravel())
                minus.append(v.ravel())
        self.system.factor(self.top, bottom, np.concatenate([np.zeros(0), *plus, *minus]))
        if step := take_predictor_corrector_step(self.pairs, self._direction):
            self.x, self.z = self.x + step * self.dx, self.z + step * self.dz
            for rows, pair in zip(self.rows, self.pairs, strict=True):
                self.z[rows], self.s[rows] = pair.s, pair.z
        return step

    def _direction(self, mu: float | None, share: float) -> float:
        bottom = -share * self.primal_residual
        for rows, pair in zip(self.rows, self.pairs, strict=True):
            bottom[rows] -= pair.right_side(mu)
        self.dx, self.dz = self._solve(-share * self.dual_residual, bottom)
        return float(np.max([pair.complete(self.dz[rows]) for rows, pair in zip(self.rows, self.pairs, strict=True)]))

    def _solve(self, top: Vector, bottom: Vector) -> tuple[Vector, Vector]:
        solution = self.system.solve(np.concatenate([top, np.zeros(2 * self.count), bottom]))
        return solution[: self.n], solution[len(self.top) :]

    def _iterate(self) -> Iterate:
        is_active = np.zeros(len(self.s), bool)
        if isinstance(self.pairs[0], Orthant):
            is_active[self.linear] = ~self.pairs[0].is_vanishing()
        return Iterate(
            SolverStatus.SOLVED,
            DoubleDouble.from_sum(self.x),
            self.s.copy(),
            self.z.copy(),
            self.steps,
            NAME,
            is_active,
        )


def _sparse_form(m: Array, scale: Vector) -> tuple[Array, Array]:
    """`(2 m m' - J) / scale` as `I / scale + u u' - v v'`, from its two eigenvalues that are not `1 / scale`."""
    length = np.sqrt(np.einsum("ij,ij->j", m[1:], m[1:]))
    eigenvalue, u = (m[0] + length) ** 2, m / (length + TINY)
    u[0] = 1.0
    v = -u
    v[0] = 1.0
    growth = 2 * length * (m[0] + length)  # eigenvalue - 1
    return u * np.sqrt(growth / (2 * scale)), v * np.sqrt(growth / eigenvalue / (2 * scale))
