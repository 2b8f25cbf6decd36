"""From stored codes to float32 values: unpacking from the lowest bit up, and ordering and applying scales."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch.nn.functional import pad

from precision_lab.core.formats import Format, get_format
from ..entries import LazyTensor, Shape, Unreadable
from .blocks import Block, grid_of

BAND = 1 << 16  # codes at a time, so that their indices stay in cache
TILE_ROWS, TILE_COLUMNS = 128, 4  # of the tiles in which cuBLAS wants block scales
SAMPLED_BLOCKS = 1 << 15
SURE = 6  # standard errors by which one order of the scales must lead the other
CodeValues = tuple[float, ...]  # the value of each code, so its length gives the width
InPlace = Callable[[torch.Tensor, torch.Tensor], object]


@cache
def float_codes(format: Format) -> CodeValues:
    """Returns the value of each code of a floating-point format."""
    return tuple(map(format.decode, range(2**format.bits)))


def offset_codes(bits: int) -> CodeValues:
    """Returns the value of each code of an integer that compressed-tensors has shifted to be positive."""
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Returns `table[codes]`, computed a band at a time."""
    result = torch.empty(codes.shape, dtype=table.dtype)
    for part, out in zip(codes.reshape(-1).split(BAND), result.view(-1).split(BAND), strict=True):
        torch.index_select(table, 0, part.int(), out=out)
    return result


