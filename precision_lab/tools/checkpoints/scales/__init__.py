"""Finds FP8 scaling state that does not suit the weights saved with it."""
