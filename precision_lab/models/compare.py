"""How far each recipe moves a model's loss, outputs and gradients."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from glob import escape
from typing import Any

import pandas as pd
import torch
from torch import nn

from ..common.display import Displayed, percent
from ..common.progress import Progress
from ..recipes import Recipe, recipe
from . import records
from .coverage import share_text
from .emulate import Emulation, emulate
from .layers import layer_name, uncompiled
from .plan import PlanLike
from .subject import LossFunction, Subject, as_batches, kl_divergence

YARDSTICK = "bf16"


def _inner_products(exact: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """⟨g, g⟩, ⟨g, e⟩ and ⟨e, e⟩ for the error e, from which a cosine near 1 keeps its digits."""
    exact, got = exact.to_dense().flatten(), got.to_dense().flatten()
    total = exact.new_zeros(3, dtype=torch.float64)
    for g, other in zip(exact.split(1 << 16), got.split(1 << 16), strict=True):
        g, e = g.double(), (other - g).double()
        total += torch.stack([g @ g, g @ e, e @ e])
    return total


def _by_expert(exact: torch.Tensor, got: torch.Tensor | None, is_stack: bool) -> torch.Tensor:
    """A row of inner products for each expert, or one row for any other parameter."""
    got = torch.zeros_like(exact) if got is None else got
    pairs = zip(exact, got, strict=True) if is_stack else [(exact, got)]
    return torch.stack([_inner_products(*pair) for pair in pairs])


def _gradient_metrics(products: torch.Tensor) -> dict[str, float]:
    gg, ge, ee = products
    metrics = {
        "grad_cosine": (gg + ge) / (gg * (gg + 2 * ge + ee)).sqrt(),
        "grad_bias": ge / gg,
        "grad_error": (ee / gg).sqrt(),
    }
    return {name: float(value) for name, value in metrics.items()}


def _with_error_bars(rows: list[dict[str, Any]], keys: list[str]) -> pd.DataFrame:
    groups = pd.DataFrame(rows).groupby(keys, sort=False)
    means = groups.mean().mask(groups.count().lt(groups.size(), axis=0))  # a NaN in any batch shows
    return means.join(groups.sem().add_suffix("_sem"))


@dataclass(repr=False, eq=False)
class Comparison(Displayed):
    """Means over the batches; each `_sem` column is a standard error. `lab.explore` draws the heatmap."""

    summary: pd.DataFrame  # by recipe
    layers: pd.DataFrame  # by recipe and layer: the gradient of that layer's parameters
    tensors: pd.DataFrame  # by recipe, layer, product and tensor: each cast's own statistics
    runs: dict[str, Emulation]
    _subject: Subject
    _batch: Any

    def capture(self, layer: str) -> dict[str, torch.Tensor]:
        """The layer's x, weight and dy in full precision, from running the first batch again."""
        exact = recipe("fp32", convolutions=True)
        run = emulate(self._subject.model, exact, capture=escape(layer) if layer else "*", capture_mb=1024)
        self._subject.step(self._batch, run)
        return {tensor: x for (name, tensor), x in run.captured.items() if name == layer}

    def _footnotes(self) -> Iterator[str]:
        names_by_omissions: dict[str, list[str]] = {}
        for name, run in self.runs.items():
            names_by_omissions.setdefault("; ".join(run.work.omissions()), []).append(name)
        for omissions, names in names_by_omissions.items():
            if omissions:
                whose = f" under {' and '.join(map(repr, names))}" if len(names_by_omissions) > 1 else ""
                yield f"Left out{whose}, as a share of the matrix FLOPs: {omissions}."

    def _title(self) -> str:
        return "Each recipe against full precision (± standard error over the batches)"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        def shown(row: Any, name: str, form: Callable[[float], str] = "{:.2g}".format) -> str:
            return form(row[name]) + (
                f" ± {form(row[name + '_sem'])}" if math.isfinite(row[name + "_sem"]) else ""
            )

        yield (
            "recipe",
            "coverage",
            "loss change",
            "KL",
            f"× {YARDSTICK}",
            "gradient cosine",
            "gradient bias",
            "most affected layer",
        )
        for name, row in self.summary.iterrows():
            worst = self.layers.loc[name].grad_cosine.fillna(1).idxmin()
            numbers = shown(row, "loss_change"), shown(row, "kl"), f"{row.kl_vs_bf16:,.0f}"
            yield (
                str(name),
                share_text(row.coverage),
                *numbers,
                shown(row, "grad_cosine", "{:.4f}".format),
                shown(row, "grad_bias", percent),
                worst,
            )


