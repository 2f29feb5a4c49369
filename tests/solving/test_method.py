"""`problem.solve(method="cvxcases")`, with each of CVXPY's keywords, and through libraries that forward it."""

import copy
import inspect
import itertools
import pickle
import time
import warnings

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from catalogue import minimize
from pytest import approx
from table import noisy, y

import cvxcases as cc
from cvxcases.solving import diagnosis
from cvxcases.solving import solve as solve_module
from cvxcases.solving.record import get_solve_record

CVXCASES_METHOD = {"method": "cvxcases"}


def build_badly_scaled_problem():
    """Return a problem with the optimum 0.3125, on which CVXPY's default solver stops at 0.531."""
    x = cp.Variable(2)
    return minimize(cp.sum_squares(x / 2e5 + [-0.5, 0.5]), x >= 0, cp.sum(x) == 5e4)


def build_parameterized_problem(is_dpp=True):
    x, scale = cp.Variable(), cp.Parameter(value=2.0)
    return minimize(x, x * (scale if is_dpp else scale * scale / 2) >= 3)


def test_method_returns_the_value_and_stores_the_certificate():
    problem = build_badly_scaled_problem()
    assert problem.solve(**CVXCASES_METHOD, data_error=1e-13) == approx(0.3125, rel=1e-9)
    assert problem.solver_stats.extra_stats == cc.certify(problem, data_error=1e-13)
    assert get_solve_record(problem).data_error == 1e-13
    for copied_stats in (copy.deepcopy(problem.solver_stats), pickle.loads(pickle.dumps(problem)).solver_stats):
        assert copied_stats.extra_stats.ok


def test_shadow_prices_use_the_data_error_of_the_solve():
    x = cp.Variable(bounds=[0, None])
    upper_bound = (x <= 0.3).set_label("cap")
    problem = minimize(-2 * x, x >= 0.3 + 1e-9, upper_bound)
    assert problem.solve(**CVXCASES_METHOD, data_error=1e-7) == approx(-0.6)
    assert cc.shadow_prices(problem)["cap"] == approx(-2)
    assert cc.duals(problem)[x] == approx(0)


def test_infeasible_and_unbounded_values_match_cvxpy():
    x = cp.Variable()
    assert minimize(x, x >= 1, x <= 0).solve(**CVXCASES_METHOD) == np.inf
    assert minimize(x).solve(**CVXCASES_METHOD) == -np.inf


@pytest.mark.parametrize("options", [{}, {"solver": "SCS"}, {"solver": None, "warm_start": False}])
def test_builder_problem_accepts_the_method(options):
    problem = cc.svm_primal(noisy, y, 1.0)
    assert problem.solve(**CVXCASES_METHOD, **options) == approx(
        cc.svm_primal(noisy, y, 1.0).solve(solver="CLARABEL"), rel=1e-6
    )
    assert problem.solver_stats.extra_stats.ok
    assert problem.solver_stats.solver_name == (options.get("solver") or "CVXCASES")


def test_every_cvxpy_keyword_is_accepted_at_its_default():
    parameters = inspect.signature(cp.Problem._solve).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    assert build_parameterized_problem().solve(**CVXCASES_METHOD, **defaults, solver_path=None) == approx(1.5)


@pytest.mark.parametrize("name", ["requires_grad", "nlp", "bibtex"])
def test_unsupported_keyword_is_rejected(name):
    with pytest.raises(ValueError, match=f"does not support {name}=True"):
        build_parameterized_problem().solve(**CVXCASES_METHOD, **{name: True})


def test_at_most_three_positional_arguments_are_accepted():
    problem = build_parameterized_problem()
    problem.solve("OSQP", False, False, **CVXCASES_METHOD)
    assert problem.solver_stats.solver_name == "OSQP"
    with pytest.raises(TypeError, match="by position"):
        problem.solve("OSQP", False, False, False, **CVXCASES_METHOD)


