"""Models on which an incorrect solution has small residuals, or a correct solution is difficult to certify."""

import json
from contextlib import suppress

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import MAY_BE_UNCERTIFIED, certify_claim, certify_planted_values, maximize, minimize, with_variables
from pytest import approx

from cvxcases import certify, duality_gap, dualize, duals, shadow_prices, slater, solve


def assert_tight_bounds(certificate, optimum):
    assert certificate.lower <= optimum + 1e-14 * abs(optimum)
    assert optimum - 1e-14 * abs(optimum) <= certificate.upper
    assert certificate.upper - certificate.lower <= 1e-6 * abs(optimum)
    assert 0 <= certificate.backward_error <= 1e-15


def test_suboptimal_point_is_rejected_with_exact_penalty():
    x = cp.Variable(2)
    problem = minimize(cp.sum_squares(x - [1, 2]) + 1e9 * cp.abs(cp.sum(x) - 1))
    rejected = certify_planted_values(problem, {x: [0.4, 0.6]})
    assert not rejected.ok
    assert "the point is at fault: its value is 16% above the optimum" in rejected.reason
    assert_tight_bounds(rejected, 2)
    assert certify_planted_values(problem, {x: [0, 1]}).ok


def test_suboptimal_vertex_is_rejected_with_badly_scaled_variables():
    x = cp.Variable(2)
    u, v = 1e9 * x[0], x[1] / 1e9
    problem = maximize(3 * u + 2 * v, u + v <= 4, u + 3 * v <= 6, u <= 3, x >= 0)
    rejected = certify_planted_values(problem, {x: [3e-9, 0]}, [0, 0, 3, [0, 0]])
    assert not rejected.ok
    assert "18% below" in rejected.reason
    assert rejected.error == approx(2 / 11)
    assert certify_planted_values(problem, {x: [3e-9, 1e9]}, [2, 0, 1, [0, 0]]).ok


def test_small_variance_is_not_about_zero():
    variances, x = np.r_[1e-9, np.ones(94)], cp.Variable(95)
    problem = minimize(cp.quad_form(x, np.diag(variances)), cp.sum(x) == 1)
    optimal_point = 1 / variances / np.sum(1 / variances)
    optimum = 1 / np.sum(1 / variances)
    rejected = certify_planted_values(problem, {x: optimal_point + np.r_[-7e-6, 7e-6, np.zeros(93)]}, [-2 * optimum])
    assert not rejected.ok
    assert "4.9% above" in rejected.reason
    accepted = certify_planted_values(problem, {x: optimal_point}, [-2 * optimum])
    assert accepted.ok
    assert "about zero" not in accepted.reason


@pytest.mark.parametrize("matrix_type", [np.asarray, sp.csc_array])
@pytest.mark.parametrize("negative_eigenvalue", [-0.5, -1e-8])
def test_asserted_semidefinite_matrix_is_verified(matrix_type, negative_eigenvalue):
    x = cp.Variable(2)
    quadratic_form = cp.quad_form(x, cp.psd_wrap(matrix_type(np.diag([1, negative_eigenvalue]))))
    for problem in (minimize(quadratic_form - 2 * x[0] + 2, cp.abs(x) <= 100), minimize(x[0], quadratic_form <= 1)):
        with pytest.raises(ValueError, match="not convex"):
            solve(problem)
        if negative_eigenvalue == -0.5:
            x.value = [1, 0]
            with pytest.raises(ValueError, match="not convex"):
                certify(problem)


@pytest.mark.parametrize("matrix_type", [np.asarray, sp.csc_array])
def test_small_eigenvalue_in_constraint_is_not_dropped(matrix_type):
    x = cp.Variable(2)
    problem = maximize(x[1], cp.quad_form(x, matrix_type(np.diag([1, 1e-12]))) <= 1, x <= 1e7)
    assert_tight_bounds(solve(problem), 1e6)
    assert problem.status == "optimal"


def test_tiny_slope_is_unbounded():
    x = cp.Variable(2, name="x")
    problem = minimize(x[0] - 1e-8 * x[1], x[0] >= 1, x[1] >= 0)
    certificate = certify_planted_values(problem, {x: [1, 0]}, [1, 0])
    assert not certificate.ok
    assert "the problem is unbounded" in certificate.reason


