"""Weighted Gram matrices, and the rotation of collinear features."""

import numpy as np
import pytest
import scipy.sparse as sp

from cvxcases._utils.linalg import build_weighted_gram
from cvxcases.cases.conditioning import rotate_features


def test_weighted_gram_of_sparse_matrix_matches_dense_product():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((30, 8)) * (rng.random((30, 8)) < 0.2)
    weights = rng.random(30)
    assert build_weighted_gram(sp.csr_array(matrix))(weights) == pytest.approx(matrix.T * weights @ matrix)


def test_rotation_orthogonalizes_timestamp_and_constant_columns():
    X = np.c_[1.7e9 + np.arange(9), np.ones(9), np.ones(9)]
    Z, V = rotate_features(X)
    assert pytest.approx(np.eye(2)) == V.T @ V
    assert np.linalg.cond(Z / np.linalg.norm(Z, axis=0)) < 1.01
