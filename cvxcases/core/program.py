"""The conic program `min x'Px / 2 + c'x + d` subject to `b - Ax` in `K`, and the bounds on the error in its data."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Triplets, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.core.cones import Cone, Nonnegative, Zero
from cvxcases.core.rounding import DoubleDouble, Enclosure, bound_sum_error, enclose_double_double_product, round_up

INFINITE_BOUND = 1e20  # solvers treat a bound of at least this magnitude as infinite
EXACT_DENOMINATOR = 1024  # a multiple of its reciprocal, such as an integer or a quarter, has no data error
# Unless the user states a data_error above the default, a residual is attributed to data error only if it is below
# one of these two limits. A larger one, such as 1 ms between two epoch times, may be real.
ROUNDOFF_ERROR = 1e-14  # relative to the row's terms: about fifty rounding errors
MAX_ABSOLUTE_ERROR = 1e-9  # below the feasibility tolerance of every solver


def map_entries(matrix: sp.sparray, change: Callable[[Vector], Vector]) -> sp.csr_array:
    """Return a copy of `matrix` with the function `change` applied to its stored entries.

    The two matrices share their index arrays. Those are sorted first, because SciPy could later sort them in place.
    """
    matrix = matrix.tocsr()
    matrix.sum_duplicates()
    mapped = copy(matrix)  # SciPy's constructor would validate every index again
    mapped.data = change(matrix.data)
    return mapped


def compute_inexact_magnitudes(data: Array | sp.sparray) -> Array | sp.sparray:
    """Return the magnitude of each entry of `data`, or zero for a multiple of `1 / EXACT_DENOMINATOR`."""
    if sp.issparse(data):
        return map_entries(data, compute_inexact_magnitudes)
    numerators = data * EXACT_DENOMINATOR
    return np.where(numerators == np.rint(numerators), 0.0, np.abs(data))


class DataErrorBounds(NamedTuple):
    """For each entry of `A`, `b` and `c`, the largest distance between the stored value and the intended one."""

    A: sp.csr_array
    b: Vector
    c: Vector

    def is_within(self, other: DataErrorBounds, factor: float) -> bool:
        """Return whether no entry exceeds `factor` times the same entry of `other`."""
        excess = (self.A - factor * other.A).data
        return bool((excess <= 0).all() and (self.b <= factor * other.b).all() and (self.c <= factor * other.c).all())

    def select_rows(self, rows: Array) -> DataErrorBounds:
        return self._replace(A=self.A[rows], b=self.b[rows])


class AffineMap:
    """The map `v -> G v + h`, evaluated in extended precision. `magnitudes` is `|G|`.

    The last product with `v.high` is cached, because feasibility restoration changes only `v.low`.
    """

    def __init__(self, G: sp.csr_array, h: Vector) -> None:
        self.G, self.h = G, h
        self.magnitudes = map_entries(G, np.abs)
        # The relative error of each row of a double-precision product. The error per entry is largest in the longest
        # row, so that value is valid for every row.
        entry_counts = G.indptr[1:] - G.indptr[:-1]
        max_entry_count = int(entry_counts.max(initial=1))
        self._relative_errors = entry_counts * round_up(bound_sum_error(1.0, max_entry_count) / max_entry_count, 2)
        self._cached_product: tuple[Vector, Enclosure] | None = None

    def __call__(self, v: DoubleDouble) -> Enclosure:
        """Return an enclosure of `G v + h`."""
        cached = self._cached_product  # read once, since another thread may replace it
        if cached is None or not (cached[0] == v.high).all():
            cached = v.high.copy(), enclose_double_double_product(self.G, v.high, self.h)
            self._cached_product = cached
        _, high_product = cached
        if not np.count_nonzero(v.low):
            return high_product
        low_error = round_up(self._relative_errors * (self.magnitudes @ np.abs(v.low)), 1)
        return high_product.add_enclosure(self.G @ v.low, low_error)

    def compute_terms(self, v: Vector) -> Vector:
        """Return `|G||v| + |h|`, the magnitude that a residual of each row is relative to."""
        return self.magnitudes @ np.abs(v) + np.abs(self.h)


@dataclass(frozen=True, eq=False)
class ConicProgram:
    """The program `min x'Px / 2 + c'x + d` subject to `b - Ax` in the product of `cones`.

    Each inexact entry has a relative error of at most `data_error`, unless `written_error_bounds` gives the bounds.
    With `limits_data_error`, the residual that this allows in an equation is limited as in `limit_data_error`.
    """

    P: sp.csr_array
    c: Vector
    d: float
    A: sp.csr_array
    b: Vector
    cones: tuple[Cone, ...]
    data_error: float = 0.0
    written_error_bounds: DataErrorBounds | None = None
    limits_data_error: bool = False

    @classmethod
    def from_linear_data(cls, c: Vector, A: sp.csr_array, b: Vector, is_equation: Array) -> ConicProgram:
        """Return the linear program `min c'x` subject to `Ax <= b`, with equality in the rows where `is_equation`."""
        cones = Zero(np.flatnonzero(is_equation)[:, None]), Nonnegative(np.flatnonzero(~is_equation)[:, None])
        return cls(sp.csr_array((c.size, c.size)), c, 0.0, A, b, tuple(cone for cone in cones if cone.rows.size))

    @cached_property
    def error_bounds(self) -> DataErrorBounds:
        """The bound on the data error of each entry of `A`, `b` and `c`."""
        if self.written_error_bounds:
            return self.written_error_bounds

        def bound_errors(data: Vector) -> Vector:
            return self.data_error * compute_inexact_magnitudes(data)

        return DataErrorBounds(map_entries(self.A, bound_errors), bound_errors(self.b), bound_errors(self.c))

    @property
    def is_linear(self) -> bool:
        return not (self.P.nnz or self.is_curved.any())

    @property
    def has_objective(self) -> bool:
        return bool(self.P.nnz or self.c.any())

    @cached_property
    def slack(self) -> AffineMap:
        """The map `x -> b - Ax`."""
        return AffineMap(map_entries(self.A, np.negative), self.b)

    @cached_property
    def gradient(self) -> AffineMap:
        """The map `(x, z) -> Px + A'z + c`, which is the gradient of the Lagrangian."""
        row_count, column_count = self.A.shape
        P, A_csc = self.P, self.A_csc
        # The CSR arrays of `[0, A']` are the CSC arrays of `A`, with shifted indices.
        data, indices, row_starts = A_csc.data, column_count + A_csc.indices, A_csc.indptr
        if P.nnz:  # insert the entries of `P` at the start of each row
            is_from_P = np.zeros(P.nnz + len(data), bool)
            is_from_P[np.arange(P.nnz) + row_starts[:-1].repeat(P.indptr[1:] - P.indptr[:-1])] = True
            data = _interleave_arrays(is_from_P, P.data, data)
            indices = _interleave_arrays(is_from_P, P.indices, indices)
            row_starts = P.indptr + row_starts
        G = sp.csr_array((data, indices, row_starts), shape=(column_count, column_count + row_count))
        return AffineMap(G, self.c)

    @cached_property
    def A_csc(self) -> sp.csc_array:
        """`A` in CSC format."""
        return self.A.tocsc()

    def reorder_rows(self, order: Array) -> sp.csc_array:
        """Return `A[order]` in CSC format. The result may be `A_csc` itself, so it must not be modified."""
        return self.A_csc if (order[1:] > order[:-1]).all() else self.A[order].tocsc()

    @cached_property
    def entries(self) -> Triplets:
        """The stored entries of `A`, in the same order as those of `slack.G`."""
        self.A.sum_duplicates()
        return Triplets.from_matrix(self.A)

    @cached_property
    def row_entry_counts(self) -> Array:
        """The number of stored entries in each row of `A`."""
        return self.A.indptr[1:] - self.A.indptr[:-1]

    @cached_property
    def row_sums(self) -> Vector:
        """The 1-norm of each row of `A`."""
        return self.slack.magnitudes @ np.ones(self.c.size)

    @cached_property
    def curvature_magnitudes(self) -> sp.csr_array:
        """`|P|`, entry by entry."""
        return map_entries(self.P, np.abs) if self.P.nnz else self.P

    def bound_slack_error(self, x: Vector) -> Vector:
        """Return the residual that data error allows in each entry of the slack at `x`."""
        return self.limit_data_error(self.error_bounds.A @ np.abs(x) + self.error_bounds.b)

    def bound_gradient_error(self, xz: Vector) -> Vector:
        """Return the residual that data error allows in each entry of the gradient. `xz` is `x` followed by `z`."""
        x, z = np.split(np.abs(xz), [self.c.size])
        return self.limit_data_error(
            self.data_error * (compute_inexact_magnitudes(self.P) @ x) + z @ self.error_bounds.A + self.error_bounds.c
        )

    def limit_data_error(self, error: Vector) -> Vector:
        """Cap `error = data_error * terms` at the larger of `ROUNDOFF_ERROR * terms` and `MAX_ABSOLUTE_ERROR`."""
        if not (self.limits_data_error and self.data_error):
            return error
        return np.minimum(error, np.maximum(error * (ROUNDOFF_ERROR / self.data_error), MAX_ABSOLUTE_ERROR))

    @cached_property
    def is_equation(self) -> Array:
        """The mask of the rows in zero cones."""
        return self._mask_cone_rows([cone for cone in self.cones if isinstance(cone, Zero)])

    @cached_property
    def is_curved(self) -> Array:
        """The mask of the rows in nonpolyhedral cones."""
        return self._mask_cone_rows([cone for cone in self.cones if cone.is_curved])

    @cached_property
    def lead_rows(self) -> Array:
        """For each row, the index of the first row of its cone."""
        first_rows = np.arange(len(self.b))
        for cone in self.cones:
            first_rows[cone.rows] = cone.rows[:, :1]
        return first_rows

    def shift_into_cones(
        self, point: Vector, margin: float = 0.0, floor: Vector | None = None, *, dual: bool = False
    ) -> Vector:
        """Return a copy of `point` that lies in the cones, or in their duals if `dual`.

        `margin` and `floor` are as in `Cone.shift_to_interior`.
        """
        point = point.copy()
        for cone in self.cones:
            entries = cone.from_dual(point[cone.rows]) if dual else point[cone.rows]
            if margin or not cone.contains(entries).all():
                shifted = cone.shift_to_interior(entries, margin, 0.0 if floor is None else floor[cone.rows])
                is_changed = (shifted != entries).any(axis=1)
                point[cone.rows[is_changed]] = (cone.to_dual(shifted) if dual else shifted)[is_changed]
        return point

    @cached_property
    def without_objective(self) -> ConicProgram:
        """The feasibility problem: the same constraints with a zero objective."""
        error_bounds = self.written_error_bounds and self.written_error_bounds._replace(c=0 * self.c)
        return replace(self, P=sp.csr_array(self.P.shape), c=0 * self.c, d=0.0, written_error_bounds=error_bounds)

    @cached_property
    def recession_program(self) -> ConicProgram:
        """The feasibility problem whose solutions are the recession directions: `-Ax` in `K` and `Px = 0`."""
        nonzero_P_rows = self.P[self.P.diagonal() != 0]
        homogeneous = replace(
            self.without_objective, b=0 * self.b, written_error_bounds=self.error_bounds._replace(b=0 * self.b)
        )
        return homogeneous.append_rows(Zero, nonzero_P_rows, np.zeros(nonzero_P_rows.shape[0]))

    def select_rows(self, is_kept: Array) -> ConicProgram:
        """Return the program with only the rows where `is_kept`. The mask must not split a cone."""
        new_indices = np.cumsum(is_kept) - 1
        kept_cones = (cone.select_cones(is_kept[cone.rows[:, 0]]) for cone in self.cones)
        cones = tuple(replace(cone, rows=new_indices[cone.rows]) for cone in kept_cones if len(cone.rows))
        error_bounds = self.written_error_bounds and self.written_error_bounds.select_rows(is_kept)
        return replace(self, A=self.A[is_kept], b=self.b[is_kept], cones=cones, written_error_bounds=error_bounds)

    def append_rows(self, kind: type[Cone], A: sp.csr_array, b: Vector) -> ConicProgram:
        """Return the program with the additional rows `b - Ax` in cones of type `kind`: `Zero` or `Nonnegative`."""
        if not b.size:
            return self
        new_bounds = replace(self, A=A, b=b, cones=(), written_error_bounds=None).error_bounds
        error_bounds = self.error_bounds._replace(
            A=sp.vstack([self.error_bounds.A, new_bounds.A], format="csr"), b=np.r_[self.error_bounds.b, new_bounds.b]
        )
        return replace(
            self,
            A=sp.vstack([self.A, A], format="csr"),
            b=np.r_[self.b, b],
            cones=(*self.cones, kind(len(self.b) + np.arange(b.size)[:, None])),
            written_error_bounds=error_bounds,
        )

    def _mask_cone_rows(self, cones: list[Cone]) -> Array:
        mask = np.zeros(len(self.b), bool)
        for cone in cones:
            mask[cone.rows] = True
        return mask


def _interleave_arrays(is_first: Array, first: Array, second: Array) -> Array:
    """Return an array with the entries of `first` where `is_first`, and those of `second` elsewhere."""
    merged = np.empty(len(is_first), second.dtype)
    merged[is_first] = first
    merged[~is_first] = second
    return merged
