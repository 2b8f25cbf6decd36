"""The statistics of a tile."""

import torch
import triton
import triton.language as tl

from ..arithmetic import Grid
from . import TILE, arithmetic, launch, read
from .primitives import Lanes, like


@triton.jit
def _tally(x: Lanes, element: Lanes, value: Lanes, grid: Grid, zero: Lanes, totals: Lanes) -> Lanes:
    none = tl.zeros(x.shape, tl.int32)
    counts, sums = arithmetic.tally(
        x, element, value, grid, (none, none, none), (zero, zero, zero, zero, zero)
    )
    for k in tl.static_range(3):
        tl.store(totals + k, tl.sum(counts[k]))
    squares = tl.zeros((), zero.dtype)
    for k in tl.static_range(5):
        total = tl.sum(sums[k])
        tl.store(totals + 5 + k, total)
        squares += tl.abs(total)
    return squares


@triton.jit
def tally_tile(exact: Lanes, element: Lanes, value: Lanes, inside: Lanes, grid: Grid, totals: Lanes) -> None:
    """Fills this program's row of totals."""
    tile_amax = tl.max(arithmetic.larger_magnitude(like(exact, 0.0), exact))
    totals += tl.program_id(0).to(tl.int64) * 11
    tl.store(totals + 10, tile_amax)
    value = tl.where(inside, value, 0.0)
    if not arithmetic.float32_suffices(
        tile_amax, _tally(exact, element, value, grid, like(exact, 0.0), totals)
    ):
        none = tl.zeros(exact.shape, tl.int32)
        exact, value, special = arithmetic.set_aside(exact, value, (none, none))
        tl.store(totals + 3, tl.sum(special[0]))
        tl.store(totals + 4, tl.sum(special[1]))
        _tally(exact, element, value, grid, tl.zeros(exact.shape, tl.float64), totals)


def empty_totals(x: torch.Tensor, programs: int) -> torch.Tensor:
    return x.new_zeros(programs, 11, dtype=torch.float64)


def merged(totals: torch.Tensor) -> torch.Tensor:
    return torch.cat([totals[:, :-1].sum(0), totals[:, -1:].amax(0)])


@triton.jit
def _measure(
    x: Lanes, elements: Lanes, values: Lanes, totals: Lanes, count: Lanes, grid: Grid, size: tl.constexpr
) -> None:
    offset = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    inside = offset < count
    exact, element, value = (
        read(x + offset, inside),
        read(elements + offset, inside),
        read(values + offset, inside),
    )
    tally_tile(exact, element, value, inside, grid, totals)


def measure(x: torch.Tensor, elements: torch.Tensor, values: torch.Tensor, grid: Grid) -> torch.Tensor:
    totals = empty_totals(x, triton.cdiv(x.numel(), TILE))
    launch(_measure, len(totals), x, elements, values, totals, x.numel(), grid, TILE)
    return merged(totals)
