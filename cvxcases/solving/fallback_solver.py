"""Run the strategies for one conic program in turn, and accumulate what their iterates verify."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from cvxcases._utils.limits import has_time_remaining, is_verbose, report_progress
from cvxcases._utils.log import is_logging_enabled, log_message
from cvxcases._utils.threads import limit_blas_threads
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.refinement.active_set import polish_iterate
from cvxcases.refinement.refine import refine_iterate
from cvxcases.solvers.kkt_solver import SMALL_SIZE
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.solving.strategies import Strategy, StrategyResult, TransformedClarabelStrategy
from cvxcases.solving.strategy_selection import select_active_set_strategies, select_strategies
from cvxcases.verification.bounds import VerifiedBounds
from cvxcases.verification.tolerance import DEFAULT_TOL
from cvxcases.verification.weak_duality import PrimalPoint

# Work is limited by a count, so that the result is independent of the machine's speed.
MAX_FACTORIZATIONS = 1000  # one for each solver iteration, and those of the refinement
MAX_FACTORIZATIONS_PER_STRATEGY = 200  # Clarabel's limit. SCS's many cheap iterations must not count for more


class FallbackSolver:
    """The state of the solve of `program`: its verified `bounds`, and the strategies that have not run yet.

    `best_iterate` is the unverified iterate from which later strategies start. `polishes_first` is as in
    `refine_iterate`, and `max_transform_count` as in `select_strategies`.
    """

    def __init__(
        self,
        program: ConicProgram,
        bounds: VerifiedBounds | None = None,
        *,
        polishes_first: bool = True,
        max_transform_count: int | None = None,
    ) -> None:
        self.program = program
        self.bounds = bounds or VerifiedBounds(program)
        self.polishes_first = polishes_first
        self.max_transform_count = max_transform_count
        self.best_iterate = Iterate.from_zeros(program)
        self.iterate_count = 0
        self.solver_iteration_count = 0
        self.has_vertex_ray = False
        self._remaining_strategies: list[Strategy] | None = None  # None until they are selected
        self._best_rank = (math.inf, math.inf)
        self._factorization_count = 0
        self._needs_better_active_set = False
        self._needs_centering = False
        self._has_sought_feasible_point = False

    @property
    def can_continue(self) -> bool:
        return self._remaining_strategies != [] and has_time_remaining()

    def solve_until(self, is_sufficient: Callable[[VerifiedBounds], object], tol: float) -> VerifiedBounds:
        """Run strategies until `is_sufficient(bounds)`, a ray is verified, or none is left."""
        while not self.bounds.has_no_optimum and not is_sufficient(self.bounds) and self.can_continue:
            self.run_next_strategy(tol)
        return self.bounds

    def run_next_strategy(self, tol: float, *, centers_first: bool = True) -> None:
        """Run the next strategy that gives an iterate, and refine that iterate.

        A caller that needs only the bounds passes `centers_first=False`, which leaves centering to `polish_solution`.
        """
        with self._limit_threads():
            if self._remaining_strategies is None:
                self._remaining_strategies = select_strategies(self.program, self.max_transform_count)
            strategies, result = self._remaining_strategies, None
            while result is None and self.can_continue:
                result = self._run_strategy(strategies.pop(0), min(tol, DEFAULT_TOL))
            if result is not None:
                self.process_iterate(result.iterate, result.transform, centers_first=centers_first)

        if self.bounds.unbounded_ray and not self.bounds.primal and not self._has_sought_feasible_point:
            self._find_feasible_point(tol)
            # The direction is verified, so further changes of variables are unlikely to help.
            transformed = [each for each in strategies if isinstance(each, TransformedClarabelStrategy)]
            strategies = [each for each in strategies if each not in transformed[:-1]]
        if self._factorization_count > MAX_FACTORIZATIONS:
            strategies = [each for each in strategies if each.is_last_resort]
        # A strategy that the deadline interrupted must run again in the next call.
        self._remaining_strategies = strategies if has_time_remaining() else None
        if not strategies:  # with no interior, the origin may be the only feasible point
            self.bounds.update_upper_bound(PrimalPoint(Iterate.from_zeros(self.program).x, self.program.b))

    def process_iterate(
        self, iterate: Iterate, transform: ProgramTransform | None = None, *, centers_first: bool = True
    ) -> None:
        """Refine `iterate`, update `bounds` with the result, and keep the iterate if it is the best so far."""
        self.iterate_count += 1
        self.solver_iteration_count += iterate.iterations
        self._factorization_count += min(iterate.iterations, MAX_FACTORIZATIONS_PER_STRATEGY)
        if not iterate.is_finite:
            return
        refinement = refine_iterate(
            self.bounds, iterate, transform, polishes_first=self.polishes_first, centers_first=centers_first
        )
        self._factorization_count += refinement.factorization_count
        if iterate.status is SolverStatus.INFEASIBLE:
            self.has_vertex_ray = refinement.has_vertex_ray
        if not iterate.is_ray:
            self._needs_better_active_set = refinement.needs_better_active_set
        rank = _rank_iterate(iterate, refinement.verified_point_count)
        if rank <= self._best_rank:
            self.best_iterate, self._best_rank = iterate, rank
            self._needs_centering = not (centers_first or iterate.is_ray) and bool(self.program.is_curved.any())
            self.bounds.update_estimate(iterate)

    def polish_solution(self, tol: float) -> None:
        """After the bounds have closed, seek the exact solution, or center the iterate, unless that has been done."""
        if self._needs_centering:
            with self._limit_threads():
                refine_iterate(self.bounds, self.best_iterate)
            self._needs_centering = False
        if not self._needs_better_active_set:
            return
        with self._limit_threads():
            for strategy in select_active_set_strategies(self.program, self._remaining_strategies or []):
                result = self._run_strategy(strategy, min(tol, DEFAULT_TOL)) if has_time_remaining() else None
                if result is not None and self._try_polishing(result.iterate):
                    break
        self._needs_better_active_set = False

    def _try_polishing(self, iterate: Iterate) -> bool:
        """Return whether the active set of `iterate` gave a verified exact solution."""
        if iterate.is_ray or not iterate.is_finite:
            return False
        is_verified, _ = polish_iterate(self.bounds, iterate)
        if is_verified:
            self.best_iterate = iterate
            self.iterate_count += 1
        return is_verified

    def _run_strategy(self, strategy: Strategy, tol: float) -> StrategyResult | None:
        report_progress(strategy.name)
        start_time = time.perf_counter()
        result = strategy.run(self.program, self.best_iterate, tol)
        if result is not None and is_logging_enabled(is_verbose()):
            outcome = f"{result.iterate.status.name.lower()} after {result.iterate.iterations} iterations"
            log_message(f"{strategy.name}: {outcome}, {time.perf_counter() - start_time:.3g} s", is_verbose())
        return result

    def _limit_threads(self) -> AbstractContextManager[None]:
        """NumPy's BLAS and SciPy's alternate here, and their idle threads would slow each other severalfold."""
        return limit_blas_threads(0) if sum(self.program.A.shape) > SMALL_SIZE else nullcontext()

    def _find_feasible_point(self, tol: float) -> None:
        """A descent direction proves unboundedness only together with a feasible point."""
        feasibility_solver = FallbackSolver(self.program.without_objective)
        feasibility_bounds = feasibility_solver.solve_until(lambda bounds: bounds.primal, tol)
        self.has_vertex_ray = feasibility_solver.has_vertex_ray
        self._has_sought_feasible_point = has_time_remaining()
        if feasibility_bounds.primal:
            self.bounds.update_upper_bound(feasibility_bounds.primal, 0.0)
        elif feasibility_bounds.infeasibility_ray:
            self.bounds.update_infeasibility_ray(feasibility_bounds.infeasibility_ray)


def _rank_iterate(iterate: Iterate, verified_point_count: int) -> tuple[float, float]:
    """Return a sort key: iterates with two verified points by their gap, then those with fewer, then rays."""
    gap = abs(float(iterate.s @ iterate.z)) if verified_point_count == 2 else math.inf
    return gap, 1 if iterate.is_ray else -verified_point_count
