"""The kernel SVM's bounds, compared with 80-digit arithmetic and with no tolerance.

Each rounding allowance is also removed in a test, to show that it is required.
"""

from decimal import Decimal, localcontext
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp

from cvxcases.cases.kernel import matrix as kernel_matrix
from cvxcases.cases.kernel.bounds import KernelScores, SvmBatch, SvmMeasurements, compute_batch_scores
from cvxcases.cases.kernel.functions import Kernel
from cvxcases.cases.kernel.model import solve_kernel_svm
from cvxcases.core import rounding
from cvxcases.core.rounding import Enclosure

N = 14
rng = np.random.default_rng(0)
ROWS, y = np.arange(N), np.resize([1.0, -1.0], N)
DENSE_X = rng.standard_normal((N, 3))
SPARSE_X = rng.standard_normal((N, 40)) * (rng.random((N, 40)) < 0.15)
CASES = {
    "rbf": (Kernel("rbf", 0.3), DENSE_X),
    "rbf, nearly flat": (Kernel("rbf", 1e-3), DENSE_X),
    "rbf, sparse": (Kernel("rbf", 0.1), sp.csr_array(SPARSE_X)),
    "rbf, off center": (Kernel("rbf", 0.5), DENSE_X + 30),
    "rbf, timestamps": (Kernel("rbf", 0.5), DENSE_X + np.array([1.7e9, 0, -1e6])),
    "rbf, two far clusters": (Kernel("rbf", 0.5), DENSE_X + 1e9 * (ROWS[:, None] < N / 2)),
    "rbf, sparse and far": (Kernel("rbf", 0.1), sp.csr_array(np.c_[SPARSE_X, 1e7 * (ROWS % 3)])),
    "rbf, nearly diagonal": (Kernel("rbf", 40.0), DENSE_X),
    "poly": (Kernel("poly", 0.7, 3, 1.0), DENSE_X),
    "poly, off center": (Kernel("poly", 0.1, 2, 0.0), DENSE_X + 300),
    "poly, sparse": (Kernel("poly", 0.3, 4, 0.5), sp.csr_array(SPARSE_X)),
    "precomputed": (Kernel("precomputed"), 1 / (1 + np.abs(DENSE_X[:, :1] - DENSE_X[:, 0]))),
    "negative distance": (Kernel("precomputed"), -np.linalg.norm(DENSE_X[:, None] - DENSE_X, axis=2)),
    "negative distance, shifted": (Kernel("precomputed"), -np.abs(DENSE_X[:, None] - DENSE_X).sum(axis=2) - 1e3 / 3),
}
to_decimal = np.frompyfunc(Decimal, 1, 1)


@pytest.fixture(autouse=True)
def high_precision_context():
    with localcontext(prec=80):
        yield


@cache
def compute_exact_matrix(name):
    """Return the matrix that the bounds apply to: the user's kernel, or its anchored matrix."""
    K, offsets = compute_exact_user_kernel(name), build_matrix(name).offsets
    if offsets is None:
        return K
    anchor = build_matrix(name).feature_norms.argmin()
    return K - K[anchor] - K[:, [anchor]] + K[anchor, anchor]


@cache
def compute_exact_user_kernel(name):
    kernel, X = CASES[name]
    X, gamma = to_decimal(X.toarray() if sp.issparse(X) else X), Decimal(kernel.gamma)
    if kernel.kind == "precomputed":
        return X
    if kernel.kind == "rbf":
        return np.exp(-gamma * ((X[:, None] - X) ** 2).sum(axis=2))
    return (gamma * X @ X.T + Decimal(kernel.coef0)) ** kernel.degree


def build_matrix(name):
    kernel, X = CASES[name]
    return kernel.build_training_matrix(X, ROWS)


def is_enclosed(enclosure, exact_value):
    return (abs(to_decimal(enclosure.value) - exact_value) <= to_decimal(enclosure.radius)).all()


def has_enclosed_entries(name, matrix):
    K, relative = matrix.compute_block(ROWS), matrix.relative_errors
    radius = (relative[:, None] + relative) * np.abs(K) + np.outer(matrix.absolute_errors, matrix.absolute_errors)
    return is_enclosed(Enclosure(K, radius), compute_exact_matrix(name))


