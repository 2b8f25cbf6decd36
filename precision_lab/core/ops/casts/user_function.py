"""Calls a user's function, so that a mistake in it is reported by name and damages no tensor."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ...common import torch_private
from ...common.memory import require_memory
from ...kernels.choosing import as_blocks
from ...kernels.layout import BlockScales, Pair
from ...kernels.maths.arithmetic import FLOAT32_MAX

FunctionState = dict[str, Any]
ScaleFunction = Callable[[torch.Tensor], torch.Tensor]


class Context(NamedTuple):
    """What a function can ask for, by having a parameter of that name."""

    layer: str | None = None
    state: FunctionState | None = None  # outside a run, each call gets an empty dict


OUTSIDE_A_RUN = Context()


def function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return function_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def asks_for(function: Callable[..., Any], parameter: str) -> bool:
    """Returns whether the function has a parameter of this name, with no value of its own bound to it."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # a built-in has none
        return False
    declared = signature.parameters.get(parameter)
    return declared is not None and (declared.default is declared.empty or declared.default is None)


def call_on_copies(function: Callable[..., Any], name: str, context: Context, *given: torch.Tensor) -> Any:
    """Returns the function's result for contiguous float32 copies, and raises if it changes them."""
    copies = [x.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format) for x in given]
    offered = {"layer": context.layer, "state": {} if context.state is None else context.state}
    keywords = {parameter: value for parameter, value in offered.items() if asks_for(function, parameter)}
    with torch.no_grad(), torch_private.without_autocast():
        result = function(*copies, **keywords)
    for copy, x in zip(copies, given, strict=True):
        # Comparing bits also sees a write through .data or NumPy, and a NaN equals itself.
        if copy.shape != x.shape or not torch.equal(copy.view(torch.int32), x.float().view(torch.int32)):
            raise ValueError(
                f"{name} changed its input in place. Work on a clone, or use operations that return a new "
                "tensor. Your own tensor is intact."
            )
    return result


def as_result(result: Any, name: str, device: torch.device) -> torch.Tensor:
    """Returns a float32 copy of a user's function's result, after checking its type and its device."""
    if not isinstance(result, torch.Tensor):
        advice = " Return its .restored." if hasattr(result, "restored") else ""
        raise TypeError(f"{name} must return a tensor, not {type(result).__name__}.{advice}")
    if not result.is_floating_point():
        raise TypeError(f"{name} returned {result.dtype}. Return the values scaled back, as floats.")
    if result.device != device:
        raise ValueError(f"{name} was given a tensor on {device}, and returned one on {result.device}.")
    return result.detach().to(torch.float32, copy=True)  # the function may write to it at its next call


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
