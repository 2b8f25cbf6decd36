"""Tensors as the CPU kernels see them: an address and the size of an element.

So one compiled kernel serves float32 and bfloat16 in every shape.
"""

from typing import Any

import numpy as np
import torch

from ..layout import Layout, Pair
from .simd import bits, from_bits, lane_numbers, lanes, load, pointer, store
from .threads import inline

Memory = tuple[int, int]  # an address, and the bytes in an element
# For stochastic rounding: a run's first position in the tensor, the step between its values, and the key.
Noise = tuple[int, int, int, int]


def memory(x: torch.Tensor) -> Memory:
    return x.data_ptr(), x.itemsize


@inline
def read(x: Memory, start: int, count: int) -> Any:
    """Returns up to `count` float32 or bfloat16 values as float32 lanes. The other lanes are zero."""
    if x[1] == 2:
        return from_bits(lanes(np.int32, load(pointer(x[0], np.int16), start, count)) << 16)
    return load(pointer(x[0], np.float32), start, count)


@inline
def top_half(x: Any) -> Any:
    """Returns the first 16 bits of float32 lanes, which are all of a bfloat16."""
    return lanes(np.int16, bits(x) >> 16)


@inline
def write(x: Memory, start: int, count: int, values: Any) -> None:
    if x[1] == 2:
        store(pointer(x[0], np.int16), start, count, top_half(values))
    else:
        store(pointer(x[0], np.float32), start, count, values)


@inline
def advanced(x: Memory, count: int) -> Memory:
    """Returns the memory that starts `count` elements later."""
    return x[0] + count * x[1], x[1]


@inline
def noise_from(layout: Layout, row: int, column: int, key: Pair) -> Noise:
    return row * layout.row_step + column * layout.column_step, layout.column_step, key[0], key[1]


@inline
def noise_at(noise: Noise, i: int) -> Any:
    """Returns the index and the key of stochastic rounding, for the vector that starts i values on."""
    return lane_numbers() * noise[1] + (noise[0] + i * noise[1]), noise[2], noise[3]