def test_tiny_conflict_is_infeasible():
    x = cp.Variable(2)
    problem = minimize(cp.sum(x) + 1, x[0] >= 2e-7, x[0] <= 1e-7, x[1] >= 1)
    certificate = certify_planted_values(problem, {x: [2e-7, 1]}, [1, 0, 1])
    assert not certificate.ok
    assert "the problem is infeasible" in certificate.reason


@pytest.mark.parametrize(
    ("status", "build_problem", "optimum"),
    [
        ("unbounded", with_variables(())(lambda x: maximize(30 * x**0.9 - x)), 27.0**10 / 9),
        ("infeasible", with_variables(())(lambda x: minimize(x, cp.log(x) >= 40)), np.exp(40)),
    ],
)
def test_large_optimum_is_not_certified_as_infeasible_or_unbounded(status, build_problem, optimum):
    certificate = certify_claim(status, build_problem())
    assert not certificate.ok
    assert_tight_bounds(certificate, optimum)
    problem = build_problem()
    assert solve(problem).ok
    assert problem.value == approx(optimum)


def test_truncated_solution_of_nearly_singular_fit_is_rejected():
    G, B, M = np.array([[1, 2], [1, 2 + 1e-7]]), np.array([[1.0, 0], [0, 1]]), cp.Variable((2, 2))
    problem = minimize(cp.norm(M @ G - B, "nuc"))
    rejected = certify_planted_values(problem, {M: B @ np.linalg.pinv(G, rcond=1e-5)})
    assert not rejected.ok
    assert "above the optimum of about 0" in rejected.reason


@pytest.mark.parametrize(
    "build_problem", [lambda x: maximize(cp.log(x), x <= -1), lambda x: maximize(cp.sqrt(x), x <= 0)]
)
def test_slater_requires_interior_of_atom_domains(build_problem):
    assert not slater(build_problem(cp.Variable())).holds
    x = cp.Variable()
    assert slater(maximize(cp.sqrt(x), x <= 1, x**2 <= 4)).point[x] > 0


def generate_density_matrix(seed, n=3):
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((n, n)) + 1j * rng.standard_normal((n, n))
    return Z @ Z.conj().T / np.linalg.norm(Z) ** 2


def build_fidelity_problem(seed):
    X = cp.Variable((3, 3), hermitian=True)
    return maximize(
        cp.real(cp.trace(X)),
        cp.bmat([[generate_density_matrix(seed), X], [X, generate_density_matrix(seed + 50)]]) >> 0,
    )


def build_nested_norm(x):
    for _ in range(90):
        x = 0.99 * x + 1
    return cp.norm(x)


FEES, HOLDINGS = np.geomspace(1e-7, 1e-4, 50), np.full(50, 0.03)
CERTIFIABLE_MODELS = {
    "long l1": (with_variables(1000)(lambda x: minimize(cp.norm1(x - np.arange(1000)), x <= 1)), "HIGHS"),
    "fees": (
        with_variables(50)(lambda w: minimize(cp.norm1(cp.multiply(FEES, w - HOLDINGS)), cp.sum(w) == 1, w >= 0)),
        "HIGHS",
    ),
    "relative entropy at zero": with_variables((), ())(lambda x, y: minimize(cp.rel_entr(x, y), x == 2, y == 2)),
    "small cost at zero": with_variables(())(lambda y: minimize(1e-5 * y, y >= 0, y <= 10)),
    "weight of zero": with_variables(3)(lambda x: maximize(cp.geo_mean(x, [1, 2, 0]), cp.sum(x) <= 2, x >= -1)),
    "diagonal perspective": with_variables((2, 2), diag=True)(
        lambda X: minimize(cp.perspective(cp.trace(X) + 1, s := cp.Variable(nonneg=True)), cp.diag(X) >= 1, s >= 2)
    ),
    "semidefinite perspective": with_variables((2, 2), PSD=True)(
        lambda X: minimize(cp.perspective(cp.trace(X) + 1, s := cp.Variable(nonneg=True)), X[0, 1] == 1, s >= 2)
    ),
    "perspective at zero": with_variables((), nonneg=True)(
        lambda s: minimize(cp.perspective((x := cp.Variable()) + 1, s, f_recession=x), s == 0, x >= 3.14)
    ),
    "hermitian entropy": with_variables((3, 3), hermitian=True)(
        lambda X: maximize(
            cp.von_neumann_entr(X), cp.real(cp.trace(X)) == 1, cp.real(cp.trace(generate_density_matrix(0) @ X)) == 0.3
        )
    ),
    "deep expression": with_variables(2, nonneg=True)(lambda x: minimize(build_nested_norm(x))),
    "no interior": with_variables((4, 4), PSD=True)(
        lambda X: maximize(X[0, 1], cp.sum(X, axis=0) == 0, cp.diag(X) == 1)
    ),
    "no variables": lambda: minimize(cp.Constant(3.0), cp.Constant(1.0) <= 2),
    "indicator": with_variables(2)(lambda x: minimize(cp.sum(x) + cp.transforms.indicator([x >= 1]))),
} | {f"fidelity {seed}": lambda seed=seed: build_fidelity_problem(seed) for seed in range(8)}


