"""Attention's second product on tensor cores, whose running sums are rescaled between tiles of keys."""

from typing import NamedTuple

import torch

from . import drivers
from .layout import Operand, batch_pairs
from .maths.accumulation import CoreStep
from .maths.arithmetic import Grid


class KeyTiles(NamedTuple):
    """The tiles of K, and the order in which they are added."""

    length: int  # whole instructions and whole blocks
    first: int  # the place of the operands' first key among all the keys
    promote_every: int  # if it exceeds `length`, the sums move to float32 on reaching a multiple of it
    forwards: bool  # from the first tile to the last, or the other way


def tiled_product(
    a: Operand, b: Operand, step: CoreStep, grid: Grid, tiles: KeyTiles, rescales: torch.Tensor | None
) -> torch.Tensor:
    """Returns a @ bᵀ in float32. The operands are contiguous, and b's batch broadcasts to a's.

    `rescales` is contiguous, with a row for each of a's. Column i multiplies the sums after turn i.
    """
    out = a.elements.new_zeros(*a.elements.shape[:-1], b.elements.shape[-2], dtype=torch.float32)
    if out.numel():
        pairs = batch_pairs(a.elements, b.elements)
        drivers.driver_for(out, "key_tiles").product(a, b, out, pairs, step, grid, tiles, rescales)
    return out
