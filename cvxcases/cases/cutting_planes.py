"""The cutting-plane loop, for a case whose model holds only the constraints that matter at the optimum."""

import math
from collections.abc import Callable

import cvxpy as cp

from cvxcases._utils.limits import has_time_remaining
from cvxcases.solving.candidates import build_candidate, store_candidate
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.settings import Settings
from cvxcases.solving.solve import prepare_problem_solver


def solve_with_cutting_planes(
    problem: cp.Problem, settings: Settings, add_violated_cuts: Callable[[cp.Problem], bool]
) -> ProblemSolver:
    """Solve `problem` and add the cuts that its solution violates, until there are none. Return the last solver.

    `add_violated_cuts` reads the values on `problem`, replaces its model, and returns whether it added any.
    """
    while True:
        problem_solver = prepare_problem_solver(problem, settings)
        problem_solver.tighten_bounds(math.nan, settings.tol)
        candidate = build_candidate(problem_solver, settings.tol)
        if candidate.status != cp.OPTIMAL or not has_time_remaining():
            return problem_solver
        store_candidate(problem, problem_solver.model, candidate)
        if not add_violated_cuts(problem):
            return problem_solver
