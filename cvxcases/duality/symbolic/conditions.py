"""The KKT conditions: each constraint with its multipliers, and stationarity by the chain rule.

The constraints include those implied by variable attributes, such as `nonneg`. A subgradient variable replaces the
gradient of an atom that has none.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import to_dense
from cvxcases.canonicalization.internals import copy_node, get_explicit_name
from cvxcases.canonicalization.problems import MULTIPLIER_SIGNS, list_expressions
from cvxcases.duality.dualize import build_dual_cone
from cvxcases.duality.symbolic.algebra import (
    ONE,
    InnerProduct,
    broadcast_along_axis,
    build_inner_product,
    create_subgradient_variable,
    expand_inner_products,
    get_replaceable_arguments,
    multiply_elementwise,
    project_coefficient,
    scale_expression,
    sum_terms,
)
from cvxcases.duality.symbolic.conjugates import get_atom_rule, get_main_argument
from cvxcases.duality.symbolic.formula import (
    COMMA,
    EMPTY,
    LABEL_TEMPLATE,
    Formula,
    Line,
    Precedence,
    format_text,
    wrap_sum,
)
from cvxcases.duality.symbolic.printer import format_expression, format_summands

EQUALITIES = cp.constraints.Equality | cp.Zero
INEQUALITIES = cp.constraints.Inequality | cp.NonPos | cp.NonNeg


class SymbolAllocator:
    """Allocates symbols that differ from the names of the variables, Parameters and constants of `problem`."""

    def __init__(self, problem: cp.Problem) -> None:
        leaves = (*problem.variables(), *problem.parameters(), *problem.constants())
        self._used_names = {get_explicit_name(leaf) for leaf in leaves}

    def allocate_symbol(self, candidates: Iterable[str]) -> str:
        """Return the first unused name in `candidates`, and mark it as used."""
        name = next(name for name in candidates if name not in self._used_names)
        self._used_names.add(name)
        return name

    def generate_auxiliary_symbols(self) -> Iterator[str]:
        """Yield unused symbols for subgradients and the arguments of conjugates, without marking them as used."""
        candidates = chain(("u", "v"), (f"u_{index}" for index in count(3)))
        return (name for name in candidates if name not in self._used_names)


class DualizedConstraint:
    """A constraint and its multiplier variables: one for each argument of a cone, and otherwise one.

    The multipliers are named after `label` and printed as `symbol`. `is_attribute` is true if a variable attribute
    implies the constraint.
    """

    def __init__(self, constraint: cp.Constraint, label: str, symbol: str, is_attribute: bool = False) -> None:
        self.constraint = constraint
        self.label = label
        self.symbol = symbol
        self.is_attribute = is_attribute
        self.sign = MULTIPLIER_SIGNS[type(constraint)]
        self.expressions = list_expressions(constraint)
        self.multipliers = []
        is_indexed = len(self.expressions) > 1
        for index, expression in enumerate(self.expressions):
            name = f"{label}[{index}]" if is_indexed else label
            printed_name = f"{symbol}_{index}" if is_indexed else symbol
            attributes = {"complex": expression.is_complex()}
            if isinstance(constraint, cp.PSD):
                attributes = {"hermitian" if expression.is_complex() else "symmetric": True}
            self.multipliers.append(cp.Variable(expression.shape, name, **attributes).set_label(printed_name))

    @property
    def lagrangian_terms(self) -> list[InnerProduct]:
        """The inner products that the constraint adds to the Lagrangian."""
        pairs = zip(self.multipliers, self.expressions, strict=True)
        return [(multiplier if self.sign > 0 else -multiplier, expression) for multiplier, expression in pairs]

    def build_complementarity_products(self) -> list[cp.Expression]:
        """Return the expressions that complementary slackness sets to zero."""
        pairs = list(zip(self.multipliers, self.expressions, strict=True))
        if isinstance(self.constraint, INEQUALITIES):
            return [multiply_elementwise(*pairs[0])]
        if isinstance(self.constraint, EQUALITIES):
            return []
        return [sum_terms((1.0, build_inner_product(*pair)) for pair in pairs)]

    def build_dual_cone_constraints(self) -> list[cp.Constraint]:
        """Return the dual feasibility constraints on the multipliers."""
        constraint = self.constraint
        if isinstance(constraint, EQUALITIES):
            return []
        if isinstance(constraint, INEQUALITIES):
            return [self.multipliers[0] >= 0]
        cone_parameters = constraint.get_data()[:-1]  # the last item is the constraint's id
        return [build_dual_cone(type(constraint)(*self.multipliers, *cone_parameters))]


def dualize_constraints(problem: cp.Problem, symbols: SymbolAllocator) -> list[DualizedConstraint]:
    """Create multipliers for the constraints of `problem`, and then for those that variable attributes imply.

    A constraint's symbol is its label if that is unused in `symbols`. Otherwise it is `lambda`, or `nu` for an
    equality, with a number where needed.
    """
    unique_constraints: dict[int, tuple[int, cp.Constraint]] = {}
    for index, constraint in enumerate(problem.constraints):
        if type(constraint) in MULTIPLIER_SIGNS and constraint.size:
            unique_constraints.setdefault(constraint.id, (index, constraint))
    unlabeled_counts = Counter(
        _get_default_symbol(constraint) for _, constraint in unique_constraints.values() if constraint.label is None
    )

    dualized_constraints = []
    for index, constraint in unique_constraints.values():
        letter, label = _get_default_symbol(constraint), constraint.label
        preferred = [str(label or letter)] if label or unlabeled_counts[letter] == 1 else []
        numbered = (f"{letter}_{number}" for number in count(index))
        symbol = symbols.allocate_symbol(chain(preferred, numbered))
        name = f"constraints[{index}]" if label is None else str(label)
        dualized_constraints.append(DualizedConstraint(constraint, name, symbol))
    for variable in problem.variables():
        for letter, description, constraint in _generate_attribute_constraints(variable):
            symbol = symbols.allocate_symbol(f"{letter}_{variable.name()}{number or ''}" for number in count())
            name = f"{variable.name()}: {description}"
            dualized_constraints.append(DualizedConstraint(constraint, name, symbol, is_attribute=True))
    return dualized_constraints


def _get_default_symbol(constraint: cp.Constraint) -> str:
    return "nu" if isinstance(constraint, EQUALITIES) else "lambda"


def _generate_attribute_constraints(variable: cp.Variable) -> Iterator[tuple[str, str, cp.Constraint]]:
    """Yield `(multiplier symbol, description, constraint)` for each constraint that `variable.attributes` implies."""
    attributes = variable.attributes
    bounds = (-np.inf, np.inf) if variable.bounds is None else variable.bounds
    lower, upper = (bound if isinstance(bound, cp.Expression) else to_dense(bound) for bound in bounds)
    if attributes["nonneg"] or attributes["pos"]:
        yield "lambda", "lower bound", variable >= 0
    if attributes["nonpos"] or attributes["neg"]:
        yield "mu", "upper bound", variable <= 0
    if isinstance(lower, cp.Expression) or np.isfinite(lower).any():
        yield "lambda", "lower bound", variable >= lower
    if isinstance(upper, cp.Expression) or np.isfinite(upper).any():
        yield "mu", "upper bound", variable <= upper
    if attributes["PSD"]:
        yield "Lambda", "PSD", cp.PSD(variable)
    if attributes["NSD"]:
        yield "Lambda", "NSD", cp.PSD(-variable)


def list_lagrangian_terms(
    objective: cp.Expression, dualized_constraints: list[DualizedConstraint]
) -> list[InnerProduct]:
    """Return the inner products whose sum is the Lagrangian of minimizing `objective`."""
    return [(ONE, objective), *(term for dualized in dualized_constraints for term in dualized.lagrangian_terms)]


def format_stationarity(
    lagrangian_terms: list[InnerProduct],
    variables: list[cp.Variable],
    objective_sign: int,
    auxiliary_symbols: Iterator[str],
) -> Iterator[Line]:
    """Yield the stationarity equation of each of `variables`, and then the definition of each subgradient in them.

    The equations set the gradient of `objective_sign * sum(lagrangian_terms)` to zero. The subgradients take their
    names from `auxiliary_symbols`.
    """
    subgradient_definitions = []  # the arguments of `_format_subgradient_definition`

    def differentiate_atom(weight: cp.Expression, atom: cp.Expression) -> list[InnerProduct]:
        args = [arg for arg in get_replaceable_arguments(atom) or atom.variables() if not arg.is_constant()]
        is_axis_reduction = getattr(atom, "axis", None) is not None and atom.shape != atom.args[0].shape
        entry_weights = broadcast_along_axis(weight, atom) if is_axis_reduction else weight
        if len(args) == 1 and args[0] is get_main_argument(atom):
            gradient = get_atom_rule(atom).build_gradient(atom, args[0])
            if gradient is not None and gradient.shape == args[0].shape:
                return [(multiply_elementwise(entry_weights, gradient), args[0])]

        subgradients = [create_subgradient_variable(weight, atom, arg, next(auxiliary_symbols)) for arg in args]
        inner_products = list(zip(subgradients, args, strict=True))
        is_coupled = isinstance(atom, cp.cummax) or any(entry_weights.shape != arg.shape for arg in args)
        if entry_weights.size > 1 and is_coupled:  # the weight cannot be factored out of the subdifferential
            subgradient_definitions.append((subgradients, weight, atom, args))
            return inner_products
        subgradient_definitions.append((subgradients, None, atom, args))
        return [(multiply_elementwise(entry_weights, subgradient), arg) for subgradient, arg in inner_products]

    _, coefficients = expand_inner_products(lagrangian_terms, differentiate_atom)
    for variable in variables:
        gradient = sum_terms(project_coefficient(variable, coefficients[variable.id]), variable.shape)
        summands = format_summands(scale_expression(objective_sign, gradient))
        summands[-1] = Formula("{} = 0", "{} = 0").fill_template(summands[-1])
        yield from wrap_sum(LABEL_TEMPLATE.fill_template(format_expression(variable)), summands)
    for definition in subgradient_definitions:
        yield format_text("where"), _format_subgradient_definition(*definition)


def _format_subgradient_definition(
    subgradients: list[cp.Variable], weight: cp.Expression | None, atom: cp.Expression, args: list[cp.Expression]
) -> Formula:
    """Return the statement that `subgradients` are in the subdifferential of `<weight, atom>` with respect to `args`.

    If `weight` is None, the function is `atom` itself. Unless all `args` are variables, the atom is printed with
    placeholders and `args` follow it, as in `|.|_1 at A x - y`.
    """
    evaluation_point = EMPTY
    if not all(isinstance(arg, cp.Variable) for arg in args):
        placeholders = {id(arg): cp.Variable(arg.shape, ".") for arg in args}
        atom = copy_node(atom, [placeholders.get(id(arg), arg) for arg in atom.args])
        arg_list = COMMA.join_formulas([format_expression(arg) for arg in args])
        evaluation_point = Formula(" at {}", r"\ \text{{ at }}\ {}").fill_template(arg_list)
    function = format_expression(atom if weight is None else build_inner_product(weight, atom))
    subgradient_list = COMMA.join_formulas([format_expression(subgradient) for subgradient in subgradients])
    template = Formula("{} in subdiff {}{}", r"{} \in \partial\, {}{}")
    return template.fill_template(subgradient_list, function.add_parentheses(Precedence.POWER), evaluation_point)
