"""Which loops run a job: Triton for CUDA, and otherwise Numba. Each is imported when first needed."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .mps import ThroughCPU


@cache
def load(name: str) -> Any:
    """Returns a driver's module, given a name such as "cpu.cast"."""
    if name.startswith("gpu") and not find_spec("triton"):
        raise ImportError(
            "CUDA tensors need Triton, which torch includes only on Linux. Install it, or use x.cpu()."
        )
    return import_module(f"{__package__}.{name}")


def driver_for(x: torch.Tensor, job: str) -> Any:
    """Returns the driver that runs this job, such as "cast", on x's device."""
    driver = load(("gpu." if x.is_cuda else "cpu.") + job)
    return ThroughCPU(driver) if x.is_mps else driver


def driver_name(device: torch.device) -> str:
    return "Triton" if device.type == "cuda" else "Numba"
