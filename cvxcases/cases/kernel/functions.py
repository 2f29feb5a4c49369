"""Kernel functions, with the parameters of scikit-learn's `SVC`, and the scores that they give to new samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.jit import jit
from cvxcases._utils.limits import require_memory
from cvxcases._utils.linalg import EPS, Array, Matrix, Vector, compute_squared_norms, split_into_row_blocks, to_dense
from cvxcases.cases import inputs
from cvxcases.cases.kernel.matrix import KernelMatrix, PolynomialMatrix, RbfMatrix, UserKernelMatrix, split_evenly
from cvxcases.cases.kernel.semidefinite import check_computed_kernel, check_stored_kernel

MAX_STORED_ROW_COUNT = 3000  # up to this size, the matrix of a callable kernel is computed once and stored
MIN_VARIANCE = 1e-280  # of X, for gamma="scale", because the bounds assume that nothing underflows
MAX_FEATURE_NORM = 1e140  # of a sample in the feature space. Above this, sums of kernel entries may overflow
MIN_ROUNDED_ENTRY = 10  # an integer kernel whose entries are all smaller is not treated as a rounded real kernel
MAX_SCORE_COUNT = 500_000  # held at once for voting. With many classes, this limits the number of samples in a panel


@dataclass(frozen=True)
class Kernel:
    """A kernel function and its parameters. Estimators' pickles store these fields by name.

    If `kind` is "precomputed", the training samples are the rows of a square `X`, and are identified by their indices.
    """

    kind: str | Callable[[Any, Any], Any]
    gamma: float = 1.0
    degree: int = 1
    coef0: float = 0.0
    assume_psd: bool = False

    @classmethod
    def from_arguments(
        cls, kind: Any, gamma: Any, degree: Any, coef0: Any, assume_psd: Any, X: Matrix, sample_weights: Vector
    ) -> Self:
        """Validate the user's arguments. `X` and `sample_weights` determine the value of a `gamma` that is a string."""
        inputs.require_boolean("assume_psd", assume_psd)
        if not (callable(kind) or (isinstance(kind, str) and kind in ("linear", "rbf", "poly", "precomputed"))):
            raise ValueError(f"kernel must be 'linear', 'rbf', 'poly', 'precomputed' or a function, not {kind!r}.")
        if kind == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"X must be square when kernel is 'precomputed', but its shape is {X.shape}.")
        if kind not in ("rbf", "poly"):
            return cls(kind, assume_psd=bool(assume_psd))
        degree = inputs.read_integer("degree", degree, 0, 100)
        coef0 = inputs.read_scalar("coef0", coef0, may_be_negative=True)
        if degree == 1:  # a constant has no effect where `alpha.y = 0`
            coef0 = max(coef0, 0.0)
        return cls(kind, _resolve_gamma(gamma, X, sample_weights), degree, coef0, bool(assume_psd))

    def build_training_matrix(self, X: Matrix, rows: Array) -> KernelMatrix:
        """Return the kernel matrix of `rows` of `X`. It is tested unless it is semidefinite by construction."""
        n = len(rows)
        if self.kind == "precomputed":
            require_memory(
                32 * n * n,
                f"Checking the {n:,} x {n:,} precomputed kernel X",
                "Pass the samples as X, with kernel='rbf', kernel='poly' or a function.",
            )
            K = np.asarray(to_dense(X[np.ix_(rows, rows)]), float)
            is_rounded = X.dtype.kind in "iu" and np.abs(K).max() >= MIN_ROUNDED_ENTRY
            return check_stored_kernel(K, "X, the kernel,", is_rounded=is_rounded, assume_psd=self.assume_psd)
        X = select_samples(X, rows)
        matrix = self.build_matrix(X, X)
        if callable(self.kind) and n <= MAX_STORED_ROW_COUNT:
            return check_stored_kernel(matrix.build_panel(np.arange(n))(np.arange(n)), "kernel")
        max_feature_norm = matrix.feature_norms.max()
        if not max_feature_norm < MAX_FEATURE_NORM:
            raise ValueError(
                f"kernel overflows on X: a sample has norm {max_feature_norm:.1e} in the feature space, and the limit "
                f"is {MAX_FEATURE_NORM:.0e}. Lower gamma or degree, or rescale X."
            )
        if callable(self.kind) or (self.kind == "poly" and self.coef0 < 0):
            return check_computed_kernel(matrix, "kernel", assume_psd=self.assume_psd)
        return matrix

    @np.errstate(over="ignore", invalid="ignore")
    def build_matrix(self, training_samples: Matrix, X: Matrix) -> KernelMatrix:
        """Return the kernel matrix with a row for each of `training_samples`, and a column for each row of `X`.

        For "precomputed", `training_samples` holds column indices of `X`.
        """
        if self.kind == "rbf":
            return RbfMatrix(training_samples, X, self.gamma)
        if self.kind == "precomputed":
            return UserKernelMatrix(
                lambda rows, columns: to_dense(X[np.ix_(columns, training_samples[rows])]).T, len(training_samples)
            )
        if callable(self.kind):
            function = self.kind

            def compute_entries(rows: Array, columns: Array) -> Array:
                return _call_kernel(function, copy_samples(X, columns), copy_samples(training_samples, rows)).T

            return UserKernelMatrix(compute_entries, get_shape(training_samples)[0])
        return PolynomialMatrix(training_samples, X, self.gamma, self.coef0, self.degree)


