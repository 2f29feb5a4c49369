"""What `solve` and `certify` require of a built-in case. `cases.formulation.CaseFormulation` implements it."""

from typing import NamedTuple, Protocol

import cvxpy as cp

from cvxcases.solving.settings import Settings
from cvxcases.verification.certificate import Certificate


class SolveResult(NamedTuple):
    """The outcome of a solve whose values are on the problem. The reason of a failure ends with `failure_advice`."""

    certificate: Certificate
    solver_name: str
    iteration_count: int
    failure_advice: str | None = None
    canonicalization_time: float = 0.0


class Formulation(Protocol):
    def solve_problem(self, problem: cp.Problem, settings: Settings) -> SolveResult:
        """Store the best solution on `problem`: the structured method's, or else the general solver's."""

    def certify_values(self, problem: cp.Problem, tol: float, advice: str) -> Certificate | None:
        """Return the certificate for the values on `problem`, or None if the case has no closed form for it."""

    def record_solution(self, problem: cp.Problem) -> None:
        """Take the values on `problem` as its `result`."""

    def require_solver_memory(self) -> None:
        """Raise `TooLargeError` if a general solver would need more memory than is available."""


def get_formulation(problem: cp.Problem) -> Formulation | None:
    return getattr(problem, "_case", None)
