"""The symbolic Lagrangian and Lagrange dual: CVXPY expressions that can be printed and solved."""
