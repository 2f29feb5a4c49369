"""The dual-norm bounds, compared exactly with the optimum. Without their rounding allowances they must fail."""

from fractions import Fraction
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import cvxcases as cc
from cvxcases._utils.linalg import compute_gram
from cvxcases.cases.dual_norm.bounds import DualNormBounds, bound_min_norm_solution
from cvxcases.cases.dual_norm.row_space_reduction import build_preconditioner
from cvxcases.core import rounding
from cvxcases.core.rounding import Enclosure

to_fractions = np.vectorize(Fraction, otypes=[object])
SEEDS = range(40)


def solve_2_by_2(M, b):
    (p, q), (r, s) = M
    return np.array([s * b[0] - q * b[1], p * b[1] - r * b[0]]) / (p * s - q * r)


class Instance(NamedTuple):
    """The optimum is `residual_norm + sqrt(penalty_squared)`, and `(x, u)` is the solution, rounded to floats."""

    A: np.ndarray
    y: np.ndarray
    mu: float
    x: np.ndarray
    u: np.ndarray
    residual_norm: Fraction
    penalty_squared: Fraction

    def compare_with_optimum(self, bound):
        """Return a number with the sign of `bound - optimum`."""
        penalty = Fraction(bound) - self.residual_norm
        return penalty * abs(penalty) - self.penalty_squared


@cache
def generate_wide_instance(seed):
    """Return an instance with two rows, and a `mu` so small that the minimum-norm exact fit is optimal."""
    rng = np.random.default_rng(seed)
    A, y, mu = rng.standard_normal((2, 9)), rng.standard_normal(2), 10.0 ** rng.integers(-14, -1)
    weights = solve_2_by_2(to_fractions(A) @ to_fractions(A).T, to_fractions(y))
    x = weights @ to_fractions(A)
    u = -mu * weights.astype(float) / float(x @ x) ** 0.5
    return Instance(A, y, mu, x.astype(float), u, Fraction(0), Fraction(mu) ** 2 * (x @ x))


@cache
def generate_tall_instance(seed):
    """Return a line fit to seven points, with a `mu` so small that the optimum is at a vertex.

    If `seed` is odd, the abscissas are Unix timestamps, which makes `A` ill conditioned.
    """
    rng = np.random.default_rng(seed)
    A, y, mu = np.c_[1.7e9 * (seed % 2) + 99 * rng.random(7), np.ones(7)], rng.standard_normal(7), 1e-16
    for rows in map(list, combinations(range(7), 2)):
        x = solve_2_by_2(to_fractions(A[rows]), to_fractions(y[rows]))
        r = to_fractions(A) @ x - to_fractions(y)
        u = to_fractions(np.sign(r.astype(float)))
        penalty_gradient = to_fractions(mu * x.astype(float) / float(x @ x) ** 0.5)
        u[rows] = solve_2_by_2(to_fractions(A[rows]).T, -u @ to_fractions(A) - penalty_gradient)
        if max(abs(u[rows])) < 1:
            return Instance(A, y, mu, x.astype(float), u.astype(float), sum(abs(r)), Fraction(mu) ** 2 * (x @ x))
    raise AssertionError(f"No vertex is optimal for seed={seed}.")


def generate_instances(seeds):
    return [*map(generate_wide_instance, seeds), *map(generate_tall_instance, seeds)]


