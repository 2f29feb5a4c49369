"""Models whose data has rounding errors where zeros were intended.

Each builder takes a random generator and `clean`, a function that is applied to the computed data. The identity gives
the model as a user would write it. `round_data` gives the intended one, which any solver can solve as a reference.
"""

import cvxpy as cp
import numpy as np
import scipy.linalg
from catalogue import maximize, minimize
from scipy.stats import poisson


def round_data(data):
    return np.round(data, 11)


def compute_remainders(rng, remainders, magnitude=10):
    """Return `remainders`, computed as totals minus their other parts."""
    parts = rng.integers(1, 10 * magnitude, (*np.shape(remainders), 3)) / 10
    return (parts.sum(axis=-1) + remainders).round(1) - parts[..., 0] - parts[..., 1] - parts[..., 2]


def build_transport(rng, clean):
    capacity = clean(compute_remainders(rng, rng.choice([0, 0, 3, 8], (12, 15))))
    flow = cp.Variable((12, 15), nonneg=True)
    profit = cp.sum(cp.multiply(rng.uniform(1, 5, flow.shape), flow))
    return maximize(profit, flow <= capacity, cp.sum(flow, 0) <= 11, cp.sum(flow, 1) <= 14)


def build_scalar_limits(rng, clean):
    limits = clean(compute_remainders(rng, rng.choice([0, 0, 40, 250], 12), magnitude=300))
    x = cp.Variable(12, nonneg=True)
    return maximize(rng.uniform(1, 2, 12) @ x, cp.sum(x) <= 500, *(x[i] <= limit for i, limit in enumerate(limits)))


def build_risk_limit(rng, clean):
    limits = clean(compute_remainders(rng, np.r_[1, 1, rng.choice([0, 0.2, 0.5], 13)]))
    weights, factors = cp.Variable(15, nonneg=True), rng.standard_normal((6, 15))
    utility = rng.uniform(1, 2, 15) @ weights - 0.1 * cp.norm(factors @ weights)
    return maximize(utility, weights <= limits, cp.sum(weights) == 1)


def build_entropy(rng, clean):
    limits = clean(compute_remainders(rng, rng.choice([0, 1, 2], 10)))
    x = cp.Variable(10, nonneg=True)
    return maximize(cp.sum(cp.log(1 + x)) + 1, x <= limits, cp.sum(x) <= 4)


def build_tree_flow(rng, clean):
    """Each node but the root has one incoming arc, so a negative demand at a leaf cannot be met."""
    parents = np.array([rng.integers(node) for node in range(1, 25)])
    incidence = (np.eye(25)[:, 1:] - np.eye(25)[:, parents])[1:]
    demand, flow = clean(compute_remainders(rng, rng.choice([0, 0, 2, 5], 24))), cp.Variable(24, nonneg=True)
    return minimize(rng.uniform(1, 2, 24) @ flow, incidence @ flow == demand)


def build_truss(rng, clean):
    angles, force = np.radians([90, 270, 90, 30, 60]), cp.Variable(5, nonneg=True)
    horizontal, vertical = clean(np.cos(angles) * [1, -1, 1, 1, 1]), clean(np.sin(angles))
    return minimize(cp.sum_squares(force) + force[0], horizontal @ force == 0, vertical @ force == rng.uniform(1, 9))


def build_rotated_box(rng, clean):
    angle, x = np.pi / 2 * rng.integers(1, 4), cp.Variable(2)
    rotation = clean(np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]))
    return minimize(cp.norm(x - rng.uniform(3, 9, 2)), rotation @ x >= 0, rotation @ x <= [0, 2])


def build_projection(rng, clean):
    """The subspace lies along two axes and a diagonal, and its projector comes from a QR factorization."""
    basis = np.array([[1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 0]]).T @ rng.standard_normal((3, 3))
    Q, x = np.linalg.qr(basis)[0], cp.Variable(5)
    return minimize(cp.sum_squares(x - rng.standard_normal(5)), clean(Q @ Q.T) @ x == x)


def build_control(rng, clean):
    """The states are decoupled, but the change of basis leaves rounding errors between them."""
    Q = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    rates = scipy.linalg.block_diag([[0, 1], [-1, -0.2]], [[0, 1], [-2, -0.1]])
    dynamics = clean(Q.T @ scipy.linalg.expm(0.3 * Q @ rates @ Q.T) @ Q)
    x, u = cp.Variable((4, 16)), cp.Variable((2, 15))
    steps = x[:, 1:] == dynamics @ x[:, :-1] + np.eye(4)[:, [1, 3]] @ u
    return minimize(cp.sum_squares(x) + cp.sum_squares(u), steps, x[:, 0] == [2, 0, 0, 0], cp.abs(u) <= 0.3)


def build_free_disposal(rng, clean):
    """Disposal has a margin of zero and no limit."""
    margins = clean(compute_remainders(rng, np.r_[np.zeros(5), rng.integers(1, 9, 5)]))
    x = cp.Variable(10, nonneg=True)
    return maximize(margins @ x, x[5:] <= 3, x[5:] - x[:5] <= 1)


def build_tail_risk(rng, clean):
    probabilities, demand = clean(poisson.pmf(np.arange(60), rng.uniform(3, 6))), np.arange(60)
    order = cp.Variable(nonneg=True)
    return minimize(order + 4 * probabilities @ cp.pos(demand - order))


def build_matrix_completion(rng, clean):
    entries, X = clean(compute_remainders(rng, np.array([0, 0, 1, 2]))), cp.Variable((4, 4), symmetric=True)
    return minimize(cp.lambda_max(X) + 1, cp.diag(X) == entries, X >= 0)


NOISY_BUILDERS = {
    name.removeprefix("build_"): value for name, value in dict(globals()).items() if name.startswith("build_")
}
