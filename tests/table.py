"""Shared test data, and the table of cases. Every test in `cases/test_every_case.py` runs on each entry of `CASES`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

import cvxcases as cc


class Case(NamedTuple):
    """One problem instance, with the builders of its equivalent formulations."""

    builders: tuple[Callable, ...]  # the first is the reference
    inputs: dict  # the keyword arguments of each builder
    result_fields: tuple[str, ...]  # the attributes of `result` that must agree across formulations and solvers
    parameter_name: str | None = None  # the argument that the sweep test replaces with a `cvxpy.Parameter`


rng = np.random.default_rng(0)
X = rng.integers(0, 6, (40, 4)).astype(float)  # integer-valued, so it has ties
y = np.where(X @ [1, -2, 0.5, 1] + 2 * rng.standard_normal(40) > 1, 1, -1)
noisy = X + rng.random(X.shape)
weights = rng.integers(0, 4, 40).astype(float)
logits = rng.standard_normal((5, 4))
masked_logits = np.where(np.eye(5, 4), -np.inf, logits)
cones = [(rng.standard_normal((size, 3)), rng.standard_normal(size), rng.random(3) / 4, 3.0) for size in (2, 4, 2, 0)]

# The builders of each problem: the primal, then the duals.
SVM = (cc.svm_primal, cc.svm_dual)
ROBUST = (cc.robust_classifier, cc.robust_classifier_dual)
DRO = (cc.dro_cross_entropy, cc.dro_cross_entropy_dual)
BALL = (cc.enclosing_ball, cc.enclosing_ball_dual)
NORM = (cc.dual_norm_socp, cc.dual_norm_socp_dual, partial(cc.dual_norm_socp_dual, reduced=False))

LINEAR_FIELDS = ("weights", "intercept")
DRO_FIELDS = ("loss", "p", "temperature", "gradient")

CASES = {
    "svm": Case(SVM, {"X": noisy, "y": y, "C": 0.5}, (*LINEAR_FIELDS, "alpha", "support"), "C"),
    "svm weighted sparse": Case(SVM, {"X": sp.csr_array(X), "y": y, "C": 2.0, "sample_weight": weights}, LINEAR_FIELDS),
    "svm wide": Case(SVM, {"X": noisy.T, "y": [0, 1, 1, 0]}, (*LINEAR_FIELDS, "alpha")),
    "svm rbf": Case(SVM[1:], {"X": noisy, "y": y, "C": 2.0, "kernel": "rbf"}, ("alpha", "intercept", "support"), "C"),
    "svm poly": Case(SVM[1:], {"X": noisy - 3, "y": y, "kernel": "poly", "sample_weight": weights}, ("intercept",)),
    "dro row": Case(DRO, {"scores": logits[0], "rho": 0.3}, DRO_FIELDS, "rho"),
    "dro batch": Case(DRO, {"scores": logits, "rho": np.array([0.1, 0.2, 0.5, 1, 2])}, DRO_FIELDS, "rho"),
    "dro masked": Case(
        DRO, {"scores": masked_logits, "rho": 0.3, "labels": [1, 0, 0, 2, 3], "margin": 1.0}, DRO_FIELDS
    ),
    "dro masked row": Case(DRO, {"scores": masked_logits[0], "rho": 0.3}, DRO_FIELDS),
    "ball": Case(BALL, {"centers": noisy, "radii": weights / 2}, ("center", "radius", "support")),
    "dual-norm tall": Case(NORM, {"A": noisy, "y": 1.0 * y, "mu": 0.7}, ("x", "u"), "mu"),
    "dual-norm wide": Case(NORM, {"A": noisy.T, "y": logits[0], "mu": 9.0}, ("x", "u"), "mu"),
    "dual-norm sparse": Case(NORM, {"A": sp.csr_array(X.T), "y": logits[1], "mu": 0.5}, ("x", "u")),
    "socp": Case((cc.socp, cc.socp_dual), {"c": [1.0, -2.0, 0.5], "cones": cones}, ("x", "lam")),
    "classifier": Case(ROBUST, {"X": noisy, "y": y, "epsilon": 0.1}, (*LINEAR_FIELDS, "guarantee"), "epsilon"),
    "classifier nominal": Case(ROBUST, {"X": noisy, "y": y, "epsilon": 0, "fit_intercept": False}, LINEAR_FIELDS),
    "classifier bits": Case(
        ROBUST, {"X": noisy, "y": y, "epsilon": 0.1, "bits": 3}, (*LINEAR_FIELDS, "guarantee"), "epsilon"
    ),
    "classifier ridge": Case(
        ROBUST, {"X": noisy, "y": y, "epsilon": 0.1, "bits": 3, "ridge": 0.1, "sample_weight": weights}, LINEAR_FIELDS
    ),
    "classifier exact": Case(
        (cc.robust_classifier_exact,), {"X": noisy, "y": y, "epsilon": 0.1}, ("guarantee",), "epsilon"
    ),
    "classifier exact ridge": Case(
        (cc.robust_classifier_exact,),
        {"X": noisy[:, :2], "y": y, "epsilon": 0.1, "bits": 3, "ridge": 0.1},
        LINEAR_FIELDS,
    ),
}
