"""The small library, complete in itself: formats, hardware, kernels, ops, backends and recipes."""
