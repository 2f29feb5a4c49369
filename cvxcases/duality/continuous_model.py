"""The convex, continuous problem that the duality tools analyze instead of the user's problem."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array
from cvxcases.canonicalization.geometric import is_only_geometric
from cvxcases.canonicalization.internals import copy_tree, get_dense_value, has_unchanged_values
from cvxcases.canonicalization.problems import (
    has_declared_bounds,
    has_integers,
    list_labeled_constraints,
    require_problem,
)
from cvxcases.solving.geometric import copy_solution_to_log_problem, is_solved_as_geometric, require_convex_solution

FIXED_INTEGERS_NOTE = "The integers are fixed at their solved values."
RELAXED_INTEGERS_NOTE = (
    "This is for the continuous relaxation, in which the integers may take any value in their range."
)


class ContinuousModel(NamedTuple):
    """The user's problem, `original`, and the continuous convex `problem` that is analyzed instead.

    They are the same object if `original` is continuous and convex. Otherwise `problem` starts with one constraint for
    each constraint of `original`, at the same index and with the same label, and any additional ones follow.
    """

    original: cp.Problem
    problem: cp.Problem
    replacements: dict[int, cp.Variable]  # the variables of `problem`, by the `id` of the variable that each replaces
    note: str = ""  # tells the user how the integers were treated. It is empty unless `original` is mixed-integer

    def list_constraints(self) -> list[tuple[cp.Constraint, str, int]]:
        """Return the user's constraints other than `FiniteSet`, each with its label and its index in `problem`."""
        return [
            (constraint, label, index)
            for index, (constraint, label) in enumerate(list_labeled_constraints(self.original))
            if type(constraint) is not cp.FiniteSet
        ]

    def list_bounded_variables(self) -> list[tuple[cp.Variable, cp.Variable]]:
        """Return the user's variables that were declared with bounds, each with its counterpart in `problem`."""
        pairs = []
        for variable in self.original.variables():
            replacement = self.replacements.get(id(variable), variable)
            if has_declared_bounds(variable) and has_declared_bounds(replacement):
                pairs.append((variable, replacement))
        return pairs


def build_continuous_model(
    problem: cp.Problem, *, fixes_integers: bool, takes_logarithms: bool = True
) -> ContinuousModel:
    """Return the continuous convex model of `problem`.

    Integer variables are replaced by continuous ones. These are fixed at the solution if `fixes_integers` is true, and
    are otherwise relaxed. If `takes_logarithms` is true, a geometric program is replaced by its log-log transformation.
    That is an equivalent problem, so it has no `note`.
    """
    require_problem(problem)
    if not has_integers(problem):
        if not (takes_logarithms and (is_solved_as_geometric(problem) or is_only_geometric(problem))):
            return ContinuousModel(problem, problem, {})
        log_problem = copy_solution_to_log_problem(problem)
        log_variables = {id(variable): log_variable for variable, log_variable in log_problem.replacements.items()}
        return ContinuousModel(problem, log_problem, log_variables)
    if fixes_integers:
        require_convex_solution(problem)
        if not has_unchanged_values(problem):
            raise ValueError(
                "Cannot fix the integers: the variables of problem no longer hold its solution. Solve it again."
            )
    integer_variables = [variable for variable in problem.variables() if _mask_integer_entries(variable).any()]
    replacements = {id(variable): _build_continuous_variable(variable) for variable in integer_variables}
    constraints = [
        _build_continuous_constraint(constraint, replacements, fixes_integers).set_label(label)
        for constraint, label in list_labeled_constraints(problem)
    ]
    build_constraints = _build_fixing_constraints if fixes_integers else _build_boolean_bounds
    for variable in integer_variables:
        constraints += build_constraints(variable, replacements[id(variable)])
    continuous_problem = cp.Problem(copy_tree(problem.objective, replacements), constraints)
    note = FIXED_INTEGERS_NOTE if fixes_integers else RELAXED_INTEGERS_NOTE
    return ContinuousModel(problem, continuous_problem, replacements, note)


def round_integer_entries(variable: cp.Variable) -> Array:
    """Return the value of `variable`, with its integer and Boolean entries rounded."""
    value = np.asarray(get_dense_value(variable))
    return np.where(_mask_integer_entries(variable), np.rint(value), value)


def _build_continuous_variable(variable: cp.Variable) -> cp.Variable:
    """Return a variable with the shape, name and attributes of `variable`, but without integrality."""
    attributes = variable.attributes | {"boolean": False, "integer": False, "bounds": variable.bounds}
    if variable.attributes["boolean"] is True and not variable.attributes["pos"]:  # the DCP rules may rely on its sign
        attributes["nonneg"] = True
    return cp.Variable(variable.shape, variable.name(), **attributes)


def _build_continuous_constraint(
    constraint: cp.Constraint, replacements: dict[int, cp.Variable], fixes_integers: bool
) -> cp.Constraint:
    """Return a copy of `constraint` in the variables of `replacements`.

    A `FiniteSet` is fixed at its nearest element if `fixes_integers` is true, and is otherwise relaxed to an interval.
    """
    if not isinstance(constraint, cp.FiniteSet):
        return copy_tree(constraint, replacements)
    expression = copy_tree(constraint.expre, replacements)
    elements = np.ravel(constraint.vec.value)
    if fixes_integers:
        distances = np.abs(np.subtract.outer(constraint.expre.value, elements))
        return expression == elements[distances.argmin(axis=-1)]
    return cp.maximum(elements.min() - expression, expression - elements.max()) <= 0


def _build_fixing_constraints(variable: cp.Variable, replacement: cp.Variable) -> list[cp.Constraint]:
    """Return the constraints that fix `replacement` at the rounded value of each integer entry of `variable`."""
    indices = np.flatnonzero(_mask_integer_entries(variable))
    return [cp.vec(replacement, order="C")[indices] == np.take(round_integer_entries(variable), indices)]


def _build_boolean_bounds(variable: cp.Variable, replacement: cp.Variable) -> list[cp.Constraint]:
    """Return the constraints that bound `replacement` to `[0, 1]` in each Boolean entry of `variable`."""
    is_boolean = _mask_attribute_entries(variable, "boolean")
    if not is_boolean.any():
        return []
    upper = (replacement <= np.where(is_boolean, 1.0, np.inf)).set_label(f"{variable.name()}: upper bound")
    lower = (replacement >= np.where(is_boolean, 0.0, -np.inf)).set_label(f"{variable.name()}: lower bound")
    return [upper] if replacement.is_nonneg() else [lower, upper]


def _mask_integer_entries(variable: cp.Variable) -> Array:
    """Return a mask of the entries of `variable` that are Boolean or integer."""
    return _mask_attribute_entries(variable, "boolean") | _mask_attribute_entries(variable, "integer")


def _mask_attribute_entries(variable: cp.Variable, attribute: str) -> Array:
    """Return a mask of the entries of `variable` that have `attribute`.

    CVXPY accepts a bool, a list of coordinates, or a tuple with an index array for each axis.
    """
    selection = variable.attributes[attribute]
    mask = np.full(variable.shape or (1,), selection is True)
    if not isinstance(selection, bool) and len(selection):
        mask[selection if isinstance(selection, tuple) else tuple(np.transpose(selection))] = True
    return mask.reshape(variable.shape)
