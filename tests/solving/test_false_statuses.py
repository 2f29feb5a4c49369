"""Regression tests: models on which a bound, a tolerance or a stale value can cause a wrong certificate."""

import itertools
import time

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MAY_BE_UNCERTIFIED, MODELS, certify_claim, certify_planted_values, maximize, minimize
from pytest import approx

from cvxcases import certify, slater, solve
from cvxcases.verification.tolerance import ToleranceScales


@MAY_BE_UNCERTIFIED
def test_unattained_multiplier_does_not_relax_the_tolerance():
    x, y = cp.Variable(3), cp.Variable()
    problem = maximize([1, 2, 3] @ cp.power(x, 0.25), cp.sum(x) <= 50, x[0] + y <= 5, y >= 5)
    optimum = 50**0.25 * (2 ** (4 / 3) + 3 ** (4 / 3)) ** 0.75
    certificate = solve(problem)
    assert "about zero" not in certificate.reason
    assert certificate.lower <= optimum <= certificate.upper
    assert problem.value == approx(optimum, rel=1e-4)
    assert not certify_planted_values(problem, {x: [0, 1e-3, 1e-3], y: 5}, [0, 0, 0]).ok


def test_tolerance_scale_depends_on_whether_the_optimum_is_about_zero():
    assert ToleranceScales(terms=1e9).compute_scale(0.9, 0.5, 11) == 0.9
    assert ToleranceScales(terms=1e9).compute_scale(1e-9, -1e-12, 1e-12) == 1
    assert ToleranceScales(terms=1e-5).compute_scale(1e-9, -1e-12, 1e-12) == 1e-5
    assert ToleranceScales(terms=0).compute_scale(1e-9, 0, 1e-9) == 1e-9
    assert ToleranceScales(terms=1, resolution=1e-14).is_about_zero(1e-15, 2e-15)
    assert not ToleranceScales(terms=1, resolution=1e-14).is_about_zero(1e-15, 11)


def test_canonicalization_that_drops_eigenvalues_is_not_reused():
    x = cp.Variable(2)
    problem = minimize(cp.quad_form(x, np.diag([1, 1e-11])) - 1e-5 * x[1] + 1, x[0] >= 1)
    problem.solve(solver="CLARABEL", use_quad_obj=False)
    assert not certify(problem).ok or problem.value == approx(-0.5)
    assert solve(problem).ok
    assert problem.value == approx(-0.5)


@pytest.mark.parametrize("uses_copy", [False, True])
@MAY_BE_UNCERTIFIED
def test_point_outside_a_nonlinear_cone_gives_no_upper_bound(uses_copy):
    x, copy = cp.Variable(2), cp.Variable()
    cone = [cp.norm(x) <= copy, copy == x[1]] if uses_copy else [cp.norm(x) <= x[1]]
    certificate = solve(minimize(x[0] + 2, *cone, x[0] >= -1))
    assert not certificate.ok
    assert certificate.lower <= 2
    assert certificate.upper == approx(2, rel=1e-12)


def test_result_is_independent_of_elapsed_time(monkeypatch):
    def build_ill_conditioned_problem():
        k = np.arange(-12.0, 13)
        return minimize(cp.norm1(np.vander(2012 + k, 4) @ cp.Variable(4, name="w") - np.cos(k)))

    expected = solve(build_ill_conditioned_problem())
    timestamps = itertools.count(step=1000.0)
    monkeypatch.setattr(time, "perf_counter", lambda: next(timestamps))
    assert expected.ok
    assert solve(build_ill_conditioned_problem()) == expected


def test_certify_respects_time_limit():
    problem = MODELS["logistic"]()
    problem.solve(solver="SCS")
    assert "time limit" in certify(problem, 1e-3, time_limit=1e-9).reason
    assert certify(problem, 1e-3).ok
    with pytest.raises(ValueError, match="time_limit"):
        certify(problem, time_limit=0)


