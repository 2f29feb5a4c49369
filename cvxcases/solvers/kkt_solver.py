"""The linear system of a Newton step or a projection, `[[P + diag(top), A'], [A, -diag(bottom)]]`, with a border.

The rows and columns that hold the dense data are set apart as the border, so that the rest falls into small blocks: one
for each sample, or each asset. QDLDL factors the rest, whose inverse is block diagonal, and the border's Schur
complement is one BLAS product. That picks the primal or the dual normal equations, whichever is smaller. Where no
border does this, QDLDL factors the whole. It does not pivot, so `top` and `bottom` must be well above rounding.

R. J. Vanderbei, "Symmetric quasidefinite matrices", SIAM Journal on Optimization 5, 1995.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import qdldl
import scipy.sparse as sp
from scipy.linalg.blas import dtrsm, dtrsv
from scipy.linalg.lapack import dgetrf, dgetrs, dpotrf
from scipy.sparse.csgraph import connected_components

from cvxcases._utils.linalg import Array, Triplets, Vector, split_into_slices

DENSE_DEGREE = 12  # a node that would take this many entries with it may join the border
SHALLOW, DEEPEST_BLOCK = 4, 40  # nodes of one block that touch the border, each of which costs a solve
LARGEST_BORDER = 8000  # its Schur complement takes 500 MB
FULL_ROW = 0.08  # of the border: a block with a row this full goes through BLAS
SMALL_SIZE = 80  # so small a system is all border
RUN_ENTRIES = 100_000  # of the dense rows, that are scaled at a time
BORDER_FROM = 3000  # entries: QDLDL is quick on fewer, however they lie


class KktSolver:
    """The last `varying` entries of `A` may change from one `factor` to the next."""

    def __init__(self, P: Triplets, A: Triplets, varying: int = 0) -> None:
        self.curvature = P.diagonal()
        self.size = sum(A.shape)
        is_upper = P.row < P.col
        # A graph, with a node for each column and then each row, and an edge `first < second` for each entry.
        first = np.concatenate([P.row[is_upper], A.col], dtype=np.int32)
        second = np.concatenate([P.col[is_upper], A.row], dtype=np.int32)
        second[len(second) - len(A.row) :] += A.shape[1]
        self.values = np.concatenate([P.data[is_upper], A.data])
        self.fixed = len(self.values) - varying
        self.coupling: Coupling | None = None
        self._ldl: Any = None
        is_border, blocks = _border(first, second, self.size)
        self.border, self.rest = is_border.nonzero()[0], (~is_border).nonzero()[0]
        if not self.border.size:
            self._set_up_rest(first, second, np.arange(len(first)))
            return
        if not self.rest.size:
            self._set_up_corner(first, second, np.arange(len(first)))
            return
        place = np.empty(self.size, np.int32)
        place[self.border], place[self.rest] = np.arange(self.border.size), np.arange(self.rest.size)
        first_in, second_in, first, second = is_border[first], is_border[second], place[first], place[second]
        inner, outer = np.flatnonzero(first_in & second_in), np.flatnonzero(~(first_in | second_in))
        self._set_up_corner(first[inner], second[inner], inner)
        self._set_up_rest(first[outer], second[outer], outer)
        ends = np.where(first_in, second, first), np.where(first_in, first, second)
        across = Triplets(*ends, self.values, (self.rest.size, self.border.size))
        self.coupling = Coupling(across, first_in != second_in, self.fixed, blocks[self.rest])

    def _set_up_corner(self, first: Array, second: Array, edges: Array) -> None:
        """The dense block among the border's own nodes."""
        self.inner, self.inner_places = edges, (first, second)
        self.corner = np.zeros((self.border.size, self.border.size))
        self._set_inner(0)

    def _set_up_rest(self, first: Array, second: Array, edges: Array) -> None:
        """Its upper triangle, and where the entries that change lie in that. Serial numbers show where they go."""
        diagonal = np.arange(self.rest.size, dtype=np.int32)
        serials = np.concatenate([edges, len(self.values) + self.rest]) + 1.0
        places = np.concatenate([first, diagonal]), np.concatenate([second, diagonal])
        self.upper = sp.csc_array((serials, places), shape=(self.rest.size, self.rest.size))
        sources = self.upper.data.astype(np.intp) - 1
        self._changing = np.flatnonzero(sources >= self.fixed)
        self._sources = sources[self._changing] - self.fixed
        self.upper.data = self.values.take(sources, mode="clip") if len(self.values) else self.upper.data

    def factor(self, top: Vector, bottom: Vector, varying: Vector | None = None) -> None:
        """Raises `RuntimeError` at a zero pivot."""
        diagonal = np.concatenate([self.curvature + top, -bottom])
        if varying is not None:
            self.values[self.fixed :] = varying
        if self.rest.size:
            self.upper.data[self._changing] = np.concatenate([self.values[self.fixed :], diagonal])[self._sources]
            if self._ldl:
                self._ldl.update(self.upper, upper=True)
            else:
                self._ldl = qdldl.Solver(self.upper, upper=True)
        if self.border.size:
            if varying is not None:
                self._set_inner(int(np.searchsorted(self.inner, self.fixed)))
            schur = self.coupling.complement(self.corner, self._ldl.solve) if self.coupling else self.corner.copy()
            schur.ravel()[:: len(schur) + 1] += diagonal[self.border]
            self._solve_border = _quasidefinite_solver(schur, diagonal[self.border] > 0)

    def solve(self, rhs: Vector) -> Vector:
        if not self.size:
            return rhs
        if not self.coupling:
            return self._ldl.solve(rhs) if self._ldl else self._solve_border(rhs)
        solution, in_rest = np.empty(self.size), rhs[self.rest]
        on_border = self._solve_border(rhs[self.border] - self.coupling.transposed_times(self._ldl.solve(in_rest)))
        solution[self.border] = on_border
        solution[self.rest] = self._ldl.solve(in_rest - self.coupling.times(on_border))
        return solution

    def _set_inner(self, start: int) -> None:
        """Copy the entries among the border's own nodes, from that one on."""
        i, j = (places[start:] for places in self.inner_places)
        self.corner[i, j] = self.corner[j, i] = self.values[self.inner[start:]]


