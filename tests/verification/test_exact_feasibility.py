"""Bounds are true or infinite, also where the feasible set has no interior and the certificate is not `ok`."""

import math

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import MAY_BE_UNCERTIFIED, MODELS, maximize, minimize

from cvxcases import certify, solve
from cvxcases.core.cones import Exponential, Power, Semidefinite
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solving.record import get_problem_solver
from cvxcases.verification.exact_feasibility import bound_dual_correction, bound_primal_correction
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint

# Each forces `x = 0` without stating it, so that a residual could be mistaken for a positive `x`.
ZERO_FORCING_CONSTRAINTS = {
    "inequalities": lambda x, y, copy: [x + y <= 2, y >= 2],
    "equations": lambda x, y, copy: [x + y == 2, y == 2],
    "copy": lambda x, y, copy: [x == copy, 3 * copy + y <= 5, y >= 5],
    "tenths": lambda x, y, copy: [x + 0.1 * y <= 0.1 * 4, y >= 4],
}


@MAY_BE_UNCERTIFIED
@pytest.mark.parametrize("tol", [1e-6, 1e-2])
@pytest.mark.parametrize("exponent", [1 / 2, 1 / 4, 1 / 8, 1 / 32, 0.123])
@pytest.mark.parametrize("name", ZERO_FORCING_CONSTRAINTS)
def test_bounds_contain_optimum_without_interior(name, exponent, tol):
    x = cp.Variable(3)
    constraints = ZERO_FORCING_CONSTRAINTS[name](x[2], cp.Variable(), cp.Variable())
    problem = maximize(cp.sum(cp.power(x, exponent, approx=exponent != 0.123)), cp.sum(x) <= 8, *constraints)
    certificate, optimum = solve(problem, tol=tol), 2 * 4**exponent
    assert certificate.lower <= optimum * (1 + 1e-12)
    assert optimum <= certificate.upper


@MAY_BE_UNCERTIFIED
@pytest.mark.parametrize("name", ZERO_FORCING_CONSTRAINTS)
def test_logarithm_of_a_forced_zero_has_no_finite_lower_bound(name):
    x = cp.Variable()
    certificate = solve(maximize(cp.log(x), *ZERO_FORCING_CONSTRAINTS[name](x, cp.Variable(), cp.Variable())))
    assert certificate.lower == -math.inf


@pytest.mark.parametrize("name", ["qp", "entropy", "soc rows", "psd", "power cone nd", "lp maximize"])
def test_exact_bounds_contain_the_optimum_of_regular_models(name):
    optimum = MODELS[name]().solve(solver="CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    problem = MODELS[name]()
    solve(problem)
    search = get_problem_solver(problem)
    lower, upper = search.model.convert_bounds(*search.analysis.stored.bounds.compute_exact_interval())
    assert optimum - 1e-6 <= lower <= optimum + 1e-9
    assert optimum - 1e-9 <= upper <= optimum + 1e-6


def test_unreachable_tolerance_keeps_finite_bounds():
    problem = MODELS["entropy"]()
    problem.solve(solver="CLARABEL")
    certificate = certify(problem, tol=1e-15)
    assert not certificate.ok
    assert certificate.upper - certificate.lower < 1e-6


def build_linear_program(c, A, b, equation_count):
    is_equation = np.arange(len(b)) < equation_count
    return ConicProgram.from_linear_data(
        np.array(c, float), sp.csr_array(np.array(A, float)), np.array(b, float), is_equation
    )


def build_primal_point(x, s):
    return PrimalPoint(DoubleDouble.from_sum(np.array(x, float)), np.array(s, float))


def test_primal_correction_covers_the_residual():
    program = build_linear_program([1, 0], [[3, 0], [0, -1]], [1, 0], equation_count=1)
    assert 1e-9 <= bound_primal_correction(program, build_primal_point([1 / 3 - 1e-9, 1], [0, 1])) < 1e-8


def test_point_that_uses_its_residual_is_rejected():
    """`x + y <= 2`, `y >= 2` and `x >= 0`."""
    program = build_linear_program([-1, 0], [[1, 1], [0, -1], [-1, 0]], [2, -2, 0], equation_count=0)
    assert bound_primal_correction(program, build_primal_point([0, 2], [0, 0, 0])) == 0
    assert bound_primal_correction(program, build_primal_point([1e-26, 2], [0, 0, 1e-26])) == math.inf


def test_inconsistent_equations_are_rejected():
    program = build_linear_program([1, 1], [[1, 1], [1, 1]], [1, 1 + 2.0**-52], equation_count=2)
    assert bound_primal_correction(program, build_primal_point([0.5, 0.5], [0, 0])) == math.inf


@pytest.mark.parametrize(("slope", "is_bounded"), [(1.0, True), (1 + 2.0**-52, False)])
def test_dual_point_of_an_unbounded_program_is_rejected(slope, is_bounded):
    """`min x - slope y` subject to `x >= y`."""
    program = build_linear_program([1, -slope], [[-1, 1]], [0], equation_count=0)
    point = DualPoint(DoubleDouble.from_sum(np.array([0.0, 0.0, 1.0])), np.ones(1))
    assert (bound_dual_correction(program, point) < math.inf) == is_bounded


@pytest.mark.parametrize(
    ("cone", "center"),
    [
        (Power(np.zeros((1, 3), int), np.ones((1, 1))), [2.0, 1.0, 0.0]),
        (Power(np.zeros((1, 3), int), np.array([[0.25, 0.75]])), [2.0, 1.0, -0.5]),
        (Exponential(np.zeros((1, 3), int)), [0.1, 1.0, 2.0]),
        (Semidefinite(np.zeros((1, 3), int)), [1.0, -1.0, 4.0]),
    ],
)
def test_contained_box_has_its_corners_in_the_cone(cone, center):
    corners = 2.0 * np.array(list(np.ndindex(2, 2, 2))) - 1
    results = []
    for radius in np.geomspace(1e-3, 3, 40):
        results.append(cone.contains_box(np.array([center]), np.full((1, 3), radius)).item())
        if results[-1]:
            assert all(cone.contains(np.array([center + radius * corner])) for corner in corners)
    assert results[0]
    assert not results[-1]


@MAY_BE_UNCERTIFIED
def test_duality_gap_gives_both_values_as_bounds():
    x = cp.Variable(2)
    certificate = solve(minimize(x[1], cp.SOC(x[0], x), x[1] >= -1))
    assert certificate.lower <= -1
    assert 0 <= certificate.upper < 1e-9
