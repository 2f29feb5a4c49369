"""Edge cases that common formulations of these problems omit or get wrong, each with a known optimal value."""

import itertools
import json
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx
from table import BALL, DRO, NORM, ROBUST, SVM, noisy, y

import cvxcases as cc

ILL_CONDITIONED_CASES = json.loads(Path(__file__).with_name("ill_conditioned.json").read_text())
BUILDERS = {"svm": SVM, "dro": DRO, "ball": BALL, "dual_norm": NORM, "robust": ROBUST}
# The DRO dual has no minimizer at rho = 0, so only the primal is built there.
ILL_CONDITIONED_PARAMS = [
    pytest.param(builder, case, id=f"{case['name']}/{i}")
    for case in ILL_CONDITIONED_CASES
    for i, builder in enumerate(BUILDERS[case["case"]][: 1 if case["inputs"].get("rho") == 0 else None])
]


def solve_and_certify(problem, **options):
    """Solve and return `problem`, and assert that the solution is optimal and certified."""
    problem.solve(**options)
    assert problem.status == "optimal"
    assert cc.certify(problem).ok
    return problem


@pytest.mark.parametrize(("builder", "case"), ILL_CONDITIONED_PARAMS)
def test_structured_method_solves_ill_conditioned_data(builder, case):
    problem = solve_and_certify(builder(**case["inputs"]))
    assert problem.value == approx(case["optimum"], rel=1e-6, abs=0)
    assert problem.solver_stats.solver_name == "CVXCASES"


def assert_certificate_is_sound(problem, case):
    """Assert that the bounds contain the known optimum, and that only an accurate value is certified."""
    certificate = cc.certify(problem)
    optimum = case["optimum"]
    scale = case.get("scale", abs(optimum) or 1)
    assert np.isfinite([certificate.lower, certificate.upper]).all()
    assert certificate.lower - 1e-12 * scale <= optimum
    assert optimum <= certificate.upper + 1e-12 * scale
    if certificate.ok:
        assert abs(certificate.primal_value - optimum) <= 1e-5 * scale


@pytest.mark.parametrize("solver", ["CLARABEL", "SCS"])
@pytest.mark.parametrize(("builder", "case"), ILL_CONDITIONED_PARAMS)
def test_certificate_is_sound_for_general_solvers_on_ill_conditioned_data(builder, case, solver):
    problem = builder(**case["inputs"])
    try:
        problem.solve(solver=solver)
    except cp.SolverError:
        pytest.skip(f"{solver} returned no solution to certify")
    if problem.status.startswith(("infeasible", "unbounded")):
        assert not cc.certify(problem).ok
    else:
        assert_certificate_is_sound(problem, case)


@pytest.mark.parametrize(("builder", "case"), ILL_CONDITIONED_PARAMS)
def test_certificate_is_sound_for_perturbed_solutions_on_ill_conditioned_data(builder, case):
    """The perturbation gives every case a suboptimal point to certify, independently of any solver's accuracy."""
    problem = solve_and_certify(builder(**case["inputs"]))
    rng = np.random.default_rng(0)
    dual_variables = [dual for constraint in problem.constraints for dual in constraint.dual_variables]
    for variable in problem.variables() + dual_variables:
        variable.save_value(variable.value * rng.uniform(1.01, 1.1, variable.shape))
    assert_certificate_is_sound(problem, case)


@pytest.mark.parametrize("solver", [None, "CLARABEL", "HIGHS"])
@pytest.mark.parametrize("builder", SVM)
def test_svm_intercept_is_the_midpoint_without_free_support_vectors(builder, solver):
    problem = solve_and_certify(builder([[-1], [1]], [-1, 1], 0.1), solver=solver)
    result = problem.result
    assert (problem.value, *result.alpha, *result.weights) == approx((0.18, 0.1, 0.1, 0.2))
    assert result.intercept == approx(0, abs=1e-6)


def test_linear_svm_dual_does_not_form_the_gram_matrix():
    problem = solve_and_certify(cc.svm_dual(noisy * [1, 1e3, 1e5, 1e7], y))
    assert problem.is_dcp()
    assert max(constant.size for constant in problem.constants()) < len(y) ** 2


