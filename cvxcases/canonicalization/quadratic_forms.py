"""The matrix of a `quad_form`: whether it is semidefinite, the nearest matrix that is, and its factor."""

from contextlib import suppress
from typing import Any

import cvxpy as cp
import numpy as np
import qdldl
import scipy.sparse as sp
from scipy.linalg.lapack import dpstrf

from cvxcases._utils.linalg import EPS, SINGLE_EPS, Array, Matrix, convert_to_csr, to_dense
from cvxcases.canonicalization.problems import UnverifiableError
from cvxcases.core.semidefinite import is_semidefinite_to_rounding

MAX_CONDITION_NUMBER = 1e10  # an inverse has a relative error of its condition number times EPS, here about 1e-6
MIN_SPARSE_PIVOT = 1e-8  # with a unit diagonal. A smaller pivot may be a zero, so the factorization needs pivoting
NOT_CONVEX = (
    "problem is not convex: the matrix of a quad_form is not semidefinite, whatever psd_wrap or assume_PSD "
    "asserts. If rounding made it so, clip its negative eigenvalues or add a little to its diagonal."
)


class SlightlyIndefiniteError(UnverifiableError):
    """A matrix is indefinite by so little that the rounding of its data may be the cause."""


def get_convexity_sign(atom: Any) -> float:
    """Return 1 if the `quad_form` can be convex, -1 if it can be concave, and otherwise 0.

    The diagonal of a constant decides that. CVXPY would compute an eigenvalue, and the matrix is verified later anyway.
    """
    matrix = atom.args[1]
    if type(matrix) is cp.Constant:
        diagonal = np.real(matrix.value.diagonal())
        if diagonal.any() and ((diagonal >= 0).all() or (diagonal <= 0).all()):
            return float(np.sign(diagonal.sum()))
    if atom.is_atom_convex():
        return 1.0
    return -1.0 if atom.is_atom_concave() else 0.0


def require_semidefinite(P: sp.csr_array) -> None:
    if is_semidefinite_to_rounding(P):
        return
    if _is_semidefinite_after_shift(P, _bound_single_precision_error(P) * abs(P).max()):
        raise SlightlyIndefiniteError(NOT_CONVEX)
    raise _build_nonconvex_error(P)


def find_nearest_semidefinite(P: Matrix) -> tuple[Matrix, float]:
    """Return the nearest semidefinite matrix to the real matrix `P`, and its relative distance in the 2-norm.

    Both are for `P` scaled to a unit diagonal, so that units do not matter. If a diagonal entry is itself a rounding
    error, they are for the unscaled `P`, provided that CVXPY accepts it as semidefinite. A larger defect is an error.

    N. J. Higham, "Computing a nearest symmetric positive semidefinite matrix", Linear Algebra Appl. 103, 1988.
    """
    P = (P + P.T) / 2
    sparse_P = convert_to_csr(P)
    if is_semidefinite_to_rounding(sparse_P):
        return P, 0.0
    max_shift = _bound_single_precision_error(sparse_P)
    if _is_semidefinite_after_shift(sparse_P, max_shift * P.diagonal()):
        scales = P.diagonal()
    elif _is_accepted_by_cvxpy(sparse_P) and _is_semidefinite_after_shift(sparse_P, max_shift * abs(P).max()):
        scales = np.full(P.shape[0], abs(P).max())
    else:
        raise _build_nonconvex_error(sparse_P)
    if sp.issparse(P):
        # Clipping would fill it in. The smallest shift of the diagonal has the same distance in the 2-norm.
        shift = max_shift
        while shift > EPS and _is_semidefinite_after_shift(sparse_P, shift / 4 * scales):
            shift /= 2
        return P + sp.diags_array(shift * scales), shift
    roots = np.sqrt(scales)
    inverse_roots = 1 / np.where(roots > 0, roots, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(P * inverse_roots * inverse_roots[:, None])
    factor = roots[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))
    return factor @ factor.T, float(max(-eigenvalues[0] / eigenvalues[-1], EPS))


