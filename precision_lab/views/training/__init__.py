"""The view of `train`."""
