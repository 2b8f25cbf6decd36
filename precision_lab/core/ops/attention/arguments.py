"""Attention's arguments in one form, and the bands of queries that it is computed in."""

import math
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import torch

from ...common.errors import optional_integer, require_flag
from ..casts.cast import is_causal_bias, require_float_tensor, require_one_device

CPU_BAND, GPU_BAND = 1 << 18, 1 << 26  # scores at a time: to stay in cache, and to bound the memory
FEWEST_ROWS = 64  # below this, reading the keys takes longer than multiplying them


class Band(NamedTuple):
    """The part of attention that is computed at one time: some queries, and the keys that they can see."""

    number: int
    batch: slice
    heads: slice  # of the keys
    rows: slice
    keys: slice

    @property
    def of_queries(self) -> tuple[slice, ...]:
        return self.batch, self.heads, slice(None), self.rows

    @property
    def of_keys(self) -> tuple[slice, ...]:
        return self.batch, self.heads, slice(None), self.keys

    def of_scores(self, x: torch.Tensor) -> torch.Tensor:
        """Returns this band's part of a tensor that broadcasts to the scores."""
        index = *self.of_queries, self.keys
        return x[tuple(part if size != 1 else slice(None) for part, size in zip(index, x.shape, strict=True))]


@dataclass(frozen=True, eq=False)
class AttentionArguments:
    """The checked arguments of one call of attention.

    Every tensor has five axes: batch, key heads, the query heads that share a key head, tokens and channels.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None  # True where a key is seen, or added to the scores
    causal: bool
    window: int | None
    scale: float
    shape: tuple[int, ...]  # of the result, as the caller expects it
    dropout: torch.Tensor | None = None  # True where a probability is kept
    kept_share: float = 1.0  # 1 − the dropout probability

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.k.shape[-2]

    def bands(self, tile: int) -> list[Band]:
        """Returns the bands that together cover every query that sees a key.

        A band's keys are whole tiles, so that no result depends on how the queries are split.
        """
        batch, heads, group, queries, keys = self.scores_shape
        if not math.prod(self.scores_shape):
            return []
        most_scores = CPU_BAND if self.q.is_cpu else GPU_BAND
        height = max(most_scores // keys, FEWEST_ROWS) // group or 1
        if self.causal or self.window:  # short bands skip more keys
            # On a GPU, a band that is not full costs more in launches than it saves.
            full = 0 if self.q.is_cpu else most_scores // (batch * heads * group * keys)
            height = min(height, max(tile, queries // 8, full))
        heads_at_once = max(most_scores // (keys * group * min(height, queries)), 1)
        batch_at_once = max(heads_at_once // heads, 1)
        parts = product(
            _slices(batch, batch_at_once), _slices(heads, heads_at_once), _slices(queries, height)
        )
        bands = (
            Band(number, batch_part, head_part, rows, self._keys_seen(rows, tile))
            for number, (batch_part, head_part, rows) in enumerate(parts)
        )
        return [band for band in bands if band.keys.start < band.keys.stop]

    def _keys_seen(self, rows: slice, tile: int) -> slice:
        """Returns the keys that these queries can see, widened to whole tiles."""
        keys, reach = self.k.shape[-2], self.window or math.inf
        ahead = 0 if self.causal else reach - 1
        first, stop = max(rows.start - reach + 1, 0), min(rows.stop + ahead, keys)
        return slice(int(first) // tile * tile, min(-(-int(stop) // tile) * tile, keys))

    def unseen_keys(self) -> torch.Tensor | None:
        """Returns a column that is True for each key that no query sees, or None if there can be none."""
        queries, keys = self.scores_shape[-2:]
        reach = queries if self.causal else queries - 1 + (self.window or keys)
        unseen = torch.arange(keys, device=self.k.device) >= reach if reach < keys else None
        if (seen := self.mask) is not None and seen.numel():
            if seen.is_floating_point():  # a query that a finite mask hides from all its keys sees them all
                is_whole_row = not self.causal and not self.window
                seen = ~is_hidden(seen.detach(), -1) if is_whole_row else seen != -math.inf
            hidden = ~seen.any((2, 3), keepdim=True)
            unseen = hidden if unseen is None else hidden | unseen
        return None if unseen is None else unseen.expand(*self.k.shape[:2], 1, 1, keys).mT

    def probabilities(self, scores: torch.Tensor, band: Band) -> torch.Tensor:
        """Returns the softmax of a band's scaled scores, which it overwrites.

        An empty row gives zeros, as in torch.
        """
        if self.mask is not None:
            mask = band.of_scores(self.mask)
            if mask.dtype == torch.bool:
                scores.masked_fill_(~mask, -math.inf)
            else:
                scores.add_(mask)
        if self.causal or self.window:
            self._hide_by_position(scores, band)
        if self.mask is None and self.window is None:  # then no row is empty
            return scores.softmax(-1)
        return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)

    def _hide_by_position(self, scores: torch.Tensor, band: Band) -> None:
        # With no window, every query of the band sees the keys before its first row.
        first = band.keys.start if self.window else min(band.rows.start, band.keys.stop)
        scores, diagonal = scores[..., first - band.keys.start :], band.rows.start - first
        every = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
        hidden = every.triu(diagonal + (1 if self.causal else self.window or 0))
        if self.window:
            hidden |= every.tril(diagonal - self.window)
        scores.masked_fill_(hidden, -math.inf)

    def dropped(self, x: torch.Tensor, band: Band) -> torch.Tensor:
        """Returns a band's x after dropout, or x itself if there is none."""
        if self.dropout is None:
            return x
        return x * band.of_scores(self.dropout) / (self.kept_share or 1)


