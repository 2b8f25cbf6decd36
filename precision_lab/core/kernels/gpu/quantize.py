"""The kernels of `quantize`."""

from functools import lru_cache

import torch
import triton
import triton.language as tl

from ..jobs import SCALE
from ..layout import BlockScales, Layout, Pair
from ..maths.arithmetic import FIXED, GIVEN, TWO_LEVEL, Grid, ScaleRule
from .bound import arithmetic
from .launching import VECTOR, Launch, hidden, is_plain_float, memory, narrowed, read, revealed, write
from .primitives import Lanes, bits, like, maximum
from .tally import add_totals, amax_of, tally_tile
from .tiles import PATCH_AXIS, WARPS, Tiling, block_amaxes, fills_tile, locate, patch_amaxes, tiling

# In a block of up to this many tiles, each tile reads the others from the cache to find the block's amax.
# A larger block needs a first pass.
MOST_PIECES = tl.constexpr(4)


@triton.jit
def _tile_amax(x: Lanes, tile: Lanes, axes: Lanes, shape: tl.constexpr) -> Lanes:
    """Returns the amax of a tile that lies within one block. Under `COLUMNS` there is one for each column."""
    offsets = locate(tile, axes, shape)
    return tl.max(patch_amaxes(read(x, offsets.offset, offsets.inside)), PATCH_AXIS, keep_dims=True)


@triton.jit
def _amax_offsets(block: Lanes, amax: Lanes) -> Lanes:
    return block.to(tl.int64) * amax.numel + tl.arange(0, amax.numel)[None, None, :]