@pytest.mark.parametrize("name", CERTIFIABLE_MODELS)
def test_correct_solution_is_certified(name):
    build_problem, solver = (
        CERTIFIABLE_MODELS[name]
        if isinstance(CERTIFIABLE_MODELS[name], tuple)
        else (CERTIFIABLE_MODELS[name], "CLARABEL")
    )
    problem = build_problem()
    problem.solve(solver=solver)
    # The copy has no `problem.value`, which can be incorrect for a perspective whose scale is zero.
    certificate = certify(cp.Problem(problem.objective, problem.constraints))
    assert certificate.ok, certificate.reason
    assert ("about zero" in certificate.reason) == name.endswith(("entropy at zero", "cost at zero"))
    new_problem = build_problem()
    assert solve(new_problem).ok
    assert new_problem.value == approx(certificate.primal_value, rel=1e-6, abs=1e-8)


def test_quantum_relative_entropy_is_rejected_by_name():
    X = cp.Variable((2, 2), hermitian=True)
    problem = minimize(
        cp.quantum_rel_entr(X, generate_density_matrix(1, 2), quad_approx=(1, 1)), cp.real(cp.trace(X)) == 1
    )
    problem.solve(solver="CLARABEL")
    certificate = certify(problem)
    assert not certificate.ok
    assert "quantum_rel_entr" in certificate.reason


WEIGHTS, GAINS = np.array([0.3331, 0.6669]), np.array([8e-6 + 2e-5j, -7e-6 + 1e-5j])
INEXACT_CANONICALIZATIONS = {
    "large coefficient": (with_variables(())(lambda x: minimize(2e18 * cp.power(x, -2), x <= 1e9, x >= 1)), 2),
    "p-norm": (with_variables(2)(lambda x: minimize(cp.pnorm(x, 1.667), cp.sum(x) == 2)), 2 ** (1 / 1.667)),
    "weighted mean": (with_variables(2)(lambda x: maximize(cp.geo_mean(x, WEIGHTS), x <= [100, 1])), 100**0.3331),
    "small gains": (
        with_variables(2, complex=True)(lambda x: minimize(cp.norm(x), GAINS @ x == 1)),
        1 / np.linalg.norm(GAINS),
    ),
    "large constant in a root": (with_variables(())(lambda x: maximize(cp.sqrt(x + 1e16), x <= 0)), 1e8),
    "small constant in a root": (with_variables(())(lambda x: maximize(cp.sqrt(x + 3e-13), x <= 0)), 3e-13**0.5),
    "two attributes": (
        with_variables((2, 2), symmetric=True, nonneg=True)(lambda X: minimize(cp.sum_squares(X + 1))),
        4,
    ),
}


@pytest.mark.parametrize("name", INEXACT_CANONICALIZATIONS)
def test_bounds_are_for_the_model_as_written(name):
    build_problem, optimum = INEXACT_CANONICALIZATIONS[name]
    with suppress(cp.SolverError):
        problem = build_problem()
        problem.solve(solver="SCS")
        assert not certify(problem).ok or problem.value == approx(optimum, rel=1e-6)
    problem = build_problem()
    certificate = solve(problem)
    assert_tight_bounds(certificate, optimum)
    assert certificate.ok
    assert problem.value == approx(optimum, rel=1e-6)


def test_value_is_not_treated_as_zero_with_large_coefficient():
    x = cp.Variable()
    assert not certify_planted_values(minimize(1e20 * cp.exp(x), x >= -45), {x: -36}, [0]).ok


def test_consistent_least_squares_is_about_zero():
    A, x = np.random.default_rng(0).standard_normal((30, 5)), cp.Variable(5)
    assert "about zero" in solve(minimize(cp.sum_squares(A @ x - A @ np.arange(5) / 3))).reason


def test_incorrect_hermitian_multiplier_is_rejected():
    problem = build_fidelity_problem(0)
    problem.solve(solver="CLARABEL")
    (dual,) = problem.constraints[0].dual_variables
    dual.save_value(1.1 * dual.value)
    assert "multipliers are at fault" in certify(problem).reason


