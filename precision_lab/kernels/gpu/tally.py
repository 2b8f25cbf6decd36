"""The statistics of a tile."""

import torch
import triton
import triton.language as tl

from ..arithmetic import Grid
from ..jobs import SCALE
from ..layout import Layout
from .bound import arithmetic
from .launching import launch, memory, read
from .primitives import Lanes, absolute, bits, from_bits, like, maximum
from .tiles import TILE, WARPS, locate, tiling


@triton.jit
def tally_tile(x: Lanes, element: Lanes, value: Lanes, grid: Grid) -> Lanes:
    """Returns the counts and sums of `tally` in float64, the two counts of `set_aside` as one, and the amax.

    Inputs and values must be 0 outside the matrix.
    """
    amax, none = tl.max(arithmetic.larger_magnitude(like(x, 0.0), x)), tl.zeros(x.shape, tl.int32)
    x, value, special = arithmetic.set_aside(x, value, (none, none))
    # A power of two takes the largest magnitude to 2^31, where no square that matters leaves float32's range.
    power = arithmetic.binade(tl.max(maximum(absolute(x), absolute(value)))) * 2.0**-30
    power = maximum(power, like(power, arithmetic.FLOAT32_MIN_NORMAL))
    gain, zero = from_bits(bits(like(power, arithmetic.INF)) - bits(power)), like(x, 0.0)
    counts, sums = arithmetic.tally(
        x * gain, element, value * gain, grid, (zero, zero, zero), (zero, zero, zero, zero, zero)
    )
    # Joined, they take one reduction across the warps.
    even = tl.join(tl.join(counts[0], sums[1]), tl.join(counts[2], sums[3]))
    odd = tl.join(tl.join(counts[1], sums[2]), tl.join(sums[0], sums[4]))
    narrow, k, unit = (
        tl.sum(tl.join(even, odd).reshape(x.numel, 8), 0),
        tl.arange(0, 8),
        power.to(tl.float64) * 0.5,
    )
    totals = narrow.to(tl.float64) * tl.where(k < 3, 1.0, tl.where(k == 4, unit, unit * unit))
    both = tl.sum(special[0] + (special[1] << 16))
    return totals, (both & 0xFFFF).to(tl.int64) + ((both >> 16).to(tl.int64) << 32), amax


@triton.jit
def raise_to(largest: Lanes, magnitude: Lanes) -> None:
    """Raises a float64 in memory to this magnitude. Magnitudes are ordered as their bits are."""
    tl.atomic_max(largest.to(tl.pointer_type(tl.int64)), bits(magnitude.to(tl.float64)), sem="relaxed")


@triton.jit
def add_totals(row: Lanes, totals: Lanes, special: Lanes, amax: Lanes) -> None:
    """Adds what `tally_tile` has found to a row of `Totals`, which all the programs share."""
    k = tl.arange(0, 8)
    tl.atomic_add(row + tl.where(k < 3, k, k + 2), totals, sem="relaxed")
    if special != 0:
        tl.atomic_add(row + 3, (special & 0xFFFFFFFF).to(tl.float64), sem="relaxed")
        tl.atomic_add(row + 4, (special >> 32).to(tl.float64), sem="relaxed")
    raise_to(row + 10, amax)


def zero_totals(x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros(SCALE, dtype=torch.float64)


@triton.jit
def _measure(totals: Lanes, stored: Lanes, axes: Lanes, grid: Grid, shape: tl.constexpr) -> None:
    offsets = locate(tl.program_id(0), axes, shape)
    exact, element, value = [read(x, offsets.offset, offsets.inside) for x in stored]
    add_totals(totals, *tally_tile(exact, element, value, grid))


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> torch.Tensor:
    tiles = tiling(Layout(1, x.numel(), x.numel(), 1), (1, TILE))
    totals, stored = zero_totals(x), (memory(x), memory(elements), memory(values))
    launch(_measure, tiles.programs, totals, stored, tiles.axes, grid, tiles.shape, num_warps=WARPS)
    return totals
