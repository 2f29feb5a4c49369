"""The soft-margin support vector machine.

    primal   min  |w|^2 / 2 + C sum(xi)     s.t.  y_i (w.x_i + b) >= 1 - xi_i,   xi >= 0
    dual     max  sum(alpha) - |w|^2 / 2    s.t.  0 <= alpha <= C,   alpha.y = 0,   w = sum_i alpha_i y_i x_i

The variables of each problem are the multipliers of the other. The dual with a kernel is in `kernel/model.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, Matrix, Vector
from cvxcases._utils.threads import cached_property, estimate_newton_work
from cvxcases.canonicalization.internals import wrap_constant
from cvxcases.cases import inputs
from cvxcases.cases.classifiers import LinearClassifier, canonicalize_svm_solution
from cvxcases.cases.conditioning import compute_offsets
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.hinge.affine_scaling import compute_affine_scaling_step
from cvxcases.cases.hinge.bounds import CenteredSamples, HingeProblem
from cvxcases.cases.hinge.kkt import HingePoint, build_hinge_report
from cvxcases.cases.hinge.methods import HingeMethods
from cvxcases.cases.inputs import HyperparameterLike, LabelsLike, MatrixLike, VectorLike
from cvxcases.cases.kernel.model import KernelDual, KernelSvmData, KernelSvmResult
from cvxcases.cases.problem import CachedData, CaseProblem
from cvxcases.solving.candidates import select_best_candidate
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.report import OptimalityReport, build_certificate
from cvxcases.verification.tolerance import DEFAULT_TOL


class SvmPrimal(CaseFormulation[HingePoint, Any]):
    """The primal of the linear SVM. The dual and the robust classifiers differ only in `build_model` and `data`."""

    point_type = HingePoint

    def build_model(self, X: cp.Constant, y: cp.Constant, data: Any) -> None:
        """Set `objective`, `constraints` and `fields`."""
        n, d = X.shape
        C, weight = data.C.expr, data.build_weight_constant()
        w, b, xi = cp.Variable(d, name="w"), cp.Variable(name="b"), cp.Variable(n, name="xi")

        self.objective = cp.Minimize(cp.sum_squares(w) / 2 + C * (cp.sum(xi) if weight is None else weight @ xi))
        margin = cp.multiply(y, X @ w + b) >= 1 - xi
        slack = xi >= 0

        self.constraints = {"margin": margin, "slack": slack}
        self.fields = {"w": w, "b": b, "xi": xi, "alpha": margin, "beta": slack}

    def __init__(self, data: HingeData) -> None:
        self.data, self.settings = data, data.settings
        self.nonzero_count = data.X.size + 4 * data.X.shape[0]
        self.build_model(wrap_constant(data.X, "X"), wrap_constant(data.labels.y, "y"), data)

    @property
    def work_estimate(self) -> float:
        return estimate_newton_work(self.data.X)

    def generate_candidates(self) -> Iterator[tuple[HingePoint, int]]:
        return self.data.methods.generate_solutions(self.data.build_hinge_problem())

    def discard_warm_start(self) -> None:
        vars(self.data).pop("methods", None)

    def build_report(self, point: HingePoint) -> OptimalityReport:
        return build_hinge_report(
            self.data.build_hinge_problem(),
            point,
            compute_affine_scaling_step,
            is_primal=isinstance(self.objective, cp.Minimize),
            intercept_name=self.data.intercept_name,
        )

    def build_result(self, point: HingePoint) -> Any:
        return self.data.build_result(point)


class SvmDual(SvmPrimal):
    """The dual of the linear SVM."""

    def build_model(self, X: cp.Constant, y: cp.Constant, data: SvmData) -> None:
        n, d = X.shape
        C, weight = data.C.expr, data.build_weight_constant()
        alpha, w = cp.Variable(n, name="alpha"), cp.Variable(d, name="w")

        self.objective = cp.Maximize(cp.sum(alpha) - cp.sum_squares(w) / 2)
        alpha_min = alpha >= 0
        alpha_max = alpha <= (C if weight is None else C * weight)
        balance = y @ alpha == 0
        weights = cp.multiply(y, alpha) @ X == w

        self.constraints = {"alpha_min": alpha_min, "alpha_max": alpha_max, "balance": balance, "weights": weights}
        multipliers = {"surplus": alpha_min, "xi": alpha_max, "b": balance, "w": weights}
        self.fields = {"alpha": alpha, "w_variable": w} | multipliers


@dataclass(frozen=True, eq=False)
class SvmResult(LinearClassifier):
    """A trained linear SVM: the `result` of `svm_primal`, and of `svm_dual` with the linear kernel.

    Attributes
    ----------
    classes : ndarray of shape (2,)
        The two labels. A positive score predicts `classes[1]`.
    weights : ndarray of shape (n_features,)
        The weights `w`.
    intercept : float
        The intercept `b`.
    alpha : ndarray of shape (n_samples,)
        The multiplier of each training sample's margin constraint.
    support : ndarray of int
        The indices of the support vectors, which are the samples with a nonzero `alpha`.
    """

    alpha: Vector = field(repr=False)
    support: Array


def svm_primal(
    X: MatrixLike, y: LabelsLike, C: HyperparameterLike = 1.0, *, sample_weight: VectorLike | None = None
) -> CaseProblem[SvmResult]:
    """Build the primal problem of the soft-margin linear support vector machine.

    The problem is::

        minimize    |w|^2 / 2 + C sum(xi)
        subject to  y_i (w.x_i + b) >= 1 - xi_i,   xi >= 0

    The intercept `b` is not penalized, as in scikit-learn's `SVC`.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features)
        The training samples, one in each row.
    y : array_like of shape (n_samples,)
        The labels, with any two distinct values. The larger one is the class +1.
    C : float or cvxpy.Parameter, default 1.0
        The cost per unit of margin violation. It must be positive.
    sample_weight : array_like of shape (n_samples,), optional
        A nonnegative factor on `C` for each sample. It may contain zeros.

    Returns
    -------
    CaseProblem
        A `cvxpy.Problem`, whose `result` is an `SvmResult` once it is solved.

    Raises
    ------
    TypeError, ValueError
        If an argument is not finite real data of the required shape and sign, or `y` does not have two classes.

    Examples
    --------
    >>> problem = svm_primal([[-1.0], [1.0]], ["no", "yes"], C=0.1)
    >>> round(problem.solve(), 9), problem.result.predict([[3.0]]).tolist()
    (0.18, ['yes'])
    """
    return CaseProblem(SvmPrimal(SvmData(X, y, C, sample_weight)))


def svm_dual(
    X: MatrixLike,
    y: LabelsLike,
    C: HyperparameterLike = 1.0,
    *,
    sample_weight: VectorLike | None = None,
    kernel: str | Callable[[Any, Any], MatrixLike] = "linear",
    gamma: float | str = "scale",
    degree: int = 3,
    coef0: float = 0.0,
    assume_psd: bool = False,
) -> CaseProblem[SvmResult | KernelSvmResult]:
    """Build the dual problem of the soft-margin support vector machine, with a linear or nonlinear kernel.

    The problem is::

        maximize    sum(alpha) - sum_ij alpha_i alpha_j y_i y_j K(x_i, x_j) / 2
        subject to  0 <= alpha <= C,   alpha.y = 0

    With the linear kernel, the model has `w = X'(alpha y)` as a variable, so it forms no sample-by-sample matrix.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features)
        The training samples, one in each row. With `kernel="precomputed"`, it is the kernel matrix. A callable `kernel`
        receives subsets of `X` as they were passed, so the samples may then be of any type.
    y : array_like of shape (n_samples,)
        The labels, with any two distinct values. The larger one is the class +1.
    C : float or cvxpy.Parameter, default 1.0
        The cost per unit of margin violation. It must be positive.
    sample_weight : array_like of shape (n_samples,), optional
        A nonnegative factor on `C` for each sample. It may contain zeros.
    kernel : {"linear", "rbf", "poly", "precomputed"} or callable, default "linear"
        The kernel `K`. A callable takes two sets of samples, and returns their kernel matrix.
    gamma : float or {"scale", "auto"}, default "scale"
        The coefficient of the "rbf" and "poly" kernels, as in scikit-learn's `SVC`.
    degree : int, default 3
        The degree of the "poly" kernel, as in `SVC`.
    coef0 : float, default 0.0
        The constant term of the "poly" kernel, as in `SVC`.
    assume_psd : bool, default False
        Whether to assume that a kernel that is too large to check is positive semidefinite. A callable, or a polynomial
        with `coef0 < 0`, is checked on up to 10,000 samples. Beyond that it is certified only with `assume_psd=True`.

    Returns
    -------
    CaseProblem
        A `cvxpy.Problem`. Once it is solved, its `result` is an `SvmResult` for the linear kernel, and a
        `KernelSvmResult` for any other.

    Raises
    ------
    TypeError, ValueError
        If an argument is not finite real data of the required shape and sign, or `y` does not have two classes.
    ValueError
        If `kernel` is unknown, or is indefinite on the subspace `alpha.y = 0`.

    Examples
    --------
    >>> problem = svm_dual([[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1], C=10, kernel="rbf")
    >>> _ = problem.solve()
    >>> problem.result.predict([[0.9, 0.1], [0.9, 0.8]])
    array([1, 0])
    """
    if isinstance(kernel, str) and kernel == "linear":
        return CaseProblem(SvmDual(SvmData(X, y, C, sample_weight)))
    data = KernelSvmData(
        X, y, C, sample_weight, kind=kernel, gamma=gamma, degree=degree, coef0=coef0, assume_psd=assume_psd
    )
    return CaseProblem(KernelDual(data))


class HingeData(CachedData):
    """The validated arguments of a linear hinge problem. A subclass adds `build_hinge_problem` and `build_result`."""

    X: Matrix
    labels: inputs.Labels
    sample_weight: Vector
    settings: tuple[inputs.Hyperparameter, ...]
    has_intercept = True
    intercept_name = "b"  # of the variable in the primal model

    @cached_property
    def samples(self) -> CenteredSamples:
        shift = compute_offsets(self.X, _find_weighted_rows(self.sample_weight)) if self.has_intercept else None
        return CenteredSamples(self.X, self.labels.y, shift)

    @cached_property
    def methods(self) -> HingeMethods:
        return HingeMethods(self.samples, _find_weighted_rows(self.sample_weight))


class SvmData(HingeData):
    """The validated arguments of `svm_primal`, and of `svm_dual` with the linear kernel."""

    def __init__(self, X: MatrixLike, y: LabelsLike, C: HyperparameterLike, sample_weight: VectorLike | None) -> None:
        self.C = inputs.Hyperparameter("C", C, may_be_zero=False)
        self.X = inputs.read_matrix("X", X)
        self.labels = inputs.Labels.from_values(y, self.X.shape)
        self.sample_weight = inputs.read_sample_weights(sample_weight, self.labels)
        self.settings = (self.C,)

    def build_weight_constant(self) -> cp.Constant | None:
        """Return `sample_weight` as a named constant for the model, or None if all its entries are 1."""
        return None if (self.sample_weight == 1).all() else wrap_constant(self.sample_weight, "sample_weight")

    def build_hinge_problem(self) -> HingeProblem:
        """Return the numerical problem at the current value of `C`."""
        return HingeProblem(self.samples, np.ones(len(self.sample_weight)), self.C.value * self.sample_weight)

    def build_result(self, point: HingePoint) -> SvmResult:
        problem = self.build_hinge_problem()
        r = problem.enclose_residuals(point.w, point.b).value
        b, alpha, support = canonicalize_svm_solution(r, point.b, point.alpha, self.labels.y, problem.cost)
        return SvmResult(self.labels.classes, np.array(point.w), b, alpha, support)


def fit_linear_svm(X: Matrix, y: Vector, cost: Vector) -> tuple[HingePoint, int, Certificate]:
    """Solve a linear SVM without a CVXPY model. Return the best point, its iteration count and its certificate.

    The arguments must already be validated, with `y = -1` or `+1` and `cost = C sample_weight`.
    """
    weighted_rows = _find_weighted_rows(cost)
    samples = CenteredSamples(X, y, compute_offsets(X, weighted_rows))
    problem = HingeProblem(samples, np.ones(len(y)), cost)

    def certify_candidate(candidate: tuple[HingePoint, int]) -> Certificate:
        point, _ = candidate
        report = build_hinge_report(problem, point, compute_affine_scaling_step, is_primal=True, intercept_name="b")
        return build_certificate(report, DEFAULT_TOL)

    candidates = HingeMethods(samples, weighted_rows).generate_solutions(problem)
    best_candidate = select_best_candidate(candidates, certify_candidate)
    assert best_candidate is not None  # the dual methods apply to every problem with a ridge
    (point, iterations), certificate = best_candidate
    return point, iterations, certificate


def _find_weighted_rows(weight: Vector) -> Array | slice:
    """Return the indices at which `weight` is nonzero, or `slice(None)` if that is all of them."""
    return slice(None) if weight.all() else np.flatnonzero(weight)
