"""Where a matrix product's error comes from."""
