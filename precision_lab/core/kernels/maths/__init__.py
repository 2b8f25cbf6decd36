"""The arithmetic, written once over a dozen primitives."""
