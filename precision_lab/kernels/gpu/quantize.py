"""The kernels of `quantize`. A tile has four axes, so that one kernel serves every block shape."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..arithmetic import FIXED, TWO_LEVEL, Grid, ScaleRule
from ..layout import Layout, Pair
from . import TILE, arithmetic, launch, raw, read
from .primitives import Lanes, bits, like
from .tally import empty_totals, merged, tally_tile

LARGEST_TILE = 1 << 14  # a block up to this size is read only once


class Axis(NamedTuple):
    """How programs cover one axis: each takes `group` blocks, or one of the `pieces` of a single block."""

    block: int
    blocks: int
    pieces: int
    programs: int


def _tiling(layout: Layout, block: Pair) -> tuple[Axis, Axis, tuple[int, int, int, int]]:
    """Both axes, and the tile's shape: blocks down, rows of each, blocks across, columns of each."""
    height, width = map(triton.next_power_of_2, block)
    blocks = triton.cdiv(layout.rows, block[0]), triton.cdiv(layout.columns, block[1])
    # A warp should read 32 neighbouring elements, even from narrow blocks.
    across = min(max(32 // width, TILE // (height * width), 1), triton.next_power_of_2(blocks[1]))
    if height * across * width > LARGEST_TILE:
        width = min(width, TILE)
        height = min(height, TILE // (across * width))
    down = 1 if height < block[0] or width < block[1] else max(TILE // (height * across * width), 1)
    axes = []
    for side, count, group, span in zip(block, blocks, (down, across), (height, width), strict=True):
        pieces = triton.cdiv(side, span)
        axes.append(Axis(side, count, pieces, triton.cdiv(count, group) * pieces))
    return axes[0], axes[1], (down, height, across, width)


@triton.jit
def _cover(program: Lanes, axis: Axis, length: int, group: Lanes, span: Lanes) -> Lanes:
    block = (program // axis.pieces).to(tl.int64) * group.numel + group
    within = (program % axis.pieces).to(tl.int64) * span.numel + span
    position = block * axis.block + within
    return block, position, (within < axis.block) & (position < length)


@triton.jit
def _tile(layout: Layout, down: Axis, across: Axis, shape: tl.constexpr) -> Lanes:
    """This program's rows, columns and mask, and the places of its blocks' scales with their mask."""
    program = tl.program_id(0)
    groups, spans = tl.arange(0, shape[0])[:, None, None, None], tl.arange(0, shape[1])[None, :, None, None]
    band, row, rows_inside = _cover(program // across.programs, down, layout.rows, groups, spans)
    groups, spans = tl.arange(0, shape[2])[None, None, :, None], tl.arange(0, shape[3])[None, None, None, :]
    block, column, columns_inside = _cover(program % across.programs, across, layout.columns, groups, spans)
    has_scale = (band < down.blocks) & (block < across.blocks)
    return row, column, rows_inside & columns_inside, band * across.blocks + block, has_scale


@triton.jit
def _tile_amaxes(x: Lanes) -> Lanes:
    magnitude = arithmetic.larger_magnitude(like(x, 0.0), x)
    return tl.max(tl.max(magnitude, 3, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _amax(x: Lanes, amaxes: Lanes, layout: Layout, down: Axis, across: Axis, shape: tl.constexpr) -> None:
    row, column, inside, place, has_scale = _tile(layout, down, across, shape)
    amax = _tile_amaxes(read(x + (row * layout.columns + column), inside))
    tl.atomic_max(amaxes + place, bits(amax), has_scale)  # magnitudes are ordered as their bits are


def _block_amaxes(x: torch.Tensor, layout: Layout, block: Pair) -> torch.Tensor:
    down, across, shape = _tiling(layout, block)
    amaxes = x.new_zeros(down.blocks * across.blocks, dtype=torch.int32)
    launch(_amax, down.programs * across.programs, raw(x), amaxes, layout, down, across, shape)
    return amaxes.view(torch.float32)


@triton.jit(do_not_specialize=["key_low", "key_high"])
def _quantize(
    x: Lanes,
    values: Lanes,
    elements: Lanes,
    scales: Lanes,
    totals: Lanes,
    amaxes: Lanes,
    tensor_amax: Lanes,
    layout: Layout,
    down: Axis,
    across: Axis,
    rule: ScaleRule,
    grid: Grid,
    e4m3: Grid,
    key_low: int,
    key_high: int,
    shape: tl.constexpr,
) -> None:
    row, column, inside, place, has_scale = _tile(layout, down, across, shape)
    offset = row * layout.columns + column
    exact = read(x + offset, inside)
    amax = _tile_amaxes(exact) if amaxes is None else tl.load(amaxes + place, has_scale, 0.0)
    whole_amax = tl.zeros((), tl.float32) if tensor_amax is None else tl.load(tensor_amax)

    encode, decode = arithmetic.derive_scales(amax, whole_amax, rule, grid, e4m3)
    outer = arithmetic.outer_scale(whole_amax, rule, grid, e4m3)
    index = (row * layout.row_step + column * layout.column_step).to(tl.int32)
    element, value = arithmetic.quantize_value(exact, encode, decode, outer, grid, (index, key_low, key_high))
    tl.store(scales + place, decode, has_scale)
    tl.store(values + offset, value, inside)
    tl.store(
        elements + offset, bits(element) >> 16 if elements.dtype.element_ty == tl.int16 else element, inside
    )
    tally_tile(exact, element, value, inside, grid, totals)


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
) -> torch.Tensor:
    down, across, shape = _tiling(layout, block)
    amaxes = tensor_amax = None
    if rule.kind != FIXED and down.pieces * across.pieces > 1:
        amaxes = _block_amaxes(x, layout, block)
    if rule.kind == TWO_LEVEL:
        tensor_amax = _block_amaxes(x, layout.flat, layout.flat[:2])
    totals = empty_totals(x, down.programs * across.programs)
    tensors = raw(x), values, raw(elements), scales, totals, amaxes, tensor_amax
    warps = 4 * max(torch.Size(shape).numel() // TILE, 1)
    launch(
        _quantize, len(totals), *tensors, layout, down, across, rule, grid, e4m3, *key, shape, num_warps=warps
    )
    return merged(totals)
