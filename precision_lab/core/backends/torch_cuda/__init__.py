"""torch's own matrix kernels on a CUDA device."""
