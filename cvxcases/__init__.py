"""Certified solutions, duality tools and classic convex problems for CVXPY."""

from cvxcases._utils.limits import TooLargeError
from cvxcases.cases.ball.model import BallResult, enclosing_ball, enclosing_ball_dual
from cvxcases.cases.dro.model import DroLoss, DroResult, dro_cross_entropy, dro_cross_entropy_dual
from cvxcases.cases.dual_norm.model import DualNormResult, dual_norm_socp, dual_norm_socp_dual
from cvxcases.cases.hinge.exact_model import robust_classifier_exact
from cvxcases.cases.hinge.model import SvmResult, svm_dual, svm_primal
from cvxcases.cases.hinge.robust_model import (
    QuantizedClassifier,
    RobustResult,
    robust_classifier,
    robust_classifier_dual,
)
from cvxcases.cases.kernel.model import KernelSvmResult
from cvxcases.cases.problem import CaseProblem
from cvxcases.cases.socp import SocpResult, socp, socp_dual
from cvxcases.comparison.compare import compare
from cvxcases.comparison.results import Comparison, Row
from cvxcases.duality.certify import Gap, certify, duality_gap
from cvxcases.duality.dualize import DualProblem, dualize
from cvxcases.duality.infeasibility.conflicts import Conflict, conflicts
from cvxcases.duality.infeasibility.relaxation import Relaxation, relaxation
from cvxcases.duality.mappings import ByObject
from cvxcases.duality.multipliers import duals
from cvxcases.duality.sensitivity.report import Sensitivity, SensitivityReport, sensitivity, shadow_prices
from cvxcases.duality.slater import Slater, slater
from cvxcases.duality.symbolic.dual import LagrangeDual
from cvxcases.duality.symbolic.lagrangian import Lagrangian, lagrangian
from cvxcases.solving.solve import solve
from cvxcases.verification.certificate import Certificate, ConstraintRow

__version__ = "0.5.0"

__all__ = [
    "BallResult",
    "ByObject",
    "CaseProblem",
    "Certificate",
    "Comparison",
    "Conflict",
    "ConstraintRow",
    "DroLoss",
    "DroResult",
    "DualNormResult",
    "DualProblem",
    "Gap",
    "KernelSvmResult",
    "LagrangeDual",
    "Lagrangian",
    "QuantizedClassifier",
    "Relaxation",
    "RobustResult",
    "Row",
    "Sensitivity",
    "SensitivityReport",
    "Slater",
    "SocpResult",
    "SvmResult",
    "TooLargeError",
    "certify",
    "compare",
    "conflicts",
    "dro_cross_entropy",
    "dro_cross_entropy_dual",
    "dual_norm_socp",
    "dual_norm_socp_dual",
    "duality_gap",
    "dualize",
    "duals",
    "enclosing_ball",
    "enclosing_ball_dual",
    "lagrangian",
    "relaxation",
    "robust_classifier",
    "robust_classifier_dual",
    "robust_classifier_exact",
    "sensitivity",
    "shadow_prices",
    "slater",
    "socp",
    "socp_dual",
    "solve",
    "svm_dual",
    "svm_primal",
]
