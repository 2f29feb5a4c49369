"""`CertifiedSVC`, compared with scikit-learn's `SVC` and run through its estimator checks."""

import inspect
import logging
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine, make_blobs, make_classification
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics.pairwise import additive_chi2_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from cvxcases import certify, svm_dual
from cvxcases.cases.hinge.methods import HingeMethods
from cvxcases.estimators import CertifiedSVC, pairs


@parametrize_with_checks([CertifiedSVC(kernel=kernel) for kernel in ("rbf", "linear", "poly", "precomputed")])
def test_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly", "precomputed"])
@pytest.mark.parametrize("shape", ["ovr", "ovo"])
def test_attributes_match_svc(class_count, kernel, shape):
    X, y = make_classification(120, 6, n_informative=4, n_classes=class_count, random_state=0)
    X = X @ X.T if kernel == "precomputed" else X
    options = {"C": 0.7, "kernel": kernel, "class_weight": {0: 2.0}, "decision_function_shape": shape}
    model, reference = CertifiedSVC(**options).fit(X, y), SVC(tol=1e-9, **options).fit(X, y)
    assert model.certificate_.ok
    assert len(model.certificates_) == class_count * (class_count - 1) // 2
    names = ["support_", "n_support_", "support_vectors_", "dual_coef_", "intercept_", "class_weight_"]
    for name in names + ["coef_"] * (kernel == "linear"):
        assert getattr(model, name) == pytest.approx(getattr(reference, name), abs=1e-3), name
    assert model.decision_function(X) == pytest.approx(reference.decision_function(X), abs=1e-3)
    assert (model.predict(X) == reference.predict(X)).all()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("container_type", [np.asarray, sp.csr_array])
def test_every_pair_has_its_own_certificate(kernel, container_type, monkeypatch):
    """Some pairs share blocks, and those of the largest class are solved individually."""
    monkeypatch.setattr(pairs, "GROUP_ROW_COUNT", 25)
    monkeypatch.setattr(pairs, "MAX_SINGLE_BLOCK_ROW_COUNT", 45)
    X, y = make_blobs([1, 12, 50, 9, 20, 3], cluster_std=4.0, random_state=0)
    weights, options = 1.0 + np.arange(len(y)) % 3, {"kernel": kernel, "gamma": 0.05}
    model = CertifiedSVC(decision_function_shape="ovo", **options).fit(container_type(X), y, weights)
    scores = model.decision_function(container_type(X)).T
    for first, second, certificate, score in zip(*np.triu_indices(6, 1), model.certificates_, scores, strict=True):
        rows = (y == first) | (y == second)
        problem = svm_dual(X[rows], y[rows], sample_weight=weights[rows], **options)
        problem.solve(solver="CLARABEL")
        assert certificate.ok
        assert certificate.primal_value == pytest.approx(problem.value, rel=1e-6, abs=1e-8)
        assert certificate.lower <= certify(problem).upper
        assert certify(problem).lower <= certificate.upper
        assert -score == pytest.approx(problem.result.decision_function(X), abs=5e-3)
    assert model.certificate_.gap == max(certificate.gap for certificate in model.certificates_[:])


def test_incorrect_solution_of_one_pair_is_not_certified(monkeypatch):
    def perturb_first_pair(K, rows, starts, y, cost, s, tol):
        steps = run_smo_batch(K, rows, starts, y, cost, s, tol)
        if starts[0] == 0:
            s[: starts[1]] *= 0.99
        return steps

    run_smo_batch = pairs.run_smo_batch
    monkeypatch.setattr(pairs, "run_smo_batch", perturb_first_pair)
    monkeypatch.setattr("cvxcases.cases.kernel.model.run_decomposition", lambda *arguments: (arguments[-1], 0))
    with pytest.warns(ConvergenceWarning, match="could not be certified"):
        model = CertifiedSVC().fit(*make_blobs(60, centers=4, random_state=0))
    assert [certificate.ok for certificate in model.certificates_] == [False] + [True] * 5
    assert not model.certificate_.ok
    assert model.fit_status_ == 1


