"""Rounding errors in the data affect no result, and real small entries do. An entry that may be either is ambiguous."""

import re

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import MAY_BE_UNCERTIFIED, certify_claim, maximize, minimize, with_variables
from noisy_models import NOISY_BUILDERS, round_data
from pytest import approx
from scipy.stats import poisson

from cvxcases import certify, conflicts, relaxation, shadow_prices, slater, solve

over_scalar = with_variables(())
ROUNDOFF = 0.3 - 0.1 - 0.2


def build_ring_flow(supplies):
    n = len(supplies)
    flow, incidence = cp.Variable(n), np.eye(n) - np.roll(np.eye(n), 1, axis=0)
    return minimize(cp.norm1(flow), (incidence @ flow == supplies).set_label("balance"))


def compute_ring_flow_optimum(supplies):
    cumulative_supplies = np.cumsum(supplies)
    return np.abs(cumulative_supplies - np.median(cumulative_supplies)).sum()


def build_parameter_fractions(x):
    fractions = cp.Parameter(3, value=np.array([0.7, 0.2, 0.1]))
    return maximize(x, cp.sum(fractions) * x == x, x <= 100)


def build_nearly_hermitian(X):
    v = np.exp(1j * np.array([0.3, 1.1])) * [0.6, 0.8]
    E = np.outer(v / 3, 3 * v.conj()) + 1e-17j * np.eye(2)
    return maximize(cp.real(X[0, 0]), X >> 0, cp.trace(X) == 1, cp.trace(E @ X) == 1 / 2)


STOCKS = np.random.default_rng(0).normal(5e4, 300, 12)
ROUNDOFF_MODELS = {
    "fractions": (over_scalar(lambda x: maximize(x, 0.7 * x + 0.2 * x + 0.1 * x == x, x >= 0, x <= 100)), 100),
    "fractions as Parameters": (over_scalar(build_parameter_fractions), 100),
    "fractions in a norm": (
        over_scalar(lambda x: maximize(x, cp.abs(0.7 * x + 0.2 * x + 0.1 * x - x) <= 0, x <= 100)),
        100,
    ),
    "demeaned": (with_variables(10)(lambda x: maximize(cp.sum(x), cp.sum(x - cp.mean(x)) == 0, x <= 5)), 50),
    "demeaned dollars": (
        with_variables(10)(lambda x: maximize(cp.sum(x), 1e11 * cp.sum(x - cp.mean(x)) == 0, x <= 5)),
        50,
    ),
    "slope that cancels": (over_scalar(lambda x: maximize(0.1 * x + 0.2 * x - 0.3 * x + 1, x >= 0)), 1),
    "margin that has cancelled": (
        with_variables(2)(lambda x: maximize([-ROUNDOFF, 2] @ x, x[1] - x[0] <= 1, x[1] <= 3)),
        6,
    ),
    "empty row": (
        with_variables(2)(lambda x: minimize(cp.sum(x), np.diag([1.0, 0.0]) @ x == [2, ROUNDOFF], x >= 1)),
        3,
    ),
    "roundoff constant": (over_scalar(lambda x: minimize(x + 1, x >= 0, x == ROUNDOFF)), 1),
    "larger roundoff": (over_scalar(lambda x: minimize(x + 1, x >= 0, x <= 100.3 - 100.1 - 0.2)), 1),
    "scaled roundoff": (
        with_variables(2)(lambda x: maximize(cp.sum(x), x >= 0, x[0] <= 1.07 * ROUNDOFF, x[1] <= 4)),
        4,
    ),
    "roundoff literal": (
        with_variables(2, nonneg=True)(lambda x: minimize(cp.sum_squares(x), x == [-5.55112e-17, 2])),
        4,
    ),
    "radius": (with_variables(2)(lambda x: minimize(cp.sum(x) + 1, cp.norm(x) <= ROUNDOFF)), 1),
    "flow": (lambda: build_ring_flow(STOCKS - STOCKS.mean()), compute_ring_flow_optimum(STOCKS - STOCKS.mean())),
    "hermitian": (with_variables((2, 2), hermitian=True)(build_nearly_hermitian), 0.98),
}


@pytest.mark.parametrize("name", ROUNDOFF_MODELS)
def test_every_tool_ignores_roundoff_in_the_data(name):
    build, optimum = ROUNDOFF_MODELS[name]
    problem = build()
    certificate = solve(problem)
    assert certificate.ok, certificate.reason
    assert problem.status == "optimal"
    assert problem.value == approx(optimum, rel=1e-6)
    assert certificate.backward_error <= 1e-12
    assert conflicts(build()) == []
    assert not any(map(np.any, relaxation(build()).values()))
    assert not certify_claim("infeasible", build()).ok
    assert not certify_claim("unbounded", build()).ok
    problem = build()
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    assert certify(problem, tol=1e-4).ok == (problem.value == approx(optimum, rel=1e-4))


