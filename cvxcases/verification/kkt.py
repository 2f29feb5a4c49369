"""The KKT conditions of any problem, measured at the values on its variables and constraints."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import EPS, TINY, Array, Vector, compute_inf_norm
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.geometric import exponentiate_bounds
from cvxcases.canonicalization.problems import MissingMultiplierError, get_multipliers
from cvxcases.core.cones import Nonnegative
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.verification.cross_check import (
    evaluate_objective,
    evaluate_slack,
    find_miscompiled_affine_row,
    find_miscompiled_row,
    find_nonaffine_constraints,
)
from cvxcases.verification.inner_programs import InnerSolver, compute_inner_minimum
from cvxcases.verification.interpretation import Interpretation
from cvxcases.verification.report import OptimalityReport
from cvxcases.verification.residuals import (
    ConstraintResiduals,
    Residual,
    compute_cone_violations,
    compute_max_residual,
    compute_row_scales,
)
from cvxcases.verification.tolerance import ToleranceScales
from cvxcases.verification.weak_duality import enclose_objective

# The Lagrangian is minimized over this fraction of each variable's magnitude. A smaller radius would attribute the
# curvature of a smooth atom to an error in the multipliers, and a larger one a distant nondifferentiable point.
NEIGHBORHOOD_RADIUS = 1e-2
MAX_LOGARITHM = -np.log(np.finfo(float).smallest_normal)  # the largest `|log(x)|` for a normal float `x`


# Given a program and a starting point, it proposes minimizers of that program, the cheapest first.
AuxiliarySolver = Callable[[ConicProgram, Iterate], Iterable[Iterate]]


class CompletedMultipliers(NamedTuple):
    """The user's multipliers with the auxiliary ones filled in, their stationarity, and the dual value."""

    z: Vector
    stationarity: dict[str, Residual]
    dual_value: float

    @property
    def error(self) -> float:
        return max(residual.relative for residual in self.stationarity.values())


