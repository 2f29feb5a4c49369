"""The rules for atoms that contain an expression or a problem: indicator, partial optimum, perspective and support."""

from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases.canonicalization.affine import AffineExpression, concatenate_entries
from cvxcases.canonicalization.builder import ConeBlock, Operand, ProgramBuilder, Rule, is_complex
from cvxcases.canonicalization.internals import get_support_set, nodes
from cvxcases.canonicalization.problems import UnverifiableError
from cvxcases.canonicalization.variables import add_sign_constraints
from cvxcases.core.cones import Power


def canonicalize_indicator(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """Its operands are its constraints, which have been added."""
    return builder.expression_type.from_shape(())


def canonicalize_partial_optimum(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """Its operands are its objective and its constraints. The outer problem optimizes its variables too."""
    return builder.convert_to_real(operands[0]).reshape(())


def canonicalize_perspective(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`s f(x / s)` has the cones of `f(x)`, with every constant multiplied by `s`."""
    s = builder.convert_to_real(operands[0]).reshape(())
    bindings = {}
    for variable, arg, operand in zip(atom.f.variables(), atom.args[1:], operands[1:], strict=True):
        if is_complex(operand):
            raise UnverifiableError(f"A perspective cannot have a complex variable, such as '{variable.name()}'.")
        bindings[variable] = operand
        if arg is not variable:  # its own constant must not be multiplied
            bindings[variable] = copy = builder.add_variable(variable.shape)
            builder.add_equations(copy - builder.convert_to_real(operand))
            add_sign_constraints(builder, variable, copy)
    builder.record_dependencies([atom.f])
    # The constraint checks the curvature of `f` with its exact exponents. It is the last block, and is not added.
    requirement = cp.NonNeg(-atom.f if atom.is_atom_convex() else atom.f)
    roots = [atom.f, cp.Zero(atom.f) if atom.is_atom_affine() else requirement]
    (value, _), blocks = builder.canonicalize_separately(roots, bindings)

    def homogenize(part: AffineExpression) -> AffineExpression:
        linear_part = type(part)(part.shape, part.rows, part.columns, part.coefficients)
        if part.constant is None:
            return linear_part
        return linear_part + s.multiply_entries(part.constant.reshape(part.shape))

    builder.blocks += [block._replace(parts=tuple(map(homogenize, block.parts))) for block in blocks[:-1]]
    return homogenize(builder.convert_to_real(value)).reshape(atom.shape)


def canonicalize_support_function(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """`max y'x` over `b - Ax` in `K` is `min b'z` over `A'z = y` and `z` in the dual cone, given an interior."""
    variable, constraints = get_support_set(atom)
    builder.record_dependencies(constraints)
    program, x = builder.canonicalize_set(variable, constraints)
    multipliers = []
    for cone in program.cones:
        u = builder.add_variable(cone.rows.shape)
        if cone.kind != "zero":
            builder.blocks.append(ConeBlock(cone.kind, len(cone.rows), (u,), _get_exponents(cone)))
        # `to_dual` permutes and scales the entries.
        factors = cone.to_dual(np.ones(u.shape))
        sources = np.rint(cone.to_dual(u.indices.astype(float)) / factors).astype(int)
        multipliers.append(u.select_entries(sources).multiply_entries(builder.convert_data(factors)))

    x_transposed = sp.csr_array((x.coefficients, (x.columns, x.rows)), shape=(program.c.size, x.size))
    direction = builder.convert_to_real(operands[0]).apply_matrix(builder.convert_data(x_transposed))
    if not multipliers:
        builder.add_equations(direction)
        return builder.expression_type.from_shape(())
    z = concatenate_entries(multipliers)
    builder.add_equations(z.apply_matrix(builder.convert_data(program.A.T)) - direction)
    return z.apply_matrix(builder.convert_data(program.b[None])).reshape(())


def _get_exponents(cone: Any) -> Any:
    return cone.alpha if isinstance(cone, Power) and cone.kind == "power" else None


TRANSFORM_RULES: dict[type, Rule] = {
    cp.transforms.indicator: canonicalize_indicator,
    nodes.Partial: canonicalize_partial_optimum,
    nodes.Perspective: canonicalize_perspective,
    nodes.Support: canonicalize_support_function,
}