def test_qcp_is_accepted_only_for_a_convex_problem():
    x = cp.Variable(nonneg=True)
    assert build_parameterized_problem().solve(**CVXCASES_METHOD, qcp=True) == approx(1.5)
    with pytest.raises(ValueError, match="quasiconvex"):
        minimize(cp.sqrt(x), x >= 2).solve(**CVXCASES_METHOD, qcp=True)


def test_solver_path_selects_the_first_applicable_solver():
    x = cp.Variable(2)
    problem = minimize(cp.sum(x), cp.norm(x) <= 1)
    assert problem.solve(**CVXCASES_METHOD, solver_path=["OSQP", ("SCS", {"eps": 1e-4})]) == approx(-np.sqrt(2))
    assert problem.solver_stats.solver_name == "SCS"


def test_enforce_dpp_rejects_non_dpp_problem_and_ignore_dpp():
    assert build_parameterized_problem().solve(**CVXCASES_METHOD, enforce_dpp=True) == approx(1.5)
    for problem, options in (
        (build_parameterized_problem(is_dpp=False), {}),
        (build_parameterized_problem(), {"ignore_dpp": True}),
    ):
        with pytest.raises(cp.error.DPPError, match="enforce_dpp"):
            problem.solve(**CVXCASES_METHOD, enforce_dpp=True, **options)


@pytest.mark.parametrize("options", [{"ignore_dpp": True}, {"canon_backend": "COO"}])
def test_keywords_for_cvxpy_canonicalizers_are_accepted(options):
    problem = build_parameterized_problem()
    for problem.parameters()[0].value in (2.0, 3.0):
        assert problem.solve(**CVXCASES_METHOD, **options) == approx(3 / problem.parameters()[0].value)


@pytest.mark.parametrize("gp", [False, True])
def test_compilation_time_is_recorded(gp, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(ticks)))
    x = cp.Variable(pos=True)
    cc.solve(problem := minimize(x, x >= 2), gp=gp)
    assert problem.compilation_time >= 1
    assert problem.compilation_time + problem.solver_stats.solve_time < next(ticks)


def test_use_quad_obj_is_passed_to_the_solver():
    problem = build_badly_scaled_problem()
    assert problem.solve(**CVXCASES_METHOD, solver="SCS", use_quad_obj=False) == approx(0.3125)


@pytest.mark.parametrize(
    ("options", "expected_output"),
    [
        ({}, [False, False]),
        ({"verbose": True}, [True, True]),
        ({"solver_verbose": True}, [True, False]),
        ({"verbose": True, "solver_verbose": False}, [False, True]),
    ],
)
def test_verbose_and_solver_verbose_control_the_output(options, expected_output, capfd):
    build_parameterized_problem().solve(**CVXCASES_METHOD, solver="SCS", **options)
    output = capfd.readouterr().out
    assert ["Splitting Conic Solver" in output, "Certified optimal" in output] == expected_output


@pytest.mark.parametrize(("tol", "status"), [(1e-6, "user_limit"), (1e-15, "optimal_inaccurate")])
def test_status_at_the_time_limit_is_optimal_inaccurate_only_near_the_optimum(tol, status, monkeypatch):
    x = cp.Variable(3)
    problem = minimize(cp.log_sum_exp(x), cp.sum(x) == 1)
    is_near_optimum = status != "user_limit"
    for module in (solve_module, diagnosis):  # the time limit has expired when the solution is certified and stored
        monkeypatch.setattr(module, "has_time_remaining", lambda: False)
    with pytest.warns(UserWarning, match="time limit"):
        problem.solve(**CVXCASES_METHOD, tol=tol, time_limit=None if is_near_optimum else 1e-9)
    assert problem.status == status
    assert (problem.value == approx(1 / 3 + np.log(3))) == is_near_optimum


