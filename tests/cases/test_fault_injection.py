"""Fault injection in the structured methods.

Verification receives only candidate points from an algorithm. So for any output, the bounds must contain the optimum,
and a wrong value must not be certified.
"""

import pkgutil
from functools import cache, partial

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from table import X, logits, noisy, weights, y

import cvxcases as cc
from cvxcases.cases.kernel.bounds import KernelScores
from cvxcases.cases.kernel.functions import Kernel
from cvxcases.verification.report import build_certificate
from cvxcases.verification.tolerance import DEFAULT_TOL

rng = np.random.default_rng(0)
WIDE_MATRIX = rng.standard_normal((40, 150))
SPARSE_MATRIX = sp.random_array((260, 250), density=0.012, rng=rng, format="csr")
TIMESTAMP_MATRIX = np.c_[1.7e9 + 99 * rng.random(7), np.ones(7)]

CLARABEL_TOLERANCE_NAMES = "tol_gap_abs", "tol_gap_rel", "tol_feas"
FAULTS = {
    "scaled": lambda array: 1.01 * array,
    "slightly scaled": lambda array: (1 - 1e-5) * array,
    "shifted": lambda array: array + 0.1,
    "nan": lambda array: np.nan * array,
    "negated": lambda array: -array,
}
# Each key is an algorithm's path in the module that calls it. The value lists builders of problems that use it.
BUILDERS_BY_ALGORITHM = {
    "hinge.methods.run_semismooth_newton": [partial(cc.svm_primal, noisy, y), partial(cc.svm_dual, noisy, y)],
    "hinge.methods.run_coordinate_descent": [partial(cc.svm_dual, WIDE_MATRIX, y)],
    "hinge.methods.run_working_set_method": [
        partial(cc.robust_classifier, noisy, y, 0.1),
        partial(cc.robust_classifier_dual, noisy, y, 0.1, bits=3),
    ],
    "hinge.model.compute_offsets": [partial(cc.svm_primal, noisy + 100, y)],
    "hinge.model.compute_affine_scaling_step": [partial(cc.robust_classifier, noisy, y, 0.1)],
    "hinge.exact_model.run_proximal_bundle": [partial(cc.robust_classifier_exact, noisy, y, 0.1)],
    "hinge.exact_model.compute_affine_scaling_step": [partial(cc.robust_classifier_exact, noisy, y, 0.1)],
    "kernel.model.run_decomposition": [partial(cc.svm_dual, X, y, 2.0, kernel="rbf")],
    "ball.model.run_core_set_method": [
        partial(cc.enclosing_ball, noisy, weights / 2),
        partial(cc.enclosing_ball_dual, noisy),
    ],
    "dro.model.run_safeguarded_newton": [
        partial(cc.dro_cross_entropy, logits, 0.3),
        partial(cc.dro_cross_entropy_dual, logits, 0.3),
    ],
    "dual_norm.row_space_reduction.solve_box_dual": [
        partial(cc.dual_norm_socp, noisy, y, 0.7),
        partial(cc.dual_norm_socp_dual, noisy.T, logits[0], 9.0),
        partial(cc.dual_norm_socp_dual, noisy, y, 0.7, reduced=False),
    ],
    "dual_norm.row_space_reduction.factor_if_well_conditioned": [partial(cc.dual_norm_socp, noisy.T, logits[0], 9.0)],
    "dual_norm.model.run_pdhg": [partial(cc.dual_norm_socp, SPARSE_MATRIX, np.sin(np.arange(260)), 3.0)],
}
# These outputs are the input of another algorithm, which raises on NaN, so the "nan" fault does not apply.
COORDINATE_TRANSFORMS = {"hinge.model.compute_offsets", "dual_norm.row_space_reduction.factor_if_well_conditioned"}
FAULT_PARAMS = [
    pytest.param(name, build, fault_name, id=f"{name}/{i}/{fault_name}")
    for name, builders in BUILDERS_BY_ALGORITHM.items()
    for i, build in enumerate(builders)
    for fault_name in FAULTS
    if fault_name != "nan" or name not in COORDINATE_TRANSFORMS
]


@cache
def compute_reference_optimum(build):
    """Return the optimum of the CVXPY model of `build()`, computed by Clarabel without any structured method."""
    problem = build()
    options = dict.fromkeys(CLARABEL_TOLERANCE_NAMES, 1e-11)
    return cp.Problem(problem.objective, problem.constraints).solve("CLARABEL", **options)


