"""The loop over tiles of keys, with a tensor-core product for each."""

import torch

from ..key_tiles import KeyTiles
from ..layout import Operand
from ..maths.accumulation import CoreStep
from ..maths.arithmetic import Grid
from . import tensor_core


def product(
    a: Operand,
    b: Operand,
    out: torch.Tensor,
    pairs: torch.Tensor,
    step: CoreStep,
    grid: Grid,
    tiles: KeyTiles,
    rescales: torch.Tensor | None,
) -> None:
    length, is_promoted, promoted = tiles.length, tiles.promote_every > tiles.length, torch.zeros_like(out)
    starts = range(0, a.elements.shape[-1], length)
    for turn, start in enumerate(starts if tiles.forwards else reversed(starts)):
        left, right = (x.terms(start, start + length, step.scale_length).contiguous() for x in (a, b))
        tensor_core.product(left, right, out, pairs, step, grid)
        if is_promoted and (tiles.first + start + tiles.forwards * length) % tiles.promote_every == 0:
            promoted.add_(out)
            out.zero_()
        if rescales is not None and turn < len(starts) - 1:
            out.mul_(rescales[..., turn, None])
            if is_promoted:
                promoted.mul_(rescales[..., turn, None])
    out.add_(promoted)
