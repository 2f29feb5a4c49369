"""Each solver is selected by problem structure, agrees with a reference, and falls back to Clarabel on failure."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import minimize
from pytest import approx

from cvxcases import certify, socp_dual, solve
from cvxcases.core.iterate import Iterate
from cvxcases.solving import fallback_solver
from cvxcases.solving.record import get_problem_solver
from cvxcases.solving.strategies import ScsStrategy, StrategyResult


def build_median_regression(rng):
    X = rng.standard_normal((900, 30))
    return minimize(cp.norm1(X @ cp.Variable(30) - rng.standard_normal(900)))


def build_wide_lasso(rng):
    X, w = rng.standard_normal((70, 300)), cp.Variable(300)
    return minimize(cp.sum_squares(X @ w - rng.standard_normal(70)) + 9 * cp.norm1(w))


def build_square_root_lasso(rng):
    X, w = rng.standard_normal((400, 60)), cp.Variable(60)
    return minimize(cp.norm(X @ w - X[:, 0] - rng.standard_normal(400)) + cp.norm1(w))


def build_dense_portfolio(rng):
    w = cp.Variable(120, nonneg=True)
    return minimize(cp.quad_form(w, np.cov(rng.standard_normal((120, 300)))), cp.sum(w) == 1)


def build_total_variation_denoising(rng):
    path = cp.Variable((1200, 2))
    return minimize(cp.sum_squares(path - rng.random(path.shape)) + cp.sum(cp.norm(cp.diff(path), axis=1)))


def build_isotonic_regression(rng):
    fit = cp.Variable(900)
    return minimize(cp.sum_squares(fit - np.sqrt(np.arange(900)) - rng.standard_normal(900)), cp.diff(fit) >= 0)


def build_max_cut_relaxation(rng):
    weights, X = rng.random((30, 30)), cp.Variable((30, 30), PSD=True)
    return minimize(cp.trace((weights + weights.T) @ X), cp.diag(X) == 1)


def build_softplus_regression(rng):
    X, w = rng.standard_normal((200, 10)), cp.Variable(10)
    return minimize(cp.sum(cp.logistic(X @ w)) + cp.norm1(w - 1))


EXPECTED_SOLVERS = {
    build_median_regression: "CVXCASES",
    build_wide_lasso: "CVXCASES",
    build_square_root_lasso: "CVXCASES",
    build_dense_portfolio: "CVXCASES",
    build_total_variation_denoising: "CVXCASES",
    build_isotonic_regression: "PIQP",
    build_max_cut_relaxation: "SCS",
    build_softplus_regression: "CLARABEL",
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("build_problem", EXPECTED_SOLVERS)
def test_first_iterate_of_the_selected_solver_is_certified(build_problem, seed):
    problem, reference = (build_problem(np.random.default_rng(seed)) for _ in range(2))
    assert solve(problem).ok
    assert problem.solver_stats.solver_name == EXPECTED_SOLVERS[build_problem]
    assert get_problem_solver(problem).iterate_count == 1
    assert problem.value == approx(reference.solve(solver="CLARABEL"), rel=1e-6)


def test_certify_selects_the_same_solver_as_solve():
    problem = build_max_cut_relaxation(np.random.default_rng(0))
    problem.solve(solver="SCS", eps=1e-9)
    assert certify(problem).ok
    assert get_problem_solver(problem).get_reported_solver(1e-6).best_iterate.solver == "SCS"


def test_time_limit_selects_only_interruptible_solvers():
    problem = build_isotonic_regression(np.random.default_rng(0))
    assert solve(problem, time_limit=600).ok
    assert problem.solver_stats.solver_name != "PIQP"


@pytest.mark.parametrize(
    "build_problem", [build_median_regression, build_isotonic_regression, build_max_cut_relaxation]
)
@pytest.mark.parametrize("status", ["infeasible", "unbounded"])
def test_infeasible_or_unbounded_status_is_certified_with_every_selection(build_problem, status):
    solvable_problem = build_problem(np.random.default_rng(0))
    total, free_variable = cp.sum(solvable_problem.variables()[0]), cp.Variable()
    if status == "infeasible":
        problem = cp.Problem(solvable_problem.objective, [*solvable_problem.constraints, total >= 50, total <= 49])
    else:
        problem = minimize(solvable_problem.objective.expr + free_variable, *solvable_problem.constraints)
    assert solve(problem).ok
    assert problem.status == status


def test_scs_iterations_do_not_exhaust_the_fallback_budget(monkeypatch):
    calls = []

    def run_without_progress(strategy, program, previous_iterate, tol):
        calls.append(strategy)
        return StrategyResult(Iterate.from_zeros(program)._replace(iterations=20_000))

    monkeypatch.setattr(ScsStrategy, "run", run_without_progress)
    assert solve(build_max_cut_relaxation(np.random.default_rng(0))).ok
    assert calls


def test_infeasible_semidefinite_program_needs_few_attempts(monkeypatch):
    blocks = [cp.Variable((2, 2), PSD=True) for _ in range(4)]
    problem = minimize(0, sum(blocks) == -np.eye(2), *(cp.trace(block) <= 5 for block in blocks))
    process_iterate = fallback_solver.FallbackSolver.process_iterate
    calls = []

    def record_call(*arguments, **keywords):
        calls.append(process_iterate(*arguments, **keywords))

    monkeypatch.setattr(fallback_solver.FallbackSolver, "process_iterate", record_call)
    assert solve(problem).ok
    assert problem.status == "infeasible"
    assert len(calls) <= 3


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("uses_cone", [True, False])
def test_small_optimum_needs_one_attempt(seed, uses_cone):
    returns = np.random.default_rng(seed).normal(0, 0.02, (60, 12))
    w = cp.Variable(12, nonneg=True)
    risk = cp.square(cp.norm(returns @ w)) / 60 if uses_cone else cp.quad_form(w, returns.T @ returns / 60)
    problem = minimize(risk, cp.sum(w) == 1)
    assert solve(problem).ok
    assert problem.value < 1e-4
    assert get_problem_solver(problem).iterate_count == 1


@pytest.mark.parametrize("cone_count", [5, 10, 30, 50])
def test_second_order_cones_with_equations_need_one_attempt(cone_count):
    sample_normal = np.random.default_rng(0).standard_normal
    problem = socp_dual(
        sample_normal(10),
        [(sample_normal((4, 10)), sample_normal(4), sample_normal(10) / 10, 6.0) for _ in range(cone_count)],
    )
    assert solve(problem).ok
    assert get_problem_solver(problem).iterate_count == 1


def test_random_sparsity_selects_clarabel_and_banded_sparsity_selects_piqp():
    rng, x = np.random.default_rng(0), cp.Variable(1000, bounds=[-1, 1])
    random_matrix = sp.random_array((4000, 1000), density=0.003, rng=rng)
    banded_matrix = sp.vstack([sp.diags_array(rng.random(3), offsets=[0, 1, 2], shape=(1000, 1000)) for _ in range(4)])
    for A, solver in ((random_matrix, "CLARABEL"), (banded_matrix, "PIQP")):
        problem = minimize(rng.standard_normal(1000) @ x, A @ x <= 1)
        assert solve(problem).ok
        assert problem.solver_stats.solver_name == solver


def test_solve_after_certify_returns_a_vertex():
    x = cp.Variable(3, nonneg=True)
    problem = minimize(cp.sum(x), cp.sum(x) >= 1)
    problem.solve(solver="CLARABEL")
    assert certify(problem).ok
    assert solve(problem).ok
    assert sorted(x.value) == [0, 0, 1]
