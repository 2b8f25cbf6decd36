"""Attention's second product on tensor cores, whose running sums are rescaled between tiles of keys."""

from typing import NamedTuple

import torch

from . import drivers
from .accumulation import CoreStep
from .arithmetic import Grid
from .layout import Operand, batch_pairs


class KeyTiles(NamedTuple):
    """The tiles of K, which are added from the last to the first."""

    length: int  # whole instructions and whole blocks
    first: int  # the place of the operands' first key among all the keys
    promote_every: int  # if it exceeds `length`, a tile that begins at a multiple moves the sums to float32


def tiled_product(
    a: Operand, b: Operand, step: CoreStep, grid: Grid, tiles: KeyTiles, rescales: torch.Tensor | None
) -> torch.Tensor:
    """Returns a @ bᵀ in float32. The operands are contiguous, and b's batch broadcasts to a's.

    `rescales` is contiguous, with a row for each of a's. Column i multiplies the sums just before tile i.
    """
    out = a.elements.new_zeros(*a.elements.shape[:-1], b.elements.shape[-2], dtype=torch.float32)
    if out.numel():
        pairs = batch_pairs(a.elements, b.elements)
        drivers.driver_for(out, "key_tiles").product(a, b, out, pairs, step, grid, tiles, rescales)
    return out
