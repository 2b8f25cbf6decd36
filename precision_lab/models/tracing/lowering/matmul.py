"""Lowering `F.linear`, and an equation one of whose operands is a weight."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from precision_lab.core.common import torch_private
from ..origins import Origin
from .equation import Equation, arranged, finished, is_regular, without_axis
from .lowered import Lowered, as_autocast_would, equal_ends, have_one_dtype


def lower_linear(origin: Origin, _: int, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> Lowered | None:
    """Returns `F.linear`, which has the form x·Wᵀ + bias already, with its tokens as rows."""
    x, weight, bias = as_autocast_would(x, weight, bias)
    has_one_dtype = x.dtype is weight.dtype and (bias is None or bias.dtype is x.dtype)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not has_one_dtype:
        return None
    matrix, restore, shape = x, None, (*x.shape[:-1], weight.shape[0])
    if x.ndim != 2:
        matrix = x.flatten(0, -2) if x.ndim > 2 else x[None]
        restore = partial(torch_private.unshared_view, size=shape)
    if bias is None or bias.shape == shape[-1:]:
        return Lowered(matrix, weight, bias, origin.sites[:1], restore)
    return Lowered(matrix, weight, None, origin.sites[:1], lambda y: y.view(shape) + bias)


def as_linear(name: str, *arguments: Any) -> tuple[Any, Any, Any] | None:
    """Returns x, the weight and the bias if the call is a linear layer with a transposed weight, or None.

    That is by far the commonest equation, and needs none of the labels.
    """
    if name in ("matmul", "mm"):
        (x, weight), bias = arguments, None
    elif name == "addmm" and arguments[3:] == (None, None) and arguments[0].shape == arguments[2].shape[1:]:
        bias, x, weight = arguments[:3]
    else:
        return None
    return (x, weight.mT, bias) if weight.ndim == 2 and (x.ndim == 2 or name == "matmul") else None


def lower(origin: Origin, side: int, equation: Equation) -> Lowered | None:
    """Returns the equation as x·Wᵀ, or None if it has no such form.

    `side` says which operand is the weight.
    """
    if not is_regular(equation):
        return None
    weight, weight_labels = equation.operands[side], equation.labels[side]
    x, x_labels = equation.operands[1 - side], equation.labels[1 - side]
    expert_label = None if origin.axis is None else weight_labels[origin.axis]
    for label in [label for label in weight_labels if label in x_labels]:
        axis, x_length = weight_labels.index(label), x.shape[x_labels.index(label)]
        length, is_batch = weight.shape[axis], label in equation.result
        if is_batch and (length == 1 or (length == x_length > 0 and weight.stride(axis) == 0)):
            # One weight serves the whole batch.
            weight, weight_labels = without_axis(weight, weight_labels, label)
        elif is_batch and x_length == 1:
            x, x_labels = without_axis(x, x_labels, label)
        elif length != x_length:
            return None

    x, weight, addend = as_autocast_would(x, weight, equation.addend)
    summed = [label for label in weight_labels if label not in equation.result]
    outputs = [label for label in weight_labels if label not in x_labels]
    groups = [label for label in weight_labels if label not in summed + outputs]
    tokens = [label for label in x_labels if label not in weight_labels]
    if not summed or not have_one_dtype(x, weight, addend):
        return None
    for labels in summed, outputs:  # every expert takes every token
        if expert_label in labels and len(labels) > 1:
            labels.remove(expert_label)
            groups.append(expert_label)
    size = dict(zip(x_labels, x.shape, strict=True)) | dict(zip(weight_labels, weight.shape, strict=True))
    if expert_label in groups and expert_label not in x_labels:
        x, x_labels = x.expand(size[expert_label], *x.shape), [expert_label, *x_labels]

    is_bias = addend is not None and not groups and equation.beta == equation.alpha == 1
    is_bias = is_bias and outputs == equation.result[-1:] and addend.shape == (size[outputs[0]],)

    def restore(y: torch.Tensor) -> torch.Tensor:
        labels = groups + tokens + outputs
        y = y.view([size[label] for label in labels])
        if expert_label in groups and expert_label not in equation.result:
            y = y.sum(labels.index(expert_label), dtype=y.dtype)
            labels.remove(expert_label)
        return finished(y, labels, equation, None if is_bias else addend)

    batch = [groups] if groups else []
    x = arranged(x, x_labels, *batch, tokens, summed)
    weight = arranged(weight, weight_labels, *batch, outputs, summed)
    if groups == [expert_label]:
        return _by_expert(x, weight, origin.sites, restore)
    if groups and weight.numel() == origin.size:  # a matrix that is viewed as a stack
        return _by_expert(x, weight, origin.numbered(len(weight)), restore)
    site = origin.sites[0] if len(set(origin.sites)) == 1 else origin.layer
    return Lowered(x, weight, addend if is_bias else None, (site,), restore)


def _by_expert(
    x: torch.Tensor,
    weight: torch.Tensor,
    sites: tuple[str, ...],
    restore: Callable[[torch.Tensor], torch.Tensor],
) -> Lowered:
    """Returns a batch of products as one product, with a part for each site.

    Where a weight was gathered for each token, each expert's tokens are brought together again.
    """
    if len(set(sites)) == len(sites):
        return Lowered(x.flatten(0, 1), weight, None, sites, restore, ends=equal_ends(x))
    indices_by_site: dict[str, list[int]] = {}  # along the batch axis
    for index, site in enumerate(sites):
        indices_by_site.setdefault(site, []).append(index)
    groups = list(indices_by_site.values())
    ends = x.new_tensor(list(accumulate(len(group) * x.shape[1] for group in groups)), dtype=torch.int32)
    order = torch.tensor([index for group in groups for index in group], device=x.device)
    one_copy_each = weight[[group[0] for group in groups]]
    shape = *x.shape[:2], weight.shape[1]

    def restore_in_order(y: torch.Tensor) -> torch.Tensor:
        return restore(y.view(shape)[order.argsort()])

    return Lowered(
        x[order].flatten(0, 1), one_copy_each, None, tuple(indices_by_site), restore_in_order, ends=ends
    )
