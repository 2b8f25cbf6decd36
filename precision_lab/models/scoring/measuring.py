"""Runs batches under several plans, and measures each against full precision."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from ..emulation import records
from ..emulation.emulate import Emulation, emulate
from ..emulation.plan import PlanLike
from ..tracing.layers import is_matrix, joined, layer_name, uncompiled
from ..tracing.shards import is_sharded
from .metrics import gradient_metrics, inner_products, output_metrics, routing_change, weighted_means
from .model_runner import ModelRunner
from .outputs import PassOutput

_BY_POSITION = ["kl", "top1_agreement", "output_error", "routing_change"]
_BY_TARGET = ["loss_change", "grad_cosine", "grad_bias", "grad_error"]


class RecipeMeasurement(NamedTuple):
    """The three tables of a comparison."""

    summary: pd.DataFrame  # by recipe
    layers: pd.DataFrame  # by recipe and layer
    tensors: pd.DataFrame  # by recipe, layer, product and tensor


class _Baseline:
    """The outputs and gradients of one batch in full precision.

    A run's gradients are compared with them one parameter at a time, so that only one set is held.
    """

    def __init__(self, runner: ModelRunner, batch: Any) -> None:
        self._runner, self._batch = runner, batch
        self._gradients: dict[str, torch.Tensor] = {}
        keep = self._gradients.__setitem__ if runner.gradients else None
        self.output = runner.step(batch, on_gradient=keep)

    def against(self, run: Any) -> tuple[PassOutput, dict[str, np.ndarray]]:
        """Returns the batch's outputs under a run, and the `inner_products` of each parameter's gradient.

        A stack has a row of those for each expert.
        """
        sums: dict[str, torch.Tensor] = {}

        def add(name: str, got: torch.Tensor) -> None:
            exact = self._gradients[name] if name in self._gradients else torch.zeros_like(got)
            sums[name] = self._products(name, exact, got)

        output = self._runner.step(self._batch, run, add if self._runner.gradients else None)
        for name in self._gradients.keys() - sums.keys():  # an expert that has lost its tokens
            add(name, torch.zeros_like(self._gradients[name]))
        if not sums:
            return output, {}
        device = next(iter(sums.values())).device
        together = torch.cat([rows.to(device) for rows in sums.values()]).cpu().numpy()  # in one transfer
        ends = np.cumsum([len(rows) for rows in sums.values()])
        on_host = np.split(together, ends[:-1])
        ranks = self._runner.gathered(dict(zip(sums, on_host, strict=True)))
        return output, {name: np.sum([rank[name] for rank in ranks], 0) for name in sums}

    def _products(self, name: str, exact: Any, got: Any) -> torch.Tensor:
        rows = self._runner.layers.stacks.get(layer_name(uncompiled(name)), 1)
        if not is_sharded(exact):
            ranks = 1 if self._runner.group is None else self._runner.group.size()  # each has all of it
            return inner_products(exact, got, rows) / ranks
        return self._products(name, exact.full_tensor(), got.full_tensor())


def _by_layer(runner: ModelRunner, sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the parameters' sums, added up for each module, bare weight and expert with a gradient.

    A tied parameter counts in each module that has it.
    """
    first_names = {parameter: name for name, parameter in runner.model.named_parameters()}
    layers: dict[str, np.ndarray] = {}
    for name, parameter in runner.model.named_parameters(remove_duplicate=False):
        if (rows := sums.get(first_names[parameter])) is None:
            continue
        module, layer = uncompiled(name).rpartition(".")[0], layer_name(uncompiled(name))
        for holder in dict.fromkeys([module, layer] if is_matrix(parameter) else [module]):
            layers[holder] = layers.get(holder, 0) + rows.sum(0)
        if len(rows) > 1:
            layers |= {joined(layer, str(number)): row for number, row in enumerate(rows) if row[0] != 0}
    return layers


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
        baseline = _Baseline(runner, batch)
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
            for layer, products in _by_layer(runner, sums).items():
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
