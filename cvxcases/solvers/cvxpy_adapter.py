"""The adapter for a solver that the user names. The conic program is solved as a small `cvxpy.Problem`.

That problem has one vector variable and one constraint for each batch of cones, so CVXPY canonicalizes it quickly.
"""

import copy
import math
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import get_remaining_seconds, report_progress
from cvxcases._utils.linalg import Array
from cvxcases._utils.threads import WorkerThread
from cvxcases.core.cones import Semidefinite
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.clarabel_adapter import run_clarabel
from cvxcases.solvers.power_cones import split_power_cones, truncate_iterate
from cvxcases.solvers.preconditioning import convert_to_standard_form

STATUS_BY_CVXPY_STATUS = {
    cp.OPTIMAL: SolverStatus.SOLVED,
    cp.INFEASIBLE: SolverStatus.INFEASIBLE,
    cp.INFEASIBLE_INACCURATE: SolverStatus.INFEASIBLE,
    cp.UNBOUNDED: SolverStatus.UNBOUNDED,
    cp.UNBOUNDED_INACCURATE: SolverStatus.UNBOUNDED,
}
TIME_LIMIT_OPTION_BY_SOLVER = {"SCS": "time_limit_secs", "OSQP": "time_limit", "HIGHS": "time_limit"}
# These solvers install their own SIGINT handler, and report Ctrl-C in their result instead of raising an exception.
INTERRUPT_CHECK_BY_SOLVER = {
    "SCS": lambda raw_result: raw_result["info"]["status_val"] == -5,
    "ECOS": lambda raw_result: raw_result["info"]["exitFlag"] == -4,
    "OSQP": lambda raw_result: raw_result.info.status == "interrupted",
}
CONE_NAMES = {"soc": "second-order", "psd": "semidefinite", "exp": "exponential", "power": "power"}
INTERFACE_ONLY_OPTIONS = {"use_quad_obj", "accept_unknown"}  # CVXPY does not pass these on to Clarabel
CLARABEL_TOL = 1e-9

Options = dict[str, Any]


class UnsupportedProgramError(cp.SolverError):
    """The solver is not installed, or does not accept one of the program's cones."""


def get_solver_name(solver: Any) -> str:
    """Return the name of `solver`, which is a name in any case or a CVXPY solver instance."""
    if isinstance(solver, str):
        return solver.upper()
    if not callable(getattr(solver, "solve_via_data", None)):
        raise TypeError(f"solver must be a name or a CVXPY solver instance, not {solver!r}.")
    return solver.name()


def run_solver(program: ConicProgram, solver: Any, options: Options) -> Iterate:
    """Run `solver` on `program` with its `options`, and return the last iterate.

    A vector that the solver does not return, such as a ray, is nan. The solver's exceptions propagate.
    """
    if get_solver_name(solver) == cp.CLARABEL:  # its own adapter checks the memory requirement, and can interrupt it
        clarabel_options = {key: options[key] for key in options.keys() - INTERFACE_ONLY_OPTIONS}
        return run_clarabel(program, CLARABEL_TOL, **clarabel_options)
    standard_program, restore_iterate = convert_to_standard_form(split_power_cones(program))
    return truncate_iterate(restore_iterate(_solve_standard_form(standard_program, solver, options)), program)


def require_valid_options(solver: Any, options: Options) -> None:
    """Raise `ValueError` if `solver` fails on `min x, x >= 0` with `options`, but not without them.

    After a solver's exception, this distinguishes invalid options from a failure on the problem.
    """
    trivial_program = ConicProgram.from_linear_data(
        np.ones(1), sp.csr_array([[-1.0]]), np.zeros(1), is_equation=np.zeros(1, bool)
    )
    try:
        run_solver(trivial_program, solver, {})
    except Exception:
        return
    try:
        run_solver(trivial_program, solver, options)
    except Exception as error:
        formatted_options = ", ".join(f"{key}={value!r}" for key, value in options.items())
        message = f"{get_solver_name(solver)} does not accept the options {formatted_options}: {error}"
        raise ValueError(message) from error


def build_cone_constraints(cone: Any, entries: cp.Expression) -> list[cp.Constraint]:
    """Return the constraints that the vector `entries`, reshaped to the shape of `cone.rows`, is in `cone`."""
    if cone.kind == "zero":
        return [-entries == 0]  # CVXPY's multiplier of an equation has the opposite sign
    if cone.kind == "nonneg":
        return [entries >= 0]
    size = cone.rows.shape[1]
    if isinstance(cone, Semidefinite):
        unpacking, shape = cone.build_unpacking_matrix(), (cone.order, cone.order)
        starts = range(0, cone.rows.size, size)
        return [cp.reshape(unpacking @ entries[start : start + size], shape, order="C") >> 0 for start in starts]
    if cone.kind == "soc" and len(cone.rows) == 1:  # for SDPA, CVXPY converts one cone only if it is a vector
        return [cp.SOC(entries[0], entries[1:])]
    points = cp.reshape(entries, cone.rows.shape, order="C")
    if cone.kind == "soc":
        return [cp.SOC(points[:, 0], points[:, 1:], axis=1)]
    if cone.kind == "exp":
        return [cp.ExpCone(points[:, 0], points[:, 1], points[:, 2])]
    if size == 3:
        return [cp.PowCone3D(points[:, 0], points[:, 1], points[:, 2], cone.alpha[:, 0])]
    return [cp.PowConeND(points[:, :-1], points[:, -1], cone.alpha, axis=1)]


