"""Clarabel neither aborts the process nor discards the exception of a signal handler."""

import signal
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MODELS, minimize
from pytest import approx

from cvxcases import TooLargeError, solve
from cvxcases._utils import limits
from cvxcases.solvers import clarabel_adapter

MEMORY_LIMIT_SCRIPT = """
import resource, cvxpy as cp, numpy as np, cvxcases
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
X = cp.Variable((200, 200), PSD=True)
problem = cp.Problem(cp.Minimize(cp.trace(X) + cp.sum(X)), [cp.diag(X) == 1])
problem.solve(solver="SCS", max_iters=50)
certificate = cvxcases.certify(problem, time_limit=100)
print(certificate.lower, certificate.upper)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_large_semidefinite_program_is_bounded_under_a_memory_limit():
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", MEMORY_LIMIT_SCRIPT], text=True)
    lower, upper = map(float, output.split())
    assert lower <= 200 <= upper  # the trace is 200, and the sum of all entries can be 0
    assert upper - lower < 1e-2


def build_tridiagonal_problem(n):
    d, T = cp.Variable(n), np.eye(n, k=1) + np.eye(n, k=-1)
    return minimize(cp.sum(d), cp.diag(d) + T >> 0, d <= 1e20)


@pytest.mark.parametrize("n", [6, 30])
def test_sparse_cone_with_an_effectively_infinite_bound_is_solved(n):
    problem = build_tridiagonal_problem(n)
    assert solve(problem).ok
    assert problem.value == approx(2 * (n - 1))


def test_too_large_problem_is_rejected_before_clarabel_is_called(monkeypatch):
    monkeypatch.setattr(limits, "has_available_memory", lambda size: size < 1e3)
    monkeypatch.setattr(clarabel_adapter.clarabel, "DefaultSolver", None)
    problem = MODELS["psd"]()
    with pytest.raises(TooLargeError, match="Clarabel"):
        solve(problem)
    assert problem.status is None


@pytest.mark.parametrize("error_type", [TimeoutError, SystemExit, KeyboardInterrupt])
def test_signal_handler_exception_reaches_the_caller(error_type, monkeypatch):
    def raise_error(*_):
        raise error_type

    def send_sigint():
        signal.raise_signal(signal.SIGINT)
        return True

    problem = MODELS["lasso"]()
    previous_handler = signal.signal(signal.SIGINT, raise_error)
    try:
        with monkeypatch.context() as patch, pytest.raises(error_type):
            patch.setattr(clarabel_adapter, "has_time_remaining", send_sigint)
            solve(problem, time_limit=600)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert problem.status is None
    assert solve(problem).ok
