"""Finds a model's matrix products as they run."""
