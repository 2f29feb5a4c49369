"""`shadow_prices` and `sensitivity`: the slopes of the optimal value in each constraint, bound and Parameter."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector, compute_entry_rows
from cvxcases._utils.tables import Table, TableDisplayMixin, format_cell, format_entry_name, truncate_table
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.geometric import LogProblem, compute_constraint_sides
from cvxcases.canonicalization.layout import Layout
from cvxcases.canonicalization.problems import ELEMENTWISE_CONSTRAINTS, MULTIPLIER_SIGNS, list_expressions
from cvxcases.duality.continuous_model import ContinuousModel, build_continuous_model
from cvxcases.duality.mappings import ByObject, NumericReport, TabularReport, iterate_labeled_entries, unwrap_arrays
from cvxcases.duality.multipliers import (
    compute_verified_optimum,
    describe_missing_multiplier,
    require_usable_multipliers,
)
from cvxcases.duality.sensitivity.data_changes import ParameterDifferentiator, Perturbation, build_rhs_perturbation
from cvxcases.duality.sensitivity.slopes import compute_slopes
from cvxcases.solving.auxiliary_programs import build_evaluation
from cvxcases.solving.context import enter_solve_context
from cvxcases.solving.elastic import compute_relaxation_direction
from cvxcases.verification.cross_check import evaluate_slack
from cvxcases.verification.tolerance import DEFAULT_TOL

FIELDS = ("slack", "up", "down", "increase", "decrease")
MAX_REPORT_ROWS = 20
BISECTION_COUNT = 60
UNKNOWN_SLOPE_REASON = (
    "A slope is nan where a constraint is too close to binding to classify, or where finite differences with "
    "decreasing steps did not converge: the slope may be infinite, or the model may be invalid in that direction."
)
UNKNOWN_RANGE_REASON = (
    "A range is nan where the optimal value is not linear in the change, or its endpoint could not be computed."
)


@dataclass(frozen=True, repr=False)
class Sensitivity(TableDisplayMixin):
    """The slack, the one-sided slopes and their ranges for one constraint, declared bound or Parameter.

    Each numeric attribute has the shape of that constraint, variable or Parameter, as in `duals`.

    Attributes
    ----------
    label : str
        The label of the constraint, or the name of the variable or Parameter.
    slack : float or numpy.ndarray
        The distance to the constraint's or bound's limit. It is 0 where that binds, and NaN for a Parameter.
    up : float or numpy.ndarray
        The slope of the optimal value for an increase. It is infinite if any increase makes the model infeasible.
    down : float or numpy.ndarray
        The slope of the optimal value for a decrease. It is infinite if any decrease makes the model infeasible.
    increase : float or numpy.ndarray
        The largest increase for which `up` is valid.
    decrease : float or numpy.ndarray
        The largest decrease for which `down` is valid.
    reason : str
        The explanation of any NaN among the slopes and the ranges.
    """

    label: str
    slack: Any
    up: Any
    down: Any
    increase: Any
    decrease: Any
    reason: str

    @property
    def note(self) -> str:  # type: ignore[override]
        """The text that is printed below the table: `reason`, without the explanation of NaN ranges."""
        return self.reason.removesuffix(UNKNOWN_RANGE_REASON).strip()

    def _iterate_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield the label, the index and the values of `FIELDS` for each entry."""
        columns = (iterate_labeled_entries(self.label, getattr(self, name)) for name in FIELDS)
        for cells in zip(*columns, strict=True):
            label, index, _ = cells[0]
            yield label, index, *(value for _, _, value in cells)

    def _build_table(self) -> Table:
        return _build_sorted_table([*self._iterate_rows()])


class SensitivityReport(TabularReport):
    """A read-only mapping to a `Sensitivity`, from a constraint, variable or Parameter, or from its label or name.

    `sensitivity` returns it. Each item is computed when it is first looked up.

    Attributes
    ----------
    note : str
        The text that is printed below the table. It says whether integers were fixed, and explains the NaN slopes of
        the items that have been looked up.
    """

    def __getitem__(self, key: Any) -> Sensitivity:
        item: Sensitivity = super().__getitem__(key)
        if item.note not in self.note:
            self.note = f"{self.note} {item.note}".lstrip()
        return item

    def _iterate_value_rows(self, label: str, value: Sensitivity) -> Iterator[tuple[Any, ...]]:
        return value._iterate_rows()

    def _build_table(self) -> Table:
        return _build_sorted_table(self._list_rows())


