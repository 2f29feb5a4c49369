"""`solve(problem, solver=...)`, and the adapter that runs any of CVXPY's solvers on a conic program."""

import copy
import warnings

import cvxpy as cp
import numpy as np
import pytest
from catalogue import MODELS, A, C, b, maximize, minimize
from cvxpy.constraints import PSD, SOC, NonNeg, SvecPSD, Zero
from cvxpy.reductions.solvers.conic_solvers.ecos_conif import ECOS
from cvxpy.reductions.solvers.conic_solvers.scs_conif import SCS
from cvxpy.reductions.solvers.qp_solvers.osqp_qpif import OSQP
from cvxpy.reductions.solvers.solving_chain import SolvingChain
from pytest import approx
from table import noisy, y

import cvxcases as cc
from cvxcases.core.iterate import SolverStatus
from cvxcases.refinement.feasibility_restoration import FeasibilityRestorer
from cvxcases.solvers.cvxpy_adapter import run_solver
from cvxcases.solvers.highs_adapter import run_simplex
from cvxcases.solvers.scs_adapter import run_scs
from cvxcases.solving.record import get_problem_solver

SOLVERS = [name for name in cp.installed_solvers() if name != "GLPK_MI"]  # GLPK_MI returns no multipliers
HIGH_ACCURACY_OPTIONS = {"SCS": {"eps": 1e-9}, "OSQP": {"eps_abs": 1e-9, "eps_rel": 1e-9}}


def build_geometric_mean_problem():
    x = cp.Variable(5)
    return maximize(cp.geo_mean(x, [1, 2, 3, 4, np.pi], approx=False), np.arange(1.0, 6.0) @ x <= 7)


def build_semidefinite_problem():
    X, t = cp.Variable((3, 3), symmetric=True), cp.Variable()
    return minimize(cp.trace(X) + t, X >> C, t * np.eye(3) >> X + np.diag([1.0, 2.0, 4.0]))


def build_singular_quadratic_problem():
    x = cp.Variable(4)
    return minimize(cp.quad_form(x, cp.psd_wrap(A[:2].T @ A[:2])) + b[:4] @ x, cp.abs(x) <= 1, cp.sum(x) == 1)


def build_entropy_problem():
    x = cp.Variable(4)
    return maximize(cp.sum(cp.entr(x)) - cp.sum_squares(A @ x - b), cp.sum(x) == 1, cp.norm(x) <= 0.6, x <= 1e30)


PROBLEM_BUILDERS = [
    MODELS["lp"],
    MODELS["qcqp"],
    build_singular_quadratic_problem,
    build_entropy_problem,
    build_geometric_mean_problem,
    build_semidefinite_problem,
]


def is_supported(problem, solver):
    try:
        problem.get_problem_data(solver)
    except cp.SolverError:
        return False
    return True


@np.errstate(all="ignore")
def assert_kkt_conditions(program, iterate):
    x, s, z = iterate.x.value, iterate.s, iterate.z
    has_finite_bound = program.b < 1e20
    assert iterate.status is SolverStatus.SOLVED
    assert (program.A @ x + s)[has_finite_bound] == approx(program.b[has_finite_bound], abs=1e-5)
    assert program.P @ x + z @ program.A + program.c == approx(0, abs=1e-3)  # the epigraph form gives half the digits
    assert s @ z == approx(0, abs=1e-5)
    assert program.shift_into_cones(s) == approx(s, abs=1e-4)
    assert program.shift_into_cones(z, dual=True) == approx(z, abs=1e-4)


@pytest.mark.parametrize(
    ("build_problem", "solver"),
    [
        (build_problem, solver)
        for build_problem in PROBLEM_BUILDERS
        for solver in SOLVERS
        if is_supported(build_problem(), solver)
    ],
)
def test_iterate_satisfies_the_kkt_conditions(build_problem, solver):
    program = get_problem_solver(build_problem()).model.program
    iterate = run_solver(program, solver, HIGH_ACCURACY_OPTIONS.get(solver, {}))
    assert iterate.solver == solver
    assert_kkt_conditions(program, iterate)


