"""The built-in transformer, and training it under recipes."""
