"""The loop that adds up `quantize`'s statistics."""

from typing import Any

import numpy as np
import torch

from ..jobs import SCALE
from ..maths.arithmetic import Grid
from .bound import arithmetic
from .memory import Memory, memory, read, top_half
from .simd import (
    LANES,
    any_lane,
    lane_max,
    lane_sum,
    lanes,
    like,
    load,
    never_inline,
    pointer,
    prefetch,
    stack_integers,
)
from .threads import compiled, inline, serial

TILE = 1 << 14  # elements; a tile is read twice and should still be in cache the second time
RUN = 1 << 11  # about this many elements are summed in float32 before the sum moves to float64
MOST_VECTORS = 2 * RUN // LANES
INT16_MIN = -(2**15)


@inline
def _add_up(totals: Any, counts: Any, sums: Any, amax: float) -> None:
    for k in range(5):
        totals[k] += lane_sum(counts[k])
        totals[5 + k] += lane_sum(sums[k])
    totals[10] = max(totals[10], amax)


@inline
def _read_all(x: Memory, elements: Memory, values: int, i: int, count: int) -> Any:
    return read(x, i, count), read(elements, i, count), read((values, 4), i, count)


@inline
def _prefetch(x: Memory, elements: Memory, values: int, i: int) -> None:
    """Fetches what the next loops will read and write. A tally only computes, so the memory is idle."""
    prefetch(x[0] + (i + TILE) * x[1])
    prefetch(values + (i + RUN) * 4)
    prefetch(elements[0] + (i + RUN) * elements[1])


@serial
def _tally_rounded(
    deferred: Any, x: Memory, elements: Memory, values: int, start: int, stop: int, grid: Grid
) -> Any:
    """Returns the amax, the sums of the vectors that were merely rounded, and the count of the others.

    The others have a 0, a subnormal or the largest element, and their starts are written to `deferred`.
    """
    never_inline()
    zero = lanes(np.float32, 0.0)
    amax, sums, waiting = zero, (zero, zero, zero, zero, zero), 0
    # The top 16 bits of an element are enough. This offset wraps what is below the range to above it.
    offset = INT16_MIN - top_half(like(zero, grid.min_normal))
    limit = top_half(like(zero, grid.largest)) + offset - 1
    for i in range(start, stop, LANES):
        _prefetch(x, elements, values, i)
        exact, element, value = _read_all(x, elements, values, i, LANES)
        amax = arithmetic.larger_magnitude(amax, exact)
        stored = load(pointer(elements[0], np.int16), i, LANES) if elements[1] == 2 else top_half(element)
        if any_lane((stored & 0x7FFF) + offset > limit) or any_lane(value == 0):
            deferred[waiting], waiting = i, waiting + 1
        else:
            sums = arithmetic.tally_rounded(exact, value, sums)
    return amax, sums, waiting


@serial
def tally_run(
    totals: Any, x: Memory, elements: Memory, values: int, start: int, stop: int, grid: Grid
) -> None:
    """Adds at most 2 × RUN values to the totals."""
    no_count, wide_zero = lanes(np.int32, 0), lanes(np.float64, 0.0)
    deferred, counts = stack_integers(MOST_VECTORS), (no_count, no_count, no_count)
    # In a format with few binades, such as FP4, nearly every vector needs the full tally.
    whole = stop - (stop - start) % LANES if grid.largest > 64 * grid.min_normal else start
    amax, sums, waiting = _tally_rounded(deferred, x, elements, values, start, whole, grid)
    for j in range(waiting):
        exact, element, value = _read_all(x, elements, values, deferred[j], LANES)
        counts, sums = arithmetic.tally(exact, element, value, grid, counts, sums)
    for i in range(whole, stop, LANES):
        _prefetch(x, elements, values, i)
        exact, element, value = _read_all(x, elements, values, i, stop - i)
        amax = arithmetic.larger_magnitude(amax, exact)
        counts, sums = arithmetic.tally(exact, element, value, grid, counts, sums)
    if arithmetic.float32_suffices(lane_max(amax), lane_sum(sums[0] + sums[2] + sums[3] + sums[4])):
        _add_up(totals, (*counts, no_count, no_count), sums, lane_max(amax))
        return
    counts = (no_count, no_count, no_count)
    special = (no_count, no_count)
    wide_sums = (wide_zero, wide_zero, wide_zero, wide_zero, wide_zero)
    for i in range(start, stop, LANES):
        exact, element, value = _read_all(x, elements, values, i, stop - i)
        exact, value, special = arithmetic.set_aside(exact, value, special)
        counts, wide_sums = arithmetic.tally(exact, element, value, grid, counts, wide_sums)
    _add_up(totals, counts + special, wide_sums, lane_max(amax))


@compiled
def _measure(x: Memory, elements: Memory, values: int, size: int, grid: Grid) -> Any:
    totals = np.zeros(SCALE)
    for start in range(0, size, RUN):
        tally_run(totals, x, elements, values, start, min(start + RUN, size), grid)
    return totals


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> Any:
    return _measure(memory(x), memory(elements), values.data_ptr(), x.numel(), grid)
