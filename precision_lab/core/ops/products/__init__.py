"""Multiplying two matrices, with a chosen precision at each stage."""
