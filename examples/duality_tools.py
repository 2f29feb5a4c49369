"""Apply the duality tools to a production model.

It shows Slater's condition, shadow prices, the multipliers of variable bounds, the automatic dual, and a certificate
of infeasibility.
"""

import cvxpy as cp

from cvxcases import certify, dualize, duals, shadow_prices, slater

production = cp.Variable(3, nonneg=True, name="production")
hours_limit = ([1, 2, 4] @ production <= 10).set_label("hours")
wear_limit = (cp.norm(production) <= 5).set_label("wear")
problem = cp.Problem(cp.Maximize([3, 4, 1] @ production), [hours_limit, wear_limit])

print(f"Slater's condition holds with margin {slater(problem).margin:.3f}")
problem.solve()
print(f"profit {problem.value:.4f}; shadow price of an hour {shadow_prices(problem)['hours']:.4f}")
print("reduced costs (multipliers of production >= 0):", duals(problem)[production].round(4))

dual = dualize(problem)
print(f"the dual has the variables {list(dual.var_dict)} and the optimal value {dual.solve():.4f}")
dual.recover()
print(certify(problem), end="\n\n")

minimum_order = (production[2] >= 3).set_label("order")
infeasible_problem = cp.Problem(problem.objective, [hours_limit, wear_limit, minimum_order])
infeasible_problem.solve()
print(certify(infeasible_problem))
