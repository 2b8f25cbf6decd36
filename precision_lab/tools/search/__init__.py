"""Searching for a recipe for each layer."""
