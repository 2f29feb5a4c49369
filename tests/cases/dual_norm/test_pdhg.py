"""PDHG, the method for large sparse dual-norm problems, tested on small ones."""

import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx
from table import NORM

import cvxcases as cc
from cvxcases._utils.limits import start_deadline
from cvxcases.cases.dual_norm import model
from cvxcases.cases.dual_norm.pdhg import CHECK_INTERVAL, run_pdhg


def generate_sparse_data(m, n):
    """Return `A` and `y`. `A` has three nonzeros per row on average, so some rows and columns are empty."""
    rng = np.random.default_rng(0)
    return sp.random_array((m, n), density=3 / n, rng=rng, format="csr"), rng.standard_normal(m)


@pytest.fixture
def forced_pdhg(monkeypatch):
    monkeypatch.setattr(model, "SMALL_DIMENSION", 0)


@pytest.mark.parametrize("shape", [(200, 400), (250, 250), (500, 200)])
@pytest.mark.parametrize("builder", NORM)
def test_value_agrees_with_clarabel(forced_pdhg, builder, shape):
    problem = builder(*generate_sparse_data(*shape), 3.0)
    value = problem.solve()
    assert problem.status == "optimal"
    assert problem.solver_stats.solver_name == "CVXCASES"
    assert problem.solver_stats.num_iters % CHECK_INTERVAL == 0
    assert problem.solver_stats.num_iters > 0
    assert problem.solve(solver="CLARABEL") == approx(value, rel=1e-6)


def test_result_is_invariant_under_rescaling():
    A, y = generate_sparse_data(200, 400)
    x, u, iteration_count, has_converged = run_pdhg(A, y, 3.0, 10_000)
    scaled_x, scaled_u, scaled_iteration_count, _ = run_pdhg(2.0**30 * A, y / 2.0**20, 3 * 2.0**30, 10_000)
    assert has_converged
    assert scaled_iteration_count == iteration_count
    assert 2.0**50 * scaled_x == approx(x)
    assert scaled_u == approx(u)


@pytest.mark.parametrize(("shape", "solver"), [((500, 200), "CVXCASES"), ((200, 400), "CLARABEL")])
def test_fallback_runs_at_iteration_limit(forced_pdhg, monkeypatch, shape, solver):
    """The wide matrix has empty rows, so it has no square factor."""
    monkeypatch.setattr(model, "MAX_PDHG_ITERATION_COUNT", 1)
    problem = cc.dual_norm_socp(*generate_sparse_data(*shape), 3.0)
    problem.solve()
    assert problem.status == "optimal"
    assert problem.solver_stats.solver_name == solver


@pytest.mark.parametrize("builder", NORM)
def test_small_mu_gives_minimum_norm_exact_fit(forced_pdhg, builder):
    A, y = generate_sparse_data(150, 400)
    A = sp.hstack([A, sp.eye_array(150)], format="csr")
    problem = builder(A, y, 1e-12)
    problem.solve()
    assert problem.status == "optimal"
    assert problem.result.x == approx(np.linalg.pinv(A.toarray()) @ y, abs=1e-6)


def test_pdhg_stops_at_time_limit():
    with start_deadline(0.0):
        _, _, iteration_count, has_converged = run_pdhg(*generate_sparse_data(200, 400), 3.0, 10_000)
    assert iteration_count == 0
    assert has_converged is False
