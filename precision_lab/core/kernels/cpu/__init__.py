"""The CPU driver: Numba loops around the arithmetic."""
