"""`certify`, which verifies the solution of any solver, and `duality_gap`, which compares two optimal values."""

import math
from contextlib import suppress
from dataclasses import dataclass

import cvxpy as cp

from cvxcases.canonicalization.problems import build_unsolved_error, require_problem
from cvxcases.solving.certification import certify_any_solution
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.settings import Settings
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, DEFAULT_TOL


def certify(
    problem: cp.Problem,
    tol: float = DEFAULT_TOL,
    *,
    data_error: float = DEFAULT_DATA_ERROR,
    time_limit: float | None = None,
) -> Certificate:
    """Verify the solution that is stored on the variables and constraints of a problem.

    The status "optimal" is certified if the objective value is within `tol` of verified lower and upper bounds on the
    optimum, and the KKT conditions hold. The status "infeasible" or "unbounded" is certified if a ray proves it. The
    certificate applies to the model as it was written, before canonicalization.

    Parameters
    ----------
    problem : cvxpy.Problem
        A continuous convex problem that was solved by any solver, or a geometric program that was solved with
        ``gp=True``. It is not modified.
    tol : float, default 1e-6
        The relative tolerance, between 0 and 1.
    data_error : float, default 1e-12
        The error of each number in the data, relative to the terms that it was computed from. 0 treats it as exact.
    time_limit : float, optional
        The number of seconds after which the certificate is built from the best bounds so far. Canonicalization and a
        running iteration are not interrupted.

    Returns
    -------
    Certificate
        Whether the solution is certified, the reason, the bounds and the residuals.

    Raises
    ------
    ValueError
        If `problem` is unsolved, or is not convex and continuous.
    TooLargeError
        If computing the bounds would require more memory than is available.

    Examples
    --------
    >>> x = cp.Variable()
    >>> problem = cp.Problem(cp.Minimize(x**2), [x >= 1])
    >>> _ = problem.solve(solver="CLARABEL")
    >>> certify(problem).ok
    True
    >>> x.value = 1.1
    >>> certify(problem).reason.split(". ")[0]
    'the point is at fault: its value is 21% above the optimum'
    """
    settings = Settings(tol, data_error, time_limit)
    with enter_solve_context(problem, settings):
        return certify_any_solution(problem, settings)


@dataclass(frozen=True)
class Gap:
    """The difference between the optimal values of two problems, as returned by `duality_gap`.

    Attributes
    ----------
    absolute : float
        The absolute difference between the two values.
    relative : float
        `absolute` divided by the larger magnitude of the two values.
    """

    absolute: float
    relative: float


def duality_gap(primal: cp.Problem, dual: cp.Problem) -> Gap:
    """Return the difference between the optimal values of two solved problems.

    It compares the values that the solvers reported. Use `certify` to verify them.

    Parameters
    ----------
    primal, dual : cvxpy.Problem
        Two solved problems.

    Returns
    -------
    Gap
        The absolute and relative difference. If both values are certified as about zero, `relative` is at most the
        larger `gap` of their certificates.

    Raises
    ------
    ValueError
        If `primal` or `dual` is unsolved.
    """
    for name, problem in (("primal", primal), ("dual", dual)):
        require_problem(problem, name)
        if problem.value is None:
            raise build_unsolved_error(problem, name)
    if primal.value == dual.value:
        return Gap(0.0, 0.0)
    absolute = float(abs(primal.value - dual.value))
    relative = absolute / float(max(abs(primal.value), abs(dual.value))) if absolute < math.inf else absolute
    if DEFAULT_TOL < relative < math.inf:
        # The relative difference is large for any two approximations of zero.
        primal_gap = _compute_zero_optimum_gap(primal)
        if primal_gap < relative:
            relative = min(relative, max(primal_gap, _compute_zero_optimum_gap(dual)))
    return Gap(absolute, relative)


def _compute_zero_optimum_gap(problem: cp.Problem) -> float:
    """Return the certificate's `gap` if the optimum of `problem` is certified as about zero, and otherwise inf."""
    with suppress(ValueError):  # `certify` does not support this problem
        certificate = certify(problem)
        if certificate.ok and certificate.lower <= 0 <= certificate.upper:
            return certificate.gap
    return math.inf