class UnscaledTriangleSolver(SCS):
    """A mock solver that takes a matrix's triangle without the factor of sqrt(2), as MOSEK does."""

    PSD_SQRT2_SCALING, SUPPORTED_CONSTRAINTS = False, (Zero, NonNeg, SOC, SvecPSD)

    def name(self):
        return "CUSTOM"

    def build_packing_matrix(self):
        i, j = np.triu_indices(3)
        return np.diag(np.where(i == j, 1.0, np.sqrt(2)))

    def solve_via_data(self, data, *args):
        packing = np.kron(np.eye(2), self.build_packing_matrix())
        packed = {"A": type(data["A"])(packing @ data["A"]), "b": packing @ data["b"]}
        raw_result = super().solve_via_data(data | packed, *args)
        return raw_result | {"y": np.linalg.pinv(packing) @ raw_result["y"]}


class FullMatrixSolver(UnscaledTriangleSolver):
    """A mock solver that takes the full matrix, as CVXOPT does."""

    PSD_TRIANGLE_KIND, SUPPORTED_CONSTRAINTS = None, (Zero, NonNeg, SOC, PSD)

    def build_packing_matrix(self):
        i, j = np.triu_indices(3)
        return np.where(i == j, 0.5, np.sqrt(0.5))[:, None] * (np.eye(9)[3 * i + j] + np.eye(9)[3 * j + i])


@pytest.mark.parametrize("solver", [UnscaledTriangleSolver(), FullMatrixSolver()])
def test_adapter_supports_other_semidefinite_layouts(solver):
    reference = build_semidefinite_problem()
    program = get_problem_solver(build_semidefinite_problem()).model.program
    reference.solve(solver=solver, eps=1e-9)
    assert cc.certify(reference).ok  # this confirms that the mock follows CVXPY's convention
    assert_kkt_conditions(program, run_solver(program, solver, {"eps": 1e-9}))


def test_simplex_returns_a_vertex_and_bound_multipliers():
    x = cp.Variable(3)
    program = get_problem_solver(minimize([2, 1, 4] @ x, cp.sum(x) >= 1, x >= 0, 2 * x >= -1)).model.program
    iterate = run_simplex(program)
    assert iterate.x.value.tolist() == [0, 1, 0]
    assert iterate.z.tolist() == [1, 1, 0, 3, 0, 0, 0]


@pytest.mark.parametrize("build_problem", PROBLEM_BUILDERS)
def test_direct_scs_adapter_satisfies_the_kkt_conditions_and_warm_starts(build_problem):
    program, options = get_problem_solver(build_problem()).model.program, {"eps_abs": 1e-9, "eps_rel": 1e-9}
    first, result = run_scs(program, options, {})
    assert_kkt_conditions(program, first)
    assert run_scs(program, options, result)[0].iterations < first.iterations


@pytest.mark.parametrize(("user_limit", "is_kept"), [(5.0, True), (5000.0, False)])
def test_smaller_of_two_time_limits_is_passed_to_highs(user_limit, is_kept, monkeypatch):
    limits, solve_via_data = [], SolvingChain.solve_via_data

    def record_limit(chain, problem, data, warm_start, verbose, options):
        limits.append(options["highs_options"]["time_limit"])
        return solve_via_data(chain, problem, data, warm_start, verbose, options)

    monkeypatch.setattr(SolvingChain, "solve_via_data", record_limit)
    assert cc.solve(problem := MODELS["lp"](), solver="HIGHS", time_limit=900, highs_options={"time_limit": user_limit})
    assert problem.solver_stats.solver_name == "HIGHS"
    assert limits[0] <= 900.001
    assert (limits[0] == user_limit) == is_kept


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_certifies_the_catalogue(solver):
    solver_names = []
    for build_problem in MODELS.values():
        problem, reference = build_problem(), build_problem()
        try:
            certificate = cc.solve(problem, solver=solver.lower())
        except cp.SolverError:
            # CVXPY's check of solver support omits the cones of a few atoms.
            assert get_problem_solver(problem).model.program.is_curved.any() or not is_supported(reference, solver)
            continue
        assert certificate.ok
        assert problem.value == approx(reference.solve(solver="CLARABEL"), rel=1e-5, abs=1e-6)
        solver_names.append(problem.solver_stats.solver_name)
    assert solver_names
    assert solver_names.count(solver) >= 0.9 * len(solver_names)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_certifies_infeasible_and_unbounded_problems(solver):
    x = cp.Variable(2)
    for status, problem in (
        ("infeasible", minimize(cp.sum(x), x >= 4, cp.sum(x) == 3)),
        ("unbounded", minimize(x[0], x[0] <= x[1], x[1] <= 1)),
    ):
        assert cc.solve(problem, solver=solver).ok
        assert problem.status == status


