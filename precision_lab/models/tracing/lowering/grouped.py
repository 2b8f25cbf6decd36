"""`grouped_mm`: the tokens are sorted by expert, and each expert has one matrix of a stack.

In wgrad, the blocks start again at each expert's first token.
"""

from typing import Any

import torch

from ..origins import Origin
from .lowered import Lowered, checked_ends, equal_ends, have_one_dtype


def flops(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *_: Any) -> int:
    if a.dim() == b.dim() == 2:  # the groups divide the reduction
        return 2 * a.numel() * b.shape[-1]
    return 2 * result.numel() * a.shape[-1]


def lower(
    origin: Origin,
    position: int,
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> Lowered | None:
    """Returns the product with a part for each expert, or None for a form that is left to torch.

    `position` is 0 if `a` is the weight, and 1 if `b` is.
    """
    if not {a.dim(), b.dim()} <= {2, 3} or bias is not None or out_dtype not in (None, a.dtype):
        return None
    x, weight = (a, b.mT) if position else (b.mT, a)
    if weight.dim() != 3 or x.shape[-1] != weight.shape[-1] or not have_one_dtype(x, weight):
        return None
    if offsets is None and x.dim() == 3:
        ends = equal_ends(x)
    elif offsets is not None and x.dim() == 2 and offsets.dim() == 1 and not offsets.is_floating_point():
        if offsets.is_cpu or x.is_cpu:  # on a GPU that would wait, so its kernels keep within the tokens
            checked_ends(offsets, len(x))
        ends = offsets.to(x.device, torch.int32, copy=True, memory_format=torch.contiguous_format)
    else:
        return None
    if len(ends) != len(weight):
        return None
    sites = origin.sites if origin.axis == 0 else origin.numbered(len(weight))
    shape = *x.shape[:-1], weight.shape[1]

    def restore(y: torch.Tensor) -> torch.Tensor:
        return y.view(shape) if position else y.view(shape).mT

    return Lowered(x.flatten(0, -2), weight, None, sites, restore, ends=ends)
