"""The kernels that cast a product's operands: a first pass for the amaxes that tiles share, and the cast.

Unlike those of `quantize`, they are compiled for the shape of the blocks and the kind of rounding, and write
only what the product reads. Formats and sizes are still run-time values. One launch serves two operands.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import jobs
from ..maths.arithmetic import Grid, ScaleRule
from .bound import arithmetic
from .launching import in_vectors, revealed
from .primitives import Lanes, bits, maximum
from .stacks import ragged_band, token_range
from .tally import add_row_squares, add_totals, amax_of, raise_to, tally_tile

WHOLE = tl.constexpr(1 << 30)  # the side of a block that is a whole axis
UNSCALED, ROW_SQUARES = tl.constexpr(jobs.UNSCALED), tl.constexpr(jobs.ROW_SQUARES)
SCALE, TOTALS = tl.constexpr(jobs.SCALE), tl.constexpr(jobs.TOTALS)


class Tiling(NamedTuple):
    """What a kernel's work on one operand is compiled for. Heights and widths are those in memory."""

    height: int  # of a tile
    width: int
    part_height: int  # of a block's part within a tile
    part_width: int
    block_height: int
    block_width: int
    vector: int
    slots: int  # for the ends of ragged matrices, or 0
    rounding: int = 0  # these four are the kinds of the grid and of the rule
    format: int = 0
    scaling: int = 0
    rule: int = 0
    is_usual: bool = False  # whether the format saturates and has a −0
    draws_by_columns: bool = False  # whether stochastic rounding counts positions down the columns
    content: int = 0  # of the first target
    is_flipped: bool = False  # whether it is column-major
    target_vector: int = 1
    second_content: int = 0
    second_is_flipped: bool = False
    second_vector: int = 1


class Sizes(NamedTuple):
    """The run-time side of a `Tiling`."""

    rows: Any
    columns: Any
    matrices: Any
    bands: Any  # of tiles, in each matrix
    programs_across: Any
    turns: Any  # tiles that each program takes, along its band
    programs: Any


class Place(NamedTuple):
    """Where a program works."""

    number: Lanes  # of the matrix
    start: Lanes  # the matrix's first row in the stack
    rows: Lanes
    top: Lanes  # in the matrix
    left: Lanes
    has_work: Lanes


@triton.jit
def _in_int32(numbers: Lanes) -> Lanes:
    return [n.to(tl.int32) for n in revealed(numbers)]


@triton.jit
def _sizes(numbers: Lanes, tiling: tl.constexpr) -> Lanes:
    sizes = _in_int32(numbers)
    return Sizes(sizes[0], in_vectors(sizes[1], tiling.vector), *sizes[2:])


@triton.jit
def _place(program: Lanes, ends: Lanes, sizes: Lanes, tiling: tl.constexpr) -> Lanes:
    band = program // sizes.programs_across
    left = program % sizes.programs_across * sizes.turns * tiling.width
    if tiling.slots:
        number, start, rows, top = ragged_band(
            ends, band, sizes.matrices, sizes.rows, tiling.height, tiling.slots
        )
        has_work = (number < sizes.matrices) & (top < rows)
    else:
        number, rows, top = band // sizes.bands, sizes.rows, band % sizes.bands * tiling.height
        start, has_work = number * rows, program >= 0
        if ends is not None:
            first, last = token_range(ends, number, sizes.matrices, WHOLE)
            has_work = last > first
    return Place(number, start, rows, top, left, has_work)


