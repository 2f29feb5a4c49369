"""Trusted: the KKT residuals of the linear SVM and the robust classifiers, in closed form.

The primal and the dual are

    min  ridge |w|^2 / 2 + cost.xi                s.t.  y (X w + b) >= c - xi,   xi >= 0,   |w| <= limit
    max  c.alpha - ridge |w|^2 / 2 - limit |g|_1  s.t.  0 <= alpha <= cost,   alpha.y = 0,   X'(alpha y) = ridge w + g

Throughout, `r = c - y (X w + b)` holds the margin residuals.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cvxcases._utils.linalg import Array, Vector, compute_inf_norm, compute_norm
from cvxcases.cases.hinge.bounds import HingeMultipliers, HingeProblem, WorstCaseHingeProblem
from cvxcases.core.rounding import Enclosure
from cvxcases.verification.report import OptimalityReport
from cvxcases.verification.residuals import (
    CANCELLATION_WEIGHT,
    KktMeasurements,
    Residual,
    SignCondition,
    compute_max_residual,
    measure_equality,
    measure_inequality,
)
from cvxcases.verification.tolerance import ToleranceScales

CANCELLATION_WEIGHT_WITHOUT_RIDGE = 0.1  # X'(alpha y) is then zero, so it can only be measured relative to its terms
MIN_BOUND_IMPROVEMENT = 2e-9  # relative to the upper bound. A smaller gain does not justify another correction
# An exact solution needs one correction. More repair inaccurate multipliers, at one least-squares solve each.
MAX_CORRECTION_COUNT = 8
ACTIVE_LIMIT_FRACTION = 1 - 1e-6  # a weight above this fraction of its limit is treated as being at the limit
ZERO_MULTIPLIER_TOL = 1e-7  # relative to the largest alpha. An interior-point solver returns this much in place of 0
FREE_MULTIPLIER_TOL = 1e-5  # relative to the largest alpha. A conic solver ends closer than this to an active bound
TIE_TOL = 1e-12  # sums of costs with a smaller relative difference are equal: the loss is flat between two breakpoints

# Proposes a correction to alpha, with the signature of `compute_affine_scaling_step`. Its result is always verified.
Corrector = Callable[[HingeProblem, Vector, Vector, Vector, Array, bool], Vector]


@dataclass(frozen=True, kw_only=True)
class SvmPoint:
    """A primal-dual point of an SVM, with or without a kernel.

    The primal's variables are the dual's multipliers, and vice versa. A formulation sets only the fields that its model
    has, and the others keep their defaults.
    """

    b: float = 0.0
    xi: Vector
    alpha: Vector
    beta: Vector | float = 0.0  # the multipliers of the primal's constraint "slack"
    surplus: Vector | float = 0.0  # the multipliers of the dual's "alpha_min": the amount by which a margin is exceeded


@dataclass(frozen=True, kw_only=True)
class HingePoint(SvmPoint):
    """A primal-dual point of a linear hinge problem, which also has explicit weights `w`."""

    w: Vector
    w_max: Vector | float = 0.0  # the multipliers of the primal's constraints "w_max" and "w_min"
    w_min: Vector | float = 0.0
    w_variable: Vector | float = 0.0  # the dual's variable w, which exists if there is a ridge
    g: Vector | float = 0.0  # the dual's variable w_max - w_min, which exists if there is a limit


def build_hinge_report(
    problem: HingeProblem,
    point: HingePoint,
    corrector: Corrector,
    *,
    is_primal: bool,
    intercept_name: str,
    upper: float | None = None,
) -> OptimalityReport:
    """Return the KKT residuals and the bounds on the optimum at a `point` of the primal or the dual model.

    `intercept_name` is the model's name for `b`. `upper` is a verified upper bound, if the caller already has one.
    """
    w, alpha = point.w, point.alpha
    ridge, limit = problem.ridge, problem.limit
    r = _enclose_residuals_at_best_intercept(problem, w, point.b)
    clipped_w = problem.clip_weights(w)
    if upper is None:
        clipped_r = r if (w == clipped_w).all() else _enclose_residuals_at_best_intercept(problem, clipped_w, point.b)
        upper = problem.compute_upper_bound(clipped_w, clipped_r)
    multipliers = HingeMultipliers(problem, alpha)
    v = multipliers.row_combination.value  # X'(alpha y)
    lower, backward_error = _compute_corrected_lower_bound(problem, multipliers, clipped_w, upper, corrector)
    v_scales, balance_scale = _compute_dual_scales(problem, w, alpha)

    def measure_stationarity_in_w(gradient: Vector) -> Residual:
        """Return `gradient` relative to its terms or, if smaller, the gain from moving `w` relative to the value."""
        relative_gradient = compute_max_residual(np.abs(gradient), v_scales)
        if not ridge:
            return relative_gradient
        return min(relative_gradient, compute_max_residual(gradient @ gradient / (2 * ridge), lower))

    r_scales = _compute_residual_scales(problem, w, r.value)
    kkt = measure_hinge_conditions(point, problem.cost, r.value, r_scales, is_primal=is_primal)
    if problem.has_intercept:
        imbalance = compute_max_residual(abs(alpha @ problem.samples.y), balance_scale)
        kkt.add_dual_equation("balance", imbalance, intercept_name, point.b)
    # The primal expresses the ridge and the limit in `w`, and the dual in its variables `w_variable` and `g`.
    if is_primal:
        value = ridge / 2 * w @ w + problem.cost @ point.xi
        kkt.stationarity["w"] = measure_stationarity_in_w(ridge * w + point.w_max - point.w_min - v)
        if limit < math.inf:
            kkt.checks.append(measure_inequality("w_max", limit - w, limit, point.w_max, v_scales))
            kkt.checks.append(measure_inequality("w_min", limit + w, limit, point.w_min, v_scales))
    else:
        value, g = problem.c @ alpha, point.g
        kkt.checks.append(measure_equality("weights", ridge * point.w_variable + g - v, v_scales, w))
        if ridge:
            value -= ridge / 2 * np.vdot(point.w_variable, point.w_variable)
            kkt.stationarity["w"] = measure_stationarity_in_w(ridge * (point.w_variable - w))
        if limit < math.inf:
            value -= limit * np.abs(g).sum()
            # w must be `limit` times a subgradient of |g|. The error is relative to the terms of g or to the value.
            subgradient_error = (np.abs(g) - g * w / limit) / np.maximum(v_scales, lower / limit)
            kkt.stationarity["g"] = compute_max_residual(np.maximum(np.abs(w) / limit - 1, subgradient_error), 1.0)

    # The optimum can be zero only without a ridge. The scale of the objective is then the loss at w = 0.
    scales = ToleranceScales(terms=0.0 if ridge else float(problem.cost @ np.abs(problem.c)))
    return OptimalityReport.from_measurements(kkt, value, (lower, upper), scales=scales, backward_error=backward_error)


def measure_hinge_conditions(
    point: SvmPoint, cost: Vector, r: Vector, r_terms: Vector, *, is_primal: bool
) -> KktMeasurements:
    """Return the KKT residuals of the loss `cost . max(0, r)` at `point`, with or without a kernel.

    `r_terms` is the scale of each entry of `r`. A model's slacks are computed from its variables: `surplus` in the
    primal, and `beta` in the dual.
    """
    kkt = KktMeasurements(is_primal)
    xi, alpha = point.xi, point.alpha
    alpha_scales = compute_inf_norm(point.alpha) + cost
    surplus, beta = point.surplus, point.beta
    if is_primal:
        surplus = xi - r
        kkt.stationarity["xi"] = compute_max_residual(np.abs(cost - alpha - beta), alpha_scales)
    else:
        beta = cost - alpha
        kkt.stationarity["alpha"] = compute_max_residual(np.abs(xi - surplus - r), r_terms)
    kkt.add_complementary_pair(
        SignCondition("margin", surplus, r_terms), SignCondition("alpha_min", alpha, alpha_scales)
    )
    kkt.add_complementary_pair(SignCondition("slack", xi, r_terms), SignCondition("alpha_max", beta, alpha_scales))
    return kkt


@dataclass(frozen=True, kw_only=True)
class WorstCasePoint(HingePoint):
    """A point of the exact robust classifier. `xi`, `alpha` and `beta` have a row for each corner in the model."""

    loss: float
    margins: Vector
    corner_weights: Vector  # the multipliers of the constraint "corners"
    alpha_sum: Vector  # the multipliers of the constraint "scores"


def build_worst_case_report(
    problem: WorstCaseHingeProblem, corners: Array, point: WorstCasePoint, corrector: Corrector
) -> OptimalityReport:
    """Return the KKT residuals and the bounds on the optimum at a `point` of the model that contains `corners`.

    `point.corner_weights` combine the corners into one `HingeProblem`, which supplies all but a few of the conditions.
    """
    nominal, w, cost = problem.nominal, point.w, problem.nominal.cost
    clipped_w = nominal.clip_weights(w)
    upper = problem.compute_upper_bound(clipped_w, problem.bound_corner_losses(clipped_w, point.b))
    flat_point = replace(point, xi=point.xi.ravel(), alpha=point.alpha.ravel(), beta=np.ravel(point.beta))
    mixture = problem.build_mixture(corners, point.corner_weights)
    mixture_report = build_hinge_report(mixture, flat_point, corrector, is_primal=True, intercept_name="v", upper=upper)

    r = nominal.enclose_residuals(w, point.b).value
    r_scales = _compute_residual_scales(nominal, w, r) + np.abs(problem.Z).sum(axis=1)
    scores_check = measure_equality("scores", point.margins - (1 - r), r_scales, point.alpha_sum)
    loss_slacks = point.loss - point.xi @ cost
    corners_check = measure_inequality("corners", loss_slacks, r_scales @ cost, point.corner_weights, 1.0)
    margin_check, slack_check, *limit_checks = mixture_report.checks
    alpha_sum_error = np.abs(point.alpha_sum - point.alpha.sum(axis=0))
    stationarity = {
        "loss": compute_max_residual(abs(1 - point.corner_weights.sum()), 1.0),
        "margins": compute_max_residual(alpha_sum_error, compute_inf_norm(point.alpha) + cost),
    }
    return replace(
        mixture_report,
        checks=[scores_check, margin_check, slack_check, corners_check, *limit_checks],
        stationarity=mixture_report.stationarity | stationarity,
        value=point.loss + nominal.ridge / 2 * float(w @ w),
    )


def _compute_corrected_lower_bound(
    problem: HingeProblem, multipliers: HingeMultipliers, w: Vector, upper: float, corrector: Corrector
) -> tuple[float, float]:
    """Return the best lower bound from `multipliers` and their corrections, and the backward error of that bound.

    At the optimum, `X'(alpha y) = ridge w` in each weight that is not at its limit. If the penalty is weak relative to
    the data, even a rounding error in that equation makes the bound loose. `w` is a primal point, and `upper` is its
    objective.
    """
    lower, backward_error = multipliers.compute_lower_bound(), 0.0
    is_interior = np.abs(w) < ACTIVE_LIMIT_FRACTION * problem.limit
    if not lower < (1 - MIN_BOUND_IMPROVEMENT) * upper < math.inf:
        return lower, backward_error
    for attempt in range(MAX_CORRECTION_COUNT):
        residual = np.where(is_interior, multipliers.row_combination.value - problem.ridge * w, 0.0)
        predicted_bound = float(problem.c @ multipliers.alpha)  # the bound that a zero residual would give
        if problem.ridge or problem.limit < math.inf:
            predicted_bound -= problem.bound_conjugate(np.abs(multipliers.row_combination.value - residual))
        if not min(predicted_bound, upper) - lower > MIN_BOUND_IMPROVEMENT * upper:
            break

        # The first attempt is cheap: at a vertex, the few free rows can absorb the entire residual.
        free_rows_only = attempt == 0
        correction = corrector(
            problem, multipliers.alpha, multipliers.correction, residual, is_interior, free_rows_only
        )
        alpha = multipliers.alpha + correction
        is_applied = (alpha >= multipliers.alpha / 2).all() and multipliers.apply_correction(correction)
        bound = multipliers.compute_lower_bound()
        if bound > lower:
            lower, backward_error = bound, 0.0
        if not problem.ridge:
            bound = multipliers.compute_perturbed_lower_bound(w)
            if bound > lower + MIN_BOUND_IMPROVEMENT * upper:
                lower, backward_error = bound, multipliers.backward_error

        if not (is_applied and (alpha <= (1 + MIN_BOUND_IMPROVEMENT) * problem.cost).all()):
            # The step left the box, or nearly did. Restart from its end point, with the negligible entries set to zero.
            # After the first attempt, restart from the uncorrected point instead.
            reference_magnitude = multipliers.alpha if attempt % 2 else alpha.max()
            alpha[alpha < ZERO_MULTIPLIER_TOL * reference_magnitude] = 0.0
            multipliers = HingeMultipliers(problem, alpha if attempt else multipliers.alpha)
    return lower, backward_error


def _compute_residual_scales(problem: HingeProblem, w: Vector, r: Vector) -> Vector:
    """Return the magnitude of the terms in each entry of `r`, relative to which its errors are measured."""
    typical_score = problem.samples.column_norms @ np.abs(w) / math.sqrt(len(r))
    return np.maximum(np.abs(problem.c), 1.0) + np.abs(r) + CANCELLATION_WEIGHT * typical_score


def _compute_dual_scales(problem: HingeProblem, w: Vector, alpha: Vector) -> tuple[Vector, float]:
    """Return the magnitudes of the terms in `X'(alpha y)`, and of those in `alpha.y`."""
    if problem.ridge:
        magnitudes = np.abs(alpha)
        cancellation_weight = CANCELLATION_WEIGHT
    else:  # alpha may consist of solver error alone, and then the costs set the scale
        magnitudes = np.abs(alpha) + problem.cost
        cancellation_weight = CANCELLATION_WEIGHT_WITHOUT_RIDGE
    canceled_terms = cancellation_weight * compute_norm(magnitudes) * problem.samples.column_norms
    scales = problem.ridge * compute_inf_norm(w) + canceled_terms
    return np.where(scales > 0, scales, scales.max() or 1.0), float(magnitudes.sum())


def _enclose_residuals_at_best_intercept(problem: HingeProblem, w: Vector, b: float) -> Enclosure:
    """Return an enclosure of `r` at `w`, for the best intercept that is within rounding error of `b`.

    If the features have a large offset, `b` determines only a few digits of the centered problem's intercept.
    """
    margins = problem.enclose_margins(w)
    offset = problem.samples.enclose_intercept_offset(w)
    b += offset.value
    if offset.radius:
        best_b = find_best_intercept(problem.c - margins.value, problem.samples.y, problem.cost, near=b)
        b = np.clip(best_b, b - 2 * offset.radius, b + 2 * offset.radius)
    return problem.enclose_centered_residuals(margins, Enclosure(b, 0.0))


def has_free_multiplier(alpha: Array, cost: Array) -> bool:
    """Return whether some entry of `alpha` is strictly between 0 and its `cost`, which makes the intercept unique."""
    return bool((np.minimum(alpha, cost - alpha) > FREE_MULTIPLIER_TOL * alpha.max()).any())


def find_best_intercept(r: Array, y: Array, cost: Array, near: float | None = None) -> float:
    """Return the minimizer `b` of `cost . max(0, r - y b)` nearest to `near`, or else the midpoint of all of them."""
    breakpoints = y * r
    order = np.argsort(breakpoints)
    # The slope starts at minus the total cost of the positive class, and each breakpoint increases it by its cost.
    slope_increases = np.cumsum(cost[order])
    positive_cost = cost @ np.maximum(y, 0.0)
    zero_slope_range = [positive_cost * (1 - TIE_TOL), positive_cost * (1 + TIE_TOL)]
    end_indices = np.searchsorted(slope_increases, zero_slope_range).clip(max=len(r) - 1)
    low, high = breakpoints[order[end_indices]]
    return float((low + high) / 2 if near is None else np.clip(near, low, high))
