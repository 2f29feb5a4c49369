"""`duals`, and the checks that the stored multipliers are from a solve of the problem with its current data."""

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, Vector, to_dense
from cvxcases._utils.tables import format_entry_name
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.canonicalization.convexity import require_convex
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.canonicalization.parameters import has_parameters
from cvxcases.canonicalization.problems import (
    ELEMENTWISE_CONSTRAINTS,
    MULTIPLIER_SIGNS,
    MissingMultiplierError,
    get_multipliers,
    has_usable_multiplier,
    list_expressions,
)
from cvxcases.duality.continuous_model import ContinuousModel, build_continuous_model, round_integer_entries
from cvxcases.duality.mappings import ByObject, NumericReport, unwrap_arrays
from cvxcases.duality.sensitivity.optimum import NoOptimumError, Optimum
from cvxcases.solving.certification import measure_kkt_conditions
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.formulation_protocol import get_formulation
from cvxcases.solving.geometric import require_convex_solution
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.record import get_problem_solver, get_solve_record
from cvxcases.solving.settings import Settings
from cvxcases.verification import reasons
from cvxcases.verification.report import build_certificate
from cvxcases.verification.tolerance import DEFAULT_TOL

# A solution whose KKT residuals exceed the tolerance is assumed to be for other Parameter values.
STALE_SOLUTION_TOL = 1e-4
LOW_ACCURACY_STALE_SOLUTION_TOL = 1e-2  # after a first-order solver, or with a status other than "optimal"
FIRST_ORDER_SOLVERS = (cp.OSQP, cp.SCS)


def duals(problem: cp.Problem) -> ByObject:
    """Return the multipliers of a solved problem's constraints and variable attributes.

    Constraints follow CVXPY's convention: the Lagrangian is ``f + <y, lhs - rhs>`` for ``==`` and ``<=``, and
    ``f - sum <y_i, arg_i>`` for cones, with ``f`` negated for Maximize. A variable's multiplier ``m`` enters as
    ``-<m, x>`` for ``nonneg``, ``PSD`` and ``bounds``, where an upper bound gives ``m < 0``. It enters as ``+<m, x>``
    for ``nonpos`` and ``NSD``, like the constraints ``x <= 0`` and ``X << 0``.

    The result is one dual solution. Where the optimal value is not differentiable there are many, so use
    `shadow_prices` for its slopes.

    Parameters
    ----------
    problem : cvxpy.Problem
        A convex problem that was solved by any solver. If it is mixed-integer, the integers are fixed at the solution.

    Returns
    -------
    ByObject
        A read-only mapping to numbers and arrays, indexed by constraint or label, and by variable or name. Its
        ``to_dict()`` returns Python numbers and lists by label.

    Raises
    ------
    ValueError
        If `problem` is unsolved, a Parameter or a multiplier has changed since the solve, or CVXPY returns no usable
        multiplier for a constraint.

    Examples
    --------
    >>> x = cp.Variable(2, nonneg=True)
    >>> problem = cp.Problem(cp.Minimize(cp.sum_squares(x - [-3, 4])))
    >>> _ = problem.solve(solver="CLARABEL")
    >>> duals(problem)[x].round(5)
    array([6., 0.])
    """
    continuous_model = build_continuous_model(problem, fixes_integers=True)
    constraints = require_usable_multipliers(continuous_model)
    bounded_variables = continuous_model.list_bounded_variables()
    is_mixed_integer = bool(continuous_model.note)
    has_duplicates = len({constraint.id for constraint in problem.constraints}) < len(problem.constraints)
    if not is_mixed_integer:
        _require_current_solution(continuous_model.problem)
        multipliers = [_get_stored_multipliers(problem, constraint, label) for constraint, label, _ in constraints]
    if is_mixed_integer or has_duplicates or bounded_variables:
        model, z = _compute_conic_multipliers(continuous_model)
    if is_mixed_integer or has_duplicates:  # for a duplicated constraint, CVXPY stores the multiplier of only one copy
        arrays = iter(model.multipliers.scatter(z))
        multipliers = [[next(arrays) for _ in list_expressions(constraint)] for constraint in model.constraints]
    entries = [(constraint, label, unwrap_arrays(multipliers[index])) for constraint, label, index in constraints]
    for variable, replacement in bounded_variables:
        entries.append(
            (variable, variable.name(), unwrap_arrays([_compute_attribute_multiplier(model, z, replacement)]))
        )
    return NumericReport(entries, ["multiplier"], continuous_model.note)


