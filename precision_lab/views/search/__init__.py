"""The view of `search`."""
