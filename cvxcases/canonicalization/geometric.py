"""The log-log transformation, which converts a geometric program to a convex problem.

Each expression is replaced by its logarithm, as a function of the logarithms of the variables. CVXPY's own reduction is
not used, because it loops over entries and stores no values on the variables that it adds. The multipliers here equal
those of that reduction.

A. Agrawal, S. Diamond and S. Boyd, "Disciplined geometric programming", 2019.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import EPS, Array, to_dense
from cvxcases.canonicalization import internals
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.canonicalization.internals import align_mean_entries, get_selected_entries, nodes
from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.canonicalization.problems import UnverifiableError

# The data error of an entry is relative to its terms: the magnitudes of its summands. A logarithm near zero, such as
# log(1.0001), has an absolute error instead. Adding and subtracting this offset gives it terms of about 1.
LOG_OFFSET = 1 / 3


class LogProblem(internals.DerivedProblem):
    """The convex form of the geometric program `original`, with the same Parameters and the same order of constraints.

    Its `value`, and the bounds in its certificates, are in the units of `original`. `replacements` maps each variable
    of `original` to the variable for its logarithm.
    """

    @np.errstate(all="ignore")
    def __init__(self, original: cp.Problem) -> None:
        self.replacements: dict[cp.Variable, cp.Variable] = {}
        self._auxiliary_variables: list[tuple[cp.Variable, Callable[[], Array]]] = []
        self._log_nodes: dict[int, Any] = {}  # the converted nodes, by the `id` of the original node
        self._parameter_values = ParameterValues.from_problem(original)
        objective = type(original.objective)(self._convert_node(original.objective.expr))
        super().__init__(objective, [self._convert_node(constraint) for constraint in original.constraints])
        self._log_nodes.clear()

    def has_changed_bounds(self) -> bool:
        """Return whether the bounds of an original variable were edited after this problem was built."""
        return self._parameter_values.has_changed_bounds()

    def _convert_node(self, node: Any) -> Any:
        """Return the log-log form of an expression or a constraint. A shared `node` is converted only once."""
        if id(node) not in self._log_nodes:
            self._log_nodes[id(node)] = self._build_log_node(node)
        return self._log_nodes[id(node)]

    def _build_log_node(self, node: Any) -> Any:
        if isinstance(node, cp.Variable):
            bounds = node.bounds and [_convert_bound(bound) for bound in node.bounds]
            self.replacements[node] = cp.Variable(node.shape, node.name(), bounds=bounds, symmetric=_is_symmetric(node))
            return self.replacements[node]
        if isinstance(node, cp.Expression) and not node.variables():
            return _convert_data(node)
        args = [*map(self._convert_node, node.args)]
        if type(node) in (cp.constraints.Inequality, cp.constraints.Equality):
            return type(node)(*args).set_label(node.label)
        if type(node) is cp.pf_eigenvalue:  # the minimum over `v` of the largest entry of `(Xv) / v`
            v = self._add_auxiliary_variable(args[0].shape[:1], lambda: _compute_perron_vector(node.args[0].value))
            return cp.max(_convert_matmul(args[0], v) - v)
        if type(node) is cp.eye_minus_inv:  # the smallest `Y` with `XY + I <= Y`
            Y = self._add_auxiliary_variable(node.shape, lambda: node.value)
            ratios = cp.exp(_convert_matmul(args[0], Y) - Y) + cp.diag(cp.exp(-cp.diag(Y)))
            return Y + cp.transforms.indicator([ratios <= 1])
        if type(node) in SELECTION_ATOMS:
            return node.copy(args)
        if isinstance(node, nodes.Wrap):
            return args[0]
        if type(node) not in LOG_CONVERTERS:
            raise UnverifiableError(
                f"Cannot verify a problem with gp=True: the logarithm of {type(node).__name__} is not supported."
            )
        return LOG_CONVERTERS[type(node)](node, *args)

    def _add_auxiliary_variable(
        self, shape: tuple[int, ...], compute_optimal_value: Callable[[], Array]
    ) -> cp.Variable:
        """Return a new variable. `compute_optimal_value` returns its exponential, at the original variables' values."""
        variable = cp.Variable(shape)
        self._auxiliary_variables.append((variable, compute_optimal_value))
        return variable

    @np.errstate(all="ignore")
    def copy_solution_from(self, original: cp.Problem) -> None:
        """Copy the status and the multipliers of `original` to this problem, with the logarithms of its values."""
        for variable, log_variable in self.replacements.items():
            log_variable.save_value(None if variable.value is None else np.log(variable.value))
        has_values = all(variable.value is not None for variable in self.replacements)
        for variable, compute_optimal_value in self._auxiliary_variables:
            variable.save_value(np.log(compute_optimal_value()) if has_values else None)
        _copy_multipliers(original, self)
        value = original.value if has_values and internals.has_unchanged_values(original) else None
        internals.store_outcome(self, original.status, value, original.solver_stats)

    def copy_solution_to(self, original: cp.Problem) -> None:
        """Copy the status and the multipliers of this problem to `original`, with the exponentials of its values."""
        for variable, log_variable in self.replacements.items():
            variable.save_value(None if log_variable.value is None else np.exp(log_variable.value))
        _copy_multipliers(self, original)
        value = 0.0 if self.value == -np.inf else self.value  # the infimum of a positive objective is at least 0
        internals.store_outcome(original, self.status, value, self.solver_stats)


