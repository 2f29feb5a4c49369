"""Benchmark building, solving and certifying each case on synthetic data, against the fastest baseline.

python examples/benchmarks/baselines.py [--quick] [TEXT]   # only the rows whose name contains TEXT
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import workloads
from harness import (
    SINGLE_RUN_SECONDS,
    find_fastest_baseline,
    format_duration,
    format_markdown_table,
    format_relative_error,
    format_speedup,
    measure_in_subprocess,
    parse_arguments,
)
from workloads import (
    Data,
    generate_balls,
    generate_blobs,
    generate_labeled_data,
    generate_regression_data,
    generate_scores,
    generate_sparse_counts,
)

BASELINE_TIMEOUT_SECONDS = 12.0
CVXCASES_TIMEOUT_SECONDS = 60

Baselines = dict[str, Callable[[Data], Any]]


class Benchmark(NamedTuple):
    """One table row. If `builder_names` is empty, `CertifiedSVC` is timed instead of the builders.

    With `is_lower_bound`, the baseline is a single NumPy product, whose time is a lower bound for any solver.
    """

    name: str
    generate_data: Callable[..., Data]
    shape: tuple[int, int]
    builder_names: tuple[str, ...]
    baselines: Baselines
    is_lower_bound: bool = False


def make_cvxpy_baselines(build_model: Callable[..., Any], *solvers: str, name_prefix: str = "") -> Baselines:
    """Return a baseline that solves the CVXPY model with each of `solvers` that is installed."""
    return {
        f"CVXPY {name_prefix}{solver}": partial(workloads.solve_cvxpy_model, build_model, solver)
        for solver in solvers
        if solver in cp.installed_solvers()
    }


SVM_BUILDERS = ("svm_primal", "svm_dual")
CLASSIFIER_BUILDERS = ("robust_classifier", "robust_classifier_dual")
DUAL_NORM_BUILDERS = ("dual_norm_socp", "dual_norm_socp_dual")
BALL_BUILDERS = ("enclosing_ball", "enclosing_ball_dual")
DRO_BUILDERS = ("dro_cross_entropy", "dro_cross_entropy_dual")

SPARSE_SVM_BASELINES = {"LinearSVC": workloads.fit_linear_svc}
DENSE_SVM_BASELINES = {"LinearSVC": workloads.fit_linear_svc, "ReHLine": workloads.fit_rehline}
SMALL_SVM_BASELINES = {
    **DENSE_SVM_BASELINES,
    "SVC": workloads.fit_svc,
    **make_cvxpy_baselines(workloads.build_cvxpy_svm, "PIQP", "CLARABEL"),
}
RBF_BASELINES = {
    name: partial(workloads.fit_estimator, make_estimator)
    for name, make_estimator in workloads.get_baseline_estimators("rbf").items()
}
CLASSIFIER_BASELINES = make_cvxpy_baselines(workloads.build_cvxpy_robust_classifier, "PIQP")
DUAL_NORM_BASELINES = {
    **make_cvxpy_baselines(workloads.build_cvxpy_dual_norm_dual, "ECOS", "CLARABEL", name_prefix="dual, "),
    **make_cvxpy_baselines(workloads.build_cvxpy_dual_norm_primal, "ECOS", "CLARABEL"),
}
BALL_BASELINES = make_cvxpy_baselines(workloads.build_cvxpy_enclosing_ball, "CLARABEL", "ECOS")
DRO_BASELINES = {"`find_root`": workloads.solve_dro_with_find_root}
GRAM_PRODUCT = {"one `A @ A.T`": workloads.compute_gram_product}
MATRIX_VECTOR_PRODUCT = {"one `centers @ v`": workloads.compute_matrix_vector_product}

generate_categorical_data = partial(generate_sparse_counts, entries_per_row=14, noise_level=0.7)
generate_text_data = partial(generate_sparse_counts, entries_per_row=14, noise_level=0.2)
generate_rbf_data = partial(generate_labeled_data, kernel="rbf")
generate_classifier_data = partial(generate_labeled_data, epsilon=0.01)
generate_six_bit_data = partial(generate_labeled_data, epsilon=0.01, bits=6)

BENCHMARKS = [
    Benchmark("SVM", generate_labeled_data, (500, 10), SVM_BUILDERS, SMALL_SVM_BASELINES),
    Benchmark("SVM", generate_labeled_data, (10_000, 50), SVM_BUILDERS, DENSE_SVM_BASELINES),
    Benchmark("SVM", generate_labeled_data, (200_000, 50), SVM_BUILDERS, DENSE_SVM_BASELINES),
    Benchmark("SVM", generate_labeled_data, (5000, 800), SVM_BUILDERS, DENSE_SVM_BASELINES),
    Benchmark("SVM, sparse categories", generate_categorical_data, (30_000, 120), SVM_BUILDERS, SPARSE_SVM_BASELINES),
    Benchmark("SVM, sparse text", generate_text_data, (20_000, 50_000), SVM_BUILDERS, SPARSE_SVM_BASELINES),
    Benchmark("SVM, RBF kernel", generate_rbf_data, (10_000, 20), ("svm_dual",), RBF_BASELINES),
    Benchmark("`CertifiedSVC`, 100 classes", partial(generate_blobs, class_count=100), (1000, 10), (), RBF_BASELINES),
    Benchmark("`CertifiedSVC`", partial(generate_blobs, class_count=2), (100_000, 3), (), RBF_BASELINES),
    Benchmark("Classifier", generate_classifier_data, (10_000, 50), CLASSIFIER_BUILDERS, CLASSIFIER_BASELINES),
    Benchmark("Classifier, 6 bits", generate_six_bit_data, (10_000, 50), CLASSIFIER_BUILDERS, CLASSIFIER_BASELINES),
    Benchmark(
        "Dual-norm", generate_regression_data, (100, 1_000_000), DUAL_NORM_BUILDERS, GRAM_PRODUCT, is_lower_bound=True
    ),
    Benchmark("Dual-norm", generate_regression_data, (100, 10_000), DUAL_NORM_BUILDERS, DUAL_NORM_BASELINES),
    Benchmark("Dual-norm", generate_regression_data, (10_000, 50), DUAL_NORM_BUILDERS, DUAL_NORM_BASELINES),
    Benchmark("Ball", generate_balls, (20_000, 10), BALL_BUILDERS, BALL_BASELINES),
    Benchmark("Ball", generate_balls, (1_000_000, 10), BALL_BUILDERS, MATRIX_VECTOR_PRODUCT, is_lower_bound=True),
    Benchmark("Ball", generate_balls, (100_000, 100), BALL_BUILDERS, MATRIX_VECTOR_PRODUCT, is_lower_bound=True),
    Benchmark("DRO", generate_scores, (10_000, 100), DRO_BUILDERS, DRO_BASELINES),
]
HEADER = [
    "Problem",
    "cvxcases time, primal / dual",
    "cvxcases memory (MB)",
    "Fastest baseline",
    "Baseline's relative error",
    "Speed-up over the fastest baseline",
]


def run_benchmark(benchmark: Benchmark, is_smoke_test: bool) -> list[str]:
    """Return the cells of the table row for `benchmark`. The speed-up is that of the slower formulation."""
    shape = tuple(min(length, 60) for length in benchmark.shape) if is_smoke_test else benchmark.shape
    repeat_seconds = SINGLE_RUN_SECONDS if is_smoke_test else 0.4
    make_data = partial(benchmark.generate_data, *shape)
    if benchmark.builder_names:
        functions = [partial(workloads.solve_and_certify, builder_name) for builder_name in benchmark.builder_names]
    else:
        functions = [workloads.fit_certified_svc]
    measurements = [
        measure_in_subprocess(make_data, function, CVXCASES_TIMEOUT_SECONDS, repeat_seconds) for function in functions
    ]
    baseline_name, baseline = find_fastest_baseline(
        make_data, benchmark.baselines, BASELINE_TIMEOUT_SECONDS, repeat_seconds
    )
    max_seconds = max(measurement.seconds for measurement in measurements)
    speedup = min(baseline.seconds, BASELINE_TIMEOUT_SECONDS) / min(max_seconds, CVXCASES_TIMEOUT_SECONDS)
    return [
        f"{benchmark.name}, {shape[0]:,} x {shape[1]:,}",
        " / ".join(map(format_duration, measurements)),
        f"{max(measurement.megabytes for measurement in measurements):.0f}",
        f"{baseline_name}: {format_duration(baseline)}",
        format_relative_error(baseline, measurements[0].objective_value),
        f"{1 / speedup:.3g}x slowdown" if benchmark.is_lower_bound else format_speedup(speedup, baseline),
    ]


def benchmark_against_baselines(is_smoke_test: bool, name_filter: str = "") -> str:
    """Return a Markdown table with a row for each of `BENCHMARKS` whose name contains `name_filter`."""
    rows = [run_benchmark(benchmark, is_smoke_test) for benchmark in BENCHMARKS if name_filter in benchmark.name]
    return format_markdown_table(HEADER, rows)


if __name__ == "__main__":
    arguments = parse_arguments()
    workloads.load_compiled_functions()
    print(benchmark_against_baselines(arguments.is_smoke_test, " ".join(arguments.positional)))
