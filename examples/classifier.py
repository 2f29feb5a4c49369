"""Train a classifier with four-bit weights, and compare its linear programming bound with the exact worst-case loss."""

import numpy as np

from cvxcases import certify, robust_classifier, robust_classifier_exact

rng = np.random.default_rng(0)
X = rng.standard_normal((200, 6))
y = np.sign(X @ [2, -1, 1, 0.5, 0, 0] + rng.standard_normal(200))

bound_problem = robust_classifier(X, y, epsilon=0.125, bits=4)
bound_problem.solve()
print(certify(bound_problem))

quantized = bound_problem.result.quantize()
hinge_loss = np.maximum(0, 1 - y * quantized.decision_function(X)).mean()
print(
    f"w = {quantized.step} * {quantized.integer_weights}: "
    f"hinge loss {hinge_loss:.4f} <= guarantee {quantized.guarantee:.4f}"
)

exact_problem = robust_classifier_exact(X, y, epsilon=0.125, bits=4)
exact_problem.solve()
nominal_value = robust_classifier(X, y, epsilon=0).solve()
print(f"nominal {nominal_value:.4f} <= exact {exact_problem.value:.4f} <= bound {bound_problem.value:.4f}")
