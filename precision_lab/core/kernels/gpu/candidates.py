"""The kernels that try several scales on a block."""

import torch
import triton
import triton.language as tl

from ..maths.arithmetic import Grid, ScaleRule
from ..maths.candidates import NVFP4_BLOCK
from .bound import arithmetic
from .launching import hidden, launch, memory, read, revealed
from .primitives import Lanes, like

GROUP = tl.constexpr(32)  # the pieces of blocks, or the patches of 16×16, that one program takes


@triton.jit
def _clipping_errors(
    errors: Lanes, blocks: Lanes, ranges: Lanes, sizes: Lanes, step: Lanes, rule: ScaleRule, grid: Grid
) -> None:
    """Finds each candidate's squared error.

    A tile's rows are pieces of blocks, and its columns candidates.
    """
    count, length, pieces = revealed(sizes)
    piece = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None]
    block = piece // pieces
    start = piece % pieces * arithmetic.PIECE
    number = tl.arange(0, arithmetic.CANDIDATES)[None, :]
    inside = block < count
    low, high, largest = [tl.load(ranges + 3 * block + k, inside, 0.0) for k in (0, 1, 2)]
    ratios = arithmetic.clipping_ratio(largest, step, number.to(tl.float32))
    scales = arithmetic.range_scales(ratios * low, ratios * high, rule, grid)
    total, i = tl.zeros(ratios.shape, tl.float64), 0
    while i < tl.minimum(length, arithmetic.PIECE):
        x = tl.load(blocks + block * length + start + i, inside & (start + i < length), 0.0)
        total = arithmetic.add_squared_error(total, like(ratios, x), scales, grid)
        i += 1
    tl.store(errors + piece * arithmetic.CANDIDATES + number, total, inside)


def clipping_errors(
    blocks: torch.Tensor, errors: torch.Tensor, ranges: torch.Tensor, step: float, rule: ScaleRule, grid: Grid
) -> None:
    (count, length), pieces = blocks.shape, errors.shape[1]
    programs = triton.cdiv(count * pieces, GROUP.value)
    launch(
        _clipping_errors, programs, errors, blocks, ranges, hidden((count, length, pieces)), step, rule, grid
    )


@triton.jit
def _sum_of_rows(errors: Lanes) -> Lanes:
    """Returns the sum over each patch's 16 rows, in every row.

    Each half is added to the other, as in Transformer Engine. `tl.sum` alone promises no order.
    """
    total = errors
    for halvings in tl.static_range(1, 5):
        total = tl.sum(total.reshape(GROUP, 2, 16 >> halvings), 1)
    return like(errors, total)


@triton.jit
def _nvfp4_scales(
    planes: Lanes, x: Lanes, amaxes: Lanes, sizes: Lanes, rule: ScaleRule, grid: Grid, scale_grid: Grid
) -> None:
    """Chooses NVFP4's scales. A tile's rows are patches of 16×16, and its columns are each patch's rows."""
    rows, columns, row_step, column_step, height, plane_step, down_step, across_step = revealed(sizes)
    patch, across = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None], tl.cdiv(columns, 16)
    row, block = patch // across * 16 + tl.arange(0, 16)[None, :], patch % across
    start = row * row_step + block * 16 * column_step
    remaining = tl.where(row < rows, columns - block * 16, 0)
    tensor_amax = tl.load(amaxes + tl.minimum(row, rows - 1))
    amax = like(tensor_amax, 0.0)
    for j in range(16):
        amax = arithmetic.larger_magnitude(amax, read(x, start + j * column_step, j < remaining))
    if height > 1:
        amax = like(amax, tl.max(amax, 1, keep_dims=True))
    if rule.kind == arithmetic.TWO_LEVEL:
        encode, decode = arithmetic.two_level_scales(amax, tensor_amax, rule, grid, scale_grid)
    else:
        four, six = arithmetic.four_and_six(amax, tensor_amax, rule, grid, scale_grid)
        to_four = arithmetic.two_level_encode(four, tensor_amax, rule, grid)
        to_six = arithmetic.two_level_encode(six, tensor_amax, rule, grid)
        error_four, error_six = like(amax, 0.0), like(amax, 0.0)
        for j in range(16):
            exact = read(x, start + j * column_step, j < remaining)
            error_four = arithmetic.add_nvfp4_error(error_four, exact, to_four, four, tensor_amax, rule, grid)
            error_six = arithmetic.add_nvfp4_error(error_six, exact, to_six, six, tensor_amax, rule, grid)
        if height > 1:
            error_four, error_six = _sum_of_rows(error_four), _sum_of_rows(error_six)
        encode = tl.where(error_four < error_six, to_four, to_six)
        decode = tl.where(error_four < error_six, four, six)
    address = planes + row // height * down_step + block * across_step
    has_scale = (row < rows) & (row % height == 0)
    tl.store(address, decode, has_scale)
    tl.store(address + plane_step, encode, has_scale)


def nvfp4_scales(
    x: torch.Tensor,
    planes: torch.Tensor,
    amaxes: torch.Tensor,
    height: int,
    rule: ScaleRule,
    grid: Grid,
    scale_grid: Grid,
) -> None:
    patches = triton.cdiv(x.shape[0], NVFP4_BLOCK) * triton.cdiv(x.shape[1], NVFP4_BLOCK)
    sizes = hidden((*x.shape, *x.stride(), height, *planes.stride()))
    programs = triton.cdiv(patches, GROUP.value)
    launch(_nvfp4_scales, programs, planes, memory(x), amaxes, sizes, rule, grid, scale_grid)
