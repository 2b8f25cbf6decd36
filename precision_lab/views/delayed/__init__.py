"""Delayed scaling over steps."""
