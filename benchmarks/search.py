"""The searched plan against every plan that keeps the first and last layers in bf16, on held-out text."""

import time
from collections.abc import Iterator
from pydoc_data.topics import topics  # Python's language reference, as real text that needs no download

import numpy as np
import torch
from timing import machine, table
from transformers import AutoModelForCausalLM, AutoTokenizer

import precision_lab as lab

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SEARCHED = "objects", "execmodel", "naming", "import", "exceptions", "assignment"
HELD_OUT = "function", "class", "try", "comparisons"
TOKENS, SHARE, SPLITS = 256, 0.75, 16


def first_and_last(result, layers: list[str]) -> dict[float, dict[str, str]]:
    """Plans with as many of these layers in bf16 as the share allows, by how unevenly the ends share them."""
    flops = result.scores.flops.xs("bf16", level="recipe")[layers].to_numpy()
    room, plans = (1 - SHARE) * flops.sum(), {}
    most = int((flops.cumsum() <= room).sum())
    for first in np.unique(np.linspace(0, most, SPLITS).round().astype(int)):
        last = int((flops[::-1].cumsum() <= room - flops[:first].sum()).sum())
        narrow = dict.fromkeys(layers[first : len(layers) - last], "nvfp4")
        plans[abs(first - last + 0.1)] = {"*": "bf16"} | narrow
    return plans


def rows() -> Iterator[list[str]]:
    for name in MODELS:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        texts = [" ".join(topics[key].split()[:400]) for key in SEARCHED + HELD_OUT]
        ids = [torch.tensor([each[:TOKENS]]) for each in AutoTokenizer.from_pretrained(name)(texts).input_ids]
        batches = [{"input_ids": each, "labels": each} for each in ids]
        sizes = [p.numel() for key, p in model.named_parameters() if p.dim() == 2 and "wpe" not in key]
        body = 1 - model.lm_head.weight.numel() / sum(sizes)
        cases = {
            "75% of all linear FLOPs": {"budget": SHARE},
            "75% of those outside the head": {"budget": SHARE * body, "pinned": {"lm_head": "bf16"}},
            "The first row's cost, with MXFP8 too": {
                "budget": {"time": 1 - 0.75 * SHARE},
                "candidates": ["bf16", "mxfp8", "nvfp4"],
            },
        }
        measured = {}
        for case, settings in cases.items():
            start = time.perf_counter()
            result = lab.search(
                model, batches[: len(SEARCHED)], held_out=batches[len(SEARCHED) :], **settings
            )
            seconds, kl, pinned = time.perf_counter() - start, result.points.kl[0], "pinned" in settings
            if pinned not in measured:
                plans = first_and_last(
                    result, [layer for layer in result.plan if not pinned or layer != "lm_head"]
                )
                measured[pinned] = {key: result.measure(plan)["kl"] for key, plan in plans.items()}
            even, best = measured[pinned][min(measured[pinned])], min(measured[pinned].values())
            ratios = (f"{rival:.3f} ({kl / rival:.2f})" for rival in (even, best))
            yield [name.split("/")[1], case, f"{kl:.3f}", *ratios, f"{seconds:.0f}"]


if __name__ == "__main__":
    print(machine("cpu"))
    header = [
        "Model",
        "Budget",
        "Searched",
        "As many first as last (ratio)",
        "Best split (ratio)",
        "Search, s",
    ]
    table("Held-out KL", header, rows())