def read_callable_kernel_samples(X: Any, training_samples: Any = None) -> Any:
    """Validate `X` for a callable kernel, and return it in the user's container type where possible.

    If `training_samples` is a numeric array, `X` is converted to an array too.
    """
    inputs.reject_masked("X", X)
    if not (hasattr(X, "__len__") or hasattr(X, "shape")) or not get_shape(X):
        raise TypeError(f"X must be a sequence of samples, not {type(X).__name__}.")
    if type(training_samples) in (np.ndarray, sp.csr_array) and training_samples.dtype.kind in "biuf":
        dtype = float if training_samples.dtype == float else None
        X = sp.csr_array(X, dtype=dtype) if sp.issparse(X) else np.asarray(X, dtype)
        if training_samples.ndim == 2 and X.shape[1:] != training_samples.shape[1:]:
            raise ValueError(
                f"X has shape {X.shape}, but the classifier was trained on {training_samples.shape[1]} columns."
            )
    if not get_shape(X)[0]:
        raise ValueError("X is empty.")
    return X.tocsr() if sp.issparse(X) and X.format != "csc" else X  # not every sparse format supports row indexing


def get_shape(X: Any) -> tuple[int, ...]:
    """Return the shape of an array, or `(len(X),)` for any other sequence of samples."""
    return X.shape if hasattr(X, "shape") else (len(X),)


def copy_samples(X: Any, rows: Array) -> Any:
    """Return a copy of the samples at `rows`, in the same container type as `X`."""
    if hasattr(X, "shape"):
        return getattr(X, "iloc", X)[rows]
    container_type = tuple if isinstance(X, tuple) else list
    return container_type(X[row] for row in rows.tolist())


def select_samples(X: Any, rows: Array) -> Any:
    """Return the samples at `rows`, without a copy if they are all of `X` in order."""
    return X if np.array_equal(rows, np.arange(get_shape(X)[0])) else copy_samples(X, rows)


