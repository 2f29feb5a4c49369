"""The order of the strategies for a conic program. It depends on the program's structure, and never on timings.

| Program                                        | First strategy            |
|------------------------------------------------|---------------------------|
| Semidefinite cones that are large for Clarabel | SCS, with margins         |
| Dense data, or many second-order cones         | Our interior-point method |
| Other linear and quadratic programs            | PIQP                      |
| Exponential or power cones, or much fill-in    | Clarabel                  |

Clarabel follows any other first strategy. Then come Clarabel's runs after a change of variables, and for a linear
program the simplex method.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from cvxcases._utils.limits import get_remaining_seconds, has_available_memory
from cvxcases.core.cones import Semidefinite
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.solvers.clarabel_adapter import HIGH_ACCURACY_OPTIONS, estimate_block_operations, estimate_memory_bytes
from cvxcases.solvers.interior_point.solver import InteriorPointSolver, supports_program
from cvxcases.solvers.kkt_solver import DENSE_DEGREE
from cvxcases.solvers.preconditioning import convert_to_standard_form
from cvxcases.solvers.scs_adapter import ScsSolver
from cvxcases.solving.strategies import (
    ClarabelStrategy,
    InteriorPointStrategy,
    PiqpStrategy,
    ScsStrategy,
    SimplexStrategy,
    Strategy,
    TransformedClarabelStrategy,
    equilibrate_program,
    scale_at_iterate,
    shift_to_iterate,
)

MIN_INTERIOR_POINT_NONZEROS = 12_000  # below this, Python's overhead dominates the steps of our method
MIN_DENSE_OPERATIONS, MIN_DENSITY = 1e6, 0.2  # from these, BLAS is faster on a block than a sparse factorization
MIN_FILL_IN_ORDER, MIN_FILL_IN_OPERATIONS = 300, 1000  # of a dense factor that matters; operations for each nonzero
TYPICAL_SCS_ITERATIONS, MIN_SCS_ITERATIONS, MAX_SCS_ITERATIONS = 100, 500, 20_000
SCS_BUDGET_IN_CLARABEL_STEPS = 10  # SCS may take as long as this many steps of Clarabel, which is most of a solve
SCS_MARGIN_FRACTIONS = (0.5, 0.05, 0.005)

TRANSFORMED_STRATEGIES = (
    TransformedClarabelStrategy(equilibrate_program, 1e-5, {}),
    TransformedClarabelStrategy(scale_at_iterate, 1e-3, HIGH_ACCURACY_OPTIONS),
    TransformedClarabelStrategy(equilibrate_program, 1e-6, HIGH_ACCURACY_OPTIONS),
    TransformedClarabelStrategy(shift_to_iterate, 1e-6, HIGH_ACCURACY_OPTIONS),
    TransformedClarabelStrategy(scale_at_iterate, 1e-3, {}),
)


def select_strategies(program: ConicProgram, max_transform_count: int | None = None) -> list[Strategy]:
    """Return all strategies for `program` in order, with at most `max_transform_count` changes of variables."""
    strategies = select_initial_strategies(program, is_tol_relative=program.has_objective)
    strategies += TRANSFORMED_STRATEGIES[:max_transform_count]
    if program.is_linear:
        strategies.append(SimplexStrategy(scales_objective=True))
    return strategies


def select_initial_strategies(program: ConicProgram, *, is_tol_relative: bool) -> list[Strategy]:
    """Return the strategies that need no previous iterate: those that suit the structure, and then Clarabel."""
    standard_program, restore_iterate = convert_to_standard_form(program)
    clarabel = ClarabelStrategy(is_tol_relative)
    scs_iteration_limit = _compute_scs_iteration_limit(standard_program)
    if scs_iteration_limit >= TYPICAL_SCS_ITERATIONS:
        scs_solver = ScsSolver(standard_program, max(scs_iteration_limit, MIN_SCS_ITERATIONS))
        return [*build_scs_strategies(scs_solver, restore_iterate), clarabel]

    is_dense = _has_dense_block(standard_program.A) or _has_dense_block(standard_program.P)
    if not supports_program(standard_program) or (not is_dense and _has_fill_in(standard_program)):
        return [clarabel]
    if not is_dense and _can_use_piqp(standard_program):
        return [PiqpStrategy(is_tol_relative), clarabel]
    if standard_program.A.nnz + standard_program.P.nnz <= MIN_INTERIOR_POINT_NONZEROS:
        return [clarabel]
    # Polishing needs only the active set, whereas an iterate in a nonlinear cone must be accurate itself.
    tol_fractions = (1e-1, 1e-2, 1e-3) if standard_program.is_curved.any() else (1e-2, 1e-5)
    solver = InteriorPointSolver(standard_program)
    return [*(InteriorPointStrategy(solver, restore_iterate, fraction) for fraction in tol_fractions), clarabel]


def build_scs_strategies(solver: ScsSolver, restore_iterate: Callable[[Iterate], Iterate]) -> list[Strategy]:
    return [ScsStrategy(solver, restore_iterate, fraction) for fraction in SCS_MARGIN_FRACTIONS]


def select_active_set_strategies(program: ConicProgram, remaining_strategies: list[Strategy]) -> list[Strategy]:
    """Return strategies whose iterates may identify the active set of a linear or quadratic program.

    They start with the initial ones among `remaining_strategies`, except where the simplex method is cheaper.
    """
    strategies: list[Strategy] = [each for each in remaining_strategies if isinstance(each, InteriorPointStrategy)]
    is_quadratic = program.P.nnz > 0
    if is_quadratic or strategies:
        strategies += [each for each in remaining_strategies if isinstance(each, ClarabelStrategy)]
    if not is_quadratic:
        strategies.append(SimplexStrategy(scales_objective=False))
    return [*strategies, TransformedClarabelStrategy(scale_at_iterate, 1e-3, HIGH_ACCURACY_OPTIONS)]


def has_large_cones(program: ConicProgram) -> bool:
    """Return whether `program` has semidefinite cones on which SCS is expected to be faster than Clarabel."""
    return _compute_scs_iteration_limit(program) >= TYPICAL_SCS_ITERATIONS


def _can_use_piqp(program: ConicProgram) -> bool:
    """PIQP cannot be interrupted at a time limit. If memory is insufficient, Clarabel's adapter reports that."""
    if program.is_curved.any() or get_remaining_seconds() < math.inf:
        return False
    return has_available_memory(estimate_memory_bytes(program, uses_chordal_decomposition=True))


