"""`compare`: its rows, its progress messages, and failures of the worker process."""

import cvxpy as cp
import matplotlib
import numpy as np
import pytest
from catalogue import MODELS

from cvxcases import compare, svm_dual
from cvxcases.comparison import worker

matplotlib.use("Agg")


def test_supporting_solvers_run_by_default_and_problem_is_not_modified():
    problem = MODELS["psd"]()
    value = problem.solve(solver="CLARABEL")
    point = problem.variables()[0].value
    comparison = compare(problem)
    assert {"CLARABEL", "SCS", "CVXCASES"} <= {row.solver for row in comparison.rows}
    assert not {"ECOS", "OSQP"} & {row.solver for row in comparison.rows}
    assert comparison.rows[0].ok
    assert comparison.rows[0].value == pytest.approx(value, rel=1e-5)
    assert problem.variables()[0].value is point
    assert problem.solver_stats.solver_name == "CLARABEL"


def test_rows_are_sorted_printed_and_plotted():
    rng = np.random.default_rng(0)
    problem = svm_dual(1e6 * rng.standard_normal((20, 30)), np.arange(20) % 2, cp.Parameter(value=1.0))
    comparison = compare(problem, ["<i>$x", "osqp", "CVXCASES"])
    assert [(row.solver, row.ok) for row in comparison.rows] == [("CVXCASES", True), ("OSQP", False), ("<I>$X", False)]
    assert comparison.rows[2].status == "unavailable"
    assert problem.status is None
    assert "&lt;I&gt;" in comparison._repr_html_()
    assert "<I>" not in comparison._repr_html_()
    assert "CVXCASES" in str(comparison)
    assert comparison.to_pandas()["ok"].tolist() == [True, False, False]
    axes = comparison.plot()
    axes.figure.canvas.draw()
    assert len(axes.patches) == 3


def test_timeout_crash_and_exception_are_reported_as_rows(monkeypatch, capsys):
    fault_injection_script = """
import os, time, cvxpy
solve = cvxpy.Problem.solve
def solve_with_faults(self, solver=None, **options):
    if len(self.constraints) > 1 and solver == "SCS": time.sleep(600)
    if len(self.constraints) > 1 and solver == "SCIPY": os._exit(7)
    if len(self.constraints) > 1 and solver == "HIGHS": raise RuntimeError("injected fault")
    return solve(self, solver=solver, **options)
cvxpy.Problem.solve = solve_with_faults
"""
    monkeypatch.setattr(worker, "WORKER_SCRIPT", fault_injection_script + worker.WORKER_SCRIPT)
    rows = compare(MODELS["lp"](), ["SCS", "SCIPY", "HIGHS", "CLARABEL"], time_limit=3).rows
    statuses = {row.solver: row.status for row in rows}
    assert statuses == {"CLARABEL": "optimal", "SCS": "time_limit", "SCIPY": "crashed", "HIGHS": "error"}
    assert rows[0].ok
    assert "running CLARABEL (4 of 4)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("delay", "has_stderr", "expected"),
    [(600.0, True, ""), (0.0, True, "compare: running CLARABEL (1 of 1)\n"), (0.0, False, "")],
)
def test_progress_is_written_only_to_standard_error_after_delay(delay, has_stderr, expected, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("cvxcases.comparison.compare.PROGRESS_DELAY_SECONDS", delay)
        if not has_stderr:
            patch.setattr("sys.stderr", None)
        compare(MODELS["lp"](), "CLARABEL")
    output = capsys.readouterr()
    assert output.err == expected
    assert output.out == ""


def test_options_are_passed_to_solver_and_rows_report_true_error():
    x = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x / 2e5 + [-0.5, 0.5])), [x >= 0, cp.sum(x) == 5e4])
    rows = compare(problem, {"CLARABEL": {"max_iter": 2}, "CVXCASES": {}, "SCS": {"no_such_option": 1}}).rows
    cvxcases_row, iteration_limit_row, invalid_option_row = rows
    assert cvxcases_row.solver == "CVXCASES"
    assert cvxcases_row.ok
    assert cvxcases_row.value == pytest.approx(0.3125)
    assert cvxcases_row.error < 1e-6
    assert iteration_limit_row.status == "user_limit"
    assert iteration_limit_row.error == pytest.approx(abs(iteration_limit_row.value / 0.3125 - 1), abs=1e-6)
    assert iteration_limit_row.error > 1e-3
    assert invalid_option_row.status == "error"


def test_worker_handles_startup_output_and_deep_expression(monkeypatch):
    monkeypatch.setattr(
        worker, "WORKER_SCRIPT", "print('hello', end='', flush=True); print('later')\n" + worker.WORKER_SCRIPT
    )
    state = x = cp.Variable(2)
    for _ in range(90):
        state = 0.99 * state + 1
    (row,) = compare(cp.Problem(cp.Minimize(cp.norm(state)), [x >= 0]), "CLARABEL", time_limit=30).rows
    assert row.ok, row.reason


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="options"):
        compare(MODELS["lp"](), {"SCS": 1e-9})
    with pytest.raises(ValueError, match="time_limit"):
        compare(MODELS["lp"](), time_limit=0)
    with pytest.raises(TypeError, match="solvers"):
        compare(MODELS["lp"](), [3])
