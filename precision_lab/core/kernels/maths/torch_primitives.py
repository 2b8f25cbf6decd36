"""The primitives of the arithmetic in torch, for the few numbers that each block has, on any device."""

from typing import Any

import torch

absolute, floor, rint, trunc = torch.abs, torch.floor, torch.round, torch.trunc
where, divide = torch.where, torch.div


def like(x: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(x.dtype).expand_as(x)
    return torch.full_like(x, value)


def minimum(a: torch.Tensor, b: Any) -> torch.Tensor:
    return torch.where(a < b, a, b)


def maximum(a: torch.Tensor, b: Any) -> torch.Tensor:
    return torch.where(a > b, a, b)


def bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int32)


def from_bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.float32)


def no_index(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x, dtype=torch.int32)
