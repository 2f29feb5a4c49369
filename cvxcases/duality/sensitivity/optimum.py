"""A verified optimum, with its binding rows and its two optimal faces: all optimal `(x, s)`, and all optimal `z`."""

import math
from collections.abc import Iterator
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvxcases._utils.limits import BYTES_PER_NONZERO, TooLargeError, require_memory
from cvxcases._utils.linalg import TINY, Array, Vector
from cvxcases._utils.threads import WorkerThread, cached_property
from cvxcases.core.cones import Cone, Semidefinite
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import ROUNDING_LEVEL
from cvxcases.duality.sensitivity.optimal_face import EntryMasks, OptimalFace
from cvxcases.duality.sensitivity.weakly_active import (
    RowScales,
    compute_relative_multipliers,
    resolve_weakly_active_rows,
)
from cvxcases.solvers.preconditioning import ProgramTransform
from cvxcases.solving.fallback_solver import FallbackSolver
from cvxcases.solving.problem_solver import ProblemSolver
from cvxcases.verification.residuals import compute_row_maxima, compute_row_scales
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR, DEFAULT_TOL

# These are relative to a row's size. Without an exactly complementary solution, a row whose slack is between them
# binds if its relative multiplier is larger than its relative slack.
MIN_SLACK_TOL, MAX_SLACK_TOL = 1e-9, 1e-3
BOUNDARY_TOL = 1e-4  # the distance to a curved cone's boundary, relative to its size. Too large a value only costs time
GAP_MARGIN = 1e4  # a multiplier whose term is this many times the duality gap is not an artifact of the barrier
MAX_REFINEMENT_COUNT = 2  # further strategies to run if a part of the model is too small for the gap to resolve it
SECANT_GAP = 1e-11  # the relative duality gap that is requested for the values in a secant
MAX_PROJECTOR_NONZEROS = 6500  # a projector has about rank * (order - rank), and its equations have the square of that
DUALS_HINT = "duals(problem) returns one set of multipliers."


class NoOptimumError(ValueError):
    """The problem is infeasible, unbounded or ambiguous. The caller has the user's problem, and reports which."""


