"""Process-wide behavior: BLAS thread limits, fork safety, container memory limits, and platform requirements."""

import multiprocessing
import os
import sys
import threading
import tomllib
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import proclimits
import pytest
from packaging.requirements import Requirement
from threadpoolctl import threadpool_info, threadpool_limits

import cvxcases as cc
from cvxcases._utils import jit, threads
from cvxcases._utils.limits import has_available_memory
from cvxcases._utils.threads import MIN_MULTITHREADED_SIZE, limit_blas_threads, map_in_parallel


def get_blas_thread_counts():
    """Return the thread counts of NumPy's and SciPy's BLAS. A solver may bundle its own single-threaded BLAS."""
    return {pool["num_threads"] for pool in threadpool_info() if pool["prefix"] == "libscipy_openblas"}


def set_blas_thread_count(count):
    """Set `count` from a temporary thread, since threadpoolctl ignores all other threads while that one is alive."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(threadpool_limits, count, "blas")


@pytest.fixture
def two_blas_threads():
    original_count = max(get_blas_thread_counts(), default=1)
    set_blas_thread_count(2)
    if get_blas_thread_counts() != {2}:
        pytest.skip("this BLAS has no process-wide thread limit")
    yield
    set_blas_thread_count(original_count)


def test_blas_threads_are_limited_only_below_size_threshold(two_blas_threads):
    with limit_blas_threads(MIN_MULTITHREADED_SIZE):
        assert get_blas_thread_counts() == {2}
        with pytest.raises(KeyboardInterrupt), limit_blas_threads(1), limit_blas_threads(1):
            assert get_blas_thread_counts() == {1}
            raise KeyboardInterrupt
        assert get_blas_thread_counts() == {2}


@pytest.mark.parametrize("first_to_exit", [0, 1])
def test_overlapping_limits_restore_thread_count(two_blas_threads, first_to_exit):
    with ThreadPoolExecutor(1) as first_executor, ThreadPoolExecutor(1) as second_executor:
        callers = [(thread, limit_blas_threads(1)) for thread in (first_executor, second_executor)]
        for thread, limit in callers:
            thread.submit(limit.__enter__).result()
        for thread, limit in (callers[first_to_exit], callers[1 - first_to_exit]):
            thread.submit(limit.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {2}
        with threadpool_limits(1):  # both threads are still alive, and must not block a new limit
            assert get_blas_thread_counts() == {1}


def test_blocks_run_concurrently_with_one_blas_thread_each(two_blas_threads):
    barrier = threading.Barrier(2, timeout=60)

    def process_block(block):
        barrier.wait()
        return block.start, get_blas_thread_counts()

    assert map_in_parallel(process_block, [slice(0, 1), slice(1, 2)]) == [(0, {1}), (1, {1})]
    assert get_blas_thread_counts() == {2}


@pytest.mark.parametrize("blas_name", ["accelerate", "unknown"])
def test_map_in_parallel_respects_limits_with_unsupported_blas(blas_name, monkeypatch, request):
    """If NumPy uses Accelerate, threadpoolctl may still find the BLAS of a solver."""
    controller = (
        threads._get_blas_controller()
        if blas_name == "accelerate"
        else threads._get_blas_controller().select(user_api="none")
    )
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: controller)
    monkeypatch.setattr(np, "show_config", lambda mode: {"Build Dependencies": {"blas": {"name": blas_name}}})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    threads._can_control_blas.cache_clear()
    request.addfinalizer(threads._can_control_blas.cache_clear)
    blocks, barrier = [slice(0, 1)] * 3, threading.Barrier(3, timeout=60)

    def is_run_on_calling_thread():
        return set(map_in_parallel(lambda _: threading.get_ident(), blocks)) == {threading.get_ident()}

    assert sorted(map_in_parallel(lambda _: barrier.wait(), blocks)) == [0, 1, 2]
    assert all(map_in_parallel(lambda _: is_run_on_calling_thread(), blocks))
    with limit_blas_threads(1):
        assert is_run_on_calling_thread()
    assert not is_run_on_calling_thread()
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "1")
    assert is_run_on_calling_thread()


def test_concurrent_solves_restore_thread_count_and_warning_filters(two_blas_threads):
    def solve_problems(seed):
        X = np.random.default_rng(seed).standard_normal((2000, 4))
        problems = cc.enclosing_ball(X), cc.dro_cross_entropy(X, 0.3), cc.dual_norm_socp(X, X[:, 0] ** 2, 1.0)
        return [problem.solve() for problem in problems]

    expected, filters = solve_problems(0), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        values = [*pool.map(solve_problems, range(16))]
        assert values[0] == pytest.approx(expected)
        assert get_blas_thread_counts() == {2}
        assert warnings.filters == filters


def run_in_forked_child(function):
    """Return whether `function` returns a true value in a forked child process, without deadlock."""
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(0 if function() else 1))
    child.start()
    child.join(timeout=120)
    child.kill()
    return child.exitcode == 0


def compile_and_solve():
    with limit_blas_threads(1):
        doubled = jit._import_numba().njit(lambda x: 2 * x)(2)
        return doubled == 4 and cc.enclosing_ball([[0.0], [2.0]]).solve() == pytest.approx(1)


def get_numba_compiler_lock():
    return jit._import_numba().core.compiler_lock.global_compiler_lock


requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@requires_fork
@pytest.mark.parametrize(
    "get_lock", [lambda: threads._threadpoolctl_lock, lambda: jit._import_lock, get_numba_compiler_lock]
)
def test_fork_is_safe_while_another_thread_holds_a_lock(get_lock):
    lock, is_held, has_forked = get_lock(), threading.Event(), threading.Event()

    def acquire_lock_and_wait():
        with lock:
            is_held.set()
            has_forked.wait(0.5)  # a safe fork waits for the lock, so this call times out

    with ThreadPoolExecutor(1) as thread:
        thread.submit(acquire_lock_and_wait)
        is_held.wait()
        assert run_in_forked_child(compile_and_solve)
        has_forked.set()


@requires_fork
def test_fork_is_safe_during_blas_limit_and_cached_property(two_blas_threads):
    class CachedCall:
        def __init__(self, function):
            self.function = function

        @threads.cached_property
        def value(self):
            with limit_blas_threads(1):
                return self.function()

    barrier = threading.Barrier(2, timeout=200)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: CachedCall(lambda: (barrier.wait(), barrier.wait())).value)
        barrier.wait()
        has_succeeded = run_in_forked_child(
            lambda: CachedCall(get_blas_thread_counts).value == {1} and get_blas_thread_counts() == {2}
        )
        barrier.wait()
    assert has_succeeded


CGROUPS = {
    "v1": ("4:memory:/pod/job", "cgroup cgroup rw,memory", "limit_in_bytes", "usage_in_bytes", 2**63 - 4096),
    "v2": ("0::/pod/job", "cgroup2 cgroup2 rw", "max", "current", "max"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize("limited_level", ["pod", "pod/job"])
@pytest.mark.parametrize("version", CGROUPS)
def test_memory_limit_of_nested_cgroup_is_detected(version, limited_level, tmp_path, monkeypatch, request):
    """A mock cgroup hierarchy, in which 200 MB of 500 MB are in use."""
    membership, mount, limit, usage, unlimited = CGROUPS[version]
    for level in ("", "pod", "pod/job"):
        directory = tmp_path / "groups" / level
        directory.mkdir()
        (directory / f"memory.{limit}").write_text(str(500_000_000 if level == limited_level else unlimited))
        (directory / f"memory.{usage}").write_text("200000000")
        (directory / "memory.stat").write_text("inactive_file 0\ntotal_inactive_file 0\n")
        (directory / "cgroup.controllers").write_text("memory")
    for name, text in {"CGROUP": membership, "MOUNTINFO": f"1 0 0:1 / {tmp_path}/groups rw - {mount}"}.items():
        (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(f"proclimits._cgroup._PROC_SELF_{name}", tmp_path / name)
    proclimits.clear_cache()
    request.addfinalizer(proclimits.clear_cache)
    assert has_available_memory(2.5e8)
    assert not has_available_memory(3.5e8)


PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [*map(Requirement, PROJECT["dependencies"])]
ECOS_WHEELS = [("linux", "x86_64"), ("darwin", "x86_64"), ("win32", "AMD64")]  # of 2.0.14, up to Python 3.12


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
@pytest.mark.parametrize("platform", [*ECOS_WHEELS, ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "ARM64")])
def test_ecos_is_required_only_where_it_has_a_wheel(platform, python):
    machine = {"sys_platform": platform[0], "platform_machine": platform[1], "python_version": python}
    is_required = any(
        requirement.marker.evaluate(machine) for requirement in REQUIREMENTS if requirement.name == "ecos"
    )
    assert is_required == (platform in ECOS_WHEELS and python in ("3.11", "3.12"))


def test_proclimits_is_pinned_to_one_minor_release():
    (versions,) = (requirement.specifier for requirement in REQUIREMENTS if requirement.name == "proclimits")
    assert [*versions.filter(["0.1.0", "0.2.0", "0.2.9", "0.3.0"])] == ["0.2.0", "0.2.9"]
