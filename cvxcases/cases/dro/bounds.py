"""Weak duality bounds for `V(s) = max p.s` over the distributions `p` with `KL(p, uniform) <= rho`, row by row.

`s` is a row of `K` scores. For an inverse temperature `t > 0` let `L = log mean exp(t s)` and `q = softmax(t s)`, so
that `KL(q) = t q.s - L`. Then

    theta q.s + (1 - theta) mean(s)  <=  V(s)  <=  (rho + L) / t,       theta = min(1, rho / KL(q)).

The left side is the value of a mixture of `q` and the uniform distribution, which is feasible because KL is convex. The
right side is the dual function at `beta = 1 / t`. `V` is monotone and positively homogeneous, so for `s <= 0` a
relative error in each score causes at most the same relative error in `V`.

The KKT conditions, which `build_dro_report` measures, are

    sum(p) = 1,    KL(p) <= rho,    beta (rho - KL(p)) = 0,    p = exp((s - level) / beta) / K.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cvxcases._utils.linalg import TINY, Array, Matrix, Vector, compute_inf_norm, split_into_row_blocks
from cvxcases._utils.threads import cached_property
from cvxcases.core.rounding import LIBRARY_ROUNDING_COUNT, Enclosure, bound_sum_error, gamma, round_down, round_up
from cvxcases.verification.report import OptimalityReport
from cvxcases.verification.residuals import (
    ConstraintResiduals,
    KktMeasurements,
    Residual,
    compute_max_residual,
    measure_equality,
    measure_inequality,
)
from cvxcases.verification.tolerance import DEFAULT_TOL, ToleranceScales

UNDERFLOW_ALLOWANCE = 1e-300  # exceeds |z| exp(z) wherever exp(z) underflows
MAX_INVERSE_TEMPERATURE = 1e150  # represents a temperature of zero; its product with a score is still finite
EXPM1_THRESHOLD = 0.05  # a smaller |L| has lost precision, and is recomputed with expm1 and log1p
MAX_RELATIVE_GAP = DEFAULT_TOL / 10  # if a point's temperatures leave a larger gap, the bounds use recomputed ones
# A solver's `z` is raised to this fraction of the objective's terms. Otherwise a small error at `z = 0` would count as
# an infinite violation.
MIN_RELATIVE_Z = 1e-8
SAMPLED_ENTRY_COUNT = 2000  # scores from which the typical gap between a row's two highest values is estimated


class RowBounds(NamedTuple):
    """Bounds on `V(shifted)` for each row, and `level = L / t`, the second term of the dual function."""

    lower: Vector
    upper: Vector
    level: Vector


class Scores:
    """A batch of scores, stored as `row_max + shifted` with `shifted <= 0`.

    `is_unmasked` is None if no class is masked, and `shifted` is 0 at a masked class. `margin` is the one that was
    added to the logits, and only enters the rounding allowance.
    """

    def __init__(self, s: Matrix, is_unmasked: Array | None = None, margin: float = 0.0) -> None:
        self.is_unmasked, self.margin = is_unmasked, margin
        self.ones = np.ones(s.shape[1])
        self.row_max = s.max(axis=1)
        self.shifted = s - self.row_max[:, None]
        if is_unmasked is None:
            self.class_counts = np.full(len(s), float(s.shape[1]))
        else:
            self.shifted[~is_unmasked] = 0.0
            self.class_counts = np.count_nonzero(is_unmasked, axis=1).astype(float)
        self.shifted_mean = self.shifted @ self.ones / self.class_counts

    def apply_mask(self, values: Matrix, rows: Any = slice(None)) -> Matrix:
        """Zero the masked classes of `values` in place, and return it. It holds the selected `rows` of the batch."""
        return values if self.is_unmasked is None else np.multiply(values, self.is_unmasked[rows], out=values)

    @cached_property
    def max_kl(self) -> Vector:
        """`log(K / ties)`, the `KL` of the uniform distribution on a row's maxima. A larger `rho` is not binding."""
        is_max = self.apply_mask(self.shifted == 0)
        tie_counts = 1 if np.count_nonzero(is_max) == len(is_max) else is_max.sum(axis=1)
        return np.log(self.class_counts / tie_counts)

    def estimate_kl_error(self, rho: Vector | float) -> Any:
        """Return approximately the rounding allowance of `compute_row_bounds` for a `KL` near `rho`.

        It uses that `|L|` is at most `sqrt(2 K rho)` there.
        """
        K = self.ones.size
        return gamma(4 * K + 40) * np.minimum(np.sqrt(2 * K * rho), np.log(K) + 1)

    def enclose_log_mean_exp(self, t: Vector, exp_sums: Vector, rows: Vector) -> Enclosure:
        """Return an enclosure of `L` for the selected `rows` of `shifted`. `exp_sums` are their sums of `exp(t s)`."""
        L = np.log(exp_sums / self.class_counts[rows])
        near_zero = np.flatnonzero(L > -EXPM1_THRESHOLD)
        expm1_sums = np.expm1(self.shifted[rows[near_zero]] * t[near_zero, None]) @ self.ones
        L[near_zero] = np.log1p(expm1_sums / self.class_counts[rows[near_zero]])
        # Both means have terms of one sign. A relative error in the mean is an absolute error in L, with a factor of 1
        # through log and of less than 2 |L| through log1p.
        sensitivity = np.ones(len(L))
        sensitivity[near_zero] = -2 * L[near_zero]
        error = gamma(self.ones.size + LIBRARY_ROUNDING_COUNT + 2) * sensitivity - gamma(LIBRARY_ROUNDING_COUNT + 1) * L
        return Enclosure(L, round_up(error, 4))

    def compute_row_bounds(self, rho: Vector, t: Vector) -> RowBounds:
        """Return the bounds of the module docstring for each row of `shifted`. They are valid for any `t`."""
        t = np.clip(np.nan_to_num(t), 1 / MAX_INVERSE_TEMPERATURE, MAX_INVERSE_TEMPERATURE)
        K = self.ones.size
        exp_sums, weighted_sums = np.empty((2, len(t)))
        for rows in split_into_row_blocks(self.shifted):
            z = self.shifted[rows] * t[rows, None]
            weights = self.apply_mask(np.exp(z), rows)
            exp_sums[rows], weighted_sums[rows] = weights @ self.ones, np.vecdot(weights, z)
        L = self.enclose_log_mean_exp(t, exp_sums, np.arange(len(t)))
        q_dot_z = weighted_sums / exp_sums
        # That is a quotient of two sums, each with K terms of one sign.
        q_dot_z_error = bound_sum_error(-q_dot_z, 2 * (K + LIBRARY_ROUNDING_COUNT) + 1) + K * UNDERFLOW_ALLOWANCE
        expected_z = Enclosure(q_dot_z, q_dot_z_error)
        kl = expected_z.add_enclosure(-L.value, L.radius).upper
        theta = np.where(kl <= rho, 1.0, round_down(rho / np.where(kl <= rho, 1.0, kl), 1))
        lower = round_down(theta * expected_z.lower / t + (1 - theta) * self.shifted_mean, K + 3)
        upper = np.where(rho > 0, round_up((rho + L.upper) / t, 2), round_up(self.shifted_mean, K))
        return RowBounds(lower, np.minimum(upper, 0.0), L.value / t)

    def compute_mean_bounds(self, lower: Vector, upper: Vector) -> tuple[float, float]:
        """Return bounds on the mean of `V(s)` over the `n` rows, from `lower` and `upper` on each `V(shifted)`."""
        # Computing scores from logits takes 3 roundings of |s| + margin, t shifted takes 2, and the mean takes n + 1.
        error = bound_sum_error(np.mean(np.abs(self.row_max) + self.margin - lower), len(lower) + 6)
        mean_lower, mean_upper = np.mean(self.row_max + lower), np.mean(self.row_max + upper)
        return float(Enclosure(mean_lower, error).lower), float(Enclosure(mean_upper, error).upper)