def factor_semidefinite(P: Matrix) -> Matrix:
    """Return `R` with `R'R = P` for a symmetric semidefinite `P`, to the rounding of each diagonal entry."""
    order = P.shape[0]
    indices = np.flatnonzero(P.diagonal())
    if not indices.size:
        return np.zeros((1, order))
    roots = np.sqrt(P.diagonal()[indices])
    if not sp.issparse(P):
        R = _factor_with_pivoting(P[np.ix_(indices, indices)] / roots / roots[:, None])
        factor = np.zeros((len(R), order))
        factor[:, indices] = R * roots
        return factor
    scale = sp.diags_array(1 / roots)
    scaled_P = sp.csc_array(scale @ sp.csr_array(P)[indices][:, indices] @ scale)
    unscale = sp.csr_array((roots, indices, np.arange(indices.size + 1)), shape=(indices.size, order))
    with suppress(RuntimeError):  # a zero pivot
        L, pivots, permutation = qdldl.Solver(scaled_P).factors()
        if pivots.min() > MIN_SPARSE_PIVOT:
            return sp.diags_array(np.sqrt(pivots)) @ (L + sp.eye_array(indices.size)).T @ unscale[permutation]
    return sp.csr_array(_factor_with_pivoting(scaled_P.toarray())) @ unscale


def reject_inexact_inverse(matrix: cp.Expression) -> None:
    """Raise `UnverifiableError` if the constant `matrix` resembles the computed inverse of an ill-conditioned matrix.

    `matrix_frac(x, array)` inverts the array at once, and leaves a `quad_form` like any other. So this is a heuristic:
    the matrix is ill-conditioned, its entries use all their digits, and it is larger than its own inverse.
    """
    if type(matrix) is not cp.Constant or sp.issparse(matrix.value):
        return
    magnitude = np.abs(matrix.value.diagonal()).max()
    if not magnitude**2 >= MAX_CONDITION_NUMBER:
        return
    P = to_dense(build_real_form(matrix.value)) if np.iscomplexobj(matrix.value) else matrix.value
    mantissas, roots = np.frexp(P)[0], np.sqrt(np.abs(P.diagonal()))
    if not roots.all() or np.array_equal(mantissas, mantissas.astype(np.float32)):
        return
    eigenvalues = np.abs(np.linalg.eigvalsh(P / roots / roots[:, None]))
    condition_number = eigenvalues.max() / max(eigenvalues.min(), EPS * eigenvalues.max())
    if MAX_CONDITION_NUMBER < condition_number < magnitude**2:
        raise UnverifiableError(
            "the matrix of a quad_form may be the inverse that matrix_frac takes of an ill-conditioned array, "
            "which has few correct digits. Write matrix_frac(x, cvxpy.Constant(P)), which takes no inverse. "
            "If you wrote the quad_form yourself, pass assume_PSD=True."
        )


def build_real_form(P: Matrix) -> Matrix:
    """Return `[[X, -Y], [Y, X]]` for `X + iY`: the same quadratic form, in the real and imaginary parts of a vector."""
    if sp.issparse(P):
        return sp.block_array([[P.real, -P.imag], [P.imag, P.real]], format="csr")
    return np.block([[P.real, -P.imag], [P.imag, P.real]])


def _factor_with_pivoting(P: Array) -> Array:
    R, pivots, rank, _ = dpstrf(P)
    return np.triu(R)[:rank, np.argsort(pivots)]


def _bound_single_precision_error(P: sp.csr_array) -> float:
    """Return how far an eigenvalue can move if each entry moves by `SINGLE_EPS`: that times the longest row."""
    return SINGLE_EPS * int(np.diff(P.indptr).max())


def _is_semidefinite_after_shift(P: sp.csr_array, shift: float | Array) -> bool:
    return is_semidefinite_to_rounding(sp.csr_array(P + sp.diags_array(shift * np.ones(P.shape[0]))))


def _is_accepted_by_cvxpy(P: sp.csr_array) -> bool:
    """Its tolerance is absolute. An objective's `P` is twice the user's matrix, and the test needs as much again."""
    return _is_semidefinite_after_shift(P, 4 * cp.settings.EIGVAL_TOL)


def _build_nonconvex_error(P: sp.csr_array) -> ValueError:
    return UnverifiableError(NOT_CONVEX) if _is_accepted_by_cvxpy(P) else ValueError(NOT_CONVEX)
