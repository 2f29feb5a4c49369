"""Tests of the printed formulas, and of the dual function and the Lagrange dual against the solved primal."""

import re
from textwrap import dedent

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MODELS, A, S, b, c, maximize, minimize, signs

import cvxcases
from cvxcases import duals, lagrangian
from cvxcases.duality.symbolic.conjugates import ATOM_RULES, get_atom_rule
from cvxcases.duality.symbolic.printer import format_expression

pytestmark = pytest.mark.filterwarnings("ignore:.*(sparse CVXPY|SCIPY|backend|not DPP|approximat)")
X, y = cp.Constant(A, "X"), cp.Constant(signs, "y")
data, target = cp.Constant(A, "A"), cp.Constant(b, "y")
x, s = cp.Variable(4, name="x"), cp.Variable(name="x")


def assert_prints_as(printable, expected):
    assert str(printable) == dedent(expected).strip()


def assert_dual_matches_primal(problem):
    """Solve `problem`, and check that its dual and its dual function reproduce the optimal value and multipliers."""
    optimal_value = problem.solve(solver="CLARABEL")
    L = lagrangian(problem)
    multipliers = duals(problem)
    dual = L.dual()
    assert "Stationarity" in str(L)
    assert "np.float64" not in str(dual)
    assert dual.solve(solver="CLARABEL") == pytest.approx(optimal_value, rel=1e-6, abs=1e-7)
    assert L.dual_function(multipliers) == pytest.approx(optimal_value, rel=1e-5, abs=1e-6)
    for index, constraint in enumerate(problem.constraints):
        label = constraint.label or f"constraints[{index}]"
        multiplier = multipliers[constraint]
        if isinstance(multiplier, list):  # a cone has one multiplier for each argument
            expected_by_name = {f"{label}[{k}]": value for k, value in enumerate(multiplier)}
        else:
            expected_by_name = {label: multiplier}
        for name, expected in expected_by_name.items():
            assert dual.var_dict[name].shape == np.shape(expected)
            assert dual.var_dict[name].value == pytest.approx(expected, abs=1e-3)


def build_soft_margin_svm(C):
    w, offset, xi = cp.Variable(4, name="w"), cp.Variable(name="b"), cp.Variable(7, name="xi")
    margin = cp.multiply(y, X @ w + offset) >= 1 - xi
    return minimize(cp.sum_squares(w) / 2 + C * cp.sum(xi), margin.set_label("alpha"), (xi >= 0).set_label("beta"))


def test_soft_margin_svm_prints_kkt_conditions_and_dual():
    L = lagrangian(build_soft_margin_svm(cp.Parameter(nonneg=True, name="C")))  # printing needs no value of C
    assert_prints_as(
        L,
        """
        Lagrangian
          L = |w|_2^2 / 2 + C sum(xi) + alpha'(1 - xi - y * (X w + b)) - beta'xi
        Stationarity
          w:  w - X'(y * alpha) = 0
          xi: C - alpha - beta = 0
          b:  -y'alpha = 0
        Primal feasibility
          alpha: 1 - xi <= y * (X w + b)
          beta:  xi >= 0
        Dual feasibility
          alpha >= 0
          beta >= 0
        Complementary slackness
          alpha * (1 - xi - y * (X w + b)) = 0
          beta * xi = 0
        """,
    )
    assert_prints_as(
        L.dual(),
        """
        maximize   sum(alpha) - |X'(y * alpha)|_2^2 / 2
        subject to 0 <= alpha <= C
                   y'alpha = 0
        with       beta = C - alpha
        """,
    )
    assert (
        r"\frac{1}{2} \left\|X^\top\, \left(y \circ \alpha\right)\mathstrut\right\|_{2}^{2}" in L.dual()._repr_latex_()
    )


@pytest.mark.parametrize("is_semidefinite", [False, True])
def test_slack_definition_is_printed_separately_and_remains_in_dual(is_semidefinite):
    Z = cp.Variable((3, 3), symmetric=True, name="Z")
    if is_semidefinite:
        problem = minimize(cp.trace(S @ Z), cp.trace(Z) == 1, (Z >> 0).set_label("slack"))
    else:
        problem = minimize(3 * s, 2 * s >= 1, (s >= 0).set_label("slack"))
    dual = lagrangian(problem).dual()
    constraints, definitions = str(dual).split("\nwith ")
    assert "slack" not in constraints
    assert definitions.split()[:2] == ["slack", "="]
    assert "with" in dual._repr_latex_()
    assert_dual_matches_primal(problem)


