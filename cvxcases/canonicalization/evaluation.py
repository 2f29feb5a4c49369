"""The values of a model's own expressions at a point that may be slightly outside the domain of an atom.

It uses each atom's `numeric` and none of the canonicalization rules, so it can check those.
"""

from collections.abc import Callable, Iterator
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import TINY, Array, to_dense
from cvxcases.canonicalization.atoms import has_nonnegative_domain, list_mean_weights, list_operand_nodes
from cvxcases.canonicalization.builder import ClippedMatrix
from cvxcases.canonicalization.canonicalizer import AFFINE_RULES, Canonicalizer
from cvxcases.canonicalization.internals import get_dense_value, get_support_set, nodes
from cvxcases.canonicalization.numeric import compute_atom_value, get_leaf_value
from cvxcases.canonicalization.piecewise_linear_atoms import list_reduced_axes
from cvxcases.canonicalization.problems import ELEMENTWISE_CONSTRAINTS, MULTIPLIER_SIGNS, get_objective_sign
from cvxcases.canonicalization.transform_atoms import TRANSFORM_RULES
from cvxcases.core.program import ConicProgram

MIN_PERSPECTIVE_SCALE = 1e-12  # a perspective without a recession function is evaluated here instead of at 0
# By atom, the lower bound of each argument, or None. Powers and means are in `_list_lower_bounds`.
LOWER_BOUNDS: dict[type, tuple[float | None, ...]] = {
    **dict.fromkeys((cp.log, cp.entr, cp.xexp), (0.0,)),
    **dict.fromkeys((cp.rel_entr, cp.kl_div), (0.0, 0.0)),
    **dict.fromkeys((cp.quad_over_lin, nodes.HuberPerspective), (None, 0.0)),
    cp.log1p: (-1.0,),
}
DEFINITE_MATRIX_ATOMS = (cp.log_det, cp.tr_inv, cp.von_neumann_entr, cp.MatrixFrac)  # their last argument


class Evaluation:
    """Values at `point`, or else at the values on the variables.

    An argument outside its atom's domain is projected onto it, and `domain_violations` gets the atom, the argument and
    the distance. An indicator is zero, and its constraints are its domain.
    A support function or a partial optimum is the minimum of an inner program,
    which `minimize` supplies, or else nan. `clipped_matrices` replace the matrices of `quad_form` atoms, by their `id`.
    """

    def __init__(
        self,
        point: dict[cp.Variable, Array] | None = None,
        minimize: Callable[[ConicProgram], float] | None = None,
        clipped_matrices: dict[int, ClippedMatrix] | None = None,
    ) -> None:
        self._point = point or {}
        self._minimize = minimize
        self._clipped_matrices = clipped_matrices or {}
        self.domain_violations: list[tuple[cp.Expression, cp.Expression, Array]] = []
        self._values: dict[int, Any] = {id(variable): np.asarray(value) for variable, value in self._point.items()}
        self._roots: list[cp.Expression] = []  # kept alive, so that no new node gets the id of one that has a value

    def __call__(self, root: cp.Expression) -> Array:
        values = self._values
        self._roots.append(root)
        stack: list[tuple[Any, Iterator[Any]]] = [(None, iter((root,)))]  # each atom, with its unvisited arguments
        while stack:
            for node in stack[-1][1]:
                if id(node) in values:
                    continue
                if type(node) in TRANSFORM_RULES:
                    values[id(node)] = np.reshape(self._evaluate_transform(node), node.shape)
                elif not node.args:
                    values[id(node)] = self._evaluate_leaf(node)
                else:
                    stack.append((node, iter(node.args)))
                    break
            else:
                atom, _ = stack.pop()
                if atom is not None:
                    evaluate_atom = compute_atom_value if type(atom) in AFFINE_RULES else self._evaluate_nonlinear_atom
                    values[id(atom)] = evaluate_atom(atom, [values[id(arg)] for arg in atom.args])
        return to_dense(values[id(root)])

    def evaluate_constraint(self, constraint: cp.Constraint) -> list[Array]:
        """Return the value of each of `list_expressions(constraint)`."""
        values = [self(arg) for arg in constraint.args]
        if type(constraint) in (cp.constraints.Inequality, cp.constraints.Equality):
            return [values[0] - values[1]]
        return values

    def record_violations(self, node: Any, constraints: list[cp.Constraint]) -> None:
        """Add the violations of `constraints` to `domain_violations`, as those of the domain of `node`.

        The rows of the conic program cannot show them if they contain auxiliary variables. Those of a cone do not.
        """
        for constraint in constraints:
            if type(constraint) in ELEMENTWISE_CONSTRAINTS:
                (value,) = self.evaluate_constraint(constraint)
                is_equation = type(constraint) in (cp.constraints.Equality, cp.Zero)
                excess = np.abs(value) if is_equation else MULTIPLIER_SIGNS[type(constraint)] * value
            elif type(constraint) is cp.RelEntrConeQuad:
                x, y, z = self.evaluate_constraint(constraint)
                excess = np.maximum(
                    _approximate_relative_entropy(x, y, constraint.m, constraint.k) - z, -np.minimum(x, y)
                )
            else:
                continue
            if not (excess <= 0).all():
                largest_arg = max(constraint.args, key=lambda arg: np.abs(self(arg)).max())
                self.domain_violations.append((node, largest_arg, np.maximum(excess, 0.0)))

    def _evaluate_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, cp.Variable):
            return get_leaf_value(leaf)
        return get_dense_value(leaf) if leaf.size else np.zeros(leaf.shape)

    def _evaluate_nonlinear_atom(self, atom: Any, values: list[Any]) -> Any:
        if id(atom) in self._clipped_matrices:
            x, matrix = values[0].ravel(), self._clipped_matrices[id(atom)].matrix
            x = np.r_[x.real, x.imag] if matrix.shape[0] > x.size else x.real
            return np.asarray(x @ (matrix @ x))
        for index, lower_bound in enumerate(_list_lower_bounds(atom)):
            if lower_bound is not None and (to_dense(values[index]) <= lower_bound).any():
                self._project_argument(atom, values, index, np.maximum(to_dense(values[index]), lower_bound + TINY))
        if type(atom) in DEFINITE_MATRIX_ATOMS:
            self._project_argument(atom, values, len(values) - 1, _project_onto_definite(to_dense(values[-1])))
        return compute_atom_value(atom, values)

    def _project_argument(self, atom: Any, values: list[Any], index: int, projection: Array | None) -> None:
        if projection is not None and not atom.args[index].is_constant():
            self.domain_violations.append((atom, atom.args[index], np.abs(projection - values[index])))
            values[index] = projection

    def _evaluate_transform(self, node: Any) -> Any:
        if type(node) is nodes.Perspective:
            return self._evaluate_perspective(node)
        if type(node) is nodes.Support:
            x, constraints = get_support_set(node)
            objective = self(node.args[0]).ravel(order="F") @ cp.vec(x, order="F")
            return self._compute_optimum(objective, -1.0, constraints)
        if type(node) is nodes.Partial:
            objective, *constraints = list_operand_nodes(node)
            constraints += [variable == self(variable) for variable in node.dont_opt_vars]
            optimum = self._compute_optimum(objective, get_objective_sign(node.args[0]), constraints)
            # On the boundary of the domain that solve may fail. The inner variables have values at the point too.
            if np.isfinite(optimum):
                return optimum
            self.record_violations(node, node.args[0].constraints)
            return self(objective)
        self.record_violations(node, node.args)
        return 0.0

    def _compute_optimum(self, objective: cp.Expression, sense: float, constraints: list[cp.Constraint]) -> float:
        if self._minimize is None:
            return np.nan
        canonicalizer = Canonicalizer([objective, *constraints])
        program, _ = canonicalizer.build_program(canonicalizer.convert_objective(objective, sense))
        if not all(np.isfinite(data).all() for data in (program.A.data, program.b, program.c)):
            return np.nan
        return sense * self._minimize(program)

    def _evaluate_perspective(self, atom: Any) -> Array:
        """Return `s f(x / s)`. CVXPY's evaluation rejects values with a rounding error in their structure or sign."""
        s, f = float(self(atom.args[0]).item()), atom.f
        if np.isclose(s, 0.0) and atom.f_recession is not None:
            s, f = 1.0, atom.f_recession
        s = max(abs(s), MIN_PERSPECTIVE_SCALE)
        point = {variable: self(arg) / s for variable, arg in zip(atom.f.variables(), atom.args[1:], strict=True)}
        return s * Evaluation(point, self._minimize, self._clipped_matrices)(f)