class KktConditions:
    """The user's values, measured in the rows of the conic program.

    The verified solution `(x, z)` supplies what the user has no value for: the auxiliary variables of atoms, their
    multipliers, and those of attributes. It also sets every scale, so wrong values cannot widen the tolerance.
    If the user's multipliers are not the verified ones, other auxiliary multipliers may be needed. A solver's unrefined
    `iterate` proposes some, and then `solve_auxiliary_program` does.
    """

    def __init__(
        self,
        problem: cp.Problem,
        interpretation: Interpretation,
        tol: float,
        solve_inner_program: InnerSolver,
        solve_auxiliary_program: AuxiliarySolver | None = None,
        iterate: Iterate | None = None,
    ) -> None:
        self.interpretation, self.tol = interpretation, tol
        self._solve_auxiliary_program = solve_auxiliary_program
        self._iterate = iterate
        self.model = model = interpretation.model
        self.program = program = interpretation.program
        self.labels = model.labels
        self._minimize = partial(compute_inner_minimum, solve_inner_program)
        self._evaluate = model.build_evaluation(None, self._minimize)
        self.value = evaluate_objective(model, self._evaluate)
        self.summary = interpretation.summarize_bounds(tol)
        self.scale = self.summary.compute_kkt_scale(self.value)
        self.x, self.dual_x, self.z = interpretation.bounds.get_solution()
        self.units = self.summary.variable_units

        self.missing_multiplier = ""  # the message, if a constraint has none
        self.has_user_multiplier = model.mask_constraint_rows(model.multiplier_offsets)
        self.user_multipliers = self._read_multipliers(problem)
        self._replace_hermitian_multipliers()

        # A difference of logarithms is relative already.
        self.terms = (
            np.ones(len(self.z))
            if model.is_logarithmic
            else compute_row_scales(interpretation.scale_program, self.x, self.units)
        )
        self._point = np.where(model.columns.copies > 0, model.read_point(), self.x)
        self.s = program.b - program.A @ self._point
        # The auxiliary columns hold the verified point, so the slack of a row that has one comes from its expression.
        evaluated_indices = sorted(find_nonaffine_constraints(model) & model.multiplier_offsets.keys())
        if evaluated_indices:
            user_slack = evaluate_slack(model, self._evaluate, evaluated_indices)
            self.s = np.where(model.mask_constraint_rows(evaluated_indices), user_slack, self.s)
        for index, constraint in enumerate(model.constraints):
            if index not in model.multiplier_offsets:
                self._evaluate.record_violations(constraint, [constraint])
        self.s[self.s == np.inf] = 1.0  # as in the program's row for a bound at infinity
        # For each row, the index of its constraint or attribute, or -1 inside an atom.
        self.groups = np.array(model.constraint_index_by_row)
        for index, attribute in enumerate(model.attributes, start=len(self.labels)):
            self.groups[attribute.rows] = index

    def skip_auxiliary_solves_unless_optimal(self) -> None:
        """Spend no solve on the multipliers of a point whose value already fails."""
        if not self.summary.compute_spread(self.value) <= self.summary.compute_allowed_error(self.value, self.tol):
            self._solve_auxiliary_program = None

    def build_report(self) -> OptimalityReport:
        program, summary, sense = self.program, self.summary, self.model.sense
        is_measured, lead_rows = self.groups >= 0, program.lead_rows
        violation = compute_cone_violations(program, self.s, self.terms, is_measured)
        z, stationarity, dual_value = self.completed_multipliers
        # A multiplier is negligible if its term is. A row that is all zero uses the other rows of its cone.
        terms = np.where(self.terms > 0, self.terms, np.bincount(lead_rows, self.terms, len(z))[lead_rows])
        dual_terms = np.abs(z) + self.scale / np.where(terms > 0, terms, 1.0)
        dual_violation = compute_cone_violations(program, z, dual_terms, self.has_user_multiplier, dual=True)
        products = np.abs(np.bincount(lead_rows, np.where(is_measured, z * self.s, 0.0), len(z)))
        labels = [*self.labels, *(attribute.label for attribute in self.model.attributes)]
        slackness = np.bincount(self.groups + 1, products, len(labels) + 1)[1:]
        multipliers = np.zeros(len(labels) + 1)
        np.maximum.at(multipliers, self.groups + 1, np.abs(z))
        primal_maxima = self._find_group_maxima(violation, self.terms)
        dual_maxima = self._find_group_maxima(dual_violation, dual_terms)
        checks = [
            *map(ConstraintResiduals, labels, primal_maxima, dual_maxima, slackness.tolist(), multipliers[1:].tolist()),
            *self._check_domains(),
        ]
        lower, upper = sorted((sense * summary.lower, sense * summary.upper))
        report = OptimalityReport(
            checks,
            stationarity,
            sense * self.value,
            sense * dual_value,
            lower,
            upper,
            summary.scales,
            self.interpretation.backward_error,
            kkt_scale=self.scale,
            infeasibility_gain=self._bound_infeasibility_gain(violation > 0) / 2,
        )
        return _convert_logarithmic_report(report, self.model.read_point()) if self.model.is_logarithmic else report

    def _bound_infeasibility_gain(self, is_violated: Array) -> float:
        """Return a bound on how much the violations lower the optimum: the point can have its value by coincidence.

        By weak duality, any verified dual point gives one: its weighted violations, plus its own suboptimality.
        """
        if not is_violated.any():
            return 0.0
        gains = []
        for z, suboptimality in [(self.z, 0.0), *self.interpretation.bounds.list_verified_multipliers()]:
            products = np.bincount(self.program.lead_rows, np.where(self.groups >= 0, z * self.s, 0.0), len(z))
            gains.append(float(-np.minimum(products, 0.0)[is_violated].sum()) + suboptimality)
        return min(gains)

    def find_miscompiled_affine_expression(self) -> str | None:
        """Return an affine constraint whose own expression disagrees with the program. It needs no accurate point."""
        row = find_miscompiled_affine_row(self.model, self.model.multiplier_offsets, self.units)
        return None if row is None else f"'{self.labels[self.model.constraint_index_by_row[row]]}'"

    def find_miscompiled_expression(self) -> str | None:
        """Return the constraint or objective whose own expression disagrees with the program at the user's point."""
        model, summary = self.model, self.summary
        # Auxiliary variables, such as those of `cumsum`, have values only at the verified point.
        is_verified_point = np.allclose(self._point, self.x, rtol=4 * EPS, atol=0.0)
        allowed_errors = self.tol * self.terms
        if not is_verified_point:
            allowed_errors = np.where(model.auxiliary_terms > 0, np.inf, allowed_errors)
        row = find_miscompiled_row(model, self._point, self._evaluate, self.units, allowed_errors)
        if row is not None:
            return f"'{self.labels[model.constraint_index_by_row[row]]}'"
        return (
            "the objective"
            if self.value < summary.lower - summary.compute_allowed_error(self.value, self.tol)
            else None
        )

    @cached_property
    def completed_multipliers(self) -> CompletedMultipliers:
        """The first completion of the user's multipliers that is stationary to `tol`, or else the best one."""
        best = self._complete_with_verified_multipliers()
        if best.error > self.tol and self._iterate is not None:
            best = min(best, self._complete_multipliers(self._iterate.x, self._iterate.z), key=lambda each: each.error)
        if best.error <= self.tol or self._solve_auxiliary_program is None or not np.isfinite(best.z).all():
            return best
        is_auxiliary = ~self.has_user_multiplier
        for iterate in self._solve_auxiliary_program(*self._build_auxiliary_program()):
            z = np.zeros(len(self.z))
            z[is_auxiliary] = (self.scale or 1.0) * iterate.z[: np.count_nonzero(is_auxiliary)]
            completed = self._complete_multipliers(DoubleDouble.from_sum(self.x, iterate.x.value), z)
            best = min(best, completed, key=lambda each: each.error)
            if best.error <= self.tol:
                break
        return best

    def _complete_multipliers(self, x: DoubleDouble, z: Vector) -> CompletedMultipliers:
        """Measure the user's multipliers together with the auxiliary ones in `z`, at the proposed minimizer `x`."""
        auxiliary = self.program.shift_into_cones(z, dual=True)
        return self._measure_stationarity(x, np.where(self.has_user_multiplier, self.user_multipliers, auxiliary))

    def _build_auxiliary_program(self) -> tuple[ConicProgram, Iterate]:
        """Return the Lagrangian over the rows that have no user multiplier, and the verified solution in those rows.

        Its variable is the step from `x`, which a box keeps small, and its objective is divided by `scale`.
        """
        program, is_auxiliary = self.program, ~self.has_user_multiplier
        z = np.where(is_auxiliary, 0.0, program.shift_into_cones(self.user_multipliers, dual=True))
        gradient = program.gradient(DoubleDouble.from_sum(np.r_[self.x, z])).value
        shifted = replace(program, b=program.slack(DoubleDouble.from_sum(self.x)).value).select_rows(is_auxiliary)
        box = sp.diags_array(1 / (NEIGHBORHOOD_RADIUS * self.units + TINY), format="csr")[self.model.columns.copies > 0]
        box_cone = Nonnegative(len(shifted.b) + np.arange(2 * box.shape[0])[:, None])
        A = sp.vstack([shifted.A, box, -box], format="csr")
        b = np.r_[shifted.b, np.ones(len(box_cone.rows))]
        scale = self.scale or 1.0
        auxiliary_program = ConicProgram(program.P / scale, gradient / scale, 0.0, A, b, (*shifted.cones, box_cone))
        start_z = np.r_[self.z[is_auxiliary] / scale, np.zeros(len(box_cone.rows))]
        return auxiliary_program, Iterate.from_zeros(auxiliary_program)._replace(s=b, z=start_z)

    def _read_multipliers(self, problem: cp.Problem) -> Vector:
        """Return `z` on the rows that have a usable multiplier, and clear `has_user_multiplier` on the others."""
        model = self.model
        try:
            multipliers = [get_multipliers(model.constraints[k], self.labels[k]) for k in model.multiplier_offsets]
        except MissingMultiplierError as error:
            self.has_user_multiplier[:] = False
            self.missing_multiplier = str(error)
            return np.zeros(len(model.constraint_index_by_row))
        if model.is_repeated:  # CVXPY keeps the multiplier of only one copy
            ids = [constraint.id for constraint in problem.constraints]
            self.has_user_multiplier &= ~model.mask_rows_where(lambda constraint: ids.count(constraint.id) > 1)
        return model.multipliers.gather(array for arrays in multipliers for array in arrays)

    def _replace_hermitian_multipliers(self) -> None:
        """CVXPY reads a Hermitian multiplier from half of a real one, so only half of its digits are right.

        If it agrees with the verified one to that many digits, the verified one is measured instead.
        """
        for index in set(self.model.constraint_index_by_row[self.model.is_hermitian].tolist()):
            rows, layout = self.model.constraint_index_by_row == index, self.model.multipliers
            verified = layout.gather(layout.scatter(self.z))[rows]
            difference = compute_inf_norm(self.user_multipliers[rows] - verified)
            if difference <= np.sqrt(self.tol) * compute_inf_norm(verified):
                self.has_user_multiplier[rows] = False

    def _find_group_maxima(self, fractions: Vector, terms: Vector) -> list[Residual]:
        """Return the largest residual of each group. Only the largest of all is traced to its entry."""
        maxima = [Residual()] * (len(self.labels) + len(self.model.attributes))
        rows = np.flatnonzero(fractions)
        rows = rows[np.argsort(fractions[rows])]
        for group, row in dict(zip(self.groups[rows].tolist(), rows.tolist(), strict=True)).items():
            entry = self.model.locate_row(row) if row == rows[-1] else ()
            maxima[group] = Residual(float(fractions[row]), float(fractions[row] * terms[row]), entry)
        return maxima

    def _check_domains(self) -> list[ConstraintResiduals]:
        """Return each argument's distance from its atom's domain, relative to its magnitude at a typical point."""
        if not self._evaluate.domain_violations:
            return []
        step = self.units * np.random.default_rng(0).uniform(0.5, 1.0, self.units.size)
        evaluate_moved = self.model.build_evaluation(
            self.model.unpack_values(self.model.read_point() + step), self._minimize
        )
        checks = []
        for atom, argument, distance in self._evaluate.domain_violations:
            typical_magnitude = compute_inf_norm(np.nan_to_num(evaluate_moved(argument)))
            magnitude = typical_magnitude + compute_inf_norm(self._evaluate(argument))
            name = type(atom).__name__.removesuffix("Approx").lower()
            checks.append(ConstraintResiduals(f"domain of {name}", compute_max_residual(distance, magnitude)))
        return [check for check in checks if check.violation.relative > 1e-14]

    def _complete_with_verified_multipliers(self) -> CompletedMultipliers:
        z = np.where(self.has_user_multiplier, self.user_multipliers, self.z)
        bounds = self.interpretation.bounds
        if not (np.isfinite(self.summary.lower) and (z == self.z).all()):
            return self._measure_stationarity(self.dual_x, z)
        # These are the verified multipliers, as after `solve`, so their gradient has been measured already.
        minimum = self.summary.lower
        residual = max(self._compute_lagrangian_excess(z, minimum), Residual(bounds.lower.backward_error))
        return CompletedMultipliers(z, {"": residual}, minimum)

    def _compute_lagrangian_excess(self, z: Vector, minimum: float) -> Residual:
        """Return how far the Lagrangian at the user's point is above its `minimum`."""
        is_measured = self.groups >= 0
        return compute_max_residual(self.value - z[is_measured] @ self.s[is_measured] - minimum, self.scale)

    def _measure_stationarity(self, x: DoubleDouble, z: Vector) -> CompletedMultipliers:
        """Measure the gradient of the Lagrangian at `x`, and how much lower it is there than at the user's point."""
        program = self.program
        xz = np.concatenate([x.value, z])
        gradient = np.abs(program.gradient.G @ xz + program.c)
        if program.written_error_bounds:
            gradient = np.maximum(gradient - program.bound_gradient_error(xz), 0.0)
        fractions = gradient / (program.gradient.compute_terms(xz) + self.scale / (self.units + TINY) + TINY)
        fractions = np.where(np.isnan(fractions), np.inf, fractions)
        minimum = enclose_objective(program, x).value - z @ program.slack(x).value
        residuals = {"": self._compute_lagrangian_excess(z, minimum)}
        column = int(fractions.argmax())
        name, entry = self.model.locate_column(column)
        slope = Residual(float(fractions[column]), float(gradient[column]), entry)
        residuals[name] = max(slope, residuals.get(name, slope))
        return CompletedMultipliers(z, residuals, float(minimum))


def _convert_logarithmic_report(report: OptimalityReport, point: Array) -> OptimalityReport:
    """Convert a report on the logarithm of a geometric program to one on its value. Multipliers keep their scale."""
    overflow = compute_max_residual(np.abs(point) - MAX_LOGARITHM, 1.0)
    value, dual_value = np.exp([report.value, report.dual_value]).tolist()
    lower, upper = exponentiate_bounds(report.lower, report.upper)
    checks = report.checks
    if overflow.amount:
        checks = [*checks, ConstraintResiduals("range of a float", overflow)]
    return replace(
        report,
        checks=checks,
        value=value,
        dual_value=dual_value,
        lower=lower,
        upper=upper,
        scales=ToleranceScales(),
        backward_error=max(report.backward_error, 2 * EPS),  # each logarithm is rounded, and so is its offset
        infeasibility_gain=value * report.infeasibility_gain,
    )
