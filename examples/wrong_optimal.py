"""OSQP reports "optimal" at a suboptimal point. `certify` measures the error, and `solve` finds the optimum."""

import cvxpy as cp

from cvxcases import certify, solve

x = cp.Variable(2, name="x")
constraints = [(x >= 0).set_label("long only"), (cp.sum(x) == 5e4).set_label("budget")]
problem = cp.Problem(cp.Minimize(cp.sum_squares(x / 2e5 + [-0.5, 0.5])), constraints)

problem.solve(solver="OSQP")
print(f"OSQP reports {problem.status} with value {problem.value:.4f}. The optimal value is 0.3125.")
print(certify(problem), end="\n\n")
print(solve(problem))
