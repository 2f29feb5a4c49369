"""Benchmark a full `sensitivity` report, relative to one solve of the same linear program.

python examples/benchmarks/prices.py [--quick]

This script does not import `harness`, which needs `fork` and `resource`, so that it also runs on Windows.
"""

import sys
import time
from collections.abc import Callable

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

from cvxcases import sensitivity, solve

# The row count, whether the model is degenerate, and the target for the report time as a multiple of the solve time.
CONFIGURATIONS = [(10_000, False, 20), (500, True, 200)]
HEADER = [
    "Model",
    "Rows",
    "Entries",
    "Entries at a kink",
    "Solve time",
    "Report time",
    "Report time / solve time",
    "Target ratio (at most)",
]


def build_packing(row_count: int, *, is_degenerate: bool) -> cp.Problem:
    """Build a packing LP in which each row constrains five of 40 consecutive products.

    With `is_degenerate` the data is integer, so that many rows are active at the optimum.
    """
    rng = np.random.default_rng(0)
    product_count = row_count // 2
    row_indices = np.repeat(np.arange(row_count), 5)
    column_indices = (row_indices // 2 + rng.integers(0, 40, row_indices.size)) % product_count
    if is_degenerate:
        usage = sp.csr_array((np.ones(row_indices.size), (row_indices, column_indices)))
        capacities = usage @ rng.integers(0, 2, product_count) + (rng.random(row_count) < 0.2)
        unit_profits = rng.integers(1, 4, product_count)
    else:
        usage = sp.csr_array((rng.uniform(0.5, 2, row_indices.size), (row_indices, column_indices)))
        capacities = rng.uniform(5, 10, row_count)
        unit_profits = rng.uniform(1, 3, product_count)
    profit = cp.Parameter(product_count, value=unit_profits)
    production = cp.Variable(product_count, nonneg=True)
    constraints = [usage @ production <= capacities, cp.sum(production) <= 10 * row_count]
    return cp.Problem(cp.Maximize(profit @ production), constraints)


def build_dispatch(row_count: int, *, is_degenerate: bool) -> cp.Problem:
    """Build an economic dispatch LP for five plants with capacities and ramp limits, with ten rows for each hour.

    Unless `is_degenerate`, the data is perturbed by up to 10%, which removes the ties.
    """
    rng = np.random.default_rng(0)
    hour_count = row_count // 10

    def perturb_values(values: np.ndarray) -> np.ndarray:
        return values if is_degenerate else values * rng.uniform(0.9, 1.1, values.shape)

    demand = perturb_values(50.0 * rng.integers(1, 8, hour_count))
    capacities = perturb_values(np.outer([100, 50, 100, 50, 400], np.ones(hour_count)))
    ramp_limits = perturb_values(np.full((4, hour_count - 1), 50.0))
    costs = perturb_values(np.outer([20, 35, 50, 60, 80], np.ones(hour_count)))
    power = cp.Variable((5, hour_count), nonneg=True)
    constraints = [cp.sum(power, axis=0) == demand, power <= capacities, cp.diff(power[:4], axis=1) <= ramp_limits]
    return cp.Problem(cp.Minimize(cp.vdot(costs, power)), constraints)


MODEL_BUILDERS = {"packing": build_packing, "dispatch": build_dispatch}


def measure_seconds(function: Callable[[cp.Problem], object], problem: cp.Problem) -> float:
    start_time = time.perf_counter()
    function(problem)
    return time.perf_counter() - start_time


def evaluate_full_report(problem: cp.Problem) -> None:
    """Evaluate every item of the lazy report, and check that no slope or range is missing."""
    for item in sensitivity(problem).values():
        assert not item.reason, item.reason


def benchmark_model(model_name: str, row_count: int, is_degenerate: bool, target_ratio: int) -> list[str]:
    """Return the cells of one table row."""
    problems = [MODEL_BUILDERS[model_name](row_count, is_degenerate=is_degenerate) for _ in range(3)]
    solve_seconds = min(measure_seconds(solve, problem) for problem in problems)
    report_seconds = measure_seconds(evaluate_full_report, problems[0])
    items = list(sensitivity(problems[0]).values())
    entry_count = sum(np.size(item.up) for item in items)
    kink_count = sum(np.count_nonzero(item.up != item.down) for item in items)
    return [
        f"{model_name}, {'degenerate' if is_degenerate else 'nondegenerate'}",
        f"{row_count:,}",
        f"{entry_count:,}",
        f"{kink_count}",
        f"{solve_seconds:.3f} s",
        f"{report_seconds:.2f} s",
        f"{report_seconds / solve_seconds:.0f}",
        f"{target_ratio}",
    ]


def benchmark_sensitivity(is_smoke_test: bool) -> str:
    """Return a Markdown table with a row for each model in each of `CONFIGURATIONS`, measured on one thread."""
    rows = [HEADER, ["---"] * len(HEADER)]
    with threadpool_limits(1):
        for row_count, is_degenerate, target_ratio in CONFIGURATIONS:
            for model_name in MODEL_BUILDERS:
                rows.append(
                    benchmark_model(model_name, 100 if is_smoke_test else row_count, is_degenerate, target_ratio)
                )
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


if __name__ == "__main__":
    print(benchmark_sensitivity("--quick" in sys.argv))
