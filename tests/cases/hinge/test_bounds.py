"""The hinge bounds contain exact rational optima with zero tolerance, and fail without their rounding allowances."""

import itertools
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial

import numpy as np
import pytest
import scipy.sparse as sp

import cvxcases as cc
from cvxcases.cases.hinge import bounds
from cvxcases.cases.hinge.bounds import CenteredSamples, HingeMultipliers, HingeProblem, WorstCaseHingeProblem
from cvxcases.core import rounding
from cvxcases.core.rounding import Enclosure

to_fractions = np.vectorize(Fraction, otypes=[object])
# The arguments of each kind of problem. Those with `C` are SVMs, and the others are robust classifiers.
SETTINGS = {
    "svm": {"C": 0.3},
    "hard margin": {"C": 1e7},
    "ridge": {"epsilon": 0.1, "ridge": 0.07},
    "ridge, no intercept": {"epsilon": 0.1, "ridge": 0.07, "fit_intercept": False},
    "bits": {"epsilon": 0.03, "bits": 4},
    "ridge and bits": {"epsilon": 0.03, "bits": 4, "ridge": 0.01},
    "linear program": {"epsilon": 0.1},
}


def generate_data(seed, kind):
    """Return `X`, `y` and the sample weights. Some seeds add an offset to a column."""
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((14, 3)), np.resize([1.0, -1.0], 14)
    X[:, 0] += y * (3 if kind == "hard margin" else 0.4)
    if seed % 3 == 1 and "C" in SETTINGS[kind]:
        X[:, 1] += 1e7
    if seed % 3 == 2:
        X[:, 2] += 30
    return X, y, rng.uniform(0.1, 2, 14)


def build_solved_problem(seed, kind, is_dual=False, matrix_type=np.asarray, **solve_options):
    X, y, sample_weight = generate_data(seed, kind)
    if "C" in SETTINGS[kind]:
        builder = cc.svm_dual if is_dual else cc.svm_primal
    else:
        builder = cc.robust_classifier_dual if is_dual else cc.robust_classifier
    problem = builder(matrix_type(X), y, sample_weight=sample_weight, **SETTINGS[kind])
    problem.solve(**solve_options)
    return problem


def solve_rational_system(A, b):
    """Return the solution of `A x = b`, by Gauss-Jordan elimination on fractions."""
    M = np.c_[A, b]
    for k in range(len(M)):
        pivot = k + np.flatnonzero(M[k:, k])[0]
        M[[k, pivot]] = M[[pivot, k]]
        M[k] = M[k] / M[k, k]
        M -= np.outer(M[:, k] * (np.arange(len(M)) != k), M[k])
    return M[:, -1]


