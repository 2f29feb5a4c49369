"""scikit-learn estimators. They require the `estimators` extra."""

from cvxcases.estimators.low_precision import LowPrecisionClassifier
from cvxcases.estimators.svc import CertifiedSVC

__all__ = ["CertifiedSVC", "LowPrecisionClassifier"]

# Pickles then refer to each class by its public import path.
CertifiedSVC.__module__ = LowPrecisionClassifier.__module__ = __name__
