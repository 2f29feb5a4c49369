"""The validated options of `solve` and of the tools that are built on it."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp

from cvxcases.canonicalization.convexity import NonconvexProblemError
from cvxcases.solvers.cvxpy_adapter import get_solver_name
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, DEFAULT_TOL, require_data_error, require_tolerance

OWN_SOLVER_NAME = "CVXCASES"  # the name of our methods in `solver_stats`. As `solver`, it selects the default
UNSUPPORTED_KEYWORDS = {
    "requires_grad": "no derivative is kept. See cvxcases.sensitivity for the derivative of the value",
    "nlp": "only the optimum of a convex problem can be proved",
    "bibtex": "CVXPY prints citations only in its own solve",
}


class NamedSolver(NamedTuple):
    """The user's `solver` argument, which is a name or an instance, with its `name` in CVXPY and its own `options`."""

    solver: Any
    name: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """The fields are the arguments of `solve`, which documents them."""

    tol: float = DEFAULT_TOL
    data_error: float = DEFAULT_DATA_ERROR
    time_limit: float | None = None
    warm_start: bool = True
    verbose: bool = False
    gp: bool = False
    named_solver: NamedSolver | None = None

    def __post_init__(self) -> None:
        require_tolerance(self.tol)
        require_data_error(self.data_error)
        if self.time_limit is not None:
            require_time_limit(self.time_limit)


DEFAULT_SETTINGS = Settings()


def require_time_limit(time_limit: float) -> None:
    if not (isinstance(time_limit, Real) and time_limit > 0):
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")


def parse_solve_options(
    problem: cp.Problem,
    solver: Any,
    verbose: bool,
    gp: bool,
    *,
    qcp: bool = False,
    enforce_dpp: bool = False,
    ignore_dpp: bool = False,
    canon_backend: str | None = None,  # like `ignore_dpp`, it selects among CVXPY's canonicalizers, which are not used
    solver_verbose: bool | None = None,
    **solver_options: Any,
) -> NamedSolver | None:
    """Apply or refuse the keywords of `cvxpy.Problem.solve`. Any other keyword is an option of `solver`."""
    for keyword, reason in UNSUPPORTED_KEYWORDS.items():
        if solver_options.pop(keyword, False):
            raise ValueError(f"cvxcases does not support {keyword}=True: {reason}.")
    if qcp and not problem.is_dcp():  # CVXPY also ignores it for a convex problem
        raise NonconvexProblemError(
            "qcp=True accepts only a convex problem: write a quasiconvex one in its convex form."
        )
    if enforce_dpp and (ignore_dpp or not problem.is_dpp("dgp" if gp else "dcp", quad_form_dpp="qp")):
        raise cp.error.DPPError("enforce_dpp=True needs a problem that is DPP, and ignore_dpp=False.")

    if solver is None or str(solver).upper() == OWN_SOLVER_NAME:
        if solver_options or solver_verbose:
            keyword = min(solver_options, default="solver_verbose")
            raise TypeError(f"{keyword} is an option for a solver; name one, as in solve(solver='CLARABEL').")
        return None
    if verbose if solver_verbose is None else solver_verbose:
        solver_options["verbose"] = True
    return NamedSolver(solver, get_solver_name(solver), solver_options)
