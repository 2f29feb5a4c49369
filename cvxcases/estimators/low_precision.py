"""A linear classifier with low-precision integer weights."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import start_deadline
from cvxcases._utils.linalg import Array, Matrix, Vector, subtract_row
from cvxcases._utils.threads import estimate_newton_work, limit_blas_threads
from cvxcases.cases import inputs
from cvxcases.cases.hinge.bounds import bound_integer_loss, bound_suboptimality
from cvxcases.cases.hinge.robust_model import RobustResult, robust_classifier
from cvxcases.cases.inputs import LabelsLike, MatrixLike, VectorLike
from cvxcases.cases.problem import CaseProblem
from cvxcases.duality.multipliers import duals
from cvxcases.estimators.base import CertifiedClassifier
from cvxcases.estimators.integer_search import FeatureMatrix, IntegerSearch, ScaledWeights
from cvxcases.solving.candidates import rank_certificate
from cvxcases.solving.solve import solve
from cvxcases.verification.certificate import Certificate

# A relative improvement over the constant classifier that is below this is within a certificate's tolerance.
MIN_RELATIVE_IMPROVEMENT = 1e-6
# With more features, the bounds on the weights can make the robust problem many times slower, so it is solved only if
# the guarantee requires it.
MAX_ROBUST_FEATURE_COUNT = 100
COARSE_GRID_HINT = (
    "The unrounded weights predict more than one class, so the grid is too coarse: increase bits, or set step='auto' "
    "and standardize=True."
)
NO_SIGNAL_HINT = (
    "So are the optimal unrounded weights, and more bits will not help. The features may have no linear signal, a "
    "class may be too rare (try class_weight='balanced'), or ridge may be too large."
)


class LowPrecisionClassifier(CertifiedClassifier):
    """A linear classifier with `bits`-wide integer weights and a verified bound on its training loss.

    The scores are::

        (X / scale_) @ integer_weights_.T * step_ + intercept_

    which equals `X @ coef_.T + intercept_`. There is one row of weights for each class (one-vs-rest), or a single row
    for two classes. Each row approximately minimizes the objective::

        mean hinge loss + ridge |step * integers|^2 / 2

    Parameters
    ----------
    bits : int, default 8
        The width of a signed weight, from 2 to 32. The magnitude of each integer is at most `2^(bits-1) - 1`.
    step : float or "auto", default "auto"
        The quantization step, which must be positive. "auto" optimizes it together with the integers.
    ridge : float or "auto", default "auto"
        The nonnegative coefficient of the L2 penalty. "auto" is `1 / sum(sample_weight)`, as in an SVM with `C = 1`.
    standardize : bool, default True
        Whether to divide each feature by its standard deviation, so that one step is suitable for all features.
    fit_intercept : bool, default True
        Whether to fit an intercept. The intercept is never rounded.
    class_weight : dict, "balanced" or None, default None
        A positive multiplier of the sample weights for each class, as in scikit-learn.

    Attributes
    ----------
    integer_weights_ : ndarray of shape (n_rows, n_features)
        The integer weights, in the smallest signed dtype for `bits`. `n_rows` is 1 for two classes, and otherwise
        `n_classes`.
    step_ : ndarray of shape (n_rows,)
        The quantization step of each row.
    scale_ : ndarray of shape (n_features,)
        The divisor of each feature. It is 1 for a constant feature, and for all features without `standardize`.
    coef_ : ndarray of shape (n_rows, n_features)
        The weights in the units of `X`: `step_[:, None] * integer_weights_ / scale_`.
    intercept_ : ndarray of shape (n_rows,)
        The intercept of each row.
    guarantee_ : ndarray of shape (n_rows,)
        For each row, a verified upper bound on its mean hinge loss on the training data, and so on its training error.
    suboptimality_ : ndarray of shape (n_rows,)
        For each row, a verified upper bound on its objective minus the objective of the optimal integer weights.
    certificates_ : list of Certificate
        For each row, the certificate of the unrounded problem.
    certificate_ : Certificate
        The weakest of `certificates_`.
    n_iter_ : ndarray of shape (n_rows,)
        For each row, the solver's iteration count on the unrounded problem.
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of the samples with a positive weight.
    class_weight_ : ndarray of shape (n_classes,)
        The weight of each class.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The feature names. It is set only if the training data has column names that are all strings.

    Examples
    --------
    >>> model = LowPrecisionClassifier(bits=4).fit([[0], [10], [40], [50]], [0, 0, 1, 1])
    >>> model.integer_weights_.dtype, model.predict([[5], [45]]).tolist(), model.certificate_.ok
    (dtype('int8'), [0, 1], True)
    """

    def __init__(
        self,
        bits: int = 8,
        *,
        step: float | Literal["auto"] = "auto",
        ridge: float | Literal["auto"] = "auto",
        standardize: bool = True,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
    ) -> None:
        self.bits = bits
        self.step = step
        self.ridge = ridge
        self.standardize = standardize
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight

    def fit(self, X: MatrixLike, y: LabelsLike, sample_weight: VectorLike | None = None) -> Self:
        """Solve the unrounded problem, search for integer weights, and bound their loss.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The training samples.
        y : array_like of shape (n_samples,)
            The label of each sample.
        sample_weight : array_like of shape (n_samples,), optional
            The nonnegative weight of each sample. A weight of `k` is equivalent to `k` copies of the sample.

        Returns
        -------
        LowPrecisionClassifier
            This estimator, fitted.

        Raises
        ------
        ValueError, TypeError
            If the data or a parameter is invalid.

        Warns
        -----
        UserWarning
            If the classifier predicts the same class for every training sample.
        """
        bits = inputs.read_integer("bits", self.bits, 2, 32)
        step = None if self.step == "auto" else inputs.Hyperparameter("step", self.step, may_be_zero=False).value
        samples, class_indices, sample_weights = self._prepare_fit(X, y, sample_weight)
        with start_deadline(), limit_blas_threads(estimate_newton_work(samples)):
            offset, self.scale_ = self._compute_offset_and_scale(samples, sample_weights)
            features = FeatureMatrix(subtract_row(samples, offset) / self.scale_)
            sample_weights = sample_weights * self.class_weight_[class_indices]
            ridge = 1 / sample_weights.sum() if self.ridge == "auto" else inputs.read_scalar("ridge", self.ridge)
            cost = sample_weights / sample_weights.sum()

            # One binary problem for each row of weights.
            positive_classes = range(len(self.classes_)) if len(self.classes_) > 2 else [1]
            signs = np.array([np.where(class_indices == k, 1.0, -1.0) for k in positive_classes])
            searches = [IntegerSearch(features, row, cost, ridge, bits, self.fit_intercept, step) for row in signs]
            fits = [_fit_binary_problem(search) for search in searches]
            rounded_rows, unrounded_rows, certificates, iteration_counts = zip(*fits, strict=True)

            self.certificates_ = list(certificates)
            self.certificate_ = max(certificates, key=rank_certificate)
            self.n_iter_ = np.array(iteration_counts)
            integer_dtype = np.min_scalar_type(-searches[0].max_integer)
            self.integer_weights_ = np.array([row.q for row in rounded_rows], integer_dtype)
            self.step_ = np.array([row.step for row in rounded_rows])
            standardized_coef = self.step_[:, None] * self.integer_weights_
            self.coef_ = standardized_coef / self.scale_
            self.intercept_ = np.array([row.b for row in rounded_rows]) - self.coef_ @ offset

            self.guarantee_ = bound_integer_loss(samples, signs, sample_weights, self.coef_, self.intercept_)
            lower_bounds = np.array([certificate.lower for certificate in certificates])
            self.suboptimality_ = bound_suboptimality(self.guarantee_, ridge, standardized_coef, lower_bounds)
            if _is_prediction_constant(searches, rounded_rows):
                hint = NO_SIGNAL_HINT if _is_prediction_constant(searches, unrounded_rows) else COARSE_GRID_HINT
                warnings.warn(f"The classifier is no better than predicting one class. {hint}", stacklevel=2)
        return self

    def decision_function(self, X: MatrixLike) -> Array:
        """Compute the scores `X @ coef_.T + intercept_`.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            The score of each class, or for two classes the score of `classes_[1]`.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator is not fitted.
        ValueError, TypeError
            If `X` is invalid, or its features differ from those of the training data.
        """
        samples = self._validate_prediction_data(X)
        with limit_blas_threads(samples.size):
            scores = samples @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: MatrixLike) -> Array:
        """Predict the label of each sample.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The class with the highest score. For two classes, it is `classes_[1]` where the score is positive.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator is not fitted.
        ValueError, TypeError
            If `X` is invalid, or its features differ from those of the training data.
        """
        scores = self.decision_function(X)
        class_indices = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)
        return self.classes_[class_indices]

    def _compute_offset_and_scale(self, X: Matrix, sample_weights: Vector) -> tuple[Vector, Vector]:
        """Return the offset and the scale of each feature, such that training uses `(X - offset) / scale`.

        Centering prevents the rounding error of a weight from shifting every score. A feature that is mostly zero is
        not centered, so that sparse data stays sparse.
        """
        fractions = sample_weights / sample_weights.sum()
        mean = fractions @ X
        nonzero_fraction = fractions @ (X != 0)
        if sp.issparse(X):
            squared_deviations = sp.csr_array(((X.data - mean[X.indices]) ** 2, X.indices, X.indptr), X.shape)
            stored_fraction = fractions @ sp.csr_array((np.ones(X.nnz), X.indices, X.indptr), X.shape)
            implicit_zero_fraction = np.where(stored_fraction < 1 - 1e-12, 1 - stored_fraction, 0.0)
            variance = fractions @ squared_deviations + implicit_zero_fraction * mean**2
        else:
            variance = fractions @ (X - mean) ** 2
        is_nonconstant = variance > (1e-14 * mean) ** 2
        scale = np.where(is_nonconstant & bool(self.standardize), np.sqrt(variance), 1.0)
        offset = np.where((nonzero_fraction > 0.501) & bool(self.fit_intercept), mean, 0.0)
        return offset, scale


def _build_robust_problem(search: IntegerSearch, step: float) -> CaseProblem[RobustResult]:
    """Return the robust problem on the data of `search`, for rounding to `step`. Zero gives the unrounded problem."""
    return robust_classifier(
        search.features.Z,
        search.y,
        step / 2,
        bits=search.bits if step else None,
        ridge=search.ridge,
        fit_intercept=search.fit_intercept,
        sample_weight=search.cost,
    )


def _fit_binary_problem(search: IntegerSearch) -> tuple[ScaledWeights, ScaledWeights, Certificate, int]:
    """Return the integer weights, the unrounded weights, and the unrounded solve's certificate and iteration count."""
    problem = _build_robust_problem(search, 0.0)
    certificate = solve(problem)
    iteration_count = problem.solver_stats.num_iters
    optimum = problem.result
    unrounded = ScaledWeights(optimum.weights, 1.0, optimum.intercept)

    constant = search.build_constant_classifier()
    if search.compute_objective(unrounded) >= (1 - MIN_RELATIVE_IMPROVEMENT) * search.compute_loss(constant):
        return constant, constant, certificate, iteration_count  # the unrounded weights are only solver error

    rounded = search.find_integer_weights(optimum.weights, optimum.intercept)
    # The multipliers of the unrounded problem are feasible in the robust dual too, with this objective value.
    robust_lower_bound = problem.value + rounded.step / 2 * duals(problem)["margin"] @ search.features.row_norms
    if len(rounded.q) <= MAX_ROBUST_FEATURE_COUNT or search.compute_loss(rounded) > robust_lower_bound:
        rounded = _select_against_robust_solution(search, rounded)
    return rounded, unrounded, certificate, iteration_count


def _select_against_robust_solution(search: IntegerSearch, candidate: ScaledWeights) -> ScaledWeights:
    """Return `candidate`, or the rounded solution of the robust problem with the same step.

    The robust solution is selected if its objective is lower, or if the loss of `candidate` exceeds the robust bound.
    """
    problem = _build_robust_problem(search, candidate.step)
    solve(problem)
    quantized = problem.result.quantize()
    robust = ScaledWeights(quantized.integer_weights.astype(float), quantized.step, quantized.intercept)
    if search.compute_loss(candidate) <= quantized.guarantee:
        return min(candidate, robust, key=search.compute_objective)
    return robust


def _is_prediction_constant(searches: list[IntegerSearch], rows: Sequence[ScaledWeights]) -> bool:
    """Return whether the weight `rows` predict the same class for every training sample with a positive weight."""
    scores = np.array([search.compute_scores(row)[search.cost > 0] for search, row in zip(searches, rows, strict=True)])
    class_indices = scores.argmax(axis=0) if len(searches) > 1 else (scores > 0).astype(int)
    return not np.ptp(class_indices)