def test_norms_give_dual_norm_constraints():
    L = lagrangian(minimize(cp.norm1(data @ x - target) + cp.Parameter(nonneg=True, name="mu") * cp.norm(x)))
    assert "A'u + mu v = 0\n  where u in subdiff |.|_1 at A x - y\n  where v in subdiff |x|_2" in str(L)
    assert_prints_as(L.dual(), "maximize   -y'u\nsubject to |u|_inf <= 1\n           |A'u|_2 <= mu")


def test_linear_and_quadratic_programs_have_standard_duals():
    cost, P, z = cp.Constant(c, "c"), cp.Constant(A.T @ A, "P"), cp.Variable(4, nonneg=True)
    assert_prints_as(
        lagrangian(minimize(cost @ z, data @ z == target)).dual(), "maximize   -y'nu\nsubject to c + A'nu >= 0"
    )
    quadratic = lagrangian(minimize(cp.quad_form(x, P) / 2 + cost @ x, data @ x <= target))
    assert "-y'lambda - (c + A'lambda)'P^(-1) (c + A'lambda) / 2\n" in str(quadratic.dual())


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (1 - (x - 2 * x[0]), "1 - x + 2 x[0]"),
        (A @ x - b, "[7x4] x - [7-vector]"),
        ((data @ x) @ (s * target), "x (A x)'y"),
        (data @ cp.promote(s, (4,)), "x A 1"),
        (cp.sum(x + s), "sum(x + x)"),
        (cp.norm(s * np.ones(4)), "|x 1|_2"),
        (-(s**2) + (1 - s) ** 2 + (-s) ** 3, "(1 - x)^2 - x^2 + (-x)^3"),
        (cp.exp(-s) / (3 * s), "exp(-x) / (3 x)"),
        (cp.mean(data @ x), "sum(A x) / 7"),
        (x[:2] @ np.array([[1, 2.5], [0, 1e-7]]), "[1, 2.5; 0, 1e-07]'x[:2]"),
    ],
)
def test_format_expression_uses_mathematical_notation(expression, expected):
    assert format_expression(expression).text == expected


def test_complex_sum_squares_along_axis_prints_squared_modulus():
    Z = cp.Variable((2, 3), complex=True, name="Z")
    assert "sum(|Z|^2 1)" in str(lagrangian(minimize(cp.sum(cp.sum_squares(Z, axis=1)))))


def test_markup_in_labels_is_escaped():
    label = "<b>50%_of $x$ \\input{y} & ^~#\n"
    L = lagrangian(minimize(s**2, (s >= 1).set_label(label)))
    assert '"<b>50%_of $x$ \\input{y} & ^~#\\n" >= 0' in str(L)
    assert label in L.dual().var_dict
    for latex in (L._repr_latex_(), L.dual()._repr_latex_()):
        assert not re.search(r"<b>|\\input|(?<!\\)[$%#]", latex[2:-2])


def test_generated_symbols_do_not_collide_with_user_names():
    u = cp.Variable(name="u")
    L = lagrangian(minimize(cp.abs(u - 1), (u >= 0).set_label("u"), *((u <= k).set_label("a") for k in (2, 3))))
    assert "u:    v - lambda_0 + a + lambda_2 = 0" in str(L)


def test_output_of_large_model_is_truncated():
    z, nested = cp.Variable(300), s
    for _ in range(50):
        nested = 0.9 * cp.abs(nested)
    L = lagrangian(minimize(nested, *(z[i] >= i for i in range(300))))
    assert len(str(L).splitlines()) < 150
    assert "..." in str(L)
    assert "(and more)" in str(L)


@pytest.mark.parametrize("name", MODELS)
def test_dual_of_catalog_model_matches_primal(name):
    assert_dual_matches_primal(MODELS[name]())


def build_symmetric_matrix(z):
    return cp.diag(z[:3]) + S


def sum_axis_reductions(z):
    Z = cp.reshape(z, (2, 2), "C")
    return cp.log_sum_exp(Z, 0) + cp.norm(Z, 2, 1) + cp.sum_squares(Z, 0)


# Expression builders that cover every atom in `ATOM_RULES`, and some atoms that fall back to the conic dual.
ATOMS = {
    **{f.__name__: f for f in (cp.square, cp.sum_squares, cp.abs, cp.pos, cp.neg, cp.huber, cp.norm1, cp.norm_inf)},
    **{f.__name__: f for f in (cp.entr, cp.log, cp.log1p, cp.exp, cp.log_sum_exp, cp.logistic, cp.sqrt, cp.inv_pos)},
    "max and min": lambda z: cp.max(z) - cp.min(z) + cp.sum_largest(z, 2) + cp.maximum(c, z) - cp.minimum(z, 0.7),
    "divergences": lambda z: cp.rel_entr(z, np.abs(c)) + cp.kl_div(z, 2),
    "p-norms": lambda z: cp.norm(z) + cp.pnorm(z, 3),
    "quadratic forms": lambda z: cp.quad_form(z, A.T @ A) + cp.quad_form(z, np.ones((4, 4))) - cp.quad_form(z[:3], -S),
    "matrices": lambda z: cp.normNuc(cp.outer(z, c) + A[:4]) + cp.sigma_max(cp.diag(z) + A[:4]),
    "spectra": lambda z: cp.lambda_max(build_symmetric_matrix(z)) - cp.log_det(build_symmetric_matrix(z)),
    "axes": sum_axis_reductions,
    "nested": lambda z: cp.square(cp.pos(z)) + cp.exp(cp.norm1(z) / 9),
    "conic": lambda z: z**3 + cp.xexp(cp.pos(z)) + cp.cummax(z),
}


