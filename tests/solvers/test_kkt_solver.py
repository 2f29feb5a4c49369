"""`KktSolver`, compared with a dense solve of the same system."""

import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx

from cvxcases._utils.linalg import Triplets
from cvxcases.solvers.kkt_solver import KktSolver


@pytest.mark.parametrize(
    ("row_count", "column_count", "density", "has_border"),
    [(20, 10, 1.0, True), (400, 30, 1.0, True), (30, 400, 1.0, True), (150, 140, 1.0, True), (500, 600, 0.005, False)],
)
def test_bordered_system_agrees_with_a_dense_solve(row_count, column_count, density, has_border):
    rng = np.random.default_rng(0)
    A = sp.random_array((row_count, column_count), density=density, rng=rng, format="csr")
    P = sp.diags_array(rng.random(column_count), format="csr")
    kkt_solver = KktSolver(Triplets.from_matrix(P), Triplets.from_matrix(A))
    assert bool(kkt_solver.border.size) == has_border
    for _ in range(2):
        primal_regularization = rng.random(column_count) + 0.1
        dual_regularization = rng.random(row_count) + 0.1
        rhs = rng.standard_normal(row_count + column_count)
        kkt_solver.factor(primal_regularization, dual_regularization)
        blocks = [[P + sp.diags_array(primal_regularization), A.T], [A, sp.diags_array(-dual_regularization)]]
        expected = np.linalg.solve(sp.block_array(blocks).toarray(), rhs)
        assert kkt_solver.solve(rhs) == approx(expected, abs=1e-9)
