"""Geometric programs, compared with closed forms, the atoms' numeric values, and CVXPY's reduction."""

import gc
import pickle
import weakref

import cvxpy as cp
import numpy as np
import pytest
from catalogue import maximize, minimize
from cvxpy.atoms.affine.wraps import nonneg_wrap
from pytest import approx

import cvxcases as cc
from cvxcases.canonicalization import canonical_problem
from cvxcases.canonicalization.atoms import walk_nodes
from cvxcases.canonicalization.geometric import LOG_CONVERTERS, SELECTION_ATOMS
from cvxcases.solving.geometric import get_solved_convex_problem

rng = np.random.default_rng(0)
M, S = rng.uniform(0.5, 2, (3, 2)), np.array([[2.0, 0.5], [0.5, 1.0]])

# Each function builds an expression from a positive 2 by 3 matrix with entries between 0.1 and 0.4.
ATOMS = {
    "add": lambda X: X + X[0] + X[1, 2] + 2 + M.T + cp.broadcast_to(X[:, :1], (2, 3)),
    "multiply and divide": lambda X: cp.multiply(X, X[0]) / X[::-1] * 1.001 / X[0, 0],
    "matmul": lambda X: cp.hstack([cp.vec(X @ M, "C"), X @ X[0], X[:, 0] @ X, X[0] @ X[1], cp.vec(X.T @ X, "F")]),
    "batched matmul": lambda X: cp.reshape(X, (2, 1, 3), "C") @ M,
    "sum": lambda X: cp.sum(X, axis=0) + cp.sum(X, axis=1, keepdims=True) + cp.sum(X) + cp.sum(X[0, 0]),
    "sum of three axes": lambda X: cp.sum(cp.broadcast_to(X, (2, 2, 3)), axis=(0, 2)),
    "prod": lambda X: cp.hstack([cp.prod(X), cp.prod(X, axis=0), cp.prod(X, axis=1)]),
    "cumprod": lambda X: cp.cumprod(X, axis=1) + cp.cumprod(X, axis=0),
    "power": lambda X: X**np.pi + cp.power(X, -0.3, approx=False) + cp.sqrt(X + 1) + X**0,
    "norms": lambda X: cp.hstack([cp.norm1(X, axis=0), cp.norm_inf(X, axis=1), cp.norm(X, "fro"), cp.norm(X[0], 3)]),
    "pnorm": lambda X: cp.pnorm(X, 2, axis=0, keepdims=True) + cp.pnorm(X[0], 2.5, approx=False),
    "harmonic": lambda X: 1 / cp.pnorm(X[0], -1),
    "geo_mean": lambda X: cp.geo_mean(X[0], [1, 0, 3]) * cp.geo_mean(X, [1, np.pi], axis=0, approx=False),
    "quadratics": lambda X: cp.quad_form(X[:, 0], cp.psd_wrap(S)) + cp.quad_over_lin(X, X[0, 1]),
    "squares by axis": lambda X: cp.sum_squares(X, axis=0),
    "extremes": lambda X: cp.max(X, axis=0) + cp.maximum(X, 0.2, X[0]) + 1 / cp.min(X) + 1 / cp.minimum(X, 0.3),
    "trace": lambda X: cp.trace(cp.symmetric_wrap(X[:, 1:])) + cp.diag(X[:, :2]) + cp.sum(cp.upper_tri(X[:, :2])),
    "selections": lambda X: cp.concatenate([cp.vstack([X[[1, 0], [2, 2]], X[:, 0]]), nonneg_wrap(X)], axis=1),
    "gmatmul": lambda X: cp.gmatmul(np.array([[1.0, -2.0], [0.0, 0.5]]), X),
    "exp and log": lambda X: cp.exp(X) + cp.xexp(X) + 1 / cp.log(20 * X),
    "one_minus_pos": lambda X: 1 / cp.one_minus_pos(X + 0.1) + 1 / cp.diff_pos(2 * X[0, 0] / X[0, 0], X[1, 1]),
    "pf_eigenvalue": lambda X: cp.pf_eigenvalue(X[:, :2] + S),
    "eye_minus_inv": lambda X: cp.eye_minus_inv(X[:, 1:]) + cp.resolvent(X[:, :2], 2.0),
}


@pytest.mark.filterwarnings("ignore:.*backend")
@pytest.mark.parametrize("name", ATOMS)
def test_transformed_atom_matches_its_numeric_value(name):
    X, point = cp.Variable((2, 3), pos=True), np.random.default_rng(1).uniform(0.1, 0.4, (2, 3))
    expression = ATOMS[name](X)
    X.value = point
    expected = expression.value
    t = cp.Variable(expression.shape, pos=True)
    problem = minimize(cp.prod(t), expression <= t, point == X)
    certificate = cc.solve(problem, gp=True)
    assert certificate.ok
    assert t.value == approx(expected, rel=1e-6)
    assert certificate.lower <= np.prod(expected) * (1 + 1e-12)
    assert certificate.upper >= np.prod(expected) * (1 - 1e-12)
    assert cc.certify(problem).ok


