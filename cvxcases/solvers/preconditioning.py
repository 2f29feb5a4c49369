"""Changes of variables that give an equivalent conic program, in the form that solvers accept or better conditioned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvxcases._utils.linalg import EPS, TINY, Array, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.core.cones import Power, Zero, rotate_row_pairs
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.program import INFINITE_BOUND, ConicProgram
from cvxcases.core.rounding import DoubleDouble, enclose_split_product
from cvxcases.solvers.curtis_reid import compute_curtis_reid_scaling

# The operation budget of an orthogonalization is `BASE_OPERATIONS + OPERATIONS_PER_NONZERO * nnz`.
BASE_OPERATIONS = 2_000_000
OPERATIONS_PER_NONZERO = 200
# If a column's component orthogonal to the others is below this fraction of its norm, the column is replaced by that
# component, which is dense.
DEPENDENCE_THRESHOLD = 1e-3


def convert_to_standard_form(program: ConicProgram) -> tuple[ConicProgram, Callable[[Iterate], Iterate]]:
    """Return `program` in the form that solvers accept, and a function that converts an iterate of that form back.

    Rotated second-order cones become standard ones, and inequalities with `b >= INFINITE_BOUND` are removed. Clarabel
    would remove those rows itself, and then panic if it also applied chordal decomposition to a cone.
    """
    is_kept = program.is_equation | program.is_curved | (program.b < INFINITE_BOUND)
    rotated_cones = [cone for cone in program.cones if cone.kind == "rsoc"]
    if is_kept.all() and not rotated_cones:
        return program, lambda iterate: iterate
    row_pairs = np.vstack([np.zeros((0, 2), int), *(cone.rows[:, :2] for cone in rotated_cones)])
    cones = tuple(
        Power(cone.rows, np.ones((len(cone.rows), 1))) if cone in rotated_cones else cone for cone in program.cones
    )
    A = rotate_row_pairs(row_pairs, program.A, 0.5)
    b = rotate_row_pairs(row_pairs, program.b, 0.5)
    standard_program = ConicProgram(program.P, program.c, program.d, A, b, cones)
    if not is_kept.all():
        standard_program = standard_program.select_rows(is_kept)

    def restore_iterate(iterate: Iterate) -> Iterate:
        s = b.copy()
        s[is_kept] = iterate.s
        z = np.zeros(len(b))
        z[is_kept] = iterate.z
        is_active = None
        if iterate.is_active is not None:
            is_active = np.zeros(len(b), bool)
            is_active[is_kept] = iterate.is_active
        return iterate._replace(
            s=rotate_row_pairs(row_pairs, s), z=rotate_row_pairs(row_pairs, z, 0.5), is_active=is_active
        )

    return standard_program, restore_iterate


@dataclass(frozen=True)
class ProgramTransform:
    """A change of variables from the `original` program to the equivalent `program`, whose variable is `u`.

    `program` has `x = origin + T u` substituted, its rows multiplied by `E`, and its objective by `weight`. `E` maps
    each cone onto itself. A method that returns a `ProgramTransform` composes this one with one more step.
    """

    original: ConicProgram
    program: ConicProgram
    origin: DoubleDouble
    T: sp.csr_array
    E: sp.csr_array
    E_inverse: sp.csr_array
    weight: float = 1.0

    @classmethod
    def from_program(cls, program: ConicProgram, origin: DoubleDouble | None = None) -> ProgramTransform:
        """Return the transform that only shifts `program` to `origin`. Without `origin` it is the identity."""
        row_count, column_count = program.A.shape
        if origin is None:
            origin = DoubleDouble.from_sum(np.zeros(column_count))
            shifted_program = program
        else:
            xz = DoubleDouble(*(np.r_[component, np.zeros(row_count)] for component in origin))  # with `z = 0`
            shifted_program = replace(program, b=program.slack(origin).value, c=program.gradient(xz).value)
        E = _build_identity(row_count)
        return cls(program, shifted_program, origin, _build_identity(column_count), E, E)

    @property
    def is_finite(self) -> bool:
        """Whether all data of the transformed program is finite."""
        program = self.program
        return all(np.isfinite(data).all() for data in (program.P.data, program.c, program.A.data, program.b))

    @cached_property
    def transposes(self) -> tuple[sp.csc_array, sp.csc_array]:
        """The transposes of `T` and `E`, which transform gradients and multipliers respectively."""
        return self.T.T, self.E.T

    def restore_iterate(self, iterate: Iterate) -> Iterate:
        """Return the iterate of `original` that corresponds to `iterate`, an iterate of `program`."""
        x = DoubleDouble.from_sum(self.T @ iterate.x.high)
        if iterate.status is not SolverStatus.UNBOUNDED:  # a descent direction is not shifted
            x = DoubleDouble.from_sum(self.origin.high, self.origin.low + x.high)
        _, E_transposed = self.transposes
        return iterate._replace(x=x, s=self.E_inverse @ iterate.s, z=E_transposed @ iterate.z / self.weight)

    def equilibrate_data(self, *, scales_each_row: bool = True) -> ProgramTransform:
        """Scale the nonzeros to about 1. Without `scales_each_row`, all rows of one cone get the same factor."""
        row_factors, column_factors, objective_factor = compute_curtis_reid_scaling(self.program, scales_each_row)
        return self._scale_rows_and_columns(row_factors, column_factors).scale_objective(objective_factor)

    def scale_objective(self, factor: float) -> ProgramTransform:
        """Multiply the objective by `factor`."""
        program = replace(self.program, P=factor * self.program.P, c=factor * self.program.c)
        return replace(self, program=program, weight=factor * self.weight)

    def balance_cones(self, iterate: Iterate, *, scales_to_unit_size: bool = False) -> ProgramTransform:
        """Scale each cone so that, at `iterate`, its slacks have one magnitude, and so do its multipliers.

        With `scales_to_unit_size` those two magnitudes are equal. Otherwise a cone's factors have geometric mean 1.
        """
        row_count = len(iterate.s)
        row_factors = np.ones(row_count)
        shear = sp.csr_array((row_count, row_count))
        for cone in self.program.cones:
            if isinstance(cone, Zero):
                continue
            s = iterate.s[cone.rows]
            z = self.weight * cone.from_dual(iterate.z[cone.rows])
            ratios = np.sqrt(cone.compute_extents(z) / cone.compute_extents(s))
            ratios[~(np.isfinite(ratios) & (ratios > 0)).all(axis=1)] = 1.0
            if scales_to_unit_size:
                row_factors[cone.rows] = ratios
            else:
                row_factors[cone.rows] = ratios / np.exp(np.log(ratios).mean(axis=1, keepdims=True))
            shear_coefficients = cone.compute_shear(ratios)
            if shear_coefficients is not None:
                shear += sp.csr_array((shear_coefficients, cone.rows[:, :2].T), shape=(row_count, row_count))
        identity = sp.eye_array(row_count)
        E = sp.diags_array(row_factors) @ (identity + shear)
        E_inverse = (identity - shear) @ sp.diags_array(1 / row_factors)
        return self._transform_rows(E, E_inverse)

    def normalize_columns(self) -> ProgramTransform:
        """Scale each column to norm 1 over the non-equation rows and the diagonal of `P`, then each equation to norm 1.

        A column that appears only in equations is scaled to norm 1 over those.
        """
        program = self.program
        is_equation = program.is_equation
        A_squared = program.A.power(2)
        column_norms = np.sqrt(np.where(is_equation, 0.0, 1.0) @ A_squared + program.P.diagonal())
        column_factors = np.where(column_norms > 0, 1 / column_norms, 0.0)
        row_norms = np.sqrt(A_squared @ column_factors**2)
        row_factors = np.where(is_equation & (row_norms > 0), 1 / row_norms, 1.0)
        column_norms = np.sqrt(row_factors**2 @ A_squared)
        column_factors = np.where(column_factors > 0, column_factors, np.where(column_norms > 0, 1 / column_norms, 1.0))
        return self._scale_rows_and_columns(row_factors, column_factors)

    def orthogonalize_columns(self) -> ProgramTransform:
        """Orthogonalize nearly dependent columns (a timestamp and a constant, say), then nearly dependent equations."""
        transform = self
        column_count = self.program.A.shape[1]
        stacked_matrix = sp.csc_array(sp.vstack([self.program.A, self.program.P]))
        column_transform = _compute_orthogonalization(stacked_matrix, np.arange(column_count), 0.0)
        if column_transform is not None:
            T, _ = column_transform
            transform = transform._transform_columns(T, uses_extended_precision=True)
        equation_rows = np.flatnonzero(self.program.is_equation)
        relative_errors = self.original.error_bounds.A @ np.ones(column_count) / (self.original.row_sums + TINY)
        max_relative_error = relative_errors[equation_rows].max(initial=0.0)
        row_transform = _compute_orthogonalization(transform.program.A.T, equation_rows, max_relative_error)
        if row_transform is not None:
            T, T_inverse = row_transform
            transform = transform._transform_rows(T.T, T_inverse.T, uses_extended_precision=True)
        return transform

    def _scale_rows_and_columns(self, row_factors: Vector, column_factors: Vector) -> ProgramTransform:
        transform = self._transform_rows(sp.diags_array(row_factors), sp.diags_array(1 / row_factors))
        return transform._transform_columns(sp.diags_array(column_factors))

    def _transform_columns(self, T: sp.sparray, *, uses_extended_precision: bool = False) -> ProgramTransform:
        """Substitute `u = T v` for the variable `u` of `program`."""
        multiply = _multiply_in_extended_precision if uses_extended_precision else _multiply_sparse
        P = multiply(multiply(self.program.P, T).T, T)
        program = replace(self.program, P=(P + P.T) / 2, c=self.program.c @ T, A=multiply(self.program.A, T))
        return replace(self, program=program, T=_multiply_sparse(self.T, T))

    def _transform_rows(
        self, E: sp.sparray, E_inverse: sp.sparray, *, uses_extended_precision: bool = False
    ) -> ProgramTransform:
        """Multiply `A` and `b` of `program` by `E` from the left."""
        multiply = _multiply_in_extended_precision if uses_extended_precision else _multiply_sparse
        A = sp.csr_array(multiply(self.program.A.T, E.T).T)
        b = multiply(sp.csr_array([self.program.b]), E.T).toarray()[0]
        return replace(
            self,
            program=replace(self.program, A=A, b=b),
            E=_multiply_sparse(E, self.E),
            E_inverse=_multiply_sparse(self.E_inverse, E_inverse),
        )


def _build_identity(size: int) -> sp.csr_array:
    indptr = np.arange(size + 1, dtype=np.int32)
    return sp.csr_array((np.ones(size), indptr[:-1], indptr), shape=(size, size))


def _multiply_sparse(left: sp.sparray, right: sp.sparray) -> sp.csr_array:
    return sp.csr_array(left @ right)


def _multiply_in_extended_precision(left: sp.sparray, right: sp.sparray) -> sp.csr_array:
    """Return `left @ right`, computed in extended precision in the columns where `right` differs from the identity."""
    left = sp.csc_array(left)
    right = sp.csc_array(right)
    differs_from_identity = right != sp.eye_array(right.shape[0])
    is_changed = differs_from_identity.sum(axis=0) > 0
    changed_columns = np.flatnonzero(is_changed)
    if not (changed_columns.size and left.nnz):
        return sp.csr_array(left)
    inner_indices = np.unique(right[:, changed_columns].indices)
    left_block = left[:, inner_indices].toarray()
    right_block = right[inner_indices][:, changed_columns].toarray()
    product_block = enclose_split_product(left_block, right_block).value
    selection = sp.eye_array(right.shape[0], format="csr")[changed_columns]
    unchanged_product = left @ sp.diags_array(np.where(is_changed, 0.0, 1.0))
    return sp.csr_array(unchanged_product + sp.csr_array(product_block) @ selection)


def _compute_orthogonalization(
    A: sp.csc_array, columns: Array, relative_error: float
) -> tuple[sp.csr_array, sp.csr_array] | None:
    """Return `T` and its inverse, such that none of the densest of those `columns` of `A T` is nearly dependent.

    Return None if none of them is nearly dependent in `A`. A column that depends on the others to within
    `relative_error` is left unchanged, since its orthogonal component would consist of that error alone.
    """
    row_count, column_count = A.shape
    nonzero_counts = np.diff(A.indptr)[columns]
    max_column_count = int(np.sqrt((BASE_OPERATIONS + OPERATIONS_PER_NONZERO * A.nnz) / max(row_count, 1)))
    selected_count = min(max_column_count, np.count_nonzero(nonzero_counts > 2))
    columns = columns[np.argsort(-nonzero_counts, kind="stable")[:selected_count]]
    if columns.size < 2:
        return None
    block = A[:, columns].toarray()
    norms = np.linalg.norm(block, axis=0)
    R, permutation = scipy.linalg.qr(block / np.where(norms > 0, norms, 1.0), mode="r", pivoting=True)
    rank = int(np.sum(np.abs(R.diagonal()) > max(20 * EPS, relative_error)))
    R = R[:rank, :rank]
    permutation = permutation[:rank]
    is_independent = np.abs(R.diagonal()) > DEPENDENCE_THRESHOLD
    if is_independent.all():
        return None
    T_block = scipy.linalg.solve_triangular(R, np.eye(rank)) * norms[permutation] / norms[permutation, None]
    T_block[:, is_independent] = np.eye(rank)[:, is_independent]
    inverse_block = scipy.linalg.solve_triangular(T_block, np.eye(rank))
    # Embed each block in the identity.
    selection = _build_identity(column_count)[columns[permutation]]
    complement = _build_identity(column_count) - selection.T @ selection
    T = complement + selection.T @ sp.csr_array(T_block) @ selection
    T_inverse = complement + selection.T @ sp.csr_array(inverse_block) @ selection
    return T, T_inverse