def shadow_prices(problem: cp.Problem) -> ByObject:
    """Return the slope of the optimal value for an increase in each constraint's constant side.

    If both sides contain variables, the slope is in a constant that is added to the larger side of an inequality, or
    to the right side of an equality. For a cone it is the slope in `B`, where `args - B` lies in the cone. Where the
    optimal value is not differentiable, it is the right derivative, which is infinite if any increase makes the model
    infeasible. It is computed from a verified optimum, and not from the multipliers that a solver stored.

    Parameters
    ----------
    problem : cvxpy.Problem
        Any convex problem, solved by any solver. In a mixed-integer one, the integers are fixed at their solved values.

    Returns
    -------
    ByObject
        A read-only mapping by constraint or label, like that of `duals`. Each price is computed when it is looked up.

    Raises
    ------
    ValueError
        If `problem` is unsolved, a Parameter has changed since the solve, or a constraint has no usable multiplier.
    cvxpy.SolverError
        If the optimum cannot be verified, or a price that is looked up cannot be computed.

    Examples
    --------
    >>> power = cp.Variable(3, bounds=[0, np.array([100, 50, 200])])
    >>> problem = cp.Problem(cp.Minimize([20, 35, 80] @ power), [(cp.sum(power) == 150).set_label("demand")])
    >>> _ = problem.solve()
    >>> shadow_prices(problem)
    entry   shadow price
    demand  80
    """
    with enter_solve_context(problem):
        continuous_model = build_continuous_model(problem, fixes_integers=True)
        require_usable_multipliers(continuous_model)
        analysis = SensitivityAnalysis(continuous_model)
    prices = (
        (constraint, label, partial(analysis.compute_price, constraint, label, index))
        for constraint, label, index in continuous_model.list_constraints()
    )
    return NumericReport(prices, ["shadow price"], continuous_model.note)


def sensitivity(problem: cp.Problem) -> SensitivityReport:
    """Return the slack, the one-sided slopes and their ranges for each constraint, declared bound and Parameter.

    The slopes are in the constant side, as in `shadow_prices`, with one entry changed at a time. Of a variable's two
    bounds, the nearer one changes, or both if they are equal. A range is the entire interval on which the optimal
    value is linear, even if the basis changes within it. Only a linear program has ranges.

    Parameters
    ----------
    problem : cvxpy.Problem
        Any convex problem, solved by any solver. In a mixed-integer one, the integers are fixed at their solved values.

    Returns
    -------
    SensitivityReport
        A read-only mapping to `Sensitivity` items. It prints the binding entries first, and has `to_pandas()`.

    Raises
    ------
    ValueError
        If `problem` is unsolved, or a Parameter has changed since the solve.
    cvxpy.SolverError
        If the optimum cannot be verified.

    Examples
    --------
    >>> power = cp.Variable(3, bounds=[0, np.array([100, 50, 200])])
    >>> problem = cp.Problem(cp.Minimize([20, 35, 80] @ power), [(cp.sum(power) == 150).set_label("demand")])
    >>> _ = problem.solve()
    >>> sensitivity(problem)["demand"]
    entry   slack  up  down  increase  decrease
    demand  0      80  35    200       50
    """
    with enter_solve_context(problem):
        continuous_model = build_continuous_model(problem, fixes_integers=True)
        analysis = SensitivityAnalysis(continuous_model)
    items = (
        (key, label, partial(analysis.compute_sensitivity, label, build_target))
        for key, label, build_target in analysis.iterate_report_entries()
    )
    return SensitivityReport(items, FIELDS, continuous_model.note)


ArraySpec = tuple[tuple[int, ...], bool]  # the shape of an array, and whether it is complex


class SensitivityTarget(NamedTuple):
    """A constraint, declared bound or Parameter, with a direction for each real component of its arrays."""

    array_specs: list[ArraySpec]
    build_perturbation: Callable[[float], Perturbation] | None  # takes the sign of the change. None without multipliers
    compute_slack: Callable[[], Vector]
    slope_factors: Vector | float = 1.0  # convert the program's slopes to the user's units


def _reshape_components(array_specs: list[ArraySpec], components: Vector) -> Any:
    """Return the real vector `components` as a number, an array or a list of arrays, as in `array_specs`."""
    components = components + 0.0  # converts -0.0 to 0.0
    arrays = []
    start = 0
    for shape, is_complex in array_specs:
        stop = start + math.prod(shape) * (2 if is_complex else 1)
        arrays.append(components[start:stop].view(complex if is_complex else float).reshape(shape))
        start = stop
    return unwrap_arrays(arrays)


