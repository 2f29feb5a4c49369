"""Every use of CVXPY's private names, in versions 1.9 and 1.10. A new version of CVXPY needs a review of this file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine import add_expr, binary_operators, concatenate, diag, hstack, index, promote, vstack, wraps
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.trace import Trace
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.atom import Atom
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.atoms.quad_form import QuadForm
from cvxpy.atoms.suppfunc import SuppFuncAtom
from cvxpy.lin_ops import lin_utils
from cvxpy.problems.problem import SolverStats
from cvxpy.reductions.cone2cone.approx import RelEntrConeQuad_canon
from cvxpy.reductions.dcp2cone.canonicalizers import CANON_METHODS
from cvxpy.reductions.solution import Solution
from cvxpy.transforms.partial_optimize import PartialProblem

from cvxcases._utils.linalg import Array, to_dense
from cvxcases._utils.threads import cached_property


class AbsentClass:
    """Stands for a class that CVXPY 1.9 lacks. It has no instances."""


def _find_atom_class(*names: str) -> type:
    return next((kind for kind in CANON_METHODS if kind.__name__ in names), AbsentClass)


# The classes of expression nodes that CVXPY does not export, or that it exports only in one version.
nodes = SimpleNamespace(
    Atom=Atom,
    Affine=AffAtom,
    Partial=PartialProblem,
    Support=SuppFuncAtom,
    Add=add_expr.AddExpression,
    Negate=NegExpression,
    MatMul=binary_operators.MulExpression,
    Divide=binary_operators.DivExpression,
    Slice=index.index,
    FancyIndex=index.special_index,
    Promote=promote.Promote,
    Stacks=(hstack.Hstack, vstack.Vstack, concatenate.Concatenate),
    DiagVec=diag.diag_vec,
    DiagMat=diag.diag_mat,
    Sum=Sum,
    Trace=Trace,
    Power=Power,
    Pnorm=Pnorm,
    QuadForm=QuadForm,
    Huber=_find_atom_class("HuberAtom", "huber"),
    HuberPerspective=_find_atom_class("HuberPerspectiveAtom"),
    Perspective=_find_atom_class("PerspectiveAtom", "perspective"),
    RSOC=getattr(cp, "RSOC", AbsentClass),
    Wrap=wraps.Wrap,
    Nonneg=wraps.nonneg_wrap,
    Wraps=(
        *(wraps.nonneg_wrap, wraps.nonpos_wrap, wraps.psd_wrap, wraps.nsd_wrap),
        *(wraps.symmetric_wrap, wraps.skew_symmetric_wrap, wraps.hermitian_wrap),
    ),
    # Each entry of these is a copy of one entry of an argument, or zero.
    Rearrange=(
        *(index.special_index, promote.Promote, diag.diag_vec, diag.diag_mat, wraps.Wrap),
        *(hstack.Hstack, vstack.Vstack, concatenate.Concatenate),
        *(cp.transpose, cp.reshape, cp.broadcast_to, cp.upper_tri),
    ),
)


def expand_atom_definition(atom: Any) -> tuple[cp.Expression, list[cp.Constraint]]:
    """Return CVXPY's affine expression for `atom`, and the constraints on the new variables in it."""
    return CANON_METHODS[type(atom)](atom, atom.args)


def expand_quadrature_cone(constraint: Any) -> tuple[cp.Constraint, list[cp.Constraint]]:
    """Return the equation and the other constraints that define a `RelEntrConeQuad`."""
    return RelEntrConeQuad_canon(constraint, None)


def copy_node(node: Any, args: list[Any]) -> Any:
    """Return `node.copy(args)`. In CVXPY 1.9, that drops the `keepdims` of norms, and fails for transforms."""
    if type(node) in (cp.norm1, cp.norm_inf):
        return type(node)(args[0], axis=node.axis, keepdims=node.keepdims)
    if type(node) not in (nodes.Support, nodes.Perspective, cp.transforms.indicator):
        return node.copy(args)
    copy = object.__new__(type(node))
    vars(copy).update({name: value for name, value in vars(node).items() if "cache" not in name and "lazy" not in name})
    copy.args = args
    return copy


def copy_tree(node: Any, replacement_by_id: dict[int, cp.Expression]) -> Any:
    """Return a copy of an objective, a constraint or an expression, with some leaves replaced."""
    if not node.args or type(node) is nodes.Partial:
        return node.tree_copy(replacement_by_id)
    return copy_node(node, [copy_tree(arg, replacement_by_id) for arg in node.args])


