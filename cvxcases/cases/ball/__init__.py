"""The minimum enclosing ball of a set of balls."""