def test_slater_ignores_roundoff_in_the_data():
    x = cp.Variable(10)
    assert slater(maximize(0, cp.sum(x - cp.mean(x)) == 0, cp.norm(x - 5) <= 1)).holds
    assert not slater(maximize(0, cp.norm(x) <= ROUNDOFF)).holds


def test_reason_names_the_constraint_that_needs_data_error():
    certificate = solve(ROUNDOFF_MODELS["flow"][0]())
    assert "'balance'" in certificate.reason
    assert "within data_error" in certificate.reason
    assert 1e-15 <= certificate.backward_error <= 1e-12
    assert "within data_error" not in solve(build_ring_flow(np.array([1.5, -0.25, -1.25]))).reason


def test_zero_data_error_treats_the_data_as_exact():
    problem = ROUNDOFF_MODELS["fractions"][0]()
    assert solve(problem, data_error=0).ok
    assert problem.value == approx(0, abs=1e-6)
    assert solve(ROUNDOFF_MODELS["roundoff constant"][0](), data_error=0).claim == "infeasible"
    assert len(conflicts(ROUNDOFF_MODELS["roundoff constant"][0](), data_error=0)) == 1
    assert solve(ROUNDOFF_MODELS["slope that cancels"][0](), data_error=0).claim == "unbounded"


@pytest.mark.parametrize("call", [solve, certify, conflicts, relaxation])
@pytest.mark.parametrize("data_error", [-1e-9, 1, "small", float("nan")])
def test_invalid_data_error_is_rejected(call, data_error):
    with pytest.raises(ValueError, match="data_error"):
        call(ROUNDOFF_MODELS["fractions"][0](), data_error=data_error)


REAL_CONFLICTS = {
    "one in a billion": over_scalar(lambda x: minimize(x, x >= 1 + 1e-9, x <= 1)),
    "picowatts": over_scalar(lambda x: minimize(x, x >= 3e-13, x <= 2e-13)),
    "binary picowatts": with_variables(2)(lambda x: minimize(x[0], x >= 2.0**-40, cp.sum(x) <= 2.0**-40)),
    "tiny row": over_scalar(lambda x: minimize(x, 1e-20 * x >= 4e-20, x <= 3)),
    "next to an infinite bound": with_variables(2)(lambda x: minimize(x[0], x >= 0.7, x <= [1e20, 0.5])),
    "milliseconds since 1970": over_scalar(lambda t: minimize(t, t >= 1_700_000_000_001, t <= 1_700_000_000_000)),
    "flow": lambda: build_ring_flow(STOCKS - STOCKS.mean() + 0.01),
}


@pytest.mark.parametrize("name", REAL_CONFLICTS)
def test_real_conflict_is_proved(name):
    problem = REAL_CONFLICTS[name]()
    certificate = solve(problem)
    assert certificate.ok, certificate.reason
    assert problem.status == "infeasible"
    assert len(conflicts(problem)) == 1


def test_conflict_reason_reports_its_magnitude():
    assert "miss by 0.12," in solve(REAL_CONFLICTS["flow"]()).reason
    assert "data_error" in solve(REAL_CONFLICTS["one in a billion"]()).reason
    assert solve(REAL_CONFLICTS["one in a billion"](), data_error=1e-8).claim == "optimal"


def test_tiny_entries_that_affect_the_optimum_are_kept():
    x = cp.Variable(2)
    problem = maximize(cp.sum(cp.log(x)), x <= [1, 1e-13])
    assert solve(problem).ok
    assert problem.value == approx(np.log(1e-13))
    problem = maximize(x[0], np.array([[1, 1e-13], [0, -1]]) @ x <= [1, -5e12])
    assert solve(problem).ok
    assert problem.value == approx(0.5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NOISY_BUILDERS)
def test_computed_data_gives_the_intended_optimum(name, seed):
    expected = NOISY_BUILDERS[name](np.random.default_rng(seed), round_data).solve(solver="CLARABEL")
    problem = NOISY_BUILDERS[name](np.random.default_rng(seed), np.asarray)
    assert solve(problem).ok
    assert problem.value == approx(expected, rel=2e-6)
    assert conflicts(problem) == []


