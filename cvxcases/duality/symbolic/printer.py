"""Formatting of CVXPY expressions and constraints in mathematical notation.

Vectors are columns. `a'b` is an inner product, `a * b` is an elementwise product, and a scalar in a sum is broadcast.
In every function, `depth` is the current nesting depth in the expression tree.
"""

import re
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import to_dense
from cvxcases.canonicalization.internals import get_explicit_name, nodes
from cvxcases.duality.symbolic.algebra import (
    ONE,
    ZERO,
    build_outer_product,
    convert_to_shape,
    get_uniform_value,
    split_into_terms,
)
from cvxcases.duality.symbolic.conjugates import get_atom_rule, get_main_argument
from cvxcases.duality.symbolic.formula import (
    COMMA,
    ELLIPSIS,
    MAX_PRINTED_TERMS,
    Formula,
    Precedence,
    Product,
    factor_sum,
    format_array,
    format_call,
    format_index,
    format_number,
    format_shape,
    format_signed_terms,
    format_sum,
    format_symbol,
    format_text,
    format_transpose,
    join_factors,
)

MAX_PRINTED_DEPTH = 40  # deeper subexpressions, as in an expression built in a loop, are printed as an ellipsis
MAX_PRINTED_ENTRIES = 6  # an unnamed constant with more entries is printed as its shape
ONES_VECTOR = Formula("1", r"\mathbf{1}")
LATEX_OPERATORS = {"=": "=", "<=": r"\le", ">=": r"\ge", ">>": r"\succeq"}
REVERSED_OPERATORS = {"<=": ">=", ">=": "<="}
SHORT_NAMES = {"maximum": "max", "minimum": "min", "diag_vec": "diag", "diag_mat": "diag", "trace": "tr"}
SHORT_NAMES |= {"real": "Re", "imag": "Im", "pnorm": "norm"}
ELEMENTWISE_ATOMS = cp.exp | cp.log | cp.abs | cp.maximum | cp.minimum | nodes.Power | nodes.Huber


def format_expression(expression: cp.Expression, depth: int = 0) -> Formula:
    """Return `expression` as one formula."""
    return format_sum(_convert_to_products(expression, depth))


def format_summands(expression: cp.Expression) -> list[Formula]:
    """Return the terms of the sum `expression`, each with its sign. A leading plus sign is omitted."""
    return format_signed_terms(_convert_to_products(expression, 0))


def format_comparison(left: cp.Expression, operator: str, right: cp.Expression = ZERO) -> Formula:
    """Return `left operator right`. If only `left` is constant, the two sides are swapped."""
    if left.is_constant() and not right.is_constant():
        left, right = right, left
        operator = REVERSED_OPERATORS.get(operator, operator)
    products = _convert_to_products(left, 0)
    can_drop_sign = operator == "=" and len(products) == 1 and not split_into_terms(right)  # `-a = 0` is `a = 0`
    left_formula = products[0].format_unsigned() if can_drop_sign else format_sum(products)
    template = Formula(f"{{}} {operator} {{}}", f"{{}} {LATEX_OPERATORS[operator]} {{}}")
    return template.fill_template(left_formula, format_expression(right))


def format_constraint(constraint: cp.Constraint) -> Formula:
    """Return `constraint` as a comparison if it has that notation, and otherwise as `(arguments) in cone`."""
    args = constraint.args
    match constraint:
        case cp.constraints.Inequality() | cp.NonPos():
            return format_comparison(args[0], "<=", *args[1:])
        case cp.constraints.Equality() | cp.Zero():
            return format_comparison(args[0], "=", *args[1:])
        case cp.NonNeg():
            return format_comparison(args[0], ">=")
        case cp.PSD():
            return format_comparison(args[0], ">>")
        case cp.SOC():
            axis = constraint.axis if args[1].ndim > 1 else None
            return format_comparison(cp.pnorm(args[1], 2, axis), "<=", args[0])
        case cp.ExpCone():
            return format_comparison(cp.multiply(args[1], cp.exp(args[0] / args[1])), "<=", args[2])
    name = type(constraint).__name__
    cone = format_call(name, format_expression(constraint.alpha)) if hasattr(constraint, "alpha") else format_text(name)
    arguments = COMMA.join_formulas([format_expression(arg) for arg in args])
    return Formula("({}) in {}", r"\left({}\right) \in {}").fill_template(arguments, cone)


