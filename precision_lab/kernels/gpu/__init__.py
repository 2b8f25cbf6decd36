"""The GPU driver: Triton loops around the arithmetic."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..bind import bind
from . import primitives
from .primitives import Lanes, from_bits

TILE = 1 << 12  # elements per program

arithmetic = bind(primitives, triton.jit, tl.constexpr)


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Runs on the first argument's device. A fused multiply-add would round differently from the CPU."""
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)


def raw(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


@triton.jit
def read(pointers: Lanes, inside: Lanes) -> Lanes:
    x = tl.load(pointers, mask=inside, other=0)
    if x.dtype == tl.int16:
        x = from_bits(x.to(tl.int32) << 16)
    return x
