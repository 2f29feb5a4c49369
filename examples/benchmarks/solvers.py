"""Benchmark every case at three sizes, primal and dual, with the default method and with every other solver.

python examples/benchmarks/solvers.py [--quick] [TEXT]   # only the cases whose name contains TEXT
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cvxpy as cp
import workloads
from harness import (
    SINGLE_RUN_SECONDS,
    Measurement,
    format_duration,
    format_markdown_table,
    format_relative_error,
    make_data_and_warm_up_blas,
    measure_in_subprocess,
    parse_arguments,
)
from matplotlib.figure import Figure
from workloads import Data

TIMEOUT_SECONDS = 1.0  # a baseline that exceeds it is skipped at the larger sizes
DEFAULT_METHOD_TIMEOUT_SECONDS = 60
CONIC_SOLVERS = ["CLARABEL", "ECOS", "SCS"]
QP_SOLVERS = [*CONIC_SOLVERS, "OSQP", "HIGHS", "PIQP"]
SKIPPED = Measurement(failure="not run")


class CaseBenchmark(NamedTuple):
    """The sizes and the solvers for one case. `builder_names` maps "primal" and "dual" to a cvxcases builder."""

    name: str
    generate_data: Callable[..., Data]
    shapes: list[tuple[int, int]]
    builder_names: dict[str, str]
    general_solvers: list[str]
    specialized_solvers: dict[str, Callable[[Data], Any]]


def get_builder_names(primal_name: str) -> dict[str, str]:
    return {"primal": primal_name, "dual": f"{primal_name}_dual"}


CLASSIFICATION_SHAPES = [(200, 10), (2000, 20), (20_000, 50)]
CASES = [
    CaseBenchmark(
        "SVM",
        workloads.generate_labeled_data,
        CLASSIFICATION_SHAPES,
        {"primal": "svm_primal", "dual": "svm_dual"},
        QP_SOLVERS,
        {"SVC": workloads.fit_svc, "LinearSVC": workloads.fit_linear_svc, "ReHLine": workloads.fit_rehline},
    ),
    CaseBenchmark(
        "RBF SVM",
        partial(workloads.generate_labeled_data, kernel="rbf"),
        [(100, 5), (800, 5), (5000, 5)],
        {"dual": "svm_dual"},
        QP_SOLVERS,
        {"SVC": workloads.fit_svc},
    ),
    CaseBenchmark(
        "Classifier",
        partial(workloads.generate_labeled_data, epsilon=0.01),
        CLASSIFICATION_SHAPES,
        get_builder_names("robust_classifier"),
        QP_SOLVERS,
        {},
    ),
    CaseBenchmark(
        "DRO",
        workloads.generate_scores,
        [(1, 10), (100, 20), (10_000, 100)],
        get_builder_names("dro_cross_entropy"),
        CONIC_SOLVERS,
        {"SciPy find_root": workloads.solve_dro_with_find_root},
    ),
    CaseBenchmark(
        "Ball",
        workloads.generate_balls,
        [(100, 3), (2000, 10), (100_000, 10)],
        get_builder_names("enclosing_ball"),
        CONIC_SOLVERS,
        {},
    ),
    CaseBenchmark(
        "Dual-norm",
        workloads.generate_regression_data,
        [(10, 100), (30, 3000), (100, 100_000)],
        get_builder_names("dual_norm_socp"),
        CONIC_SOLVERS,
        {},
    ),
    CaseBenchmark(
        "General SOCP",
        workloads.generate_socp_data,
        [(5, 5), (100, 20), (2000, 50)],
        get_builder_names("socp"),
        CONIC_SOLVERS,
        {},
    ),
]
CaseResults = dict[str, list[Measurement]]  # for each method's name, a measurement at each size


def collect_methods(case: CaseBenchmark, is_smoke_test: bool) -> dict[str, Callable[[Data], Any]]:
    """Return the functions to time, by name. The first is the default method, which gives the reference value."""
    methods: dict[str, Callable[[Data], Any]] = {}
    for formulation, builder_name in case.builder_names.items():
        methods[f"default, certified, {formulation}"] = partial(workloads.solve_and_certify, builder_name)
    installed_solvers = [solver for solver in case.general_solvers if solver in cp.installed_solvers()]
    for solver in installed_solvers[:1] if is_smoke_test else installed_solvers:
        for formulation, builder_name in case.builder_names.items():
            methods[f"{solver}, {formulation}"] = partial(workloads.solve_builder_model, builder_name, solver)
    return methods | case.specialized_solvers


def benchmark_case(case: CaseBenchmark, is_smoke_test: bool) -> CaseResults:
    shapes = case.shapes[:1] if is_smoke_test else case.shapes
    repeat_seconds = SINGLE_RUN_SECONDS if is_smoke_test else 0.1
    results: CaseResults = {}
    for name, method in collect_methods(case, is_smoke_test).items():
        is_default = name.startswith("default")
        timeout = DEFAULT_METHOD_TIMEOUT_SECONDS if is_default else TIMEOUT_SECONDS
        measurements: list[Measurement] = []
        for shape in shapes:
            if any(measurement.is_timeout for measurement in measurements):
                measurements.append(SKIPPED)
                continue
            make_data = partial(case.generate_data, *shape)
            if is_default and not is_smoke_test:
                make_data = partial(make_data_and_warm_up_blas, make_data)
            measurements.append(measure_in_subprocess(make_data, method, timeout, repeat_seconds))
        results[name] = measurements
    return results


def format_case_table(case: CaseBenchmark, results: CaseResults) -> str:
    """Return a Markdown table of time, memory and relative error. The minimum time at each size is bold."""
    references = next(iter(results.values()))
    min_seconds = [min(measurement.seconds for measurement in column) for column in zip(*results.values(), strict=True)]

    def format_cell(measurement: Measurement, size_index: int) -> str:
        if measurement.failure:
            return measurement.failure
        duration = format_duration(measurement)
        if measurement.seconds == min_seconds[size_index]:
            duration = f"**{duration}**"
        relative_error = format_relative_error(measurement, references[size_index].objective_value)
        return f"{duration}, {measurement.megabytes:.0f} MB, {relative_error}"

    shape_names = [f"{row_count:,} x {column_count:,}" for row_count, column_count in case.shapes[: len(references)]]
    rows = [
        [name, *(format_cell(measurement, size_index) for size_index, measurement in enumerate(measurements))]
        for name, measurements in results.items()
    ]
    return format_markdown_table([case.name, *shape_names], rows)


def plot_results(results_by_case: list[tuple[CaseBenchmark, CaseResults]], output_path: Path) -> None:
    """Save a log-log plot of time against size, with a panel for each case."""
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    axes = figure.subplots(2, 4).ravel()
    color_by_solver, line_by_solver = {"default": "k"}, {}
    for ax, (case, results) in zip(axes, results_by_case, strict=False):
        for name, measurements in results.items():
            solver = name.split(",")[0]
            color = color_by_solver.setdefault(solver, f"C{len(color_by_solver) - 1}")
            sizes = [row_count * column_count for row_count, column_count in case.shapes[: len(measurements)]]
            seconds = [measurement.seconds for measurement in measurements]
            style = "o--" if name.endswith("dual") and len(case.builder_names) > 1 else "o-"
            line_width = 2.2 if solver == "default" else 1.0
            (line,) = ax.loglog(sizes, seconds, style, color=color, markersize=3, linewidth=line_width)
            line_by_solver.setdefault(solver, line)
        ax.set(title=case.name, xlabel="rows x columns", ylabel="seconds")
    axes[-1].set_axis_off()
    axes[-1].legend(line_by_solver.values(), line_by_solver.keys(), title="solid: primal, dashed: dual", loc="center")
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    arguments = parse_arguments()
    name_filter = " ".join(arguments.positional)
    workloads.load_compiled_functions()
    for case in CASES:
        if name_filter in case.name:
            print(format_case_table(case, benchmark_case(case, arguments.is_smoke_test)), end="\n\n")
