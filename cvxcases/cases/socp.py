"""The general second-order cone program. It has no structured method, and uses the general solve and certificate.

primal   min  c.x                          s.t.  |A_i x + b_i| <= c_i.x + d_i
dual     max  sum(u_i.b_i - lam_i d_i)     s.t.  sum(A_i'u_i - lam_i c_i) = -c,   |u_i| <= lam_i
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Matrix, Vector
from cvxcases.cases import inputs
from cvxcases.cases.formulation import CaseFormulation
from cvxcases.cases.inputs import MatrixLike, VectorLike
from cvxcases.cases.problem import CaseProblem

ConeLike: TypeAlias = tuple[MatrixLike, VectorLike, VectorLike, float]


@dataclass(frozen=True, eq=False)
class SocpResult:
    """The solution of `socp` or `socp_dual`.

    Attributes
    ----------
    x : ndarray of shape (n,)
        The primal solution.
    u : list of ndarray
        The dual vector `u_i` of each cone.
    lam : ndarray
        The dual scalar `lam_i >= |u_i|_2` of each cone.
    """

    x: Vector
    u: list[Vector]
    lam: Vector


class SocpPrimal(CaseFormulation[SocpResult, SocpResult]):
    """The formulation of `socp`."""

    def __init__(self, data: SocpData) -> None:
        x = cp.Variable(data.c.size, name="x")
        self.objective = cp.Minimize(cp.Constant(data.c, name="c") @ x)
        self.constraints = {}
        for label, (cone_indices, row_indices) in data.group_cones_by_size().items():
            A, b, C, d = data.build_constants(cone_indices, row_indices.ravel(), label.removeprefix("cones"))
            self.constraints[label] = cp.SOC(C @ x + d, cp.reshape(A @ x + b, row_indices.shape, order="C"), axis=1)

        self.data, self.nonzero_count = data, data.A.size + data.C.size
        self.fields = {"x": x} | _get_multiplier_fields(self.constraints)

    def build_point(self, values: dict[str, Any]) -> SocpResult:
        u, lam = np.empty(self.data.b.size), np.empty(self.data.d.size)
        for label, (cone_indices, row_indices) in self.data.group_cones_by_size().items():
            lam[cone_indices], u[row_indices] = values[f"{label}[0]"], -values[f"{label}[1]"]
        return self.data.build_result(values["x"], u, lam)

    def build_result(self, point: SocpResult) -> SocpResult:
        return point


class SocpDual(SocpPrimal):
    """The formulation of `socp_dual`."""

    def __init__(self, data: SocpData) -> None:
        A, b, C, d = data.build_constants(slice(None), slice(None))
        u, lam = cp.Variable(b.size, name="u"), cp.Variable(d.size, name="lam")
        self.objective = cp.Maximize(b @ u - d @ lam)
        stationarity = lam @ C - u @ A == cp.Constant(data.c, name="c")
        norm_constraints = {
            label: cp.SOC(lam[cone_indices], cp.reshape(u[row_indices.ravel()], row_indices.shape, order="C"), axis=1)
            for label, (cone_indices, row_indices) in data.group_cones_by_size().items()
        }

        self.data, self.nonzero_count = data, data.A.size + data.C.size
        self.constraints = {"stationarity": stationarity} | norm_constraints
        self.fields = {"u": u, "lam": lam, "x": stationarity} | _get_multiplier_fields(norm_constraints)

    def build_point(self, values: dict[str, Any]) -> SocpResult:
        return self.data.build_result(values["x"], values["u"], values["lam"])


def socp(c: VectorLike, cones: Iterable[ConeLike]) -> CaseProblem[SocpResult]:
    """Build a second-order cone program.

    The problem is::

        minimize    c.x
        subject to  |A_i x + b_i|_2 <= c_i.x + d_i

    Parameters
    ----------
    c : array_like of shape (n,)
        The cost of each variable.
    cones : iterable of tuple
        One tuple `(A_i, b_i, c_i, d_i)` for each cone. An `A_i` with no rows gives a linear inequality.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `SocpResult`.

    Raises
    ------
    TypeError, ValueError
        If an argument is not finite real data of the required shape.

    Examples
    --------
    >>> round(socp([3, 4], [(np.eye(2), [0, 0], [0, 0], 1)]).solve(), 6)
    -5.0
    """
    return CaseProblem(SocpPrimal(SocpData(c, cones)))


def socp_dual(c: VectorLike, cones: Iterable[ConeLike]) -> CaseProblem[SocpResult]:
    """Build the dual of `socp`.

    The problem is::

        maximize    sum(u_i.b_i - lam_i d_i)
        subject to  sum(A_i'u_i - lam_i c_i) = -c,  |u_i|_2 <= lam_i

    Its optimal value can be below that of `socp` if no feasible `x` is strictly inside the cones. `slater` tests for
    such a point.

    Parameters
    ----------
    c : array_like of shape (n,)
        The cost of each variable.
    cones : iterable of tuple
        One tuple `(A_i, b_i, c_i, d_i)` for each cone. An `A_i` with no rows gives a linear inequality.

    Returns
    -------
    cvxpy.Problem
        The unsolved problem. After a solve, its `result` is a `SocpResult`.

    Raises
    ------
    TypeError, ValueError
        If an argument is not finite real data of the required shape.
    """
    return CaseProblem(SocpDual(SocpData(c, cones)))


def _get_multiplier_fields(constraints: dict[str, cp.Constraint]) -> dict[str, cp.Variable]:
    """Return the dual variables of each cone constraint: "label[0]" is the scalar part and "label[1]" the vector."""
    return {
        f"{label}[{index}]": dual_variable
        for label, constraint in constraints.items()
        for index, dual_variable in enumerate(constraint.dual_variables)
    }


class SocpData:
    """The validated cones, stacked as `|A x + b| <= C x + d`. Cone `i` has `row_counts[i]` rows of `A`."""

    def __init__(self, c: VectorLike, cones: Iterable[ConeLike]) -> None:
        self.c = inputs.read_array("c", c)
        if self.c.size != len(np.atleast_1d(self.c)):
            raise ValueError(f"c must be a vector, but its shape is {self.c.shape}.")
        self.c = self.c.ravel()
        if isinstance(cones, Iterable):
            cones = list(cones)
        if not isinstance(cones, list) or not cones:
            raise ValueError(
                f"cones must be a sequence of one or more tuples (A, b, c, d), but it is {_describe_value(cones)}."
            )
        validated_cones = [self._read_cone(f"cones[{index}]", cone) for index, cone in enumerate(cones)]
        A, b, C, d = zip(*validated_cones, strict=True)
        self.row_entry_counts = np.array([len(b_i) for b_i in b])
        self.A = sp.vstack([*map(sp.csr_array, A)], format="csr") if any(map(sp.issparse, A)) else np.vstack(A)
        self.b, self.C, self.d = np.concatenate(b), np.vstack(C), np.array(d)

    def _read_cone(self, name: str, cone: Any) -> tuple[Matrix, Vector, Vector, float]:
        """Return the validated `(A, b, c, d)` of `cone`, which errors call `name`. An empty `A` becomes a zero row."""
        if not isinstance(cone, tuple | list) or len(cone) != 4:
            raise ValueError(f"{name} must be a tuple (A, b, c, d), but it is {_describe_value(cone)}.")
        n = self.c.size
        has_no_rows = not cone[0] if isinstance(cone[0], list | tuple) else np.shape(cone[0])[:1] == (0,)
        A, b = (np.zeros((1, n)), 0.0) if has_no_rows else cone[:2]
        A = inputs.read_matrix(f"A in {name}", A)
        if A.shape[1] != n:
            raise ValueError(f"A in {name} has {A.shape[1]} columns, but c has {n} entries.")
        b = inputs.read_vector(f"b in {name}", b, A.shape[0], "its A")
        c = inputs.read_vector(f"c in {name}", cone[2], n, "x")
        return A, b, c, inputs.read_scalar(f"d in {name}", cone[3], may_be_negative=True)

    def group_cones_by_size(self) -> dict[str, tuple[Array, Array]]:
        """Return, by constraint label, the indices of the cones with the same row count, and of their rows in `A`.

        Each group becomes one constraint. Its row indices are a matrix with one row for each cone.
        """
        first_rows = np.cumsum(self.row_entry_counts) - self.row_entry_counts
        groups = {}
        for row_count in np.unique(self.row_entry_counts):
            cone_indices = np.flatnonzero(self.row_entry_counts == row_count)
            groups[f"cones_{row_count}"] = cone_indices, np.add.outer(first_rows[cone_indices], np.arange(row_count))
        return groups

    def build_result(self, x: Array, u: Array, lam: Array) -> SocpResult:
        """Return a copy of the solution, with the stacked `u` split by cone."""
        return SocpResult(np.array(x), np.split(np.array(u), np.cumsum(self.row_entry_counts)[:-1]), np.array(lam))

    def build_constants(
        self, cone_indices: Array | slice, row_indices: Array | slice, name_suffix: str = ""
    ) -> Sequence[cp.Constant]:
        """Return the named constants `A`, `b`, `C` and `d` for the selected cones and their rows."""
        arrays = {
            "A": self.A[row_indices],
            "b": self.b[row_indices],
            "C": self.C[cone_indices],
            "d": self.d[cone_indices],
        }
        return [cp.Constant(array, name=name + name_suffix) for name, array in arrays.items()]


def _describe_value(value: Any) -> str:
    """Return the type of `value` for an error message, with the length of a list or a tuple."""
    length = f" and length {len(value)}" if isinstance(value, tuple | list) else ""
    return f"of type {type(value).__name__}{length}"