@pytest.mark.parametrize("builder", DRO)
def test_dro_matches_reference_values(builder):
    problem = solve_and_certify(builder([0, 1, 2], 0.2))
    result = problem.result
    assert (problem.value, result.loss, result.temperature) == approx((1.503132, 1.503132, 1.189595), abs=1e-6)
    assert result.p == approx([0.115074, 0.266720, 0.618206], abs=1e-6)
    softmax = np.exp(np.arange(3) / result.temperature)
    assert result.p == approx(softmax / softmax.sum())


def test_dro_normalization_multiplier_matches_closed_form():
    problem = solve_and_certify(cc.dro_cross_entropy([0, 1, 2], 0.2))
    beta = cc.duals(problem)["divergence"]
    assert cc.duals(problem)["total"] == approx(beta * np.log(np.mean(np.exp(np.arange(3) / beta))) - beta)


@pytest.mark.parametrize("builder", DRO)
def test_dro_splits_probability_between_tied_scores(builder):
    result = solve_and_certify(builder([1, 1, 0], np.log(1.5))).result
    assert (result.loss, result.temperature, *result.p) == approx((1, 0, 0.5, 0.5, 0))


@pytest.mark.parametrize("rho_offset", [0, 1e-13, 1e-10, 1e-7])
@pytest.mark.parametrize("builder", DRO)
def test_dro_loss_tends_to_zero_as_rho_approaches_log_K(builder, rho_offset):
    problem = solve_and_certify(builder([0, -1, -3], np.log(3) - rho_offset))
    assert problem.solver_stats.solver_name == "CVXCASES"
    assert problem.value >= -rho_offset - 1e-12
    assert problem.value <= 1e-12


def test_dro_large_score_in_one_row_does_not_loosen_tolerance_of_other_rows():
    problem = solve_and_certify(cc.dro_cross_entropy_dual([[0, -1], [0, -2], [0, -1e9]], [0.1, 0.1, 5]))
    problem.var_dict["level"].value = problem.var_dict["level"].value + 1e-3
    assert not cc.certify(problem).ok


def test_dro_matches_limit_at_and_near_zero_radius():
    scores = np.array([0.0, 1.0, 5.0])
    result = solve_and_certify(cc.dro_cross_entropy(scores, 0)).result
    assert (result.loss, result.temperature, *result.p) == approx((2, np.inf, 1 / 3, 1 / 3, 1 / 3))
    assert not cc.slater(cc.dro_cross_entropy(scores, 0)).holds
    assert cc.slater(cc.dro_cross_entropy(scores, 0.1)).holds
    near_zero = solve_and_certify(cc.dro_cross_entropy(scores, 1e-10)).result
    assert near_zero.temperature == approx(np.sqrt(scores.var() / 2e-10), rel=1e-4)
    with pytest.raises(ValueError, match="no minimizer"):
        cc.dro_cross_entropy_dual(scores, 0)


def test_dro_is_homogeneous_and_can_be_negative():
    assert solve_and_certify(cc.dro_cross_entropy([0, -5], 0.1)).value == approx(-1.401, abs=5e-4)
    assert solve_and_certify(cc.dro_cross_entropy([0, -50], 0.1)).value == approx(-14.01, abs=5e-3)


@pytest.mark.parametrize("builder", DRO)
def test_dro_masks_only_minus_infinity(builder):
    result = solve_and_certify(builder([0, -np.inf, 1, 2], 0.2)).result
    assert result.loss == approx(1.503132, abs=1e-6)
    assert result.p[1] == 0
    assert solve_and_certify(builder([0, -1e9, 1, 2], 0.5)).value < builder([0, 1, 2], 0.5).solve() - 0.1


def test_dro_gradient_matches_finite_differences():
    def compute_result(logits):
        return solve_and_certify(cc.dro_cross_entropy(logits, 0.3, labels=[2, 0], margin=1)).result

    logits = noisy[:2]
    for class_index, step in enumerate(1e-4 * np.eye(4)):
        central_difference = (compute_result(logits + step).loss - compute_result(logits - step).loss) / 2e-4
        assert compute_result(logits).gradient[:, class_index] == approx(central_difference, abs=1e-5)


def test_reduced_dual_stores_only_a_square_factor():
    rng = np.random.default_rng(0)
    A, target = rng.standard_normal((5, 2000)), rng.standard_normal(5)
    problem = solve_and_certify(cc.dual_norm_socp_dual(A, target, 3.0))
    assert max(constant.size for constant in problem.constants()) == 25
    assert problem.result.x == approx(-cc.duals(problem)["norm"][0] * A.T @ problem.result.u / 3, abs=1e-9)


