"""Trusted: whether a kernel matrix is semidefinite, which is what makes the SVM convex and its upper bound valid.

The test is a Cholesky factorization of the whole matrix, to the precision of float32. A matrix that fails is tested
again on the subspace `sum(s) = 0`, since the dual has no other feasible points.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf

from cvxcases._utils.limits import has_available_memory
from cvxcases._utils.linalg import Array, compute_inf_norm, split_into_slices
from cvxcases.cases.kernel.matrix import AnchoredMatrix, KernelMatrix, UserKernelMatrix

MAX_CHECKED_ROW_COUNT = 10_000  # the test takes 8 bytes for each entry, and the cube of the row count in time
SAMPLED_ROW_COUNT = 3000  # of a larger matrix. A sample can show that it is indefinite, but not that it is semidefinite
STRIP_ROW_COUNT = 500  # rows that are computed or compared at once
FLOAT32_ERROR = 3e-7  # in an entry, relative to the largest, of a kernel that was computed in float32
MAX_ASYMMETRY = 1e-6  # likewise


def check_stored_kernel(K: Array, name: str, *, is_rounded: bool = False, assume_psd: bool = False) -> KernelMatrix:
    """Return a semidefinite matrix with the same SVM as `K`, or raise `ValueError`.

    With `is_rounded`, each entry is known only to within 1.
    """
    if not np.array_equal(K, K.T):
        _require_symmetric(K, name)
        K = (K + K.T) / 2
    matrix = UserKernelMatrix(lambda rows, columns: K[rows[:, None], columns], len(K))
    if assume_psd and len(K) > MAX_CHECKED_ROW_COUNT:
        return check_computed_kernel(matrix, name, assume_psd=True)
    return _select_semidefinite_matrix(matrix, K.copy, np.arange(len(K)), name, is_rounded)


def check_computed_kernel(matrix: KernelMatrix, name: str, *, assume_psd: bool) -> KernelMatrix:
    """Return a matrix with the same SVM, or raise `ValueError` if it is indefinite.

    If it is too large to test in full, its `unverified_assumption` says so, unless the user states `assume_psd`.
    """
    row_count = len(matrix.relative_errors)
    is_checked = row_count <= MAX_CHECKED_ROW_COUNT and has_available_memory(8 * row_count**2)
    rows = np.arange(row_count) if is_checked else np.random.default_rng(0).permutation(row_count)[:SAMPLED_ROW_COUNT]

    def compute_block() -> Array:
        K = np.empty((len(rows), len(rows)))
        for strip in split_into_slices(len(rows), STRIP_ROW_COUNT):
            K[:, strip] = matrix.build_panel(rows[strip])(rows)
        _require_symmetric(K, name)
        return K

    selected = _select_semidefinite_matrix(matrix, compute_block, rows, name, is_rounded=False)
    if not (is_checked or assume_psd):
        selected.unverified_assumption = (
            f"the upper bound needs a semidefinite kernel, and one on {row_count:,} samples is too large to check. "
            "If you know that it is semidefinite, pass assume_psd=True."
        )
    return selected


def _select_semidefinite_matrix(
    matrix: KernelMatrix, compute_block: Callable[[], Array], rows: Array, name: str, is_rounded: bool
) -> KernelMatrix:
    """`compute_block` returns a new array of `matrix` on those `rows`, which each test overwrites."""
    K = compute_block()
    entry_error = FLOAT32_ERROR * (compute_inf_norm(K) or 1.0)
    if _is_semidefinite(K, entry_error):
        return matrix
    if isinstance(matrix, UserKernelMatrix):
        for rounding_error in (0.0, 1.0) if is_rounded else (0.0,):
            del K
            K = compute_block()
            means = K.mean(axis=0)
            K -= means  # with the next line, this projects `K` on `sum(s) = 0`
            K -= (means - means.mean())[:, None]
            anchor = rows[K.diagonal().argmin()]  # the most central sample keeps the entries small
            if _is_semidefinite(K, entry_error + rounding_error):
                return AnchoredMatrix(matrix.get_entries, len(matrix.relative_errors), anchor, rounding_error)
    raise ValueError(f"{name} is indefinite (not positive semidefinite), so the problem is not convex.")


def _is_semidefinite(K: Array, entry_error: float) -> bool:
    """Test to within independent errors in the entries, which move an eigenvalue by about `sqrt(n) entry_error`."""
    np.einsum("ii->i", K)[:] += entry_error * np.sqrt(len(K))
    return not dpotrf(K.T, clean=False, overwrite_a=True)[1]


def _require_symmetric(K: Array, name: str) -> None:
    tolerance = MAX_ASYMMETRY * compute_inf_norm(K)
    for strip in split_into_slices(len(K), STRIP_ROW_COUNT):
        asymmetry = np.abs(K[strip] - K[:, strip].T)
        if asymmetry.max() > tolerance:
            row, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
            i = strip.start + row
            raise ValueError(f"{name} is not symmetric: entry [{i}, {j}] is {K[i, j]:g} but [{j}, {i}] is {K[j, i]:g}.")
