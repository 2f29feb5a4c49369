"""`conflicts` and `relaxation`, checked against known results and an independent LP solver."""

import cvxpy as cp
import numpy as np
import pytest
from catalogue import maximize, minimize
from pytest import approx
from scipy.optimize import linprog

from cvxcases import certify, conflicts, relaxation, solve


def is_feasible(A, b, rows):
    return not len(rows) or linprog(np.zeros(A.shape[1]), A[rows], b[rows], bounds=(None, None)).status == 0


@pytest.mark.parametrize("seed", range(8))
def test_conflicts_are_irreducible_disjoint_and_complete(seed):
    rng = np.random.default_rng(seed)
    A, b, x = rng.standard_normal((30, 4)), rng.standard_normal(30) + 0.5, cp.Variable(4)
    row_scales = 10.0 ** rng.integers(-6, 7, 30) if seed % 2 else np.ones(30)
    conflict_list = conflicts(minimize(0, (row_scales[:, None] * A @ x <= row_scales * b).set_label("rows")))
    groups = [[index for _, (index,) in conflict.members] for conflict in conflict_list]
    all_members = [row for group in groups for row in group]
    assert groups
    assert len(set(all_members)) == len(all_members)
    assert is_feasible(A, b, np.setdiff1d(np.arange(30), all_members))
    for group, conflict in zip(groups, conflict_list, strict=True):
        assert not is_feasible(A, b, group)
        assert all(is_feasible(A, b, np.setdiff1d(group, row)) for row in group)
        weights = conflict.weights * row_scales[group]
        assert weights @ b[group] < 0
        assert np.abs(weights @ A[group]).max() < 1e-12 * weights.max()


def build_infeasible_portfolio():
    w, floor = cp.Variable(200, bounds=[0, 1], name="w"), np.zeros(200)
    floor[[17, 150]] = 0.07, 0.06
    constraints = {"budget": cp.sum(w) == 1, "max": w <= 0.05, "floor": w >= floor, "risk": cp.norm(w) <= 0.5}
    return minimize(cp.sum_squares(w), *(constraint.set_label(label) for label, constraint in constraints.items()))


def test_conflicting_bounds_are_reported_by_entry():
    problem = build_infeasible_portfolio()
    conflict_list = conflicts(problem)
    assert sorted(conflict.members for conflict in conflict_list) == [
        [("max", (k,)), ("floor", (k,))] for k in (17, 150)
    ]
    assert "floor[150]" in str(conflict_list)
    assert "<td>max[17]</td>" in conflict_list._repr_html_()
    assert problem.status is None
    problem.solve()
    assert certify(problem).reason.split(" They")[0] in [
        f"these constraints cannot all hold: 'max'[{k}], 'floor'[{k}]." for k in (17, 150)
    ]


def test_relaxation_is_minimal_and_sufficient():
    problem = build_infeasible_portfolio()
    amounts = relaxation(problem)
    assert sum(map(np.sum, amounts.values())) == approx(0.03)
    assert not amounts["w"].any()
    assert amounts["budget"] == 0
    cap_amounts = relaxation(problem, soft=[problem.constraints[1]])
    assert list(cap_amounts) == [problem.constraints[1]]
    assert np.flatnonzero(cap_amounts["max"]).tolist() == [17, 150]
    assert str(cap_amounts).split()[3:] == ["max[17]", "0.02", "max[150]", "0.01"]
    budget, _, floor, risk = problem.constraints
    relaxed_caps = problem.variables()[0] <= 0.05 + cap_amounts["max"]
    assert solve(minimize(0, budget, floor, risk, relaxed_caps)).claim == "optimal"
    with pytest.raises(ValueError, match="not enough"):
        relaxation(problem, soft=["budget"])
    with pytest.raises(ValueError, match="soft must contain"):
        relaxation(problem, soft=["no such"])


def test_variable_attributes_are_treated_as_constraints():
    X = cp.Variable((2, 3), bounds=[0, 1], name="X")
    problem = minimize(0, (10 * X[1, 2] + 10 * X[0, 1] == 25).set_label("<b>total"))
    (conflict,) = conflicts(problem)
    assert sorted(conflict.members) == [("<b>total", ()), ("X: upper bound", (0, 1)), ("X: upper bound", (1, 2))]
    assert "<b>" not in conflict._repr_html_()
    assert relaxation(problem)[X].sum() == approx(0.5)
    assert relaxation(problem, "<b>total")["<b>total"] == approx(5)


def test_nonlinear_conflict_excludes_redundant_entries():
    x = cp.Variable(4)
    problem = minimize(0, (cp.norm(x) <= 1).set_label("ball"), (x >= [0.8, 0.1, 0.8, -1]).set_label("floor"))
    (conflict,) = conflicts(problem)
    assert sorted(conflict.members) == [("ball", ()), ("floor", (0,)), ("floor", (2,))]
    assert relaxation(problem, ["ball"])["ball"] == approx(np.sqrt(1.29) - 1)