def _has_fill_in(program: ConicProgram) -> bool:
    """Return whether sparse data has dense factors, as a random pattern does. Only Clarabel factors those in blocks.

    The widest front of a breadth-first search through the rows and columns estimates the order of the densest block.
    """
    row_count, column_count = program.A.shape
    rows, columns, _, _ = program.entries
    is_coupling_row = program.row_entry_counts > 1
    if min(np.count_nonzero(is_coupling_row), column_count) < MIN_FILL_IN_ORDER:
        return False
    # A fill-reducing ordering eliminates a dense row or column last, so it creates no fill-in.
    node_count = row_count + column_count
    max_degree = 10 * np.sqrt(node_count)
    is_sparse_row = is_coupling_row & (program.row_entry_counts < max_degree)
    is_sparse_column = np.bincount(columns, minlength=column_count) < max_degree
    is_edge = is_sparse_row[rows] & is_sparse_column[columns]
    if not is_edge.any():
        return False

    # The graph's nodes are the columns, followed by the rows.
    row_nodes, column_nodes = column_count + rows[is_edge], columns[is_edge]
    graph = sp.csr_array((np.ones(row_nodes.size), (row_nodes, column_nodes)), shape=(node_count, node_count))
    order, parents = breadth_first_order(graph, row_nodes[row_nodes.size // 2], directed=False)
    index_in_order = np.zeros(node_count, int)
    index_in_order[order] = np.arange(order.size)
    # When a node is visited, the front holds the nodes between its parent and itself.
    front_starts = index_in_order[parents[order[1:]]]
    visited_column_counts = np.cumsum(order < column_count)
    front_column_counts = visited_column_counts[1:] - visited_column_counts[front_starts]
    front_row_counts = np.arange(1, order.size) - front_starts - front_column_counts
    block_order = float(np.minimum(front_column_counts, front_row_counts).max())
    return block_order >= MIN_FILL_IN_ORDER and block_order**3 > MIN_FILL_IN_OPERATIONS * program.A.nnz


def _has_dense_block(matrix: sp.csr_array) -> bool:
    """Return whether the long rows and the long columns intersect in a large and dense block."""
    if matrix.nnz * min(matrix.shape) < MIN_DENSE_OPERATIONS:
        return False
    row_lengths = np.diff(matrix.indptr)
    is_long_row = row_lengths >= DENSE_DEGREE
    is_long_column = np.bincount(matrix.indices) >= DENSE_DEGREE
    row_count, column_count = np.count_nonzero(is_long_row), np.count_nonzero(is_long_column)
    nonzero_count = np.count_nonzero(np.repeat(is_long_row, row_lengths) & is_long_column[matrix.indices])
    is_large = nonzero_count * min(row_count, column_count) >= MIN_DENSE_OPERATIONS
    return bool(is_large and nonzero_count >= MIN_DENSITY * row_count * column_count)


def _compute_scs_iteration_limit(program: ConicProgram) -> int:
    """Return how many SCS iterations cost as much as most of a Clarabel solve, or 0 with no semidefinite cone."""
    cones = [cone for cone in program.cones if isinstance(cone, Semidefinite)]
    if not cones:
        return 0
    if not has_available_memory(estimate_memory_bytes(program, uses_chordal_decomposition=True)):
        return MAX_SCS_ITERATIONS
    # An iteration is an eigendecomposition of every cone and a sparse solve. The unit is one operation of Clarabel.
    projection_cost = sum(len(cone.rows) * (10 * cone.order**3 + 400 * cone.order**2) for cone in cones)
    iteration_cost = projection_cost + 25 * program.A.nnz
    budget = SCS_BUDGET_IN_CLARABEL_STEPS * estimate_block_operations(program)
    return int(min(budget / iteration_cost, MAX_SCS_ITERATIONS))
