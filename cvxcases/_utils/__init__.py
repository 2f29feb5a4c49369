"""General utilities that depend on no problem class."""
