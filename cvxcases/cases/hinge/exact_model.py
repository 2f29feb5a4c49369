"""The exact min-max problem of the robust classifier.

The worst perturbation of the weights is `epsilon s_k`, for some corner `s_k` of `[-1, 1]^d`. So the problem is

    min  loss   s.t.  mean(xi_k) <= loss,   y_i (x_i.(w + epsilon s_k) + v) >= 1 - xi_ki,   xi >= 0

There are `2^d` corners, so the model contains only those that are needed, and others are added as cuts.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

import cvxpy as cp
import numpy as np

from cvxcases._utils.limits import TooLargeError, has_time_remaining, report_progress, start_deadline
from cvxcases._utils.linalg import Array, to_dense
from cvxcases._utils.threads import cached_property, limit_blas_threads
from cvxcases.canonicalization.internals import wrap_constant
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.hinge.affine_scaling import compute_affine_scaling_step
from cvxcases.cases.hinge.bounds import WorstCaseHingeProblem, decode_corners
from cvxcases.cases.hinge.kkt import WorstCasePoint, build_worst_case_report
from cvxcases.cases.hinge.methods import compute_limit_multipliers
from cvxcases.cases.hinge.proximal_bundle import MinimaxSolution, run_proximal_bundle
from cvxcases.cases.hinge.robust_model import RobustData, RobustResult
from cvxcases.cases.inputs import HyperparameterLike, LabelsLike, MatrixLike, VectorLike
from cvxcases.cases.problem import CaseProblem
from cvxcases.verification.report import OptimalityReport

MAX_FEATURE_COUNT = 20
MAX_SAMPLE_COUNT = 2000
# There is one loss term for each corner and sample.
MAX_TERM_COUNT = 2**28  # one pass over this many takes about a second
MAX_FULL_MODEL_TERM_COUNT = 4000  # up to this many, the model has every corner, and a general solver is still fast
CUTS_PER_ROUND = 8  # with a named solver, more make each solve slower, and fewer solves necessary
CUT_TOLERANCE = 1e-9  # a corner is added only if its loss exceeds the worst in the model by this fraction


class WorstCaseFormulation(CaseFormulation[WorstCasePoint, RobustResult]):
    """The min-max problem in the module docstring, restricted to the corners `data.corners`."""

    point_type = WorstCasePoint

    def __init__(self, data: WorstCaseData) -> None:
        self.data, self.settings = data, data.settings
        n, d = data.X.shape
        # These variables remain the same objects when corners are added.
        self.w, self.v, self.loss = cp.Variable(d, name="w"), cp.Variable(name="v"), cp.Variable(name="loss")
        self.margins = cp.Variable(n, name="margins")
        self.build_model(data.corners)

    def build_model(self, corners: Array) -> None:
        """Set `objective`, `constraints` and `fields` for the corners with these indices, and store them in `data`."""
        data = self.data
        w, v, loss, margins = self.w, self.v, self.loss, self.margins
        X, y, cost = wrap_constant(data.X, "X"), wrap_constant(data.labels.y, "y"), wrap_constant(data.cost, "share")
        # Entry [k, i] is y_i x_i.s_k.
        shifts = wrap_constant(decode_corners(corners, w.size) @ to_dense(data.X).T * data.labels.y, "shifts")
        xi = cp.Variable(shifts.shape, name="xi")

        self.objective = cp.Minimize(loss + data.build_penalty(w) if data.ridge else loss)
        scores = margins == cp.multiply(y, X @ w + v if data.has_intercept else X @ w)
        margin = cp.reshape(margins, (1, -1), order="C") + data.epsilon.expr * shifts >= 1 - xi
        slack = xi >= 0
        worst_loss = xi @ cost <= loss

        limits = data.build_limit_constraints(w)
        self.constraints = {"scores": scores, "margin": margin, "slack": slack, "corners": worst_loss} | limits
        self.fields = {"w": w, "loss": loss, "margins": margins, "xi": xi}
        if data.has_intercept:
            self.fields["b"] = v
        self.fields |= {"alpha_sum": scores, "alpha": margin, "beta": slack, "corner_weights": worst_loss} | limits
        self.nonzero_count = data.X.size + 4 * xi.size
        data.corners = corners

    def generate_candidates(self) -> Iterator[tuple[WorstCasePoint, int]]:
        data = self.data
        solution = data.solve_minimax()
        if not np.isin(solution.corners, data.corners).all():
            self.build_model(np.union1d(data.corners, solution.corners))
        yield _convert_to_point(solution, data.build_worst_case_problem(), data.corners), solution.iterations

    def add_cuts(self, point: WorstCasePoint) -> bool:
        problem = self.data.build_worst_case_problem()
        model_corners = self.data.corners
        losses = problem.bound_corner_losses(problem.nominal.clip_weights(point.w), point.b)
        candidates = np.argsort(-losses)[:CUTS_PER_ROUND]
        loss_threshold = losses[model_corners].max() * (1 + CUT_TOLERANCE) + CUT_TOLERANCE**2
        new_corners = candidates[losses[candidates] > loss_threshold]
        if new_corners.size:
            self.build_model(np.r_[model_corners, new_corners])
        return bool(new_corners.size)

    def build_report(self, point: WorstCasePoint) -> OptimalityReport:
        problem = self.data.build_worst_case_problem()
        return build_worst_case_report(problem, self.data.corners, point, compute_affine_scaling_step)

    def build_result(self, point: WorstCasePoint) -> RobustResult:
        data = self.data
        problem = data.build_worst_case_problem()
        w = problem.nominal.clip_weights(point.w)
        guarantee = float(problem.bound_corner_losses(w, point.b).max())
        return RobustResult(data.labels.classes, w, point.b, guarantee, data.epsilon.value, data.bits)


def robust_classifier_exact(
    X: MatrixLike,
    y: LabelsLike,
    epsilon: HyperparameterLike = 0.5,
    *,
    fit_intercept: bool = True,
    bits: int | None = None,
    ridge: float = 0.0,
    sample_weight: VectorLike | None = None,
) -> CaseProblem[RobustResult]:
    """Build the exact worst-case problem of a linear classifier that is robust to rounding its weights.

    The problem is::

        minimize  max over |delta|_inf <= epsilon of
                      mean_i max(0, 1 - y_i (x_i.(w + delta) + v)) + ridge |w|^2 / 2

    The maximum is attained at a corner of the box of `delta`. The model contains the corners that are active at the
    optimum, which are found while it is built, and `solve()` adds any others that its solution needs. The optimal value
    of `robust_classifier` is an upper bound on that of this problem.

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
    TooLargeError
        If `X` has more than 20 features or 2,000 samples, or if `n_samples * 2^n_features` exceeds `2^28`.

    Examples
    --------
    >>> round(robust_classifier_exact([[1], [1]], [1, -1], epsilon=0.5).solve(), 6)
    1.0
    """
    data = WorstCaseData(X, y, epsilon, fit_intercept, bits, ridge, sample_weight)
    n, d = data.X.shape
    if d > MAX_FEATURE_COUNT or n > MAX_SAMPLE_COUNT or n * 2**d > MAX_TERM_COUNT:
        raise TooLargeError(
            f"X has {n:,} samples and {d:,} features, so the exact problem has 2^{d} corners for each sample. "
            f"The limits are {MAX_FEATURE_COUNT} features, {MAX_SAMPLE_COUNT:,} samples and "
            "samples * 2^features <= 2^28. Use robust_classifier, whose linear-program bound has no size limit."
        )
    if n * 2**d <= MAX_FULL_MODEL_TERM_COUNT:
        data.corners = np.arange(2**d)
    elif getattr(epsilon, "value", epsilon) is not None:  # a Parameter may have no value yet
        with start_deadline(), limit_blas_threads(data.X.size), np.errstate(all="ignore"):
            data.corners = data.solve_minimax().corners
    return CaseProblem(WorstCaseFormulation(data))


class WorstCaseData(RobustData):
    """The validated arguments of `robust_classifier_exact`, and the indices of the `corners` in the model."""

    corners = np.zeros(1, int)

    def build_worst_case_problem(self) -> WorstCaseHingeProblem:
        """Return the numerical problem at the current value of `epsilon`."""
        nominal = replace(self.build_hinge_problem(), c=np.ones(len(self.cost)), c_error=0.0)
        return WorstCaseHingeProblem(nominal, self.epsilon.value)

    def solve_minimax(self) -> MinimaxSolution:
        """Return the solution of the bundle method at the current value of `epsilon`.

        The last solution is cached, since building the model has often computed it already.
        """
        epsilon = self.epsilon.value
        if epsilon not in self.solution_by_epsilon:
            solution = run_proximal_bundle(self.build_worst_case_problem())
            report_progress("verifying the solution")
            if not has_time_remaining():  # the method may have stopped early, so its result is not cached
                return solution
            self.solution_by_epsilon = {epsilon: solution}
        return deepcopy(self.solution_by_epsilon[epsilon])

    @cached_property
    def solution_by_epsilon(self) -> dict[float, MinimaxSolution]:
        """The cache of `solve_minimax`. It is a cached property so that it is omitted from a pickle."""
        return {}


def _convert_to_point(solution: MinimaxSolution, problem: WorstCaseHingeProblem, corners: Array) -> WorstCasePoint:
    """Return `solution` as a point of the model that contains `corners`, which include `solution.corners`."""
    nominal = problem.nominal
    alpha_sum = solution.alpha.sum(axis=0)
    # This matrix maps the corners of the solution to those of the model.
    selection = np.where(corners[:, None] == solution.corners, 1.0, 0.0)
    corner_weights = selection @ solution.corner_weights
    alpha = selection @ solution.alpha
    margins = 1 - nominal.enclose_residuals(solution.w, solution.b).value
    xi = np.maximum(problem.compute_target_margins(corners) - margins, 0.0)
    return WorstCasePoint(
        w=solution.w,
        b=solution.b,
        loss=float(np.max(xi @ nominal.cost)),
        margins=margins,
        xi=xi,
        alpha=alpha,
        beta=np.outer(corner_weights, nominal.cost) - alpha,
        corner_weights=corner_weights,
        alpha_sum=alpha_sum,
        **compute_limit_multipliers(nominal, solution.w, alpha_sum),
    )
