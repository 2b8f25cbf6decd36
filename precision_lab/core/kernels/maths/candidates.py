"""Scales that take more than a block's amax, and the errors that choose among them.

The rules of `arithmetic` apply. Each lane adds up its own error, one value after another, so that every
driver makes the same choice.
"""

from typing import Any

from .arithmetic import (
    AFFINE,
    DIVIDE_AND_SHIFT,
    INF,
    LEAST_SQUARES,
    Grid,
    Lanes,
    ScaleRule,
    derive_scales,
    outer_amax,
    outer_encode_scale,
    round_nearest,
    step_scales,
)
from .elements import clamp_to_range, quantize_value
from .primitives import absolute, divide, like, maximum, minimum, no_index, rint, where, widen

CANDIDATES = 16  # clipping ratios that one pass tries
PIECE = 128  # one lane adds up the errors of this many values of a block
NVFP4_BLOCK = 16


def range_scales(low: Lanes, high: Lanes, rule: ScaleRule, grid: Grid) -> Any:
    """Returns the `scales` of `quantize_value` for blocks that span low ≤ 0 ≤ high, with one level."""
    zero_point = like(high, 0.0)
    if rule.kind == AFFINE:
        encode, decode = step_scales(high - low, rule)
        lowest, steps = like(high, grid.centre) - grid.clips_at, divide(low, decode)
        if grid.scaling == DIVIDE_AND_SHIFT:  # noqa: SIM108
            rounded = rint(lowest - steps)
        else:
            rounded = lowest - rint(steps)
        zero_point = clamp_to_range(rounded + zero_point, grid)
    else:
        encode, decode = derive_scales(maximum(absolute(low), high), 0.0, rule, grid, grid)
    return encode, decode, zero_point, like(high, 1.0)


def clipping_ratio(largest: Lanes, step: Lanes, number: Lanes) -> Lanes:
    """Returns the share of a block's range that the candidate with this number keeps."""
    return minimum(largest - number * step, 1.0)


def add_squared_error(total: Lanes, x: Lanes, scales: Lanes, grid: Grid) -> Lanes:
    """Returns the total plus x's squared error under these scales.

    It works in float64, where no square overflows. An x that is not finite adds nothing.
    """
    x = where(absolute(x) < INF, x, 0.0)
    error = widen(quantize_value(x, scales, grid, (no_index(x), 0, 0))[1]) - widen(x)
    return total + error * error


def four_and_six(amax: Lanes, tensor_amax: Lanes, rule: ScaleRule, grid: Grid, scale_grid: Grid) -> Any:
    """Returns the decode scales that take amax to 4 and to 6, computed in Transformer Engine's order."""
    to_six = divide(amax, like(amax, grid.largest)) * outer_encode_scale(tensor_amax, rule, grid)
    return round_nearest(to_six * 1.5, scale_grid), round_nearest(to_six, scale_grid)


def add_nvfp4_error(
    total: Lanes, x: Lanes, encode: Lanes, decode: Lanes, tensor_amax: Lanes, rule: ScaleRule, grid: Grid
) -> Lanes:
    """Returns the total plus x's absolute or squared error, by which four-over-six chooses.

    NaN adds nothing.
    """
    x = where(x == x, x, 0.0)
    value = round_nearest(x * encode, grid) * decode * outer_amax(tensor_amax, rule)
    error = absolute(divide(value, like(x, grid.largest) * rule.scale_max) - x)
    if rule.kind == LEAST_SQUARES:
        error = error * error
    return total + error
