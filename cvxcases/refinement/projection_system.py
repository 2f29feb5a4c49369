"""The linear system of a projection in the barrier's metric at a point `s` with multiplier `z`:

    [ P   A' ] [ dx ]   [ top    ]
    [ A  -W  ] [ dz ] = [ bottom ],     W about `s / z`.

For a curved cone `W` is a diagonal, plus a row that stiffens the normal `z` and a column that frees the direction `s`.
That keeps it sparse. For a semidefinite cone it is rough, unless the cone is scaled to make `W = I`, which is dense.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import qdldl
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from cvxcases._utils.linalg import EPS, Array, Triplets, Vector
from cvxcases.core.cones import Semidefinite, Zero
from cvxcases.core.program import ConicProgram
from cvxcases.solvers.kkt_solver import KktSolver, lu_solver
from cvxcases.solvers.preconditioning import ProgramTransform

RUIZ_PASSES = 4
PIVOT_THRESHOLD = 0.01  # less keeps the factors sparser, and more keeps them accurate
DENSE_FROM = 0.1  # of the entries: LAPACK is then quicker than SuperLU
LEAST_SHARE = 1e-6  # of the regularisation: with less, an equation would be solved to nothing but rounding
QUICK_REGULARISATION = 1e-8  # the root of the rounding unit: with less and no pivoting, a pivot could be all rounding


class PivotingOptions(NamedTuple):
    """How to factor with care. Dependent equations may disagree by the noise in their data, and the disagreement
    goes where the regularisation is. So that is greatest on the equations that have the most `leeway`."""

    regularisation: float
    leeway: Vector
    is_dual: bool


class ProjectionSystem:
    """With `pivoting`, it is equilibrated and factored with care. Otherwise it is as quick as can be."""

    def __init__(
        self,
        coordinates: ProgramTransform,
        s: Vector,
        z: Vector,
        pivoting: PivotingOptions | None = None,
        *,
        is_euclidean: bool = False,
        scales_matrices: bool = False,
    ) -> None:
        self.coordinates, program = coordinates, coordinates.program
        s, z = coordinates.E @ s, coordinates.weight * (coordinates.E_inverse.T @ z)
        self.n = program.c.size
        self._measure_cones(program, s, z, is_euclidean, scales_matrices)
        P, A = self._blocks(program, s)
        if not pivoting:
            self._solve = _without_pivoting(P, A, self.W)
            return
        leeway = np.full(self.top + len(self.W), np.nan)
        if pivoting.is_dual:
            leeway[: self.n] = abs(coordinates.T.T) @ pivoting.leeway
        else:
            leeway[self.top :][: self.plain.size] = (abs(coordinates.E) @ pivoting.leeway)[self.plain]
        self._solve = _with_pivoting(P, A, self.W, pivoting.regularisation, leeway)

    def _measure_cones(
        self, program: ConicProgram, s: Vector, z: Vector, is_euclidean: bool, scales_matrices: bool
    ) -> None:
        """The diagonal `W` on the `plain` rows, their curved cones' `normals`, and the frames of the `scaled` cones."""
        m, count = len(s), 0
        W, cone_of, is_plain = np.zeros(m), np.full(m, -1), np.ones(m, bool)
        self.scaled: list[tuple[Semidefinite, Array, Array]] = []
        for cone in program.cones:
            if isinstance(cone, Zero):
                continue
            if is_euclidean:
                W[cone.rows] = 1.0
            elif isinstance(cone, Semidefinite) and scales_matrices:
                is_plain[cone.rows] = False
                frames = _nesterov_todd(cone.unpack(s[cone.rows]), cone.unpack(z[cone.rows]))
                self.scaled += [(cone, rows, frame) for rows, frame in zip(cone.rows, frames, strict=True)]
            else:
                W[cone.rows] = cone.compute_flatness(s[cone.rows], z[cone.rows])
                if cone.is_curved:
                    cone_of[cone.rows] = count + np.arange(len(cone.rows))[:, None]
                    count += len(cone.rows)
        rows = np.flatnonzero(cone_of >= 0)
        self.normals = Triplets(cone_of[rows], rows, z[rows], (count, m))
        self.plain = np.flatnonzero(is_plain)
        self.W = W[is_plain]
        self.top = self.n + count

    def _blocks(self, program: ConicProgram, s: Vector) -> tuple[Triplets, Triplets]:
        """`P` and `A`. The rows are the plain ones, then one for each normal, then the scaled ones."""
        normals, (count, m), plain = self.normals, self.normals.shape, self.plain.size
        self.radial = Triplets(self.plain.searchsorted(normals.col), normals.row, s[normals.col], (m + count, count))
        if not (count or self.scaled):
            return Triplets.from_matrix(program.P), program.entries
        mu = np.maximum(normals.times(s), EPS * normals._replace(data=np.abs(normals.data)).times(np.abs(s)))
        self.W = np.concatenate([self.W, mu, np.ones(m - plain)])
        blocks = [
            (Triplets.from_matrix(program.A[self.plain]) if self.scaled else program.entries, 0, 0),
            (self.radial, 0, self.n),
            (Triplets.from_matrix(normals.tocsr() @ program.A), plain, 0),
        ]
        start = plain + count
        for cone, rows, frame in self.scaled:
            blocks.append((_scaled_rows(cone, frame, program.A[rows]), start, 0))
            start += rows.size
        curvature = (Triplets.from_matrix(program.P), 0, 0), (Triplets.from_diagonal(mu), self.n, self.n)
        return Triplets.from_blocks((self.top, self.top), *curvature), Triplets.from_blocks(
            (m + count, self.top), *blocks
        )

    def primal_steps(self) -> Callable[[Vector], Vector]:
        """A function for `dx` such that `A dx` is as near a residual as the metric asks. Later calls refine it."""
        moved = np.zeros(len(self.W))  # how far the slack has been let go from its target

        def step_for(residual: Vector) -> Vector:
            step = self._solve(np.concatenate([np.zeros(self.top), self._bottom(residual) - moved]))
            moved[:] += self.radial.times(step[self.n : self.top]) - self.W * step[self.top :]
            return self.coordinates.T @ step[: self.n]

        return step_for

    def step(self, gradient: Vector, slack: Vector | None = None) -> Vector:
        """`(dx, dz)`, end to end, with `P dx + A'dz = -gradient` and `A dx - W dz = slack`."""
        (T_transposed, E_transposed), weight = self.coordinates.transposes, self.coordinates.weight
        bottom = np.zeros(len(self.W)) if slack is None else self._bottom(slack)
        step = self._solve(np.concatenate([-weight * (T_transposed @ gradient), np.zeros(self.top - self.n), bottom]))
        start = self.top + self.plain.size + self.normals.shape[0]
        dz = self.normals.T.times(step[self.top + self.plain.size : start])
        dz[self.plain] += step[self.top :][: self.plain.size]
        for cone, rows, F in self.scaled:
            dz[rows] = cone.pack(F.T @ cone.unpack(step[None, start : start + rows.size]) @ F)[0]
            start += rows.size
        return np.concatenate([self.coordinates.T @ step[: self.n], E_transposed @ dz / weight])

    def _bottom(self, residual: Vector) -> Vector:
        """A residual in the slack, in the system's own rows."""
        residual = self.coordinates.E @ residual
        scaled = (cone.pack(F @ cone.unpack(residual[None, rows]) @ F.T)[0] for cone, rows, F in self.scaled)
        return np.concatenate([residual[self.plain], self.normals.times(residual), *scaled])


