"""The base class of the estimators: input validation, class weights and pickling."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cvxcases._utils.linalg import Array, Matrix, Vector
from cvxcases.cases import inputs
from cvxcases.cases.inputs import LabelsLike, MatrixLike, VectorLike
from cvxcases.estimators import pickles
from cvxcases.verification.certificate import Certificate

VALIDATION_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """Base class of a classifier that solves binary subproblems, and has a certificate for each.

    An instance is fitted once it has `intercept_`, so `fit` must set that attribute after every step that can fail.
    """

    class_weight: Any
    certificates_: Sequence[Certificate]

    def _prepare_fit(
        self, X: MatrixLike, y: LabelsLike, sample_weight: VectorLike | None
    ) -> tuple[Matrix, Array, Vector]:
        """Discard the previous fit, validate the training data, and set `classes_` and `class_weight_`.

        Return the samples, the index of each one's class in `classes_`, and the sample weights. A class whose weights
        are all zero is omitted from `classes_`, and its samples get an arbitrary valid index.
        """
        fitted_attributes = [name for name in vars(self) if name.endswith("_")]
        for name in fitted_attributes:
            delattr(self, name)

        inputs.reject_masked("X", X)
        inputs.reject_masked("y", y)
        try:
            samples, labels = self._validate_training_data(X, y)
        except ValueError as error:  # scikit-learn's messages do not always name an argument
            hint = " Is X transposed? Its rows must be the samples." if "numbers of samples" in str(error) else ""
            raise ValueError(f"X or y is invalid: {error}{hint}") from error
        # This check is slow, and integer-valued labels always pass it.
        if labels.dtype.kind not in "biuf" or (labels % 1).any():
            check_classification_targets(labels)

        weights = inputs.read_weights(sample_weight, len(labels))
        has_weight = weights > 0
        self.classes_ = np.unique(labels[has_weight])
        class_count = len(self.classes_)
        if class_count < 2:  # scikit-learn's estimator checks match "1 class", "weight" and "zero" in this message
            raise ValueError(f"y has only {class_count} class with a nonzero sample_weight; two are required.")

        self.class_weight_ = np.ones(class_count)
        if self.class_weight is not None:
            self.class_weight_ = compute_class_weight(
                self.class_weight, classes=self.classes_, y=labels[has_weight], sample_weight=weights[has_weight]
            )
        if not (np.isfinite(self.class_weight_) & (self.class_weight_ > 0)).all():
            raise ValueError(f"class_weight must be positive and finite for every class, not {self.class_weight!r}.")

        class_indices = np.searchsorted(self.classes_, labels).clip(max=class_count - 1)
        return samples, class_indices, weights

    def _validate_training_data(self, X: MatrixLike, y: LabelsLike) -> tuple[Matrix, Array]:
        """Return the training data `X` and `y` after scikit-learn's validation, which also records the features."""
        if _can_skip_check_array(X, ndim=2) and _can_skip_check_array(y, ndim=1) and len(y) == len(X):
            return validate_data(self, X, y, skip_check_array=True)
        samples, labels = validate_data(self, X, y, **VALIDATION_OPTIONS)
        return _canonicalize_samples(samples), labels

    def _validate_prediction_data(self, X: MatrixLike) -> Matrix:
        """Return the prediction input `X` as a matrix, after validating it against the training features."""
        check_is_fitted(self)
        inputs.reject_masked("X", X)
        if _can_skip_check_array(X, ndim=2):
            return validate_data(self, X, reset=False, skip_check_array=True)
        return _canonicalize_samples(validate_data(self, X, reset=False, **VALIDATION_OPTIONS))

    def __getstate__(self) -> dict[str, Any]:
        return pickles.serialize_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.deserialize_state(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "intercept_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _can_skip_check_array(array: Any, ndim: int) -> TypeGuard[Array]:
    """Return whether `array` has `ndim` dimensions and would pass scikit-learn's `check_array` unchanged.

    That check takes a fifth of the run time of a call on small data.
    """
    if type(array) is not np.ndarray or array.ndim != ndim or not array.size:
        return False
    if array.dtype == np.float64:
        return inputs.has_finite_squares(array)
    return ndim == 1 and array.dtype.kind in "biu"  # boolean or integer labels


def _canonicalize_samples(X: Matrix) -> Matrix:
    """Return `X` as a dense array, or as a CSR array in canonical format. Raise `ValueError` if its squares overflow.

    The data is copied only if it is sparse and has duplicate or unsorted indices.
    """
    if sp.issparse(X):
        X = sp.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    entries = X.data if sp.issparse(X) else X
    if not inputs.has_finite_squares(entries):
        raise inputs.build_overflow_error("X", entries)
    return X
