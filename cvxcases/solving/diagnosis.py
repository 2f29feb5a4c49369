"""The likely cause of a solution that could not be certified. It only adds advice, and nothing in it is verified."""

import math
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import has_time_remaining
from cvxcases._utils.linalg import TINY, Vector
from cvxcases._utils.tables import format_entry_name
from cvxcases.canonicalization.canonical_problem import CanonicalProblem
from cvxcases.core.cones import Nonnegative
from cvxcases.core.program import ConicProgram
from cvxcases.solvers.clarabel_adapter import run_clarabel
from cvxcases.solving.elastic import build_elastic_program
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.solving.strategy_selection import has_large_cones
from cvxcases.verification.interpretation import Interpretation
from cvxcases.verification.tolerance import DEFAULT_TOL

TIME_LIMIT_ADVICE = "The time limit was reached: increase time_limit."
UNKNOWN_CAUSE_ADVICE = "No cause was found in the model: try another solver, as in solve(problem, solver='SCS')."
PROBE_TOL = 1e-9  # of the solves that test for a cause
MAX_BOUNDARY_MARGIN = 1e-7  # relative to a cone's terms: a smaller margin indicates that there is no interior
MIN_CANCELLATION_RATIO = 1e8  # between the terms at the solution and the objective: half of the digits are lost
MIN_DATA_RANGE = 1e10  # between the largest and the smallest nonzero


def select_advice(advice: str) -> str:
    """Return `advice`, unless the time limit has been reached, which is then the cause of any failure."""
    return advice if has_time_remaining() else TIME_LIMIT_ADVICE


def diagnose_failure(problem_solver: ProblemSolver, tol: float) -> str:
    """Return a sentence that names the first cause that applies. It costs at most two runs of Clarabel."""
    if not has_time_remaining():
        return TIME_LIMIT_ADVICE
    if problem_solver.analysis.find_ambiguity(tol):
        return ""  # the certificate's reason is complete
    interpretation = problem_solver.analysis.select_reported_interpretation(tol)
    return (
        _diagnose_small_tolerance(interpretation, tol)
        or _diagnose_missing_interior(interpretation.program)
        or _diagnose_unattained_optimum(problem_solver.model, interpretation)
        or _diagnose_cancellation(problem_solver.model, interpretation)
        or _diagnose_data_range(interpretation.program)
        or UNKNOWN_CAUSE_ADVICE
    )


def diagnose_case_failure(tol: float) -> str:
    """Return the advice after a built-in case's structured method has failed. Its models have an interior."""
    if tol < DEFAULT_TOL:
        return select_advice(f"tol={tol:g} may need more digits than float64 gives for this data: increase tol.")
    return select_advice("The data may need more digits than float64 has: center and scale it, or increase tol.")


def _diagnose_small_tolerance(interpretation: Interpretation, tol: float) -> str | None:
    if tol < DEFAULT_TOL and interpretation.has_optimum(DEFAULT_TOL):
        return f"The bounds agree to {DEFAULT_TOL:g}, so tol={tol:g} is likely too small for float64: increase tol."
    return None


def _diagnose_missing_interior(program: ConicProgram) -> str | None:
    """Maximize the margin `t <= 1` with `b - Ax - t e` in the cones, where `e` is interior to the nonlinear ones."""
    if not program.is_curved.any() or has_large_cones(program):
        return None
    terms = program.slack.compute_terms(np.ones(program.c.size))
    direction = _compute_interior_direction(program) * np.where(terms > 0, terms, 1.0)
    margin_program = build_elastic_program(program, sp.csc_array(direction[:, None]), lower_bound=-1.0)
    iterate = run_clarabel(margin_program, PROBE_TOL)
    if iterate.is_ray or not abs(iterate.x.high[-1]) <= MAX_BOUNDARY_MARGIN:
        return None
    return (
        "The feasible set appears to have no interior, so optimal multipliers may not exist: see slater(problem), and "
        "write the constraints that always hold with equality as equations."
    )


def _diagnose_unattained_optimum(model: CanonicalProblem, interpretation: Interpretation) -> str | None:
    """Seek a recession direction `d` with `c'd <= 0` that moves a nonlinear cone: maximize `-e'Ad` up to 1."""
    program = interpretation.program
    if not program.is_curved.any() or has_large_cones(program):
        return None
    cost = _compute_interior_direction(program) @ program.A
    rows = sp.csr_array(np.vstack([program.c, -cost]))
    recession = program.recession_program.append_rows(Nonnegative, rows, np.array([0.0, 1.0]))
    iterate = run_clarabel(replace(recession, c=cost), PROBE_TOL)
    if iterate.is_ray or not -cost @ iterate.x.high > 0.5:
        return None
    return (
        f"The optimum may not be attained: {_name_largest_entry(model, iterate.x.high)} can grow without limit and "
        "without making the objective worse. Add a bound on it."
    )


def _diagnose_cancellation(model: CanonicalProblem, interpretation: Interpretation) -> str | None:
    program = interpretation.program
    x, _, z = interpretation.bounds.get_solution()
    terms = np.abs(z) @ program.slack.compute_terms(x) + np.abs(program.c) @ np.abs(x) + abs(program.d)
    value = x @ (program.P @ x) / 2 + program.c @ x + program.d
    if not MIN_CANCELLATION_RATIO * abs(value) < terms < math.inf:
        return None
    return (
        f"The objective is the difference of terms that are {terms / (abs(value) + TINY):.0e} times as large, which "
        f"needs more digits than float64 has: subtract any large offset from the data and from "
        f"{_name_largest_entry(model, x)}, or increase tol."
    )


def _diagnose_data_range(program: ConicProgram) -> str | None:
    magnitudes = np.abs(np.concatenate([program.A.data, program.P.data, program.b, program.c]))
    magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < math.inf)]
    if not magnitudes.size or magnitudes.max() < MIN_DATA_RANGE * magnitudes.min():
        return None
    return (
        f"The magnitudes of the data range from {magnitudes.min():.0e} to {magnitudes.max():.0e}: subtract large "
        "offsets, and choose units that bring them closer."
    )


def _compute_interior_direction(program: ConicProgram) -> Vector:
    """Return a vector that is inside each nonlinear cone, and zero in the linear ones."""
    direction = np.zeros(len(program.b))
    for cone in program.cones:
        if cone.is_curved:
            direction[cone.rows] = cone.interior_direction
    return direction


def _name_largest_entry(model: CanonicalProblem, x: Vector) -> str:
    """Return the name of the user's variable entry with the largest magnitude in `x`."""
    name, index = model.locate_column(int(np.where(model.columns.copies > 0, np.abs(x), -1.0).argmax()))
    return format_entry_name(f"'{name}'", index)
