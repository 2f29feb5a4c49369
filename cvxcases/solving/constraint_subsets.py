"""Feasibility problems over subsets of the entries of a problem's constraints."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, compute_entry_rows
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.canonicalization.row_index import ConstraintRowIndex
from cvxcases.core.program import ConicProgram
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.verification.tolerance import DEFAULT_TOL

MIN_SUSPECT_MULTIPLIER = 1e-6  # relative to the largest one


class ConstraintSubsets(ConstraintRowIndex):
    """The entries of `problem`, with the data of `program`."""

    def __init__(self, problem: cp.Problem, model: CanonicalProblem, program: ConicProgram) -> None:
        super().__init__(problem, model)
        self.program = program.without_objective

    def solve_feasibility(self, entries: Array) -> FallbackSolver:
        """Seek a point that satisfies `entries`, or a Farkas ray. Return the solver, whose `bounds` have the result."""
        solver = FallbackSolver(self.program.select_rows(self.mask_rows(entries)), polishes_first=False)
        solver.solve_until(lambda bounds: bounds.primal, DEFAULT_TOL)
        return solver

    def prove_subsets_feasible(self, subsets: list[Array]) -> bool:
        """Return whether one solve proves each of several `subsets` of entries feasible. False means unknown.

        Each subset gets its own copy of the variables that it uses. Only linear rows are supported.
        """
        rows_by_subset = [np.flatnonzero(self.mask_rows(entries)) for entries in subsets]
        rows = np.concatenate(rows_by_subset)
        if self.program.is_curved[rows].any():
            return False
        A = self.program.A[rows]
        subset_by_row = np.repeat(np.arange(len(subsets)), [len(each) for each in rows_by_subset])
        copied_columns = subset_by_row[compute_entry_rows(A)] * A.shape[1] + A.indices
        used_columns, new_indices = np.unique(copied_columns, return_inverse=True)
        A = sp.csr_array((A.data, new_indices, A.indptr), shape=(rows.size, used_columns.size))
        b, is_equation = self.program.b[rows], self.program.is_equation[rows]
        program = ConicProgram.from_linear_data(np.zeros(used_columns.size), A, b, is_equation)
        solver = FallbackSolver(program, polishes_first=False)
        solver.run_next_strategy(DEFAULT_TOL)
        return solver.bounds.primal is not None

    def find_suspect_entries(self, entries: Array, solver: FallbackSolver) -> Array:
        """Return those of `entries` that have a significant multiplier in the unrefined ray of `solver`.

        The ray of an interior-point method combines all conflicts.
        """
        row_scales = solver.program.slack.compute_terms(np.ones(self.program.c.size))
        z = np.zeros(len(self.entry_by_row))
        z[self.mask_rows(entries)] = np.abs(solver.best_iterate.z) * row_scales
        return self.find_support(entries, np.where(z > MIN_SUSPECT_MULTIPLIER * z.max(), z, 0.0))