class Coupling:
    """`C`, the entries between the rest and the border. The rows of full blocks are dense, and the others sparse."""

    def __init__(self, entries: Triplets, is_across: Array, fixed: int, blocks: Array) -> None:
        """From those of the system's entries that are across. It keeps their `data`, which may change past `fixed`."""
        rows, columns, self.values, (self.size, width) = entries
        rows = np.where(is_across, rows, np.int32(self.size))
        counts = np.bincount(rows, minlength=self.size + 1)[:-1]
        is_dense = np.isin(blocks, blocks[counts > max(FULL_ROW * width, 2)])
        self.dense_rows, self.sparse_rows = (np.flatnonzero((counts > 0) & kind) for kind in (is_dense, ~is_dense))
        # Every other entry is written to a spare last row.
        place = np.full(self.size + 1, self.dense_rows.size * width)
        place[self.dense_rows] = np.arange(self.dense_rows.size) * width
        flat = place[rows]
        flat += np.where(is_across, columns, np.int32(0))
        self._fixed, self._varying = fixed, flat[fixed:].copy()
        self._flat = np.zeros((self.dense_rows.size + 1) * width)
        self._flat[flat] = self.values
        self.dense = self._flat.reshape(-1, width)[:-1]
        self._is_constant = bool((self._varying >= self.dense.size).all())

        others = np.flatnonzero(is_across & (flat >= self.dense.size))
        places = np.searchsorted(self.sparse_rows, rows[others]), columns[others]
        self.sparse = sp.csr_array((others + 1.0, places), shape=(self.sparse_rows.size, width))
        self._sparse_sources = self.sparse.data.astype(np.intp) - 1
        self._transposed = self.sparse.T
        self._inverses = BlockInverse(self.dense_rows, blocks), BlockInverse(self.sparse_rows, blocks)
        self._last: tuple[Vector, Array] | None = None

    def times(self, vector: Vector) -> Vector:
        product = np.zeros(self.size)
        product[self.dense_rows], product[self.sparse_rows] = self.dense @ vector, self.sparse @ vector
        return product

    def transposed_times(self, vector: Vector) -> Vector:
        return vector[self.dense_rows] @ self.dense + self._transposed @ vector[self.sparse_rows]

    def complement(self, corner: Array, solve: Callable[[Vector], Vector]) -> Array:
        """`corner - C' R^-1 C`. Blocks do not mix, so one solve finds a column of every block's inverse."""
        self._flat[self._varying] = self.values[self._fixed :]
        self.sparse.data[:] = self.values[self._sparse_sources]
        probes = np.zeros((max(inverse.depth for inverse in self._inverses), self.size))
        for inverse in self._inverses:
            probes[inverse.slots, inverse.nodes] = 1.0
        columns = np.array([*map(solve, probes)]).reshape(probes.shape)
        on_dense, on_sparse = (inverse.matrix(columns) for inverse in self._inverses)
        if not (self._is_constant and self._last and np.array_equal(self._last[0], on_dense.data)):
            self._last = on_dense.data, self._dense_congruence(on_dense)  # least squares gives the same every time
        schur = corner - self._last[1] if self.dense.size else corner.copy()
        if self.sparse.nnz:
            part = (self._transposed @ (on_sparse @ self.sparse)).tocoo()
            schur[part.row, part.col] -= part.data
        return schur

    def _dense_congruence(self, inverse: sp.csr_array) -> Array:
        weights, (count, width) = inverse.data, self.dense.shape
        if not (weights.size == count and ((weights <= 0).all() or (weights >= 0).all())):
            return self.dense.T @ (inverse @ self.dense)
        total = np.zeros((width, width))
        roots = np.sqrt(np.abs(weights))[:, None]
        for rows in split_into_slices(count, max(RUN_ENTRIES // width, 2 * width)):
            scaled = self.dense[rows] * roots[rows]
            total += scaled.T @ scaled  # a symmetric product takes half the time
        return np.sign(weights.sum()) * total


class BlockInverse:
    """The entries of a block diagonal inverse among some `nodes`. Each node has a slot that is its own in its block."""

    def __init__(self, nodes: Array, blocks: Array) -> None:
        self.nodes, count = nodes, nodes.size
        members = sp.csr_array(
            (np.ones(count), blocks[nodes], np.arange(count + 1)), shape=(count, blocks.max(initial=0) + 1)
        )
        self.pattern = sp.csr_array(members @ members.T)
        self.pattern.sort_indices()
        rows = np.repeat(np.arange(count), np.diff(self.pattern.indptr))
        self.slots = np.flatnonzero(self.pattern.indices == rows) - self.pattern.indptr[:-1]
        self.depth = int(self.slots.max(initial=-1)) + 1
        self._places = self.slots[self.pattern.indices] * len(blocks) + nodes[rows]

    def matrix(self, columns: Array) -> sp.csr_array:
        self.pattern.data = columns.ravel()[self._places]
        return self.pattern


def _quasidefinite_solver(matrix: Array, is_positive: Array) -> Callable[[Vector], Vector]:
    """By a Cholesky factorisation for each sign, or else by LU if rounding has made that fail."""
    if len(matrix) <= SMALL_SIZE:
        return lu_solver(matrix)
    sign = 1.0 if 2 * np.count_nonzero(is_positive) >= len(matrix) else -1.0
    is_many = is_positive if sign > 0 else ~is_positive
    many, few = np.flatnonzero(is_many), np.flatnonzero(~is_many)
    is_leading = is_many[: many.size].all()  # then no copy is needed
    block = matrix[: many.size, : many.size] if is_leading else matrix[many][:, many]
    factor, failed = dpotrf((sign * block).T, clean=False, overwrite_a=True)
    if failed:
        return lu_solver(matrix)
    if not few.size:
        return lambda rhs: dtrsv(factor, dtrsv(factor, sign * rhs, trans=1))
    half = dtrsm(1.0, factor, sign * matrix[few][:, many].T, trans_a=1)
    solve_small = lu_solver(sign * matrix[few][:, few] - half.T @ half)

    def solve(rhs: Vector) -> Vector:
        solution = np.empty(len(rhs))
        forward = dtrsv(factor, sign * rhs[many], trans=1)
        solution[few] = solve_small(sign * rhs[few] - forward @ half)
        solution[many] = dtrsv(factor, forward - half @ solution[few])
        return solution

    return solve


def lu_solver(symmetric: Array) -> Callable[[Vector], Vector]:
    factors = dgetrf(symmetric.T)[:2]
    return lambda rhs: dgetrs(*factors, rhs)[0]


def _border(first: Array, second: Array, size: int) -> tuple[Array, Array]:
    """Whether each node is in the border, and a number for the block of each other node."""
    none = np.zeros(size, bool), np.zeros(size, np.int32)
    if size <= SMALL_SIZE:
        return np.ones(size, bool), none[1]
    if len(first) < BORDER_FROM:
        return none
    degrees = (np.bincount(first, minlength=size) + np.bincount(second, minlength=size)).astype(np.int32)
    # Each entry is the business of whichever of its two nodes has more.
    owners = np.where(degrees[first] >= degrees[second], first, second)
    is_border = np.bincount(owners, minlength=size) >= DENSE_DEGREE
    count = int(is_border.sum())
    if not (0 < count <= LARGEST_BORDER and degrees[is_border].mean() >= count / 4):
        return none  # a sparse Schur complement is better left to QDLDL
    left = np.flatnonzero(~is_border[owners])
    blocks, depths = _blocks(first[left], second[left], is_border, degrees)
    # The last few nodes of a dense block own few entries, and are left over as a deep block of their own.
    is_left_over = (depths > SHALLOW) & (degrees >= DENSE_DEGREE)
    if 0 < np.count_nonzero(is_left_over) <= max(count / 4, 2 * DENSE_DEGREE):
        is_border |= is_left_over
        blocks, depths = _blocks(first[left], second[left], is_border, degrees)
    return (is_border, blocks) if depths.max() <= DEEPEST_BLOCK else none


def _blocks(first: Array, second: Array, is_border: Array, degrees: Array) -> tuple[Array, Array]:
    """For each node, its block's number, and how many of that block's nodes touch the border."""
    size, is_kept = len(degrees), ~(is_border[first] | is_border[second])
    first, second = first[is_kept], second[is_kept]
    graph = sp.csr_array((np.ones(first.size), (first, second)), shape=(size, size))
    blocks = connected_components(graph, directed=False)[1]
    touches = (np.bincount(np.concatenate([first, second]), minlength=size) < degrees) & ~is_border
    return blocks, np.bincount(blocks[touches], minlength=size)[blocks]
