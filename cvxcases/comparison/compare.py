"""`compare`: solve one problem with several solvers, and certify each solution."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import cvxpy as cp

from cvxcases._utils.limits import PROGRESS_DELAY_SECONDS
from cvxcases.canonicalization import internals
from cvxcases.canonicalization.convexity import require_convex
from cvxcases.comparison.results import Comparison, Row
from cvxcases.comparison.worker import Worker, serialize_task
from cvxcases.solving.settings import OWN_SOLVER_NAME, require_time_limit


def compare(
    problem: cp.Problem,
    solvers: Iterable[str] | Mapping[str, Mapping[str, Any]] | None = None,
    *,
    time_limit: float = 60.0,
) -> Comparison:
    """Solve a copy of a problem with each solver, and certify each solution.

    The solvers run one at a time in a child process. After three seconds, progress is written to standard error.

    Parameters
    ----------
    problem : cvxpy.Problem
        A continuous convex problem. It is not modified.
    solvers : iterable of str or mapping, optional
        Solver names, or a mapping from each name to its options. "CVXCASES" is `cvxcases.solve`. By default, that and
        every installed solver that supports `problem`, each with its default options.
    time_limit : float, default 60
        The number of seconds after which each solver is stopped.

    Returns
    -------
    Comparison
        A row for each solver, including those that are unavailable, raise an error, crash or exceed `time_limit`.

    Raises
    ------
    TypeError
        If an argument has the wrong type, or `problem` cannot be pickled.
    ValueError
        If `problem` is not convex and continuous, or `time_limit` is not positive.
    """
    require_convex(problem)
    require_time_limit(time_limit)
    runs = _parse_solvers(_list_default_solvers(problem) if solvers is None else solvers)

    rows = []
    progress_start_time = time.perf_counter() + PROGRESS_DELAY_SECONDS
    worker = Worker()
    try:
        for run_number, (name, options) in enumerate(runs, start=1):
            solver = name.upper()
            task = serialize_task(problem, dict(options))
            if reason := _get_unavailable_reason(problem, solver):
                rows.append(Row(solver, "unavailable", reason=reason))
            else:
                progress_message = f"compare: running {solver} ({run_number} of {len(runs)})"
                rows.append(worker.run_solver(solver, task, float(time_limit), progress_message, progress_start_time))
    finally:
        worker.stop_process()
    return Comparison(tuple(sorted(rows, key=lambda row: (not row.ok, math.isnan(row.seconds), row.seconds))))


def _list_default_solvers(problem: cp.Problem) -> list[str]:
    """Return "CVXCASES" and the installed solvers that support `problem`."""
    names = OWN_SOLVER_NAME, *cp.installed_solvers()
    # On a continuous problem, ECOS_BB is the same solver as ECOS.
    return [name for name in names if name != cp.ECOS_BB and not _get_unavailable_reason(problem, name)]


def _parse_solvers(solvers: Iterable[str] | Mapping[str, Mapping[str, Any]]) -> list[tuple[str, Mapping[str, Any]]]:
    """Return the name and the options of each solver in `solvers`."""
    if isinstance(solvers, Mapping):
        runs = list(solvers.items())
    else:
        runs = [(name, {}) for name in ([solvers] if isinstance(solvers, str) else solvers)]
    if not all(isinstance(name, str) and isinstance(options, Mapping) for name, options in runs):
        raise TypeError(f"solvers must be names such as 'CLARABEL', or map each name to its options, not {solvers!r}.")
    return runs


def _get_unavailable_reason(problem: cp.Problem, solver: str) -> str:
    """Return CVXPY's error message if `solver` is not installed or does not support `problem`, and otherwise ""."""
    if solver == OWN_SOLVER_NAME:
        return ""
    try:
        internals.check_solver(problem, solver)
    except cp.SolverError as error:
        return str(error)
    return ""
