"""The loop of the Hadamard transform down a stack's columns, as NVFP4's wgrad has it, in whole runs."""

import numpy as np
from numba import prange

from ..jobs import ROTATED, Stack
from ..maths.arithmetic import NEAREST_EVEN, Grid
from .bound import arithmetic
from .memory import Memory, read, write
from .rounding import with_constants
from .simd import LANES, broadcast, lanes, load, pointer, store
from .stacks import token_range
from .threads import parallel, serial, share


@serial
def _rotate_share(
    task: int, tasks: int, x: Memory, out: int, ends: int, stack: Stack, matrix: int, bfloat16: Grid
) -> None:
    rotation = pointer(matrix, np.float32)
    grid, run = with_constants(bfloat16, NEAREST_EVEN, False), np.empty(ROTATED * LANES, np.float32)
    for number in range(stack.matrices):
        start, stop = token_range(ends, number, stack.rows)
        if not stack.is_ragged:
            start, stop = number * stack.rows, number * stack.rows + (stack.rows if stop > start else 0)
        # Turning the tasks round evens out matrices of a single run.
        first, last = share((task + number) % tasks, tasks, (stop - start) // ROTATED)
        for top in range(start + first * ROTATED, start + last * ROTATED, ROTATED):
            for j in range(0, stack.columns, LANES):
                offset, count = top * stack.columns + j, stack.columns - j
                for i in range(ROTATED):
                    store(run, i * LANES, LANES, read(x, offset + i * stack.columns, count))
                for i in range(ROTATED):
                    total = lanes(np.float32, 0.0)
                    for k in range(ROTATED):
                        total = total + load(run, k * LANES, LANES) * broadcast(rotation, k * ROTATED + i)
                    write((out, 2), offset + i * stack.columns, count, arithmetic.round_nearest(total, grid))


@parallel
def rotate_stack(tasks: int, x: Memory, out: int, ends: int, stack: Stack, matrix: int, grid: Grid) -> None:
    """Writes each matrix that has tokens to `out`, rotated and rounded to bfloat16, whose grid this is."""
    if tasks == 1:
        _rotate_share(np.int64(0), tasks, x, out, ends, stack, matrix, grid)
    else:
        for task in prange(tasks):
            _rotate_share(np.int64(task), tasks, x, out, ends, stack, matrix, grid)