def is_hidden(mask: torch.Tensor, axis: int) -> torch.Tensor:
    """Returns where an additive mask leaves no weight in a softmax along this axis."""
    return ~(mask - mask.amax(axis, keepdim=True) > -1000)


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _with_axes(x: torch.Tensor, axes: int) -> torch.Tensor:
    """Returns x with leading axes of length 1 added, until it has this many."""
    missing = axes - x.dim()
    return x[(None,) * missing]


def _broadcast(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(f"{what} do not broadcast: {', '.join(str(tuple(s)) for s in shapes)}.") from None


def _spelled_out(bias: Any, causal: bool, device: torch.device) -> tuple[torch.Tensor | None, bool]:
    """Returns the mask and the `causal` that one of torch's causal biases stands for."""
    if causal:
        raise ValueError("A causal bias cannot be combined with causal=True.")
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if queries == keys or bias.variant.name == "UPPER_LEFT":
        return None, True
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries), False


def as_arguments(
    q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, window: Any = None, scale: Any = None
) -> AttentionArguments:
    """Returns the checked arguments, given as for `scaled_dot_product_attention`. Gradients pass through."""
    given = [require_float_tensor(x, name) for x, name in zip((q, k, v), "qkv", strict=True)]
    shapes = ", ".join(f"{name} {tuple(x.shape)}" for x, name in zip(given, "qkv", strict=True))
    if min(x.dim() for x in given) < 2:
        raise ValueError(f"q, k and v each need an axis of tokens and one of channels. They are {shapes}.")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and k need the same number of channels, on their last axis. They are {shapes}.")
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"k and v need the same number of tokens, on the axis before last. They are {shapes}."
        )
    require_flag("causal", causal)
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise ValueError(f"scale must be a finite number, not {scale!r}.")
    if is_causal_bias(type(mask)):
        mask, causal = _spelled_out(mask, causal, given[0].device)
    if isinstance(mask, torch.Tensor) and mask.is_floating_point():
        mask = require_float_tensor(mask, "mask")
    elif mask is not None and not (isinstance(mask, torch.Tensor) and mask.dtype == torch.bool):
        raise TypeError("mask must be a tensor of bools, True where a key is seen, or of floats to add.")
    require_one_device(*given, mask)

    axes = max(x.dim() for x in given)
    q, k, v = (_with_axes(x, max(axes, 4)) for x in given)
    batch = _broadcast("The batch axes", *(x.shape[:-3] for x in (q, k, v)))
    key_heads = math.lcm(k.shape[-3], v.shape[-3])
    heads = key_heads if q.shape[-3] == 1 else q.shape[-3]
    leftover_heads = heads % key_heads if key_heads else heads
    if leftover_heads:
        raise ValueError(f"The heads of k and v must divide those of q. They are {shapes}.")
    k, v = (
        x if x.shape[-3] == key_heads else x.repeat_interleave(key_heads // x.shape[-3], -3) for x in (k, v)
    )
    group = heads // (key_heads or 1)  # the query heads that share a key head
    scores_shape = (*batch, heads, q.shape[-2], k.shape[-2])

    def grouped(x: torch.Tensor, group: int) -> torch.Tensor:
        x = x.expand(*batch, key_heads * group, -1, -1)
        return x.reshape(math.prod(batch), key_heads, group, *x.shape[-2:])

    if mask is not None:
        if _broadcast("The mask and the scores", mask.shape, scores_shape[-axes:]) != scores_shape[-axes:]:
            raise ValueError(
                f"A mask of shape {tuple(mask.shape)} does not fit scores of {scores_shape[-axes:]}."
            )
        mask = _with_axes(mask, len(scores_shape))
        if mask.shape[:-3].numel() != 1:
            mask = mask.expand(*batch, -1, -1, -1)
        mask_heads = (1, 1) if mask.shape[-3] == 1 else (key_heads, group)
        mask = mask.reshape(mask.shape[:-3].numel(), *mask_heads, *mask.shape[-2:])
    return AttentionArguments(
        grouped(q, group),
        grouped(k, 1),
        grouped(v, 1),
        mask,
        causal,
        optional_integer("window", window, 1),
        1 / math.sqrt(q.shape[-1] or 1) if scale is None else float(scale),
        (*scores_shape[:-1], v.shape[-1])[-axes:],
    )