def _codes(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns the codes that the bytes hold, one in each byte. Every `bits` bytes hold eight codes."""
    groups = pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
    codes = []
    for start in range(0, 8 * bits, bits):
        byte, shift = divmod(start, 8)
        code = groups[..., byte] >> shift
        if shift + bits > 8:
            code |= groups[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(-2)


def unpack(stored: torch.Tensor, values: CodeValues) -> torch.Tensor:
    data = stored.cpu().contiguous().view(-1).view(torch.uint8).view(*stored.shape[:-1], -1)
    table, bits = torch.tensor(values, dtype=torch.float32), int(math.log2(len(values)))
    if bits == 4:  # one look-up gives both values of a byte
        pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1)
        return _look_up(pairs.view(torch.int64)[:, 0], data).view(torch.float32)
    return _look_up(table, data if bits == 8 else _codes(data, bits))


def unpacked(stored: LazyTensor, values: CodeValues, length: int) -> LazyTensor:
    """Returns the values of the first `length` codes that are packed along the last axis."""
    shape = (*stored.shape[:-1], length)
    return LazyTensor(shape, torch.float32, lambda: unpack(stored.read(), values)[..., :length].contiguous())


def widened(stored: LazyTensor) -> LazyTensor:
    """Returns a float32 copy. FP8 goes through a table, which is faster than torch's own conversion."""

    def read() -> torch.Tensor:
        x = stored.read().cpu()
        if x.dtype.is_floating_point and x.dtype.itemsize == 1 and x.dtype != torch.float8_e8m0fnu:
            return unpack(x, float_codes(get_format(x.dtype))).view(x.shape)
        return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    return LazyTensor(stored.shape, torch.float32, read)


def viewed(stored: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(stored.shape, dtype, lambda: stored.read().view(dtype))


def transposed(entry: LazyTensor) -> LazyTensor:
    *stack, rows, columns = entry.shape
    return entry._replace(shape=(*stack, columns, rows), read=lambda: entry.read().mT)


def scale_values(stored: LazyTensor) -> LazyTensor:
    """Returns the scales in float32. Scales stored as uint8 are the exponents of the MX formats."""
    return widened(viewed(stored, torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored)


def _by_block(operation: InPlace, x: torch.Tensor, grid: torch.Tensor, block: Block) -> None:
    """Applies the operation in place to each block of x, with that block's number in `grid`.

    Blocks along the last axis are broadcast, so that the grid is not spread to the size of x.
    """
    for axis, side in enumerate(block):
        if isinstance(side, tuple):
            grid = grid.repeat_interleave(torch.tensor(side), axis)
        elif axis < x.ndim - 1 and 1 < side < x.shape[axis]:
            grid = grid.index_select(axis, torch.arange(x.shape[axis]) // side)
    width = block[-1] if block else None
    if width is None or isinstance(width, tuple):
        operation(x, grid)
        return
    whole, rest = divmod(x.shape[-1], width)
    operation(x[..., : whole * width].unflatten(-1, (whole, width)), grid[..., :whole, None])
    if rest:
        operation(x[..., -rest:], grid[..., -1:])


def combined(operation: InPlace, values: LazyTensor, grid: LazyTensor, block: Block) -> LazyTensor:
    """Returns `values` after an operation with each block's number in `grid`, such as multiplying by it.

    The operation works in place, so reading `values` must give a float32 copy.
    """

    def read() -> torch.Tensor:
        x = values.read()
        _by_block(operation, x, grid.read().reshape(grid_of(block, values.shape)), block)
        return x

    return LazyTensor(values.shape, torch.float32, read)


def by_column(grid: LazyTensor, groups: LazyTensor, width: int) -> LazyTensor:
    """Returns the grid with a number for every column, for groups that activation ordering has scattered."""

    def read() -> torch.Tensor:
        group_of_column = groups.read().cpu().long()
        if (group_of_column == -1).any():  # how compressed-tensors marks an order that was never set
            group_of_column = torch.arange(len(group_of_column)) // width
        if group_of_column.min() < 0 or group_of_column.max() >= grid.shape[-1]:
            raise ValueError(f"A g_idx names groups that are not among the {grid.shape[-1]} with scales.")
        numbers = grid.read()
        return numbers.gather(-1, group_of_column.expand(*numbers.shape[:-1], -1))

    return LazyTensor((*grid.shape[:-1], *groups.shape), torch.float32, read)


def _padded(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def untiled(scales: LazyTensor, grid: Shape) -> LazyTensor:
    """Returns tiled scales in row order, without their padding."""
    rows = math.prod(grid[:-1])

    def read() -> torch.Tensor:
        # A tile is stored by row % 32, then by row // 32, and then by column.
        tiles = scales.read().reshape(math.ceil(rows / TILE_ROWS), -1, 32, TILE_ROWS // 32, TILE_COLUMNS)
        matrix = tiles.permute(0, 3, 2, 1, 4).reshape(_padded(rows, TILE_ROWS), -1)
        return matrix[:rows, : grid[-1]].reshape(grid)

    return LazyTensor(grid, scales.dtype, read)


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
    """Returns the scales of a matrix or a stack in row order and without padding, however they are stored.

    If the shapes allow both orders, each reading decides from the scales and the `stored` codes. If those
    do not tell either, it raises `refusal`, or takes the scales as they lie if that is empty.
    """
    rows, columns = math.prod(grid[:-1]), grid[-1]
    stored_rows, stored_columns = math.prod(scales.shape[:-1]), scales.shape[-1]
    # Tiles pad the columns to a multiple of 4, and ModelOpt's padding_strategy to one of 16.
    if stored_columns not in (columns, _padded(columns, TILE_COLUMNS), _padded(columns, 16)):
        return scales
    may_be_tiled = stored_rows == _padded(rows, TILE_ROWS) and stored_columns % TILE_COLUMNS == 0
    if stored_rows != rows or stored_columns not in (columns, _padded(columns, 16)):
        return untiled(scales, grid) if may_be_tiled else scales
    as_rows = LazyTensor(grid, scales.dtype, lambda: scales.read()[..., :columns])

    def read() -> torch.Tensor:
        orders, step = (as_rows, untiled(scales, grid)), math.ceil(rows * columns / SAMPLED_BLOCKS)
        factors = [scale_values(order).read().flatten(0, -2) for order in orders]
        codes = unpack(stored.read().flatten(0, -2)[::step], values)
        choice = _likelier(torch.stack(factors)[:, ::step], codes)
        if choice is None and refusal and not torch.equal(*factors):
            raise Unreadable(refusal)
        return orders[choice or 0].read()

    return LazyTensor(grid, scales.dtype, read) if may_be_tiled else as_rows
