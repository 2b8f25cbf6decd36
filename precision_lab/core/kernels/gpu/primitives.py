"""The primitives of the arithmetic, in Triton."""

from typing import Any

import triton
import triton.language as tl

# Triton looks up the names in the annotations of arguments, and allows only its own.
Lanes: Any = tl.tensor

unrolled = range if triton.knobs.runtime.interpret else tl.static_range


@triton.jit
def where(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return tl.where(condition, a, b)


@triton.jit
def floor(x: Lanes) -> Lanes:
    return tl.floor(x)


@triton.jit
def bits(x: Lanes) -> Lanes:
    if x.dtype == tl.float64:  # noqa: SIM108 (only a statement lets the type differ between branches)
        result = x.to(tl.int64, bitcast=True)
    else:
        result = x.to(tl.int32, bitcast=True)
    return result


@triton.jit
def from_bits(x: Lanes) -> Lanes:
    if x.dtype == tl.int64:  # noqa: SIM108
        result = x.to(tl.float64, bitcast=True)
    else:
        result = x.to(tl.float32, bitcast=True)
    return result


@triton.jit
def like(x: Lanes, value: Lanes) -> Lanes:
    return tl.where(True, value, x).to(x.dtype)


@triton.jit
def no_index(x: Lanes) -> Lanes:
    return tl.zeros(x.shape, tl.int32)


@triton.jit
def widen(x: Lanes) -> Lanes:
    return x.to(tl.float64)


@triton.jit
def absolute(x: Lanes) -> Lanes:
    return tl.abs(x)


@triton.jit
def minimum(a: Lanes, b: Lanes) -> Lanes:
    return tl.where(a < b, a, b)


@triton.jit
def maximum(a: Lanes, b: Lanes) -> Lanes:
    return tl.where(a > b, a, b)


@triton.jit
def divide(a: Lanes, b: Lanes) -> Lanes:
    return tl.div_rn(a, b)


@triton.jit
def trunc(x: Lanes) -> Lanes:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def rint(x: Lanes) -> Lanes:
    """Returns x rounded to an integer, with ties to even.

    The interpreter has no libdevice, so an addition rounds.
    """
    magnitude, shift = tl.abs(x), like(x, 2.0**x.dtype.fp_mantissa_width)
    rounded = tl.where(magnitude < shift, (magnitude + shift) - shift, magnitude)
    return from_bits(bits(rounded) | (bits(x) ^ bits(magnitude)))