def test_reason_names_the_entry_that_was_treated_as_zero():
    x = cp.Variable(2, nonneg=True, name="x")
    certificate = solve(maximize(cp.sum(x), (x <= [4, ROUNDOFF]).set_label("cap")))
    assert "the constant 2.8e-17 in 'cap'[1] was treated as 0" in certificate.reason


def build_tariff(price, limit, minimum=0.0):
    """A price per unit of a huge quantity, which reaches its limit through a chain of equations."""
    fee, quantity = cp.Variable(nonneg=True), cp.Variable(4)
    constraints = [fee <= 2, quantity[0] >= minimum, cp.diff(quantity) == 0, quantity[-1] <= limit]
    return maximize(40 * fee + price * quantity[0], *constraints)


def build_markov_chain(rate, fast_rate):
    """The two outer states are left at `rate` and `4 rate`, so the first holds 4/5 of the probability."""
    rates = np.array([[-rate, rate, 0], [fast_rate, -2 * fast_rate, fast_rate], [0, 4 * rate, -4 * rate]])
    p = cp.Variable(3, nonneg=True)
    return maximize(p[0], p @ rates == 0, cp.sum(p) == 1)


REAL_SMALL_ENTRIES = {
    "price": (lambda: build_tariff(3e-11, 1e13), 380),
    "price with a minimum": (lambda: build_tariff(3e-12, 1e14, minimum=1), 380),
    "price below rounding": (lambda: build_tariff(3e-16, 1e18), 380),
    "rates": (lambda: build_markov_chain(1e-13, 1.0), 0.8),
    "inexact rates": (lambda: build_markov_chain(2e-13, 0.7), 0.8),
    "budget": (with_variables(2, nonneg=True)(lambda x: maximize(x[1], [0.3, 2e-13] @ x <= 7, x[1] <= 1e15)), 3.5e13),
    "radius": (with_variables(2)(lambda x: maximize(1e10 * x[1], cp.SOC(1e-10, cp.multiply([1e9, 1], x)), x <= 1)), 1),
    "scaled row": (with_variables(2)(lambda x: maximize(cp.sum(x), cp.multiply([1, 1e-13], x - 1) <= 0, x <= 9)), 2),
}


@pytest.mark.parametrize("name", REAL_SMALL_ENTRIES)
def test_real_small_entry_is_kept(name):
    build, optimum = REAL_SMALL_ENTRIES[name]
    problem = build()
    assert solve(problem).ok
    assert problem.value == approx(optimum, rel=1e-6)


def test_shadow_prices_keep_a_real_small_entry():
    problem = build_tariff(3e-11, 1e13)
    solve(problem)
    assert shadow_prices(problem)[problem.constraints[-1]] == approx(3e-11, rel=1e-6, abs=0.0)


def build_weighted_rows(x):
    weights = poisson.pmf(np.arange(28), 2.5)
    return maximize(cp.sum(x), (cp.multiply(weights, x) <= weights).set_label("row"), x <= 3)


def build_roundoff_regressor(w):
    """The second regressor is `sin(pi k)`. As stored it is nonzero, and fits the last observation."""
    return minimize(cp.norm1(np.array([[1.0, 0], [1, 0], [1, np.sin(np.pi)]]) @ w - [1, 2, 7]))