@pytest.mark.parametrize("factor", [0.0, 0.99, -1.0, np.nan])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_pairs_with_incorrect_batch_solution_are_solved_individually(kernel, factor, monkeypatch):
    def scale_solution(K, rows, starts, y, cost, s, tol):
        steps = run_smo_batch(K, rows, starts, y, cost, s, tol)
        s[starts[0] : starts[-1]] *= factor
        return steps

    run_smo_batch = pairs.run_smo_batch
    X, y = make_blobs(60, cluster_std=3.0, random_state=0)
    monkeypatch.setattr(pairs, "run_smo_batch", scale_solution)
    model, reference = CertifiedSVC(kernel=kernel).fit(X, y), SVC(kernel=kernel, tol=1e-9).fit(X, y)
    assert model.certificate_.ok
    assert model.decision_function(X) == pytest.approx(reference.decision_function(X), abs=1e-4)


@pytest.mark.parametrize("container_type", [np.asarray, sp.csr_array])
def test_linear_pair_falls_back_on_general_solver(container_type, monkeypatch):
    X, y = make_blobs(40, centers=2, cluster_std=3.0, random_state=0)
    monkeypatch.setattr(HingeMethods, "_generate_raw_solutions", lambda *_: [(np.ones(2), 0.0, np.full(40, 0.5), 1)])
    model, reference = CertifiedSVC(kernel="linear").fit(container_type(X), y), SVC(kernel="linear", tol=1e-9).fit(X, y)
    assert model.certificate_.ok
    assert model.support_.tolist() == reference.support_.tolist()
    assert model.decision_function(X) == pytest.approx(reference.decision_function(X), abs=1e-4)


@pytest.mark.parametrize("break_ties", [False, True])
def test_predictions_match_svc_with_100_classes(break_ties):
    X, y = make_blobs(500, 4, centers=100, cluster_std=3.0, random_state=0)
    options, new = {"C": 30.0, "break_ties": break_ties}, 1.1 * X
    model, reference = CertifiedSVC(**options).fit(X, y), SVC(tol=1e-9, **options).fit(X, y)
    assert model.certificate_.ok
    assert len(model.certificates_) == 4950
    assert (model.predict(new) == reference.predict(new)).all()
    assert (model.predict(new) != model.set_params(break_ties=not break_ties).predict(new)).any()


@pytest.mark.parametrize("kernel", ["linear", "rbf", "precomputed"])
@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_pickle_contains_only_support_vectors(kernel, class_count):
    X, y = make_blobs(1000, 8, centers=class_count, cluster_std=5.0, random_state=0)
    data = X @ X.T if kernel == "precomputed" else X
    model = CertifiedSVC(kernel=kernel).fit(data, y)
    pickled = pickle.dumps(model)
    assert len(pickled) < 2 * len(pickle.dumps(SVC(kernel=kernel).fit(data, y)))
    assert not any(row.tobytes() in pickled for row in np.delete(X, model.support_, axis=0))


@pytest.mark.parametrize("estimator", [CertifiedSVC(kernel="linear"), CertifiedSVC()])
def test_frames_sparse_data_and_pickles_agree(estimator):
    X, y = load_wine(return_X_y=True)
    X[::2, :3] = 0
    expected = estimator.fit(X, y).decision_function(X)
    assert pickle.loads(pickle.dumps(estimator)).decision_function(X) == pytest.approx(expected)
    rows = sp.csr_array(X / 2)
    duplicated = sp.csr_array((rows.data.repeat(2), rows.indices.repeat(2), 2 * rows.indptr), X.shape)
    for samples in (pd.DataFrame(X).convert_dtypes(), sp.coo_matrix(X), duplicated):
        assert estimator.fit(samples, pd.Categorical(y)).decision_function(samples) == pytest.approx(expected, abs=1e-5)
    assert duplicated.nnz == 2 * rows.nnz
    with pytest.raises(ValueError, match="X has a masked entry"):
        estimator.fit(np.ma.masked_equal(X, 0), y)
    with pytest.raises(ValueError, match="Is X transposed"):
        estimator.fit(X.T, y)


