"""The result of `compare`, and the experiments that find the cause of a gap."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from glob import escape
from typing import Any

import numpy as np
import pandas as pd
import torch

from precision_lab.core import recipes
from precision_lab.core.common.display import Displayed, percent
from precision_lab.core.common.errors import require_choice
from precision_lab.core.common.progress import Progress, counting
from precision_lab.core.recipes import Recipe
from precision_lab.models.emulation.emulate import Emulation
from precision_lab.models.emulation.plan import Plan, require_matches
from precision_lab.models.scoring.capture import Reach, Use
from precision_lab.models.scoring.measuring import RecipeMeasurement, measure, settled_run
from precision_lab.models.scoring.metrics import HARMFUL
from precision_lab.models.scoring.model_runner import ModelRunner
from precision_lab.models.scoring.replays import TENSORS
from precision_lab.models.scoring.scores import score
from precision_lab.models.tracing.coverage import share_text
from precision_lab.models.tracing.layers import is_attention, joined

YARDSTICK = "bf16"
SHARES = ["share", "x", "weight", "gradient_share", "gradient_x", "gradient_weight", "gradient_dy"]
GAPS = {
    "kl": "KL",
    "output_error": "outputs' error",
    "loss_change": "change of the loss",
    "grad_error": "gradients' error",
}
NOTICEABLE = 0.1  # a layer is called a cause if keeping it wide removes this much of the gap


def _recipe_of(plan: Plan, use: Use) -> Recipe | None:
    if use.is_attention:
        return plan.recipe_for_attention(use.site)
    return plan.recipe_for(use.site, use.is_convolution)


def _as_shares(parts: pd.DataFrame) -> pd.DataFrame:
    """Returns the parts as shares of their recipe's total.

    Layers that overflow take all of it, and where nothing is lost every share is 0.
    """
    overflows = np.isinf(parts)
    recipe_overflows = overflows.any(axis=1).groupby("recipe").transform("any")
    parts = parts.mask(recipe_overflows, overflows.astype(float), axis=0)
    totals = parts.sum(axis=1).groupby("recipe").transform("sum")
    return parts.div(totals.where(totals > 0, 1), axis=0)


def _wider(chosen: Recipe, site: str) -> Recipe:
    """Returns the preset that rounds nothing which this recipe does not.

    That is the recipe's own dtype, or fp32 if the site has no narrower cast to remove.
    """
    is_narrow = chosen.has_narrow_attention if is_attention(site) else chosen.is_narrow
    preset = chosen.param_dtype.name if is_narrow and chosen.param_dtype == chosen.output_dtype else "fp32"
    attention = preset if chosen.attention else "fp32" if chosen.kv_cache else None
    return recipes.recipe(preset, convolutions=chosen.convolutions, attention=attention)


def _widened(run: Emulation, layers: Iterable[str]) -> dict[str, Recipe]:
    """Returns a wide recipe for each of these layers and of those inside them, where the plan has one."""
    layers = list(layers)
    require_matches([escape(layer) for layer in layers], run.layers)
    wide = {}
    for layer in layers:
        experts = [joined(layer, str(i)) for i in range(run.layers.stacks.get(layer, 0))]
        inside = [site for site, _ in run.work.covered if site.startswith(f"{layer}.")]
        for name in [layer, *run.work.fused_with.get(layer, ()), *experts, *inside]:
            if chosen := run.plan[name]:
                wide[name] = _wider(chosen, name)
    return wide


class Comparison(Displayed):
    """The result of `compare`. `lab.explore` draws its causes.

    Its tables hold means over the batches, and each `_sem` column is a standard error.
    """

    def __init__(
        self,
        measured: RecipeMeasurement,
        runs: dict[str, Emulation],
        runner: ModelRunner,
        batches: list[Any],
    ) -> None:
        self.summary, self.layers, self.tensors = measured
        self.runs, self._runner, self._batches = runs, runner, batches
        for metric in "kl", "grad_error":
            self.summary[f"{metric}_vs_bf16"] = self.summary[metric] / self.summary[metric][YARDSTICK]
        self._kept_wide: dict[tuple[str, frozenset[str]], pd.Series] = {}

    @property
    def has_gradients(self) -> bool:
        return self._runner.gradients

    @property
    def metric(self) -> str:
        """The column of `summary` that is the outputs' gap: the KL, if the model gives logits."""
        return next(
            (name for name in ("kl", "output_error") if self.summary[name].notna().any()), "loss_change"
        )

    @property
    def harm_of_bf16(self) -> str:
        """A sentence on how far bf16 itself moves the outputs, or "" if that is as little as usual."""
        gap = self.summary.loc[YARDSTICK, self.metric]
        if self.metric not in HARMFUL or gap < HARMFUL[self.metric]:
            return ""
        size = percent(gap) if self.metric == "output_error" else f"{gap:.3g}"
        return f"bf16 itself harms this model, so it is no yardstick: its {GAPS[self.metric]} is {size}. "

    @cached_property
    def causes(self) -> pd.DataFrame:
        """Each layer's estimated share of each recipe's gap, largest first. It is computed when first read.

        `share` is of the outputs' gap, and is the sum of `x` and `weight`. `gradient_share` is of the
        gradients' squared error, and is the sum of the three columns after it.
        """
        self._runner.require_unchanged()
        advance = counting(len(self._batches), Progress("causes"))
        reach = Reach.of(chosen for run in self.runs.values() for chosen in run.plan.recipes.values())
        candidates = {name: partial(_recipe_of, run.plan) for name, run in self.runs.items()}
        scores = score(self._runner, self._batches, candidates, reach, advance, detailed=True)
        outputs = _as_shares(pd.DataFrame({tensor: scores[f"forward {tensor}"] for tensor in TENSORS[:2]}))
        gradient_parts = {
            f"gradient_{tensor}": scores[f"gradient {tensor}"] + scores[f"gradient_by_forward {tensor}"]
            for tensor in TENSORS
        }
        gradients = _as_shares(pd.DataFrame(gradient_parts))
        gradients = gradients.assign(gradient_share=gradients.sum(axis=1))
        if not self._runner.gradients:
            gradients *= np.nan
        table = outputs.assign(share=outputs.sum(axis=1)).join(gradients).reset_index()
        table = table.assign(order=table.recipe.map(list(self.runs).index))
        table = table.sort_values(["order", "share"], ascending=[True, False])
        return table[["recipe", "layer", *SHARES]].reset_index(drop=True)

    def top_cause(self, recipe: str, gradients: bool = False) -> str | None:
        """Returns the layer with the largest share, or None if no layer has a share."""
        require_choice("recipe", recipe, self.runs)
        causes = self.causes[self.causes.recipe == recipe].set_index("layer")
        shares = causes["gradient_share" if gradients else "share"]
        return str(shares.idxmax()) if shares.max() > 0 else None

    def plan_keeping_wide(self, recipe: str, layers: Iterable[str] | str) -> dict[str, Recipe]:
        """Returns the recipe as a plan, in which these layers lose their casts and gain no rounding."""
        require_choice("recipe", recipe, self.runs)
        run = self.runs[recipe]
        plan = run.plan
        for name, wide in _widened(run, [layers] if isinstance(layers, str) else layers).items():
            if plan[name] != wide:
                aliases = list(map(escape, run.layers.aliases(name)))
                others = {glob: chosen for glob, chosen in plan.recipes.items() if glob not in aliases}
                plan = Plan(others | {escape(name): wide}, run.layers)
        return dict(plan.recipes)

    def keep_wide(self, recipe: str, layers: Iterable[str] | str) -> pd.Series:
        """Returns the row that `summary` would have for `plan_keeping_wide`, from real passes."""
        layers = [layers] if isinstance(layers, str) else list(layers)
        if not self.has_measured(recipe, layers):
            self._runner.require_unchanged()
            plan = self.plan_keeping_wide(recipe, layers)
            run = settled_run(self._runner, plan, self.runs[recipe].backend)
            advance = counting(len(self._batches), Progress("keep wide"))
            summary = measure(self._runner, self._batches, {recipe: run}, advance).summary
            self._kept_wide[recipe, frozenset(layers)] = summary.iloc[0]
        return self._kept_wide[recipe, frozenset(layers)]

    def has_measured(self, recipe: str, layers: Iterable[str]) -> bool:
        """Returns whether `keep_wide` already has its result for these layers."""
        return (recipe, frozenset(layers)) in self._kept_wide

    def headline(self, recipe: str, layers: Iterable[str] | None = None, gradients: bool = False) -> str:
        """Returns a sentence on the top cause, or on these layers.

        Its figures come from keeping them wide.
        """
        top = self.top_cause(recipe, gradients)
        metric = "grad_error" if gradients else self.metric
        show = percent if metric.endswith("error") else "{:.3g}".format
        before = abs(self.summary.loc[recipe, metric])
        if top is None and layers is None:
            results = "gradients" if gradients else "outputs"
            if not before > 0 or not self.tensors.loc[recipe].rel_error.any():
                return f"No layer changes the {results} under {recipe}."
            return (
                f"The {GAPS[metric]} under {recipe} is {show(before)}, and no layer causes any of it alone."
            )

        layers = [str(top)] if layers is None else list(layers)
        after = abs(self.keep_wide(recipe, layers)[metric])
        if len(layers) == 1:
            named = layers[0] or "The model's own weight"
            them, overflow, cause = "it", "overflows", "causes"
        else:
            named = f"These {len(layers)} layers"
            them, overflow, cause = "them", "overflow", "cause"
        wide = " or ".join(
            sorted({each.name for each in _widened(self.runs[recipe], layers).values()} or ["fp32"])
        )
        experiment = f"keeping {them} in {wide} takes the {GAPS[metric]} from {show(before)} to {show(after)}"
        if math.isfinite(after) and not math.isfinite(before):
            return f"{named} {overflow} under {recipe}; {experiment}."

        gap = f"{recipe}'s gap in the gradients" if gradients else f"{recipe}'s gap"
        # Independent errors add up in the KL, and in the squares of the other metrics.
        power = 1 if metric == "kl" else 2
        removed = 1 - (after / before) ** power if before else 0.0
        if removed >= NOTICEABLE:
            return f"{named} {cause} about {removed:.0%} of {gap}; {experiment}."
        if layers == [top]:
            return f"No single layer causes much of {gap}. The likeliest is {top}, and {experiment}."
        return f"{named} {cause} little of {gap}; {experiment}."

    def capture(self, layer: str, recipe: str | None = None) -> dict[str, torch.Tensor]:
        """Returns the layer's x, weight and dy, or attention's q, k and v, by running the first batch again.

        The rest of the model is in full precision, or under the named recipe.
        """
        self._runner.require_unchanged()
        wide = recipes.recipe("fp32", convolutions=True, attention="fp32" if is_attention(layer) else None)
        plan = wide if recipe is None else self.runs[recipe].plan.recipes
        backend = "auto" if recipe is None else self.runs[recipe].backend
        run = settled_run(
            self._runner, plan, backend, capture=escape(layer) if layer else "*", capture_mb=math.inf
        )
        self._runner.step(self._batches[0], run, (lambda *_: None) if self.has_gradients else None)
        return {tensor: x.float() for (name, tensor), x in run.captured.items() if name == layer}

    def _title(self) -> str:
        return f"{self.harm_of_bf16}Each recipe against full precision (± standard error over the batches)"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        columns: dict[str, tuple[str, Callable[[float], str]]] = {
            "coverage": ("coverage", share_text),
            "loss_change": ("loss change", "{:.2g}".format),
            "perplexity": ("perplexity", "{:.4g}".format),
            "kl": ("KL", "{:.2g}".format),
            "kl_vs_bf16": (f"× {YARDSTICK}", "{:,.0f}".format),
            "top1_agreement": ("top-1 agreement", percent),
            "output_error": ("outputs' error", percent),
            "routing_change": ("experts changed", percent),
            "grad_cosine": ("gradient cosine", "{:.4f}".format),
            "grad_bias": ("gradient bias", percent),
        }
        shown = [name for name in columns if self.summary[name].notna().any()]
        if self.metric == "kl":
            shown.remove("output_error")
        if self.harm_of_bf16 and "kl_vs_bf16" in shown:
            shown.remove("kl_vs_bf16")
        yield "recipe", *(columns[name][0] for name in shown)
        for name, row in self.summary.iterrows():
            yield str(name), *(_with_error(row, column, columns[column][1]) for column in shown)

    def _footnotes(self) -> Iterator[str]:
        if math.isfinite(perplexity := self.summary.baseline_perplexity.iloc[0]):
            yield f"The perplexity in full precision is {perplexity:.4g}."
        names_by_omissions: dict[str, list[str]] = {}
        for name, run in self.runs.items():
            if clipping := run.clipping_of_p():
                yield f"Under {name}, {clipping}"
            names_by_omissions.setdefault("; ".join(run.work.omissions()), []).append(name)
        for omissions, names in names_by_omissions.items():
            if omissions:
                whose = f" under {' and '.join(map(repr, names))}" if len(names_by_omissions) > 1 else ""
                yield f"Left out{whose}, as a share of the matrix FLOPs: {omissions}."


def _with_error(row: pd.Series, column: str, show: Callable[[float], str]) -> str:
    """Returns a cell's text, with its standard error if the column shows one."""
    has_error = column in ("loss_change", "kl", "output_error", "grad_cosine", "grad_bias")
    error = row[f"{column}_sem"] if has_error else math.nan
    return f"{show(row[column])} ± {show(error)}" if math.isfinite(error) else show(row[column])
