"""The kernel of `cast`."""

import torch
import triton
import triton.language as tl

from ..arithmetic import Grid
from ..layout import Layout, Pair
from . import TILE, arithmetic, launch, raw, read
from .primitives import Lanes


@triton.jit(do_not_specialize=["key_low", "key_high"])
def _cast(
    x: Lanes, out: Lanes, layout: Layout, grid: Grid, key_low: int, key_high: int, size: tl.constexpr
) -> None:
    across = tl.cdiv(layout.columns, size)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * size + tl.arange(0, size)
    offset, inside = row * layout.columns + column, column < layout.columns
    index = (row * layout.row_step + column * layout.column_step).to(tl.int32)
    tl.store(
        out + offset,
        arithmetic.round_to_grid(read(x + offset, inside), grid, index, key_low, key_high),
        inside,
    )


def cast(x: torch.Tensor, out: torch.Tensor, layout: Layout, grid: Grid, key: Pair) -> None:
    launch(_cast, layout.rows * triton.cdiv(layout.columns, TILE), raw(x), out, layout, grid, *key, TILE)