@pytest.fixture
def returns():
    rng = np.random.default_rng(0)
    daily_returns = rng.normal(0, 0.007, (300, 2)) @ rng.normal(0.5, 0.5, (2, 8)) + rng.normal(5e-4, 0.012, (300, 8))
    return pd.DataFrame(daily_returns, pd.bdate_range("2020-01-01", periods=300), list("ABCDEFGH"))


@pytest.fixture
def certificates(monkeypatch):
    """The list of the certificates of all problems that are solved with `method="cvxcases"`."""
    recorded_certificates = []

    def solve_and_record(problem, **options):
        value = solve_module.solve_as_cvxpy_method(problem, **options)
        recorded_certificates.append(problem.solver_stats.extra_stats)
        return value

    monkeypatch.setitem(cp.Problem.REGISTERED_SOLVE_METHODS, "cvxcases", solve_and_record)
    return recorded_certificates


def test_pyportfolioopt_matches_the_closed_forms(returns, certificates):
    frontier_class = pytest.importorskip("pypfopt").EfficientFrontier
    mean, covariance, options = returns.mean(), returns.cov(), dict(CVXCASES_METHOD)
    for method_name, direction in (("min_volatility", np.ones(8)), ("max_sharpe", mean)):
        frontier = frontier_class(mean, covariance, (-50, 50), solver_options=options)
        weights = getattr(frontier, method_name)()
        expected = np.linalg.solve(covariance, direction)
        assert list(weights.values()) == approx(expected / expected.sum(), rel=1e-8)
    assert [certificate.ok for certificate in certificates] == [True, True]
    assert options == CVXCASES_METHOD


def test_pyportfolioopt_sweeps_a_target_with_a_named_solver(returns, certificates):
    pypfopt = pytest.importorskip("pypfopt")
    frontier = pypfopt.EfficientFrontier(
        252 * returns.mean(), 252 * returns.cov(), solver="SCS", solver_options=CVXCASES_METHOD
    )
    for target in (0.15, 0.16):
        frontier.efficient_risk(target)
        assert frontier.portfolio_performance()[1] == approx(target, rel=1e-5)
    assert [certificate.ok for certificate in certificates] == [True, True]


@pytest.mark.parametrize("options", [{}, {"ignore_dpp": True, "solver": "CLARABEL"}])
def test_cvxportfolio_backtest_matches_clarabel(returns, certificates, options, tmp_path):
    cvx = pytest.importorskip("cvxportfolio")

    def run_backtest(**options):
        volumes, min_history = 1e8 + 0 * returns, pd.Timedelta(days=365)
        market = cvx.UserProvidedMarketData(
            returns.assign(cash=1e-4), volumes, cash_key="cash", min_history=min_history, base_location=tmp_path
        )
        objective = cvx.ReturnsForecast() - 5 * cvx.FullCovariance() - cvx.TransactionCost(a=1e-4, b=1.0)
        policy = cvx.SinglePeriodOptimization(objective, [cvx.LongOnly(), cvx.LeverageLimit(1)], **options)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            simulator = cvx.MarketSimulator(market_data=market, base_location=tmp_path)
            return simulator.backtest(policy, returns.index[280], returns.index[290]).w_plus.to_numpy()[:-1]

    high_accuracy_options = {"solver": "CLARABEL", "tol_gap_abs": 1e-13, "tol_gap_rel": 1e-11}
    assert run_backtest(**CVXCASES_METHOD, **options) == approx(run_backtest(**high_accuracy_options), abs=1e-4)
    assert [certificate.ok for certificate in certificates] == [True] * 10


def test_skfolio_matches_the_closed_form(returns, certificates):
    optimization = pytest.importorskip("skfolio.optimization")
    model = optimization.MeanRisk(min_weights=None, max_weights=None, solver_params=CVXCASES_METHOD).fit(returns)
    expected = np.linalg.solve(returns.cov(), np.ones(8))
    assert model.weights_ == approx(expected / expected.sum(), abs=1e-4)
    assert [certificate.ok for certificate in certificates] == [True]
