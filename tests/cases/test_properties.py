"""The structured methods on seeded random data: comparisons with other solvers, and invariance properties."""

import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx
from sklearn.svm import SVC

import cvxcases as cc

parametrize_seeds = pytest.mark.parametrize("seed", range(4))
DATA_KINDS = ["noisy", "separable", "rare class", "zero rows", "ties", "collinear", "sparse"]


def generate_dataset(seed, row_count, column_count, kind="noisy"):
    """Return samples `X` and labels `y` in {-1, 1}. `kind` is one of `DATA_KINDS`."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    if kind == "ties":
        X = (X > 0.5).astype(float)
    if kind == "zero rows":
        X *= rng.random((row_count, 1)) < 0.5
    if kind == "sparse":
        X *= rng.random((row_count, column_count)) < 0.05
    if kind == "collinear":
        X[:, -1] = X[:, 0] + X[:, 1]
    scores = X @ rng.standard_normal(column_count) + (kind != "separable") * rng.standard_normal(row_count)
    negative_fraction = 1 - 2.5 / row_count if kind == "rare class" else 0.6
    y = np.where(scores > np.quantile(scores, negative_fraction), 1.0, -1.0)
    return sp.csr_array(X) if kind == "sparse" else X, y


def solve_with_structured_method(problem):
    """Solve and return `problem`, and assert that no fallback solver was used."""
    problem.solve()
    assert problem.status == "optimal"
    assert problem.solver_stats.solver_name == "CVXCASES"
    return problem


def assert_matches_clarabel(problem):
    value = solve_with_structured_method(problem).value
    assert problem.solve(solver="CLARABEL") == approx(value, rel=2e-6, abs=1e-7)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("shape", [(30, 3), (1500, 6), (25, 60)])
def test_optimum_matches_clarabel(kind, shape):
    X, y = generate_dataset(0, *shape, kind)
    assert_matches_clarabel(cc.svm_primal(X, y, 3.0))
    assert_matches_clarabel(cc.robust_classifier(X, y, 0.01))
    assert_matches_clarabel(cc.robust_classifier_dual(X, y, 0.05, bits=4, fit_intercept=False))
    assert_matches_clarabel(cc.dual_norm_socp(X, y, 0.5))
    assert_matches_clarabel(cc.enclosing_ball(X, y + 1))
    assert_matches_clarabel(cc.dro_cross_entropy(X[:20], 0.4))


@pytest.mark.parametrize("row_count", [60, 900])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly", lambda A, B: (A @ B.T + 1) ** 2])
def test_svm_matches_scikit_learn_svc(row_count, kernel):
    X, y = generate_dataset(1, row_count, 5)
    weights = np.random.default_rng(0).uniform(0.5, 2, row_count)
    result = solve_with_structured_method(cc.svm_dual(X, y, 0.8, sample_weight=weights, kernel=kernel)).result
    reference = SVC(C=0.8, kernel=kernel, tol=1e-9).fit(X, y, weights)
    assert result.support.tolist() == sorted(reference.support_)
    assert result.decision_function(X + 0.1) == approx(reference.decision_function(X + 0.1), abs=1e-3)


def test_svm_solves_wide_sparse_data_and_low_rank_kernels():
    X, y = generate_dataset(0, 700, 1500, "sparse")
    result = solve_with_structured_method(cc.svm_primal(X, y, 0.05)).result
    reference = SVC(C=0.05, kernel="linear", tol=1e-8).fit(X.toarray(), y)
    assert result.weights == approx(reference.coef_[0], abs=1e-5)
    X, y = generate_dataset(0, 700, 2)
    precomputed = solve_with_structured_method(cc.svm_dual(X @ X.T, y, 10, kernel="precomputed"))
    assert precomputed.value == approx(cc.svm_dual(X, y, 10).solve())


@parametrize_seeds
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_svm_is_invariant_to_shift_scale_permutation_and_duplication(seed, kernel):
    X, y = generate_dataset(seed, 1000 if kernel == "linear" else 100, 4)
    permutation = np.random.default_rng(seed).permutation(len(y))
    original = solve_with_structured_method(cc.svm_dual(X, y, kernel=kernel))
    expected = approx(original.result.decision_function(X), abs=1e-5)

    offset = 1e8 * np.arange(4) * (kernel == "linear") + 1e6
    shifted = solve_with_structured_method(cc.svm_dual(X + offset, y, kernel=kernel))
    assert shifted.result.decision_function(X + offset) == expected

    permuted = solve_with_structured_method(cc.svm_dual(X[permutation], y[permutation], kernel=kernel))
    assert permuted.result.decision_function(X) == expected

    duplicated = solve_with_structured_method(cc.svm_dual(np.r_[X, X], np.r_[y, y], 0.5, kernel=kernel))
    assert duplicated.value == approx(original.value)

    for scale in (1e-7, 1e7):
        C = scale**-2 if kernel == "linear" else 1
        scaled = solve_with_structured_method(cc.svm_dual(scale * X, y, C, kernel=kernel))
        assert scaled.result.decision_function(scale * X) == expected


@parametrize_seeds
def test_nominal_classifier_is_invariant_to_feature_scales_and_offsets(seed):
    X, y = generate_dataset(seed, 1200, 4)
    transformed = (X + np.array([0, 1e6, -1e3, 0])) * [1e-6, 1, 1e5, 1e9]
    problem = solve_with_structured_method(cc.robust_classifier(transformed, y, 0))
    assert problem.value == approx(cc.robust_classifier(X, y, 0).solve())


@parametrize_seeds
def test_weights_stay_bounded_on_separable_data(seed):
    X, y = generate_dataset(seed, 2000, 5, "separable")
    X += 0.2 * y[:, None] * SVC(kernel="linear", C=100).fit(X, y).coef_ / 20
    result = solve_with_structured_method(cc.robust_classifier(X, y, 0.01)).result
    assert result.guarantee == 0
    assert np.abs(result.weights).max() < 100
    assert (result.quantize().predict(X) == y).all()


@parametrize_seeds
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_ball_is_equivariant_to_shift_scale_and_duplication(seed, scale):
    X, y = generate_dataset(seed, 3000, 4)
    original = solve_with_structured_method(cc.enclosing_ball(X, y + 1)).result
    centers = scale * np.r_[X[::-1], X] + scale * 1e5
    radii = scale * np.r_[y[::-1] + 1, y + 1]
    transformed = solve_with_structured_method(cc.enclosing_ball_dual(centers, radii)).result
    assert transformed.radius / scale == approx(original.radius)
    assert transformed.center / scale - 1e5 == approx(original.center, abs=1e-6)
    assert len(original.support) <= 5
    distances = np.linalg.norm(X - original.center, axis=1)
    assert distances[original.support] + y[original.support] + 1 == approx(original.radius)


def test_ball_radius_is_correct_for_a_sphere_and_a_repeated_point():
    X, _ = generate_dataset(0, 5000, 6)
    sphere_points = X / np.linalg.norm(X, axis=1, keepdims=True) + 3
    assert solve_with_structured_method(cc.enclosing_ball(sphere_points)).value == approx(1)
    assert solve_with_structured_method(cc.enclosing_ball([[3, 4], [3, 4]])).result.radius == approx(0)


@parametrize_seeds
@pytest.mark.parametrize("shape", [(200, 5), (8, 300)])
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_dual_norm_is_equivariant_to_scale_and_duplication(seed, shape, scale):
    A, y = generate_dataset(seed, *shape)
    value = solve_with_structured_method(cc.dual_norm_socp(A, y, 2.0)).value
    scaled = solve_with_structured_method(cc.dual_norm_socp(scale * A, y / scale, 2 * scale))
    assert scaled.value * scale == approx(value)
    duplicated_rows = solve_with_structured_method(cc.dual_norm_socp_dual(np.r_[A, A], np.r_[y, y], 4.0))
    assert duplicated_rows.value == approx(2 * value)
    duplicated_columns = solve_with_structured_method(cc.dual_norm_socp_dual(np.c_[A, A], y, 2 * np.sqrt(2)))
    assert duplicated_columns.value == approx(value)


@parametrize_seeds
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_dro_is_equivariant_to_shift_scale_and_permutation(seed, scale):
    scores, _ = generate_dataset(seed, 50, 7)
    rho = np.geomspace(1e-8, 3, 50)
    original = solve_with_structured_method(cc.dro_cross_entropy(scores, rho)).result
    transformed = solve_with_structured_method(cc.dro_cross_entropy_dual(scale * (scores[:, ::-1] + 100), rho)).result
    assert transformed.loss / scale - 100 == approx(original.loss, abs=1e-8)
    assert transformed.temperature / scale == approx(original.temperature)
    assert transformed.p[:, ::-1] == approx(original.p, abs=1e-8)
