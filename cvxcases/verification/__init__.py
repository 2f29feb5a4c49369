"""The only code that builds a `Certificate`. It verifies proposed points, derives all scales, and imports no solver."""
