"""torch's fused attention kernels, on the CPU. They share no code with the library.

torch's `sdpa_kernel`, its flags and `SDPAParams` run. The rules are those of its sdp_utils.cpp.
"""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
from torch.backends import cuda

from precision_lab.core.backends.torch_cuda import attention

ENABLED = {
    "flash": cuda.flash_sdp_enabled,
    "mem_efficient": cuda.mem_efficient_sdp_enabled,
    "cudnn": cuda.cudnn_sdp_enabled,
    "math": cuda.math_sdp_enabled,
}


def obstacle(kernel, q, k, v, causal):
    major, widths = torch.cuda.get_device_capability()[0], {q.shape[-1], v.shape[-1]}
    dtypes = [torch.float16, torch.bfloat16] if major >= 8 else [torch.float16]
    rules = {
        "it has been runtime disabled": ENABLED[kernel](),
        "inputs must be 4 dimensional": all(x.dim() == 4 and x.stride(-1) == 1 for x in (q, k, v)),
        "it needs sm80": major >= 8 or kernel == "mem_efficient",
        "wrong dtype": q.dtype == k.dtype == v.dtype and q.dtype in dtypes,
    }
    if kernel == "flash":
        rules["head sizes must be equal, and at most 256"] = len(widths) == 1 and max(widths) <= 256
        rules["is_causal needs a square"] = not causal or q.shape[-2] == k.shape[-2]
    else:
        rules["head sizes must be multiples of 8"] = not any(width % 8 for width in widths)
    if kernel == "cudnn":
        rules["head sizes must be at most 128"] = max(widths) <= 128
        rules["it needs more than one key"] = k.shape[-2] > 1
    return next((reason for reason, holds in rules.items() if not holds), None)


@dataclass
class AttentionKernels:
    """What a library may choose, and then its faults."""

    tile: int = 64
    backwards: bool = False
    p_dtype: torch.dtype | None = None  # by default, that of the inputs
    accumulator: torch.dtype = torch.float32
    keys_ahead: int = 0  # that a causal query sees
    drops_a_partial_tile: bool = False
    ran: list = field(default_factory=list)

    def __call__(self, q, k, v, is_causal):
        [kernel] = [name for name, is_enabled in ENABLED.items() if is_enabled()]
        if obstacle(kernel, q, k, v, is_causal):
            for each in "mem_efficient", "flash", "cudnn":
                for text in f"{each} kernel not used because:", f"{obstacle(each, q, k, v, is_causal)}.":
                    warnings.warn(f"{text} (Triggered internally at sdp_utils.cpp:1.)", stacklevel=2)
            raise RuntimeError("No available kernel. Aborting execution.")
        self.ran.append((kernel, q.dtype))
        scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1 + self.keys_ahead) > 0, -1e30)
        top, weight, total = torch.full_like(scores[..., :1], -1e30), 0, 0
        starts = range(0, k.shape[-2] - self.drops_a_partial_tile * (self.tile - 1), self.tile)
        for start in reversed(starts) if self.backwards else starts:
            part = scores[..., start : start + self.tile]
            before, top = top, torch.maximum(top, part.amax(-1, keepdim=True))
            p, shrink = (part - top).exp(), (before - top).exp()
            product = p.to(self.p_dtype or q.dtype).float() @ v[..., start : start + self.tile, :].float()
            total = (total * shrink + product).to(self.accumulator).float()
            weight = weight * shrink + p.sum(-1, keepdim=True)
        return (total / weight).to(q.dtype)


def can_use(kernel, params, debug):
    return obstacle(kernel, params.query, params.key, params.value, params.is_causal) is None


@contextmanager
def attention_stand_in(kernels):
    with ExitStack() as undo:
        for kernel in "flash", "mem_efficient", "cudnn":
            undo.enter_context(
                mock.patch.object(torch._C, f"_can_use_{kernel}_attention", partial(can_use, kernel))
            )
        undo.enter_context(mock.patch.object(attention, "scaled_dot_product_attention", kernels))
        yield kernels
