"""`min |Ax - y|_1 + mu |x|_2`, as a second-order cone program and as two duals.

    primal        min  sum(z) + mu t    s.t.  -z <= Ax - y <= z,  |x|_2 <= t
    conic dual    max  -u.y             s.t.  -1 <= u <= 1,  A'u + mu v = 0,  |v|_2 <= 1
    reduced dual  max  -u.y             s.t.  -1 <= u <= 1,  |A'u|_2 <= mu

At the optimum `u_i = sign(Ax - y)_i` wherever that residual is nonzero, and `x = -|x| A'u / mu`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import MAX_DENSE_ORDER, has_time_remaining, report_progress
from cvxcases._utils.linalg import EPS, Vector, compute_norm
from cvxcases._utils.threads import cached_property, estimate_newton_work, limit_blas_threads
from cvxcases.canonicalization.internals import wrap_constant
from cvxcases.cases import inputs
from cvxcases.cases.dual_norm.bounds import DualNormBounds, DualNormPoint, build_dual_norm_report
from cvxcases.cases.dual_norm.pdhg import GAP_TOL, run_pdhg
from cvxcases.cases.dual_norm.row_space_reduction import ReducedSolution, RowSpace, build_preconditioner
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.inputs import HyperparameterLike, MatrixLike, VectorLike
from cvxcases.cases.problem import CachedData, CaseProblem
from cvxcases.verification.report import OptimalityReport

# A smaller `u` has too few significant digits in the primal's multipliers (1 + u) / 2 and (1 - u) / 2.
SMALL_U_THRESHOLD = 1e-6
# A sparse `A` is factored, without trying PDHG, if its smaller dimension is at most `SMALL_DIMENSION`, or if the square
# factor has at most `MAX_FILL_RATIO` times as many entries as `A`.
SMALL_DIMENSION = 200
MAX_FILL_RATIO = 4
# PDHG runs for about as long as the factorizations would take, but its iteration limit is clipped to this range.
MIN_PDHG_ITERATION_COUNT = 2000
MAX_PDHG_ITERATION_COUNT = 50_000
PDHG_COST_PER_ENTRY = 5  # in one iteration, in the unit of time in which the factorizations cost min(m, n)^3


class DualNormPrimal(CaseFormulation[SimpleNamespace, "DualNormResult"]):
    """The formulation of `dual_norm_socp`.

    The three formulations have different `fields`. `to_canonical_point` maps each to the point that is verified.
    """

    point_type = SimpleNamespace

    def __init__(self, data: DualNormData) -> None:
        A, y, mu = wrap_constant(data.A, "A"), wrap_constant(data.y, "y"), data.mu.expr
        x, z, t = cp.Variable(A.shape[1], name="x"), cp.Variable(y.size, name="z"), cp.Variable(name="t")
        r = A @ x - y

        self.objective = cp.Minimize(cp.sum(z) + mu * t)
        self.constraints = {"above": r <= z, "below": -r <= z, "norm": cp.SOC(t, x)}

        above, below, cone = self.constraints.values()
        self.fields = {"x": x, "z": z, "t": t, "above": above, "below": below} | _get_cone_fields(cone)
        self.data, self.settings = data, (data.mu,)
        self.nonzero_count = 2 * data.A.size

    def generate_candidates(self) -> Iterator[tuple[SimpleNamespace, int]]:
        mu = self.data.mu.value
        for z, u, v, r, iteration_count in self.data.generate_solutions():
            x, Atu = self.data.row_space.to_original_coordinates(np.array([z, -mu * v]))
            multipliers = {"above": (1 + u) / 2, "below": (1 - u) / 2, "head": np.array([mu]), "tail": Atu}
            yield SimpleNamespace(x=x, z=np.abs(r), t=compute_norm(x), **multipliers), iteration_count

    def to_canonical_point(self, point: SimpleNamespace) -> DualNormPoint:
        u = point.above - point.below
        if np.abs(u).max() < SMALL_U_THRESHOLD:
            # Recover the digits that the subtraction lost from the cone's multiplier, whose vector part is A'u.
            factorization = self.data.factorization
            if factorization and len(u) <= len(point.x):
                u = np.clip(factorization.compute_row_coefficients(point.tail), u - EPS, u + EPS)
        cones = (point.t, point.x), (point.head.item(), point.tail)
        return DualNormPoint(point.x, u, (point.above, point.below), point.head, *cones, point.z)

    def build_report(self, point: SimpleNamespace) -> OptimalityReport:
        data = self.data
        return build_dual_norm_report(
            data.bounds, data.mu.value, self.to_canonical_point(point), data.target_gap, build_preconditioner
        )

    def build_result(self, point: SimpleNamespace) -> DualNormResult:
        canonical_point = self.to_canonical_point(point)
        return DualNormResult(np.array(canonical_point.x), np.array(canonical_point.u))

    @property
    def work_estimate(self) -> float:
        return self.data.work_estimate


class ReducedDual(DualNormPrimal):
    """The formulation of `dual_norm_socp_dual` with `reduced=True`.

    The multipliers of "u_max" and "u_min" are the positive and the negative part of `Ax - y`. The multiplier of "norm"
    is `(|x|, z)`, where `z` is `x` in the coordinates of `data.row_space`.
    """

    def __init__(self, data: DualNormData) -> None:
        B, y, mu = data.row_space.B, wrap_constant(data.y, "y"), data.mu.expr
        R = wrap_constant(B, "A").T if B is data.A else wrap_constant(B.T, "R")
        u = cp.Variable(y.size, name="u")

        self.objective = cp.Maximize(-(y @ u))
        self.constraints = {"u_max": u <= 1, "u_min": u >= -1, "norm": cp.SOC(mu, R @ u)}

        u_max, u_min, cone = self.constraints.values()
        self.fields = {"u": u, "r_plus": u_max, "r_minus": u_min} | _get_cone_fields(cone)
        self.data, self.settings = data, (data.mu,)
        self.nonzero_count = B.size

    def generate_candidates(self) -> Iterator[tuple[SimpleNamespace, int]]:
        for z, u, _, r, iteration_count in self.data.generate_solutions():
            yield SimpleNamespace(u=u, head=np.array([compute_norm(z)]), tail=z, **_split_residual(r)), iteration_count

    def to_canonical_point(self, point: SimpleNamespace) -> DualNormPoint:
        x = self.data.row_space.to_original_coordinates(np.array(point.tail))
        return DualNormPoint(x, point.u, (point.r_minus, point.r_plus), point.head, (point.head.item(), point.tail))


class ConicDual(DualNormPrimal):
    """The formulation of `dual_norm_socp_dual` with `reduced=False`.

    The multiplier of "norm" is `(mu |x|, -mu x)`, and that of "link" is `-x`.
    """

    def __init__(self, data: DualNormData) -> None:
        A, y, mu = wrap_constant(data.A, "A"), wrap_constant(data.y, "y"), data.mu.expr
        u, v = cp.Variable(y.size, name="u"), cp.Variable(A.shape[1], name="v")

        self.objective = cp.Maximize(-(y @ u))
        self.constraints = {"u_max": u <= 1, "u_min": u >= -1, "link": A.T @ u + mu * v == 0, "norm": cp.SOC(1.0, v)}

        u_max, u_min, link, cone = self.constraints.values()
        self.fields = {"u": u, "v": v, "r_plus": u_max, "r_minus": u_min, "minus_x": link} | _get_cone_fields(cone)
        self.data, self.settings = data, (data.mu,)
        self.nonzero_count = data.A.size

    def generate_candidates(self) -> Iterator[tuple[SimpleNamespace, int]]:
        mu = self.data.mu.value
        for z, u, v, r, iteration_count in self.data.generate_solutions():
            x, v = self.data.row_space.to_original_coordinates(np.array([z, v]))
            multipliers = {"head": np.array([mu * compute_norm(x)]), "tail": -mu * x, "minus_x": -x}
            yield SimpleNamespace(u=u, v=v, **multipliers, **_split_residual(r)), iteration_count

    def to_canonical_point(self, point: SimpleNamespace) -> DualNormPoint:
        mu = self.data.mu.value
        cones = (point.head.item() / mu, -point.tail / mu), (mu, -mu * point.v)
        return DualNormPoint(-point.minus_x, point.u, (point.r_minus, point.r_plus), point.head, *cones)


def dual_norm_socp(A: MatrixLike, y: VectorLike, mu: HyperparameterLike) -> CaseProblem[DualNormResult]:
    """Build `min |Ax - y|_1 + mu |x|_2` as a second-order cone program.

    The problem is::

        minimize    sum(z) + mu t
        subject to  -z <= Ax - y <= z,  |x|_2 <= t

    Parameters
    ----------
    A : array_like or sparse matrix of shape (m, n)
        The matrix, which may be tall or wide.
    y : array_like of shape (m,)
        The target value for each row of `A`.
    mu : float or cvxpy.Parameter
        The positive weight of the penalty `|x|_2`.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `DualNormResult`.

    Raises
    ------
    ValueError, TypeError
        If an argument is not finite real data of the required shape, or `mu` is not positive.

    Examples
    --------
    >>> problem = dual_norm_socp([[1, 1, 0], [0, 1, 1]], [3, 3], mu=0.1)
    >>> _ = problem.solve()
    >>> problem.result.x.round(6)
    array([1., 2., 1.])
    """
    return CaseProblem(DualNormPrimal(DualNormData(A, y, mu)))


def dual_norm_socp_dual(
    A: MatrixLike, y: VectorLike, mu: HyperparameterLike, *, reduced: bool = True
) -> CaseProblem[DualNormResult]:
    """Build the dual of `dual_norm_socp`.

    The problem is::

        maximize    -u.y
        subject to  |u|_inf <= 1,  |A'u|_2 <= mu

    Parameters
    ----------
    A : array_like or sparse matrix of shape (m, n)
        The matrix, which may be tall or wide.
    y : array_like of shape (m,)
        The target value for each row of `A`.
    mu : float or cvxpy.Parameter
        The positive weight of the penalty `|x|_2`.
    reduced : bool, default True
        If True, the model of a wide `A` contains only a square factor `R` with `|Ru| = |A'u|`, so its size does not
        depend on the column count and any solver accepts it. If False, the model is the conic dual, with the
        constraints `A'u + mu v = 0` and `|v|_2 <= 1`.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `DualNormResult`.

    Raises
    ------
    ValueError, TypeError
        If an argument is not finite real data of the required shape, or `mu` is not positive.
    """
    data = DualNormData(A, y, mu)
    with limit_blas_threads(data.work_estimate):
        return CaseProblem(ReducedDual(data) if reduced else ConicDual(data))


@dataclass(frozen=True, eq=False)
class DualNormResult:
    """The solution of `dual_norm_socp` or `dual_norm_socp_dual`.

    Attributes
    ----------
    x : ndarray of shape (n,)
        The minimizer.
    u : ndarray of shape (m,)
        The dual solution, which is a subgradient of the 1-norm at `Ax - y`.
    """

    x: Vector
    u: Vector


def _get_cone_fields(cone: cp.SOC) -> dict[str, cp.Variable]:
    """Return the dual variables of `cone`: "head" is the scalar part and "tail" the vector."""
    return dict(zip(("head", "tail"), cone.dual_variables, strict=True))


def _split_residual(r: Vector) -> dict[str, Vector]:
    """Return the positive and the negative part of `r`, by field name."""
    return {"r_plus": np.maximum(r, 0.0), "r_minus": np.maximum(-r, 0.0)}


class DualNormData(CachedData):
    """The validated arguments of `dual_norm_socp`, with the factorizations that are reused for every `mu`."""

    def __init__(self, A: MatrixLike, y: VectorLike, mu: HyperparameterLike) -> None:
        self.mu = inputs.Hyperparameter("mu", mu, may_be_zero=False)
        self.A = inputs.read_matrix("A", A)
        m, n = self.A.shape
        self.y = inputs.read_vector("y", y, m, "A", n)
        inputs.reject_underflow("A", self.A)
        inputs.reject_underflow("y", self.y)
        self.work_estimate = self.A.size if m < n else estimate_newton_work(self.A)
        self.min_dimension = min(m, n)
        max_factor_order = min(max(SMALL_DIMENSION, np.sqrt(MAX_FILL_RATIO * self.A.size)), MAX_DENSE_ORDER)
        self.uses_pdhg = sp.issparse(self.A) and self.min_dimension > max_factor_order
        self.target_gap = 3 * GAP_TOL if self.uses_pdhg else 1e-8  # a relative gap that the method normally reaches

    @cached_property
    def bounds(self) -> DualNormBounds:
        return DualNormBounds(self.A, self.y)

    @cached_property
    def factorization(self) -> RowSpace | None:
        """The input of the interior-point method, or None if a general sparse solver would be faster."""
        if self.uses_pdhg and self.min_dimension > MAX_DENSE_ORDER:
            return None
        if self.A.shape[0] >= self.A.shape[1]:
            return RowSpace(self.A)
        gram_factorization = RowSpace.from_gram(self.A, self.bounds.row_gram)
        return gram_factorization if gram_factorization or self.uses_pdhg else RowSpace.from_qr(self.A)

    @cached_property
    def row_space(self) -> RowSpace:
        """The coordinates of the reduced dual and of `generate_solutions`. With PDHG they are the original ones."""
        factorization = None if self.uses_pdhg else self.factorization
        return factorization or RowSpace(self.A)

    def generate_solutions(self) -> Iterator[ReducedSolution]:
        """Yield a solution from each method that applies to the data, the fastest first."""
        A, y, mu = self.A, self.y, self.mu.value
        u = -np.sign(y)
        v = -(u @ self.row_space.B) / mu
        if compute_norm(v) <= 1:  # (u, v) is dual feasible, so x = 0 is optimal
            yield ReducedSolution(np.zeros(v.size), u, v, -y, 0)
        elif not self.uses_pdhg:
            yield self.row_space.solve_reduced_problem(y, mu)
        else:
            break_even_count = self.min_dimension**3 // (PDHG_COST_PER_ENTRY * (A.size + sum(A.shape)))
            max_iterations = min(max(break_even_count, MIN_PDHG_ITERATION_COUNT), MAX_PDHG_ITERATION_COUNT)
            x, u, iteration_count, has_converged = run_pdhg(A, y, mu, max_iterations)
            yield ReducedSolution(x, u, -(u @ A) / mu, A @ x - y, iteration_count)
            if has_converged:
                return
            report_progress("factoring A for the interior-point method")
            factorization = self.factorization if has_time_remaining() else None
            if factorization:
                solution = factorization.solve_reduced_problem(y, mu)
                x = factorization.to_original_coordinates(solution.z)
                v = factorization.to_original_coordinates(solution.v)
                yield solution._replace(z=x, v=v)
