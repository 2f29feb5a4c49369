"""The rules for squares, powers, p-norms and geometric means. Exponents are those that the user wrote.

CVXPY rounds an exponent to a fraction unless it is given `approx=False`. Where that fraction is exact, the atom becomes
second-order cones, which every conic solver accepts. Any other exponent needs a power cone.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import to_dense
from cvxcases.canonicalization.affine import AffineExpression, ComplexExpression, concatenate_entries, join_columns
from cvxcases.canonicalization.atoms import has_nonnegative_domain, has_rational_exponents, list_mean_weights
from cvxcases.canonicalization.builder import (
    ConeBlock,
    Operand,
    ProgramBuilder,
    QuadraticTerm,
    Rule,
    is_complex,
    is_data,
)
from cvxcases.canonicalization.internals import nodes
from cvxcases.canonicalization.piecewise_linear_atoms import add_absolute_value, group_entries, list_reduced_axes
from cvxcases.canonicalization.quadratic_forms import build_real_form, get_convexity_sign, reject_inexact_inverse


def add_squares(builder: ProgramBuilder, x: AffineExpression) -> AffineExpression:
    """Return a new variable `t >= x^2`."""
    t = builder.add_variable(x.shape)
    builder.quadratic_terms.append(QuadraticTerm(t, x))
    return t


def add_mean_bound(
    builder: ProgramBuilder, bases: AffineExpression, weights: Sequence[Any], w: AffineExpression
) -> None:
    """Add `|w[i]| <= prod_j bases[i, j]^weights[j]`. With `Fraction` weights it may add `w >= 0` too."""
    if isinstance(weights[0], Fraction) or tuple(weights) == (0.5, 0.5):
        _add_mean_tree(builder, bases, [Fraction(weight) for weight in weights], w)
    else:
        builder.blocks.append(ConeBlock("power", w.size, (bases, w), np.tile(weights, (w.size, 1))))


def _add_mean_tree(
    builder: ProgramBuilder, bases: AffineExpression, weights: list[Fraction], w: AffineExpression
) -> None:
    """Write a rational geometric mean as a binary tree of rotated second-order cones `m^2 <= u v`.

    The numerators over the common denominator `d` are padded to a sum of `2^k` with `w` itself as a further base, since
    `w^d <= p` is `w^(2^k) <= p w^(2^k - d)`. Level `i` of the tree pairs the means of the level below with the bases
    whose numerator has bit `i` set.

    F. Alizadeh and D. Goldfarb, "Second-order cone programming", 2003, section 2.3.
    """
    denominator = math.lcm(*(weight.denominator for weight in weights))
    level_count = (denominator - 1).bit_length()
    numerators = [*(int(weight * denominator) for weight in weights), 2**level_count - denominator]
    padded_bases = join_columns([bases, w], w.size)
    means: list[AffineExpression] = []
    for level in range(level_count):
        has_bit = [bool(numerator >> level & 1) for numerator in numerators]
        pairs = join_columns([*means, padded_bases.select_entries(padded_bases.indices[:, has_bit])], w.size)
        mean = w if level == level_count - 1 else builder.add_variable((pairs.size // 2,))
        builder.blocks.append(ConeBlock("rsoc", mean.size, (pairs, mean)))
        means = [mean]


def canonicalize_power(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    x = builder.convert_to_real(operands[0])
    p = Fraction(atom.p_used) if has_rational_exponents(atom) else float(atom.p.value)
    if p == 0:
        return np.ones(atom.shape)
    if p == 1:
        return x
    if p == 2:
        return add_squares(builder, x)
    t, ones = builder.add_variable(atom.shape), builder.build_constant(1.0, atom.shape)
    if p < 0:
        add_mean_bound(builder, join_columns([x, t], x.size), (p / (p - 1), 1 / (1 - p)), ones)
    elif p < 1:
        add_mean_bound(builder, join_columns([x, ones], x.size), (p, 1 - p), t)
    else:
        add_mean_bound(builder, join_columns([t, ones], x.size), (1 / p, 1 - 1 / p), x)
        is_padded_with_x = isinstance(p, Fraction) and p.numerator.bit_count() > 1
        if has_nonnegative_domain(atom) and not is_padded_with_x:
            builder.add_inequalities(x)
    return t


def canonicalize_pnorm(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """For `p` other than 2, each entry has `r[i]` as its share of the norm `t`: `x[i]^p t^(1 - p)`."""
    (x,) = operands
    t = builder.add_variable(atom.shape)
    if atom.original_p == 2:
        axes = list_reduced_axes(atom)
        builder.add_cones("soc", t, *(group_entries(part, axes) for part in _list_real_parts(x)))
        return t
    p = Fraction(atom.p) if has_rational_exponents(atom) else float(atom.original_p)
    x = add_absolute_value(builder, x) if p > 1 else builder.convert_to_real(x)
    r = builder.add_variable(x.shape)
    builder.add_equations(r.sum_entries() - t.reshape(()))
    norms = t.reshape(()).broadcast_to(x.shape)
    if p < 0:
        add_mean_bound(builder, join_columns([x, r], x.size), (p / (p - 1), 1 / (1 - p)), norms)
    elif p < 1:
        add_mean_bound(builder, join_columns([x, norms], x.size), (p, 1 - p), r)
    else:
        add_mean_bound(builder, join_columns([r, norms], x.size), (1 / p, 1 - 1 / p), x)
    return t


def canonicalize_geo_mean(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    weights = list_mean_weights(atom)
    x = group_entries(builder.convert_to_real(operands[0]), list_reduced_axes(atom)[::-1])  # weights are in F order
    bases = x.select_entries(x.indices.reshape(-1, weights.size)[:, weights > 0])
    if bases.shape[1] == 1:
        return bases.reshape(atom.shape)
    t = builder.add_variable(atom.shape)
    add_mean_bound(builder, bases, atom.w if has_rational_exponents(atom) else weights[weights > 0] / weights.sum(), t)
    return t


def canonicalize_quad_over_lin(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    t = builder.add_variable(atom.shape)
    axes = list_reduced_axes(atom)
    parts = [group_entries(part, axes) for part in _list_real_parts(builder.convert_to_expression(operands[0]))]
    x = parts[0] if len(parts) == 1 else join_columns(parts, t.size)
    if is_data(operands[1]) and not is_data(operands[0]):
        divisor = to_dense(builder.read_value(atom.args[1])).item()
        if divisor > 0:
            builder.quadratic_terms.append(QuadraticTerm(t, x, divisor))
            return t
    builder.add_cones("rsoc", t, builder.convert_to_real(operands[1]).reshape(()).broadcast_to(t.shape), x)
    return t


def canonicalize_quad_form(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    x, matrix = operands[0], builder.read_value(atom.args[1], is_affine=True)
    reject_inexact_inverse(atom.args[1])
    sign = get_convexity_sign(atom)
    if is_complex(x):
        x, matrix = concatenate_entries(x), build_real_form(matrix)
    t = builder.add_variable(())
    builder.quadratic_terms.append(QuadraticTerm(t, x, matrix=matrix.real if sign > 0 else -matrix.real, atom=atom))
    return t if sign > 0 else -t


def canonicalize_huber(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """It is the minimum of `n^2 / t + 2 M |s|` over `n + s = x`, with `t = 1` unless it is a second argument."""
    n, s = builder.add_variable(atom.shape), builder.add_variable(atom.shape)
    builder.add_equations(builder.convert_to_real(operands[0]) - n - s)
    if len(operands) == 1:
        squares = add_squares(builder, n)
    else:
        squares = builder.add_variable(atom.shape)
        builder.add_cones("rsoc", squares, builder.convert_to_real(operands[1]).broadcast_to(atom.shape), n)
    M = builder.convert_data(to_dense(builder.read_value(atom.M, is_affine=True)).reshape(()))
    return squares + add_absolute_value(builder, s).multiply_entries(2 * M)


def _list_real_parts(x: AffineExpression | ComplexExpression) -> Sequence[AffineExpression]:
    return x if isinstance(x, ComplexExpression) else (x,)


POWER_RULES: dict[type, Rule] = {
    **dict.fromkeys((nodes.Power, cp.PowerApprox), canonicalize_power),
    **dict.fromkeys((nodes.Pnorm, cp.PnormApprox), canonicalize_pnorm),
    **dict.fromkeys((cp.GeoMean, cp.GeoMeanApprox), canonicalize_geo_mean),
    **dict.fromkeys((nodes.Huber, nodes.HuberPerspective), canonicalize_huber),
    cp.quad_over_lin: canonicalize_quad_over_lin,
    nodes.QuadForm: canonicalize_quad_form,
}
