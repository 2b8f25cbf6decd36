"""`scaled_dot_product_attention` under a recipe."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from precision_lab.core.ops.attention.arguments import AttentionArguments, as_arguments
from precision_lab.core.ops.attention.passes import AttentionPass
from precision_lab.core.ops.casts.cast import is_causal_bias
from ..lowering.lowered import as_autocast_would, have_one_dtype
from .attending import Attending, CallCaster


class _FusedAttention(torch.autograd.Function):
    """Attention that saves no probabilities, and computes them again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, call: CallCaster, arguments: AttentionArguments, *tensors: Any) -> torch.Tensor:
        ctx.call, ctx.arguments = call, _with_tensors(arguments, [None] * len(tensors))
        arguments = _with_tensors(arguments, tensors)
        stored = call.inputs(arguments.q, arguments.k, arguments.v)
        forward_pass = AttentionPass(arguments, call.products, stored)
        output, kept = call.output(forward_pass.forward(), arguments.q.dtype)
        ctx.save_for_backward(kept, *tensors)
        ctx.scaling_of_p = forward_pass.scaling_of_p
        return output

    @staticmethod
    def backward(ctx: Any, do: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call, (output, *tensors) = ctx.call, ctx.saved_tensors
        arguments = _with_tensors(ctx.arguments, tensors)
        with call.during_backward():
            repeated = AttentionPass(
                arguments, call.products, call.inputs(arguments.q, arguments.k, arguments.v)
            )
            stored, dmask = call.output_gradient(do), None
            if arguments.mask is not None and ctx.needs_input_grad[5]:
                dmask = torch.zeros_like(arguments.mask, dtype=torch.float32)
            gradients = call.input_gradients(repeated.gradients(stored, ctx.scaling_of_p, output, dmask))
        return None, None, *gradients, dmask, None


def _with_tensors(arguments: AttentionArguments, tensors: Any) -> AttentionArguments:
    return replace(arguments, **dict(zip(("q", "k", "v", "mask", "dropout"), tensors, strict=True)))


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attending | None:
    """Returns a call of `scaled_dot_product_attention` as an `Attending`.

    It returns None for what torch would refuse, so that the user gets torch's own message.
    """
    q, k, v, mask = as_autocast_would(query, key, value, attn_mask)
    mask = attn_mask if is_causal_bias(type(attn_mask)) else mask
    heads = {x.shape[-3] for x in (q, k, v) if x.dim() > 2} - {1}
    if not have_one_dtype(q, k, v) or (len(heads) > 1 and not enable_gqa) or not 0 <= dropout_p <= 1:
        return None
    try:
        arguments = as_arguments(q, k, v, mask, is_causal, None, scale)
    except (TypeError, ValueError):
        return None
    if not all(x.numel() for x in (q, k, v)):
        return None
    if dropout_p:  # torch's unfused attention draws the same, so a seeded run drops what it would
        kept = functional.dropout(q.new_ones(arguments.scores_shape), dropout_p) != 0
        arguments = replace(arguments, dropout=kept, kept_share=1 - dropout_p)

    def compute(call: CallCaster, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if call.drops_unseen_keys:
            k, v = call.without_unseen(arguments.unseen_keys(), k, v)
        return _FusedAttention.apply(call, arguments, q, k, v, arguments.mask, arguments.dropout)

    def restore(y: torch.Tensor) -> torch.Tensor:
        y = y.reshape(arguments.shape)
        is_fused_in_torch = y.dim() == 4 and y.shape == q.shape and not (dropout_p and y.is_cpu)
        # Its fused kernels keep the queries' layout, and models count on that when they call `view`.
        return torch.empty_like(q).copy_(y) if is_fused_in_torch else y

    flops = 2 * arguments.q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    shape = *arguments.q.shape[:-1], v.shape[-1]
    return Attending(arguments.q, arguments.k, arguments.v, compute, restore, shape, flops)
