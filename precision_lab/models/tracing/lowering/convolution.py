"""Convolutions, as a product of the unfolded input.

A token is one position of the output. The reduction runs over the kernel's positions, and within each over
the channels, as in an implicit GEMM on channels-last data.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ..origins import Origin
from .lowered import Lowered, as_autocast_would, have_one_dtype


def flops(result: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, transposed: bool) -> int:
    return 2 * (x if transposed else result).numel() * weight.shape[1:].numel()


def _for_each_axis(value: Any, default: int, axes: int) -> list[int]:
    """Returns a setting such as the stride as a list, with a value for each spatial axis."""
    if value is None:
        value = default
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axes if len(values) == 1 else values


def lower(
    origin: Origin,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int | None,
    output_padding: Any = None,
    transposed: bool = False,
) -> Lowered | None:
    """Returns the convolution as a product of patches and kernels, or None if torch would refuse it."""
    x, weight, bias = as_autocast_would(x, weight, bias)
    axes, groups = weight.dim() - 2, groups or 1
    strides, dilations = _for_each_axis(stride, 1, axes), _for_each_axis(dilation, 1, axes)
    spans = [(side - 1) * step + 1 for side, step in zip(weight.shape[2:], dilations, strict=False)]
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(pad, pad) for pad in _for_each_axis(0 if padding == "valid" else padding, 0, axes)]
    is_batched = x.dim() == weight.dim()
    x = x if is_batched else x[None]
    channels = len(weight) if transposed else weight.shape[1] * groups
    fits = x.dim() == weight.dim() and x.shape[1] == channels and len(weight) % groups == 0
    if not (fits and have_one_dtype(x, weight, bias) and len(strides) == len(dilations) == len(pads) == axes):
        return None

    dtype, memory_format = x.dtype, _memory_format(x, weight)
    x = source = x.float() if x.itemsize < 4 else x.view_as(x)  # the patches' gradients are added in float32
    if transposed:  # it is a plain convolution of the spread-out input with the mirrored kernel
        extras = _for_each_axis(output_padding, 0, axes)
        pads = [
            (n - 1 - pad, n - 1 - pad + extra) for n, (pad, _), extra in zip(spans, pads, extras, strict=True)
        ]
        x, strides = _spread(x, strides), [1] * axes
        weight = weight.flip(*range(2, 2 + axes)).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    x = functional.pad(x, [pad for pair in reversed(pads) for pad in pair]).movedim(1, -1)
    if any(length < span for length, span in zip(x.shape[1:], spans, strict=False)):
        return None
    for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True), 1):
        x = x.unfold(axis, span, step)[..., ::gap]

    positions, outputs = x.shape[: 1 + axes], len(weight)
    patches = x.movedim(1 + axes, -1).unflatten(-1, (groups, -1)).movedim(-2, 0)
    patches = patches.reshape(groups, math.prod(positions), weight.shape[1:].numel())
    matrices = weight.movedim(1, -1).reshape(groups, outputs // groups, -1)
    bias = None if bias is None else bias.view(groups, 1, -1)
    if groups == 1:
        patches, matrices = patches[0], matrices[0]
        bias = None if bias is None else bias.flatten()

    def restore(y: torch.Tensor) -> torch.Tensor:
        y = y.view(groups, *positions, outputs // groups).movedim(0, -2).flatten(-2).movedim(-1, 1)
        y = y.to(dtype).contiguous(memory_format=memory_format)
        return y if is_batched else y[0]

    return Lowered(patches, matrices, bias, (origin.name,), restore, source)


def _memory_format(x: torch.Tensor, weight: torch.Tensor) -> torch.memory_format:
    """Returns the result's memory format. As in torch, it is channels-last if an operand is."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    is_channels_last = any(
        operand.is_contiguous(memory_format=channels_last) and not operand.is_contiguous()
        for operand in (x, weight)
    )
    return channels_last if is_channels_last else torch.contiguous_format


def _spread(x: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """Returns x with stride − 1 zeros between neighbours."""
    lengths = [(length - 1) * step + 1 for length, step in zip(x.shape[2:], strides, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *lengths)
    spread[tuple(slice(None, None, step) for step in (1, 1, *strides))] = x
    return spread
