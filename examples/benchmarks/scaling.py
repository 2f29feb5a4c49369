"""Benchmark the slowdown of the structured methods on ten times the data, and under CPU contention.

python examples/benchmarks/scaling.py [--quick]
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import workloads
from harness import SINGLE_RUN_SECONDS, format_duration, format_markdown_table, measure_in_subprocess, parse_arguments

# The builder's name, the data generator, the base shape, and the shape with ten times the data.
BENCHMARKS = [
    ("svm_primal", workloads.generate_labeled_data, (500, 10), (5000, 10)),
    ("svm_primal", workloads.generate_labeled_data, (200_000, 50), (2_000_000, 50)),
    ("robust_classifier", partial(workloads.generate_labeled_data, epsilon=0.01), (10_000, 50), (100_000, 50)),
    ("dual_norm_socp", workloads.generate_regression_data, (10_000, 50), (100_000, 50)),
    ("dual_norm_socp", workloads.generate_regression_data, (100, 100_000), (100, 1_000_000)),
    ("enclosing_ball", workloads.generate_balls, (1_000_000, 10), (10_000_000, 10)),
    ("dro_cross_entropy", workloads.generate_scores, (10_000, 100), (100_000, 100)),
]
HEADER = ["Problem", "Base time", "Time with ten times the data / base time", "Time with all cores busy / base time"]


@contextmanager
def simulate_cpu_contention() -> Iterator[None]:
    """Run one busy-loop process for each core."""
    command = [sys.executable, "-c", "for _ in range(10**10): pass"]
    processes = [subprocess.Popen(command) for _ in range(os.cpu_count() or 1)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def benchmark_scaling(is_smoke_test: bool) -> str:
    """Return a Markdown table with a row for each of `BENCHMARKS`."""
    rows = []
    for builder_name, generate_data, base_shape, large_shape in BENCHMARKS[:1] if is_smoke_test else BENCHMARKS:
        measure_solve = partial(
            measure_in_subprocess,
            function=partial(workloads.solve_and_certify, builder_name),
            timeout=60,
            repeat_seconds=SINGLE_RUN_SECONDS if is_smoke_test else 0.5,
        )
        base = measure_solve(partial(generate_data, *base_shape))
        large = measure_solve(partial(generate_data, *large_shape))
        with simulate_cpu_contention():
            contended = measure_solve(partial(generate_data, *base_shape))
        rows.append(
            [
                f"`{builder_name}`, {base_shape[0]:,} x {base_shape[1]:,}",
                format_duration(base),
                f"{large.seconds / base.seconds:.1f}x",
                f"{contended.seconds / base.seconds:.1f}x",
            ]
        )
    return format_markdown_table(HEADER, rows)


if __name__ == "__main__":
    workloads.load_compiled_functions()
    print(benchmark_scaling(parse_arguments().is_smoke_test))
