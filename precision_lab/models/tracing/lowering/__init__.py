"""Each torch function that multiplies matrices, as x·Wᵀ for each of its sites."""
