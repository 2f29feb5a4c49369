"""Plot the temperature and the worst-case distribution against the radius `rho`."""

import numpy as np
from figure_setup import create_figure

from cvxcases import dro_cross_entropy

scores = np.array([0.0, 1.0, 2.0, 2.5])
rho = np.linspace(0.01, 1.6, 300)
problem = dro_cross_entropy(np.tile(scores, (len(rho), 1)), rho)
problem.solve()

with create_figure(2, (9, 3.6)) as (left, right):
    left.plot(rho, problem.result.temperature)
    left.set(xlabel="rho", ylabel="temperature beta", title="The temperature reaches 0 at rho = log K")
    right.plot(rho, problem.result.p, label=[f"score {score:g}" for score in scores])
    right.set(xlabel="rho", ylabel="worst-case p", title="p concentrates on the maximum score")
    right.legend()
    for ax in (left, right):
        ax.axvline(np.log(len(scores)), color="0.6", linestyle=":")
