"""The kernels that a program can run on a GPU, and the form in which each reads its operands."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.functional import ScalingType

from ...kernels import drivers
from ...kernels.allocation import allocator
from ...kernels.jobs import ELEMENTS, UNSCALED, VALUES, Target
from ...ops.matmul import bf16_matmul, fp32_matmul, matmul_under
from ...ops.products.contraction import IN_BFLOAT16, IN_FLOAT32, Factor
from ..device import is_unquantised, result_dtype
from ..torch_cuda.packing import TILE, is_stored_as_it_is
from ..torch_cuda.product import plain_flags, require_torch_kernels
from ..torch_cuda.scaled import accumulates_fast, common_scaling, describe, has_row_wise_kernel
from .gpu import Form, MatrixKernel, Stored, padded_target
from .request import Ragged, Request, dense_target, is_transposed


def _as_it_lies(factor: Factor, ragged: Ragged, dtype: torch.dtype, content: int) -> Target:
    return dense_target(factor.tensor.shape, is_transposed(factor.tensor, ragged), dtype, content)


def _serves_as_it_is(factor: Factor, dtype: torch.dtype) -> bool:
    return factor.tensor.dtype == factor.scheme.format.dtype == dtype and is_stored_as_it_is(factor)


def _sum_dtype(request: Request) -> torch.dtype:
    """Returns the dtype of the result for a kernel that leaves the addend to be added afterwards."""
    return result_dtype(request.contraction) if request.contraction.addend is None else torch.float32


def _matmul(request: Request, multiply: Any) -> Any:
    """Returns `MatrixKernel.multiply` for a function of a and b that takes any strides."""
    if request.by_columns:
        return lambda a, b, *_: multiply(b[0], a[0].mT).mT
    return lambda a, b, *_: multiply(a[0], b[0].mT)


def torch_kernel(request: Request) -> MatrixKernel | None:
    """Returns torch's kernel for two matrices, or None if it needs operands that have to be packed by steps.

    Raises `Unsupported` if torch has none.
    """
    contraction, dtype = request.contraction, _sum_dtype(request)
    require_torch_kernels(contraction)
    if not is_unquantised(contraction.schemes):
        return _scaled_kernel(request, dtype)
    description, flags, dtype = plain_flags(contraction, dtype)
    stored = contraction.left.scheme.format.dtype or torch.float32
    left, right = (
        Form(None if _serves_as_it_is(factor, stored) else _as_it_lies(factor, None, stored, VALUES))
        for factor in contraction.factors
    )
    is_bfloat16 = stored == torch.bfloat16
    matmul = partial(bf16_matmul, dtype=dtype) if is_bfloat16 else partial(matmul_under, flags, dtype)
    return MatrixKernel("torch", description, (left, right), _matmul(request, matmul))


def _scaled_form(factor: Factor, scaling: ScalingType) -> Form | None:
    """Returns the form in which `pack` gives this scaling, or None if the factor's blocks are not its own."""
    multiple = 16 if scaling in (ScalingType.TensorWise, ScalingType.RowWise) else TILE
    assert factor.scheme.format.dtype
    data = padded_target(factor.tensor.shape, multiple, factor.scheme.format.dtype, ELEMENTS)
    rows, blocks = data.shape[0], data.shape[1] // TILE
    layouts = {
        (ScalingType.TensorWise, None): ((1, 1), (1, 1)),
        (ScalingType.RowWise, (1, -1)): ((rows, 1), (1, 1)),
        (ScalingType.BlockWise1x128, (1, TILE)): ((rows, blocks), (1, rows)),
        (ScalingType.BlockWise128x128, (TILE, TILE)): (
            (rows // TILE, blocks + -blocks % 4),
            (blocks + -blocks % 4, 1),
        ),
    }
    layout = layouts.get((scaling, factor.scheme.block))
    # The GPU's conversion to FP8 would clip an infinity.
    return Form(data, Target(*layout, torch.float32)) if layout and factor.scheme.saturate else None


def _scaled_kernel(request: Request, dtype: torch.dtype) -> MatrixKernel | None:
    contraction = request.contraction
    left = right = common_scaling(contraction)
    fast, (rows, columns) = accumulates_fast(contraction, left), contraction.shape
    if left == ScalingType.BlockWise1x128 and contraction.right.scheme.block == (TILE, TILE):
        right = ScalingType.BlockWise128x128
    if left not in (ScalingType.TensorWise, ScalingType.RowWise, ScalingType.BlockWise1x128):
        return None
    left_form, right_form = _scaled_form(contraction.left, left), _scaled_form(contraction.right, right)
    lacks_kernel = left == ScalingType.RowWise and not has_row_wise_kernel(contraction, dtype)
    if not left_form or not right_form or lacks_kernel:
        return None

    def multiply(a: Stored, b: Any, *_: Any) -> torch.Tensor:
        scales = b[1].T if right == ScalingType.BlockWise128x128 else b[1]
        scales = scales.view(1, -1) if right == ScalingType.RowWise else scales
        total = functional.scaled_mm(
            a[0], b[0].T, a[1], left, scales, right, output_dtype=dtype, use_fast_accum=fast
        )
        return total if total.shape == (rows, columns) else total[:rows, :columns].contiguous().detach()

    pads_to = TILE if left == ScalingType.BlockWise1x128 else 16
    return MatrixKernel(
        "torch", describe([left, right], fast), (left_form, right_form), multiply, pads_to=pads_to
    )


def emulating_kernel(request: Request, in_bfloat16: bool) -> MatrixKernel:
    """Returns the kernel that multiplies the quantised values, on bf16 tensor cores or with IEEE sums."""
    contraction, forms = request.contraction, []
    for factor, ragged in zip(contraction.factors, request.ragged, strict=True):
        scheme = factor.scheme
        if not in_bfloat16:
            forms.append(Form(_as_it_lies(factor, ragged, torch.float32, VALUES)))
        elif _serves_as_it_is(factor, torch.bfloat16):
            forms.append(Form(None))
        else:
            has_scale = scheme.scale_format or (scheme.block is None and scheme.scale != 1)
            scales = Target((request.experts or 1,), (1,), torch.float32) if has_scale else None
            forms.append(Form(_as_it_lies(factor, ragged, torch.bfloat16, UNSCALED), scales))
    left, right = forms
    description, has_scales = IN_BFLOAT16 if in_bfloat16 else IN_FLOAT32, left.scales or right.scales
    if not request.experts and not has_scales:
        dtype = torch.bfloat16 if _sum_dtype(request) == torch.bfloat16 else torch.float32
        matmul = partial(bf16_matmul, dtype=dtype) if in_bfloat16 else fp32_matmul
        return MatrixKernel("emulated", description, (left, right), _matmul(request, matmul))
    # torch can neither scale a sum before it is rounded, nor give experts' products in float32.
    new_total = allocator(
        contraction.device, *dense_target(request.shape, request.by_columns, result_dtype(contraction))[:3]
    )

    def multiply(a: Stored, b: Stored, addend: Any, ends: Any) -> torch.Tensor:
        total = new_total()
        drivers.load("gpu.product").multiply(total, *a, *b, addend, ends)
        return total

    return MatrixKernel("emulated", description, (left, right), multiply, adds=True)