@cache
def compute_exact_optimum(seed, kind):
    """Solve the KKT equations in fractions on the active set of a floating-point solution, and check each condition."""
    X, y, sample_weight = map(to_fractions, generate_data(seed, kind))
    settings = SETTINGS[kind]
    epsilon = Fraction(settings.get("epsilon", 0))
    ridge = Fraction(settings.get("ridge", "C" in settings))  # an SVM has a ridge of 1
    cost = sample_weight * Fraction(settings["C"]) if "C" in settings else sample_weight / sample_weight.sum()
    c = 1 + epsilon * abs(X).sum(axis=1)
    limit = epsilon * (2 ** settings.get("bits", 99) - 2) or Fraction(2**99)  # never active without bits
    Z = y[:, None] * (np.c_[X, to_fractions(np.ones(len(y)))] if settings.get("fit_intercept", True) else X)

    # The active set. `u` holds the weights and the intercept.
    result = build_solved_problem(seed, kind).result
    u = to_fractions(np.append(result.weights, result.intercept)[: Z.shape[1]])
    r = c - Z @ u
    is_weight = np.arange(len(u)) < X.shape[1]
    is_at_limit = is_weight & (abs(u) > limit * (1 - 1e-7))
    is_on_margin = abs(r) < 1e-6

    # The KKT equations in the variables that are not at a bound.
    alpha = cost * (r > 1e-6)
    u = limit * np.sign(u) * is_at_limit
    F = Z[is_on_margin][:, ~is_at_limit]
    zero_block = to_fractions(np.zeros((len(F), len(F))))
    kkt_matrix = np.block([[np.diag(ridge * is_weight[~is_at_limit]), -F.T], [F, zero_block]])
    rhs = np.r_[alpha @ Z[:, ~is_at_limit], (c - Z @ u)[is_on_margin]]
    solution = solve_rational_system(to_fractions(kkt_matrix), rhs)
    u[~is_at_limit], alpha[is_on_margin] = np.split(solution, [F.shape[1]])

    r = c - Z @ u
    g = alpha @ Z - ridge * is_weight * u
    assert all(alpha >= 0)
    assert all(alpha <= cost)
    assert all(alpha * r == cost * np.maximum(r, 0))
    assert all(abs(u[is_weight]) <= limit)
    assert all(g * u >= 0)
    assert not any(g[~is_at_limit])
    return ridge * (is_weight * u) @ u / 2 + alpha @ r


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("seed", range(3))
def test_bounds_contain_exact_optimum(seed, kind):
    for options in (
        {},
        {"is_dual": True, "matrix_type": sp.csr_array},
        {"solver": "CLARABEL"},
        {"is_dual": True, "solver": "SCS", "max_iters": 500},
    ):
        problem = build_solved_problem(seed, kind, **options)
        if problem.status not in ("optimal", "optimal_inaccurate"):
            assert "solver" in options
            continue
        certificate = cc.certify(problem)
        assert Fraction(certificate.lower) <= compute_exact_optimum(seed, kind) <= Fraction(certificate.upper)
        assert certificate.backward_error <= (1e-15 if kind == "linear program" else 0)
        if "solver" not in options:
            assert certificate.ok
            assert certificate.gap < 1e-8


def test_both_bounds_fail_without_rounding_allowances(monkeypatch):
    optima = {(seed, kind): compute_exact_optimum(seed, kind) for seed in range(3) for kind in SETTINGS}
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    results = [(cc.certify(build_solved_problem(*case)), optimum) for case, optimum in optima.items()]
    assert any(Fraction(certificate.lower) > optimum for certificate, optimum in results)
    assert any(Fraction(certificate.upper) < optimum for certificate, optimum in results)


def test_svm_bound_does_not_rely_on_nearly_satisfied_dual_equation():
    y = np.array([1, -1, -1, 1, 1, -1])
    large_column = np.arange(6) * 2.0**48
    problem = cc.svm_primal(np.c_[large_column, large_column + y], y)
    problem.solve()
    certificate = cc.certify(problem)
    assert certificate.lower <= 1 <= certificate.upper
    assert certificate.backward_error == 0
    assert certificate.ok
    assert problem.result.weights == pytest.approx([-1, 1])


@pytest.mark.parametrize("solver", [None, "SCS"])
def test_bounds_contain_optimum_with_tiny_class_weight(solver):
    problem = cc.svm_dual([[1], [-1]], [1, 0], 1e-6, sample_weight=[1, 1e-8])
    alpha = Fraction(1e-6) * Fraction(1e-8)
    problem.solve(solver=solver)
    certificate = cc.certify(problem)
    assert Fraction(certificate.lower) <= 2 * alpha - 2 * alpha**2 <= Fraction(certificate.upper)
    if solver is None:
        assert certificate.ok


# Each lemma in isolation, on data for which its own rounding allowance is the decisive one.
rng = np.random.default_rng(0)
Y, ONES, ALPHA = np.resize([1.0, -1.0], 40), np.ones(40), rng.random(40)
ROWS, SHIFT, W = rng.standard_normal((40, 3)) / 7, np.array([0.3, 0.0, 0.9]), np.array([0.7, -1.3, 0.4])
EXACT_CENTERED_ROWS = to_fractions(ROWS) - to_fractions(SHIFT)
EXACT_SIGNED_ALPHA = to_fractions(ALPHA * Y)


def contains_value(enclosure, exact_value):
    return np.all(abs(to_fractions(enclosure.value) - exact_value) <= to_fractions(enclosure.radius))


