"""The enclosing ball's bounds, compared exactly with the optimum. Without their rounding allowances they must fail."""

from fractions import Fraction

import numpy as np
import pytest

import cvxcases as cc
from cvxcases.cases.ball.bounds import Balls
from cvxcases.core import rounding

to_fractions = np.vectorize(Fraction, otypes=[object])


def generate_instance(seed):
    """Return two support balls and four interior ones, at a random scale and offset, and the random generator."""
    rng = np.random.default_rng(seed)
    support_centers = rng.standard_normal((2, 6))
    interior_centers = support_centers.mean(axis=0) + 0.01 * rng.standard_normal((4, 6))
    centers = np.r_[support_centers, interior_centers] + rng.choice([0, 3, 1e6])
    scale = 10.0 ** rng.integers(-9, 9)
    return Balls(scale * centers, scale * rng.random(6) * rng.choice([0, 0.1])), rng


def compare_with_optimum(radius, balls):
    """Return a number with the sign of `radius - optimum`. The optimum is `(|x_0 - x_1| + rho_0 + rho_1) / 2`."""
    distance = 2 * Fraction(radius) - sum(to_fractions(balls.radii[:2]))
    axis = to_fractions(balls.centers[0]) - to_fractions(balls.centers[1])
    return distance * abs(distance) - axis @ axis


def compute_bounds(balls, rng, perturbation=0.0):
    """Return `(lower, upper)` at the closed-form solution, with a relative `perturbation` of each component."""
    axis = balls.centers[0] - balls.centers[1]
    distance = np.linalg.norm(axis)
    center = balls.centers[1] + axis / distance * (distance + balls.radii[0] - balls.radii[1]) / 2
    center += perturbation * distance * rng.standard_normal(6)
    u = np.array([axis, -axis]) / (2 * distance) + perturbation * rng.standard_normal((2, 6))
    lam = 0.5 + perturbation * rng.standard_normal(2)
    upper, _ = balls.compute_upper_bound(center)
    return balls.compute_lower_bound(center, upper, np.arange(2), lam, u), upper


def is_distance_overestimated(balls, rng):
    center = balls.centers[0] * (1 + 1e-9 * rng.standard_normal(6))  # the terms of the expanded square cancel here
    distances, _ = Balls(balls.centers, 0 * balls.radii).estimate_required_radii(center - balls.origin)
    offset = to_fractions(balls.centers[0]) - to_fractions(center)
    return np.isfinite(distances[0]) and Fraction(distances[0]) ** 2 >= offset @ offset


BOUND_CHECKS = {
    "lower": lambda balls, rng: compare_with_optimum(compute_bounds(balls, rng)[0], balls) <= 0,
    "upper": lambda balls, rng: compare_with_optimum(compute_bounds(balls, rng)[1], balls) >= 0,
    "estimate": is_distance_overestimated,
}


@pytest.mark.parametrize("name", BOUND_CHECKS)
def test_bound_holds_only_with_rounding_allowance(name, monkeypatch):
    assert all(BOUND_CHECKS[name](*generate_instance(seed)) for seed in range(100))
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    with np.errstate(invalid="ignore"):
        assert not all(BOUND_CHECKS[name](*generate_instance(seed)) for seed in range(100))


@pytest.mark.parametrize("perturbation", [1e-12, 1e-6, 0.1, 10])
def test_bounds_hold_at_perturbed_points(perturbation):
    for balls, rng in map(generate_instance, range(50)):
        lower, upper = compute_bounds(balls, rng, perturbation)
        assert compare_with_optimum(lower, balls) <= 0
        assert compare_with_optimum(upper, balls) >= 0


@pytest.mark.parametrize("builder", [cc.enclosing_ball, cc.enclosing_ball_dual])
def test_certificate_bounds_contain_exact_optimum(builder):
    for balls, _ in map(generate_instance, range(20)):
        problem = builder(balls.centers, balls.radii)
        problem.solve()
        certificate = cc.certify(problem)
        assert certificate.ok
        assert compare_with_optimum(certificate.lower, balls) <= 0
        assert compare_with_optimum(certificate.upper, balls) >= 0
