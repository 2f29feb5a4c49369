"""Input checks and accessors for a `cvxpy.Problem`, and CVXPY's sign convention for multipliers.

With `f` the objective, negated for Maximize, the Lagrangian is `f + sum sign <multiplier_i, expression_i>`.
`MULTIPLIER_SIGNS` holds the signs, and `list_expressions` returns the expressions.
"""

from collections.abc import Iterable

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array
from cvxcases.canonicalization.internals import get_dense_value, nodes

# The constraint types for which CVXPY returns a multiplier, each with its sign in the Lagrangian.
MULTIPLIER_SIGNS: dict[type, float] = {
    **dict.fromkeys((cp.constraints.Inequality, cp.NonPos, cp.constraints.Equality, cp.Zero), 1.0),
    **dict.fromkeys((cp.NonNeg, cp.PSD, cp.SOC, nodes.RSOC, cp.ExpCone), -1.0),
    **dict.fromkeys((cp.PowCone3D, cp.PowCone3DApprox, cp.PowConeND), -1.0),
}
# The constraint types that apply to each entry of one expression.
ELEMENTWISE_CONSTRAINTS = (cp.constraints.Inequality, cp.NonPos, cp.NonNeg, cp.constraints.Equality, cp.Zero)
SIGN_ATTRIBUTES = ("nonneg", "nonpos", "pos", "neg", "PSD", "NSD")


class UnverifiableError(ValueError):
    """CVXPY can solve the problem, but its result cannot be verified. `certify` returns a failed certificate for it."""


class MissingMultiplierError(UnverifiableError):
    """A constraint has no usable multiplier."""


class FrozenDual(cp.Problem):
    """A dual problem that holds some Parameters' values as constants. `require_problem` rejects it if one changes."""

    _frozen_values: tuple[tuple[cp.Parameter, Array], ...] = ()

    def _freeze_parameters(self, parameters: Iterable[cp.Parameter]) -> None:
        """Record the current values of `parameters`, which this dual holds as constants."""
        self._frozen_values = tuple((parameter, np.array(get_dense_value(parameter))) for parameter in parameters)


def require_problem(problem: cp.Problem, name: str = "problem") -> None:
    """Raise unless `problem` is a `cvxpy.Problem` with no outdated Parameter value. `name` is the argument's name."""
    if not isinstance(problem, cp.Problem):
        raise TypeError(f"{name} must be a cvxpy.Problem, not {type(problem).__name__}.")
    frozen_values = problem._frozen_values if isinstance(problem, FrozenDual) else ()
    for parameter, frozen_value in frozen_values:
        if not np.array_equal(np.array(get_dense_value(parameter)), frozen_value):
            raise ValueError(f"'{parameter.name()}' was compiled into the dual and has changed; call dual() again.")


def has_integers(problem: cp.Problem) -> bool:
    """Return whether `problem` has an integer or Boolean variable, or a `FiniteSet` constraint."""
    return problem.is_mixed_integer() or cp.FiniteSet in map(type, problem.constraints)


def build_unsolved_error(problem: cp.Problem, name: str = "problem") -> ValueError:
    """Return the error for a `problem` whose variables have no values. `name` is the argument's name."""
    if problem.status is None:
        return ValueError(f"{name} has not been solved: call {name}.solve() first.")
    if problem.status == cp.INFEASIBLE:
        advice = f"see cvxcases.conflicts({name})"
    elif problem.status == cp.UNBOUNDED:
        advice = "it has no optimum"
    else:
        advice = "solve it again"
    return ValueError(f"{name} has no solution on its variables (its status is '{problem.status}'); {advice}.")


def get_objective_sign(problem: cp.Problem) -> float:
    """Return the factor that converts the objective of `problem` to one that is minimized."""
    return -1.0 if isinstance(problem.objective, cp.Maximize) else 1.0


def list_labeled_constraints(problem: cp.Problem) -> list[tuple[cp.Constraint, str]]:
    """Return each nonempty constraint once, with its label. The default label is `constraints[index]`."""
    labeled_constraints: dict[int, tuple[cp.Constraint, str]] = {}
    for index, constraint in enumerate(problem.constraints):
        label = constraint.label
        if constraint.id not in labeled_constraints and 0 not in list_expressions(constraint)[0].shape:
            labeled_constraints[constraint.id] = constraint, f"constraints[{index}]" if label is None else str(label)
    return [*labeled_constraints.values()]


def list_expressions(constraint: cp.Constraint) -> list[cp.Expression]:
    """Return the expressions that the multipliers of `constraint` multiply: `lhs - rhs`, or a cone's arguments."""
    return [constraint.expr] if type(constraint) in ELEMENTWISE_CONSTRAINTS else list(constraint.args)


def has_declared_bounds(variable: cp.Variable) -> bool:
    """Return whether `variable` has `bounds` or a sign attribute, either of which implies a constraint."""
    return variable.bounds is not None or any(map(variable.attributes.get, SIGN_ATTRIBUTES))


def has_usable_multiplier(constraint: cp.Constraint) -> bool:
    """Return whether CVXPY stores a correct multiplier on `constraint`. Some types get none, or an incorrect one."""
    if type(constraint) is cp.PSD:
        return constraint.args[0].ndim <= 3
    if type(constraint) is cp.SOC:
        return not constraint.is_complex()
    return type(constraint) in MULTIPLIER_SIGNS and type(constraint) is not cp.PowCone3DApprox


def list_dual_variables(constraint: cp.Constraint) -> list[cp.Variable]:
    """Return the dual variable for each expression in `list_expressions(constraint)`."""
    # CVXPY creates a second dual variable for `lhs <= rhs`, and never uses it.
    return constraint.dual_variables[:1] if type(constraint) in ELEMENTWISE_CONSTRAINTS else constraint.dual_variables


def get_multipliers(constraint: cp.Constraint, label: str) -> list[Array]:
    """Return the multipliers of `constraint`, or raise a `MissingMultiplierError` that names `label`."""
    values = [dual.value for dual in list_dual_variables(constraint)]
    if any(value is None for value in values):
        raise MissingMultiplierError(f"there is no multiplier on '{label}'. Use a solver that returns them.")
    return values


def add_zero_terms(variables: Iterable[cp.Variable], expression: cp.Expression) -> cp.Expression:
    """Return the scalar `expression` plus a zero term in each of `variables`.

    CVXPY assigns no value to a variable, or to its real or imaginary part, that does not occur in the problem.
    """
    for variable in variables:
        total = cp.sum(variable)
        expression = expression + 0 * (cp.real(total) + cp.imag(total) if variable.is_complex() else total)
    return expression


def project_onto_structure(variable: cp.Variable, gradient: Array) -> Array:
    """Return the projection of `gradient` onto the subspace that the attributes of `variable` allow."""
    attributes = variable.attributes
    if attributes["imag"]:
        return 1j * np.imag(gradient)
    if attributes["diag"]:
        return gradient * np.eye(variable.shape[-1])
    if variable.sparse_idx is not None:
        is_in_pattern = np.zeros(variable.shape, bool)
        is_in_pattern[variable.sparse_idx] = True
        return np.where(is_in_pattern, gradient, 0.0)
    if any(attributes[name] for name in ("symmetric", "hermitian", "PSD", "NSD")):
        return (gradient + np.conj(gradient.mT)) / 2
    return gradient
