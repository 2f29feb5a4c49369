"""Reduce an infeasible set of constraint entries to irreducible conflicts, by deletion filters.

J. Chinneck and E. Dravnieks, "Locating minimal infeasible constraint sets in linear programs", 1991.
"""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvxcases._utils.limits import report_progress
from cvxcases._utils.linalg import Array, Vector
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.program import ConicProgram
from cvxcases.solving.constraint_subsets import MIN_SUSPECT_MULTIPLIER, ConstraintSubsets
from cvxcases.solving.elastic import build_relaxation_program, compute_relaxation_direction
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.verification.tolerance import AMBIGUOUS_ERROR, DEFAULT_TOL
from cvxcases.verification.weak_duality import compute_weighted_row_errors

MAX_BATCHED_CONFLICT_SIZE = 32  # entries in a conflict, and nonzeros in each entry
MIN_NECESSARY_RUN_LENGTH = 4  # successive members that were proved necessary one by one, before a batch is tried
MAX_DELETION_BATCH_SIZE = 64  # each member in a batch needs a copy of the conflict


class ConflictFinder(ConstraintSubsets):
    """A conflict is returned as the weight of each member, which is its multiplier relative to the largest."""

    def __init__(self, problem: cp.Problem, model: CanonicalProblem, program: ConicProgram) -> None:
        super().__init__(problem, model, program)
        self.is_minimal = True  # false once a member is kept without a proof that it is necessary

    def find_irreducible_conflict(self, entries: Array, solver: FallbackSolver) -> dict[int, float]:
        """Return a conflict among `entries`, which `solver` has proved infeasible, that has no infeasible subset.

        A vertex ray of a linear system is already irreducible. Otherwise the members are deleted in the order of their
        weights, several at a time for as long as the rest is infeasible. After a run of necessary members, the next
        ones are probably necessary too, so one solve tests a batch of them.
        """
        necessary_members: list[int] = []
        necessary_run_length = 0
        deletion_count = entries.size
        while True:
            if solver.bounds.is_infeasible and solver.bounds.infeasibility_ray:
                z = np.zeros(len(self.entry_by_row))
                z[self.mask_rows(entries)] = solver.bounds.infeasibility_ray.z
                members = self.find_support(entries, z)
                necessary_run_length = 0
                if solver.has_vertex_ray and np.count_nonzero(z) == members.size:
                    break
            untested = np.setdiff1d(members, necessary_members)
            if not untested.size:
                break
            untested = untested[np.argsort(np.abs(z[untested]))]
            if necessary_run_length >= MIN_NECESSARY_RUN_LENGTH:
                batch = untested[: min(2 * necessary_run_length, MAX_DELETION_BATCH_SIZE)].tolist()
                if self.prove_subsets_feasible([members[members != member] for member in batch]):
                    necessary_members += batch
                    necessary_run_length += len(batch)
                    continue
                necessary_run_length = 0
            deletion_count = max(1, min(deletion_count, untested.size // 2))
            deleted = untested[:deletion_count]
            entries = np.setdiff1d(members, deleted)
            solver = self.solve_feasibility(entries)
            if not solver.bounds.is_infeasible:
                if deletion_count == 1:
                    self.is_minimal &= solver.bounds.primal is not None
                    necessary_members += deleted.tolist()
                    necessary_run_length += 1
                deletion_count //= 2
        return self.compute_weights(members, z)

    def find_disjoint_conflicts(self, entries: Array) -> list[dict[int, float]]:
        """Return many small irreducible conflicts among `entries` that share no variable. There may be others.

        In each round one member is deleted from every conflict, so that one solve tests all of them.
        """
        row_count = len(self.entry_by_row)
        nonzero_counts = np.bincount(self.entry_by_row + 1, self.program.row_entry_counts, row_count + 1)[1:]
        entries = entries[nonzero_counts[entries] <= MAX_BATCHED_CONFLICT_SIZE]
        z = np.abs(self._compute_elastic_multipliers(entries))
        members = self.find_support(entries, np.where(z > MIN_SUSPECT_MULTIPLIER * z.max(), z, 0.0))
        component_by_row = self._label_components(members)
        component_sizes = np.bincount(component_by_row[members])
        members = members[component_sizes[component_by_row[members]] <= MAX_BATCHED_CONFLICT_SIZE]

        z, is_infeasible = self._test_components(members, component_by_row)
        members = untested = members[is_infeasible[members]]
        while untested.size:
            report_progress(f"{untested.size} entries of conflicts to test")
            deleted = untested[np.unique(component_by_row[untested], return_index=True)[1]]
            remaining = np.setdiff1d(members[np.isin(component_by_row[members], component_by_row[deleted])], deleted)
            ray, is_infeasible = self._test_components(remaining, component_by_row)
            if not self.solve_feasibility(remaining[~is_infeasible[remaining]]).bounds.primal:
                return []
            z = np.where(is_infeasible, ray, z)
            untested = np.setdiff1d(untested, deleted)
            members = np.setdiff1d(members, deleted[is_infeasible[deleted]])

        weights, max_weights = np.zeros((2, row_count + 1))
        np.maximum.at(weights, self.entry_by_row, np.abs(z))
        np.maximum.at(max_weights, component_by_row[members], weights[members])
        conflict_by_component: dict[int, dict[int, float]] = {}
        for member in members.tolist():
            component = component_by_row[member]
            conflict = conflict_by_component.setdefault(component, {})
            conflict[member] = float(weights[member] / (max_weights[component] or 1.0))
        return list(conflict_by_component.values())

    def _label_components(self, entries: Array) -> Array:
        """Return the connected component of each row, where rows of `entries` are linked by an entry or a variable."""
        rows, row_count = np.flatnonzero(self.mask_rows(entries)), len(self.entry_by_row)
        first_rows = np.where(self.is_auxiliary, self.program.lead_rows, self.entry_by_row)[rows]
        row_links = sp.csr_array((np.ones(rows.size), (first_rows, rows)), shape=(row_count, row_count))
        column_links = row_links @ self.program.slack.magnitudes
        graph = sp.block_array([[row_links, column_links], [column_links.T, None]])
        return connected_components(graph, directed=False)[1][:row_count]

    def _compute_elastic_multipliers(self, entries: Array) -> Vector:
        """Return verified multipliers with `A'z = 0`, which combine all disjoint conflicts among `entries`."""
        rows = self.mask_rows(entries)
        program = self.program.select_rows(rows)
        direction = np.where(self.is_auxiliary, 0.0, compute_relaxation_direction(self.model))[rows]
        solver = FallbackSolver(build_relaxation_program(program, direction)[0])
        bounds = solver.solve_until(lambda bounds: bounds.width <= DEFAULT_TOL * max(bounds.lower.value, 1), 1e-7)
        z = np.zeros(len(self.entry_by_row))
        if bounds.dual:
            z[rows] = bounds.dual.z[: len(program.b)]
        return z

    def _test_components(self, entries: Array, component_by_row: Array) -> tuple[Vector, Array]:
        """Return multipliers, and for each row whether they prove its component infeasible far beyond data error."""
        z, b = self._compute_elastic_multipliers(entries), self.program.b
        margins = -b * z - AMBIGUOUS_ERROR * np.abs(b * z) - compute_weighted_row_errors(self.program, z)
        return z, np.bincount(component_by_row, margins)[component_by_row] > 0
