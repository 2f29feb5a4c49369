"""The table of atoms: the notation, the gradient and the convex conjugate of each.

For a convex atom `f` and a weight `t >= 0`,

    t f(a) = max over u of  <u, a> - t f*(u / t),

where the maximized function is linear in `a`. A conjugate rule returns `t f*(u / t)`, summed over the entries of the
atom. For a concave atom, replace `f` by `-f`. The parameters `f`, `a`, `u` and `t` in this module are these symbols.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import cvxpy as cp
import numpy as np

from cvxcases.canonicalization.internals import get_explicit_name, nodes
from cvxcases.duality.symbolic.algebra import (
    ONE,
    ZERO,
    broadcast_along_axis,
    build_inner_product,
    convert_to_shape,
    get_uniform_value,
    multiply_elementwise,
    split_into_terms,
    take_conjugate_transpose,
)
from cvxcases.duality.symbolic.formula import Formula, format_number

Expression: TypeAlias = cp.Expression
MAX_CONDITION_NUMBER = 1e8  # the matrix of a quadratic form is inverted only below this condition number


class Conjugate(NamedTuple):
    """The `value` of `t f*(u / t)`, which is finite subject to the constraints in `domain`."""

    value: Expression
    domain: Sequence[cp.Constraint] = ()
    slope: Expression | None = None  # replaces `u` in `<u, a>`, to avoid inverting a singular weight or matrix
    auxiliary_variables: Sequence[cp.Variable] = ()  # new variables other than `u`


class AtomRule(NamedTuple):
    """The functions that describe one atom class. Each returns None if it does not apply.

    `f` is the atom and `a` is its only nonconstant argument. `get_notation(f, a)` returns an equal expression in
    simpler atoms, or a template to fill with `a`. `build_gradient(f, a)` returns the gradient with respect to `a`.
    `build_conjugate(f, u, t)` returns `t f*(u / t)`.
    """

    get_notation: Callable[[Expression, Expression], Expression | Formula | None] = lambda f, a: None
    build_gradient: Callable[[Expression, Expression], Expression | None] = lambda f, a: None
    build_conjugate: Callable[[Expression, Expression, Expression], Conjugate | None] = lambda f, u, t: None


def get_atom_rule(atom: Expression) -> AtomRule:
    """Return the rule for the class of `atom`, or an empty rule if there is none.

    Subclasses are different functions and do not inherit a rule, except CVXPY's approximate powers and p-norms.
    """
    atom_class = next((base for base in (nodes.Power, nodes.Pnorm) if isinstance(atom, base)), type(atom))
    return ATOM_RULES.get(atom_class, AtomRule())


def get_main_argument(atom: Expression) -> Expression:
    """Return the first argument of `atom`, or the second for a `maximum` or `minimum` whose first is constant."""
    is_constant_first = isinstance(atom, cp.maximum | cp.minimum) and atom.args[0].is_constant()
    return atom.args[1] if is_constant_first else atom.args[0]


def _build_norm_template(subscript: str, latex_subscript: str | None = None) -> Formula:
    """Return the template `|{}|_subscript`. `latex_subscript` defaults to `subscript`."""
    return Formula(f"|{{}}|_{subscript}", rf"\left\|{{}}\mathstrut\right\|_{{{{{latex_subscript or subscript}}}}}")


def _build_norm_rule(
    build_template: Callable[[Expression], Formula], build_dual_norm: Callable[[Expression, Expression], Expression]
) -> AtomRule:
    """Return the rule of a norm, whose conjugate is the indicator function of the dual norm's unit ball.

    `build_template(f)` returns the norm's notation, and `build_dual_norm(f, u)` returns the dual norm of `u`.
    """
    return AtomRule(
        get_notation=lambda f, a: build_template(f) if getattr(f, "axis", None) is None or a.ndim < 2 else None,
        build_conjugate=lambda f, u, t: Conjugate(ZERO, [build_dual_norm(f, u) <= t]) if f.is_convex() else None,
    )


def _build_p_norm_template(f: Expression) -> Formula:
    is_frobenius = f.p == 2 and f.args[0].ndim > 1
    return _build_norm_template("F" if is_frobenius else format_number(float(f.p)).text)


def _build_dual_p_norm(f: Expression, u: Expression) -> Expression:
    """Return the q-norm of `u`, where `1/p + 1/q = 1`."""
    q = Fraction(f.p) / (Fraction(f.p) - 1)
    return cp.pnorm(u, 2 if q == 2 else q, f.axis, f.keepdims, approx=q == 2)


def _is_positive_constant(t: Expression) -> bool:
    """Return whether `t` is a safe divisor: a positive constant with no Parameter, which could later become zero."""
    return t.is_constant() and not t.parameters() and bool(np.all(t.value > 0))


def _build_squared_modulus(a: Expression) -> Expression:
    """Return `|a|^2`, elementwise."""
    return cp.square(cp.abs(a) if a.is_complex() else a)


def _build_squares_conjugate(u: Expression, t: Expression) -> Conjugate | None:
    """Return the conjugate of `sum t a^2`, or None if `t` is neither constant nor scalar."""

    def sum_weighted_squares(weight: Expression) -> Expression:
        if weight.size == 1:
            return multiply_elementwise(weight, cp.sum_squares(u))
        return build_inner_product(weight, _build_squared_modulus(u))

    if _is_positive_constant(t):
        if t.size == 1:
            return Conjugate(sum_weighted_squares(1 / t) / 4)
        return Conjugate(cp.sum(_build_squared_modulus(u) / t) / 4)
    if t.is_constant():  # `t` may be zero, so substitute `t u` for `u`
        nonnegative_t = t if t.is_nonneg() else nodes.Nonneg(t)
        return Conjugate(sum_weighted_squares(nonnegative_t) / 4, slope=multiply_elementwise(t, u))
    return Conjugate(cp.quad_over_lin(u, t) / 4) if t.size == 1 else None


def _build_huber_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    """Return the conjugate of the square, restricted to slopes of magnitude at most `2 M t`."""
    conjugate = _build_squares_conjugate(u, t)
    if conjugate is None:
        return None
    scale = t if conjugate.slope is None else ONE
    return conjugate._replace(domain=[cp.abs(u) <= 2 * multiply_elementwise(f.M, scale)])


def _build_quad_form_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    """Return `u' inv(P) u / 4t` if `P` is invertible, and otherwise `t v'Pv` at `u = 2t Pv`, as in Dorn's dual."""
    P = f.args[1]
    sign = 1 if f.is_convex() else -1
    if u.ndim != 1 or u.is_complex() or P.is_complex():
        return None
    can_divide_by_t = _is_positive_constant(t) or not t.is_constant()
    if can_divide_by_t and not P.parameters() and isinstance(P.value, np.ndarray):
        eigenvalues, eigenvectors = np.linalg.eigh(sign * P.value)
        if eigenvalues[0] * MAX_CONDITION_NUMBER > eigenvalues[-1]:
            exponent = Fraction(-1, 1 if t.is_constant() else 2)
            name = get_explicit_name(P.args[0] if isinstance(P, nodes.Wrap) else P) if sign > 0 else None
            power_value = (eigenvectors * eigenvalues ** float(exponent)) @ eigenvectors.T
            matrix_power = cp.Constant(power_value, name and f"{name}^{exponent}")
            if t.is_constant():
                return Conjugate(cp.quad_form(u, matrix_power, assume_PSD=True) / t / 4)
            return _build_squares_conjugate(matrix_power @ u, t)
    if t.is_constant():
        value = sign * multiply_elementwise(t, f.copy([u, P]))
        return Conjugate(value, slope=2 * sign * multiply_elementwise(t, P @ u))
    return None


