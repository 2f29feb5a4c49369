"""Derivation of the Lagrange dual, by minimizing the Lagrangian over the primal variables.

Each nonlinear atom is replaced by a maximum of linear functions, using its conjugate or else its conic dual. The
Lagrangian is then linear, so its infimum is finite only where each variable's coefficient is zero. These stationarity
equations are solved for any auxiliary variable or slack that is isolated in them. The result is readable only if
every atom has a conjugate in `ATOM_RULES`, and the derivation runs Python code for each expression node, so `dualize`
is the better choice for a large model.

Boyd and Vandenberghe, "Convex Optimization", section 5.1.6.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any, Self

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import to_dense
from cvxcases.canonicalization.atoms import build_exact_atom, is_rounded, reject_approximated_atom, walk_nodes
from cvxcases.canonicalization.internals import copy_node, copy_tree, nodes, store_outcome
from cvxcases.canonicalization.problems import FrozenDual, add_zero_terms, require_problem
from cvxcases.core.program import INFINITE_BOUND
from cvxcases.duality.dualize import ConicDual
from cvxcases.duality.symbolic.algebra import (
    InnerProduct,
    Term,
    build_inner_product,
    canonicalize_constraints,
    convert_to_shape,
    create_subgradient_variable,
    expand_inner_products,
    get_replaceable_arguments,
    project_coefficient,
    split_into_terms,
    substitute_variables,
    sum_terms,
)
from cvxcases.duality.symbolic.conditions import INEQUALITIES, DualizedConstraint, list_lagrangian_terms
from cvxcases.duality.symbolic.conjugates import get_atom_rule, get_main_argument
from cvxcases.duality.symbolic.formula import (
    EMPTY,
    Formula,
    Line,
    format_text,
    render_sections,
    truncate_lines,
    wrap_sum,
)
from cvxcases.duality.symbolic.printer import format_constraint, format_summands

StationarityEquation = tuple[cp.Variable, list[Term]]  # a primal variable, and the terms of its coefficient


class LagrangeDual(FrozenDual):
    """The Lagrange dual that `Lagrangian.dual` returns: a `cvxpy.Problem` that prints in mathematical notation.

    Attributes
    ----------
    var_dict : dict of str to cvxpy.Variable
        The variables by name. They include the multiplier of each primal constraint, under the constraint's label.
    """

    _slack_definition_indices: frozenset[int] = frozenset()  # indices of the constraints that only define a slack

    @classmethod
    def _from_derivation(cls, derivation: DualDerivation, multipliers: list[cp.Variable], objective_sign: int) -> Self:
        """Return the dual problem of `derivation`, with all of `multipliers` among its variables.

        `objective_sign` is 1 if the primal is a minimization, and -1 if it is a maximization.
        """
        value = derivation.value
        constraints = derivation.cone_constraints + derivation.domain
        used_ids = {variable.id for node in (value, *constraints) for variable in node.variables()}
        value = add_zero_terms((y for y in multipliers if y.id not in used_ids or y.is_complex()), value)
        dual = cls(cp.Maximize(value) if objective_sign > 0 else cp.Minimize(-value), constraints)
        dual._freeze_parameters(derivation.frozen_parameters)
        dual._slack_definition_indices = frozenset(
            index for index, constraint in enumerate(constraints) if constraint.id in derivation.slack_definition_ids
        )
        return dual

    def solve(self, *args: Any, **kwargs: Any) -> Any:
        """Solve the dual, as `cvxpy.Problem.solve` does.

        Parameters
        ----------
        *args, **kwargs
            Passed to `cvxpy.Problem.solve`.

        Returns
        -------
        float
            The optimal value that the solver reports. It is infinite if the dual is infeasible or unbounded.

        Raises
        ------
        ValueError
            If a Parameter whose value was compiled into the dual has changed since `Lagrangian.dual` was called.
        """
        require_problem(self)
        super().solve(*args, **kwargs)
        # Use the solver's value: evaluating the objective on the boundary of a conjugate's domain is unreliable.
        value = self.solution.opt_val
        if value is None:  # an infeasible problem without variables
            value = -math.inf if isinstance(self.objective, cp.Maximize) else math.inf
        store_outcome(self, self.status, value, self.solver_stats)
        return self.value

    def __str__(self) -> str:
        return self._format_problem().text

    def _repr_latex_(self) -> str:
        return self._format_problem().latex

    def _format_problem(self) -> Formula:
        slack_indices = sorted(self._slack_definition_indices)
        slack_definitions = (format_constraint(self.constraints[index]) for index in slack_indices)
        lines = wrap_sum(format_text(self.objective.NAME), format_summands(self.objective.expr))
        lines += _build_block("subject to", self._format_constraints())
        lines += _build_block("with", slack_definitions)
        return render_sections({"": lines})

    def _format_constraints(self) -> Iterator[Formula]:
        """Yield the constraints other than slack definitions. Adjacent `a >= 0` and `a <= b` become `0 <= a <= b`."""
        formulas = (
            format_constraint(constraint)
            for index, constraint in enumerate(self.constraints)
            if index not in self._slack_definition_indices
        )
        current = next(formulas, None)
        while current:
            following = next(formulas, None)
            if following and current.text.endswith(" >= 0"):
                left_side = current.text.removesuffix(" >= 0")
                if following.text.startswith(f"{left_side} <= "):
                    current = Formula("0 <= {}", r"0 \le {}").fill_template(following)
                    following = next(formulas, None)
            yield current
            current = following


class DualDerivation:
    """The symbolic dual function `g` of minimizing `objective` over `variables`, subject to `dualized_constraints`.

    `g` is the maximum of `value` over the variables that are not multipliers, subject to `domain`. Those variables
    take their names from `auxiliary_symbols`.

    `cone_constraints` restrict the multipliers to their dual cones. `frozen_parameters` are the Parameters whose
    current values were compiled in. `slack_definition_ids` are the ids of the equalities in `domain` that only define
    the value of a slack multiplier, and restrict nothing else.
    """

    def __init__(
        self,
        objective: cp.Expression,
        variables: list[cp.Variable],
        dualized_constraints: list[DualizedConstraint],
        auxiliary_symbols: Iterator[str],
    ) -> None:
        self.frozen_parameters: list[cp.Parameter] = []
        self.domain: list[cp.Constraint] = []
        self.cone_constraints: list[cp.Constraint] = []
        self.slack_definition_ids: set[int] = set()
        self._conjugate_values: list[cp.Expression] = []
        self._auxiliary_variables: dict[int, cp.Variable] = {}  # the variables of the conjugates, by id
        self._conic_form_count = 0
        self._inequality_multiplier_ids = {
            dualized.multipliers[0].id
            for dualized in dualized_constraints
            if isinstance(dualized.constraint, INEQUALITIES)
        }

        # Linearize the Lagrangian. Its constant part is the dual objective, and its coefficients must be zero.
        lagrangian_terms = [
            (weight, _prepare_expression(expression))
            for weight, expression in list_lagrangian_terms(objective, dualized_constraints)
        ]
        constants, coefficients = expand_inner_products(lagrangian_terms, self._linearize_atom)
        value_terms = [term for weight, constant in constants for term in self._expand_constant(weight, constant)]
        value_terms += [term for conjugate in self._conjugate_values for term in split_into_terms(conjugate, -1)]
        equations = [(variable, project_coefficient(variable, coefficients[variable.id])) for variable in variables]

        # Eliminate auxiliary variables where possible, and replace the others by named copies.
        definitions, equations = self._eliminate_auxiliary_variables(equations)
        for variable_id, variable in self._auxiliary_variables.items():
            if variable_id not in definitions:
                definitions[variable_id] = cp.Variable(variable.shape, next(auxiliary_symbols), **variable.attributes)
        self.value = substitute_variables(sum_terms(value_terms), definitions)
        self.domain = [substitute_variables(constraint, definitions) for constraint in self.domain]
        equations = [(variable, _substitute_in_terms(terms, definitions)) for variable, terms in equations]
        self._add_dual_constraints(equations, dualized_constraints)

    def _linearize_atom(self, weight: cp.Expression, atom: cp.Expression) -> list[InnerProduct]:
        """Return inner products with the arguments of `atom` that replace `<weight, atom>`, and record its conjugate.

        If no conjugate rule applies, the atom's conic form is dualized instead.
        """
        if is_rounded(atom):
            atom = build_exact_atom(atom, atom.args[0])
        nonconstant_args = [arg for arg in get_replaceable_arguments(atom) or () if not arg.is_constant()]
        if len(nonconstant_args) == 1:
            argument = get_main_argument(atom)
            u = create_subgradient_variable(weight, atom, argument)
            t = sum_terms(split_into_terms(weight, 1 if atom.is_convex() else -1), weight.shape)
            conjugate = None if argument.is_constant() else get_atom_rule(atom).build_conjugate(atom, u, t)
            if conjugate is not None:
                self._auxiliary_variables |= {variable.id: variable for variable in (u, *conjugate.auxiliary_variables)}
                self._conjugate_values.append(conjugate.value)
                self.domain += conjugate.domain
                return [(u if conjugate.slope is None else conjugate.slope, argument)]
        return self._linearize_by_conic_dual(weight, atom)

    def _linearize_by_conic_dual(self, weight: cp.Expression, atom: cp.Expression) -> list[InnerProduct]:
        """Return inner products that replace `<weight, atom>`, from the conic dual of the atom's epigraph.

        The epigraph `atom <= t` is compiled to `b - Az` in `K`, and `y'(Az - b)` is added to the Lagrangian. `z`
        contains `t` and the atom's arguments.
        """
        t = _Placeholder(atom)
        linking_constraints = []
        if replacement := _replace_arguments_with_placeholders(atom):
            function, inputs = replacement
        else:  # keep the atom, and constrain each of its variables to equal a placeholder
            function = atom
            inputs = [_Placeholder(variable) for variable in atom.variables()]
            linking_constraints = [placeholder.value == placeholder.original for placeholder in inputs]
        self.frozen_parameters += function.parameters()
        if isinstance(atom, nodes.Perspective):
            self.frozen_parameters += atom.f.parameters()

        if isinstance(atom, cp.transforms.indicator):
            epigraph = [t.value == 0, *atom.args]
        elif function.is_affine():
            epigraph = [function - t.value == 0]
        else:
            epigraph = [function - t.value <= 0 if function.is_convex() else function - t.value >= 0]

        real_variables = [variable for placeholder in (t, *inputs) for variable in placeholder.real_variables]
        program, columns_by_variable = canonicalize_constraints(real_variables, epigraph + linking_constraints)
        # The remaining columns belong to the auxiliary variables of the atom's conic form.
        auxiliary_columns = np.setdiff1d(np.arange(program.c.size), np.concatenate(columns_by_variable))
        self._conic_form_count += 1
        conic_dual = ConicDual(program, f"z{self._conic_form_count}", auxiliary_columns)

        # The blocks of `A'y`. The placeholders consume this iterator in order: first `t`, then the inputs.
        slopes = (
            convert_to_shape(conic_dual.multiply_transpose(conic_dual.program.A[:, columns]), variable.shape)
            for variable, columns in zip(real_variables, columns_by_variable, strict=True)
        )
        self._conjugate_values.append(-conic_dual.value)
        self.domain += [*conic_dual.cones, t.combine_components(slopes) == -weight]
        if auxiliary_columns.size:
            self.domain.append(conic_dual.gradient == 0)
        return [(placeholder.combine_components(slopes), placeholder.original) for placeholder in inputs]

    def _expand_constant(self, weight: cp.Expression, constant: cp.Expression) -> list[Term]:
        """Return the terms of `<weight, constant>`.

        Where `constant` is an infinite bound of an inequality, the multiplier's entry is constrained to zero instead.
        """
        weight_terms = split_into_terms(weight)
        is_inequality_multiplier = (
            len(weight_terms) == 1 and getattr(weight_terms[0][1], "id", None) in self._inequality_multiplier_ids
        )
        if is_inequality_multiplier and constant.value is not None:
            factor, multiplier = weight_terms[0]
            value = to_dense(constant.value)
            is_infinite = factor * value <= -INFINITE_BOUND
            if is_infinite.any():
                self.domain.append(cp.multiply(is_infinite, multiplier) == 0)
                self.frozen_parameters += constant.parameters()
                constant = cp.Constant(np.where(is_infinite, 0.0, value))
        return split_into_terms(build_inner_product(weight, constant)) if split_into_terms(constant) else []

    def _eliminate_auxiliary_variables(
        self, equations: list[StationarityEquation]
    ) -> tuple[dict[int, cp.Expression], list[StationarityEquation]]:
        """Solve each of `equations` for an auxiliary variable, if one is isolated in it.

        Return the definitions of the eliminated variables, by id, and the remaining equations.
        """
        definitions: dict[int, cp.Expression] = {}
        remaining_equations = []
        for variable, terms in equations:
            terms = _substitute_in_terms(terms, definitions)
            if solution := _solve_for_isolated_variable(self._auxiliary_variables, variable, terms):
                auxiliary_variable, solution_terms = solution
                definitions[auxiliary_variable.id] = sum_terms(solution_terms, variable.shape)
            else:
                remaining_equations.append((variable, terms))
        return definitions, remaining_equations

    def _add_dual_constraints(
        self, equations: list[StationarityEquation], dualized_constraints: list[DualizedConstraint]
    ) -> None:
        """Add `equations` and the dual cones of `dualized_constraints` to `domain` and `cone_constraints`.

        A nonnegative or semidefinite multiplier that occurs only in one equation, and is isolated there, is a slack.
        That equation becomes an inequality.
        """
        coefficients = [sum_terms(terms, variable.shape) for variable, terms in equations]
        use_counts = Counter(
            variable.id for node in (self.value, *self.domain, *coefficients) for variable in node.variables()
        )
        dualized_by_multiplier_id = {dualized.multipliers[0].id: dualized for dualized in dualized_constraints}
        slack_ids = {
            multiplier_id
            for multiplier_id, dualized in dualized_by_multiplier_id.items()
            if use_counts[multiplier_id] == 1 and isinstance(dualized.constraint, INEQUALITIES | cp.PSD)
        }

        slack_inequalities, stationarity = [], []
        for variable, terms in equations:
            if solution := _solve_for_isolated_variable(slack_ids, variable, terms):
                slack, slack_terms = solution
                dualized = dualized_by_multiplier_id.pop(slack.id)  # the inequality replaces the slack's dual cone
                negative_sum, positive_sum = _split_by_sign(slack_terms, slack.shape)
                if isinstance(dualized.constraint, cp.PSD):
                    inequality = cp.PSD(sum_terms(slack_terms, slack.shape))
                else:
                    inequality = negative_sum <= positive_sum
                if dualized.is_attribute:
                    stationarity.append(inequality.set_label(variable.name()))
                else:
                    slack_inequalities.append(inequality)
                    definition = slack == sum_terms(slack_terms, slack.shape)
                    stationarity.append(definition.set_label(variable.name()))
                    self.slack_definition_ids.add(definition.id)
            elif terms:
                negative_sum, positive_sum = _split_by_sign(terms, variable.shape)
                stationarity.append((positive_sum == negative_sum).set_label(variable.name()))

        for dualized in dualized_by_multiplier_id.values():
            if dualized.is_attribute:  # its multiplier is not an argument of `g`, but is maximized over
                self.domain += dualized.build_dual_cone_constraints()
            else:
                self.cone_constraints += dualized.build_dual_cone_constraints()
        self.cone_constraints += slack_inequalities
        self.domain += stationarity


class _Placeholder:
    """A replacement, `value`, for the expression `original` while an atom is compiled.

    It consists of one real variable, or of two for the real and imaginary parts if `original` is complex.
    """

    def __init__(self, original: cp.Expression) -> None:
        self.original = original
        self.real_variables = [cp.Variable(original.shape) for _ in range(2 if original.is_complex() else 1)]
        self.value = self.combine_components(iter(self.real_variables))

    def combine_components(self, components: Iterator[cp.Expression]) -> cp.Expression:
        """Return the next item of `components`, plus `1j` times the item after it if `original` is complex."""
        real_part = next(components)
        return real_part + 1j * next(components) if len(self.real_variables) > 1 else real_part


def _build_block(keyword: str, formulas: Iterator[Formula]) -> list[Line]:
    """Return `formulas` as truncated lines, with `keyword` as the prefix of the first."""
    return truncate_lines((EMPTY if index else format_text(keyword), line) for index, line in enumerate(formulas))


def _replace_arguments_with_placeholders(atom: cp.Expression) -> tuple[cp.Expression, list[_Placeholder]] | None:
    """Return a copy of `atom` with placeholders for its nonconstant arguments, and those placeholders.

    Arguments with Parameters are also replaced, unless that changes the curvature. Return None if `atom` does not
    accept placeholders.
    """
    if not get_replaceable_arguments(atom):
        return None
    for replace_parameters in (True, False):
        placeholders = {
            index: _Placeholder(arg)
            for index, arg in enumerate(atom.args)
            if arg.variables() or (replace_parameters and arg.parameters())
        }
        new_args = [placeholders[index].value if index in placeholders else arg for index, arg in enumerate(atom.args)]
        with suppress(ValueError):  # raised if the atom requires a constant or a symmetric argument
            copy = copy_node(atom, new_args)
            if (copy.is_convex(), copy.is_concave()) == (atom.is_convex(), atom.is_concave()):
                return copy, list(placeholders.values())
    return None


def _prepare_expression(expression: cp.Expression) -> cp.Expression:
    """Return `expression` with each complex constant that CVXPY misclassifies as imaginary replaced.

    Atoms are not rewritten, so their conjugate rules still apply. Raise ValueError if CVXPY only approximates one.
    """
    for node in walk_nodes([expression]):
        reject_approximated_atom(node)
    replacements = {}
    for constant in expression.constants():
        replacement = _split_complex_constant(constant)
        if replacement is not constant:
            replacements[id(constant)] = replacement
    return copy_tree(expression, replacements) if replacements else expression


def _split_complex_constant(constant: cp.Constant) -> cp.Expression:
    """CVXPY treats a complex constant as imaginary if its real part is below 1e-5."""
    if not (constant.is_imag() and abs(constant.value.real).max() > 0):
        return constant
    return cp.Constant(constant.value.real) + cp.Constant(1j * constant.value.imag)


def _substitute_in_terms(terms: list[Term], definitions: dict[int, cp.Expression]) -> list[Term]:
    """Return `terms` with variables replaced by their `definitions`, and the resulting sums flattened."""
    new_terms = []
    for factor, expression in terms:
        new_terms += split_into_terms(substitute_variables(expression, definitions), factor)
    return new_terms


def _solve_for_isolated_variable(
    candidate_ids: Container[int], primal_variable: cp.Variable, terms: list[Term]
) -> tuple[cp.Variable, list[Term]] | None:
    """Solve `sum(terms) = 0`, the stationarity equation of `primal_variable`, for a variable in `candidate_ids`.

    A variable is isolated if it is a term by itself and occurs in no other term. Return the last isolated candidate
    with the shape and type (real or complex) of `primal_variable`, and the terms that it equals. Return None if there
    is no such variable.
    """
    use_counts = Counter(variable.id for _, expression in terms for variable in expression.variables())
    for index, (factor, candidate) in reversed(list(enumerate(terms))):
        is_candidate = isinstance(candidate, cp.Variable) and candidate.id in candidate_ids
        if not is_candidate or use_counts[candidate.id] != 1:
            continue
        if candidate.shape == primal_variable.shape and candidate.is_complex() == primal_variable.is_complex():
            other_terms = terms[:index] + terms[index + 1 :]
            return candidate, [(-other_factor / factor, expression) for other_factor, expression in other_terms]
    return None


def _split_by_sign(terms: list[Term], shape: tuple[int, ...]) -> tuple[cp.Expression, cp.Expression]:
    """Return `(negative_sum, positive_sum)`, whose factors are all positive, with this `shape`.

    The sum of `terms` is `positive_sum - negative_sum`.
    """
    negative_terms = [(-factor, expression) for factor, expression in terms if factor < 0]
    positive_terms = [(factor, expression) for factor, expression in terms if factor > 0]
    return sum_terms(negative_terms, shape), sum_terms(positive_terms, shape)
