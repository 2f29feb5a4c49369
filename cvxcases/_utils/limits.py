"""Limits on time and memory. Work that cannot fit is refused at once.

An iterative method calls `has_time_remaining` and `report_progress` once in each iteration.
"""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from cvxcases._utils.log import is_logging_enabled, log_message

PROGRESS_DELAY_SECONDS = 3.0  # work that ends sooner shows nothing
REFRESH_SECONDS = 0.5
BYTES_PER_NONZERO = 300  # the peak while CVXPY compiles a model and Clarabel factors it
MAX_DENSE_ORDER = 6000  # of a dense matrix that a structured method factors at every step, when the data is sparse
SMALL_BYTES = 1e8  # assumed to be available, since the query costs a millisecond


@dataclass
class Deadline:
    """When the running call must return, and the state of its progress line. Times are from `time.perf_counter`."""

    end_time: float
    verbose: bool = False
    start_time: float = field(default_factory=time.perf_counter)
    last_report_time: float | None = None

    def show_progress(self, message: str) -> None:
        now = time.perf_counter()
        if self.last_report_time is None:
            is_due = now > self.start_time + PROGRESS_DELAY_SECONDS
        else:
            is_due = now > self.last_report_time + REFRESH_SECONDS
        if not is_due:
            return
        line = f"cvxcases, {now - self.start_time:.0f} s: {message}"
        if self.verbose:
            self.last_report_time = now
            log_message(line, verbose=True)
        elif sys.stderr is not None and sys.stderr.isatty():
            self.last_report_time = now
            print(f"\r{line:79.79}", end="", file=sys.stderr, flush=True)

    def clear_progress(self) -> None:
        if self.last_report_time is not None and not self.verbose:
            print(f"\r{'':79}\r", end="", file=sys.stderr, flush=True)


_current_deadline: ContextVar[Deadline | None] = ContextVar("cvxcases deadline", default=None)


@contextmanager
def start_deadline(time_limit: float | None = None, verbose: bool = False) -> Iterator[None]:
    """Start a deadline of `time_limit` seconds. Inside another one, the earlier of the two applies.

    Progress is one line on a terminal, which is erased at the end. With `verbose` it is logged instead.
    """
    end_time = math.inf if time_limit is None else time.perf_counter() + time_limit
    deadline = _current_deadline.get() or Deadline(math.inf, verbose)
    outer_end_time, token = deadline.end_time, _current_deadline.set(deadline)
    deadline.end_time = min(end_time, outer_end_time)
    try:
        yield
    finally:
        deadline.end_time = outer_end_time
        _current_deadline.reset(token)
        if _current_deadline.get() is None:
            deadline.clear_progress()


@contextmanager
def suspend_deadline() -> Iterator[None]:
    """Suspend the deadline and the progress line, for work whose result must not depend on the remaining time."""
    token = _current_deadline.set(None)
    try:
        yield
    finally:
        _current_deadline.reset(token)


def has_time_remaining() -> bool:
    """Return whether the deadline is still ahead. If it is not, the caller returns its best result so far."""
    deadline = _current_deadline.get()
    return deadline is None or time.perf_counter() < deadline.end_time


def get_remaining_seconds() -> float:
    deadline = _current_deadline.get()
    return math.inf if deadline is None else max(deadline.end_time - time.perf_counter(), 0.0)


def report_progress(message: str) -> None:
    """Show `message` on the progress line, once the call has run for `PROGRESS_DELAY_SECONDS`."""
    deadline = _current_deadline.get()
    if deadline is not None:
        deadline.show_progress(message)


def is_verbose() -> bool:
    """Return whether the running call was given `verbose=True`."""
    deadline = _current_deadline.get()
    return deadline is not None and deadline.verbose


class IterationTable:
    """The log of an iterative method, with a row for each iteration. It is silent unless logging is enabled."""

    def __init__(self, title: str, *column_names: str) -> None:
        self._title, self._column_names = title, column_names
        self._verbose = is_verbose()
        self.is_enabled = is_logging_enabled(self._verbose)
        self._has_header = False

    def add_row(self, iteration: int, *values: float) -> None:
        """Log one iteration, and show it on the progress line."""
        if not self._verbose:
            report_progress(f"{self._title}, iteration {iteration}")
        if not self.is_enabled:
            return
        if not self._has_header:
            self._has_header = True
            header = "".join(f"{name:>17}" for name in self._column_names)
            log_message(f"{self._title}\n{'iteration':>9}{header}", self._verbose)
        log_message(f"{iteration:>9}" + "".join(f"{value:>17.6g}" for value in values), self._verbose)


class TooLargeError(MemoryError, ValueError):
    """The computation would need more memory than is available, or exceeds a documented size limit.

    It is both a ``MemoryError`` and a ``ValueError``, and is raised before the computation starts.
    """


def has_available_memory(size: float) -> bool:
    """Return whether the process can allocate `size` more bytes."""
    if size < SMALL_BYTES:
        return True
    import proclimits

    # An allocation beyond a container's limit succeeds until its pages are written.
    if (budget := proclimits.get_memory_budget()) and size > budget.available:
        return False
    try:
        np.empty(int(size), np.uint8)  # reserves addresses and writes nothing
    except MemoryError:
        return False
    return True


def require_memory(size: float, work: str, alternative: str) -> None:
    """Raise `TooLargeError` unless `size` bytes are available. The message names `work` and advises `alternative`."""
    if not has_available_memory(size):
        import proclimits

        budget = proclimits.get_memory_budget()
        available = f"only {budget.available / 1e9:.1f} GB is" if budget and budget.available < size else "that is not"
        raise TooLargeError(
            f"{work} requires about {size / 1e9:.1f} GB of memory, and {available} available. {alternative}"
        )