def _named(recipes: Any) -> dict[str, PlanLike]:
    if isinstance(recipes, Mapping):
        return dict(recipes)
    named: dict[str, PlanLike] = {}
    for plan in [recipes] if isinstance(recipes, str | Recipe) else recipes:
        name = plan if isinstance(plan, str) else getattr(plan, "name", "plan")
        taken = name in named or (name == YARDSTICK and plan != YARDSTICK)
        named[f"{name} {len(named) + 1}" if taken else name] = plan
    return named


def _runs(model: nn.Module, plans: dict[str, PlanLike], backend: str) -> dict[str, Emulation]:
    """The yardstick first. It covers convolutions if any of the plans does."""
    runs = {
        name: emulate(model, plan, backend)
        for name, plan in plans.items()
        if plan != YARDSTICK or name != plan
    }
    convolutions = any(each.convolutions for run in runs.values() for each in run.plan.recipes.values())
    runs = {YARDSTICK: emulate(model, recipe(YARDSTICK, convolutions=convolutions), backend), **runs}
    for run in runs.values():
        run.starts_unscaled = False
    return runs


def compare(
    model: nn.Module,
    batches: Iterable[Any],
    recipes: Iterable[PlanLike] | Mapping[str, PlanLike],
    loss_fn: LossFunction | None = None,
    backend: str = "auto",
    progress: Callable[[int, int], object] | None = None,
) -> Comparison:
    """Each recipe's loss, outputs and gradients against the model's own in float32, with bf16 as a yardstick.

    A batch is a mapping of keyword arguments, a tuple of arguments, or a tensor. The loss is the output's
    `loss`, or else `loss_fn(output, batch)`, in which case only a tuple's first item goes to the model.
    A model in a narrower dtype is copied to float32. Delayed scales start from the first batch's amaxes.
    `progress(done, total)` is called after each pass, in place of the default bar.
    """
    batches, subject = as_batches(batches), Subject.of(model, loss_fn)
    modules = {name for name, _ in model.named_modules()}
    if isinstance(recipes, Mapping) and any("*" in name or name in modules for name in recipes):
        raise ValueError("This mapping looks like one plan, not like named recipes. Pass [plan].")
    runs = _runs(subject.model, _named(recipes), backend)
    stacks = runs[YARDSTICK].layers.stacks
    overall, by_layer, casts, progress = [], [], [], progress or Progress("compare")
    for batch in batches:
        loss, logits, gradients = subject.step(batch, None)
        for name, run in runs.items():
            first_step = run.steps
            new_loss, new_logits, new_gradients = subject.step(batch, run)
            casts.append(records.table(run.entries.rows(first_step=first_step)).assign(recipe=name))
            products = {
                key: _by_expert(g, new_gradients.pop(key, None), layer_name(uncompiled(key)) in stacks)
                for key, g in gradients.items()
            }
            layers = subject.by_layer(products)
            by_layer += [{"recipe": name, "layer": k, **_gradient_metrics(v)} for k, v in layers.items()]
            change = {
                "loss_change": new_loss - loss,
                "kl": kl_divergence(logits, new_logits, subject.unpadded(logits, batch)),
            }
            overall.append(
                {"recipe": name, **change, **_gradient_metrics(torch.cat([*products.values()]).sum(0))}
            )
            progress(len(overall), len(batches) * len(runs))

    summary = _with_error_bars(overall, ["recipe"])
    for metric in "kl", "grad_error":
        summary[f"{metric}_vs_bf16"] = summary[metric] / summary[metric][YARDSTICK]
    summary["coverage"] = [run.coverage for run in runs.values()]
    tensors = pd.concat(casts).drop(columns=["step", "backend"])
    tensors = tensors.groupby(["recipe", "layer", "product", "tensor"], sort=False).mean()
    return Comparison(
        summary, _with_error_bars(by_layer, ["recipe", "layer"]), tensors, runs, subject, batches[0]
    )
