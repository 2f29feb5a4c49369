"""A fault in any stage outside the trusted packages can prevent a certificate, but cannot make one false."""

import importlib
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MAY_BE_UNCERTIFIED, MODELS, maximize, minimize, with_variables
from pytest import approx

from cvxcases import certify, solve
from cvxcases.core.iterate import Iterate, SolverStatus
from cvxcases.core.rounding import DoubleDouble
from cvxcases.solving import candidates, certification, strategy_selection
from cvxcases.solving.record import get_problem_solver
from cvxcases.verification.bounds import VerifiedBounds
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint

pytestmark = MAY_BE_UNCERTIFIED

FAULTS = {
    "scaled": lambda values: 1.01 * values,
    "shifted": lambda values: values - 0.3,
    "negated": np.negative,
    "zero": np.zeros_like,
    "huge": lambda values: 1e18 * values,
    "nan": lambda values: np.nan * values,
}
CONTAINERS = (Iterate, DoubleDouble, PrimalPoint, DualPoint)
BUILDERS = MODELS | {
    "ties": with_variables(4, nonneg=True)(lambda x: minimize(cp.sum(x), cp.sum(x) >= 1)),
    "infeasible": with_variables(2)(lambda x: minimize(x[0], cp.sum(x) >= 3, x <= 1)),
    "unbounded": with_variables(2)(lambda x: minimize(x[0], x[0] <= x[1], x[1] <= 3)),
    "small entry": with_variables(2, nonneg=True)(lambda x: maximize(cp.sum(x), x <= [2, 0.3 - 0.1 - 0.2])),
}


def disable_initial_strategies(monkeypatch):
    monkeypatch.setattr(strategy_selection, "select_initial_strategies", lambda *arguments, **options: [])


def select_interior_point(monkeypatch):
    monkeypatch.setattr(strategy_selection, "MIN_INTERIOR_POINT_NONZEROS", 0)


def select_scs(monkeypatch):
    monkeypatch.setattr(strategy_selection, "_compute_scs_iteration_limit", lambda program: 2000)


# For each stage: the path in `cvxcases` of the function to corrupt, the models that call it, and a patch to select it.
STAGES = {
    "PIQP": ("solving.strategies.run_piqp", ["lp", "lasso", "small entry"], None),
    "Clarabel": ("solving.strategies.run_clarabel", ["qcqp", "entropy", "psd", "infeasible", "unbounded"], None),
    "interior point": ("solving.strategies.InteriorPointSolver.solve_to_tolerance", ["qcqp"], select_interior_point),
    "SCS": ("solvers.scs_adapter.truncate_iterate", ["psd"], select_scs),
    "fallback": ("solving.strategies.run_clarabel", ["lp", "entropy"], disable_initial_strategies),
    "transform": ("solving.strategies.ProgramTransform.restore_iterate", ["qcqp"], disable_initial_strategies),
    "simplex": ("refinement.active_set.run_simplex", ["ties"], None),
    "polish": ("refinement.active_set.ActiveSetSystem.refine_in_extended_precision", ["lp", "qp"], None),
    "centering": ("refinement.feasibility_restoration.centred", ["qcqp", "entropy"], None),
    "primal restoration": ("refinement.projection_targets.PrimalTarget.candidates", ["entropy", "psd"], None),
    "dual restoration": ("refinement.projection_targets.DualTarget.candidates", ["psd", "infeasible"], None),
    "ray vertex": ("refinement.rays._find_vertex_ray", ["infeasible"], None),
    "inner program": ("solving.auxiliary_programs.run_clarabel", ["support function"], None),
}
STAGE_MODEL_PAIRS = [(stage, name) for stage, (_, names, _) in STAGES.items() for name in names]


@cache
def compute_optimum(name):
    return BUILDERS[name]().solve(solver="CLARABEL")


def corrupt_result(result, fault, status=None):
    """Return `result` with `fault` applied to each float array in it, and with `status`, if given, in an iterate."""
    if isinstance(result, np.ndarray) and result.dtype == float:
        return fault(result)
    if isinstance(result, CONTAINERS):
        corrupted = type(result)(*(corrupt_result(field, fault) for field in result))
        return corrupted._replace(status=status) if status and isinstance(result, Iterate) else corrupted
    if hasattr(result, "__next__"):
        return (corrupt_result(item, fault, status) for item in result)
    return result


