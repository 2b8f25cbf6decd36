"""The view of `watch`."""
