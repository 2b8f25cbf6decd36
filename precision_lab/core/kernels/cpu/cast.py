"""The loop of `cast`."""

import numpy as np
import torch
from numba import prange

from ..layout import Layout, Pair
from ..maths.arithmetic import NEAREST_EVEN, STOCHASTIC, Grid
from .bound import arithmetic
from .memory import Memory, Noise, memory, noise_at, noise_from, read
from .rounding import as_plain_integers, has_plain_integers, with_constants
from .simd import LANES, load, pointer, store
from .threads import ceil_div, inline, parallel, serial, share


@inline
def _cast_vectors(x: Memory, out: Memory, start: int, stop: int, grid: Grid, noise: Noise) -> int:
    """Returns where the whole vectors among these float32 or bfloat16 values end, after casting them."""
    end = stop - (stop - start) % LANES
    for i in range(start, end, LANES):
        rounded = arithmetic.round_element(read(x, i, LANES), 0.0, grid, noise_at(noise, i - start))
        store(pointer(out[0], np.float32), i, LANES, rounded)
    return end


@serial
def _cast_share(task: int, tasks: int, x: Memory, out: Memory, layout: Layout, grid: Grid, key: Pair) -> None:
    first, last = share(task, tasks, layout.rows * layout.columns)
    for row in range(first // layout.columns, ceil_div(last, layout.columns)):
        offset = row * layout.columns
        start, stop = max(first, offset), min(last, offset + layout.columns)
        done, noise = start, noise_from(layout, row, start - offset, key)
        if x[1] != 8 and grid.unsigned < 0:  # the usual settings have loops of their own
            if grid.rounding == NEAREST_EVEN and grid.clips_at > 0:
                done = _cast_vectors(x, out, start, stop, with_constants(grid, NEAREST_EVEN, True), noise)
            elif grid.rounding == NEAREST_EVEN:
                done = _cast_vectors(x, out, start, stop, with_constants(grid, NEAREST_EVEN, False), noise)
            elif grid.rounding == STOCHASTIC and grid.clips_at > 0:
                done = _cast_vectors(x, out, start, stop, with_constants(grid, STOCHASTIC, True), noise)
        elif x[1] != 8 and has_plain_integers(grid):
            done = _cast_vectors(x, out, start, stop, as_plain_integers(grid), noise)
        for i in range(done, stop, LANES):
            draw = noise_at(noise, i - start)
            if x[1] == 8:
                wide = load(pointer(x[0], np.float64), i, stop - i)
                wide = arithmetic.round_element(wide, 0.0, grid, draw)
                store(pointer(out[0], np.float64), i, stop - i, wide)
            else:
                narrow = arithmetic.round_element(read(x, i, stop - i), 0.0, grid, draw)
                store(pointer(out[0], np.float32), i, stop - i, narrow)


@parallel
def _cast(tasks: int, x: Memory, out: Memory, layout: Layout, grid: Grid, key: Pair) -> None:
    if tasks == 1:
        _cast_share(np.int64(0), tasks, x, out, layout, grid, key)
    else:
        for task in prange(tasks):
            _cast_share(np.int64(task), tasks, x, out, layout, grid, key)


def cast(x: torch.Tensor, out: torch.Tensor, layout: Layout, grid: Grid, key: Pair) -> None:
    _cast(layout.rows * layout.columns, memory(x), memory(out), layout, grid, key)
