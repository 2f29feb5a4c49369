"""Plot the optimal cost of a three-bus network against a line limit, with the one-sided slopes from `sensitivity`."""

import cvxpy as cp
import numpy as np
from figure_setup import create_figure

from cvxcases import sensitivity, solve

KINK_LIMIT = 80.0  # the optimal cost is not differentiable at this line limit

incidence = np.array([[1, -1, 0], [0, 1, -1], [1, 0, -1]])
line_limit = cp.Parameter(value=KINK_LIMIT)
power = cp.Variable(3, bounds=[0, np.array([200, 90, 200])])
angle = cp.Variable(3)
flow = incidence @ angle
constraints = [power - incidence.T @ flow == [0, 30, 150], cp.abs(flow) <= cp.hstack([100, 100, line_limit])]
problem = cp.Problem(cp.Minimize([20, 35, 80] @ power), constraints)
solve(problem)
kink_cost = problem.value
limit_sensitivity = sensitivity(problem)[line_limit]

limit_values = np.arange(10, 131, 5.0)
costs = []
for limit_value in limit_values:
    line_limit.value = limit_value
    solve(problem)
    costs.append(problem.value)

# The slope on each side of the kink, and the signed change in the limit over which it is valid.
segments = {
    "down": (limit_sensitivity.down, -limit_sensitivity.decrease),
    "up": (limit_sensitivity.up, limit_sensitivity.increase),
}
with create_figure() as ax:
    for direction, (slope, change) in segments.items():
        label = f"{direction}: {slope:g} per MW, for {abs(change):g} MW"
        ax.plot([KINK_LIMIT, KINK_LIMIT + change], [kink_cost, kink_cost + slope * change], linewidth=4, label=label)
    ax.plot(limit_values, costs, ".:", color="black", linewidth=0.8, label="solved again at each limit")
    ax.axvline(KINK_LIMIT, color="gray", linewidth=0.5)
    ax.set(xlabel="limit on line 0-2 (MW)", ylabel="optimal cost", title="At a kink, a limit has two prices")
    ax.legend()