class FaultySolver(OSQP):
    """OSQP, with `fault` called on each solution."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def name(self):
        return "FAULTY"

    def invert(self, raw_result, inverse_data):
        solution = super().invert(raw_result, inverse_data)
        self.fault(solution)
        return solution


def build_least_squares_problem():
    x = cp.Variable(2)
    return minimize(cp.sum_squares(x - [3, -1]), x >= 0, cp.sum(x) <= 2)


def scale_values(values, factor):
    values.update({key: factor * value for key, value in values.items()})


@pytest.mark.parametrize(
    "fault",
    [
        lambda solution: setattr(solution, "status", cp.INFEASIBLE),
        lambda solution: setattr(solution, "status", cp.UNBOUNDED),
        lambda solution: setattr(solution, "dual_vars", None),
        lambda solution: scale_values(solution.primal_vars, np.nan),
        lambda solution: scale_values(solution.primal_vars, -1e30),
        lambda solution: scale_values(solution.dual_vars, -7.0),
    ],
)
def test_corrupted_solver_result_is_detected_and_replaced(fault):
    problem = build_least_squares_problem()
    assert cc.solve(problem, solver=FaultySolver(fault)).ok
    assert problem.status == "optimal"
    assert problem.value == approx(2, rel=1e-9)


def test_custom_solver_is_reported_and_its_exception_triggers_a_fallback():
    problem = build_least_squares_problem()
    cc.solve(problem)
    cc.solve(problem, solver=FaultySolver(lambda solution: None))
    assert problem.solver_stats.solver_name == "FAULTY"
    with pytest.warns(UserWarning, match="FAULTY failed.*division by zero") as recorded_warnings:
        assert cc.solve(problem, solver=FaultySolver(lambda solution: 1 / 0), max_iter=100).ok
    assert recorded_warnings[0].filename == __file__
    assert problem.solver_stats.solver_name == "PIQP"


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, TimeoutError])
def test_interrupt_or_timeout_propagates_without_a_fallback(error_type):
    def raise_error(solution):
        raise error_type

    with pytest.raises(error_type):
        cc.solve(build_least_squares_problem(), solver=FaultySolver(raise_error))


class CustomSolver(SCS):
    """SCS under another name, so that it is treated as a custom solver."""

    def name(self):
        return "CUSTOM"


def test_large_cone_is_certified_with_margins(monkeypatch):
    G = np.random.default_rng(0).standard_normal((60, 60))
    X = cp.Variable((60, 60), PSD=True)
    problem = minimize(cp.trace((G + G.T) @ X), cp.trace(X) == 1)
    # Disable the system whose memory grows with the fourth power of the cone's order.
    monkeypatch.setattr(FeasibilityRestorer, "_careful_system", None)
    assert cc.solve(problem, solver=CustomSolver(), eps=1e-10).ok
    assert problem.solver_stats.solver_name == "CUSTOM"
    assert problem.value == approx(np.linalg.eigvalsh(G + G.T)[0], rel=1e-6)


class PrimalOnlySolver(CustomSolver):
    """It returns no multipliers, like SCIP on a second-order cone."""

    def invert(self, solution, inverse_data):
        result = super().invert(solution, inverse_data)
        result.dual_vars = {}
        return result


def test_solution_without_multipliers_is_kept_and_gets_them():
    x, cost = cp.Variable(3), np.array([3.0, -4.0, 12.0])
    problem = minimize(cost @ x, ball := cp.norm(x) <= 2, box := x <= 5)
    assert cc.solve(problem, solver=PrimalOnlySolver(), eps=1e-10).ok
    assert problem.solver_stats.solver_name == "CUSTOM"
    assert problem.value == approx(-26)
    assert ball.dual_value == approx(13)
    assert box.dual_value == approx(0, abs=1e-6)


def test_inaccurate_solution_triggers_a_fallback():
    problem = build_entropy_problem()
    assert cc.solve(problem, solver="SCS", max_iters=2).ok
    assert problem.solver_stats.solver_name == "CLARABEL"


@pytest.mark.skipif(not ECOS().is_installed(), reason="needs ECOS")
def test_solver_without_power_cones_triggers_a_fallback():
    x = cp.Variable()
    problem = minimize(cp.power(x, np.pi) - x)
    with pytest.warns(UserWarning, match=r"ECOS failed.*needs power cones"):
        assert cc.solve(problem, solver="ECOS").ok
    assert x.value == approx(np.pi ** (1 / (1 - np.pi)), rel=1e-3)


@pytest.mark.parametrize(
    "solver", [name for name in SOLVERS if name in ("CLARABEL", "ECOS", "HIGHS", "OSQP", "PIQP", "SCIPY", "SCS")]
)
def test_misspelled_option_is_named(solver):
    problem = MODELS["lp"]()
    with pytest.raises(ValueError, match=f"{solver} does not accept the options max_itres=5"):
        cc.solve(problem, solver=solver, max_itres=5)
    assert problem.status is None


def test_invalid_or_unsuitable_solver_is_rejected():
    with pytest.raises(cp.SolverError, match=r"CLARABLE is not installed.*CLARABEL"):
        cc.solve(build_least_squares_problem(), solver="CLARABLE")
    with pytest.raises(cp.SolverError, match=r"OSQP.*needs semidefinite cones"):
        cc.solve(build_semidefinite_problem(), solver="OSQP")
    with pytest.raises(cp.SolverError, match="OSQP"):
        cc.solve(build_geometric_mean_problem(), solver="OSQP")
    with pytest.raises(TypeError, match="solver must be a name or"):
        cc.solve(build_least_squares_problem(), solver=3)
    with pytest.raises(TypeError, match="max_iter is an option for a solver"):
        cc.solve(build_least_squares_problem(), max_iter=3)


@pytest.mark.parametrize(
    ("solver", "options"),
    [("SCIPY", {"scipy_options": {"method": "highs-ipm"}}), ("HIGHS", {"highs_options": {"solver": "simplex"}})],
)
def test_options_are_not_mutated(solver, options):
    passed_options = copy.deepcopy(options)
    assert cc.solve(MODELS["lp"](), solver=solver, time_limit=600, **passed_options).ok
    assert passed_options == options


@pytest.mark.parametrize(
    "build_problem",
    [
        lambda: cc.svm_primal(noisy, y, 1.0),
        lambda: cc.svm_dual(noisy, y, 1.0),
        lambda: cc.enclosing_ball(noisy),
        lambda: cc.robust_classifier_exact(noisy[:, :3], y, 0.1),
    ],
)
@pytest.mark.parametrize("solver", ["CLARABEL", "SCS"])
def test_builder_problem_accepts_a_named_solver(build_problem, solver):
    problem = build_problem()
    with warnings.catch_warnings(action="error"):
        assert cc.solve(problem, solver=solver).ok
    assert problem.solver_stats.solver_name in (solver, "HIGHS")  # HiGHS may compute a linear program's vertex
    assert problem.value == approx(build_problem().solve(), rel=1e-6)
    assert problem.result is not None
