"""Weak duality bounds for `f(x) = |Ax - y|_1 + mu |x|_2`.

Any `x` gives an upper bound. If `|u|_inf <= 1`, `|v|_2 <= 1` and `A'u + mu v = 0`, then `u.(Ax - y) + mu v.x` is
independent of `x`, and is a lower bound. Rounding errors in `Ax` or `A'u` can exceed a small `mu`, so each bound has a
second form, at an exact point that is proved to exist nearby.

`build_dual_norm_report` measures the KKT conditions: with `r = Ax - y`, the pairs `(z - r, 1 + u)`, `(z + r, 1 - u)`
and `((t, x), (mu, A'u))` are complementary. All quantities are computed from `A` itself, never from a factor of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dpotrf, dtrtri

from cvxcases._utils.limits import MAX_DENSE_ORDER, has_time_remaining, report_progress
from cvxcases._utils.linalg import Matrix, Vector, compute_gram, compute_norm, compute_squared_norms, make_read_only
from cvxcases._utils.threads import cached_property
from cvxcases.core.rounding import (
    Enclosure,
    bound_norm,
    bound_sum_error,
    combine_rows,
    enclose_product,
    enclose_split_product,
    gamma,
    round_down,
    round_up,
)
from cvxcases.verification.report import OptimalityReport
from cvxcases.verification.residuals import (
    CANCELLATION_WEIGHT,
    ConeCondition,
    KktMeasurements,
    SignCondition,
    compute_max_residual,
)
from cvxcases.verification.tolerance import ToleranceScales

# An error below this fraction of its terms may be a rounding error, which a more expensive bound can remove.
MAX_ROUNDING_RATIO = 1e-6
MAX_DENSE_ENTRY_COUNT = 4_000_000  # such a bound may form a dense matrix of this size, or of the size of `A`

# Maps `A` and `mu` to a `V` for `compute_corrected_lower_bound`. The bound is valid whatever it returns.
PreconditionerBuilder = Callable[[Matrix, float], Matrix]


class DualNormBounds:
    """The bounds on `min f(x)` for the data `A` and `y`, with the quantities that are reused for every `mu`."""

    def __init__(self, A: Matrix, y: Vector) -> None:
        self.A, self.y = A, y

    @cached_property
    def row_gram(self) -> Matrix:
        """`AA'`, read-only. For a wide `A` it dominates the cost, so the solver reuses it."""
        return make_read_only(compute_gram(self.A.T))

    @cached_property
    def row_norms(self) -> Vector:
        """An upper bound on the norm `|a_i|_2` of each row of `A`."""
        uses_gram = not sp.issparse(self.A) and self.A.shape[0] < self.A.shape[1]
        squared_norms = self.row_gram.diagonal() if uses_gram else compute_squared_norms(self.A, axis=1)
        return round_up(np.sqrt(squared_norms), self.A.shape[1] + 1)

    def enclose_residual(self, x: Vector) -> Enclosure:
        """Return an enclosure of `Ax - y`. The magnitudes of the terms in row `i` sum to at most `|a_i| |x|`."""
        term_counts = np.diff(self.A.indptr) if sp.issparse(self.A) else len(x)
        product_error = bound_sum_error(self.row_norms * bound_norm(x), term_counts)
        return Enclosure(self.A @ x, product_error).add_enclosure(-self.y)

    def enclose_residual_precisely(self, x: Vector) -> Enclosure:
        """Return a tighter and more expensive enclosure of `Ax - y`."""
        return enclose_split_product(self.A, x).add_enclosure(-self.y)

    def compute_transposed_product(self, u: Vector) -> tuple[Vector, float]:
        """Return the computed `A'u`, and an upper bound on the norm of the exact product."""
        Atu, relative_error = combine_rows(u, self.A)
        error = round_up(relative_error * (np.abs(u) @ self.row_norms), len(u) + 2)
        return Atu, round_up(bound_norm(Atu) + error, 1)

    def bound_product_norm_precisely(self, u: Vector) -> float:
        """Return a tighter and more expensive upper bound on `|A'u|`."""
        return bound_norm(enclose_split_product(self.A.T, u).magnitude)

    def compute_upper_bound(self, mu: float, x: Vector, r: Enclosure) -> float:
        """Return an upper bound on `f(x)`, where `r` encloses `Ax - y`."""
        return float(round_up(r.magnitude.sum() + mu * bound_norm(x), len(self.y) + 1))

    def compute_exact_fit_upper_bound(self, mu: float, x: Vector, r: Enclosure) -> float:
        """Return the bound `f(x - delta) <= mu (|x| + |delta|)`, where `A delta = Ax - y`, which `r` encloses."""
        return float(round_up(mu * (bound_norm(x) + bound_min_norm_solution(self.row_gram, len(x), r)), 2))

    def compute_lower_bound(self, mu: float, u: Vector, Atu_norm: float) -> float:
        """Return `-u.y` after scaling `u` to be feasible. It requires `|u|_inf <= 1` and `|A'u| <= Atu_norm`."""
        return float(round_down(enclose_product(-u, self.y).lower * (mu / max(mu, Atu_norm)), 2))

    def compute_corrected_lower_bound(self, mu: float, x: Vector, u: Vector, V: Matrix | None = None) -> float:
        """Return the bound from the dual point `(w - delta) / (1 + |delta|)`. It requires `|u|_inf <= 1`.

        Here `w = (u, v)`, `M = [A; mu I]` and `M'delta = M'w`. If there is a square preconditioner `V`, which should
        make `MV` well conditioned, then `MV` replaces `M`.
        """
        A, scaled_identity = self.A, mu * sp.eye_array(len(x))
        M = sp.vstack([A, scaled_identity], "csr") if sp.issparse(A) else np.vstack([A, scaled_identity.toarray()])
        if x.any():
            v = x / round_up(bound_norm(x), 1)
        else:
            v = -(u @ A)
            v = v / round_up(max(bound_norm(v), mu), 1)
        w = np.r_[u, v]
        column_errors = np.zeros(len(x))
        if V is not None and V.shape == (len(x), len(x)):
            M, entry_errors = enclose_split_product(M, V)
            column_errors = round_up(np.sqrt(compute_squared_norms(entry_errors, axis=0)), len(w) + 1)
        dual_residual = enclose_split_product(M.T, w).add_enclosure(0.0, round_up(column_errors * bound_norm(w), 1))
        delta_norm = bound_min_norm_solution(compute_gram(M), len(w), dual_residual, column_errors)
        if delta_norm == np.inf:
            return 0.0
        r = self.enclose_residual_precisely(x)
        value = _enclose_transposed_product(u, r).add_enclosure(round_down(mu * enclose_product(v, x).lower, 1))
        # delta.(Ax - y, mu x) is at most |delta| f(x).
        correction = round_up(delta_norm * self.compute_upper_bound(mu, x, r), 1)
        return float(round_down(value.add_enclosure(-correction).lower / (1 + delta_norm), 2))


def bound_min_norm_solution(gram: Matrix, row_count: int, e: Enclosure, column_errors: Vector | None = None) -> float:
    """Return an upper bound on `|delta|` for the minimum-norm solution of `M' delta = e`, or infinity.

    That solution has `|delta|^2 = e'G^-1 e`, with `G = M'M`. If some `V` has `|V'GV - I|_2 <= eta < 1`, then `G` is
    invertible and `|delta|^2 <= |V'e|^2 / (1 - eta)`. This holds for any `V`; the inverse Cholesky factor is used.

    `gram` is the computed `G`, and `M` has `row_count` rows. If `M` is itself inexact, `column_errors` bounds the norm
    of the error in each of its columns.
    """
    n = len(gram)
    cholesky_factor, lapack_status = dpotrf(gram)
    if lapack_status:
        return np.inf
    V = dtrtri(cholesky_factor)[0]
    # With column norms d, |G| <= dd'. So the error of the three products in V'GV is at most gamma aa', for a = |V|'d.
    a_norm = bound_norm(round_up(np.sqrt(gram.diagonal()) @ np.abs(V), row_count + n + 1))
    rounding_error = gamma(row_count + 2 * n) * a_norm**2
    # With b = |V|'column_errors, the errors in M add at most |b| (2 |a| + |b|).
    b_norm = 0.0 if column_errors is None else bound_norm(round_up(column_errors @ np.abs(V), n))
    eta = round_up(bound_norm(V.T @ gram @ V - np.eye(n)) + rounding_error + b_norm * (2 * a_norm + b_norm), 6)
    if not eta < 1:
        return np.inf
    Vte_norm = bound_norm(_enclose_transposed_product(V, e).magnitude)
    return float(round_up(Vte_norm / np.sqrt(round_down(1 - eta, 1)), 2))


def _enclose_transposed_product(V: Matrix, e: Enclosure) -> Enclosure:
    """Return an enclosure of `V'e`. `V` may be a vector."""
    return enclose_product(V.T, e.value).add_enclosure(0.0, round_up(e.radius @ np.abs(V), len(V)))


class DualNormPoint(NamedTuple):
    """A primal-dual point of any of the three formulations, scaled as in the primal."""

    x: Vector
    u: Vector
    box_multipliers: tuple[Vector, Vector]  # of "above" and "below", or of "u_min" and "u_max"
    norm_multiplier: Vector  # the scalar part of the multiplier of "norm", scaled as in the formulation
    primal_cone: tuple[float, Vector]  # the formulation's copy of `(t, x)`
    build_dual_cone: tuple[float, Vector] | None = None  # its copy of `(mu, A'u)`; the reduced dual has none
    z: Vector | None = None  # None for a point of either dual


def build_dual_norm_report(
    bounds: DualNormBounds,
    mu: float,
    point: DualNormPoint,
    target_gap: float,
    build_preconditioner: PreconditionerBuilder,
) -> OptimalityReport:
    """Return the KKT residuals and the bounds at `point`.

    The more expensive bounds are computed only while the relative gap exceeds `target_gap`.
    """
    x, u, y = point.x, point.u, bounds.y
    t, cone_x = point.primal_cone
    upper, r = _find_upper_bound(bounds, mu, x, target_gap)
    lower, Atu = _find_lower_bound(bounds, mu, x, np.clip(u, -1.0, 1.0), upper, target_gap, build_preconditioner)
    # The magnitudes that the residuals are relative to.
    r_terms = np.abs(r) + np.abs(y).mean() + CANCELLATION_WEIGHT * bounds.row_norms * compute_norm(x)
    r_terms = np.where(r_terms > 0, r_terms, 1.0)
    Atu_terms = mu + CANCELLATION_WEIGHT * float(np.minimum(np.abs(u), 1.0) @ bounds.row_norms)
    x_terms = max(upper / mu, t)

    kkt = KktMeasurements(is_primal=point.z is not None)
    if point.z is not None:
        value = point.z.sum() + mu * t
        primal_slacks, dual_slacks = (point.z - r, point.z + r), point.box_multipliers
        kkt.stationarity["z"] = compute_max_residual(np.abs(1 - dual_slacks[0] - dual_slacks[1]), 1.0)
        kkt.stationarity["t"] = compute_max_residual(np.abs(mu - point.norm_multiplier.item()), mu)
    else:
        value = -u @ y
        primal_slacks, dual_slacks = point.box_multipliers, (1 + u, 1 - u)
        kkt.stationarity["u"] = compute_max_residual(np.abs(primal_slacks[1] - primal_slacks[0] - r), r_terms)
        if point.build_dual_cone:
            kkt.stationarity["v"] = compute_max_residual(compute_norm(cone_x - x), upper / mu)
    kkt.add_complementary_pair(
        SignCondition("above", primal_slacks[0], r_terms), SignCondition("u_min", dual_slacks[0], 1.0)
    )
    kkt.add_complementary_pair(
        SignCondition("below", primal_slacks[1], r_terms), SignCondition("u_max", dual_slacks[1], 1.0)
    )
    if not kkt.is_primal:  # the duals have "u_max" before "u_min"
        kkt.checks.reverse()

    if point.build_dual_cone:
        cone_mu, cone_Atu = point.build_dual_cone
        kkt.add_dual_equation("link", compute_max_residual(compute_norm(Atu - cone_Atu), Atu_terms), "x", x)
        dual_violation = compute_max_residual(compute_norm(cone_Atu) - cone_mu, mu)
        inner_product = cone_mu * t + cone_Atu @ cone_x
    else:
        dual_violation = compute_max_residual(compute_norm(Atu) - mu, Atu_terms)
        inner_product = mu * t + u @ (r + y)
    primal_violation = compute_max_residual(compute_norm(cone_x) - t, x_terms)
    cone_conditions = ConeCondition("norm", primal_violation), ConeCondition("norm", dual_violation)
    kkt.add_complementary_cones(*cone_conditions, inner_product, point.norm_multiplier)

    # The optimum is zero only if y = 0. The data then has no scale, so the tolerance is absolute.
    scales = ToleranceScales(terms=0.0 if y.any() else 1.0)
    return OptimalityReport.from_measurements(kkt, value, (max(lower, 0.0), upper), scales=scales)


def _find_upper_bound(bounds: DualNormBounds, mu: float, x: Vector, target_gap: float) -> tuple[float, Vector]:
    """Return the best upper bound, and the residual `Ax - y`, which is zero if the bound is from an exact fit."""
    m, n = bounds.A.shape
    upper = np.inf
    penalty = mu * compute_norm(x)
    can_try_exact_fit = m <= n and (m <= MAX_DENSE_ORDER or m * n <= bounds.A.size)
    for enclose_residual in (bounds.enclose_residual, bounds.enclose_residual_precisely):
        r = enclose_residual(x)
        upper = min(upper, bounds.compute_upper_bound(mu, x, r))
        # Try an exact fit if |Ax - y|_1 matters for the gap, but is small enough to be a rounding error.
        if can_try_exact_fit and target_gap * upper / 2 < upper - penalty < MAX_ROUNDING_RATIO * np.abs(bounds.y).sum():
            upper = min(upper, bounds.compute_exact_fit_upper_bound(mu, x, r))
        if min(r.radius.sum(), upper - penalty) <= target_gap * upper:
            break
    is_exact_fit = upper < penalty + np.abs(r.value).sum()
    return upper, np.zeros(m) if is_exact_fit else r.value


def _find_lower_bound(
    bounds: DualNormBounds,
    mu: float,
    x: Vector,
    u: Vector,
    upper: float,
    target_gap: float,
    build_preconditioner: PreconditionerBuilder,
) -> tuple[float, Vector]:
    """Return the best lower bound, and `A'u`.

    The more expensive bounds are tried in order, while the gap that `|A'u| > mu` causes exceeds `target_gap`.
    """
    A = bounds.A
    m, n = A.shape
    Atu, Atu_norm = bounds.compute_transposed_product(u)
    lower = bounds.compute_lower_bound(mu, u, Atu_norm)
    if not Atu_norm - mu <= MAX_ROUNDING_RATIO * (np.abs(u) @ bounds.row_norms):  # too large for a rounding error
        return lower, Atu

    def should_tighten() -> bool:
        has_gap = min(upper, float(-u @ bounds.y)) - lower > target_gap * upper
        if has_gap:
            report_progress("tightening the dual-norm lower bound")
        return has_gap and has_time_remaining()

    max_entry_count = max(A.size, MAX_DENSE_ENTRY_COUNT)
    if should_tighten() and Atu_norm - compute_norm(Atu) > target_gap * mu / 2:
        lower = max(lower, bounds.compute_lower_bound(mu, u, bounds.bound_product_norm_precisely(u)))
    if should_tighten() and n * n <= max_entry_count:
        lower = max(lower, bounds.compute_corrected_lower_bound(mu, x, u))
    if should_tighten() and max(m, n) * n <= max_entry_count:
        lower = max(lower, bounds.compute_corrected_lower_bound(mu, x, u, build_preconditioner(A, mu)))
    return lower, Atu