def _convert_to_products(expression: cp.Expression, depth: int) -> list[Product]:
    """Return the terms of `expression`. Numeric terms are combined into one, at the position of the last."""
    if depth > MAX_PRINTED_DEPTH:
        return [Product(array=ELLIPSIS)]
    products: list[Product] = []
    constant, constant_index = 0.0, 0
    for factor, node in split_into_terms(expression):
        if len(products) > MAX_PRINTED_TERMS:
            break
        node_products = [Product()] if node is ONE else _convert_node(node, depth + 1)
        for product in node_products:
            is_symbolic = product.scalar or product.array or product.divisor
            if product.coefficient and is_symbolic:
                products.append(product._replace(coefficient=factor * product.coefficient))
            else:
                constant = constant + factor * product.coefficient
                constant_index = len(products)
    if constant:
        products.insert(constant_index, Product(constant))
    return products


def _convert_to_factor(expression: cp.Expression, depth: int) -> Product:
    """Return `expression` as a single product, for use as a factor of another."""
    return factor_sum(_convert_to_products(expression, depth))


def _split_matrix_operand(expression: cp.Expression, depth: int) -> tuple[Product, Formula | None]:
    """Return `expression` as a scalar and the array that it multiplies. For a broadcast scalar, the array is ones."""
    factor = _convert_to_factor(expression, depth)
    row_count, column_count = (*expression.shape, 1, 1)[:2]
    ones_column = ONES_VECTOR if row_count > 1 else None
    ones_row = format_transpose(ONES_VECTOR) if column_count > 1 else None
    return factor._replace(array=None), factor.array or join_factors(ones_column, ones_row)


def _convert_node(node: cp.Expression, depth: int) -> list[Product]:
    """Return the terms of `node`, which is neither a sum nor a numeric multiple of another expression."""
    name = get_explicit_name(node)
    if name and (node.is_constant() or not node.args):
        return [Product.from_formula(format_symbol(name), is_scalar=node.size == 1)]
    if isinstance(node, cp.Constant):
        return [_convert_unnamed_constant(node.value)]
    if (simplified := _simplify_node(node)) is not None:
        return _convert_to_products(simplified, depth)
    match node:
        case cp.multiply():
            left, right = _move_constant_first(*node.args)
            return [_convert_to_factor(left, depth).multiply_by(_convert_to_factor(right, depth))]
        case nodes.Divide():
            numerator, denominator = node.args
            return [_convert_to_factor(numerator, depth).divide_by(_convert_to_factor(denominator, depth))]
        case nodes.MatMul():
            return [_convert_matrix_product(node, depth)]
        case nodes.Sum() if node.size == 1:
            return [_convert_entry_sum(node.args[0], depth)]
        case cp.transpose() if node.ndim == 2:
            factor = _convert_to_factor(node.args[0], depth)
            return [factor._replace(array=factor.array and format_transpose(factor.array))]
    return [_convert_atom(node, depth)]


def _convert_unnamed_constant(value: Any) -> Product:
    """Return the dense or sparse array `value` as a multiple of the identity, a number, its entries or its shape."""
    entry_count = np.prod(value.shape)
    is_square_matrix = value.ndim == 2 and value.shape[0] == value.shape[1] > 1
    if is_square_matrix and np.isrealobj(diagonal := value.diagonal()):
        nonzero_count = value.count_nonzero() if sp.issparse(value) else np.count_nonzero(value)
        if nonzero_count == np.count_nonzero(diagonal) and not np.ptp(diagonal):
            return Product(float(diagonal[0]), array=format_symbol("I"))
    if entry_count == 1:
        number = to_dense(value).item()
        return Product(scalar=format_number(number)) if isinstance(number, complex) else Product(number)
    is_small = entry_count <= MAX_PRINTED_ENTRIES and value.ndim <= 2
    return Product(array=format_array(to_dense(value)) if is_small else format_shape(value.shape))


