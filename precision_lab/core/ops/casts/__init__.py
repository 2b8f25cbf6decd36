"""Rounding one tensor, with or without scales."""
