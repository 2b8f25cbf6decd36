"""`compare`: how far each recipe moves a model, and which layers cause that."""
