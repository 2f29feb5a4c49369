"""Distributionally robust cross-entropy: the maximum expected score in a KL ball around the uniform distribution.

    primal  max  p.s                                       s.t.  sum(p) = 1,  sum(p_k log(K p_k)) <= rho
    dual    min  beta rho + beta log mean exp(s / beta)    s.t.  beta >= 0

`s` is a row of `K` scores. At the optimum `p = softmax(s / beta)`, so `beta` is a temperature. The objective of a batch
is the mean over its `n` rows, so each multiplier is that of the single-row problem divided by `n`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import has_time_remaining, report_progress
from cvxcases._utils.linalg import TINY, Array, Matrix, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.internals import renew_ids, wrap_constant
from cvxcases.cases import inputs
from cvxcases.cases.dro.bounds import DroPoint, Scores, build_dro_report
from cvxcases.cases.dro.safeguarded_newton import DroSolution, finalize_distributions, run_safeguarded_newton
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.inputs import HyperparameterLike, ScoresLike, VectorLike
from cvxcases.cases.problem import CachedData, CaseProblem
from cvxcases.solving.solve import METHOD
from cvxcases.verification.report import OptimalityReport


class DroPrimal(CaseFormulation[SimpleNamespace, "DroResult"]):
    """The formulation of `dro_cross_entropy`.

    The primal and the dual have different `fields`. `to_canonical_point` maps each to the point that is verified.
    """

    data: DroData
    point_type = SimpleNamespace
    work_estimate = 0  # the row blocks are too small for multithreaded BLAS

    def __init__(self, data: DroData) -> None:
        batch = data.batch
        s, K, rho = batch.expr, batch.class_counts, data.rho.expr
        p = cp.Variable(batch.shape, name="p")
        unmasked_p = p if batch.is_unmasked is None else p[batch.is_unmasked.reshape(p.shape)]

        self.objective = cp.Maximize(cp.sum(cp.multiply(s, unmasked_p)) / batch.row_count)
        total_constraint = batch.sum_rows(unmasked_p) == 1
        kl_terms = cp.multiply(cp.Constant(np.log(K), "log_K"), unmasked_p) - cp.entr(unmasked_p)
        self.constraints = {"total": total_constraint, "divergence": batch.sum_rows(kl_terms) <= rho}

        self.fields = {"p": p, "alpha": self.constraints["total"], "beta": self.constraints["divergence"]}
        if batch.is_unmasked is not None:
            self.constraints["masked"] = p[~batch.is_unmasked.reshape(p.shape)] == 0
            self.fields["mask_multipliers"] = self.constraints["masked"]
        self.data, self.settings = data, (data.rho,)
        self.nonzero_count = 4 * p.size

    def generate_candidates(self) -> Iterator[tuple[SimpleNamespace, int]]:
        n, is_unmasked = self.data.batch.row_count, self.data.batch.is_unmasked
        for p, beta, level, iteration_count in self.data.generate_solutions():
            mask_multipliers = None if is_unmasked is None else p[~is_unmasked]
            point = SimpleNamespace(p=p, alpha=(level - beta) / n, beta=beta / n, mask_multipliers=mask_multipliers)
            yield point, iteration_count

    def to_canonical_point(self, point: SimpleNamespace) -> DroPoint:
        n = self.data.batch.row_count
        beta, level = n * np.atleast_1d(point.beta), n * (point.alpha + point.beta)
        return DroPoint(np.atleast_2d(point.p), beta, level, getattr(point, "mask_multipliers", None))

    def build_report(self, point: SimpleNamespace) -> OptimalityReport:
        scores, rho = self.data.get_current_values()
        return build_dro_report(scores, rho, self.to_canonical_point(point), _find_temperatures)

    def build_result(self, point: SimpleNamespace) -> DroResult:
        canonical_point = self.to_canonical_point(point)
        return self.data.build_result(canonical_point.p, canonical_point.beta)


class DroDual(DroPrimal):
    """The formulation of `dro_cross_entropy_dual`, in epigraph form.

    `level >= beta log mean exp(s / beta)` holds if some `z >= beta exp((s - level) / beta) / K` has `sum(z) <= beta`.
    """

    def __init__(self, data: DroData) -> None:
        batch = data.batch
        s, K, rho = batch.expr, cp.Constant(batch.class_counts, "K"), data.rho.expr
        beta, level = cp.Variable(batch.batch_shape, name="beta"), cp.Variable(batch.batch_shape, name="level")
        z = cp.Variable(s.shape, name="z")

        self.objective = cp.Minimize(cp.sum(cp.multiply(rho, beta) + level) / batch.row_count)
        self.constraints = {
            "scores": s + cp.rel_entr(batch.broadcast_rows(beta), cp.multiply(K, z)) <= batch.broadcast_rows(level),
            "mass": batch.sum_rows(z) <= beta,
        }

        p, nu = self.constraints.values()
        self.fields = {"beta": beta, "level": level, "z": z, "p": p, "nu": nu}
        self.data, self.settings = data, (data.rho,)
        self.nonzero_count = 4 * z.size

    def generate_candidates(self) -> Iterator[tuple[SimpleNamespace, int]]:
        batch, n = self.data.batch, self.data.batch.row_count
        for p, beta, level, iteration_count in self.data.generate_solutions():
            z = p * beta[:, None]
            # With beta > 0, a z that has underflowed to zero would be outside the domain of `rel_entr`.
            np.maximum(z, np.where(beta > 0, TINY, 0.0)[:, None], out=z)
            p /= n
            multipliers = {"p": batch.gather_unmasked(p), "nu": np.full(n, 1 / n)}
            yield SimpleNamespace(beta=beta, level=level, z=batch.gather_unmasked(z), **multipliers), iteration_count

    def to_canonical_point(self, point: SimpleNamespace) -> DroPoint:
        batch, n = self.data.batch, self.data.batch.row_count
        p, z = batch.scatter_unmasked(point.p), batch.scatter_unmasked(point.z)
        return DroPoint(p, np.atleast_1d(point.beta), point.level, z=z, nu=n * point.nu, p_scale=n)


def dro_cross_entropy(
    scores: ScoresLike, rho: HyperparameterLike, *, labels: int | VectorLike | None = None, margin: float = 0.0
) -> CaseProblem[DroResult]:
    """Build the problem of the maximum expected score over the distributions near the uniform one.

    For one row `s` of `K` scores, the problem is::

        maximize    p.s
        subject to  sum(p) = 1,  sum(p_k log(K p_k)) <= rho

    For a batch, the objective is the mean over the rows.

    Parameters
    ----------
    scores : array_like or cvxpy.Parameter of shape (K,) or (n, K)
        One row `s` or a batch of rows. In an array, `-inf` masks a class.
    rho : float, array_like of shape (n,) or cvxpy.Parameter
        The nonnegative bound on the KL divergence: one for all rows, or one for each row.
    labels : int or array_like of shape (n,), optional
        The class index of each row. The rows of `scores` are then logits, and `s_k = logit_k - logit_label`.
    margin : float, default 0.0
        A nonnegative number that is added to `s_k` for each class other than the label. It requires `labels`.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `DroResult`.

    Raises
    ------
    ValueError, TypeError
        If an argument is not real data of the required shape and sign, or contains variables.

    Examples
    --------
    >>> problem = dro_cross_entropy([0, 1, 2], rho=0.2)
    >>> round(problem.solve(), 6), round(problem.result.temperature, 6)
    (1.503132, 1.189595)
    """
    data = DroData(ScoreBatch(scores, labels, margin), rho, allow_zero_rho=True)
    if data.batch.has_variables:
        raise ValueError(
            "scores contains variables, so the objective p.s is not concave; train on dro_cross_entropy_dual instead."
        )
    return CaseProblem(DroPrimal(data))


def dro_cross_entropy_dual(
    scores: ScoresLike, rho: HyperparameterLike, *, labels: int | VectorLike | None = None, margin: float = 0.0
) -> CaseProblem[DroResult]:
    """Build the dual of `dro_cross_entropy`, which can also be used as a training loss.

    For one row `s` of scores, the problem in the temperature `beta` is::

        minimize    beta rho + beta log mean exp(s / beta)
        subject to  beta >= 0

    For a batch, the objective is the mean over the rows.

    Parameters
    ----------
    scores : array_like or cvxpy.Expression of shape (K,) or (n, K)
        One row `s` or a batch of rows: an array, a `cvxpy.Parameter`, or an affine expression of variables such as
        `X @ W`. In an array, `-inf` masks a class.
    rho : float, array_like of shape (n,) or cvxpy.Parameter
        The positive bound on the KL divergence: one for all rows, or one for each row.
    labels : int or array_like of shape (n,), optional
        The class index of each row. The rows of `scores` are then logits, and `s_k = logit_k - logit_label`.
    margin : float, default 0.0
        A nonnegative number that is added to `s_k` for each class other than the label. It requires `labels`.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `DroResult`. If `scores` contains variables, it is a
        `DroLoss`, whose `result` is evaluated at their current values. That `result` can be read after solving any
        problem that includes this problem's objective and constraints.

    Raises
    ------
    ValueError, TypeError
        If an argument is not real data of the required shape and sign, `rho` is zero, or `scores` is not affine.
    """
    formulation = DroDual(DroData(ScoreBatch(scores, labels, margin), rho, allow_zero_rho=False))
    return DroLoss(formulation) if formulation.data.batch.has_variables else CaseProblem(formulation)


@dataclass(frozen=True, eq=False)
class DroResult:
    """The solution of `dro_cross_entropy` or `dro_cross_entropy_dual`, for each row of scores.

    Attributes
    ----------
    loss : float or ndarray of shape (n,)
        The maximum expected score: a float for one row, and a vector for a batch.
    p : ndarray of shape (K,) or (n, K)
        The worst-case distribution.
    temperature : float or ndarray of shape (n,)
        The dual variable `beta`, for which `p = softmax(s / beta)`.
    gradient : ndarray of shape (K,) or (n, K)
        The gradient of each row's `loss` with respect to that row of the argument `scores`. It is `p`, minus the
        indicator of the label if there are `labels`.
    """

    loss: Any
    p: Array
    temperature: Any
    gradient: Array


class DroLoss(cp.Problem):
    """The `cvxpy.Problem` that `dro_cross_entropy_dual` returns if `scores` contains variables.

    The structured method needs fixed scores, so this problem uses the general solve and certificate.

    Parameters
    ----------
    form : DroDual
        The formulation, which `dro_cross_entropy_dual` builds.

    Attributes
    ----------
    result : DroResult
        The solution for the scores at the current values of their variables.
    """

    def __init__(self, form: DroDual) -> None:
        constraints = [constraint.set_label(label) for label, constraint in form.constraints.items()]
        super().__init__(form.objective, constraints)
        self._formulation = form

    def solve(self, solver: str | None = None, *args: Any, **options: Any) -> Any:
        """Solve the problem. As for every builder, the default is `cvxcases.solve`.

        Parameters
        ----------
        solver : str, optional
            The name of a solver. If it is given, `cvxpy.Problem.solve` runs as usual.
        *args, **options
            Passed to `cvxpy.Problem.solve`. With no `solver`, the options are those of `cvxcases.solve`.

        Returns
        -------
        float
            The optimal value.
        """
        if solver is None and not options.get("solver_path"):
            options.setdefault("method", METHOD)
        return super().solve(solver, *args, **options)

    @property
    def result(self) -> DroResult:
        """The solution for the scores at the current values of their variables, whichever problem set those values.

        Returns
        -------
        DroResult
            The loss, distribution, temperature and gradient of each row.

        Raises
        ------
        ValueError
            If a variable or a parameter in `scores` has no value.
        """
        data = self._formulation.data
        with np.errstate(all="ignore"):
            solution = run_safeguarded_newton(*data.get_current_values())
        return data.build_result(solution.p, solution.beta)

    def copy(self, args: Any = None, id_objects: Any = None) -> cp.Problem:
        """Return a shallow copy of the problem. This overrides CVXPY's method.

        Parameters
        ----------
        args : list, optional
            The objective and the constraints of the copy, if they are to be replaced.
        id_objects : dict, optional
            Unused. CVXPY's signature has it.

        Returns
        -------
        cvxpy.Problem
            A `DroLoss` with the same objective and constraints, or a plain `cvxpy.Problem` if there are `args`.
        """
        return cp.Problem(*args) if args else DroLoss(self._formulation)


class DroData(CachedData):
    """The validated arguments of `dro_cross_entropy` or its dual."""

    def __init__(self, batch: ScoreBatch, rho: HyperparameterLike, *, allow_zero_rho: bool) -> None:
        zero_rho_hint = "At rho = 0 the dual has no minimizer; use dro_cross_entropy."
        self.batch = batch
        self.rho = inputs.Hyperparameter(
            "rho", rho, may_be_zero=allow_zero_rho, row_count=batch.row_count, zero_hint=zero_rho_hint
        )

    def _read_scores(self) -> Scores:
        return Scores(self.batch.value, self.batch.is_unmasked, self.batch.margin)

    _constant_scores = cached_property(_read_scores)

    def get_current_values(self) -> tuple[Scores, Vector]:
        """Return the scores and each row's `rho`, at the current values of any parameters and variables."""
        scores = self._constant_scores if self.batch.input_expression is None else self._read_scores()
        return scores, np.broadcast_to(self.rho.value, self.batch.row_count)

    def generate_solutions(self) -> Iterator[DroSolution]:
        """Yield the solution at the default tolerance, then at full precision, for a loss whose terms cancel."""
        yield run_safeguarded_newton(*self.get_current_values())
        report_progress("Safeguarded Newton method, at full precision")
        if has_time_remaining():
            yield run_safeguarded_newton(*self.get_current_values(), relative_tol=0.0)

    def build_result(self, p: Matrix, beta: Vector) -> DroResult:
        """Return the result for the distributions `p` and the temperatures `beta`, in the shape of the input."""
        scores, rho = self.get_current_values()
        p = np.maximum(p, 0.0)
        # A general solver only approximates the rows that have a closed form.
        temperature = finalize_distributions(scores, rho, p, np.maximum(beta, 0.0))
        loss = scores.row_max + np.vecdot(p, scores.shifted)
        gradient = p.copy()
        if self.batch.label_indices is not None:
            gradient[self.batch.label_indices] -= 1.0
        if self.batch.batch_shape:
            return DroResult(loss, p, temperature, gradient)
        return DroResult(loss.item(), p[0], temperature.item(), gradient[0])


