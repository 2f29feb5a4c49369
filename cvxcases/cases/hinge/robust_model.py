"""A linear classifier with a bound on its training loss that still holds after its weights are rounded.

    primal   min  mean(xi)   s.t.  y_i (w.x_i + v) >= c_i - xi_i,   xi >= 0,      where  c_i = 1 + epsilon |x_i|_1
    dual     max  c.alpha    s.t.  0 <= alpha <= 1/n,   alpha.y = 0,   sum_i alpha_i y_i x_i = 0

A `ridge` adds `ridge |w|^2 / 2` to the primal, and `bits` adds `|w| <= limit`. Each relaxes the dual's last equation.
"""

from __future__ import annotations

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, split_into_row_blocks
from cvxcases.canonicalization.internals import wrap_constant
from cvxcases.cases import inputs
from cvxcases.cases.classifiers import LinearClassifier
from cvxcases.cases.hinge.bounds import HingeProblem
from cvxcases.cases.hinge.kkt import HingePoint
from cvxcases.cases.hinge.model import HingeData, SvmPrimal
from cvxcases.cases.inputs import HyperparameterLike, LabelsLike, MatrixLike, VectorLike
from cvxcases.cases.problem import CaseProblem
from cvxcases.core.rounding import bound_sum_error


class RobustPrimal(SvmPrimal):
    """The primal of the robust classifier."""

    def build_model(self, X: cp.Constant, y: cp.Constant, data: RobustData) -> None:
        n, d = X.shape
        c, cost = data.build_loss_expressions()
        w, v, xi = cp.Variable(d, name="w"), cp.Variable(name="v"), cp.Variable(n, name="xi")

        self.objective = cp.Minimize(cost @ xi + data.build_penalty(w) if data.ridge else cost @ xi)
        margin = cp.multiply(y, X @ w + v if data.has_intercept else X @ w) >= c - xi
        slack = xi >= 0

        limits = data.build_limit_constraints(w)
        self.constraints = {"margin": margin, "slack": slack} | limits
        self.fields = {"w": w, "xi": xi, "alpha": margin, "beta": slack} | limits
        if data.has_intercept:
            self.fields["b"] = v


class RobustDual(SvmPrimal):
    """The dual of the robust classifier."""

    def build_model(self, X: cp.Constant, y: cp.Constant, data: RobustData) -> None:
        n, d = X.shape
        c, cost = data.build_loss_expressions()
        alpha = cp.Variable(n, name="alpha")

        objective = c @ alpha
        residual = cp.multiply(y, alpha) @ X
        alpha_min = alpha >= 0
        alpha_max = alpha <= cost
        self.constraints = {"alpha_min": alpha_min, "alpha_max": alpha_max}
        self.fields = {"alpha": alpha, "surplus": alpha_min, "xi": alpha_max}
        if data.has_intercept:
            balance = y @ alpha == 0
            self.constraints["balance"] = self.fields["b"] = balance
        if data.ridge:
            w = self.fields["w_variable"] = cp.Variable(d, name="w")
            objective = objective - data.build_penalty(w)
            residual = residual - cp.Constant(data.ridge, name="ridge") * w
        if data.bits:
            g = self.fields["g"] = cp.Variable(d, name="g")
            objective = objective - data.limit_factor * data.epsilon.expr * cp.norm1(g)
            residual = residual - g
        weights = residual == 0
        self.constraints["weights"] = self.fields["w"] = weights
        self.objective = cp.Maximize(objective)


@dataclass(frozen=True, eq=False)
class QuantizedClassifier(LinearClassifier):
    """A linear classifier whose weights are integer multiples of a step, as returned by `RobustResult.quantize`.

    Attributes
    ----------
    classes : ndarray of shape (2,)
        The two labels. A positive score predicts `classes[1]`.
    weights : ndarray of shape (n_features,)
        The rounded weights, `step * integer_weights`.
    intercept : float
        The intercept, which is not rounded.
    integer_weights : ndarray of shape (n_features,)
        The weights in units of `step`, with a signed integer dtype.
    step : float
        The quantization step, `2 epsilon`.
    guarantee : float
        An upper bound on the mean hinge loss on the training data.
    """

    integer_weights: Array
    step: float
    guarantee: float


