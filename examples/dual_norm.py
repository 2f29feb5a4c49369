"""Solve `min |Ax - y|_1 + mu |x|_2` for several values of `mu` through the reduced dual. `A` is factored once."""

import cvxpy as cp
import numpy as np

from cvxcases import certify, dual_norm_socp_dual

rng = np.random.default_rng(0)
A, y = rng.standard_normal((100, 50_000)), rng.standard_normal(100)
mu = cp.Parameter(pos=True)
problem = dual_norm_socp_dual(A, y, mu)

for mu_value in (1.0, 1500.0, 2000.0):
    mu.value = mu_value
    problem.solve()
    zero_residual_count = np.sum(np.abs(A @ problem.result.x - y) < 1e-6)
    print(f"mu = {mu.value:6g}: value {problem.value:.6f}, {zero_residual_count} of 100 residuals are zero")
print(certify(problem))
