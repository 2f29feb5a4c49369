"""The conic program, its cones, rounding error bounds, and solver iterates. Verified bounds depend on this package."""
