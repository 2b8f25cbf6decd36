"""Runs a call once, and writes its aten ops and its results to a tape."""
