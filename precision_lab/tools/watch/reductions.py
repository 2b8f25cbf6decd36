"""A tensor's numbers for each of its layers. Reading where each expert's rows end would wait for the GPU."""

import math
from typing import Any

import torch
from torch.linalg import vector_norm
from torch.nn import functional


def _experts(rows: int, ends: torch.Tensor) -> torch.Tensor:
    """Returns each row's expert. Rows beyond the last end get one that does not exist."""
    return torch.searchsorted(ends, torch.arange(rows, dtype=ends.dtype, device=ends.device), right=True)


def amaxes(x: torch.Tensor, ends: torch.Tensor | None) -> Any:
    """Returns each layer's amax, or NaN for an expert with no rows. One matrix on a CPU gets a float."""
    if ends is None and x.is_cpu:
        low, high = (x if x.is_contiguous() else x.mT).aminmax()
        return max(-float(low), float(high))
    dtype = torch.promote_types(x.dtype, torch.float32)  # one launch joins them only if they are alike
    if ends is None:
        return vector_norm(x, math.inf, dtype=dtype)[None]
    if x.dim() == 3:
        is_idle = ends == functional.pad(ends[:-1], (1, 0))
        return vector_norm(x, math.inf, (1, 2), dtype=dtype).masked_fill_(is_idle, math.nan)
    sizes = vector_norm(x, math.inf, 1, dtype=dtype)
    largest = sizes.new_full([len(ends) + 1], math.nan)
    return largest.scatter_reduce_(0, _experts(len(x), ends), sizes, "amax", include_self=False)[:-1]


def sums(by_row: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    """Returns a column of sums for each layer, given a column for each row of its tensor."""
    if ends is None:
        return by_row.sum(1, keepdim=True)
    totals = by_row.new_zeros(len(by_row), len(ends) + 1)
    return totals.index_add_(1, _experts(by_row.shape[1], ends), by_row)[:, :-1]


def nonzero_counts(x: torch.Tensor, least: float) -> torch.Tensor:
    """Returns a column for each row: how many of its values are not 0, and how many are beyond ±`least`."""
    dtype, both = torch.promote_types(x.dtype, torch.float32), (x, functional.hardshrink(x, least))
    if x.is_cpu:  # where this is several times faster
        return torch.stack([y.sign().abs_().sum(1, dtype=dtype) for y in both])
    return torch.stack([vector_norm(y, 0, 1, dtype=dtype) for y in both])
