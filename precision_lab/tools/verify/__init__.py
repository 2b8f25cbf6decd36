"""The checks of `precision-lab verify`."""
