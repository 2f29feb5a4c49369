"""Shadow prices and sensitivity: one-sided slopes of the optimal value, and their ranges."""
