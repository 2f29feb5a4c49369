"""Residuals of the KKT conditions, and the scales that they are relative to.

The *terms* of a condition are the magnitudes of its summands, added up. The *unit* of a variable is its characteristic
magnitude, as implied by the rows that contain it.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import TINY, Array, Vector, compute_inf_norm
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import ROUNDING_LEVEL

# Variable units add at most this multiple of a row's terms to its scale. With more, a large variable could mask the
# violation of a row that has a small constant.
MAX_ROW_SCALE_GROWTH = 10.0
CANCELLATION_WEIGHT = 1e-3  # in the KKT conditions of a case, the weight of terms that cancel in a residual's scale


class Residual(NamedTuple):
    """The largest residual of a condition: `relative` to its terms, its absolute `amount`, and its index `entry`."""

    relative: float = 0.0
    amount: float = 0.0
    entry: tuple[int, ...] = ()


def compute_max_residual(amount: Any, terms: Any) -> Residual:
    """Return the entry at which `amount / terms` is largest. A negative `amount` counts as zero, and nan as infinite.

    `amount` is a scalar or an array. `terms` is a scalar or has the same shape.
    """
    if isinstance(amount, float) and isinstance(terms, float) and math.isfinite(amount + terms):
        return Residual(float(amount) / (float(terms) + TINY), float(amount)) if amount > 0 else Residual()
    amount = np.asarray(amount)
    if not amount.size or amount.max() <= 0:
        return Residual()
    is_scalar_scale = not np.ndim(terms)  # then only the largest entry is divided
    ratios = amount if is_scalar_scale else amount / (terms + TINY)
    entry = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
    relative = float(ratios[entry]) / (float(terms) + TINY if is_scalar_scale else 1.0)
    return Residual(math.inf if math.isnan(relative) else relative, float(amount[entry]), entry)


class ConstraintResiduals(NamedTuple):
    """The KKT residuals of one constraint.

    `slackness` is the sum of `|multiplier * slack|`, in the units of the objective. `multiplier` is the largest
    magnitude of the constraint's multipliers.
    """

    label: str
    violation: Residual
    dual_violation: Residual = Residual()
    slackness: float = 0.0
    multiplier: float = 0.0


def measure_inequality(
    label: str, slack: Any, terms: Any, multiplier: Any, multiplier_terms: Any
) -> ConstraintResiduals:
    """Return the residuals of `slack >= 0`, relative to `terms`, and of `multiplier >= 0`, to `multiplier_terms`."""
    return ConstraintResiduals(
        label,
        violation=compute_max_residual(-slack, terms),
        dual_violation=compute_max_residual(-multiplier, multiplier_terms),
        slackness=float(np.abs(multiplier * slack).sum()),
        multiplier=compute_inf_norm(multiplier),
    )


def measure_equality(label: str, residual: Any, terms: Any, multiplier: Any) -> ConstraintResiduals:
    """Return the residuals of `residual == 0`, relative to `terms`. Its `multiplier` may have either sign."""
    return ConstraintResiduals(
        label, compute_max_residual(np.abs(residual), terms), multiplier=compute_inf_norm(multiplier)
    )


class SignCondition(NamedTuple):
    """The condition `values >= 0`, relative to `terms`.

    It is the constraint `label` in one of the primal and dual formulations, and the sign of a multiplier in the other.
    """

    label: str
    values: Any
    terms: Any


class ConeCondition(NamedTuple):
    """The second-order cone condition `|tail| <= head`, with its `violation`. `label` is as in `SignCondition`."""

    label: str
    violation: Residual


@dataclass
class KktMeasurements:
    """The KKT residuals of a case in one formulation: `checks` by constraint, and `stationarity` by variable.

    The primal and the dual formulation have the same KKT conditions: a slack of one is a multiplier of the other, and
    an equation of one is a stationarity condition of the other. A case adds each condition with both names, and
    `is_primal` selects the names under which it is recorded.
    """

    is_primal: bool
    checks: list[ConstraintResiduals] = field(default_factory=list)
    stationarity: dict[str, Residual] = field(default_factory=dict)

    def add_complementary_pair(self, primal: SignCondition, dual: SignCondition) -> None:
        """Record the complementary inequalities `primal` and `dual`."""
        slack, multiplier = (primal, dual) if self.is_primal else (dual, primal)
        self.checks.append(
            measure_inequality(slack.label, slack.values, slack.terms, multiplier.values, multiplier.terms)
        )

    def add_complementary_cones(
        self, primal: ConeCondition, dual: ConeCondition, inner_products: Any, head: Any
    ) -> None:
        """Record the complementary cone conditions `primal` and `dual`, whose points have those `inner_products`.

        `head` is the scalar part of whichever point is the multiplier in this formulation.
        """
        slack, multiplier = (primal, dual) if self.is_primal else (dual, primal)
        slackness = float(np.abs(inner_products).sum())
        self.checks.append(
            ConstraintResiduals(slack.label, slack.violation, multiplier.violation, slackness, compute_inf_norm(head))
        )

    def add_dual_equation(self, label: str, residual: Residual, variable: str, value: Any) -> None:
        """Record the `residual` of the dual's equation `label`, which is stationarity in the primal's `variable`.

        `value` is the value of that variable, and so the multiplier of the equation.
        """
        if self.is_primal:
            self.stationarity[variable] = residual
        else:
            self.checks.append(ConstraintResiduals(label, residual, multiplier=compute_inf_norm(value)))


def compute_variable_units(program: ConicProgram, x: Vector, default: float) -> Vector:
    """Return the unit of each variable at the feasible point `x`: the largest `terms_i / |A_ij|` over its rows.

    Solvers return zero as a tiny number, so a row such as `x >= 0` has no scale of its own. Units come first from the
    rows that have a constant, and then from the rows that share a variable with those. Any other variable has the unit
    `default`. No unit is below `|x|`.
    """
    magnitudes = program.slack.magnitudes
    entry_rows = program.entries.row
    units = np.zeros(x.size)
    terms = np.where(np.abs(program.b) > program.error_bounds.b, program.slack.compute_terms(x), 0.0)
    for _ in range(2):
        new_units = np.zeros(x.size)
        np.maximum.at(new_units, magnitudes.indices, terms.take(entry_rows) / magnitudes.data)
        units = np.where(units > 0, units, new_units)
        if units.all():
            break
        terms = compute_row_maxima(magnitudes, units)
    return np.maximum(np.where(units > 0, units, default), np.abs(x))


def compute_min_variable_units(program: ConicProgram, x: Vector) -> Vector:
    """Return, for each variable, the smallest `terms_i / |A_ij|` at `x` over its rows with a constant, or infinity."""
    magnitudes = program.slack.magnitudes
    min_units = np.full(x.size, np.inf)
    terms = np.where(np.abs(program.b) > program.error_bounds.b, program.slack.compute_terms(x), np.inf)
    np.minimum.at(min_units, magnitudes.indices, terms.take(program.entries.row) / magnitudes.data)
    return min_units


def compute_row_maxima(sizes: sp.csr_array, v: Vector) -> Vector:
    """Return `max_j sizes[i, j] v[j]` for each row `i`, or zero for an empty row."""
    maxima = np.zeros(sizes.shape[0])
    is_nonempty = sizes.indptr[1:] > sizes.indptr[:-1]
    maxima[is_nonempty] = np.maximum.reduceat(sizes.data * v.take(sizes.indices), sizes.indptr[:-1][is_nonempty])
    return maxima


def compute_row_scales(program: ConicProgram, x: Vector, unit: Vector) -> Vector:
    """Return the scale of each row's violation: its terms at the feasible `x`, plus its largest term at `x = unit`.

    If the row's constant exceeds its data error, the second part is at most `MAX_ROW_SCALE_GROWTH` times the first. A
    row whose written terms have cancelled has at least the magnitude of those terms.
    """
    terms = program.slack.compute_terms(x)
    unit_terms = compute_row_maxima(program.slack.magnitudes, unit)
    has_constant = np.abs(program.b) > program.error_bounds.b + 10 * ROUNDING_LEVEL * unit_terms
    scales = terms + np.where(has_constant, np.minimum(unit_terms, MAX_ROW_SCALE_GROWTH * terms), unit_terms)
    if program.written_error_bounds and program.data_error:
        written_terms = (program.error_bounds.A @ np.abs(x) + program.error_bounds.b) / program.data_error
        return np.maximum(scales, written_terms)
    return scales


def compute_cone_violations(
    program: ConicProgram, s: Vector, terms: Vector, is_measured: Array, *, dual: bool = False
) -> Vector:
    """Return the smallest fraction of `terms` by which `s` must move to lie in each cone, or its dual if `dual`.

    The result is stored at the first row of each cone where `is_measured`. It is zero in all other rows.
    """
    violations = np.zeros(len(s))
    for cone in program.cones:
        cone = cone.select_cones(is_measured[cone.rows[:, 0]])
        values, cone_terms = s[cone.rows], terms[cone.rows]
        if dual:
            values, cone_terms = cone.from_dual(values), np.abs(cone.from_dual(cone_terms))
        violations[cone.rows[:, 0]] = cone.compute_violation(values, cone_terms)
    return np.where(np.isnan(violations), np.inf, violations)
