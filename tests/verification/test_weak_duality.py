"""Unit tests of the weak duality bounds and the cone membership tests, on fixed points and without a solver."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

from cvxcases.core import rounding
from cvxcases.core.cones import Exponential, Nonnegative, Power, Semidefinite, Zero
from cvxcases.core.program import ConicProgram
from cvxcases.core.rounding import DoubleDouble
from cvxcases.core.semidefinite import is_semidefinite, is_semidefinite_to_rounding
from cvxcases.verification import weak_duality
from cvxcases.verification.weak_duality import DualPoint, PrimalPoint


def build_program(c, A, b, equation_count=0, P=None, d=0.0):
    rows = np.arange(len(b))[:, None]
    P = sp.csr_array(np.zeros((len(c), len(c))) if P is None else P)
    cones = Zero(rows[:equation_count]), Nonnegative(rows[equation_count:])
    return ConicProgram(P, np.array(c, float), d, sp.csr_array(np.array(A, float)), np.array(b, float), cones)


def build_primal_point(x, s):
    return PrimalPoint(DoubleDouble.from_sum(np.array(x, float)), np.array(s, float))


def build_dual_point(x, z):
    return DualPoint(DoubleDouble.from_sum(np.r_[x, z].astype(float)), np.array(z, float))


@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**60])
def test_slightly_infeasible_points_give_no_bound(scale):
    """`min x0 + 2 x1` with `x0 + x1 = 1` and `x >= 0`, with the column of `x1` multiplied by `scale`."""
    lp = build_program([1, 2 * scale], [[1, scale], [-1, 0], [0, -1]], [1, 0, 0], equation_count=1)
    assert weak_duality.compute_upper_bound(lp, build_primal_point([1, 0], [0, 1, 0])).value == pytest.approx(
        1, rel=1e-14
    )
    assert weak_duality.compute_lower_bound(lp, build_dual_point([0, 0], [-1, 0, scale])).value == pytest.approx(
        1, rel=1e-14
    )
    for x, s in [
        ([1 - 1e-14, 0], [0, 1 - 1e-14, 0]),
        ([1 - 1e-14, 0], [1e-14, 1 - 1e-14, 0]),
        ([1, -1e-40 / scale], [0, 1, 0]),
        ([1, -1e-40 / scale], [0, 1, -1e-40 / scale]),
        ([1, np.nan], [0, 1, 0]),
    ]:
        assert weak_duality.compute_upper_bound(lp, build_primal_point(x, s)).value == np.inf
    for z in ([-1 - 1e-14, 0, scale], [-1 - 1e-14, -1e-14, scale * (1 - 1e-14)], [-1, 0, np.inf]):
        with np.errstate(invalid="ignore"):
            assert weak_duality.compute_lower_bound(lp, build_dual_point([0, 0], z)).value == -np.inf
    assert (
        weak_duality.compute_lower_bound(
            lp, build_dual_point([0, 0], [-2, -1, 0])._replace(z=np.array([-2.0, 0, 0]))
        ).value
        == -np.inf
    )


def test_approximate_rays_are_rejected():
    infeasible, perturbed = (build_program([0], [[1], [-a]], [1, -2]) for a in (1, 1 + 1e-13))
    assert weak_duality.verify_infeasibility_ray(infeasible, build_dual_point([0], [1, 1])).backward_error <= 1e-15
    assert weak_duality.verify_infeasibility_ray(perturbed, build_dual_point([0], [1, 1])) is None
    assert (
        weak_duality.verify_infeasibility_ray(
            build_program([0], [[1], [-1]], [0.3, -0.1 - 0.2]), build_dual_point([0], [1, 1])
        )
        is None
    )
    unbounded, bounded = (build_program([-1, 0], [[a, 1]], [1]) for a in (0, 1e-30))
    assert weak_duality.verify_unbounded_ray(unbounded, build_primal_point([1, 0], [0])).backward_error <= 1e-15
    assert weak_duality.verify_unbounded_ray(bounded, build_primal_point([1, 0], [0])) is None
    assert weak_duality.verify_unbounded_ray(unbounded, build_primal_point([0, -1], [1])) is None
    assert (
        weak_duality.verify_unbounded_ray(build_program([-1], [[0]], [1], P=[[1e-30]]), build_primal_point([1], [0, 0]))
        is None
    )


def count_objective_failures():
    failure_count = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        F, c, x = rng.standard_normal((3, 3)), rng.standard_normal(3), 10.0 ** (4 * (seed % 3)) * rng.standard_normal(3)
        P, to_fractions = F @ F.T, np.frompyfunc(Fraction, 1, 1)
        d = -(x @ P @ x / 2 + c @ x) * (seed % 2)
        value = (
            to_fractions(x) @ to_fractions(P) @ to_fractions(x) / 2 + to_fractions(c) @ to_fractions(x) + Fraction(d)
        )
        enclosure = weak_duality.enclose_objective(
            build_program(c, np.zeros((1, 3)), [1], P=P, d=d), DoubleDouble.from_sum(x)
        )
        failure_count += not enclosure.lower <= value <= enclosure.upper
    return failure_count


def count_cone_false_positives():
    """For each cone type, count the rounded boundary points that it accepts although they are outside it."""
    rng, rows = np.random.default_rng(0), np.zeros((300, 3), int)
    a, b = rng.uniform(0.5, 2, (2, 300))
    cases = [
        (Power(rows, np.ones((300, 1))), np.c_[np.sqrt(a * a + b * b), a, b], lambda t, a, b: t * t >= a * a + b * b),
        (
            Power(rows, np.tile([0.25, 0.75], (300, 1))),
            np.c_[a, b, a**0.25 * b**0.75],
            lambda a, b, w: a * b**3 >= w**4,
        ),
        (Exponential(rows), np.c_[a * np.log(b / a), a, b], lambda x, y, z: x <= y * (z / y).ln()),
    ]
    with localcontext(prec=80):
        return [sum(not is_member(*map(Decimal, row)) for row in s[cone.contains(s)]) for cone, s, is_member in cases]


def count_semidefinite_false_positives():
    vectors = np.random.default_rng(0).standard_normal((300, 2))
    matrices = [np.outer(v, v) for v in vectors]
    return sum(is_semidefinite(M) and Fraction(M[0, 0]) * Fraction(M[1, 1]) < Fraction(M[0, 1]) ** 2 for M in matrices)


def test_rounding_bounds_hold_and_fail_with_zero_unit_roundoff(monkeypatch):
    assert count_objective_failures() == 0
    assert count_cone_false_positives() == [0, 0, 0]
    assert count_semidefinite_false_positives() == 0
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert count_objective_failures() > 0
    assert min(count_cone_false_positives()) > 0
    assert count_semidefinite_false_positives() > 0


def test_cones_contain_their_faces_but_not_nearby_points():
    rows = np.zeros((3, 3), int)
    assert Exponential(rows).contains(np.array([[-1.0, 0, 0], [1e-30, 0, 1], [-1, 1e-30, 0]])).tolist() == [1, 0, 0]
    assert Semidefinite(rows).contains(np.array([[1.0, 0, 0], [1, 1e-30, 0], [1, 0, -1e-30]])).tolist() == [1, 0, 0]


@pytest.mark.parametrize("n", [5, 60])
def test_singular_matrix_is_accepted_and_slightly_indefinite_one_is_rejected(n):
    difference = sp.eye_array(n - 1, n) - sp.eye_array(n - 1, n, k=1)
    scaling = sp.diags_array(np.geomspace(1e-9, 1e9, n))
    laplacian = difference.T @ difference
    assert is_semidefinite_to_rounding(sp.csr_array(scaling @ laplacian @ scaling))
    assert not is_semidefinite_to_rounding(sp.csr_array(scaling @ (laplacian - 1e-10 * sp.eye_array(n)) @ scaling))
    assert is_semidefinite(laplacian.toarray() + 1e-15 * np.eye(n))
    assert not is_semidefinite(laplacian.toarray() - 1e-15 * np.eye(n))
