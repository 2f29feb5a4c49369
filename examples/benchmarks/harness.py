"""Timing and formatting for the benchmarks. Each measurement runs in a child process, to isolate its peak memory."""

import argparse
import math
import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

FORK_CONTEXT = multiprocessing.get_context("fork")  # child processes inherit the imported modules
SINGLE_RUN_SECONDS = 1e-9  # a value of `repeat_seconds` that ends the measurement after one run


class Measurement(NamedTuple):
    """The result of timing one function.

    Attributes
    ----------
    seconds : float
        The minimum time over the runs.
    megabytes : float
        The increase in peak memory during the first run, excluding the input data.
    objective_value : float or None
        The objective value that the function returned, if any.
    failure : str
        The reason that there is no time, such as "> 12 s" for a timeout. Empty on success.
    """

    seconds: float = math.inf
    megabytes: float = math.nan
    objective_value: float | None = None
    failure: str = ""

    @classmethod
    def from_timeout(cls, timeout: float) -> "Measurement":
        return cls(failure=f"> {timeout:g} s")

    @property
    def is_timeout(self) -> bool:
        return self.failure.startswith(">")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line that the benchmark scripts share. Each script's docstring defines `positional`."""
    parser = argparse.ArgumentParser(usage=sys.modules["__main__"].__doc__)
    parser.add_argument(
        "--quick", dest="is_smoke_test", action="store_true", help="run a smoke test on very small inputs"
    )
    parser.add_argument(
        "--data", dest="data_directory", type=Path, help="a directory of .libsvm and .csv files, optionally gzipped"
    )
    parser.add_argument("positional", nargs="*")
    return parser.parse_intermixed_args()


def measure_in_subprocess(
    make_data: Callable[[], Any], function: Callable[[Any], Any], timeout: float, repeat_seconds: float = 0.6
) -> Measurement:
    """Time `function(make_data())` in a child process, excluding the time of `make_data`.

    The call is repeated for `repeat_seconds`, and the minimum time is kept. A slow call is repeated until it has run
    three times or for `6 * repeat_seconds`. The process is killed if the first call exceeds `timeout` seconds.
    """
    parent_connection, child_connection = FORK_CONTEXT.Pipe()
    process = FORK_CONTEXT.Process(target=_run_child, args=(make_data, function, repeat_seconds, child_connection))
    process.start()
    child_connection.close()
    try:
        parent_connection.recv()  # the data is ready, so the timeout starts here
        if not parent_connection.poll(timeout):
            return Measurement.from_timeout(timeout)
        first_run_failure = parent_connection.recv()
        return parent_connection.recv() if first_run_failure is None else first_run_failure
    except EOFError:
        return Measurement(failure="crashed")
    finally:
        process.kill()
        process.join()


def make_data_and_warm_up_blas(make_data: Callable[[], Any]) -> Any:
    """Return `make_data()`, after restarting the BLAS threads and waiting for them to become idle.

    After a fork, the first change of OpenBLAS's thread limit restarts its threads, which then busy-wait for 0.1 s.
    In a user's process that has already happened, so it is excluded from the measurement.
    """
    with threadpool_limits(1, "blas"):
        data = make_data()
    time.sleep(0.15)
    return data


def find_fastest_baseline(
    make_data: Callable[[], Any], baselines: dict[str, Callable[[Any], Any]], timeout: float, repeat_seconds: float
) -> tuple[str, Measurement]:
    """Return the name and the measurement of the fastest of `baselines`.

    Once a baseline has finished, the timeout of the remaining ones is reduced to 1.5 times its time plus 0.3 s.
    If none finishes, a timeout is preferred to an error.
    """
    measurements = {}
    for name, baseline in baselines.items():
        measurements[name] = measure_in_subprocess(make_data, baseline, timeout, repeat_seconds)
        timeout = min(timeout, round(0.3 + 1.5 * measurements[name].seconds, 1))
    return min(measurements.items(), key=lambda item: (item[1].seconds, not item[1].is_timeout))


def _run_child(
    make_data: Callable[[], Any], function: Callable[[Any], Any], repeat_seconds: float, connection: Connection
) -> None:
    """Send None when the data is ready, None after the first successful run, and finally the `Measurement`."""
    warnings.simplefilter("ignore")
    data = make_data()
    durations = []
    initial_megabytes = _get_peak_megabytes()
    connection.send(None)
    try:
        while sum(durations) < repeat_seconds or (len(durations) < 3 and sum(durations) < 6 * repeat_seconds):
            start_time = time.perf_counter()
            result = function(data)
            durations.append(time.perf_counter() - start_time)
            if len(durations) == 1:
                megabytes = _get_peak_megabytes() - initial_megabytes
                connection.send(None)
        objective_value = result() if callable(result) else result
        connection.send(Measurement(min(durations), megabytes, objective_value))
    except Exception as error:
        connection.send(Measurement(failure="out of memory" if isinstance(error, MemoryError) else "failed"))


def _get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def format_duration(measurement: Measurement) -> str:
    """Return the time to three significant digits, or the reason that there is none."""
    if measurement.failure:
        return measurement.failure
    if measurement.seconds < 0.9995:
        return f"{measurement.seconds * 1e3:.3g} ms"
    return f"{measurement.seconds:.3g} s"


def format_speedup(speedup: float, baseline: Measurement) -> str:
    """Return `speedup` as text, marked as a lower bound if `baseline` did not finish."""
    prefix = "> " if baseline.failure else ""
    return f"{prefix}{speedup:.3g}x"


def format_relative_error(measurement: Measurement, optimal_value: float | None) -> str:
    """Return the relative error of the objective value against `optimal_value`, or "" if it is undefined."""
    if measurement.objective_value is None or not optimal_value:
        return ""
    if measurement.objective_value == optimal_value:
        return "0"
    return f"{abs(measurement.objective_value - optimal_value) / abs(optimal_value):.0e}"


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    separator = ["---"] * len(header)
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, separator, *rows])
