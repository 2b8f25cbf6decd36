"""Attention as flash attention computes it, with a cast for each tensor."""