class DroPoint(NamedTuple):
    """A primal-dual point of either formulation, with one row for each row of scores.

    The distribution is `p_scale * p`, which avoids a copy of `p`. `beta`, `level` and `nu` are those of each row as a
    separate problem: they are not divided by the batch size.
    """

    p: Matrix
    beta: Vector
    level: Vector
    mask_multipliers: Vector | None = None  # of the primal's constraint "masked"
    z: Matrix | None = None  # the dual's auxiliary variable; None for a point of the primal
    nu: Vector | float = 1.0  # the multipliers of the dual's constraint "mass"
    p_scale: int = 1


def build_dro_report(
    scores: Scores, rho: Vector, point: DroPoint, find_temperatures: Callable[[Scores, Vector], Vector]
) -> OptimalityReport:
    """Return the KKT residuals and the bounds at `point`, which is from either formulation.

    `find_temperatures(scores, rho)` is called if `point.beta` leaves a gap. The bounds are valid whatever it returns.
    """
    p, n = point.p, len(point.p)
    lower, upper, optimal_level = scores.compute_row_bounds(rho, 1 / np.maximum(point.beta, TINY))
    if (upper - lower).sum() > MAX_RELATIVE_GAP * abs((scores.row_max + upper).sum()):
        temperatures = find_temperatures(scores, np.maximum(rho - scores.estimate_kl_error(rho), rho / 2))
        refined = scores.compute_row_bounds(rho, 1 / np.maximum(temperatures, TINY))
        lower = np.maximum(lower, refined.lower)
        upper = np.minimum(upper, refined.upper)
    scales = _compute_tolerance_scales(scores, rho, upper)
    score_scale = scales.terms

    # At rho = 0 no multipliers exist. The bounds do not need them.
    has_multipliers = rho > 0
    beta, level = np.where(has_multipliers, point.beta, 0.0), np.where(has_multipliers, point.level, 0.0)
    mass, expected_score, kl = _compute_row_statistics(scores, p, point.p_scale)
    sign_violation = compute_max_residual(-p, 1 / point.p_scale) if p.min() < 0 else Residual()
    total_check = measure_equality("total", mass - 1, 1.0, (level - beta) / n)
    # Minimized over z, the dual's Lagrangian is beta times this slack. At the optimum nu = 1.
    kl_slack = rho - kl + (1 + np.log(point.nu) - point.nu)
    kl_terms = rho + np.log(scores.class_counts + 1)
    divergence_check = measure_inequality("divergence", kl_slack, kl_terms, beta / n, score_scale / n)

    if point.z is None:
        value = np.mean((scores.row_max + expected_score) * mass)
        checks = [total_check, divergence_check, ConstraintResiduals("p >= 0", sign_violation)]
        # Stationarity is the distance of the Lagrangian from its maximum over p: the distance at the optimal level for
        # this beta, plus the effect of the error in `level`.
        level_error = scores.row_max + optimal_level - level
        level_gap = np.fmin(np.abs(level_error), beta * np.expm1(level_error / beta) - level_error)
        lagrangian_gap = optimal_level + beta * kl - expected_score + level_gap
        p_residual = compute_max_residual(np.mean(np.where(has_multipliers, lagrangian_gap, 0.0)), score_scale)
        if scores.is_unmasked is not None and point.mask_multipliers is not None:
            checks.append(measure_equality("masked", p[~scores.is_unmasked], 1.0, point.mask_multipliers))
            p_residual = max(p_residual, compute_max_residual(np.abs(point.mask_multipliers), score_scale))
        stationarity = {"p": p_residual}
    else:
        value = np.mean(rho * beta + level)
        terms = score_scale + np.maximum(beta, 0.0)
        row_violations, slackness = _measure_score_constraint(
            scores, point, point.z, mass, MIN_RELATIVE_Z * score_scale
        )
        domain_violation = compute_max_residual(-min(point.z.min(), beta.min()), terms.max())
        violation = max(compute_max_residual(row_violations, terms), domain_violation)
        checks = [
            ConstraintResiduals("scores", violation, sign_violation, slackness, compute_inf_norm(p)),
            measure_inequality("mass", beta - point.z @ scores.ones, terms, point.nu / n, 1 / n),
        ]
        stationarity = {
            "level": total_check.violation,
            "beta": max(divergence_check.violation, compute_max_residual(divergence_check.slackness, score_scale)),
        }
    # The report takes the formulation that minimizes to be the primal. In this case that is the dual.
    kkt = KktMeasurements(point.z is not None, checks, stationarity)
    return OptimalityReport.from_measurements(
        kkt, value, scores.compute_mean_bounds(lower, upper), scales=scales, kkt_scale=score_scale
    )


