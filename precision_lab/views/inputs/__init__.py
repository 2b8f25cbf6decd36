"""What casting a module's inputs does further on."""
