"""Errors for a problem that cannot be canonicalized. Each names the part of the model that causes it."""

import textwrap
from collections.abc import Callable
from typing import Any

import cvxpy as cp

from cvxcases.canonicalization.internals import get_dense_value
from cvxcases.canonicalization.problems import has_integers, list_labeled_constraints, require_problem

MAX_EXPRESSION_LENGTH = 200  # characters in a message
GEOMETRIC_ADVICE = (
    "It is a geometric program: pass gp=True to solve. certify, duals, shadow_prices, sensitivity and conflicts "
    "accept one as it is. For any other tool, write it in the logarithms of its variables."
)


class NonconvexProblemError(ValueError, cp.error.DCPError):
    """The problem does not follow the rules of disciplined convex programming (DCP)."""


class NongeometricProblemError(ValueError, cp.error.DGPError):
    """With `gp=True`, the problem does not follow the rules of disciplined geometric programming (DGP)."""


class UnsetParameterError(ValueError, cp.error.ParameterError):
    """A Parameter has no value."""


def require_continuous(problem: cp.Problem) -> None:
    require_problem(problem)
    if has_integers(problem):
        raise ValueError(
            f"problem is mixed-integer, and a proof needs a convex, continuous one. {_recommend_solvers(problem)} "
            "duals, shadow_prices and sensitivity then fix its integers, and conflicts and relaxation relax them. For "
            "a proof, write each integer as a constant, or as a variable with bounds instead of integer=True or "
            "boolean=True."
        )


def require_convex(problem: cp.Problem, needs_values: bool = True) -> None:
    """With `needs_values`, every Parameter must have a value too."""
    require_continuous(problem)
    if not problem.is_dcp():
        violation = _describe_violation(problem, lambda node: node.is_dcp(), lambda node: node.curvature)
        message = f"problem is not convex by the DCP rules: {violation}"
        if problem.is_dgp():
            message += f" {GEOMETRIC_ADVICE}"
        raise NonconvexProblemError(message)
    if needs_values:
        require_parameter_values(problem)


def require_geometric(problem: cp.Problem) -> None:
    require_continuous(problem)
    if not problem.is_dgp():
        violation = _describe_violation(problem, lambda node: node.is_dgp(), lambda node: node.log_log_curvature)
        raise NongeometricProblemError(
            f"gp=True needs a problem that follows the DGP rules: {violation} Constants must be positive, and "
            "variables and Parameters must be declared with pos=True."
        )


def require_parameter_values(problem: cp.Problem) -> None:
    for parameter in problem.parameters():
        if get_dense_value(parameter) is None:
            names = [name for name, part in _list_parts(problem) if parameter.id in (p.id for p in part.parameters())]
            location = f" It is in {names[0]}." if names else ""  # or else only in the bounds of a variable
            raise UnsetParameterError(f"problem has a Parameter, '{parameter.name()}', with no value.{location}")


def _list_parts(problem: cp.Problem) -> list[tuple[str, Any]]:
    """Return the objective and the constraints, each with its name in a message."""
    constraints = [(f"constraint '{label}'", constraint) for constraint, label in list_labeled_constraints(problem)]
    return [("the objective", problem.objective), *constraints]


def _describe_violation(
    problem: cp.Problem, follows_rules: Callable[[Any], bool], get_curvature: Callable[[cp.Expression], str]
) -> str:
    """Name the first part of `problem` that breaks the rules, and the smallest subexpression of it that does."""
    invalid_parts = [(name, part) for name, part in _list_parts(problem) if not follows_rules(part)]
    if not invalid_parts:
        return "a constraint with no entries breaks them."
    name, part = invalid_parts[0]
    node = part
    while invalid_args := [arg for arg in node.args if not follows_rules(arg)]:
        node = invalid_args[0]
    if not node.args:
        return f"{name} contains {_format_expression(node)}."
    arguments = ", and ".join(f"{_format_expression(arg)} is {get_curvature(arg).lower()}" for arg in node.args)
    if node is problem.objective:
        return f"the objective is to {node.NAME} an expression, but {arguments}."
    if node is part:
        return f"{name} has arguments of the wrong curvature: {arguments}."
    return f"in {name}, the curvature of {_format_expression(node)} is unknown, where {arguments}."


def _format_expression(expression: cp.Expression) -> str:
    return textwrap.shorten(str(expression), MAX_EXPRESSION_LENGTH, placeholder=" ...")


def _recommend_solvers(problem: cp.Problem) -> str:
    constraints = [constraint for constraint in problem.constraints if type(constraint) is not cp.FiniteSet]
    if not cp.Problem(problem.objective, constraints).is_lp():
        return (
            "It is not linear, so solve it with problem.solve(solver=...) and SCIP, GUROBI, CPLEX or MOSEK, which "
            "accept quadratic terms and second-order cones. MOSEK also accepts exponential and power cones."
        )
    return 'Solve it with problem.solve(solver="HIGHS") or another mixed-integer solver.'
