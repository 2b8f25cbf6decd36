"""Times a watched training beside a plain one, and opening the log of a long run."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from timing import machine, table
from transformers import AutoModelForCausalLM

import precision_lab as lab
from precision_lab.tools.watch.log_format import CAST, packed

CASES = [("HuggingFaceTB/SmolLM2-135M-Instruct", 256), ("distilbert/distilgpt2", 512)]
EVERY, LONG_RUN = 50, 100_000


def seconds(action, *arguments) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def train_step(model, optimizer, length):
    tokens = torch.randint(1000, (length // 128, 128))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def overheads(folder: Path) -> Iterator[list[str]]:
    for name, length in CASES:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        job = model, torch.optim.AdamW(model.parameters(), 1e-5), length
        train_step(*job)
        plain, measured, between = [], [], []
        for _ in range(4):
            plain += [seconds(train_step, *job) for _ in range(2)]
            with lab.watch(model, optimizer=job[1], every=1000, log=folder / f"{length}.jsonl"):
                measured.append(seconds(train_step, *job))
                between += [seconds(train_step, *job) for _ in range(2)]
        base, sample, other = map(statistics.median, (plain, measured, between))
        ratios = other / base, sample / base, (sample + (EVERY - 1) * other) / EVERY / base
        yield [name.split("/")[1], str(length), f"{base:.2f}", *(f"{ratio:.2f}×" for ratio in ratios)]


def long_log(short: Path, path: Path) -> None:
    """The header, the amaxes and the casts of a short log, repeated."""
    log = lab.Log(short)
    casts, steps, _ = log.records()
    sample, amaxes = (
        packed(casts[steps == steps[0]].view(CAST)),
        packed(log.amaxes().to_numpy()[0].astype(np.float32)),
    )
    with short.open() as source, path.open("w") as file:
        file.writelines(next(source) for _ in range(2))
        for step in range(int(steps[0]) + 1, LONG_RUN):
            more = "" if step % EVERY else f', "casts": "{sample}"'
            file.write(f'{{"step": {step}, "amax": "{amaxes}"{more}}}\n')


def opening(folder: Path) -> Iterator[list[str]]:
    path = folder / "long.jsonl"
    long_log(folder / f"{CASES[0][1]}.jsonl", path)
    lab.explore(folder / f"{CASES[0][1]}.jsonl").close()  # so that imports are not timed
    log = lab.Log(path)
    times = (
        seconds(lambda: lab.Log(path).verdict),
        seconds(lambda: lab.explore(path).close()),
        seconds(log.replay, lab.Delayed(), log.places[0][0]),
    )
    yield [f"{path.stat().st_size / 1e6:,.0f}", *(f"{each:.1f}" for each in times)]


def growth(steps: int = 20_000) -> str:
    layer = torch.nn.Linear(32, 32)
    optimizer, sizes = torch.optim.SGD(layer.parameters(), 0.0), []
    with lab.watch(layer, optimizer=optimizer):
        for step in range(steps + 1000):
            layer(torch.randn(8, 32)).square().sum().backward()
            optimizer.step()
            if step in (1000, steps + 999):
                sizes.append(psutil.Process().memory_info().rss)
    return f"The process grew by {(sizes[1] - sizes[0]) / 1e6:.1f} MB over {steps:,} watched steps."


if __name__ == "__main__":
    torch.manual_seed(0)
    print(machine("cpu"))
    print(growth())
    with tempfile.TemporaryDirectory() as name:
        columns = ["Model", "Tokens", "Plain, s", "Between samples", "A measured step", "At the defaults"]
        table("A watched step with AdamW and three recipes, as time ÷ plain", columns, overheads(Path(name)))
        columns = ["MB", "The verdict, s", "The view, s", "First replay of a layer, s"]
        table(f"The log of {LONG_RUN:,} steps of SmolLM2", columns, opening(Path(name)))
