"""Kernels work on raw memory, where an audit cannot see. They are announced to it instead."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ..formats import Format

Result = TypeVar("Result")


def traced(name: str, kernel: Callable[[torch.Tensor], Result], x: torch.Tensor, format: Format) -> Result:
    """`kernel(x)`, whose first tensor is x rounded to the format."""
    if torch._C._len_torch_dispatch_stack() and (
        run := getattr(_get_current_dispatch_mode(), "run_kernel", None)
    ):
        return run(name, kernel, x, format)
    return kernel(x)
