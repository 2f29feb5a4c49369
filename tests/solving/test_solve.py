"""`solve` on general CVXPY models, and the property that no rescaling of a model gives a false certificate."""

import io
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MAY_BE_UNCERTIFIED, MODELS, maximize, minimize
from pytest import approx
from table import noisy, y

import cvxcases as cc
from cvxcases._utils import limits
from cvxcases.canonicalization import canonical_problem
from cvxcases.solvers import clarabel_adapter


@pytest.mark.parametrize("name", MODELS)
def test_catalogue_model_is_solved_and_certified_independently(name):
    problem, reference = MODELS[name](), MODELS[name]()
    certificate = cc.solve(problem)
    assert certificate.ok
    assert problem.status == "optimal"
    assert cc.certify(problem) == certificate
    scs_problem = cp.Problem(
        reference.objective, [*reference.constraints, cp.Variable() >= 0]
    )  # SCS needs a constraint
    assert problem.value == approx(scs_problem.solve(solver="SCS", eps_abs=1e-9, eps_rel=1e-9), rel=1e-6)
    assert cc.certify(cp.Problem(problem.objective, problem.constraints)).ok
    for constraint, reference_constraint in zip(problem.constraints, reference.constraints, strict=True):
        expected_sizes = [np.size(dual.value) for dual in reference_constraint.dual_variables]
        assert [np.size(dual.value) for dual in constraint.dual_variables] == expected_sizes


def build_rescaled_problem(seed):
    """Return a rescaled problem, its optimum, and whether double precision is too coarse to represent its solution.

    The data is constructed from the KKT conditions at a chosen solution, and then scaled and shifted exactly.
    The numbers are small dyadic fractions and the factors are powers of two, so the optimum is known exactly.
    """
    rng = np.random.default_rng(seed)
    n, m = 4, 7

    def sample_dyadic_fractions(*shape):
        return rng.integers(-16, 17, shape) / 8

    def sample_powers_of_two(*shape):
        return 2.0 ** (rng.integers(-30, 31, shape) * (rng.random() < 0.7))

    solution = sample_dyadic_fractions(n)
    A = sample_dyadic_fractions(m, n)
    cone_offset = np.array([3.0, 4.0])
    is_active = np.arange(m) < 3
    b = A @ solution + ~is_active * 2.0
    multipliers = is_active * (1 + np.abs(sample_dyadic_fractions(m)))
    F = sample_dyadic_fractions(2, n)
    curvature = seed % 2
    has_cone = seed % 3 == 0
    cost = -(multipliers @ A + has_cone * cone_offset @ F + 2 * curvature * solution)
    optimum = cost @ solution + curvature * solution @ solution + 1000

    column_factors = sample_powers_of_two(n)
    shift = np.rint(rng.standard_normal(n)) * 2.0**30 * (rng.random() < 0.3)
    row_factors = sample_powers_of_two(m)
    objective_factor = sample_powers_of_two()
    variable = cp.Variable(n)
    x = cp.multiply(column_factors, variable) - shift
    objective = cost @ x + 1000 + (cp.sum_squares(x) if curvature else 0)
    constraints = [cp.multiply(row_factors, A @ x) <= row_factors * b, cp.abs(x) <= 2.0 ** rng.choice([4, 40])]
    constraints += [cp.norm(F @ (x - solution) + cone_offset) <= 5] * has_cone
    has_penalty = rng.random() < 0.5
    if has_penalty:  # an exact penalty in place of the first row
        objective += 2.0**30 * cp.pos(A[0] @ x - b[0])
        constraints[0] = cp.multiply(row_factors, A @ x)[1:] <= (row_factors * b)[1:]
    return minimize(objective_factor * objective, *constraints), objective_factor * optimum, has_penalty and shift.any()


