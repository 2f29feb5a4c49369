"""Train a digit classifier on the DRO loss with noisy labels, and plot the temperature and loss of each sample."""

import cvxpy as cp
import numpy as np
from figure_setup import create_figure
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import cvxcases as cc

TRAIN_COUNT = 400
RHO = 1.5
RIDGE = 1e-3

images, digits = load_digits(return_X_y=True)
pooled = images.reshape(-1, 4, 2, 4, 2).mean(axis=(2, 4)).reshape(-1, 16) / 16  # 4 x 4 pixels keep the model small
X_train, X_test = np.split(np.c_[pooled, np.ones(len(pooled))], [TRAIN_COUNT])
rng = np.random.default_rng(0)
is_mislabeled = rng.random(TRAIN_COUNT) < 0.15
labels = (digits[:TRAIN_COUNT] + is_mislabeled * rng.integers(1, 10, TRAIN_COUNT)) % 10

W = cp.Variable((X_train.shape[1], 10), name="W")
loss = cc.dro_cross_entropy_dual(X_train @ W, RHO, labels=labels, margin=1.0)
problem = cp.Problem(cp.Minimize(loss.objective.expr + RIDGE * cp.sum_squares(W)), loss.constraints)
print(cc.solve(problem))

# This C gives the same ridge penalty.
logistic = LogisticRegression(C=1 / (2 * RIDGE * TRAIN_COUNT), fit_intercept=False, max_iter=1000).fit(X_train, labels)
dro_accuracy = np.mean((X_test @ W.value).argmax(axis=1) == digits[TRAIN_COUNT:])
logistic_accuracy = logistic.score(X_test, digits[TRAIN_COUNT:])
accuracy_summary = f"held out: DRO {dro_accuracy:.1%}, logistic regression {logistic_accuracy:.1%}"
print(accuracy_summary)

result = loss.result
with create_figure(2, (9, 3.8)) as (left, right):
    bins = np.linspace(0, result.temperature.max(), 25)
    for name, mask in {"clean": ~is_mislabeled, "mislabeled": is_mislabeled}.items():
        temperatures, losses = result.temperature[mask], result.loss[mask]
        print(f"{name}: median temperature {np.median(temperatures):.2f}, median loss {np.median(losses):.2f}")
        left.hist(temperatures, bins, density=True, alpha=0.6, label=f"{name} ({mask.sum()})")
        right.scatter(temperatures, losses, s=10, alpha=0.7)
    left.set(xlabel="temperature beta", ylabel="density")
    left.legend()
    right.set(xlabel="temperature beta", ylabel="loss")
    left.figure.suptitle(f"Digits trained on the DRO loss; {accuracy_summary}")
