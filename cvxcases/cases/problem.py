"""The `cvxpy.Problem` that builders return."""

from __future__ import annotations

from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic

from cvxcases.canonicalization import internals
from cvxcases.canonicalization.internals import SolverStats
from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.canonicalization.problems import build_unsolved_error
from cvxcases.cases.formulation import CaseFormulation, Result
from cvxcases.solving.record import update_solve_record
from cvxcases.solving.settings import OWN_SOLVER_NAME
from cvxcases.solving.solve import METHOD
from cvxcases.verification.case import CaseSolution


class CachedData:
    """A case's data. Its cached properties are reused across Parameter values, but omitted from a pickle."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }


class CaseProblem(internals.DerivedProblem, Generic[Result]):
    """The ``cvxpy.Problem`` that a builder returns.

    Its default `solve` uses a method for the problem's structure, and its certificate needs no conic solver.

    Parameters
    ----------
    formulation : CaseFormulation
        The model. Only the builders create one.
    """

    _case: CaseFormulation[Any, Result]

    def __init__(self, formulation: CaseFormulation[Any, Result]) -> None:
        formulation.initialize_problem(self)

    def solve(self, *args: Any, **kwargs: Any) -> Any:
        """Solve the problem.

        With no solver named, or with ``method="cvxcases"``, this is ``cvxcases.solve``. Otherwise CVXPY and the named
        solver run as usual, and nothing is verified until ``certify``.

        Parameters
        ----------
        *args, **kwargs
            The arguments of ``cvxcases.solve``, or those of ``cvxpy.Problem.solve`` if a solver is named.

        Returns
        -------
        float
            The optimal value. By default, ``status`` is "optimal" only if the certificate is ``ok``.

        Raises
        ------
        TypeError
            If there is an option for a solver, but no solver.
        TooLargeError
            If a named solver would need more memory than is available.
        """
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        solver = args[0] if args else kwargs.get("solver")
        is_named = str(solver or OWN_SOLVER_NAME).upper() != OWN_SOLVER_NAME or "solver_path" in kwargs
        method = kwargs.pop("method", None) or (None if is_named else METHOD)
        if method == METHOD:
            super().solve(*args, method=method, **kwargs)
        else:
            self._solve_with_cvxpy(*args, method=method, **kwargs)
        return self.value

    @property
    def result(self) -> Result:
        """The primal and dual solution of the last solve, which is the same for a primal builder and its dual."""
        formulation = self._case
        if formulation.solution is None or self.status is None:
            raise build_unsolved_error(self)
        if formulation.solution.parameters.has_changed():
            raise ValueError("A Parameter has changed since problem was solved: call problem.solve() again.")
        with formulation.enter_numerical_context():
            return formulation.build_result(formulation.build_point(formulation.solution.values))

    @property
    def has_structured_method(self) -> bool:
        """Whether the default `solve` has a method for this problem's structure, before the general strategies."""
        return type(self._case).generate_candidates is not CaseFormulation.generate_candidates

    def unpack(self, solution: Any) -> None:
        """Store a solution as CVXPY does, and update `result`.

        Parameters
        ----------
        solution : cvxpy.reductions.solution.Solution
            The status, the values and the multipliers.
        """
        super().unpack(solution)
        self._case.record_solution(self)

    def __copy__(self) -> CaseProblem[Result]:
        return CaseProblem(copy(self._case))

    def __deepcopy__(self, memo: dict[int, Any]) -> CaseProblem[Result]:
        rebuild, arguments = self.__reduce__()
        return rebuild(*deepcopy(arguments, memo))

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        # CVXPY's ids could collide in another process, so the model is rebuilt from its data.
        solution = self.status and self._case.solution
        stats = self.solver_stats and replace(self.solver_stats, extra_stats=None)
        return _rebuild_problem, (type(self._case), self._case.data, solution, self.status, self.value, stats)

    def _solve_with_cvxpy(self, *args: Any, **kwargs: Any) -> None:
        with internals.clear_solution_on_error(self):
            self._case.reset_solution()
            self._case.require_solver_memory()
            super().solve(*args, **kwargs)
            while self._case.add_violated_cuts(self):
                super().solve(*args, **kwargs)
        update_solve_record(self, solution=self.solution, parameters=ParameterValues.from_problem(self))


def _rebuild_problem(
    formulation_type: type[Any],
    data: Any,
    solution: CaseSolution | None,
    status: str | None,
    value: float | None,
    stats: SolverStats | None,
) -> CaseProblem[Any]:
    problem = CaseProblem(formulation_type(data))
    if solution:
        problem._case.write_values(deepcopy(solution.values))
        problem._case.solution = solution
    internals.store_outcome(problem, status, value, stats)
    if solution:
        update_solve_record(problem, solution=problem.solution, parameters=solution.parameters)
    return problem
