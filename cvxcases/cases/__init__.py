"""The built-in problems. Each has a primal and a dual formulation, a result class, and verified bounds."""
