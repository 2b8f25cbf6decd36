"""Lets a replay follow `eigh` and `svd`, whose vectors may change sign at another precision."""

from collections.abc import Callable
from typing import Any

import torch

from .thresholds import EIGENVALUE_GAP


def with_the_same_signs(name: str, function: Callable[..., Any], actual: Any) -> Callable[..., Any] | None:
    """Returns the op, changed so that each vector faces the same way as it did in the call.

    Returns None if the vectors are not unique even up to their signs.
    """
    if name not in ("_linalg_eigh", "_linalg_svd"):
        return None
    values, vectors = actual if name == "_linalg_eigh" else (actual[1], actual[0])
    if not vectors.numel():
        return function
    gaps = values.diff().abs() <= EIGENVALUE_GAP * values.abs().amax(-1, keepdim=True)
    has_spare_vectors = name == "_linalg_svd" and actual[0].shape[-1] != actual[2].shape[-2]
    if vectors.is_complex() or has_spare_vectors or gaps.any():
        return None
    vectors = vectors.detach().clone()

    def aligned(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        columns = results[1] if name == "_linalg_eigh" else results[0]
        is_opposite = (columns * vectors).sum(-2, keepdim=True) < 0
        signs = torch.where(is_opposite, -1, 1).to(columns.dtype)
        columns.mul_(signs)
        if name == "_linalg_svd":
            results[2].mul_(signs.mT)
        return results

    return aligned
