"""The soft-margin support vector machine with a kernel `K_ij = k(x_i, x_j)`, which is solved through its dual.

    max  sum(alpha) - (alpha y)' K (alpha y) / 2    s.t.  0 <= alpha <= C,   alpha.y = 0

The classifier is `sum_i alpha_i y_i k(x_i, x) + b`, where `b` is the multiplier of the last constraint. If `K` is
semidefinite only where `alpha.y = 0`, the model uses its `AnchoredMatrix`, and that multiplier is the intercept for
the anchored matrix.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy.sparse.linalg import LinearOperator, minres

from cvxcases._utils.limits import get_remaining_seconds, require_memory
from cvxcases._utils.linalg import Array, Matrix, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.internals import LazySymmetric, wrap_constant
from cvxcases.cases import inputs
from cvxcases.cases.classifiers import Classifier, canonicalize_svm_solution
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.hinge.kkt import SvmPoint
from cvxcases.cases.inputs import HyperparameterLike, LabelsLike, MatrixLike, VectorLike
from cvxcases.cases.kernel.bounds import (
    NEGLIGIBLE_ERROR,
    KernelScores,
    SvmBatch,
    SvmMeasurements,
    measure_with_multipliers,
)
from cvxcases.cases.kernel.decomposition import run_decomposition
from cvxcases.cases.kernel.functions import (
    Kernel,
    OneVsOneScorer,
    copy_samples,
    get_shape,
    read_callable_kernel_samples,
)
from cvxcases.cases.problem import CachedData
from cvxcases.solving.candidates import select_best_candidate
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.report import OptimalityReport, build_certificate
from cvxcases.verification.tolerance import DEFAULT_TOL

TARGET_GAP = DEFAULT_TOL / 3  # a solution with a larger gap is refined, with scores in double-double precision
MAX_FIT_COUNT = 4  # each fit after the first is a step of iterative refinement
MAX_MINRES_ITERATIONS = 100


class KernelDual(CaseFormulation[SvmPoint, "KernelSvmResult"]):
    """The CVXPY model of the dual. Its kernel matrix is computed only if CVXPY reads the entries."""

    point_type = SvmPoint

    def __init__(self, data: KernelSvmData) -> None:
        n = len(data.sample_weights)
        K = LazySymmetric(data.compute_dense_matrix, n, "K")
        y = wrap_constant(data.labels.y, "y")
        C = data.C.expr
        alpha = cp.Variable(n, name="alpha")
        is_unweighted = (data.sample_weights == 1).all()

        self.objective = cp.Maximize(cp.sum(alpha) - cp.quad_form(cp.multiply(y, alpha), K, assume_PSD=True) / 2)
        self.constraints = {
            "alpha_min": alpha >= 0,
            "alpha_max": alpha <= (C if is_unweighted else C * wrap_constant(data.sample_weights, "sample_weight")),
            "balance": y @ alpha == 0,
        }

        surplus, xi, b = self.constraints.values()
        self.fields = {"alpha": alpha, "surplus": surplus, "xi": xi, "b": b}
        self.data, self.settings, self.nonzero_count = data, (data.C,), n * n

    def generate_candidates(self) -> Iterator[tuple[SvmPoint, int]]:
        yield self.data.solve_dual()

    def discard_warm_start(self) -> None:
        self.data.warm_start = np.zeros(len(self.data.sample_weights))
        self.data.scores.compute_scores(self.data.warm_start)  # resets the scores, which are updated incrementally

    def build_report(self, point: SvmPoint) -> OptimalityReport:
        scores = self.data.scores
        batch = _build_single_problem_batch(scores, self.data.labels.y, self.data.cost)
        measurements, box_conditions = measure_with_multipliers(scores, batch, point, self.data.solve_kernel_system)
        return measurements.build_report(0, box_conditions, scores.matrix.unverified_assumption)

    def build_result(self, point: SvmPoint) -> KernelSvmResult:
        X, labels, kernel = self.data.X, self.data.labels, self.data.kernel
        b, alpha, support = canonicalize_svm_solution(
            point.xi - point.surplus, point.b, point.alpha, labels.y, self.data.cost
        )
        support_vectors = support if kernel.kind == "precomputed" else copy_samples(X, support)
        coefficients = (alpha * labels.y)[support]
        b += float(self.data.scores.matrix.compute_intercept_terms(coefficients, support).sum())
        feature_count = get_shape(X)[-1]
        return KernelSvmResult(labels.classes, b, alpha, support, kernel, support_vectors, coefficients, feature_count)


def _copy_callable_kernel_samples(X: Any) -> Any:
    """Return a validated copy of `X`. As in every builder, nested lists of numbers are converted to a matrix."""
    if isinstance(X, list | tuple):
        with suppress(ValueError):  # ragged lists stay as they are
            array = np.asarray(X)
            if array.ndim == 2 and array.dtype.kind in "biuf":
                X = array
    X = read_callable_kernel_samples(X)
    return copy_samples(X, np.arange(get_shape(X)[0]))


@dataclass(frozen=True, eq=False)
class KernelSvmResult(Classifier):
    """A trained kernel SVM, which is the `result` of `svm_dual` with any kernel other than "linear".

    Attributes
    ----------
    classes : ndarray of shape (2,)
        The two labels. A positive score predicts `classes[1]`.
    intercept : float
        The constant term of the decision function.
    alpha : ndarray of shape (n_samples,)
        The dual variable of each training sample.
    support : ndarray of int
        The indices of the support vectors, which are the training samples whose `alpha` is nonzero.
    """

    intercept: float
    alpha: Vector = field(repr=False)
    support: Array
    _kernel: Kernel = field(repr=False)
    _support_vectors: Matrix = field(repr=False)  # for "precomputed", their indices
    _coefficients: Vector = field(repr=False)  # `alpha y` on the support
    _feature_count: int = field(repr=False)

    @property
    def weights(self) -> Vector:
        """Not available, because only the linear kernel has a weight for each feature.

        Raises
        ------
        AttributeError
            Always. Use `alpha` or `decision_function`.
        """
        raise AttributeError("weights exist only for the linear kernel; use alpha or decision_function.")

    def decision_function(self, X: MatrixLike) -> Vector:
        """Return the score `sum_i alpha_i y_i k(x_i, x) + intercept` of each sample `x`.

        Parameters
        ----------
        X : array-like or sparse matrix
            A sample in each row. For a precomputed kernel, the kernel matrix with a row for each new sample and a
            column for each training sample. For a callable kernel, a sequence of samples that it accepts.

        Returns
        -------
        ndarray of shape (n_samples,)
            The scores. A positive score predicts `classes[1]`.

        Raises
        ------
        ValueError, TypeError
            If `X` is invalid, or its number of columns differs from that of the training data.
        """
        if callable(self._kernel.kind):
            samples = read_callable_kernel_samples(X, self._support_vectors)
        else:
            samples = inputs.read_new_samples(X, self._feature_count)
        scorer = OneVsOneScorer(self._coefficients[:, None], np.zeros_like(self.support), np.array([self.intercept]))
        matrix = self._kernel.build_matrix(self._support_vectors, samples)
        return scorer.compute_scores(matrix, get_shape(samples)[0])[0]


class KernelSvmData(CachedData):
    """The validated arguments of `svm_dual`. `kernel_arguments` are passed to `Kernel.from_arguments`."""

    def __init__(
        self, X: Any, y: LabelsLike, C: HyperparameterLike, sample_weight: VectorLike | None, **kernel_arguments: Any
    ) -> None:
        is_callable = callable(kernel_arguments["kind"])
        self.X = _copy_callable_kernel_samples(X) if is_callable else inputs.read_matrix("X", X)
        shape = get_shape(self.X)
        self.labels = inputs.Labels.from_values(y, (shape[0], shape[-1]))
        self.sample_weights = inputs.read_sample_weights(sample_weight, self.labels)
        self.kernel = Kernel.from_arguments(X=self.X, sample_weights=np.sign(self.sample_weights), **kernel_arguments)
        self.C = inputs.Hyperparameter("C", C, may_be_zero=False)
        # `alpha y / cost` at the previous solution, from which the next solve of a parameter sweep starts.
        self.warm_start = np.zeros(len(self.sample_weights))
        _ = self.scores  # rejects an invalid kernel now, not at the first solve

    @cached_property
    def scores(self) -> KernelScores:
        return KernelScores(self.kernel.build_training_matrix(self.X, np.arange(len(self.sample_weights))))

    @property
    def cost(self) -> Vector:
        """The upper bound on each `alpha`."""
        return self.C.value * self.sample_weights

    def solve_dual(self) -> tuple[SvmPoint, int]:
        """Return the solution with its multipliers, and the number of SMO steps. Update `warm_start`."""
        y, cost = self.labels.y, self.cost
        fit, _ = solve_kernel_svm(self.scores, y, cost, self.warm_start * cost)
        s = fit.s
        self.warm_start = np.divide(s, cost, out=np.zeros(len(s)), where=(cost > 0) & np.isfinite(s))
        alpha, b = np.abs(s), float(fit.measurements.b[0])
        shortfalls = 1 - y * (self.scores.compute_scores(s).value + b)
        xi = np.where(alpha == cost, np.maximum(shortfalls, 0.0), 0.0)
        surplus = np.where(alpha == 0, np.maximum(-shortfalls, 0.0), 0.0)
        return SvmPoint(b=b, xi=xi, alpha=alpha, surplus=surplus), fit.step_count

    def solve_kernel_system(self, rhs: Vector) -> Vector:
        """Return an approximate solution `v` of `K v = rhs`, by MINRES."""
        rows = np.arange(len(rhs))
        K = LinearOperator((len(rows), len(rows)), partial(self.scores.matrix.multiply_vector, rows, rows), dtype=float)
        return minres(K, rhs, rtol=1e-8, maxiter=MAX_MINRES_ITERATIONS)[0]

    def compute_dense_matrix(self) -> Array:
        """Return all of `K`, which only CVXPY requires."""
        n = len(self.sample_weights)
        require_memory(8 * n * n, f"The {n:,} x {n:,} kernel matrix of X", "Call solve() with no solver named.")
        return self.scores.matrix.compute_block(np.arange(n))


class KernelFit(NamedTuple):
    """A candidate solution `s = alpha y`, its bounds and residuals, and the number of SMO steps that found it."""

    s: Vector
    measurements: SvmMeasurements
    step_count: int


def solve_kernel_svm(scores: KernelScores, y: Vector, cost: Vector, initial_s: Vector) -> tuple[KernelFit, Certificate]:
    """Return the best fit and its certificate, starting from a feasible `initial_s`. No CVXPY model is built."""

    def generate_fits() -> Iterator[KernelFit]:
        batch = _build_single_problem_batch(scores, y, cost)
        s, total_step_count = initial_s, 0
        for attempt in range(MAX_FIT_COUNT):
            is_refinement = attempt > 0
            if is_refinement:
                scores.refine_scores()
            s, step_count = run_decomposition(scores.matrix, scores.stored_matrix, scores.compute_scores, y, cost, s)
            total_step_count += step_count
            yield KernelFit(s, SvmMeasurements.from_solution(batch, s, scores.compute_scores(s)), total_step_count)
            is_limited_by_rounding = scores.compute_scores(s).radius.max() > NEGLIGIBLE_ERROR / 10
            if not is_limited_by_rounding or (is_refinement and not step_count) or not get_remaining_seconds():
                return

    def verify_fit(fit: KernelFit) -> Certificate:
        report = fit.measurements.build_report(0, None, scores.matrix.unverified_assumption)
        return build_certificate(report, DEFAULT_TOL)

    best = select_best_candidate(generate_fits(), verify_fit, target_gap=TARGET_GAP)
    assert best is not None  # there is always a first fit
    return best


def _build_single_problem_batch(scores: KernelScores, y: Vector, cost: Vector) -> SvmBatch:
    return SvmBatch(y, cost, scores.matrix.feature_norms, np.array([0, len(y)]))