def is_only_geometric(problem: cp.Problem) -> bool:
    """Return whether `problem` follows the rules of geometric programming (DGP), but not those of DCP."""
    is_positive = all(variable.attributes["pos"] for variable in problem.variables())  # the cheapest test is first
    return is_positive and not problem.is_dcp() and problem.is_dgp()


def compute_constraint_sides(
    problem: cp.Problem, log_problem: LogProblem, logs: dict[cp.Variable, Array]
) -> dict[int, tuple[Array, Array]]:
    """Return the constant side and the slack of each constraint of `problem`, keyed by the constraint's `id`.

    If neither side is constant, the right side is returned. The `id` of each variable maps to its value and the slack
    of its nearer bound. `logs` maps the variables of `log_problem` to their values.
    """
    point = {variable: np.exp(logs[log_variable]) for variable, log_variable in log_problem.replacements.items()}
    evaluate = Evaluation(point)
    sides = {}
    for constraint in problem.constraints:
        left, right = (np.ravel(side) for side in np.broadcast_arrays(*map(evaluate, constraint.args)))
        is_left_constant = [side.is_constant() for side in constraint.args] == [True, False]
        sides[id(constraint)] = left if is_left_constant else right, right - left
    for variable, x in point.items():
        lower, upper = (
            evaluate(bound if isinstance(bound, cp.Expression) else cp.Constant(bound))
            for bound in variable.bounds or (0.0, np.inf)
        )
        # The distance to a bound is measured as a ratio, which is a difference in `log_problem`.
        slack = np.where(lower / x >= x / upper, x - np.maximum(lower, 0), upper - x)
        sides[id(variable)] = np.ravel(x), np.ravel(slack)
    return sides


def exponentiate_bounds(lower: float, upper: float) -> tuple[float, float]:
    """Return `exp(lower)` and `exp(upper)`, rounded outward by more than the error of `exp`."""
    bounds = np.exp([lower, upper]) * [1 - 4 * EPS, 1 + 4 * EPS]
    return float(np.nextafter(bounds[0], 0.0)), float(np.nextafter(bounds[1], np.inf))


def _copy_multipliers(source: cp.Problem, target: cp.Problem) -> None:
    for source_constraint, target_constraint in zip(source.constraints, target.constraints, strict=True):
        target_constraint.dual_variables[0].save_value(source_constraint.dual_variables[0].value)


def _is_symmetric(variable: cp.Variable) -> bool:
    """Return whether `variable` is symmetric. Raise `UnverifiableError` if it has any other matrix structure."""
    if any(variable.attributes[name] for name in ("PSD", "NSD", "diag", "sparsity")):
        raise UnverifiableError(
            f"gp=True does not support the variable '{variable.name()}', because it is PSD, NSD, diagonal or sparse."
        )
    return bool(variable.attributes["symmetric"])


def _convert_data(data: cp.Expression) -> cp.Expression:
    """Return the logarithm of `data`, which has no variables. `LOG_OFFSET` sets its data error near zero."""
    if data.parameters():
        return cp.log(data) + LOG_OFFSET - LOG_OFFSET
    logs = np.log(Evaluation()(data))
    is_near_one = (np.abs(logs) < LOG_OFFSET) & (logs != 0)
    return cp.Constant(logs + LOG_OFFSET) - LOG_OFFSET if is_near_one.any() else cp.Constant(logs)


def _convert_bound(bound: Any) -> Any:
    """Return the logarithm of a variable's `bound`, or `-inf` where the bound is not positive."""
    # CVXPY accepts a bound that depends on Parameters only if it is affine in them, so a callback computes this one.
    if isinstance(bound, cp.Expression) and bound.parameters():
        return cp.CallbackParam(lambda: _convert_bound(bound.value), bound.shape)
    return np.log(np.maximum(to_dense(bound.value if isinstance(bound, cp.Expression) else bound), 0.0))


def _compute_perron_vector(X: Array) -> Array:
    """Return the positive eigenvector of the positive matrix `X`, which belongs to its largest eigenvalue."""
    eigenvalues, eigenvectors = np.linalg.eig(X)
    return np.abs(eigenvectors[:, np.abs(eigenvalues).argmax()])


