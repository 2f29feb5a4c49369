"""Properties of every builder, tested on each formulation of each case in `table.CASES`."""

import copy
import itertools
import pickle
from functools import partial

import cvxpy as cp
import numpy as np
import pytest
from table import CASES

from cvxcases import certify, duality_gap, dualize, duals

FORMULATIONS = {
    f"{name}/{index}": (case, builder) for name, case in CASES.items() for index, builder in enumerate(case.builders)
}
PARAMETRIC_FORMULATION_NAMES = [name for name, (case, _) in FORMULATIONS.items() if case.parameter_name]
pytestmark = pytest.mark.filterwarnings("ignore:.*backend")


@pytest.fixture(params=FORMULATIONS)
def formulation(request):
    """A case, and a function that builds one of its formulations from the case's inputs."""
    case, builder = FORMULATIONS[request.param]
    return case, partial(builder, **case.inputs)


def build_and_solve(build, **options):
    """Return the problem `build()`, solved to optimality with the given `options`."""
    problem = build()
    problem.solve(**options)
    assert problem.status == "optimal"
    assert np.isfinite(problem.value)
    return problem


@pytest.mark.parametrize("solver", [None, "CLARABEL", "ECOS"])
def test_result_is_independent_of_formulation_and_solver(formulation, solver):
    if solver not in (None, *cp.installed_solvers()):
        pytest.skip(f"{solver} is not installed")
    case, build = formulation
    reference = build_and_solve(partial(case.builders[0], **case.inputs))
    problem = build_and_solve(build, solver=solver)
    certificate = certify(problem)
    assert certificate.ok, certificate.reason
    assert duality_gap(reference, problem).relative < 1e-6
    assert certificate.lower <= certify(reference).upper
    assert certify(reference).lower <= certificate.upper
    for field in case.result_fields:
        assert getattr(problem.result, field) == pytest.approx(getattr(reference.result, field), abs=2e-3), field


def list_compatible_solvers(problem):
    """SCS supports every cone. OSQP, HiGHS and PIQP support quadratic programs, and SciPy only linear programs."""
    solvers = ["SCS"]
    if problem.is_qp():
        solvers += ["OSQP", "HIGHS", "PIQP"]
        if problem.objective.expr.is_pwl():
            solvers.append("SCIPY")
    return solvers


def test_every_compatible_solver_solves_the_model(formulation):
    _, build = formulation
    expected = build_and_solve(build)
    for solver in list_compatible_solvers(expected):
        problem = build()
        assert problem.solve(solver=solver) == pytest.approx(expected.value, rel=1e-2, abs=1e-3), solver
        assert problem.solver_stats.solver_name == solver


def test_default_solution_passes_general_verification(formulation):
    """The case's closed-form bounds and its CVXPY model must describe the same problem."""
    _, build = formulation
    problem = build_and_solve(build)
    general_certificate = certify(cp.Problem(problem.objective, problem.constraints))
    assert general_certificate.ok, general_certificate.reason
    assert problem.objective.value == pytest.approx(problem.value, rel=1e-9)
    assert all(duals(problem)[constraint.label] is not None for constraint in problem.constraints)
    if problem.has_structured_method:
        assert problem.solver_stats.solver_name == "CVXCASES"
        assert certify(problem).gap <= 1e-8


def test_perturbing_any_primal_or_dual_variable_fails_certification(formulation):
    _, build = formulation
    problem = build_and_solve(build)
    dual_variables = [dual for constraint in problem.constraints for dual in constraint.dual_variables]
    optimum = problem.value
    for variable in problem.variables() + dual_variables:
        optimal_value = variable.value
        perturbation = 0.05 * (1 + np.abs(optimal_value))
        for perturbed_value in (optimal_value + perturbation, optimal_value - perturbation, optimal_value * np.nan):
            variable.save_value(perturbed_value)
            certificate = certify(problem)
            assert not certificate.ok, variable.name()
            assert certificate.lower - 1e-8 <= optimum
            assert optimum <= certificate.upper + 1e-8
        variable.save_value(optimal_value)
    assert certify(problem).ok


