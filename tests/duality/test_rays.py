"""`certify` accepts the statuses "infeasible" and "unbounded" only if they are correct."""

import cvxpy as cp
import pytest
from catalogue import MODELS, certify_claim, maximize, minimize, with_variables

from cvxcases import certify, dualize

over_2d_vector = with_variables(2)
INFEASIBLE = {
    "equalities": over_2d_vector(lambda x: minimize(0, cp.sum(x) == 1, 2 * cp.sum(x) == 3)),
    "attribute": with_variables(2, nonneg=True)(lambda x: minimize(x[0], cp.sum(x) <= -1)),
    "bounds": with_variables(2, bounds=[0, 1])(lambda x: minimize(x[0], cp.sum(x) >= 3)),
    "norm": over_2d_vector(lambda x: minimize(x[0], cp.norm(x) <= 1, x[0] >= 2)),
    "two discs": over_2d_vector(lambda x: minimize(x[0], cp.sum_squares(x) <= 1, cp.sum_squares(x - 3) <= 1)),
    "soc": over_2d_vector(lambda x: minimize(x[0], cp.SOC(1.0, x), x[0] >= 2)),
    "exp": over_2d_vector(lambda x: minimize(x[1], cp.exp(x) <= 1, x[1] >= 1)),
    "domain": over_2d_vector(lambda x: minimize(x[0], cp.sqrt(x[0]) >= 1, x <= -1)),
    "domain of the objective": over_2d_vector(lambda x: maximize(cp.sum(cp.log(x)), cp.sum(x) <= -1)),
    "psd": with_variables((2, 2), PSD=True)(lambda X: minimize(X[0, 0], cp.diag(X) == 1, X[0, 1] == 2)),
    "complex": with_variables(2, complex=True)(lambda z: minimize(0, z == 1j, cp.sum(z) == 1)),
    "badly scaled": over_2d_vector(lambda x: minimize(x[0], 1e-3 * x[0] >= 4e-3, 1e5 * x[0] <= 3e5)),
}
UNBOUNDED = {
    "lp": over_2d_vector(lambda x: minimize(x[0], x[0] <= x[1], x[1] <= 3)),
    "free": over_2d_vector(lambda x: maximize(cp.sum(x))),
    "qp": over_2d_vector(lambda x: minimize(cp.square(x[0] - x[1]) - x[0], x >= 0)),
    "norm": over_2d_vector(lambda x: minimize(cp.norm(x) - 2 * x[0])),
    "exp": over_2d_vector(lambda x: minimize(x[0], cp.exp(x[0]) <= x[1], x[1] <= 1)),
    "psd": with_variables((2, 2), PSD=True)(lambda X: maximize(X[0, 1], X[0, 0] == X[1, 1])),
}


@pytest.mark.parametrize("solver", sorted(set(cp.installed_solvers()) - {"ECOS_BB", "PIQP"}))
def test_reason_names_conflict_for_every_solver(solver):
    x, y = cp.Variable(), cp.Variable()
    problem = minimize(x + y, (x >= 4).set_label("floor"), (y >= 0).set_label("other"), (x <= 3).set_label("cap"))
    problem.solve(solver=solver)
    certificate = certify(problem)
    assert certificate.ok
    assert certificate.claim == "infeasible"
    assert "'floor', 'cap'" in certificate.reason
    assert "other" not in certificate.reason


@pytest.mark.parametrize("name", INFEASIBLE)
def test_infeasibility_is_proved(name):
    problem = INFEASIBLE[name]()
    problem.solve(solver="CLARABEL")
    assert certify(problem).claim == "infeasible"
    assert certify(problem).ok
    assert certify_claim("infeasible", INFEASIBLE[name]()).ok
    assert not certify_claim("unbounded", INFEASIBLE[name]()).ok
    dual = dualize(problem)
    dual.solve(solver="CLARABEL")
    assert dual.status in ("unbounded", "infeasible")


@pytest.mark.parametrize("name", UNBOUNDED)
def test_unboundedness_is_proved(name):
    problem = UNBOUNDED[name]()
    problem.solve(solver="CLARABEL")
    assert certify(problem).claim == "unbounded"
    assert certify(problem).ok
    assert certify_claim("infeasible_or_unbounded", UNBOUNDED[name]()).claim == "unbounded"
    assert not certify_claim("infeasible", UNBOUNDED[name]()).ok


@pytest.mark.parametrize("status", ["infeasible", "unbounded"])
@pytest.mark.parametrize("name", MODELS)
def test_false_claims_are_rejected(name, status):
    assert not certify_claim(status, MODELS[name]()).ok


@pytest.mark.parametrize(
    ("status", "build_problem"),
    [
        ("infeasible", over_2d_vector(lambda x: minimize(0, 1e-9 * x >= 1))),
        ("infeasible", over_2d_vector(lambda x: minimize(0, x[0] - x[1] >= 1, x[0] <= (1 + 1e-9) * x[1]))),
        ("infeasible", over_2d_vector(lambda x: minimize(0, cp.inv_pos(x) <= 1e-9))),
        ("infeasible", over_2d_vector(lambda x: minimize(0, cp.log(x) >= 30))),
        ("infeasible", over_2d_vector(lambda x: minimize(0, cp.norm(x) <= 1, x[0] >= 1))),
        ("infeasible", over_2d_vector(lambda x: minimize(0, cp.norm(x) <= 1e-3 * x[0] + x[1] - 1))),
        ("unbounded", over_2d_vector(lambda x: minimize(1e-14 * cp.sum_squares(x) - x[0]))),
        ("unbounded", over_2d_vector(lambda x: maximize(x[0], 1e-12 * x <= 1))),
    ],
)
def test_false_claims_are_rejected_for_nearly_infeasible_or_unbounded_problems(status, build_problem):
    assert not certify_claim(status, build_problem()).ok