def _list_array_specs(layout: Layout, start: int, stop: int) -> list[ArraySpec]:
    return list(zip(layout.shapes[start:stop], layout.is_complex[start:stop], strict=True))


def _get_constant_side_sign(constraint: cp.Constraint) -> float:
    """Return the factor that converts a multiplier's direction in `b` to an increase of the constant side."""
    if isinstance(constraint, ELEMENTWISE_CONSTRAINTS) and len(constraint.args) == 2:
        left, right = constraint.args
        if not right.is_constant() and left.is_constant():
            return -1.0
    return MULTIPLIER_SIGNS[type(constraint)]


TargetBuilder = Callable[[], SensitivityTarget]


class SensitivityAnalysis:
    """The optimum, and a snapshot of the model state that later look-ups need and that the next solve would change."""

    def __init__(self, continuous_model: ContinuousModel) -> None:
        self.continuous_model = continuous_model
        self.optimum = compute_verified_optimum(continuous_model)
        self.model = model = self.optimum.model
        self._bound_rows = {
            id(variable): model.get_attribute_rows(model_variable)
            for variable, model_variable in continuous_model.list_bounded_variables()
        }
        self._has_infinite_rhs = model.has_infinite_bound
        self._differentiator = ParameterDifferentiator(continuous_model, self.optimum)
        point = model.unpack_values(self.optimum.x)
        self._geometric_sides: dict[int, tuple[Array, Array]] = {}
        if isinstance(continuous_model.problem, LogProblem):
            self._geometric_sides = compute_constraint_sides(continuous_model.original, continuous_model.problem, point)
        self._expression_slack = self.optimum.s
        if model.nonaffine_constraints:
            # An atom's epigraph variable may absorb some of the slack, so evaluate the user's expressions instead.
            evaluated_slack = evaluate_slack(model, build_evaluation(model, point), model.nonaffine_constraints)
            is_nonaffine = model.mask_constraint_rows(model.nonaffine_constraints)
            self._expression_slack = np.where(is_nonaffine, evaluated_slack, self.optimum.s)

    def iterate_report_entries(self) -> Iterator[tuple[Any, str, TargetBuilder]]:
        """Yield each constraint, bounded variable and Parameter, its label, and a function that builds its target."""
        for constraint, label, index in self.continuous_model.list_constraints():
            yield constraint, label, partial(self._build_constraint_target, constraint, index)
        for variable, model_variable in self.continuous_model.list_bounded_variables():
            yield variable, variable.name(), partial(self._build_bound_target, variable, model_variable)
        for parameter in self._differentiator.parameters:
            yield parameter, parameter.name(), partial(self._build_parameter_target, parameter)

    def compute_price(self, constraint: cp.Constraint, label: str, index: int) -> Any:
        """Return the slopes for an increase in `constraint`, which has `index` in the model.

        Raise `SolverError` if one is unknown.
        """
        layout = self.model.multipliers
        start, stop = self._get_multiplier_range(constraint, index)
        up = _get_constant_side_sign(constraint) * self._two_sided_slopes[layout.starts[start] : layout.starts[stop]]
        if np.isnan(up).any():
            with enter_solve_context(self.continuous_model.original), self.optimum.worker:
                target = self._build_constraint_target(constraint, index)
                assert target.build_perturbation is not None
                up, _ = compute_slopes(self.optimum, target.build_perturbation(1.0), with_ranges=False)
        if np.isnan(up).any():
            raise cp.SolverError(
                f"A shadow price of '{label}' is unknown; sensitivity(problem) reports the others. "
                f"{UNKNOWN_SLOPE_REASON}"
            )
        slopes = self.model.sense * self._compute_slope_factors(constraint) * up
        return _reshape_components(_list_array_specs(layout, start, stop), slopes)

    def compute_sensitivity(self, label: str, build_target: TargetBuilder) -> Sensitivity:
        """Return the slack, slopes and ranges of the constraint, declared bound or Parameter `label`."""
        with enter_solve_context(self.continuous_model.original), self.optimum.worker:
            target = build_target()
            slack = target.compute_slack()
            if target.build_perturbation is None:
                return Sensitivity(label, **dict.fromkeys(FIELDS, math.nan), reason=describe_missing_multiplier(label))
            with_ranges = not self.model.is_logarithmic
            up, increase = compute_slopes(self.optimum, target.build_perturbation(1.0), with_ranges=with_ranges)
            down, decrease = compute_slopes(self.optimum, target.build_perturbation(-1.0), with_ranges=with_ranges)
        reasons = []
        if np.isnan(np.r_[up, down]).any():
            reasons.append(UNKNOWN_SLOPE_REASON)
        if np.isnan(np.r_[increase, decrease]).any():
            reasons.append(UNKNOWN_RANGE_REASON)
        factors = self.model.sense * target.slope_factors
        return Sensitivity(
            label,
            slack=_reshape_components(target.array_specs, slack),
            up=_reshape_components(target.array_specs, factors * up),
            down=_reshape_components(target.array_specs, -factors * down),
            increase=_reshape_components(target.array_specs, increase),
            decrease=_reshape_components(target.array_specs, decrease),
            reason=" ".join(reasons),
        )

    def _get_multiplier_range(self, constraint: cp.Constraint, index: int) -> tuple[int, int]:
        """Return the start and the stop of the arrays of `constraint` in the layout of the multipliers."""
        start = self.model.multiplier_offsets[index]
        return start, start + len(list_expressions(constraint))

    def _build_constraint_target(self, constraint: cp.Constraint, index: int) -> SensitivityTarget:
        """Return the target for `constraint`, which has `index` in the model."""
        if index not in self.model.multiplier_offsets:
            return SensitivityTarget([((), False)], None, lambda: np.full(1, np.nan))
        layout = self.model.multipliers
        start, stop = self._get_multiplier_range(constraint, index)
        directions = self._multiplier_matrix[layout.starts[start] : layout.starts[stop]]
        directions = directions * _get_constant_side_sign(constraint)
        return self._convert_to_user_units(self._build_rhs_target(layout, start, stop, directions), constraint)

    def _build_bound_target(self, variable: cp.Variable, model_variable: cp.Variable) -> SensitivityTarget:
        """Return the target for the declared bounds of `variable`, which is `model_variable` in the canonical problem.

        Raising a bound changes its row as if the variable's entry decreased. If an entry has several rows, only those
        with the smallest slack change.
        """
        layout = self.model.columns
        program = self.optimum.program
        bound_rows = self._bound_rows[id(variable)]
        index = next(index for index, other in enumerate(self.model.variables) if other is model_variable)
        copy_weights = sp.diags_array(1 / np.maximum(layout.copies, 1))
        x_directions = self._variable_matrix[layout.starts[index] : layout.starts[index + 1]] @ copy_weights
        component_count = x_directions.shape[0]
        components, bound_indices, rates = sp.find(x_directions @ program.A[bound_rows].T)
        rows = bound_rows[bound_indices]
        # Midway between two bounds, this selects the lower one.
        tie_breakers = np.where(rates > 0, 1 + DEFAULT_TOL, 1.0)
        distances = np.where(program.is_curved[rows], 0.0, self._row_slacks[rows] * tie_breakers)
        min_distances = np.full(component_count, np.inf)
        np.minimum.at(min_distances, components, distances)
        is_nearest = distances == min_distances[components]
        directions = sp.csr_array(
            (rates[is_nearest], (components[is_nearest], rows[is_nearest])), shape=(component_count, len(program.b))
        )
        return self._convert_to_user_units(self._build_rhs_target(layout, index, index + 1, directions), variable)

    def _build_rhs_target(self, layout: Layout, start: int, stop: int, directions: sp.csr_array) -> SensitivityTarget:
        """Return the target that changes `b` along each row of `directions`, for arrays `start:stop` of `layout`."""
        directions = self._drop_infinite_rhs(directions)
        increase = build_rhs_perturbation(self.optimum, directions)

        def build_perturbation(sign: float) -> Perturbation:
            return increase if sign > 0 else increase.negate_directions()

        def compute_slack() -> Vector:
            min_slacks = np.full(directions.shape[0], np.inf)
            np.minimum.at(min_slacks, compute_entry_rows(directions), self._row_slacks[directions.indices])
            return min_slacks

        return SensitivityTarget(_list_array_specs(layout, start, stop), build_perturbation, compute_slack)

    def _drop_infinite_rhs(self, directions: sp.csr_array) -> sp.csr_array:
        """Return `directions` without its entries in the rows whose `b` is infinite."""
        directions = directions.copy()
        directions.data[self._has_infinite_rhs[directions.indices]] = 0.0
        directions.eliminate_zeros()
        return directions

    def _build_parameter_target(self, parameter: cp.Parameter) -> SensitivityTarget:
        """Return the target for `parameter`, whose slack is NaN."""
        slack = np.full(parameter.size * (2 if parameter.is_complex() else 1), np.nan)
        array_specs = [(parameter.shape, parameter.is_complex())]
        build_perturbation = partial(self._differentiator.build_perturbation, parameter)
        return self._convert_to_user_units(SensitivityTarget(array_specs, build_perturbation, lambda: slack), parameter)

    def _convert_to_user_units(self, target: SensitivityTarget, key: Any) -> SensitivityTarget:
        """Return `target` with the log transform of a geometric program undone. `key` is the user's object for it."""
        if not self.model.is_logarithmic:
            return target
        _, slack = self._geometric_sides.get(id(key), (1.0, np.nan))
        return target._replace(
            compute_slack=lambda: np.where(target.compute_slack() == 0, 0.0, slack),
            slope_factors=self._compute_slope_factors(key),
        )

    def _compute_slope_factors(self, key: Any) -> Vector | float:
        """Return the factors that convert the program's slopes for the user's object `key` to the user's units.

        The slopes of a geometric program are of the optimal value's logarithm, in a Parameter or in the logarithm of a
        constraint's side.
        """
        if not self.model.is_logarithmic:
            return 1.0
        side, _ = self._geometric_sides.get(id(key), (1.0, np.nan))
        return np.exp(self.model.sense * self.optimum.value) / side

    @cached_property
    def _two_sided_slopes(self) -> Vector:
        """The slope for each component of the multipliers that is unique, and NaN for the others.

        They need no further solve, so one pass for all constraints is far cheaper than one for each.
        """
        slopes = np.full(self._multiplier_matrix.shape[0], np.nan)
        with enter_solve_context(self.continuous_model.original), self.optimum.worker:
            is_unique = abs(self._multiplier_matrix) @ self.optimum.dual_face.is_varying.astype(float) == 0
            directions = self._drop_infinite_rhs(self._multiplier_matrix[is_unique])
            perturbation = build_rhs_perturbation(self.optimum, directions)
            slopes[is_unique], _ = compute_slopes(self.optimum, perturbation, with_ranges=False)
        return slopes

    @cached_property
    def _multiplier_matrix(self) -> sp.csr_array:
        """The map from `z` to the real components of the user's multipliers."""
        return self.model.multipliers.matrix.tocsr()

    @cached_property
    def _variable_matrix(self) -> sp.csr_array:
        """The map from `x` to the real components of the user's variables."""
        return self.model.columns.matrix.tocsr()

    @cached_property
    def _row_slacks(self) -> Vector:
        """Each row's slack in the user's units. For a curved cone, it is measured along `relaxation`'s direction."""
        optimum = self.optimum
        direction = compute_relaxation_direction(self.model)
        is_binding = (optimum.z != 0) | (self._expression_slack <= optimum.slack_tolerances)
        slacks = np.where(is_binding, 0.0, self._expression_slack)
        for cone in filter(lambda cone: cone.is_curved, optimum.program.cones):
            s = optimum.s[cone.rows]
            max_steps = cone.compute_max_step(s, -direction[cone.rows], np.abs(s).max(axis=1), BISECTION_COUNT)
            is_on_boundary = ~cone.contains(s - DEFAULT_TOL * optimum.row_sizes[cone.rows] * cone.interior_direction)
            slacks[cone.rows] = np.where(is_on_boundary[:, None], 0.0, max_steps)
        return np.where(self._has_infinite_rhs, np.inf, slacks)


def _compute_sort_key(row: tuple[Any, ...]) -> tuple[int, float]:
    """Order the binding entries and then the Parameters by decreasing finite slope, and the rest by slack."""
    slack, up, down = map(abs, row[2:5])
    if slack > 0:
        return 2, slack
    max_slope = max((slope for slope in (up, down) if slope < math.inf), default=0.0)
    return 0 if slack == 0 else 1, -max_slope  # a Parameter's slack is NaN


def _build_sorted_table(rows: list[tuple[Any, ...]]) -> Table:
    """Return a sorted and truncated table of `rows`, which each have a label, an index and the values of `FIELDS`."""
    cells = [
        [format_entry_name(label, index), *(format_cell(value, ".6g") for value in values)]
        for label, index, *values in sorted(rows, key=_compute_sort_key)
    ]
    return truncate_table([["entry", *FIELDS], *cells], MAX_REPORT_ROWS)
