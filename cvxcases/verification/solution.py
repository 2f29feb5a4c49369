"""The certificate for a problem's status and values, from the verified bounds and rays of its `ProblemAnalysis`."""

import math
from dataclasses import replace

import cvxpy as cp
import numpy as np

from cvxcases.canonicalization.internals import has_unchanged_values
from cvxcases.canonicalization.problems import list_labeled_constraints
from cvxcases.core.iterate import Iterate
from cvxcases.verification import reasons
from cvxcases.verification.analysis import Alternative, ProblemAnalysis
from cvxcases.verification.certificate import Certificate, Claim
from cvxcases.verification.cross_check import find_miscompiled_affine_row
from cvxcases.verification.inner_programs import InnerSolver
from cvxcases.verification.interpretation import Interpretation
from cvxcases.verification.kkt import AuxiliarySolver, KktConditions
from cvxcases.verification.report import OptimalityReport, build_certificate
from cvxcases.verification.tolerance import AMBIGUOUS_ERROR

# The claims of each status that a ray must verify. Every other status claims that the values are optimal.
RAY_CLAIMS: dict[str, tuple[Claim, ...]] = {
    cp.INFEASIBLE: ("infeasible",),
    cp.INFEASIBLE_INACCURATE: ("infeasible",),
    cp.UNBOUNDED: ("unbounded",),
    cp.UNBOUNDED_INACCURATE: ("unbounded",),
    cp.settings.INFEASIBLE_OR_UNBOUNDED: ("infeasible", "unbounded"),
}
ROUNDED_EXPONENT_ADVICE = "CVXPY's own solve rounds an exponent here to a fraction, unless you pass approx=False."


def verify_solution(
    problem: cp.Problem,
    analysis: ProblemAnalysis,
    tol: float,
    advice: str,
    solve_inner_program: InnerSolver,
    solve_auxiliary_program: AuxiliarySolver | None = None,
    iterate: Iterate | None = None,
) -> Certificate:
    """Return the certificate for the status and the values that are on `problem`.

    The reason of a failure ends with `advice`. `solve_inner_program` and `candidates` are passed to `KktConditions`.
    """
    if not analysis.is_current:
        return reject_claim(problem, "a Parameter has changed since the bounds were verified.")
    interpretation = analysis.select_reported_interpretation(tol)
    if problem.status in RAY_CLAIMS:
        certificate = _verify_ray(problem, analysis, interpretation, tol, advice)
    else:
        kkt = KktConditions(problem, interpretation, tol, solve_inner_program, solve_auxiliary_program, iterate)
        kkt.skip_auxiliary_solves_unless_optimal()
        certificate = _verify_optimum(problem, analysis, kkt, tol, advice)
    if ambiguity := analysis.find_ambiguity(tol):
        return _report_ambiguity(problem, certificate, analysis, ambiguity, tol)
    return certificate


def reject_claim(problem: cp.Problem, reason: str) -> Certificate:
    """Return the certificate for a problem about which nothing can be verified."""
    return Certificate(False, RAY_CLAIMS.get(problem.status, ("optimal",))[0], reason)


def verify_report(problem: cp.Problem, report: OptimalityReport, tol: float, advice: str) -> Certificate:
    """Return the certificate for a report on the values of `problem`, after comparing `problem.value` with it."""
    certificate = build_certificate(report, tol, advice)
    value = problem.value
    if not certificate.ok or value is None:
        return certificate
    allowed_error = tol * report.scales.compute_scale(report.value, report.lower, report.upper)
    if abs(value - report.value) <= allowed_error or not has_unchanged_values(problem):
        return certificate
    if np.isfinite(value):  # `value` may have a complex type, which `math.isfinite` rejects
        reason = f"the point is optimal, but its value is {report.value:.8g} and problem.value is {value:.8g}."
        return replace(certificate, ok=False, reason=f"{reason} Solve it again.")
    reason = (
        f"problem.value is {value}, because the point is just outside the domain of an atom. At its projection the "
        f"value is {report.value:.8g}, and {certificate.reason}"
    )
    return replace(certificate, reason=reason)


def _verify_optimum(
    problem: cp.Problem, analysis: ProblemAnalysis, kkt: KktConditions, tol: float, advice: str
) -> Certificate:
    """Return the certificate for a status that claims an optimum."""
    interpretation, model = kkt.interpretation, kkt.model
    certificate = verify_report(problem, kkt.build_report(), tol, advice)
    if interpretation.bounds.has_no_optimum:
        reason = f"{reasons.describe_missing_optimum(problem, interpretation)} {advice}"
        return replace(certificate, ok=False, reason=reason, lower=-math.inf, upper=math.inf)
    miscompiled_name = kkt.find_miscompiled_expression() if certificate.ok else kkt.find_miscompiled_affine_expression()
    if miscompiled_name:
        return _report_miscompilation(certificate, miscompiled_name)
    if certificate.ok and kkt.missing_multiplier:
        return replace(certificate, ok=False, reason=f"the point is optimal, but {kkt.missing_multiplier}")
    sentences = [certificate.reason, *reasons.describe_data_changes(problem, analysis, interpretation)]
    unusable_labels = [label for index, label in enumerate(kkt.labels) if index not in model.multiplier_offsets]
    if unusable_labels:
        sentences.append(f"CVXPY gives no usable multiplier for '{unusable_labels[0]}', so one was computed.")
    is_from_cvxpy = problem.solver_stats is not None and not isinstance(problem.solver_stats.extra_stats, Certificate)
    if model.has_rounded_exponent and is_from_cvxpy:
        sentences.append(ROUNDED_EXPONENT_ADVICE)
    return replace(certificate, reason=" ".join(sentences))


