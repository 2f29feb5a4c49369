"""The acceptance rule for optimality: build a `Certificate` from an `OptimalityReport`, and explain a failure.

A report comes from `kkt.py` for a general problem, or from the closed-form KKT conditions of a case.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cvxcases._utils.linalg import TINY
from cvxcases.verification.certificate import Certificate, ConstraintRow
from cvxcases.verification.residuals import ConstraintResiduals, KktMeasurements, Residual, compute_max_residual
from cvxcases.verification.tolerance import ToleranceScales

NONZERO_OPTIMUM_SCALES = ToleranceScales()  # `tol` is always relative to the value


@dataclass(frozen=True)
class OptimalityReport:
    """The measurements from which `build_certificate` decides whether a solution is optimal.

    `checks` has the residuals of each constraint, and `stationarity` the residual of each variable by name. `value` is
    the objective at the solution, and `lower` and `upper` are proved bounds on the optimum. Complementary slackness is
    relative to `kkt_scale` or, if that is None, to the same scale as the error in `value`.
    """

    checks: list[ConstraintResiduals]
    stationarity: dict[str, Residual]
    value: float
    dual_value: float
    lower: float
    upper: float
    scales: ToleranceScales = NONZERO_OPTIMUM_SCALES
    backward_error: float = 0.0
    kkt_scale: float | None = None
    infeasibility_gain: float = 0.0  # the constraint violations, weighted by the optimal multipliers
    diagnosis: str = ""  # if set, it replaces the general reason for a failure

    @classmethod
    def from_measurements(
        cls, kkt: KktMeasurements, value: Any, bounds: tuple[float, float], **options: Any
    ) -> OptimalityReport:
        """Return the report for a case whose primal is a minimization.

        `bounds` is the proved `(lower, upper)`, in which nan means no bound. `options` sets the remaining fields.
        """
        lower = bounds[0] if math.isfinite(bounds[0]) else -math.inf
        upper = bounds[1] if math.isfinite(bounds[1]) else math.inf
        dual_value = lower if kkt.is_primal else upper
        return cls(kkt.checks, kkt.stationarity, float(value), dual_value, lower, upper, **options)

    @property
    def error(self) -> float:
        """The largest possible distance between `value` and the optimum.

        It is at least `infeasibility_gain`, because an infeasible point can have the optimal value by coincidence.
        """
        if not math.isfinite(self.value):
            return math.inf
        return max(max(self.upper, self.value) - min(self.lower, self.value), self.infeasibility_gain)

    def intersect_bounds(self, other: OptimalityReport) -> OptimalityReport:
        """Return this report with its bounds tightened by `other`, a report on another solution of the same problem."""
        lower, upper = max(self.lower, other.lower), min(self.upper, other.upper)
        return replace(self, lower=lower, upper=upper, backward_error=max(self.backward_error, other.backward_error))


def build_certificate(report: OptimalityReport, tol: float, advice: str = "") -> Certificate:
    """Return a certificate that is `ok` if the value is within `tol` of both bounds and no KKT residual exceeds `tol`.

    Otherwise its reason is `report.diagnosis`, or else a description of the failure followed by `advice`.
    """
    scale = report.scales.compute_scale(report.value, report.lower, report.upper)
    is_optimum_zero = report.scales.is_about_zero(report.lower, report.upper)
    if is_optimum_zero:
        report = replace(report, lower=min(report.lower, 0.0), upper=max(report.upper, 0.0))
    checks = report.checks
    kkt_scale = scale if report.kkt_scale is None else report.kkt_scale
    rows = tuple(_build_constraint_row(check, kkt_scale) for check in checks)
    gap = compute_max_residual(report.error, scale).relative

    labels = [check.label for check in checks]
    slackness = [Residual(row.complementarity, check.slackness) for row, check in zip(rows, checks, strict=True)]
    conditions = [
        _summarize_condition("primal feasibility", "constraint", labels, [check.violation for check in checks]),
        _summarize_condition("dual feasibility", "constraint", labels, [check.dual_violation for check in checks]),
        _summarize_condition("stationarity", "variable", [*report.stationarity], [*report.stationarity.values()]),
        _summarize_condition("complementary slackness", "constraint", labels, slackness),
    ]
    primal, dual, stationarity, complementarity = (condition.residual.relative for condition in conditions)
    ok = all(error <= tol for error in (primal, dual, stationarity, complementarity, gap))
    if not ok:
        reason = report.diagnosis or f"{_describe_failure(report, conditions, gap, scale, tol)} {advice}".strip()
    elif is_optimum_zero:
        reason = f"the optimum is about zero, the value is within {tol * scale:.1g} of it, and the KKT conditions hold."
    else:
        reason = f"the value is within {tol:g} of both bounds, and the KKT conditions hold."
    return Certificate(
        ok=ok,
        claim="optimal",
        reason=reason,
        primal_residual=primal,
        dual_residual=dual,
        stationarity=stationarity,
        complementarity=complementarity,
        primal_value=float(report.value),
        dual_value=float(report.dual_value),
        gap=gap,
        lower=float(report.lower),
        upper=float(report.upper),
        constraints=rows,
        backward_error=float(report.backward_error),
    )


def _build_constraint_row(residuals: ConstraintResiduals, kkt_scale: float) -> ConstraintRow:
    complementarity = residuals.slackness / (float(kkt_scale) + TINY)
    return ConstraintRow(
        label=residuals.label,
        primal_residual=residuals.violation.relative,
        dual_residual=residuals.dual_violation.relative,
        complementarity=math.inf if math.isnan(complementarity) else complementarity,
        multiplier=residuals.multiplier,
    )


class KktCondition(NamedTuple):
    """One of the four KKT conditions, with its largest `residual`. `subject` is the constraint or variable with it."""

    name: str
    subject: str
    residual: Residual

    def describe_violation(self, tol: float) -> str:
        relative, absolute, entry = self.residual
        location = f", entry {list(entry)}," if entry else ""
        magnitude = f"{absolute:.3g} ({relative:.1e} relative; the tolerance is {tol:g})"
        return f"{self.name} fails: {self.subject}{location} is off by {magnitude}."


def _summarize_condition(name: str, subject_type: str, labels: list[str], residuals: list[Residual]) -> KktCondition:
    """Return the condition `name` with the largest of `residuals`. An empty label refers to the Lagrangian."""
    labeled_residuals = zip(labels, residuals, strict=True)
    label, residual = max(labeled_residuals, key=lambda pair: pair[1].relative, default=("", Residual()))
    return KktCondition(name, f"{subject_type} '{label}'" if label else "the Lagrangian", residual)


def _describe_failure(
    report: OptimalityReport, conditions: list[KktCondition], gap: float, scale: float, tol: float
) -> str:
    """Return a reason that attributes the failure to the point, to the multipliers only, or to inconclusive bounds.

    The first of `conditions` is primal feasibility.
    """
    value, lower, upper = report.value, report.lower, report.upper
    violated = [condition for condition in conditions if condition.residual.relative > tol]
    violation = violated[0].describe_violation(tol) if violated else ""
    value_error = _describe_value_error(value, lower, upper, tol * scale)
    if conditions[0].residual.relative > tol:
        return f"{violation} The point is at fault" + (f", and its value is {value_error}." if value_error else ".")
    if value_error:
        return f"the point is at fault: its value is {value_error}."
    if gap <= tol:
        return f"the point is optimal, but its multipliers are at fault: {violation}"
    if upper - lower <= tol * scale:
        return f"the point is at fault: its value, or what it gains by being infeasible, is off by {gap:.1e} relative."
    if upper - lower < math.inf:
        cause = f"the bounds are {upper - lower:.2g} apart"
    else:
        finite_bounds = [name for name, bound in (("lower", lower), ("upper", upper)) if math.isfinite(bound)]
        bound_status = f"only the {finite_bounds[0]} bound is proved" if finite_bounds else "neither bound is proved"
        cause = f"the point is feasible to the tolerance, but {bound_status}"
    return f"the value could not be confirmed: {cause}" + (f", and {violation}" if violation else ".")


def _describe_value_error(value: float, lower: float, upper: float, allowed_error: float) -> str:
    """Describe the distance from `value` to `[lower, upper]`. Return "" if it is at most `allowed_error`."""
    if not math.isfinite(value):
        return str(value)
    nearest = min(max(value, lower), upper)
    distance = abs(value - nearest)
    if distance <= allowed_error:
        return ""
    direction = "above" if value > nearest else "below"
    contains_zero = lower <= 0 <= upper
    if contains_zero or distance > 10 * abs(nearest):
        description = f"{distance:.3g} {direction} the optimum of about {0 if contains_zero else nearest:.6g}"
    else:
        percentage = float(f"{100 * distance / abs(nearest):.2g}")  # two significant digits, printed without exponent
        description = f"{percentage:g}% {direction} the optimum"
    are_bounds_tight = upper - lower <= distance / 20
    return description if are_bounds_tight else f"at least {description}"