def compute_exact_optimum(name, s, cost):
    """Return the optimum, from the KKT equations on the rows that are free in `s`. Assert the other KKT conditions."""
    K, labels, is_free = compute_exact_user_kernel(name), to_decimal(y), (s != 0) & (np.abs(s) < cost)
    exact_s, free_count = to_decimal(s * ~is_free), is_free.sum()
    system = np.block(
        [
            [K[is_free][:, is_free], to_decimal(np.ones((free_count, 1)))],
            [to_decimal(np.append(np.ones(free_count), 0.0))],
        ]
    )
    system = np.c_[system, np.append((labels - K @ exact_s)[is_free], -exact_s.sum())]
    for i in range(free_count + 1) if free_count else ():  # Gauss-Jordan elimination
        pivot = i + abs(system[i:, i]).argmax()
        system[[i, pivot]] = system[[pivot, i]]
        system[i] /= system[i, i]
        system -= np.outer(system[:, i] * (np.arange(free_count + 1) != i), system[i])
    exact_s[is_free] = system[:-1, -1]
    b = system[-1, -1] if free_count else (labels - K @ exact_s)[s < np.maximum(y * cost, 0)].max()
    alpha = exact_s * labels
    shortfalls = 1 - labels * (K @ exact_s + b)
    tolerance = Decimal("1e-50")
    assert (alpha >= 0).all()
    assert (alpha <= to_decimal(cost)).all()
    assert ((alpha == 0) | (shortfalls > -tolerance)).all()
    assert ((np.abs(s) == cost) | (shortfalls < tolerance)).all()
    return alpha.sum() - exact_s @ K @ exact_s / 2


def is_optimum_within_bounds(name, C):
    cost = np.full(N, C)
    (s, measurements, _), _ = solve_kernel_svm(KernelScores(build_matrix(name)), y, cost, np.zeros(N))
    assert measurements.error[0] < 1e-6
    return Decimal(measurements.lower[0]) <= compute_exact_optimum(name, s, cost) <= Decimal(measurements.upper[0])


def test_exponential_is_within_its_error_bound():
    t = np.r_[-100 * rng.random(500), -np.arange(50) / 2, -np.arange(50) / 2 - 1e-13]
    computed = t[None].copy()
    kernel_matrix.apply_exp2(computed, 1.0, np.zeros(1), np.zeros(len(t)))
    assert is_enclosed(
        Enclosure(computed, rounding.gamma(kernel_matrix.EXP2_ROUNDING_COUNT) * computed), 2 ** to_decimal(t)
    )


@pytest.mark.parametrize("name", CASES)
def test_error_bounds_enclose_exact_entries(name):
    matrix = build_matrix(name)
    assert has_enclosed_entries(name, matrix)
    assert (compute_exact_matrix(name).diagonal() <= to_decimal(matrix.feature_norms) ** 2).all()


@pytest.mark.parametrize(
    ("name", "error_attribute"),
    [
        ("rbf, off center", "relative_errors"),
        ("rbf, nearly diagonal", "absolute_errors"),
        ("poly", "absolute_errors"),
        ("negative distance", "absolute_errors"),
    ],
)
def test_entries_are_not_enclosed_without_error_bound(name, error_attribute):
    matrix = build_matrix(name)
    getattr(matrix, error_attribute)[:] = 0
    assert not has_enclosed_entries(name, matrix)


def test_entries_of_far_samples_require_recomputation():
    matrix = build_matrix("rbf, two far clusters")
    matrix.has_far_samples = False
    assert not has_enclosed_entries("rbf, two far clusters", matrix)