@pytest.mark.parametrize("container_type", [list, np.array, pd.Series])
def test_callable_kernel_accepts_strings(container_type):
    def count_shared_letters(first_words, second_words):
        return [[len(set(a) & set(b)) for b in second_words] for a in first_words]

    words, y = ["banana", "bandana", "cabana", "kiwi", "wiki", "skis", "lemon", "melon"], [0, 0, 0, 1, 1, 1, 2, 2]
    new, K = ["nab", "wick", "mole"], count_shared_letters(words, words)
    expected = SVC(kernel="precomputed", tol=1e-9).fit(K, y).decision_function(count_shared_letters(new, words))
    model = CertifiedSVC(kernel=count_shared_letters).fit(container_type(words), y)
    assert model.certificate_.ok
    assert model.decision_function(container_type(new)) == pytest.approx(expected, abs=1e-6)


POINTS, LABELS = make_blobs(60, 4, cluster_std=4.0, center_box=(20, 30), random_state=0)
# The samples in each container type, with a function that extracts numeric features from them.
SAMPLES = {
    "ids": (np.arange(60)[:, None], lambda ids: POINTS[ids[:, 0]]),
    "flat ids": (np.arange(60), lambda ids: POINTS[ids]),
    "frame": (pd.DataFrame(POINTS, LABELS, list("abcd")).assign(e="text"), lambda frame: frame[["a", "c"]]),
    "3-D": (POINTS.reshape(60, 2, 2), lambda images: images[:, :, 0]),
    "float32": (POINTS.astype(np.float32), lambda rows: rows),
    "missing": (np.where(POINTS > 30, np.nan, POINTS), np.nan_to_num),
    "lists": (POINTS.tolist(), lambda rows: [[*row, row.count(0)] for row in rows]),
    "dicts": (tuple({"at": row} for row in POINTS), lambda records: [record["at"] for record in records]),
    "sparse": (sp.csc_matrix(POINTS), lambda rows: rows * np.eye(4)),
}


@pytest.mark.parametrize("max_stored_row_count", [10, 3000])
@pytest.mark.parametrize("name", SAMPLES)
def test_callable_kernel_receives_original_container_type(name, max_stored_row_count, monkeypatch):
    monkeypatch.setattr("cvxcases.cases.kernel.functions.MAX_STORED_ROW_COUNT", max_stored_row_count)
    X, extract_features = SAMPLES[name]
    received_types = set()

    def compute_kernel(A, B):
        received_types.update((type(samples), getattr(samples, "dtype", None)) for samples in (A, B))
        return rbf_kernel(extract_features(A), extract_features(B), gamma=0.02)

    model, reference = (
        CertifiedSVC(kernel=compute_kernel).fit(X, LABELS),
        SVC(kernel=compute_kernel, tol=1e-9).fit(X, LABELS),
    )
    assert model.certificate_.ok
    assert model.shape_fit_ == reference.shape_fit_
    assert model.decision_function(X[:7]) == pytest.approx(reference.decision_function(X[:7]), abs=1e-4)
    assert received_types == {(type(X), getattr(X, "dtype", None))}


def test_format_1_pickle_passes_lists_to_its_kernel():
    def count_matches(first_words, second_words):
        return [[[a].count(b) for b in second_words] for a in first_words]

    words = ["a", "b", "c"]
    model = CertifiedSVC(kernel=count_matches).fit(words, [0, 1, 1])
    state = model.__getstate__() | {"_format": 1, "support_vectors_": np.array(model.support_vectors_, object)}
    loaded = CertifiedSVC()
    loaded.__setstate__(state)
    assert type(loaded.support_vectors_) is list
    assert loaded.predict(words).tolist() == [0, 1, 1]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("is_precomputed", [False, True])
