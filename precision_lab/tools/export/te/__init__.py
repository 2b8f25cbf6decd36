"""The export to Transformer Engine 2.21."""
