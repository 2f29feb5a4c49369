"""Compute the minimum enclosing ball of 100,000 balls that lie far from the origin."""

import numpy as np

from cvxcases import certify, enclosing_ball

rng = np.random.default_rng(0)
problem = enclosing_ball(1e6 + rng.standard_normal((100_000, 3)), radii=rng.random(100_000))
problem.solve()

print(certify(problem))
print(f"radius {problem.result.radius:.6f}, supported by balls {problem.result.support}")
