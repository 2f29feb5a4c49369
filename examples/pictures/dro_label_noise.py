"""Plot the accuracy of a linear digit classifier against label noise, for the DRO loss and for cross-entropy."""

from collections.abc import Callable
from functools import partial

import numpy as np
from figure_setup import create_figure
from scipy.special import softmax
from sklearn.datasets import load_digits

from cvxcases import dro_cross_entropy

TRAIN_COUNT = 600
LossGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]  # maps logits and labels to the gradient in the logits

images, digits = load_digits(return_X_y=True)
X_train, X_test = np.split(np.c_[images / 16, np.ones(len(images))], [TRAIN_COUNT])
y_train, y_test = np.split(digits, [TRAIN_COUNT])


def compute_cross_entropy_gradient(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return softmax(logits, axis=1) - np.eye(10)[labels]


def compute_dro_gradient(logits: np.ndarray, labels: np.ndarray, rho: float) -> np.ndarray:
    problem = dro_cross_entropy(logits, rho, labels=labels, margin=1.0)
    problem.solve()
    return problem.result.gradient


def train_and_evaluate(compute_gradient: LossGradient, labels: np.ndarray, ridge: float = 3e-3) -> float:
    """Train on `labels` with 100 gradient steps, and return the test accuracy.

    The step size follows a fixed decreasing schedule, because the DRO loss is nonsmooth and stalls a line search.
    """
    weights = np.zeros((X_train.shape[1], 10))
    for iteration in range(100):
        gradient = X_train.T @ compute_gradient(X_train @ weights, labels) / len(labels) + ridge * weights
        weights -= gradient / (1 + iteration / 10)
    return np.mean((X_test @ weights).argmax(axis=1) == y_test)


rng = np.random.default_rng(0)
uniform_samples = rng.random(TRAIN_COUNT)
random_labels = rng.integers(0, 10, TRAIN_COUNT)
noise_fractions = np.linspace(0, 0.6, 4)
noisy_label_sets = [np.where(uniform_samples < fraction, random_labels, y_train) for fraction in noise_fractions]

loss_gradients: dict[str, LossGradient] = {"cross-entropy": compute_cross_entropy_gradient}
for rho in (0.2, 0.5, 1.5):
    loss_gradients[f"DRO, rho = {rho}"] = partial(compute_dro_gradient, rho=rho)

with create_figure() as ax:
    for name, compute_gradient in loss_gradients.items():
        accuracies = [train_and_evaluate(compute_gradient, labels) for labels in noisy_label_sets]
        print(f"{name:15}", np.round(accuracies, 3))
        ax.plot(noise_fractions, accuracies, "o-", label=name)
    ax.set(
        xlabel="fraction of training labels drawn at random",
        ylabel="held-out accuracy",
        title="Digits with label noise",
    )
    ax.legend()
