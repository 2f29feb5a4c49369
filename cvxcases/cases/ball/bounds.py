"""Weak duality bounds for the minimum enclosing ball of the balls with centers `x_i` and radii `rho_i`.

    upper:  any center c gives the enclosing radius  U = max(|x_i - c| + rho_i).
    lower:  any u_i and w_i >= |u_i| give  (sum(w_i rho_i + u_i.(x_i - c)) - 2 U |sum(u_i)|) / sum(w_i).

For the lower bound, sum `R w_i >= w_i rho_i + u_i.(x_i - c*)` at the optimum `(c*, R)`, and use `|c - c*| <= 2 U`.

The KKT conditions, which `build_ball_report` measures, are

    |x_i - center| <= eta_i = radius - rho_i,    |u_i| <= lam_i,    lam_i eta_i = u_i.(x_i - center),
    sum(lam) = 1,    sum(u_i) = 0.
"""

from dataclasses import dataclass

import numpy as np

from cvxcases._utils.linalg import EPS, Matrix, Vector, compute_norm, compute_squared_norms
from cvxcases.core.rounding import Enclosure, bound_norm, bound_sum_error, round_down, round_up
from cvxcases.verification.report import OptimalityReport
from cvxcases.verification.residuals import ConeCondition, KktMeasurements, compute_max_residual
from cvxcases.verification.tolerance import ToleranceScales

# Centers whose distance from zero exceeds this multiple of their spread are shifted to a nearer origin, which keeps
# the rounding allowance of `estimate_required_radii` small.
MAX_OFFSET_RATIO = 10
SAMPLED_ROW_COUNT = 100  # centers from which the spread is estimated


