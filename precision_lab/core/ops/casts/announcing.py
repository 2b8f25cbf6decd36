"""Announces kernels to an audit, which cannot see them because they work on raw memory."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ...common import torch_private
from ...formats import Format

Returned = TypeVar("Returned")


def is_traced() -> bool:
    """Returns whether an audit, or another dispatch mode, expects to see each op."""
    return torch_private.dispatch_mode() is not None


def announced(
    name: str, kernel: Callable[[torch.Tensor], Returned], x: torch.Tensor, format: Format, rounding: str
) -> Returned:
    """Returns `kernel(x)`, and tells a running audit that its first tensor is x rounded to the format."""
    if run := getattr(torch_private.dispatch_mode(), "run_kernel", None):
        return run(name, kernel, x, format, rounding)
    return kernel(x)
