"""Training the built-in transformer under recipes, on one process or several."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from precision_lab.core.common.errors import require_choice, require_integer
from precision_lab.core.common.progress import Progress
from precision_lab.core.ops.default_device import require_device
from precision_lab.core.recipes import RecipeLike, named_recipes, recipe
from precision_lab.models.emulation.emulate import Emulation, emulate
from precision_lab.tools.watch.start import watch
from .model import TinyTransformer, tokens
from .updates import Updater, Updates

if TYPE_CHECKING:
    import pandas

SEQUENCES = 32  # in a batch
STEPS = 600
WARM_UP = 20  # steps
WATCH_EVERY = 10
DEFAULT_RECIPES = ("bf16", "nvfp4", "mxfp4")
WEIGHTS: dict[str, dict[str, Any]] = {  # the ways to keep the weights between steps
    "master": {"master_weights": True, "stochastic_rounding": False},
    "nearest": {"master_weights": False, "stochastic_rounding": False},
    "stochastic": {"master_weights": False, "stochastic_rounding": True},
}
LogRow = dict[str, Any]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Runs torch on one thread.

    These ops are tiny. On a busy machine, threads that wait for each other make them 30 times slower.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _measured(run: Emulation, group: Any) -> LogRow:
    """Returns the step's statistics over all its casts, and clears them from the run."""
    casts = run.rows(group)
    run.entries.clear()
    count = sum(cast["count"] for cast in casts)
    shares = {
        key: sum(cast[key] * cast["count"] for cast in casts) / count
        for key in ("clipped_fraction", "flushed_fraction")
    }
    return {"dy_scale": max(cast["scale"] for cast in casts if cast["tensor"] == "dy"), **shares}


def train_steps(
    preset: RecipeLike,
    steps: int,
    seed: int,
    updates: Updates,
    device: str = "cpu",
    group: Any = None,
    log: Path | None = None,
) -> Iterator[LogRow]:
    """Yields one row for each step of training.

    The ranks of a group share out each batch. With a `log`, the run is watched.
    """
    chosen, model = recipe(preset), TinyTransformer(seed).to(device)
    updater = Updater(model.parameters(), updates, chosen.param_dtype, seed)
    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    if SEQUENCES % ranks:
        raise ValueError(f"A batch of {SEQUENCES} sequences cannot be shared among {ranks} ranks.")
    wrapped = (
        model if group is None else torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    )
    run = emulate(model, chosen, group=group, seed=seed)
    row: LogRow = {}
    watching = watch(wrapped, [chosen], updater.optimizer, WATCH_EVERY, log) if log else None

    def finish_row(*_: Any) -> None:
        row.update(updates_lost=updater.lost.updates, movement_lost=updater.lost.movement)
        if watching:
            watching.note(**row)

    updater.optimizer.register_step_post_hook(finish_row)  # before the watch's own, which writes the line
    if watching:
        watching.header |= {
            "recipe": json.loads(chosen.to_json()),
            "updates": asdict(updates),
            "ranks": ranks,
        }
    with watching or nullcontext():
        for step in range(require_integer("steps", steps, 1)):
            with _one_thread(), run, torch.enable_grad():
                loss = wrapped(tokens(SEQUENCES, seed, step).chunk(ranks)[rank].to(device))
                updater.scaler.scale(loss).backward()
            loss = loss.detach() / ranks
            if group is not None:
                dist.all_reduce(loss, group=group)
            row |= {
                "recipe": chosen.name,
                "master_weights": updates.master_weights,
                "stochastic_rounding": updates.stochastic_rounding,
                "seed": seed,
                "step": step,
                "loss": float(loss),
                "loss_scale": updater.scaler.get_scale(),
                **_measured(run, group),
            }
            warming_up, cooling_down = (step + 1) / WARM_UP, 2 * (1 - step / steps)
            with _one_thread():
                updater.step(updates.learning_rate * min(warming_up, cooling_down, 1))
            if watching and watching.stopped:  # here the log is the result
                raise OSError(f"Cannot write {log}: {watching.stopped}")
            yield dict(row)


def updates_to_compare(weights: Iterable[str] | None, **settings: Any) -> list[Updates]:
    """Returns these settings once for each named way to keep the weights, or as they are if none is named."""
    if weights is None:
        return [Updates(**settings)]
    if settings.keys() & WEIGHTS["master"].keys():
        raise ValueError("weights sets master_weights and stochastic_rounding, so give it or them, not both.")
    names = list(dict.fromkeys([weights] if isinstance(weights, str) else weights))
    if not names:
        raise ValueError(f"weights needs at least one of {', '.join(WEIGHTS)}.")
    for name in names:
        require_choice("weights", name, WEIGHTS)
    return [Updates(**settings, **WEIGHTS[name]) for name in names]


def side_by_side(
    recipes: Iterable[RecipeLike],
    steps: int,
    seed: int,
    updates: Sequence[Updates],
    noise_seeds: int,
    device: str = "cpu",
) -> Iterator[list[LogRow]]:
    """Yields each step's rows for every recipe under every `Updates`.

    The first recipe and `Updates` also run from `noise_seeds` other seeds.
    """
    chosen = list(named_recipes(recipes).values())
    runs = [train_steps(preset, steps, seed, settings, device) for preset in chosen for settings in updates]
    runs += [train_steps(chosen[0], steps, seed + 1 + n, updates[0], device) for n in range(noise_seeds)]
    return map(list, zip(*runs, strict=True))


def train(
    recipes: Iterable[RecipeLike] = DEFAULT_RECIPES,
    steps: int = STEPS,
    seed: int = 0,
    noise_seeds: int = 2,
    device: torch.device | str = "cpu",
    weights: Iterable[str] | None = None,
    **updates: Any,
) -> "pandas.DataFrame":
    """Returns the log of training the built-in transformer under each recipe, from the same weights and data.

    `updates` are `learning_rate`, `master_weights`, `state_format`, `stochastic_rounding` and `loss_scaling`.
    `weights` trains each recipe once for each way to keep the weights that it names: an fp32 "master" copy,
    or 16 bits with "nearest" or "stochastic" rounding.
    """
    import pandas

    device = str(require_device(device))
    history = side_by_side(recipes, steps, seed, updates_to_compare(weights, **updates), noise_seeds, device)
    log, progress = [], Progress("train")
    for done, rows in enumerate(history, 1):
        log += rows
        progress(done, steps)
    return pandas.DataFrame(log)
