"""A model that CVXPY would compile inexactly is solved as written, or rejected with an error that names the cause."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import IS_CVXPY_1_9, MAY_BE_UNCERTIFIED, NEEDS_CVXPY_1_10, certify_claim, maximize, minimize
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.transforms.partial_optimize import partial_optimize
from pytest import approx
from scipy.linalg import hilbert, logm
from scipy.stats import norm

from cvxcases import solve
from cvxcases.canonicalization.canonical_problem import canonicalize_problem
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.canonicalization.problems import UnverifiableError
from cvxcases.canonicalization.quadratic_forms import (
    SlightlyIndefiniteError,
    find_nearest_semidefinite,
    require_semidefinite,
)
from cvxcases.solving.auxiliary_programs import build_evaluation

ILL_CONDITIONED_MATRIX = np.diag([1, 1e-12])


def assert_optimum(problem, optimum):
    certificate = solve(problem)
    assert certificate.ok, certificate.reason
    assert problem.value == approx(optimum, rel=1e-6)


class CustomAtom(NegExpression):
    def numeric(self, values):
        return -2 * values[0]


class CustomConstraint(cp.NonNeg):
    pass


# Each function builds a problem that contains the convex scalar `f` in a different context.
CONTEXTS = {
    "objective": lambda f: minimize(f),
    "constraint": lambda f: minimize(0, 2 * f + 1 <= 9),
    "indicator": lambda f: minimize(cp.transforms.indicator([f <= 9])),
    "perspective": lambda f: minimize(cp.perspective(f, cp.Variable(nonneg=True))),
    "support": lambda f: minimize(cp.suppfunc(y := cp.Variable(), [f <= -y])(cp.Variable())),
    "partial": lambda f: minimize(partial_optimize(minimize(f + cp.abs(y := cp.Variable())), [y])),
}
UNSUPPORTED_EXPRESSIONS = {
    "log_normcdf": lambda: -cp.sum(cp.log_normcdf(cp.Variable((2, 3)))),
    "loggamma": lambda: cp.sum(cp.loggamma(2 * cp.Variable(3) + 1)),
    "quantum_rel_entr": lambda: cp.quantum_rel_entr(cp.Variable((2, 2), symmetric=True), np.eye(2)),
    "CustomAtom": lambda: CustomAtom(cp.Variable()),
    "CustomConstraint": lambda: cp.transforms.indicator([CustomConstraint(cp.Variable())]),
    "matrix_frac": lambda: cp.matrix_frac(cp.Variable(11), hilbert(11)),
}


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("name", UNSUPPORTED_EXPRESSIONS)
def test_error_names_unsupported_atom_or_constraint(name, context):
    if IS_CVXPY_1_9 and (name, context) == ("CustomConstraint", "partial"):
        pytest.skip("CVXPY 1.9 cannot build this model")
    with pytest.raises(UnverifiableError, match=name):
        solve(CONTEXTS[context](UNSUPPORTED_EXPRESSIONS[name]()))


def test_certify_returns_failure_for_unsupported_atom():
    x = cp.Variable()
    certificate = certify_claim("infeasible", minimize(x, cp.log_normcdf(x) >= np.log(1 - 1e-6)))
    assert not certificate.ok
    assert "log_normcdf" in certificate.reason


@pytest.mark.parametrize(
    ("build_problem", "message"),
    [
        (lambda: minimize(cp.norm1(cp.Variable((2, 2), complex=True, symmetric=True))), "symmetric=True"),
        pytest.param(lambda: minimize(0, cp.power(cp.Variable(), 1.0004) == 2), "approx=False", marks=NEEDS_CVXPY_1_10),
    ],
)
def test_unsupported_arguments_are_rejected(build_problem, message):
    with pytest.raises(UnverifiableError, match=message):
        solve(build_problem())


@MAY_BE_UNCERTIFIED
def test_alternatives_in_error_messages_are_solved():
    x = cp.Variable()
    solve(minimize(x, x >= norm.ppf(1 - 1e-6)))
    assert norm.logcdf(x.value) == approx(np.log(1 - 1e-6), rel=1e-4)
    X, Y = cp.Variable((2, 2), symmetric=True), np.array([[2.0, 1], [1, 3]])
    assert_optimum(minimize(-cp.von_neumann_entr(X) - cp.real(cp.trace(X @ logm(Y))), cp.trace(X) == 1), -np.log(5))
    w = cp.Variable(11)
    certificate = solve(minimize(cp.matrix_frac(w, cp.Constant(hilbert(11))), w[0] == 1))
    assert certificate.lower <= 1 <= certificate.upper


def test_ordinary_matrices_are_not_rejected_as_computed_inverses():
    rng, x = np.random.default_rng(0), cp.Variable(11)
    samples, grid = rng.standard_normal((5, 11)), np.linspace(0, 1, 11)
    kernel = np.exp(-(np.subtract.outer(grid, grid) ** 2)) + 1e-12 * np.eye(11)
    units = np.geomspace(1e-6, 1e6, 11)
    scaled = (np.eye(11) + 0.3) * np.outer(units, units)
    for P in (100 * samples.T @ samples, kernel, scaled, 1e9 * np.ones((11, 11)), cp.psd_wrap(1e12 * kernel)):
        assert canonicalize_problem(minimize(cp.QuadForm(x, P))).program.P.nnz
    assert_optimum(minimize(cp.matrix_frac(x[:5], hilbert(5)), cp.sum(x[:5]) == 1), 1 / hilbert(5).sum())


def test_complex_sum_squares_along_axis_is_solved():
    Z = cp.Variable((4, 3), complex=True)
    assert_optimum(minimize(1 + 0 * cp.real(Z[0, 0]), cp.sum_squares(Z, axis=1) <= 7, Z == 1 + 1j), 1)


def test_lambda_sum_largest_accepts_k_above_matrix_order():
    X = cp.Variable((2, 2), symmetric=True)
    assert_optimum(minimize(cp.lambda_sum_largest(X, 3), X >> np.diag([1, 2])), 3)


def test_index_expressions_with_equal_keys_are_not_merged():
    x = cp.Variable(2)
    assert_optimum(minimize(cp.sum(x), x[[True, True]] == [1, 2], x[[1, 1]] == 2), 3)
    key, constraints = np.zeros(1, int), []
    for key[0] in (0, 1):
        constraints.append(x[key] == 1 + key[0])
    assert_optimum(minimize(cp.sum(x), *constraints), 3)
    assert Evaluation({x: np.array([1.0, 2.0])})(constraints[0].expr) == 0


def test_propagated_bounds_are_not_compiled():
    """For solvers that accept variable bounds, CVXPY derives an incorrect bound for `pos` from `0 * inf`."""
    X, y = np.array([[2, 1], [-1, -1], [1, -2], [-2, 1], [1, 1]]), np.array([1, -1, 1, -1, -1])
    w, v = cp.Variable(2), cp.Variable()
    problem = minimize(1 + cp.mean(cp.pos(1 - cp.multiply(y, X @ w + v))))
    problem.solve(solver="HIGHS")
    assert_optimum(problem, 1)


@pytest.mark.parametrize(
    "build_problem",
    [
        lambda x: minimize(cp.transforms.indicator([cp.quad_form(x, ILL_CONDITIONED_MATRIX) <= 1e12]) - x[1]),
        lambda x: minimize(
            cp.perspective(cp.quad_form(x, ILL_CONDITIONED_MATRIX), s := cp.Variable(nonneg=True)) - 2 * x[1], s == 1
        ),
        lambda x: minimize(cp.sum(cp.cumsum(cp.hstack([0, cp.quad_form(x, ILL_CONDITIONED_MATRIX)]))) - 2 * x[1]),
    ],
)
def test_small_eigenvalue_is_kept_wherever_quad_form_is_factored(build_problem):
    certificate = solve(build_problem(cp.Variable(2)))
    assert certificate.lower <= -1e12 * (1 - 1e-12)
    assert certificate.upper >= -1e12 * (1 + 1e-12)
    assert certificate.claim != "unbounded"


def test_exponent_near_zero_or_one_is_not_rounded():
    x = cp.Variable()
    assert_optimum(maximize(x, cp.power(x, 1.0004) <= 100), 100 ** (1 / 1.0004))
    assert_optimum(maximize(cp.power(x, 0.0003), x <= 100), 100**0.0003)


@pytest.mark.parametrize(
    ("p", "is_rational", "optimum"), [(6, True, 2), (6, False, 1), (4, True, 1), (3, False, 2), (4 / 3, True, 2)]
)
def test_power_has_its_documented_domain(p, is_rational, optimum):
    x = cp.Variable()
    assert_optimum(minimize(x + 2, cp.power(x, p, approx=is_rational) <= 1), optimum)


def test_perspective_of_a_power_cone_is_solved():
    x, s = cp.Variable(), cp.Variable(nonneg=True)
    assert_optimum(minimize(cp.perspective(cp.power(x, 1.6667), s), s == 2, x >= 3), 2 * 1.5**1.6667)


def test_batch_of_hermitian_matrices_is_solved():
    real_part, imaginary_part = np.random.default_rng(0).standard_normal((2, 2, 3, 3))
    H = real_part + 1j * imaginary_part
    H += H.conj().mT
    X = cp.Variable((2, 3, 3), complex=True)
    assert_optimum(minimize(cp.sum(cp.lambda_max(X)), X == H), np.linalg.eigvalsh(H)[:, -1].sum())
    assert_optimum(minimize(cp.real(cp.sum(cp.trace(X))), cp.PSD(X - H)), np.trace(H.sum(axis=0)).real)


def test_perspective_does_not_scale_bounds():
    x, s = cp.Variable(bounds=[1, 2]), cp.Variable(nonneg=True)
    assert_optimum(minimize(cp.perspective(x + 1, s), s == 3), 4)


def test_perspective_with_several_cones_is_solved():
    x, s = cp.Variable(2), cp.Variable(nonneg=True)
    assert_optimum(minimize(cp.perspective([1, 3] @ cp.square(x), s) + s, x >= 1), 4)


def test_evaluation_stores_no_values_or_multipliers():
    x, y = cp.Variable(2), cp.Variable(2)
    ball = cp.norm(x) <= 1
    support = cp.suppfunc(x, [ball])(y)
    assert build_evaluation(canonicalize_problem(minimize(support)), {y: np.array([3.0, 4.0])})(support) == approx(5)
    assert x.value is None
    assert ball.dual_value is None


def generate_float32_covariance(is_complex=False):
    """Return the covariance of fewer samples than variables, which has negative eigenvalues from rounding errors."""
    real, imaginary = np.random.default_rng(0).standard_normal((2, 4, 8)).astype(np.float32) / 100
    samples = real + 1j * imaginary if is_complex else real
    P = (samples.conj().T @ samples).astype(complex if is_complex else float)
    P = (P + P.conj().T) / 2
    assert np.linalg.eigvalsh(P)[0] < -1e-12
    return P


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("is_in_objective", [True, False])
@pytest.mark.parametrize("kind", ["dense", "sparse", "complex", "parameter", "large"])
def test_rounded_matrix_becomes_the_nearest_semidefinite_one(kind, is_in_objective, sign):
    P = generate_float32_covariance(kind == "complex") * (1e6 if kind == "large" else 1)
    matrix_builders = {"sparse": sp.csc_array, "parameter": lambda P: cp.Parameter(P.shape, value=P)}
    wrap = cp.psd_wrap if sign > 0 else cp.atoms.affine.wraps.nsd_wrap
    x = cp.Variable(8, complex=kind == "complex")
    matrix = matrix_builders.get(kind, cp.Constant)(sign * P)
    form = sign * cp.quad_form(x, wrap(matrix))
    objective, constraints = (form, []) if is_in_objective else (cp.Constant(0), [form <= 0])
    model = canonicalize_problem(minimize(objective, *constraints))
    assert 0 < model.backward_error < 1e-6
    assert model.nonaffine_parameter_ids == {id(parameter) for parameter in form.parameters()}
    require_semidefinite(model.program.P)
    eigenvalues, eigenvectors = np.linalg.eigh(P)
    form_values = np.array([model.build_evaluation({x: vector})(form) for vector in eigenvectors.T])
    assert form_values.min() > -1e-15 * eigenvalues[-1]
    assert form_values == approx(eigenvalues, abs=1e-6 * eigenvalues[-1])


def test_nearest_matrix_does_not_depend_on_units():
    P, units = generate_float32_covariance(), np.geomspace(1e-8, 1e8, 8)
    nearest, change = find_nearest_semidefinite(P)
    rescaled, rescaled_change = find_nearest_semidefinite(P * np.outer(units, units))
    assert rescaled / np.outer(units, units) == approx(nearest, abs=1e-17)
    assert rescaled_change == approx(change)


def test_only_slightly_indefinite_matrix_is_accepted():
    with pytest.raises(SlightlyIndefiniteError):
        require_semidefinite(sp.csr_array(generate_float32_covariance()))
    assert find_nearest_semidefinite(np.diag([1, -9e-11]))[1] == approx(9e-11)
    for P in ([[1, 0], [0, -1e-8]], [[1, 1.001], [1.001, 1]], [[1e-12, 0], [0, -1e-12]]):
        with pytest.raises(ValueError, match="not convex") as error_info:
            find_nearest_semidefinite(np.array(P))
        assert not isinstance(error_info.value, SlightlyIndefiniteError)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
@pytest.mark.parametrize("order", [9, 11, 12])
def test_inverse_of_ill_conditioned_array_is_rejected(order, scale):
    with pytest.raises(UnverifiableError, match="matrix_frac"):
        canonicalize_problem(minimize(cp.matrix_frac(cp.Variable(order), scale * hilbert(order))))


def test_semidefinite_matrix_is_not_clipped():
    form = cp.quad_form(cp.Variable(3), np.ones((3, 3)))
    assert canonicalize_problem(minimize(0, form <= 1)).backward_error == 0


def test_index_array_modified_to_be_out_of_range_has_no_effect():
    x, key = cp.Variable(2), np.array([1])
    problem = minimize(cp.sum(x), x >= 1, x[key] >= 2)
    key[0] = 7
    assert_optimum(problem, 3)
