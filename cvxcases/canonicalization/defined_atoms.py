"""The rules that reuse CVXPY's own definition of an atom in terms of simpler atoms, where that is exact.

CVXPY defines them for real matrices. A complex matrix `X + iY` becomes `[[X, -Y], [Y, X]]`, which has each of its
eigenvalues and singular values twice.
"""

from typing import Any

import cvxpy as cp

from cvxcases.canonicalization.builder import Bindings, Operand, ProgramBuilder, Rule, is_complex
from cvxcases.canonicalization.internals import expand_atom_definition, expand_quadrature_cone

SPECTRAL_SUMS = (cp.lambda_sum_largest, cp.normNuc, cp.log_det, cp.von_neumann_entr)


def canonicalize_by_definition(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    has_complex_argument = any(map(is_complex, operands))
    placeholders, bindings = _bind_placeholders(builder, atom.args, operands)
    if type(atom) is cp.dotsort:  # its weights must remain a constant
        builder.record_dependencies(atom.args[1:])
        placeholders[1] = atom.args[1]
    if has_complex_argument:
        placeholders = _embed_arguments(atom, placeholders)

    if type(atom) is cp.lambda_sum_largest:  # with more than all eigenvalues, the definition is unbounded
        k = min(atom.k, atom.args[0].shape[-1])
        real_atom = cp.lambda_sum_largest(placeholders[0], 2 * k if has_complex_argument else k)
    elif type(atom) is cp.von_neumann_entr:  # without `quad_approx`, which approximates the logarithm
        real_atom = cp.von_neumann_entr(placeholders[0])
    else:
        real_atom = atom.copy(placeholders)
    value, constraints = expand_atom_definition(real_atom)
    if has_complex_argument and type(atom) in SPECTRAL_SUMS:
        value = value / 2
    results, blocks = builder.canonicalize_separately([value, *constraints], bindings)
    builder.blocks += blocks
    return results[0].reshape(atom.shape)


def add_quadrature_cone(builder: ProgramBuilder, constraint: Any, operands: list[Operand]) -> None:
    """Add the cones of a `RelEntrConeQuad`. The last block is the equation that contains its third argument."""
    placeholders, bindings = _bind_placeholders(builder, constraint.args, operands)
    equation, cones = expand_quadrature_cone(constraint.copy(placeholders))
    builder.blocks += builder.canonicalize_separately([*cones, equation], bindings)[1]


def _bind_placeholders(
    builder: ProgramBuilder, args: list[cp.Expression], operands: list[Operand]
) -> tuple[list[cp.Expression], Bindings]:
    """Return a variable to stand for each of `args`, and the operand of each variable."""
    placeholders, bindings = [], {}
    for arg, operand in zip(args, operands, strict=True):
        if is_complex(operand):
            placeholder = cp.Variable(arg.shape, complex=True)
        else:
            placeholder = cp.Variable(arg.shape, symmetric=_is_square(arg) and bool(arg.is_symmetric()))
        placeholders.append(placeholder)
        bindings[placeholder] = builder.convert_to_expression(operand)
    return placeholders, bindings


def _embed_arguments(atom: Any, placeholders: list[cp.Expression]) -> list[cp.Expression]:
    """Return the real arguments that replace complex ones. The last is a matrix, and `matrix_frac` has one more."""
    X, Y = cp.real(placeholders[-1]), cp.imag(placeholders[-1])
    row_axis, column_axis = X.ndim - 2, X.ndim - 1
    matrix = cp.concatenate([cp.concatenate([X, -Y], column_axis), cp.concatenate([Y, X], column_axis)], row_axis)
    if X.ndim == 2 and _is_square(X) and atom.args[-1].is_hermitian():
        matrix = cp.symmetric_wrap(matrix)  # or the definition would add equations for its symmetry
    return [*(cp.concatenate([cp.real(vector), cp.imag(vector)], 0) for vector in placeholders[:-1]), matrix]


def _is_square(expression: cp.Expression) -> bool:
    return expression.ndim >= 2 and expression.shape[-1] == expression.shape[-2]


DEFINED_RULES: dict[type, Rule] = dict.fromkeys(
    (*SPECTRAL_SUMS, cp.lambda_max, cp.sigma_max, cp.MatrixFrac, cp.tr_inv, cp.cummax, cp.dotsort),
    canonicalize_by_definition,
)
