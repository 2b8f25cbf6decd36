"""On a GPU, the tensor-core product's own kernel goes through the tiles of keys, in one launch."""

from .tensor_core import product

__all__ = ["product"]
