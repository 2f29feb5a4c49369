"""Solvers for a `ConicProgram`: our interior-point method, preconditioning, and an adapter for each library."""