def inject_fault(monkeypatch, name, fault, output_index=None):
    """Patch the algorithm `name` so that `fault` is applied to its floating-point outputs.

    If it returns a tuple and `output_index` is not None, only that element is changed. Return a list that collects the
    unmodified output of each call.
    """
    path = f"cvxcases.cases.{name}"
    algorithm = pkgutil.resolve_name(path)
    original_outputs = []

    def apply_fault(output, index=None):
        if isinstance(output, tuple):
            elements = [apply_fault(element, i) for i, element in enumerate(output)]
            return output._make(elements) if hasattr(output, "_make") else tuple(elements)
        is_selected = output_index is None or index in (None, output_index)
        return fault(output) if is_selected and np.asarray(output).dtype == float else output

    def run_faulty_algorithm(*arguments, **options):
        output = algorithm(*arguments, **options)
        original_outputs.append(output)
        return apply_fault(output)

    monkeypatch.setattr(path, run_faulty_algorithm)
    return original_outputs


def assert_certificate_is_sound(certificate, optimum):
    tolerance = 1e-8 * abs(optimum)  # allows for the error of the reference optimum
    assert certificate.lower <= optimum + tolerance
    assert certificate.upper >= optimum - tolerance
    if certificate.ok:
        assert certificate.primal_value == pytest.approx(optimum, rel=DEFAULT_TOL + 1e-8)


@pytest.mark.parametrize(("name", "build", "fault_name"), FAULT_PARAMS)
def test_certificate_is_sound_with_a_faulty_algorithm(name, build, fault_name, monkeypatch):
    optimum = compute_reference_optimum(build)
    for output_index in (None, 0, 1):
        with monkeypatch.context() as patch, np.errstate(all="ignore"):
            original_outputs = inject_fault(patch, name, FAULTS[fault_name], output_index)
            formulation = build()._case
            for point, _ in formulation.generate_candidates():
                certificate = build_certificate(formulation.build_report(point), DEFAULT_TOL)
                assert_certificate_is_sound(certificate, optimum)
        assert original_outputs


@pytest.mark.parametrize("fault_name", FAULTS)
def test_certificate_is_sound_with_a_faulty_kernel_linear_solve(fault_name, monkeypatch):
    (build,) = BUILDERS_BY_ALGORITHM["kernel.model.run_decomposition"]
    optimum = compute_reference_optimum(build)
    problem = build()
    problem.solve()
    alpha = problem.var_dict["alpha"]
    alpha.value = alpha.value * (1 - 1e-5)  # a conic solver returns alpha less accurately than its multipliers
    original_outputs = inject_fault(monkeypatch, "kernel.model.minres", FAULTS[fault_name])
    assert_certificate_is_sound(cc.certify(problem), optimum)
    assert original_outputs


@pytest.mark.parametrize("fault", [*FAULTS.values(), lambda V: V[:, :1]])
def test_certificate_is_sound_with_a_faulty_preconditioner(fault, monkeypatch):
    """The reference omits the timestamp offset, whose effect at `mu = 1e-20` is below the error of Clarabel."""
    target = np.sin(np.arange(7))
    optimum = compute_reference_optimum(partial(cc.dual_norm_socp, TIMESTAMP_MATRIX - [1.7e9, 0], target, 1e-20))
    original_outputs = inject_fault(monkeypatch, "dual_norm.model.build_preconditioner", fault)
    formulation = cc.dual_norm_socp(TIMESTAMP_MATRIX, target, 1e-20)._case
    with np.errstate(all="ignore"):
        point, _ = next(formulation.generate_candidates())
        certificate = build_certificate(formulation.build_report(point), DEFAULT_TOL)
        assert_certificate_is_sound(certificate, optimum)
    assert original_outputs


def test_arrays_shared_with_verification_are_read_only(monkeypatch):
    scores = KernelScores(Kernel("rbf").build_training_matrix(X, np.arange(len(X))))
    shared_arrays = [
        scores.stored_matrix,
        *scores.compute_scores(1.0 * y),
        cc.dual_norm_socp(X.T, logits[0], 1.0)._case.data.bounds.row_gram,
    ]

    def record_arguments(problem, alpha, correction, *_):
        shared_arrays.extend([alpha, correction])
        return correction

    monkeypatch.setattr("cvxcases.cases.hinge.model.compute_affine_scaling_step", record_arguments)
    formulation = cc.robust_classifier(noisy, y, 0.1)._case
    point, _ = next(formulation.generate_candidates())
    formulation.build_report(point)
    assert len(shared_arrays) > 4
    assert not any(array.flags.writeable for array in shared_arrays)
