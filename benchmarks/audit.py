"""Times `lab.audit` on real models, beside a plain float32 run of the same work."""

import resource
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import machine, table
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import precision_lab as lab

SMOL, GPT, VIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google/vit-base-patch16-224"
CASES = [
    (SMOL, 32, "forward"),
    (SMOL, 256, "forward"),
    (SMOL, 64, "backward"),
    (SMOL, 256, "backward"),
    (SMOL, 128, "AdamW"),
    (GPT, 128, "backward"),
    (VIT, 1, "backward"),
]


def timed(call: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def step(model: torch.nn.Module, batch: dict, work: str) -> torch.Tensor:
    model.zero_grad()
    with torch.set_grad_enabled(work != "forward"):
        output = model(**batch)
    if work == "forward":
        return output.logits
    output.loss.backward()
    if work == "AdamW":
        torch.optim.AdamW(model.parameters(), 1e-5).step()
    return output.loss


def rows() -> Iterator[list[str]]:
    for name, size, work in CASES:
        if name == VIT:
            pixels = torch.nn.functional.interpolate(torch.rand(size, 3, 14, 14), 224, mode="bilinear")
            batch, load = (
                {"pixel_values": pixels, "labels": torch.arange(size)},
                AutoModelForImageClassification,
            )
        else:
            ids = AutoTokenizer.from_pretrained(name)(lab.samples.text(), return_tensors="pt").input_ids[
                :, :size
            ]
            batch, load = {"input_ids": ids, "labels": ids}, AutoModelForCausalLM
        cells = []
        for dtype in torch.float32, torch.bfloat16:
            call = partial(step, load.from_pretrained(name, dtype=dtype), batch, work)
            if dtype == torch.float32:
                plain = min(timed(call)[0] for _ in range(3))
            seconds, report = timed(partial(lab.audit, call))
            cells += [
                f"{seconds / plain:.1f}×",
                ", ".join(f"{f.kind} ({f.op})" for f in report.findings) or "none",
            ]
            del report
        yield [name.split("/")[1], f"{work}, {size}", f"{plain:.2f}", *cells]


if __name__ == "__main__":
    torch.manual_seed(0)
    print(machine("cpu"))
    lab.audit(torch.exp, torch.ones(1))  # imports
    table(
        "Audit, as time ÷ plain fp32",
        ["Model", "Work, tokens or images", "fp32, s", "fp32", "Findings", "bf16", "Findings"],
        rows(),
    )
    print(f"\nPeak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
