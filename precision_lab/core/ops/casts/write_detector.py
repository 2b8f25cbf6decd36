"""Notices that a tensor which a result still refers to has been written to."""

from typing import Any

import torch

from ...common.torch_private import version_of


class WriteDetector:
    """A tensor, and whether it has been written to since this was made.

    It reads torch's version counter, which inference tensors lack and writes through `.data` skip.
    """

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._version = None if tensor.is_inference() else version_of(tensor)

    @property
    def changed(self) -> bool:
        return self._version is not None and self._version != version_of(self.tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteDetector, (self.tensor,)  # a copy has a counter of its own
