"""Turns faults into what the user reads: findings, fixes, suspects and the report."""
