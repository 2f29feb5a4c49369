"""The dual-norm problem, `min |Ax - y|_1 + mu |x|_2`."""
