"""Each strategy in isolation on the catalogue's models, on which `solve` would not otherwise need a fallback."""

from dataclasses import replace
from functools import cache

import pytest
from catalogue import MAY_BE_UNCERTIFIED, MODELS
from pytest import approx

from cvxcases import solve
from cvxcases.solvers.clarabel_adapter import run_clarabel
from cvxcases.solvers.interior_point import solver as interior_point
from cvxcases.solving import fallback_solver, strategy_selection
from cvxcases.solving.record import get_problem_solver

pytestmark = [MAY_BE_UNCERTIFIED, pytest.mark.filterwarnings("ignore:.*(sparse CVXPY|SCIPY|backend)")]


@cache
def compute_optimum(name):
    return MODELS[name]().solve(solver="CLARABEL")


def count_certified_models(model_names, solver_name):
    """Return how many models were certified by `solver_name`. Assert that every certificate is true."""
    certified_count = 0
    for name in model_names:
        problem = MODELS[name]()
        certificate = solve(problem)
        optimum = compute_optimum(name)
        assert certificate.lower <= optimum + 1e-6 * abs(optimum), name
        assert certificate.upper >= optimum - 1e-6 * abs(optimum), name
        if certificate.ok:
            assert problem.value == approx(optimum, rel=2e-6), name
            certified_count += problem.solver_stats.solver_name == solver_name
    return certified_count


@pytest.mark.parametrize("strategy", strategy_selection.TRANSFORMED_STRATEGIES, ids=lambda strategy: strategy.name)
def test_transformed_strategy_certifies_the_catalogue(strategy, monkeypatch):
    """The change of variables is built from an inaccurate iterate, which is not itself verified."""
    calls = []

    def build_transform(program, previous_iterate):
        calls.append(program)
        return strategy.build_transform(program, run_clarabel(program, 1e-3))

    only_strategy = replace(strategy, build_transform=build_transform)
    monkeypatch.setattr(fallback_solver, "select_strategies", lambda *arguments: [only_strategy])
    assert count_certified_models(MODELS, "CLARABEL") >= 0.9 * len(MODELS)
    assert len(calls) >= len(MODELS)


def test_interior_point_method_certifies_the_models_that_it_supports(monkeypatch):
    model_names = [
        name
        for name in MODELS
        if interior_point.supports_program(strategy_selection.convert_to_standard_form(build_program(name))[0])
    ]
    monkeypatch.setattr(strategy_selection, "MIN_INTERIOR_POINT_NONZEROS", -1)
    monkeypatch.setattr(strategy_selection, "_can_use_piqp", lambda program: False)
    assert len(model_names) >= 30
    assert count_certified_models(model_names, "CVXCASES") >= 0.9 * len(model_names)


def test_scs_certifies_the_semidefinite_models(monkeypatch):
    model_names = [name for name in MODELS if any(cone.kind == "psd" for cone in build_program(name).cones)]
    monkeypatch.setattr(
        strategy_selection, "_compute_scs_iteration_limit", lambda program: 5000 if program.is_curved.any() else 0
    )
    assert len(model_names) >= 10
    assert count_certified_models(model_names, "SCS") >= 0.9 * len(model_names)


def build_program(name):
    return get_problem_solver(MODELS[name]()).model.program