@pytest.mark.parametrize("seed", range(40))
@MAY_BE_UNCERTIFIED
def test_bounds_contain_optimum_after_rescaling(seed):
    def assert_certificate_is_true(certificate):
        tolerance = 1e-9 * optimum  # CVXPY introduces rounding errors when it expands the shifts
        assert certificate.lower - tolerance <= optimum <= certificate.upper + tolerance
        if certificate.ok:
            assert certificate.claim == "optimal"
            assert certificate.primal_value == approx(optimum, rel=1.01e-6)

    problem, optimum, exceeds_double_precision = build_rescaled_problem(seed)
    for solver in ("CLARABEL", "SCS"):
        options = {"max_iters": 2000} if solver == "SCS" else {}
        try:
            problem.solve(solver=solver, **options)
        except cp.SolverError:
            continue
        assert_certificate_is_true(cc.certify(problem))
    certificate = cc.solve(problem)
    assert_certificate_is_true(certificate)
    assert certificate.upper - certificate.lower <= 1e-6 * optimum
    # With an offset of 1e9 and a penalty of 1e9, one unit in the last place changes the objective by about 100.
    if not exceeds_double_precision:
        assert certificate.ok
        assert problem.value == approx(optimum, rel=1e-6)


def test_regression_on_timestamps_matches_least_squares():
    k = np.arange(30.0)
    measurements = 0.7 * k + np.cos(k)
    coefficients = cp.Variable(2)
    problem = minimize(cp.sum_squares(np.c_[1.7e9 + k, np.ones(30)] @ coefficients - measurements))
    (expected_slope, _), (expected_value,), *_ = np.linalg.lstsq(np.c_[k, np.ones(30)], measurements)
    assert cc.solve(problem).ok
    assert problem.value == approx(expected_value)
    assert coefficients.value[0] == approx(expected_slope)


@pytest.mark.parametrize("seed", range(4))
def test_transport_totals_that_differ_by_rounding_error_are_feasible(seed):
    rng = np.random.default_rng(seed)
    supply, demand = (amounts / amounts.sum() for amounts in rng.random((2, 25)) ** 3)
    plan = cp.Variable((25, 25), nonneg=True)
    problem = minimize(
        cp.sum(cp.multiply(rng.random((25, 25)), plan)), cp.sum(plan, 0) == supply, cp.sum(plan, 1) == demand
    )
    assert cc.solve(problem).ok
    assert plan.value.min() >= 0
    assert cc.conflicts(problem) == []


def test_infeasible_and_unbounded_problems_are_certified():
    x = cp.Variable(2)
    infeasible = maximize(x[0], x[0] >= 2e-9, x[0] <= 1e-9)
    unbounded = maximize(x[0] + 1e-9 * x[1], x[0] <= 1)
    assert cc.solve(infeasible).ok
    assert infeasible.status == "infeasible"
    assert infeasible.value == -np.inf
    assert x.value is None
    assert infeasible.constraints[0].dual_value == approx(infeasible.constraints[1].dual_value)
    assert cc.solve(unbounded).ok
    assert unbounded.status == "unbounded"
    assert unbounded.value == np.inf
    assert cc.certify(unbounded).ok
    assert cc.solve(minimize(x[1], x[0] >= 1, x[0] <= 0)).claim == "infeasible"


def test_uncertified_solution_is_stored_with_a_warning():
    x = cp.Variable(2)
    problem = minimize(x[1], cp.SOC(x[0], x), x[1] >= -1)  # the optimum is 0, and the dual's is -1
    with pytest.warns(UserWarning, match="could not be certified.*The optimum is between"):
        certificate = cc.solve(problem)
    assert problem.status == "optimal_inaccurate"
    assert x.value is not None
    assert certificate.lower <= 0


def test_parameter_change_reuses_the_canonicalization(monkeypatch):
    x, lower_bound = cp.Variable(2), cp.Parameter(value=1.0)
    problem = minimize(cp.norm(x), x >= lower_bound)
    cc.solve(problem)
    monkeypatch.setattr(canonical_problem, "Canonicalizer", None)
    lower_bound.value = 3.0
    assert cc.solve(problem).ok
    assert problem.value == approx(3 * np.sqrt(2))


