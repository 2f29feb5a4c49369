"""Run every benchmark, and write benchmarks.md and pictures/benchmarks.png to OUTPUT_DIRECTORY.

python examples/benchmarks/report.py OUTPUT_DIRECTORY [--quick] [--data DIRECTORY]
"""

import os
import platform
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import baselines
import calls
import classifiers
import models
import prices
import scaling
import solvers
import workloads
from harness import parse_arguments
from threadpoolctl import threadpool_info

PACKAGES = ["cvxpy", "numpy", "scipy", "clarabel", "scs", "osqp", "highspy", "piqp", "scikit-learn", "rehline", "numba"]

PAGE_TEMPLATE = """# Benchmarks

`make bench DATA=directory` generates this page in about 15 minutes. Each benchmark script in `examples/benchmarks/` can
also be run separately.

Hardware: {hardware}. Software: {software}.

- A **time** is the minimum over several runs, or a single run if it takes seconds. It covers everything from the input
  arrays to the solution, except imports and Numba's one-time compilation. Except in the last three sections, each
  measurement runs in a separate process.
- The times of cvxcases include the certificate and, for the builders, constructing the model. The times of the
  **baselines**, the other solvers and estimators, include no verification.
- A **speed-up** is the baseline's time divided by the time of cvxcases: above 1x, cvxcases is faster. A `>` marks a
  baseline that timed out, so that the figure is a lower bound. Means are geometric.
- **Memory** is the increase in the peak memory of the process, excluding the input data.

## `solve` on your own models

The models are defined in `models.py`. Five use scikit-learn's digits, diabetes and wine data, and the others use seeded
random data. Timing starts from a constructed `cvxpy.Problem`, so it includes canonicalization.

The ratios are speed-ups of `solve` over CVXPY's default solver and over the fastest baseline. The baselines are CVXPY's
default and {baseline_solvers}. A baseline counts only if its objective value is within a relative
1e-4 of the certified value.

{model_tables}

## CertifiedSVC on real data

The data sets are those bundled with scikit-learn and the files in `DATA`: LIBSVM (`.libsvm`, `.svm`, `.svmlight`) or
CSV with the label in the last column, optionally gzipped. Features are standardized, except in binary data and in
sparse data with many columns.

The ratios are speed-ups of `CertifiedSVC` over the fastest baseline. The baselines are `SVC`, scikit-learn-intelex's
`SVC` if it is installed, and for the linear kernel `LinearSVC(loss="hinge")`, all at their default tolerances.
`LinearSVC` penalizes the intercept, uses one-vs-rest for multiclass data, and stops after 1,000 iterations whether or
not it has converged.

A fit that times out or is not certified counts as {fit_timeout:g} s. The prediction benchmarks train on up to
{prediction_sample_count:,} samples and predict the same samples.

{classifier_tables}

## Every case against its fastest peer

This section and the following ones use seeded synthetic data; the generators for the cases are in `workloads.py`.

The last column is the speed-up of cvxcases over the fastest baseline, for the slower of the primal and dual
formulations. In the rows marked "slowdown", the baseline is a single NumPy product, which is a lower bound on the time
of any solver, and the figure is the inverse ratio: the time of cvxcases divided by the time of that product.

The relative error is that of the baseline's objective value against the certified value. `LinearSVC` and ReHLine
penalize the intercept, so they solve a slightly different problem. The baseline that uses SciPy's `find_root` is tuned:
it shifts the scores once, computes the softmax inline, and uses the same tolerance as cvxcases.

{baseline_table}

## Every solver on every case

Each cell has the time, the memory and the relative error of the objective value. The minimum time at each size is bold.
The general-purpose solvers solve the builders' models with default settings. A solver that exceeds {solver_timeout:g} s
is terminated and is not run at larger sizes. The general SOCP has no structured method, so its default is `solve`, as
for any other model.

![Time against size for each case and solver](pictures/benchmarks.png)

{solver_tables}

## Size and contention

The ratios are slowdowns relative to the base time, so lower is better. The first is for ten times the data, and the
second for the same data with one busy-loop process running for each core.

{scaling_table}

## The duality tools

The ratios in both tables are costs, not speed-ups: the time of the call divided by the time of one solve, so lower is
better.

The first table uses five models from `models.py` at 40% of their size. The Clarabel time includes constructing the
model and CVXPY's compilation. After any solver, `certify` canonicalizes and solves the problem again, to get its own
bounds.

{certify_table}

{repeated_call_table}

## Prices

This table times a full [`sensitivity` report](prices.md), with every field of every item, on two linear programs. The
ratio is a cost, not a speed-up: the report time divided by the solve time, so lower is better. The solve time is that
of `cvxcases.solve` on a newly constructed problem, the minimum of three runs.

The entries are those of the constraints, the variable bounds and, in `packing`, a cost Parameter. An entry is at a kink
if its slopes `up` and `down` differ. Measured with `python examples/benchmarks/prices.py` on one thread ({processor}).

{sensitivity_table}

## Other calls

{classifier_call_table}

{miscellaneous_call_table}
"""


