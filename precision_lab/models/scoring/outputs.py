"""What a model's result means: which tensor is its output, where the classes lie, and what is padding."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_lab.core.common.trees import all_tensors, map_tensors

LossFunction = Callable[[Any, Any], torch.Tensor]


class PassOutput(NamedTuple):
    """What one forward pass of the model gave."""

    loss: torch.Tensor | None
    output: torch.Tensor | None  # the logits with their classes last, or any other floating-point output
    is_logits: bool
    mask: torch.Tensor | None  # of the output's unpadded positions
    positions: float  # unpadded ones, or examples where there are no logits
    targets: float  # of the cross-entropy, or 0 if there was none
    surprise: float  # the cross-entropy's sum
    routing: list[torch.Tensor]  # for each router's call, the experts of each token

    def detached(self) -> "PassOutput":
        loss, output = (None if x is None else x.detach() for x in (self.loss, self.output))
        return self._replace(loss=loss, output=output)


def named_part(result: Any, name: str) -> Any:
    """Returns a result's item or attribute of this name. A result that is no mapping may stand for it."""
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, result)


def main_output(result: Any) -> torch.Tensor | None:
    """Returns the logits, or else the first floating-point tensor that is not the loss."""
    candidates = [named_part(result, "logits")]
    if isinstance(result, Mapping):
        candidates.extend(result.values())
    elif isinstance(result, tuple | list):
        candidates.extend(result)
    for x in candidates:
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim():
            return x
    return None


def example_count(batch: Any) -> int:
    return next((len(x) for x in all_tensors(batch) if x.dim()), 1)


def unpadded_mask(model: nn.Module, output: torch.Tensor | None, batch: Any) -> torch.Tensor | None:
    """Returns the mask of the output's unpadded positions, if the batch has one of that shape."""
    if output is None or not isinstance(batch, Mapping):
        return None
    mask = batch.get("attention_mask")
    # An encoder's own mask says nothing of its decoder's positions.
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        mask = batch["labels"] != -100 if "labels" in batch else batch.get("decoder_attention_mask")
    return mask.bool() if mask is not None and mask.shape == output.shape[:-1] else None


def _loss_gradient(
    result: Any, output: torch.Tensor, batch: Any, loss_fn: LossFunction
) -> torch.Tensor | None:
    """Returns the gradient of `loss_fn` at the output, if it has one."""
    leaf = output.detach().requires_grad_()
    with torch.enable_grad():
        loss = loss_fn(map_tensors(result, lambda x, _: leaf.clone() if x is output else x), batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            return None
        gradient = torch.autograd.grad(loss, leaf, allow_unused=True)[0]
    return gradient if gradient is not None and gradient.any() and gradient.isfinite().all() else None


def class_axis(result: Any, batch: Any, loss_fn: LossFunction | None) -> int | None:
    """Returns the main output's axis of classes, or None if it holds no logits.

    The loss tells, or else the labels, or else it is the last axis of `logits` or of a bare tensor.
    """
    output = main_output(result)
    if output is None or output.dim() < 2:
        return None
    last = output.dim() - 1
    axes = [axis for axis in (last, *range(1, last)) if output.shape[axis] > 1]
    if loss_fn and (gradient := _loss_gradient(result, output, batch, loss_fn)) is not None:
        for axis in axes:  # a loss on a softmax ignores a constant that is added to all the classes
            if gradient.sum(axis).abs().sum() < 0.02 * gradient.abs().sum() / math.sqrt(output.shape[axis]):
                return axis
        if output is result:
            return None
    if isinstance(batch, Mapping) and isinstance(labels := batch.get("labels"), torch.Tensor):
        if labels.is_floating_point():
            return None
        for axis in axes:
            if labels.shape == output.select(axis, 0).shape:
                return axis
        if (output.dim(), labels.dim()) == (4, 3):
            return 1  # a segmentation's logits are often smaller than its labels
    return last if last in axes and named_part(result, "logits") is output else None
