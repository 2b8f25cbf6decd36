"""The CPU driver of `cast` and `quantize`: Numba loops around the arithmetic.

A tensor arrives as its address and the size of an element, so one compiled kernel serves float32 and
bfloat16 in every shape.
"""

from typing import Any

import numpy as np
import torch
from numba import prange

from . import simd
from .arithmetic import FIXED, TWO_LEVEL, Grid, ScaleRule
from .bind import bind
from .layout import Layout
from .simd import (
    LANES,
    bits,
    broadcast,
    from_bits,
    lane_max,
    lane_numbers,
    lane_sum,
    lanes,
    load,
    pointer,
    store,
)
from .threads import ceil_div, inline, parallel, serial, share

Memory = tuple[int, int]
Pair = tuple[int, int]

TILE = 1 << 14  # elements; a tile is read twice and should still be in cache the second time
RUN = 1 << 11  # elements that are summed in float32, about, before the sum moves to float64
TOTALS = 11

_arithmetic = bind(simd, inline)
_round, _larger_magnitude = _arithmetic.round_to_grid, _arithmetic.larger_magnitude
_derive_scales, _outer_scale = _arithmetic.derive_scales, _arithmetic.outer_scale
_quantize_value, _tally = _arithmetic.quantize_value, _arithmetic.tally
_set_aside, _float32_suffices = _arithmetic.set_aside, _arithmetic.float32_suffices


def _memory(x: torch.Tensor) -> Memory:
    return x.data_ptr(), x.itemsize


@inline
def _read(x: Memory, start: int, count: int) -> Any:
    if x[1] == 2:
        return from_bits(lanes(np.int32, load(pointer(x[0], np.int16), start, count)) << 16)
    return load(pointer(x[0], np.float32), start, count)


@inline
def _write(x: Memory, start: int, count: int, values: Any) -> None:
    if x[1] == 2:
        store(pointer(x[0], np.int16), start, count, bits(values) >> 16)
    else:
        store(pointer(x[0], np.float32), start, count, values)


@inline
def _positions(layout: Layout, row: int, column: int) -> Any:
    return lane_numbers() * layout.column_step + (row * layout.row_step + column * layout.column_step)