@pytest.mark.parametrize("weight_type", ["constant", "parameter", "multiplier"])
@pytest.mark.parametrize("name", ATOMS)
def test_dual_of_weighted_atom_matches_primal(name, weight_type):
    term = ATOMS[name](2 * x + [0.5, 0.7, 0.9, 1.2])
    if not term.is_convex():
        term = -term
    distance = cp.sum_squares(x - c)
    if weight_type == "constant":
        weights = np.linspace(0.5, 1, term.size).reshape(term.shape)
        problem = minimize(distance + cp.sum(cp.multiply(weights, term)))
    elif weight_type == "parameter":
        problem = maximize(-distance - cp.Parameter(nonneg=True, value=0.6) * cp.sum(term))
    else:
        x.value = np.zeros(4)
        problem = minimize(distance, cp.sum(term) <= np.sum(term.value) + 0.05)
    assert_dual_matches_primal(problem)


def test_every_atom_rule_is_covered_and_has_correct_gradient_and_notation():
    x.value = np.array([0.3, 0.6, 0.9, 1.4])
    covered_rules = set()
    stack = [build_expression(x) for build_expression in ATOMS.values()]
    while stack:
        atom = stack.pop()
        stack += atom.args
        rule = get_atom_rule(atom)
        covered_rules.add(rule)
        if not atom.args:
            continue
        gradient = rule.build_gradient(atom, x) if atom.args[0] is x else None
        if gradient is not None:
            assert gradient.value == pytest.approx(cp.sum(atom).grad[x].toarray().ravel()), atom
        notation = rule.get_notation(atom, atom.args[0])
        if isinstance(notation, cp.Expression):
            assert notation.value == pytest.approx(atom.value), atom
    assert covered_rules >= set(ATOM_RULES.values())


@pytest.mark.parametrize("builder", ["svm_primal", "svm_dual", "robust_classifier", "robust_classifier_dual"])
def test_builder_problems_print_named_constants(builder):
    problem = getattr(cvxcases, builder)(A, signs)
    L = lagrangian(problem)
    assert "X'(y * " in str(L)
    assert "[" not in str(L)
    assert L.dual().solve(solver="CLARABEL") == pytest.approx(problem.solve(), abs=1e-6)


def test_dual_supports_constraint_without_multiplier_and_infinite_bounds():
    z = cp.Variable(4)
    problem = minimize(cp.sum(z) + cp.sum_squares(x - 2), cp.RelEntrConeQuad(x, np.ones(4), z, 3, 3))
    assert lagrangian(problem).dual().solve(solver="CLARABEL") == pytest.approx(problem.solve(solver="CLARABEL"))
    assert lagrangian(maximize(cp.sum(x), x <= [1, 1e20, np.inf, 1], x <= 3)).dual().solve() == pytest.approx(8)


def test_dual_uses_current_parameter_values():
    weight, shift = cp.Parameter(nonneg=True, value=1.0), cp.Parameter(7, value=b)
    z = cp.Variable(4, bounds=[-weight, 9])
    problem = minimize(cp.lambda_sum_largest(cp.diag(A @ z - shift), 2) + weight * cp.sum_squares(z))
    dual = lagrangian(problem).dual()
    for weight_value, shift_value in ((2.0, -b), (0.0, 2 * b)):
        weight.value, shift.value = weight_value, shift_value
        assert dual.solve(solver="CLARABEL") == pytest.approx(problem.solve(solver="CLARABEL"), abs=1e-6)


def test_solve_raises_after_frozen_parameter_changes():
    weights = cp.Parameter(2, value=[1.0, 2.0])
    dual = lagrangian(minimize(cp.dotsort(x, weights), x >= 1)).dual()
    assert dual.solve(solver="CLARABEL") == pytest.approx(3)
    weights.value = [2.0, 2.0]
    with pytest.raises(ValueError, match="call dual"):
        dual.solve()


