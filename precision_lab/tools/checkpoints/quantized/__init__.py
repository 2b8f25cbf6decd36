"""Quantised weights, put together again from their stored codes and scales."""