def _verify_ray(
    problem: cp.Problem, analysis: ProblemAnalysis, interpretation: Interpretation, tol: float, advice: str
) -> Certificate:
    """Return the certificate for a status that claims infeasibility or unboundedness."""
    bounds, model, claims = interpretation.bounds, interpretation.model, RAY_CLAIMS[problem.status]
    backward_error = interpretation.backward_error
    if bounds.is_infeasible and "infeasible" in claims:
        conflict = reasons.describe_conflict(problem, interpretation)
        reason = conflict.reason + (reasons.COARSE_DATA_ADVICE if conflict.relative_size < AMBIGUOUS_ERROR else "")
        measurements = {"dual_residual": 0.0, "stationarity": backward_error, "backward_error": backward_error}
        certificate = Certificate(True, "infeasible", reason, constraints=conflict.rows, **measurements)
    elif bounds.is_unbounded and "unbounded" in claims:
        certificate = Certificate(
            True, "unbounded", reasons.describe_unbounded_ray(interpretation), backward_error=backward_error
        )
    else:
        certificate = _reject_ray(problem, analysis, interpretation, tol, advice)

    # An infeasibility ray depends only on the constraints that it combines.
    constraint_indices = list(model.multiplier_offsets)
    if bounds.is_infeasible and bounds.infeasibility_ray:
        constraint_indices = np.unique(model.constraint_index_by_row[bounds.infeasibility_ray.z != 0]).tolist()
    row = find_miscompiled_affine_row(model, constraint_indices, np.ones(model.program.c.size))
    if row is not None:
        _, label = list_labeled_constraints(problem)[model.constraint_index_by_row[row]]
        return _report_miscompilation(certificate, f"'{label}'")
    return certificate


def _reject_ray(
    problem: cp.Problem, analysis: ProblemAnalysis, interpretation: Interpretation, tol: float, advice: str
) -> Certificate:
    """Return the failed certificate for a claim of infeasibility or unboundedness that no verified ray supports."""
    bounds, claim = interpretation.bounds, RAY_CLAIMS[problem.status][0]
    summary = interpretation.summarize_bounds(tol)
    lower, upper = interpretation.model.convert_bounds(summary.lower, summary.upper)
    if bounds.has_no_optimum:
        explanation = reasons.describe_missing_optimum(problem, interpretation)
    elif claim == "infeasible" and bounds.primal:
        explanation = "the problem has a feasible point."
    elif claim == "unbounded" and bounds.dual:
        explanation = "the objective is bounded."
    else:
        explanation = "no ray was found that proves it, so the status could not be confirmed."
    reason = " ".join([explanation, *reasons.describe_data_changes(problem, analysis, interpretation), advice])
    return Certificate(False, claim, reason, lower=lower, upper=upper, backward_error=interpretation.backward_error)


def _report_miscompilation(certificate: Certificate, name: str) -> Certificate:
    """Return `certificate` as a failure without bounds. `name` identifies the miscompiled constraint or objective."""
    reason = f"{name} differs from its canonical form, so the bounds are for another model. Build the problem again."
    return replace(certificate, ok=False, reason=reason, lower=-math.inf, upper=math.inf)


def _report_ambiguity(
    problem: cp.Problem, certificate: Certificate, analysis: ProblemAnalysis, ambiguity: Alternative, tol: float
) -> Certificate:
    """Return a failed certificate whose bounds enclose the result of each interpretation."""
    endpoints = []
    for interpretation in (analysis.get_exact_interpretation(), ambiguity.interpretation):
        if interpretation.bounds.has_no_optimum:
            endpoints.append(math.inf if interpretation.bounds.is_infeasible else -math.inf)
        else:
            summary = interpretation.summarize_bounds(tol)
            endpoints += [summary.lower, summary.upper]
    selected_interpretation = analysis.select_interpretation(tol)
    if selected_interpretation.has_optimum(tol):
        endpoints += selected_interpretation.bounds.interval
    lower, upper = analysis.model.convert_bounds(min(endpoints), max(endpoints))
    reason = reasons.describe_ambiguity(problem, analysis, ambiguity, tol)
    backward_error = ambiguity.interpretation.backward_error
    return replace(certificate, ok=False, reason=reason, lower=lower, upper=upper, backward_error=backward_error)
