"""Diagnosis of an infeasible problem: its conflicts, and its least relaxation."""