@serial
def _cast_share(task: int, tasks: int, x: Memory, out: Memory, layout: Layout, grid: Grid, key: Pair) -> None:
    start, stop = share(task, tasks, layout.rows * layout.columns)
    for row in range(start // layout.columns, ceil_div(stop, layout.columns)):
        offset = row * layout.columns
        end = min(stop, offset + layout.columns)
        for i in range(max(start, offset), end, LANES):
            index = _positions(layout, row, i - offset)
            if x[1] == 8:
                wide = _round(load(pointer(x[0], np.float64), i, end - i), grid, index, key[0], key[1])
                store(pointer(out[0], np.float64), i, end - i, wide)
            else:
                narrow = _round(_read(x, i, end - i), grid, index, key[0], key[1])
                store(pointer(out[0], np.float32), i, end - i, narrow)


@parallel
def _cast(tasks: int, x: Memory, out: Memory, layout: Layout, grid: Grid, key: Pair) -> None:
    if tasks == 1:
        _cast_share(np.int64(0), tasks, x, out, layout, grid, key)
    else:
        for task in prange(tasks):
            _cast_share(np.int64(task), tasks, x, out, layout, grid, key)


def cast(x: torch.Tensor, out: torch.Tensor, layout: Layout, grid: Grid, key: Pair) -> None:
    _cast(layout.rows * layout.columns, _memory(x), _memory(out), layout, grid, key)


@inline
def _run_amax(amax: Any, x: Memory, start: int, stop: int) -> Any:
    for i in range(start, stop, LANES):
        amax = _larger_magnitude(amax, _read(x, i, stop - i))
    return amax


@serial
def _amax_share(task: int, tasks: int, x: Memory, size: int) -> float:
    start, stop = share(task, tasks, size)
    return lane_max(_run_amax(lanes(np.float32, 0.0), x, start, stop))


@inline
def _block_amaxes(amaxes: Any, x: Memory, stride: int, block: Pair, rows: Pair, columns: Pair) -> int:
    """Fills in the amax of each block of a tile, and returns how many there are."""
    blocks = 0
    for band in range(rows[0], rows[1], block[0]):
        band_end = min(band + block[0], rows[1])
        if block[1] == 1:  # each lane has a block of its own
            width = columns[1] - columns[0]
            for row in range(band, band_end):
                for j in range(0, width, LANES):
                    seen = load(amaxes, blocks + j, LANES) if row > band else lanes(np.float32, 0.0)
                    values = _read(x, row * stride + columns[0] + j, width - j)
                    store(amaxes, blocks + j, LANES, _larger_magnitude(seen, values))
            blocks += width
        else:
            for left in range(columns[0], columns[1], block[1]):
                amax, right = lanes(np.float32, 0.0), min(left + block[1], columns[1])
                for row in range(band, band_end):
                    amax = _run_amax(amax, x, row * stride + left, row * stride + right)
                amaxes[blocks] = lane_max(amax)
                blocks += 1
    return blocks


@inline
def _add_up(totals: Any, counts: Any, sums: Any, amax: float) -> None:
    for k in range(5):
        totals[k] += lane_sum(counts[k])
        totals[5 + k] += lane_sum(sums[k])
    totals[10] = max(totals[10], amax)


@serial
def _tally_run(
    totals: Any, x: Memory, elements: Memory, values: Any, start: int, stop: int, grid: Grid
) -> None:
    none, zero, wide = lanes(np.int32, 0), lanes(np.float32, 0.0), lanes(np.float64, 0.0)
    amax, counts, sums = zero, (none, none, none), (zero, zero, zero, zero, zero)
    for i in range(start, stop, LANES):
        exact = _read(x, i, stop - i)
        amax = _larger_magnitude(amax, exact)
        counts, sums = _tally(
            exact, _read(elements, i, stop - i), load(values, i, stop - i), grid, counts, sums
        )
    if _float32_suffices(lane_max(amax), lane_sum(sums[0] + sums[2] + sums[3] + sums[4])):
        _add_up(totals, (*counts, none, none), sums, lane_max(amax))
        return
    counts, special, wide_sums = (none, none, none), (none, none), (wide, wide, wide, wide, wide)
    for i in range(start, stop, LANES):
        exact, value, special = _set_aside(_read(x, i, stop - i), load(values, i, stop - i), special)
        counts, wide_sums = _tally(exact, _read(elements, i, stop - i), value, grid, counts, wide_sums)
    _add_up(totals, counts + special, wide_sums, lane_max(amax))


@serial
def _quantize_share(
    task: int,
    tasks: int,
    x: Memory,
    outputs: tuple[int, int, int, int],
    layout: Layout,
    block: Pair,
    tile: Pair,
    tensor_amax: float,
    rule: ScaleRule,
    grid: Grid,
    e4m3: Grid,
    key: Pair,
    totals: Any,
) -> None:
    values, scales, elements = pointer(outputs[0], np.float32), pointer(outputs[1], np.float32), outputs[2:]
    one_block = block[0] == layout.rows and block[1] == layout.columns
    tiles_across, blocks_across = ceil_div(layout.columns, tile[1]), ceil_div(layout.columns, block[1])
    encodes = np.empty(ceil_div(tile[0], block[0]) * ceil_div(tile[1], block[1]) + LANES, np.float32)
    outer = _outer_scale(lanes(np.float32, tensor_amax), rule, grid, e4m3)
    per_lane = block[1] == 1 and not one_block

    first_tile, last_tile = share(task, tasks, len(totals))
    for t in range(first_tile, last_tile):
        top, left = t // tiles_across * tile[0], t % tiles_across * tile[1]
        bottom, right = min(top + tile[0], layout.rows), min(left + tile[1], layout.columns)
        # A tile is whole rows or one band of blocks, so its scales are consecutive.
        first = top // block[0] * blocks_across + left // block[1]
        if one_block:
            encodes[0], blocks = tensor_amax, 1
        else:
            blocks = _block_amaxes(encodes, x, layout.columns, block, (top, bottom), (left, right))
        for b in range(0, blocks, LANES):
            encode, decode = _derive_scales(load(encodes, b, blocks - b), tensor_amax, rule, grid, e4m3)
            store(encodes, b, LANES, encode)
            store(scales, first + b, blocks - b, decode)

        span, tallied = right - left if per_lane else block[1], top * layout.columns + left
        for row in range(top, bottom):
            b = (row - top) // block[0] * blocks_across
            offset, column, end = row * layout.columns, left, min(left + span, right)
            while column < right:
                i, count = offset + column, end - column
                if per_lane:
                    encode, decode = load(encodes, b, LANES), load(scales, first + b, count)
                else:
                    encode, decode = broadcast(encodes, b), broadcast(scales, first + b)
                noise = _positions(layout, row, column), key[0], key[1]
                element, value = _quantize_value(_read(x, i, count), encode, decode, outer, grid, noise)
                store(values, i, count, value)
                _write(elements, i, count, element)
                column, b = column + LANES, b + LANES * per_lane
                if column >= end:
                    column, end, b = end, min(end + span, right), b + 1
            # Tally while the results are still in cache: a loop of its own runs faster than one long chain.
            done = offset + right
            if done - tallied >= RUN or right - left < layout.columns or row == bottom - 1:
                for start in range(tallied, done, 2 * RUN):
                    _tally_run(totals[t], x, elements, values, start, min(start + 2 * RUN, done), grid)
                tallied = offset + layout.columns + left


@inline
def _tile_shape(layout: Layout, block: Pair) -> Pair:
    """Whole blocks, in long rows. The thread count takes no part, so the sums do not depend on it."""
    if block[0] == layout.rows and block[1] == layout.columns:
        block = (1, 1)
    columns = TILE
    if layout.rows < 2 * block[0]:  # a single band can be shared out only by columns
        columns = min(columns, ceil_div(layout.columns, 2 * LANES) * LANES, max(RUN, TILE // block[0]))
    columns = ceil_div(columns, block[1]) * block[1]
    if columns < layout.columns:
        return block[0], columns
    return block[0] * max(1, TILE // (block[0] * layout.columns)), layout.columns


@parallel
def _quantize(
    tasks: int,
    x: Memory,
    outputs: tuple[int, int, int, int],
    layout: Layout,
    block: Pair,
    rule: ScaleRule,
    grid: Grid,
    e4m3: Grid,
    key: Pair,
) -> Any:
    size, amax = layout.rows * layout.columns, 0.0
    if rule.kind == TWO_LEVEL or (rule.kind != FIXED and block[0] * block[1] == size):
        if tasks == 1:
            amax = _amax_share(np.int64(0), tasks, x, size)
        else:
            for task in prange(tasks):
                amax = max(amax, _amax_share(np.int64(task), tasks, x, size))

    tile = _tile_shape(layout, block)
    totals = np.zeros((ceil_div(layout.rows, tile[0]) * ceil_div(layout.columns, tile[1]), TOTALS))
    if tasks == 1:
        _quantize_share(
            np.int64(0), tasks, x, outputs, layout, block, tile, amax, rule, grid, e4m3, key, totals
        )
    else:
        for task in prange(tasks):
            _quantize_share(
                np.int64(task), tasks, x, outputs, layout, block, tile, amax, rule, grid, e4m3, key, totals
            )
    for t in range(1, len(totals)):
        for k in range(TOTALS - 1):
            totals[0, k] += totals[t, k]
        totals[0, -1] = max(totals[0, -1], totals[t, -1])
    return totals[0]


def quantize(
    x: torch.Tensor,
    values: torch.Tensor,
    elements: torch.Tensor,
    scales: torch.Tensor,
    layout: Layout,
    block: Pair,
    rule: ScaleRule,
    grid: Grid,
    e4m3: Grid,
    key: Pair,
) -> Any:
    outputs = values.data_ptr(), scales.data_ptr(), *_memory(elements)
    return _quantize(layout.rows * layout.columns, _memory(x), outputs, layout, block, rule, grid, e4m3, key)
