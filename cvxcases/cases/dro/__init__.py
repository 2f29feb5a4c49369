"""The cross-entropy loss of distributionally robust optimization (DRO)."""