EPOCH = 1.6e9
# The result of the stored data, the other result, and what the reason must name.
AMBIGUOUS_MODELS = {
    "right angle": (
        with_variables(2, nonneg=True)(
            lambda f: maximize(cp.sum(f), np.cos(np.pi / 2) * f[0] + 0.7 * f[1] == 0, cp.sum(f) <= 5)
        ),
        (0, 5, "6.1e-17"),
    ),
    "weighted rows": (with_variables(28)(build_weighted_rows), (28, 28 + 2 * 5, "'row'[")),
    "regressor": (with_variables(2)(build_roundoff_regressor), (1, 6, "1.2e-16")),
    "price with a minimum": (lambda: build_tariff(3e-16, 1e18, minimum=1), (380, 80, "3e-16")),
    "isolated slope": (over_scalar(lambda x: maximize(-ROUNDOFF * x + 1, x >= 0)), (np.inf, 1, "in the objective")),
    "isolated constant": (over_scalar(lambda x: minimize(x, x >= 0, x <= ROUNDOFF)), (np.inf, 0, "2.8e-17")),
    "large roundoff": (
        with_variables(2, nonneg=True)(lambda x: maximize(cp.sum(x), x <= [1e8, -3e-8])),
        (-np.inf, 1e8, "3e-08"),
    ),
    "epoch times": (
        over_scalar(
            lambda t: minimize(t, (t >= EPOCH + 0.301).set_label("start"), (t <= EPOCH + 0.3).set_label("start"))
        ),
        (np.inf, EPOCH + 0.3, "'start'"),
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS_MODELS)
def test_ambiguous_model_reports_both_results(name):
    build, (stored_result, other_result, subject) = AMBIGUOUS_MODELS[name]
    problem = build()
    with pytest.warns(UserWarning, match="the model is ambiguous"):
        certificate = solve(problem)
    assert not certificate.ok
    assert subject in certificate.reason
    assert certificate.lower == approx(min(stored_result, other_result), rel=1e-6, abs=1e-6)
    assert certificate.upper == approx(max(stored_result, other_result), rel=1e-6, abs=1e-6)
    assert not certify(problem).ok
    with pytest.raises(ValueError, match=r"Cannot compute prices.*ambiguous"):
        shadow_prices(problem)
    assert solve(problem, data_error=0).ok
    assert problem.value == approx(stored_result, rel=1e-6, abs=1e-6)


def test_data_error_above_the_default_is_not_capped():
    problem = AMBIGUOUS_MODELS["epoch times"][0]()
    assert solve(problem, data_error=2e-12).ok
    assert problem.value == approx(EPOCH)


def build_markov_decision_problem(seed, digits, equation_count=5):
    """A steady state, in which one balance equation follows from the rest if the probabilities add up to one."""
    rng = np.random.default_rng(seed)
    P, x = rng.dirichlet(np.ones(5), (3, 5)).round(digits), cp.Variable((3, 5), nonneg=True)
    balance = cp.sum(x, 0) - sum(x[action] @ P[action] for action in range(3))
    reward = cp.sum(cp.multiply(rng.uniform(1, 9, x.shape), x))
    return maximize(reward, (balance[:equation_count] == 0).set_label("balance"), cp.sum(x) == 1)


@pytest.mark.parametrize("digits", [8, 10])
@pytest.mark.parametrize("seed", range(6))
@MAY_BE_UNCERTIFIED
def test_rounded_probabilities_are_ambiguous_or_correct(seed, digits):
    expected = build_markov_decision_problem(seed, digits, equation_count=4).solve(solver="HIGHS")
    problem = build_markov_decision_problem(seed, digits)
    certificate = solve(problem)
    if certificate.ok:
        assert problem.value == approx(expected, rel=1e-5)
        return
    assert re.match(r"the model is ambiguous: 'balance'\[\d\]", certificate.reason), certificate.reason
    exact_data_error, coarse_data_error = re.findall(r"With data_error=([\d.e-]+), ", certificate.reason)
    assert solve(problem, data_error=float(coarse_data_error)).ok
    assert problem.value == approx(expected, rel=1e-5)
    assert f"{problem.value:.5g}"[:-1] in certificate.reason
    assert certificate.lower <= problem.value * (1 + 1e-6)
    assert problem.value * (1 + 1e-6) <= certificate.upper * (1 + 2e-6)
    solve(problem, data_error=float(exact_data_error))
    assert problem.value < expected * (1 - 1e-6)


def test_certify_reports_ambiguous_rounded_probabilities():
    reasons = []
    for seed in range(6):
        problem = build_markov_decision_problem(seed, 8)
        problem.solve(solver="HIGHS")
        reasons.append(certify(problem).reason)
    assert any("ambiguous" in reason for reason in reasons)


@MAY_BE_UNCERTIFIED
def test_rounded_supplies_are_ambiguous():
    supplies = (np.sqrt(STOCKS) - np.sqrt(STOCKS).mean()).round(8)
    certificate = solve(build_ring_flow(supplies))
    assert not certificate.ok
    assert "ambiguous" in certificate.reason
    assert "infeasible" in certificate.reason
    problem = build_ring_flow(supplies)
    assert solve(problem, data_error=1e-7).ok
    assert problem.value == approx(compute_ring_flow_optimum(supplies))


def generate_problem(seed, has_roundoff):
    """Return a problem, its status and its optimum. `has_roundoff` adds implied rows and rounding errors."""
    rng, offset_rng = np.random.default_rng(seed), np.random.default_rng(seed + 1000)
    n, status = 6, ("optimal", "optimal", "optimal", "infeasible", "unbounded")[seed % 5]

    def add_roundoff(data):
        offset = offset_rng.uniform(1, 9, np.shape(data))
        return (data + offset + 0.1) - offset - 0.1 if has_roundoff else data

    optimal_x = rng.uniform(1, 2, n) * (np.arange(n) < 4)
    E, G = (rng.standard_normal(shape) * (rng.random(shape) < 0.8) for shape in ((2, n), (3, n)))
    slack, curvature = np.array([0, 0, 1.0]), seed % 2
    cost = -(rng.standard_normal(2) @ E + [1, 2, 0] @ G - (optimal_x == 0) + 2 * curvature * optimal_x)
    x, free = cp.Variable(n), cp.Variable(2)
    e, h, weights = add_roundoff(E @ optimal_x), add_roundoff(G @ optimal_x + slack), rng.dirichlet(np.ones(2))
    constraints = [add_roundoff(E) @ x == e, add_roundoff(G) @ x <= h, x >= add_roundoff(np.zeros(n))]
    if status == "infeasible":
        constraints.append(add_roundoff(G[0]) @ x >= h[0] + 1e-3)
    if has_roundoff:
        constraints += [
            add_roundoff(weights @ E) @ x == weights @ e,
            add_roundoff(E[0] / 3) @ x <= e[0] / 3,
            cp.sum(x - cp.mean(x)) == 0,
            sp.csr_array(0.1 * E[1:]) @ x + 0.2 * (E[1] @ x) >= 0.3 * e[1],
        ]
    slope = add_roundoff(np.array([0.7, -0.7])) + (status == "unbounded") * 1e-3
    objective = add_roundoff(cost) @ x + curvature * cp.sum_squares(x) + slope @ free + 50
    return (
        minimize(objective, *constraints, free[0] == free[1]),
        status,
        cost @ optimal_x + curvature * optimal_x @ optimal_x + 50,
    )


@pytest.mark.parametrize("seed", range(40))
def test_implied_constraints_and_cancellation_do_not_change_the_status(seed):
    for has_roundoff in (False, True):
        problem, status, optimum = generate_problem(seed, has_roundoff)
        certificate = solve(problem)
        assert certificate.ok, certificate.reason
        assert certificate.claim == status
        if status == "optimal":
            assert problem.value == approx(optimum, rel=1e-6)
        assert bool(conflicts(problem)) == (status == "infeasible")


def generate_degenerate_problem(seed):
    """Return a well-scaled problem with data in tenths, so that ties, dependent rows and empty interiors are common."""
    rng = np.random.default_rng(seed)
    n, m = rng.integers(2, 7), rng.integers(1, 6)
    x, A, point = cp.Variable(n), rng.integers(-5, 6, (m, n)) / 10, rng.integers(0, 4, n) / 10
    b, cost = A @ point + rng.choice([0, 0, 0.1, -0.1], m), rng.integers(-5, 6, n) / 10
    is_equation = rng.random(m) < 0.4
    constraints = [A[i] @ x == b[i] if is_equation[i] else A[i] @ x <= b[i] for i in range(m)]
    constraints.append(A.sum(axis=0) @ x <= sum(b))
    if rng.random() < 0.7:
        constraints.append(x >= 0)
    extra_term = [0, cp.norm1(x - point), cp.sum_squares(x[:2]), cp.max(A @ x) / 10][rng.integers(4)]
    return minimize(cost @ x + extra_term + 1, *constraints)


@pytest.mark.parametrize("batch", range(5))
def test_result_matches_two_solvers_that_agree(batch):
    comparison_count = 0
    for seed in range(20 * batch, 20 * (batch + 1)):
        try:
            expected, confirmation = (
                generate_degenerate_problem(seed).solve(solver=solver) for solver in ("HIGHS", "CLARABEL")
            )
        except cp.SolverError:
            continue
        if expected is not None and expected == approx(confirmation, rel=1e-6):
            comparison_count += 1
            problem = generate_degenerate_problem(seed)
            assert solve(problem).ok, seed
            assert problem.value == approx(expected, rel=1e-5), seed
    assert comparison_count >= 16


def test_float32_covariance_is_projected_to_the_nearest_semidefinite_matrix():
    returns = np.random.default_rng(0).standard_normal((8, 20)).astype(np.float32) / 100
    covariance, w = (returns.T @ returns).astype(float), cp.Variable(20, nonneg=True)
    assert -1e-9 < np.linalg.eigvalsh(covariance)[0] < -1e-12
    problem = cp.Problem(cp.Minimize(cp.quad_form(w, cp.psd_wrap(covariance)) + w[0] + 1e-3), [cp.sum(w) == 1])
    certificate = solve(problem)
    assert certificate.ok
    assert 1e-12 < certificate.backward_error < 1e-6
    assert "nearest semidefinite" in certificate.reason
    factored = cp.Problem(cp.Minimize(cp.sum_squares(returns.astype(float) @ w) + w[0] + 1e-3), problem.constraints)
    assert problem.value == approx(factored.solve(solver="CLARABEL"), rel=1e-5)
