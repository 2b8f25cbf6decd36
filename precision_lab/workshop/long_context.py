"""Lesson 10: a haystack to search, and the judge of attention over a long context."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest import mock

import torch
from torch.nn.functional import normalize

from precision_lab.core import kernels
from precision_lab.core.common.display import percent
from .checking import NotYet, exercise, require_tensor
from .cores import require_h100_fp8, watched_work
from .specimens import seeded

NEEDLES, WORDS, CHANNELS = 32, 256, 32
TOLERANCE = 0.02

QueriesKeysValues = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Haystack:
    """Attention's inputs for a random text. Each value is the vector of its word, plus a common mean."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    words: torch.Tensor
    mean: torch.Tensor
    needles: torch.Tensor  # the word that each query looks for

    def found(self, output: torch.Tensor) -> int:
        """Returns how many rows of the output, less the mean, are most like their own needle's word."""
        likeness = (output.cpu().float() - self.mean) @ normalize(self.words).T
        return int((likeness.argmax(1) == self.needles).sum())


def haystack(keys: int, share: float, device: torch.device | str = "cpu") -> Haystack:
    """Returns a haystack in which each query gives about `share` of its attention to one key, its needle.

    The needles are evenly spaced among the keys.
    """
    q, k = seeded(NEEDLES, CHANNELS), seeded(keys, CHANNELS, seed=1)
    words, mean = seeded(WORDS, CHANNELS, seed=2), seeded(CHANNELS, seed=3)
    text = (WORDS * seeded(keys, seed=4, uniform=True)).long()
    needle_positions = (2 * torch.arange(NEEDLES) + 1) * keys // (2 * NEEDLES)
    scores = (q @ k.T / math.sqrt(CHANNELS)).logsumexp(1) + math.log(share / (1 - share))
    k[needle_positions] = q * (scores * math.sqrt(CHANNELS) / q.square().sum(1))[:, None]
    return Haystack(
        q.to(device), k.to(device), (words[text] + mean).to(device), words, mean, text[needle_positions]
    )


def _random(queries: int, keys: int, channels: int) -> QueriesKeysValues:
    """Returns random queries within ±3.5, keys within ±7, and values.

    Any scaling stores those two limits exactly, so a score that is made from them has no rounding error.
    """
    q, k = seeded(queries, channels).clamp(-3.5, 3.5), seeded(keys, channels, seed=1).clamp(-7, 7)
    return q, k, seeded(keys, channels, seed=2)


def _contexts() -> Iterator[tuple[str, QueriesKeysValues]]:
    """Yields each context on which a repair is judged, after its description."""
    q, k, v = _random(4, 32768, 32)
    yield "values that have a mean", (q, k, v + 0.5)

    q, k, v = _random(2, 16384, 16)  # taking out V's mean does nothing here
    q[:, 0], k[0::2, 0], k[1::2, 0] = 3.5, 7, 0
    v[0::2] -= 1
    v[1::2] += 1
    yield "queries that favour the negative half of V", (q, k, v)

    q, k, v = _random(3, 10021, 16)  # parts of the context need their own weights, and none may be dropped
    q[:, 0], k[:, 0], k[:64, 0], k[-37:, 0] = 3.5, 0, 7, 3.5
    v[:64] += 4
    v[-37:] += 12
    yield "much of the attention on the first and the last few", (q, k, v + 1)


def _require_a_result_from_the_cores(function: Callable[..., torch.Tensor]) -> None:
    """Raises `NotYet` if the function's result stays the same when the tensor cores return zeros."""
    usual = function(*_random(2, 256, 16))
    with mock.patch.object(kernels, "tensor_core_product", lambda a, b, start, *_: torch.zeros_like(start)):
        if torch.equal(function(*_random(2, 256, 16)), usual):
            raise NotYet("It runs the H100's FP8 cores, but returns a result that did not come from them.")


@exercise
def long_attention(function: Callable[..., torch.Tensor]) -> str:
    worst = 0.0
    for context, (q, k, v) in _contexts():
        exact = (q.double() @ k.double().T / math.sqrt(q.shape[1])).softmax(1) @ v.double()
        with watched_work() as work:
            got = require_tensor(function(q, k, v), exact.shape)
        require_h100_fp8(
            work,
            len(q) * (k.numel() + v.numel()),
            "lab.attention",
            "Both Q·K and P·V must run there, for every key. The context can have any length.",
        )
        rel_error = float((got.detach().cpu().double() - exact).norm() / exact.norm())
        if not rel_error < TOLERANCE:
            longest_run = max(item.run for item in work)
            too_long = (
                f"The cores add {longest_run:,} terms in a row, and a large sum cuts off small terms.",
                "Move the sum to float32 after each tile of 128 keys: lab.attention takes promote_every.",
            )
            short_enough = (
                "The runs are short enough. Does every key still get its own share of the attention, "
                "and is anything rounded that was not before?",
            )
            raise NotYet(
                f"Over {len(k):,} keys, with {context}, it is off by {percent(rel_error)}. "
                f"It must be within {TOLERANCE:.0%}.",
                *(too_long if longest_run > 2048 else short_enough),
            )
        worst = max(worst, rel_error)
    _require_a_result_from_the_cores(function)
    return f"On the H100's FP8 cores, attention over three long contexts is within {percent(worst)}."
