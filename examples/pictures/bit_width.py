"""Plot held-out accuracy against bit width on four data sets, for `LowPrecisionClassifier` and for a quantized SVM."""

import numpy as np
from figure_setup import create_figure
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_classification
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from cvxcases import svm_primal
from cvxcases.estimators import LowPrecisionClassifier

BIT_WIDTHS = [2, 3, 4, 8]
DATASETS = {
    "Breast cancer": load_breast_cancer(return_X_y=True),
    "Wine, 3 classes": load_wine(return_X_y=True),
    "Digits, 10 classes": load_digits(return_X_y=True),
    "Synthetic, 100 features": make_classification(3000, 100, n_informative=30, random_state=0),
}


def quantize_weights(X: np.ndarray, signs: np.ndarray, weights: np.ndarray, intercept: float, bits: int) -> np.ndarray:
    """Clip and round `weights` with each of 20 step sizes, and return the result with the minimum hinge loss."""
    max_integer = 2 ** (bits - 1) - 1
    steps = np.geomspace(0.1, 1, 20) * np.abs(weights).max() / max_integer
    candidates = [step * np.clip(np.rint(weights / step), -max_integer, max_integer) for step in steps]
    return min(candidates, key=lambda candidate: np.maximum(0, 1 - signs * (X @ candidate + intercept)).sum())


def evaluate_fold(X: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray) -> list[list[float]]:
    """Return, for each bit width, the test accuracy of `LowPrecisionClassifier`, the quantized SVM and the SVM."""
    X_scaled = StandardScaler().fit(X[train]).transform(X)
    is_multiclass = y.max() > 1
    svms = []  # one-vs-rest: the signs, weights and intercept for each class
    for positive_class in np.unique(y) if is_multiclass else [1]:
        signs = np.where(y[train] == positive_class, 1, -1)
        problem = svm_primal(X_scaled[train], signs)
        problem.solve()
        svms.append((signs, problem.result.weights, problem.result.intercept))

    def compute_svm_accuracy(class_weights: list[np.ndarray]) -> float:
        scores = X_scaled[test] @ np.transpose(class_weights) + [intercept for _, _, intercept in svms]
        predictions = scores.argmax(axis=1) if is_multiclass else scores[:, 0] > 0
        return np.mean(predictions == y[test])

    return [
        [
            LowPrecisionClassifier(bits).fit(X[train], y[train]).score(X[test], y[test]),
            compute_svm_accuracy([quantize_weights(X_scaled[train], *svm, bits) for svm in svms]),
            compute_svm_accuracy([weights for _, weights, _ in svms]),
        ]
        for bits in BIT_WIDTHS
    ]


with create_figure(len(DATASETS), (12, 3.4)) as axes:
    for ax, (name, (X, y)) in zip(axes, DATASETS.items(), strict=True):
        folds = StratifiedKFold(3, shuffle=True, random_state=0).split(X, y)
        accuracies = 100 * np.mean([evaluate_fold(X, y, train, test) for train, test in folds], axis=0)
        print(name, *accuracies.T.round(1))
        ax.plot(BIT_WIDTHS, accuracies[:, :2], "o-", label=["LowPrecisionClassifier", "SVM, clipped and rounded"])
        ax.plot(BIT_WIDTHS, accuracies[:, 2], "k--", label="SVM, unrounded")
        ax.set(title=name, xlabel="bits", xticks=BIT_WIDTHS, ylim=accuracies[0, 2] + [-7, 1.5])
    axes[0].set(ylabel="held-out accuracy (%), 3 folds")
    axes[0].legend(loc="lower right")
