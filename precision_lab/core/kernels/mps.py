"""Apple's MPS has no driver here, and no float64 or float8. What it cannot compute goes by way of the CPU."""

from types import ModuleType
from typing import Any

import torch

from .layout import BlockScales, Operand

# For each kernel of a driver, the positions of the arguments that it writes to.
OUTPUTS = {"cast": [1], "quantize": [1, 2, 3], "narrow": [2], "product": [2], "measure": []}


def in_float64(x: torch.Tensor) -> torch.Tensor:
    """Returns x in float64, on the CPU if its own device has no float64."""
    return x.to(float64_device(x)).double()


def float64_device(x: torch.Tensor) -> torch.device:
    return torch.device("cpu") if x.is_mps else x.device


class ThroughCPU:
    """A CPU driver for MPS tensors. Each kernel runs on copies, and its outputs are copied back."""

    def __init__(self, driver: ModuleType) -> None:
        self._driver = driver

    def __getattr__(self, kernel: str) -> Any:
        def run(*arguments: Any) -> Any:
            copies = [_on_cpu(argument) for argument in arguments]
            result = getattr(self._driver, kernel)(*copies)
            for position in OUTPUTS[kernel]:
                _written(arguments[position]).copy_(_written(copies[position]))
            return None if result is None else torch.tensor(result)  # totals, which are float64

        return run


def _written(argument: torch.Tensor | BlockScales) -> torch.Tensor:
    return argument.decodes if isinstance(argument, BlockScales) else argument


def _on_cpu(argument: Any) -> Any:
    """Returns a kernel's argument with its tensors on the CPU. A dense tensor keeps its strides."""
    if isinstance(argument, Operand | BlockScales):
        return type(argument)(*map(_on_cpu, argument))
    return argument.detach().cpu() if isinstance(argument, torch.Tensor) else argument
