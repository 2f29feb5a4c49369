"""Plot the primal and dual solve times against the column count of `A`. The reduced dual always has 30 variables."""

import time
from collections.abc import Callable

import cvxpy as cp
import numpy as np
from figure_setup import create_figure

from cvxcases import dual_norm_socp, dual_norm_socp_dual

# The builder, the solver, and the maximum column count.
METHODS = {
    "primal, Clarabel": (dual_norm_socp, "CLARABEL", 10_000),
    "reduced dual, Clarabel": (dual_norm_socp_dual, "CLARABEL", 300_000),
    "primal, structured method": (dual_norm_socp, None, 300_000),
}


def measure_seconds(builder: Callable[..., cp.Problem], solver: str | None, A: np.ndarray, y: np.ndarray) -> float:
    """Return the minimum time of two runs that build and solve the problem."""
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        builder(A, y, mu=1.0).solve(solver=solver)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


rng = np.random.default_rng(0)
with create_figure() as ax:
    for name, (builder, solver, max_column_count) in METHODS.items():
        column_counts = np.geomspace(100, max_column_count, 6).astype(int)
        seconds = []
        for column_count in column_counts:
            A, y = rng.standard_normal((30, column_count)), rng.standard_normal(30)
            seconds.append(measure_seconds(builder, solver, A, y))
        ax.loglog(column_counts, seconds, "o-", label=name)
    ax.set(xlabel="columns of A (30 rows)", ylabel="seconds to build and solve", title="Dual-norm problem")
    ax.legend()
