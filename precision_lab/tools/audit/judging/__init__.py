"""Measures replays against the shadow, and decides which ops are at fault, and how."""
