"""The kernel of `cast`."""

import torch
import triton
import triton.language as tl

from ..layout import Layout, Pair
from ..maths.arithmetic import Grid
from .bound import arithmetic
from .launching import (
    hidden,
    in_vectors,
    is_plain_float,
    launch,
    memory,
    narrowed,
    read,
    revealed,
    vector_width,
)
from .primitives import Lanes

TILE = 1 << 10  # elements per program: few enough for the registers, also in float64


@triton.jit
def _cast(
    out: Lanes,
    x: Lanes,
    sizes: Lanes,
    grid: Grid,
    key: Lanes,
    size: tl.constexpr,
    vector: tl.constexpr,
    is_float: tl.constexpr,
) -> None:
    _, columns, row_step, column_step = revealed(sizes)
    key_low, key_high = revealed(key)
    columns = in_vectors(columns, vector)
    across = tl.cdiv(columns, size).to(tl.int32)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across).to(tl.int64) * size + tl.arange(0, size)
    offset, inside = row * columns + column, column < columns
    index = (row * row_step + column * column_step).to(tl.int32)
    if out.dtype.element_ty == tl.float64:
        exact = tl.load(x[0].to(out.dtype) + offset, inside, 0.0)
    else:
        exact = read(x, offset, inside)
    noise = index, key_low.to(tl.int32), key_high.to(tl.int32)
    rounded = arithmetic.round_element(exact, 0.0, narrowed(grid, is_float), noise)
    tl.store(out + offset, rounded, inside)


def cast(x: torch.Tensor, out: torch.Tensor, layout: Layout, grid: Grid, key: Pair) -> None:
    programs, vector = layout.rows * triton.cdiv(layout.columns, TILE), vector_width(layout.columns)
    launch(
        _cast, programs, out, memory(x), hidden(layout), grid, hidden(key), TILE, vector, is_plain_float(grid)
    )
