"""The sentences of a certificate's `reason` that name the user's constraints and variables. They affect no result."""

import math
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import TINY
from cvxcases._utils.tables import MAX_NAMES_SHOWN, format_entry_name
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.canonicalization.problems import list_labeled_constraints
from cvxcases.canonicalization.row_index import ConstraintRowIndex
from cvxcases.verification.analysis import Alternative, AmbiguityCause, ProblemAnalysis, compute_entry_effects
from cvxcases.verification.certificate import ConstraintRow
from cvxcases.verification.interpretation import Interpretation
from cvxcases.verification.small_entries import SmallEntries
from cvxcases.verification.tolerance import AMBIGUOUS_ERROR

COARSE_DATA_ADVICE = " If the data has relative errors of that size, pass a larger data_error."


class ConflictDescription(NamedTuple):
    """The reason, a row for each entry of the conflict, and its size relative to their constants."""

    reason: str
    rows: tuple[ConstraintRow, ...]
    relative_size: float


def describe_conflict(problem: cp.Problem, interpretation: Interpretation) -> ConflictDescription:
    """Describe the verified infeasibility ray."""
    ray = interpretation.bounds.infeasibility_ray
    assert ray is not None
    index, z, b = ConstraintRowIndex(problem, interpretation.model), ray.z, interpretation.program.b
    members = index.find_support(index.all_entries, z)
    weights = {index.get_entry_name(entry): weight for entry, weight in index.compute_weights(members, z).items()}
    names = [format_entry_name(f"'{label}'", position) for label, position in weights]
    rows = tuple(
        ConstraintRow(format_entry_name(*entry), math.nan, 0.0, math.nan, weight) for entry, weight in weights.items()
    )
    size = float(-b @ z / (np.abs(z[np.isin(index.entry_by_row, members)]).max(initial=0.0) or 1.0))
    relative_size = float(-b @ z / (np.abs(b) @ np.abs(z) + TINY))
    reason = (
        f"these constraints cannot all hold: {_join_names(names)}. "
        f"They miss by {size:.3g}, which is {relative_size:.1e} of their constants."
    )
    return ConflictDescription(reason, rows, relative_size)


def describe_unbounded_ray(interpretation: Interpretation) -> str:
    model, ray = interpretation.model, interpretation.bounds.unbounded_ray
    assert ray is not None
    steps = zip(model.variables, model.columns.scatter(ray.x.value), strict=True)
    names = [f"'{variable.name()}'" for variable, step in steps if step.any()]
    return f"from a feasible point, the objective improves without limit as {_join_names(names)} moves along a ray."


def describe_missing_optimum(problem: cp.Problem, interpretation: Interpretation) -> str:
    if interpretation.bounds.is_infeasible:
        return f"the problem is infeasible, since {describe_conflict(problem, interpretation).reason}"
    return f"the problem is unbounded, since {describe_unbounded_ray(interpretation)}"


def describe_data_changes(problem: cp.Problem, analysis: ProblemAnalysis, interpretation: Interpretation) -> list[str]:
    """Return a sentence for each way in which the bounds needed more than rounding."""
    sentences, model = [], interpretation.model
    if interpretation.zeroed_entries.size:
        entries = interpretation.zeroed_entries
        subject = _describe_entries(problem, model, entries, _find_decisive_entry(analysis.stored, entries))
        sentences.append(f"As stored, the data has no verified optimum, so {subject} was treated as 0.")
    row = interpretation.most_perturbed_row
    if row is not None:
        name = _get_row_name(problem, model, row)
        sentences.append(f"In {name}, a residual or a coefficient that is within data_error was treated as 0.")
    column = interpretation.bounds.lower.perturbed_row
    if column is not None and model.columns.copies[column]:
        name = _get_column_name(model, column)
        sentences.append(f"A slope in {name} that is within data_error was treated as 0.")
    if change := model.backward_error:
        sentences.append(f"A quad_form's matrix was moved by {change:.0e} of itself, to the nearest semidefinite one.")
    return sentences