@pytest.mark.parametrize("function", [additive_chi2_kernel, lambda A, B: -cdist(A, B), lambda A, B: A @ B.T - 3000])
def test_conditionally_semidefinite_kernels_match_svc(function, is_precomputed, class_count):
    X, kernel = (function(POINTS, POINTS), "precomputed") if is_precomputed else (POINTS, function)
    options, y = {"kernel": kernel, "C": 0.1, "decision_function_shape": "ovo"}, LABELS % class_count
    model, reference = CertifiedSVC(**options).fit(X, y), SVC(tol=1e-9, **options).fit(X, y)
    assert np.linalg.eigvalsh(function(POINTS, POINTS))[0] < -1
    assert model.certificate_.ok
    assert model.decision_function(X) == pytest.approx(reference.decision_function(X), abs=1e-3)


@pytest.mark.parametrize("K", [cdist(POINTS, POINTS), -(cdist(POINTS, POINTS) ** 3), cdist(POINTS, POINTS) < 8])
@pytest.mark.parametrize("dtype", [float, int])
def test_indefinite_kernel_is_rejected(K, dtype):
    with pytest.raises(ValueError, match="is indefinite"):
        CertifiedSVC(kernel="precomputed").fit(K.astype(dtype), LABELS)


def test_kernel_rounded_to_integers_is_fitted_but_not_certified():
    model, K, y = CertifiedSVC(0.01, kernel="precomputed"), POINTS @ POINTS.T, LABELS % 2
    unrounded = model.fit(K, y).certificate_
    with pytest.warns(ConvergenceWarning, match="pass it unrounded"):
        rounded = model.fit(K.astype(int), y).certificate_
    assert not rounded.ok
    assert rounded.lower <= unrounded.lower <= unrounded.upper <= rounded.upper
    with pytest.raises(ValueError, match="is indefinite"):
        model.fit(np.floor(K), y)
    assert model.fit(POINTS.astype(int) @ POINTS.astype(int).T, y).certificate_.ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 0}, "C must be positive"),
        ({"C": np.inf}, "C must be finite"),
        ({"kernel": "sigmoid"}, "kernel must be"),
        ({"gamma": "big"}, "gamma must be"),
        ({"class_weight": {0: 0.0}}, "class_weight must be positive"),
        ({"decision_function_shape": "all"}, "decision_function_shape must be"),
        ({"decision_function_shape": "ovo", "break_ties": True}, "break_ties must be False"),
        ({"break_ties": "yes"}, "break_ties must be True or False, not 'yes'"),
        ({"kernel": "poly", "gamma": 1e100}, "kernel overflows"),
    ],
)
def test_invalid_parameter_raises_and_leaves_estimator_unfitted(options, message):
    X, y = load_wine(return_X_y=True)
    model = CertifiedSVC().fit(X, y).set_params(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_default_kernel_is_scale_invariant(scale):
    X, y = load_wine(return_X_y=True)
    expected = CertifiedSVC().fit(X, y).decision_function(X)
    assert CertifiedSVC().fit(scale * X, y).decision_function(scale * X) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="rescale it"):
        CertifiedSVC().fit(scale * scale * X, y)


def test_polynomial_kernel_far_from_origin_recommends_centering():
    model = CertifiedSVC(kernel="poly", degree=2, gamma="auto")
    X = [[3, 80000], [4, 80000]]
    assert model.fit(X, [0, 1]).certificate_.ok
    assert model.decision_function(X) == pytest.approx([-1, 1], abs=1e-5)
    with pytest.raises(ValueError, match="center X"):
        model.fit([[3, 8e9], [4, 8e9]], [0, 1])
    rng = np.random.RandomState(42)
    with pytest.warns(ConvergenceWarning, match="center X"):
        model = CertifiedSVC(kernel="poly").fit(rng.normal(100, size=(100, 2)), rng.randint(2, size=100))
    assert not model.certificate_.ok


def test_documented_differences_from_svc_hold():
    X, y = make_classification(60, 4, weights=[0.7], random_state=0)
    repeats, options = 1 + np.arange(60) % 3 * y, {"class_weight": "balanced"}
    weighted = CertifiedSVC(**options).fit(X, y, repeats)
    repeated = SVC(tol=1e-9, **options).fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert weighted.decision_function(X) == pytest.approx(repeated.decision_function(X), abs=1e-5)
    tied = CertifiedSVC(kernel="linear").fit(sp.csr_array([[-1.0], [1.0]]), ["first", "second"])
    tied.intercept_[:] = 0
    assert tied.predict([[0.0]]) == ["first"]
    assert type(tied.dual_coef_) is type(tied.coef_) is np.ndarray


