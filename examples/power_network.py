"""Compute the price of power at each bus of a three-bus network, and the sensitivity of the cost to a line limit."""

import cvxpy as cp
import numpy as np

from cvxcases import sensitivity, shadow_prices, solve

# Each bus has one plant. The lines 0-1, 1-2 and 0-2 have equal reactance, so a third of any transfer between two buses
# flows through the remaining bus.
cost = np.array([20, 35, 80])
capacity = np.array([200, 90, 200])
demand = np.array([0, 30, 150])
incidence = np.array([[1, -1, 0], [0, 1, -1], [1, 0, -1]])

power = cp.Variable(3, bounds=[0, capacity], name="power")
angle = cp.Variable(3, name="angle")
flow = incidence @ angle
constraints = [
    (power - incidence.T @ flow == demand).set_label("demand"),
    (cp.abs(flow) <= [100, 100, 80]).set_label("line"),
]
problem = cp.Problem(cp.Minimize(cost @ power), constraints)

print(solve(problem), end="\n\n")
print("dispatch:", power.value.round(9))
print("marginal cost per MW at each bus:", shadow_prices(problem)["demand"].round(9))

report = sensitivity(problem)
print(report, end="\n\n")
line = report["line"]
print(f"Raising the limit of line 0-2 saves {abs(line.up[2]):g} per MW, for up to {line.increase[2]:g} MW.")
print(f"Lowering it costs {abs(line.down[2]):g} per MW, for up to {line.decrease[2]:g} MW.")
