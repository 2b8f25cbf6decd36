"""A product, a softmax and a second product, under a recipe.

The model's own steps between the two products run again on the quantised scores, so its masks, biases,
caps, sinks and dropout all hold. The probabilities exist whole, as they do in the model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from precision_lab.core.ops.attention.arguments import is_hidden
from precision_lab.core.ops.attention.products import (
    ProductOperand,
    grouped_matmul,
    largest_magnitude,
    multiplied,
    summed_over_queries,
)
from ..lowering.equation import Equation, arranged, finished, is_regular, without_axis
from ..lowering.lowered import as_autocast_would, have_one_dtype
from .attending import Attending, CallCaster
from .tapes import AroundSoftmax, Softmax, Taped


class _StoredInputs(torch.autograd.Function):
    """Q, K and V as they are stored. `sides` is filled with the forms that the products read."""

    @staticmethod
    def forward(ctx: Any, call: CallCaster, sides: list[ProductOperand], *inputs: torch.Tensor) -> Any:
        ctx.call = call
        sides += call.products.sides(*call.inputs(*inputs))
        return sides[0].values.clone(), sides[1].values.clone(), sides[2].values.mT.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        with ctx.call.during_backward():
            return None, None, *ctx.call.input_gradients(list(gradients))


class _Scores(torch.autograd.Function):
    """The first product, Q·Kᵀ."""

    @staticmethod
    def forward(
        ctx: Any, call: CallCaster, sides: list[ProductOperand], q: torch.Tensor, k: torch.Tensor
    ) -> Any:
        ctx.save_for_backward(q, k)
        ctx.call = call
        return call.products.scores(sides[0], sides[1]).clone()  # the model may write to it, so it is no view

    @staticmethod
    def backward(ctx: Any, ds: torch.Tensor) -> Any:
        call, (q, k) = ctx.call, ctx.saved_tensors
        if not call.settings.is_cudnn:
            return None, None, grouped_matmul(ds, k), summed_over_queries(ds, q)
        with call.during_backward():  # cuDNN casts this gradient, and not that of the softmax's input
            stored = call.store("ds", ds)
            dq = call.products.query_gradient(ds.clone(), stored, ProductOperand(k))
            return None, None, dq, summed_over_queries(stored.values, q)


class _CastOfGradient(torch.autograd.Function):
    """Passes the scores on as they are, and casts their gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, call: CallCaster, scores: torch.Tensor, axis: int) -> torch.Tensor:
        ctx.call, ctx.axis = call, axis
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, ds: torch.Tensor) -> Any:
        with ctx.call.during_backward():
            rows = ds.movedim(ctx.axis, -1)
            stored = ctx.call.store("ds", rows.reshape(-1, rows.shape[-1])).values
            return None, stored.reshape(rows.shape).movedim(-1, ctx.axis), None


