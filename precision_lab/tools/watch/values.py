"""The plain values that this rank holds of a tensor, and their sums and amaxes for each of its layers.

Reading where each expert's rows end would wait for the GPU, so a stack is reduced as a whole.
"""

import math
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.linalg import vector_norm
from torch.nn import functional

from precision_lab.core.common.trees import joined_on
from precision_lab.models.tracing.shards import holds_values, local_values


def values_of(x: object) -> torch.Tensor | None:
    """Returns this rank's values of x, or None if it has no plain ones, like a weight stored in 4 bits."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.is_nested:
        return None
    x = local_values(x)
    if holds_values(x):
        return x
    # torchao marks a weight for a recipe by wrapping it, and leaves its values as they are.
    names = x.__tensor_flatten__()[0] if hasattr(x, "__tensor_flatten__") else []
    wrapped = [getattr(x, name) for name in names]
    same = [inner for inner in wrapped if (inner.shape, inner.dtype) == (x.shape, x.dtype)]
    return values_of(same[0]) if len(same) == 1 else None


def matrix_of(x: object) -> torch.Tensor | None:
    """Returns the values of x with all but the last axis as rows, or None if it has no plain ones."""
    values = values_of(x)
    if values is None or not values.dim() or values.itemsize < 2:  # one byte is a code that needs its scale
        return None
    return values.reshape(values.shape[:-1].numel(), values.shape[-1])


def fetched(tensors: list[torch.Tensor]) -> list[np.ndarray]:
    """Returns the tensors on the host, after one transfer."""
    if not tensors:
        return []
    flat, shapes = joined_on(torch.device("cpu"), [x.flatten() for x in tensors]), [x.shape for x in tensors]
    parts = np.split(flat.numpy(), list(accumulate(shape.numel() for shape in shapes[:-1])))
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _experts(rows: int, ends: torch.Tensor) -> torch.Tensor:
    """Returns each row's expert. Rows beyond the last end get one that does not exist."""
    return torch.searchsorted(ends, torch.arange(rows, dtype=ends.dtype, device=ends.device), right=True)


def layer_amaxes(x: torch.Tensor, ends: torch.Tensor | None) -> Any:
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


def layer_sums(by_row: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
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
