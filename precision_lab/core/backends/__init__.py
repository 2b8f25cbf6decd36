"""Real kernels, and the choice between them and the emulation."""
