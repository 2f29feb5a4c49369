"""The rules for affine atoms. Each is written for real operands, and extended to complex ones by linearity."""

import math
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Matrix, to_dense
from cvxcases.canonicalization.affine import AffineExpression, ComplexExpression, add_summands, concatenate_entries
from cvxcases.canonicalization.builder import CurvatureError, Operand, ProgramBuilder, Rule, is_complex, is_data
from cvxcases.canonicalization.internals import get_selected_entries, nodes


def canonicalize_sum_of_arguments(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return add_summands(operands, atom.shape)


def canonicalize_negation(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return -operands[0]


def canonicalize_wrap(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return operands[0]


def canonicalize_slice(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    (x,) = operands
    if x.is_selection:
        return x.from_columns(atom.numeric([x.columns.reshape(x.shape)]))
    return x.select_entries(atom.numeric([x.indices]))


def canonicalize_fancy_index(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    (x,) = operands
    coordinates = np.unravel_index(get_selected_entries(atom), x.shape or (1,), order="F")
    return x.select_entries(np.asarray(np.ravel_multi_index(coordinates, x.shape or (1,))))


def canonicalize_broadcast(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return operands[0].broadcast_to(atom.shape)


def canonicalize_rearrangement(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """Each entry of the atom is an entry of an argument, or zero. Its `numeric` on serial numbers shows which."""
    expressions = [builder.convert_to_real(operand) for operand in operands]
    entries = expressions[0] if len(expressions) == 1 else concatenate_entries(expressions)
    serial_numbers, start = [], 1
    for expression in expressions:
        serial_numbers.append(np.arange(start, start + expression.size).reshape(expression.shape))
        start += expression.size
    indices = np.asarray(atom.numeric(serial_numbers)).astype(int).reshape(atom.shape) - 1
    if indices.min() >= 0:
        return entries.select_entries(indices)
    nonzero_indices = np.flatnonzero(indices >= 0)
    return entries.select_entries(indices.ravel()[nonzero_indices]).scatter_entries(nonzero_indices, atom.shape)


def canonicalize_sum(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return operands[0].sum_entries(atom.axis).reshape(atom.shape)


def canonicalize_trace(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    (X,) = operands
    return X.select_entries(X.indices.diagonal(axis1=-2, axis2=-1)).sum_entries(-1).reshape(atom.shape)


def canonicalize_cumsum(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """The partial sums are new variables with `y[i] = y[i - 1] + x[i]`. Written out, they have `n^2 / 2` terms."""
    (x,) = operands
    if not x.shape:
        return x.reshape(atom.shape)
    y = builder.add_variable(atom.shape)
    indices = np.moveaxis(y.indices, atom.axis or 0, 0)
    previous = y.select_entries(indices[:-1].ravel()).scatter_entries(indices[1:].ravel(), atom.shape)
    builder.add_equations(x.reshape(atom.shape) + previous - y)
    return y


def multiply_elementwise(atom: Any, data: Matrix, x: AffineExpression, is_data_left: bool) -> AffineExpression:
    return x.multiply_entries(data)


def multiply_matrices(atom: Any, data: Matrix, x: AffineExpression, is_data_left: bool) -> AffineExpression:
    if not (data.shape and x.shape):
        return x.multiply_entries(data)
    if data.ndim > 2:
        matrix = _build_block_diagonal(to_dense(data) if is_data_left else to_dense(data).mT)
    elif data.ndim == 1:
        matrix = data.reshape((1, -1))
    else:
        matrix = data if is_data_left else data.T
    if is_data_left or len(x.shape) == 1:
        return x.apply_matrix(matrix).reshape(atom.shape)
    # `X D` is the transpose of `D' X'`.
    product = x.select_entries(x.indices.mT).apply_matrix(matrix)
    return product.select_entries(product.indices.reshape(*x.shape[:-2], -1, x.shape[-2]).mT).reshape(atom.shape)


def multiply_kronecker(atom: Any, data: Matrix, x: AffineExpression, is_data_left: bool) -> AffineExpression:
    """Each pair of a nonzero of `data` and an entry of `x` gives one entry."""
    nonzeros = sp.coo_array(data)
    x_rows, x_columns = np.indices(x.shape).reshape(2, 1, -1)
    data_rows, data_columns = nonzeros.row.astype(int)[:, None], nonzeros.col.astype(int)[:, None]
    if is_data_left:
        rows, columns = data_rows * x.shape[0] + x_rows, data_columns * x.shape[1] + x_columns
    else:
        rows, columns = x_rows * data.shape[0] + data_rows, x_columns * data.shape[1] + data_columns
    products = x.reshape((1, x.size)).multiply_entries(nonzeros.data[:, None])
    return products.scatter_entries((rows * atom.shape[1] + columns).ravel(), atom.shape)


def multiply_convolution(atom: Any, data: Matrix, x: AffineExpression, is_data_left: bool) -> AffineExpression:
    kernel = to_dense(data).ravel()
    offsets = np.flatnonzero(kernel)[:, None]
    products = x.reshape((1, x.size)).multiply_entries(kernel[offsets])
    return products.scatter_entries((offsets + np.arange(x.size)).ravel(), atom.shape).merge_duplicates()


def canonicalize_product(multiply: Any, builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """Apply the bilinear function `multiply` to one operand that is data and one that is an expression."""
    is_data_left = is_data(operands[0])
    data, x = operands if is_data_left else reversed(operands)
    if not is_data(data):
        raise CurvatureError(f"Neither factor of {atom} is constant.")
    if isinstance(x, AffineExpression) and data.dtype.kind != "c":
        return multiply(atom, data, x, is_data_left)
    (a, b), (c, d) = builder.split_complex(data), builder.split_complex(x)
    ac, ad, bc, bd = (multiply(atom, first, second, is_data_left) for first in (a, b) for second in (c, d))
    product = ComplexExpression(ac - bd, ad + bc)
    return product.real if product.imag.is_zero and atom.is_real() else product


def canonicalize_division(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    if not is_data(operands[1]):
        raise CurvatureError(f"The divisor of {atom} is not constant.")
    reciprocal = builder.convert_data(1 / to_dense(builder.read_value(atom.args[1])))
    return canonicalize_product(multiply_elementwise, builder, atom, [reciprocal, operands[0]])


def canonicalize_real_part(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return builder.split_complex(operands[0])[0]


def canonicalize_imaginary_part(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    return builder.split_complex(operands[0])[1]


def canonicalize_conjugate(builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    (z,) = operands
    return ComplexExpression(z.real, -z.imag) if is_complex(z) else z


def apply_to_complex_parts(rule: Rule, builder: ProgramBuilder, atom: Any, operands: list[Operand]) -> Operand:
    """Apply one of `LINEAR_RULES` to the real parts of `operands`, and to their imaginary parts."""
    real_parts, imaginary_parts = zip(*map(builder.split_complex, operands), strict=True)
    real_part = rule(builder, atom, list(real_parts))
    if type(atom) is nodes.Trace and atom.is_real():  # of a Hermitian matrix
        return real_part
    return ComplexExpression(real_part, rule(builder, atom, list(imaginary_parts)))


def _build_block_diagonal(matrices: Any) -> sp.csr_array:
    """Return the matrix with each of a batch of `matrices` on its diagonal."""
    batch_size, (row_count, column_count) = math.prod(matrices.shape[:-2]), matrices.shape[-2:]
    blocks = matrices.reshape(batch_size, row_count, column_count)
    return sp.bsr_array((blocks, np.arange(batch_size), np.arange(batch_size + 1))).tocsr()


# Linear maps of all their arguments, with real coefficients.
LINEAR_RULES: dict[type, Rule] = {
    nodes.Add: canonicalize_sum_of_arguments,
    nodes.Negate: canonicalize_negation,
    nodes.Slice: canonicalize_slice,
    nodes.FancyIndex: canonicalize_fancy_index,
    nodes.Promote: canonicalize_broadcast,
    cp.broadcast_to: canonicalize_broadcast,
    nodes.Sum: canonicalize_sum,
    nodes.Trace: canonicalize_trace,
    cp.cumsum: canonicalize_cumsum,
    **dict.fromkeys(nodes.Wraps, canonicalize_wrap),
    **dict.fromkeys((*nodes.Stacks, nodes.DiagVec, nodes.DiagMat), canonicalize_rearrangement),
    **dict.fromkeys((cp.transpose, cp.reshape, cp.upper_tri), canonicalize_rearrangement),
}
PRODUCT_RULES: dict[type, Rule] = {
    cp.multiply: partial(canonicalize_product, multiply_elementwise),
    nodes.MatMul: partial(canonicalize_product, multiply_matrices),
    cp.kron: partial(canonicalize_product, multiply_kronecker),
    cp.conv: partial(canonicalize_product, multiply_convolution),
    cp.convolve: partial(canonicalize_product, multiply_convolution),
    nodes.Divide: canonicalize_division,
}
COMPLEX_PART_RULES: dict[type, Rule] = {
    cp.real: canonicalize_real_part,
    cp.imag: canonicalize_imaginary_part,
    cp.conj: canonicalize_conjugate,
}
