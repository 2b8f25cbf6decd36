"""Plain forms of the fused attention kernels, which refuse float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .wide_form import UNUSED, Form, refuse

SCORES_AT_ONCE = 1 << 24  # the kernels never hold all scores, so a call that fits may have too many
_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # the memory-efficient kernel's `custom_mask_type`


@dataclass
class _PlainAttention:
    """Attention in plain torch ops.

    Tensors are (batch, heads, length, width). Query i sees the keys from i + `first` to i + `last`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    bias: Tensor | None = None
    first: float = -math.inf
    last: float = math.inf

    @property
    def _factor(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _for_each_head(self, x: Tensor) -> Tensor:
        """Returns keys or values repeated for each query head that shares them."""
        return x.repeat_interleave(self.query.shape[-3] // x.shape[-3], -3)

    def _blocks(self, key: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields a few rows at a time, with their probabilities and their logsumexp.

        A row that sees no key has zeros and −∞.
        """
        *heads, length, _ = self.query.shape
        keys = torch.arange(key.shape[-2], device=key.device)
        step = max(SCORES_AT_ONCE // max(math.prod(heads) * len(keys), 1), 1)
        for start in range(0, max(length, 1), step):
            rows = slice(start, start + step)
            scores = self.query[..., rows, :] @ key.mT * self._factor
            if self.bias is not None:
                scores += self.bias.expand(*heads, length, len(keys))[..., rows, :]
            ahead = keys - torch.arange(length, device=key.device)[rows, None]
            scores.masked_fill_((ahead < self.first) | (ahead > self.last), -math.inf)
            total = scores.logsumexp(-1, keepdim=True)
            yield rows, scores.softmax(-1).masked_fill_(total.isneginf(), 0), total

    def forward(self, empty_row: float) -> tuple[Tensor, Tensor]:
        """Returns the output and the logsumexp, which is `empty_row` for a row that sees no key."""
        key, value = self._for_each_head(self.key), self._for_each_head(self.value)
        blocks = [(probabilities @ value, total) for _, probabilities, total in self._blocks(key)]
        output, total = (torch.cat(parts, -2) for parts in zip(*blocks, strict=True))
        return output, total.masked_fill(total.isneginf(), empty_row).squeeze(-1)

    def backward(
        self, grad: Tensor, out: Tensor, logsumexp: Tensor, of_bias: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Returns the gradients of query, key, value and bias.

        `out` and `logsumexp` may be those of more keys than these, as in ring attention.
        """
        key, value = self._for_each_head(self.key), self._for_each_head(self.value)
        given = logsumexp.reshape(*self.query.shape[:-2], -1, 1)[..., : self.query.shape[-2], :]
        grad_query, grad_key, grad_value = map(torch.zeros_like, (self.query, key, value))
        grad_scores = []
        for rows, probabilities, total in self._blocks(key):
            # Under a huge finite mask, the logsumexp's own rounding must not pass for other keys' share.
            gap = total - given[..., rows, :]
            probabilities *= gap.where(gap.abs() > torch.finfo(torch.float32).eps * total.abs(), 0).exp()
            incoming = grad[..., rows, :]
            scores = probabilities * (incoming @ value.mT - (incoming * out[..., rows, :]).sum(-1, True))
            grad_query[..., rows, :] = scores @ key * self._factor
            grad_key += scores.mT @ self.query[..., rows, :] * self._factor
            grad_value += probabilities.mT @ incoming
            if of_bias:
                grad_scores.append(scores)
        grad_bias = None
        if of_bias and self.bias is not None:
            grad_bias = torch.cat(grad_scores, -2).sum_to_size(self.bias.shape)
        return (
            grad_query,
            grad_key.unflatten(-3, (self.key.shape[-3], -1)).sum(-3),
            grad_value.unflatten(-3, (self.value.shape[-3], -1)).sum(-3),
            grad_bias,
        )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    dropout_p: float,
    *,
    is_causal: bool = False,
    from_bottom_right: bool = False,
    custom_mask_type: int = 0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> _PlainAttention:
    """Returns the attention that these arguments of any of the kernels describe."""
    unfollowed = ["cu_seqlens_q", "seqlen_k", "seqused_k", "block_table", "alibi_slopes", "window_size"]
    refuse(dropout=dropout_p, packed_sequences=query.dim() != 4, **{n: others.get(n) for n in unfollowed})
    attention = _PlainAttention(query, key, value, scale, others.get("attn_bias", others.get("bias")))
    from_bottom_right |= custom_mask_type == _BOTTOM_RIGHT
    diagonal = key.shape[-2] - query.shape[-2] if from_bottom_right else 0
    if window_size_left is not None and window_size_left >= 0:
        attention.first = diagonal - window_size_left
    if window_size_right is not None and window_size_right >= 0:
        attention.last = diagonal + window_size_right
    if is_causal or custom_mask_type in (_TOP_LEFT, _BOTTOM_RIGHT):
        attention.last = diagonal
    return attention


def _flash(**arguments: Any) -> tuple[Tensor, ...]:
    """Returns the output and the logsumexp. Only this kernel aligns a causal mask with the last key."""
    return _attention(**arguments, from_bottom_right=True).forward(empty_row=math.inf)


def _efficient(compute_log_sumexp: bool, **arguments: Any) -> tuple[Tensor, ...]:
    output, total = _attention(**arguments).forward(empty_row=0)
    padding = 0 if torch.version.hip else -total.shape[-1] % 32
    return output, F.pad(total, (0, padding), value=math.inf) if compute_log_sumexp else UNUSED


def _cudnn(compute_log_sumexp: bool, **arguments: Any) -> tuple[Tensor, ...]:
    output, total = _attention(**arguments).forward(empty_row=-math.inf)
    return output, total[..., None] if compute_log_sumexp else UNUSED


def _overrideable(**arguments: Any) -> tuple[Tensor, ...]:
    return _attention(**arguments).forward(empty_row=-math.inf)


def _backward(out: Tensor, logsumexp: Tensor, **arguments: Any) -> tuple[Tensor | None, ...]:
    grad = arguments["grad_out" if "grad_out" in arguments else "grad_out_"]
    attention = _attention(**arguments)
    if "grad_input_mask" in arguments:
        return attention.backward(grad, out, logsumexp, arguments["grad_input_mask"][3])
    if "bias_requires_grad" in arguments:
        return attention.backward(grad, out, logsumexp, arguments["bias_requires_grad"])
    return attention.backward(grad, out, logsumexp)[:3]


_flash_backward = partial(_backward, from_bottom_right=True)


def _with_scratch(form: Form, count: int) -> Form:
    """Returns the form with `count` unused results after its own."""
    return lambda **arguments: (*form(**arguments), *[UNUSED] * count)


def _length_first(form: Form, swapped_results: int) -> Form:
    """Returns the form for an inner op, whose tensors are (batch, length, heads, width)."""

    def swapped(**arguments: Any) -> list[Tensor | None]:
        for name in arguments.keys() & {"query", "key", "value", "out", "grad_out", "grad_out_"}:
            arguments[name] = arguments[name].transpose(1, 2)
        results = form(**arguments)
        return [x.transpose(1, 2) for x in results[:swapped_results]] + list(results[swapped_results:])

    return swapped


FORMS: dict[str, Form] = {
    "_scaled_dot_product_flash_attention": _with_scratch(_flash, 7),
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _with_scratch(_efficient, 2),
    "_scaled_dot_product_efficient_attention_backward": _backward,
    "_scaled_dot_product_cudnn_attention": _with_scratch(_cudnn, 7),
    "_scaled_dot_product_cudnn_attention_backward": _backward,
    "_scaled_dot_product_fused_attention_overrideable": _with_scratch(_overrideable, 7),
    "_scaled_dot_product_fused_attention_overrideable_backward": _backward,
    "_flash_attention_forward": _length_first(_with_scratch(_flash, 3), 1),
    "_flash_attention_backward": _length_first(_flash_backward, 3),
    "_efficient_attention_forward": _length_first(_with_scratch(_efficient, 4), 1),
    "_efficient_attention_backward": _length_first(_backward, 3),
}
