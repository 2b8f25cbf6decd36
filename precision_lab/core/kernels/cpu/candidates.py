"""The loops that try several scales on a block."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange

from ..maths.arithmetic import NEAREST_EVEN, TWO_LEVEL, Grid, ScaleRule
from ..maths.candidates import PIECE
from .bound import arithmetic
from .memory import memory, read
from .rounding import as_plain_integers, has_plain_integers, with_constants
from .simd import (
    LANES,
    broadcast,
    evens,
    lane_max,
    lane_numbers,
    lane_sum,
    lanes,
    load,
    odds,
    pointer,
    store,
    where,
)
from .threads import ceil_div, inline, parallel, serial, share

PATCH = LANES * LANES  # 16 rows of an NVFP4 block's 16 columns


class ClippingJob(NamedTuple):
    """The blocks whose clipping ratios are tried, and where their errors go."""

    blocks: int  # this and the next two are addresses
    errors: int
    ranges: int  # for each block: its two ends, and the largest ratio to try
    block_count: int
    length: int
    step: float


@inline
def _squared_errors(values: Any, start: int, stop: int, scales: Any, grid: Grid) -> Any:
    total = lanes(np.float64, 0.0)
    for i in range(start, stop):
        total = arithmetic.add_squared_error(total, broadcast(values, i), scales, grid)
    return total


@serial
def _clipping_share(task: int, tasks: int, job: ClippingJob, rule: ScaleRule, grid: Grid) -> None:
    """Finds one task's share of the errors. Each lane tries one clipping ratio."""
    values, ranges = pointer(job.blocks, np.float32), pointer(job.ranges, np.float32)
    pieces, numbers = ceil_div(job.length, PIECE), lanes(np.float32, lane_numbers())
    first, last = share(task, tasks, job.block_count * pieces)
    for piece in range(first, last):
        block = piece // pieces
        ratios = arithmetic.clipping_ratio(broadcast(ranges, 3 * block + 2), job.step, numbers)
        scales = arithmetic.range_scales(
            ratios * ranges[3 * block], ratios * ranges[3 * block + 1], rule, grid
        )
        start = block * job.length + piece % pieces * PIECE
        stop = min(start + PIECE, (block + 1) * job.length)
        if has_plain_integers(grid):
            total = _squared_errors(values, start, stop, scales, as_plain_integers(grid))
        else:
            total = _squared_errors(values, start, stop, scales, grid)
        store(pointer(job.errors, np.float64), piece * LANES, LANES, total)


@parallel
def _clipping_errors(tasks: int, job: ClippingJob, rule: ScaleRule, grid: Grid) -> None:
    if tasks == 1:
        _clipping_share(np.int64(0), tasks, job, rule, grid)
    else:
        for task in prange(tasks):
            _clipping_share(np.int64(task), tasks, job, rule, grid)


def clipping_errors(
    blocks: torch.Tensor, errors: torch.Tensor, ranges: torch.Tensor, step: float, rule: ScaleRule, grid: Grid
) -> None:
    """Fills `errors` with the squared error of each piece of each block, under each candidate ratio."""
    count, length = blocks.shape
    job = ClippingJob(blocks.data_ptr(), errors.data_ptr(), ranges.data_ptr(), count, length, step)
    _clipping_errors(blocks.numel() * LANES, job, rule, grid)


class Nvfp4Job(NamedTuple):
    """The matrix whose NVFP4 scales are chosen, and where they go."""

    address: int
    itemsize: int
    rows: int
    columns: int
    transposed: bool  # whether x lies column by column
    height: int  # of a block
    amaxes: int  # the second level's, for each row. This and the next two are addresses.
    decodes: int
    encodes: int
    step_down: int  # between the scales of neighbouring blocks
    step_across: int


