"""The rules for atoms in the exponential cone, which holds `(x, y, z)` with `y exp(x / y) <= z`."""

from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import to_dense
from cvxcases.canonicalization.affine import AffineExpression
from cvxcases.canonicalization.builder import Operand, ProgramBuilder, Rule, is_data
from cvxcases.canonicalization.piecewise_linear_atoms import add_reduction_variable

MIN_PRIOR_RATIO = 1e-3  # a constant second argument of `rel_entr` is raised to this fraction of its largest entry


def add_exponential(builder: ProgramBuilder, x: AffineExpression) -> AffineExpression:
    """Return a new variable `t >= exp(x)`."""
    t = builder.add_variable(x.shape)
    builder.add_cones("exp", x, builder.build_constant(1.0, x.shape), t)
    return t


def canonicalize_exp(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return add_exponential(builder, builder.convert_to_real(operands[0]))


def canonicalize_log(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """Also `log1p`."""
    x = builder.convert_to_real(operands[0])
    t, ones = builder.add_variable(x.shape), builder.build_constant(1.0, x.shape)
    builder.add_cones("exp", t, ones, x + ones if type(atom) is cp.log1p else x)
    return t


def canonicalize_entr(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    t = builder.add_variable(atom.shape)
    builder.add_cones("exp", t, builder.convert_to_real(operands[0]), builder.build_constant(1.0, atom.shape))
    return t


def canonicalize_rel_entr(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`x log(x / y)`, and `kl_div`, which adds `y - x`.

    Solvers cannot resolve a tiny constant `y` in the cone. It is replaced by a larger `z`, since the function equals
    `x log(x / z) + log(z / y) x`.
    """
    x, y = (builder.convert_to_real(operand).broadcast_to(atom.shape) for operand in operands)
    t = builder.add_variable(atom.shape)
    value, z = -t, y
    if is_data(operands[1]):
        prior = np.broadcast_to(to_dense(builder.read_value(atom.args[1], is_affine=True)), atom.shape)
        floor = MIN_PRIOR_RATIO * prior.max()
        is_tiny = (prior > 0) & (prior < floor)
        if is_tiny.any():
            builder.record_dependencies([atom.args[1]])
            z = builder.convert_to_real(builder.convert_data(np.where(is_tiny, floor, prior)))
            value += x.multiply_entries(builder.convert_data(np.log(floor) - np.log(np.where(is_tiny, prior, floor))))
    builder.add_cones("exp", t, x, z)
    return value + y - x if type(atom) is cp.kl_div else value


def canonicalize_logistic(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`log(1 + exp(x)) <= t` is `exp(-t) + exp(x - t) <= 1`."""
    t = builder.add_variable(atom.shape)
    total = add_exponential(builder, -t) + add_exponential(builder, builder.convert_to_real(operands[0]) - t)
    builder.add_inequalities(builder.build_constant(1.0, atom.shape) - total)
    return t


def canonicalize_log_sum_exp(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`log(sum(exp(x))) <= t` is `sum(exp(x - t)) <= 1`."""
    t = add_reduction_variable(builder, atom)
    total = add_exponential(builder, builder.convert_to_real(operands[0]) - t).sum_entries(atom.axis)
    builder.add_inequalities(builder.build_constant(1.0, total.shape) - total)
    return t.reshape(atom.shape)


def canonicalize_xexp(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`x exp(x) <= t` is `x exp(u / x) <= t` for some `u >= x^2`."""
    x = builder.convert_to_real(operands[0])
    t, u = builder.add_variable(atom.shape), builder.add_variable(atom.shape)
    builder.add_cones("rsoc", u, builder.build_constant(1.0, atom.shape), x)
    builder.add_cones("exp", u, x, t)
    return t


EXPONENTIAL_RULES: dict[type, Rule] = {
    cp.exp: canonicalize_exp,
    cp.log: canonicalize_log,
    cp.log1p: canonicalize_log,
    cp.entr: canonicalize_entr,
    cp.rel_entr: canonicalize_rel_entr,
    cp.kl_div: canonicalize_rel_entr,
    cp.logistic: canonicalize_logistic,
    cp.log_sum_exp: canonicalize_log_sum_exp,
    cp.xexp: canonicalize_xexp,
}
