"""The kernels that cast a product's operands: one launch for the amaxes that tiles share, and one for the rest.

Unlike those of `quantize`, they are compiled for the shape of the blocks and the kind of rounding, and write only
what the product reads. Formats and sizes are still run-time values.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..arithmetic import DELAYED, FIXED, TWO_LEVEL, Grid, ScaleRule
from ..grids import BF16_GRID
from ..jobs import ELEMENTS, ROTATED, SCALE, TOTALS, UNSCALED, Job, Target
from ..zeros import Zeros
from .bound import arithmetic
from .launching import Launch, hidden, in_vectors, revealed
from .primitives import Lanes, bits, like, maximum
from .stacks import ragged_band, slots_for, token_range
from .tally import add_totals, raise_to, tally_tile

TILE, WARPS = 1 << 12, 8
PROGRAMS = 1 << 12  # beyond about this many, each takes several tiles, so that few add to the same totals
WHOLE = 1 << 30  # the side of a block that is a whole axis
_ELEMENTS, _UNSCALED, _SCALE, _TOTALS = map(tl.constexpr, (ELEMENTS, UNSCALED, SCALE, TOTALS))
_zeros: dict[int, Zeros] = {}  # for each stream, so that a kernel never runs before its zeros are written


class Tiling(NamedTuple):
    """What one kernel's work on one operand is compiled for. Every pair is (down, across) in memory."""

    tile: tuple[int, int]
    part: tuple[int, int]  # of a block, within a tile
    block: tuple[int, int]
    vector: int
    slots: int  # for the ends of ragged matrices, or 0
    kinds: tuple[int, ...] = ()  # of the rounding, the format, the scaling and the rule
    targets: tuple[tuple[int, bool, int], ...] = ()  # the content, whether it is flipped, and its vector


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
def _place(program: Lanes, ends: Lanes, sizes: Lanes, tiling: tl.constexpr) -> Lanes:
    band, left = (
        program // sizes.programs_across,
        program % sizes.programs_across * sizes.turns * tiling.tile[1],
    )
    if tiling.slots:
        number, start, rows, top = ragged_band(
            ends, band, sizes.matrices, sizes.rows, tiling.tile[0], tiling.slots
        )
        has_work = (number < sizes.matrices) & (top < rows)
    else:
        number, rows, top = band // sizes.bands, sizes.rows, band % sizes.bands * tiling.tile[0]
        start, has_work = number * rows, program >= 0
        if ends is not None:
            first, last = token_range(ends, number, sizes.matrices, 2**31 - 1)
            has_work = last > first
    return Place(number, start, rows, top, left, has_work)


@triton.jit
def _sizes(numbers: Lanes, tiling: tl.constexpr) -> Lanes:
    sizes = [n.to(tl.int32) for n in revealed(numbers)]
    return Sizes(sizes[0], in_vectors(sizes[1], tiling.vector), *sizes[2:])


