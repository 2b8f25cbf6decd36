"""The loop of `cast`."""

import numpy as np
import torch
from numba import prange

from ..arithmetic import Grid
from ..layout import Layout, Pair
from . import arithmetic
from .memory import Memory, memory, positions, read
from .simd import LANES, load, pointer, store
from .threads import ceil_div, parallel, serial, share


@serial
def _cast_share(task: int, tasks: int, x: Memory, out: Memory, layout: Layout, grid: Grid, key: Pair) -> None:
    start, stop = share(task, tasks, layout.rows * layout.columns)
    for row in range(start // layout.columns, ceil_div(stop, layout.columns)):
        offset = row * layout.columns
        end = min(stop, offset + layout.columns)
        for i in range(max(start, offset), end, LANES):
            index = positions(layout, row, i - offset)
            if x[1] == 8:
                wide = arithmetic.round_to_grid(
                    load(pointer(x[0], np.float64), i, end - i), grid, index, key[0], key[1]
                )
                store(pointer(out[0], np.float64), i, end - i, wide)
            else:
                narrow = arithmetic.round_to_grid(read(x, i, end - i), grid, index, key[0], key[1])
                store(pointer(out[0], np.float32), i, end - i, narrow)


@parallel
def _cast(tasks: int, x: Memory, out: Memory, layout: Layout, grid: Grid, key: Pair) -> None:
    if tasks == 1:
        _cast_share(np.int64(0), tasks, x, out, layout, grid, key)
    else:
        for task in prange(tasks):
            _cast_share(np.int64(task), tasks, x, out, layout, grid, key)


def cast(x: torch.Tensor, out: torch.Tensor, layout: Layout, grid: Grid, key: Pair) -> None:
    _cast(layout.rows * layout.columns, memory(x), memory(out), layout, grid, key)
