"""One folder for each public call."""
