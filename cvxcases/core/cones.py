"""The cones of a conic program: membership tests that account for rounding errors, and the geometry of each cone.

A `Cone` is a batch of cones of one type and dimension: row `k` of `rows` lists the program's rows that form cone `k`.
Its methods take arrays in the same layout, as in `cone.contains(s[cone.rows])`. `s` is a primal slack and `z` is a
multiplier. The validity of a bound depends only on `contains`, `contains_box` and `from_dual`.

The *scale entries* of a cone are nonnegative and limit its other entries: `t` in `|w| <= t`, or the diagonal of a
semidefinite matrix. The *extent* of an entry is the magnitude that the scale entries allow it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar, Self

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import EPS, TINY, Array, Matrix, Vector, bisect_intervals
from cvxcases._utils.threads import cached_property
from cvxcases.core.rounding import LIBRARY_ROUNDING_COUNT, ROUNDING_LEVEL, gamma, round_up
from cvxcases.core.semidefinite import bound_cholesky_error, is_semidefinite

VIOLATION_BISECTION_COUNT = 9  # on the logarithm, between 1e-16 and 1, which locates a violation to within 8%


@dataclass(frozen=True, eq=False)
class Cone(ABC):
    """A batch of cones of one type and dimension. The default methods are those of a one-dimensional cone."""

    rows: Array
    is_curved: ClassVar[bool] = True  # false for the polyhedral cones, `Zero` and `Nonnegative`

    @abstractmethod
    def contains(self, s: Array) -> Array:
        """For each cone, return whether `s` is proved to lie in it. The test allows for rounding in `from_dual`."""

    @abstractmethod
    def shift_to_interior(self, s: Array, margin: Vector | float = 0.0, floor: Array | float = 0.0) -> Array:
        """Return a point near `s` that the cone contains with a relative `margin`, and with no extent below `floor`."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """The name of the cone type in the solver interfaces."""

    def contains_box(self, s: Array, radius: Array) -> Array:
        """For each cone, return whether it contains every point within `radius` of `s`, entry by entry."""
        return self.contains(np.where(self.is_scale, s - radius, np.abs(s) + radius))

    def select_cones(self, selection: Array) -> Self:
        """Return the cones that `selection` selects. It is a Boolean mask or an array of indices."""
        if selection.dtype == bool and selection.all():
            return self
        return type(self)(*(getattr(self, field.name)[selection] for field in fields(self)))

    def from_dual(self, z: Array) -> Array:
        """Apply a symmetric linear map under which `z` is in the dual cone exactly when its image is in this cone."""
        return z

    def to_dual(self, s: Array) -> Array:
        """Apply the inverse of `from_dual` to `s`."""
        return s

    @property
    def is_scale(self) -> Array:
        """The mask of the scale entries. They are nonnegative, and the other entries' extents vanish with them."""
        return np.ones(1, bool)

    @property
    def interior_direction(self) -> Array:
        """A direction into the interior: the change in each entry that relaxes the cone constraint by one unit."""
        return self.is_scale.astype(float)

    def compute_extents(self, s: Array) -> Array:
        """Return the reference magnitude of each entry of `s`. Diagonal automorphisms scale it like the entry."""
        return s

    def compute_conjugate_point(self, s: Array) -> Array:
        """Return the negative gradient of the logarithmic barrier at `s`: its multiplier on the central path."""
        return 1 / s

    def compute_flatness(self, s: Array, z: Array) -> Array:
        """Return a diagonal estimate `W` of the inverse curvature of the boundary, which is about `s / z`.

        A step `ds` along the boundary, transverse to the ray through `s`, changes the normal `z` by `ds / W`.
        """
        return self.compute_extents(s) / self.to_dual(self.compute_extents(self.from_dual(z)))

    def project_onto_face(self, s: Array, is_zero: Array, floor: Array) -> Array:
        """Return `s` on the face where the scale entries in `is_zero` vanish. Those entries are set to `floor`."""
        is_kept = self.is_scale | (self.compute_extents(np.where(is_zero, 0.0, 1.0)) > 0)
        return np.where(is_zero, floor, np.where(is_kept, s, 0.0))

    def build_symmetry_map(self) -> sp.sparray:
        """Return the matrix that maps free parameters to the logarithms of row scalings that preserve the cones."""
        cone_count, dimension = self.rows.shape
        return sp.kron(sp.eye_array(cone_count), np.ones((dimension, 1)))

    def compute_shear(self, factors: Array) -> Vector | None:
        """Return the multiple of each cone's second entry to add to its first, so that the row `factors` preserve it.

        The result is None for a cone type that needs no shear.
        """
        return None

    def compute_violation(self, s: Array, terms: Array) -> Vector:
        """For each cone, return the smallest fraction of `terms` by which the entries of `s` must move to lie in it."""
        violations = np.zeros(len(s))
        is_outside = ~self.contains(s)
        if not is_outside.any():
            return violations
        violated_cones = self.select_cones(is_outside)
        s = s[is_outside]
        terms = terms[is_outside]

        def contains_relaxed_point(logarithm: Vector) -> Array:
            return violated_cones.contains(violated_cones._relax_point(s, 10 ** logarithm[:, None] * terms))

        start, end = np.zeros(len(s)), np.full(len(s), -16.0)
        violations[is_outside] = 10 ** bisect_intervals(contains_relaxed_point, start, end, VIOLATION_BISECTION_COUNT)
        return violations

    def compute_max_step(self, s: Array, direction: Array, max_step: Vector, bisection_count: int) -> Array:
        """Return, as a column, the longest step from `s` along `direction` that stays in each cone.

        The result is at most `max_step`, and is located by `bisection_count` steps of bisection.
        """
        steps = bisect_intervals(
            lambda step: self.contains(s + step[:, None] * direction), 0 * max_step, max_step, bisection_count
        )
        return steps[:, None]

    def _relax_point(self, s: Array, max_change: Array) -> Array:
        """Return `s` with each entry moved by up to `max_change`, in the direction that reduces the violation."""
        return np.where(self.is_scale, s + max_change, np.sign(s) * np.maximum(np.abs(s) - max_change, 0.0))