def get_selected_entries(fancy_index: Any) -> Array:
    """Return the numbers, in Fortran order, of the entries that the atom selects."""
    return fancy_index._select_mat


def get_weighted_entries(geo_mean: Any) -> Array:
    """Return whether each entry of a `geo_mean` has a positive weight."""
    return geo_mean._keep


def align_mean_entries(geo_mean: Any, arg: cp.Expression) -> cp.Expression:
    """Return `arg` with a row for each positive weight of `geo_mean`."""
    return geo_mean._aligned_arg(arg)


def get_support_set(support_function: Any) -> tuple[cp.Variable, list[cp.Constraint]]:
    return support_function._parent.x, list(support_function._parent.constraints)


def wrap_constant(matrix: Any, name: str | None = None) -> cp.Constant:
    """Return a constant that shares the memory of a dense `matrix`. CVXPY copies an ndarray, but not a buffer."""
    return cp.Constant(matrix if sp.issparse(matrix) else memoryview(matrix), name=name)


class LazySymmetric(cp.Constant):
    """A real symmetric constant that is computed when its value is first read.

    Its signs are unknown to CVXPY, so that building a model reads no entry.
    """

    def __init__(self, compute: Callable[[], Array], order: int, name: str) -> None:
        super().__init__(0.0, name)
        del self._value
        self._compute, self._shape = compute, (order, order)
        self._imag = self._nonneg = self._nonpos = False
        self._symm = self._herm = True

    @cached_property
    def _value(self) -> Array:
        return self._compute()

    def is_complex(self) -> bool:
        return False


class DerivedProblem(cp.Problem):
    """A problem whose constructor has other arguments than those with which CVXPY makes copies."""

    def copy(self, args: Any = None, id_objects: Any = None) -> cp.Problem:
        """Return a shallow copy as a plain problem, as CVXPY's reductions require.

        Parameters
        ----------
        args : list, optional
            The objective and the constraints of the copy.
        id_objects : dict, optional
            Not used.

        Returns
        -------
        cvxpy.Problem
        """
        return cp.Problem(*(args or self.args))


def get_explicit_name(node: cp.Expression) -> str | None:
    """Return the label of `node`, or the name of a leaf that has one."""
    return getattr(node, "_label", None) or getattr(node, "_name", None)


def get_dense_value(variable: cp.Variable) -> Array | None:
    """Return the value of a variable or a Parameter as a dense array of its own shape."""
    value = variable.value if variable.sparse_idx is None else variable.value_sparse
    return None if value is None else to_dense(value).reshape(variable.shape)


def is_solved_by_cvxpy_as_geometric(problem: cp.Problem) -> bool:
    """Return whether CVXPY last compiled `problem` with `gp=True`."""
    return bool(problem._cache.key and problem._cache.key[1])


def discard_geometric_compilation(problem: cp.Problem) -> None:
    """Call this before storing values that belong to the convex problem, and not to its logarithm."""
    if is_solved_by_cvxpy_as_geometric(problem):
        problem._cache.invalidate()


def check_solver(problem: cp.Problem, solver: Any) -> None:
    """Raise `cvxpy.SolverError` if `solver` is not installed or does not support `problem`. It compiles nothing."""
    problem._construct_chain(solver=solver, ignore_dpp=True)


def has_unchanged_values(problem: cp.Problem) -> bool:
    """Return whether the variables have the values that the last solve gave them."""
    solved = problem._solution.primal_vars if problem._solution else {}
    return all(
        variable.id in solved
        and np.array_equal(to_dense(variable.value), to_dense(solved[variable.id]).reshape(variable.shape))
        for variable in problem.variables()
        if variable.sparse_idx is None
    )


def clear_solution(problem: cp.Problem, variables: Iterable[cp.Variable] | None = None) -> None:
    """Make `problem` unsolved. Passing its `variables` saves CVXPY's traversal of every expression."""
    for variable in problem.variables() if variables is None else variables:
        variable._value = None
    for constraint in problem.constraints:
        for dual in constraint.dual_variables:
            dual._value = None
    problem._value = problem._status = problem._solution = None
    problem._solver_cache.pop(cp.DIFFCP, None)  # or `backward()` would differentiate an earlier solution
    problem._solver_stats = problem._compilation_time = None


