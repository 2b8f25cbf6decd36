"""From a value to its stored element and back, in any kind of format. The rules of `arithmetic` apply."""

from typing import Any

from ...formats import NF4_LEVELS
from .arithmetic import (
    DIRECTED,
    DIVIDE_AND_SHIFT,
    FLOAT,
    INF,
    INTEGER,
    MULTIPLY,
    NEAREST_AWAY,
    NEAREST_EVEN,
    SHORT_NF4,
    STOCHASTIC,
    Grid,
    Lanes,
    round_to_grid,
    uniform,
)
from .primitives import divide, like, rint, unrolled, where

SHORT_NF4_LEVELS = tuple(round(level, 4) for level in NF4_LEVELS)  # as torchao has them


def clamp_to_range(x: Lanes, grid: Grid) -> Lanes:
    """Returns x held between the ends of a grid that saturates. NaN stays NaN."""
    lowest = like(x, grid.centre) - grid.clips_at
    x = where(x > grid.largest, grid.largest, x)
    return where(x < lowest, lowest, x)


def pick_neighbour(x: Lanes, below: Lanes, above: Lanes, grid: Grid, noise: Lanes) -> Lanes:
    """Returns `below` or `above`, as the grid rounds x.

    Under NEAREST_EVEN a tie goes down, since neither of two NF4 levels is even.
    """
    if grid.rounding == STOCHASTIC:
        up = like(x, uniform(noise[0], noise[1], noise[2])) * (above - below) < x - below
    elif grid.rounding == DIRECTED:
        direction = like(x, grid.direction)
        up = (x > below) & ((direction > 0) | ((direction == 0) & (x < 0)))
    elif grid.rounding == NEAREST_AWAY:
        up = (above - x < x - below) | ((above - x == x - below) & (x > 0))
    else:
        up = above - x < x - below
    return where(up, above, below)


def round_to_integer(x: Lanes, zero_point: Lanes, grid: Grid, noise: Lanes) -> Lanes:
    """Returns x rounded to an integer code, with the zero point added. That addition also turns −0 into 0."""
    shift = like(x, zero_point)
    if grid.scaling == DIVIDE_AND_SHIFT:
        x, shift = x + shift, like(x, 0.0)
    rounded = rint(x)
    if grid.rounding != NEAREST_EVEN:
        below = where(rounded > x, rounded - 1, rounded)
        rounded = pick_neighbour(x, below, below + 1, grid, noise)
    return clamp_to_range(rounded + shift, grid)


def nf4_level(x: Lanes, exact: float, short: float, grid: Grid) -> Lanes:
    """Returns one NF4 level in lanes like x: `short` on a SHORT_NF4 grid, and otherwise `exact`."""
    return where(like(x, grid.kind) == SHORT_NF4, like(x, short), like(x, exact))


def round_to_nf4(x: Lanes, grid: Grid, noise: Lanes) -> Lanes:
    x = clamp_to_range(x, grid)
    below, above = like(x, -1.0), nf4_level(x, NF4_LEVELS[1], SHORT_NF4_LEVELS[1], grid)
    level = above
    for code in unrolled(2, 16):
        following = nf4_level(x, NF4_LEVELS[code], SHORT_NF4_LEVELS[code], grid)
        reached = x >= level
        below, above, level = where(reached, level, below), where(reached, following, above), following
    # The ends are their own neighbours, and NaN is not between them either.
    return where(x < 1, pick_neighbour(x, below, above, grid, noise), x)


def round_element(x: Lanes, zero_point: Lanes, grid: Grid, noise: Lanes) -> Lanes:
    """Returns x rounded once to a grid of any kind.

    `noise` is the index and the key of stochastic rounding.
    """
    if grid.kind == FLOAT:
        element = round_to_grid(x, grid, noise[0], noise[1], noise[2])
    elif grid.kind == INTEGER:
        element = round_to_integer(x, zero_point, grid, noise)
    else:
        element = round_to_nf4(x, grid, noise)
    return element


def scale_value(x: Lanes, encode: Lanes, decode: Lanes, grid: Grid) -> Lanes:
    """Returns x in the format's units. Where scaling divides, a decode scale of 0 takes a finite x to 0."""
    if grid.scaling == MULTIPLY:  # noqa: SIM108 (the arithmetic branches in statements)
        scaled = x * encode
    else:
        scaled = divide(x, like(x, where(decode == 0, INF, decode)))
    return scaled


def quantize_value(x: Lanes, scales: Lanes, grid: Grid, noise: Lanes) -> Any:
    """Returns the stored element and the dequantised value."""
    encode, decode, zero_point, outer = scales
    element = round_element(scale_value(x, encode, decode, grid), zero_point, grid, noise)
    steps = element
    if grid.kind == INTEGER:
        steps = element - zero_point
    return element, steps * decode * outer
