"""An error or a warning names the part of the model and the cause that applies."""

import logging

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MODELS, maximize, minimize

import cvxcases as cc
from cvxcases.canonicalization import internals


def get_error_message(problem, error_type, **options):
    with pytest.raises(error_type) as error:
        cc.solve(problem, **options)
    assert isinstance(error.value, ValueError)
    return str(error.value)


def get_failure_reason(problem, **options):
    with pytest.warns(UserWarning, match="could not be certified") as warnings:
        certificate = cc.solve(problem, **options)
    assert certificate.reason in str(warnings[-1].message)
    return certificate.reason


def test_nonconvex_subexpression_is_named():
    w = cp.Variable(2, name="w")
    deviation = cp.sqrt(cp.quad_form(w, np.eye(2)))
    risk = (2 * deviation <= 0.05).set_label("risk")
    message = get_error_message(maximize(cp.sum(w), w >= 0, risk), cp.error.DCPError)
    assert f"in constraint 'risk', the curvature of {' '.join(str(deviation).split())} is unknown" in message
    assert "is convex" in message
    assert "qcp" not in message


@pytest.mark.parametrize(
    ("build_problem", "expected"),
    [
        (lambda x: minimize(x, cp.abs(x) >= 1), "'constraints[0]' has arguments of the wrong curvature"),
        (lambda x: maximize(cp.abs(x), x <= 1), "the objective is to maximize an expression, but abs(x) is convex"),
        (lambda x: minimize(x + x * x), "in the objective, the curvature of x * x is unknown"),
    ],
)
def test_curvature_violation_is_described(build_problem, expected):
    assert expected in get_error_message(build_problem(cp.Variable(name="x")), cp.error.DCPError)


def test_message_is_short_for_large_data():
    x = cp.Variable(900)
    assert len(get_error_message(minimize(cp.sqrt(cp.norm(x - np.arange(900) / 7))), cp.error.DCPError)) < 700


def test_nongeometric_variable_is_named():
    x, y = cp.Variable(pos=True), cp.Variable(name="y")
    message = get_error_message(minimize(x, (x * y >= 1).set_label("area")), cp.error.DGPError, gp=True)
    assert "constraint 'area' contains y." in message


@pytest.mark.parametrize("gp", [False, True])
def test_unset_parameter_is_named(gp):
    x, demand = cp.Variable(pos=True), cp.Parameter(pos=True, name="demand")
    message = get_error_message(minimize(x, (x >= demand).set_label("supply")), cp.error.ParameterError, gp=gp)
    assert "'demand', with no value. It is in constraint 'supply'." in message


def test_mixed_integer_advice_names_solvers_that_accept_the_model():
    x = cp.Variable(2, integer=True)
    linear, quadratic = minimize(cp.norm1(x - 0.3)), minimize(cp.sum_squares(x - 0.3))
    assert "HIGHS" in get_error_message(linear, ValueError)
    assert linear.solve(solver="HIGHS") == pytest.approx(0.6)
    message = get_error_message(quadratic, ValueError)
    assert "SCIP" in message
    assert "HIGHS" not in message
    with pytest.raises(cp.SolverError):
        quadratic.solve(solver="HIGHS")


def test_shadow_prices_name_the_constraint_that_rounded_integers_violate():
    """The point is one that a solver with an integrality tolerance of 1e-6 accepts."""
    output, is_on = cp.Variable(2, nonneg=True), cp.Variable(2, boolean=True)
    problem = minimize(cp.sum(output + 1e3 * is_on), output >= [5, 40], (output <= 1e9 * is_on).set_label("link"))
    output.save_value(np.array([5.0, 40.0]))
    is_on.save_value(np.array([1.0, 4e-8]))
    internals.store_outcome(problem, cp.OPTIMAL, problem.objective.value, None)
    with pytest.raises(ValueError, match=r"with the integers rounded, 'link'\[1\] is violated by 40,"):
        cc.shadow_prices(problem)


def test_failure_names_a_missing_interior():
    x = cp.Variable(2)
    reason = get_failure_reason(minimize(x[1], cp.norm(x - [1, 0]) <= 1, cp.norm(x + np.array([1, 0])) <= 1))
    assert "no interior" in reason
    assert "offset" not in reason


def test_failure_names_the_variable_of_an_unattained_optimum():
    x = cp.Variable(name="x")
    assert "not be attained: 'x' can grow" in get_failure_reason(minimize(cp.inv_pos(cp.log(x))))


def test_failure_names_a_small_tolerance():
    assert "tol=1e-16 is likely too small" in get_failure_reason(MODELS["entropy"](), tol=1e-16)


def test_failure_names_an_offset():
    x = cp.Variable(2, name="x")
    distances = cp.norm(x - 1e13) + cp.norm(x - (1e13 + np.array([1.0, 2.0])))
    problem = minimize(distances, 0.3 * x[0] + 0.7 * x[1] >= 1e13 + 5.1)
    assert "offset from the data and from 'x'[" in get_failure_reason(problem)


def test_certify_repeats_the_cause_instead_of_recommending_solve():
    x = cp.Variable(name="x")
    get_failure_reason(problem := minimize(cp.inv_pos(cp.log(x))))
    assert "not be attained" in cc.certify(problem).reason


def test_verbose_prints_an_iteration_table_and_configures_no_logger(capsys):
    logger = logging.getLogger("cvxcases")
    cc.solve(problem := MODELS["entropy"](), verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:2] == ["iteration", "objective"]
    last_row = lines[2 + problem.solver_stats.num_iters].split()
    assert int(last_row[0]) == problem.solver_stats.num_iters
    assert abs(float(last_row[1])) == pytest.approx(abs(problem.value), rel=1e-4)
    assert (logger.level, logger.handlers) == (logging.NOTSET, [])


@pytest.mark.parametrize("verbose", [False, True])
def test_configured_logger_receives_the_log_instead_of_standard_output(verbose, caplog, capsys):
    with caplog.at_level(logging.INFO, "cvxcases"):
        cc.solve(MODELS["lp"](), verbose=verbose)
    assert "PIQP: solved after" in caplog.text
    assert "Certified optimal" in caplog.text
    assert not capsys.readouterr().out
