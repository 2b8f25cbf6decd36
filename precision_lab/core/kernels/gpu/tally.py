"""The statistics of a tile."""

import torch
import triton
import triton.language as tl

from ..jobs import SCALE
from ..layout import Layout
from ..maths.arithmetic import Grid
from .bound import arithmetic
from .launching import launch, memory, read
from .primitives import Lanes, absolute, bits, from_bits, like, maximum
from .tiles import TILE, WARPS, locate, tiling


@triton.jit
def amax_of(x: Lanes, axis: tl.constexpr = None) -> Lanes:
    """Returns the largest magnitude, and keeps the axis. Triton's `max` skips NaN, unless all are NaN."""
    largest = tl.max(absolute(x), axis, keep_dims=axis is not None)
    return maximum(largest, like(largest, 0.0))


@triton.jit
def _tally_in_turn(held: Lanes, grid: Grid, counts: Lanes, sums: Lanes, members: tl.constexpr) -> Lanes:
    """Returns what `tally` does, adding one member of each vector at a time to spare the registers."""
    if members == 1:
        counts, sums = arithmetic.tally(held[0], held[1], held[2], grid, counts, sums)
    else:
        halves = [x.reshape(x.numel // 2, 2).split() for x in held]
        counts, sums = _tally_in_turn([half[0] for half in halves], grid, counts, sums, members // 2)
        counts, sums = _tally_in_turn([half[1] for half in halves], grid, counts, sums, members // 2)
    return counts, sums


@triton.jit
def _tally(x: Lanes, element: Lanes, value: Lanes, grid: Grid, vector: tl.constexpr) -> Lanes:
    """Returns the three counts and the five sums, in order. A thread holds `vector` neighbours.

    Joined, they take one reduction across the warps.
    """
    zero = tl.zeros((x.numel // vector,), tl.float32)
    held = [y.reshape(y.numel) for y in (x, element, value)]
    counts, sums = _tally_in_turn(held, grid, (zero, zero, zero), (zero, zero, zero, zero, zero), vector)
    even = tl.join(tl.join(counts[0], sums[1]), tl.join(counts[2], sums[3]))
    odd = tl.join(tl.join(counts[1], sums[2]), tl.join(sums[0], sums[4]))
    return tl.sum(tl.join(even, odd).reshape(zero.numel, 8), 0)


@triton.jit
def _tally_any_values(x: Lanes, element: Lanes, value: Lanes, grid: Grid, vector: tl.constexpr) -> Lanes:
    """Returns what `tally_tile` does, also if a value, or its square, is beyond float32's range."""
    none, k = tl.zeros(x.shape, tl.int32), tl.arange(0, 8)
    x, value, special = arithmetic.set_aside(x, value, (none, none))
    # A power of two takes the largest magnitude to about 2^31.
    power = arithmetic.binade(amax_of(maximum(absolute(x), absolute(value)))) * 2.0**-30
    power = maximum(power, like(power, arithmetic.FLOAT32_MIN_NORMAL))
    gain, unit = from_bits(bits(like(power, arithmetic.INF)) - bits(power)), power.to(tl.float64) * 0.5
    totals = _tally(x * gain, element, value * gain, grid, vector).to(tl.float64)
    both = tl.sum(special[0] + (special[1] << 16)).to(tl.int64)
    totals *= tl.where(k < 3, 1.0, tl.where(k == 4, unit, unit * unit))
    return totals, (both & 0xFFFF) + (both >> 16 << 32)


@triton.jit
def tally_tile(
    x: Lanes, element: Lanes, value: Lanes, inside: Lanes, amax: Lanes, grid: Grid, vector: tl.constexpr
) -> Lanes:
    """Returns the counts and the sums of `tally` in float64, and the two counts of `set_aside` in one int64.

    Outside the matrix, inputs must be 0, and values 0 or NaN. `amax` may be that of more than this tile.
    """
    narrow = _tally(x, element, value, grid, vector)
    totals, special = narrow.to(tl.float64), tl.zeros((), tl.int64)
    if not arithmetic.float32_suffices(amax, tl.sum(tl.abs(narrow))):
        totals, special = _tally_any_values(x, element, tl.where(inside, value, 0.0), grid, vector)
    return totals, special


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


@triton.jit
def add_row_squares(sums: Lanes, x: Lanes, errors: Lanes, has_row: Lanes) -> None:
    """Adds the squares of each row's inputs and of its errors to the two float64 that `sums` has for it."""
    # A power of two takes each row to about 2, so that a small row's squares do not vanish in float32.
    power = arithmetic.binade(amax_of(x, 1))
    power = maximum(power, like(power, arithmetic.FLOAT32_MIN_NORMAL))
    gain, unit = from_bits(bits(like(power, arithmetic.INF)) - bits(power)), power.to(tl.float64) * 0.5
    x, errors = x * gain, errors * gain
    squares = tl.join(tl.sum(x * x, 1), tl.sum(errors * errors, 1)).to(tl.float64)
    tl.atomic_add(sums + tl.arange(0, 2)[None, :], squares * unit * unit, has_row, sem="relaxed")


@triton.jit
def _measure(totals: Lanes, stored: Lanes, axes: Lanes, grid: Grid, shape: tl.constexpr) -> None:
    offsets = locate(tl.program_id(0), axes, shape)
    exact, element, value = [read(x, offsets.offset, offsets.inside) for x in stored]
    amax = amax_of(exact)
    add_totals(totals, *tally_tile(exact, element, value, offsets.inside, amax, grid, shape[3]), amax)


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> torch.Tensor:
    tiles = tiling(Layout(1, x.numel(), x.numel(), 1), (1, TILE))
    totals, stored = x.new_zeros(SCALE, dtype=torch.float64), (memory(x), memory(elements), memory(values))
    launch(_measure, tiles.programs, totals, stored, tiles.axes, grid, tiles.shape, num_warps=WARPS)
    return totals
