"""`relaxation`: the amounts with the smallest sum by which to relax the constraints of an infeasible problem."""

from collections.abc import Iterable
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, Vector
from cvxcases._utils.tables import Table, TableDisplayMixin, format_entry_name, truncate_table
from cvxcases.canonicalization.canonical_problem import CanonicalProblem, Entry, get_entry_shape
from cvxcases.duality.continuous_model import ContinuousModel, build_continuous_model
from cvxcases.duality.infeasibility.conflicts import build_conflict_finder, report_integer_relaxation
from cvxcases.duality.infeasibility.irreducible import ConflictFinder
from cvxcases.duality.mappings import ByObject, unwrap_arrays
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.elastic import build_relaxation_program, compute_relaxation_direction
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, DEFAULT_TOL, require_data_error

# Relative tolerances on the sum of the amounts. The second is used only if tiny amounts are necessary.
SUM_TOLERANCES = (DEFAULT_TOL / 20, 1e-14)


class Relaxation(TableDisplayMixin, ByObject):
    """The result of `relaxation`: a read-only mapping to amounts, indexed by constraint, label, variable or name.

    It prints as a table of the nonzero amounts, in descending order.

    Attributes
    ----------
    note : str
        How the integers of a mixed-integer problem were treated. It is empty for a continuous problem.
    """

    def __init__(self, entries: Iterable[tuple[object, str, object]], amounts: dict[Entry, float], note: str) -> None:
        super().__init__(entries)
        self._amounts, self.note = amounts, note

    def _build_table(self) -> Table:
        sorted_amounts = sorted(self._amounts.items(), key=lambda item: -item[1])
        rows = [[format_entry_name(*entry), f"{amount:.6g}"] for entry, amount in sorted_amounts]
        return truncate_table([["entry", "loosen by"], *rows]) if rows else [["nothing to loosen"]]


class RowGroup(NamedTuple):
    """The conic rows of one constraint, or of the declared bounds of one variable."""

    key: cp.Constraint | cp.Variable
    label: str
    rows: Array


def relaxation(
    problem: cp.Problem,
    soft: Iterable[cp.Constraint | cp.Variable | str] | None = None,
    *,
    data_error: float = DEFAULT_DATA_ERROR,
) -> Relaxation:
    """Return the smallest relaxation of the constraints that makes a problem feasible.

    Parameters
    ----------
    problem : cvxpy.Problem
        A convex problem. It need not be solved, and is not modified. For a mixed-integer problem the continuous
        relaxation is analyzed, as in `conflicts`, so the amounts are necessary but may not be sufficient.
    soft : iterable of cvxpy.Constraint, cvxpy.Variable or str, optional
        What may be relaxed: constraints or their labels, and variables or their names for their declared bounds. By
        default, all of them.
    data_error : float, default 1e-12
        The relative error of the data, as in `solve`. A conflict that is within this error is ignored.

    Returns
    -------
    Relaxation
        A mapping like that of `duals`, to amounts in the shape and units of each constraint. They are nonnegative, and
        their sum is minimal. An equation may be violated by its amount in either direction.

    Raises
    ------
    ValueError
        If `problem` is not convex, if an item of `soft` is not one of its constraints or bounded variables, or if no
        relaxation of `soft` makes it feasible.
    cvxpy.SolverError
        If the minimal relaxation could not be verified.

    Examples
    --------
    >>> x = cp.Variable(2)
    >>> problem = cp.Problem(cp.Minimize(0), [(x >= [1, 5]).set_label("floor"), x <= 3])
    >>> relaxation(problem, soft=["floor"])["floor"].round(6)
    array([0., 2.])
    """
    require_data_error(data_error)
    with enter_solve_context(problem):
        continuous_model = build_continuous_model(problem, fixes_integers=False, takes_logarithms=False)
        finder = build_conflict_finder(continuous_model.problem, data_error)
        model = finder.model
        soft_groups = _select_soft_groups(_list_row_groups(continuous_model, model), soft)
        soft_rows = np.concatenate([[], *(group.rows for group in soft_groups)])
        is_soft = np.isin(np.arange(len(model.constraint_index_by_row)), soft_rows)
        amounts = _compute_sparse_relaxation(finder, is_soft)
    nonzero_amounts = {finder.get_entry_name(int(entry)): float(amounts[entry]) for entry in np.flatnonzero(amounts)}
    items = []
    for key, label, rows in soft_groups:
        group_amounts = np.zeros(key.shape if isinstance(key, cp.Variable) else get_entry_shape(key))
        for entry in rows[amounts[rows] > 0]:
            group_amounts[model.locate_row(entry)] += amounts[entry]
        items.append((key, label, unwrap_arrays([group_amounts])))
    note = report_integer_relaxation(continuous_model, is_feasible=not nonzero_amounts)
    return Relaxation(items, nonzero_amounts, note)


