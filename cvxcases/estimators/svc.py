"""`CertifiedSVC`: a replacement for scikit-learn's `SVC` that certifies the optimality of each fit."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Literal, ParamSpec, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import start_deadline
from cvxcases._utils.linalg import Array, Matrix, compute_squared_norms, split_into_slices, to_dense
from cvxcases._utils.log import is_logging_enabled, log_message
from cvxcases._utils.threads import limit_blas_threads
from cvxcases.cases import inputs
from cvxcases.cases.inputs import LabelsLike, MatrixLike, VectorLike
from cvxcases.cases.kernel.functions import (
    MAX_SCORE_COUNT,
    Kernel,
    OneVsOneScorer,
    copy_samples,
    get_shape,
    read_callable_kernel_samples,
)
from cvxcases.estimators.base import CertifiedClassifier
from cvxcases.estimators.pairs import OneVsOneSolver

# Centering is recommended if the mean of X accounts for more than this fraction of its sum of squares.
UNCENTERED_FRACTION = 0.9

# The parameters of `SVC` that `CertifiedSVC` does not have, with the advice for each.
UNSUPPORTED_SVC_PARAMETERS = {
    "probability": (
        "Leave it out. For predict_proba, wrap the estimator in sklearn.calibration.CalibratedClassifierCV, as in "
        "CalibratedClassifierCV(CertifiedSVC(), ensemble=False)."
    ),
    "tol": "Leave it out: every fit is solved to the fixed tolerance of its certificate.",
    "max_iter": "Leave it out: the solver sets its own iteration limits.",
    "shrinking": "Leave it out: the solver applies shrinking automatically.",
    "cache_size": "Leave it out: the solver has no kernel cache.",
    "random_state": "Leave it out: the solver uses a fixed seed.",
}

Parameters = ParamSpec("Parameters")


def _reject_unsupported_svc_parameters(init: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Decorate `__init__` to raise a `TypeError` with advice for the keywords in `UNSUPPORTED_SVC_PARAMETERS`.

    scikit-learn reads an estimator's parameters from the signature of `__init__`, which `wraps` preserves.
    """

    @wraps(init)
    def check_and_initialize(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        messages = [
            f"CertifiedSVC does not support SVC's parameter {name}={value!r}. {UNSUPPORTED_SVC_PARAMETERS[name]}"
            for name, value in kwargs.items()
            if name in UNSUPPORTED_SVC_PARAMETERS
        ]
        if messages:
            raise TypeError("\n".join(messages))
        init(*args, **kwargs)

    return check_and_initialize


class CertifiedSVC(CertifiedClassifier):
    """A support vector classifier like scikit-learn's `SVC`, solved exactly and with a certificate of optimality.

    Multiclass problems are handled one-vs-one. For each pair of classes, with labels `y_i` of -1 and 1 and the kernel's
    feature map `phi`, it solves::

        minimize  |w|^2 / 2 + C sum(max(0, 1 - y_i (w.phi(x_i) + b)))

    There is no `probability` parameter and no `predict_proba`. For probabilities, wrap the estimator in
    `sklearn.calibration.CalibratedClassifierCV`. Leave out `SVC`'s `tol`, `max_iter`, `shrinking`, `cache_size` and
    `random_state` too: every fit uses a fixed seed, and is solved to the tolerance of its certificate.
    `docs/estimators.md` lists every difference from `SVC`.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a unit of hinge loss, which is multiplied by the class and sample weights. It must be positive and
        finite.
    kernel : {"linear", "rbf", "poly", "precomputed"} or callable, default="rbf"
        "rbf" is `exp(-gamma |x - z|^2)`, and "poly" is `(gamma x.z + coef0)^degree`. A callable takes two sequences of
        samples and returns their kernel matrix.
    degree : int, default=3
        The degree of the "poly" kernel, at most 100.
    gamma : float or {"scale", "auto"}, default="scale"
        The coefficient of the "rbf" and "poly" kernels. "scale" is `1 / (n_features var(X))`, and "auto" is
        `1 / n_features`.
    coef0 : float, default=0.0
        The constant term of the "poly" kernel.
    class_weight : dict, "balanced" or None, default=None
        The factor of `C` for each class. "balanced" is inversely proportional to the class frequencies.
    verbose : bool, default=False
        Log a line as each pair of classes is solved, the iterations of a pair that is solved individually, and the
        progress of a long fit. The lines go to the logger "cvxcases" if it is configured for level INFO, and
        otherwise to standard output.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        With more than two classes, `decision_function` returns a column for each class ("ovr") or for each pair of
        classes ("ovo").
    break_ties : bool, default=False
        With more than two classes, resolve a tied vote by `decision_function`, instead of in favor of the first class.
        It requires `decision_function_shape="ovr"`.
    assume_psd : bool, default=False
        Assume that the kernel is positive semidefinite if it is too large to check, with more than 10,000 samples in a
        pair of classes.

    Attributes
    ----------
    certificates_ : sequence of Certificate
        A certificate for each pair of classes, in the order of `intercept_`.
    certificate_ : Certificate
        The weakest of `certificates_`.
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    class_weight_ : ndarray of shape (n_classes,)
        The factor of `C` for each class.
    support_ : ndarray of shape (n_SV,)
        The indices of the support vectors in the training data, sorted by class.
    support_vectors_ : ndarray, sparse matrix or sequence
        The support vectors. It is empty for a precomputed kernel.
    n_support_ : ndarray of shape (n_classes,)
        The number of support vectors in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_SV)
        The coefficients of the support vectors in the decision functions, in `SVC`'s layout.
    coef_ : ndarray of shape (n_pairs, n_features)
        The feature weights of each pair of classes. It exists only for the linear kernel.
    intercept_ : ndarray of shape (n_pairs,)
        The constant term of each decision function. `n_pairs` is `n_classes (n_classes - 1) / 2`.
    fit_status_ : int
        0 if every pair is certified, and otherwise 1.
    n_iter_ : ndarray of shape (n_pairs,)
        The number of solver steps for each pair of classes.
    shape_fit_ : tuple of int
        The shape of the training data.

    Raises
    ------
    TypeError
        If `probability`, `tol`, `max_iter`, `shrinking`, `cache_size` or `random_state` is passed.

    Examples
    --------
    >>> model = CertifiedSVC(kernel="linear").fit([[0], [1], [4], [5]], ["a", "a", "b", "b"])
    >>> model.predict([[3]]).tolist(), model.support_.tolist(), model.certificate_.ok
    (['b'], [1, 2], True)
    """

    @_reject_unsupported_svc_parameters
    def __init__(
        self,
        C: float = 1.0,
        *,
        kernel: str | Callable[[Any, Any], Any] = "rbf",
        degree: int = 3,
        gamma: float | Literal["scale", "auto"] = "scale",
        coef0: float = 0.0,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        verbose: bool = False,
        decision_function_shape: Literal["ovr", "ovo"] = "ovr",
        break_ties: bool = False,
        assume_psd: bool = False,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.class_weight = class_weight
        self.verbose = verbose
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.assume_psd = assume_psd

    def fit(self, X: MatrixLike, y: LabelsLike, sample_weight: VectorLike | None = None) -> Self:
        """Solve and certify the SVM of each pair of classes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training samples. For a precomputed kernel, the square kernel matrix. For a callable kernel, any
            sequence of samples that it accepts.
        y : array-like of shape (n_samples,)
            The label of each sample.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative weights. A weight of 2 is equivalent to repeating the sample.

        Returns
        -------
        CertifiedSVC
            This estimator, fitted.

        Raises
        ------
        ValueError, TypeError
            If the data or a parameter is invalid, or the kernel is indefinite.

        Warns
        -----
        ConvergenceWarning
            If the solution of any pair of classes could not be certified.
        """
        samples, class_indices, sample_weights = self._prepare_fit(X, y, sample_weight)
        self._validate_voting_parameters()
        if isinstance(self.C, float) and math.isinf(self.C):
            raise ValueError(
                f"C must be finite, not {self.C}. For the exact hard-margin SVM, use a C that no entry of dual_coef_ "
                "reaches."
            )
        C = inputs.Hyperparameter("C", self.C, may_be_zero=False).value
        cost = C * sample_weights * self.class_weight_[class_indices]
        class_count, verbose = len(self.classes_), bool(self.verbose)
        # In kernel entries. The second term stands for the fixed overhead of each pair.
        work_estimate = len(class_indices) ** 2 * 2 + (class_count * 25) ** 2
        with start_deadline(verbose=verbose), limit_blas_threads(work_estimate), np.errstate(all="ignore"):
            self._kernel = Kernel.from_arguments(
                self.kernel, self.gamma, self.degree, self.coef0, self.assume_psd, samples, sample_weights
            )
            solver = OneVsOneSolver(self._kernel, samples, class_indices, cost, class_count)
            for solved_pairs in solver.solve_pairs():
                if is_logging_enabled(verbose):
                    self._log_solved_pairs(solver, solved_pairs)
            self.certificates_ = solver.certificates
            self.certificate_ = solver.certificates.find_worst_certificate()
            if not self.certificate_.ok:
                self._report_uncertified_fit(samples)
            self._store_solution(solver, samples, class_indices)
        return self

    def _log_solved_pairs(self, solver: OneVsOneSolver, pairs: Array) -> None:
        for pair in pairs:
            first, second = self.classes_[[solver.first_classes[pair], solver.second_classes[pair]]].tolist()
            step_count, gap = solver.step_counts[pair], solver.certificates[pair].gap
            log_message(f"{first!r} against {second!r}: {step_count:,} iterations, gap {gap:.1e}", bool(self.verbose))

    def _report_uncertified_fit(self, X: Matrix) -> None:
        """Warn with the probable cause. Raise `ValueError` if uncentered `X` left no digit of the optimum verified."""
        if "assume_psd" in self.certificate_.reason:
            warnings.warn(
                f"The fit could not be certified: {self.certificate_.reason}", ConvergenceWarning, stacklevel=3
            )
            return
        advice = "Standardize X, or lower C."
        if self.kernel == "poly" and _is_far_from_origin(X):
            advice = "X is so far from the origin that kernel='poly' loses its significant digits: center X first."
            if not self.certificate_.gap < 1:
                raise ValueError(advice)
        elif self.kernel == "precomputed" and X.dtype.kind in "iu":
            advice = "If X was rounded to integers, that can make it indefinite: pass it unrounded. Otherwise lower C."
        message = f"The fit could not be certified: its gap is {self.certificate_.gap:.1e}. {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _store_solution(self, solver: OneVsOneSolver, X: Matrix, class_indices: Array) -> None:
        """Set the fitted attributes in `SVC`'s layout.

        Support vectors are sorted by class. With more than two classes, a positive score predicts the first of a pair.
        """
        class_count = len(self.classes_)
        sign = 1.0 if class_count == 2 else -1.0
        support = solver.find_support_rows()
        self.support_ = support.astype(np.int32)
        self.n_support_ = np.bincount(class_indices[support], minlength=class_count).astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if self.kernel == "precomputed" else copy_samples(X, support)
        self._coef = sign * solver.compute_linear_weights() if self.kernel == "linear" else None
        self.shape_fit_ = get_shape(X)
        self.fit_status_ = int(not self.certificate_.ok)
        self.n_iter_ = solver.step_counts
        self.dual_coef_ = np.ascontiguousarray(sign * solver.coefficients[support].T) + 0.0  # turns -0.0 into 0.0
        self.intercept_ = sign * solver.certificates.measurements.b

    @property
    def coef_(self) -> Array:
        """The feature weights of each pair of classes, for the linear kernel.

        Returns
        -------
        ndarray of shape (n_pairs, n_features)
            A dense copy of the weights.

        Raises
        ------
        AttributeError
            If the kernel is not linear.
        NotFittedError
            If the estimator is not fitted.
        """
        check_is_fitted(self)
        if self._coef is None:
            raise AttributeError("coef_ exists only for the linear kernel.")
        return to_dense(self._coef).copy()

    def decision_function(self, X: MatrixLike) -> Array:
        """Return the scores of the samples in `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The samples. For a precomputed kernel, the kernel matrix with a column for each training sample. For a
            callable kernel, any sequence of samples that it accepts.

        Returns
        -------
        ndarray
            With two classes, one score for each sample, which is positive for `classes_[1]`. With more, a row for each
            sample, and a column for each class or for each pair of classes, as `decision_function_shape` specifies.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError, TypeError
            If `X`, `decision_function_shape` or `break_ties` is invalid.
        """
        check_is_fitted(self)
        self._validate_voting_parameters()
        class_count = len(self.classes_)
        if class_count == 2:
            return self._compute_scores(X, lambda scores: scores[0])
        if self.decision_function_shape == "ovo":
            return self._compute_scores(X, lambda scores: scores).T
        return self._compute_scores(X, lambda scores: _count_votes(scores, class_count, True)).T

    def predict(self, X: MatrixLike) -> Array:
        """Return the class with the most one-vs-one votes for each sample in `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The samples, as for `decision_function`.

        Returns
        -------
        ndarray of shape (n_samples,)
            A label from `classes_` for each sample.

        Raises
        ------
        NotFittedError
            If the estimator is not fitted.
        ValueError, TypeError
            If `X`, `decision_function_shape` or `break_ties` is invalid.
        """
        check_is_fitted(self)
        self._validate_voting_parameters()
        class_count = len(self.classes_)
        if class_count == 2:
            return self.classes_[self._compute_scores(X, lambda scores: scores[0] > 0).astype(np.intp)]
        break_ties = bool(self.break_ties)
        class_indices = self._compute_scores(
            X, lambda scores: _count_votes(scores, class_count, break_ties).argmax(axis=0)
        )
        return self.classes_[class_indices]

    def _compute_scores(self, X: MatrixLike, reduce_scores: Callable[[Array], Array]) -> Array:
        """Return `reduce_scores` of the scores, which have a row for each pair and a column for each sample.

        It is applied to one chunk of samples at a time, and the results are concatenated along the last axis.
        """
        samples = self._validate_prediction_data(X)
        sample_count, intercepts = get_shape(samples)[0], self.intercept_
        if self._coef is not None:
            with limit_blas_threads(samples.size):
                results = []
                for chunk in split_into_slices(sample_count, 1 + MAX_SCORE_COUNT // len(intercepts)):
                    scores = np.add(to_dense(samples[chunk] @ self._coef.T).T, intercepts[:, None], order="C")
                    results.append(reduce_scores(scores))
                return np.concatenate(results, axis=-1)
        support_vectors = self.support_ if self._kernel.kind == "precomputed" else self.support_vectors_
        support_classes = np.repeat(np.arange(len(self.classes_)), self.n_support_)
        scorer = OneVsOneScorer(np.ascontiguousarray(self.dual_coef_.T), support_classes, intercepts)
        return scorer.compute_scores(self._kernel.build_matrix(support_vectors, samples), sample_count, reduce_scores)

    def _validate_voting_parameters(self) -> None:
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError(f"decision_function_shape must be 'ovr' or 'ovo', not {self.decision_function_shape!r}.")
        if self.break_ties not in (True, False):
            raise ValueError(f"break_ties must be True or False, not {self.break_ties!r}.")
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")

    def _validate_training_data(self, X: MatrixLike, y: LabelsLike) -> tuple[Matrix, Array]:
        if callable(self.kernel):
            samples = read_callable_kernel_samples(X)
            check_consistent_length(samples, y)
            if len(get_shape(samples)) == 2:
                validate_data(self, samples, y, skip_check_array=True)  # records the number and names of the columns
            return samples, column_or_1d(y, warn=True)
        samples, labels = super()._validate_training_data(X, y)
        if self.kernel == "precomputed" and isinstance(X, np.ndarray) and X.dtype.kind in "iu":
            return np.asarray(X), labels  # the integer type tells the semidefiniteness test to allow for rounding
        return samples, labels

    def _validate_prediction_data(self, X: MatrixLike) -> Matrix:
        if not callable(self._kernel.kind):
            return super()._validate_prediction_data(X)
        if hasattr(self, "n_features_in_"):
            validate_data(self, X, reset=False, skip_check_array=True)
        return read_callable_kernel_samples(X, self.support_vectors_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _is_far_from_origin(X: Matrix) -> bool:
    return np.square(X.mean(axis=0)).sum() > UNCENTERED_FRACTION * compute_squared_norms(X, axis=1).mean()


@jit
def _count_votes(scores: Array, class_count: int, add_confidence: bool) -> Array:
    """Return the votes for each class and sample, from `scores` that are positive for the first class of a pair.

    With `add_confidence`, the sum of a class's scores is mapped into (-1/3, 1/3) and added to its votes, as in `SVC`.
    """
    votes, confidence = np.zeros((class_count, scores.shape[1])), np.zeros((class_count, scores.shape[1]))
    pair = 0
    for first in range(class_count):
        for second in range(first + 1, class_count):
            for i in range(scores.shape[1]):  # a separate loop for each class, so that both vectorize
                votes[first, i] += 1.0 if scores[pair, i] >= 0 else 0.0
                confidence[first, i] += scores[pair, i]
            for i in range(scores.shape[1]):
                votes[second, i] += 0.0 if scores[pair, i] >= 0 else 1.0
                confidence[second, i] -= scores[pair, i]
            pair += 1
        if add_confidence:
            for i in range(scores.shape[1]):
                votes[first, i] += confidence[first, i] / (3 * (abs(confidence[first, i]) + 1))
    return votes