def is_score_enclosure_valid(max_radius):
    scores = CenteredSamples(ROWS, Y, SHIFT).enclose_scores(W, max_radius)
    return contains_value(scores, EXACT_CENTERED_ROWS @ to_fractions(W))


def is_row_combination_enclosure_valid():
    combination = CenteredSamples(ROWS, Y, SHIFT).enclose_row_combination(ALPHA)
    return contains_value(combination, EXACT_SIGNED_ALPHA @ EXACT_CENTERED_ROWS)


def is_precise_row_combination_enclosure_valid():
    samples = CenteredSamples(ROWS, Y, 1e3 * SHIFT)
    combination, _ = samples.enclose_precise_row_combination(np.arange(40), np.full(40, 0.1))
    return contains_value(combination, to_fractions(0.1 * Y) @ to_fractions(ROWS))


def is_residual_enclosure_valid():
    problem = HingeProblem(CenteredSamples(ROWS, Y, None), ONES, ONES)
    residuals = problem.enclose_centered_residuals(Enclosure(ALPHA, 0.0), Enclosure(0.3, 0.0))
    return contains_value(residuals, 1 - to_fractions(ALPHA) - to_fractions(Y) * Fraction(0.3))


def is_primal_objective_bound_valid():
    cost = ALPHA[:3]
    return all(
        Fraction(bounds.bound_primal_objective(0.1, r, ONES[:3], cost))
        >= Fraction(0.1) + to_fractions(cost) @ to_fractions(np.maximum(r, 0))
        for r in ROWS
    )


def is_conjugate_bound_valid():
    problem = HingeProblem(CenteredSamples(ROWS, Y, None), ONES, ONES, ridge=0.3)
    return all(
        Fraction(problem.bound_conjugate(v)) >= to_fractions(v) @ to_fractions(v) / 2 / Fraction(0.3) for v in abs(ROWS)
    )


def is_dual_objective_bound_valid():
    """With `X = 0`, the dual objective is `c.alpha`, whose terms nearly cancel here."""
    samples = CenteredSamples(np.zeros((2, 1)), Y[:2], None)
    c = np.array([1e6 + 1, -1e6])
    for entry in ALPHA:
        alpha = np.full(2, entry)
        problem = HingeProblem(samples, c, cost=alpha, has_intercept=False)
        lower = HingeMultipliers(problem, alpha).compute_lower_bound()
        if Fraction(lower) > to_fractions(c) @ to_fractions(alpha):
            return False
    return True


def is_multiplier_balance_exact():
    alpha = bounds.balance_multipliers(3 * ALPHA - 1, ONES, Y)
    is_in_box = alpha.min() >= 0 and alpha.max() <= 1
    return to_fractions(alpha) @ to_fractions(Y) == 0 and is_in_box and alpha.sum() > 10


def is_corner_loss_bound_valid():
    """The perturbations of the two features are large, and nearly cancel at two of the corners."""
    X = np.c_[1e8 + ALPHA, -1e8 + ALPHA[::-1]]
    problem = WorstCaseHingeProblem(HingeProblem(CenteredSamples(X, Y, None), ONES, ONES), 0.1)
    loss_bounds = problem.bound_corner_losses(np.zeros(2), 0.0)
    signs = to_fractions(bounds.decode_corners(np.arange(4), 2))
    exact_losses = np.maximum(1 - Fraction(0.1) * signs @ to_fractions(X.T * Y), 0).sum(axis=1)
    return all(to_fractions(loss_bounds) >= exact_losses)


def get_zero_allowance(*_):
    return 0.0


def skip_rounding(value, _):
    return value