def test_certificate_reports_a_violated_constraint_by_label(formulation):
    """CVXPY's `violation()` is the reference for which constraints a perturbed variable violates."""
    _, build = formulation
    problem = build_and_solve(build)
    labels = [constraint.label for constraint in problem.constraints]
    assert [row.label for row in certify(problem).constraints if row.label in labels] == labels
    detected_labels = set()
    for variable, sign in itertools.product(problem.variables(), (1, -1)):
        optimal_value = variable.value
        variable.save_value(optimal_value + sign * (1 + np.abs(optimal_value)))
        with np.errstate(all="ignore"):
            violated = {constraint.label for constraint in problem.constraints if np.max(constraint.violation()) > 1e-3}
        reported = {row.label for row in certify(problem).constraints if row.primal_residual > 1e-6}
        if violated:
            assert violated & reported, variable.name()
        detected_labels |= violated & reported
        variable.save_value(optimal_value)
    assert detected_labels


def test_dualize_recovers_the_same_solution(formulation):
    case, build = formulation
    expected = build_and_solve(build)
    problem = build()
    dual = dualize(problem)
    assert dual.solve(solver="CLARABEL") == pytest.approx(expected.value, rel=1e-6)
    dual.recover()
    field = case.result_fields[0]
    assert getattr(problem.result, field) == pytest.approx(getattr(expected.result, field), abs=2e-3)


@pytest.mark.parametrize("solver", [None, "CLARABEL"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda problem: pickle.loads(pickle.dumps(problem))])
def test_copy_keeps_the_solution_and_has_independent_variables(formulation, solver, clone):
    case, build = formulation
    problem = build_and_solve(build, solver=solver)
    problem_copy = clone(problem)
    field = case.result_fields[0]
    assert problem_copy.status == problem.status
    assert problem_copy.value == problem.value
    assert certify(problem_copy).ok
    assert getattr(problem_copy.result, field) == pytest.approx(getattr(problem.result, field))
    assert (problem_copy + problem).solve(solver="CLARABEL") == pytest.approx(2 * problem.value, rel=1e-6)
    assert clone(build()).solve() == pytest.approx(problem.value, rel=1e-6)


def test_builder_neither_modifies_nor_aliases_its_inputs(formulation):
    case, build = formulation
    inputs = copy.deepcopy(case.inputs)
    problem = build(**inputs)
    assert pickle.dumps(inputs) == pickle.dumps(copy.deepcopy(case.inputs))
    for value in inputs.values():
        if hasattr(value, "dtype"):
            value *= -3
    assert problem.solve() == pytest.approx(build_and_solve(build).value)


@pytest.mark.parametrize("solver", [None, "CLARABEL"])
@pytest.mark.parametrize("name", PARAMETRIC_FORMULATION_NAMES)
def test_solve_uses_and_validates_the_current_parameter_value(name, solver):
    case, builder = FORMULATIONS[name]
    initial_value = case.inputs[case.parameter_name]
    parameter = cp.Parameter(np.shape(initial_value))
    problem = builder(**case.inputs | {case.parameter_name: parameter})
    with pytest.raises(ValueError, match=f"{case.parameter_name} is a Parameter with no value"):
        problem.solve(solver=solver)

    for factor in (1, 0.3, 2):
        parameter.value = factor * initial_value
        if factor != 1:
            assert not certify(problem).ok
            with pytest.raises(ValueError, match="Parameter has changed"):
                _ = problem.result
        expected = builder(**case.inputs | {case.parameter_name: factor * initial_value}).solve()
        assert problem.solve(solver=solver) == pytest.approx(expected, rel=1e-6)

    problem_copy, parameter_copy = pickle.loads(pickle.dumps((problem, parameter)))
    parameter_copy.value = parameter.value = initial_value
    assert problem_copy.solve() == pytest.approx(problem.solve())

    parameter.value = -initial_value
    with pytest.raises(ValueError, match=f"{case.parameter_name} has a negative"):
        problem.solve(solver=solver)
    assert problem.status is None
