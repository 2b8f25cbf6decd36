"""Times every public function, explorer control and command, on small, huge and awkward input."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from timing import machine, ms, table

import precision_lab as lab

SHAPES = {"1K": (32, 32), "1M": (1024, 1024), "100M": (12288, 8192)}
FOLDER = tempfile.TemporaryDirectory()


def best(call: Callable[[], object], runs: int = 5, seconds: float = 1.5) -> float:
    """The fastest of a few runs, in ms."""
    times, end = [], time.perf_counter() + seconds
    while len(times) < runs and (len(times) < 2 or time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def inputs() -> Iterator[torch.Tensor]:
    yield from (lab.samples.synthetic("normal", shape) for shape in SHAPES.values())
    x = lab.samples.synthetic("normal", SHAPES["1M"])
    yield from (x.bfloat16(), x.T, lab.samples.synthetic("normal", (1049, 999)), x * 1e-39)


def calls(x: torch.Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    b, path = x[:16].T.clone(), Path(FOLDER.name, "x.pt")
    yield "a copy, for scale", x.clone
    yield "cast", lambda: lab.cast(x, "e4m3")
    for name in "fp8", "mxfp8", "nvfp4":
        yield f"quantize {name}", lambda name=name: lab.quantize(x, name).stats
    yield "DelayedScaler.quantize", lambda: lab.DelayedScaler().quantize(x).stats
    yield "cast_inputs", lambda: lab.cast_inputs([x], "fp16")
    yield "gemm, 16 columns", lambda: lab.gemm(x, b, inputs="fp8").values
    yield "… with statistics", lambda: lab.gemm(x, b, inputs="fp8").stats
    yield "… as an H100", lambda: lab.gemm(x, b, inputs="fp8", hardware="h100").values
    yield "… in an fp16 accumulator", lambda: lab.gemm(x, b, inputs="fp8", accumulate="fp16").values
    yield "studies.compare_schemes", lambda: lab.studies.compare_schemes(x)
    q = lab.quantize(x, "mxfp8")
    yield "Quantized.explain", lambda: q.explain(5)
    yield "figures.magnitudes", lambda: lab.figures.magnitudes(q)
    yield "figures.block_map", lambda: lab.figures.block_map(q)
    torch.save({"x": x}, path)
    yield "load", lambda: lab.load(path)["x"]
    yield "audit of a softmax", lambda: lab.audit(torch.softmax, x, 1)
    yield "explore", lambda: lab.explore(x)
    explorer = lab.explore(x)
    for tab in "tensor", "gemm", "delayed":
        getattr(explorer, tab).start()
        yield f"redraw of the {tab} tab", getattr(explorer, tab).refresh


def by_input() -> Iterator[list[str]]:
    rows: dict[str, list[str]] = {}
    for x in inputs():
        for name, call in calls(x):
            rows.setdefault(name, [name]).append(ms(best(call)))
    yield from rows.values()


def by_depth() -> Iterator[list[str]]:
    class Block(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x) / 8

    def work(depth: int) -> Iterator[tuple[str, Callable[[], object]]]:
        parts = (
            Block(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)) for _ in range(depth)
        )
        model, batches = torch.nn.Sequential(*parts), list(torch.randn(2, 64, 64))
        loss = {"loss_fn": lambda y, _: y.square().mean()}
        plan = {
            name: ("nvfp4", "mxfp8")[len(name) % 2]
            for name, _ in model.named_modules()
            if name.endswith((".0", ".2"))
        }

        def step() -> None:
            model(batches[0]).square().mean().backward()

        def emulated() -> object:
            with lab.emulate(model, plan) as run:
                step()
            return run.table()

        yield "a plain step, for scale", step
        yield "emulate", emulated
        yield "compare", lambda: lab.compare(model, batches, ["fp8"], **loss)
        yield "audit", lambda: lab.audit(step)
        yield "search", lambda: lab.search(model, batches, **loss)
        yield "export", lambda: lab.export(plan, "te", model)

    for (name, usual), (_, deep) in zip(work(30), work(300), strict=True):
        times = best(usual), best(deep)
        yield [name, *map(ms, times), f"{times[1] / times[0]:.0f}×"]


def commands() -> Iterator[list[str]]:
    torch.save(lab.samples.stale_checkpoint(), path := Path(FOLDER.name, "stale.pt"))
    for arguments in ["--help"], ["checkpoint", path.name], ["verify"], ["train", "--precision", "fp8"]:
        with tempfile.TemporaryDirectory() as cache:
            command = ["env", f"NUMBA_CACHE_DIR={cache}", sys.executable, "-m", "precision_lab", *arguments]
            times = [
                best(lambda c=command: subprocess.run(c, cwd=FOLDER.name, capture_output=True), 1)
                for _ in range(2)
            ]
        yield [f"`{' '.join(arguments)}`", *(f"{each / 1e3:.1f}" for each in times)]


if __name__ == "__main__":
    print(machine("cpu"))
    parts = {
        "inputs": (
            "By size and kind of input, ms",
            ["Call", *SHAPES, "1M bf16", "1M transposed", "1M ragged", "1M subnormal"],
            by_input,
        ),
        "depth": ("By depth, ms", ["Call", "30 blocks", "300 blocks", "Growth"], by_depth),
        "commands": ("Commands, s", ["Command", "Compiling", "Later"], commands),
    }
    for title, header, rows in map(parts.get, sys.argv[1:] or parts):
        table(title, header, rows())