# For each lemma: its check, and the module, attribute name and replacement that remove its rounding allowance.
LEMMAS = {
    "scores": (partial(is_score_enclosure_valid, np.inf), bounds, "gamma", get_zero_allowance),
    "centering in precise scores": (partial(is_score_enclosure_valid, 0.0), bounds, "gamma", get_zero_allowance),
    "row combination": (is_row_combination_enclosure_valid, bounds, "bound_norm", get_zero_allowance),
    "precise row combination": (is_precise_row_combination_enclosure_valid, rounding, "gamma", get_zero_allowance),
    "residuals": (is_residual_enclosure_valid, bounds, "gamma", get_zero_allowance),
    "primal objective": (is_primal_objective_bound_valid, bounds, "round_up", skip_rounding),
    "conjugate": (is_conjugate_bound_valid, bounds, "round_up", skip_rounding),
    "dual objective": (is_dual_objective_bound_valid, bounds, "gamma", get_zero_allowance),
    "balance": (is_multiplier_balance_exact, bounds, "compute_exact_grid_spacing", lambda _: 2.0**-200),
    "corner losses": (is_corner_loss_bound_valid, bounds, "bound_sum_error", get_zero_allowance),
}


@pytest.mark.parametrize("lemma", LEMMAS)
def test_lemma_holds_only_with_its_rounding_allowance(lemma, monkeypatch):
    is_valid, module, attribute_name, replacement = LEMMAS[lemma]
    assert is_valid()
    monkeypatch.setattr(module, attribute_name, replacement)
    assert not is_valid()


def test_dual_equation_is_checked_componentwise():
    X, y = np.array([[1e9, 1.0], [1e9, 1 + 1e-13]]), Y[:2]
    problem = HingeProblem(CenteredSamples(X, y, None), ONES[:2], ONES[:2], ridge=0.0)
    multipliers = HingeMultipliers(problem, ONES[:2])
    assert multipliers.apply_correction(np.zeros(2))
    assert multipliers.backward_error == pytest.approx(5e-14, rel=0.01)
    # The classes are separable, so the optimum is 0.
    assert multipliers.compute_lower_bound() == 0
    assert multipliers.compute_perturbed_lower_bound(np.zeros(2)) == 0

    identical_samples = CenteredSamples(X[[0, 0]], y, None)
    multipliers = HingeMultipliers(replace(problem, samples=identical_samples), ONES[:2])
    assert multipliers.apply_correction(np.zeros(2))
    assert 2 - 1e-14 < multipliers.compute_perturbed_lower_bound(np.zeros(2)) <= 2


def test_infeasible_correction_is_rejected_or_scaled_into_box():
    problem = HingeProblem(CenteredSamples(np.zeros((2, 1)), Y[:2], None), ONES[:2], ONES[:2])
    multipliers = HingeMultipliers(problem, ONES[:2])
    for correction in ([1e-30, 0], [-2.0, -2.0], [np.nan, np.nan]):
        assert not multipliers.apply_correction(np.array(correction))
    assert multipliers.apply_correction(np.full(2, 0.5))
    assert multipliers.compute_lower_bound() <= 2


@pytest.mark.parametrize("solver", [None, "CLARABEL"])
@pytest.mark.parametrize("seed", range(4))
def test_exact_classifier_bounds_contain_optimum_with_one_feature(seed, solver):
    """The optimum is at a breakpoint of a hinge in `w`, or where the losses of the two corners intersect."""
    x = np.random.default_rng(seed).standard_normal(8) + 0.3 * Y[:8]
    epsilon = Fraction(0.3)
    z = to_fractions(x * Y[:8])

    def compute_loss(w):
        return np.maximum(1 - z * w, 0).mean()

    def compute_corner_difference(w):
        return compute_loss(w + epsilon) - compute_loss(w - epsilon)

    breakpoints = sorted([*(1 / z + epsilon), *(1 / z - epsilon)])
    intersections = []
    for left, right in itertools.pairwise(breakpoints):
        left_difference, right_difference = compute_corner_difference(left), compute_corner_difference(right)
        if left_difference != right_difference:
            intersections.append(left + (right - left) * left_difference / (left_difference - right_difference))
    optimum = min(max(compute_loss(w + epsilon), compute_loss(w - epsilon)) for w in breakpoints + intersections)

    problem = cc.robust_classifier_exact(x[:, None], Y[:8], 0.3, fit_intercept=False)
    problem.solve(solver=solver)
    certificate = cc.certify(problem)
    assert certificate.ok
    assert Fraction(certificate.lower) <= optimum <= Fraction(certificate.upper)