def _measure_score_constraint(
    scores: Scores, point: DroPoint, z: Matrix, mass: Vector, min_z_sum: float
) -> tuple[Vector, float]:
    """Return each row's violation of the dual's constraint "scores", and its total complementary slackness.

    Each entry of `z` is first raised to `min_z_sum / K`. `mass` is the sum of each row of the distribution.
    """
    n = len(z)
    beta = np.maximum(point.beta, 0.0)
    min_z = min_z_sum / scores.class_counts
    # The constraint is lhs <= rhs, with lhs = shifted - beta log z.
    rhs = point.level - scores.row_max - beta * np.log(np.maximum(beta, TINY) / scores.class_counts)
    violations, slackness = np.empty(n), 0.0
    for rows in split_into_row_blocks(z):
        lhs = np.log(np.maximum(z[rows], min_z[rows, None]))
        lhs *= -beta[rows, None]
        lhs += scores.shifted[rows]
        is_unmasked = True if scores.is_unmasked is None else scores.is_unmasked[rows]
        violations[rows] = lhs.max(axis=1, where=is_unmasked, initial=-np.inf) - rhs[rows]
        slackness += np.abs(np.vecdot(point.p[rows], lhs) - mass[rows] * rhs[rows] / n).sum()
    return violations, slackness


