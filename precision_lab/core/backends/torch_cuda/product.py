"""A contraction on the torch kernel that suits it: `torch.mm` for 16 bits or more, or else `scaled_mm`."""

from functools import partial
from typing import Any

import torch

from ...common.errors import Unsupported
from ...formats import BF16, FP16, FP32, TF32
from ...ops.matmul import matmul_under
from ...ops.products.contraction import Computed, Contraction, round_output
from ..device import is_unquantised, require_capability, require_cuda, result_dtype, split_accumulator
from .packing import stored_elements
from .scaled import Kernel, scaled_kernel


def missing_kernel(error: RuntimeError) -> Unsupported | None:
    """Returns the refusal that an error amounts to, if this build of torch or cuBLAS lacks the kernel.

    That shows only when the kernel is called.
    """
    if isinstance(error, NotImplementedError) or "CUBLAS_STATUS_NOT_SUPPORTED" in str(error):
        return Unsupported(f"torch says: {str(error).splitlines()[0].rstrip('.')}")
    return None


def require_torch_kernels(contraction: Contraction) -> None:
    """Raises `Unsupported` unless the factors are on an NVIDIA card, and torch has their accumulator."""
    for factor in contraction.factors:
        require_cuda(factor.tensor)
    formats = {scheme.format for scheme in contraction.schemes}
    is_fp16 = is_unquantised(contraction.schemes) and formats == {contraction.accumulate} == {FP16}
    if contraction.accumulate != FP32 and not (is_fp16 and contraction.addend is None):
        raise Unsupported("torch's only narrow accumulator is fp16, for fp16 inputs and no c")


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


def _plain_kernel(contraction: Contraction, out: torch.dtype) -> Kernel:
    """Returns the kernel that `plain_flags` describes."""
    description, flags, out = plain_flags(contraction, out)
    dtype = contraction.left.scheme.format.dtype or torch.float32
    a, b = (stored_elements(factor).to(dtype) for factor in contraction.factors)
    return description, partial(matmul_under, flags, out, a, b.mT)


def torch_product(contraction: Contraction) -> Computed:
    """Returns the product from a real kernel, or raises `Unsupported`."""
    require_torch_kernels(contraction)
    addend = contraction.addend
    make_kernel = _plain_kernel if is_unquantised(contraction.schemes) else scaled_kernel
    dtype = result_dtype(contraction)
    kernel, run = make_kernel(contraction, dtype if addend is None else torch.float32)
    try:
        total = run()
    except RuntimeError as error:
        raise missing_kernel(error) or error from None
    if total.dtype == dtype != torch.float32:  # the kernel has rounded it

        def accumulator() -> torch.Tensor:
            try:
                return make_kernel(contraction, torch.float32)[1]()
            except Unsupported:  # the MXFP4 kernel never shows its sum
                left, right = contraction.quantized
                return left.values.double() @ right.values.double().mT

        return Computed("torch", kernel, contraction, total, accumulator, run)
    if addend is not None:
        total = total + addend.float()
    total = total.float()
    return Computed("torch", kernel, contraction, round_output(total, contraction.out), total.detach, run)
