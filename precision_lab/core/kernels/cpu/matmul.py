"""The loop of a matrix product with a narrow accumulator. Lanes run along N."""

from typing import Any

import numpy as np
import torch
from numba import prange

from ..maths.arithmetic import Grid
from .bound import arithmetic
from .simd import LANES, broadcast, load, store
from .threads import ceil_div, parallel, serial, share

ROWS, COLUMNS = 8, 64  # of a tile: enough independent sums to hide the latency of each


@serial
def _narrow_share(task: int, tasks: int, a: Any, b: Any, out: Any, pairs: Any, grid: Grid) -> None:
    (_, m, k), n = a.shape, b.shape[2]
    down, across = ceil_div(m, ROWS), ceil_div(n, COLUMNS)
    sums = np.zeros(ROWS * COLUMNS, np.float32)
    first_tile, last_tile = share(task, tasks, len(out) * down * across)
    for t in range(first_tile, last_tile):
        batch, left, top = t // (down * across), t // down % across * COLUMNS, t % down * ROWS
        height, width = min(ROWS, m - top), min(COLUMNS, n - left)
        a_start, b_start = (pairs[batch, 0] * m + top) * k, pairs[batch, 1] * k * n + left
        for i in range(height):
            for j in range(width):
                sums[i * COLUMNS + j] = out[batch, top + i, left + j]
        for step in range(k):
            for j in range(0, width, LANES):
                right = load(b, b_start + step * n + j, width - j)
                for i in range(height):
                    total = load(sums, i * COLUMNS + j, LANES)
                    total = arithmetic.add_product(total, broadcast(a, a_start + i * k + step), right, grid)
                    store(sums, i * COLUMNS + j, LANES, total)
        for i in range(height):
            for j in range(width):
                out[batch, top + i, left + j] = sums[i * COLUMNS + j]


@parallel
def _narrow(tasks: int, a: Any, b: Any, out: Any, pairs: Any, grid: Grid) -> None:
    if tasks == 1:
        _narrow_share(np.int64(0), tasks, a, b, out, pairs, grid)
    else:
        for task in prange(tasks):
            _narrow_share(np.int64(task), tasks, a, b, out, pairs, grid)


def narrow(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, pairs: torch.Tensor, grid: Grid) -> None:
    """Adds a @ b to `out`, rounding to the grid after each product. `pairs` is as in `tensor_core`."""
    matrices = (x.view(-1, *x.shape[-2:]).numpy() for x in (a, b, out))
    _narrow(out.numel() * a.shape[-1], *matrices, pairs.numpy(), grid)