def test_tiny_violation_of_entropy_domain_is_accepted():
    X = cp.Variable((2, 2), symmetric=True)
    problem = maximize(cp.von_neumann_entr(X) + 60 * X[0, 0], cp.trace(X) == 1)
    certificate = certify_planted_values(problem, {X: np.diag([1 + 1e-13, -1e-13])}, [59])
    assert certificate.ok, certificate.reason


def test_reason_reports_rounded_exponent():
    x = cp.Variable(3)
    problem, optimum = minimize(cp.sum(cp.power(x, 1.667)), cp.sum(x) >= 20), 3 * (20 / 3) ** 1.667
    problem.solve(solver="CLARABEL")
    certificate = certify(problem)
    assert "approx=False" in certificate.reason
    assert_tight_bounds(certificate, optimum)
    assert solve(problem).ok
    assert duals(problem)["constraints[0]"] == approx(1.667 * (20 / 3) ** 0.667, rel=1e-4)


def build_with_inconsistent_bounds(x):
    return minimize(cp.sum(cp.Variable(2, bounds=[cp.Parameter(value=2.0), cp.Parameter(value=1.0)])) + x)


@pytest.mark.parametrize(
    "build_problem",
    [
        with_variables((2, 2), hermitian=True)(lambda H: minimize(0, H >> 0, H[1, 1] == -2)),
        with_variables((), nonneg=True)(build_with_inconsistent_bounds),
        with_variables((2, 2), symmetric=True)(lambda X: minimize(cp.matrix_frac(np.ones(2), X), cp.trace(X) <= -1)),
    ],
)
def test_infeasibility_is_accepted(build_problem):
    assert certify_claim("infeasible", build_problem()).ok
    assert not slater(build_problem()).holds


@MAY_BE_UNCERTIFIED
def test_reason_does_not_suggest_the_solver_that_failed():
    x = cp.Variable(2)
    problem = minimize(cp.sum(x), x >= 1)
    problem.solve(solver="CLARABEL")
    x.value = [1.16, 1]
    reason = certify(problem).reason
    assert "8% above the optimum" in reason
    assert "cvxcases.solve" in reason
    assert "CLARABEL" not in reason.upper()
    unattained = minimize(x[1], cp.SOC(x[0], x), x[1] >= -1)
    solve(unattained)
    reason = certify(unattained).reason
    assert "could not be confirmed" in reason
    assert "solve(" not in reason


@pytest.mark.parametrize("solver", ["CLARABEL", "OSQP", "CVXCASES"])
@pytest.mark.parametrize("changed_index", [0, 1, 2])
def test_multipliers_raise_after_parameter_change(solver, changed_index):
    x, parameters = cp.Variable(), [cp.Parameter(value=1.0) for _ in range(3)]
    problem = minimize(x**2 + parameters[0] * x, parameters[1] * x >= parameters[2])
    if solver == "CVXCASES":
        solve(problem)
    else:
        problem.solve(solver=solver)
    assert duals(problem)["constraints[0]"] == approx(3, rel=1e-4)
    parameters[changed_index].value = 0.9
    for function in (duals, shadow_prices):
        with pytest.raises(ValueError, match="Parameter has changed"):
            function(problem)


def test_prices_are_json_serializable():
    x = cp.Variable(2)
    problem = minimize(
        cp.sum(x), (x >= 1).set_label("floor"), (x[0] <= 5).set_label("cap"), cp.SOC(9, x).set_label("cap")
    )
    problem.solve(solver="CLARABEL")
    prices = json.loads(json.dumps(shadow_prices(problem).to_dict()))
    assert list(prices) == ["floor", "cap", "cap (2)"]
    assert prices["floor"] == approx([1, 1])


def test_relative_gap_is_small_only_if_both_optima_are_zero():
    x = cp.Variable(2)
    primal = minimize(cp.norm1(x - 1), x >= 0)
    dual = dualize(primal)
    primal.solve(solver="CLARABEL")
    dual.solve(solver="CLARABEL")
    assert primal.value != dual.value
    assert duality_gap(primal, dual).relative < 1e-6
    small, smaller = (minimize(cp.sum(x), x >= lower_bound) for lower_bound in (2e-9, 1e-9))
    solve(small)
    solve(smaller)
    assert duality_gap(small, smaller).relative == approx(0.5)
