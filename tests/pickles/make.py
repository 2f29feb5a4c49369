"""Fit small estimators on synthetic data, and store the pickle of each with test samples and its predictions.

Run it with a release installed, to record that release's pickles: python tests/pickles/make.py 0.3.0
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cvxcases.estimators import CertifiedSVC, LowPrecisionClassifier


def build_record(model, class_count=2, container_type=np.asarray, offset=0.0, is_weighted=False):
    """Fit `model` on 24 samples, and return its pickle, its fitted attributes and its predictions for 8 others."""
    rng = np.random.default_rng(class_count)
    y = np.arange(32) % class_count
    X = (rng.standard_normal((32, 4)) + 1.5 * np.eye(4)[y]).round(2) * (rng.random((32, 4)) < 0.8)
    X[:, 0] += offset
    X = container_type(X @ X[:24].T if getattr(model, "kernel", "") == "precomputed" else X)
    options = {"sample_weight": np.arange(24) % 5} if is_weighted else {}
    model.fit(X[:24], np.array(list("abcd"))[y[:24]], **options)
    attributes = {name: getattr(model, name) for name in dir(model) if is_fitted_attribute(model, name)}
    predictions = {"scores": model.decision_function(X[24:]), "labels": model.predict(X[24:])}
    return {"pickle": pickle.dumps(model), "X": X[24:], "attributes": attributes, **predictions}


def is_fitted_attribute(model, name):
    is_cvxcases_estimator = isinstance(model, CertifiedSVC | LowPrecisionClassifier)
    return (
        is_cvxcases_estimator
        and name.endswith("_")
        and not name.startswith(("_", "certificate"))
        and hasattr(model, name)
    )


if __name__ == "__main__":
    records = {
        "linear": build_record(CertifiedSVC(kernel="linear")),
        "linear, sparse, 3 classes": build_record(CertifiedSVC(kernel="linear"), 3, sp.csr_array),
        "rbf": build_record(CertifiedSVC()),
        "rbf, offset, weighted, 4 classes": build_record(CertifiedSVC(gamma=0.3), 4, offset=1e7, is_weighted=True),
        "rbf, sparse, ovo": build_record(CertifiedSVC(10, decision_function_shape="ovo"), 3, sp.csr_array),
        "poly, 3 classes": build_record(CertifiedSVC(kernel="poly", degree=2, coef0=1.0, class_weight="balanced"), 3),
        "precomputed, 3 classes": build_record(CertifiedSVC(kernel="precomputed"), 3, is_weighted=True),
        "callable, 3 classes": build_record(CertifiedSVC(kernel=laplacian_kernel), 3),
        "low precision": build_record(LowPrecisionClassifier(), offset=100.0),
        "low precision, sparse, 3 classes": build_record(LowPrecisionClassifier(bits=4), 3, sp.csr_array),
        "linear, 4 classes": build_record(CertifiedSVC(kernel="linear"), 4),
        "pipeline": build_record(make_pipeline(StandardScaler(), LowPrecisionClassifier())),
        "grid search": build_record(GridSearchCV(CertifiedSVC(), {"C": [0.1, 1.0]}, cv=2), 3),
    }
    Path(__file__).with_name(f"{sys.argv[1]}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(records), mtime=0))
