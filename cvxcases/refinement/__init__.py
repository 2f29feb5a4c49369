"""From a solver's iterate to points that can be verified."""