@inline
def _read_patch(scratch: Any, job: Nvfp4Job, top: int, left: int) -> None:
    """Copies 16×16 values to the start of the scratch: a vector for each column, with zeros past the edge."""
    x = job.address, job.itemsize
    if job.transposed:
        for j in range(LANES):
            count = job.rows - top if left + j < job.columns else 0
            store(scratch, j * LANES, LANES, read(x, (left + j) * job.rows + top, count))
        return
    for i in range(LANES):
        count = job.columns - left if top + i < job.rows else 0
        store(scratch, i * LANES, LANES, read(x, (top + i) * job.columns + left, count))
    for turn in range(4):  # each turn rotates the 8 bits of a value's index by one, so four transpose it
        source, target = turn % 2 * PATCH, (turn + 1) % 2 * PATCH
        for i in range(0, PATCH // 2, LANES):
            low, high = load(scratch, source + 2 * i, LANES), load(scratch, source + 2 * i + LANES, LANES)
            store(scratch, target + i, LANES, evens(low, high))
            store(scratch, target + PATCH // 2 + i, LANES, odds(low, high))


@inline
def _four_over_six(
    patch: Any, height: int, amax: Any, tensor_amax: Any, rule: ScaleRule, grid: Grid, scale_grid: Grid
) -> Any:
    """Returns the encode and decode scales that take each block's amax to 4 or to 6, whichever errs less."""
    four, six = arithmetic.four_and_six(amax, tensor_amax, rule, grid, scale_grid)
    to_four = arithmetic.two_level_encode(four, tensor_amax, rule, grid)
    to_six = arithmetic.two_level_encode(six, tensor_amax, rule, grid)
    error_four = error_six = lanes(np.float32, 0.0)
    for j in range(0, PATCH, LANES):
        x = load(patch, j, LANES)
        error_four = arithmetic.add_nvfp4_error(error_four, x, to_four, four, tensor_amax, rule, grid)
        error_six = arithmetic.add_nvfp4_error(error_six, x, to_six, six, tensor_amax, rule, grid)
    if height > 1:
        error_four = lanes(np.float32, lane_sum(error_four))
        error_six = lanes(np.float32, lane_sum(error_six))
    return where(error_four < error_six, to_four, to_six), where(error_four < error_six, four, six)


@serial
def _nvfp4_share(task: int, tasks: int, job: Nvfp4Job, rule: ScaleRule, grid: Grid, scale_grid: Grid) -> None:
    """Chooses one task's share of the scales, a patch at a time. Each lane is a row of the patch."""
    scratch, amaxes = np.empty(2 * PATCH, np.float32), pointer(job.amaxes, np.float32)
    decodes, encodes = pointer(job.decodes, np.float32), pointer(job.encodes, np.float32)
    grid = with_constants(grid, NEAREST_EVEN, True)
    scale_grid = with_constants(scale_grid, NEAREST_EVEN, True)
    down, across = ceil_div(job.rows, LANES), ceil_div(job.columns, LANES)
    first, last = share(task, tasks, down * across)
    for t in range(first, last):
        band, block = (t % down, t // down) if job.transposed else (t // across, t % across)
        top, amax = band * LANES, lanes(np.float32, 0.0)
        _read_patch(scratch, job, top, block * LANES)
        for j in range(0, PATCH, LANES):
            amax = arithmetic.larger_magnitude(amax, load(scratch, j, LANES))
        if job.height > 1:
            amax, tensor_amax = lanes(np.float32, lane_max(amax)), broadcast(amaxes, top)
            first_row, count = band, 1
        else:
            first_row, count = top, min(job.rows - top, LANES)
            tensor_amax = load(amaxes, top, count)
        if rule.kind == TWO_LEVEL:
            encode, decode = arithmetic.two_level_scales(amax, tensor_amax, rule, grid, scale_grid)
        else:
            encode, decode = _four_over_six(scratch, job.height, amax, tensor_amax, rule, grid, scale_grid)
        store(scratch, 0, LANES, decode)
        store(scratch, LANES, LANES, encode)
        for i in range(count):
            offset = (first_row + i) * job.step_down + block * job.step_across
            decodes[offset], encodes[offset] = scratch[i], scratch[LANES + i]


@parallel
def _nvfp4_scales(tasks: int, job: Nvfp4Job, rule: ScaleRule, grid: Grid, scale_grid: Grid) -> None:
    if tasks == 1:
        _nvfp4_share(np.int64(0), tasks, job, rule, grid, scale_grid)
    else:
        for task in prange(tasks):
            _nvfp4_share(np.int64(task), tasks, job, rule, grid, scale_grid)


def nvfp4_scales(
    x: torch.Tensor,
    planes: torch.Tensor,
    amaxes: torch.Tensor,
    height: int,
    rule: ScaleRule,
    grid: Grid,
    scale_grid: Grid,
) -> None:
    """Fills the two `planes` with each block's decode scale and encode scale."""
    (rows, columns), steps = x.shape, (planes.stride(1), planes.stride(2))
    addresses = amaxes.data_ptr(), planes[0].data_ptr(), planes[1].data_ptr()
    job = Nvfp4Job(*memory(x), rows, columns, not x.is_contiguous(), height, *addresses, *steps)
    _nvfp4_scales(x.numel(), job, rule, grid, scale_grid)
