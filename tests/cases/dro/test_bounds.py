"""The DRO bounds, compared exactly with optima of 50 digits. Without their rounding allowances they must fail."""

from decimal import Decimal, localcontext
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import cvxcases as cc
from cvxcases.cases.dro import bounds as dro_bounds
from cvxcases.cases.dro.bounds import Scores
from cvxcases.core import rounding

SEEDS = range(24)


@pytest.fixture(autouse=True)
def high_decimal_precision():
    with localcontext(prec=70):
        yield


def compute_optimum(s, rho):
    """Return the optimum and the inverse temperature `t`, by bisection. The optimum's error is quadratic in `t`'s."""
    max_score, rho = max(s), Decimal(rho)
    s = [score - max_score for score in s]
    low, high = Decimal("1e-30"), Decimal("1e30")
    for _ in range(95):
        t = (low * high).sqrt()
        weights = [(t * score).exp() for score in s]
        L = (sum(weights) / len(s)).ln()
        kl = t * sum(w * score for w, score in zip(weights, s, strict=True)) / sum(weights) - L
        low, high = (t, high) if kl < rho else (low, t)
    return max_score + min((rho + L) / t, 0), float(t)


class Instance(NamedTuple):
    """A batch `s` of one row, with its `optimum` and the optimal inverse temperature `t`."""

    s: np.ndarray
    rho: np.ndarray
    optimum: Decimal
    t: float


@cache
def generate_instance(seed):
    """Return scores with a maximum of zero, at a random scale. The last one is ordinary, very negative, or masked."""
    rng = np.random.default_rng(seed)
    s = -np.r_[0, rng.random(4), [1, 1e9, np.inf][seed % 3]] * 10.0 ** rng.integers(-6, 6)
    rho = [1e-14, 1e-4, 0.5, 1.6][seed % 4]
    optimum, t = compute_optimum([Decimal(score) for score in s if score > -np.inf], rho)
    return Instance(s[None], np.array([rho]), optimum, t)


def compute_bounds(seed, t_factor=1.0):
    """Return `[lower, upper]` at `t_factor` times the optimal inverse temperature."""
    s, rho, _, t = generate_instance(seed)
    scores = Scores(s, np.isfinite(s))
    lower, upper, _ = scores.compute_row_bounds(rho, np.array([t * t_factor]))
    return [*map(Decimal, scores.compute_mean_bounds(lower, upper))]


def is_log_mean_exp_enclosed(seed):
    s, _, _, t = generate_instance(seed)
    z = t * s[np.isfinite(s)]
    L = Scores(z[None]).enclose_log_mean_exp(np.ones(1), np.exp(z).sum(keepdims=True), np.arange(1))
    expected = (sum(Decimal(entry).exp() for entry in z) / len(z)).ln()
    return abs(expected - Decimal(L.value[0])) <= Decimal(L.radius[0])


def is_logit_rounding_enclosed(seed):
    """All the probability is on the highest score, so the only rounding error is in computing it from the logits."""
    label_logit, other_logit, margin = np.sort(np.random.default_rng(seed).random(3)) * [-1, 1, 1e3]
    problem = cc.dro_cross_entropy([label_logit, other_logit], 1.0, labels=0, margin=margin)
    problem.solve()
    certificate = cc.certify(problem)
    optimum = Decimal(other_logit) - Decimal(label_logit) + Decimal(margin)
    return Decimal(certificate.lower) <= optimum <= Decimal(certificate.upper)


BOUND_CHECKS = {
    "lower": lambda seed: compute_bounds(seed)[0] <= generate_instance(seed).optimum,
    "upper": lambda seed: compute_bounds(seed)[1] >= generate_instance(seed).optimum,
    "log mean exp": is_log_mean_exp_enclosed,
    "logits": is_logit_rounding_enclosed,
}


@pytest.mark.parametrize("name", BOUND_CHECKS)
def test_bound_holds_only_with_rounding_allowance(name, monkeypatch):
    assert all(map(BOUND_CHECKS[name], SEEDS))
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert not all(map(BOUND_CHECKS[name], SEEDS))


def test_lower_bound_holds_only_with_underflow_allowance(monkeypatch):
    """At `t = 1` the second weight underflows to zero, although its exact probability is positive."""

    def compute_lower_bound():
        return Scores(np.array([[0.0, -800.0]])).compute_row_bounds(np.ones(1), np.ones(1)).lower[0]

    expected_score = -800 / (1 + Decimal(800).exp())
    assert Decimal(compute_lower_bound()) <= expected_score
    monkeypatch.setattr(dro_bounds, "UNDERFLOW_ALLOWANCE", 0.0)
    assert Decimal(compute_lower_bound()) > expected_score


def test_numpy_exp_and_log_have_assumed_accuracy():
    x = -np.geomspace(1e-12, 700, 200)
    y = np.expm1(x[x > -1])
    for actual, expected in [
        *zip(np.exp(x), (Decimal(v).exp() for v in x), strict=True),
        *zip(np.expm1(x), (Decimal(v).exp() - 1 for v in x), strict=True),
        *zip(np.log(-x), (Decimal(-v).ln() for v in x), strict=True),
        *zip(np.log1p(y), ((Decimal(v) + 1).ln() for v in y), strict=True),
    ]:
        assert abs(Decimal(actual) / expected - 1) <= rounding.gamma(dro_bounds.LIBRARY_ROUNDING_COUNT)


@pytest.mark.parametrize("t_factor", [0, 1e-9, 0.5, 1 + 1e-9, 3, np.inf, np.nan, -1])
def test_bounds_hold_at_any_temperature(t_factor):
    for seed in SEEDS:
        lower, upper = compute_bounds(seed, t_factor)
        assert lower <= generate_instance(seed).optimum <= upper


@pytest.mark.parametrize("builder", [cc.dro_cross_entropy, cc.dro_cross_entropy_dual])
def test_certificate_bounds_contain_optimum(builder):
    for s, rho, optimum, _ in map(generate_instance, SEEDS):
        problem = builder(s, rho)
        problem.solve()
        certificate = cc.certify(problem)
        assert certificate.ok
        assert Decimal(certificate.lower) <= optimum <= Decimal(certificate.upper)


@pytest.mark.parametrize("target_loss", [0, *10.0 ** np.arange(-12, -1)])
@pytest.mark.parametrize("builder", [cc.dro_cross_entropy, cc.dro_cross_entropy_dual])
def test_loss_is_certified_when_terms_cancel(builder, target_loss):
    """The tolerance is relative while rounding errors allow it. A smaller loss is certified as about zero."""
    s = np.array([0.0, 1.0, 2.0])
    s += target_loss - float(compute_optimum([*map(Decimal, s)], 0.2)[0])
    optimum, _ = compute_optimum([*map(Decimal, s)], 0.2)
    problem = builder(s, 0.2)
    problem.solve()
    certificate = cc.certify(problem)
    assert certificate.ok
    assert problem.solver_stats.solver_name == "CVXCASES"
    assert Decimal(certificate.lower) <= optimum <= Decimal(certificate.upper)
    if target_loss >= 1e-7:
        assert problem.value == pytest.approx(float(optimum), rel=1e-6, abs=0)
        assert "about zero" not in certificate.reason


def test_very_negative_score_does_not_loosen_tolerance():
    problem = cc.dro_cross_entropy_dual([1.0, -1e9], 1.0)
    problem.solve()
    problem.var_dict["level"].value += 1e-4
    assert not cc.certify(problem).ok
