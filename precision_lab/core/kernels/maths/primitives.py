"""The primitives that the arithmetic is written over, defined in NumPy.

`cpu.simd` and `gpu.primitives` give the same names the same meaning on the CPU and the GPU. A plain Python
number takes the type of the lanes that it meets.
"""

from typing import Any

import numpy as np

absolute, floor, rint, trunc, where = np.abs, np.floor, np.rint, np.trunc, np.where
divide = np.divide  # correctly rounded, which `/` is not on a GPU
unrolled = range  # a loop whose counter is a constant in each turn
minimum, maximum = np.fmin, np.fmax  # a NaN first argument gives the second, which must not be NaN


def bits(x: Any) -> Any:
    """Returns the signed integers with the same bits as these floats."""
    return x.view(f"i{x.itemsize}")


def from_bits(x: Any) -> Any:
    return x.view(f"f{x.itemsize}")


def like(x: Any, value: Any) -> Any:
    """Returns the value, in lanes of the same type and shape as x."""
    return np.full_like(x, value)


def widen(x: Any) -> Any:
    return x.astype(np.float64)


def no_index(x: Any) -> Any:
    """Returns int32 zeros in the shape of x."""
    return np.zeros_like(x, np.int32)
