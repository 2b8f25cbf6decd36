"""Chooses the program of a product. What no program computes is left to `contract`."""

import torch

from ...common.errors import Unsupported
from ...formats import FP32
from ...kernels.maths.arithmetic import DELAYED, FLOAT
from ...ops.casts.cast import is_audited
from .. import device
from .cpu import CPUProgram
from .gpu import GPUProgram
from .gpu_kernels import emulating_kernel, torch_kernel
from .request import Request, has_gpu_job, has_job, is_transposed

Program = CPUProgram | GPUProgram
EXPERTS = "torch has no kernel that multiplies a stack of experts into float32"
_DTYPES = torch.float32, torch.bfloat16, torch.float16


def has_program(request: Request, backend: str) -> bool:
    """Returns whether a program can compute the product, unless a real kernel needs it packed by steps."""
    contraction = request.contraction
    is_plain_sum = (
        contraction.gpu is None and contraction.accumulate == FP32 and contraction.out.dtype in _DTYPES
    )
    is_on_one_device = contraction.left.tensor.device == contraction.right.tensor.device
    if not is_plain_sum or not is_on_one_device or backend == "te" or (is_audited() and not request.experts):
        return False
    on_card = device.on_cuda(contraction.left.tensor)
    if backend == "torch" and (request.experts or not on_card):
        return False
    for factor, ragged in zip(contraction.factors, request.ragged, strict=True):
        x, scheme = factor.tensor, factor.scheme
        is_matrix = x.dim() == 2 or (x.dim() == 3 and request.experts > 0)
        if not is_matrix or not x.numel() or x.dtype not in _DTYPES or x.is_mps:
            return False
        if not has_job(scheme, is_transposed(x, ragged)) or (on_card and not has_gpu_job(scheme)):
            return False
        is_delayed_integer = factor.rule.kind == DELAYED and scheme.grid.kind != FLOAT
        if is_delayed_integer or (scheme.chooses_scales_first and request.experts):
            return False
    return True


def program_for(request: Request, backend: str) -> Program | None:
    """Returns the program of this product on this backend, or None if it has none."""
    contraction, why_emulated = request.contraction, ""
    if not has_program(request, backend):
        return None
    if not device.on_cuda(contraction.left.tensor):
        return CPUProgram(request)
    if backend != "emulated":
        try:
            if request.experts:
                raise Unsupported(EXPERTS)
            kernel = torch_kernel(request)
            return kernel and GPUProgram(request, kernel)
        except Unsupported as reason:
            if backend == "torch":
                return None  # `contract` words the refusal
            why_emulated = str(reason)
    in_bfloat16 = backend == "auto" and device.multiplies_in_bfloat16(contraction)
    return GPUProgram(request, emulating_kernel(request, in_bfloat16), why_emulated)
