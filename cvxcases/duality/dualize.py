"""The conic dual: of a whole problem for `dualize`, and of an atom with no known conjugate for `lagrangian`.

The Lagrangian of `min x'Px / 2 + c'x + d` subject to `b - Ax` in `K` adds `y'(Ax - b)`, with `y` in the dual cone. Its
minimum is `d - b'y - x'Px / 2`, where `c + A'y + Px = 0`. Keeping `x` as a variable avoids the inverse of `P`. This
applies to any convex problem, but it is written in the rows of the conic form, so it is hard to read.

W. S. Dorn, "Duality in quadratic programming", 1960, gives this dual for linear inequalities.
"""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Matrix, Vector
from cvxcases.canonicalization.canonical_problem import canonicalize_problem
from cvxcases.canonicalization.convexity import require_convex
from cvxcases.canonicalization.internals import DerivedProblem, store_outcome
from cvxcases.core.cones import Cone, Semidefinite
from cvxcases.core.iterate import Iterate
from cvxcases.core.program import INFINITE_BOUND, ConicProgram
from cvxcases.solvers.cvxpy_adapter import build_cone_constraints
from cvxcases.solvers.preconditioning import convert_to_standard_form
from cvxcases.solving.auxiliary_programs import build_evaluation
from cvxcases.solving.candidates import store_values
from cvxcases.verification.cross_check import evaluate_objective


class ConicDual:
    """The dual of a conic program: maximize `value` subject to `cones` and `gradient == 0`.

    `program` is the standard form of the `primal_program`. `gradient` is the Lagrangian's gradient in the entries
    `minimized_columns` of `x`. Cones of the same kind and size share one variable, named `<name>_<kind>`.
    """

    def __init__(self, primal_program: ConicProgram, name: str, minimized_columns: Array) -> None:
        self.program, self._restore_iterate = program, _ = convert_to_standard_form(primal_program)
        self.multipliers: list[tuple[Array, cp.Variable]] = []  # rows of `A`, and the dual variable of those rows
        self.cones: list[cp.Constraint] = []
        for label, cone in _merge_cones(program.cones).items():
            y = cp.Variable(cone.rows.size, name=f"{name}_{label}")
            self.multipliers.append((cone.rows.ravel(), y))
            if cone.kind != "zero":
                self.cones += [build_dual_cone(each).set_label(label) for each in build_cone_constraints(cone, y)]
        self.value = program.d - self.multiply_transpose(program.b)
        self.gradient = program.c[minimized_columns] + self.multiply_transpose(program.A[:, minimized_columns])
        quadratic_columns = np.flatnonzero(program.P.diagonal())
        if quadratic_columns.size:
            x = cp.Variable(quadratic_columns.size, name="x")
            self.value -= cp.quad_form(x, program.P[quadratic_columns][:, quadratic_columns] / 2, assume_PSD=True)
            self.gradient += program.P[minimized_columns][:, quadratic_columns] @ x

    def read_multipliers(self) -> Vector:
        """Return the values on the dual variables as the multipliers `z` of the primal program."""
        iterate = Iterate.from_zeros(self.program)
        for rows, y in self.multipliers:
            iterate.z[rows] = y.value
        return self._restore_iterate(iterate).z

    def multiply_transpose(self, matrix: Matrix) -> cp.Expression:
        """Return `matrix' y`, where `matrix` is `b` or some columns of `A`."""
        matrix = sp.csr_array(matrix) if sp.issparse(matrix) else matrix
        blocks = ((matrix[rows], y) for rows, y in self.multipliers)
        products = (block.T @ y for block, y in blocks if block.size)  # a sparse matrix's size counts its nonzeros
        return sum(products, cp.Constant(np.zeros(matrix.shape[1:])))


def build_dual_cone(cone: cp.Constraint) -> cp.Constraint:
    """Return the constraint that the arguments of `cone` are in its dual cone."""
    if isinstance(cone, cp.ExpCone):
        u, v, w = cone.args
        return cp.ExpCone(-v, -u, np.e * w)
    if isinstance(cone, cp.PowCone3D):
        u, v, w = cone.args
        alpha = cp.reshape(cone.alpha, cone.args[0].shape, order="F")
        return cp.PowCone3D(u / alpha, v / (1 - alpha), w, cone.alpha)
    if isinstance(cone, cp.PowConeND):
        return cp.PowConeND(cone.args[0] / cone.alpha, cone.args[1], cone.alpha, cone.axis)
    return cone  # the other cones are self-dual


def _merge_cones(cones: Sequence[Cone]) -> dict[str, Cone]:
    """Return one `Cone` for each kind and size, by its label."""
    cone_by_label: dict[str, Cone] = {}
    for cone in cones:
        label = f"{cone.kind}_{cone.rows.shape[1]}" if cone.kind in ("soc", "power") else cone.kind
        if isinstance(cone, Semidefinite):
            label = f"psd_{cone.order}"
        if label in cone_by_label:
            pairs = zip(astuple(cone_by_label[label]), astuple(cone), strict=True)
            cone = type(cone)(*map(np.concatenate, pairs))
        cone_by_label[label] = cone
    return cone_by_label


