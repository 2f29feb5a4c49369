"""A snapshot of the values that a problem depends on besides its constants, to detect that they have changed."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Self

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, to_dense
from cvxcases.canonicalization.atoms import walk_nodes


class ParameterValues:
    """Copies of the current `values` of `parameters`, and of the bounds of `variables`, which CVXPY does not copy."""

    def __init__(self, parameters: Iterable[cp.Parameter], variables: Iterable[cp.Variable]) -> None:
        self.parameters, self.variables = list(parameters), list(variables)
        self.values = [np.copy(_get_stored_value(parameter)) for parameter in self.parameters]
        self._bounds = [
            (variable, [np.copy(bound) for bound in _list_numeric_bounds(variable)])
            for variable in self.variables
            if variable.bounds is not None
        ]

    @classmethod
    def from_problem(cls, problem: cp.Problem) -> Self:
        """Take the snapshot for a problem that has no Parameter inside a support function, a perspective or a cone."""
        return cls(problem.parameters(), problem.variables())

    def find_changed_ids(self) -> set[int]:
        """Return the `id` of each Parameter whose value has changed."""
        return {
            id(parameter)
            for parameter, value in zip(self.parameters, self.values, strict=True)
            if not np.array_equal(_get_stored_value(parameter), value)
        }

    def has_changed(self) -> bool:
        return bool(self.find_changed_ids()) or self.has_changed_bounds()

    def has_changed_bounds(self) -> bool:
        for variable, copies in self._bounds:
            if not all(np.array_equal(*pair) for pair in zip_longest(_list_numeric_bounds(variable), copies)):
                return True
        return False


def has_parameters(problem: cp.Problem) -> bool:
    """Also count those inside atoms and cones, which `problem.parameters()` omits."""
    return any(isinstance(node, cp.Parameter) for node in walk_nodes([problem.objective.expr, *problem.constraints]))


def _get_stored_value(parameter: cp.Parameter) -> Array:
    value = parameter.value if parameter.sparse_idx is None else parameter.value_sparse
    return to_dense(value if parameter.sparse_idx is None or value is None else value.data)


def _list_numeric_bounds(variable: cp.Variable) -> list[Array]:
    bounds = [bound for bound in variable.bounds or () if not isinstance(bound, cp.Expression)]
    return [bound.data if sp.issparse(bound) else bound for bound in bounds]
