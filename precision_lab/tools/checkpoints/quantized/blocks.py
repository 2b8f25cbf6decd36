"""A block is the values that share a scale. These functions fit one to a grid of scales, and name it."""

import math
from numbers import Integral
from typing import Any

from precision_lab.core.common.display import listed
from ..entries import Shape

BlockSide = int | tuple[int, ...]  # one length, with -1 for the whole axis, or the length of each part
Block = tuple[BlockSide, ...]


def as_block(block: Any) -> Block:
    """Returns a block from the user or a config as tuples. Raises `ValueError` if it is not a block."""

    def is_length(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0

    def is_side(side: Any) -> bool:
        if isinstance(side, list | tuple):
            return bool(side) and all(map(is_length, side))
        return is_length(side) or (isinstance(side, int) and side == -1)

    if not isinstance(block, list | tuple) or not block or not all(map(is_side, block)):
        raise ValueError(
            "A block is (rows, columns), such as (128, 128). -1 stands for a whole axis, and a list gives "
            f"the parts of a fused weight, as in ([1024, 256, 256], -1). It cannot be {block!r}."
        )
    return tuple(tuple(map(int, side)) if isinstance(side, list | tuple) else int(side) for side in block)


def grid_of(block: Block, shape: Shape) -> Shape:
    """Returns how many blocks lie along each axis. The last block of an axis may be partial."""
    return tuple(
        len(side) if isinstance(side, tuple) else math.ceil(length / side)
        for side, length in zip(block, shape, strict=True)
    )


def along_last_axis(width: int, axes: int) -> Block:
    """Returns the block of `width` neighbours in a row, for a tensor with this many axes."""
    return (1,) * (axes - 1) + (width,)


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def fitted(block: Block, shape: Shape, scales: Shape) -> Block | None:
    """Returns the block with a true length for every axis, or None if its grid is not the scales' shape."""
    if len(block) > len(shape):
        return None
    extra_axes = len(shape) - len(block)
    # A stack of matrices has blocks in each, but a convolution's row runs over all of its other axes.
    is_convolution_row = block == (1, -1) and extra_axes > 1
    padded = block + (-1,) * extra_axes if is_convolution_row else (1,) * extra_axes + block
    sides: list[BlockSide] = []
    for side, length in zip(padded, shape, strict=True):
        if isinstance(side, int):
            sides.append(length if side == -1 else min(side, length))
        elif sum(side) == length:
            sides.append(side if len(set(side)) > 1 else side[0])
        else:
            return None
    grid = grid_of(tuple(sides), shape)
    fits = grid == scales if len(scales) == len(shape) else squeezed(grid) == squeezed(scales)
    return tuple(sides) if fits else None


def block_name(block: Block, shape: Shape) -> str:
    """Returns the words that follow "per" in a note, such as "row" or "128×128 block"."""
    if block == shape:
        return "tensor"
    if block in ((1, *shape[1:]), along_last_axis(shape[-1], len(shape))):
        return "matrix" if len(shape) == 3 and block[1] != 1 else "row"
    if len(shape) > 1 and block[-2:] == (shape[-2], 1):
        return "column"
    for side in block:
        if isinstance(side, tuple):
            return f"part of {listed([f'{length:,}' for length in side])}"
    return "×".join(map(str, block)) + " block"