def _simplify_node(node: cp.Expression) -> cp.Expression | None:
    """Return an expression equal to `node` with simpler notation, or None. A column and a vector count as equal."""
    arg = node.args[0]
    match node:
        case nodes.Wrap():
            return arg
        case cp.transpose() if node.ndim < 2 or (isinstance(arg, cp.Variable) and arg.ndim == 2 and arg.is_symmetric()):
            return arg
        case cp.reshape() if arg.shape == node.shape or (_is_column(arg) and _is_column(node)):
            return arg
        case cp.reshape() if _is_column(arg) and node.shape == (1, arg.size):
            return convert_to_shape(arg, (arg.size, 1)).T
        case cp.reshape() if _is_column(node) and arg.shape == (1, arg.size):
            return arg.T
        case cp.broadcast_to() if node.ndim == 2 and arg.shape == node.shape[1:]:
            return build_outer_product(cp.Constant(np.ones(node.shape[0])), arg)
        case nodes.Sum() if arg.ndim == 2 and node.size > 1 and not node.keepdims:
            is_last_axis = np.ravel(node.axis)[0] % 2
            matrix = arg if is_last_axis else arg.T
            return matrix @ np.ones(matrix.shape[1])
    notation = get_atom_rule(node).get_notation(node, get_main_argument(node))
    return None if isinstance(notation, Formula) else notation


def _is_column(expression: cp.Expression) -> bool:
    return expression.size == (*expression.shape, 1)[0]


def _move_constant_first(left: cp.Expression, right: cp.Expression) -> tuple[cp.Expression, cp.Expression]:
    return (right, left) if right.is_constant() and not left.is_constant() else (left, right)


def _convert_matrix_product(node: cp.Expression, depth: int) -> Product:
    """Return the matrix product `node`, with the scalar factors of both operands in front."""
    left, right = node.args
    if left.ndim == right.ndim == 1:
        return _convert_inner_product(left, right, depth)
    if left.ndim == 1:  # a row times a matrix is printed as its transpose, a column
        left, right = right.T, left
    left_scalar, left_array = _split_matrix_operand(left, depth)
    right_scalar, right_array = _split_matrix_operand(right, depth)
    array_product = Product.from_formula(join_factors(left_array, right_array), is_scalar=node.size == 1)
    return left_scalar.multiply_by(right_scalar).multiply_by(array_product)


def _convert_inner_product(left: cp.Expression, right: cp.Expression, depth: int) -> Product:
    """Return `sum(left * right)`, as `a'b` for vectors and as `<A, B>` for matrices."""
    first, second = (_convert_to_factor(operand, depth) for operand in _move_constant_first(left, right))
    product = first.multiply_by(second)
    if not (first.array and second.array):
        return _sum_product_entries(product, left)
    if left.ndim == 1:
        inner_product = join_factors(format_transpose(first.array), second.array)
    else:
        template = Formula("<{}, {}>", r"\left\langle {},\ {} \right\rangle")
        inner_product = template.fill_template(first.array, second.array)
    return product._replace(array=None).multiply_by(Product(scalar=inner_product))


def _convert_entry_sum(arg: cp.Expression, depth: int) -> Product:
    """Return `sum(arg)`, as an inner product if `arg` is an elementwise product."""
    terms = split_into_terms(arg)
    if len(terms) == 1:
        factor, node = terms[0]
        if node.shape == arg.shape and node.args and not get_explicit_name(node):
            if isinstance(node, cp.multiply):
                return Product(factor).multiply_by(_convert_inner_product(node.args[0], node.args[1], depth))
            simplified = _simplify_node(node)
            if simplified is not None and simplified.shape == arg.shape:
                return Product(factor).multiply_by(_convert_entry_sum(simplified, depth))
    return _sum_product_entries(_convert_to_factor(arg, depth), arg)