def test_verbose_prints_line_for_each_pair(capsys):
    X, y = load_wine(return_X_y=True)
    CertifiedSVC().fit(X, y)
    assert capsys.readouterr().out == ""
    CertifiedSVC(verbose=True).fit(X, np.array(list("abc"))[y])
    assert {line[:15] for line in capsys.readouterr().out.splitlines()} == {
        f"'{a}' against '{b}'" for a, b in ("ab", "ac", "bc")
    }


@pytest.mark.parametrize("verbose", [False, True])
def test_pair_lines_go_to_configured_logger(verbose, caplog, capsys):
    X, y = load_wine(return_X_y=True)
    with caplog.at_level(logging.INFO, logger="cvxcases"):
        CertifiedSVC(verbose=verbose).fit(X, y)
    pair_names = [message.partition(":")[0] for message in caplog.messages if " against " in message]
    assert sorted(pair_names) == ["0 against 1", "0 against 2", "1 against 2"]
    assert capsys.readouterr().out == ""


def test_verbose_prints_iteration_table_of_individually_solved_pair(capsys):
    X, y = load_wine(return_X_y=True)
    CertifiedSVC(verbose=True).fit(X, y == 0)
    output = capsys.readouterr().out
    assert "KKT violation" in output
    assert output.splitlines()[-1].startswith("False against True")


@pytest.mark.parametrize("probability", [True, False])
def test_probability_parameter_points_to_calibrated_classifier(probability):
    with pytest.raises(TypeError, match=rf"probability={probability}.*sklearn\.calibration\.CalibratedClassifierCV"):
        CertifiedSVC(probability=probability)


def test_calibrated_classifier_provides_probabilities():
    X, y = make_blobs(90, random_state=0)
    model = CalibratedClassifierCV(CertifiedSVC(), ensemble=False).fit(X, y)
    probabilities = model.predict_proba(X)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert (probabilities.argmax(axis=1) == y).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "value"), [("tol", 0.001), ("max_iter", -1), ("shrinking", True), ("cache_size", 200), ("random_state", 0)]
)
def test_unsupported_svc_parameter_says_to_leave_it_out(name, value):
    with pytest.raises(TypeError, match=rf"{name}={value}\. Leave it out"):
        CertifiedSVC(2.0, kernel="linear", **{name: value})


def test_error_lists_every_unsupported_svc_parameter():
    unsupported_names = SVC().get_params().keys() - CertifiedSVC().get_params().keys()
    with pytest.raises(TypeError) as error:
        CertifiedSVC(**SVC().get_params())
    assert [name for name in unsupported_names if f" {name}=" not in str(error.value)] == []


def test_unknown_parameter_raises_standard_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'kernal'"):
        CertifiedSVC(kernal="linear")


def test_unsupported_svc_parameters_are_not_in_signature():
    expected = ["C", "kernel", "degree", "gamma", "coef0", "class_weight", "verbose"]
    expected += ["decision_function_shape", "break_ties", "assume_psd"]
    assert list(inspect.signature(CertifiedSVC).parameters) == expected
    model = CertifiedSVC(2.0, kernel="poly")
    assert model.get_params().keys() == set(expected)
    assert clone(model).get_params() == model.get_params()
    assert pickle.loads(pickle.dumps(model)).get_params() == model.get_params()


def test_works_in_pipeline_and_grid_search():
    X, y = load_wine(return_X_y=True)
    search = GridSearchCV(make_pipeline(StandardScaler(), CertifiedSVC()), {"certifiedsvc__C": [1e-3, 1]}, cv=3)
    assert search.fit(X, y).best_params_ == {"certifiedsvc__C": 1}
    assert search.best_score_ > 0.95


def test_package_import_does_not_load_optional_dependencies():
    code = (
        "import sys, cvxcases; exit(bool({'sklearn', 'matplotlib', 'pandas', 'numba', 'proclimits'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
