"""Check the canonicalization by evaluating the user's own expressions at the point that is certified.

The bounds are verified for the conic program that was canonicalized. They apply to the user's problem only if the two
agree.

A constraint's multiplier `y` and the conic multiplier `z` give the same term in the Lagrangian. So the adjoint of the
map from `z` to `y` takes the constraint's expressions to its rows of `b - Ax`, for every type of cone.
"""

from collections.abc import Iterable

import numpy as np

from cvxcases._utils.linalg import Vector
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.canonicalization.problems import MULTIPLIER_SIGNS
from cvxcases.core.rounding import gamma


def evaluate_objective(model: CanonicalProblem, evaluate: Evaluation) -> float:
    """Return the value of the user's objective, with the sign of the one that the conic program minimizes."""
    return model.sense * float(np.real(evaluate(model.objective.expr)).item())


def evaluate_slack(model: CanonicalProblem, evaluate: Evaluation, constraint_indices: list[int]) -> Vector:
    """Return `b - Ax` from the user's expressions, in the rows of `constraint_indices`. Other rows are 0."""
    values_by_multiplier_index = {}
    for index in constraint_indices:
        constraint = model.constraints[index]
        values = evaluate.evaluate_constraint(constraint)
        for multiplier_index, value in enumerate(values, start=model.multiplier_offsets[index]):
            values_by_multiplier_index[multiplier_index] = -value if MULTIPLIER_SIGNS[type(constraint)] > 0 else value
    return model.multipliers.apply_adjoint(values_by_multiplier_index)


def find_miscompiled_row(
    model: CanonicalProblem, x: Vector, evaluate: Evaluation, variable_scales: Vector, allowed_errors: Vector
) -> int | None:
    """Return the first row of the conic program that disagrees with the user's constraint at `x`, or None.

    A row disagrees if it differs from its affine constraint, or if its nonaffine constraint is violated, by more than
    its entry of `allowed_errors`. `evaluate` evaluates expressions at `x`, whose entries have `variable_scales`.
    """
    constraint_indices = [*model.multiplier_offsets]
    if model.is_refreshed:
        if model.changing_constraints is None:
            model.changing_constraints = _list_constraints_to_recheck(model, variable_scales)
        constraint_indices = model.changing_constraints
    return _find_mismatched_row(constraint_indices, model, x, evaluate, allowed_errors)


def find_miscompiled_affine_row(
    model: CanonicalProblem, constraint_indices: Iterable[int], variable_scales: Vector
) -> int | None:
    """Return the first row that differs from its affine constraint, among `constraint_indices`, or None.

    Two affine maps that agree at a random point are equal. `variable_scales` is the scale of each entry of that point.
    """
    nonaffine_indices = find_nonaffine_constraints(model)
    affine_indices = [k for k in constraint_indices if k in model.multiplier_offsets and k not in nonaffine_indices]
    x = variable_scales * np.random.default_rng(0).uniform(1.0, 2.0, variable_scales.size)
    rounding_error = gamma(model.program.A.nnz + 10) * model.program.slack.compute_terms(x)
    return _find_mismatched_row(
        affine_indices, model, x, model.build_evaluation(model.unpack_values(x)), rounding_error
    )


def find_nonaffine_constraints(model: CanonicalProblem) -> set[int]:
    """Return the indices of the constraints that are not affine, or whose rows contain an auxiliary variable."""
    return {*model.nonaffine_constraints, *model.constraint_index_by_row[model.auxiliary_terms > 0].tolist()}


def _list_constraints_to_recheck(model: CanonicalProblem, variable_scales: Vector) -> list[int]:
    """Return the indices of the constraints that must be checked again whenever a Parameter changes.

    The affine constraints without a Parameter are checked once, here, and are omitted if all of them pass.
    """
    nonaffine_indices = find_nonaffine_constraints(model)
    fixed_indices = {
        k
        for k in model.multiplier_offsets
        if k not in nonaffine_indices and not model.has_parameters_in(model.constraints[k])
    }
    fixed_rows_match = find_miscompiled_affine_row(model, fixed_indices, variable_scales) is None
    return [k for k in model.multiplier_offsets if not (fixed_rows_match and k in fixed_indices)]


def _find_mismatched_row(
    constraint_indices: list[int], model: CanonicalProblem, x: Vector, evaluate: Evaluation, allowed_errors: Vector
) -> int | None:
    """Apply the test of `find_miscompiled_row` to the constraints with `constraint_indices`."""
    program = model.program
    user_slack = evaluate_slack(model, evaluate, constraint_indices)
    is_nonaffine = model.mask_constraint_rows(model.nonaffine_constraints)
    errors = np.where(is_nonaffine, -user_slack, np.abs(program.b - program.A @ x - user_slack))
    is_mismatched = (
        model.mask_constraint_rows(constraint_indices) & (user_slack != np.inf) & ~(errors <= allowed_errors)
    )
    if is_mismatched.any():  # terms that cancel also cause a rounding error in the user's expression
        terms = model.terms[0]
        rounding_error = gamma(program.A.nnz + 10) * (terms.A @ np.abs(x) + terms.b)
        is_mismatched &= ~(errors <= allowed_errors + rounding_error)
    return int(is_mismatched.argmax()) if is_mismatched.any() else None
