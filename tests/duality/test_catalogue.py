"""For every model in the catalogue: `certify` accepts its solution and rejects perturbed ones, and its dual agrees."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MODELS

from cvxcases import certify, dualize
from cvxcases.canonicalization.internals import get_dense_value

pytestmark = pytest.mark.filterwarnings("ignore:.*(sparse CVXPY|SCIPY|backend)")


@pytest.fixture(params=MODELS)
def build_problem(request):
    return MODELS[request.param]


def build_and_solve(build_problem):
    problem = build_problem()
    problem.solve(solver="CLARABEL")
    return problem


def test_correct_solution_is_certified(build_problem):
    problem = build_and_solve(build_problem)
    certificate = certify(problem)
    assert certificate.ok, certificate.reason
    assert certificate.dual_value == pytest.approx(problem.value, rel=1e-5)


def test_perturbed_point_is_rejected(build_problem):
    problem = build_and_solve(build_problem)
    for variable in problem.variables():
        variable.save_value(0.9 * get_dense_value(variable))
    assert not certify(problem).ok


def test_perturbed_multipliers_are_rejected(build_problem):
    problem = build_and_solve(build_problem)
    duals = [dual for constraint in problem.constraints for dual in constraint.dual_variables]
    for dual in duals:
        dual.save_value(1.1 * dual.value + 0.01)
    assert certify(problem).ok == (not duals)


def test_recover_stores_the_primal_solution(build_problem):
    expected, problem = build_and_solve(build_problem), build_problem()
    dual = dualize(problem)
    assert dual.solve(solver="CLARABEL") == pytest.approx(expected.value, rel=1e-6)
    dual.recover()
    assert problem.status == "optimal"
    assert problem.value == pytest.approx(expected.value, rel=1e-6)
    certificate = certify(problem, tol=1e-5)
    assert certificate.ok, certificate.reason


@pytest.mark.parametrize("objective_scale", [1e-8, 1e7])
@pytest.mark.parametrize("point_scale", [1.0, 0.99])
def test_certification_is_invariant_to_rescaling(build_problem, objective_scale, point_scale):
    problem = build_and_solve(build_problem)
    for variable in problem.variables():
        variable.save_value(point_scale * get_dense_value(variable))
    rng = np.random.default_rng(1)
    constraints = []
    for constraint in problem.constraints:
        constraint_scale = 10 ** rng.uniform(-6, 6)
        scaled = type(constraint)(*(constraint_scale * arg for arg in constraint.args), *constraint.get_data()[:-1])
        for scaled_dual, original_dual in zip(scaled.dual_variables, constraint.dual_variables, strict=True):
            scaled_dual.save_value(original_dual.value * objective_scale / constraint_scale)
        constraints.append(scaled)
    rescaled = cp.Problem(type(problem.objective)(objective_scale * problem.objective.expr), constraints)
    assert certify(rescaled).ok == certify(problem).ok
