"""A contraction on the torch kernel that suits its operands."""

import torch

from ...common.errors import Unsupported
from ...formats import FP16, FP32
from ...ops.products.contraction import Computed, Contraction, round_output
from ..device import is_unquantised, require_cuda, result_dtype
from .plain import plain_kernel
from .scaled import scaled_kernel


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


def torch_product(contraction: Contraction) -> Computed:
    """Returns the product from a real kernel, or raises `Unsupported`."""
    require_torch_kernels(contraction)
    addend = contraction.addend
    make_kernel = plain_kernel if is_unquantised(contraction.schemes) else scaled_kernel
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
