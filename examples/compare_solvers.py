"""Compare the installed solvers on the semidefinite relaxation of a max-cut problem."""

import cvxpy as cp
import numpy as np

from cvxcases import compare

adjacency = np.triu(np.random.default_rng(0).random((30, 30)) < 0.3, 1)
X = cp.Variable((30, 30), PSD=True)
cut_weight = cp.sum(cp.multiply(adjacency, 1 - X)) / 2
problem = cp.Problem(cp.Maximize(cut_weight), [cp.diag(X) == 1])
print(compare(problem))
