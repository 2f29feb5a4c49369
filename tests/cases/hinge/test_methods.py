"""Each method for hinge problems, in isolation against Clarabel, and on the kinds of data that it is designed for."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx
from sklearn.svm import SVC

import cvxcases as cc
from cvxcases._utils.limits import start_deadline
from cvxcases.cases.box_dual import PrimalDual
from cvxcases.cases.hinge import affine_scaling, semismooth_newton, working_set
from cvxcases.cases.hinge.coordinate_descent import run_coordinate_descent
from cvxcases.cases.hinge.model import fit_linear_svm


def generate_text_data(n, d, entries_per_row=12):
    """Return a sparse `n` by `d` matrix whose column frequencies resemble those of words, and noisy linear labels."""
    rng = np.random.default_rng(0)
    columns = (d ** rng.random(n * entries_per_row)).astype(int) - 1
    X = sp.csr_array((rng.random(columns.size), (np.arange(n).repeat(entries_per_row), columns)), (n, d))
    scores = X @ rng.standard_normal(d) + 0.3 * rng.standard_normal(n)
    return X, np.where(scores > np.median(scores), 1.0, -1.0)


def solve_structured(problem):
    """Solve and return `problem`, asserting that a structured method succeeds without a fallback solver."""
    problem.solve()
    assert problem.status == "optimal"
    assert problem.solver_stats.solver_name == "CVXCASES"
    return problem


@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize("matrix_type", [sp.csr_array, np.asarray], ids=["sparse", "dense"])
@pytest.mark.parametrize("method", ["coordinate descent", "feature space", "sample space", "conjugate gradients"])
def test_method_matches_clarabel(method, matrix_type, has_intercept, monkeypatch):
    X, y = generate_text_data(50, 150)
    Z = np.c_[X.toarray(), np.full(50, 0.5)] * y[:, None]
    c, cost = np.linspace(1, 2, 50), np.linspace(0.1, 1, 50)
    w = cp.Variable(151)
    penalty = cp.sum_squares(w[:-1] if has_intercept else w) / 2
    cp.Problem(cp.Minimize(penalty + cost @ cp.pos(c - Z @ w))).solve("CLARABEL")

    # Force the choice of the linear solver in Newton's method.
    if method == "sample space":
        monkeypatch.setattr(semismooth_newton, "SMALL_FEATURE_COUNT", 0)
        monkeypatch.setattr(semismooth_newton, "CG_ITERATION_OVERHEAD", np.inf)
    elif method == "conjugate gradients":
        monkeypatch.setattr(semismooth_newton, "SMALL_FEATURE_COUNT", 0)
        monkeypatch.setattr(semismooth_newton, "MAX_DENSE_ORDER", 0)
    arguments = matrix_type(Z), c, cost, has_intercept, PrimalDual(np.zeros(151), np.zeros(50), 0)
    if method == "coordinate descent":
        solution, _ = run_coordinate_descent(*arguments)
    else:
        solution = semismooth_newton.run_semismooth_newton(*arguments)
    assert solution.w == approx(w.value, abs=1e-4)
    assert solution.a @ Z == approx(np.r_[solution.w[:-1], 0 if has_intercept else solution.w[-1]], abs=1e-7)


@pytest.mark.parametrize("options", [None, {"ridge": 1e-3}, {"ridge": 1e-3, "bits": 3}])
def test_peak_memory_is_proportional_to_nonzero_count(options):
    def build_problem(X, y):
        return cc.svm_dual(X, y) if options is None else cc.robust_classifier(X, y, 0.05, **options)

    solve_structured(build_problem(*generate_text_data(100, 900)))  # excludes JIT compilation from the measurement
    X, y = generate_text_data(7000, 20_000)
    tracemalloc.start()
    solve_structured(build_problem(X, y))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30 * X.data.nbytes + 30 * 8 * X.shape[1]


def test_correlated_wide_data_falls_back_to_newton():
    rng = np.random.default_rng(0)
    X = 100 + rng.standard_normal((150, 400)).cumsum(axis=1)
    y = np.sign(X[:, 200] - X[:, 100] + 5 * rng.standard_normal(150))
    start = PrimalDual(np.zeros(400), 0 * y, 0)
    _, has_converged = run_coordinate_descent(X * y[:, None], np.ones(150), np.ones(150), False, start)
    assert not has_converged
    reference = SVC(C=0.01, kernel="linear", tol=1e-9).fit(X - 100, y)
    assert solve_structured(cc.svm_primal(X, y, 0.01)).result.weights == approx(reference.coef_[0], abs=1e-4)


@pytest.mark.parametrize("shape", [(2000, 60), (9000, 50)], ids=["one-hot", "tall"])
def test_fit_linear_svm_on_dense_data_matches_sparse_model(shape):
    X, y = generate_text_data(*shape)
    X = X.toarray() + (1.0 if shape[0] > 2000 else 0.0)
    point, _, certificate = fit_linear_svm(X, y, np.ones(len(y)))
    result = solve_structured(cc.svm_dual(sp.csr_array(X), y)).result
    residuals = certificate.primal_residual, certificate.dual_residual, certificate.stationarity
    assert max(certificate.gap, certificate.complementarity, *residuals) <= 1e-8
    assert point.w == approx(result.weights, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_inactive_weight_limit_does_not_change_optimum(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((120, 6))
    arguments = 1e3 * X, X[:, 0] + rng.standard_normal(120) > 0, 0.05
    expected = cc.robust_classifier(*arguments).solve("HIGHS")
    assert solve_structured(cc.robust_classifier(*arguments, bits=32)).value == approx(expected)


def test_subsampled_start_on_tall_data_does_not_change_weights(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4000, 3))
    arguments = X, X[:, 0] + rng.standard_normal(4000) > 0, 0.05
    with_subsampling = solve_structured(cc.robust_classifier(*arguments))
    monkeypatch.setattr(working_set, "SUBSAMPLE_MIN_ROWS_PER_COLUMN", np.inf)
    without_subsampling = solve_structured(cc.robust_classifier(*arguments))
    assert with_subsampling.result.weights == approx(without_subsampling.result.weights)


def test_multipliers_of_large_sparse_problem_are_corrected_by_lsqr(monkeypatch):
    """Without a ridge, there is no lower bound until the correction makes the dual equation hold."""
    monkeypatch.setattr(affine_scaling, "MAX_DENSE_ENTRY_COUNT", 0)
    problem = solve_structured(cc.robust_classifier(*generate_text_data(600, 30), 0.05))
    assert problem.value == approx(cc.robust_classifier(*generate_text_data(600, 30), 0.05).solve("HIGHS"))


def test_empty_columns_have_zero_weight():
    X, y = generate_text_data(400, 40)
    padded_X = sp.csr_array((X.data, 1000 * X.indices, X.indptr), (400, 40_000))
    weights = solve_structured(cc.svm_dual(padded_X, y, 100.0)).result.weights
    assert weights[::1000] == approx(solve_structured(cc.svm_dual(X, y, 100.0)).result.weights, abs=1e-5)
    assert np.count_nonzero(weights) <= 40


@pytest.mark.parametrize("options", [{"ridge": 1e-3}, {"ridge": 0.0}])
@pytest.mark.parametrize("shape", [(300, 900), (3000, 8)])
def test_bounds_contain_optimum_after_timeout(shape, options):
    X, y = generate_text_data(*shape)
    problem = cc.robust_classifier(X, y, 0.05, **options)
    with start_deadline(0.0):
        ((point, iterations),) = problem._case.generate_candidates()
    report = problem._case.build_report(point)
    assert iterations <= 1
    assert report.lower <= solve_structured(problem).value <= report.upper


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("options", [{"bits": 32}, {"epsilon": 1000}], ids=["32 bits", "huge epsilon"])
def test_badly_scaled_exact_optimum_is_between_nominal_and_robust_optima(options, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((40, 2 + seed)) if "bits" in options else rng.integers(-3, 4, (40, 2 + seed))
    y = np.where(X[:, 0] + rng.standard_normal(40) > 0, 1, -1)
    value = solve_structured(cc.robust_classifier_exact(X, y, **options)).value
    assert cc.robust_classifier(X, y, 0).solve() <= value
    assert value <= cc.robust_classifier(X, y, **options).solve() + 1e-6


def test_exact_classifier_model_contains_few_corners():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 12))
    y = X.sum(axis=1) + rng.standard_normal(300) > 0
    problem = solve_structured(cc.robust_classifier_exact(X, y, 0.1))
    assert problem.var_dict["xi"].shape[0] <= 2 * 12
    assert cc.certify(problem).gap < 1e-8


def test_exact_classifier_adds_corners_when_epsilon_changes():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 8))
    y = X.sum(axis=1) + rng.standard_normal(60) > 0
    epsilon = cp.Parameter(nonneg=True)
    problem = cc.robust_classifier_exact(X, y, epsilon)
    for value in (0.05, 0.4):
        epsilon.value = value
        expected = cc.robust_classifier_exact(X, y, epsilon.value).solve(solver="CLARABEL")
        assert solve_structured(problem).value == approx(expected)
        assert problem.objective.value == approx(expected)
        assert all(np.max(constraint.violation()) < 1e-9 for constraint in problem.constraints)
