"""Every supported input type gives the same solution, and invalid input raises an error that names the argument."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from table import X, weights, y

import cvxcases as cc


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_memory_map(array, directory):
    np.save(directory / "data.npy", array)
    return np.load(directory / "data.npy", mmap_mode="r")


CONVERTERS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "read-only": make_read_only,
    "unmasked": np.ma.array,
    "frame": pd.DataFrame,
    "nullable": lambda array: pd.DataFrame(array).convert_dtypes(),
    **{
        dtype: lambda array, dtype=dtype: array.astype(dtype)
        for dtype in ("int8", "uint8", "float32", "bool", "object", ">f8")
    },
    **{name: getattr(sp, name) for name in ("csc_matrix", "coo_array", "lil_array", "dok_matrix", "bsr_array")},
}
BUILDERS = {
    "svm": lambda X: cc.svm_primal(X, y),
    "rbf": lambda X: cc.svm_dual(X, y, kernel="rbf"),
    "classifier": lambda X: cc.robust_classifier_dual(X, y, 0.1),
    "exact": lambda X: cc.robust_classifier_exact(X, y, 0.1),
    "ball": cc.enclosing_ball,
    "dro": lambda X: cc.dro_cross_entropy(X, 0.2),
    "dual-norm": lambda X: cc.dual_norm_socp(X, y, 0.5),
    "socp": lambda X: cc.socp(np.ones(4), [(X, y, np.zeros(4), 10)]),
}
MATRIX_ARGUMENT_PATTERN = "X|centers|scores|A"


@pytest.mark.parametrize("builder", BUILDERS)
def test_optimum_is_independent_of_container_and_dtype(builder, tmp_path):
    build = BUILDERS[builder]
    binary_matrix = 1.0 * (X > 2)  # every dtype represents it exactly
    expected = pytest.approx(build(binary_matrix).solve())
    assert build(make_memory_map(binary_matrix, tmp_path)).solve() == expected
    for name, convert in CONVERTERS.items():
        assert build(convert(binary_matrix)).solve() == expected, name


@pytest.mark.parametrize(
    "labels",
    [
        y > 0,
        (y > 0).astype(np.uint8),
        np.where(y > 0, "spam", "ham").tolist(),
        pd.Series(np.where(y > 0, "spam", "ham"), dtype="category"),
        pd.Series(np.where(y > 0, "spam", "ham"), dtype="string"),
        pd.Series(y > 0, dtype="boolean"),
        pd.DataFrame({"label": y + 5}),
        y[:, None],
    ],
)
def test_predict_returns_the_original_labels(labels):
    expected = cc.svm_primal(X, y)
    problem = cc.svm_primal(X, labels)
    assert problem.solve() == pytest.approx(expected.solve())
    is_correct = problem.result.predict(X) == np.ravel(labels)
    expected_is_correct = expected.result.predict(X) == y
    assert (is_correct == expected_is_correct).all()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_zero_weight_is_equivalent_to_dropping_the_row(kernel):
    nonzero_rows = np.flatnonzero(weights)
    data = np.where(weights[:, None] > 0, X + np.random.default_rng(0).random(X.shape), 1e9)
    full = cc.svm_dual(data, y, sample_weight=weights, kernel=kernel)
    reduced = cc.svm_dual(data[nonzero_rows], y[nonzero_rows], sample_weight=weights[nonzero_rows], kernel=kernel)
    assert full.solve() == pytest.approx(reduced.solve())
    assert full.result.support.tolist() == nonzero_rows[reduced.result.support].tolist()


def make_matrix_with_entry(value, dtype=float):
    """Return a copy of `X` with the given `dtype`, and `value` at index [3, 1]."""
    array = X.astype(dtype)
    array[3, 1] = value
    return array


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (make_matrix_with_entry(np.nan), r"NaN at \[3, 1\]"),
        (make_matrix_with_entry(np.inf), r"infinity at \[3, 1\]"),
        (make_matrix_with_entry(1e200), r"1e\+200, so its squares overflow"),
        (sp.csc_array(make_matrix_with_entry(np.nan)), r"NaN.* at \[3, 1\]"),
        (make_matrix_with_entry(None, object), r"missing value at \[3, 1\]"),
        (pd.DataFrame(make_matrix_with_entry(np.nan)).convert_dtypes(), r"NaN at \[3, 1\]"),
        (np.ma.masked_invalid(make_matrix_with_entry(np.nan)), r"masked entry at \[3, 1\]"),
        (make_matrix_with_entry(1j, complex), "complex"),
        (make_matrix_with_entry("7", object), r"non-numeric entry at \[3, 1\]"),
        (X.astype(str), "strings"),
        (np.zeros((40, 0)), "empty"),
        ([[1, 2], [3]], "ragged"),
        (X[None], "shape"),
    ],
)
def test_invalid_matrix_error_names_argument_and_cause(builder, matrix, cause):
    with pytest.raises((ValueError, TypeError), match=f"^({MATRIX_ARGUMENT_PATTERN}) .*{cause}"):
        BUILDERS[builder](matrix)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cc.svm_primal(X.T, y), "y must have one entry .* Is X transposed"),
        (lambda: cc.dual_norm_socp(X.T, y, 1), "Is A transposed"),
        (lambda: cc.svm_primal(X, np.ones(40)), "y must contain exactly two classes, but it has 1"),
        (lambda: cc.robust_classifier(X, np.arange(40) % 3), "y must contain exactly two classes, but it has 3"),
        (lambda: cc.svm_primal(X, ["a", np.nan] * 20), r"y has a missing value or NaN at \[1\]"),
        (lambda: cc.svm_primal(X, pd.array([True, None] * 20)), "y has a missing"),
        (lambda: cc.svm_primal(X, ["a", 1] * 20), "y mixes labels"),
        (lambda: cc.svm_primal(X, y, 0), "C must be positive"),
        (lambda: cc.svm_dual(X, y, [1, 2]), "C must be a scalar"),
        (lambda: cc.svm_dual(X, y, cp.Variable()), "C must be a number or"),
        (lambda: cc.svm_primal(X, y, sample_weight=-weights), "sample_weight has a negative"),
        (lambda: cc.svm_primal(X, y, sample_weight=y > 0), "sample_weight is zero for every sample of class -1"),
        (lambda: cc.svm_dual(X, y, kernel="sigmoid"), "kernel must be"),
        (lambda: cc.svm_dual(X, y, kernel="rbf", gamma=-1), "gamma has a negative"),
        (lambda: cc.svm_dual(X, y, kernel="poly", degree=2.5), "degree must be an integer"),
        (lambda: cc.svm_dual(X, y, kernel="poly", coef0=-5), "kernel is indefinite"),
        (lambda: cc.svm_dual(X, y, kernel="precomputed"), "X must be square"),
        (lambda: cc.svm_dual(np.triu(X @ X.T), y, kernel="precomputed"), "X, the kernel, is not symmetric"),
        (lambda: cc.svm_dual(X @ X.T - np.eye(40), y, kernel="precomputed"), "X, the kernel, is indefinite"),
        (lambda: cc.enclosing_ball(X, -weights), "radii has a negative"),
        (lambda: cc.enclosing_ball(X, [1, 2]), "radii must have one entry"),
        (lambda: cc.enclosing_ball(1e-170 * X), "centers has a maximum magnitude .* underflow"),
        (lambda: cc.dual_norm_socp(sp.csr_array(1e-170 * X), y, 1), "A has a maximum magnitude .* underflow"),
        (lambda: cc.dual_norm_socp(X, 1e-170 * y, 1), "y has a maximum magnitude .* underflow"),
        (lambda: cc.dro_cross_entropy(X, -1), "rho has a negative"),
        (lambda: cc.dro_cross_entropy(X, [1, 2]), "rho must be a scalar or a vector of length 40"),
        (lambda: cc.dro_cross_entropy(X, 1, labels=np.arange(40)), r"labels has a class index .* at \[4\]"),
        (lambda: cc.dro_cross_entropy([0, -np.inf], 1, labels=1), "labels has a class that is masked"),
        (lambda: cc.dro_cross_entropy([-np.inf], 1), "scores has a row in which every class is masked"),
        (lambda: cc.dro_cross_entropy(X, 1, margin=1), "margin needs labels"),
        (lambda: cc.dual_norm_socp(X, y, -1), "mu has a negative"),
        (lambda: cc.socp([1, 2], [(X, y, [1, 2], 0)]), r"A in cones\[0\] has 4 columns"),
        (lambda: cc.robust_classifier(X, y, np.nan), "epsilon has NaN"),
        (lambda: cc.robust_classifier(X, y, 0, bits=8), "epsilon must be positive"),
        (lambda: cc.robust_classifier(X, y, bits=1), "bits must be an integer"),
        (lambda: cc.robust_classifier(X, y, ridge=-1), "ridge has a negative"),
        (lambda: cc.robust_classifier_exact(np.ones((40, 30)), y), "Use robust_classifier"),
    ],
)
def test_invalid_argument_error_names_argument_and_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.skipif(sys.platform != "linux", reason="requires an enforced address-space limit")
def test_memory_limit_raises_too_large_error():
    code = """
import resource, numpy as np, cvxcases as cc
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
rng = np.random.default_rng(0)
wide_problem = cc.dual_norm_socp(rng.random((20, 500_000)), np.ones(20), 1.0)
for solve in (lambda: cc.svm_dual(rng.random((30_000, 2)), np.arange(30_000) % 2, kernel="rbf").solve("CLARABEL"),
              lambda: wide_problem.solve(solver="CLARABEL")):
    try:
        solve()
    except cc.TooLargeError as error:
        print(error)
wide_problem.solve()
print(wide_problem.status)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    kernel_error, wide_problem_error, status = output.splitlines()
    assert "GB" in kernel_error
    assert "no solver named" in kernel_error
    assert "no solver named" in wide_problem_error
    assert status == "optimal"