class DualProblem(DerivedProblem):
    """The dual problem that `dualize` returns: a `cvxpy.Problem` whose `recover` stores the primal solution.

    Parameters
    ----------
    primal : cvxpy.Problem
        The continuous convex problem to dualize. Call `dualize`, which also validates it.
    """

    def __init__(self, primal: cp.Problem) -> None:
        self._primal = primal
        self._model = model = canonicalize_problem(primal)
        program = replace(model.program, b=np.where(model.has_infinite_bound, INFINITE_BOUND, model.program.b))
        self._dual = dual = ConicDual(program, "y", np.arange(program.c.size))
        self._stationarity = cp.Zero(dual.gradient).set_label("stationarity")
        objective = cp.Maximize(dual.value) if isinstance(primal.objective, cp.Minimize) else cp.Minimize(-dual.value)
        super().__init__(objective, [self._stationarity, *dual.cones])

    def recover(self) -> None:
        """Store the primal point, multipliers, status and value on the problem that was dualized.

        Raises
        ------
        ValueError
            If the dual is not solved, or a Parameter has changed since the call to `dualize`.
        """
        if self.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
            raise ValueError(f"Cannot recover the primal solution: the dual is not solved (status={self.status!r}).")
        if self._is_stale():
            raise ValueError(
                "Cannot recover the primal solution: a Parameter has changed since dualize(problem), or a constant or "
                "the objective has. Call dualize(problem) again."
            )
        model = self._model
        x = -np.ravel(self._stationarity.dual_value) if self.variables() else np.zeros(model.program.c.size)
        store_values(self._primal, model, x, self._dual.read_multipliers())
        store_outcome(self._primal, self.status, model.sense * evaluate_objective(model, build_evaluation(model)), None)

    def _is_stale(self) -> bool:
        """Return whether a constant, a Parameter or the objective of the primal has changed since `dualize`."""
        model = self._model
        is_edited = model.has_edited_constants()
        return is_edited or model.parameters.has_changed() or self._primal.objective is not model.objective

    def __reduce__(self) -> tuple[Any, ...]:
        # CVXPY's caches cannot be pickled, so the dual is rebuilt from a copy of the primal without them.
        is_base_class = type(self._primal) is cp.Problem
        primal = cp.Problem(self._primal.objective, self._primal.constraints) if is_base_class else self._primal
        state = None
        if not self._is_stale():
            state = self.status, self.value, [variable.value for variable in self._list_solution_variables()]
        return DualProblem, (primal,), state

    def __setstate__(self, state: tuple[str | None, float | None, list[Any]]) -> None:
        status, value, variable_values = state
        for variable, variable_value in zip(self._list_solution_variables(), variable_values, strict=True):
            variable.save_value(variable_value)
        store_outcome(self, status, value, None)

    def _list_solution_variables(self) -> list[cp.Variable]:
        """Return the variables of this problem, followed by the dual variables of its constraints."""
        return self.variables() + [dual for constraint in self.constraints for dual in constraint.dual_variables]

    __copy__ = DerivedProblem.copy


def dualize(problem: cp.Problem) -> DualProblem:
    """Return the conic dual of a problem, at the current values of its Parameters.

    For the conic form ``min x'Px / 2 + c'x + d`` subject to ``b - Ax`` in ``K``, the dual is::

        max  d - b'y - x'Px / 2   subject to   c + A'y + Px = 0,   y in the dual of K,

    with one variable ``y_<kind>`` for each group of cones. For Maximize the signs are reversed, so that the two optimal
    values agree whenever strong duality holds. A bound of 1e20 or more counts as infinite, as it does in solvers.

    Parameters
    ----------
    problem : cvxpy.Problem
        A continuous convex problem. It need not be solved.

    Returns
    -------
    DualProblem
        A `cvxpy.Problem`. After it is solved, its ``recover()`` stores the solution on `problem`.

    Raises
    ------
    ValueError
        If `problem` is not DCP, is mixed-integer, has no variables, has a Parameter with no value, or has an atom that
        CVXPY only approximates.

    Examples
    --------
    >>> x = cp.Variable()
    >>> dual = dualize(cp.Problem(cp.Minimize(x**2 + 1), [x >= 2]))
    >>> print(round(dual.solve(solver="CLARABEL"), 5))
    5.0
    >>> dual.recover()
    >>> print(x.value.round(5))
    2.0
    """
    require_convex(problem)
    if not problem.variables():
        raise ValueError("Cannot dualize problem: it has no variables.")
    return DualProblem(problem)
