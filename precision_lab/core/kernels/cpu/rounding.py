"""The loop that scales and rounds a row, where most of the time goes."""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..maths.arithmetic import DIVIDE, FLOAT, INTEGER, MULTIPLY, NEAREST_EVEN, STOCHASTIC, Grid
from .bound import arithmetic
from .memory import Memory, Noise, noise_at, read, write
from .simd import LANES, broadcast, lanes, load, pointer, prefetch, store
from .threads import inline, serial

AHEAD = 1 << 13  # bytes. The next rows of a weight come from memory while this one is rounded.


class RowAddresses(NamedTuple):
    """Where a run of values lies, and where its results go. A plain address points to float32."""

    x: Memory
    length: int
    encodes: int
    decodes: int
    zero_points: int  # at address 0, there are none
    outers: int  # at address 0, all blocks share one
    span: int  # how many values share a scale
    values: int
    elements: Memory  # at address 0, they are not kept


@inline
def with_constants(grid: Grid, rounding: int, saturates: bool) -> Grid:
    """Returns the grid with these settings as constants, so that a loop over it compiles with no branch.

    It is only for a floating-point format that has a −0.
    """
    clips_at = 1.0 if saturates else -1.0  # rounding reads only its sign
    limits = grid.min_normal, grid.eps, grid.half_steps, grid.largest, grid.overflow
    return Grid(rounding, 0.0, *limits, clips_at, -1.0, 0.0, FLOAT, MULTIPLY)


@inline
def has_plain_integers(grid: Grid) -> bool:
    """Returns whether the grid is of integers, which are divided by their scale and rounded to even."""
    return grid.kind == INTEGER and grid.rounding == NEAREST_EVEN and grid.scaling == DIVIDE


@inline
def as_plain_integers(grid: Grid) -> Grid:
    """Returns a grid that `has_plain_integers` with its settings as constants, as `with_constants` does."""
    limits = grid.min_normal, grid.eps, grid.half_steps, grid.largest, grid.overflow
    return Grid(NEAREST_EVEN, 0.0, *limits, grid.clips_at, 0.0, grid.centre, INTEGER, DIVIDE)


@inline
def scale_address(scales: int, block: int) -> int:
    """Returns the address of a block's scale. Scales that do not exist stay at address 0."""
    return scales + 4 * block if scales else 0


@inline
def _round_vector(row: RowAddresses, i: int, count: int, scales: Any, grid: Grid, noise: Noise) -> None:
    prefetch(row.x[0] + i * row.x[1] + AHEAD)
    element, value = arithmetic.quantize_value(read(row.x, i, count), scales, grid, noise_at(noise, i))
    store(pointer(row.values, np.float32), i, count, value)
    if row.elements[0]:
        write(row.elements, i, count, element)


@inline
def _round_whole_vectors(row: RowAddresses, outer: Any, grid: Grid, noise: Noise) -> int:
    """Returns how many values it has rounded.

    It rounds the row's whole vectors if each has one scale, or a scale for each lane, and otherwise none.
    """
    encodes, decodes = pointer(row.encodes, np.float32), pointer(row.decodes, np.float32)
    span, i, whole, zero = row.span, 0, row.length - row.length % LANES, lanes(np.float32, 0.0)
    if span == 1:
        while i < whole:
            scales = load(encodes, i, LANES), load(decodes, i, LANES), zero, outer
            _round_vector(row, i, LANES, scales, grid, noise)
            i += LANES
    elif span >= row.length or (span >= LANES and span & (span - 1) == 0):
        shift = 62 if span >= row.length else trailing_zeros(span)
        while i < whole:
            scales = broadcast(encodes, i >> shift), broadcast(decodes, i >> shift), zero, outer
            _round_vector(row, i, LANES, scales, grid, noise)
            i += LANES
    return i


@inline
def _scales_at(address: int, span: int, block: int, i: int, count: int) -> Any:
    scales = pointer(address, np.float32)
    return load(scales, i, count) if span == 1 else broadcast(scales, block)


@serial
def round_row(row: RowAddresses, outer: Any, grid: Grid, noise: Noise) -> None:
    """Scales and rounds a run of values, and stores the results."""
    span, i, zero_point = row.span, 0, lanes(np.float32, 0.0)
    if not row.zero_points and not row.outers:  # the settings of the presets have loops of their own
        is_float, saturates = grid.unsigned < 0 and grid.scaling == MULTIPLY, grid.clips_at > 0
        if is_float and saturates and grid.rounding == NEAREST_EVEN:
            i = _round_whole_vectors(row, outer, with_constants(grid, NEAREST_EVEN, True), noise)
        elif is_float and grid.rounding == NEAREST_EVEN:
            i = _round_whole_vectors(row, outer, with_constants(grid, NEAREST_EVEN, False), noise)
        elif is_float and saturates and grid.rounding == STOCHASTIC:
            i = _round_whole_vectors(row, outer, with_constants(grid, STOCHASTIC, True), noise)
        elif has_plain_integers(grid):
            i = _round_whole_vectors(row, outer, as_plain_integers(grid), noise)
    block = i // span
    end = row.length if span == 1 else min((block + 1) * span, row.length)
    while i < row.length:
        at = span, block, i, end - i
        if row.zero_points:
            zero_point = _scales_at(row.zero_points, *at)
        if row.outers:
            outer = _scales_at(row.outers, *at)
        scales = _scales_at(row.encodes, *at), _scales_at(row.decodes, *at), zero_point, outer
        _round_vector(row, i, end - i, scales, grid, noise)
        i += LANES
        if i >= end:
            i, end, block = end, min(end + span, row.length), block + 1