def _build_hinge_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    """Return the conjugate of `max(a, c)` or of `-min(a, c)`, for a constant `c`."""
    c = f.args[1] if f.args[0] is get_main_argument(f) else f.args[0]
    signed_u = u if f.is_convex() else -u
    if len(f.args) > 2 or u.shape != f.shape or c.size not in (1, u.size):
        return None
    value = build_inner_product(c, signed_u - t) if split_into_terms(c) else ZERO
    return Conjugate(value if f.is_convex() else -value, [signed_u >= 0, signed_u <= t])


def _build_simplex_equality(f: Expression, u: Expression, t: Expression) -> cp.Constraint:
    """Return the constraint that `u` sums to `t` along the axis of `f`."""
    return cp.sum(u, f.axis, f.keepdims) == t


def _sum_relative_entropy(u: Expression, t: Expression) -> Expression:
    """Return `sum u log(u / t)`."""
    return cp.sum(cp.rel_entr(u, convert_to_shape(t, u.shape)))


def _build_entropy_conjugate(u: Expression, t: Expression, c: Expression = ONE) -> Conjugate | None:
    """Return `sum c t exp(u / t)`, the form of each entropy atom's conjugate.

    If `t` may be zero, an exponential cone replaces the division.
    """
    if c.size not in (1, u.size) or not c.is_nonneg():
        return None
    if _is_positive_constant(t):
        return Conjugate(build_inner_product(multiply_elementwise(c, t), cp.exp(u / t)))
    epigraph_variable = cp.Variable(u.shape)
    value = build_inner_product(c, epigraph_variable)
    cone = cp.ExpCone(u, convert_to_shape(t, u.shape), epigraph_variable)
    return Conjugate(value, [cone], auxiliary_variables=[epigraph_variable])


