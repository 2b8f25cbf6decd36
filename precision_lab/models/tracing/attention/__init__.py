"""Finding attention in a model, and running it under a recipe."""