def get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if "model name" in line:
                return line.split(": ")[1]
    return platform.machine()


def describe_hardware() -> str:
    """Return the processor, the core count, the memory and the BLAS library."""
    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    description = f"{get_processor_name()}, {os.cpu_count()} cores, {memory_gib:.0f} GiB"
    for thread_pool in threadpool_info():
        if thread_pool["user_api"] == "blas":
            return f"{description}, {thread_pool['internal_api']} with {thread_pool.get('architecture')} kernels"
    return description


def describe_software() -> str:
    """Return the versions of Python and of the benchmarked packages."""
    packages = [*PACKAGES, "scikit-learn-intelex"] if find_spec("sklearnex") else PACKAGES
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)])


def write_report(output_directory: Path, data_directory: Path | None, is_smoke_test: bool) -> None:
    (output_directory / "pictures").mkdir(parents=True, exist_ok=True)
    workloads.load_compiled_functions()

    print("Benchmarking solve on general models", flush=True)
    model_tables = models.benchmark_models(is_smoke_test, categories=[])
    print("Benchmarking CertifiedSVC on real data", flush=True)
    classifier_tables = classifiers.benchmark_classifiers(data_directory, is_smoke_test, task_names=[])
    print("Benchmarking each case against its fastest baseline", flush=True)
    baseline_table = baselines.benchmark_against_baselines(is_smoke_test)

    results_by_case = []
    for case in solvers.CASES:
        print(f"Benchmarking every solver on {case.name}", flush=True)
        results_by_case.append((case, solvers.benchmark_case(case, is_smoke_test)))
    solvers.plot_results(results_by_case, output_directory / "pictures" / "benchmarks.png")

    print("Benchmarking scaling, the duality tools and the other calls", flush=True)
    page = PAGE_TEMPLATE.format(
        hardware=describe_hardware(),
        processor=get_processor_name(),
        software=describe_software(),
        baseline_solvers=", ".join(models.BASELINE_SOLVERS),
        model_tables=model_tables,
        fit_timeout=classifiers.TIMEOUT_SECONDS,
        prediction_sample_count=classifiers.MAX_PREDICTION_SAMPLE_COUNT,
        classifier_tables=classifier_tables,
        baseline_table=baseline_table,
        solver_timeout=solvers.TIMEOUT_SECONDS,
        solver_tables="\n\n".join(solvers.format_case_table(case, results) for case, results in results_by_case),
        scaling_table=scaling.benchmark_scaling(is_smoke_test),
        certify_table=calls.benchmark_certify(is_smoke_test),
        repeated_call_table=calls.benchmark_recertification_and_conflicts(is_smoke_test),
        classifier_call_table=calls.benchmark_classifier_calls(is_smoke_test),
        miscellaneous_call_table=calls.benchmark_miscellaneous_calls(is_smoke_test),
        sensitivity_table=prices.benchmark_sensitivity(is_smoke_test),
    )
    page_path = output_directory / "benchmarks.md"
    page_path.write_text(page)
    print(f"Wrote {page_path}")


if __name__ == "__main__":
    arguments = parse_arguments()
    write_report(Path(*arguments.positional), arguments.data_directory, arguments.is_smoke_test)
