"""Trusted: from CVXPY's expressions to a `ConicProgram`, and back. Start with `canonicalizer.py`."""
