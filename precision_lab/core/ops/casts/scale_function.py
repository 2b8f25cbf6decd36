"""A scale rule that the user wrote in torch."""

from collections.abc import Callable

import torch

from ...common.memory import require_memory
from ...kernels.choosing import as_blocks
from ...kernels.layout import BlockScales, Pair
from ...kernels.maths.arithmetic import FLOAT32_MAX
from .user_function import OUTSIDE_A_RUN, call_on_copies, function_name

ScaleFunction = Callable[[torch.Tensor], torch.Tensor]


def scales_from_function(function: ScaleFunction, matrix: torch.Tensor, block: Pair) -> BlockScales:
    """Returns the function's scales for a matrix, checked. The function is given a copy of the blocks."""
    (rows, columns), (height, width) = matrix.shape, block
    padded = (rows + -rows % height) * (columns + -columns % width)
    require_memory(f"Handing {padded:,} values to a scale function", 8 * padded, matrix.device)
    name = f"The scale function {function_name(function)}"
    tiles = as_blocks(matrix, block)
    blocks = tiles.flatten(0, 1)
    scales = call_on_copies(function, name, OUTSIDE_A_RUN, blocks)
    if not isinstance(scales, torch.Tensor) or scales.is_complex() or scales.dtype == torch.bool:
        returned_type = scales.dtype if isinstance(scales, torch.Tensor) else type(scales).__name__
        raise TypeError(f"{name} must return a tensor of real numbers, not {returned_type}.")
    if scales.shape not in ((len(blocks),), (len(blocks), 1)):
        raise ValueError(
            f"{name} returned shape {tuple(scales.shape)} for blocks of shape {tuple(blocks.shape)}. "
            f"Reduce the last axis only, to ({len(blocks)},) or ({len(blocks)}, 1)."
        )
    scales = scales.detach().to(blocks.device, torch.float32, copy=True).flatten()
    unusable = ~((scales >= 0) & (scales <= FLOAT32_MAX))
    if unusable.any():
        wrong = (unusable & blocks.isfinite().all(1)).nonzero()
        if len(wrong):
            first = int(wrong[0])
            raise ValueError(
                f"{name} returned {float(scales[first]):g} for block {first}, whose values are finite. "
                "A scale must not be negative, NaN or infinite."
            )
        scales = scales.masked_fill(unusable, torch.nan)
    decodes = scales.view(tiles.shape[:2])
    return BlockScales(decodes, decodes.reciprocal().masked_fill(decodes == 0, 0).clamp(max=FLOAT32_MAX))