class Optimum:
    """A verified solution of `program`, from `problem_solver` and independent of the values stored on the problem.

    Attributes
    ----------
    x, s, z
        The primal solution, the slacks and the multipliers. Each zero in `s` and `z` is exact.
    value, scale
        The optimal value of `program`, and the magnitude that errors in it are relative to.
    is_binding, is_unknown
        Masks of the binding rows, and of the rows whose multiplier could not be distinguished from zero.
    row_sizes, slack_tolerances
        The magnitude of each row, and the slack up to which it binds.
    magnitudes
        The typical magnitude of each entry of `(x, z, 1)`.
    accuracy
        The relative accuracy of `x` and `z`.
    """

    def __init__(self, problem_solver: ProblemSolver) -> None:
        self.model = problem_solver.model
        self.worker = WorkerThread()  # runs the linear programs of the faces
        while not (self._load_solution(problem_solver) and self._is_stationary()):
            solver = problem_solver.get_reported_solver(DEFAULT_TOL)
            if solver.bounds.has_no_optimum or problem_solver.analysis.find_ambiguity(DEFAULT_TOL):
                raise NoOptimumError
            if not solver.can_continue:
                raise cp.SolverError(
                    "The optimum of problem could not be verified accurately enough to identify the binding "
                    "constraints. See the certificate that cvxcases.solve(problem) returns, and solve parts of very "
                    "different magnitudes separately."
                )
            solver.run_next_strategy(DEFAULT_TOL)
        for _ in range(MAX_REFINEMENT_COUNT):
            solver = problem_solver.get_reported_solver(DEFAULT_TOL)
            if self._has_complementary_cones() or not solver.can_continue:
                break
            solver.run_next_strategy(DEFAULT_TOL)
            self._load_solution(problem_solver)
        self.is_linear = self.program.is_linear

    def _load_solution(self, problem_solver: ProblemSolver) -> bool:
        """Store the best solution of `problem_solver` and classify its rows. Return False if it is not verified."""
        interpretation = problem_solver.tighten_bounds(math.nan, DEFAULT_TOL)
        if not interpretation.has_optimum(DEFAULT_TOL) or problem_solver.analysis.find_ambiguity(DEFAULT_TOL):
            return False
        summary = interpretation.summarize_points()
        problem_solver.get_solver(interpretation).polish_solution(DEFAULT_TOL)
        self.program = program = problem_solver.analysis.drop_insignificant_entries(interpretation)
        self.x, _, z = interpretation.bounds.get_solution()
        is_exact = interpretation.bounds.has_complementary_pair
        if is_exact:
            self.x = _zero_roundoff_entries(program, self.x)
        self.value = summary.upper
        self.scale = summary.compute_kkt_scale(summary.upper)
        self.row_sizes = _compute_row_sizes(program, self.x, summary.variable_units)
        s = program.b - program.A @ self.x
        gradient_terms = program.gradient.compute_terms(np.r_[self.x, z]) + TINY
        self.is_unknown = np.zeros(len(z), bool)
        self.magnitudes = _compute_magnitudes(program, self.x, z, summary.variable_units)
        self.accuracy = DEFAULT_DATA_ERROR if is_exact else DEFAULT_TOL / 10
        if is_exact:
            rounding_errors = 10 * ROUNDING_LEVEL * program.slack.compute_terms(self.x)
            self.slack_tolerances = program.bound_slack_error(self.x) + rounding_errors
            is_binding = (s <= self.slack_tolerances) | (z != 0)
            relative_multipliers = np.abs(z) * compute_row_maxima(program.slack.magnitudes, 1 / gradient_terms)
            has_multiplier = relative_multipliers > DEFAULT_DATA_ERROR
        else:
            # The multipliers of inactive rows are of the order of the gap, and must not count as significant terms.
            min_cost_term = _compute_min_cost_term(program, summary.variable_units)
            min_term = min(self.scale, max(min_cost_term, GAP_MARGIN * abs(s @ z)))
            gradient_terms += np.where(program.c == 0, min_term / (summary.variable_units + TINY), 0.0)
            scales = RowScales(self.row_sizes, gradient_terms)
            self.x, z, self.is_unknown = resolve_weakly_active_rows(program, self.x, z, scales)
            s = program.b - program.A @ self.x
            relative_multipliers = compute_relative_multipliers(program, z, scales)
            self.slack_tolerances = np.clip(relative_multipliers, MIN_SLACK_TOL, MAX_SLACK_TOL) * self.row_sizes
            is_binding = s <= self.slack_tolerances
            has_multiplier = is_binding & (relative_multipliers > np.maximum(s / self.row_sizes, MIN_SLACK_TOL))
        self._store_binding_rows(s, z, is_binding, has_multiplier)
        return True

    def _store_binding_rows(self, s: Vector, z: Vector, is_binding: Array, has_multiplier: Array) -> None:
        """Store `is_binding`, `s` and `z`, with exact zeros. The masks apply to the linear inequalities.

        An equation always binds, and a curved cone binds as a whole if its slack is near its boundary.
        """
        program = self.program
        self.is_binding = is_binding | program.is_equation
        has_multiplier = has_multiplier | program.is_equation
        self.s = np.where(self.is_binding & ~program.is_curved, 0.0, s)
        for cone in filter(lambda cone: cone.is_curved, program.cones):
            margin = BOUNDARY_TOL * self.row_sizes[cone.rows] * cone.interior_direction
            is_interior = cone.contains(s[cone.rows] - margin)
            self.is_binding[cone.rows] = has_multiplier[cone.rows] = ~is_interior[:, None]
        self.z = np.where(has_multiplier, z, 0.0)

    def _has_complementary_cones(self) -> bool:
        """Return whether each binding curved cone is complementary relative to its own terms."""
        for cone in filter(lambda cone: cone.is_curved, self.program.cones):
            z = self.z[cone.rows]
            terms = np.vecdot(self.row_sizes[cone.rows], np.abs(z))
            min_cost_term = _compute_min_cost_term(self.program, self.magnitudes[: self.x.size])
            is_significant = terms > MAX_SLACK_TOL * min_cost_term
            if (is_significant & (np.vecdot(self.s[cone.rows], z) > DEFAULT_TOL * terms)).any():
                return False
        return True

    def _is_stationary(self) -> bool:
        """Return whether the Lagrangian's gradient is near zero in each variable that has a linear cost.

        It is not if a part of the model is so small, relative to the rest, that its rows have not converged.
        """
        program, xz = self.program, np.r_[self.x, self.z]
        tolerances = MAX_SLACK_TOL * program.gradient.compute_terms(xz) + program.bound_gradient_error(xz)
        residuals = np.abs(program.gradient.G @ xz + program.c)
        return bool((residuals <= tolerances)[program.c != 0].all())

    @cached_property
    def accurate_minimum(self) -> tuple[float, float]:
        """The optimal value and its error bound, from `compute_accurate_minimum`."""
        return compute_accurate_minimum(self.program)

    @cached_property
    def dual_face(self) -> OptimalFace:
        """The optimal `z`: `A'z` is constant, and only the binding rows have multipliers."""
        program, transform = self.program, self._transform
        B = transform.E.T / transform.weight
        cone_equations = (equations @ B for equations in self._build_cone_equations(dual=True))
        M = sp.vstack([transform.program.A.T, *cone_equations])
        masks = EntryMasks(
            is_nonnegative=~(program.is_equation | program.is_curved),
            is_fixed=~self.is_binding,
            is_curved=program.is_curved,
        )
        return OptimalFace(M, B, transform.weight * transform.T.T, self.z, masks, self.worker)

    @cached_property
    def primal_face(self) -> OptimalFace:
        """The optimal `(x, s)`: `Ax + s` and `Px` are constant, and only the rows with no multiplier have slack."""
        program, transform = self.program, self._transform
        A, P = transform.program.A, transform.program.P
        blocks = [[A, sp.eye_array(len(self.s))], [P[P.diagonal() != 0], None]]
        blocks += [[None, equations @ transform.E_inverse] for equations in self._build_cone_equations(dual=False)]
        is_linear_inequality = ~(program.is_equation | program.is_curved)
        x_mask = np.zeros(self.x.size, bool)
        masks = EntryMasks(
            is_nonnegative=np.r_[x_mask, is_linear_inequality],
            is_fixed=np.r_[x_mask, program.is_equation | (is_linear_inequality & (self.z > 0))],
            is_curved=np.r_[x_mask, program.is_curved],
        )
        B = sp.block_diag([transform.T, transform.E_inverse])
        return OptimalFace(sp.block_array(blocks), B, transform.E, np.r_[self.x, self.s], masks, self.worker)

    @cached_property
    def _transform(self) -> ProgramTransform:
        return ProgramTransform.from_program(self.program).equilibrate_data().orthogonalize_columns()

    def _build_cone_equations(self, *, dual: bool) -> Iterator[sp.sparray]:
        """Yield the matrices of homogeneous equations for the binding curved cones.

        If `dual` is true, they keep a cone's `z` in the span of the normals at its `s`. Otherwise they keep its `s` in
        the span of the cone's face that contains it.
        """
        identity = sp.eye_array(len(self.s), format="csr")
        for cone in filter(lambda cone: cone.is_curved, self.program.cones):
            binding_cone = cone.select_cones(self.is_binding[cone.rows[:, 0]])
            rows = binding_cone.rows
            if len(rows):
                is_semidefinite = isinstance(binding_cone, Semidefinite)
                build_equations: Any = _build_semidefinite_equations if is_semidefinite else _build_ray_equations
                yield build_equations(binding_cone, self.s[rows], self.row_sizes[rows], dual) @ identity[rows.ravel()]


