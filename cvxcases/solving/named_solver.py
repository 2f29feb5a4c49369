"""Run the solver that the user named, before any strategy of ours."""

import warnings
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from cvxcases._utils.limits import has_time_remaining
from cvxcases.canonicalization.internals import check_solver
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.refinement.multiplier_estimate import estimate_multipliers
from cvxcases.solvers.cvxpy_adapter import UnsupportedProgramError, require_valid_options, run_solver
from cvxcases.solvers.margins import Margins
from cvxcases.solvers.scs_adapter import ScsSolver
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.settings import NamedSolver
from cvxcases.solving.strategies import Strategy, StrategyResult
from cvxcases.solving.strategy_selection import MAX_SCS_ITERATIONS, build_scs_strategies, has_large_cones


@dataclass(frozen=True)
class NamedSolverStrategy(Strategy):
    """With `has_margins`, refinement assumes an interior iterate and skips the factorizations of large cones."""

    named_solver: NamedSolver
    has_margins: bool

    @property
    def name(self) -> str:
        return self.named_solver.name

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        iterate = run_solver(program, self.named_solver.solver, self.named_solver.options)
        if iterate.status is SolverStatus.SOLVED and np.isnan(iterate.z).any() and np.isfinite(iterate.s).all():
            iterate = estimate_multipliers(program, iterate)
        return StrategyResult(iterate._replace(has_margins=self.has_margins))


@dataclass(frozen=True)
class NamedSolverWithMarginsStrategy(Strategy):
    """A second run, on the program with margins that are estimated from the first."""

    named_solver: NamedSolver

    @property
    def name(self) -> str:
        return f"{self.named_solver.name} with margins"

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        if previous_iterate.status is not SolverStatus.SOLVED:
            return None
        margins = Margins(program, previous_iterate, tol)
        iterate = run_solver(margins.program, self.named_solver.solver, self.named_solver.options)
        return StrategyResult(margins.restore_iterate(iterate))


def run_named_solver(problem: cp.Problem, problem_solver: ProblemSolver, named_solver: NamedSolver, tol: float) -> None:
    """Give `problem_solver` the iterates of `named_solver`.

    If they do not decide the problem they are discarded, since later strategies would start from a misleading point.
    """
    problem_solver.discard_iterates()
    program = problem_solver.analysis.stored.program
    iterate = Iterate.from_zeros(program)
    for strategy in _select_named_strategies(program, named_solver):
        try:
            result = strategy.run(program, iterate, tol)
        except (MemoryError, TimeoutError):  # a signal handler raises the second
            raise
        except Exception as error:
            _report_solver_error(problem, program, named_solver, error)
            break
        if result is None:
            break
        iterate = result.iterate
        if problem_solver.process_external_iterate(iterate, tol) or not has_time_remaining():
            return
    problem_solver.discard_iterates()


def _select_named_strategies(program: ConicProgram, named_solver: NamedSolver) -> list[Strategy]:
    options = {"max_iters": MAX_SCS_ITERATIONS} | named_solver.options
    if named_solver.name == cp.SCS and program.is_curved.any() and options.pop("use_quad_obj", True):
        solver = ScsSolver(program, **options)  # without margins, its iterates cannot be verified
        return build_scs_strategies(solver, lambda iterate: iterate)
    if named_solver.name == cp.CLARABEL or not has_large_cones(program):
        return [NamedSolverStrategy(named_solver, has_margins=False)]
    # A full feasibility restoration would need as much memory as Clarabel.
    return [NamedSolverStrategy(named_solver, has_margins=True), NamedSolverWithMarginsStrategy(named_solver)]


def _report_solver_error(
    problem: cp.Problem, program: ConicProgram, named_solver: NamedSolver, error: Exception
) -> None:
    """Raise if the model or the options caused `error`. If the solver itself failed, only warn."""
    # A power cone may be our exact form of an atom that CVXPY would give that solver as second-order cones.
    if isinstance(error, UnsupportedProgramError) and all(cone.kind != "power" for cone in program.cones):
        raise error
    check_solver(problem, named_solver.solver)
    require_valid_options(named_solver.solver, named_solver.options)
    warnings.warn(f"{named_solver.name} failed, so the default strategies run instead: {error}", stacklevel=6)
