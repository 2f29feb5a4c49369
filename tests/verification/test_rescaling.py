"""Rescaling a linear program's rows and columns by powers of two is exact, so it must change no certified result."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MAY_BE_UNCERTIFIED, minimize
from pytest import approx

from cvxcases import solve

ROW_COUNT, COLUMN_COUNT = 7, 5
STATUSES = ("optimal", "optimal", "infeasible", "unbounded")
SEEDS_PER_BATCH = 20


def generate_program(rng, status):
    """Return `c`, `A`, `b`, the upper bounds and the optimum of `min c'x`, `Ax <= b`, `0 <= x <= upper`.

    All data are multiples of 1/8, so the optimum is exact.
    """
    shape = ROW_COUNT, COLUMN_COUNT
    A = rng.integers(-16, 17, shape) / 8 * (rng.random(shape) < rng.choice([0.4, 1.0]))
    x = rng.integers(1, 17, COLUMN_COUNT) / 8 * (np.arange(COLUMN_COUNT) < 3)
    z = rng.integers(1, 17, ROW_COUNT) / 8 * (np.arange(ROW_COUNT) < 3)
    upper = x + rng.integers(1, 9, COLUMN_COUNT)
    if status == "unbounded":  # the last variable only loosens rows
        A[:, -1], upper[-1] = -np.abs(A[:, -1]), np.inf
    b, c = A @ x + (z == 0), (x == 0) - z @ A
    if status == "unbounded":
        c[-1] = -1.0
    if status == "infeasible" and rng.random() < 0.3:
        upper[0] = -1.0
    elif status == "infeasible":
        A[-1], b[-1] = -z @ A, -z @ b - 1
    return c, A, b, upper, {"optimal": c @ x, "infeasible": np.inf, "unbounded": -np.inf}[status]


def draw_scales(rng, size):
    """Return ones, except for at most two powers of two. Most are small."""
    scales = np.ones(size)
    for index in rng.choice(size, rng.integers(0, 3), replace=False):
        scales[index] = 2.0 ** (rng.integers(20, 61) * rng.choice([-1, -1, -1, 1]))
    return scales


def build_rescaled_problem(seed):
    rng, status = np.random.default_rng(seed), STATUSES[seed % len(STATUSES)]
    c, A, b, upper, optimum = generate_program(rng, status)
    rows, columns = draw_scales(rng, ROW_COUNT), draw_scales(rng, COLUMN_COUNT)
    x = cp.Variable(COLUMN_COUNT)
    A, b = rows[:, None] * A * columns, rows * b
    inequalities = [A @ x <= b] if rng.random() < 0.5 else [A[i] @ x <= b[i] for i in range(ROW_COUNT)]
    return minimize(c * columns @ x + 100, *inequalities, x >= 0, x <= upper / columns), status, optimum + 100


@MAY_BE_UNCERTIFIED
@pytest.mark.parametrize("batch", range(6))
def test_no_wrong_result_is_certified_after_rescaling(batch):
    certified_count = 0
    for seed in range(batch * SEEDS_PER_BATCH, (batch + 1) * SEEDS_PER_BATCH):
        problem, status, optimum = build_rescaled_problem(seed)
        certificate = solve(problem)
        assert certificate.lower <= optimum, seed
        assert optimum <= certificate.upper, seed
        if certificate.ok:
            certified_count += 1
            assert certificate.claim == status, seed
            assert problem.value == approx(optimum, rel=1e-6), seed
    assert certified_count >= SEEDS_PER_BATCH / 2
