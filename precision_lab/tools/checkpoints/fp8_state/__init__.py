"""The delayed-scaling state that Transformer Engine saves, and the weights that it is for."""
