"""The DRO loss on scores that are a Parameter, or affine in the weights being trained."""

import copy
import pickle

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.datasets import load_iris
from table import DRO, logits

import cvxcases as cc

X, labels = (array[::3] for array in load_iris(return_X_y=True))
X = X - X.mean(axis=0)
RIDGE = 0.05


def train_model(rho):
    """Train a linear model with a ridge penalty. Return the loss, the solved problem and the fitted logits."""
    W, b = cp.Variable((4, 3), name="W"), cp.Variable((1, 3), name="b")
    loss = cc.dro_cross_entropy_dual(X @ W + np.ones((len(X), 1)) @ b, rho, labels=labels, margin=1.0)
    penalty = RIDGE * (cp.sum_squares(W) + cp.sum_squares(b))
    problem = cp.Problem(cp.Minimize(loss.objective.expr + penalty), loss.constraints)
    assert cc.solve(problem).ok
    return loss, problem, X @ W.value + b.value


def test_training_agrees_with_gradient_descent():
    features = np.c_[X, np.ones(len(X))]

    def evaluate_objective(w):
        problem = cc.dro_cross_entropy(features @ w.reshape(5, 3), 0.3, labels=labels, margin=1.0)
        problem.solve()
        gradient = (features.T @ problem.result.gradient).ravel() / len(X)
        return problem.value + RIDGE * w @ w, gradient + 2 * RIDGE * w

    _, training_problem, _ = train_model(0.3)
    assert training_problem.value == approx(minimize(evaluate_objective, np.zeros(15), jac=True).fun, rel=1e-5)


@pytest.mark.parametrize("rho", [0.3, 1.0, np.linspace(0.1, 1.2, 50)])
def test_result_is_available_after_solving_enclosing_problem(rho):
    loss, problem, fitted_logits = train_model(rho)
    result = loss.result
    assert result.loss.mean() == approx(loss.objective.value, abs=1e-6)
    assert result.temperature == approx(loss.var_dict["beta"].value, abs=5e-3, rel=5e-3)
    is_positive = result.temperature > 1e-2
    s = fitted_logits + 1 - np.eye(3)[labels]
    assert is_positive.any()
    assert result.p[is_positive] == approx(softmax(s[is_positive] / result.temperature[is_positive, None], axis=1))
    assert result.p[is_positive] == approx(len(X) * cc.duals(problem)["scores"][is_positive], abs=5e-3)


def test_default_solve_of_loss_is_certified():
    loss = cc.dro_cross_entropy_dual(cp.Variable(3, bounds=[np.arange(3), None]), 0.2)
    assert loss.solve(time_limit=600, data_error=0) == approx(1.503132)
    assert cc.certify(loss).ok


def test_loss_accepts_one_row_without_labels():
    s = cp.Variable(3)
    loss = cc.dro_cross_entropy_dual(s, 0.2)
    cp.Problem(loss.objective, [*loss.constraints, s >= [0, 1, 2]]).solve(solver="CLARABEL")
    assert (loss.result.loss, loss.result.temperature) == approx((1.503132, 1.189595), abs=1e-5)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))])
def test_copied_loss_has_same_result(clone):
    s = cp.Variable(3, value=[0, 1, 2])
    assert clone(cc.dro_cross_entropy_dual(s, 0.2)).result.loss == approx(1.503132)


@pytest.mark.parametrize("solver", [None, "CLARABEL"])
@pytest.mark.parametrize("options", [{}, {"labels": [1, 0, 0, 2, 3], "margin": 0.5}])
@pytest.mark.parametrize("builder", DRO)
def test_parameter_scores_match_constant_scores(builder, options, solver):
    scores = cp.Parameter(logits.shape, name="logits")
    problem = builder(scores, 0.3, **options)
    assert problem.is_dpp()
    with pytest.raises(ValueError, match="scores depends on logits, which has no value"):
        problem.solve()
    for value in (logits.copy(), 3 * logits[::-1]):
        scores.value = value
        original_scores = scores.value.copy()
        expected = builder(original_scores, 0.3, **options)
        expected.solve()
        assert problem.solve(solver=solver) == approx(expected.value)
        assert cc.certify(problem).ok
        assert problem.result.p == approx(expected.result.p, abs=1e-3)
        assert (scores.value == original_scores).all()
    restored_problem, restored_scores = pickle.loads(pickle.dumps((problem, scores)))
    restored_scores.value = scores.value = logits
    assert not cc.certify(problem).ok
    with pytest.raises(ValueError, match="Parameter has changed"):
        _ = problem.result
    assert restored_problem.solve(solver=solver) == approx(builder(logits, 0.3, **options).solve())


W = cp.Variable((4, 3), name="W")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cc.dro_cross_entropy_dual(cp.abs(X @ W), 0.3), "scores must be affine .* convex"),
        (lambda: cc.dro_cross_entropy_dual(W.T @ W, 0.3), "scores must be affine"),
        (lambda: cc.dro_cross_entropy(X @ W, 0.3), "train on dro_cross_entropy_dual"),
        (lambda: cc.dro_cross_entropy_dual(X @ W, 0.3).result, "scores depends on W, which has no value; solve"),
        (lambda: cc.dro_cross_entropy_dual(X @ W, 0.3, labels=labels + 1), "labels has a class index"),
        (lambda: cc.dro_cross_entropy_dual(W[0] + np.array([0, 0, -np.inf]), 0.3), "pass scores as an array"),
        (lambda: cc.dro_cross_entropy(cp.Parameter(2, value=[0, -np.inf]), 0.3).solve(), "scores has infinity"),
        (lambda: cc.dro_cross_entropy_dual(cp.Variable(3, complex=True), 0.3), "scores must be real"),
        (lambda: cc.dro_cross_entropy_dual(cp.Variable(), 0.3), "scores must be one row or a batch"),
    ],
)
def test_invalid_scores_are_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
