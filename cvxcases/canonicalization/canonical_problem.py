"""A user's problem as a `ConicProgram`, with the maps between the two."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Vector
from cvxcases._utils.tables import format_entry_name
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.assembly import build_program
from cvxcases.canonicalization.attributes import DOMAIN, Attribute, list_attributes
from cvxcases.canonicalization.builder import CurvatureError
from cvxcases.canonicalization.canonicalizer import Canonicalizer, ConstraintInfo
from cvxcases.canonicalization.convexity import require_convex
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.canonicalization.geometric import LogProblem, exponentiate_bounds
from cvxcases.canonicalization.internals import get_dense_value, has_stale_sign, nodes
from cvxcases.canonicalization.layout import Layout, build_multiplier_layout, build_variable_layout
from cvxcases.canonicalization.parameters import ParameterValues
from cvxcases.canonicalization.problems import (
    ELEMENTWISE_CONSTRAINTS,
    UnverifiableError,
    get_objective_sign,
    has_usable_multiplier,
    list_dual_variables,
    list_expressions,
    list_labeled_constraints,
    require_problem,
)
from cvxcases.canonicalization.quadratic_terms import mask_objective_terms
from cvxcases.canonicalization.terms import TermMagnitudes, compute_term_magnitudes
from cvxcases.core.cones import Semidefinite
from cvxcases.core.program import ConicProgram, compute_inexact_magnitudes


def canonicalize_problem(problem: cp.Problem, previous: CanonicalProblem | None = None) -> CanonicalProblem:
    """Return `problem` at its current Parameter values. The `previous` result is updated in place if possible."""
    require_problem(problem)
    try:
        if previous is not None and previous.objective is problem.objective and previous.update_parameters():
            model = previous
        else:
            model = CanonicalProblem(problem)
    except ValueError as error:
        require_convex(problem)  # if that is the cause, its message names the constraint
        if isinstance(error, CurvatureError):
            raise UnverifiableError(
                f"{error} CVXPY accepts it only because it rounds an exponent (see approx=False), or evaluates a "
                "constant with a solver."
            ) from None
        raise
    if model.backward_error:  # only a matrix that CVXPY accepts as semidefinite may be clipped
        require_convex(problem)
    return model


class Entry(NamedTuple):
    """One entry of a constraint or of a variable's attribute, or one of a constraint's cones."""

    label: str
    index: tuple[int, ...]  # type: ignore[assignment]


class CanonicalProblem:
    """`program` minimizes `sense` times the user's objective.

    `constraint_index_by_row` gives a row's index in `constraints`, or -1 for a row of an attribute or of an atom. Atoms
    also add auxiliary columns. `columns` and `multipliers` map `x` and `z` to the user's values.
    """

    def __init__(self, problem: cp.Problem) -> None:
        self.objective = problem.objective  # a model that gains cuts gets a new one
        self.is_logarithmic = isinstance(problem, LogProblem)
        self.sense = get_objective_sign(problem)
        labeled_constraints = list_labeled_constraints(problem)
        self.constraints = [constraint for constraint, _ in labeled_constraints]
        self.labels = [label for _, label in labeled_constraints]
        all_constraints = {constraint.id: constraint for constraint in reversed(problem.constraints)}
        self.is_repeated = len(all_constraints) < len(problem.constraints)
        self._roots = list(reversed(all_constraints.values()))  # the variables of an empty constraint need values too

        self._canonicalizer = canonicalizer = Canonicalizer([self.objective.expr, *self._roots])
        self.variables = list(canonicalizer.variables.values())
        self.has_rounded_exponent = canonicalizer.has_rounded_exponent
        self._infos: list[ConstraintInfo] = [canonicalizer.get_result(constraint) for constraint in self.constraints]
        self.nonaffine_constraints = [index for index, info in enumerate(self._infos) if not info.is_affine]
        self._constants = list(canonicalizer.constants.values())
        self._checksum = self._compute_constant_checksum()
        if canonicalizer.uses_signs:
            self._require_current_signs()
        self.is_refreshed = False
        # Set by the cross-check: the constraints that it must evaluate again after a Parameter has changed.
        self.changing_constraints: list[int] | None = None
        self._assemble_program()
        self._index_rows()
        self._require_finite_data()

    def update_parameters(self) -> bool:
        """Update `program` to the current Parameter values. Return False if that needs a new canonicalization."""
        if self.has_edited_constants() or self.parameters.has_changed_bounds():
            return False
        changed_ids = self.parameters.find_changed_ids()
        if not changed_ids:
            return True
        if not self._canonicalizer.update_parameters(changed_ids):
            return False
        previous = self._assembly
        self._assemble_program()
        if not self._assembly.has_same_layout(previous):
            return False
        for name in ("attributes", "_rows_by_variable_id", "terms"):  # a bound may have become infinite
            vars(self).pop(name, None)
        self._require_finite_data()
        self.is_refreshed = True
        return True

    def has_edited_constants(self) -> bool:
        """Return whether the value of a `cvxpy.Constant` has been changed in place since the canonicalization."""
        return self._compute_constant_checksum() != self._checksum

    def has_parameters_in(self, constraint: cp.Constraint) -> bool:
        return bool(self._canonicalizer.get_parameter_ids(constraint))

    def build_evaluation(
        self, point: dict[cp.Variable, Array] | None = None, minimize: Callable[[ConicProgram], float] | None = None
    ) -> Evaluation:
        """Return an `Evaluation` of the model's expressions, with the same matrices as `program` has."""
        return Evaluation(point, minimize, self._clipped_matrices)

    def _assemble_program(self) -> None:
        canonicalizer = self._canonicalizer
        objective = canonicalizer.convert_objective(self.objective.expr, self.sense)
        self._is_in_objective = mask_objective_terms(canonicalizer)
        completed, self._assembly = canonicalizer.assemble_copy(objective, self._is_in_objective)
        self.program = build_program(completed, self._assembly)
        self.has_infinite_bound = self._assembly.b == np.inf  # for each row
        self.nonaffine_parameter_ids = completed.nonaffine_parameter_ids
        self._clipped_matrices = completed.clipped_matrices
        self.backward_error = max((each.backward_error for each in self._clipped_matrices.values()), default=0.0)
        self.parameters = ParameterValues(canonicalizer.parameters.values(), self.variables)

    def _index_rows(self) -> None:
        block_indices = np.array([info.block_index for info in self._infos], int)
        self._first_rows = self._assembly.first_rows[block_indices]
        self._row_counts = self._assembly.row_counts[block_indices]
        constraint_index_by_block = np.full(len(self._assembly.first_rows), -1)
        constraint_index_by_block[block_indices] = np.arange(block_indices.size)
        order = self._assembly.first_rows.argsort(kind="stable")
        self.row_groups = order.repeat(self._assembly.row_counts[order])  # for each row, a number for its block
        self.constraint_index_by_row = constraint_index_by_block[self.row_groups]
        complex_indices = [index for index, info in enumerate(self._infos) if info.is_complex]
        self.is_hermitian = self.mask_constraint_rows(k for k in complex_indices if type(self.constraints[k]) is cp.PSD)
        # The real parts of a complex equation, and in the same order its imaginary parts.
        rows = [self._get_rows(k).reshape(2, -1) for k in complex_indices if type(self.constraints[k]) is not cp.PSD]
        self.complex_row_pairs = np.hstack([np.zeros((2, 0), int), *rows])

    def _get_rows(self, constraint_index: int) -> Array:
        return self._first_rows[constraint_index] + np.arange(self._row_counts[constraint_index])

    def _require_finite_data(self) -> None:
        program, assembly = self.program, self._assembly
        data = assembly.A.data, program.c, program.P.data, program.d
        if not np.isnan(program.b).any() and all(np.isfinite(array).all() for array in data):
            return
        message = "problem has NaN in its data, or infinity other than as a bound."
        has_nan = np.isnan(assembly.b + assembly.A @ np.ones(program.c.size)) & (self.constraint_index_by_row >= 0)
        if has_nan.any():
            row = int(has_nan.argmax())
            label = self.labels[self.constraint_index_by_row[row]]
            message += f" See {format_entry_name(repr(label), self.locate_row(row))}."
        raise UnverifiableError(message)

    def _require_current_signs(self) -> None:
        for constant in self._constants:
            if has_stale_sign(constant):
                raise UnverifiableError(
                    f"The constant {constant.name()[:60]} was edited in place and no longer has the sign that CVXPY's "
                    "convexity analysis used. Build the problem again, or use a cvxpy.Parameter."
                )

    def _compute_constant_checksum(self) -> int:
        checksum = 0
        for constant in self._constants:
            checksum = zlib.crc32(_get_stored_entries(constant.value).data, checksum)
        return checksum

    @property
    def max_data_magnitude(self) -> float:
        """The largest finite magnitude among the model's constants and Parameters."""
        return max(self._max_constant_magnitude, _compute_max_finite_magnitude(self.parameters.values))

    @cached_property
    def _max_constant_magnitude(self) -> float:
        return _compute_max_finite_magnitude(constant.value for constant in self._constants)

    @cached_property
    def terms(self) -> tuple[TermMagnitudes, TermMagnitudes]:
        """The magnitudes of the terms that each entry of `program` was written in: all, and the inexact ones."""
        all_terms, inexact_terms = compute_term_magnitudes(
            self.objective.expr, self._roots, self._is_in_objective, self._assembly
        )
        is_finite = np.isfinite(all_terms.b)
        all_terms = all_terms._replace(b=np.where(is_finite, all_terms.b, 0.0))
        A = sp.csr_array(sp.diags_array(is_finite.astype(float)) @ inexact_terms.A)
        b = np.where(is_finite, inexact_terms.b, 0.0)
        if self.complex_row_pairs.size:
            # Each part of a complex number is known relative to its modulus, so the other part is among its terms.
            coordinates = self.complex_row_pairs.ravel(), self.complex_row_pairs[::-1].ravel()
            swap = sp.csr_array((np.ones(self.complex_row_pairs.size), coordinates), shape=(b.size, b.size))
            is_inexact = sp.csr_array(compute_inexact_magnitudes(self.program.A)).sign()
            A = sp.csr_array(A.maximum(is_inexact.multiply(swap @ all_terms.A)))
            b = np.maximum(b, np.sign(compute_inexact_magnitudes(self.program.b)) * (swap @ all_terms.b))
        return all_terms, inexact_terms._replace(A=A, b=b)

    def convert_bounds(self, lower: float, upper: float) -> tuple[float, float]:
        """Convert bounds on the minimum of `program` to bounds on the user's optimum."""
        lower, upper = sorted((self.sense * lower, self.sense * upper))
        return exponentiate_bounds(lower, upper) if self.is_logarithmic else (lower, upper)

    def mask_rows_where(self, is_selected: Callable[[cp.Constraint], bool]) -> Array:
        return self.mask_constraint_rows(k for k, constraint in enumerate(self.constraints) if is_selected(constraint))

    def mask_constraint_rows(self, constraint_indices: Iterable[int]) -> Array:
        """Return whether each row belongs to one of the `constraints` with `constraint_indices`."""
        is_selected = np.zeros(len(self.constraints) + 1, bool)
        is_selected[list(constraint_indices)] = True
        return is_selected[self.constraint_index_by_row]

    @cached_property
    def columns(self) -> Layout:
        """The layout of `variables` in `x`."""
        operands = [self._canonicalizer.get_result(variable) for variable in self.variables]
        return build_variable_layout(operands, self._assembly.new_columns, self.program.c.size)

    @property
    def auxiliary_terms(self) -> Vector:
        """For each row, the sum of the magnitudes of its entries in auxiliary columns."""
        return self.program.slack.magnitudes @ np.where(self.columns.copies == 0, 1.0, 0.0)

    @cached_property
    def multiplier_offsets(self) -> dict[int, int]:
        """For each index of a constraint with usable multipliers, the index of its first array in `multipliers`."""
        indices = [index for index, constraint in enumerate(self.constraints) if has_usable_multiplier(constraint)]
        counts = (len(list_expressions(self.constraints[index])) for index in indices)
        return dict(zip(indices, accumulate(counts, initial=0), strict=False))

    @cached_property
    def multipliers(self) -> Layout:
        """The layout in `z` of the multipliers of the constraints in `multiplier_offsets`."""
        indices = list(self.multiplier_offsets)
        constraints = [self.constraints[index] for index in indices]
        are_complex = [self._infos[index].is_complex for index in indices]
        return build_multiplier_layout(constraints, are_complex, self._first_rows[indices], len(self.program.b))

    def read_point(self) -> Vector:
        """Return the values on the variables as `x`, with zeros in the auxiliary columns."""
        return self.columns.gather(map(get_dense_value, self.variables))

    def unpack_values(self, x: Vector) -> dict[cp.Variable, Array]:
        return dict(zip(self.variables, self.columns.scatter(x), strict=True))

    def write_solution(self, x: Vector | None, z: Vector | None) -> None:
        """Store the conic point `x` on the variables, and the multipliers `z` on the constraints."""
        if x is not None:
            for variable, value in zip(self.variables, self.columns.scatter(x), strict=True):
                variable.save_value(sp.diags_array(value.diagonal()) if variable.attributes["diag"] else value)
        if z is not None:
            duals = (dual for k in self.multiplier_offsets for dual in list_dual_variables(self.constraints[k]))
            for dual, value in zip(duals, self.multipliers.scatter(z), strict=True):
                dual.save_value(value[()])

    @cached_property
    def attributes(self) -> list[Attribute]:
        """The groups of rows that are not the user's constraints, but hold only the user's variables."""
        is_candidate = self.constraint_index_by_row < 0
        if not is_candidate.any():
            return []
        lead_rows = self.program.lead_rows
        is_candidate &= np.bincount(lead_rows, self.auxiliary_terms, lead_rows.size)[lead_rows] == 0
        return list_attributes(self.program, is_candidate, self.columns, self.variables)

    def get_attribute_rows(self, variable: cp.Variable) -> Array:
        """Return the rows that the attributes of `variable` imply."""
        return np.concatenate([np.zeros(0, int), *self._rows_by_variable_id.get(id(variable), ())])

    @cached_property
    def _rows_by_variable_id(self) -> dict[int, list[Array]]:
        rows: dict[int, list[Array]] = {}
        for attribute in self.attributes:
            if attribute.kind != DOMAIN:
                rows.setdefault(id(attribute.variable), []).append(attribute.rows)
        return rows

    def locate_column(self, column: int) -> tuple[str, tuple[int, ...]]:
        """Return the name of the variable of `column`, and the index in it. An auxiliary variable has no name."""
        if not self.columns.copies[column]:
            return "", ()
        (variable_index,), (entry,) = self.columns.locate_entries(np.array([column]))
        variable = self.variables[variable_index]
        return variable.name(), tuple(map(int, np.unravel_index(entry, variable.shape)))

    def locate_row(self, row: int) -> tuple[int, ...]:
        """Return the index of `row` among the entries or cones of its constraint, or in its attribute's variable."""
        index = self.constraint_index_by_row[row]
        if index < 0:
            return self._locate_attribute_row(row)
        shape, row_count = get_entry_shape(self.constraints[index]), self._row_counts[index]
        if self._infos[index].is_complex and not self.is_hermitian[row]:
            row_count //= 2
        entry = (row - self._first_rows[index]) % row_count * math.prod(shape) // row_count
        return tuple(map(int, np.unravel_index(entry, shape)))

    def _locate_attribute_row(self, row: int) -> tuple[int, ...]:
        A = self.program.A
        cone = next(cone for cone in self.program.cones if row <= cone.rows[-1, -1])
        first_row = self.program.lead_rows[row]
        columns = A.indices[A.indptr[first_row] : A.indptr[first_row + cone.rows.shape[1]]]
        if not (columns.size == 1 or (columns.size and isinstance(cone, Semidefinite))):
            return ()
        _, index = self.locate_column(columns[0])
        return index[:-2] if isinstance(cone, Semidefinite) else index


def get_entry_shape(constraint: cp.Constraint) -> tuple[int, ...]:
    """Return the shape in which `constraint` has one entry for each of its equations, inequalities or cones."""
    if isinstance(constraint, ELEMENTWISE_CONSTRAINTS):
        return constraint.shape
    if isinstance(constraint, cp.PSD):
        return constraint.args[0].shape[:-2]
    if isinstance(constraint, cp.SOC | nodes.RSOC | cp.PowConeND) and constraint.num_cones() == 1:
        return ()
    if not has_usable_multiplier(constraint):
        return ()
    return constraint.args[1 if isinstance(constraint, cp.PowConeND) else 0].shape


def _get_stored_entries(value: Any) -> Vector:
    """Return the entries of a dense or sparse array as a contiguous vector, without a copy where possible."""
    if type(value) is not np.ndarray:
        value = value.data if sp.issparse(value) else np.asarray(value)
    return value.ravel("K")


def _compute_max_finite_magnitude(values: Iterable[Any]) -> float:
    magnitudes = np.abs(np.concatenate([np.zeros(0), *map(_get_stored_entries, values)]))
    return float(magnitudes[magnitudes < np.inf].max(initial=0.0))
