"""A widget and figures for a function and numbers of your own."""