def compute_verified_optimum(continuous_model: ContinuousModel) -> Optimum:
    """Return the verified optimum of `continuous_model`, whose original problem was solved with its current data.

    Only the values of the integers are taken from that solve.
    """
    problem = continuous_model.original
    is_mixed_integer = bool(continuous_model.note)
    if not is_mixed_integer:
        _require_current_solution(continuous_model.problem)
    if formulation := get_formulation(problem):
        formulation.require_solver_memory()
    problem_solver = get_problem_solver(continuous_model.problem, _get_solve_settings(problem))
    try:
        optimum = Optimum(problem_solver)
    except NoOptimumError:
        raise ValueError(_describe_missing_optimum(continuous_model, problem_solver)) from None
    if is_mixed_integer:
        optimal_value = optimum.model.sense * optimum.value
        if abs(optimal_value - problem.value) > STALE_SOLUTION_TOL * optimum.scale:
            raise ValueError(
                f"With its integers fixed, the optimum of problem is {optimal_value:.8g}, but problem.value is "
                f"{problem.value:.8g}: a Parameter has changed since the solve, or the solver's result is incorrect. "
                "Solve it again."
            )
    return optimum


def _describe_missing_optimum(continuous_model: ContinuousModel, problem_solver: ProblemSolver) -> str:
    """Return the error message for a problem whose status is "optimal" although it has no unambiguous optimum."""
    analysis = problem_solver.analysis
    prefix = f"Cannot compute prices with data_error={analysis.data_error:g}:"
    if ambiguity := analysis.find_ambiguity(DEFAULT_TOL):
        return f"{prefix} {reasons.describe_ambiguity(continuous_model.problem, analysis, ambiguity, DEFAULT_TOL)}"
    problem_solver.minimize_conflict(continuous_model.problem, DEFAULT_TOL)
    interpretation = analysis.select_reported_interpretation(DEFAULT_TOL)
    cause = reasons.describe_missing_optimum(continuous_model.problem, interpretation)
    if continuous_model.note and interpretation.bounds.is_infeasible:
        violation = _describe_rounding_violation(continuous_model)
        return f"Cannot compute prices: with the integers rounded, {violation or cause}"
    return f"{prefix} {cause}"


def _describe_rounding_violation(continuous_model: ContinuousModel) -> str | None:
    """Name the constraint entry that the solver's point violates most once its integers are rounded."""
    point = {}
    for variable in continuous_model.original.variables():
        point[variable] = round_integer_entries(variable)
    evaluate = Evaluation(point)
    max_violation, name = 0.0, None
    for constraint, label, _ in continuous_model.list_constraints():
        if type(constraint) not in ELEMENTWISE_CONSTRAINTS:
            continue
        residuals = MULTIPLIER_SIGNS[type(constraint)] * np.asarray(evaluate(constraint.expr))
        is_equation = isinstance(constraint, cp.constraints.Equality | cp.Zero)
        violations = np.abs(residuals) if is_equation else residuals
        if violations.max() > max_violation:
            index = tuple(map(int, np.unravel_index(violations.argmax(), violations.shape)))
            max_violation, name = float(violations.max()), format_entry_name(f"'{label}'", index)
    if name is None:
        return None
    return (
        f"{name} is violated by {max_violation:.6g}, and no values of the other variables are feasible. Solvers accept "
        "integers with a small error, which a large coefficient (big-M) multiplies: reduce that coefficient."
    )


def require_usable_multipliers(continuous_model: ContinuousModel) -> list[tuple[cp.Constraint, str, int]]:
    """Return the user's constraints with their labels and indices. Raise if one of them has no usable multiplier."""
    constraints = continuous_model.list_constraints()
    for constraint, label, _ in constraints:
        if not has_usable_multiplier(constraint):
            raise MissingMultiplierError(describe_missing_multiplier(label))
    return constraints


def describe_missing_multiplier(label: str) -> str:
    """Return the error message for the constraint `label`, for which CVXPY returns no usable multiplier."""
    return (
        f"CVXPY returns no usable multiplier for '{label}'. Write a complex second-order cone as norm(x) <= t, "
        "use exact cones instead of approximate ones, and give a PSD constraint at most one batch axis."
    )


