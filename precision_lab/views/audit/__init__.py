"""The error after each op of an audited call."""
