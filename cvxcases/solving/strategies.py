"""A strategy is one run of one solver on a conic program, with its tolerance and its change of variables.

Strategies that share a solver object continue from each other's last iterate, each to a higher accuracy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.solvers.clarabel_adapter import (
    MIN_ABSOLUTE_GAP,
    NO_REFINEMENT_OPTIONS,
    estimate_block_operations,
    run_clarabel,
)
from cvxcases.solvers.highs_adapter import run_simplex
from cvxcases.solvers.interior_point.solver import InteriorPointSolver
from cvxcases.solvers.piqp_adapter import run_piqp
from cvxcases.solvers.preconditioning import ProgramTransform, convert_to_standard_form
from cvxcases.solvers.scs_adapter import ScsSolver

PIQP_MAX_ITERATIONS = 80  # it takes 10 to 30 where it succeeds
# Clarabel's iterative refinement costs little below these sizes. The second is one semidefinite cone of order 32.
MAX_REFINED_NONZEROS = 12_000
MAX_REFINED_BLOCK_OPERATIONS = 5e7
MIN_SIMPLEX_COST, MAX_SIMPLEX_COST = 1e-3, 1e15


class StrategyResult(NamedTuple):
    """An iterate of the original program, and the change of variables in which the solver ran, if any."""

    iterate: Iterate
    transform: ProgramTransform | None = None


class Strategy(ABC):
    """`is_last_resort` marks one that still runs after the limit on factorizations has been reached."""

    is_last_resort = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The name in the log and on the progress line."""

    @abstractmethod
    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        """Solve `program` accurately enough to verify a relative gap of `tol`. Return None if there is no iterate."""


@dataclass(frozen=True)
class PiqpStrategy(Strategy):
    """Unless `is_tol_relative`, the solver may also stop at an absolute gap near `tol`."""

    is_tol_relative: bool
    name = "PIQP"

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        options = {
            "max_iter": PIQP_MAX_ITERATIONS,
            "eps_duality_gap_rel": 1e-4 * tol,
            "eps_duality_gap_abs": MIN_ABSOLUTE_GAP if self.is_tol_relative else 1e-3 * tol,
        }
        standard_program, restore_iterate = convert_to_standard_form(program)
        iterate = run_piqp(standard_program, options)
        return StrategyResult(restore_iterate(iterate)) if iterate.status is SolverStatus.SOLVED else None


@dataclass(frozen=True)
class InteriorPointStrategy(Strategy):
    """`solver` holds the program in standard form, and `restore_iterate` converts its iterates back."""

    solver: InteriorPointSolver
    restore_iterate: Callable[[Iterate], Iterate]
    tol_fraction: float
    name = "interior-point method"

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        iterate = self.solver.solve_to_tolerance(self.tol_fraction * tol)
        return None if iterate is None else StrategyResult(self.restore_iterate(iterate))


@dataclass(frozen=True)
class ScsStrategy(Strategy):
    """`solver` holds the program in standard form, and `restore_iterate` converts its iterates back."""

    solver: ScsSolver
    restore_iterate: Callable[[Iterate], Iterate]
    margin_fraction: float
    name = "SCS with margins"

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        iterate = self.solver.solve_to_accuracy(self.margin_fraction, tol)
        return None if iterate is None else StrategyResult(self.restore_iterate(iterate))


@dataclass(frozen=True)
class ClarabelStrategy(Strategy):
    """Clarabel on the data as it is. `is_tol_relative` is as in `PiqpStrategy`."""

    is_tol_relative: bool
    name = "Clarabel"

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        # With exponential and power cones Clarabel often stalls before its last digits, which centering then supplies.
        kinds = {cone.kind for cone in program.cones}
        tol_fraction = 1e-1 if kinds & {"exp", "power"} and "psd" not in kinds else 1e-3
        # Without iterative refinement it stalls before the accuracy that a nonlinear cone needs.
        refines_steps = (
            program.is_curved.any()
            and program.A.nnz < MAX_REFINED_NONZEROS
            and estimate_block_operations(program) < MAX_REFINED_BLOCK_OPERATIONS
        )
        options = {} if refines_steps else NO_REFINEMENT_OPTIONS
        standard_program, restore_iterate = convert_to_standard_form(program)
        iterate = run_clarabel(standard_program, tol_fraction * tol, is_tol_relative=self.is_tol_relative, **options)
        return StrategyResult(restore_iterate(iterate))


@dataclass(frozen=True)
class TransformedClarabelStrategy(Strategy):
    """Clarabel after a change of variables, which `build_transform` chooses from the previous iterate."""

    build_transform: Callable[[ConicProgram, Iterate], ProgramTransform]
    tol_fraction: float
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return f"Clarabel after {self.build_transform.__name__}"

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        transform = self.build_transform(program, previous_iterate)
        if not transform.is_finite:
            return None
        iterate = run_clarabel(transform.program, self.tol_fraction * tol, **self.options)
        return StrategyResult(transform.restore_iterate(iterate), transform)


@dataclass(frozen=True)
class SimplexStrategy(Strategy):
    """The simplex method on a linear program. It finds an optimum far from small constants, which no scaling suits.

    With `scales_objective`, the smallest cost is raised above the method's absolute tolerance.
    """

    scales_objective: bool
    name = "simplex method"
    is_last_resort = True

    def run(self, program: ConicProgram, previous_iterate: Iterate, tol: float) -> StrategyResult | None:
        costs = np.abs(program.c[program.c != 0])
        factor = 1.0
        if self.scales_objective and costs.size:
            factor = min(MIN_SIMPLEX_COST / costs.min(), MAX_SIMPLEX_COST / costs.max())
        transform = ProgramTransform.from_program(program).scale_objective(factor)
        iterate = run_simplex(transform.program)
        return None if iterate is None else StrategyResult(transform.restore_iterate(iterate))


def equilibrate_program(program: ConicProgram, iterate: Iterate) -> ProgramTransform:
    """Scale the nonzeros to about 1, and orthogonalize nearly dependent columns. It does not use `iterate`."""
    return ProgramTransform.from_program(program).equilibrate_data().orthogonalize_columns()


def shift_to_iterate(program: ConicProgram, iterate: Iterate) -> ProgramTransform:
    """Move the origin to `iterate`, balance the cones there, and equilibrate. A ray only balances the cones."""
    transform = ProgramTransform.from_program(program, None if iterate.is_ray else iterate.x)
    return transform.balance_cones(iterate).equilibrate_data(scales_each_row=False).orthogonalize_columns()


def scale_at_iterate(program: ConicProgram, iterate: Iterate) -> ProgramTransform:
    """Scale the program so that `iterate` resembles a starting point, with a gap of about 1 for each row."""
    mu = float(iterate.s @ iterate.z) / max(int(np.count_nonzero(iterate.s)), 1)
    if iterate.is_ray or not 0 < mu < np.inf:
        return shift_to_iterate(program, iterate)
    transform = ProgramTransform.from_program(program, iterate.x).scale_objective(1 / mu)
    return transform.balance_cones(iterate, scales_to_unit_size=True).normalize_columns().orthogonalize_columns()