def _build_kl_div_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    """Return `sum c t (exp(u / t) - 1)`, for `kl_div(a, c)`."""
    c = f.args[1]
    conjugate = _build_entropy_conjugate(u, t, c) if u.shape == f.shape else None
    if conjugate is None:
        return None
    offset = cp.sum(convert_to_shape(multiply_elementwise(c, t), u.shape))
    return conjugate._replace(value=conjugate.value - offset)


def _rewrite_quad_over_lin(f: Expression, a: Expression) -> Expression:
    """Return `f` as a squared norm or a sum of squares, divided by its second argument."""
    if f.size == 1 and a.size > 1:
        return cp.square(cp.pnorm(a, 2)) / f.args[1]
    squares = _build_squared_modulus(a)
    return (squares if f.size == 1 else cp.sum(squares, f.axis)) / f.args[1]


def _get_power_notation(f: Expression, a: Expression) -> Expression | Formula | None:
    """Return a square root for the exponent 1/2, a fraction for -1, and None for any other exponent."""
    notation_by_exponent = {0.5: Formula("sqrt({})", r"\sqrt{{{}}}"), -1: 1 / a}
    return notation_by_exponent.get(get_uniform_value(f.p) or 0)


def _build_power_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    """Return the conjugate of `a^p` for `p = 2`, or for `p = 1/2` or `p = -1` if `t` is a positive constant."""
    p = get_uniform_value(f.p)
    if p == 0.5 and _is_positive_constant(t):
        t_squared = t if get_uniform_value(t) == 1 else cp.square(t)
        return Conjugate(build_inner_product(t_squared, cp.inv_pos(-u)) / 4)
    if p == -1 and _is_positive_constant(t):
        return Conjugate(-2 * cp.sum(cp.sqrt(-multiply_elementwise(t, u))))
    return _build_squares_conjugate(u, t) if p == 2 else None


def _build_power_gradient(f: Expression, a: Expression) -> Expression | None:
    p = get_uniform_value(f.p)
    if p == 2:
        return 2 * a
    # For p >= 1 the domain may end at zero with a finite slope, where the subgradient is not unique.
    return p * cp.power(a, p - 1, approx=False) if p is not None and p < 1 else None


def _build_log_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate:
    """Return `sum t log(t / -u) - t`."""
    weights = convert_to_shape(t, u.shape)
    log_term = -cp.sum(cp.log(-u)) if get_uniform_value(t) == 1 else _sum_relative_entropy(weights, -u)
    return Conjugate(log_term - cp.sum(weights))


def _build_log1p_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate:
    return Conjugate(_build_log_conjugate(f, u, t).value - cp.sum(u))


def _build_log_det_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    is_supported = u.ndim == 2 and u.is_symmetric() and _is_positive_constant(t)
    return Conjugate(-multiply_elementwise(t, cp.log_det(-u / t) + u.shape[0])) if is_supported else None


def _build_lambda_max_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    is_supported = u.ndim == 2 and u.is_symmetric()
    return Conjugate(ZERO, [cp.PSD(u), cp.trace(u) == t]) if is_supported else None


def _build_sum_largest_conjugate(f: Expression, u: Expression, t: Expression) -> Conjugate | None:
    is_supported = f.size == 1 and np.isscalar(f.k) and f.k <= u.size
    return Conjugate(ZERO, [u >= 0, u <= t, cp.sum(u) == f.k * t]) if is_supported else None


