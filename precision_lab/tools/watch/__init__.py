"""Measuring what recipes would do to a training run, without changing it."""
