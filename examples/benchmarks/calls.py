"""Benchmark the duality tools relative to a solve, and the other public functions.

python examples/benchmarks/calls.py [--quick]
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cvxpy as cp
import models
import numpy as np
import scipy.sparse as sp
from harness import Measurement, format_duration, format_markdown_table
from numpy.random import Generator, default_rng
from workloads import generate_labeled_data

import cvxcases as cc
from cvxcases.estimators import CertifiedSVC, LowPrecisionClassifier

CERTIFY_MODELS = [
    models.build_index_tracking,
    models.build_grid_flow,
    models.build_isotonic_regression,
    models.build_poisson_regression,
    models.build_lovasz_number,
]
CERTIFY_HEADER = [
    "Model",
    "Clarabel time",
    "`certify` time after Clarabel / Clarabel time",
    "`certify` time after SCS / Clarabel time",
]
REPEATED_CALL_HEADER = ["Call", "Solve time", "Call time", "Call time / solve time"]

CallTiming = tuple[str, Measurement, Measurement]  # a call's description, the time of one solve, and the call's time


def measure_in_process(function: Callable[[], Any], repeat_count: int = 3) -> Measurement:
    """Return the minimum time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return Measurement(min(durations))


def measure_clarabel(build_problem: Callable[[], cp.Problem]) -> Measurement:
    """Time building a problem and solving it with Clarabel."""
    return measure_in_process(lambda: build_problem().solve(solver="CLARABEL"))


def measure_certify(build_problem: Callable[[], cp.Problem], solver: str, **solver_options: float) -> Measurement:
    """Time the first `certify` of a problem that `solver` has solved. A second call would use cached results."""
    problems = [build_problem() for _ in range(3)]
    for problem in problems:
        problem.solve(solver=solver, **solver_options)
    return measure_in_process(lambda: cc.certify(problems.pop()))


def benchmark_certify(is_smoke_test: bool) -> str:
    """Return a Markdown table of the time of `certify` after Clarabel and after SCS, relative to a Clarabel solve."""
    size = 12 if is_smoke_test else 40

    def build_seeded_problem(build_model: models.ModelBuilder) -> cp.Problem:
        return build_model(default_rng(0), size)

    rows = []
    for build_model in CERTIFY_MODELS:
        build_problem = partial(build_seeded_problem, build_model)
        clarabel = measure_clarabel(build_problem)
        after_clarabel = measure_certify(build_problem, "CLARABEL")
        after_scs = measure_certify(build_problem, "SCS", max_iters=500)
        rows.append(
            [
                models.format_model_name(build_model),
                format_duration(clarabel),
                f"{after_clarabel.seconds / clarabel.seconds:.2f}x",
                f"{after_scs.seconds / clarabel.seconds:.2f}x",
            ]
        )
    return format_markdown_table(CERTIFY_HEADER, rows)


def measure_recertification(rng: Generator, step_count: int) -> list[CallTiming]:
    """Time `certify` after each change of a Parameter, on an optimal control model with scalar constraints."""
    state, force = cp.Variable((step_count + 1, 2)), cp.Variable(step_count)
    initial_state = cp.Parameter(2, value=[1.0, 0.0])
    constraints = [state[0] == initial_state]
    for step in range(step_count):
        constraints += [
            state[step + 1, 0] == state[step, 0] + 0.1 * state[step, 1],
            state[step + 1, 1] == state[step, 1] + 0.1 * force[step],
            force[step] <= 1,
            force[step] >= -1,
        ]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(state) + cp.sum_squares(force)), constraints)

    timings = []
    for solver in ("CLARABEL", "OSQP"):
        solve_measurements, certify_measurements = [], []
        for _ in range(6):
            initial_state.value = rng.uniform(1, 3, 2)
            solve_measurements.append(measure_in_process(partial(problem.solve, solver=solver), repeat_count=1))
            certify_measurements.append(measure_in_process(partial(cc.certify, problem), repeat_count=1))
        description = f"`certify` after a Parameter changes, {4 * step_count:,} scalar constraints, {solver}"
        # The first iteration is excluded, because it includes the compilation.
        timings.append((description, min(solve_measurements[1:]), min(certify_measurements[1:])))
    return timings