@pytest.mark.parametrize("solve_problem", [solve, cp.Problem.solve])
def test_stale_objective_value_is_not_certified(solve_problem):
    x, shift = cp.Variable(), cp.Parameter(value=1.0)
    solve_problem(problem := minimize(x + shift, x >= 1))
    assert certify(problem).ok
    shift.value = 5.0
    certificate = certify(problem)
    assert not certificate.ok
    assert "its value is 6 and problem.value is 2" in certificate.reason


@pytest.mark.parametrize("solve_problem", [solve, cp.Problem.solve])
@pytest.mark.parametrize("limit", [0.5, 3.0])
def test_variable_bounds_edited_in_place_are_detected(solve_problem, limit):
    x = cp.Variable(2, bounds=[np.zeros(2), np.ones(2)])
    solve_problem(problem := maximize(cp.sum(x)))
    x.bounds[1][0] = limit
    assert not certify(problem).ok
    assert solve(problem).ok
    assert problem.value == approx(1 + limit)


def test_false_status_of_an_infeasible_or_unbounded_problem_is_reported():
    x = cp.Variable()
    infeasible = minimize(x, x >= 2, x <= 1)
    assert "the problem is infeasible, since" in certify_planted_values(infeasible, {x: 2}, [1, 0]).reason
    assert "the problem is unbounded, since" in certify_planted_values(minimize(x, x <= 1), {x: 1}, [0]).reason
    assert "the problem is unbounded, since" in certify_claim("infeasible", minimize(x, x <= 1)).reason


def test_optimal_point_without_multipliers_is_not_certified():
    x = cp.Variable()
    x.value = 1.0
    certificate = certify(minimize(x, x >= 1))
    assert not certificate.ok
    assert "the point is optimal, but there is no multiplier" in certificate.reason


def build_bounded_real_problem(order, seed):
    """Return a problem whose optimum is the H-infinity norm of a stable system, and that norm on a frequency grid."""
    rng = np.random.default_rng(seed)
    A, B, C = rng.standard_normal((order, order)), rng.standard_normal((order, 2)), rng.standard_normal((2, order))
    A -= (np.linalg.eigvals(A).real.max() + 0.5) * np.eye(order)
    P, gain, zero = cp.Variable((order, order), symmetric=True), cp.Variable(), np.zeros((2, 2))
    blocks = [[A.T @ P + P @ A, P @ B, C.T], [B.T @ P, -gain * np.eye(2), zero], [C, zero, -gain * np.eye(2)]]
    frequencies = np.r_[0, np.geomspace(1e-3, 30, 20_000)]
    responses = C @ np.linalg.solve(1j * frequencies[:, None, None] * np.eye(order) - A, B)
    return minimize(gain, cp.bmat(blocks) << 0, P >> 0), np.linalg.norm(responses, 2, axis=(1, 2)).max()


@pytest.mark.parametrize(("order", "seed"), [(6, 6), (9, 9), (10, 0), (10, 1), (12, 12), (20, 1)])
def test_bounded_real_inequality_gives_the_h_infinity_norm(order, seed):
    problem, norm = build_bounded_real_problem(order, seed)
    certificate = solve(problem)
    assert certificate.ok, certificate.reason
    assert problem.value == approx(norm, rel=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_slater_holds_for_relative_entropy(seed):
    rng, x = np.random.default_rng(seed), cp.Variable(4)
    w = rng.uniform(0.5, 2, 6)
    A = rng.standard_normal((6, 4))
    interior_point = rng.standard_normal(4) / 3
    limit = np.sum(w * np.log(w / (A @ interior_point + 4))) + 0.3
    result = slater(minimize(0, cp.sum(cp.rel_entr(w, A @ x + 4)) <= limit))
    assert result.holds
    assert np.sum(w * np.log(w / (A @ result.point[x] + 4))) <= limit - 0.29
