"""The GPU driver: Triton loops around the arithmetic."""
