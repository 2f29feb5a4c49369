"""Duality for any convex CVXPY problem."""

from cvxcases.duality.certify import certify, duality_gap
from cvxcases.duality.dualize import dualize
from cvxcases.duality.infeasibility.conflicts import conflicts
from cvxcases.duality.infeasibility.relaxation import relaxation
from cvxcases.duality.multipliers import duals
from cvxcases.duality.sensitivity.report import sensitivity, shadow_prices
from cvxcases.duality.slater import slater
from cvxcases.duality.symbolic.lagrangian import lagrangian
from cvxcases.verification.certificate import Certificate

__all__ = [
    "Certificate",
    "certify",
    "conflicts",
    "duality_gap",
    "dualize",
    "duals",
    "lagrangian",
    "relaxation",
    "sensitivity",
    "shadow_prices",
    "slater",
]
