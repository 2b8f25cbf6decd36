"""How programs share out a matrix of blocks. The blocks' shape is a run-time value.

A tile is a list of patches of a fixed shape, and the patches of one block are neighbours in it. Its three
axes are the patches, and the rows and the columns of each. There are two shapes of patch:

- `RUN` is 16 neighbours in a row, which share a scale. It serves every block but a single column.
- `COLUMNS` is 16 rows of 32 columns, each with its own scale, so that a warp still reads along rows.
"""

from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

from ..layout import Layout, Pair
from .bound import arithmetic
from .launching import hidden, in_vectors, revealed, vector_width
from .primitives import Lanes, like

TILE, WARPS = 1 << 12, 8  # the elements of a program, and its warps
RUN, COLUMNS = (1, 16), (16, 32)
NARROWEST_TILE = 64  # columns, so that reads fill whole cache lines

# A warp's threads should lie across patches, so that each holds few scales. After the columns, Triton 3.6
# spreads them along the first axis, and later versions along the second. The results are the same either way.
PATCH_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)
ROW_AXIS = tl.constexpr(1 - PATCH_AXIS.value)


class Axis(NamedTuple):
    """How tiles cover one axis: each takes several blocks, or one of the `pieces` of a single block."""

    length: Lanes
    step: Lanes  # of the position by which stochastic rounding draws
    block: Lanes
    blocks: Lanes
    pieces: Lanes
    groups: Lanes  # of blocks that share a tile
    group_bits: Lanes  # log2 of the blocks in a group
    patch_bits: Lanes  # log2 of the patches that a tile has for each block


class Tiling(NamedTuple):
    """How the programs of one launch cover a matrix."""

    programs: int  # one for each tile
    pieces: int  # the tiles that one block takes, which have consecutive numbers
    axes: tuple[tuple[int, ...], ...]  # down and across, hidden
    shape: tuple[int, int, int, int]  # patches, rows, columns and vector width: all that is compiled in

    @property
    def scales_per_patch(self) -> int:
        return 1 if self.shape[1] == 1 else self.shape[2]


class Cover(NamedTuple):
    """One axis of a tile. What differs among its patches is relative, so that it fits in 32 bits."""

    origin: Lanes
    start: Lanes  # of each patch, from the origin
    left: Lanes  # elements from each start to the end of its block or of the matrix
    first_block: Lanes
    block: Lanes  # of each patch, from the first


class TileOffsets(NamedTuple):
    """Where a tile's elements and its patches' scales are."""

    offset: Lanes
    inside: Lanes
    position: Lanes  # by which stochastic rounding draws
    scale: Lanes
    has_scale: Lanes  # true for one patch of each block
    uses_scale: Lanes  # true for every patch that has an element