def _list_row_groups(continuous_model: ContinuousModel, model: CanonicalProblem) -> list[RowGroup]:
    """Return the rows in `model` of each of the user's constraints and bounded variables."""
    groups = [
        RowGroup(constraint, label, np.flatnonzero(model.constraint_index_by_row == index))
        for constraint, label, index in continuous_model.list_constraints()
    ]
    for variable, replacement in continuous_model.list_bounded_variables():
        rows = model.get_attribute_rows(replacement)
        if rows.size:
            groups.append(RowGroup(variable, variable.name(), rows))
    return groups


def _select_soft_groups(groups: list[RowGroup], soft: Iterable[object] | None) -> list[RowGroup]:
    """Return the `groups` that `soft` names, or all of them if `soft` is None."""
    if soft is None:
        return groups
    group_by_key = ByObject((group.key, group.label, group) for group in groups)
    soft_keys = [soft] if isinstance(soft, str | cp.Constraint | cp.Variable) else soft
    try:
        return [group_by_key[key] for key in soft_keys]
    except KeyError as error:
        raise ValueError(f"soft must contain constraints or bounded variables of problem: {error.args[0]}") from None


def _compute_sparse_relaxation(finder: ConflictFinder, is_soft: Array) -> Vector:
    """Return the amount for each entry in a minimal relaxation of the rows `is_soft`.

    Declared bounds and entries with tiny amounts are left unrelaxed if that does not increase the sum.
    """
    if finder.solve_feasibility(finder.all_entries).bounds.primal:
        return np.zeros(len(is_soft))
    initial_tolerance = SUM_TOLERANCES[0]
    amounts, solver = _solve_relaxation(finder, is_soft, initial_tolerance)
    if solver.bounds.is_infeasible:
        raise ValueError(
            "Relaxing soft is not enough: the other constraints are infeasible. Call conflicts(problem) to list them."
        )
    if amounts is None:
        raise cp.SolverError("The minimal relaxation could not be verified: it may be too small relative to the data.")

    is_soft_constraint = is_soft & (finder.model.constraint_index_by_row >= 0)  # excludes the declared bounds
    if is_soft_constraint.any() and (is_soft_constraint != is_soft).any():
        sparser_amounts, _ = _solve_relaxation(finder, is_soft_constraint, initial_tolerance)
        if sparser_amounts is not None and _has_no_larger_sum(sparser_amounts, amounts):
            amounts, is_soft = sparser_amounts, is_soft_constraint

    # Try to zero the amounts that are comparable to the error per row. If they are necessary, compute more digits.
    for tolerance in SUM_TOLERANCES:
        if tolerance < initial_tolerance:
            refined_amounts, _ = _solve_relaxation(finder, is_soft, tolerance)
            if refined_amounts is not None:
                amounts = refined_amounts
        zero_threshold = 20 * tolerance * amounts.sum() / is_soft.sum()
        is_significant = is_soft & (amounts > zero_threshold)[finder.entry_by_row]
        sparser_amounts = amounts
        if (is_significant != is_soft).any():
            sparser_amounts, _ = _solve_relaxation(finder, is_significant, tolerance)
        if sparser_amounts is not None and _has_no_larger_sum(sparser_amounts, amounts):
            return sparser_amounts
    return amounts


def _has_no_larger_sum(amounts: Vector, reference_amounts: Vector) -> bool:
    return amounts.sum() <= reference_amounts.sum() * (1 + DEFAULT_TOL / 10)


def _solve_relaxation(finder: ConflictFinder, is_soft: Array, tolerance: float) -> tuple[Vector | None, FallbackSolver]:
    """Minimize the sum of the relaxations of the rows `is_soft`, to a relative `tolerance`.

    Return the amount for each entry, or None if the sum is not verified to `DEFAULT_TOL`, and the solver.
    """
    direction = np.where(is_soft, compute_relaxation_direction(finder.model), 0.0)
    program, lead_rows = build_relaxation_program(finder.program, direction)
    # Without polishing, an amount is distributed over the entries that are equally effective.
    solver = FallbackSolver(program, polishes_first=False)
    bounds = solver.solve_until(lambda bounds: bounds.width <= tolerance * bounds.lower.value, DEFAULT_TOL / 10)
    if not (bounds.primal and bounds.width <= DEFAULT_TOL * bounds.lower.value):
        return None, solver
    elastic_values = np.maximum(bounds.primal.x.value[finder.program.c.size :], 0.0)
    return np.bincount(finder.entry_by_row[lead_rows], elastic_values, len(is_soft)), solver