ATOM_RULES: dict[type, AtomRule] = {
    cp.quad_over_lin: AtomRule(
        get_notation=_rewrite_quad_over_lin,
        build_gradient=lambda f, a: 2 * a / f.args[1],
        build_conjugate=lambda f, u, t: _build_squares_conjugate(u, broadcast_along_axis(t, f) / f.args[1]),
    ),
    nodes.Power: AtomRule(
        get_notation=_get_power_notation,
        build_gradient=_build_power_gradient,
        build_conjugate=_build_power_conjugate,
    ),
    nodes.QuadForm: AtomRule(
        get_notation=lambda f, a: take_conjugate_transpose(a) @ (f.args[1] @ a) if a.ndim else None,
        build_gradient=lambda f, a: 2 * (f.args[1] @ a),
        build_conjugate=_build_quad_form_conjugate,
    ),
    nodes.Huber: AtomRule(build_conjugate=_build_huber_conjugate),
    cp.abs: _build_norm_rule(lambda f: Formula("|{}|", r"\left|{}\right|"), lambda f, u: cp.abs(u)),
    cp.norm1: _build_norm_rule(lambda f: _build_norm_template("1"), lambda f, u: cp.norm_inf(u, f.axis, f.keepdims)),
    cp.norm_inf: _build_norm_rule(
        lambda f: _build_norm_template("inf", r"\infty"), lambda f, u: cp.norm1(u, f.axis, f.keepdims)
    ),
    nodes.Pnorm: _build_norm_rule(_build_p_norm_template, _build_dual_p_norm),
    cp.normNuc: _build_norm_rule(lambda f: _build_norm_template("*"), lambda f, u: cp.sigma_max(u)),
    cp.sigma_max: _build_norm_rule(lambda f: _build_norm_template("2"), lambda f, u: cp.normNuc(u)),
    cp.maximum: AtomRule(build_conjugate=_build_hinge_conjugate),
    cp.minimum: AtomRule(build_conjugate=_build_hinge_conjugate),
    cp.max: AtomRule(build_conjugate=lambda f, u, t: Conjugate(ZERO, [u >= 0, _build_simplex_equality(f, u, t)])),
    cp.min: AtomRule(build_conjugate=lambda f, u, t: Conjugate(ZERO, [u <= 0, _build_simplex_equality(f, -u, t)])),
    cp.sum_largest: AtomRule(build_conjugate=_build_sum_largest_conjugate),
    cp.lambda_max: AtomRule(build_conjugate=_build_lambda_max_conjugate),
    cp.log_det: AtomRule(build_conjugate=_build_log_det_conjugate),
    cp.exp: AtomRule(
        build_gradient=lambda f, a: f,
        build_conjugate=lambda f, u, t: Conjugate(_sum_relative_entropy(u, t) - cp.sum(u)),
    ),
    cp.log: AtomRule(build_gradient=lambda f, a: 1 / a, build_conjugate=_build_log_conjugate),
    cp.log1p: AtomRule(
        get_notation=lambda f, a: cp.log(1 + a),
        build_gradient=lambda f, a: 1 / (1 + a),
        build_conjugate=_build_log1p_conjugate,
    ),
    cp.entr: AtomRule(
        get_notation=lambda f, a: -cp.multiply(a, cp.log(a)),
        build_gradient=lambda f, a: -cp.log(a) - 1,
        build_conjugate=lambda f, u, t: _build_entropy_conjugate(u - t, t),
    ),
    cp.rel_entr: AtomRule(
        get_notation=lambda f, a: cp.multiply(a, cp.log(a / f.args[1])),
        build_gradient=lambda f, a: cp.log(a / f.args[1]) + 1,
        build_conjugate=lambda f, u, t: _build_entropy_conjugate(u - t, t, f.args[1]) if u.shape == f.shape else None,
    ),
    cp.kl_div: AtomRule(
        get_notation=lambda f, a: cp.rel_entr(*f.args) - a + f.args[1],
        build_gradient=lambda f, a: cp.log(a / f.args[1]),
        build_conjugate=_build_kl_div_conjugate,
    ),
    cp.log_sum_exp: AtomRule(
        get_notation=lambda f, a: cp.log(cp.sum(cp.exp(a), f.axis)),
        build_gradient=lambda f, a: cp.exp(a) / broadcast_along_axis(cp.sum(cp.exp(a), f.axis), f),
        build_conjugate=lambda f, u, t: Conjugate(
            _sum_relative_entropy(u, broadcast_along_axis(t, f)), [_build_simplex_equality(f, u, t)]
        ),
    ),
    cp.logistic: AtomRule(
        get_notation=lambda f, a: cp.log(1 + cp.exp(a)),
        build_gradient=lambda f, a: 1 / (1 + cp.exp(-a)),
        build_conjugate=lambda f, u, t: Conjugate(_sum_relative_entropy(u, t) + _sum_relative_entropy(t - u, t)),
    ),
}