def test_atoms_cover_every_transformation_rule():
    X = cp.Variable((2, 3), pos=True)
    assert {*LOG_CONVERTERS, *SELECTION_ATOMS} <= {
        type(node) for node in walk_nodes(build_problem(X) for build_problem in ATOMS.values())
    }


def build_box_problem(wall_area=100.0, floor_area=10.0):
    """Return the problem of maximizing a box's volume, with limits on its wall area and floor area.

    The optimal box has a square floor, and the volume `wall_area sqrt(floor_area) / 4`.
    """
    h, w, d = (cp.Variable(pos=True, name=name) for name in "hwd")
    limits = {"wall": 2 * (h * w + h * d) <= wall_area, "floor": w * d <= floor_area, "height": h <= 1e3 * w}
    return maximize(h * w * d, *(limit.set_label(label) for label, limit in limits.items()))


@pytest.mark.parametrize("unit", [1.0, 1e-40, 1e40, (4 / 100 / np.sqrt(10)) ** (1 / 3)])  # the last gives volume 1
@pytest.mark.parametrize("options", [{}, {"solver": "SCS"}])
def test_bounds_are_relative_in_any_units(unit, options):
    problem = build_box_problem(100 * unit**2, 10 * unit**2)
    volume = 25 * np.sqrt(10) * unit**3
    certificate = cc.solve(problem, gp=True, **options)
    assert problem.status == "optimal"
    assert certificate.lower <= volume <= certificate.upper <= certificate.lower * (1 + 1e-6)
    assert problem.value == approx(volume, rel=1e-6, abs=0)
    assert problem.value == approx(problem.objective.value, rel=1e-12, abs=0)
    assert problem.var_dict["w"].value == approx(np.sqrt(10) * unit, rel=1e-3, abs=0)


@pytest.mark.parametrize("unit", [1.0, 1e30])
def test_certify_checks_cvxpy_solution_in_original_units(unit):
    problem = build_box_problem(100 * unit**2, 10 * unit**2)
    problem.solve(gp=True, solver="CLARABEL", tol_gap_rel=1e-11, tol_feas=1e-11)
    assert cc.certify(problem).ok
    h = problem.var_dict["h"]
    optimal_height = h.value
    h.value = 0.9 * optimal_height
    assert "10% below the optimum" in cc.certify(problem).reason
    h.value = optimal_height * (1 + 1e-5)
    assert "'wall' is off by" in cc.certify(problem).reason
    h.value = 0.0
    assert not cc.certify(problem).ok
    h.value = optimal_height
    problem.constraints[0].save_dual_value(0.5)
    assert "multipliers are at fault" in cc.certify(problem).reason


@pytest.mark.parametrize("name", ["extremes", "pf_eigenvalue", "eye_minus_inv", "matmul"])
def test_values_and_multipliers_match_cvxpy(name):
    def build_problem():
        X = cp.Variable((2, 3), pos=True)
        return minimize(cp.sum(ATOMS[name](X)), cp.prod(X) >= 1e-4, X <= 0.4, X >= 0.1)

    problem, reference = build_problem(), build_problem()
    assert problem.solve(method="cvxcases", gp=True) == approx(reference.solve(gp=True, solver="CLARABEL"), rel=1e-6)
    assert problem.constraints[0].dual_value == approx(reference.constraints[0].dual_value, abs=1e-4)
    assert cc.certify(reference, 1e-4).ok


def test_infeasible_and_unbounded_values_match_cvxpy():
    x = cp.Variable(pos=True, name="x")
    for build_problem in (
        lambda: minimize(x),
        lambda: maximize(x),
        lambda: minimize(x, x >= 2, x + 1 / x <= 2.2),
        lambda: maximize(x, x >= 2, x <= 1),
    ):
        problem, reference = build_problem(), build_problem()
        assert cc.solve(problem, gp=True).ok
        assert problem.value == reference.solve(gp=True, solver="CLARABEL")
        assert problem.status == reference.status
        assert cc.certify(problem).ok
        assert cc.certify(reference).ok


def test_false_status_gets_bounds_in_original_units():
    problem = build_box_problem()
    problem.solve(gp=True, solver="CLARABEL")
    problem._status = "infeasible"
    certificate = cc.certify(problem)
    assert not certificate.ok
    assert [certificate.lower, certificate.upper] == approx([25 * np.sqrt(10)] * 2, rel=1e-6)