def _compute_tolerance_scales(scores: Scores, rho: Vector, upper: Vector) -> ToleranceScales:
    """Return the magnitude of the objective's terms, and the smallest loss that can be distinguished from zero.

    Both depend only on the data and the verified `upper` bounds on each `V(shifted)`, so a wrong point cannot enlarge
    them. The terms of `p.s` are the scores with significant probability. If nearly all of it is on a highest score of
    zero, the second-highest score is the first to gain any, so the gap between the two is also a term.
    """
    n, K = scores.shifted.shape
    sample = slice(None, None, 1 + n * K // SAMPLED_ENTRY_COUNT)
    second_highest = np.where(scores.shifted[sample] < 0, scores.shifted[sample], -np.inf).max(axis=1)
    has_second_highest = second_highest > -np.inf
    score_gaps = -second_highest[has_second_highest]
    median_gap = np.sort(score_gaps)[(score_gaps.size - 1) // 2] if score_gaps.size else 0.0
    mean_magnitude = (np.abs(scores.row_max) - upper).sum() / n
    # A rounding error in KL changes a loss by about that error times its score gap, unless `rho` is not binding.
    is_binding = (rho[sample] < scores.max_kl[sample])[has_second_highest]
    error_scale = mean_magnitude + score_gaps[is_binding].sum() / len(second_highest)
    # The method stays up to three KL errors below `rho`, the bound adds a fourth, and the mean takes n + 6 roundings.
    relative_error = 4 * scores.estimate_kl_error(np.inf) + gamma(n + 6)
    # That error exceeds the tolerance of any loss below this fraction of its terms.
    fraction = min(relative_error / DEFAULT_TOL, DEFAULT_TOL)
    terms = float(max(mean_magnitude, median_gap)) or 1.0
    return ToleranceScales(terms=terms, resolution=float(fraction * error_scale))


def _compute_row_statistics(scores: Scores, p: Matrix, p_scale: int) -> tuple[Vector, Vector, Vector]:
    """Return the sum of each row of `p_scale * p`, and the normalized row's expected `shifted` score and `KL`."""
    mass_error, score_sums, x_log_x_sums = np.empty((3, len(p)))
    for rows in split_into_row_blocks(p):
        # x = K p is near 1 when KL is very small, which avoids cancellation in KL.
        x = np.maximum(p[rows], TINY)
        x *= p_scale * scores.class_counts[rows, None]
        log_x = np.log(x)
        scores.apply_mask(x, rows)
        score_sums[rows], x_log_x_sums[rows] = np.vecdot(x, scores.shifted[rows]), np.vecdot(x, log_x)
        x -= 1.0
        mass_error[rows] = scores.apply_mask(x, rows) @ scores.ones / scores.class_counts[rows]
    x_sums = scores.class_counts * (1 + mass_error)
    return 1 + mass_error, score_sums / x_sums, x_log_x_sums / x_sums - np.log1p(mass_error)