def measure_infeasibility_tools(rng: Generator, row_count: int, variable_count: int) -> list[CallTiming]:
    """Time `conflicts` and `relaxation` on sparse inequalities `A @ x <= b`, of which five are inconsistent."""
    x = cp.Variable(variable_count)
    A = sp.random_array(
        (row_count, variable_count), density=3 / variable_count, rng=rng, data_sampler=rng.standard_normal, format="lil"
    )
    b = np.ones(row_count)
    # The cycle x[0] < x[1] < ... < x[4] < x[0] is infeasible.
    conflict_rows = rng.choice(row_count, 5, replace=False)
    unit_rows = np.eye(5, variable_count)
    A[conflict_rows] = unit_rows - unit_rows[[1, 2, 3, 4, 0]]
    b[conflict_rows] = -0.001
    A = sp.csr_array(A)

    def build_problem() -> cp.Problem:
        return cp.Problem(cp.Minimize(0), [A @ x <= b])

    clarabel = measure_clarabel(build_problem)
    timings = []
    for tool in (cc.conflicts, cc.relaxation):
        measurement = measure_in_process(lambda tool=tool: tool(build_problem()), repeat_count=1)
        timings.append((f"`{tool.__name__}`, five of {row_count:,} rows in conflict, CLARABEL", clarabel, measurement))
    return timings


def benchmark_recertification_and_conflicts(is_smoke_test: bool) -> str:
    """Return a Markdown table of the times of repeated `certify`, `conflicts` and `relaxation`, relative to a solve."""
    rng = default_rng(0)
    size = 25 if is_smoke_test else 250
    timings = measure_recertification(rng, step_count=size)
    timings += measure_infeasibility_tools(rng, row_count=40 * size, variable_count=8 * size)
    rows = [
        [description, format_duration(solve), format_duration(call), f"{call.seconds / solve.seconds:.1f}x"]
        for description, solve, call in timings
    ]
    return format_markdown_table(REPEATED_CALL_HEADER, rows)


def measure_classifier_calls(sample_count: int, feature_count: int) -> dict[str, Measurement]:
    data = generate_labeled_data(sample_count, feature_count)
    problem = cc.svm_dual(**data)
    problem.solve()
    result = problem.result
    functions = {
        "`svm_dual(X, y)`": partial(cc.svm_dual, **data),
        "`result`": lambda: problem.result,
        "`predict`": partial(result.predict, data["X"]),
        "`duals`": partial(cc.duals, problem),
        '`CertifiedSVC(kernel="linear").fit`': partial(CertifiedSVC(kernel="linear").fit, **data),
        "`LowPrecisionClassifier().fit`": partial(LowPrecisionClassifier().fit, **data),
    }
    return {name: measure_in_process(function) for name, function in functions.items()}


def benchmark_classifier_calls(is_smoke_test: bool) -> str:
    """Return a Markdown table of the times of the SVM and estimator calls, with a column for each data shape."""
    shapes = [(200, 10)] if is_smoke_test else [(200, 10), (100_000, 40)]
    columns = [measure_classifier_calls(*shape) for shape in shapes]
    header = ["Call", *(f"{sample_count:,} x {feature_count}" for sample_count, feature_count in shapes)]
    rows = [[name, *(format_duration(column[name]) for column in columns)] for name in columns[0]]
    return format_markdown_table(header, rows)


def measure_import(module_name: str, repeat_count: int) -> Measurement:
    """Time a new interpreter that imports `module_name`."""
    command = [sys.executable, "-c", f"import {module_name}"]
    return measure_in_process(partial(subprocess.run, command, check=True), repeat_count)


def benchmark_miscellaneous_calls(is_smoke_test: bool) -> str:
    """Return a Markdown table of the times of the imports, `compare` and `robust_classifier_exact`."""
    import_count = 1 if is_smoke_test else 3
    sample_count, feature_count = (30, 6) if is_smoke_test else (200, 16)

    def solve_exact_classifier() -> None:
        cc.robust_classifier_exact(**generate_labeled_data(sample_count, feature_count, epsilon=0.1)).solve()

    svm = cc.svm_dual(**generate_labeled_data(200, 10))
    exact_description = f"`robust_classifier_exact`, {sample_count} x {feature_count}, built and solved"
    measurements = {
        "`import cvxcases`": measure_import("cvxcases", import_count),
        "`import cvxpy` alone": measure_import("cvxpy", import_count),
        "`compare` on a 200 x 10 SVM": measure_in_process(partial(cc.compare, svm), repeat_count=1),
        exact_description: measure_in_process(solve_exact_classifier, repeat_count=1),
    }
    rows = [[description, format_duration(measurement)] for description, measurement in measurements.items()]
    return format_markdown_table(["Call", "Time"], rows)


if __name__ == "__main__":
    for run_benchmark in (
        benchmark_certify,
        benchmark_recertification_and_conflicts,
        benchmark_classifier_calls,
        benchmark_miscellaneous_calls,
    ):
        print(run_benchmark("--quick" in sys.argv), end="\n\n", flush=True)