def compute_accurate_minimum(program: ConicProgram) -> tuple[float, float]:
    """Return the optimal value of `program`, to as many digits as can be verified, and a bound on its error."""
    bounds = FallbackSolver(program).solve_until(
        lambda bounds: bounds.width <= SECANT_GAP * abs(bounds.interval[0]) < math.inf, SECANT_GAP * 1e3
    )
    if bounds.is_infeasible or bounds.is_unbounded:
        return math.inf if bounds.is_infeasible else -math.inf, 0.0
    value = sum(bounds.interval) / 2 if bounds.width < math.inf else math.nan
    return value, bounds.width / 2 + ROUNDING_LEVEL * abs(value)


def _compute_min_cost_term(program: ConicProgram, units: Vector) -> float:
    """Return the smallest nonzero contribution of one variable to the objective at `x = units`, or infinity."""
    terms = np.abs(program.c) * units + program.P.diagonal() * units**2
    return float(terms.min(where=terms > 0, initial=math.inf))


def _compute_magnitudes(program: ConicProgram, x: Vector, z: Vector, units: Vector) -> Vector:
    """Return the typical magnitude of each entry of `(x, z, 1)`. A multiplier's comes from the gradient's terms."""
    inverse = compute_row_maxima(program.slack.magnitudes, 1 / program.gradient.compute_terms(np.r_[x, z]))
    return np.r_[units, np.where(inverse > 0, 1 / inverse, np.abs(z)), 1.0]


def _zero_roundoff_entries(program: ConicProgram, x: Vector) -> Vector:
    """Return `x` with zero for each entry that contributes only a rounding error to the binding rows.

    Such entries occur where the rows of rounded data nearly, but not exactly, intersect at one vertex.
    """
    terms = program.slack.compute_terms(x)
    is_binding = (np.abs(program.b - program.A @ x) <= 10 * ROUNDING_LEVEL * terms) & (terms > 0)
    fractions = np.abs(x) * compute_row_maxima(abs(program.A_csc.T), np.where(is_binding, 1 / terms, 0.0))
    return np.where((fractions > 0) & (fractions <= ROUNDING_LEVEL) & (program.P.diagonal() == 0), 0.0, x)


