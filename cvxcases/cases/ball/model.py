"""The minimum enclosing ball of the balls with centers `x_i` and radii `rho_i`.

    primal  min  radius                           s.t.  |x_i - center| + rho_i <= radius
    dual    max  sum(lam_i rho_i + u_i.x_i)       s.t.  sum(lam) = 1,  sum(u_i) = 0,  |u_i| <= lam_i

At the optimum `u_i = lam_i (x_i - center) / |x_i - center|`, and `lam_i > 0` only if ball `i` touches the boundary.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np

from cvxcases._utils.limits import require_memory
from cvxcases._utils.linalg import Vector, to_dense
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.internals import wrap_constant
from cvxcases.cases import inputs
from cvxcases.cases.ball.bounds import BallPoint, Balls, build_ball_report
from cvxcases.cases.ball.core_set import run_core_set_method
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.inputs import MatrixLike, VectorLike
from cvxcases.cases.problem import CachedData, CaseProblem
from cvxcases.verification.report import OptimalityReport


class BallPrimal(CaseFormulation[BallPoint, "BallResult"]):
    """The formulation of `enclosing_ball`."""

    point_type = BallPoint

    def __init__(self, data: BallData) -> None:
        x, rho = wrap_constant(data.centers, "x"), wrap_constant(data.radii, "rho")
        center, radius = cp.Variable(x.shape[1], name="center"), cp.Variable(name="radius")

        self.objective = cp.Minimize(radius)
        self.constraints = {"encloses": cp.SOC(radius - rho, cp.broadcast_to(center, x.shape) - x, axis=1)}

        lam, u = self.constraints["encloses"].dual_variables
        self.fields = {"center": center, "radius": radius, "lam": lam, "u": u}
        self.data, self.nonzero_count = data, x.size + 2 * rho.size

    def generate_candidates(self) -> Iterator[tuple[BallPoint, int]]:
        solution = run_core_set_method(self.data.balls)
        lam, u = np.zeros(len(self.data.radii)), np.zeros(self.data.centers.shape)
        lam[solution.support], u[solution.support] = solution.lam, solution.u
        yield BallPoint(solution.center, solution.radius, lam, u), solution.scan_count

    def build_report(self, point: BallPoint) -> OptimalityReport:
        return build_ball_report(self.data.balls, point)

    def build_result(self, point: BallPoint) -> BallResult:
        radius, required_radii = self.data.balls.compute_upper_bound(point.center)
        # By complementarity either `lam_i` or the slack is zero. The relatively smaller one is treated as zero.
        rows = np.flatnonzero(point.lam > 0)
        slacks = radius - required_radii[rows]
        is_support = point.lam[rows] * radius >= slacks * point.lam.max()
        return BallResult(np.array(point.center), radius, rows[is_support])


class BallDual(BallPrimal):
    """The formulation of `enclosing_ball_dual`."""

    def __init__(self, data: BallData) -> None:
        x, rho = wrap_constant(data.centers, "x"), wrap_constant(data.radii, "rho")
        u, lam = cp.Variable(x.shape, name="u"), cp.Variable(rho.shape, name="lam")

        self.objective = cp.Maximize(rho @ lam + cp.sum(cp.multiply(x, u)))
        self.constraints = {
            "total": cp.sum(lam) == 1,
            "balance": cp.sum(u, axis=0) == 0,
            "norms": cp.norm(u, axis=1) <= lam,
        }

        radius, center, eta = self.constraints.values()
        self.fields = {"center": center, "radius": radius, "lam": lam, "u": u, "eta": eta}
        self.data, self.nonzero_count = data, x.size + 2 * rho.size

    def generate_candidates(self) -> Iterator[tuple[BallPoint, int]]:
        for point, scan_count in super().generate_candidates():
            yield replace(point, eta=point.radius - self.data.radii), scan_count


def enclosing_ball(centers: MatrixLike, radii: float | VectorLike = 0.0) -> CaseProblem[BallResult]:
    """Build the problem of the smallest ball that encloses a set of balls.

    The problem is::

        minimize    radius
        subject to  |x_i - center|_2 + rho_i <= radius

    Parameters
    ----------
    centers : array_like or sparse matrix of shape (n, d)
        The centers `x_i`, one in each row.
    radii : float or array_like of shape (n,), default 0.0
        The radii `rho_i >= 0`: one for all balls, or one for each row of `centers`.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `BallResult`.

    Raises
    ------
    ValueError, TypeError
        If an argument is not finite real data of the required shape, or a radius is negative.
    TooLargeError
        If two dense copies of `centers` do not fit in memory.

    Examples
    --------
    >>> problem = enclosing_ball([[0, 0], [4, 0], [2, 1]], radii=[1, 1, 0])
    >>> round(problem.solve(), 9), problem.result.support
    (3.0, array([0, 1]))
    """
    return CaseProblem(BallPrimal(BallData(centers, radii)))


def enclosing_ball_dual(centers: MatrixLike, radii: float | VectorLike = 0.0) -> CaseProblem[BallResult]:
    """Build the dual of `enclosing_ball`.

    The problem is::

        maximize    sum(lam_i rho_i + u_i.x_i)
        subject to  sum(lam) = 1,  sum(u_i) = 0,  |u_i|_2 <= lam_i

    The multipliers of the two equality constraints are the radius and the center.

    Parameters
    ----------
    centers : array_like or sparse matrix of shape (n, d)
        The centers `x_i`, one in each row.
    radii : float or array_like of shape (n,), default 0.0
        The radii `rho_i >= 0`: one for all balls, or one for each row of `centers`.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `BallResult`.

    Raises
    ------
    ValueError, TypeError
        If an argument is not finite real data of the required shape, or a radius is negative.
    TooLargeError
        If two dense copies of `centers` do not fit in memory.
    """
    return CaseProblem(BallDual(BallData(centers, radii)))


@dataclass(frozen=True, eq=False)
class BallResult:
    """The solution of `enclosing_ball` or `enclosing_ball_dual`: a ball that encloses all the input balls.

    Attributes
    ----------
    center : ndarray of shape (d,)
        The center of the enclosing ball.
    radius : float
        The radius of the enclosing ball, measured from `center`.
    support : ndarray of int
        The indices of the input balls that touch the boundary and determine the solution.
    """

    center: Vector
    radius: float
    support: Vector


class BallData(CachedData):
    """The validated arguments of `enclosing_ball`, with dense `centers` and one radius for each row."""

    def __init__(self, centers: MatrixLike, radii: float | VectorLike) -> None:
        x = inputs.read_matrix("centers", centers)
        inputs.reject_underflow("centers", x)
        n, d = x.shape
        # The multiplier `u` is a dense array of the same shape, so sparse `centers` would save little memory.
        require_memory(
            16 * n * d, f"The enclosing ball problem with centers of shape {n:,} x {d:,}", "Use fewer columns."
        )
        self.centers = to_dense(x)
        rho = inputs.require_nonnegative("radii", inputs.read_array("radii", radii))
        self.radii = np.broadcast_to(rho, n) if rho.ndim == 0 else inputs.read_vector("radii", rho, n, "centers", d)

    @cached_property
    def balls(self) -> Balls:
        return Balls(self.centers, self.radii)