def compute_all_bounds(instance, matrix_format=np.asarray, perturbation=0.0):
    """Return each bound by name, at the solution with a relative `perturbation` of each entry."""
    rng = np.random.default_rng(0)
    A, y, mu, x, u = instance[:5]
    x, u = (vector * (1 + perturbation * rng.standard_normal(len(vector))) for vector in (x, u))
    u = np.clip(u, -1, 1)
    bounds = DualNormBounds(matrix_format(A), y)
    return {
        "upper": bounds.compute_upper_bound(mu, x, bounds.enclose_residual(x)),
        "upper, precise": bounds.compute_upper_bound(mu, x, bounds.enclose_residual_precisely(x)),
        "upper, exact fit": bounds.compute_exact_fit_upper_bound(mu, x, bounds.enclose_residual(x)),
        "lower": bounds.compute_lower_bound(mu, u, bounds.compute_transposed_product(u)[1]),
        "lower, precise": bounds.compute_lower_bound(mu, u, bounds.bound_product_norm_precisely(u)),
        "lower, corrected": bounds.compute_corrected_lower_bound(mu, x, u),
        "lower, preconditioned": bounds.compute_corrected_lower_bound(mu, x, u, build_preconditioner(A, mu)),
    }


def find_invalid_bounds(**options):
    """Return the names of the bounds that are on the wrong side of the optimum for at least one instance."""
    invalid_names = set()
    with np.errstate(invalid="ignore"):
        for instance in generate_instances(SEEDS):
            for name, bound in compute_all_bounds(instance, **options).items():
                expected_sign = 1 if name.startswith("upper") else -1
                if np.isfinite(bound) and instance.compare_with_optimum(bound) * expected_sign < 0:
                    invalid_names.add(name)
    return invalid_names


@pytest.mark.parametrize("matrix_format", [np.asarray, sp.csr_array])
def test_bounds_hold_only_with_rounding_allowance(matrix_format, monkeypatch):
    assert not find_invalid_bounds(matrix_format=matrix_format)
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert find_invalid_bounds(matrix_format=matrix_format) == set(compute_all_bounds(generate_wide_instance(0)))


@pytest.mark.parametrize("perturbation", [1e-13, 1e-6, 1])
def test_bounds_hold_at_perturbed_points(perturbation):
    assert not find_invalid_bounds(perturbation=perturbation)


@pytest.mark.parametrize("builder", [cc.dual_norm_socp, cc.dual_norm_socp_dual])
def test_certificate_bounds_contain_exact_optimum(builder):
    for instance in generate_instances(range(10)):
        problem = builder(instance.A, instance.y, instance.mu)
        problem.solve()
        certificate = cc.certify(problem)
        assert certificate.ok
        assert instance.compare_with_optimum(certificate.lower) <= 0
        assert instance.compare_with_optimum(certificate.upper) >= 0


def is_min_norm_bound_valid(seed, actual_error=0.0, declared_error=0.0):
    """Check the bound on two nearly parallel columns with an `actual_error`, which is reported as `declared_error`."""
    rng = np.random.default_rng(seed)
    M = rng.standard_normal((5, 1)) + 1e-5 * rng.standard_normal((5, 2))
    e = rng.standard_normal(2)
    gram = compute_gram(M + actual_error * rng.uniform(-0.4, 0.4, M.shape))
    bound = bound_min_norm_solution(gram, 5, Enclosure(e, 0 * e), np.full(2, declared_error))
    exact_M, exact_e = to_fractions(M), to_fractions(e)
    return bound == np.inf or Fraction(bound) ** 2 >= exact_e @ solve_2_by_2(exact_M.T @ exact_M, exact_e)


def test_min_norm_bound_holds_only_with_both_allowances(monkeypatch):
    assert all(map(is_min_norm_bound_valid, SEEDS))
    assert all(is_min_norm_bound_valid(seed, actual_error=1e-8, declared_error=1e-8) for seed in SEEDS)
    assert not all(is_min_norm_bound_valid(seed, actual_error=1e-8) for seed in SEEDS)
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert not all(map(is_min_norm_bound_valid, SEEDS))


def test_min_norm_bound_is_infinite_for_dependent_columns():
    for seed in SEEDS:
        M = np.random.default_rng(seed).integers(-9, 9, (6, 2)) @ [[1.0, 0, 3], [0, 1, 7]]
        assert bound_min_norm_solution(compute_gram(M), 6, Enclosure(np.ones(3), np.zeros(3))) == np.inf
