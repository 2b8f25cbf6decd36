"""The loops of `quantize`: for each tile, its amaxes, its scales, its values and their statistics."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange

from ..jobs import AMAX, NO_KEYS, SCALE, TOTALS, Stack
from ..layout import BlockScales, Layout, Pair
from ..maths.arithmetic import DELAYED, FIXED, GIVEN, STOCHASTIC, TWO_LEVEL, Grid, ScaleRule
from .bound import arithmetic
from .memory import Memory, advanced, memory, noise_from, read
from .rounding import RowAddresses, round_row, scale_address
from .simd import (
    LANES,
    lane_max,
    lane_numbers,
    lanes,
    load,
    maximum,
    pair_max,
    pointer,
    prefetch,
    store,
    where,
)
from .stacks import NO_INPUTS, Addresses, aligned, block_of, history_scale, is_known, matrix_at
from .tally import RUN, TILE, tally_run
from .threads import ceil_div, inline, parallel, serial, share, tasks_for

COLUMN_ROWS = 64  # a block that is a whole column counts as long from this many rows


@inline
def _run_amax(amax: Any, x: Memory, start: int, stop: int) -> Any:
    whole = stop - (stop - start) % LANES
    for i in range(start, whole, LANES):
        prefetch(x[0] + (i + TILE) * x[1])  # by itself, the CPU fetches too little ahead
        amax = arithmetic.larger_magnitude(amax, read(x, i, LANES))
    if whole < stop:
        amax = arithmetic.larger_magnitude(amax, read(x, whole, stop - whole))
    return amax


@serial
def _amax_share(task: int, tasks: int, x: Memory, size: int) -> float:
    start, stop = share(task, tasks, size)
    return lane_max(_run_amax(lanes(np.float32, 0.0), x, start, stop))


@inline
def _block_amaxes(amaxes: Any, x: Memory, stride: int, block: Pair, rows: Pair, columns: Pair) -> int:
    """Returns the number of blocks in a tile, after writing the amax of each to `amaxes`."""
    blocks = 0
    for band in range(rows[0], rows[1], block[0]):
        band_end = min(band + block[0], rows[1])
        if block[1] in (1, 2, 4, 8, 16, 32):  # take each column's amax, then merge neighbours
            length = columns[1] - columns[0]
            halved = int(block[1] == 2 * LANES)  # a block's two vectors are merged at once, which is cheaper
            width = ceil_div(length, 2 * LANES) * LANES if halved else length
            for row in range(band, band_end):
                start = row * stride + columns[0]
                for j in range(0, width, LANES):
                    amax = load(amaxes, blocks + j, LANES) if row > band else lanes(np.float32, 0.0)
                    i = j << halved
                    amax = arithmetic.larger_magnitude(amax, read(x, start + i, length - i))
                    if halved:
                        amax = arithmetic.larger_magnitude(
                            amax, read(x, start + i + LANES, length - i - LANES)
                        )
                    store(amaxes, blocks + j, LANES, amax)
            merged = 1 << halved
            while merged < block[1]:
                for j in range(0, width, 2 * LANES):
                    low = load(amaxes, blocks + j, width - j)
                    high = load(amaxes, blocks + j + LANES, width - j - LANES)
                    store(amaxes, blocks + (j >> 1), LANES, pair_max(low, high))
                merged, width = 2 * merged, (width + 1) >> 1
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
def _spans_columns(layout: Layout, block: Pair) -> bool:
    """Returns whether each block is a whole, long column. Tasks then share the rows, after an amax pass."""
    return block[0] == layout.rows and block[1] == 1 and layout.rows >= COLUMN_ROWS and layout.columns > 1


@serial
def _column_amax_share(task: int, tasks: int, amaxes: Any, x: Memory, rows: int, columns: int) -> None:
    _block_amaxes(amaxes[task], x, columns, (rows, 1), share(task, tasks, rows), (0, columns))


class _Matrix(NamedTuple):
    """One matrix of a stack, and how it is cut up. `prange` passes it as a plain, flat tuple."""

    rows: int  # these four are a `Layout`
    columns: int
    row_step: int
    column_step: int
    block_rows: int
    block_columns: int
    tile_rows: int
    tile_columns: int
    key_low: int
    key_high: int
    shared: float  # what `derive_scales` needs of the whole matrix
    outer: float  # a second level that was chosen beforehand, or 1


@serial
def _quantize_share(
    task: int,
    tasks: int,
    addresses: tuple[int, ...],
    cut: tuple[Any, ...],
    known_amaxes: Any,
    rule: ScaleRule,
    grid: Grid,
    scale_grid: Grid,
    totals: Any,
) -> None:
    """Quantises one task's share of the tiles, and fills each tile's row of `totals`."""
    at, matrix = Addresses(*addresses), _Matrix(*cut)
    x, layout, key = (at.x, at.itemsize), Layout(*matrix[:4]), (matrix.key_low, matrix.key_high)
    block, tile = (matrix.block_rows, matrix.block_columns), (matrix.tile_rows, matrix.tile_columns)
    one_block = block[0] == layout.rows and block[1] == layout.columns
    tiles_across, blocks_across = ceil_div(layout.columns, tile[1]), ceil_div(layout.columns, block[1])
    most_blocks = ceil_div(tile[0], block[0]) * ceil_div(tile[1], block[1]) + min(tile[1], TILE) + LANES
    encodes, decodes = np.empty(most_blocks, np.float32), np.empty(most_blocks, np.float32)
    # What nobody keeps goes here until it has been tallied, and never leaves the cache.
    unkept = np.empty((2, RUN + tile[1] + 2 * LANES), np.float32)
    outer = arithmetic.outer_scale(lanes(np.float32, matrix.shared), rule, grid) * matrix.outer

    first_tile, last_tile = share(task, tasks, len(totals))
    for t in range(first_tile, last_tile):
        top, left = t // tiles_across * tile[0], t % tiles_across * tile[1]
        bottom, right = min(top + tile[0], layout.rows), min(left + tile[1], layout.columns)
        # A tile is whole rows or one band of blocks, so its scales are consecutive.
        first = top // block[0] * blocks_across + left // block[1]
        tile_encodes, tile_decodes = np.int64(encodes.ctypes.data), np.int64(decodes.ctypes.data)
        unkept_values, unkept_elements = aligned(unkept[0]), aligned(unkept[1])
        if rule.kind == GIVEN:
            blocks = 0
            tile_encodes, tile_decodes = scale_address(at.encodes, first), scale_address(at.decodes, first)
        elif len(known_amaxes):
            blocks = 1 if one_block else right - left
            for b in range(blocks):
                encodes[b] = known_amaxes[first + b]
        else:
            blocks = _block_amaxes(encodes, x, layout.columns, block, (top, bottom), (left, right))
        largest = lanes(np.float32, 0.0)
        for b in range(0, blocks, LANES):
            encode, decode = arithmetic.derive_scales(
                load(encodes, b, blocks - b), matrix.shared, rule, grid, scale_grid
            )
            store(encodes, b, LANES, encode)
            store(decodes, b, LANES, decode)
            largest = maximum(where(lane_numbers() < blocks - b, decode, 0.0), largest)
            if at.decodes:
                store(pointer(at.decodes, np.float32), first + b, blocks - b, decode)
            if at.encodes:
                store(pointer(at.encodes, np.float32), first + b, blocks - b, encode)
        totals[t, SCALE] = lane_max(largest)

        span, tallied = right - left if one_block else block[1], top * layout.columns + left
        for row in range(top, bottom):
            b, offset = (row - top) // block[0] * blocks_across, row * layout.columns
            values = at.values or unkept_values - 4 * tallied
            elements = at.elements or unkept_elements - at.element_size * tallied, at.element_size
            run = RowAddresses(
                advanced(x, offset + left),
                right - left,
                tile_encodes + 4 * b,
                tile_decodes + 4 * b,
                scale_address(at.zero_points, first + b),
                scale_address(at.outers, first + b),
                span,
                values + 4 * (offset + left),
                advanced(elements, offset + left),
            )
            round_row(run, outer, grid, noise_from(layout, row, left, key))
            # Tally while the results are still in cache: a loop of its own runs faster than one long chain.
            done = offset + right
            if done - tallied >= RUN or right - left < layout.columns or row == bottom - 1:
                for start in range(tallied, done, 2 * RUN):
                    tally_run(totals[t], x, elements, values, start, min(start + 2 * RUN, done), grid)
                tallied = offset + layout.columns + left


@inline
def _tile_shape(layout: Layout, block: Pair) -> Pair:
    """Returns a tile's rows and columns: whole blocks, in long rows.

    The thread count takes no part, so the sums do not depend on it.
    """
    if block[0] == layout.rows and block[1] == layout.columns:
        block = (1, 1)
    if _spans_columns(layout, block):
        return max(COLUMN_ROWS, TILE // layout.columns), min(layout.columns, TILE)
    columns = TILE
    if layout.rows < 2 * block[0]:  # a single band can be shared out only by columns
        columns = min(columns, ceil_div(layout.columns, 2 * LANES) * LANES, max(RUN, TILE // block[0]))
    columns = ceil_div(columns, block[1]) * block[1]
    if columns < layout.columns:
        return block[0], columns
    return block[0] * max(1, TILE // (block[0] * layout.columns)), layout.columns


@inline
def _layout_and_block(stack: Stack, rows: int, grid: Grid) -> tuple[Layout, Pair]:
    """Returns how a matrix of the stack is read. With one block, it is read as one long row."""
    columns, block = stack.columns, block_of(stack, rows)
    draws_by_columns = stack.is_transposed and grid.rounding == STOCHASTIC
    if block == (rows, columns) and not draws_by_columns:
        return Layout(1, rows * columns, rows * columns, 1), (1, rows * columns)
    return Layout(rows, columns, 1, rows) if stack.is_transposed else Layout(rows, columns, columns, 1), block


@serial
def _add_tiles(totals: Any, tiles: Any) -> None:
    for tile in tiles:
        for k in range(TOTALS):
            totals[k] = totals[k] + tile[k] if k < AMAX else max(totals[k], tile[k])


@parallel
def quantize_stack(
    most_tasks: int,
    addresses: tuple[int, ...],
    outer: float,
    keys: Any,
    stack: Stack,
    rule: ScaleRule,
    grid: Grid,
    scale_grid: Grid,
) -> None:
    """Quantises each matrix that has tokens and whose scales are not known. `addresses` are `Addresses`."""
    whole = Addresses(*addresses)
    for number in range(stack.matrices):
        rows, at = matrix_at(whole, stack, number)
        shared = history_scale(whole, number)
        if not rows or is_known(at, shared):
            continue
        layout, block = _layout_and_block(stack, rows, grid)
        own, x, size, amax = at[:], (at.x, at.itemsize), rows * stack.columns, 0.0
        tasks, one_block = tasks_for(size, most_tasks), block[0] * block[1] == size
        if rule.kind == TWO_LEVEL or (one_block and rule.kind not in (FIXED, GIVEN) and not shared):
            if tasks == 1:
                amax = _amax_share(np.int64(0), tasks, x, size)
            else:
                amaxes = np.zeros(tasks)
                for task in prange(tasks):
                    amaxes[task] = _amax_share(np.int64(task), tasks, x, size)
                for found in amaxes:
                    amax = max(amax, found)

        # The amaxes of blocks that span several tiles. It is empty if each tile finds its own.
        known_amaxes = np.full(int(one_block), amax, np.float32)
        if _spans_columns(layout, block) and rule.kind != GIVEN:
            task_amaxes = np.zeros((tasks, layout.columns + LANES), np.float32)
            if tasks == 1:
                _column_amax_share(np.int64(0), tasks, task_amaxes, x, rows, stack.columns)
            else:
                for task in prange(tasks):
                    _column_amax_share(np.int64(task), tasks, task_amaxes, x, rows, stack.columns)
            for other in range(1, tasks):
                for column in range(layout.columns):
                    task_amaxes[0, column] = max(task_amaxes[0, column], task_amaxes[other, column])
            known_amaxes = task_amaxes[0]

        tile, key = _tile_shape(layout, block), keys[number % len(keys)]
        shared = shared if rule.kind == DELAYED else amax
        cut = layout[:] + block + tile + (np.int64(key[0]), np.int64(key[1]), shared, outer)
        tiles = np.zeros((ceil_div(layout.rows, tile[0]) * ceil_div(layout.columns, tile[1]), TOTALS))
        if tasks == 1:
            _quantize_share(np.int64(0), tasks, own, cut, known_amaxes, rule, grid, scale_grid, tiles)
        else:
            for task in prange(tasks):
                _quantize_share(np.int64(task), tasks, own, cut, known_amaxes, rule, grid, scale_grid, tiles)
        _add_tiles(pointer(at.totals, np.float64), tiles)


def quantize(
    x: torch.Tensor,
    values: torch.Tensor,
    elements: torch.Tensor,
    scales: BlockScales,
    layout: Layout,
    block: Pair,
    rule: ScaleRule,
    grid: Grid,
    scale_grid: Grid,
    key: Pair,
) -> Any:
    """Returns `Totals` as an array, after filling the values, the elements and the scales."""
    totals, (scale_addresses, outer) = np.zeros(TOTALS), scales.in_memory()
    results = values.data_ptr(), *memory(elements), totals.ctypes.data
    addresses = *memory(x), *results, *NO_INPUTS, *scale_addresses, 0
    stack = Stack(layout.rows, layout.columns, 1, False, layout.column_step != 1, *block)
    keys = NO_KEYS if key == (0, 0) else np.array([key], np.int32)
    quantize_stack(layout.rows * layout.columns, addresses, outer, keys, stack, rule, grid, scale_grid)
    return totals[:SCALE]
