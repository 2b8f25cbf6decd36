"""Tensors from files, read one at a time and without running anything in them."""
