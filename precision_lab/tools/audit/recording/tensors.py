"""Reads numbers out of any tensor that a call may make, whatever its dtype or size."""

from functools import lru_cache

import numpy as np
import torch
from torch import nn

from precision_lab.core.common import torch_private

SAMPLE_SIZE = 2048
_GOLDEN_RATIO = 0.6180339887498949


def is_dense(x: torch.Tensor) -> bool:
    """Returns whether x is an ordinary view of memory, and not sparse, nested, lazy or the like."""
    ordinary = type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    special = x.is_nested or x.is_meta or x.is_quantized or nn.parameter.is_lazy(x)
    return ordinary and x.layout == torch.strided and not special and torch_private.has_storage(x)


@lru_cache(maxsize=1024)
def sample_positions(numel: int, count: int, device: torch.device) -> torch.Tensor:
    """Returns `count` sorted positions, spaced by the golden ratio so that they follow no row length."""
    fractions = np.arange(count) * _GOLDEN_RATIO % 1
    return torch.from_numpy(np.sort((fractions * numel).astype(int))).to(device)


def plain(x: torch.Tensor) -> torch.Tensor:
    """Returns x in a dtype that every op supports. A complex number becomes a pair of reals."""
    if x.is_complex():
        return torch.view_as_real(x.resolve_conj())
    if x.dtype == torch.float4_e2m1fn_x2:  # torch cannot convert it, so its bytes stand for it
        x = x.view(torch.uint8).float()
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x


def numbers(x: torch.Tensor) -> np.ndarray:
    """Returns a flat copy of x's values in float64."""
    return plain(x).to("cpu", torch.float64, copy=True).numpy(force=True).ravel()


def sample(x: torch.Tensor, count: int = SAMPLE_SIZE) -> torch.Tensor:
    """Returns a copy of a few of x's values, from the same positions for every tensor of that size."""
    x = plain(x)
    return x.clone() if x.numel() <= count else x.take(sample_positions(x.numel(), count, x.device))


def is_level(x: torch.Tensor) -> bool:
    """Returns whether all the values lie within a tenth of their mean."""
    x = x.double()
    return bool(((x - x.mean()).abs() <= x.mean().abs() / 10).all())
