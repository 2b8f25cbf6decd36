"""`scaled_mm`, for FP8 and FP4 operands. The rules are those of torch's ScaledBlas.cpp."""

import math
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType

from ...common.errors import Unsupported
from ...formats import E4M3, E5M2
from ...ops.casts.scheme import Scheme
from ...ops.products.contraction import Contraction
from ...ops.products.tensor_core import row_scales
from ..device import cuda_version, require_capability, split_accumulator
from .packing import E2M1, Packed, pack

UNBLOCKED = (ScalingType.TensorWise, ScalingType.RowWise)
Kernel = tuple[str, Callable[[], torch.Tensor]]  # a description, and a function that gives a @ b without c


def _scaling_of(scheme: Scheme) -> ScalingType | None:
    """Returns torch's name for the scheme's blocks, or None if it has no kernel for them.

    Only a block's width counts, since a block that is taller than one row repeats its scale for each row.
    """
    format = scheme.format
    width = scheme.block[1] if scheme.block else -1
    if scheme.scale_format:  # torch takes only one number for the second level
        is_nvfp4 = (format, width, scheme.scale) == (E2M1, 16, "e4m3") and not scheme.row_scaled
        return ScalingType.BlockWise1x16 if is_nvfp4 else None
    if width == 32 and format in (E4M3, E2M1) and str(scheme.scale).startswith("e8m0"):
        return ScalingType.BlockWise1x32
    if width == 128 and format == E4M3:
        return ScalingType.BlockWise1x128
    if width == -1 and format in (E4M3, E5M2):
        return ScalingType.RowWise if scheme.block else ScalingType.TensorWise
    return None


def common_scaling(contraction: Contraction) -> ScalingType:
    """Returns how torch can scale both factors on this card, or raises `Unsupported`."""
    (left, right), device = contraction.schemes, contraction.device
    scaling, other = _scaling_of(left), _scaling_of(right)
    if scaling in UNBLOCKED and other in UNBLOCKED:
        require_capability(device, (8, 9), "FP8")
        if left.format == right.format == E5M2:
            raise Unsupported("torch has no E5M2 × E5M2 kernel")
        return scaling if scaling == other else ScalingType.RowWise
    if scaling is None or scaling != other or left.format != right.format:
        raise Unsupported(
            f"torch has no kernel for {left} × {right}. It has FP8 per tensor or per row, and fp8_block, "
            "mxfp8, mxfp4 or nvfp4 for both operands"
        )
    major, minor = torch.cuda.get_device_capability(device)
    if scaling == ScalingType.BlockWise1x128:
        if major != 9:
            raise Unsupported(f"torch's FP8 blocks of 128 need compute capability 9.0, not {major}.{minor}")
        if cuda_version() < (12, 9):
            raise Unsupported(f"torch's FP8 blocks of 128 need CUDA 12.9, not {torch.version.cuda}")
    else:
        require_capability(device, (10, 0), "torch's kernel for MX and NVFP4 scales")
        if scaling == ScalingType.BlockWise1x32 and left.format == E2M1 and major != 10:
            raise Unsupported(f"torch's MXFP4 kernel needs compute capability 10.x, not {major}.{minor}")
    return scaling


def accumulates_fast(contraction: Contraction, scaling: ScalingType) -> bool:
    return not split_accumulator(contraction, (True, False) if scaling in UNBLOCKED else (True,))


def has_row_wise_kernel(contraction: Contraction, out: torch.dtype) -> bool:
    """Returns whether a kernel on this card applies a scale for each row and gives this dtype.

    cuBLAS has one for Hopper. Elsewhere torch has its own, which gives no float32.
    """
    capability = torch.cuda.get_device_capability(contraction.device)
    if any(scheme.format != E4M3 for scheme in contraction.schemes):
        return False
    if capability == (9, 0) and cuda_version() >= (12, 9):
        return True
    return out != torch.float32 and capability in ((8, 9), (9, 0), (10, 0)) and sys.platform != "win32"


def _pairs(contraction: Contraction, scaling: ScalingType | None) -> list[tuple[Packed, Packed]]:
    """Returns the operands of each call of `scaled_mm`, which has no batched form."""
    left, right = contraction.factors
    if right.tensor.dim() == 2:
        is_square = scaling == ScalingType.BlockWise1x128 and right.scheme.block == (128, 128)
        return [(pack(left, scaling), pack(right, ScalingType.BlockWise128x128 if is_square else scaling))]
    batches = left.tensor.shape[:-2], right.tensor.shape[:-2]
    numbers = np.broadcast(*(np.arange(batch.numel()).reshape(batch) for batch in batches))
    lefts, rights = (
        [pack(factor, scaling, matrix) for matrix in range(batch.numel())]
        for factor, batch in zip(contraction.factors, batches, strict=True)
    )
    return [(lefts[i], rights[j]) for i, j in numbers]


def _scaled_mm(a: Packed, b: Packed, out: torch.dtype, fast: bool) -> torch.Tensor:
    scales_b = [b.scales[0].view(1, -1)] if b.scalings == [ScalingType.RowWise] else b.scales
    scales = a.scales, a.scalings, scales_b, b.scalings, a.swizzles, b.swizzles
    return functional.scaled_mm(a.elements, b.elements.T, *scales, output_dtype=out, use_fast_accum=fast)


def describe(scalings: list[ScalingType], fast: bool) -> str:
    return f"scaled_mm, {' × '.join(scaling.name for scaling in scalings)}, with use_fast_accum={fast}"


def scaled_kernel(contraction: Contraction, out: torch.dtype) -> Kernel:
    """Returns the kernel for two FP8 or FP4 operands, or raises `Unsupported`.

    Its result has the dtype `out`, or is float32 where the rows' scales have to be applied afterwards.
    """
    scaling = common_scaling(contraction)
    fast = accumulates_fast(contraction, scaling)
    is_mxfp4 = scaling == ScalingType.BlockWise1x32 and contraction.left.scheme.format == E2M1
    if is_mxfp4 and out != torch.bfloat16:
        raise Unsupported("torch's MXFP4 kernel gives only a bf16 result, and adds no c or bias")
    scales_afterwards = scaling == ScalingType.RowWise and not has_row_wise_kernel(contraction, out)
    pairs, shape = _pairs(contraction, None if scales_afterwards else scaling), contraction.shape
    rows = math.prod(shape[:-1]) // len(pairs)
    dtype = torch.float32 if scales_afterwards else out

    def run() -> torch.Tensor:
        parts = [_scaled_mm(a, b, dtype, fast)[:rows, : shape[-1]] for a, b in pairs]
        total = (parts[0] if len(parts) == 1 else torch.stack(parts)).view(shape)
        if scales_afterwards:
            left, right = contraction.quantized
            return total * (row_scales(left) * row_scales(right).mT)
        return total

    afterwards = ", and the rows' scales afterwards" if scales_afterwards else ""
    return describe([packed.scalings[0] for packed in pairs[0]], fast) + afterwards, run
