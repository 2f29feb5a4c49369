"""Variable attributes, deep and shared expression trees, and the conditioning of the chosen conic forms."""

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx
from scipy.optimize import brentq
from scipy.special import rel_entr, softmax

from cvxcases import conflicts, shadow_prices, solve
from cvxcases._utils.linalg import to_dense
from cvxcases.canonicalization.canonical_problem import canonicalize_problem

TARGET = np.array([[1.0, -2.0, 0.5], [4.0, -1.0, 2.0], [-3.0, 0.7, 1.5]])
COMPLEX_TARGET = TARGET + 1j * TARGET[::-1]


def clip_eigenvalues(matrix, lower, upper):
    eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return eigenvectors * np.clip(eigenvalues, lower, upper) @ eigenvectors.T


# For each attribute, its arguments, a target, and the projection of the target onto the attribute's set.
PROJECTIONS = {
    "nonneg": ({"nonneg": True}, TARGET, np.maximum(TARGET, 0)),
    "nonpos": ({"nonpos": True}, TARGET, np.minimum(TARGET, 0)),
    "pos": ({"pos": True}, TARGET, np.maximum(TARGET, 0)),
    "neg": ({"neg": True}, TARGET, np.minimum(TARGET, 0)),
    "bounds": ({"bounds": [-1, np.abs(TARGET.T)]}, TARGET, np.clip(TARGET, -1, np.abs(TARGET.T))),
    "symmetric": ({"symmetric": True}, TARGET, (TARGET + TARGET.T) / 2),
    "diag": ({"diag": True}, TARGET, np.diag(np.diag(TARGET))),
    "sparsity": ({"sparsity": np.triu_indices(3, 1)}, TARGET, np.triu(TARGET, 1)),
    "PSD": ({"PSD": True}, TARGET, clip_eigenvalues(TARGET, 0, np.inf)),
    "NSD": ({"NSD": True}, TARGET, clip_eigenvalues(TARGET, -np.inf, 0)),
    "complex": ({"complex": True}, COMPLEX_TARGET, COMPLEX_TARGET),
    "imag": ({"imag": True}, COMPLEX_TARGET, 1j * COMPLEX_TARGET.imag),
    "hermitian": ({"hermitian": True}, COMPLEX_TARGET, (COMPLEX_TARGET + COMPLEX_TARGET.conj().T) / 2),
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_nearest_variable_is_the_projection_onto_its_attribute(name):
    attributes, target, expected = PROJECTIONS[name]
    X = cp.Variable((3, 3), **attributes)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(X - target) + 1))
    assert solve(problem, tol=1e-9).ok
    assert problem.value == approx(np.sum(np.abs(expected - target) ** 2) + 1, rel=1e-8)
    assert to_dense(X.value) == approx(expected, abs=1e-3)


def test_chain_of_10000_additions_is_solved():
    x = cp.Variable(100, bounds=[1, 2])
    total = 0
    for index in range(10_000):
        total += x[index % 100]
    problem = cp.Problem(cp.Minimize(total))
    assert solve(problem).ok
    assert problem.value == approx(10_000)


def test_shared_subexpression_is_canonicalized_once():
    x = cp.Variable(5)
    norm = cp.norm(x - 1)
    problem = cp.Problem(cp.Minimize(norm), [norm <= bound for bound in range(1, 21)])
    assert canonicalize_problem(problem).program.c.size == x.size + 1


@pytest.mark.parametrize("atom", [cp.rel_entr, cp.kl_div])
def test_relative_entropy_to_a_prior_with_tiny_tails_matches_exponential_tilting(atom):
    support = np.linspace(-12, 12, 241)
    log_prior = -(support**2) / 2
    prior = softmax(log_prior)
    tilt = brentq(lambda t: softmax(log_prior + t * support) @ support - 2.5, 0, 10, xtol=1e-14)
    expected = rel_entr(softmax(log_prior + tilt * support), prior).sum()
    p = cp.Variable(support.size)
    problem = cp.Problem(cp.Minimize(cp.sum(atom(p, prior))), [cp.sum(p) == 1, support @ p == 2.5])
    assert solve(problem).ok
    assert problem.value == approx(expected, rel=1e-6)


def test_long_conflict_through_norms_has_every_step():
    """A state that moves by at most 1 in each of 30 steps cannot reach 30.5, and can if any constraint is removed."""
    x, u = cp.Variable(31), cp.Variable((30, 2))
    constraints = [x[0] == 0, x[30] >= 30.5]
    for t in range(30):
        constraints += [x[t + 1] == x[t] + u[t, 0], cp.norm(u[t], "inf") <= 1]
    redundant = [x[t] <= 100 for t in range(31)]
    (conflict,) = conflicts(cp.Problem(cp.Minimize(0), constraints + redundant))
    assert {label for label, _ in conflict.members} == {f"constraints[{index}]" for index in range(len(constraints))}


def test_every_node_price_of_a_balanced_network_is_infinite():
    flows = [cp.Variable(nonneg=True) for _ in range(6)]
    balances = [flows[i] - flows[i - 1] == supply for i, supply in enumerate([2, -1, 3, -4, 1, -1])]
    problem = cp.Problem(cp.Minimize(cp.sum(flows)), balances)
    assert solve(problem).ok
    assert list(shadow_prices(problem).values()) == [np.inf] * 6