def _sum_product_entries(product: Product, shape_source: cp.Expression) -> Product:
    """Return the sum of the entries of `product`, broadcast to the shape of `shape_source`."""
    if product.array is None:
        return product.multiply_by(Product(shape_source.size))
    entry_sum = format_call("sum", product.array)
    if shape_source.ndim == 1:
        vector = product.array.add_parentheses(Precedence.PRODUCT)
        entry_sum = entry_sum._replace(latex=rf"\mathbf{{1}}^\top {vector.latex}")
    return product._replace(array=None).multiply_by(Product(scalar=entry_sum))


def _convert_atom(node: cp.Expression, depth: int) -> Product:
    """Return the atom `node` as a function of its arguments: a filled template, a power, a subscript or a call."""
    if not isinstance(node.args[0], cp.Expression):  # `indicator` or `partial_optimize`
        constraints = [format_constraint(arg) if isinstance(arg, cp.Constraint) else ELLIPSIS for arg in node.args]
        return Product(scalar=format_call(_get_atom_name(node), *constraints))

    products_by_arg = [_convert_to_products(arg, depth) for arg in node.args]
    factors = [factor_sum(products) for products in products_by_arg]
    args = [format_sum(products) for products in products_by_arg]
    is_elementwise = isinstance(node, ELEMENTWISE_ATOMS)
    is_scalar = node.size == 1 or (is_elementwise and not any(factor.array for factor in factors))

    first_factor = factors[0]
    is_broadcast_scalar = first_factor.array is None and node.args[0].size > 1
    if not is_elementwise and first_factor.coefficient and is_broadcast_scalar:
        # The atom's value depends on the size of its argument, so print the vector of ones.
        first_factor = first_factor._replace(array=ONES_VECTOR)
        args[0] = format_sum([first_factor])

    template = get_atom_rule(node).get_notation(node, get_main_argument(node))
    is_square = isinstance(node, nodes.Power) and get_uniform_value(node.p) == 2
    is_norm = isinstance(template, Formula) and template.text[0] == "|"
    if is_square or is_norm:  # an even function that is zero at zero
        if not first_factor.coefficient:
            return Product(0)
        if first_factor.coefficient < 0:
            args[0] = first_factor.format_unsigned()

    if isinstance(template, Formula):
        formula = template.fill_template(args[0])
    elif isinstance(node, nodes.Power):
        base = args[0].add_parentheses(Precedence.ATOM)
        exponent = format_expression(node.p)
        text = f"{base.text}^{exponent.add_parentheses(Precedence.ATOM).text}"
        formula = Formula(text, f"{base.latex}^{{{exponent.latex}}}", Precedence.POWER)
    elif isinstance(node, nodes.Slice | nodes.FancyIndex):
        base = args[0].add_parentheses(Precedence.ATOM)
        index = format_index(node.get_data()[-1])
        formula = Formula("{}[{}]", "{{{}}}_{{{}}}").fill_template(base, Formula(index, index))
    elif isinstance(node, nodes.Perspective):
        formula = format_call("perspective", format_expression(node.f, depth), args[0])
    else:
        formula = format_call(_get_atom_name(node), *args, *_format_atom_options(node))
    return Product.from_formula(formula, is_scalar)


def _get_atom_name(atom: cp.Expression) -> str:
    """Return the printed name of `atom`: its class name in snake case, or the entry for that in `SHORT_NAMES`."""
    if isinstance(atom, cp.reshape) and atom.ndim == 1:
        return "vec"
    class_name = re.sub("Atom|Approx", "", type(atom).__name__)
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", class_name).lower()
    return SHORT_NAMES.get(name, name)


def _format_atom_options(atom: cp.Expression) -> list[Formula]:
    """Return the options of `atom` that are not in `atom.args`: `M`, `k`, `p` and `axis`."""
    options = []
    is_main_diagonal = isinstance(atom, nodes.DiagVec | nodes.DiagMat) and not atom.k
    for name in ("M", "k"):
        if hasattr(atom, name) and not is_main_diagonal:
            value = getattr(atom, name)
            options.append(format_expression(value if isinstance(value, cp.Expression) else cp.Constant(value)))
    if isinstance(atom, nodes.Pnorm):
        options.append(format_number(float(atom.p)))
    if getattr(atom, "axis", None) is not None and atom.args[0].ndim > 1:
        options.append(format_text(f"axis={atom.axis}"))
    return options
