"""The Python that an export carries, for every target but Megatron."""
