"""Lazy Numba compilation for loops that NumPy cannot vectorize. Numba is imported at the first call of such a loop."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

from cvxcases._utils.threads import cached_property

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_import_lock = threading.RLock()
_compiler_locks: list[Any] = []  # empty until Numba is imported, and then its global compiler lock


class jit(Generic[Arguments, Result]):
    """A decorator that compiles a function with Numba at its first call.

    The compiled function releases the GIL, divides by zero as NumPy does, and may call other `jit` functions of its
    module. Sums may be reassociated and fused with products, so that they vectorize. Infinity and NaN keep their IEEE
    semantics.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._function = function
        update_wrapper(self, function)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._dispatcher(*args, **kwargs)

    @cached_property
    def _dispatcher(self) -> Any:
        numba = _import_numba()
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
        try:
            dispatcher = numba.njit(cache=True, **options)(self._function)
        except RuntimeError:  # neither the package directory nor the user's cache directory is writable
            dispatcher = numba.njit(**options)(self._function)
        if hasattr(dispatcher, "_cache"):  # with NUMBA_DISABLE_JIT, it is the Python function
            dispatcher._cache = FaultTolerantCache(dispatcher._cache)
        return dispatcher

    @property
    def _numba_type_(self) -> Any:
        """The type that Numba infers for this object when another compiled function calls it."""
        return self._dispatcher._numba_type_


class FaultTolerantCache:
    """A wrapper for Numba's disk cache of one function. A read or write error causes a recompilation, not a failure."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: Any) -> Any:
        """Return the cached compilation result, or None, after which Numba compiles the function."""
        try:
            compiled = self._cache.load_overload(*arguments)
            if compiled is not None:
                return compiled
        except Exception:  # unpickling a corrupt file can raise any exception
            self._clear_index()
        _print_compilation_notice()
        return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            self._cache.save_overload(*arguments)
        except Exception:  # the index is written first, and must not refer to a stale data file
            self._clear_index()

    def _clear_index(self) -> None:
        with suppress(OSError):
            self._cache.flush()


@cache
def _print_compilation_notice() -> None:
    """Print the notice once per process, if stderr is a terminal. It overwrites the progress line."""
    with suppress(AttributeError, OSError, ValueError):  # stderr may be missing or closed
        if sys.stderr.isatty():
            print("\rcvxcases: compiling for first use, which takes some seconds".ljust(80), file=sys.stderr)


def _import_numba() -> Any:
    if not _compiler_locks:
        with _import_lock:
            from numba.core.compiler_lock import global_compiler_lock

            _compiler_locks[:] = [global_compiler_lock]
    import numba

    return numba


def _acquire_locks_before_fork() -> None:
    """Wait until no other thread imports Numba or compiles. The child would inherit its locks, but not the thread."""
    _import_lock.acquire()
    for lock in _compiler_locks:
        lock.acquire()


def _release_locks_after_fork() -> None:
    for lock in _compiler_locks:
        lock.release()
    _import_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks_before_fork,
        after_in_parent=_release_locks_after_fork,
        after_in_child=_release_locks_after_fork,
    )
