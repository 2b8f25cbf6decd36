"""torch's fused attention kernels, each on its own."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...common.errors import Unsupported
from ...formats import BF16, FP16, Format
from ..device import require_cuda

KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "memory-efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
}


def _why_refused(call: Callable[[], torch.Tensor]) -> str:
    """Returns torch's reason for refusing a kernel.

    torch gives it only when the call is made: as a warning, among headings and the other kernels' reasons.
    """
    with warnings.catch_warnings(record=True) as caught, suppress(RuntimeError):
        warnings.simplefilter("always")
        call()
    for warning in caught:
        text = str(warning.message).partition(" (Triggered")[0].rstrip(". ")
        if "not used because" not in text and "runtime disabled" not in text:
            return f"torch says: {text}"
    return "torch cannot use this kernel here"


def torch_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: str, format: Format, causal: bool = False
) -> torch.Tensor:
    """Returns the named kernel's result, or raises `Unsupported`.

    The axes are batch, heads, tokens and channels.

    What a kernel takes depends on the card and on the builds of torch and cuDNN, so torch is asked.
    """
    for x in q, k, v:
        require_cuda(x)
    if format not in (BF16, FP16):
        raise Unsupported(f"these kernels are run in bf16 or fp16, not {format}")
    # Fresh copies have the strides and the alignment that every kernel needs.
    q, k, v = (x.detach().to(format.dtype).clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    backend, can_use = KERNELS[kernel]
    call = partial(scaled_dot_product_attention, q, k, v, is_causal=causal)
    with sdpa_kernel(backend), torch.autocast(q.device.type, enabled=False):
        if not can_use(cuda.SDPAParams(q, k, v, None, 0.0, causal, False)):
            raise Unsupported(_why_refused(call))
        try:
            return call()
        except RuntimeError as error:
            if "execution plans" in str(error):  # cuDNN finds out only when it is called
                raise Unsupported("cuDNN has no execution plan for these shapes") from None
            raise
