"""Plot the SVM's margin and support vectors, with a linear and an RBF kernel."""

import numpy as np
from figure_setup import create_figure

from cvxcases import certify, svm_dual

rng = np.random.default_rng(3)
X = rng.uniform(-2, 2, (120, 2))
y = X[:, 1] - np.sin(1.8 * X[:, 0]) + 0.25 * rng.standard_normal(120) > 0
coordinates = np.linspace(-2.2, 2.2, 150)
grid = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)

with create_figure(2, (9, 4.4)) as axes:
    for ax, kernel in zip(axes, ("linear", "rbf"), strict=True):
        problem = svm_dual(X, y, C=10, kernel=kernel)
        problem.solve()
        scores = problem.result.decision_function(grid.reshape(-1, 2)).reshape(150, 150)
        ax.contourf(grid[..., 0], grid[..., 1], scores, [-1, 1], colors="0.93")
        ax.contour(
            grid[..., 0], grid[..., 1], scores, [-1, 0, 1], colors="0.3", linestyles=["--", "-", "--"], linewidths=1
        )
        ax.scatter(*X[y].T, s=16)
        ax.scatter(*X[~y].T, s=16, marker="s")
        ax.scatter(*X[problem.result.support].T, s=90, facecolors="none", edgecolors="k", label="support vectors")
        ax.set(title=f"{kernel} kernel, certified gap {certify(problem).gap:.0e}", xticks=[], yticks=[])
    axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