class Balls:
    """The balls to enclose. Row `z_i` of `shifted_centers` is `centers[i] - origin`, for an `origin` near the data."""

    def __init__(self, centers: Matrix, radii: Vector) -> None:
        self.centers, self.radii = centers, radii
        sample = centers[:: max(1, len(centers) // SAMPLED_ROW_COUNT)]
        squared_spread = compute_squared_norms(sample - centers[0], axis=1).max()
        if centers[0] @ centers[0] > MAX_OFFSET_RATIO**2 * squared_spread:
            self.origin, self.shifted_centers = centers[0], centers - centers[0]
        else:
            self.origin, self.shifted_centers = np.zeros_like(centers[0]), centers
        self.squared_norms = compute_squared_norms(self.shifted_centers, axis=1)
        self.max_norm = float(np.sqrt(self.squared_norms.max()))

    def estimate_required_radii(self, c: Vector) -> tuple[Vector, float]:
        """Return an overestimate of each `|z_i - c| + rho_i`, and the rounding allowance in each squared distance.

        The center `c` is relative to `origin`. The cost is one matrix-vector product.
        """
        # |z|^2 - 2 z.c + |c|^2 takes d + 4 roundings, on terms of magnitude (|z| + |c|)^2. Those in z and c add 2.
        term_magnitude = round_up((self.max_norm + compute_norm(c)) ** 2, 2 * c.size + 5)
        allowance = bound_sum_error(term_magnitude, c.size + 6)
        required_radii = self.shifted_centers @ (-2 * c) if c.any() else np.zeros(len(self.shifted_centers))
        required_radii += self.squared_norms
        required_radii += c @ c + allowance
        np.sqrt(required_radii, out=required_radii)
        required_radii += self.radii
        return required_radii, allowance

    def compute_upper_bound(self, center: Vector) -> tuple[float, Vector]:
        """Return `U` at `center`, and the radius that is required to enclose each ball."""
        required_radii, allowance = self.estimate_required_radii(center - self.origin)
        # The balls that could attain the maximum are measured again, directly, which is more accurate.
        rows = np.flatnonzero(required_radii >= required_radii.max() - 2 * np.sqrt(allowance))
        required_radii[rows] = np.sqrt(compute_squared_norms(self.centers[rows] - center, axis=1)) + self.radii[rows]
        # A squared difference counts as 2 roundings, the sum of squares as d, and the root and rho as 1 each.
        return float(round_up(required_radii.max(), center.size + 4)), required_radii

    def compute_lower_bound(self, center: Vector, upper: float, rows: Vector, lam: Vector, u: Matrix) -> float:
        """Return the bound from the multipliers `(lam, u)` of the balls `rows`. `upper` must be `U` at `center`."""
        k, d = u.shape
        w = np.maximum(lam, round_up(np.sqrt(compute_squared_norms(u, axis=1)), d + 1))
        w_sum = round_up(w.sum(), k) or 1.0
        # The magnitudes of the terms sum to at most sum(w) U in `dual_value`, and to at most sum(w) in |sum(u)|.
        dual_value = w @ self.radii[rows] + np.vecdot(u, self.centers[rows] - center).sum()
        dual_value_error = bound_sum_error(w_sum * upper, k + d + 2)
        u_sum_norm = bound_norm(u.sum(axis=0)) + bound_sum_error(w_sum, k)
        numerator = Enclosure(dual_value, round_up(dual_value_error + 2 * upper * u_sum_norm, 3)).lower
        return float(np.fmax(round_down(numerator / w_sum, 1), self.radii.max()))


@dataclass(frozen=True)
class BallPoint:
    """A primal-dual point. The primal's variables are the dual's multipliers, and vice versa."""

    center: Vector
    radius: float
    lam: Vector
    u: Matrix
    eta: Vector | None = None  # the multipliers of the dual's constraint "norms"; None for a point of the primal


def build_ball_report(balls: Balls, point: BallPoint) -> OptimalityReport:
    """Return the KKT residuals and the bounds at `point`, which is from either formulation."""
    rows = _find_nonzero_rows(point.lam, point.u)  # usually few, and most of the work is limited to them
    lam, u, rho = point.lam[rows], point.u[rows], balls.radii[rows]
    u_dot_offset = np.vecdot(u, balls.centers[rows] - point.center)
    upper, required_radii = balls.compute_upper_bound(point.center)
    lower = balls.compute_lower_bound(point.center, upper, rows, lam, u)
    scales = _compute_tolerance_scales(balls)
    length_scale = max(upper, scales.terms)

    kkt = KktMeasurements(is_primal=point.eta is None)
    if point.eta is None:
        value, multiplier_heads = point.radius, lam
        eta, violations = point.radius - rho, required_radii - point.radius
    else:
        implied_radii = point.eta + balls.radii
        value, multiplier_heads = lam @ rho + u_dot_offset.sum(), point.eta
        eta, violations = point.eta[rows], required_radii - implied_radii
        kkt.stationarity["lam"] = compute_max_residual(np.abs(implied_radii - point.radius), length_scale)
    kkt.add_dual_equation("total", compute_max_residual(abs(lam.sum() - 1), 1.0), "radius", point.radius)
    kkt.add_dual_equation("balance", compute_max_residual(np.abs(u.sum(axis=0)), 1.0), "center", point.center)
    primal_cone = ConeCondition("encloses", compute_max_residual(violations, length_scale))
    build_dual_cone = ConeCondition("norms", compute_max_residual(np.sqrt(compute_squared_norms(u, axis=1)) - lam, 1.0))
    kkt.add_complementary_cones(primal_cone, build_dual_cone, lam * eta - u_dot_offset, multiplier_heads)
    return OptimalityReport.from_measurements(kkt, value, (lower, upper), scales=scales)


def _compute_tolerance_scales(balls: Balls) -> ToleranceScales:
    """Return the scales for an optimum of zero. That needs a single point, whose norm is then the only scale."""
    if balls.max_norm or balls.radii.any():
        return ToleranceScales()
    point_norm = compute_norm(balls.origin)
    return ToleranceScales(terms=point_norm or 1.0, resolution=EPS * point_norm)


def _find_nonzero_rows(lam: Vector, u: Matrix) -> Vector:
    """Return the indices where `lam` is nonzero, or all indices if `u` has a nonzero entry in another row."""
    rows = np.flatnonzero(lam != 0)
    u_bits = np.ascontiguousarray(u, float).view(np.int64)  # `count_nonzero` is faster on integers
    return rows if np.count_nonzero(u_bits) == np.count_nonzero(u_bits[rows]) else np.arange(len(lam))
