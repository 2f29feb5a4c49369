"""The base classes of the classifier results, and the postprocessing that the linear and kernel SVMs share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvxcases._utils.linalg import Array
from cvxcases.cases import inputs
from cvxcases.cases.hinge.bounds import balance_multipliers
from cvxcases.cases.hinge.kkt import TIE_TOL, find_best_intercept, has_free_multiplier


@dataclass(frozen=True, eq=False)
class Classifier(ABC):
    """A trained binary classifier.

    Attributes
    ----------
    classes : ndarray of shape (2,)
        The two label values, in sorted order. A positive score predicts `classes[1]`.
    """

    classes: Array

    @abstractmethod
    def decision_function(self, X: Any) -> Array:
        """Return the score of each row of `X`."""

    def predict(self, X: Any) -> Array:
        """Predict the label of each sample.

        Parameters
        ----------
        X : array_like or sparse matrix
            The samples, in the format that `decision_function` accepts.

        Returns
        -------
        ndarray of shape (n_samples,)
            `classes[1]` where the score is positive, and `classes[0]` elsewhere.

        Raises
        ------
        ValueError, TypeError
            If `X` is invalid, or its column count differs from that of the training data.
        """
        is_positive = self.decision_function(X) > 0
        return self.classes[is_positive.astype(np.intp)]


@dataclass(frozen=True, eq=False)
class LinearClassifier(Classifier):
    """A trained binary classifier with the score `X @ weights + intercept`.

    Attributes
    ----------
    weights : ndarray of shape (n_features,)
        The coefficient of each feature.
    intercept : float
        The constant term of the score.
    """

    weights: Array
    intercept: float

    def decision_function(self, X: Any) -> Array:
        """Compute the score of each sample.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            `X @ weights + intercept`. A positive score predicts `classes[1]`.

        Raises
        ------
        ValueError, TypeError
            If `X` is invalid, or its column count differs from that of the training data.
        """
        return inputs.read_new_samples(X, self.weights.size) @ self.weights + self.intercept


def canonicalize_svm_solution(r: Array, b: float, alpha: Array, y: Array, cost: Array) -> tuple[float, Array, Array]:
    """Return the intercept, the multipliers and the support vector indices, in a form independent of the solver.

    `r = 1 - y * score` has the margin residuals at the intercept `b`. `y` has the labels as -1 and +1, and the
    multipliers `alpha` belong in `[0, cost]`.
    """
    alpha = np.clip(alpha, 0.0, cost)
    # By complementary slackness, `alpha` or the margin slack `-r` is zero. Treat the smaller one as solver error.
    alpha[alpha <= -r * alpha.max()] = 0.0
    if abs(alpha @ y) > TIE_TOL * alpha.sum():
        alpha = balance_multipliers(alpha, cost, y)
    if not has_free_multiplier(alpha, cost):  # the optimal intercepts may form an interval, so take its midpoint
        b += find_best_intercept(r, y, cost)
    return b, alpha, np.flatnonzero(alpha)