def _get_stored_multipliers(problem: cp.Problem, constraint: cp.Constraint, label: str) -> list[Array]:
    """Return the multipliers that are stored on `constraint`, each in the shape of its expression.

    Raise `ValueError` if they differ from those in the solution of `problem`, as they do after a solve of another
    problem that shares the constraint.
    """
    stored = get_multipliers(constraint, label)
    from_solution = problem.solution and problem.solution.dual_vars.get(constraint.id)
    is_unchanged = (
        from_solution is None
        or from_solution is stored[0]
        or np.array_equal(_sort_entries(from_solution), _sort_entries(stored), equal_nan=True)
    )
    if not is_unchanged:
        raise ValueError(f"The multiplier of '{label}' is no longer from the solve of problem. Solve it again.")
    expressions = list_expressions(constraint)
    return [to_dense(y).reshape(expression.shape) for y, expression in zip(stored, expressions, strict=True)]


def _sort_entries(multipliers: Array | list[Array]) -> Array:
    """Return all entries of `multipliers` in ascending order, since CVXPY permutes a cone's arguments to pack them."""
    arrays = multipliers if isinstance(multipliers, list) else [multipliers]
    return np.sort(np.concatenate([to_dense(array).ravel() for array in arrays]))


def _compute_attribute_multiplier(model: CanonicalProblem, z: Vector, variable: cp.Variable) -> Array:
    """Return the multiplier of the attributes of `variable`, such as `nonneg`, from the conic multipliers `z`."""
    rows, attributes = model.get_attribute_rows(variable), variable.attributes
    multipliers = model.columns.scatter(-z[rows] @ model.program.A[rows] / np.maximum(model.columns.copies, 1))
    multiplier = next(
        array for model_variable, array in zip(model.variables, multipliers, strict=True) if model_variable is variable
    )
    is_nonpositive = variable.bounds is None and (attributes["nonpos"] or attributes["neg"] or attributes["NSD"])
    return -multiplier if is_nonpositive else multiplier


def _get_solve_settings(problem: cp.Problem) -> Settings:
    """Return settings with the `data_error` of the last solve, so that the prices are of the model that it solved."""
    return Settings(data_error=get_solve_record(problem).data_error)


def _compute_conic_multipliers(continuous_model: ContinuousModel) -> tuple[CanonicalProblem, Vector]:
    """Return the canonical problem, and a multiplier for each of its conic rows.

    They extend the solver's multipliers. For a mixed-integer problem they are those of the verified optimum with the
    integers fixed.
    """
    with enter_solve_context(continuous_model.original):
        if continuous_model.note:
            optimum = compute_verified_optimum(continuous_model)
            return optimum.model, optimum.z
        kkt = measure_kkt_conditions(continuous_model.problem, _get_solve_settings(continuous_model.problem))
        if not np.isfinite(kkt.completed_multipliers.z).all():
            raise ValueError(
                "Cannot compute the multipliers that CVXPY does not store: problem holds values that are not finite."
            )
    return kkt.model, kkt.completed_multipliers.z


def _require_current_solution(problem: cp.Problem) -> None:
    """Raise `ValueError` unless `problem` is convex and was solved with the current values of its Parameters.

    `cvxcases.solve` records the values that it used. CVXPY does not, so its solution is tested against the KKT
    conditions at the current values.
    """
    if problem.status != cp.OPTIMAL:  # otherwise the canonicalization checks convexity, in a fraction of the time
        require_convex(problem)
    require_convex_solution(problem)
    stale_message = "The multipliers of problem are out of date: a Parameter has changed since it was solved"
    if parameters := get_solve_record(problem).parameters:
        if parameters.has_changed():
            raise ValueError(f"{stale_message}. Solve it again.")
    elif has_parameters(problem):
        with enter_solve_context(problem):
            kkt = measure_kkt_conditions(problem, Settings(tol=STALE_SOLUTION_TOL))
            certificate = build_certificate(kkt.build_report(), STALE_SOLUTION_TOL)
        stats = problem.solver_stats
        is_low_accuracy = problem.status != cp.OPTIMAL or (stats and stats.solver_name in FIRST_ORDER_SOLVERS)
        tolerance = LOW_ACCURACY_STALE_SOLUTION_TOL if is_low_accuracy else STALE_SOLUTION_TOL
        max_residual = max(certificate.primal_residual, certificate.stationarity, certificate.complementarity)
        current_value = certificate.primal_value
        scale = current_value if kkt.model.is_logarithmic else kkt.scale
        has_value_changed = problem.value is not None and abs(current_value - problem.value) > DEFAULT_TOL * scale
        if has_value_changed or max_residual > tolerance:
            raise ValueError(f"{stale_message}, or the solver's result is incorrect. Solve it again.")
