"""The rules for absolute values, maxima, and the norms that are built from them."""

from collections.abc import Sequence
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases.canonicalization.affine import AffineExpression, ComplexExpression, Shape
from cvxcases.canonicalization.builder import Operand, ProgramBuilder, Rule


def add_absolute_bound(builder: ProgramBuilder, x: AffineExpression | ComplexExpression, t: AffineExpression) -> None:
    """Add `|x| <= t`, with `t` broadcast to the shape of `x`."""
    t = t.broadcast_to(x.shape)
    if isinstance(x, ComplexExpression):
        builder.add_cones("soc", t, x.real, x.imag)
    else:
        builder.add_inequalities(t - x)
        builder.add_inequalities(t + x)


def add_absolute_value(builder: ProgramBuilder, x: AffineExpression | ComplexExpression) -> AffineExpression:
    """Return a new variable `t >= |x|`."""
    t = builder.add_variable(x.shape)
    add_absolute_bound(builder, x, t)
    return t


def list_reduced_axes(atom: Any) -> Shape:
    """Return the axes of its first argument over which `atom` reduces."""
    axis_count = atom.args[0].ndim
    if atom.axis is None or not axis_count:
        return tuple(range(axis_count))
    return np.lib.array_utils.normalize_axis_tuple(atom.axis, axis_count)


def add_reduction_variable(builder: ProgramBuilder, atom: Any) -> AffineExpression:
    """Return a new variable with the entries of `atom`, in a shape that broadcasts to its argument's."""
    axes = list_reduced_axes(atom)
    return builder.add_variable(tuple(1 if k in axes else length for k, length in enumerate(atom.args[0].shape)))


def group_entries(x: AffineExpression, axes: Sequence[int]) -> AffineExpression:
    """Return `x` with `axes` moved to the end, so that the entries that are reduced together are consecutive."""
    if len(x.shape) < 2:
        return x
    order = [*(k for k in range(len(x.shape)) if k not in axes), *axes]
    return x if order == sorted(order) else x.select_entries(x.indices.transpose(order))


def canonicalize_abs(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return add_absolute_value(builder, operands[0])


def canonicalize_norm1(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return add_absolute_value(builder, operands[0]).sum_entries(atom.axis).reshape(atom.shape)


def canonicalize_norm_inf(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    t = add_reduction_variable(builder, atom)
    add_absolute_bound(builder, operands[0], t)
    return t.reshape(atom.shape)


def canonicalize_extremum(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`maximum` and `minimum` of several arguments, and `max` and `min` along an axis."""
    is_elementwise = type(atom) in (cp.maximum, cp.minimum)
    t = builder.add_variable(atom.shape) if is_elementwise else add_reduction_variable(builder, atom)
    for operand in operands:
        x = builder.convert_to_real(operand)
        builder.add_inequalities(t - x if type(atom) in (cp.maximum, cp.max) else x - t)
    return t.reshape(atom.shape)


def canonicalize_sum_largest(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """The sum of the `k` largest entries is the minimum over `q` of `k q + sum(max(x - q, 0))`."""
    x = builder.convert_to_real(operands[0])
    q = add_reduction_variable(builder, atom)
    excess = builder.add_variable(x.shape)
    builder.add_inequalities(excess + q - x)
    builder.add_inequalities(excess)
    k = float(min(atom.k, x.size // q.size))
    return excess.sum_entries(atom.axis).reshape(atom.shape) + q.multiply_entries(k).reshape(atom.shape)


PIECEWISE_LINEAR_RULES: dict[type, Rule] = {
    cp.abs: canonicalize_abs,
    cp.norm1: canonicalize_norm1,
    cp.norm_inf: canonicalize_norm_inf,
    cp.sum_largest: canonicalize_sum_largest,
    **dict.fromkeys((cp.maximum, cp.minimum, cp.max, cp.min), canonicalize_extremum),
}
