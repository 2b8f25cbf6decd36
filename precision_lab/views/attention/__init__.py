"""How attention's error grows with its context."""
