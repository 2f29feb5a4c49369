"""`ProgramBuilder`: the variables and cones of a conic program, as the rules for atoms and constraints add them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, Matrix
from cvxcases.canonicalization.affine import AffineExpression, ComplexExpression, Shape
from cvxcases.canonicalization.problems import UnverifiableError
from cvxcases.core.program import ConicProgram

# What a node canonicalizes to: an `AffineExpression`, a `ComplexExpression`, or, without variables, its value (data).
Operand = Any
# Operands for variables that get no columns. A variable is its own key: the `id` of a freed one could be reused.
Bindings = dict[cp.Variable, Operand]
Rule = Callable[["ProgramBuilder", Any, list[Operand]], Operand]
EXPRESSION_TYPES = (AffineExpression, ComplexExpression)


class CurvatureError(UnverifiableError):
    """An expression or a constraint breaks the rules of disciplined convex programming."""


class ConeBlock(NamedTuple):
    """`cone_count` cones of one `kind`. Each of `parts`, reshaped to that many rows, supplies some of their entries.

    The kinds and the order of their entries are those of `core.cones`. `alpha` holds a power cone's exponents.
    """

    kind: str
    cone_count: int
    parts: tuple[AffineExpression, ...]
    alpha: Array | None = None


class QuadraticTerm(NamedTuple):
    """`epigraph[i] >= |x[i]|^2 / divisor`, where `x` has a row for each entry of `epigraph`.

    For a `quad_form`, which is `atom`, it is `epigraph >= x' matrix x` instead. See `quadratic_terms.py`.
    """

    epigraph: AffineExpression
    x: AffineExpression
    divisor: float = 1.0
    matrix: Matrix | None = None
    atom: cp.Expression | None = None


class ClippedMatrix(NamedTuple):
    """The semidefinite matrix that replaced the one of a `quad_form`, and the relative size of that change."""

    matrix: Matrix
    backward_error: float


class ProgramBuilder(ABC):
    """A rule `rule(builder, node, operands)` returns the node's `Operand`, after adding any cones that define it.

    For a convex atom the result is an upper bound that can reach the atom's value, and for a concave atom a lower one.
    A rule must pass any signed data through `convert_data`, and negate only expressions. `terms.py` relies on that.
    """

    expression_type = AffineExpression

    def __init__(self) -> None:
        self.column_count = 0
        self.blocks: list[ConeBlock] = []
        self.quadratic_terms: list[QuadraticTerm] = []
        self.clipped_matrices: dict[int, ClippedMatrix] = {}  # by the `id` of the atom

    def add_variable(self, shape: Shape) -> AffineExpression:
        start = self.column_count
        self.column_count += math.prod(shape)
        return self.expression_type.from_columns(np.arange(start, self.column_count).reshape(shape))

    def add_cones(self, kind: str, *parts: AffineExpression, alpha: Array | None = None) -> None:
        """Add one cone for each entry of the first of `parts`."""
        self.blocks.append(ConeBlock(kind, parts[0].size, parts, alpha))

    def add_equations(self, expression: AffineExpression) -> None:
        """Add `expression == 0`."""
        self.add_cones("zero", expression)

    def add_inequalities(self, expression: AffineExpression) -> None:
        """Add `expression >= 0`."""
        self.add_cones("nonneg", expression)

    def build_constant(self, value: float, shape: Shape) -> AffineExpression:
        """Return an array of the nonnegative `value`."""
        return self.expression_type.from_constant(np.full(shape, value))

    def convert_data(self, value: Any) -> Any:
        """Return a value that a rule has computed as an operand."""
        return value

    def convert_to_expression(self, operand: Operand) -> AffineExpression | ComplexExpression:
        if isinstance(operand, EXPRESSION_TYPES):
            return operand
        if operand.dtype.kind == "c":
            return ComplexExpression(*map(self.expression_type.from_constant, (operand.real, operand.imag)))
        return self.expression_type.from_constant(operand)

    def convert_to_real(self, operand: Operand) -> AffineExpression:
        """Return an operand that CVXPY considers real as a real expression."""
        expression = self.convert_to_expression(operand)
        if isinstance(expression, AffineExpression):
            return expression
        if not expression.imag.is_zero:
            raise UnverifiableError(
                "An expression that must be real has an imaginary part. CVXPY treats a complex constant as imaginary "
                "if its real part is below 1e-5: apply cvxpy.real to the expression, or rescale the constant."
            )
        return expression.real

    def split_complex(self, operand: Operand) -> tuple[Operand, Operand]:
        """Return the real and the imaginary part. Those of data are data."""
        if isinstance(operand, AffineExpression):
            return operand, self.expression_type.from_shape(operand.shape)
        return operand.real, operand.imag

    @abstractmethod
    def read_value(self, constant: cp.Expression, *, is_affine: bool = False) -> Any:
        """Return the value of an expression without variables, and record that the current node depends on it.

        `is_affine` states that the program's data is affine in that value.
        """

    @abstractmethod
    def record_dependencies(self, inner_nodes: Sequence[Any], *, is_affine: bool = False) -> None:
        """Record that the current node depends on the constants and Parameters in `inner_nodes`."""

    @abstractmethod
    def canonicalize_separately(
        self, roots: Sequence[Any], bindings: Bindings
    ) -> tuple[list[Operand], list[ConeBlock]]:
        """Return the operands of `roots` and their cones, which are not added. Any other variable is auxiliary."""

    @abstractmethod
    def canonicalize_set(
        self, variable: cp.Variable, constraints: Sequence[cp.Constraint]
    ) -> tuple[ConicProgram, AffineExpression]:
        """Return an independent program for `constraints`, and `variable` in the columns of that program."""


def is_data(operand: Operand) -> bool:
    return not isinstance(operand, EXPRESSION_TYPES)


def is_complex(operand: Operand) -> bool:
    if isinstance(operand, EXPRESSION_TYPES):
        return isinstance(operand, ComplexExpression)
    return bool(operand.dtype.kind == "c")
