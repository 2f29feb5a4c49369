"""Solve a general SOCP and its dual: minimize the second coordinate over the intersection of two disks."""

import numpy as np

from cvxcases import certify, duality_gap, socp, socp_dual

c = [0.0, 1.0]
disks = [(np.eye(2), [-3.0, 0.0], np.zeros(2), 5.0), (np.eye(2), [3.0, 0.0], np.zeros(2), 5.0)]
primal, dual = socp(c, disks), socp_dual(c, disks)
primal.solve()
dual.solve()

print(certify(primal))
print(f"x from the dual: {dual.result.x.round(6)}; duality gap {duality_gap(primal, dual).absolute:.0e}")