@triton.jit
def _tile(place: Lanes, left: Lanes, sizes: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns a tile's rows and columns in its matrix, their offsets in the stack, and their mask."""
    i = place.top + tl.arange(0, tiling.tile[0])[:, None]
    j = in_vectors(left, tiling.tile[1]) + tl.arange(0, tiling.tile[1])[None, :]
    return i, j, (place.start + i).to(tl.int64) * sizes.columns + j, (i < place.rows) & (j < sizes.columns)


@triton.jit
def _in_parts(x: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns a tile with four axes: the parts down, a part's rows, the parts across and a part's columns."""
    return x.reshape(
        tiling.tile[0] // tiling.part[0], tiling.part[0], tiling.tile[1] // tiling.part[1], tiling.part[1]
    )


@triton.jit
def _part_amaxes(x: Lanes, tiling: tl.constexpr) -> Lanes:
    magnitudes = _in_parts(arithmetic.larger_magnitude(like(x, 0.0), x), tiling)
    return tl.max(tl.max(magnitudes, 3, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _blocks(place: Lanes, left: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns the block of each of a tile's parts, down and across."""
    down = place.top + tl.arange(0, tiling.tile[0] // tiling.part[0]) * tiling.part[0]
    across = left + tl.arange(0, tiling.tile[1] // tiling.part[1]) * tiling.part[1]
    return (down // tiling.block[0])[:, None, None, None], (across // tiling.block[1])[None, None, :, None]


@triton.jit
def _amax_offsets(place: Lanes, left: Lanes, sizes: Lanes, tiling: tl.constexpr) -> Lanes:
    """Returns where the first pass keeps the amax of each part's block, and whether that block exists."""
    down, across = _blocks(place, left, tiling)
    blocks_across = (sizes.columns - 1) // tiling.block[1] + 1
    band = place.start // tiling.block[0] + place.number + down
    return band * blocks_across + across, (down <= (place.rows - 1) // tiling.block[0]) & (
        across < blocks_across
    )


@triton.jit
def _measure_operand(
    program: Lanes, tensors: Lanes, numbers: Lanes, bfloat16: Grid, tiling: tl.constexpr
) -> None:
    x, amaxes, ends, rotation, rotated = tensors
    sizes = _sizes(numbers, tiling)
    place = _place(program, ends, sizes, tiling)
    if place.has_work:
        offsets, inside = _tile(place, place.left, sizes, tiling)[2:]
        exact = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        if rotation is not None:
            k = tl.arange(0, tiling.tile[0])
            mixed = tl.dot(
                tl.load(rotation + k[None, :] * k.numel + k[:, None]), exact, input_precision="ieee"
            )
            exact = tl.where(
                place.top + k.numel <= place.rows, mixed, exact
            )  # a shorter run is left as it is
            exact = arithmetic.round_nearest(exact, bfloat16)
            tl.store(rotated + offsets, exact.to(tl.bfloat16), inside)
        if amaxes is not None:
            where, exists = _amax_offsets(place, place.left, sizes, tiling)
            # Magnitudes are ordered as their bits are.
            tl.atomic_max(amaxes + where, bits(_part_amaxes(exact, tiling)), exists, sem="relaxed")


@triton.jit
def _measure_operands(
    first: Lanes, second: Lanes, numbers: Lanes, bfloat16: Grid, tilings: tl.constexpr
) -> None:
    program, split = tl.program_id(0), Sizes(*revealed(numbers[0])).programs.to(tl.int32)
    if program < split:
        _measure_operand(program, first, numbers[0], bfloat16, tilings[0])
    elif len(numbers) > 1:
        _measure_operand(program - split, second, numbers[1], bfloat16, tilings[1])


@triton.jit
def _store(
    target: Lanes, numbers: Lanes, place: Lanes, i: Lanes, j: Lanes, data: Lanes, form: tl.constexpr
) -> None:
    """Stores a tile, which must be exact in the target's dtype. A flipped target is column-major."""
    rows, columns = [n.to(tl.int32) for n in revealed(numbers)]
    if form[1]:
        rows = in_vectors(rows, form[2])
        offsets = j.to(tl.int64) * rows + i
    else:
        columns = in_vectors(columns, form[2])
        offsets = (place.start + i).to(tl.int64) * columns + j
        rows = tl.where(rows > 0, rows, place.rows)
    tl.store(target + offsets, data.to(target.dtype.element_ty), (i < rows) & (j < columns))


@triton.jit
def _cast_operand(program: Lanes, tensors: Lanes, settings: Lanes, tiling: tl.constexpr) -> None:
    x, totals, scales, amaxes, ends, history, slots, keys, key_low, key_high = tensors[:10]
    numbers, target_sizes, scale_sizes, rule, grid, scale_grid = settings
    grid = Grid(tiling.kinds[0], *grid[1:-2], tiling.kinds[1], tiling.kinds[2])
    rule, sizes = ScaleRule(tiling.kinds[3], *rule[1:]), _sizes(numbers, tiling)
    place = _place(program, ends, sizes, tiling)
    if place.has_work:
        key = [n.to(tl.int32) for n in revealed((key_low, key_high))]
        if keys is not None:
            key = [tl.load(keys + 2 * place.number + half) for half in (0, 1)]
        shared = tl.zeros((), tl.float32)
        if history is not None:
            shared = tl.load(history + tl.load(slots + place.number))
        if rule.kind == arithmetic.TWO_LEVEL:
            shared = tl.load(amaxes + place.number).to(tl.float32, bitcast=True)
        outer, zero = arithmetic.outer_scale(shared, rule, grid), tl.zeros((), tl.float32)
        sums, special, amax, largest_scale = tl.zeros((8,), tl.float64), tl.zeros((), tl.int64), zero, zero
        left = place.left
        while left < place.left + sizes.turns * tiling.tile[1]:
            i, j, offsets, inside = _tile(place, left, sizes, tiling)
            exact = tl.load(x + offsets, inside, 0.0).to(tl.float32)
            where, exists = _amax_offsets(place, left, sizes, tiling)
            if amaxes is not None and rule.kind != arithmetic.TWO_LEVEL:
                part_amaxes = tl.load(amaxes + where, exists, 0).to(tl.float32, bitcast=True)
            else:
                part_amaxes = _part_amaxes(exact, tiling)
            encode, decode = arithmetic.derive_scales(part_amaxes, shared, rule, grid, scale_grid)
            position = j * place.rows + i if tiling.kinds[4] else i * sizes.columns + j
            noise = _in_parts(position, tiling), key[0], key[1]
            element, value = arithmetic.quantize_value(
                _in_parts(exact, tiling), (encode, decode, zero, outer), grid, noise
            )
            is_one_block: tl.constexpr = tiling.block[0] + tiling.block[1] == 1 << 31
            unscaled = (element if is_one_block else element * decode).reshape(exact.shape)
            element, value = element.reshape(exact.shape), tl.where(inside, value.reshape(exact.shape), 0.0)
            for t in tl.static_range(len(target_sizes)):
                form: tl.constexpr = tiling.targets[t]
                data = element if form[0] == _ELEMENTS else unscaled if form[0] == _UNSCALED else value
                _store(tensors[10 + t], target_sizes[t], place, i, j, data, form)
            if scales is not None:
                if tiling.targets[0][0] == _UNSCALED:
                    tl.store(scales + place.number, tl.max(decode) * outer if is_one_block else outer)
                else:
                    rows, columns, row_step, column_step = [n.to(tl.int32) for n in revealed(scale_sizes)]
                    down, across = _blocks(place, left, tiling)
                    tl.store(
                        scales + down * row_step + across * column_step,
                        decode,
                        (down < rows) & (across < columns),
                    )
            tile_sums, tile_special, tile_amax = tally_tile(exact, element, value, grid)
            sums, special, amax = sums + tile_sums, special + tile_special, maximum(tile_amax, amax)
            largest_scale = maximum(tl.max(tl.where(exists, decode, 0.0)), largest_scale)
            left += tiling.tile[1]
        add_totals(totals + place.number * _TOTALS, sums, special, amax)
        raise_to(totals + place.number * _TOTALS + _SCALE, largest_scale)


@triton.jit
def _cast_operands(first: Lanes, second: Lanes, settings: Lanes, tilings: tl.constexpr) -> None:
    program, split = tl.program_id(0), Sizes(*revealed(settings[0][0])).programs.to(tl.int32)
    if program < split:
        _cast_operand(program, first, settings[0], tilings[0])
    elif len(settings) > 1:
        _cast_operand(program - split, second, settings[1], tilings[1])


def _vector(length: int) -> int:
    return 1 if length % 8 else 8


def _in_memory(job: Job, sides: tuple[int, ...]) -> tuple[int, int]:
    """Returns two numbers along the operand's last axes as those down and across its memory."""
    return (sides[-1], sides[-2]) if job.stack.is_transposed else (sides[-2], sides[-1])


def _cover(job: Job, tile: tuple[int, int], block: Any, extent: Any, programs: float) -> tuple[Tiling, Sizes]:
    """Returns how about this many programs, at most, cover the extent of each of the job's matrices."""
    stack, (bands, across) = job.stack, map(triton.cdiv, extent, tile)
    all_bands = stack.rows // tile[0] + stack.matrices if stack.is_ragged else bands * stack.matrices
    turns = triton.cdiv(across, triton.cdiv(across, int(max(all_bands * across // programs, 1))))
    across, slots = triton.cdiv(across, turns), slots_for(stack.matrices) if stack.is_ragged else 0
    part = min(block[0], tile[0]), min(block[1], tile[1])
    sizes = Sizes(stack.rows, stack.columns, stack.matrices, bands, across, turns, all_bands * across)
    return Tiling(tile, part, block, _vector(stack.columns), slots), sizes


class _Passes:
    """The two passes over one operand."""

    def __init__(self, job: Job) -> None:
        stack, kind = job.stack, job.rule.kind
        block = tuple(WHOLE if side == -1 else side for side in (stack.block_rows, stack.block_columns))
        tile = {(1, 128): (32, 128), (128, 1): (128, 32)}.get(block, (64, 64))  # type: ignore[arg-type]
        spans_tiles = block[0] > tile[0] or block[1] > tile[1]
        needs_amaxes = kind == TWO_LEVEL or (
            spans_tiles and kind != FIXED and not (kind == DELAYED and job.has_history)
        )
        self.first: tuple[Tiling, Sizes] | None = None
        self.amaxes = 0
        if needs_amaxes or job.rotation is not None:
            measured = (WHOLE, WHOLE) if kind == TWO_LEVEL else block
            first_tile = tile if job.rotation is None else (ROTATED, TILE // ROTATED)
            self.first = _cover(job, first_tile, measured, stack[:2], 1 << 62)
            rows = stack.rows if stack.is_ragged else stack.rows * stack.matrices
            count = (rows // measured[0] + stack.matrices + 1) * triton.cdiv(stack.columns, measured[1])
            self.amaxes = triton.next_power_of_2(max(count, 4)) if needs_amaxes else 0

        extents, forms, target_sizes = [stack[:2]], [], []
        for target in job.targets:
            (rows, columns), is_flipped = _in_memory(job, target.shape), _is_flipped(job, target)
            extents.append((rows, columns))
            forms.append((target.content, is_flipped, _vector(rows if is_flipped else columns)))
            target_sizes.append(hidden((0 if stack.is_ragged else rows, columns)))  # 0 for each matrix's own
        scale_sizes: tuple[int, ...] = 0, 0, 0, 0
        if job.scales and len(job.scales.shape) == 2:
            scale_sizes = *_in_memory(job, job.scales.shape), *_in_memory(job, job.scales.strides)
            extents.append(
                tuple(1 if side == WHOLE else side * n for side, n in zip(block, scale_sizes, strict=False))
            )
        tiling, self.sizes = _cover(job, tile, block, tuple(map(max, zip(*extents, strict=True))), PROGRAMS)
        is_stochastic = job.grid.rounding == arithmetic.STOCHASTIC.value
        kinds = (
            job.grid.rounding,
            job.grid.kind,
            job.grid.scaling,
            kind,
            stack.is_transposed and is_stochastic,
        )
        self.tiling = tiling._replace(kinds=kinds, targets=tuple(forms))
        self.settings = (
            hidden(self.sizes),
            tuple(target_sizes),
            hidden(scale_sizes),
            job.rule,
            job.grid,
            job.scale_grid,
        )


def _is_flipped(job: Job, target: Target) -> bool:
    """Returns whether the target's memory runs down the source's columns."""
    down, across = _in_memory(job, target.strides)
    return down < across


@lru_cache(maxsize=1024)
def _launches(jobs: tuple[Job, ...]) -> tuple[list[_Passes], Launch | None, Launch]:
    passes = [_Passes(job) for job in jobs]
    first = None
    if measured := [each.first for each in passes if each.first]:
        tilings, sizes = zip(*measured, strict=True)
        programs, numbers = sum(each.programs for each in sizes), tuple(map(hidden, sizes))
        first = Launch(_measure_operands, programs, numbers, BF16_GRID, tilings, num_warps=WARPS)
    settings, tilings = tuple(each.settings for each in passes), tuple(each.tiling for each in passes)
    programs = sum(each.sizes.programs for each in passes)
    return passes, first, Launch(_cast_operands, programs, settings, tilings, num_warps=WARPS)


def _zeros_like(x: torch.Tensor, count: int) -> torch.Tensor:
    stream = triton.runtime.driver.active.get_current_stream(x.device.index) if x.is_cuda else 0
    if stream not in _zeros:
        _zeros[stream] = Zeros(torch.int32)
    return _zeros[stream].take(x.device, 1, count)


_NO_KEY = hidden((0, 0))


def cast(jobs: tuple[Job, ...], operands: list[Any]) -> None:
    """Does one job or two. Each operand is (x, targets, scales, inputs), with tensors as the job describes."""
    passes, first, second = _launches(jobs)
    measured, cast = [], []
    for job, own, (x, targets, scales, inputs) in zip(jobs, passes, operands, strict=True):
        amaxes = _zeros_like(x, own.amaxes) if own.amaxes else None
        if own.first:
            rotated = None if job.rotation is None else torch.empty_like(x, dtype=torch.bfloat16)
            measured += [(x, amaxes, inputs.ends, job.rotation, rotated)]
            x = x if rotated is None else rotated
        keys, key = None, _NO_KEY
        if inputs.keys is not None and inputs.ends is not None:
            keys = torch.from_numpy(inputs.keys).to(x.device, non_blocking=True)
        elif inputs.keys is not None:
            key = hidden(tuple(inputs.keys[0].tolist()))
        history = inputs.history or (None, None)
        cast += [(x, inputs.totals, scales, amaxes, inputs.ends, *history, keys, *key, *targets)]
    if first:
        first(*[*measured, ()][:2])
    second(*[*cast, ()][:2])
