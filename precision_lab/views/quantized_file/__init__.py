"""A quantised file against its original."""
