"""Lowering `F.linear`, which already has the form x·Wᵀ + bias."""

from functools import partial
from typing import Any

import torch

from precision_lab.core.common import torch_private
from ..origins import Origin
from .lowered import Lowered, as_autocast_would


def flops(result: torch.Tensor, x: torch.Tensor, *_: Any) -> int:
    return 2 * result.numel() * x.size(-1)


def lower(origin: Origin, _: int, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> Lowered | None:
    x, weight, bias = as_autocast_would(x, weight, bias)
    has_one_dtype = x.dtype is weight.dtype and (bias is None or bias.dtype is x.dtype)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not has_one_dtype:
        return None
    matrix, restore, shape = x, None, (*x.shape[:-1], weight.shape[0])
    if x.ndim != 2:
        matrix, restore = (
            x.flatten(0, -2) if x.ndim > 2 else x[None],
            partial(torch_private.unshared_view, size=shape),
        )
    if bias is None or bias.shape == shape[-1:]:
        return Lowered(matrix, weight, bias, origin.sites[:1], restore)
    return Lowered(matrix, weight, None, origin.sites[:1], lambda y: y.view(shape) + bias)