def _nesterov_todd(S: Array, Z: Array) -> Array:
    """`F` such that `F S F'` is diagonal and equal to `F^-T Z F^-1`."""
    left, right = _root(Z).mT, _root(S)
    U, values, _ = np.linalg.svd(left @ right)
    return U.mT @ left / np.sqrt(values)[..., None]


def _root(matrices: Array) -> Array:
    """`R` with `R R'` equal to each matrix, which rounding may have left a little indefinite."""
    scale = np.sqrt(np.einsum("kii->ki", matrices))[..., None]
    values, vectors = np.linalg.eigh(matrices / scale / scale.mT)
    return scale * vectors * np.sqrt(np.maximum(np.abs(values), EPS))[:, None]


def _scaled_rows(cone: Semidefinite, frame: Array, block: sp.csr_array) -> Triplets:
    columns = np.unique(block.indices)
    scaled = cone.pack(frame @ cone.unpack(block[:, columns].T.toarray()) @ frame.T).T
    rows = np.arange(len(scaled))
    return Triplets(rows.repeat(columns.size), np.tile(columns, rows.size), scaled.ravel(), block.shape)


def _without_pivoting(P: Triplets, A: Triplets, W: Vector) -> Callable[[Vector], Vector]:
    system = KktSolver(P, A)
    top, bottom = QUICK_REGULARISATION * (1 + system.curvature), W + QUICK_REGULARISATION
    # A row or a column with one entry adds only to the diagonal, so it can have far less.
    bottom[(np.bincount(A.row, minlength=len(W)) == 1) & (W == 0)] *= QUICK_REGULARISATION
    top[(np.bincount(A.col, minlength=len(top)) == 1) & (system.curvature == 0)] *= QUICK_REGULARISATION
    system.factor(top, bottom)
    return system.solve


def _with_pivoting(
    P: Triplets, A: Triplets, W: Vector, regularisation: float, leeway: Vector
) -> Callable[[Vector], Vector]:
    """LU, after Ruiz's equilibration."""
    n, size = P.shape[0], sum(A.shape)
    K = Triplets.from_blocks((size, size), (P, 0, 0), (A.T, 0, n), (A, n, 0), (Triplets.from_diagonal(-W), n, n))
    scale = np.ones(size)
    for _ in range(RUIZ_PASSES):
        largest = np.zeros(size)
        np.maximum.at(largest, K.row, np.abs(K.data) * scale[K.col])
        scale = np.sqrt(scale / np.where(largest > 0, largest, 1 / scale))
    K.data[:] *= scale[K.row] * scale[K.col]
    if not np.isfinite(K.data).all():
        raise np.linalg.LinAlgError
    leeway = leeway * scale
    most_leeway = np.nanmax(leeway[K.diagonal() ** 2 < regularisation], initial=0.0)
    shares = np.clip(np.nan_to_num(leeway / most_leeway, nan=1.0) ** 2, LEAST_SHARE, 1.0)
    shift = np.where(np.arange(size) < n, regularisation, -regularisation) * shares
    solve = _lu(Triplets.from_blocks(K.shape, (K, 0, 0), (Triplets.from_diagonal(shift), 0, 0)).tocsr().T)
    return lambda rhs: scale * solve(scale * rhs)


def _lu(K: sp.csc_array) -> Callable[[Vector], Vector]:
    size = K.shape[0]
    if K.nnz > DENSE_FROM * size**2:
        return lu_solver(K.toarray().T)
    # SuperLU's own orderings choke on a dense row. QDLDL's, approximate minimum degree, comes with a factorisation.
    pattern = sp.csc_array((np.ones(K.nnz), K.indices, K.indptr)) + size * sp.eye_array(size, format="csc")
    order = qdldl.Solver(pattern).factors()[2]
    factor = splu(K[order][:, order], "NATURAL", diag_pivot_thresh=PIVOT_THRESHOLD, options={"SymmetricMode": True})
    back = np.argsort(order)
    return lambda rhs: factor.solve(rhs[order])[back]
