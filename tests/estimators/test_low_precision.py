"""`LowPrecisionClassifier`: its bounds, its integer search, and its scikit-learn interface."""

import itertools
import pickle
import tracemalloc
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_classification
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cvxcases import robust_classifier
from cvxcases.cases.hinge.bounds import bound_integer_loss
from cvxcases.core import rounding
from cvxcases.estimators import LowPrecisionClassifier, integer_search
from cvxcases.estimators.integer_search import IntegerSearch


def compute_hinge_loss(y, scores):
    """Return the mean hinge loss of `scores`, for labels `y` in {0, 1}."""
    return np.maximum(0, 1 - (2 * y - 1) * scores).mean()


def inject_search_fault(monkeypatch):
    """Make the coordinate descent return its starting integers negated."""
    monkeypatch.setattr(IntegerSearch, "run_coordinate_descent", lambda self, weights: weights._replace(q=-weights.q))


@pytest.mark.filterwarnings("ignore:The classifier is no better")
@parametrize_with_checks([LowPrecisionClassifier()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("bits", "dtype"), [(2, "int8"), (4, "int8"), (8, "int8"), (9, "int16"), (32, "int32")])
def test_guarantee_equals_the_loss_of_the_integer_weights(bits, dtype):
    X, y = load_breast_cancer(return_X_y=True)
    model = LowPrecisionClassifier(bits=bits).fit(X, y)
    assert model.certificate_.ok
    assert model.integer_weights_.dtype == dtype
    assert np.abs(model.integer_weights_.astype(int)).max() <= 2 ** (bits - 1) - 1
    scores = ((X / model.scale_) @ model.integer_weights_.T * model.step_ + model.intercept_)[:, 0]
    assert scores == pytest.approx(model.decision_function(X))
    loss = compute_hinge_loss(y, scores)
    assert 1 - model.score(X, y) <= loss
    assert loss <= model.guarantee_[0]
    assert model.guarantee_[0] <= loss + 1e-10
    assert model.score(X, y) > 0.97
    assert model.suboptimality_[0] > 0
    assert model.suboptimality_[0] < 0.1 / 2**bits + 1e-7


def test_loss_bound_holds_in_exact_arithmetic_only_with_its_rounding_term(monkeypatch):
    rng = np.random.default_rng(0)
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    X = 1e9 + rng.random((20, 3))
    coef = rng.standard_normal((30, 3))
    signs = rng.choice([-1.0, 1.0], (30, 20))
    sample_weight = rng.random(20)
    intercept = -1e9 * coef.sum(axis=1)  # cancels the offset of X, so the scores have large rounding errors
    residuals = 1 - to_fractions(signs.T) * (to_fractions(X) @ to_fractions(coef.T) + to_fractions(intercept))
    loss = to_fractions(sample_weight) @ np.maximum(residuals, 0) / to_fractions(sample_weight).sum()
    assert (to_fractions(bound_integer_loss(X, signs, sample_weight, coef, intercept)) >= loss).all()
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert (to_fractions(bound_integer_loss(X, signs, sample_weight, coef, intercept)) < loss).any()


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_objective_matches_exhaustive_search(fit_intercept):
    X, y = make_classification(60, 3, n_redundant=0, n_informative=3, random_state=1)
    # For fixed integers q, this problem optimizes the step and the intercept.
    scores = cp.Parameter(60)
    penalty = cp.Parameter(nonneg=True)
    step = cp.Variable()
    b = cp.Variable() if fit_intercept else 0
    loss = cp.mean(cp.pos(1 - cp.multiply(2 * y - 1, step * scores + b)))
    refit_problem = cp.Problem(cp.Minimize(loss + penalty * step**2))
    best_objective = np.inf
    for q in itertools.product([0, 1], [-1, 0, 1], [-1, 0, 1]):  # a negative step covers q[0] = -1
        scores.value = X @ q
        penalty.value = np.dot(q, q) / 120
        best_objective = min(best_objective, refit_problem.solve(solver="CLARABEL"))

    model = LowPrecisionClassifier(2, standardize=False, fit_intercept=fit_intercept).fit(X, y)
    objective = model.guarantee_[0] + (model.coef_**2).sum() / 120
    assert objective == pytest.approx(best_objective, rel=1e-4)
    assert objective - model.suboptimality_[0] <= best_objective
    if not fit_intercept:
        assert model.intercept_[0] == 0


@pytest.mark.parametrize("step", ["auto", 0.02, 0.5])
@pytest.mark.parametrize("has_search_fault", [False, True])
def test_guarantee_does_not_exceed_the_robust_bound(step, has_search_fault, monkeypatch):
    X, y = load_breast_cancer(return_X_y=True)
    Z = StandardScaler().fit_transform(X)
    if has_search_fault:
        inject_search_fault(monkeypatch)
    model = LowPrecisionClassifier(4, step=step).fit(X, y)
    problem = robust_classifier(Z, y, model.step_[0] / 2, bits=4, ridge=1 / len(y))
    problem.solve()
    assert model.guarantee_[0] <= problem.result.guarantee
    if step != "auto":
        assert model.step_[0] == step


@pytest.mark.parametrize("has_search_fault", [False, True])
def test_guarantee_does_not_exceed_the_robust_bound_on_wide_data(has_search_fault, monkeypatch):
    X, y = make_classification(40, 120, random_state=0)
    if has_search_fault:
        inject_search_fault(monkeypatch)
    model = LowPrecisionClassifier(3).fit(X, y)
    robust = robust_classifier(StandardScaler().fit_transform(X), y, model.step_[0] / 2, bits=3, ridge=1 / 40)
    assert model.guarantee_[0] <= robust.solve()


@pytest.mark.parametrize(
    ("data", "bits", "min_accuracy"),
    [
        (load_digits(return_X_y=True), 2, 0.92),
        (make_classification(3000, 100, n_informative=30, random_state=0), 4, 0.76),
    ],
    ids=["digits", "many dense features"],
)
def test_held_out_accuracy_exceeds_threshold(data, bits, min_accuracy):
    X_train, X_test, y_train, y_test = train_test_split(*data, test_size=0.3, random_state=0)
    assert LowPrecisionClassifier(bits).fit(X_train, y_train).score(X_test, y_test) > min_accuracy


@pytest.mark.parametrize("block_size", [1, 2])
def test_nearest_plane_propagates_the_rounding_error(block_size, monkeypatch):
    monkeypatch.setattr(integer_search, "BLOCK_SIZE", block_size)
    equal_columns = np.array([[1.0, 1.0], [-1.0, -1.0]])
    integers = integer_search.round_by_nearest_plane(
        equal_columns,
        curvature=np.ones(2),
        ridge=1e-3,
        w=np.array([0.45, 0.4]),
        steps=np.ones(1),
        max_integer=1,
        center=True,
    )
    assert integers.tolist() == [[0, 1]]  # independent rounding gives (0, 0)


def test_constant_classifier_warning_names_the_cause():
    with pytest.warns(UserWarning, match="more bits will not help"):
        model = LowPrecisionClassifier().fit([[0], [1], [2]] * 3, [0] * 6 + [1] * 3)
    assert not model.integer_weights_.any()
    assert model.guarantee_ == pytest.approx(2 / 3)
    with pytest.warns(UserWarning, match="more bits will not help"):
        LowPrecisionClassifier().fit(np.random.default_rng(0).standard_normal((300, 2)), np.arange(300) % 3)
    with pytest.warns(UserWarning, match="grid is too coarse"):
        LowPrecisionClassifier(2, step=1e-3).fit(*load_breast_cancer(return_X_y=True))


def test_sparse_data_is_not_densified():
    X = sp.random_array((1000, 8000), density=0.002, rng=0, format="csr")
    y = X @ np.random.default_rng(0).standard_normal(8000) > 0
    model = LowPrecisionClassifier(2).fit(X[:50], y[:50])  # keeps JIT compilation out of the measurement
    tracemalloc.start()
    model.fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    dense_bytes = 8 * np.prod(X.shape)
    assert peak_bytes < dense_bytes / 2
    assert model.score(X, y) > 0.99


@pytest.mark.parametrize("bits", [2, 8])
def test_scores_are_independent_of_container_scale_offset_and_pickling(bits):
    X, y = load_wine(return_X_y=True)
    X[::2, :3] = 0
    model = LowPrecisionClassifier(bits)
    expected = model.fit(X, y).decision_function(X)
    assert pickle.loads(pickle.dumps(model)).decision_function(X) == pytest.approx(expected)
    for variant in (pd.DataFrame(X).convert_dtypes(), sp.coo_matrix(X), X * 1e-9, X + 1e6 * (np.arange(13) > 2)):
        assert model.fit(variant, pd.Categorical(y)).decision_function(variant) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{"bits": 1}, {"step": 0}, {"ridge": -1}, {"ridge": "big"}, {"fit_intercept": 2}])
def test_invalid_parameter_error_names_the_parameter(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        LowPrecisionClassifier(**options).fit([[0], [1]], [0, 1])
