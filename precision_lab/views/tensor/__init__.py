"""What quantising does to one tensor."""