@pytest.mark.parametrize("tool", ["solve", "certify", "compare", "duals", "shadow_prices", "dualize"])
def test_every_tool_rejects_stale_dual(tool):
    weights = cp.Parameter(2, value=[1.0, 2.0])
    dual = lagrangian(minimize(cp.dotsort(x, weights), x >= 1)).dual()
    assert cvxcases.solve(dual).ok
    weights.value = [2.0, 2.0]
    with pytest.raises(ValueError, match="call dual"):
        getattr(cvxcases, tool)(dual)


@pytest.mark.parametrize("multiplier", [-1, 0, 1, 2, 7.5])
def test_dual_function_matches_closed_form(multiplier):
    lower_bound = (s >= 1).set_label("lower")
    expected = multiplier - multiplier**2 / 4
    assert lagrangian(minimize(s**2, lower_bound)).dual_function({"lower": multiplier}) == pytest.approx(expected)
    assert lagrangian(maximize(-(s**2), lower_bound)).dual_function({lower_bound: multiplier}) == pytest.approx(
        -expected
    )


def test_dual_function_equals_minimum_of_lagrangian():
    L = lagrangian(minimize(cp.norm(A @ x - b), (cp.norm1(x) <= 0.3).set_label("ball")))
    for multiplier in (0.0, 0.2, 5.0):
        minimum = minimize(cp.norm(A @ x - b) + multiplier * (cp.norm1(x) - 0.3)).solve(solver="CLARABEL")
        assert L.dual_function({"ball": multiplier}) == pytest.approx(minimum, rel=1e-6)
    assert L.dual_function({"ball": -1}) == -np.inf


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (minimize((s - 2) ** 2, s**2 <= 1), {0: 0, 1: 1, 3: 0, -2: -np.inf}),
        (minimize(s, s**2 <= 1), {0: -np.inf, 0.5: -1, -1: -np.inf}),
        (minimize(0, s**2 <= 1), {0: 0, 1: -1}),
        (minimize(-cp.sqrt(s), s <= 1), {0: -np.inf, 0.5: -1, -1: -np.inf}),
        (minimize(cp.inv_pos(s), s <= 1), {0: 0, 1: 1, -1: -np.inf}),
        (minimize(-cp.log(s), s <= 1), {0: -np.inf, 1: 0, -1: -np.inf}),
        (minimize(s**2, cp.exp(s) <= 2), {0: 0, -1: -np.inf}),
        (maximize(s, cp.entr(s) >= 0), {0: np.inf, 1: 1}),
    ],
)
def test_dual_function_is_correct_at_domain_boundary(problem, expected):
    actual = {multiplier: lagrangian(problem).dual_function({"constraints[0]": multiplier}) for multiplier in expected}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_dual_function_is_infinite_outside_its_domain():
    L = lagrangian(build_soft_margin_svm(1.0))
    balanced_alpha = np.where(signs > 0, 1 / sum(signs > 0), 1 / sum(signs < 0))
    assert np.isfinite(L.dual_function({"alpha": balanced_alpha, "beta": 1 - balanced_alpha}))
    assert L.dual_function({"alpha": balanced_alpha, "beta": 1.001 - balanced_alpha}) == -np.inf
    assert lagrangian(maximize(s, s <= 1)).dual_function({"constraints[0]": 0.5}) == np.inf
    assert lagrangian(minimize(s)).dual_function({}) == -np.inf
    assert lagrangian(minimize(s)).dual().solve() == -np.inf


def test_nearly_feasible_multipliers_give_valid_bound():
    L = lagrangian(minimize(s, (s >= 1).set_label("low"), (s <= 1e5).set_label("high")))
    assert 1 - 1e-5 < L.dual_function({"low": 1 + 3e-7, "high": 0}) < 1 + 1e-6


@pytest.mark.parametrize(
    ("multipliers", "message"),
    [
        ({}, "'lower'.* is missing"),
        ({"lower": 1, "lowr": 1}, "key 'lowr'"),
        ({"lower": [1, 2]}, r"shape \(4,\)"),
        ({"lower": np.nan}, "finite real numbers"),
        ({"lower": "1"}, "finite real numbers"),
    ],
)
def test_dual_function_rejects_invalid_multipliers(multipliers, message):
    with pytest.raises(ValueError, match=message):
        lagrangian(minimize(cp.sum(x), (x >= 1).set_label("lower"))).dual_function(multipliers)


def test_problem_is_not_modified():
    problem = build_soft_margin_svm(1.0)
    lagrangian(problem).dual().solve()
    assert problem.status is None
    assert all(variable.value is None for variable in problem.variables())


def test_nonconvex_problem_is_rejected():
    with pytest.raises(ValueError, match="not convex"):
        lagrangian(maximize(s**2))
