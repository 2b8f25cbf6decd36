"""`watch`: what several recipes would do to a training that runs as it is."""

import math
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from precision_lab.core.common.errors import require_integer
from precision_lab.core.recipes import RecipeLike, named_recipes
from precision_lab.models.tracing.layers import unwrapped
from precision_lab.models.tracing.shards import group_of
from .watch import Logger, Watch

DEFAULT_RECIPES = "fp8", "mxfp8", "nvfp4"


def _optimizers(given: Any) -> list[Any]:
    if given is None:
        return []
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        # Accelerate wraps an optimiser.
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, torch.optim.Optimizer):
            kind = type(optimizer).__name__
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {kind}.")
        optimizers.append(optimizer)
    return optimizers


def _group_of(model: nn.Module) -> Any:
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    return group_of(model)


def _path_of_rank(log: str | Path | None, group: Any) -> Path | None:
    """Returns the file that this rank logs to, or None.

    Ranks that are merged leave the file to the first of them. Other ranks each write their own.
    """
    if log is None or (group is not None and dist.get_rank(group)):
        return None
    path = Path(log).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot log to {path}: give a file in a folder that exists.")
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return path.with_stem(f"{path.stem}.rank{rank}") if rank else path


def watch(
    model: nn.Module,
    recipes: Iterable[RecipeLike] = DEFAULT_RECIPES,
    optimizer: Any = None,
    every: int = 50,
    log: str | Path | None = None,
    *,
    logger: Logger | None = None,
    group: Any = None,
    first_step: int | None = None,
    keep_mb: float = 64,
) -> Watch:
    """Returns a context that measures what each recipe would do to the model's x, weights and dy.

    It changes nothing in the training.

    Every amax is followed on every step of the `optimizer`, and everything else is measured once in `every`
    steps. Without an optimiser, each backward pass is a step. A `log` that exists is continued, from
    `first_step` or else from the optimiser's own count. `logger(scalars, step)` is called on each measured
    step. The tensors of the worst moments may take `keep_mb` megabytes.

    The ranks of `group` are merged, and all must watch. It defaults to those that share a DDP or FSDP2 model.

    >>> layer = nn.Linear(32, 32)
    >>> optimizer = torch.optim.SGD(layer.parameters())
    >>> with watch(layer, ["mxfp8"], optimizer, every=2) as w:
    ...     for _ in range(3):
    ...         layer(torch.ones(4, 32)).sum().backward()
    ...         optimizer.step()
    >>> w.table().step.tolist(), w.table().tensor.tolist()[:3]
    ([0, 0, 0, 2, 2, 2], ['x', 'weight', 'dy'])
    """
    unwrapped(model)  # refuses what is no module
    if logger is not None and not callable(logger):
        raise TypeError(f"logger must be a function of (scalars, step), not {logger!r}.")
    if not isinstance(keep_mb, Real) or not 0 <= float(keep_mb) < math.inf:
        raise ValueError(f"keep_mb must be a number of megabytes, not {keep_mb!r}.")
    first_step = None if first_step is None else require_integer("first_step", first_step, 0)
    group = _group_of(model) if group is None else group
    path, every = _path_of_rank(log, group), require_integer("every", every, 1)
    return Watch(
        model, named_recipes(recipes), _optimizers(optimizer), every, path, logger, group, first_step, keep_mb
    )
