"""Verification of a built-in case, whose KKT conditions and bounds have a closed form and need no conic program."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cvxpy as cp
import numpy as np

from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.canonicalization.problems import build_unsolved_error, get_multipliers
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.report import OptimalityReport, build_certificate
from cvxcases.verification.solution import verify_report

MAX_COPIED_ENTRY_COUNT = 4_000_000  # a larger solution is not copied, so `certify` recomputes its report

Point = TypeVar("Point")


@dataclass(frozen=True)
class CaseSolution:
    """The values of a solution by field name, and the Parameter values at which it was computed."""

    values: dict[str, Any]
    parameters: ParameterValues


class VerifiableCase(Generic[Point]):
    """The part of a case's formulation that its certificates depend on.

    A primal-dual point is an instance of the dataclass `point_type`. `fields` maps each of its field names to the CVXPY
    object that stores the value: a variable, a constraint for its multiplier, or one of a cone's `dual_variables`. A
    field that is not in `fields` keeps its default. `constraints` maps each label to its constraint.
    """

    point_type: Any
    fields: dict[str, Any]
    constraints: dict[str, cp.Constraint]
    solution: CaseSolution | None = None
    # Each point that `verify_point` has received since the last `store_point`, and its report, by the point's `id`.
    _point_reports: dict[int, tuple[Any, OptimalityReport]] | None = None
    _solution_report: tuple[CaseSolution, OptimalityReport] | None = None

    def build_report(self, point: Point) -> OptimalityReport | None:
        """Return the KKT conditions and the bounds at `point`, or None to use the verification for general problems."""
        return None

    def build_point(self, values: dict[str, Any]) -> Point:
        """Return the point whose fields have `values`, with scalars converted to `float`."""
        return self.point_type(**{name: value if np.ndim(value) else float(value) for name, value in values.items()})

    def verify_point(self, point: Point, tol: float, advice: str) -> Certificate:
        """Return the certificate for a `point` from a structured method, before it is stored on the problem."""
        report = self.build_report(point)
        assert report is not None, "A case with a structured method must define build_report."
        self._point_reports = (self._point_reports or {}) | {id(point): (point, report)}
        return build_certificate(report, tol, advice)

    def verify_values(
        self, problem: cp.Problem, tol: float, advice: str, reference_point: Point | None = None
    ) -> Certificate | None:
        """Return the certificate for the values on `problem`, or None if there is no closed form.

        Inaccurate values give loose bounds. They are intersected with the bounds at `reference_point`, which can then
        show the size of the error. The reason of a failure ends with `advice`.
        """
        if any(variable.value is None for variable in problem.variables()):
            raise build_unsolved_error(problem)
        for label, constraint in self.constraints.items():
            get_multipliers(constraint, label)  # raises if one is missing
        values = self.read_values()
        report = self._get_cached_report(values) or self.build_report(self.build_point(values))
        if report is None:
            return None
        if reference_point is not None:
            report = report.intersect_bounds(self.build_report(reference_point) or report)
        return verify_report(problem, report, tol, advice)

    def has_cached_report(self) -> bool:
        """Return whether the values on the problem are still those of the last `store_point`."""
        return self._get_cached_report(self.read_values()) is not None

    def store_point(self, problem: cp.Problem, point: Point) -> None:
        """Store `point` in the variables and multipliers of `problem`, and cache its report for `verify_values`."""
        point_and_report = (self._point_reports or {}).get(id(point))
        self.write_values(vars(point))
        self.record_solution(problem)
        # The report is cached only if the values were copied, because the user may modify them in place.
        if point_and_report and self.solution and _is_small_enough_to_copy(self.solution.values):
            self._solution_report = self.solution, point_and_report[1]

    def record_solution(self, problem: cp.Problem) -> None:
        """Record the current values of `problem` as `solution`, the source of its `result`, and clear the caches."""
        self.solution = self._solution_report = self._point_reports = None
        values = self.read_values()
        if all(value is not None for value in values.values()):
            if _is_small_enough_to_copy(values):
                values = {name: np.copy(value) for name, value in values.items()}
            self.solution = CaseSolution(values, ParameterValues.from_problem(problem))

    def read_values(self) -> dict[str, Any]:
        """Return the value that the problem currently stores for each field."""
        return {name: leaf.value for name, leaf in self._get_leaves().items()}

    def write_values(self, values: dict[str, Any]) -> None:
        """Store each field of `values` in its variable or multiplier."""
        for name, leaf in self._get_leaves().items():
            leaf.save_value(np.reshape(values[name], leaf.shape)[()])

    def _get_cached_report(self, values: dict[str, Any]) -> OptimalityReport | None:
        """Return the report that `store_point` cached, or None if `values` or a Parameter has changed since then."""
        if self._solution_report is None:
            return None
        solution, report = self._solution_report
        if solution is not self.solution or solution.parameters.has_changed():
            return None
        return report if all(np.array_equal(value, solution.values[name]) for name, value in values.items()) else None

    def _get_leaves(self) -> dict[str, cp.Variable]:
        """Return the variable or dual variable that stores each field, by field name."""
        return {
            name: source.dual_variables[0] if isinstance(source, cp.Constraint) else source
            for name, source in self.fields.items()
        }


def _is_small_enough_to_copy(values: dict[str, Any]) -> bool:
    return sum(map(np.size, values.values())) <= MAX_COPIED_ENTRY_COUNT