def test_parameters_that_cvxpy_treats_as_constants_are_updated():
    x, s, center, alpha = cp.Variable(), cp.Variable(nonneg=True), cp.Parameter(), cp.Parameter(value=0.5)
    perspective_problem = minimize(cp.perspective(cp.square(x - center), s), x >= 5, s == 1)
    cone_problem = maximize(x, cp.PowCone3D(4.0, 1.0, x, alpha))
    for center.value, alpha.value in ((1.0, 0.5), (2.0, 0.25)):
        assert cc.solve(perspective_problem).ok
        assert perspective_problem.value == approx((5 - center.value) ** 2)
        assert cc.solve(cone_problem).ok
        assert cone_problem.value == approx(4**alpha.value)


def test_time_limit_gives_user_limit_and_does_not_affect_a_later_solve():
    problem = MODELS["logistic"]()
    with pytest.warns(UserWarning, match="time limit"):
        assert not cc.solve(problem, time_limit=1e-9)
    assert problem.status == "user_limit"
    assert cc.solve(problem).ok
    with pytest.warns(UserWarning, match="time limit"):
        cc.svm_primal(noisy, y).solve(time_limit=1e-9)


@pytest.mark.parametrize("build_problem", [MODELS["lasso"], lambda: cc.socp([3, 4], [(np.eye(2), [0, 0], [0, 0], 1)])])
def test_interrupt_inside_clarabel_leaves_no_stale_values(build_problem, monkeypatch):
    problem, calls = build_problem(), []
    problem.solve(solver="SCS")

    def raise_interrupt():
        calls.append(None)
        signal.default_int_handler(signal.SIGINT, None)  # a background process ignores a real SIGINT

    with monkeypatch.context() as patch:
        patch.setattr(clarabel_adapter, "has_time_remaining", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            cc.solve(problem, time_limit=600)
    assert len(calls) == 1
    assert problem.status is None
    assert all(variable.value is None for variable in problem.variables())
    assert cc.solve(problem).ok


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(limits, "PROGRESS_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(limits, "REFRESH_SECONDS", 0.0)
    stream = io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    stream.isatty = lambda: is_terminal
    cc.solve(MODELS["lasso"](), time_limit=600)
    assert ("Clarabel, iteration 2" in stream.getvalue()) == is_terminal
    assert "\n" not in stream.getvalue()


def test_concurrent_solves_do_not_change_the_warning_filters():
    expected_filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(cc.solve, [MODELS["lasso"]() for _ in range(8)]))
    assert warnings.filters == expected_filters


@pytest.mark.parametrize("options", [{"solver_path": None}, {"method": None}, {"solver": "cvxcases"}, {"tol": 1e-8}])
def test_builder_problem_uses_its_default_solver_with_these_options(options):
    problem = cc.svm_primal(noisy, y)
    problem.solve(**options)
    assert problem.solver_stats.solver_name == "CVXCASES"
    assert cc.certify(problem).ok


def test_builder_problem_unpacks_its_solution():
    problem = cc.enclosing_ball(noisy)
    value = problem.solve()
    problem.unpack(problem.solution)
    assert problem.value == approx(value)
    assert cc.certify(problem).ok


def test_named_solver_is_unaffected_by_an_earlier_default_solve():
    problem, new_problem = (cc.socp([3, 4], [(np.eye(2), [0, 0], [0, 0], 1)]) for _ in range(2))
    problem.solve()
    assert problem.solve(solver="CLARABEL") == new_problem.solve(solver="CLARABEL")


def test_invalid_arguments_are_rejected():
    for options in ({"tol": 0}, {"time_limit": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            cc.solve(MODELS["lp"](), **options)
    n = cp.Variable(integer=True)
    with pytest.raises(ValueError, match="mixed-integer"):
        cc.solve(minimize(n, n >= 0))


@pytest.mark.parametrize("is_coefficient", [True, False])
def test_nan_in_the_data_is_located(is_coefficient):
    x, data = cp.Variable(3), np.array([1.0, 2.0, np.nan])
    load = (cp.multiply(data, x) >= 1 if is_coefficient else x >= data).set_label("load")
    with pytest.raises(ValueError, match=r"NaN.* 'load'\[2\]"):
        cc.solve(cp.Problem(cp.Minimize(cp.sum(x)), [x <= 9, load]))
