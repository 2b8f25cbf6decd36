"""`torch.mm`, for operands of 16 bits or more."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.errors import Unsupported
from ...formats import BF16, FP16, FP32, TF32
from ...ops.products.contraction import Contraction
from ...ops.products.fp32 import matmul_flags
from ..device import require_capability, split_accumulator
from .packing import stored_elements

FULL_SUMS = {"allow_bf16_reduced_precision_reduction": False}
Kernel = tuple[str, Callable[[], torch.Tensor]]  # a description, and a function that gives a @ b without c


def _matmul(a: torch.Tensor, b: torch.Tensor, out: torch.dtype) -> torch.Tensor:
    """Returns a @ b in the dtype `out`. Only `mm` and `bmm` take an output dtype, and `matmul` does not."""
    if out == a.dtype:
        return a @ b
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=out).view(*a.shape[:-1], b.shape[-1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (a, b))
    return torch.bmm(a, b, out_dtype=out).unflatten(0, batch)


def matmul_under(flags: dict[str, Any], out: torch.dtype, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    with matmul_flags(a.device, **flags):
        return _matmul(a, b, out)


def plain_flags(contraction: Contraction, out: torch.dtype) -> tuple[str, dict[str, Any], torch.dtype]:
    """Returns the description, torch's flags and the result's dtype for two operands of one format.

    That dtype is `out` if it is the operands' own, and otherwise the accumulator's. Raises `Unsupported` if
    torch has no such kernel.
    """
    format, other = (scheme.format for scheme in contraction.schemes)
    if format != other or format not in (FP32, TF32, BF16, FP16):
        raise Unsupported(f"torch has no kernel for {format} × {other}")
    require_capability(contraction.device, (8, 0) if format in (BF16, TF32) else (5, 3), format.name)
    flags: dict[str, Any]
    if format in (FP32, TF32):
        flags = {"fp32_precision": "tf32" if format == TF32 else "ieee"}
    else:  # by default cuBLAS may add partial sums in the narrow type
        flags = {f"allow_{'bf16' if format == BF16 else 'fp16'}_reduced_precision_reduction": False}
        flags["allow_fp16_accumulation"] = contraction.accumulate == FP16
    split_accumulator(contraction, (False,))  # refuses a `gpu` or `promote_every` that does not fit
    if out != format.dtype:
        out = torch.float16 if contraction.accumulate == FP16 else torch.float32
    return f"torch.mm on {format} with {', '.join(f'{k}={v}' for k, v in flags.items())}", flags, out


def plain_kernel(contraction: Contraction, out: torch.dtype) -> Kernel:
    """Returns the kernel that `plain_flags` describes."""
    description, flags, out = plain_flags(contraction, out)
    dtype = contraction.left.scheme.format.dtype or torch.float32
    a, b = (stored_elements(factor).to(dtype) for factor in contraction.factors)
    return description, partial(matmul_under, flags, out, a, b.mT)
