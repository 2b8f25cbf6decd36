"""Applies a recipe to the products that tracing finds."""