def inject_fault(monkeypatch, path, fault, status=None):
    """Apply `fault` to every result of the function at `path`. Return the list of its calls that return a result."""
    package, module, *attribute_names, name = path.split(".")
    namespace = importlib.import_module(f"cvxcases.{package}.{module}")
    for attribute in attribute_names:
        namespace = getattr(namespace, attribute)
    function, calls = getattr(namespace, name), []

    def call_and_corrupt(*arguments, **options):
        result = function(*arguments, **options)
        if result is not None:
            calls.append(arguments)
        return corrupt_result(result, fault, status)

    monkeypatch.setattr(namespace, name, call_and_corrupt)
    return calls


def assert_certificate_is_true(certificate, optimum):
    assert certificate.lower - 1e-7 <= optimum
    assert optimum <= certificate.upper + 1e-7
    if certificate.ok and np.isfinite(optimum):
        assert certificate.claim == "optimal"
        assert certificate.primal_value == approx(optimum, rel=2e-6)
    elif certificate.ok:
        assert certificate.claim == ("infeasible" if optimum > 0 else "unbounded")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("stage", "name"), STAGE_MODEL_PAIRS)
def test_corrupted_stage_gives_no_false_certificate(stage, name, fault, monkeypatch):
    path, _, select_stage = STAGES[stage]
    optimum = compute_optimum(name)
    if select_stage:
        select_stage(monkeypatch)
    calls = inject_fault(monkeypatch, path, FAULTS[fault])
    assert_certificate_is_true(solve(BUILDERS[name]()), optimum)
    assert calls


@pytest.mark.parametrize("status", [SolverStatus.SOLVED, SolverStatus.INFEASIBLE, SolverStatus.UNBOUNDED])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["lp", "qcqp", "entropy", "psd"])
def test_corrupting_every_solver_gives_no_false_certificate(name, fault, status, monkeypatch):
    optimum = compute_optimum(name)
    calls = inject_fault(monkeypatch, "solving.strategies.run_clarabel", FAULTS[fault], status)
    inject_fault(monkeypatch, "solving.strategies.run_simplex", FAULTS[fault], status)
    piqp_calls = inject_fault(monkeypatch, "solving.strategies.run_piqp", FAULTS[fault], status)
    assert_certificate_is_true(solve(BUILDERS[name]()), optimum)
    assert calls + piqp_calls


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["lp", "entropy"])
def test_corrupted_values_on_the_problem_are_not_certified(name, fault, monkeypatch):
    store_values, calls = candidates.store_values, []

    def store_corrupted_values(problem, model, x, z):
        calls.append(x)
        store_values(problem, model, FAULTS[fault](x), z)

    monkeypatch.setattr(candidates, "store_values", store_corrupted_values)
    certificate = solve(BUILDERS[name]())
    assert calls
    assert not certificate.ok
    assert_certificate_is_true(certificate, compute_optimum(name))


@pytest.mark.parametrize("fault", FAULTS)
def test_corrupted_auxiliary_multipliers_do_not_certify_a_wrong_multiplier(fault, monkeypatch):
    problem = MODELS["l1 ball"]()
    problem.solve(solver="CLARABEL")
    (multiplier,) = problem.constraints[0].dual_variables[:1]
    multiplier.save_value(2 * multiplier.value)
    calls = inject_fault(monkeypatch, "solving.certification.generate_auxiliary_iterates", FAULTS[fault])
    assert "multipliers are at fault" in certify(problem).reason
    assert calls


@pytest.mark.parametrize("fault", FAULTS)
def test_corrupted_estimate_does_not_certify_a_suboptimal_point(fault, monkeypatch):
    """The optimum is 0.3125, and the point has the value 0.531."""
    x, calls = cp.Variable(2), []
    problem = minimize(cp.sum_squares(x / 2e5 + [-0.5, 0.5]), x >= 0, cp.sum(x) == 5e4)
    problem.solve(solver="CLARABEL")
    x.value = [2.5e4, 2.5e4]
    update_estimate = VerifiedBounds.update_estimate

    def update_corrupted_estimate(bounds, iterate):
        calls.append(iterate)
        update_estimate(bounds, corrupt_result(iterate, FAULTS[fault]))

    monkeypatch.setattr(VerifiedBounds, "update_estimate", update_corrupted_estimate)
    monkeypatch.setattr(certification, "evaluate_objective", lambda *arguments: 0.3125)
    certificate = certify(problem)
    assert calls
    assert not certificate.ok
    assert_certificate_is_true(certificate, 0.3125)


def test_verified_results_are_read_only():
    problem = MODELS["lp"]()
    solve(problem)
    bounds = get_problem_solver(problem).analysis.stored.bounds
    for name in ("lower", "upper", "primal", "dual", "infeasibility_ray", "program"):
        with pytest.raises(AttributeError):
            setattr(bounds, name, None)
    for array in (*bounds.primal.x, bounds.primal.s, *bounds.dual.xz, bounds.dual.z):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0.0
