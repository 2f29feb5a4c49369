"""The Lagrangian of a problem, its KKT conditions, its dual function and its Lagrange dual."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.convexity import require_convex
from cvxcases.canonicalization.problems import MULTIPLIER_SIGNS
from cvxcases.duality.symbolic.algebra import (
    build_inner_product,
    scale_expression,
    split_into_terms,
    substitute_variables,
    sum_terms,
)
from cvxcases.duality.symbolic.conditions import (
    DualizedConstraint,
    SymbolAllocator,
    dualize_constraints,
    format_stationarity,
    list_lagrangian_terms,
)
from cvxcases.duality.symbolic.dual import DualDerivation, LagrangeDual
from cvxcases.duality.symbolic.formula import (
    EMPTY,
    LABEL_TEMPLATE,
    Formula,
    format_symbol,
    render_sections,
    truncate_lines,
    wrap_sum,
)
from cvxcases.duality.symbolic.printer import format_comparison, format_constraint, format_summands

# How far a solver's multipliers may be from the domain of the dual function, relative to the largest multiplier.
MULTIPLIER_TOLERANCE = 1e-6

MultiplierValue = tuple[cp.Variable, Array]  # a multiplier variable, and its value


class Lagrangian:
    """The Lagrangian and the KKT conditions of a problem, as returned by `lagrangian`.

    It prints as plain text, and as LaTeX in a notebook.

    Parameters
    ----------
    problem : cvxpy.Problem
        A convex, continuous problem. The constructor does not validate it; `lagrangian` does.
    """

    def __init__(self, problem: cp.Problem) -> None:
        self._objective_sign = 1 if isinstance(problem.objective, cp.Minimize) else -1
        self._variables = problem.variables()
        self._symbols = SymbolAllocator(problem)
        self._dualized_constraints = dualize_constraints(problem, self._symbols)
        # A constraint for which CVXPY has no multiplier is added to the objective as an indicator function.
        indicators = [
            (1.0, cp.transforms.indicator([constraint]))
            for constraint in problem.constraints
            if type(constraint) not in MULTIPLIER_SIGNS
        ]
        self._minimized_objective = sum_terms([(self._objective_sign, problem.objective.expr), *indicators])

    def dual(self) -> LagrangeDual:
        """Derive the Lagrange dual: the problem of optimizing `dual_function` over multipliers in their dual cones.

        Returns
        -------
        LagrangeDual
            A `cvxpy.Problem` that prints in the same notation as this object. Its `var_dict` has a variable for each
            constraint, with the constraint's label and shape. The variables for the arguments of a cone are
            `label[0]`, `label[1]` and so on.

        Raises
        ------
        ValueError
            If the problem has an atom that CVXPY only approximates.
        """
        derivation = self._derive_dual()
        multipliers = [
            multiplier
            for dualized in self._dualized_constraints
            if not dualized.is_attribute
            for multiplier in dualized.multipliers
        ]
        return LagrangeDual._from_derivation(derivation, multipliers, self._objective_sign)

    def dual_function(self, multipliers: Mapping[Any, Any]) -> float:
        """Evaluate the dual function `g`: the infimum of the Lagrangian over the variables (supremum for Maximize).

        Parameters
        ----------
        multipliers : mapping
            A value for each constraint, keyed by its label or by the constraint itself, such as `duals(problem)`.
            A scalar is broadcast to the constraint's shape. A cone takes a list with one entry for each argument.

        Returns
        -------
        float
            The value of `g`. It is `-inf` (`+inf` for Maximize) where the Lagrangian is unbounded or is not convex.

        Raises
        ------
        TypeError
            If `multipliers` is not a mapping.
        ValueError
            If a multiplier is missing, has an unknown key, is not finite or has the wrong shape.
        """
        derivation = self._derive_dual()
        multiplier_values = _parse_multipliers(self._dualized_constraints, multipliers)
        return self._objective_sign * _compute_infimum(derivation, multiplier_values)

    def __repr__(self) -> str:
        return self._formula.text

    def _repr_latex_(self) -> str:
        return self._formula.latex

    def _derive_dual(self) -> DualDerivation:
        auxiliary_symbols = self._symbols.generate_auxiliary_symbols()
        return DualDerivation(self._minimized_objective, self._variables, self._dualized_constraints, auxiliary_symbols)

    @cached_property
    def _formula(self) -> Formula:
        """The printed form of the Lagrangian and the KKT conditions."""
        constraints, sign = self._dualized_constraints, self._objective_sign
        terms = list_lagrangian_terms(self._minimized_objective, constraints)
        function = scale_expression(sign, sum_terms((1.0, build_inner_product(*term)) for term in terms))

        # These are generators, so that lines beyond the truncation limit are not formatted.
        stationarity = format_stationarity(terms, self._variables, sign, self._symbols.generate_auxiliary_symbols())
        primal_feasibility = (
            (LABEL_TEMPLATE.fill_template(format_symbol(dualized.symbol)), format_constraint(dualized.constraint))
            for dualized in constraints
        )
        dual_feasibility = (
            (EMPTY, format_constraint(cone))
            for dualized in constraints
            for cone in dualized.build_dual_cone_constraints()
        )
        complementary_slackness = (
            (EMPTY, format_comparison(product, "="))
            for dualized in constraints
            for product in dualized.build_complementarity_products()
        )
        sections = {
            "Lagrangian": wrap_sum(Formula("L =", r"\mathcal{L} ="), format_summands(function)),
            "Stationarity": truncate_lines(stationarity),
            "Primal feasibility": truncate_lines(primal_feasibility),
            "Dual feasibility": truncate_lines(dual_feasibility),
            "Complementary slackness": truncate_lines(complementary_slackness),
        }
        return render_sections(sections)


def lagrangian(problem: cp.Problem) -> Lagrangian:
    """Build the Lagrangian and the KKT conditions of `problem`, using the names of its variables and data.

    For `min f(x)` subject to `lhs <= rhs`, the Lagrangian is `f + <y, lhs - rhs>`. The multipliers are those of
    `duals`, and each is printed as its constraint's label.

    Parameters
    ----------
    problem : cvxpy.Problem
        Any convex, continuous problem. It need not be solved, and it is not modified.

    Returns
    -------
    Lagrangian
        A printable object with the methods `dual_function(multipliers)` and `dual()`.

    Raises
    ------
    TypeError
        If `problem` is not a `cvxpy.Problem`.
    ValueError
        If `problem` is not DCP, is mixed-integer, or has no variables.

    Examples
    --------
    >>> x = cp.Variable(name="x")
    >>> print(lagrangian(cp.Problem(cp.Minimize(x**2), [x >= 1])).dual())
    maximize   lambda - lambda^2 / 4
    subject to lambda >= 0
    """
    require_convex(problem, needs_values=False)
    if not problem.variables():
        raise ValueError("Cannot build the Lagrangian: problem has no variables.")
    return Lagrangian(problem)


def _compute_infimum(derivation: DualDerivation, multiplier_values: list[MultiplierValue]) -> float:
    """Return the infimum of the Lagrangian at `multiplier_values`.

    If that is `-inf`, return the largest infimum over the feasible multipliers within `MULTIPLIER_TOLERANCE`.
    """
    constants = {multiplier.id: cp.Constant(value) for multiplier, value in multiplier_values}
    infimum = _maximize_after_substitution(derivation.value, derivation.domain, constants)
    radius = MULTIPLIER_TOLERANCE * max((np.abs(value).max() for _, value in multiplier_values), default=0.0)
    if infimum > -math.inf or not radius:
        return infimum

    perturbations = {
        multiplier.id: cp.Variable(multiplier.shape, complex=multiplier.is_complex())
        for multiplier, _ in multiplier_values
    }
    box_constraints = [cp.abs(perturbation) <= 1 for perturbation in perturbations.values()]
    perturbed_multipliers = {
        multiplier_id: constants[multiplier_id] + radius * perturbation
        for multiplier_id, perturbation in perturbations.items()
    }
    constraints = derivation.cone_constraints + derivation.domain + box_constraints
    return _maximize_after_substitution(derivation.value, constraints, perturbed_multipliers)


@np.errstate(all="ignore")
def _maximize_after_substitution(
    objective: cp.Expression, constraints: list[cp.Constraint], definitions: dict[int, cp.Expression]
) -> float:
    """Return the maximum of `objective` subject to `constraints`, with variables replaced by their `definitions`."""
    objective = substitute_variables(objective, definitions)
    constraints = [substitute_variables(constraint, definitions) for constraint in constraints]
    # CVXPY evaluates an atom with constant arguments even outside its domain, so check the domain here.
    if any(np.any(constraint.violation() > 0) for constraint in objective.domain if not constraint.variables()):
        return -math.inf

    terms = []
    for factor, term in split_into_terms(objective):
        # CVXPY cannot compile |u|^2 / 0, which is finite only at u = 0.
        if isinstance(term, cp.quad_over_lin) and term.args[1].is_constant() and not term.args[1].value:
            constraints.append(term.args[0] == 0)
        else:
            terms.append((factor, term))
    problem = LagrangeDual(cp.Maximize(sum_terms(terms)), constraints)
    maximum = float(problem.solve(solver=cp.CLARABEL, ignore_dpp=True))
    return maximum if math.isfinite(maximum) or problem.status == cp.UNBOUNDED else -math.inf


def _parse_multipliers(
    dualized_constraints: list[DualizedConstraint], multipliers: Mapping[Any, Any]
) -> list[MultiplierValue]:
    """Validate `multipliers`, and return each multiplier variable of `dualized_constraints` with its value.

    The multipliers of variable attributes, which `duals` keys by variable, are ignored.
    """
    if not isinstance(multipliers, Mapping):
        raise TypeError(f"multipliers must be a mapping from labels to values, not {type(multipliers).__name__}.")
    explicit_constraints = [dualized for dualized in dualized_constraints if not dualized.is_attribute]
    label_counts = Counter(dualized.label for dualized in explicit_constraints)
    # A key is a printed symbol, a unique label, or the constraint itself.
    dualized_by_key: dict[Any, DualizedConstraint] = {dualized.symbol: dualized for dualized in explicit_constraints}
    dualized_by_key |= {
        dualized.label: dualized for dualized in explicit_constraints if label_counts[dualized.label] == 1
    }
    dualized_by_key |= {dualized.constraint: dualized for dualized in explicit_constraints}

    user_values = {}
    for key, value in multipliers.items():
        if key in dualized_by_key:
            user_values[dualized_by_key[key]] = value
        elif not isinstance(key, cp.Variable):
            labels = list(label_counts)[:20]
            raise ValueError(f"multipliers has the key {key!r}, which is not among the constraint labels {labels}.")

    multiplier_values = []
    for dualized in explicit_constraints:
        name = f"multipliers[{dualized.label!r}]"
        if dualized not in user_values:
            raise ValueError(f"{name} is missing. Every constraint requires a multiplier, which may be 0.")
        argument_count = len(dualized.multipliers)
        values = user_values[dualized] if argument_count > 1 else [user_values[dualized]]
        if not isinstance(values, list | tuple) or len(values) != argument_count:
            raise ValueError(f"{name} must be a list with one entry for each of the cone's {argument_count} arguments.")
        for multiplier, value in zip(dualized.multipliers, values, strict=True):
            multiplier_values.append((multiplier, _parse_multiplier_value(name, multiplier, np.asarray(value))))
    return multiplier_values


def _parse_multiplier_value(name: str, multiplier: cp.Variable, value: Array) -> Array:
    """Validate `value`, and return it as a floating-point array for `multiplier`. Error messages call it `name`."""
    allowed_dtype_kinds, description = ("biufc", "numbers") if multiplier.is_complex() else ("biuf", "real numbers")
    if value.dtype.kind not in allowed_dtype_kinds:
        raise ValueError(f"{name} must contain finite {description}, but its dtype is {value.dtype}.")
    if not np.isfinite(value).all():
        raise ValueError(f"{name} must contain finite {description}, but it contains NaN or infinity.")
    if value.size > 1 and value.shape != multiplier.shape:
        raise ValueError(f"{name} must be a scalar or have the shape {multiplier.shape}, not {value.shape}.")
    if value.size == 1:
        value = np.full(multiplier.shape, value.item())
    return value.astype(np.result_type(value, float))
