"""Linear algebra on CVXPY expressions: sums of terms, inner products and adjoints. Scalars broadcast to any shape.

`expand_inner_products` propagates a weight through affine atoms, by `<weight, F x> = <F' weight, x>`, down to the
variables.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array
from cvxcases.canonicalization.affine import AffineExpression
from cvxcases.canonicalization.atoms import is_rounded
from cvxcases.canonicalization.canonicalizer import Canonicalizer
from cvxcases.canonicalization.internals import copy_node, get_explicit_name, nodes
from cvxcases.canonicalization.problems import project_onto_structure
from cvxcases.core.program import ConicProgram
from cvxcases.duality.symbolic.formula import format_index

ZERO, ONE = cp.Constant(0.0), cp.Constant(1.0)
Term = tuple[float, cp.Expression]  # (factor, expression) represents factor * expression
InnerProduct = tuple[cp.Expression, cp.Expression]  # (weight, expression) represents <weight, expression>
Shape = tuple[int, ...]


def get_uniform_value(expression: cp.Expression) -> float | None:
    """Return the real number that all entries of `expression` equal if it is such an unnamed constant, else None."""
    if isinstance(expression, nodes.Promote | nodes.Negate) and not get_explicit_name(expression):
        number = get_uniform_value(expression.args[0])
        return -number if number and isinstance(expression, nodes.Negate) else number
    if not isinstance(expression, cp.Constant) or get_explicit_name(expression) or sp.issparse(expression.value):
        return None
    value = expression.value
    first_entry = np.ravel(value)[:1]
    is_uniform = np.isrealobj(value) and first_entry.size and (value == first_entry[0]).all()
    return first_entry.item() if is_uniform else None


def split_into_terms(expression: cp.Expression, factor: float = 1.0) -> list[Term]:
    """Return the nonzero terms of `factor * expression`, with nested sums flattened. A named constant is one term."""
    number = get_uniform_value(expression)
    if number is not None or not factor:
        return [(factor * number, ONE)] if factor and number else []
    if get_explicit_name(expression) and expression.is_constant():
        return [(factor, expression)]
    args = expression.args
    if isinstance(expression, nodes.Add | nodes.Promote):
        return [term for arg in args for term in split_into_terms(arg, factor)]
    if isinstance(expression, nodes.Negate):
        return split_into_terms(args[0], -factor)
    if isinstance(expression, nodes.Divide) and (divisor := get_uniform_value(args[1])):
        return split_into_terms(args[0], factor / divisor)
    if isinstance(expression, cp.multiply):
        for operand, other_operand in (args, args[::-1]):
            if (number := get_uniform_value(operand)) is not None:
                return split_into_terms(other_operand, factor * number)
    return [(factor, expression)]


def sum_terms(terms: Iterable[Term], shape: Shape = ()) -> cp.Expression:
    """Return the sum of `terms` as an expression with this `shape`."""
    summands = [convert_to_shape(scale_expression(factor, expression), shape) for factor, expression in terms]
    if not summands:
        return cp.Constant(np.zeros(shape))
    return nodes.Add(summands) if len(summands) > 1 else summands[0]


def scale_expression(factor: float, expression: cp.Expression) -> cp.Expression:
    """Return `factor * expression`, with no multiplication node if `factor` is 1 or -1."""
    if factor == 1:
        return expression
    return -expression if factor == -1 else factor * expression


def convert_to_shape(expression: cp.Expression, shape: Shape) -> cp.Expression:
    """Return `expression` broadcast to `shape` if it is a scalar, and otherwise reshaped in column-major order."""
    if expression.shape == shape:
        return expression
    needs_broadcast = expression.size < np.prod(shape)
    return nodes.Promote(expression, shape) if needs_broadcast else cp.reshape(expression, shape, order="F")


def multiply_elementwise(left: cp.Expression, right: cp.Expression) -> cp.Expression:
    """Return the elementwise product of `left` and `right`. It is a scalar if both are broadcast scalars."""
    left, right = (operand.args[0] if isinstance(operand, nodes.Promote) else operand for operand in (left, right))
    if left is ONE:
        return right
    return left if right is ONE else cp.multiply(left, right)


def take_complex_conjugate(expression: cp.Expression) -> cp.Expression:
    """Return the complex conjugate of `expression`, or `expression` itself if it is real."""
    return cp.conj(expression) if expression.is_complex() else expression


def take_real_part(expression: cp.Expression) -> cp.Expression:
    """Return the real part of `expression`, or `expression` itself if it is real."""
    return cp.real(expression) if expression.is_complex() else expression


def take_conjugate_transpose(expression: cp.Expression) -> cp.Expression:
    """Return the conjugate transpose of `expression` over its last two axes."""
    return take_complex_conjugate(expression if expression.ndim < 2 else cp.swapaxes(expression, -1, -2))


def build_outer_product(left: cp.Expression, right: cp.Expression) -> cp.Expression:
    """Return the matrix `left right'`, with both operands flattened."""
    return convert_to_shape(left, (left.size, 1)) @ convert_to_shape(right, (1, right.size))


def build_inner_product(weight: cp.Expression, expression: cp.Expression) -> cp.Expression:
    """Return `<weight, expression> = Re vdot(weight, expression)`."""
    if weight.size == 1:
        entry_sum = convert_to_shape(expression, ()) if expression.size == 1 else cp.sum(expression)
        scalar_weight = take_complex_conjugate(convert_to_shape(weight, ()))
        return take_real_part(multiply_elementwise(scalar_weight, entry_sum))
    return take_real_part(cp.sum(cp.multiply(take_complex_conjugate(weight), expression)))


def get_replaceable_arguments(atom: cp.Expression) -> list[cp.Expression] | None:
    """Return `atom.args`, or None if `atom` is a function of its own variables, which no other argument can replace."""
    is_opaque = isinstance(atom, nodes.Perspective) or not isinstance(atom.args[0], cp.Expression)
    return None if is_opaque else atom.args


def substitute_variables(node: cp.Expression, definitions: Mapping[int, cp.Expression]) -> cp.Expression:
    """Return the expression or constraint `node` with variables replaced by their `definitions`.

    `definitions` is keyed by variable id. Substitution is recursive, so a definition may refer to later ones.
    """
    if isinstance(node, cp.Variable):
        return substitute_variables(definitions[node.id], definitions) if node.id in definitions else node
    args = [substitute_variables(arg, definitions) for arg in node.args]
    is_unchanged = all(new is old for new, old in zip(args, node.args, strict=True))
    return node if is_unchanged else copy_node(node, args)


def canonicalize_constraints(
    variables: list[cp.Variable], constraints: list[cp.Constraint]
) -> tuple[ConicProgram, list[Array]]:
    """Return the conic program of `constraints`, and the columns of each of `variables`, in column-major order.

    `variables` must be real and have no attributes.
    """
    canonicalizer = Canonicalizer([*variables, *constraints])
    program, new_columns = canonicalizer.build_program(AffineExpression.from_shape(()))
    columns = [canonicalizer.get_result(variable).columns.reshape(variable.shape) for variable in variables]
    return program, [new_columns[each.ravel(order="F")] for each in columns]


def expand_inner_products(
    inner_products: Iterable[InnerProduct],
    linearize_atom: Callable[[cp.Expression, cp.Expression], list[InnerProduct]],
) -> tuple[list[InnerProduct], dict[int, list[Term]]]:
    """Expand the sum of `inner_products` into a constant plus a linear function of the variables.

    Return the inner products with a constant, and the terms of each variable's coefficient, keyed by variable id.
    `linearize_atom(weight, atom)` must replace `<weight, atom>`, for a nonlinear atom, by inner products with the
    atom's arguments.
    """
    constants: list[InnerProduct] = []
    coefficients: dict[int, list[Term]] = defaultdict(list)
    stack = list(inner_products)[::-1]
    while stack:
        weight, node = stack.pop()
        if not node.is_complex():
            weight = take_real_part(weight)
        if node.is_constant():
            constants.append((weight, node))
        elif isinstance(node, cp.Variable):
            coefficients[node.id] += split_into_terms(weight)
        elif weight_terms := split_into_terms(weight):
            # Keep a numeric factor outside the adjoint's products, where `split_into_terms` can extract it.
            factor, unscaled_weight = weight_terms[0] if len(weight_terms) == 1 else (1.0, weight)
            adjoints = _apply_symbolic_adjoint(unscaled_weight, node) or _apply_compiled_adjoint(unscaled_weight, node)
            if adjoints:
                stack += [(scale_expression(factor, arg_weight), arg) for arg_weight, arg in reversed(adjoints)]
            else:
                stack += reversed(linearize_atom(weight, node))
    return constants, coefficients


def project_coefficient(variable: cp.Variable, coefficient: list[Term]) -> list[Term]:
    """Return `coefficient` projected onto the subspace of `variable`: imaginary, diagonal, sparse or Hermitian."""
    attributes = variable.attributes
    if attributes["imag"]:
        return [(factor, cp.imag(term)) for factor, term in coefficient if term.is_complex()]
    if attributes["diag"] or variable.sparse_idx is not None:
        mask = project_onto_structure(variable, np.ones(variable.shape))
        pattern = cp.Constant(mask, name="I" if attributes["diag"] else "pattern")
        return [(factor, multiply_elementwise(pattern, term)) for factor, term in coefficient]
    if not any(attributes[name] for name in ("symmetric", "hermitian", "PSD", "NSD")):
        return coefficient
    symmetrized: list[Term] = []
    for factor, term in coefficient:
        summands = [term] if _is_hermitian(term) else [term, take_conjugate_transpose(term)]
        symmetrized += [(factor / len(summands), summand) for summand in summands]
    return symmetrized


def create_subgradient_variable(
    weight: cp.Expression, atom: cp.Expression, argument: cp.Expression, name: str | None = None
) -> cp.Variable:
    """Return a new variable for a subgradient of `<weight, atom>` with respect to `argument`.

    It is symmetric if `argument` is symmetric and the weighted atom has the same value at `X` and at `X'`.
    """
    is_transpose_invariant = atom.size == 1 or (weight.size == len(atom.args) == 1 and atom.shape == argument.shape)
    is_real_matrix = argument.ndim == 2 and argument.size > 1 and argument.is_real()
    is_symmetric = is_transpose_invariant and is_real_matrix and argument.is_symmetric()
    return cp.Variable(argument.shape, name, complex=argument.is_complex(), symmetric=is_symmetric)


def broadcast_along_axis(weight: cp.Expression, reduction: cp.Expression) -> cp.Expression:
    """Return `weight` repeated along the axis that the atom `reduction` reduces. A scalar stays a scalar."""
    shape = reduction.args[0].shape
    if weight.size == 1:
        return convert_to_shape(weight, ())
    if len(shape) == 2 and weight.size < np.prod(shape):
        ones = cp.Constant(np.ones(np.prod(shape) // weight.size))
        is_last_axis = np.ravel(reduction.axis)[0] % 2
        return build_outer_product(weight, ones) if is_last_axis else build_outer_product(ones, weight)
    keepdims_shape = np.sum(np.empty(shape, bool), reduction.axis, keepdims=True).shape
    return cp.broadcast_to(convert_to_shape(weight, keepdims_shape), shape)


def _apply_symbolic_adjoint(weight: cp.Expression, node: cp.Expression) -> list[InnerProduct] | None:
    """Return `<weight, node>` as inner products with the arguments of `node`, or None if no closed form is known."""
    if isinstance(node, nodes.Add | nodes.Wrap | cp.real) and all(arg.size == node.size for arg in node.args):
        return [(weight if weight.size == 1 else convert_to_shape(weight, arg.shape), arg) for arg in node.args]
    if isinstance(node, nodes.MatMul | nodes.Divide):
        return _apply_product_adjoint(weight, node)
    if len(node.args) != 1:
        return None
    (arg,) = node.args
    full_weight = convert_to_shape(weight, node.shape)
    match node:
        case nodes.Negate():
            return [(-weight, arg)]
        case cp.conj():
            return [(take_complex_conjugate(weight), arg)]
        case cp.imag():
            return [(1j * weight, arg)]
        case nodes.Promote():
            return [(node.size * weight if weight.size == 1 else cp.sum(weight), arg)]
        case nodes.Sum():
            return [(broadcast_along_axis(weight, node), arg)]
        case cp.reshape() if weight.size == 1:
            return [(convert_to_shape(weight, ()), arg)]
        case cp.reshape():
            return [(cp.reshape(full_weight, arg.shape, order=node.order), arg)]
        case cp.cumsum() if arg.ndim and node.axis is not None:
            reversing_index = (slice(None),) * (node.axis % arg.ndim) + (slice(None, None, -1),)
            return [(cp.cumsum(full_weight[reversing_index], node.axis)[reversing_index], arg)]
        case _ if max(arg.ndim, node.ndim) > 2:  # the remaining rules apply to at most two dimensions
            return None
        case cp.transpose() if node.axes is None or tuple(node.axes) == (1, 0):
            return [(weight if isinstance(arg, cp.Variable) and arg.is_symmetric() else weight.T, arg)]
        case cp.broadcast_to() if arg.shape == node.shape[1:]:
            return [(cp.sum(full_weight, axis=0), arg)]
        case nodes.Trace():
            return [(multiply_elementwise(weight, cp.Constant(np.eye(arg.shape[0]), name="I")), arg)]
        case nodes.DiagVec() | nodes.DiagMat():
            return [(cp.diag(full_weight, node.k), arg)]
        case nodes.Slice():
            return _apply_slice_adjoint(full_weight, node)
    return None


def _apply_product_adjoint(weight: cp.Expression, node: cp.Expression) -> list[InnerProduct] | None:
    """Apply the adjoint of `node`, a product with or a division by a constant, to `weight`.

    Return None for a matrix product of more than two dimensions.
    """
    left, right = node.args
    constant, arg = (left, right) if left.is_constant() else (right, left)
    constant = take_complex_conjugate(constant)
    if isinstance(node, nodes.Divide):
        return [(weight / constant, arg)]
    if isinstance(node, cp.multiply) or left.ndim == right.ndim == 1:
        return [(multiply_elementwise(constant, weight), arg)]
    if max(left.ndim, right.ndim) > 2:
        return None
    weight = convert_to_shape(weight, node.shape)
    if constant.ndim == 1:
        return [(build_outer_product(constant, weight) if arg is right else build_outer_product(weight, constant), arg)]
    if arg is right:
        return [(constant.T @ weight, arg)]
    return [(constant @ weight if arg.ndim == 1 else weight @ constant.T, arg)]


def _apply_slice_adjoint(weight: cp.Expression, node: cp.Expression) -> list[InnerProduct] | None:
    """Apply the adjoint of the slice `node` to `weight`, using `X[r, c] = I[:, r]' X I[:, c]`.

    Return None if `X` is a scalar or the index contains None or an ellipsis.
    """
    (arg,) = node.args
    key = np.index_exp[node.get_data()[1]]
    if not arg.ndim or any(axis_key is None or axis_key is Ellipsis for axis_key in key):
        return None
    for axis, (size, axis_key) in enumerate(zip(arg.shape, (*key, slice(None)), strict=False)):
        indices = np.array(range(size)[axis_key], int, ndmin=1)
        count = indices.size
        if axis == 0:
            weight = convert_to_shape(weight, (count, weight.size // count)[: arg.ndim])
        if count < size or axis_key != slice(None):
            identity_columns = sp.csc_array((np.ones(count), indices, np.arange(count + 1)), (size, count))
            name = f"e_{indices[0]}" if count == 1 else f"I[:,{format_index(axis_key)}]"
            selector = cp.Constant(identity_columns, name=name)
            weight = selector @ weight if axis == 0 else weight @ selector.T
    return [(weight, arg)]


def _apply_compiled_adjoint(weight: cp.Expression, node: cp.Expression) -> list[InnerProduct] | None:
    """Apply the adjoint of any real affine atom `node` to `weight`, using the matrix that it canonicalizes to.

    Return None if `node` is not affine, or has no such constant real matrix.
    """
    if not (isinstance(node, nodes.Atom) and node.is_atom_affine()) or is_rounded(node):
        return None
    # The constant arguments of a product are compiled into the matrix. Every other argument is an input of the map.
    is_product = not isinstance(node, nodes.Rearrange)
    factor_flags = [(arg, arg.is_constant() and is_product) for arg in node.args]
    if any(is_factor and (arg.parameters() or arg.is_complex()) for arg, is_factor in factor_flags):
        return None
    new_args = [arg if is_factor else cp.Variable(arg.shape) for arg, is_factor in factor_flags]
    inputs = [(arg, new) for arg, new in zip(node.args, new_args, strict=True) if new is not arg and arg.size]
    placeholders = [placeholder for _, placeholder in inputs]
    program, columns_by_input = canonicalize_constraints(placeholders, [cp.vec(node.copy(new_args), order="F") == 0])
    if program.A.shape != (node.size, sum(arg.size for arg, _ in inputs)):  # it has auxiliary variables
        return None

    flat_weight = convert_to_shape(convert_to_shape(weight, node.shape), (node.size,))
    name = "J_index" if isinstance(node, nodes.FancyIndex) else f"J_{type(node).__name__.lower()}"
    inner_products = []
    for index, ((arg, _), columns) in enumerate(zip(inputs, columns_by_input, strict=True)):
        jacobian = cp.Constant(sp.csc_array(program.A)[:, columns], name=f"{name}{index}" if len(inputs) > 1 else name)
        inner_products.append((convert_to_shape(jacobian.T @ flat_weight, arg.shape), arg))
    return inner_products


def _is_hermitian(term: cp.Expression) -> bool:
    """Return whether `term` is known to be Hermitian. A real scalar is, because it broadcasts to a symmetric matrix."""
    if isinstance(term, cp.multiply | nodes.Promote):
        return all(map(_is_hermitian, term.args))
    return not term.is_complex() if term.size == 1 else term.is_hermitian()
