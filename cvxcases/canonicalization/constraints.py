"""The rule for constraints. Each becomes one `ConeBlock`, whose entries are a linear map of its expressions.

The adjoint of that map takes the conic multipliers to the constraint's own.
"""

import math
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import Array, to_dense
from cvxcases.canonicalization.affine import AffineExpression, ComplexExpression, concatenate_entries
from cvxcases.canonicalization.builder import ConeBlock, Operand, ProgramBuilder, is_complex
from cvxcases.canonicalization.defined_atoms import add_quadrature_cone
from cvxcases.canonicalization.internals import nodes
from cvxcases.canonicalization.problems import MULTIPLIER_SIGNS

Expression = AffineExpression | ComplexExpression
CONSTRAINT_TYPES = frozenset((*MULTIPLIER_SIGNS, cp.RelEntrConeQuad))
POWER_CONES = (cp.PowCone3D, cp.PowCone3DApprox, cp.PowConeND)


def add_constraint(builder: ProgramBuilder, constraint: Any, operands: list[Operand]) -> None:
    """Add the cones of `constraint`. Its own block is the last one."""
    kind = type(constraint)
    if kind is cp.RelEntrConeQuad:
        add_quadrature_cone(builder, constraint, operands)
        return
    may_be_complex = kind in (cp.constraints.Equality, cp.Zero, cp.SOC, cp.PSD)
    convert = builder.convert_to_expression if may_be_complex else builder.convert_to_real
    expressions: list[Any] = [convert(operand) for operand in operands]
    # The slack of a constraint is minus its sign in the Lagrangian, times its expression.
    if kind in (cp.constraints.Inequality, cp.constraints.Equality):
        expressions = [_subtract_expressions(builder, expressions[1], expressions[0])]
    elif MULTIPLIER_SIGNS[kind] > 0:
        expressions = [_subtract_expressions(builder, builder.expression_type.from_shape(()), expressions[0])]
    alpha = to_dense(builder.read_value(constraint.alpha)) if kind in POWER_CONES else None
    builder.blocks.append(arrange_cone_entries(constraint, expressions, alpha))


def arrange_cone_entries(constraint: Any, slacks: list[Any], alpha: Array | None = None) -> ConeBlock:
    """Return the cones of `constraint`, given the slack of each of its expressions. `alpha` is a power cone's value."""
    kind, first = type(constraint), slacks[0]
    if kind in (cp.constraints.Inequality, cp.NonNeg, cp.NonPos):
        return ConeBlock("nonneg", first.size, (first,))
    if kind in (cp.constraints.Equality, cp.Zero):
        entries = concatenate_entries(first) if is_complex(first) else first
        return ConeBlock("zero", entries.size, (entries,))
    if kind is cp.PSD:
        return build_semidefinite_block(first)
    if kind is cp.SOC:
        parts = slacks[1] if is_complex(slacks[1]) else [slacks[1]]
        return ConeBlock("soc", first.size, (first, *(_arrange_by_cone(part, constraint.axis) for part in parts)))
    if kind is nodes.RSOC:  # `|X|^2 <= 2 t u`
        parts = first, slacks[1].multiply_entries(2.0), _arrange_by_cone(slacks[2], constraint.axis, first.size)
        return ConeBlock("rsoc", first.size, parts)
    if kind is cp.ExpCone:
        return ConeBlock("exp", first.size, tuple(slacks))
    if kind is cp.PowConeND:
        if alpha is not None:
            alpha = np.atleast_2d(alpha if constraint.axis else alpha.T)
            alpha = alpha / alpha.sum(axis=1, keepdims=True)
        return ConeBlock("power", slacks[1].size, (_arrange_by_cone(first, constraint.axis), slacks[1]), alpha)
    if alpha is not None:
        alpha = np.column_stack([alpha.ravel(), 1 - alpha.ravel()])
    return ConeBlock("power", first.size, tuple(slacks), alpha)


def build_semidefinite_block(X: Expression) -> ConeBlock:
    """Return the cones in which the Hermitian part of each matrix of `X` is semidefinite.

    `A + iB` is semidefinite exactly when `[[A, -B], [B, A]]` is.
    """
    if isinstance(X, ComplexExpression):
        entries = concatenate_entries([X.real, X.imag, -X.imag])
        A, B, negated_B = entries.indices.reshape(3, *X.shape)
        X = entries.select_entries(np.block([[A, negated_B], [B, A]]))
    i, j = np.tril_indices(X.shape[-1])
    doubled = X.select_entries(X.indices[..., i, j]) + X.select_entries(X.indices[..., j, i])
    packed = doubled.multiply_entries(np.where(i == j, 1.0, np.sqrt(2)) / 2)
    return ConeBlock("psd", math.prod(X.shape[:-2]), (packed,))


def _arrange_by_cone(X: AffineExpression, axis: int, cone_count: int | None = None) -> AffineExpression:
    """Return `X` with a row for each cone. With `axis=0`, each column of a matrix is in one cone."""
    if len(X.shape) < 2 or axis or cone_count == 1:
        return X
    return X.select_entries(X.indices.T)


def _subtract_expressions(builder: ProgramBuilder, left: Expression, right: Expression) -> Expression:
    if isinstance(left, AffineExpression) and isinstance(right, AffineExpression):
        return left - right
    left_parts, right_parts = builder.split_complex(left), builder.split_complex(right)
    return ComplexExpression(left_parts[0] - right_parts[0], left_parts[1] - right_parts[1])
