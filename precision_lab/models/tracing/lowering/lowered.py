"""The one form that every product with a weight is brought to."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, pairwise, starmap
from typing import Any, NamedTuple

import torch


class SitePart(NamedTuple):
    """The share of a product that one site has. No scale or block reaches from one part into another."""

    site: str
    rows: slice | None = None  # of x, or None for all of x and the whole weight
    matrix: int | None = None  # of the weight


@dataclass(slots=True)
class Lowered:
    """A product as x·Wᵀ + bias. `restore` gives its result the form that the original call would return.

    For one site, x is tokens × K and the weight is N × K, and both may have the same leading axis. For
    experts the weight is E × N × K, and each site has the rows of x up to its end. Other rows of the result
    are zero.
    """

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    sites: tuple[str, ...]
    restore: Callable[[torch.Tensor], torch.Tensor] | None  # None if it has that form already
    unfolded_from: torch.Tensor | None = None  # rows of x overlap in this, so dgrad gives only partial sums
    ends: torch.Tensor | None = None  # for experts, in int32 on the device. Nothing else refers to it.

    @property
    def parts(self) -> list[SitePart]:
        """A part for each site that has tokens. For experts, this waits for the GPU."""
        if self.ends is None:
            return [SitePart(self.sites[0])]
        rows = starmap(slice, pairwise([0, *checked_ends(self.ends, len(self.x))]))
        parts = map(SitePart, self.sites, rows, count())
        return [part for part in parts if self.tokens(part)]

    def operands(self, part: SitePart) -> tuple[torch.Tensor, torch.Tensor]:
        return (self.x, self.weight) if part.rows is None else (self.x[part.rows], self.weight[part.matrix])

    def tokens(self, part: SitePart) -> int:
        return self.x.shape[-2] if part.rows is None else part.rows.stop - part.rows.start


def checked_ends(ends: torch.Tensor, tokens: int) -> list[int]:
    """Returns where each expert's tokens end, or raises `ValueError` if that cannot be so."""
    numbers = ends.tolist()
    if (bounded := [0, *numbers, tokens]) != sorted(bounded):
        raise ValueError(f"grouped_mm's offsets must rise from 0 to at most {tokens}, not {numbers}.")
    return numbers


def equal_ends(x: torch.Tensor) -> torch.Tensor:
    """Returns the `ends` of a batch whose matrices each have an expert."""
    return torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def as_autocast_would(first: torch.Tensor, *others: torch.Tensor | None) -> Any:
    """Returns the tensors in the dtypes that autocast would give a matrix product's operands."""
    tensors, device_type = (first, *others), first.device.type
    if first.is_meta or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize < 8 else x for x in tensors]


def have_one_dtype(*tensors: torch.Tensor | None) -> bool:
    """Returns whether the tensors that are given share a dtype.

    A lowering declines what torch would refuse, so that the user gets torch's own message.
    """
    return len({x.dtype for x in tensors if x is not None}) == 1
