"""`min |Ax - y|_1 + mu |x|_2` in the row space of `A`, by the interior-point method of `solvers/interior_point/`.

The component of `x` outside the row space only increases `|x|`, so a wide `A` can be replaced by a square factor. The
factor is dense, so this is slow if both dimensions of a sparse `A` are large.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg.blas import dtrsv

from cvxcases._utils.linalg import Array, Matrix, Vector, compute_norm, compute_squared_norms, to_dense
from cvxcases._utils.threads import cached_property
from cvxcases.cases.box_dual import FeatureSystem, solve_box_dual
from cvxcases.cases.conditioning import FeatureRotation, factor_if_well_conditioned, rotate_features

MAX_GRAM_CONDITION = 1e8  # factoring AA' is much faster than QR, but too inaccurate above this condition number
# A residual below this fraction of max|y| is treated as a rounding error if its `u_i` is well inside [-1, 1].
ZERO_RESIDUAL_THRESHOLD = 1e-12


class ReducedSolution(NamedTuple):
    """The minimizer `z`, the dual point `(u, v)` with `B'u + mu v = 0`, and the residual `r = Bz - y`."""

    z: Vector
    u: Vector
    v: Vector
    r: Vector
    iteration_count: int


class RowSpace:
    """A factorization `A = B Q'` in which `Q` has orthonormal columns, so that the minimizer has the form `x = Q z`.

    `B` is the transpose of the triangular factor `R`, or `A` itself if `R` is None. If there is an `R` but no `Q`,
    products with `Q = A' R^-1` are computed from `A`.
    """

    def __init__(self, A: Matrix, R: Matrix | None = None, Q: Matrix | None = None) -> None:
        self.A, self._Q = A, Q
        self.B = A if R is None else R.T

    @classmethod
    def from_gram(cls, A: Matrix, row_gram: Matrix) -> RowSpace | None:
        """Return the factorization from `row_gram = AA'`, or None if the rows of `A` are nearly dependent."""
        R = factor_if_well_conditioned(row_gram, MAX_GRAM_CONDITION)
        return None if R is None else cls(A, R)

    @classmethod
    def from_qr(cls, A: Matrix) -> RowSpace:
        """Return the factorization from a dense QR decomposition of `A'`."""
        Q, R = scipy.linalg.qr(to_dense(A).T, mode="economic", check_finite=False)
        return cls(A, R, Q)

    def to_original_coordinates(self, z: Array) -> Array:
        """Return `Q z`, for a vector `z` or for each row of a matrix."""
        if self.B is self.A:
            return z
        if self._Q is not None:
            return z @ self._Q.T
        # Solving for one vector at a time starts no BLAS threads in SciPy, which would contend with NumPy's.
        return np.apply_along_axis(partial(dtrsv, self.B.T), -1, z) @ self.A

    def compute_row_coefficients(self, Atu: Vector) -> Vector:
        """Return the minimum-norm `u` with `A'u = Atu`."""
        pseudoinverse = np.linalg.pinv(to_dense(self.B))
        return pseudoinverse.T @ (pseudoinverse @ (self.A @ Atu))

    @cached_property
    def _rotation(self) -> FeatureRotation:
        return rotate_features(self.B)

    def solve_reduced_problem(self, y: Vector, mu: float) -> ReducedSolution:
        """Return the solution of `min |Bz - y|_1 + mu |z|_2`."""
        Z = self._rotation.Z
        m, k = Z.shape
        # The variable is w = (t, z) with |z| <= t. The initial t is based on single-column estimates of z.
        squared_norms = compute_squared_norms(Z, axis=0)
        correlations = np.abs(y @ Z) + np.abs(np.sign(y) @ Z) * np.abs(y).mean()
        norm_estimate = compute_norm(correlations / np.where(squared_norms > 0, squared_norms, np.inf))
        w, cost = np.zeros(k + 1), np.zeros(k + 1)
        w[0] = min(2 * norm_estimate, np.abs(y).sum() / mu)
        cost[0] = mu
        padded_Z = sp.hstack([np.zeros((m, 1)), Z], format="csr") if sp.issparse(Z) else np.c_[np.zeros(m), Z]
        system = FeatureSystem(padded_Z, y, np.zeros(k + 1), cost)
        (w, a, iteration_count), cone_multiplier = solve_box_dual(system, w, -np.ones(m), np.ones(m), in_cone=True)
        z = w[1:]
        u = np.clip(-a, -1.0, 1.0)
        r = Z @ z - y
        if np.abs(y).sum() <= np.abs(r).sum() + mu * compute_norm(z):  # z = 0 is at least as good
            z, r = np.zeros(k), -y
        # Rounding errors in the residuals of exactly fitted rows could exceed a very small mu |z|.
        r[(np.abs(u) < 0.5) & (np.abs(r) < ZERO_RESIDUAL_THRESHOLD * np.abs(y).max())] = 0.0
        v = -cone_multiplier[1:] / max(mu, compute_norm(cone_multiplier[1:]))
        return ReducedSolution(self._rotation.to_original(z), u, self._rotation.to_original(v), r, iteration_count)


def build_preconditioner(A: Matrix, mu: float) -> Matrix:
    """Return a square `V` for which `[A; mu I] V` has nearly orthonormal columns."""
    identity = np.eye(A.shape[1])
    R = np.linalg.qr(np.vstack([to_dense(A), mu * identity]), mode="r")
    return scipy.linalg.solve_triangular(R, identity, check_finite=False)
