"""The plain values that this rank holds of a tensor."""

from itertools import accumulate

import numpy as np
import torch

from precision_lab.core.common import torch_private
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
    same = [
        inner for inner in torch_private.inner_tensors(x) if (inner.shape, inner.dtype) == (x.shape, x.dtype)
    ]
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