@dataclass(frozen=True, eq=False)
class RobustResult(LinearClassifier):
    """The `result` of `robust_classifier`, `robust_classifier_dual` and `robust_classifier_exact`.

    Attributes
    ----------
    classes : ndarray of shape (2,)
        The two labels. A positive score predicts `classes[1]`.
    weights : ndarray of shape (n_features,)
        The weights `w`, before rounding.
    intercept : float
        The intercept `v`, or 0 with `fit_intercept=False`.
    guarantee : float
        An upper bound on the mean hinge loss, and therefore on the training error. It holds for any perturbation of at
        most `epsilon` in each weight.
    epsilon : float
        The value of `epsilon` at which the problem was solved.
    bits : int or None
        The width of the integer weights, if the problem specified one.
    """

    guarantee: float
    epsilon: float
    bits: int | None

    def quantize(self) -> QuantizedClassifier:
        """Round the weights to multiples of the step `2 epsilon`.

        The intercept is not rounded, since the guarantee requires its exact value.

        Returns
        -------
        QuantizedClassifier
            Its `integer_weights` have the narrowest signed dtype that holds them or, if `bits` is set, that holds any
            integer of that width.

        Raises
        ------
        ValueError
            If `epsilon` is 0, or so small that the integers would need more than 53 bits.
        """
        if not self.epsilon:
            raise ValueError("epsilon is 0, so there is no grid to round to. Solve with epsilon = step / 2.")
        step = 2 * self.epsilon
        integers = np.rint(self.weights / step)
        max_magnitude = np.abs(integers).max() if self.bits is None else 2 ** (self.bits - 1) - 1
        if max_magnitude >= 2**53:
            raise ValueError(
                f"epsilon is too small for these weights: at epsilon={self.epsilon:g}, the integers need "
                f"{np.log2(max_magnitude):.0f} bits, and the maximum is 53. Set bits."
            )
        integers = integers.astype(np.min_scalar_type(-int(max_magnitude) - 1))
        return QuantizedClassifier(self.classes, step * integers, self.intercept, integers, step, self.guarantee)


def robust_classifier(
    X: MatrixLike,
    y: LabelsLike,
    epsilon: HyperparameterLike = 0.5,
    *,
    fit_intercept: bool = True,
    bits: int | None = None,
    ridge: float = 0.0,
    sample_weight: VectorLike | None = None,
) -> CaseProblem[RobustResult]:
    """Build the problem of a linear classifier that is robust to rounding its weights.

    The problem is::

        minimize  mean_i max(0, 1 - y_i (x_i.w + v) + epsilon |x_i|_1) + ridge |w|^2 / 2

    The mean is an upper bound on the hinge loss after each weight is perturbed by up to `epsilon`, which is the effect
    of rounding it to a multiple of `2 epsilon`.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features)
        The training samples, one in each row.
    y : array_like of shape (n_samples,)
        The labels, with any two distinct values. The larger one is the class +1.
    epsilon : float or cvxpy.Parameter, default 0.5
        The largest perturbation of each weight, which is half the quantization step. It must be nonnegative, and
        positive with `bits`. Zero gives the nominal hinge problem.
    fit_intercept : bool, default True
        Whether there is an intercept `v`. It is never rounded.
    bits : int, optional
        A width from 2 to 32. It adds the constraint `|w| <= 2 epsilon (2^(bits-1) - 1)`, so that the rounded weights
        fit in a signed integer of that width.
    ridge : float, default 0.0
        The nonnegative coefficient of the penalty `ridge |w|^2 / 2`.
    sample_weight : array_like of shape (n_samples,), optional
        The nonnegative weight of each sample in the mean. It may contain zeros.

    Returns
    -------
    CaseProblem
        A `cvxpy.Problem`, whose `result` is a `RobustResult` once it is solved.

    Raises
    ------
    TypeError, ValueError
        If an argument is not finite real data of the required shape and range, or `y` does not have two classes.

    Examples
    --------
    >>> problem = robust_classifier([[0.1], [-0.1]], [1, -1], bits=8)
    >>> _ = problem.solve()
    >>> problem.result.quantize().integer_weights, problem.result.guarantee
    (array([11], dtype=int8), 0.0)
    """
    return CaseProblem(RobustPrimal(RobustData(X, y, epsilon, fit_intercept, bits, ridge, sample_weight)))


