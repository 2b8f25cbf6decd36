"""The heads of attention on offer, each with the code that produces it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from precision_lab.core import samples
from ..sources.picker import LISTED
from ..sources.sources import TensorSource, moved, off_cpu
from .numbers import AttentionStudy


class Head(NamedTuple):
    """One head of attention on offer. Calling `study` loads its tensors."""

    study: Callable[[], AttentionStudy]
    code: str  # it defines `study`
    origin: str  # "own", "sample" or "synthetic"


def _own_heads(sources: dict[str, TensorSource]) -> dict[str, Head]:
    if not sources.keys() >= set("qkv"):
        return {}
    q, k, v = (sources[name] for name in "qkv")

    def study(head: int) -> AttentionStudy:
        return AttentionStudy(q.load(), k.load(), v.load(), head)

    count = math.prod(q.shape[:-2]) or 1
    per_sequence = math.prod(q.shape[-3:-2]) or 1
    heads = {}
    for head in range(min(count, LISTED)):
        sequence, within = divmod(head, per_sequence)
        label = f"head {within}" if count == per_sequence else f"sequence {sequence}, head {within}"
        code = (
            f"q = {q.code}\nk = {k.code}\nv = {v.code}\nstudy = lab.studies.AttentionStudy(q, k, v, {head=})"
        )
        heads[f"yours: {label}"] = Head(partial(study, head), code, "own")
    return heads


def heads_on_offer(sources: dict[str, TensorSource], device: torch.device) -> dict[str, Head]:
    """Returns the heads by label: those of the user's "q", "k" and "v", if given, and then the samples."""

    def head(load: Callable[[], dict[str, torch.Tensor]], code: str, origin: str) -> Head:
        if off_cpu(device):
            code = f"{{name: {moved('x', device)} for name, x in {code}.items()}}"

        def study() -> AttentionStudy:
            q, k, v = (x.to(device) for x in load().values())
            return AttentionStudy(q, k, v)

        return Head(study, f"head = {code}\nstudy = lab.studies.AttentionStudy(**head)", origin)

    heads = _own_heads(sources)
    for name, tensors in samples.attention_heads().items():
        heads[f"SmolLM2: {name}"] = head(tensors.copy, f"lab.samples.attention_heads()[{name!r}]", "sample")
    synthetic = head(samples.synthetic_head, "lab.samples.synthetic_head()", "synthetic")
    return heads | {"synthetic: V has a mean": synthetic}