def _list_lower_bounds(atom: Any) -> tuple[Any, ...]:
    if isinstance(atom, nodes.Power):
        return (0.0,) if has_nonnegative_domain(atom) else ()
    if isinstance(atom, nodes.Pnorm):
        return (0.0,) if atom.original_p < 1 else ()
    if isinstance(atom, cp.GeoMean):  # an entry without weight is free
        axes, shape = list_reduced_axes(atom), atom.args[0].shape
        bounds = np.where(list_mean_weights(atom) > 0, 0.0, -np.inf).reshape([shape[k] for k in axes], order="F")
        return (np.moveaxis(bounds.reshape(bounds.shape + (1,) * (len(shape) - len(axes))), range(len(axes)), axes),)
    return LOWER_BOUNDS.get(type(atom), ())


def _approximate_relative_entropy(x: Array, y: Array, node_count: int, root_count: int) -> Array:
    """Return `-x log(y / x)`, with the Gauss-Legendre rule for the logarithm that defines `RelEntrConeQuad`."""
    abscissas, weights = np.polynomial.legendre.leggauss(node_count)
    root = (np.maximum(y, 0.0) / np.maximum(x, TINY))[..., None] ** (0.5**root_count) - 1
    return -np.maximum(x, 0.0) * 2**root_count * (weights * root / ((abscissas + 1) * root + 2)).sum(axis=-1)


def _project_onto_definite(matrix: Array) -> Array | None:
    """Return the nearest Hermitian matrix that is definite beyond rounding, or None if `matrix` is already."""
    if not np.isfinite(matrix).all():
        return None
    eigenvalues, eigenvectors = np.linalg.eigh((matrix + np.conj(matrix.mT)) / 2)
    floor = 1e-15 * len(eigenvalues) * np.abs(eigenvalues).max() + TINY
    if eigenvalues.min() > floor:
        return None
    return (eigenvectors * np.maximum(eigenvalues, floor)[..., None, :]) @ np.conj(eigenvectors.mT)
