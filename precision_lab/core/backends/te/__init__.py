"""Transformer Engine's own kernels. Written against its release 2.21."""
