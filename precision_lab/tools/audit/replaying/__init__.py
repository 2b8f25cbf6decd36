"""Runs a tape again in float64, with rounding at chosen ops only."""
