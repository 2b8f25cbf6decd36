"""Plain forms of the kernels behind `scaled_dot_product_attention` on a GPU, which refuse float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .wide_form import Form, refuse

SCORES_AT_ONCE = 1 << 24  # the kernels never hold all scores, so a call that fits may have too many


@dataclass
class _PlainAttention:
    """Attention in plain torch ops, on tensors that are (batch, heads, length, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    bias: Tensor | None
    diagonal: float  # query i sees the keys up to i + diagonal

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
            scores.masked_fill_(ahead > self.diagonal, -math.inf)
            total = scores.logsumexp(-1, keepdim=True)
            yield rows, scores.softmax(-1).masked_fill_(total.isneginf(), 0), total

    def forward(self, empty_row: float) -> tuple[Tensor, Tensor]:
        """Returns the output and the logsumexp, which is `empty_row` for a row that sees no key."""
        key, value = self._for_each_head(self.key), self._for_each_head(self.value)
        blocks = [(probabilities @ value, total) for _, probabilities, total in self._blocks(key)]
        output, total = (torch.cat(parts, -2) for parts in zip(*blocks, strict=True))
        return output, total.masked_fill(total.isneginf(), empty_row).squeeze(-1)

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor, of_bias: bool = False) -> list[Tensor]:
        """Returns the gradients of query, key and value, and that of the bias if it is wanted.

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
        groups = self.key.shape[-3], -1
        gradients = [grad_query, *(x.unflatten(-3, groups).sum(-3) for x in (grad_key, grad_value))]
        if of_bias and self.bias is not None:
            gradients.append(torch.cat(grad_scores, -2).sum_to_size(self.bias.shape))
        return gradients


def _attention(
    query: Tensor, key: Tensor, value: Tensor, flash: bool = False, **given: Any
) -> _PlainAttention:
    """Returns the attention that a kernel's arguments describe."""
    refuse(dropout=given["dropout_p"], packed_sequences=query.dim() != 4)
    diagonal = math.inf
    if given["is_causal"]:  # only the flash kernel aligns its mask with the last key
        diagonal = key.shape[-2] - query.shape[-2] if flash else 0
    return _PlainAttention(query, key, value, given["scale"], given.get("attn_bias"), diagonal)


def _flash(**arguments: Any) -> tuple[Tensor, ...]:
    return _attention(**arguments, flash=True).forward(empty_row=math.inf)


def _efficient(compute_log_sumexp: bool, **arguments: Any) -> tuple[Tensor, ...]:
    output, total = _attention(**arguments).forward(empty_row=0)
    padding = 0 if torch.version.hip else -total.shape[-1] % 32
    return (output, F.pad(total, (0, padding), value=math.inf)) if compute_log_sumexp else (output,)


def _cudnn(compute_log_sumexp: bool, **arguments: Any) -> tuple[Tensor, ...]:
    output, total = _attention(**arguments).forward(empty_row=-math.inf)
    return (output, total[..., None]) if compute_log_sumexp else (output,)


def _backward(grad_out: Tensor, out: Tensor, logsumexp: Tensor, **arguments: Any) -> list[Tensor]:
    return _attention(**arguments).backward(grad_out, out, logsumexp)


def _efficient_backward(grad_out_: Tensor, out: Tensor, logsumexp: Tensor, **arguments: Any) -> list[Tensor]:
    return _attention(**arguments).backward(grad_out_, out, logsumexp, arguments["grad_input_mask"][3])


FORMS: dict[str, Form] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": partial(_backward, flash=True),
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _backward,
}