@pytest.mark.parametrize("builder", NORM)
@pytest.mark.parametrize("zero_column_count", [0, 3])
def test_dual_norm_is_solved_with_a_numerically_singular_gram_matrix(builder, zero_column_count):
    A = np.c_[[[1, 0], [1, 2.0**-27]], np.zeros((2, zero_column_count))]
    assert solve_and_certify(builder(A, [0, 1], 2.0**-31)).value == approx(0.0625)


def test_socp_without_slater_point_has_a_duality_gap():
    arguments = [0, 1], [(np.eye(2), [0, 0], [1, 0], 0), ([], [], [0, 1], 1)]
    primal = cc.socp(*arguments)
    dual = cc.socp_dual(*arguments)
    assert not cc.slater(primal).holds
    # Feasibility forces x2 = 0 in the primal and lam_2 = 1 in the dual. Solvers return values between the two
    # optima, so the points are set directly.
    primal.var_dict["x"].value = [1.0, 0.0]
    dual.var_dict["u"].value = [0.0, 0.0, 0.0]
    dual.var_dict["lam"].value = [0.0, 1.0]
    assert primal.objective.value == 0
    assert dual.objective.value == -1
    assert all(constraint.value() for constraint in primal.constraints + dual.constraints)


def test_robust_upper_bound_can_exceed_the_exact_value():
    data = [[1], [1]], [1, -1], 0.5
    assert solve_and_certify(cc.robust_classifier(*data)).value == approx(1.5)
    assert solve_and_certify(cc.robust_classifier_exact(*data)).value == approx(1)


def test_column_of_ones_is_not_an_intercept():
    labels = [1, 1, -1]
    assert solve_and_certify(cc.robust_classifier(np.zeros((3, 1)), labels)).value == approx(2 / 3)
    X = np.c_[np.zeros(3), np.ones(3)]
    assert solve_and_certify(cc.robust_classifier_exact(X, labels, fit_intercept=False)).value == approx(5 / 6)
    assert solve_and_certify(cc.robust_classifier(X, labels, fit_intercept=False)).value == approx(1)


@pytest.mark.parametrize("builder", ROBUST)
def test_bit_width_constrains_the_weights(builder):
    X, labels = [[1 / 256], [-1 / 256]], [1, -1]
    unconstrained = solve_and_certify(builder(X, labels)).result
    assert (*unconstrained.weights, unconstrained.guarantee) == approx((256.5, 0))
    rounded = solve_and_certify(builder(X, labels, bits=8)).result.quantize()
    loss = np.maximum(0, 1 - labels * rounded.decision_function(X)).mean()
    assert rounded.integer_weights.tolist() == [127]
    assert rounded.integer_weights.dtype == np.int8
    assert loss == approx(0.504, abs=5e-4)
    assert loss <= rounded.guarantee


def test_unit_norm_rows_rescale_the_nominal_problem():
    for epsilon, expected in ((0, (2 / 3, 1)), (0.5, (1, 1.5))):
        problem = solve_and_certify(cc.robust_classifier(np.ones((3, 1)), [1, 1, -1], epsilon, fit_intercept=False))
        assert (problem.value, *problem.result.weights) == approx(expected)


@pytest.mark.parametrize("solver", [None, "HIGHS"])
def test_exact_classifier_matches_vertex_enumeration(solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 8))
    labels = np.sign(X[:, 0] + rng.standard_normal(30))
    epsilon = cp.Parameter(value=0.05)
    problem = cc.robust_classifier_exact(X, labels, epsilon)
    epsilon.value = 0.2
    result = solve_and_certify(problem, solver=solver).result
    vertices = 0.2 * np.array(list(itertools.product((-1, 1), repeat=8)))
    vertex_scores = (result.weights + vertices) @ X.T + result.intercept
    worst_case_loss = np.maximum(0, 1 - labels * vertex_scores).mean(axis=1).max()
    assert problem.value == approx(worst_case_loss)
    assert result.guarantee == approx(worst_case_loss)
    assert cc.robust_classifier(X, labels, 0).solve() < worst_case_loss
    assert worst_case_loss < cc.robust_classifier(X, labels, 0.2).solve()