def _compute_row_sizes(program: ConicProgram, x: Vector, units: Vector) -> Vector:
    """Return a positive magnitude for each row at `x`.

    A curved cone with a nonzero constant has a magnitude of its own, which also applies to its rows with few terms.
    """
    row_sizes = compute_row_scales(program, x, units)
    terms = program.slack.compute_terms(x)
    for cone in program.cones:
        sizes = row_sizes[cone.rows]
        is_curved_with_constant = program.b[cone.rows].any(axis=1, keepdims=True) & cone.is_curved
        max_terms = terms[cone.rows].max(axis=1, keepdims=True)
        sizes = np.where(is_curved_with_constant, np.minimum(sizes, max_terms), sizes)
        max_sizes = sizes.max(axis=1, keepdims=True)
        sizes = np.where(sizes > 0, sizes, np.where(max_sizes > 0, max_sizes, 1.0))
        row_sizes[cone.rows] = np.maximum(sizes, cone.compute_extents(sizes))
    return row_sizes


def _build_ray_equations(cone: Cone, s: Array, row_sizes: Array, dual: bool) -> sp.sparray:
    """Return equations that keep each cone's `z` on the normal at `s` if `dual` is true, or else its slack along `s`.

    At a smooth point of the boundary, both spans are lines. A nonsmooth point gets no equations, which is conservative.
    """
    is_zero = np.abs(s) <= BOUNDARY_TOL * row_sizes
    zero_counts = is_zero[:, cone.is_scale].sum(axis=1)
    is_apex = is_zero.all(axis=1)
    if dual:
        ray = cone.compute_conjugate_point(cone.shift_to_interior(s, MIN_SLACK_TOL, ROUNDING_LEVEL * row_sizes))
        pivots = np.abs(ray * row_sizes).argmax(axis=1)
        is_nonsmooth = is_apex | (zero_counts > 1)
    else:
        ray = s
        pivots = np.abs(s / row_sizes).argmax(axis=1)
        is_nonsmooth = ~is_apex & (zero_counts > 0)
    indices = np.arange(s.size).reshape(s.shape)
    ratios = ray / np.take_along_axis(ray, pivots[:, None], axis=1)
    ratios[is_apex] = 0.0
    pivot_columns = np.repeat(indices[:, 0] + pivots, s.shape[1])
    ratio_matrix = sp.csr_array((ratios.ravel(), (indices.ravel(), pivot_columns)), shape=(s.size, s.size))
    equations = sp.eye_array(s.size, format="csr") - ratio_matrix
    return equations[indices[~is_nonsmooth].ravel()]


def _build_semidefinite_equations(cone: Semidefinite, s: Array, row_sizes: Array, dual: bool) -> sp.sparray:
    """Return the equations `Y = G Y G'` for each cone's multiplier or slack matrix `Y`.

    `G` is a sparse projector onto the null space of the slack `s` if `dual` is true, and otherwise onto its range.
    """
    i, j, _ = cone.triangle
    order = cone.order
    identity = sp.eye_array(order**2, format="csr")
    triangle_indices = i * order + j
    blocks = []
    for matrix, scales in zip(cone.unpack(s), np.sqrt(row_sizes[:, i == j]), strict=True):
        eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
        basis = eigenvectors[:, (eigenvalues <= BOUNDARY_TOL) == dual]
        rank = basis.shape[1]
        G = np.zeros((order, order))
        if rank:
            pivots = scipy.linalg.qr(basis.T, mode="r", pivoting=True)[1][:rank]
            G[:, pivots] = basis @ np.linalg.inv(basis[pivots])
            G[np.ix_(pivots, pivots)] = np.eye(rank)
        projector = sp.csr_array(G * (scales / scales[:, None] if dual else scales[:, None] / scales))
        if projector.nnz > MAX_PROJECTOR_NONZEROS:
            raise TooLargeError(
                f"Testing whether the prices are unique would take minutes: a semidefinite matrix has order {order} "
                f"and rank {order - rank if dual else rank} at the optimum. {DUALS_HINT}"
            )
        operation = "Testing whether the prices of a semidefinite constraint are unique"
        require_memory(BYTES_PER_NONZERO * projector.nnz**2, operation, DUALS_HINT)
        equations = identity - sp.kron(projector, projector, format="csr")
        blocks.append(equations[triangle_indices] @ cone.build_unpacking_matrix())
    return sp.block_diag(blocks)
