"""Solvers for the small programs whose points verification needs beside the solution."""

from collections.abc import Iterator
from functools import partial

import cvxpy as cp

from cvxcases._utils.limits import suspend_deadline
from cvxcases._utils.linalg import Array
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.refinement.feasibility_restoration import FeasibilityRestorer
from cvxcases.solvers.clarabel_adapter import run_clarabel
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.solving.strategy_selection import select_initial_strategies
from cvxcases.verification.inner_programs import compute_inner_minimum

INNER_TOL = 1e-8  # Clarabel's default


def solve_inner_program(program: ConicProgram) -> Iterate:
    """Solve the program inside a support function or a `partial_optimize`. Evaluating an expression has no deadline."""
    with suspend_deadline():
        return run_clarabel(program, INNER_TOL)


def build_evaluation(model: CanonicalProblem, point: dict[cp.Variable, Array] | None = None) -> Evaluation:
    return model.build_evaluation(point, partial(compute_inner_minimum, solve_inner_program))


def generate_auxiliary_iterates(tol: float, program: ConicProgram, start: Iterate) -> Iterator[Iterate]:
    """Yield ever more accurate solutions of the auxiliary program of `KktConditions`.

    The first is `start`, projected onto the equations of the dual. Then come a solver's iterate, and a refined one.
    """
    if projection := FeasibilityRestorer(program, ProgramTransform.from_program(program), start).project_multipliers():
        yield projection
    iterate = _run_first_strategy(program, tol)
    if iterate.status is SolverStatus.SOLVED:
        yield iterate
    bounds = FallbackSolver(program).solve_until(lambda bounds: bounds.width <= tol / 10, tol)
    if bounds.dual:
        _, step, multipliers = bounds.get_solution()
        yield start._replace(x=step, z=multipliers)


def _run_first_strategy(program: ConicProgram, tol: float) -> Iterate:
    """Return the first iterate of the initial strategies, unrefined."""
    origin = Iterate.from_zeros(program)
    for strategy in select_initial_strategies(program, is_tol_relative=False):
        if result := strategy.run(program, origin, tol):
            return result.iterate
    return origin
