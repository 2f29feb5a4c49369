"""Estimators pickled by any release load with the same attributes and predictions. `make.py` wrote the files."""

import gzip
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.base import clone

from cvxcases._utils.linalg import to_dense
from cvxcases.estimators import CertifiedSVC, LowPrecisionClassifier, pickles

FILES = {path.name.removesuffix(".pickle.gz"): path for path in sorted(Path(__file__).parent.glob("*.pickle.gz"))}
RECORDS = {
    f"{release}, {name}": record
    for release, path in FILES.items()
    for name, record in pickle.loads(gzip.decompress(path.read_bytes())).items()
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def get_inner_estimator(model):
    """Return the estimator inside a pipeline or a grid search, or else `model` itself."""
    return model[-1] if hasattr(model, "steps") else getattr(model, "best_estimator_", model)


@pytest.mark.parametrize("name", RECORDS)
def test_stored_estimator_loads_with_same_attributes_and_predictions(name):
    record = RECORDS[name]
    loaded = pickle.loads(record["pickle"])
    reloaded = pickle.loads(pickle.dumps(loaded))
    for model in (loaded, reloaded):
        assert model.decision_function(record["X"]) == pytest.approx(record["scores"], abs=1e-9)
        assert (model.predict(record["X"]) == record["labels"]).all()
        for attribute, value in record["attributes"].items():
            assert to_dense(getattr(model, attribute)).tolist() == to_dense(value).tolist(), attribute
        assert get_inner_estimator(model).certificate_.ok
        assert all(
            repr(certificate).startswith("Certified") for certificate in get_inner_estimator(model).certificates_
        )
        assert get_inner_estimator(model).certificate_.to_dict()["backward_error"] == 0
        assert repr(clone(model)) == repr(model)
    assert repr([*get_inner_estimator(reloaded).certificates_]) == repr([*get_inner_estimator(loaded).certificates_])


@pytest.mark.parametrize("name", ["0.1.0, rbf", "0.2.0, grid search"])
def test_pickle_loads_in_new_process_without_prior_import(name):
    script = "import pickle, sys; d = pickle.load(sys.stdin.buffer); print(*pickle.loads(d['pickle']).predict(d['X']))"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(RECORDS[name]), env=environment)
    assert output.decode().split() == RECORDS[name]["labels"].tolist()


@pytest.mark.parametrize("name", RECORDS)
def test_new_pickle_refers_only_to_public_class(name):
    model = get_inner_estimator(pickle.loads(RECORDS[name]["pickle"]))
    operations = pickletools.genops(pickle.dumps(model, protocol=3))  # in protocol 3, a class is one argument
    classes = {argument for operation, argument, _ in operations if operation.name == "GLOBAL"}
    assert {path for path in classes if "cvxcases" in path} == {f"cvxcases.estimators {type(model).__name__}"}
    assert not any(path.startswith(("cvxpy", "numba", "types")) for path in classes)


@pytest.mark.parametrize("estimator", [CertifiedSVC, LowPrecisionClassifier])
def test_later_format_version_is_rejected(estimator, monkeypatch):
    assert vars(pickle.loads(pickle.dumps(estimator()))) == vars(estimator())
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "FORMAT_VERSION", pickles.FORMAT_VERSION + 1)
        later_pickle = pickle.dumps(estimator())
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(later_pickle)