class Zero(Cone):
    """The cone `s = 0` of an equation. Its dual cone is the real line."""

    kind = "zero"
    is_curved = False

    def contains(self, s: Array) -> Array:
        return s[:, 0] == 0

    def contains_box(self, s: Array, radius: Array) -> Array:
        return (s[:, 0] == 0) & (radius[:, 0] == 0)

    def shift_to_interior(self, s: Array, margin: Vector | float = 0.0, floor: Array | float = 0.0) -> Array:
        return np.zeros_like(s)

    def from_dual(self, z: Array) -> Array:
        return 0 * z

    def compute_violation(self, s: Array, terms: Array) -> Vector:
        return np.abs(s[:, 0]) / (terms[:, 0] + TINY)


class Nonnegative(Cone):
    """The cone `s >= 0` of a linear inequality."""

    kind = "nonneg"
    is_curved = False

    def contains(self, s: Array) -> Array:
        return s[:, 0] >= 0

    def shift_to_interior(self, s: Array, margin: Vector | float = 0.0, floor: Array | float = 0.0) -> Array:
        return np.maximum(s, floor)

    def compute_violation(self, s: Array, terms: Array) -> Vector:
        return np.maximum(-s[:, 0], 0.0) / (terms[:, 0] + TINY)


@dataclass(frozen=True, eq=False)
class Power(Cone):
    """The generalized power cone: `(u, w)` with `u >= 0` and `|w|_2 <= prod u^alpha`. Each row of `alpha` sums to 1.

    `alpha = (1)` gives the second-order cone, and `alpha = (1/2, 1/2)` the rotated second-order cone.
    """

    alpha: Array

    @property
    def kind(self) -> str:
        if self.alpha.shape[1] == 1:
            return "soc"
        return "rsoc" if self.alpha.shape[1] == 2 and (self.alpha == 0.5).all() else "power"

    def contains(self, s: Array) -> Array:
        u, w = self._split_entries(s)
        max_norm = np.sqrt(np.vecdot(w, w)) * (1 + self._bound_relative_error(w))
        return (u >= 0).all(axis=1) & (max_norm <= self._compute_geometric_mean(u))

    def shift_to_interior(self, s: Array, margin: Vector | float = 0.0, floor: Array | float = 0.0) -> Array:
        u, _ = self._split_entries(np.maximum(s, floor))
        _, w = self._split_entries(s)
        max_norm = self._compute_geometric_mean(u) * (1 - margin - 1.5 * self._bound_relative_error(w))
        norm = np.sqrt(np.vecdot(w, w))
        return np.hstack([u, w * np.where(norm > max_norm, max_norm / norm, 1.0)[:, None]])

    def from_dual(self, z: Array) -> Array:
        u, w = self._split_entries(z)
        return np.hstack([u / self.alpha, w])

    def to_dual(self, s: Array) -> Array:
        u, w = self._split_entries(s)
        return np.hstack([u * self.alpha, w])

    @property
    def is_scale(self) -> Array:
        return np.arange(self.rows.shape[1]) < self.alpha.shape[1]

    def compute_extents(self, s: Array) -> Array:
        u, w = self._split_entries(s)
        return np.hstack([u, np.broadcast_to(self._compute_geometric_mean(u)[:, None], w.shape)])

    def compute_conjugate_point(self, s: Array) -> Array:
        u, w = self._split_entries(s)
        mean = self._compute_geometric_mean(u)[:, None]
        norm = np.sqrt(np.vecdot(w, w))[:, None]
        barrier_argument = (mean - norm) * (mean + norm)
        z_u = (2 * self.alpha * mean**2 / barrier_argument + 1 - self.alpha) / u
        return np.hstack([z_u, -2 * w / barrier_argument])

    def build_symmetry_map(self) -> sp.sparray:
        # Each entry of `u` has a free factor, and `w` is scaled by their weighted geometric mean.
        cone_count, dimension = self.rows.shape
        base_count = self.alpha.shape[1]
        u_exponents = np.broadcast_to(np.eye(base_count), (cone_count, base_count, base_count))
        w_exponents = np.repeat(self.alpha[:, None], dimension - base_count, axis=1)
        blocks = base_count * np.hstack([u_exponents, w_exponents])
        return sp.bsr_array((blocks, np.arange(cone_count), np.arange(cone_count + 1)))

    def _split_entries(self, s: Array) -> tuple[Array, Array]:
        """Return `u` and `w`."""
        return s[:, : self.alpha.shape[1]], s[:, self.alpha.shape[1] :]

    def _compute_geometric_mean(self, u: Array) -> Array:
        return np.prod(np.maximum(u, 0.0) ** self.alpha, axis=1)

    def _bound_relative_error(self, w: Array) -> Array:
        """Bound the rounding in `|w| / prod u^alpha`: a sum of squares, its root, and a power of each entry of `u`."""
        base_count = self.alpha.shape[1]
        power_rounding_count = (LIBRARY_ROUNDING_COUNT + 1) * base_count if base_count > 1 else 0
        return gamma(np.count_nonzero(w, axis=1) / 2 + 3 + power_rounding_count)


