"""The loop that adds up `quantize`'s statistics."""

from typing import Any

import numpy as np
import torch

from ..arithmetic import Grid
from . import arithmetic
from .memory import Memory, memory, read
from .simd import (
    LANES,
    any_lane,
    lane_max,
    lane_sum,
    lanes,
    prefetch,
)
from .threads import compiled, inline, serial

TILE = 1 << 14  # elements; a tile is read twice and should still be in cache the second time
RUN = 1 << 11  # elements that are summed in float32, about, before the sum moves to float64
TOTALS = 11


@inline
def _add_up(totals: Any, counts: Any, sums: Any, amax: float) -> None:
    for k in range(5):
        totals[k] += lane_sum(counts[k])
        totals[5 + k] += lane_sum(sums[k])
    totals[10] = max(totals[10], amax)


@serial
def tally_run(
    totals: Any, x: Memory, elements: Memory, values: Memory, start: int, stop: int, grid: Grid
) -> None:
    none, zero, wide = lanes(np.int32, 0), lanes(np.float32, 0.0), lanes(np.float64, 0.0)
    amax, counts, sums = zero, (none, none, none), (zero, zero, zero, zero, zero)
    for i in range(start, stop, LANES):
        # This loop only computes, so it is the time to fetch what the next loops will read and write.
        prefetch(x[0] + (i + TILE) * x[1])
        prefetch(values[0] + (i + RUN) * values[1])
        prefetch(elements[0] + (i + RUN) * elements[1])
        exact = read(x, i, stop - i)
        amax = arithmetic.larger_magnitude(amax, exact)
        element, value = read(elements, i, stop - i), read(values, i, stop - i)
        if any_lane(arithmetic.needs_full_tally(element, value, grid)):
            counts, sums = arithmetic.tally(exact, element, value, grid, counts, sums)
        else:
            sums = arithmetic.tally_rounded(exact, value, sums)
    if arithmetic.float32_suffices(lane_max(amax), lane_sum(sums[0] + sums[2] + sums[3] + sums[4])):
        _add_up(totals, (*counts, none, none), sums, lane_max(amax))
        return
    counts, special, wide_sums = (none, none, none), (none, none), (wide, wide, wide, wide, wide)
    for i in range(start, stop, LANES):
        exact, value, special = arithmetic.set_aside(read(x, i, stop - i), read(values, i, stop - i), special)
        counts, wide_sums = arithmetic.tally(
            exact, read(elements, i, stop - i), value, grid, counts, wide_sums
        )
    _add_up(totals, counts + special, wide_sums, lane_max(amax))


@compiled
def _measure(x: Memory, elements: Memory, values: Memory, size: int, grid: Grid) -> Any:
    totals = np.zeros(TOTALS)
    for start in range(0, size, RUN):
        tally_run(totals, x, elements, values, start, min(start + RUN, size), grid)
    return totals


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> Any:
    return _measure(memory(x), memory(elements), memory(values), x.numel(), grid)