@triton.jit(do_not_specialize=["pieces"])
def _amax(tensors: Lanes, x: Lanes, pieces: Lanes, axes: Lanes, shape: tl.constexpr) -> None:
    amax = _tile_amax(x, tl.program_id(0), axes, shape)
    # Magnitudes are ordered as their bits are.
    tl.atomic_max(tensors[0] + _amax_offsets(tl.program_id(0) // pieces, amax), bits(amax), sem="relaxed")


@lru_cache(maxsize=1024)
def _amax_launch(tiles: Tiling) -> Launch:
    return Launch(_amax, tiles.programs, tiles.pieces, tiles.axes, tiles.shape, num_warps=WARPS)


def _find_amaxes(x: torch.Tensor, tiles: Tiling) -> torch.Tensor:
    """Returns the amax of each block, from a pass of its own."""
    amaxes = x.new_zeros(tiles.programs // tiles.pieces * tiles.scales_per_patch, dtype=torch.int32)
    _amax_launch(tiles)((amaxes,), memory(x))
    return amaxes.view(torch.float32)


@triton.jit
def _amaxes(
    amaxes: Lanes, x: Lanes, first_pass: Lanes, pieces: Lanes, axes: Lanes, shape: tl.constexpr
) -> Lanes:
    """Returns the amax of each patch's block, given the patches' own and those of any first pass."""
    tile = tl.program_id(0)
    if fills_tile(axes, shape):
        amax = tl.max(amaxes, PATCH_AXIS, keep_dims=True)
        if pieces > MOST_PIECES:
            amax = tl.load(first_pass + _amax_offsets(tile // pieces, amax))
        else:
            turn = 1
            while turn < pieces:  # the interpreter cannot run `range` to a run-time end
                other = tile - tile % pieces + (tile + turn) % pieces
                amax = maximum(_tile_amax(x, other, axes, shape), amax)
                turn += 1
        amaxes = tl.broadcast_to(amax, amaxes.shape)
    else:
        amaxes = block_amaxes(amaxes, axes)
    return amaxes


@triton.jit
def _halves(x: Lanes, shape: tl.constexpr) -> Lanes:
    """Returns the even and the odd columns of x, broadcast to this shape."""
    return x.broadcast_to(shape).reshape(shape[0], shape[1], shape[2] // 2, 2).split()


@triton.jit
def _in_turn(x: Lanes, index: Lanes, scales: Lanes, grid: Grid, key: Lanes, vector: tl.constexpr) -> Lanes:
    """Returns what `quantize_value` does, computed on one member of each vector at a time.

    All the members at once would not fit in registers.
    """
    if vector == 1:
        element, value = arithmetic.quantize_value(x, scales, grid, (index, key[0], key[1]))
    else:
        exact, indices = _halves(x, x.shape), _halves(index, x.shape)
        halves = [_halves(scale, x.shape) for scale in scales]
        even = _in_turn(exact[0], indices[0], [half[0] for half in halves], grid, key, vector // 2)
        odd = _in_turn(exact[1], indices[1], [half[1] for half in halves], grid, key, vector // 2)
        element, value = tl.join(even[0], odd[0]).reshape(x.shape), tl.join(even[1], odd[1]).reshape(x.shape)
    return element, value


@triton.jit
def _given_scales(decodes: Lanes, given: Lanes, offsets: Lanes) -> Lanes:
    """Returns the `scales` of `quantize_value`, loaded from those that were chosen beforehand.

    The zero points may be missing. The second level may be missing, one for all, or one for each block.
    """
    encodes, zero_points, outers = given[:3]
    zero_point_count, outer_count = revealed(given[3:])
    index, used = offsets.scale, offsets.uses_scale
    zero_point = tl.load(zero_points + index, used & (zero_point_count > 0), 0.0)
    outer = tl.load(outers + tl.where(outer_count > 1, index, 0), used & (outer_count > 0), 1.0)
    return tl.load(encodes + index, used, 1.0), tl.load(decodes + index, used, 1.0), zero_point, outer


@triton.jit
def _quantize(
    tensors: Lanes,
    x: Lanes,
    elements: Lanes,
    given: Lanes,
    settings: Lanes,
    axes: Lanes,
    rule: ScaleRule,
    grid: Grid,
    scale_grid: Grid,
    shape: tl.constexpr,
    is_float: tl.constexpr,
) -> None:
    values, scales, totals, amaxes, tensor_amax = tensors
    pieces, key_low, key_high = [n.to(tl.int32) for n in revealed(settings)]
    offsets = locate(tl.program_id(0), axes, shape)
    exact = read(x, offsets.offset, offsets.inside)
    if len(given) == 0:
        amax = patch_amaxes(exact)
        if rule.kind != arithmetic.FIXED:
            amax = _amaxes(amax, x, amaxes, pieces, axes, shape)
        whole_amax = tl.load(tensor_amax, rule.kind == arithmetic.TWO_LEVEL, 0.0)
        encode, decode = arithmetic.derive_scales(amax, whole_amax, rule, grid, scale_grid)
        tl.store(scales + offsets.scale, decode, offsets.has_scale)
        tile_scales = encode, decode, like(whole_amax, 0.0), arithmetic.outer_scale(whole_amax, rule, grid)
    else:
        tile_scales = _given_scales(scales, given, offsets)
    element, value = _in_turn(
        exact, offsets.position, tile_scales, narrowed(grid, is_float), (key_low, key_high), shape[3]
    )
    tl.store(values + offsets.offset, value, offsets.inside)
    write(elements, offsets.offset, element, offsets.inside)
    tile_amax, value = amax_of(exact), tl.where(offsets.inside, value, 0.0)
    add_totals(
        totals, *tally_tile(exact, element, value, offsets.inside, tile_amax, grid, shape[3]), tile_amax
    )


@lru_cache(maxsize=1024)
def _launch(tiles: Tiling, rule: ScaleRule, grid: Grid, scale_grid: Grid) -> Launch:
    settings = tiles.axes, rule, grid, scale_grid, tiles.shape, rule.kind != GIVEN and is_plain_float(grid)
    # At 128 registers two programs share a multiprocessor, so one computes while the other waits for memory.
    registers = 128 if tiles.shape[3] == VECTOR else None
    return Launch(_quantize, tiles.programs, *settings, num_warps=WARPS, maxnreg=registers)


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
) -> torch.Tensor:
    """Returns `Totals` on the device, after filling the values, the elements and the scales."""
    tiles = tiling(layout, block)
    amaxes = tensor_amax = scales.decodes  # unread, where None would compile another kernel
    given: tuple[object, ...] = ()
    if rule.kind == GIVEN:
        counts = tuple(0 if matrix is None else matrix.numel() for matrix in scales[2:])
        matrices = (scales.decodes if matrix is None else matrix for matrix in scales[1:])
        given = *matrices, *hidden(counts)
    elif rule.kind != FIXED and tiles.pieces > MOST_PIECES.value:
        amaxes = _find_amaxes(x, tiles)
    if rule.kind == TWO_LEVEL:
        tensor_amax = _find_amaxes(x, tiling(layout.flat, layout.flat[:2]))
    totals = x.new_zeros(SCALE, dtype=torch.float64)
    tensors = (values, scales.decodes, totals, amaxes, tensor_amax)
    launch = _launch(tiles, rule, grid, scale_grid)
    launch(tensors, memory(x), memory(elements), given, hidden((tiles.pieces, *key)))
    return totals
