"""Plot weak duality: the dual function `g` bounds a minimum from below and a maximum from above."""

import numpy as np
from figure_setup import create_figure

from cvxcases import dro_cross_entropy, duals, lagrangian, svm_primal

svm = svm_primal([[1, 1], [3, 2], [-1, -1], [-2, -1]], [1, 1, -1, -1], C=1.0)
svm.solve()
dro = dro_cross_entropy([0, 1, 2], rho=0.2)
dro.solve()

with create_figure(2, (9, 3.6)) as (left, right):
    g = lagrangian(svm).dual_function
    optimal_alpha = duals(svm)["margin"]
    scales = np.linspace(0, 2.2, 23)
    dual_values = [g({"margin": scale * optimal_alpha, "slack": 1 - scale * optimal_alpha}) for scale in scales]
    left.plot(scales, dual_values, label="g")
    left.axhline(svm.value, color="black", linestyle="--", label="optimum")
    left.set(xlabel="multiple of the optimal alpha", title="SVM: every g is a lower bound")
    left.legend()

    g = lagrangian(dro).dual_function
    betas = np.linspace(0.5, 3, 41)
    for alpha in (-0.5, duals(dro)["total"], 0.6):
        dual_values = [g({"total": alpha, "divergence": beta}) for beta in betas]
        right.plot(betas, dual_values, label=f"alpha = {alpha:.2f}")
    right.axhline(dro.value, color="black", linestyle="--", label="optimum")
    right.set(xlabel="beta (the temperature)", title="DRO, a maximum: every g is an upper bound", ylim=(1.3, 2.2))
    right.legend(loc="lower center", ncols=2)
