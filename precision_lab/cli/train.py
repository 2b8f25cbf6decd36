"""`precision-lab train`, alone or under torchrun."""

import argparse
import gc
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

import torch.distributed as dist

from precision_lab.core.common.errors import require_integer
from precision_lab.core.formats import FORMATS
from precision_lab.core.recipes import DTYPES, RECIPES, Notice, Recipe, recipe
from precision_lab.tools.train.train import STEPS, train_steps
from precision_lab.tools.train.updates import LEARNING_RATE, Updates
from precision_lab.tools.watch.worst import worst_path


def add_command(commands: Any) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        "train",
        help="train the built-in transformer under a recipe",
        description="Trains the built-in transformer and writes a log for lab.read_log. Under torchrun, the "
        "ranks share each batch.",
    )
    command.add_argument(
        "--precision", choices=list(RECIPES), default="bf16", help="the preset (default: bf16)"
    )
    command.add_argument("--dtype", choices=DTYPES, help="overrides the preset's parameter and output dtype")
    command.add_argument("--no-fp8", action="store_true", help="an error under a low-precision preset")
    command.add_argument("--steps", type=int, default=STEPS)
    command.add_argument("--seed", type=int, default=0)
    command.add_argument(
        "--learning-rate", type=float, default=LEARNING_RATE, help="at its peak (default: %(default)s)"
    )
    command.add_argument("--no-master-weights", action="store_true")
    command.add_argument("--state-format", choices=list(FORMATS), default="fp32", help="of Adam's moments")
    command.add_argument("--stochastic-rounding", action="store_true", help="of the updates")
    command.add_argument("--loss-scaling", action="store_true")
    command.add_argument("--output", type=Path, metavar="FILE", help="default: a new train-PRESET-N.jsonl")
    return command


def _unused_path(preset: str) -> Path:
    paths = (Path(f"train-{preset}-{number}.jsonl") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _train(options: argparse.Namespace, chosen: Recipe, updates: Updates, group: Any = None) -> None:
    path = options.output or _unused_path(chosen.name)
    history = train_steps(chosen, options.steps, options.seed, updates, options.device, group, path)
    if group is not None and dist.get_rank() != 0:
        list(history)  # every rank runs the steps, but only the first one reports
        return
    for old in path, worst_path(path):  # a watch would continue them, and this is a new training
        if old.is_file():
            old.unlink()
    print(chosen)
    print_every = max(options.steps // 10, 1)
    for row in history:
        if (row["step"] + 1) % print_every == 0:
            print(f"step {row['step'] + 1:>5}  loss {row['loss']:.4f}", flush=True)
    print(f"Wrote {path}. Open it with precision-lab explore, or read it with lab.read_log({str(path)!r}).")


def run(options: argparse.Namespace) -> int:
    with warnings.catch_warnings(action="ignore", category=Notice):  # they are printed with the recipe
        chosen = recipe(options.precision, options.dtype, fp8=False if options.no_fp8 else None)
    updates = Updates(
        not options.no_master_weights,
        options.state_format,
        options.stochastic_rounding,
        options.loss_scaling,
        options.learning_rate,
    )
    require_integer("--steps", options.steps, 1)
    require_integer("--seed", options.seed, 0)
    if "WORLD_SIZE" not in os.environ:
        _train(options, chosen, updates)
        return 0
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    _train(options, chosen, updates, dist.group.WORLD)
    # A gloo thread that is still releasing its last tensors when Python exits aborts the process. So wait,
    # and free the cycles that hold the group, so that destroying it joins its threads.
    dist.barrier()
    gc.collect()
    dist.destroy_process_group()
    return 0
