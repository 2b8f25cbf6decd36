"""Block scales in cuBLAS's 128×4 tiles, which a file may hold under their usual name and shape."""

import math

import torch

from .blocks import Shape
from .entries import LazyTensor, Unreadable
from .values import CodeValues, scale_values, unpack

TILE_ROWS, TILE_COLUMNS = 128, 4
SAMPLED_BLOCKS = 1 << 15
SURE = 6  # standard errors by which one order must lead the other


def _padded(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def _untile(scales: torch.Tensor, grid: Shape) -> torch.Tensor:
    """Returns tiled scales in row order, without their padding."""
    rows = math.prod(grid[:-1])
    # A tile is stored by row % 32, then by row // 32, and then by column.
    tiles = scales.reshape(math.ceil(rows / TILE_ROWS), -1, 32, TILE_ROWS // 32, TILE_COLUMNS)
    matrix = tiles.permute(0, 3, 2, 1, 4).reshape(_padded(rows, TILE_ROWS), -1)
    return matrix[:rows, : grid[-1]].reshape(grid)


def untiled(scales: LazyTensor, grid: Shape) -> LazyTensor:
    return LazyTensor(grid, scales.dtype, lambda: _untile(scales.read(), grid))


def _likelier(orders: torch.Tensor, codes: torch.Tensor) -> int | None:
    """Returns which of two orders of the scales belongs to these codes, or None if neither stands out.

    Both signs compare only neighbouring blocks, since whole regions of a weight may differ in any way.
    """
    sizes = codes.unflatten(1, (orders.shape[2], -1)).abs().mean(2)
    steps = orders.clamp(min=torch.finfo().tiny).log2().diff(dim=2)
    # The block with the larger scale tends to hold an outlier, so its other codes are smaller.
    agreement = -steps.clamp(-0.5, 0.5) * sizes.where(sizes > 0, math.nan).diff(dim=1)
    # A scale is about a row's size times a column's, so neighbouring rows take the same steps.
    smoothness = -steps.diff(dim=1).abs()
    for first, second in agreement, smoothness:
        lead = (second - first).nan_to_num()
        if abs(lead.sum()) > SURE * lead.norm():
            return int(lead.sum() > 0)
    return None


def in_row_order(
    scales: LazyTensor, grid: Shape, stored: LazyTensor, values: CodeValues, refusal: str
) -> LazyTensor:
    """Returns a matrix's scales in row order and without padding, however they are stored.

    If the shapes allow both orders, each reading decides from the scales and the `stored` codes. If those
    do not tell either, it raises `refusal`, or takes the scales as they lie if that is empty.
    """
    (rows, columns), (stored_rows, stored_columns) = grid, scales.shape
    # Tiles pad the columns to a multiple of 4, and ModelOpt's padding_strategy to one of 16.
    if stored_columns not in (columns, _padded(columns, TILE_COLUMNS), _padded(columns, 16)):
        return scales
    may_be_tiled = stored_rows == _padded(rows, TILE_ROWS) and stored_columns % TILE_COLUMNS == 0
    if stored_rows != rows or stored_columns not in (columns, _padded(columns, 16)):
        return untiled(scales, grid) if may_be_tiled else scales
    as_rows = LazyTensor(grid, scales.dtype, lambda: scales.read()[:, :columns])

    def read() -> torch.Tensor:
        orders, step = (as_rows, untiled(scales, grid)), math.ceil(rows * columns / SAMPLED_BLOCKS)
        factors = [scale_values(order).read() for order in orders]
        choice = _likelier(torch.stack(factors)[:, ::step], unpack(stored.read()[::step], values))
        if choice is None and refusal and not torch.equal(*factors):
            raise Unreadable(refusal)
        return orders[choice or 0].read()

    return LazyTensor(grid, scales.dtype, read) if may_be_tiled else as_rows
