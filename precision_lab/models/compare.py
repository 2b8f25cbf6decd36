"""How far each recipe moves a model's loss, outputs and gradients."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from glob import escape
from typing import Any

import pandas as pd
import torch
from torch import nn

from ..ops.display import Displayed, percent
from ..ops.inputs import cast_inputs, map_tensors
from ..recipes import Recipe
from .emulate import Emulation, emulate
from .plan import PlanLike

YARDSTICK = "bf16"
LossFunction = Callable[[Any, Any], torch.Tensor]


@dataclass
class _Subject:
    """A model and the way to get its loss."""

    model: nn.Module
    loss_fn: LossFunction | None
    widen: bool

    def step(
        self, batch: Any, run: Emulation | None
    ) -> tuple[float, torch.Tensor | None, dict[str, torch.Tensor]]:
        """The loss, the logits and the gradients. Buffers, `.grad` and the random state stay as they were."""
        batch = cast_inputs(batch, "fp32").tree if self.widen else batch
        batch = map_tensors(batch, lambda x, _: x.clone())  # the model may write to its input
        parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if not parameters:
            raise ValueError("No parameter of the model requires a gradient.")
        buffers = [
            (m, name, b, b.clone())
            for m in self.model.modules()
            for name, b in m.named_buffers(recurse=False)
        ]
        devices = {p.device.index for p in parameters.values() if p.is_cuda}
        no_autocast = torch.autocast("cuda" if devices else "cpu", enabled=False)
        try:
            with torch.random.fork_rng(devices), torch.enable_grad(), no_autocast, run or nullcontext():
                output = self._call(batch)
                loss = self._loss(output, batch)
                gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        finally:
            for module, name, buffer, saved in buffers:
                buffer.data.copy_(saved)
                setattr(module, name, buffer)
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
        logits = logits.detach() if isinstance(logits, torch.Tensor) and logits.dim() > 1 else None
        named = {name: g for name, g in zip(parameters, gradients, strict=True) if g is not None}
        return float(loss.detach()), logits, named

    def by_layer(self, sums: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Sums by parameter, added up for each module. A tied parameter counts in each that has it."""
        first_names = {parameter: name for name, parameter in self.model.named_parameters()}
        layers: dict[str, torch.Tensor] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if first_names[parameter] in sums:
                layer = name.rpartition(".")[0]
                layers[layer] = layers.get(layer, 0) + sums[first_names[parameter]]
        return layers

    def _call(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return self.model(**batch)
        if isinstance(batch, tuple | list):
            return self.model(batch[0]) if self.loss_fn else self.model(*batch)
        return self.model(batch)

    def _loss(self, output: Any, batch: Any) -> torch.Tensor:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        loss = self.loss_fn(output, batch) if self.loss_fn else loss
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ValueError(
                "The model gave no loss. Put labels in the batches, or pass loss_fn(output, batch)."
            )
        return loss


def _kl(exact: torch.Tensor | None, got: torch.Tensor | None, batch: Any) -> float:
    """KL(baseline ‖ recipe) of the softmax over the last axis, in nats, averaged over unpadded positions."""
    if exact is None or got is None:
        return math.nan
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if mask is not None and mask.shape == exact.shape[:-1]:
        exact, got = exact[mask.bool()], got[mask.bool()]
    total, pairs = 0.0, [x.flatten(0, -2).split(32) for x in (exact, got)]
    for p, q in zip(*pairs, strict=True):
        log_p, log_q = p.double().log_softmax(-1), q.double().log_softmax(-1)
        total += float((log_p.exp() * (log_p - log_q)).where(log_p > -math.inf, 0).sum())
    return total / (exact.shape[:-1].numel() or math.nan)


def _inner_products(exact: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """⟨g, g⟩, ⟨g, e⟩ and ⟨e, e⟩ for the error e, from which a cosine near 1 keeps its digits."""
    exact, got = exact.to_dense().flatten(), got.to_dense().flatten()
    total = exact.new_zeros(3, dtype=torch.float64)
    for g, other in zip(exact.split(1 << 16), got.split(1 << 16), strict=True):
        g, e = g.double(), (other - g).double()
        total += torch.stack([g @ g, g @ e, e @ e])
    return total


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
    return groups.mean(skipna=False).join(groups.sem().add_suffix("_sem"))


@dataclass(repr=False, eq=False)
class Comparison(Displayed):
    """Means over the batches; each `_sem` column is a standard error. `lab.explore` draws the heatmap."""

    summary: pd.DataFrame  # by recipe
    layers: pd.DataFrame  # by recipe and layer: the gradient of that layer's parameters
    tensors: pd.DataFrame  # by recipe, layer, product and tensor: each cast's own statistics
    runs: dict[str, Emulation]
    _subject: _Subject
    _batch: Any

    def capture(self, layer: str) -> dict[str, torch.Tensor]:
        """The layer's x, weight and dy in full precision, from running the first batch again."""
        run = emulate(self._subject.model, "fp32", capture=escape(layer) if layer else "*", capture_mb=1024)
        self._subject.step(self._batch, run)
        return {tensor: x for (name, tensor), x in run.captured.items() if name == layer}

    def _title(self) -> str:
        return "Each recipe against full precision (± standard error over the batches)"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        def shown(row: Any, name: str, form: Callable[[float], str] = "{:.2g}".format) -> str:
            return form(row[name]) + (
                f" ± {form(row[name + '_sem'])}" if math.isfinite(row[name + "_sem"]) else ""
            )

        yield (
            "recipe",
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
    A model in a narrower dtype is copied to float32. Delayed scales are warmed up on the first batch.
    `progress(done, total)` is called after each pass.
    """
    batches = [batches] if isinstance(batches, Mapping | torch.Tensor) else list(batches)
    if not batches:
        raise ValueError("compare needs at least one batch.")
    widen = any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())
    subject = _Subject(copy.deepcopy(model).float() if widen else model, loss_fn, widen)
    modules = {name for name, _ in model.named_modules()}
    if isinstance(recipes, Mapping) and any("*" in name or name in modules for name in recipes):
        raise ValueError("This mapping looks like one plan, not like named recipes. Pass [plan].")
    plans = {YARDSTICK: YARDSTICK, **_named(recipes)}
    runs = {name: emulate(subject.model, plan, backend) for name, plan in plans.items()}
    overall, by_layer = [], []
    for number, batch in enumerate(batches):
        loss, logits, gradients = subject.step(batch, None)
        for name, run in runs.items():
            for _ in range(
                2 if number == 0 and run.plan.has_delayed_scaling else 0
            ):  # x settles, and then dy
                subject.step(batch, run)
                run.entries.clear()
            new_loss, new_logits, new_gradients = subject.step(batch, run)
            products = {
                key: _inner_products(g, new_gradients.pop(key, g * 0)) for key, g in gradients.items()
            }
            layers = subject.by_layer(products)
            by_layer += [{"recipe": name, "layer": k, **_gradient_metrics(v)} for k, v in layers.items()]
            change = {"loss_change": new_loss - loss, "kl": _kl(logits, new_logits, batch)}
            overall.append(
                {"recipe": name, **change, **_gradient_metrics(torch.stack([*products.values()]).sum(0))}
            )
            if progress:
                progress(len(overall), len(batches) * len(runs))

    summary = _with_error_bars(overall, ["recipe"])
    for metric in "kl", "grad_error":
        summary[f"{metric}_vs_bf16"] = summary[metric] / summary[metric][YARDSTICK]
    tensors = pd.concat({name: run.table() for name, run in runs.items()}, names=["recipe"]).drop(
        columns=["step", "backend"]
    )
    tensors = tensors.groupby(["recipe", "layer", "product", "tensor"], sort=False).mean()
    return Comparison(
        summary, _with_error_bars(by_layer, ["recipe", "layer"]), tensors, runs, subject, batches[0]
    )