def rotate_row_pairs(pairs: Array, rows: Matrix, factor: float = 1.0) -> Matrix:
    """Return `rows` with each pair of rows `(t, u)` that `pairs` indexes replaced by `factor (t + u, t - u)`.

    `factor = 1/2` maps rotated second-order cones to standard ones, and the multipliers of those back. `factor = 1`
    gives the inverse map.
    """
    if not pairs.size:
        return rows
    first, second = pairs.T
    if not sp.issparse(rows):
        rotated = np.array(rows, float)
        rotated[first] = factor * rows[first] + factor * rows[second]
        rotated[second] = factor * rows[first] - factor * rows[second]
        return rotated
    index = np.arange(rows.shape[0])
    diagonal = np.ones(rows.shape[0])
    diagonal[first] = factor
    diagonal[second] = -factor
    coordinates = np.r_[index, first, second], np.r_[index, second, first]
    return sp.csr_array((np.r_[diagonal, np.full(pairs.size, factor)], coordinates)) @ rows


class Exponential(Cone):
    """The exponential cone: `(x, y, z)` with `y, z >= 0` and `x <= y log(z / y)`. The right side is 0 at `y = 0`."""

    kind = "exp"
    is_scale = np.array([False, True, True])
    interior_direction = np.array([-1.0, 1.0, 1.0])

    def contains(self, s: Array) -> Array:
        x, y, z = s.T
        max_x, error = self._compute_max_x(y, z)
        return (y >= 0) & (z >= 0) & (x <= max_x - error)

    def contains_box(self, s: Array, radius: Array) -> Array:
        # `y log(z / y)` is concave in `y`, so its minimum is at an end of the interval.
        return self.contains(s + radius * [1.0, -1.0, -1.0]) & self.contains(s + radius * [1.0, 1.0, -1.0])

    def shift_to_interior(self, s: Array, margin: Vector | float = 0.0, floor: Array | float = 0.0) -> Array:
        x = s[:, 0]
        _, y, z = np.maximum(s, floor).T
        max_x, error = self._compute_max_x(y, z)
        return np.column_stack([np.minimum(x, max_x - error - margin * (y + np.abs(max_x))), y, z])

    def from_dual(self, z: Array) -> Array:
        return z[:, [1, 0, 2]] * [-1.0, -1.0, np.e]

    def to_dual(self, s: Array) -> Array:
        return s[:, [1, 0, 2]] / [-1.0, -1.0, np.e]

    def compute_extents(self, s: Array) -> Array:
        return s[:, [1, 1, 2]]

    def compute_conjugate_point(self, s: Array) -> Array:
        x, y, z = s.T
        max_x, _ = self._compute_max_x(y, z)
        slack = max_x - x
        return np.column_stack([-1 / slack, (max_x / y - 1) / slack + 1 / y, (y / slack + 1) / z])

    def compute_flatness(self, s: Array, z: Array) -> Array:
        # The ratio of the extents overestimates the curvature of the boundary by `factor`, from 0.7 to 3.8.
        logarithm = np.log(s[:, 2:] / s[:, 1:2])
        factor = 1 + np.e - (logarithm + np.e) ** 2 / (logarithm**2 + 1 + np.e)
        return factor * self.compute_extents(s) / self.compute_extents(self.from_dual(z))

    def project_onto_face(self, s: Array, is_zero: Array, floor: Array) -> Array:
        is_forced_to_zero = is_zero[:, 2:] & self.is_scale  # `z = 0` implies `y = 0`
        return np.where(is_zero | is_forced_to_zero, floor, s)

    def compute_shear(self, factors: Array) -> Vector:
        return np.log(factors[:, 2] / factors[:, 1])  # scaling `z` by `k` adds `y log k` to the bound on `x`

    def _relax_point(self, s: Array, max_change: Array) -> Array:
        min_x, min_y, _ = (s - max_change).T
        _, max_y, max_z = (s + max_change).T
        y = np.clip(max_z / np.e, min_y, max_y)  # `y log(z / y)` has its maximum at `y = z / e`
        return np.column_stack([min_x, y, max_z])

    def _compute_max_x(self, y: Array, z: Array) -> tuple[Array, Array]:
        """Return `y log(z / y)` and a bound on its rounding error.

        The bound covers three roundings in the argument, the error of the logarithm, and two roundings after it.
        """
        with np.errstate(all="ignore"):
            logarithm = np.where(y > 0, np.log(z / y), 0.0)
        return y * logarithm, y * (gamma(4) + gamma(LIBRARY_ROUNDING_COUNT + 3) * np.abs(logarithm))


