"""Power cones of any dimension as three-dimensional ones, for the solvers that accept only those."""

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Vector
from cvxcases.core.cones import Cone, Power
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble


def split_power_cones(program: ConicProgram) -> ConicProgram:
    """Return `program` with only three-dimensional power cones, since few solvers support larger ones.

    A geometric mean of many entries becomes a chain of means of two. Each partial mean is an auxiliary variable with
    two new rows: it is the last entry of one cone, and the first entry of the next.
    """
    cones: list[Cone] = []
    row_count = len(program.b)
    auxiliary_count = 0
    for cone in program.cones:
        if isinstance(cone, Power) and cone.kind == "power" and cone.rows.shape[1] > 3:
            cone_count, dimension = cone.rows.shape
            auxiliary_indices = auxiliary_count + np.arange(cone_count * (dimension - 3)).reshape(cone_count, -1)
            new_rows = row_count + 2 * auxiliary_indices
            first_rows = np.c_[cone.rows[:, :1], new_rows + 1]
            second_rows = cone.rows[:, 1:-1]
            third_rows = np.c_[new_rows, cone.rows[:, -1:]]
            rows = np.stack([first_rows, second_rows, third_rows], axis=-1).reshape(-1, 3)
            cumulative_alpha = cone.alpha.cumsum(axis=1)
            first_exponents = (cumulative_alpha[:, :-1] / cumulative_alpha[:, 1:]).ravel()
            cone = Power(rows, np.c_[first_exponents, 1 - first_exponents])
            auxiliary_count += auxiliary_indices.size
        cones.append(cone)
    if not auxiliary_count:
        return program
    identity = sp.eye_array(program.c.size + auxiliary_count, format="csr")
    A = identity[program.c.size + np.arange(auxiliary_count).repeat(2)]
    return _append_rows(program, -A, np.zeros(2 * auxiliary_count), tuple(cones))


def _append_rows(program: ConicProgram, A: sp.sparray, b: Vector, cones: tuple[Cone, ...]) -> ConicProgram:
    """Return `program` with the rows `A` and `b` appended, and with `cones` as the cones of all rows.

    The additional columns of `A` become new variables with zero cost.
    """
    column_count = A.shape[1]
    padded_A = program.A.copy()
    padded_A.resize(len(program.b), column_count)
    P = program.P.copy()
    P.resize(column_count, column_count)
    c = np.pad(program.c, (0, column_count - program.c.size))
    return ConicProgram(P, c, program.d, sp.vstack([padded_A, A], format="csr"), np.r_[program.b, b], cones)


def truncate_iterate(iterate: Iterate, program: ConicProgram) -> Iterate:
    """Convert an iterate of `split_power_cones(program)` to one of `program`."""
    row_count, column_count = program.A.shape
    x = DoubleDouble.from_sum(iterate.x.high[:column_count])
    return iterate._replace(x=x, s=iterate.s[:row_count], z=iterate.z[:row_count])
