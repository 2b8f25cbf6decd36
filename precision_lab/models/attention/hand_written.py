"""A product, a softmax and a second product, under a recipe.

The model's own steps between the two products run again on the quantised scores, so its masks, biases,
caps, sinks and dropout all hold. The probabilities exist whole, as they do in the model.
"""

from typing import Any

import torch

from ...ops.attention.passes import largest_magnitude
from ...ops.attention.products import (
    Probabilities,
    ProductOperand,
    grouped_matmul,
    multiplied,
    summed_over_queries,
)
from ..lowering.equation import Equation
from .call import Attending, AttentionCall
from .head_layout import as_heads
from .tapes import Taped


class _StoredInputs(torch.autograd.Function):
    """Q, K and V as they are stored. `sides` is filled with the forms that the products read.

    `group` is the number of heads of P that share one of V.
    """

    @staticmethod
    def forward(
        ctx: Any, call: AttentionCall, sides: list[ProductOperand], group: int, *inputs: torch.Tensor
    ) -> Any:
        ctx.call = call
        sides += call.products.sides(*call.inputs(*inputs))
        q, k, v = sides[0].values.clone(), sides[1].values.clone(), sides[2].values.mT.clone()
        return q, call.in_parts(k, q.shape[2]), call.in_parts(v, group)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        with ctx.call.during_backward():
            return None, None, None, *ctx.call.input_gradients(list(gradients))


class _Scores(torch.autograd.Function):
    """The first product, Q·Kᵀ."""

    @staticmethod
    def forward(
        ctx: Any, call: AttentionCall, sides: list[ProductOperand], q: torch.Tensor, k: torch.Tensor
    ) -> Any:
        ctx.save_for_backward(q, k)
        return call.products.scores(sides[0], sides[1]).clone()  # the model may write to it, so it is no view

    @staticmethod
    def backward(ctx: Any, ds: torch.Tensor) -> Any:
        q, k = ctx.saved_tensors
        return None, None, grouped_matmul(ds, k[:, :, :1]), summed_over_queries(ds, q, k.shape[2])


class _CastOfGradient(torch.autograd.Function):
    """Passes the scores on as they are, and casts their gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, call: AttentionCall, scores: torch.Tensor, axis: int) -> torch.Tensor:
        ctx.call, ctx.axis = call, axis
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, ds: torch.Tensor) -> Any:
        with ctx.call.during_backward():
            rows = ds.movedim(ctx.axis, -1)
            stored = ctx.call.store("ds", rows.reshape(-1, rows.shape[-1])).values
            return None, stored.reshape(rows.shape).movedim(-1, ctx.axis), None


def _stored_p(call: AttentionCall, weights: torch.Tensor) -> Probabilities:
    scaling = call.products.scaling_of_p(lambda: largest_magnitude([weights]))
    return call.products.stored_p(weights.to(torch.float32, copy=True), scaling)


class _Output(torch.autograd.Function):
    """The second product, P·V."""

    @staticmethod
    def forward(
        ctx: Any, call: AttentionCall, side: ProductOperand, weights: torch.Tensor, v: torch.Tensor
    ) -> Any:
        ctx.save_for_backward(weights, v, side.narrow, side.scale)
        ctx.call = call
        return call.output(call.products.output(_stored_p(call, weights), side, 0, torch.float32))

    @staticmethod
    def backward(ctx: Any, do: torch.Tensor) -> Any:
        call, (weights, v, narrow, scale) = ctx.call, ctx.saved_tensors
        with call.during_backward():
            dy = call.products.operand(call.output_gradient(do))
            p = call.products.weights_of(_stored_p(call, weights), torch.float32)
            dp = multiplied(grouped_matmul, dy, ProductOperand(v[:, :, :1].mT, narrow=narrow, scale=scale))
            return None, None, dp, multiplied(summed_over_queries, p, dy, v.shape[2])


def _with_keys_second(scores: Equation, softmax_axis: int, keys: int) -> Equation:
    """Returns the scores' equation with the keys as its second operand, since a model may put them first."""
    lengths = []
    for x, labels, others in zip(scores.operands, scores.labels, scores.labels[::-1], strict=True):
        lengths.append([n for n, label in zip(x.shape, labels, strict=True) if label not in others])
    if (keys in lengths[0]) != (keys in lengths[1]):
        return scores.swapped() if keys in lengths[0] else scores
    summed_later = scores.result[softmax_axis] if -softmax_axis <= len(scores.result) else None
    if summed_later in scores.labels[0] and summed_later not in scores.labels[1]:
        return scores.swapped()
    return scores


def hand_written_attention(taped: Taped, output: Equation) -> Attending | None:
    """Returns the attention that `output` completes, or None if its steps cannot be repeated.

    `output` multiplies the probabilities, which are `taped`, by the values.
    """
    tape, second = taped.tape, as_heads(output)
    if second is None or not tape.can_be_replayed:
        return None
    first = as_heads(_with_keys_second(tape.equation, tape.softmax_axis, second.left.shape[-1]))
    if first is None:
        return None

    def compute(call: AttentionCall, *inputs: torch.Tensor) -> torch.Tensor:
        sides: list[ProductOperand] = []
        q, k, v = _StoredInputs.apply(call, sides, second.left.shape[2], *inputs)
        scores = _Scores.apply(call, sides, q, k)
        if call.settings.smooth_k:  # a cap or a sink would notice the shift, which a softmax alone does not
            scores = scores + grouped_matmul(q, inputs[1].detach().float().mean(-2, keepdim=True).mT)
        weights = tape.replay(
            first.restore(scores.to(tape.dtype)),
            taped.slot,
            lambda x, axis: _CastOfGradient.apply(call, x, axis),
        )
        arranged = as_heads(output._replace(operands=(weights, output.operands[1])))
        assert arranged is not None
        return _Output.apply(call, sides[2], arranged.left, v).to(second.left.dtype)

    shape = *second.left.shape[:-1], second.right.shape[-2]
    flops = tape.equation.flops + output.flops
    return Attending(first.left, first.right, second.right.mT, compute, second.restore, shape, flops)
