"""Find the conflicting constraints of an infeasible portfolio, and the minimum relaxation that makes it feasible."""

import cvxpy as cp
import numpy as np

from cvxcases import conflicts, relaxation, solve

ASSET_COUNT = 200
WEALTH = 2e8

rng = np.random.default_rng(0)
mean_returns = rng.normal(0.05, 0.03, ASSET_COUNT)
factor_exposures = rng.normal(0, 0.1, (5, ASSET_COUNT))
is_energy = np.arange(ASSET_COUNT) >= 197
min_holdings = np.zeros(ASSET_COUNT)
min_holdings[17] = 0.07 * WEALTH  # a deliberate data error: it exceeds this asset's entry in max_holdings


def build_portfolio(max_holdings: np.ndarray, min_energy_holding: float) -> cp.Problem:
    dollars = cp.Variable(ASSET_COUNT, name="dollars")
    constraints = [
        (cp.sum(dollars) == WEALTH).set_label("budget"),
        (dollars >= min_holdings).set_label("floor"),
        (dollars <= max_holdings).set_label("cap"),
        (is_energy @ dollars >= min_energy_holding).set_label("energy"),
        (cp.norm(factor_exposures @ dollars) <= 0.05 * WEALTH).set_label("risk"),
    ]
    return cp.Problem(cp.Maximize(mean_returns @ dollars), constraints)


max_holdings = np.full(ASSET_COUNT, 0.05 * WEALTH)
min_energy_holding = 0.2 * WEALTH
problem = build_portfolio(max_holdings, min_energy_holding)
print(solve(problem), end="\n\n")
print(conflicts(problem), end="\n\n")

relaxation_amounts = relaxation(problem, soft=["cap", "energy"])
print(relaxation_amounts, end="\n\n")
relaxed_problem = build_portfolio(
    max_holdings + relaxation_amounts["cap"], min_energy_holding - relaxation_amounts["energy"]
)
print(solve(relaxed_problem))
