"""The result of one solver run, in a form that is the same for every solver. Nothing in it is verified."""

from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from cvxcases._utils.linalg import Array, Vector
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble


class SolverStatus(Enum):
    """What a solver reports about its last iterate."""

    SOLVED = auto()
    INFEASIBLE = auto()  # `z` approximates a Farkas ray
    UNBOUNDED = auto()  # `x` approximates a descent direction
    UNFINISHED = auto()  # it stalled, failed or reached a limit


class Iterate(NamedTuple):
    """An approximate solution of `Ax + s = b` and `Px + A'z + c = 0`, or an approximate ray if `status` says so."""

    status: SolverStatus
    x: DoubleDouble
    s: Vector
    z: Vector
    iterations: int = 0
    solver: str = "CLARABEL"
    is_active: Array | None = None  # the solver's estimate of the rows that have no slack at the optimum
    has_margins: bool = False  # whether the distance of `s` and `z` from the cones' boundaries exceeds the residuals

    @classmethod
    def from_zeros(cls, program: ConicProgram) -> Self:
        """Return the origin, which is the iterate before any solver has run."""
        row_count, column_count = program.A.shape
        x = DoubleDouble(np.zeros(column_count), np.zeros(column_count))
        return cls(SolverStatus.UNFINISHED, x, np.zeros(row_count), np.zeros(row_count))

    @property
    def is_ray(self) -> bool:
        return self.status in (SolverStatus.INFEASIBLE, SolverStatus.UNBOUNDED)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(vector).all() for vector in (self.x.high, self.s, self.z))
