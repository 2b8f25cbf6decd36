"""Runs batches under several plans, and measures each against full precision."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..emulation import records
from ..emulation.emulate import Emulation, emulate
from ..emulation.plan import PlanLike
from .gradients import Baseline, by_layer
from .metrics import gradient_metrics, output_metrics, routing_change, weighted_means
from .model_runner import ModelRunner

_BY_POSITION = ["kl", "top1_agreement", "output_error", "routing_change"]
_BY_TARGET = ["loss_change", "grad_cosine", "grad_bias", "grad_error"]


class RecipeMeasurement(NamedTuple):
    """The three tables of a comparison."""

    summary: pd.DataFrame  # by recipe
    layers: pd.DataFrame  # by recipe and layer
    tensors: pd.DataFrame  # by recipe, layer, product and tensor


def settled_run(runner: ModelRunner, plan: PlanLike, backend: str = "auto", **settings: Any) -> Emulation:
    """Returns an emulation as it would be after many steps, with no delayed scale at its first value of 1."""
    run = emulate(runner.model, plan, backend, runner.group, cache_mb=0, **settings)
    run.starts_unscaled = False
    return run


def measure(
    runner: ModelRunner, batches: list[Any], runs: Mapping[str, Emulation], advance: Callable[[], object]
) -> RecipeMeasurement:
    """Returns each run's means over the batches.

    A batch counts by its unpadded positions, and for the loss and the gradients by its targets.
    """
    overall, layers, casts = [], [], []
    for batch in batches:
        baseline = Baseline(runner, batch)
        exact = baseline.output
        weights = {"positions": exact.positions, "targets": exact.targets or exact.positions}
        for name, run in runs.items():
            first_step = run.steps
            got, sums = baseline.against(run)
            whole = np.concatenate([*sums.values()]).sum(0) if sums else np.full(3, np.nan)
            overall.append(
                {
                    "recipe": name,
                    **output_metrics(exact, got),
                    "routing_change": routing_change(exact, got),
                    **gradient_metrics(whole),
                    **weights,
                    "scored": got.targets,
                    "surprise": got.surprise,
                    "exact_surprise": exact.surprise,
                }
            )
            for layer, products in by_layer(runner, sums).items():
                layers.append({"recipe": name, "layer": layer, **gradient_metrics(products), **weights})
            casts.append(records.table(run.rows(runner.group, first_step)).assign(recipe=name))
            advance()
        del baseline  # or two sets of gradients would be held while the next is made

    overall = [row for rank in runner.gathered(overall) for row in rank]
    layers = [row for rank in runner.gathered(layers) for row in rank]
    summary = _summary(pd.DataFrame(overall))
    summary["coverage"] = [run.coverage for run in runs.values()]
    table = pd.DataFrame(layers, columns=["recipe", "layer", *_BY_TARGET[1:], "targets"])
    by_layers = weighted_means(table.drop(columns="targets"), ["recipe", "layer"], table.targets)
    nonempty = [cast_table for cast_table in casts if len(cast_table)]
    return RecipeMeasurement(summary, by_layers, _tensors(pd.concat(nonempty or casts)))


def _summary(table: pd.DataFrame) -> pd.DataFrame:
    parts = [
        weighted_means(table[["recipe", *columns]], ["recipe"], table[weight])
        for columns, weight in ((_BY_TARGET, "targets"), (_BY_POSITION, "positions"))
    ]
    totals = table.groupby("recipe", sort=False)[["surprise", "exact_surprise", "scored"]].agg(np.add.reduce)
    scored = totals.scored.where(totals.scored > 0)
    with np.errstate(over="ignore"):
        perplexity = np.exp(totals[["surprise", "exact_surprise"]].div(scored, axis=0))
    return pd.concat([*parts, perplexity.set_axis(["perplexity", "baseline_perplexity"], axis=1)], axis=1)


def _tensors(casts: pd.DataFrame) -> pd.DataFrame:
    keys = ["recipe", "layer", "product", "tensor"]
    means = weighted_means(casts.drop(columns=["step", "backend"]), keys, casts.tokens)
    return means[[column for column in means if not column.endswith("_sem")]]