@lru_cache(maxsize=1024)
def tiling(layout: Layout, block: Pair) -> Tiling:
    """Returns the tiling with the fewest programs, among those whose tiles are wide enough to read fast."""
    patch = COLUMNS if block[0] > 1 and block[1] == 1 else RUN
    if patch == COLUMNS:
        block = block[0], COLUMNS[1]
    patches = TILE // (patch[0] * patch[1])
    width = min(triton.next_power_of_2(triton.cdiv(block[1], patch[1])), patches)
    height = min(triton.next_power_of_2(triton.cdiv(block[0], patch[0])), patches // width)
    room = patches // (height * width)  # for this many blocks

    def axis(number: int, group: int, span: int) -> Axis:
        blocks = triton.cdiv(layout[number], block[number])
        pieces, groups = triton.cdiv(block[number], span * patch[number]), triton.cdiv(blocks, group)
        logs = group.bit_length() - 1, span.bit_length() - 1
        return Axis(layout[number], layout[2 + number], block[number], blocks, pieces, groups, *logs)

    groups = [room >> halvings for halvings in range(room.bit_length())]
    wide = [n for n in groups if n * width * patch[1] >= min(NARROWEST_TILE, layout.columns)] or [room]
    down, across = min(
        ((axis(0, room // n, height), axis(1, n, width)) for n in wide),
        key=lambda axes: axes[0].groups * axes[1].groups,
    )
    pieces = down.pieces * across.pieces
    shape = patches, *patch, vector_width(layout.columns, block[1])
    return Tiling(down.groups * across.groups * pieces, pieces, (hidden(down), hidden(across)), shape)


@triton.jit
def _cover(axis: Axis, group: Lanes, piece: Lanes, block: Lanes, patch: Lanes, side: tl.constexpr) -> Lanes:
    """Returns the `Cover` of one axis, given each patch's block in the group and its place in that block."""
    group_bits, patch_bits = axis.group_bits.to(tl.int32), axis.patch_bits.to(tl.int32)
    block, within = block & ((1 << group_bits) - 1), (patch & ((1 << patch_bits) - 1)) * side
    first_block, skipped = group.to(tl.int64) << group_bits, (piece.to(tl.int64) << patch_bits) * side
    origin, start = first_block * axis.block + skipped, block * axis.block.to(tl.int32) + within
    left_of_block = tl.minimum(axis.block - skipped, 1 << 30).to(tl.int32) - within
    left_of_axis = tl.minimum(axis.length - origin, 1 << 30).to(tl.int32) - start
    return Cover(origin, start, tl.minimum(left_of_block, left_of_axis), first_block, block)


@triton.jit
def _block_bits(axes: Lanes) -> Lanes:
    """Returns log2 of the number of patches that a tile has for each block."""
    return (Axis(*revealed(axes[0])).patch_bits + Axis(*revealed(axes[1])).patch_bits).to(tl.int32)


@triton.jit
def locate(tile: Lanes, axes: Lanes, shape: tl.constexpr) -> Lanes:
    """Returns the `TileOffsets` of a tile."""
    down, across = Axis(*revealed(axes[0])), Axis(*revealed(axes[1]))
    length, width = in_vectors(across.length, shape[3]), in_vectors(across.block, shape[3])
    across = Axis(length, across.step, width, *across[3:])
    pieces_across, groups_across = across.pieces.to(tl.int32), across.groups.to(tl.int32)
    pieces = down.pieces.to(tl.int32) * pieces_across
    group, piece = tile // pieces, tile % pieces

    # A patch's number has four fields, from the top: its block down and across, then its place in that block.
    patch = tl.arange(0, shape[0]).expand_dims((ROW_AXIS, 2))
    block_bits = (down.patch_bits + across.patch_bits).to(tl.int32)
    block = patch >> block_bits
    block_down, patch_down = block >> across.group_bits.to(tl.int32), patch >> across.patch_bits.to(tl.int32)
    rows = _cover(down, group // groups_across, piece // pieces_across, block_down, patch_down, shape[1])
    columns = _cover(across, group % groups_across, piece % pieces_across, block, patch, shape[2])

    i, j = tl.arange(0, shape[1]).expand_dims((PATCH_AXIS, 2)), tl.arange(0, shape[2])[None, None, :]
    row, column = rows.start + i, columns.start + j
    offset = (rows.origin * length + columns.origin) + row * length + column
    index = (rows.origin * down.step + columns.origin * across.step).to(tl.int32)
    index += row * down.step.to(tl.int32) + column * across.step.to(tl.int32)
    band = rows.first_block + rows.block
    if shape[1] == 1:
        scale = band * across.blocks + columns.first_block + columns.block
        uses_scale = (rows.left > 0) & (columns.left > 0)
    else:
        scale = band * length + columns.origin + column
        uses_scale = (rows.left > 0) & (j < columns.left)
    inside = (i < rows.left) & (in_vectors(j, shape[3]) < columns.left)
    return TileOffsets(
        offset, inside, index, scale, uses_scale & (patch + piece == block << block_bits), uses_scale
    )


@triton.jit
def patch_amaxes(x: Lanes) -> Lanes:
    magnitude = arithmetic.larger_magnitude(like(x, 0.0), x)
    if x.shape[ROW_AXIS] == 1:
        amaxes = tl.max(magnitude, 2, keep_dims=True)
    else:
        amaxes = tl.max(magnitude, ROW_AXIS, keep_dims=True)
    return amaxes


@triton.jit
def block_amaxes(amaxes: Lanes, axes: Lanes) -> Lanes:
    """Returns, for each patch, the largest amax among its block's patches in this tile."""
    block_bits = _block_bits(axes)
    for bits in tl.static_range(1, 8):
        if 1 << bits < amaxes.shape[PATCH_AXIS] and block_bits == bits:
            amaxes = _largest_of_each(amaxes, 1 << bits)
    return amaxes


@triton.jit
def _largest_of_each(amaxes: Lanes, count: tl.constexpr) -> Lanes:
    blocks = amaxes.reshape(amaxes.shape[PATCH_AXIS] // count, count, amaxes.shape[2])
    return tl.max(blocks, 1, keep_dims=True).broadcast_to(blocks.shape).reshape(amaxes.shape)


@triton.jit
def fills_tile(axes: Lanes, shape: tl.constexpr) -> Lanes:
    """Returns whether all the patches of a tile belong to one block."""
    return 1 << _block_bits(axes) == shape[0]