@pytest.mark.parametrize("bound", [1.0, 1.0001, 0.3, 7e9])
@pytest.mark.parametrize("convert", [float, lambda value: cp.Parameter(pos=True, value=value)])
def test_bounds_crossing_by_rounding_error_are_feasible_and_by_1e_9_are_not(bound, convert):
    x = cp.Variable(pos=True)
    for excess, status in ((4e-16, "optimal"), (1e-9, "infeasible")):
        problem = minimize(x, x >= convert(bound * (1 + excess)), x <= convert(bound))
        assert cc.solve(problem, gp=True).ok
        assert problem.status == status


def test_parameters_work_as_data_exponents_and_bounds():
    a, p, upper_bound = cp.Parameter(pos=True), cp.Parameter(nonneg=True), cp.Parameter(pos=True)
    x, y = cp.Variable(pos=True), cp.Variable(pos=True, bounds=[None, upper_bound])
    problem = minimize((a + 1) * x**p / y, x >= a)
    for a.value, p.value, upper_bound.value in ((2.0, 3.0, 4.0), (5.0, 0.5, 0.1)):
        assert problem.status is None or not cc.certify(problem).ok
        assert cc.solve(problem, gp=True).ok
        assert problem.value == approx((a.value + 1) * a.value**p.value / upper_bound.value, rel=1e-6)


def test_parameter_sweep_reuses_the_canonicalization(monkeypatch):
    wall_area = cp.Parameter(pos=True, value=100.0)
    problem = build_box_problem(wall_area)
    cc.solve(problem, gp=True)
    monkeypatch.setattr(canonical_problem, "Canonicalizer", None)
    wall_area.value = 40.0
    assert problem.solve(method="cvxcases", gp=True, enforce_dpp=True) == approx(10 * np.sqrt(10), rel=1e-6)


def test_variable_bounds_and_symmetry_are_enforced():
    upper = np.array([[2.0, 3.0], [5.0, 7.0]])
    X = cp.Variable((2, 2), pos=True, symmetric=True)
    assert maximize(cp.prod(X), upper >= X).solve(method="cvxcases", gp=True) == approx(2 * 3 * 3 * 7)
    x = cp.Variable(2, pos=True, bounds=[0, upper[0]])
    problem = maximize(cp.prod(x))
    assert problem.solve(method="cvxcases", gp=True) == approx(6)
    x.bounds[1][0] = 1.0
    assert not cc.certify(problem).ok
    assert problem.solve(method="cvxcases", gp=True) == approx(3)


def test_problem_that_is_dcp_and_dgp_is_certified_as_last_solved():
    x = cp.Variable(pos=True)
    problem = minimize(x**2, x >= 3)
    for method, gp in [("cvxcases", True), (None, False), (None, True), ("cvxcases", False), ("cvxcases", True)]:
        problem.solve(method=method, gp=gp, solver="CLARABEL")
        assert problem.constraints[0].dual_value == approx(2 if gp else 6, rel=1e-4)
        assert cc.certify(problem).ok


def test_solved_problem_can_be_pickled_and_garbage_collected():
    problem = build_box_problem()
    cc.solve(problem, gp=True)
    assert cc.certify(pickle.loads(pickle.dumps(problem))).ok
    convex_problem_reference = weakref.ref(get_solved_convex_problem(problem))
    del problem
    gc.collect()
    gc.collect()
    assert convex_problem_reference() is None


def test_solution_that_overflows_is_not_certified():
    x, y = cp.Variable(pos=True), cp.Variable(pos=True)
    for problem in (minimize(x, x**0.1 >= 1e40), minimize(x / y, x**0.1 >= 1e40, y <= x)):
        with pytest.warns(UserWarning, match="could not be certified"):
            assert not cc.solve(problem, gp=True).ok


def test_invalid_geometric_program_is_rejected():
    x, n = cp.Variable(2, pos=True), cp.Variable(pos=True, integer=True)
    for problem, message in (
        (minimize(x[0] - x[1]), "DGP rules"),
        (minimize(cp.Variable()), "pos=True"),
        (minimize(n, n >= 1.5), "mixed-integer"),
        (minimize(cp.sum(cp.diag(x)), x >= 1), "logarithm of diag_vec"),  # CVXPY treats its zeros as ones
        (minimize(x[0], x >= cp.Parameter(pos=True, name="p")), "'p', with no value"),
    ):
        with pytest.raises(ValueError, match=message):
            cc.solve(problem, gp=True)
    for function in (cc.solve, cc.dualize, cc.slater):
        with pytest.raises(ValueError, match="geometric program: pass gp=True"):
            function(build_box_problem())
    with pytest.raises(ValueError, match="not been solved"):
        cc.certify(build_box_problem())