@pytest.mark.parametrize("max_stored_row_count", [0, N])
@pytest.mark.parametrize("name", CASES)
def test_scores_enclose_exact_product(name, max_stored_row_count, monkeypatch):
    monkeypatch.setattr("cvxcases.cases.kernel.bounds.MAX_SINGLE_BLOCK_ROW_COUNT", max_stored_row_count)
    monkeypatch.setattr(kernel_matrix, "TILE_SIZE", 4)
    matrix = build_matrix(name)
    matrix.panel_width = 4
    scores, K, s = KernelScores(matrix), compute_exact_matrix(name), 1e6 * np.sin(ROWS)
    for _ in range(3):
        s = s + 1e3 * np.cos(s) * (ROWS % 3 == 0)
        assert is_enclosed(scores.compute_scores(s), K @ to_decimal(s))
    starts, rows = np.array([0, 5, N]), ROWS[::-1].copy()
    exact_scores = [
        K[np.ix_(rows[problem_slice], rows[problem_slice])] @ to_decimal(s[problem_slice])
        for problem_slice in (slice(5), slice(5, N))
    ]
    assert is_enclosed(
        compute_batch_scores(matrix, matrix.compute_block(ROWS), rows, starts, s), np.concatenate(exact_scores)
    )
    scores.refine_scores()
    assert is_enclosed(scores.compute_scores(s), K @ to_decimal(s))


@pytest.mark.parametrize("name", ["rbf, nearly flat", "rbf, off center", "poly", "poly, off center", "precomputed"])
def test_refined_scores_are_accurate_under_cancellation(name):
    K, scores = compute_exact_matrix(name), KernelScores(build_matrix(name))
    s = np.linalg.eigh(K.astype(float))[1][:, 0].copy()
    initial_radius = scores.compute_scores(s).radius
    scores.refine_scores()
    refined = scores.compute_scores(s)
    assert is_enclosed(refined, K @ to_decimal(s))
    assert (refined.radius <= np.maximum(initial_radius / 1e4, 1e-15 * np.abs(refined.value))).all()


@pytest.mark.parametrize("C", [3.3, 1e3, 1e9])
@pytest.mark.parametrize("name", [name for name in CASES if name != "poly, off center"])
def test_bounds_contain_exact_optimum(name, C):
    assert is_optimum_within_bounds(name, C)


def test_bounds_fail_without_rounding_allowances(monkeypatch):
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert not all(is_optimum_within_bounds(name, C) for name in ("rbf", "poly", "rbf, off center") for C in (3.3, 1e3))
    scores = KernelScores(build_matrix("precomputed"))
    assert not is_enclosed(
        scores.compute_scores(np.sin(ROWS)), compute_exact_matrix("precomputed") @ to_decimal(np.sin(ROWS))
    )


@pytest.mark.parametrize("name", ["rbf", "negative distance", "negative distance, shifted"])
@pytest.mark.parametrize("seed", range(20))
def test_perturbed_points_have_valid_bounds_and_are_rejected(seed, name):
    rng, cost, scores = np.random.default_rng(seed), np.full(N, 3.3), KernelScores(build_matrix(name))
    optimal_s = solve_kernel_svm(scores, y, cost, np.zeros(N))[0].s
    s = optimal_s + 10.0 ** rng.integers(-4, 1) * y * rng.standard_normal(N)
    s = y * np.clip(s * y, 0, cost) if seed % 2 else s
    measurements = SvmMeasurements.from_solution(
        SvmBatch(y, cost, scores.matrix.feature_norms, np.array([0, N])), s, scores.compute_scores(s)
    )
    assert measurements.lower[0] <= compute_exact_optimum(name, optimal_s, cost) <= measurements.upper[0]
    assert measurements.error[0] > 1e-6


def test_bounds_account_for_imbalance_and_score_errors():
    """With K = I and costs (1, 1/2) the optimum is 3/4, at alpha = (1/2, 1/2). Unbalanced, (1, 1/2) would give 7/8."""
    batch, b = SvmBatch(y[:2], np.array([1, 0.5]), np.ones(2), np.array([0, 2])), np.array([0.5])
    unbalanced, optimal_s = np.array([1, -0.5]), np.array([0.5, -0.5])
    assert batch.compute_bounds(unbalanced, b, Enclosure(unbalanced, np.zeros(2)))[0] <= 0.75
    for error in (0.1, -0.1):
        lower, upper = batch.compute_bounds(optimal_s, b, Enclosure(optimal_s + error * y[:2], np.full(2, 0.1)))
        assert lower <= 0.75 <= upper