def _find_temperatures(scores: Scores, rho: Vector) -> Vector:
    return run_safeguarded_newton(scores, rho, relative_tol=0.0).beta


class ScoreBatch:
    """One row of scores `s` or a batch of rows, from an array or from an affine expression.

    A masked class would leave a model's cones with no interior, so a model uses only the unmasked entries. They have
    the scores' `shape` if no class is masked, and are a flat vector otherwise.
    """

    def __init__(self, scores: ScoresLike, labels: int | VectorLike | None, margin: float) -> None:
        self.input_expression = _require_affine(scores) if isinstance(scores, cp.Expression) else None
        is_array = self.input_expression is None
        values: Any = inputs.read_array("scores", scores, finite=False) if is_array else self.input_expression
        if values.ndim not in (1, 2):
            raise ValueError(f"scores must be one row or a batch of rows, but its shape is {values.shape}.")
        self.shape = values.shape
        self.batch_shape = values.shape[:-1]  # () for one row, and (row_count,) for a batch
        self.row_count = values.size // values.shape[-1]
        self.is_unmasked = _find_unmasked_classes(np.atleast_2d(values)) if is_array else None
        self.margin = inputs.read_scalar("margin", margin)
        if self.margin and labels is None:
            raise ValueError(
                f"margin needs labels: margin={self.margin:g} is added to the classes other than the label, "
                "but labels is None."
            )
        self.label_indices = None if labels is None else self._read_labels(labels)
        self._constant_value = self._convert_logits(values) if is_array else None

    @property
    def has_variables(self) -> bool:
        return self.input_expression is not None and bool(self.input_expression.variables())

    @property
    def value(self) -> Matrix:
        """`s` as a matrix, at the current values of any parameters and variables."""
        if self.input_expression is None:
            return self._constant_value
        for leaf in self.input_expression.parameters() + self.input_expression.variables():
            if leaf.value is None:
                hint = "set its value" if isinstance(leaf, cp.Parameter) else "solve a problem that contains it"
                raise ValueError(f"scores depends on {leaf.name()}, which has no value; {hint} first.")
        return self._convert_logits(inputs.read_array("scores", self.input_expression.value))

    @property
    def expr(self) -> cp.Expression:
        """The unmasked entries of `s`, as an expression for a model."""
        if self.input_expression is None:
            entries = self.value.reshape(self.shape) if self.is_unmasked is None else self.value[self.is_unmasked]
            return wrap_constant(entries, "s")
        if self.label_indices is None:
            return self.input_expression
        is_label = np.zeros(self.shape)
        np.atleast_2d(is_label)[self.label_indices] = 1.0
        label_logits = self.sum_rows(cp.multiply(wrap_constant(is_label, "is_label"), self.input_expression))
        logit_differences = self.input_expression - self.broadcast_rows(label_logits)
        return logit_differences + wrap_constant(self.margin * (1 - is_label), "margins")

    @property
    def class_counts(self) -> Any:
        """`K`: one number if no class is masked, and otherwise the count for the row of each unmasked entry."""
        if self.is_unmasked is None:
            return self.shape[-1]
        return self.is_unmasked.sum(axis=1)[self.is_unmasked.nonzero()[0]]

    def sum_rows(self, entries: cp.Expression) -> cp.Expression:
        """Return the sum for each row of `entries`, which has one value for each unmasked entry."""
        if self.is_unmasked is None:
            return cp.sum(entries, axis=1 if self.batch_shape else None)
        row_indices = self.is_unmasked.nonzero()[0]
        summation_matrix = sp.csr_array((np.ones(row_indices.size), (row_indices, np.arange(row_indices.size))))
        return cp.reshape(wrap_constant(summation_matrix, "row_sums") @ entries, self.batch_shape, order="C")

    def broadcast_rows(self, row_values: cp.Expression) -> cp.Expression:
        """Return `row_values`, which has one value for each row, repeated at each unmasked entry of that row."""
        if self.is_unmasked is not None:
            return cp.vec(row_values, order="C")[self.is_unmasked.nonzero()[0]]
        if not self.batch_shape:
            return row_values
        return cp.reshape(row_values, (-1, 1), order="C") @ np.ones((1, self.shape[1]))

    def gather_unmasked(self, matrix: Matrix) -> Array:
        """Return the unmasked entries of `matrix`."""
        return matrix if self.is_unmasked is None else matrix[self.is_unmasked]

    def scatter_unmasked(self, entries: Array) -> Matrix:
        """Return the matrix with these unmasked `entries`, and zeros at the masked classes."""
        if self.is_unmasked is None:
            return np.atleast_2d(entries)
        matrix = np.zeros(self.is_unmasked.shape)
        matrix[self.is_unmasked] = entries
        return matrix

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.input_expression is not None and not self.has_variables:
            renew_ids(self.input_expression)

    def _read_labels(self, labels: int | VectorLike) -> tuple[Array, Array]:
        """Validate `labels`, and return the row and column indices of the labeled entries."""
        K = self.shape[-1]
        class_indices = inputs.read_vector("labels", labels, self.row_count, "scores", K)
        is_valid = (class_indices >= 0) & (class_indices < K) & (class_indices == np.floor(class_indices))
        inputs.reject_entries("labels", ~is_valid, f"a class index that is not an integer from 0 to {K - 1}")
        label_indices = np.arange(self.row_count), class_indices.astype(np.intp)
        if self.is_unmasked is not None:
            inputs.reject_entries("labels", ~self.is_unmasked[label_indices], "a class that is masked in scores")
        return label_indices

    def _convert_logits(self, values: Array) -> Matrix:
        """Return `s` as a matrix. If there are labels, `values` holds logits and is overwritten."""
        s = np.atleast_2d(values)
        if self.label_indices is not None:
            s -= s[self.label_indices][:, None]
            s += self.margin
            s[self.label_indices] = 0.0
        return s


def _find_unmasked_classes(s: Matrix) -> Array | None:
    """Return the mask `s != -inf`, or None if no class is masked. Raise `ValueError` for other invalid entries."""
    if inputs.has_finite_squares(s):
        return None
    is_unmasked = s != -np.inf
    inputs.read_array("scores", np.where(is_unmasked, s, 0.0))  # rejects NaN, +inf and overflow
    inputs.reject_entries("scores", ~is_unmasked.any(axis=1), "a row in which every class is masked")
    return is_unmasked


def _require_affine(scores: cp.Expression) -> cp.Expression:
    """Return `scores` if it is a real affine expression with finite constants, and raise an error otherwise."""
    if not scores.is_affine():
        raise ValueError(
            f"scores must be affine in its variables, such as X @ W + b, but its curvature is "
            f"{scores.curvature.lower()}."
        )
    if scores.is_complex():
        raise TypeError("scores must be real, but it is a complex expression.")
    for constant in scores.constants():
        if not np.isfinite(constant.value.data if sp.issparse(constant.value) else constant.value).all():
            raise ValueError(
                "scores is an expression with NaN or infinity in a constant. "
                "To mask a class with -inf, pass scores as an array."
            )
    return scores