def _select_entries(x: cp.Expression, index: Array) -> cp.Expression:
    """Return the entries of `x` at the column-major flat indices in `index`."""
    return cp.vec(x, order="F")[index]


def _build_flat_indices(x: cp.Expression) -> Array:
    """Return the column-major flat index of each entry of `x`, in the shape of `x`."""
    return np.arange(x.size).reshape(x.shape, order="F")


def _convert_add(node: cp.Expression, *args: cp.Expression) -> cp.Expression:
    rows = [cp.vec(arg if arg.shape == node.shape else arg + np.zeros(node.shape), order="F") for arg in args]
    return cp.reshape(cp.log_sum_exp(cp.vstack(rows), axis=0), node.shape, order="F")


def _convert_matmul(left: cp.Expression, right: cp.Expression) -> cp.Expression:
    """Return `log(exp(left) @ exp(right))`, as one `log_sum_exp` over the inner dimension."""
    left_indices, right_indices = _build_flat_indices(left), _build_flat_indices(right)
    shape = np.matmul(left_indices, right_indices).shape
    inner_dimension = left_indices.shape[-1]
    # Give both arrays the axes (..., row, inner, column).
    left_indices = np.atleast_2d(left_indices)[..., None]
    right_indices = (right_indices if right_indices.ndim > 1 else right_indices[:, None])[..., None, :, :]
    # Flatten them, so that each column lists the factors of one entry of the product.
    left_indices, right_indices = (
        np.moveaxis(indices, -2, 0).reshape(inner_dimension, -1, order="F")
        for indices in np.broadcast_arrays(left_indices, right_indices)
    )
    log_products = _select_entries(left, left_indices) + _select_entries(right, right_indices)
    return cp.reshape(cp.log_sum_exp(log_products, axis=0), shape, order="F")


def _convert_sum(node: cp.Expression, x: cp.Expression) -> cp.Expression:
    return cp.log_sum_exp(x, node.axis, node.keepdims)


def _convert_pnorm(node: cp.Expression, x: cp.Expression) -> cp.Expression:
    p = float(node.original_p)
    return _convert_sum(node, p * x) / p


def _convert_geo_mean(node: cp.Expression, x: cp.Expression) -> cp.Expression:
    weights = np.array(node.p, float)
    return cp.reshape(weights / weights.sum() @ align_mean_entries(node, x), node.shape, order="F")


def _convert_quad_form(node: cp.Expression, x: cp.Expression, P: cp.Expression) -> cp.Expression:
    i, j = np.indices(P.shape)
    return cp.reshape(cp.log_sum_exp(P + _select_entries(x, i) + _select_entries(x, j)), node.shape, order="F")


# Atoms that select entries by index or by value, and so commute with the logarithm. `diag` of a vector is excluded,
# because it adds zeros.
SELECTION_ATOMS = (
    *(atom_type for atom_type in nodes.Rearrange if atom_type not in (nodes.DiagVec, nodes.Wrap)),
    *(nodes.Slice, cp.max, cp.min, cp.maximum, cp.minimum),
)
# For each other atom type, a function that takes the atom and the logarithms of its arguments, and returns the atom's
# logarithm. Each is tested against the atom's `numeric` method.
LOG_CONVERTERS: dict[type, Any] = {
    nodes.Power: lambda node, x: node.p * x,
    cp.PowerApprox: lambda node, x: node.p * x,
    nodes.Sum: _convert_sum,
    cp.norm1: _convert_sum,
    nodes.Pnorm: _convert_pnorm,
    cp.PnormApprox: _convert_pnorm,
    cp.GeoMean: _convert_geo_mean,
    cp.GeoMeanApprox: _convert_geo_mean,
    nodes.FancyIndex: lambda node, x: _select_entries(x, get_selected_entries(node)),
    nodes.Add: _convert_add,
    nodes.MatMul: lambda node, x, y: _convert_matmul(x, y),
    nodes.Divide: lambda node, x, y: x - y,
    nodes.Trace: lambda node, X: cp.log_sum_exp(cp.diag(X)),
    nodes.QuadForm: _convert_quad_form,
    cp.multiply: lambda node, x, y: x + y,
    cp.Prod: lambda node, x: cp.sum(x, node.axis, node.keepdims),
    cp.cumprod: lambda node, x: cp.cumsum(x, node.axis),
    cp.gmatmul: lambda node, x: node.A @ x,
    cp.norm_inf: lambda node, x: cp.max(x, node.axis, node.keepdims),
    cp.quad_over_lin: lambda node, x, y: _convert_sum(node, 2 * x) - y,
    cp.exp: lambda node, x: cp.exp(x),
    cp.log: lambda node, x: cp.log(x),
    cp.xexp: lambda node, x: x + cp.exp(x),
    cp.one_minus_pos: lambda node, x: cp.log(1 - cp.exp(x)),
}