def _solve_standard_form(program: ConicProgram, solver: Any, options: Options) -> Iterate:
    solver_name = get_solver_name(solver)
    report_progress(solver_name)
    x = cp.Variable(program.c.size)
    objective = program.c @ x
    if program.P.nnz:
        objective += cp.quad_form(x, sp.csc_array(program.P / 2), assume_PSD=True)
    constraints_by_cone = []
    for cone in program.cones:
        rows = cone.rows.ravel()
        constraints_by_cone.append(build_cone_constraints(cone, program.b[rows] + -program.A[rows] @ x))
    problem = cp.Problem(cp.Minimize(objective), [each for group in constraints_by_cone for each in group])

    solution = _run_solving_chain(problem, program, solver, _limit_solver_time(solver_name, options))
    status = STATUS_BY_CVXPY_STATUS.get(solution.status, SolverStatus.UNFINISHED)
    z = np.empty(len(program.b))
    for cone, constraints in zip(program.cones, constraints_by_cone, strict=True):
        z[cone.rows] = _read_multipliers(cone, constraints, solution.dual_vars or {})
    if status is SolverStatus.INFEASIBLE:
        point, s = np.zeros(x.size), np.zeros(z.size)
    else:
        point = np.ravel((solution.primal_vars or {}).get(x.id, np.full(x.size, np.nan))).astype(float)
        s = np.where(program.is_equation, 0.0, program.b - program.A @ point)
    return Iterate(status, DoubleDouble.from_sum(point), s, z, int(solution.attr.get("num_iters") or 0), solver_name)


def _run_solving_chain(problem: cp.Problem, program: ConicProgram, solver: Any, options: Options) -> Any:
    """Run the documented steps of `problem.solve`, which itself would warn or raise for an inaccurate solution."""
    solver_name, verbose = get_solver_name(solver), options.pop("verbose", False)
    try:
        data, chain, inverse_data = problem.get_problem_data(
            solver_name if isinstance(solver, str) else solver, solver_opts=options
        )
    except cp.SolverError as error:
        raise UnsupportedProgramError(_describe_unsupported_program(program, solver, error)) from None
    solve_data = partial(chain.solve_via_data, problem, data, False, verbose, options)
    with WorkerThread() as worker:
        raw_result = worker.run(solve_data) if solver_name == cp.HIGHS else solve_data()
    if solver_name in INTERRUPT_CHECK_BY_SOLVER and INTERRUPT_CHECK_BY_SOLVER[solver_name](raw_result):
        raise KeyboardInterrupt
    return chain.invert(raw_result, inverse_data)


def _read_multipliers(cone: Any, constraints: list[cp.Constraint], value_by_id: dict[int, Any]) -> Array:
    """Return the multipliers of `constraints` in the shape of `cone.rows`, or nan if the solver gave none."""
    for constraint in constraints:
        if value_by_id.get(constraint.id) is None:
            return np.full(cone.rows.shape, np.nan)
        constraint.save_dual_value(value_by_id[constraint.id])
    if isinstance(cone, Semidefinite):
        matrices = np.array([np.reshape(each.dual_value, each.shape) for each in constraints])
        return cone.pack((matrices + matrices.mT) / 2)
    (constraint,) = constraints
    dual_variables = constraint.dual_variables if cone.is_curved else constraint.dual_variables[:1]
    return np.hstack([np.reshape(dual.value, (len(cone.rows), -1)) for dual in dual_variables])


def _limit_solver_time(solver_name: str, options: Options) -> Options:
    """Return a copy of `options`, which CVXPY modifies, with a time limit that is not after the deadline."""
    options = {key: copy.copy(value) if isinstance(value, dict) else value for key, value in options.items()}
    name = TIME_LIMIT_OPTION_BY_SOLVER.get(solver_name)
    if name and get_remaining_seconds() < math.inf:
        nested_options = options.get("highs_options") or {}
        target = nested_options if name in nested_options else options
        target[name] = min(target.get(name) or math.inf, get_remaining_seconds() + 1e-6)
    return options


def _describe_unsupported_program(program: ConicProgram, solver: Any, error: cp.SolverError) -> str:
    solver_name = get_solver_name(solver)
    if isinstance(solver, str) and solver_name not in cp.installed_solvers():
        return f"The solver {solver} is not installed. These are: {', '.join(cp.installed_solvers())}."
    names = dict.fromkeys(CONE_NAMES[cone.kind] for cone in program.cones if cone.is_curved)
    cones = f" The problem needs {' and '.join(names)} cones." if names else ""
    return f"{error}{cones}"
