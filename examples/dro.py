"""Compute the distributionally robust cross-entropy of a batch of logits, with one temperature for each row."""

import numpy as np

from cvxcases import certify, dro_cross_entropy

logits = np.array([[2.0, 0.5, -1.0, 0.0], [0.1, 0.2, 0.0, -np.inf], [-3.0, 4.0, 0.0, 1.0]])
problem = dro_cross_entropy(logits, rho=0.3, labels=[0, 2, 0], margin=1.0)
problem.solve()

print(certify(problem))
print("losses      ", problem.result.loss.round(4))
print("temperatures", problem.result.temperature.round(4))
