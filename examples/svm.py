"""Train a soft-margin SVM on real, unscaled data: the Wisconsin breast cancer data set from scikit-learn."""

from sklearn.datasets import load_breast_cancer

from cvxcases import certify, duality_gap, svm_dual, svm_primal

data = load_breast_cancer()
X, y = data.data, data.target_names[data.target]

primal, dual = svm_primal(X[:450], y[:450], C=1.0), svm_dual(X[:450], y[:450], C=1.0)
primal.solve()
dual.solve()

print(certify(dual))
print(f"{dual.solver_stats.solver_name} took {dual.solver_stats.solve_time * 1e3:.0f} ms")
print(f"relative duality gap {duality_gap(primal, dual).relative:.0e}")
accuracy = (dual.result.predict(X[450:]) == y[450:]).mean()
print(f"{len(dual.result.support)} support vectors, held-out accuracy {accuracy:.3f}")
