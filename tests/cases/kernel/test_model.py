"""The kernel SVM on problems larger than one working set, and on numerically difficult kernels."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC

from cvxcases import TooLargeError, certify, svm_dual
from cvxcases._utils.limits import start_deadline
from cvxcases.cases.kernel import decomposition, semidefinite
from cvxcases.estimators import CertifiedSVC


def generate_data(n, d, noise=0.3):
    rng = np.random.default_rng(n)
    X = rng.standard_normal((n, d))
    return X, np.where(np.sin(2 * X[:, 0]) + X[:, 1] + noise * rng.standard_normal(n) > 0, 1, -1)


def solve_and_certify(*args, **options):
    problem = svm_dual(*args, **options)
    problem.solve()
    assert problem.solver_stats.solver_name == "CVXCASES"
    assert problem.status == "optimal"
    certificate = certify(problem)
    assert certificate.ok, certificate.reason
    return problem


def compute_relative_gap(K, y, C, result):
    """Return the relative duality gap, computed independently from `result` and the dense matrix `K`."""
    s = result.alpha * y
    penalty = s @ K @ s / 2
    assert abs(s.sum()) < 1e-10 * result.alpha.sum()
    primal_value = penalty + C * np.maximum(1 - y * (K @ s + result.intercept), 0).sum()
    dual_value = result.alpha.sum() - penalty
    return primal_value / dual_value - 1


@pytest.mark.parametrize(("C", "gamma"), [(0.01, 0.3), (1, 0.3), (1000, 0.3), (1e5, 0.01), (10, 30), (1, 1e6)])
def test_decomposition_closes_gap_for_rbf_kernel(C, gamma):
    X, y = generate_data(1500, 3)
    result = solve_and_certify(X, y, C, kernel="rbf", gamma=gamma).result
    K = np.exp(-gamma * cdist(X, X, "sqeuclidean"))
    assert abs(compute_relative_gap(K, y, C, result)) < 1e-6
    assert result.decision_function(X) == pytest.approx(K @ (result.alpha * y) + result.intercept, abs=1e-6)


def test_decomposition_converges_with_more_free_rows_than_fit_in_block(monkeypatch):
    monkeypatch.setattr(decomposition, "MAX_SINGLE_BLOCK_ROW_COUNT", 100)
    monkeypatch.setattr(decomposition, "MIN_VIOLATOR_COUNT", 20)
    monkeypatch.setattr(decomposition, "MAX_FREE_COUNT", 100)
    monkeypatch.setattr(decomposition, "MAX_COARSE_FREE_COUNT", 50)
    monkeypatch.setattr(decomposition, "MAX_ACTIVE_PER_FREE_ROW", 0)
    monkeypatch.setattr("cvxcases.cases.kernel.bounds.MAX_SINGLE_BLOCK_ROW_COUNT", 100)
    X, y = generate_data(500, 10)
    result = solve_and_certify(X, y, 10, kernel="rbf", gamma=0.3).result
    assert len(result.support) > 400
    assert compute_relative_gap(np.exp(-0.3 * cdist(X, X, "sqeuclidean")), y, 10, result) < 1e-5


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("feature_count", [30, 2**40])
def test_sparse_data_matches_svc(kernel, feature_count):
    X, y = generate_data(1300, 30)
    X[:, 2:] *= np.abs(X[:, 2:]) > 1.7
    rows = sp.csr_array(X)
    rows = sp.csr_array((rows.data, rows.indices * np.int64(feature_count // 30), rows.indptr), (len(X), feature_count))
    options = {"kernel": kernel, "gamma": 0.05, "coef0": 1.0}
    expected = SVC(tol=1e-8, **options).fit(X, y).decision_function(X[:100])
    assert solve_and_certify(rows, y, **options).result.decision_function(rows[:100]) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("C", [1e4, 1e8])
def test_low_rank_kernel_with_repeated_rows_and_large_cost_matches_linear_svm(C):
    X, y = generate_data(200, 2)
    value = solve_and_certify(np.r_[X, X], np.r_[y, y], C / 2, kernel="poly", degree=1, gamma=1.0).value
    assert value == pytest.approx(svm_dual(X, y, C).solve(), rel=1e-6)


@pytest.mark.parametrize("container_type", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "poly", lambda A, B: (A @ B.T) * 0.5])
def test_kernel_matrix_is_never_stored(kernel, container_type, monkeypatch):
    monkeypatch.setattr("cvxcases.cases.kernel.functions.MAX_STORED_ROW_COUNT", 500)
    monkeypatch.setattr(semidefinite, "MAX_CHECKED_ROW_COUNT", 500)
    monkeypatch.setattr(semidefinite, "SAMPLED_ROW_COUNT", 500)
    X, y = generate_data(8000, 4, noise=0)
    X[:, 1] += 2 * y
    solve_and_certify(container_type(X[:1200]), y[:1200], kernel=kernel, assume_psd=True)  # compiles the Numba loops
    tracemalloc.start()
    try:
        solve_and_certify(container_type(X), y, kernel=kernel, assume_psd=True).result.predict(container_type(X))
        assert tracemalloc.get_traced_memory()[1] < 8 * len(y) ** 2 / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize(("n", "solver"), [(40, None), (40, "CLARABEL"), (1200, None)])
def test_conditionally_semidefinite_kernel_is_solved(n, solver, metric, monkeypatch):
    monkeypatch.setattr("cvxcases.cases.kernel.functions.MAX_STORED_ROW_COUNT", 50)
    X, y = generate_data(n, 3)
    problem = svm_dual(X, y, kernel=lambda A, B: -cdist(A, B, metric))
    problem.solve(solver=solver)
    K, result = -cdist(X, X, metric), problem.result
    assert certify(problem).ok
    assert abs(compute_relative_gap(K, y, 1, result)) < 1e-5
    expected = SVC(kernel="precomputed", tol=1e-8).fit(K, y).decision_function(K)
    assert result.decision_function(X) == pytest.approx(expected, abs=1e-3)


def test_polynomial_of_degree_one_accepts_negative_coef0():
    X, y = generate_data(40, 3)
    options = {"kernel": "poly", "degree": 1, "coef0": -5}
    expected = SVC(tol=1e-8, **options).fit(X, y)
    assert solve_and_certify(X, y, **options).result.decision_function(X) == pytest.approx(
        expected.decision_function(X), abs=1e-4
    )


@pytest.mark.parametrize("container_type", [np.array, np.ndarray.tolist])
def test_callable_kernel_receives_copy_of_integer_ids(container_type):
    X, y = generate_data(40, 3)
    K, ids = np.exp(-cdist(X, X)), container_type(np.arange(40)[:, None])
    problem = svm_dual(ids, y, kernel=lambda A, B: K[np.ix_(A[:, 0], B[:, 0])])
    ids[:] = ids[::-1]
    problem.solve()
    expected = SVC(kernel="precomputed", tol=1e-8).fit(K, y).decision_function(K[::-1])
    assert problem.result.decision_function(ids) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="trained on 1 columns"):
        problem.result.predict(X)


def test_indefinite_callable_kernel_is_rejected_when_not_stored(monkeypatch):
    monkeypatch.setattr("cvxcases.cases.kernel.functions.MAX_STORED_ROW_COUNT", 50)
    with pytest.raises(ValueError, match="kernel is indefinite"):
        svm_dual(*generate_data(300, 2), kernel=lambda A, B: np.tanh(A @ B.T))


def build_kernel_with_indefinite_pair(X, first, second):
    """Return an RBF kernel on sample indices, in which one entry exceeds the diagonal."""

    def compute_kernel(A, B):
        rows, columns = A[:, 0], B[:, 0]
        is_pair = np.outer(rows == first, columns == second) | np.outer(rows == second, columns == first)
        return np.exp(-cdist(X[rows], X[columns], "sqeuclidean")) + 3.0 * is_pair

    return compute_kernel


def test_kernel_is_checked_on_rows_outside_the_sample():
    X, y = generate_data(3300, 2)
    first, second = np.random.default_rng(0).permutation(3300)[-2:]
    with pytest.raises(ValueError, match="kernel is indefinite"):
        svm_dual(np.arange(3300)[:, None], y, kernel=build_kernel_with_indefinite_pair(X, first, second))


@pytest.mark.parametrize("options", [{"kernel": lambda A, B: A @ B.T}, {"kernel": lambda A, B: -cdist(A, B)}])
def test_kernel_too_large_to_check_needs_assume_psd(options, monkeypatch):
    X, y = generate_data(300, 2)
    expected = solve_and_certify(X, y, **options).value
    monkeypatch.setattr("cvxcases.cases.kernel.functions.MAX_STORED_ROW_COUNT", 50)
    monkeypatch.setattr("cvxcases.cases.formulation.FALLBACK_NONZEROS", 50)
    monkeypatch.setattr(semidefinite, "MAX_CHECKED_ROW_COUNT", 100)
    monkeypatch.setattr(semidefinite, "SAMPLED_ROW_COUNT", 50)
    problem = svm_dual(X, y, **options)
    with pytest.warns(UserWarning, match="assume_psd=True"):
        problem.solve()
    certificate = certify(problem)
    assert not certificate.ok
    assert certificate.upper == np.inf
    assert certificate.lower == pytest.approx(expected)
    assert solve_and_certify(X, y, assume_psd=True, **options).value == pytest.approx(expected)
    with pytest.warns(ConvergenceWarning, match="assume_psd=True"):
        assert not CertifiedSVC(**options).fit(X, y).certificate_.ok
    assert CertifiedSVC(assume_psd=True, **options).fit(X, y).certificate_.ok


def test_assume_psd_does_not_skip_a_check_that_is_possible():
    with pytest.raises(ValueError, match="kernel is indefinite"):
        svm_dual(*generate_data(300, 2), kernel=lambda A, B: np.tanh(A @ B.T), assume_psd=True)
    with pytest.raises(TypeError, match="assume_psd"):
        svm_dual(*generate_data(30, 2), kernel="rbf", assume_psd="no")


def test_million_row_model_is_built_but_not_passed_to_general_solver():
    problem = svm_dual(*generate_data(1_000_000, 2), kernel="rbf")
    assert isinstance(problem, cp.Problem)
    assert problem.is_dcp()
    assert "K" in str(problem)
    with pytest.raises(TooLargeError, match="no solver named"):
        problem.solve(solver="CLARABEL")


def test_bounds_are_valid_after_timeout():
    X, y = generate_data(2500, 3)
    optimum, problem = solve_and_certify(X, y, kernel="rbf").value, svm_dual(X, y, kernel="rbf")
    with start_deadline(0), pytest.warns(UserWarning, match="not be certified"):
        problem.solve()
    certificate = certify(problem)
    assert not certificate.ok
    assert certificate.lower <= optimum <= certificate.upper
    assert problem.result.predict(X).shape == y.shape
