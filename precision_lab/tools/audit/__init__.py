"""Finds the op in someone's code that loses precision which matters."""
