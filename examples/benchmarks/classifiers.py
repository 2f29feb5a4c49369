"""Benchmark `CertifiedSVC` against the fastest baseline on real data sets.

python examples/benchmarks/classifiers.py [--quick] [--data DIRECTORY] [rbf] [linear] [predict]
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import workloads
from harness import (
    SINGLE_RUN_SECONDS,
    Measurement,
    find_fastest_baseline,
    format_duration,
    format_markdown_table,
    format_speedup,
    make_data_and_warm_up_blas,
    measure_in_subprocess,
    parse_arguments,
)
from real_data import load_datasets
from workloads import Data

from cvxcases.estimators import CertifiedSVC

C_VALUES = (0.1, 1.0, 100.0)
LARGE_SAMPLE_COUNT = 20_000  # data sets of at least this size are run with C = 1 only
TIMEOUT_SECONDS = 12.0  # a fit that does not finish counts as this long in the speed-up
REPEAT_SECONDS = 0.1
MAX_PREDICTION_SAMPLE_COUNT = 4000  # the prediction benchmarks train and predict on a subsample of at most this size


class Comparison(NamedTuple):
    """One table row: the measurements of `CertifiedSVC` and of the fastest baseline on the same task."""

    name: str
    certified: Measurement
    baseline_name: str
    baseline: Measurement

    @property
    def speedup(self) -> float:
        return min(self.baseline.seconds, TIMEOUT_SECONDS) / min(self.certified.seconds, TIMEOUT_SECONDS)

    def format_cells(self) -> list[str]:
        return [
            self.name,
            format_duration(self.certified),
            f"{self.certified.megabytes:.0f}",
            f"{self.baseline_name}: {format_duration(self.baseline)}",
            format_speedup(self.speedup, self.baseline),
        ]


def describe_dataset(name: str, data: Data) -> str:
    escaped_name = name.replace("|", r"\|")
    sample_count, feature_count = data["X"].shape
    return f"{escaped_name}, {sample_count:,} x {feature_count:,}"


def benchmark_fitting(kernel: str, data_directory: Path | None, is_smoke_test: bool) -> list[Comparison]:
    """Return a comparison of the fitting times for each data set and each value of C."""
    repeat_seconds = SINGLE_RUN_SECONDS if is_smoke_test else REPEAT_SECONDS
    comparisons = []
    for name, data in load_datasets(data_directory):
        c_values = (1.0,) if is_smoke_test or len(data["y"]) >= LARGE_SAMPLE_COUNT else C_VALUES
        for C in c_values:
            baselines = {
                baseline_name: partial(workloads.fit_estimator, make_estimator, C=C)
                for baseline_name, make_estimator in workloads.get_baseline_estimators(kernel).items()
            }
            certified = measure_in_subprocess(
                partial(make_data_and_warm_up_blas, data.copy),
                partial(workloads.fit_certified_svc, kernel=kernel, C=C),
                TIMEOUT_SECONDS,
                repeat_seconds,
            )
            baseline_name, baseline = find_fastest_baseline(data.copy, baselines, TIMEOUT_SECONDS, repeat_seconds)
            row_name = f"{describe_dataset(name, data)}, C = {C:g}"
            comparisons.append(Comparison(row_name, certified, baseline_name, baseline))
        if is_smoke_test:
            break
    return comparisons


def fit_on_subsample(make_estimator: Callable[[], Any], data: Data) -> tuple[Any, Any]:
    """Return an estimator that is fitted on an evenly spaced subsample of `data`, and that subsample's features."""
    stride = math.ceil(len(data["y"]) / MAX_PREDICTION_SAMPLE_COUNT)
    X, y = data["X"][::stride], data["y"][::stride]
    return make_estimator().fit(X, y), X


def measure_prediction(method_name: str, make_estimator_and_features: Callable[[], tuple[Any, Any]]) -> Measurement:
    def call_method(estimator_and_features: tuple[Any, Any]) -> None:
        estimator, X = estimator_and_features
        getattr(estimator, method_name)(X)

    return measure_in_subprocess(make_estimator_and_features, call_method, TIMEOUT_SECONDS, REPEAT_SECONDS)


def benchmark_prediction(data_directory: Path | None, is_smoke_test: bool) -> list[Comparison]:
    """Return a comparison of the prediction times with the RBF kernel for each data set."""
    comparisons = []
    for name, data in load_datasets(data_directory):
        # With two classes, both methods take the same time.
        is_multiclass = data["y"].max() > 1
        method_names = ("predict", "decision_function") if is_multiclass else ("predict",)
        for method_name in method_names:
            fit_certified = partial(fit_on_subsample, CertifiedSVC, data)
            certified = measure_prediction(method_name, partial(make_data_and_warm_up_blas, fit_certified))
            baselines = {
                baseline_name: measure_prediction(method_name, partial(fit_on_subsample, make_estimator, data))
                for baseline_name, make_estimator in workloads.get_baseline_estimators("rbf").items()
            }
            baseline_name, baseline = min(baselines.items(), key=lambda item: item[1].seconds)
            comparisons.append(Comparison(f"{name}, `{method_name}`", certified, baseline_name, baseline))
        if is_smoke_test:
            break
    return comparisons


TASKS: dict[str, tuple[str, Callable[[Path | None, bool], list[Comparison]]]] = {
    "rbf": ("Fitting, RBF kernel", partial(benchmark_fitting, "rbf")),
    "linear": ("Fitting, linear kernel", partial(benchmark_fitting, "linear")),
    "predict": ("Predicting, RBF kernel", benchmark_prediction),
}
SUMMARY_HEADER = [
    "Task",
    "Benchmarks",
    "Mean speed-up over the fastest baseline",
    "Minimum speed-up over the fastest baseline",
    "Maximum `CertifiedSVC` memory (MB)",
]
DETAIL_HEADER = [
    "`CertifiedSVC` time",
    "`CertifiedSVC` memory (MB)",
    "Fastest baseline",
    "Speed-up over the fastest baseline",
]


def benchmark_classifiers(data_directory: Path | None, is_smoke_test: bool, task_names: list[str]) -> str:
    """Return a Markdown summary table and a table for each of `task_names`, or for every task if it is empty."""
    summary_rows, detail_tables = [], []
    for task_name in task_names or TASKS:
        title, run_task = TASKS[task_name]
        comparisons = run_task(data_directory, is_smoke_test)
        mean_speedup = geometric_mean(comparison.speedup for comparison in comparisons)
        slowest = min(comparisons, key=lambda comparison: comparison.speedup)
        max_megabytes = max(
            comparison.certified.megabytes for comparison in comparisons if not comparison.certified.failure
        )
        summary_rows.append(
            [
                title,
                f"{len(comparisons)}",
                f"{mean_speedup:.2g}x",
                f"{slowest.speedup:.2g}x ({slowest.name})",
                f"{max_megabytes:.0f}",
            ]
        )
        detail_rows = [comparison.format_cells() for comparison in comparisons]
        detail_tables.append(format_markdown_table([title, *DETAIL_HEADER], detail_rows))
    return "\n\n".join([format_markdown_table(SUMMARY_HEADER, summary_rows), *detail_tables])


if __name__ == "__main__":
    arguments = parse_arguments()
    workloads.load_compiled_functions()
    print(benchmark_classifiers(arguments.data_directory, arguments.is_smoke_test, arguments.positional))
