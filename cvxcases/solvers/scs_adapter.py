"""The adapter for SCS, with `Margins`. It is slow to converge on some problems, such as those of control theory.

B. O'Donoghue, "Operator splitting for a homogeneous embedding of the linear complementarity problem", 2021.
"""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
import scs

from cvxcases._utils.limits import get_remaining_seconds, report_progress
from cvxcases._utils.linalg import Array
from cvxcases.core.cones import Semidefinite
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solvers.margins import Margins
from cvxcases.solvers.power_cones import split_power_cones, truncate_iterate
from cvxcases.solvers.preconditioning import convert_to_standard_form

INITIAL_TOLERANCE = 1e-3  # of the first solve, which only determines the margins
FULL_ACCURACY_ITERATION_RATIO = 10  # full accuracy takes about this many times the first solve's iterations
MIN_INITIAL_ITERATIONS = 250
CONE_ORDER = ("zero", "nonneg", "soc", "psd", "exp", "power")
STATUS_BY_CODE = {
    scs.SOLVED: SolverStatus.SOLVED,
    scs.INFEASIBLE: SolverStatus.INFEASIBLE,
    scs.INFEASIBLE_INACCURATE: SolverStatus.INFEASIBLE,
    scs.UNBOUNDED: SolverStatus.UNBOUNDED,
    scs.UNBOUNDED_INACCURATE: SolverStatus.UNBOUNDED,
}


class ScsSolver:
    """A sequence of SCS runs that share `max_iters` iterations, each warm-started from the previous one.

    `options` are SCS's own. A tolerance among them applies to the first solve only.
    """

    def __init__(self, program: ConicProgram, max_iters: int, **options: Any) -> None:
        self._program = program
        self._options = options
        if "eps" in options:  # CVXPY's name for both tolerances
            self._options = dict.fromkeys(("eps_abs", "eps_rel"), options.pop("eps")) | options
        self._remaining_iterations = max_iters
        self._last_result: dict[str, Any] = {}
        self._margins: Margins | None = None
        self._has_stopped = False

    def solve_to_accuracy(self, margin_fraction: float, tol: float) -> Iterate | None:
        """Continue until the residuals are `margin_fraction` of the margins. Return None after a run has failed."""
        if self._has_stopped:
            return None
        if self._margins is None:
            iterate = self._run_initial_solve()
            if self._has_stopped or not iterate.is_finite:
                self._has_stopped = True
                return iterate._replace(has_margins=not iterate.is_ray)
            self._margins = Margins(self._program, iterate, tol)
        options = self._options | {
            "eps_abs": 1e-3 * margin_fraction * self._margins.min_margin,
            "eps_rel": margin_fraction * self._margins.relative_margin,
            "scale": self._last_result["info"]["scale"],
            "max_iters": self._remaining_iterations,
        }
        return self._margins.restore_iterate(self._run_scs(self._margins.program, options))

    def _run_initial_solve(self) -> Iterate:
        iteration_limit = max(self._remaining_iterations // FULL_ACCURACY_ITERATION_RATIO, MIN_INITIAL_ITERATIONS)
        defaults = {
            "eps_abs": INITIAL_TOLERANCE,
            "eps_rel": INITIAL_TOLERANCE,
            "max_iters": min(self._remaining_iterations, iteration_limit),
        }
        return self._run_scs(self._program, defaults | self._options)

    def _run_scs(self, program: ConicProgram, options: dict[str, Any]) -> Iterate:
        iterate, self._last_result = run_scs(program, options, self._last_result)
        self._remaining_iterations = max(self._remaining_iterations - iterate.iterations, 1)
        self._has_stopped = iterate.status is not SolverStatus.SOLVED
        return iterate


def run_scs(program: ConicProgram, options: dict[str, Any], previous: dict[str, Any]) -> tuple[Iterate, dict[str, Any]]:
    """Return the last iterate, and SCS's own result. A `previous` result, unless it is empty, is the starting point."""
    report_progress("SCS")
    standard_program, restore_iterate = convert_to_standard_form(split_power_cones(program))
    rows, cone_sizes = _arrange_cones(standard_program)
    data = {"A": standard_program.reorder_rows(rows), "b": standard_program.b[rows], "c": standard_program.c}
    if standard_program.P.nnz:
        data["P"] = sp.triu(standard_program.P, format="csc")
    options = {"verbose": False} | options
    if get_remaining_seconds() < math.inf:
        options["time_limit_secs"] = min(options.get("time_limit_secs") or math.inf, get_remaining_seconds() + 1e-6)
    starting_point = {name: previous[name] for name in ("x", "y", "s") if previous}
    result = scs.SCS(data, cone_sizes, **options).solve(warm_start=bool(previous), **starting_point)
    if result["info"]["status_val"] == scs.SIGINT:  # it installs its own handler
        raise KeyboardInterrupt
    s, z = np.zeros((2, rows.size))
    s[rows], z[rows] = np.nan_to_num(result["s"]), np.nan_to_num(result["y"])
    status = STATUS_BY_CODE.get(result["info"]["status_val"], SolverStatus.UNFINISHED)
    iterate = Iterate(status, DoubleDouble.from_sum(np.nan_to_num(result["x"])), s, z, result["info"]["iter"], "SCS")
    return truncate_iterate(restore_iterate(iterate), program), result


def _arrange_cones(program: ConicProgram) -> tuple[Array, dict[str, Any]]:
    """Return the rows of `program` in SCS's order, and its description of their cones."""
    rows = []
    sizes: dict[str, Any] = {"z": 0, "l": 0, "q": [], "s": [], "ep": 0, "p": []}
    cones: list[Any] = sorted(program.cones, key=lambda cone: CONE_ORDER.index(cone.kind))
    for cone in cones:
        count, size = cone.rows.shape
        entries = np.arange(size)
        if isinstance(cone, Semidefinite):
            i, j, _ = cone.triangle
            entries = np.lexsort((i, j))  # the lower triangle by columns
            sizes["s"] += [cone.order] * count
        elif cone.kind == "soc":
            sizes["q"] += [size] * count
        elif cone.kind == "power":
            sizes["p"] += cone.alpha[:, 0].tolist()
        else:
            sizes[{"zero": "z", "nonneg": "l", "exp": "ep"}[cone.kind]] += count
        rows.append(cone.rows[:, entries].ravel())
    return np.concatenate(rows), sizes