class Semidefinite(Cone):
    """Positive semidefinite matrices in Clarabel's packed form: one triangle, off-diagonal entries times sqrt(2)."""

    kind = "psd"

    @cached_property
    def order(self) -> int:
        """The number of rows of each matrix."""
        return int(np.sqrt(2 * self.rows.shape[1]))

    @cached_property
    def triangle(self) -> tuple[Array, Array, Array]:
        """The row index, the column index and the scale factor of each packed entry."""
        i, j = np.tril_indices(self.order)
        return i, j, np.where(i == j, 1.0, np.sqrt(2))

    @cached_property
    def packed_indices(self) -> Array:
        """For each entry of a matrix, its index in the packed form."""
        i, j = np.indices((self.order, self.order))
        row = np.maximum(i, j)
        return row * (row + 1) // 2 + np.minimum(i, j)

    def build_unpacking_matrix(self) -> sp.csr_array:
        """Return the matrix of `unpack`, with one row for each entry of the flattened result."""
        indices = self.packed_indices.ravel()
        _, _, factors = self.triangle
        return sp.csr_array((1 / factors[indices], indices, np.arange(indices.size + 1)))

    def unpack(self, s: Array) -> Array:
        """Return the symmetric matrix for each row of `s`."""
        _, _, factors = self.triangle
        return (s / factors).take(self.packed_indices, axis=1)

    def pack(self, matrices: Array) -> Array:
        """Return the packed form of each of the symmetric `matrices`."""
        i, j, factors = self.triangle
        return matrices[:, i, j] * factors

    def contains(self, s: Array) -> Array:
        return np.array([is_semidefinite(matrix) for matrix in self.unpack(s)], bool)

    def contains_box(self, s: Array, radius: Array) -> Array:
        """Subtract Gershgorin's bound on the perturbation, weighted by the roots of the diagonal, from the diagonal."""
        roots = np.sqrt(np.maximum(s[:, self.is_scale], TINY))
        shifts = round_up(roots * (self.unpack(radius) / roots[:, None, :]).sum(axis=2), self.order + 4)
        shifted = s.copy()
        shifted[:, self.is_scale] -= shifts
        return self.contains(shifted)

    def shift_to_interior(self, s: Array, margin: Vector | float = 0.0, floor: Array | float = 0.0) -> Array:
        """Increase the diagonal by a relative amount, or by a multiple of the identity if that change is smaller.

        The relative amount is large if a diagonal entry is tiny.
        """
        is_diagonal = self.is_scale
        cholesky_error = bound_cholesky_error(self.order)
        s = np.where(is_diagonal, np.maximum(s, floor), s)
        extents = self.compute_extents(s)
        normalized = np.nan_to_num(np.where(extents > 0, s / extents, is_diagonal), posinf=0.0, neginf=0.0)
        min_eigenvalue = np.linalg.eigvalsh(self.unpack(normalized))[:, :1]
        relative_shift = np.maximum(margin + 3 * cholesky_error - min_eigenvalue, 0.0)
        if not margin:  # a singular matrix may change only at the level of rounding
            relative_shift[(relative_shift > 0) & (min_eigenvalue > -cholesky_error)] = 0.6 * ROUNDING_LEVEL
        shifted = np.where(is_diagonal, s * (1 + relative_shift), np.where(extents > 0, s, 0.0))

        is_indefinite = min_eigenvalue[:, 0] < -np.sqrt(EPS)
        if is_indefinite.any():
            indefinite = s[is_indefinite]
            eigenvalues = np.linalg.eigvalsh(self.unpack(np.nan_to_num(indefinite)))
            absolute_shift = (margin + 3 * cholesky_error) * eigenvalues[:, -1:] - eigenvalues[:, :1]
            is_smaller = absolute_shift < relative_shift[is_indefinite] * indefinite.max(axis=1, keepdims=True)
            shifted[is_indefinite] = np.where(
                is_smaller, indefinite + absolute_shift * self.interior_direction, shifted[is_indefinite]
            )
        return shifted

    @property
    def is_scale(self) -> Array:
        i, j, _ = self.triangle
        return i == j

    def compute_extents(self, s: Array) -> Array:
        i, j, _ = self.triangle
        roots = np.sqrt(s[:, i == j])
        return roots[:, i] * roots[:, j]

    def compute_conjugate_point(self, s: Array) -> Array:
        extents = self.compute_extents(s)
        eigenvalues, eigenvectors = np.linalg.eigh(self.unpack(np.nan_to_num(s / extents)))
        return self.pack(eigenvectors / np.maximum(eigenvalues, EPS)[:, None] @ eigenvectors.mT) / extents

    def build_symmetry_map(self) -> sp.sparray:
        # The congruence `D S D`, with `D` diagonal, scales the entry `(i, j)` by `d_i d_j`.
        i, j, _ = self.triangle
        identity = sp.eye_array(self.order, format="csr")
        return sp.kron(sp.eye_array(len(self.rows)), identity[i] + identity[j])

    def _relax_point(self, s: Array, max_change: Array) -> Array:
        row_maxima = self.unpack(max_change).max(axis=-1)
        return s + self.pack(row_maxima[..., None] * np.eye(self.order))
