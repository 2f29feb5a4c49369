"""BLAS thread limits, thread pools, and fork safety.

BLAS threads synchronize with each other, so they are slow when the cores are oversubscribed. A forked child has only
the thread that called `fork`, so a lock that another thread held is never released in the child.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

MIN_MULTITHREADED_SIZE = 4_000_000  # matrix entries: below this size, BLAS is limited to one thread

Result = TypeVar("Result")

_threadpoolctl_lock = threading.RLock()  # held during every call to threadpoolctl, which has internal locks
_active_limits: dict[ExitStack, int] = {}  # for each limit, the identifier of the thread that set it


class cached_property(functools.cached_property[Result]):
    """`functools.cached_property` without the lock that Python 3.11 shares among all instances of a class."""

    def __get__(self, instance: Any, owner: Any = None) -> Result:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self.attrname, self.func(instance))


def estimate_newton_work(matrix: Any) -> float:
    """Return the size to pass to `limit_blas_threads` for a Newton method on `matrix`.

    The entry count is reduced if either dimension is below 500, because such a matrix gains little from threads.
    """
    return matrix.size * min(min(matrix.shape) / 500, 1.0)


@contextmanager
def limit_blas_threads(entries: float) -> Iterator[None]:
    """Limit BLAS to one thread inside the context, if `entries` is below `MIN_MULTITHREADED_SIZE`.

    The thread count is process-wide in some BLAS libraries and thread-local in others. In both cases, only a caller
    that finds a count above 1 sets the limit, and the same caller removes it. So no caller saves another caller's
    limit and restores it later.
    """
    limit = ExitStack()
    try:
        with _threadpoolctl_lock:
            if entries < MIN_MULTITHREADED_SIZE and _get_blas_thread_count() > 1:
                limit.enter_context(_get_blas_controller().limit(limits=1))
                _active_limits[limit] = threading.get_ident()
        yield
    finally:
        with _threadpoolctl_lock:
            _active_limits.pop(limit, None)
            limit.close()


def map_in_parallel(work: Callable[[slice], Result], blocks: Sequence[slice]) -> list[Result]:
    """Return `[work(block) for block in blocks]`, computed on as many threads as BLAS may currently use.

    The calls must be independent. Each uses one BLAS thread, so they do not synchronize with each other.
    """
    with _threadpoolctl_lock:
        thread_count = min(len(blocks), _get_blas_thread_count())
    with limit_blas_threads(0):
        if thread_count < 2:
            return [work(block) for block in blocks]
        with ThreadPoolExecutor(thread_count) as executor:
            return list(executor.map(limit_blas_threads(0)(work), blocks))  # the limit may be thread-local


class WorkerThread:
    """A thread that starts at the first `run`, and exits with its thread-local state at the end of a `with` block.

    HiGHS starts a scheduler on the thread that first calls it. On the user's thread, that would fix the thread count
    of their own HiGHS solves, and would leave a forked child waiting for workers that it does not have.
    """

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()

    def run(self, function: Callable[[], Result]) -> Result:
        """Call `function` on the worker thread, wait for it, and return its result."""
        if self._executor is None:
            self._executor = ThreadPoolExecutor(1)
        return self._executor.submit(function).result()


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _get_blas_thread_count() -> int:
    """Return the number of threads that NumPy's BLAS may currently use."""
    if _can_control_blas():
        return max(library.num_threads or 1 for library in _get_blas_controller().lib_controllers)
    if _active_limits:  # they have no effect on this BLAS, but still apply to `map_in_parallel`
        return 1
    for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value):
            return int(value)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _can_control_blas() -> bool:
    """Return whether threadpoolctl supports NumPy's BLAS.

    It does not support Apple's Accelerate. If NumPy uses that, any BLAS that threadpoolctl finds belongs to a solver.
    """
    blas_name = np.show_config("dicts").get("Build Dependencies", {}).get("blas", {}).get("name")
    return bool(_get_blas_controller().lib_controllers) and blas_name != "accelerate"


def _reset_limits_in_child() -> None:
    """After a fork, remove the limits that were set by threads that do not exist in the child."""
    try:
        for limit, thread_id in list(_active_limits.items()):
            if thread_id != threading.get_ident():
                del _active_limits[limit]
                limit.close()
    finally:
        _threadpoolctl_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_threadpoolctl_lock.acquire,
        after_in_parent=_threadpoolctl_lock.release,
        after_in_child=_reset_limits_in_child,
    )
