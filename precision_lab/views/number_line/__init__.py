"""One number in one format."""