@triton.jit
def _tile(place: Lanes, left: Lanes, sizes: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns a tile's rows and columns in its matrix, their offsets in the stack, and their mask."""
    i = in_vectors(place.top, tiling.height) + tl.arange(0, tiling.height)[:, None]
    j = in_vectors(left, tiling.width) + tl.arange(0, tiling.width)[None, :]
    return i, j, (place.start + i).to(tl.int64) * sizes.columns + j, (i < place.rows) & (j < sizes.columns)


@triton.jit
def _in_parts(x: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns a tile with four axes: the parts down, a part's rows, the parts across and a part's columns."""
    down: tl.constexpr = tiling.height // tiling.part_height
    return x.reshape(down, tiling.part_height, tiling.width // tiling.part_width, tiling.part_width)


@triton.jit
def _part_amaxes(x: Lanes, tiling: tl.constexpr) -> Lanes:
    return amax_of(tl.max(tl.abs(_in_parts(x, tiling)), 3, keep_dims=True), 1)


@triton.jit
def _blocks(place: Lanes, left: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns the block of each of a tile's parts, down and across."""
    tops = place.top + tl.arange(0, tiling.height // tiling.part_height) * tiling.part_height
    lefts = left + tl.arange(0, tiling.width // tiling.part_width) * tiling.part_width
    down, across = tops // tiling.block_height, lefts // tiling.block_width
    return down[:, None, None, None], across[None, None, :, None]


@triton.jit
def _amax_offsets(place: Lanes, left: Lanes, sizes: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns where the first pass keeps the amax of each part's block, and whether that block exists."""
    down, across = _blocks(place, left, tiling)
    blocks_across = (sizes.columns - 1) // tiling.block_width + 1
    band = place.start // tiling.block_height + place.number + down
    exists = (down <= (place.rows - 1) // tiling.block_height) & (across < blocks_across)
    return band * blocks_across + across, exists


@triton.jit
def _measure(program: Lanes, tensors: Lanes, settings: Lanes, tiling: tl.constexpr) -> None:
    x, amaxes, ends, rotation, rotated = tensors
    sizes = _sizes(settings[0], tiling)
    place = _place(program, ends, sizes, tiling)
    if place.has_work:
        offsets, inside = _tile(place, place.left, sizes, tiling)[2:]
        exact = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        if rotation is not None:
            k = tl.arange(0, tiling.height)
            transpose = tl.load(rotation + k[None, :] * tiling.height + k[:, None])
            narrow = tl.dot(transpose, exact, input_precision="ieee").to(tl.bfloat16)
            tl.store(rotated + offsets, narrow, inside)
            exact = narrow.to(tl.float32)
        if amaxes is not None:
            where, exists = _amax_offsets(place, place.left, sizes, tiling)
            # Magnitudes are ordered as their bits are.
            tl.atomic_max(amaxes + where, bits(_part_amaxes(exact, tiling)), exists, sem="relaxed")


@triton.jit
def measure_operands(
    first: Lanes, second: Lanes, settings: Lanes, first_tiling: tl.constexpr, second_tiling: tl.constexpr
) -> None:
    program, split = tl.program_id(0), _sizes(settings[0][0], first_tiling).programs
    if program < split:
        _measure(program, first, settings[0], first_tiling)
    elif second_tiling is not None:
        _measure(program - split, second, settings[1], second_tiling)


@triton.jit
def _store(
    target: Lanes,
    numbers: Lanes,
    tile: Lanes,
    results: Lanes,
    content: tl.constexpr,
    is_flipped: tl.constexpr,
    vector: tl.constexpr,
) -> None:
    """Stores one of a tile's results, which must be exact in the target's dtype. A ragged one has 0 rows."""
    rows, columns = _in_int32(numbers)
    place, i, j = tile
    if is_flipped:
        rows = in_vectors(rows, vector)
        offsets = j.to(tl.int64) * rows + i
    else:
        rows, columns = tl.where(rows > 0, rows, place.rows), in_vectors(columns, vector)
        offsets = (place.start + i).to(tl.int64) * columns + j
    tl.store(target + offsets, results[content].to(target.dtype.element_ty), (i < rows) & (j < columns))


@triton.jit
def _cast(program: Lanes, tensors: Lanes, settings: Lanes, tiling: tl.constexpr) -> None:
    x, totals, scales, amaxes, ends, history, slots, keys, key_low, key_high = tensors[:10]
    numbers, target_sizes, scale_sizes, rule, grid, scale_grid = settings
    grid = Grid(tiling.rounding, *grid[1:-2], tiling.format, tiling.scaling)  # type: ignore[call-arg]
    if tiling.is_usual:
        grid = Grid(*grid[:7], grid.largest, -1.0, 0.0, tiling.format, tiling.scaling)
        tl.assume(grid.clips_at > 0)
    scale_grid = Grid(arithmetic.NEAREST_EVEN, *scale_grid[1:])
    rule, sizes = ScaleRule(tiling.rule, *rule[1:]), _sizes(numbers, tiling)
    is_one_block: tl.constexpr = tiling.block_height == WHOLE and tiling.block_width == WHOLE
    place = _place(program, ends, sizes, tiling)
    if place.has_work:
        key, zero = _in_int32((key_low, key_high)), tl.zeros((), tl.float32)
        if keys is not None:
            key = tl.load(keys + 2 * place.number), tl.load(keys + 2 * place.number + 1)
        shared = zero
        if history is not None:
            shared = tl.load(history + tl.load(slots + place.number))
        if amaxes is not None and (is_one_block or tiling.rule == arithmetic.TWO_LEVEL):
            whole_amax = tl.load(amaxes + place.number).to(tl.float32, bitcast=True)
            shared = whole_amax if tiling.rule == arithmetic.TWO_LEVEL else shared
        outer = arithmetic.outer_scale(shared, rule, grid)
        sums, special, amax, largest_scale = tl.zeros((8,), tl.float64), tl.zeros((), tl.int64), zero, zero
        left = place.left
        while left < place.left + sizes.turns * tiling.width:
            i, j, offsets, inside = _tile(place, left, sizes, tiling)
            exact = tl.load(x + offsets, inside, 0.0).to(tl.float32)
            where, exists = _amax_offsets(place, left, sizes, tiling)
            if amaxes is not None and is_one_block:  # so that its scales are derived only once
                part_amaxes = whole_amax + tl.zeros((1, 1, 1, 1), tl.float32)
            elif amaxes is not None and tiling.rule != arithmetic.TWO_LEVEL:
                part_amaxes = tl.load(amaxes + where, exists, 0).to(tl.float32, bitcast=True)
            else:
                part_amaxes = _part_amaxes(exact, tiling)
            encode, decode = arithmetic.derive_scales(part_amaxes, shared, rule, grid, scale_grid)
            position = j * place.rows + i if tiling.draws_by_columns else i * sizes.columns + j
            noise = _in_parts(position, tiling), key[0], key[1]
            block_scales = encode, decode, zero, outer
            element, value = arithmetic.quantize_value(_in_parts(exact, tiling), block_scales, grid, noise)
            unscaled = (element if is_one_block else element * decode).reshape(exact.shape)
            element, value = element.reshape(exact.shape), value.reshape(exact.shape)

            tile, results = (place, i, j), (value, element, unscaled)  # in the order of `Target.content`
            if tiling.content == ROW_SQUARES:
                errors = tl.where(inside, value - exact, 0.0)
                add_row_squares(tensors[10] + 2 * (place.start + i), exact, errors, i < place.rows)
            elif len(target_sizes) > 0:
                _store(
                    tensors[10],
                    target_sizes[0],
                    tile,
                    results,
                    tiling.content,
                    tiling.is_flipped,
                    tiling.target_vector,
                )
            if len(target_sizes) > 1:
                _store(
                    tensors[11],
                    target_sizes[1],
                    tile,
                    results,
                    tiling.second_content,
                    tiling.second_is_flipped,
                    tiling.second_vector,
                )
            if scales is not None and tiling.content == UNSCALED:
                tl.store(scales + place.number, tl.max(decode) * outer if is_one_block else outer)
            elif scales is not None:
                rows, columns, row_step, column_step = _in_int32(scale_sizes)
                down, across = _blocks(place, left, tiling)
                has_scale = (down < rows) & (across < columns)
                tl.store(scales + down * row_step + across * column_step, decode, has_scale)

            tile_amax = tl.max(part_amaxes)
            tile_sums, tile_special = tally_tile(
                exact, element, value, inside, tile_amax, grid, tiling.vector
            )
            sums, special, amax = sums + tile_sums, special + tile_special, maximum(tile_amax, amax)
            largest_scale = maximum(tl.max(tl.where(exists, decode, 0.0)), largest_scale)
            left += tiling.width
        add_totals(totals + place.number * TOTALS, sums, special, amax)
        raise_to(totals + place.number * TOTALS + SCALE, largest_scale)


@triton.jit
def cast_operands(
    first: Lanes, second: Lanes, settings: Lanes, first_tiling: tl.constexpr, second_tiling: tl.constexpr
) -> None:
    program, split = tl.program_id(0), _sizes(settings[0][0], first_tiling).programs
    if program < split:
        _cast(program, first, settings[0], first_tiling)
    elif second_tiling is not None:
        _cast(program - split, second, settings[1], second_tiling)
