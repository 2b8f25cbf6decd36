"""From a recipe or a plan to training code, and from a library's own settings to a recipe."""