def test_cones_and_domains_are_members():
    X, x = cp.Variable((2, 2), PSD=True, name="X"), cp.Variable(2)
    discs = cp.SOC(np.array([5.0, 1.0]), cp.vstack([x, x]), axis=1).set_label("discs")
    conflict_list = conflicts(minimize(0, (X[1, 1] == -2).set_label("corner"), discs, (x[0] >= 2).set_label("far")))
    assert sorted(sorted(conflict.members) for conflict in conflict_list) == [
        [("X: PSD", ()), ("corner", ())],
        [("discs", (1,)), ("far", ())],
    ]
    (conflict,) = conflicts(maximize(cp.log(x[0]), (x <= -1).set_label("cap")))
    assert sorted(conflict.members) == [("cap", (0,)), ("domain of the objective", ())]
    (conflict,) = conflicts(minimize(0, (cp.sqrt(x) >= -5).set_label("root"), (x[1] <= -1).set_label("cap")))
    assert sorted(conflict.members) == [("cap", ()), ("root", (1,))]


def test_feasible_problem_has_no_conflicts_and_zero_relaxation():
    x = cp.Variable(2)
    problem = minimize(-x[0], x >= 1, x[1] <= 1)
    assert conflicts(problem) == []
    assert not any(map(np.any, relaxation(problem).values()))


def test_undecided_feasibility_raises():
    x = cp.Variable()
    with pytest.raises(cp.SolverError, match="could be proved"):
        conflicts(minimize(0, cp.log(x) >= -1e6, x <= 0))


def test_conflicts_exclude_unrelated_cones():
    x, X = cp.Variable(2), cp.Variable((2, 2, 2), PSD=True, name="X")
    (conflict,) = conflicts(minimize(0, (cp.log(x) >= 0).set_label("log"), (x[0] <= 0.5).set_label("cap")))
    assert sorted(conflict.members) == [("cap", ()), ("log", (0,))]
    (conflict,) = conflicts(minimize(0, (cp.sum(cp.log(x)) >= 0).set_label("log"), (x <= -1).set_label("cap")))
    assert sorted(label for label, _ in conflict.members) == ["cap", "log"]
    conflict_list = conflicts(minimize(0, (X[:, 0, 0] <= -1).set_label("cap")))
    assert sorted(sorted(conflict.members) for conflict in conflict_list) == [
        [("X: PSD", (k,)), ("cap", (k,))] for k in range(2)
    ]


def test_relaxation_resolves_amounts_of_different_magnitudes():
    x = cp.Variable(2)
    problem = minimize(0, (x >= [1e9, 1e-3]).set_label("floor"), x <= 0)
    assert relaxation(problem, ["floor"])["floor"] == approx([1e9, 1e-3], rel=1e-2)


@pytest.mark.parametrize("width", [1, 3])
def test_many_disjoint_conflicts_are_all_reported(width):
    rng, x = np.random.default_rng(0), cp.Variable((120, width))
    caps, coefficients = rng.uniform(0.1, 0.5, x.shape), rng.uniform(0.5, 1, x.shape)
    demands = (coefficients * caps).sum(axis=1) * np.where(np.arange(120) % 2, 1.5, 0.5)
    constraints = {
        "need": cp.sum(cp.multiply(coefficients, x), axis=1) >= demands,
        "cap": x <= caps,
        "looser": x <= 1.1 * caps,
    }
    constraints["budget"] = cp.sum(x) <= 1e3
    conflict_list = conflicts(
        minimize(0, *(constraints[label].set_label(label) for label in ("need", "cap", "budget")))
    )
    assert sorted(conflict.members for conflict in conflict_list) == [
        [("need", (k,)), *(("cap", (k, j)) for j in range(width))] for k in range(1, 120, 2)
    ]
    for conflict in conflict_list:
        assert np.divide(conflict.weights[1:], conflict.weights[0]) == approx(coefficients[conflict.members[0].index])
    overlapping = conflicts(minimize(0, *(constraint.set_label(label) for label, constraint in constraints.items())))
    assert [len(conflict.members) for conflict in overlapping] == [1 + width] * 60


def test_many_nonlinear_conflicts_exclude_redundant_entries():
    x = cp.Variable((50, 3))
    conflict_list = conflicts(
        minimize(0, (cp.norm(x, axis=1) <= 1).set_label("ball"), (x >= [0.8, 0.1, 0.8]).set_label("floor"))
    )
    assert sorted(sorted(conflict.members) for conflict in conflict_list) == [
        [("ball", (k,)), ("floor", (k, 0)), ("floor", (k, 2))] for k in range(50)
    ]


def test_conflict_in_batched_lambda_max_has_batch_index():
    X = cp.Variable((2, 2, 2), symmetric=True)
    fixed = np.array([np.diag([1.5, 0.1]), np.diag([0.3, 2.7])]) == X
    problem = cp.Problem(cp.Minimize(0), [fixed, (cp.lambda_max(X) <= 2).set_label("cap")])
    assert relaxation(problem, soft=["cap"])["cap"] == approx([0, 0.7], abs=1e-6)
    (conflict,) = conflicts(problem)
    assert ("cap", (1,)) in conflict.members