def _resolve_gamma(gamma: Any, X: Matrix, sample_weights: Vector) -> float:
    """Return `gamma` as a number. With `d` features, "auto" is `1 / d` and "scale" is `1 / (d var(X))`.

    The variance is weighted by `sample_weights`.
    """
    if not isinstance(gamma, str):
        return inputs.read_scalar("gamma", gamma)
    d = X.shape[1]
    if gamma == "auto":
        return 1 / d
    if gamma != "scale":
        raise ValueError(f"gamma must be 'scale', 'auto' or a number, not {gamma!r}.")
    weights = sample_weights / (d * sample_weights.sum())  # of one entry in each row
    if sp.issparse(X):
        nonzero_counts = np.diff(X.indptr)
        nonzero_weights = np.repeat(weights, nonzero_counts)
        mean = (nonzero_weights * X.data).sum()
        variance = (nonzero_weights * (X.data - mean) ** 2).sum() + (weights * (d - nonzero_counts)).sum() * mean**2
    else:
        mean = np.einsum("i,ij->", weights, X)
        variance = sum(
            weights[rows] @ compute_squared_norms(X[rows] - mean, axis=1) for rows in split_into_row_blocks(X)
        )
    # X is constant to within rounding. The second condition excludes a nonzero X whose squared mean underflowed.
    if variance <= (EPS * mean) ** 2 * len(weights) and (mean**2 or not abs(X).max()):
        return 1.0
    if variance < MIN_VARIANCE:
        raise ValueError(
            f"X has a variance below {MIN_VARIANCE:g}, so gamma='scale' is affected by underflow; rescale it."
        )
    return float(1 / (d * variance))


def _call_kernel(function: Callable[[Any, Any], Any], A: Any, B: Any) -> Array:
    """Return `function(A, B)` as a validated array."""
    K = inputs.read_array("kernel", function(A, B))
    expected_shape = get_shape(A)[0], get_shape(B)[0]
    if K.shape != expected_shape:
        raise ValueError(
            f"kernel must return shape {expected_shape} for arguments with those numbers of samples, not {K.shape}."
        )
    return K


@dataclass(frozen=True)
class OneVsOneScorer:
    """The decision functions of all pairs of classes, in LIBSVM's layout.

    `coefficients` has a row for each support vector, and `classes` holds the class index of each. A support vector has
    a coefficient for each class except its own. `intercepts` has an entry for each pair, in the order (0, 1), (0, 2),
    ..., (1, 2), ...
    """

    coefficients: Array
    classes: Array
    intercepts: Vector

    def compute_scores(
        self, matrix: KernelMatrix, sample_count: int, reduce_scores: Callable[[Array], Array] = lambda scores: scores
    ) -> Array:
        """Return `reduce_scores` of the scores, which have a row for each pair and a column for each new sample.

        `matrix` has a row for each support vector and `sample_count` columns. `reduce_scores` is applied to one chunk
        of samples at a time, and its results are concatenated along the last axis.
        """
        rows, columns = np.arange(len(self.classes)), np.arange(sample_count)
        max_chunk_length = min(matrix.panel_width, 1 + MAX_SCORE_COUNT // len(self.intercepts))
        results_by_start = {}

        def compute_slice_scores(sample_slice: slice) -> None:
            for chunk in split_evenly(len(columns[sample_slice]), max_chunk_length):
                chunk_columns = columns[sample_slice][chunk]
                scores = np.repeat(self.intercepts[:, None], len(chunk_columns), axis=1)
                for tile_rows, _, tile in matrix.iter_tiles(rows, chunk_columns):
                    _accumulate_pair_scores(tile, self.coefficients[tile_rows], self.classes[tile_rows], scores)
                results_by_start[chunk_columns[0]] = reduce_scores(scores)

        matrix.run_on_row_slices(compute_slice_scores, sample_count, len(rows) + len(self.intercepts))
        return np.concatenate([results_by_start[start] for start in sorted(results_by_start)], axis=-1)


@jit
def _accumulate_pair_scores(K: Array, coefficients: Array, classes: Array, scores: Array) -> None:
    """Add the terms of the support vectors in the rows of `K` to the `scores` of each pair that they belong to."""
    class_count = coefficients.shape[1] + 1
    for j in range(len(K)):
        for k in range(class_count - 1):
            coefficient = coefficients[j, k]
            if coefficient != 0:
                first, second = min(k, classes[j]), max(k + 1, classes[j])
                pair = first * (2 * class_count - first - 1) // 2 + second - first - 1
                for i in range(K.shape[1]):
                    scores[pair, i] += coefficient * K[j, i]
