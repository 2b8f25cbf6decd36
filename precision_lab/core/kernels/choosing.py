"""Chooses, in a pass of their own, the scales that `quantize` cannot derive from a block's amax."""

import math

import torch
from torch.nn.functional import pad

from . import drivers
from .grids import scale_grid
from .layout import BlockScales, Pair, as_stored
from .maths import torch_primitives
from .maths.arithmetic import Grid, ScaleRule
from .maths.bind import bind
from .maths.candidates import CANDIDATES, NVFP4_BLOCK, PIECE

on_tensors = bind(torch_primitives, lambda function: function)

COARSE_STEP, FINE_STEP = 1 / 16, 1 / 128  # between the clipping ratios of the two passes
BLOCKS_AT_ONCE = 1 << 14  # on the CPU, so that the candidates' errors stay in cache
BLOCKS_AT_ONCE_ON_GPU = 1 << 20


def _tiled(matrix: torch.Tensor, block: Pair) -> torch.Tensor:
    """Returns the matrix in float32, padded with zeros, with four axes.

    They are the blocks down, a block's rows, the blocks across and a block's columns.
    """
    (rows, columns), (height, width) = matrix.shape, block
    matrix = matrix.contiguous().float()  # torch transposes two axes several times faster than four
    if rows % height or columns % width:
        matrix = pad(matrix, (0, -columns % width, 0, -rows % height))
    return matrix.unflatten(1, (-1, width)).unflatten(0, (-1, height))


def as_blocks(matrix: torch.Tensor, block: Pair) -> torch.Tensor:
    """Returns the matrix in float32, padded with zeros, with three axes.

    They are the blocks down, the blocks across, and one block's values row by row.
    """
    return _tiled(matrix, block).transpose(1, 2).contiguous().flatten(2)


def _ends(x: torch.Tensor, axes: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the least and the greatest of 0 and the values along these axes, in float32. NaN is skipped."""
    high = x.amax(axes) if x.is_cpu else None  # a GPU would have to wait to learn that there is no NaN
    if high is None or high.isnan().any():
        x = x.nan_to_num(0.0, math.inf, -math.inf)
        high = x.amax(axes)
    return x.amin(axes).float().clamp_(max=0), high.float().clamp_(min=0)


def _best_ratios(
    blocks: torch.Tensor, low: torch.Tensor, high: torch.Tensor, rule: ScaleRule, grid: Grid
) -> torch.Tensor:
    """Returns, for each block, the share of its range that gives the least squared error.

    A coarse pass begins with no clipping. A fine pass then tries the ratios around its winner, and the winner
    itself again, so the result is never worse than no clipping.
    """
    pieces = -(-blocks.shape[1] // PIECE)
    errors = blocks.new_empty(len(blocks), pieces, CANDIDATES, dtype=torch.float64)

    def best_from(largest: torch.Tensor, step: float) -> torch.Tensor:
        driver = drivers.driver_for(blocks, "candidates")
        driver.clipping_errors(blocks, errors, torch.stack([low, high, largest], 1), step, rule, grid)
        totals = errors[:, 0] if pieces == 1 else errors.sum(1)
        return on_tensors.clipping_ratio(largest, step, totals.argmin(1).float())

    coarse = best_from(torch.ones_like(high), COARSE_STEP)
    return best_from(coarse + COARSE_STEP, FINE_STEP)


def scales_from_ranges(
    matrix: torch.Tensor, block: Pair, rule: ScaleRule, grid: Grid, clips: bool
) -> BlockScales:
    """Returns scales and zero points that cover each block's range.

    With `clips` they cover the share of that range that gives the least squared error.
    """
    block = min(block[0], matrix.shape[0]), min(block[1], matrix.shape[1])
    if clips:
        blocks = as_blocks(matrix, block)
        low, high = _ends(blocks, (2,))
        count = BLOCKS_AT_ONCE if matrix.is_cpu else BLOCKS_AT_ONCE_ON_GPU
        parts = zip(*(x.flatten(0, 1).split(count) for x in (blocks, low, high)), strict=True)
        ratios = torch.cat([_best_ratios(chunk, lows, highs, rule, grid) for chunk, lows, highs in parts])
        low, high = low * ratios.view_as(low), high * ratios.view_as(high)
    elif matrix.T.is_contiguous():
        low, high = (end.T for end in _ends(_tiled(matrix.T, block[::-1]), (1, 3)))
    else:
        low, high = _ends(_tiled(matrix, block), (1, 3))
    encodes, decodes, zero_points, _ = on_tensors.range_scales(low, high, rule, grid)
    return BlockScales(decodes, encodes, zero_points if rule.kind == on_tensors.AFFINE else None)


def nvfp4_scales(matrix: torch.Tensor, height: int, rule: ScaleRule, grid: Grid, by_row: bool) -> BlockScales:
    """Returns the scales of 1×16 or 16×16 blocks, with four-over-six or a second level for each row."""
    matrix, _, transposed = as_stored(matrix, (torch.float32, torch.bfloat16), 6)
    low, high = _ends(matrix, (1,) if by_row else (0, 1))
    amaxes = torch.maximum(low.abs(), high).view(-1, 1)
    shape = -(-matrix.shape[0] // height), -(-matrix.shape[1] // NVFP4_BLOCK)
    # A plane of decode scales and one of encode scales, in the matrix's memory order, as `quantize` needs.
    planes = amaxes.new_empty(2, *shape[::-1]).mT if transposed else amaxes.new_empty(2, *shape)
    row_amaxes = amaxes.expand(len(matrix), 1).contiguous()
    drivers.driver_for(matrix, "candidates").nvfp4_scales(
        matrix, planes, row_amaxes, height, rule, grid, scale_grid(rule)
    )
    return BlockScales(planes[0], planes[1], outers=on_tensors.outer_scale(amaxes, rule, grid))