@contextmanager
def clear_solution_on_error(problem: cp.Problem) -> Iterator[None]:
    """Leave `problem` unsolved if the body fails or is interrupted."""
    try:
        yield
    except BaseException:
        clear_solution(problem)
        raise


def set_compilation_time(problem: cp.Problem, seconds: float) -> None:
    problem._compilation_time = seconds


def set_status(problem: cp.Problem, status: str) -> None:
    problem._status = status


def store_outcome(
    problem: cp.Problem,
    status: str | None,
    value: float | None,
    stats: SolverStats | None,
    variables: Iterable[cp.Variable] | None = None,
) -> None:
    """Record the outcome of a solve whose values are already stored. `variables` is as in `clear_solution`."""
    problem._status, problem._value, problem._solver_stats = status, value, stats
    variables = problem.variables() if variables is None else variables
    values = {v.id: v._value if v.sparse_idx is None else get_dense_value(v) for v in variables}
    multipliers = PackedMultipliers(problem.constraints)
    problem._solution = None if status is None else Solution(status, value, values, multipliers, {})


class PackedMultipliers(Mapping[int, Any]):
    """`Solution.dual_vars`: the multipliers that are on `constraints` now, by constraint id.

    Packing a cone's multipliers copies them, so it is deferred until they are looked up.
    """

    def __init__(self, constraints: Iterable[cp.Constraint]) -> None:
        self._entries = {
            constraint.id: (constraint, [dual._value for dual in constraint.dual_variables])
            for constraint in constraints
            if constraint.dual_variables[0]._value is not None
        }

    def __getitem__(self, constraint_id: int) -> Any:
        return _pack_multipliers(*self._entries[constraint_id])

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))


def _pack_multipliers(constraint: cp.Constraint, parts: list[Any]) -> Any:
    """Return the values `parts` of the constraint's dual variables in the layout that its `save_dual_value` takes."""
    if isinstance(constraint, cp.SOC):
        t, X = parts
        return np.column_stack([np.ravel(t), np.reshape(X if constraint.axis else np.transpose(X), (np.size(t), -1))])
    if isinstance(constraint, nodes.RSOC):
        t, u, X = parts
        return [np.ravel(t), np.ravel(u), np.reshape(X if constraint.axis else np.transpose(X), (np.size(t), -1))]
    if isinstance(constraint, cp.ExpCone):
        return np.column_stack([np.ravel(part, order="F") for part in parts])
    if isinstance(constraint, cp.PowCone3D):
        return np.vstack([np.ravel(part, order="F") for part in parts])
    if isinstance(constraint, cp.PowConeND):
        W, z = parts
        return np.vstack([np.reshape(np.transpose(W) if constraint.axis else W, (-1, np.size(z))), np.ravel(z)])
    return parts[0]


@contextmanager
def hide_values(leaves: Iterable[cp.Variable | cp.Parameter]) -> Iterator[None]:
    """Remove the values of `leaves`, and restore them afterward without validation."""
    saved = [(leaf, leaf._value) for leaf in leaves]
    try:
        for leaf, _ in saved:
            leaf._value = None
        yield
    finally:
        for leaf, value in saved:
            leaf._value = value


def has_stale_sign(constant: cp.Constant) -> bool:
    """Return whether CVXPY has cached a sign that the value no longer has."""
    if not (constant._nonneg or constant._nonpos):
        return False
    entries = np.real(constant.value.data if sp.issparse(constant.value) else constant.value)
    if not entries.size:
        return False
    return bool((constant._nonneg and entries.min() < 0) or (constant._nonpos and entries.max() > 0))


def allocate_id() -> int:
    return lin_utils.get_id()


def renew_ids(expression: cp.Expression) -> None:
    """Give the parameters of an unpickled expression ids that nothing in this process has."""
    vars(expression).pop("_lazy_canonical_form", None)  # it holds the old ids
    if isinstance(expression, cp.Parameter):
        expression.id = allocate_id()
    for arg in expression.args:
        renew_ids(arg)


def skip_ids(max_id: int) -> None:
    """Keep new objects from taking the ids of ones that were unpickled from another process."""
    lin_utils.ID_COUNTER.count = max(lin_utils.ID_COUNTER.count, max_id)
