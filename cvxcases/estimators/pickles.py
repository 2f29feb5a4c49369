"""The pickle format of the estimators, and the migration of pickles from earlier releases.

A pickle refers to the estimator's public class, and holds its state as plain data with a format version. It therefore
does not depend on the module of any private class. Releases 0.1.0 and 0.2.0 stored no version, and referred to their
own modules. `FORMER_MODULES` provides substitutes for those, and `_migrate_unversioned_state` converts their contents.

Every string key in this file is part of the format and must not be renamed.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cvxcases.cases.kernel.bounds import SvmMeasurements
from cvxcases.cases.kernel.functions import Kernel
from cvxcases.estimators.pairs import PairCertificates
from cvxcases.verification.certificate import Certificate, ConstraintRow

FORMAT_VERSION = 3
# For each module that an unversioned pickle refers to, the class to use for each of its class names.
FORMER_MODULES: dict[str, dict[str, type]] = {
    "cvxcases.duality.certificate": {"Certificate": Certificate, "ConstraintRow": ConstraintRow},
    "cvxcases.cases.kernels": {"Kernel": SimpleNamespace},
    "cvxcases.cases.svm": {"SvmResult": SimpleNamespace},
    "cvxcases._kernels": {"Kernel": SimpleNamespace},
    "cvxcases.duality.closed_form.kernel_kkt": {"KernelAnswers": SvmMeasurements},
}

State = dict[str, Any]


def serialize_state(attributes: State) -> State:
    """Return the state to pickle: an estimator's `attributes` as plain data, with the format version."""
    state: State = attributes | {"_format": FORMAT_VERSION}
    if "_kernel" in state:
        state["_kernel"] = dict(vars(state["_kernel"]))
    if "certificate_" in state:
        state["certificate_"] = state["certificate_"].to_dict()
        certificates = state["certificates_"]
        if isinstance(certificates, PairCertificates):
            individual_certificates = certificates.individual_certificates.items()
            state["certificates_"] = {
                "answers": certificates.measurements._asdict(),
                "made": {pair: certificate.to_dict() for pair, certificate in individual_certificates},
            }
        else:
            state["certificates_"] = [certificate.to_dict() for certificate in certificates]
    return state


def deserialize_state(state: State) -> State:
    """Return an estimator's attributes from a `state` that this release or an earlier one pickled."""
    version = state.get("_format", 0)
    support_vectors = state.get("support_vectors_", ())
    if version < 2 and getattr(support_vectors, "ndim", 2) != 2:
        state = state | {"support_vectors_": list(support_vectors)}  # such samples were passed to the kernel as lists
    if "kernel" in state and version < 3:
        state = state | {"assume_psd": False}
    if "_format" not in state:
        return _migrate_unversioned_state(state)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This estimator was pickled by a later release of cvxcases, in format {version}. This release reads "
            f"formats up to {FORMAT_VERSION}; upgrade cvxcases to load it."
        )
    attributes = dict(state)
    del attributes["_format"]
    if "_kernel" in state:
        attributes["_kernel"] = Kernel(**state["_kernel"])
    if "certificate_" in state:
        attributes["certificate_"] = Certificate.from_dict(state["certificate_"])
        certificates = state["certificates_"]
        if isinstance(certificates, dict):
            attributes["certificates_"] = PairCertificates(
                SvmMeasurements(**certificates["answers"]),
                {pair: Certificate.from_dict(fields) for pair, fields in certificates["made"].items()},
            )
        else:
            attributes["certificates_"] = [Certificate.from_dict(fields) for fields in certificates]
    return attributes


def _migrate_unversioned_state(state: State) -> State:
    """Return an estimator's attributes from a `state` that release 0.1.0 or 0.2.0 pickled."""
    attributes = dict(state)
    if "kernel" in state:  # in 0.1.0, CertifiedSVC had fewer parameters
        attributes = {"verbose": False, "break_ties": False} | attributes
    if "guarantee_" in state:  # in 0.1.0, LowPrecisionClassifier had no bound on its suboptimality
        attributes.setdefault("suboptimality_", np.full_like(state["guarantee_"], np.inf))

    # 0.1.0 stored a result for each pair of classes, with its training rows.
    attributes.pop("_rows", None)
    if results := attributes.pop("_results", None):
        sign, kernel = attributes.pop("_sign"), results[0]._kernel
        attributes["_kernel"] = kernel or Kernel("linear")
        attributes["_coef"] = None if kernel else sign * np.array([result._coefficients for result in results])
    if kernel := attributes.get("_kernel"):
        attributes["_kernel"] = Kernel(kernel.kind, kernel.gamma, kernel.degree, kernel.coef0)

    # 0.2.0 stored the object itself, whose fields had other names.
    if isinstance(state.get("certificates_"), PairCertificates):
        fields = vars(state["certificates_"])
        attributes["certificates_"] = PairCertificates(fields["answers"], fields["made"])
    return attributes


# A pickle refers to the estimator's class before its state. Importing that class runs this loop, so the former modules
# are registered before the state refers to them.
for _module_name, _classes in FORMER_MODULES.items():
    vars(sys.modules.setdefault(_module_name, ModuleType(_module_name))).update(_classes)
