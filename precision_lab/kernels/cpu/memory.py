"""Tensors as the CPU kernels see them: an address and the size of an element.

So one compiled kernel serves float32 and bfloat16 in every shape.
"""

from typing import Any

import numpy as np
import torch

from ..layout import Layout
from .simd import (
    bits,
    from_bits,
    lane_numbers,
    lanes,
    load,
    pointer,
    store,
)
from .threads import inline

Memory = tuple[int, int]


def memory(x: torch.Tensor) -> Memory:
    return x.data_ptr(), x.itemsize


@inline
def read(x: Memory, start: int, count: int) -> Any:
    if x[1] == 2:
        return from_bits(lanes(np.int32, load(pointer(x[0], np.int16), start, count)) << 16)
    return load(pointer(x[0], np.float32), start, count)


@inline
def write(x: Memory, start: int, count: int, values: Any) -> None:
    if x[1] == 2:
        store(pointer(x[0], np.int16), start, count, bits(values) >> 16)
    else:
        store(pointer(x[0], np.float32), start, count, values)


@inline
def positions(layout: Layout, row: int, column: int) -> Any:
    return lane_numbers() * layout.column_step + (row * layout.row_step + column * layout.column_step)
