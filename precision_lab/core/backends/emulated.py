"""A contraction computed by this library's own kernels, on any device."""

import math
from functools import partial

import torch

from .. import kernels
from ..common.memory import require_memory
from ..formats import FP32, Format
from ..ops.casts.cast import cast, resolve_saturate
from ..ops.matmul import fp32_matmul, matmul_under
from ..ops.products.contraction import IN_BFLOAT16, IN_FLOAT32, Computed, Contraction, round_output
from ..ops.products.tensor_core import make_program, tensor_core_product
from .programs.cpu import product_of_values


def _bfloat16_product(contraction: Contraction) -> torch.Tensor:
    (a, a_scale), (b, b_scale) = (quantized.in_bfloat16() for quantized in contraction.quantized)
    total = matmul_under({"allow_bf16_reduced_precision_reduction": False}, torch.float32, a, b.mT)
    for scale in a_scale, b_scale:
        total = total if scale is None else total * scale
    return total if contraction.addend is None else total + contraction.addend.float()


def _rounded_sums(a: torch.Tensor, b: torch.Tensor, total: torch.Tensor, format: Format) -> torch.Tensor:
    """Returns total + a @ bᵀ, rounded to the format after every product. It overwrites `total`."""
    grid = kernels.make_grid(format, "nearest_even", resolve_saturate(format, None))
    kernels.narrow_matmul(a, b.mT, total, grid)
    return total


def _dequantised_product(contraction: Contraction) -> torch.Tensor:
    c, format, split_k = contraction.addend, contraction.accumulate, contraction.split_k
    if format == FP32 and not split_k:
        total = product_of_values(contraction)
        return total if c is None else total + c.float()
    a, b = (quantized.values for quantized in contraction.quantized)
    total = a.new_zeros(contraction.shape)
    if not split_k:
        return _rounded_sums(a, b, total if c is None else total.copy_(cast(c, format)), format)
    for left, right in zip(a.split(split_k, -1), b.split(split_k, -1), strict=True):
        if format == FP32:
            total += fp32_matmul(left, right.mT)
        else:
            total += _rounded_sums(left, right, torch.zeros_like(total), format)
    return total if c is None else total + c.float()


def emulated_product(contraction: Contraction, copy_factors: bool, in_bfloat16: bool = False) -> Computed:
    """Returns the product as its GPU's tensor cores would add it, or else that of the dequantised factors."""
    values = contraction.left.tensor.numel() + contraction.right.tensor.numel()
    require_memory("This product", 10 * values + 8 * math.prod(contraction.shape), contraction.device)
    if copy_factors:
        contraction = contraction.copied()
    run, kernel = partial(_dequantised_product, contraction), IN_FLOAT32
    if gpu := contraction.gpu:
        program = make_program(gpu, contraction.schemes, contraction.accumulate, contraction.promote_every)
        run, kernel = partial(tensor_core_product, contraction, program), program.description
    elif in_bfloat16:
        run, kernel = partial(_bfloat16_product, contraction), IN_BFLOAT16
    elif contraction.accumulate != FP32:
        kernel = f"a sum that is rounded to {contraction.accumulate} after every product"
    if contraction.split_k:
        kernel += f", in separate sums of {contraction.split_k:,} terms"
    total = run()
    return Computed("emulated", kernel, contraction, round_output(total, contraction.out), total.detach, run)