def describe_ambiguity(problem: cp.Problem, analysis: ProblemAnalysis, alternative: Alternative, tol: float) -> str:
    """Name the entry or the equation, give both results, and say how to select one."""
    model, other, selected = analysis.model, alternative.interpretation, analysis.select_interpretation(tol)
    exact_result = f"With data_error=0, {_describe_result(problem, analysis.get_exact_interpretation(), tol)}"
    other_result = _describe_result(problem, other, tol)
    if alternative.cause is AmbiguityCause.DEPENDENT_EQUATIONS:
        name = _get_row_name(problem, model, other.most_perturbed_row)
        return (
            f"the model is ambiguous: {name} follows from the other equations, but only to {other.backward_error:.0e} "
            f"of its terms. {exact_result} With data_error={AMBIGUOUS_ERROR:g}, {other_result} "
            "Pass the one that you mean, or leave that equation out."
        )
    entries = other.zeroed_entries
    if other.bounds.upper.perturbed_row is not None and not selected.has_optimum(tol):
        subject = f"the violation of {_get_row_name(problem, model, other.bounds.upper.perturbed_row)}"
    elif entries.size and (selected.has_optimum(tol) or other.bounds.lower.perturbed_row is None):
        subject = _describe_entries(problem, model, entries, _find_decisive_entry(selected, entries))
        return (
            f"the model is ambiguous: {subject} may be real or a rounding error. {exact_result} "
            f"With 0 instead, {other_result} Pass data_error=0 if it is real; otherwise set it to 0."
        )
    else:
        subject = f"the slope in {_get_column_name(model, other.bounds.lower.perturbed_row)}"
    return (
        f"the model is ambiguous: {subject} is within data_error={analysis.data_error:g} of its terms, but too large "
        f"for a rounding error. {exact_result} If it is ignored, {other_result} "
        f"Pass data_error=0 if it is real; otherwise pass data_error={2 * analysis.data_error:g}."
    )


def _describe_result(problem: cp.Problem, interpretation: Interpretation, tol: float) -> str:
    if interpretation.bounds.has_no_optimum:
        return describe_missing_optimum(problem, interpretation)
    summary = interpretation.summarize_bounds(tol)
    lower, upper = interpretation.model.convert_bounds(summary.lower, summary.upper)
    if not summary.is_closed(tol):
        return f"the optimum is between {lower:.7g} and {upper:.7g}."
    return f"the optimum is {0.0 if summary.scales.is_about_zero(lower, upper) else (lower + upper) / 2:.7g}."


def _find_decisive_entry(interpretation: Interpretation, entries: SmallEntries) -> int:
    """Return the index of the entry that contributes most to the solution or to the ray of `interpretation`."""
    bounds = interpretation.bounds
    if bounds.is_infeasible and bounds.infeasibility_ray:
        return int(np.abs(entries.value * np.r_[bounds.infeasibility_ray.z, 0.0][entries.row]).argmax())
    if bounds.is_unbounded and bounds.unbounded_ray:
        return int(np.abs(entries.value * np.r_[bounds.unbounded_ray.x.value, 0.0][entries.column]).argmax())
    return int(compute_entry_effects(interpretation, entries).argmax())


def _describe_entries(problem: cp.Problem, model: CanonicalProblem, entries: SmallEntries, index: int) -> str:
    row, column, magnitude = int(entries.row[index]), int(entries.column[index]), abs(entries.value[index])
    entry = f"the constant {magnitude:.2g}"
    if column < model.program.c.size:
        entry = f"the coefficient {magnitude:.2g} of {_get_column_name(model, column)}"
    others = f" (one of {entries.size} small entries)" if entries.size > 1 else ""
    return f"{entry} in {_get_row_name(problem, model, row)}{others}"


def _get_row_name(problem: cp.Problem, model: CanonicalProblem, row: int | None) -> str:
    if row is None or row == len(model.constraint_index_by_row):
        return "the objective"
    if model.constraint_index_by_row[row] >= 0:
        return format_entry_name(
            f"'{list_labeled_constraints(problem)[model.constraint_index_by_row[row]][1]}'", model.locate_row(row)
        )
    for attribute in model.attributes:
        if row in attribute.rows:
            return format_entry_name(f"'{attribute.label}'", model.locate_row(row))
    return "the argument of an atom"


def _get_column_name(model: CanonicalProblem, column: int | None) -> str:
    name, index = ("", ()) if column is None else model.locate_column(column)
    return format_entry_name(f"'{name}'", index) if name else "an atom"


def _join_names(names: list[str]) -> str:
    joined = ", ".join(names[:MAX_NAMES_SHOWN])
    return f"{joined} and {len(names) - MAX_NAMES_SHOWN} more" if len(names) > MAX_NAMES_SHOWN else joined
