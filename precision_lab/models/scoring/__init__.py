"""Turns a product's error into its effect on the model."""