def _through_the_sum(softmax: Softmax, scores: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns the softmax, with a gradient that reaches the scores only through each row's sum."""
    probabilities = softmax(scores.detach())
    log_sums = scores.float().clamp(min=torch.finfo(torch.float32).min).logsumexp(axis, keepdim=True)
    return probabilities * (log_sums - log_sums.detach()).exp().to(probabilities.dtype)


class _Output(torch.autograd.Function):
    """The second product, P·V.

    A softmax's backward pass subtracts each row's Σ P·dP, where cuDNN takes Σ O·dO of its stored output. The
    difference goes back through `twin`, which is the same weights from `_through_the_sum`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: CallCaster,
        side: ProductOperand,
        weights: torch.Tensor,
        twin: torch.Tensor | None,
        v: torch.Tensor,
    ) -> Any:
        products = call.products
        ctx.call, ctx.scaling_of_p = call, products.scaling_of_p(lambda: largest_magnitude([weights]))
        p = products.stored_p(weights.to(torch.float32, copy=True), ctx.scaling_of_p)
        output, kept = call.output(products.output(p, side, 0, torch.float32), torch.float32)
        ctx.save_for_backward(weights, v, side.narrow, side.scale, kept)
        return output

    @staticmethod
    def backward(ctx: Any, do: torch.Tensor) -> Any:
        call, (weights, v, narrow, scale, output) = ctx.call, ctx.saved_tensors
        with call.during_backward():
            weights = weights.to(torch.float32, copy=True)
            dy = call.products.operand(call.output_gradient(do))
            dp = multiplied(grouped_matmul, dy, ProductOperand(v.mT, narrow=narrow, scale=scale))
            of_twin = None
            if ctx.needs_input_grad[3]:
                excess = torch.linalg.vecdot(weights, dp) - torch.linalg.vecdot(output, dy.values)
                of_twin = (excess / weights.sum(-1)).nan_to_num_(0, 0, 0)[..., None].expand_as(dp)
            p = call.products.p_for_backward(weights, ctx.scaling_of_p)
            return None, None, dp, of_twin, multiplied(summed_over_queries, p, dy)


class Heads(NamedTuple):
    """left @ rightᵀ, with the axes of attention: heads, 1, the group that shares `right`, rows, terms."""

    left: torch.Tensor
    right: torch.Tensor
    restore: Callable[[torch.Tensor], torch.Tensor]


def as_heads(equation: Equation) -> Heads | None:
    """Returns the product with the axes of attention.

    It returns None for what torch would refuse, and for what is no batch of matrices.
    """
    left, right, addend = as_autocast_would(*equation.operands, equation.addend)
    if (
        not is_regular(equation)
        or not have_one_dtype(left, right, addend)
        or not left.numel()
        or not right.numel()
    ):
        return None
    left_labels, right_labels = equation.labels
    for label in [label for label in left_labels if label in right_labels]:
        lengths = left.shape[left_labels.index(label)], right.shape[right_labels.index(label)]
        if lengths[0] != lengths[1] and (1 not in lengths or label not in equation.result):
            return None
        if lengths[1] == 1 < lengths[0]:
            right, right_labels = without_axis(right, right_labels, label)
        elif lengths[0] == 1 < lengths[1]:
            left = left.expand([lengths[1] if other == label else -1 for other in left_labels])
    summed = [label for label in left_labels if label not in equation.result]
    heads = [label for label in left_labels if label in right_labels and label not in summed]
    rows = [label for label in left_labels if label not in right_labels]
    columns = [label for label in right_labels if label not in left_labels]
    size = dict(zip(left_labels, left.shape, strict=True)) | dict(zip(right_labels, right.shape, strict=True))
    # The longest axis is taken for the tokens, and the others for a group of heads.
    rows.sort(key=size.__getitem__)
    labels = heads + rows + columns

    def restore(y: torch.Tensor) -> torch.Tensor:
        return finished(y.reshape([size[label] for label in labels]), labels, equation, addend)

    return Heads(
        arranged(left, left_labels, heads, [], rows[:-1], rows[-1:], summed),
        arranged(right, right_labels, heads, [], [], columns, summed),
        restore,
    )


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

    def replayed(scores: torch.Tensor, around_softmax: AroundSoftmax) -> torch.Tensor:
        weights = tape.replay(first.restore(scores.to(tape.dtype)), taped.slot, around_softmax)
        arranged = as_heads(output._replace(operands=(weights, output.operands[1])))
        assert arranged is not None
        return arranged.left

    @torch.no_grad()
    def unseen_keys() -> torch.Tensor | None:
        """Scores of zero show the model's mask at its softmax. NaN marks what it hides, even in dropout."""
        if first.right.shape[:-1] != second.right.mT.shape[:-1]:
            return None
        zeros = first.left.new_zeros(*first.left.shape[:-1], first.right.shape[-2])
        marks = replayed(
            zeros, lambda softmax, x, axis: softmax(x).masked_fill(is_hidden(x, axis), torch.nan)
        )
        return marks.isnan().all((2, 3), keepdim=True).mT

    def compute(call: CallCaster, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        sides: list[ProductOperand] = []
        keys, v = call.without_unseen(unseen_keys() if call.drops_unseen_keys else None, k, v)
        q, k, v = _StoredInputs.apply(call, sides, q, keys, v)
        scores = _Scores.apply(call, sides, q, k)
        if call.settings.smooth_k:  # a cap or a sink would notice the shift, which a softmax alone does not
            scores = scores + grouped_matmul(q, keys.detach().float().mean(-2, keepdim=True).mT)
        twin = None
        if call.settings.is_cudnn:
            if torch.is_grad_enabled():  # the model's steps may overwrite the scores
                twin = replayed(scores.clone(), _through_the_sum)
            weights = replayed(scores, lambda softmax, x, _: softmax(x))
        else:
            weights = replayed(scores, lambda softmax, x, axis: softmax(_CastOfGradient.apply(call, x, axis)))
        return _Output.apply(call, sides[2], weights, twin, v).to(second.left.dtype)

    shape = *second.left.shape[:-1], second.right.shape[-2]
    flops = tape.equation.flops + output.flops
    return Attending(first.left, first.right, second.right.mT, compute, second.restore, shape, flops)
