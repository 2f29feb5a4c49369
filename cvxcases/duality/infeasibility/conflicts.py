"""`conflicts`: the irreducible infeasible subsets of a problem's constraint entries."""

import warnings
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from cvxcases._utils.limits import report_progress
from cvxcases._utils.tables import Table, TableDisplayMixin, format_entry_name, truncate_table
from cvxcases.canonicalization.canonical_problem import Entry
from cvxcases.duality.continuous_model import ContinuousModel, build_continuous_model
from cvxcases.duality.infeasibility.irreducible import ConflictFinder
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.record import get_problem_solver
from cvxcases.solving.settings import Settings
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, require_data_error

BATCH_SUSPECT_THRESHOLD = 40  # with more suspect entries than this, conflicts are searched for in batches
FEASIBLE_RELAXATION_NOTE = (
    "The continuous relaxation is feasible. If problem is infeasible, only its integers can be the cause."
)
UNDECIDED_MESSAGE = (
    "Neither feasibility nor infeasibility could be proved: the constraints may be on the boundary of feasibility."
)


@dataclass(frozen=True, repr=False)
class Conflict(TableDisplayMixin):
    """An irreducible infeasible subset: constraint entries that cannot all hold, although any proper subset can.

    It prints as a table.

    Attributes
    ----------
    members : list of (str, tuple)
        The label and the index of each entry.
    weights : list of float
        The multiplier of each member. The weighted sum of the members is a contradiction, which proves the conflict.
    """

    members: list[Entry]
    weights: list[float]

    def _build_table(self) -> Table:
        rows = [
            [format_entry_name(*member), f"{weight:.4g}"]
            for member, weight in zip(self.members, self.weights, strict=True)
        ]
        return truncate_table([["entry", "weight"], *rows])


class ConflictList(TableDisplayMixin, list[Conflict]):
    """A list of conflicts that prints as one table."""

    def _build_table(self) -> Table:
        rows = [[str(index + 1), *row] for index, conflict in enumerate(self) for row in conflict._build_table()[1:]]
        return truncate_table([["conflict", "entry", "weight"], *rows], 40) if self else [["no conflicts"]]


def conflicts(problem: cp.Problem, *, data_error: float = DEFAULT_DATA_ERROR) -> list[Conflict]:
    """Return the sets of constraint entries that make a problem infeasible.

    Each set is irreducible, and is proved infeasible by a Farkas ray.

    Parameters
    ----------
    problem : cvxpy.Problem
        A convex problem. It need not be solved, and is not modified. Bounds that are variable attributes count as
        constraints. If it is mixed-integer, its continuous relaxation is analyzed, with a warning if that is feasible.
    data_error : float, default 1e-12
        The relative error of the data, as in `solve`. A conflict that is within this error is ignored.

    Returns
    -------
    list of Conflict
        Disjoint conflicts, such that `problem` is feasible without their members. It is empty if `problem` is feasible.

    Raises
    ------
    ValueError
        If `problem` is not convex.
    cvxpy.SolverError
        If `problem` can be proved neither feasible nor infeasible.

    Examples
    --------
    >>> x = cp.Variable(3, nonneg=True, name="x")
    >>> conflicts(cp.Problem(cp.Minimize(0), [(x <= [1, -1, 1]).set_label("cap")]))
    conflict  entry              weight
    1         x: lower bound[1]  1
    1         cap[1]             1
    """
    require_data_error(data_error)
    with enter_solve_context(problem):
        continuous_model = build_continuous_model(problem, fixes_integers=False)
        finder = build_conflict_finder(continuous_model.problem, data_error)
        conflict_list, is_complete = _find_all_conflicts(finder)
    if not finder.is_minimal:
        warnings.warn(f"A conflict may not be irreducible. {UNDECIDED_MESSAGE}", stacklevel=2)
    if not is_complete:
        if not conflict_list:
            raise cp.SolverError(UNDECIDED_MESSAGE)
        warnings.warn(f"There may be more conflicts. {UNDECIDED_MESSAGE}", stacklevel=2)
    conflict_list.note = report_integer_relaxation(continuous_model, is_feasible=not conflict_list)
    return conflict_list


def _find_all_conflicts(finder: ConflictFinder) -> tuple[ConflictList, bool]:
    """Return disjoint conflicts, and whether the entries that are in none of them are proved feasible."""
    conflict_list = ConflictList()
    remaining = candidates = finder.all_entries
    # A few conflicts are found faster one at a time. The threshold grows after each batch that finds at most one.
    min_count_for_batch = 2
    while True:
        solver = finder.solve_feasibility(candidates)
        if not solver.bounds.is_infeasible:
            if candidates is remaining:
                return conflict_list, bool(solver.bounds.primal)
            candidates = remaining
            continue
        report_progress(f"{len(conflict_list)} conflicts found")
        suspects = finder.find_suspect_entries(candidates, solver)
        batch = []
        if suspects.size > BATCH_SUSPECT_THRESHOLD and len(conflict_list) >= min_count_for_batch:
            batch = finder.find_disjoint_conflicts(remaining)
            min_count_for_batch = 0 if len(batch) > 1 else 4 * len(conflict_list) + 1
        if not batch:
            batch = [finder.find_irreducible_conflict(candidates, solver)]
        for weight_by_entry in batch:
            names = [finder.get_entry_name(entry) for entry in weight_by_entry]
            conflict_list.append(Conflict(names, list(weight_by_entry.values())))
        members = [entry for weight_by_entry in batch for entry in weight_by_entry]
        remaining = np.setdiff1d(remaining, members)
        # Further conflicts are probably among the other suspects, which are faster to search than all entries.
        candidates = np.setdiff1d(suspects, members)


def build_conflict_finder(problem: cp.Problem, data_error: float) -> ConflictFinder:
    """Return a `ConflictFinder` for the constraint entries of `problem`."""
    problem_solver = get_problem_solver(problem, Settings(data_error=data_error))
    return ConflictFinder(problem, problem_solver.model, problem_solver.select_feasibility_program())


def report_integer_relaxation(continuous_model: ContinuousModel, *, is_feasible: bool) -> str:
    """Return the note for a result on `continuous_model`, and warn if it is a feasible continuous relaxation.

    Without the warning, the empty result would suggest that the mixed-integer problem is feasible. Call this directly
    from the public function, so that the warning points to the user's code.
    """
    if not (continuous_model.note and is_feasible):
        return continuous_model.note
    warnings.warn(FEASIBLE_RELAXATION_NOTE, stacklevel=3)
    return FEASIBLE_RELAXATION_NOTE