def robust_classifier_dual(
    X: MatrixLike,
    y: LabelsLike,
    epsilon: HyperparameterLike = 0.5,
    *,
    fit_intercept: bool = True,
    bits: int | None = None,
    ridge: float = 0.0,
    sample_weight: VectorLike | None = None,
) -> CaseProblem[RobustResult]:
    """Build the dual problem of `robust_classifier`.

    The problem is::

        maximize    sum_i alpha_i (1 + epsilon |x_i|_1)
        subject to  0 <= alpha <= 1/n,   alpha.y = 0,   X'(alpha y) = 0

    The weights `w` are the multiplier of the last constraint. A `ridge` or `bits` turns that constraint into a penalty.
    The arguments describe the primal problem.

    Parameters
    ----------
    X : array_like or sparse matrix of shape (n_samples, n_features)
        The training samples, one in each row.
    y : array_like of shape (n_samples,)
        The labels, with any two distinct values. The larger one is the class +1.
    epsilon : float or cvxpy.Parameter, default 0.5
        The largest perturbation of each weight, which is half the quantization step. It must be nonnegative, and
        positive with `bits`. Zero gives the nominal hinge problem.
    fit_intercept : bool, default True
        Whether there is an intercept `v`. It is never rounded.
    bits : int, optional
        A width from 2 to 32. It adds the constraint `|w| <= 2 epsilon (2^(bits-1) - 1)`, so that the rounded weights
        fit in a signed integer of that width.
    ridge : float, default 0.0
        The nonnegative coefficient of the penalty `ridge |w|^2 / 2`.
    sample_weight : array_like of shape (n_samples,), optional
        The nonnegative weight of each sample in the mean. It may contain zeros.

    Returns
    -------
    CaseProblem
        A `cvxpy.Problem`, whose `result` is a `RobustResult` once it is solved.

    Raises
    ------
    TypeError, ValueError
        If an argument is not finite real data of the required shape and range, or `y` does not have two classes.
    """
    return CaseProblem(RobustDual(RobustData(X, y, epsilon, fit_intercept, bits, ridge, sample_weight)))


class RobustData(HingeData):
    """The validated arguments of a robust classifier.

    `cost` is the weight of each sample in the mean, which is `1/n` unless there are sample weights. With `bits`, the
    limit on each weight is `limit_factor * epsilon`.
    """

    intercept_name = "v"

    def __init__(
        self,
        X: MatrixLike,
        y: LabelsLike,
        epsilon: HyperparameterLike,
        fit_intercept: bool,
        bits: int | None,
        ridge: float,
        sample_weight: VectorLike | None,
    ) -> None:
        if not isinstance(fit_intercept, bool | np.bool_):
            raise TypeError(f"fit_intercept must be True or False, not {fit_intercept!r}.")
        self.has_intercept = bool(fit_intercept)
        self.ridge = inputs.read_scalar("ridge", ridge)
        self.bits = None if bits is None else inputs.read_integer("bits", bits, 2, 32)
        self.limit_factor = 2**self.bits - 2 if self.bits else None
        explanation = "With bits, it is half the quantization step."
        self.epsilon = inputs.Hyperparameter("epsilon", epsilon, may_be_zero=bits is None, zero_hint=explanation)
        self.X = inputs.read_matrix("X", X)
        self.labels = inputs.Labels.from_values(y, self.X.shape)
        self.sample_weight = inputs.read_sample_weights(sample_weight, self.labels)
        self.cost = self.sample_weight / self.sample_weight.sum()
        self.settings = (self.epsilon,)
        ones = np.ones(self.X.shape[1])
        self.row_norms = np.concatenate([abs(self.X[rows]) @ ones for rows in split_into_row_blocks(self.X)])  # |x_i|_1

    def build_loss_expressions(self) -> tuple[cp.Expression, cp.Constant]:
        """Return the target margins `c` and the `cost`, as expressions of named constants for the model."""
        return 1 + self.epsilon.expr * wrap_constant(self.row_norms, "row_norms"), wrap_constant(self.cost, "share")

    def build_penalty(self, w: cp.Variable) -> cp.Expression:
        """Return the expression `ridge |w|^2 / 2`."""
        return cp.Constant(self.ridge, name="ridge") * cp.sum_squares(w) / 2

    def build_limit_constraints(self, w: cp.Variable) -> dict[str, cp.Constraint]:
        """Return the constraints `|w| <= limit` by label. There are none without `bits`."""
        if not self.limit_factor:
            return {}
        return {
            "w_max": w <= self.limit_factor * self.epsilon.expr,
            "w_min": w >= -self.limit_factor * self.epsilon.expr,
        }

    def build_hinge_problem(self) -> HingeProblem:
        """Return the numerical problem at the current value of `epsilon`."""
        samples, epsilon = self.samples, self.epsilon.value
        c = 1 + epsilon * self.row_norms
        c_error = bound_sum_error(c, samples.max_row_entry_count + 1)
        limit = self.limit_factor * epsilon if self.limit_factor else np.inf
        return HingeProblem(samples, c, self.cost, self.ridge, limit, self.has_intercept, c_error)

    def build_result(self, point: HingePoint) -> RobustResult:
        problem = self.build_hinge_problem()
        w = problem.clip_weights(point.w)
        guarantee = problem.bound_loss(w, point.b)
        return RobustResult(self.labels.classes, w, point.b, guarantee, self.epsilon.value, self.bits)
