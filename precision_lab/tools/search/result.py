"""Plans measured as a whole on held-out batches."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from glob import escape
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from precision_lab.core.common.display import Displayed, percent
from precision_lab.core.hardware import GPU
from precision_lab.core.recipes import RECIPES, Recipe, name_if_preset
from precision_lab.models.emulation.plan import Plan, PlanLike
from precision_lab.models.scoring.measuring import settled_run
from precision_lab.models.scoring.metrics import HARMFUL, output_metrics
from precision_lab.models.scoring.model_runner import ModelRunner
from precision_lab.models.scoring.outputs import PassOutput
from precision_lab.models.tracing.coverage import Coverage
from precision_lab.models.tracing.layers import Layers, is_attention, joined
from .assignment import RecipeByLayer
from .costs import ASSUMED_BITS

# The families of plans in `Search.points`.
CHOSEN = "chosen"
SEARCHED = "searched"
ENDS = "first and last"
UNIFORM = "uniform"
RANDOM = "random"
EDITED = "edited"


@dataclass(repr=False, eq=False)
class Search(Displayed):
    """The result of `search`.

    Its `plan` is for `emulate` and `export`. `lab.explore` draws the frontier and edits its plans.
    """

    scores: pd.DataFrame  # by layer and recipe: the estimates that the choice was made from
    recipes: dict[str, Recipe]
    units: list[list[str]]  # the layers that must agree
    allowed: pd.DataFrame  # by layer and recipe
    narrowest: list[str]
    notes: list[str]
    _runner: ModelRunner
    _held_out: list[Any]
    cost: str = "time"  # the column of `points` that is traded against quality, or else "cache_memory"
    fixed: dict[str, Recipe | None] = field(default_factory=dict)  # the layers that are not searched
    pinned: dict[str, str] = field(default_factory=dict)  # the recipe's name for each pinned layer
    verified: dict[str, float] = field(default_factory=dict)  # the chosen plan's row of `compare`
    choices: list[RecipeByLayer] = field(default_factory=list)  # for each row of `points`
    _rows_measured: list[dict[str, Any]] = field(default_factory=list)
    _measured: dict[tuple[Any, ...], tuple[float, float]] = field(default_factory=dict)
    _work: Coverage = field(default_factory=Coverage)  # of the chosen plan, on the held-out batches
    _baselines: list[PassOutput] = field(default_factory=list)

    @property
    def points(self) -> pd.DataFrame:
        """Each measured plan, the chosen one first. Times and memories are estimates."""
        return pd.DataFrame(self._rows_measured)

    @property
    def plan(self) -> dict[str, str | Recipe]:
        return self.plan_of(self.choices[0])

    @property
    def coverage(self) -> float:
        """The share of the matrix FLOPs that the plan covers. Budgets and estimates are of that share."""
        return self._work.share

    @property
    def metric(self) -> str:
        """The column of `points` that plans are judged by: "kl", or "loss_gap" for a model with no logits."""
        return "loss_gap" if self._baselines and not self._baselines[0].is_logits else "kl"

    def plan_of(self, choice: RecipeByLayer) -> dict[str, str | Recipe]:
        """Returns a choice of recipes as a plan that `emulate` takes."""
        fused, linear = self.scores.fused.to_dict(), self._for_linear_layers
        chosen = {
            member: self.recipes[name] if is_attention(layer) else linear[name]
            for layer, name in choice.items()
            for member in fused[layer, name] or [layer]
        }
        return {
            escape(layer): name_if_preset(recipe) for layer, recipe in (self.fixed | chosen).items() if recipe
        }

    @cached_property
    def _for_linear_layers(self) -> dict[str, Recipe]:
        return {name: for_linear_layer(recipe) for name, recipe in self.recipes.items()}

    def estimate(self, choice: RecipeByLayer) -> dict[str, float]:
        """Returns a choice's share in the narrowest recipe, its cost and, with time, its weights' memory."""
        rows = self.scores.loc[list(choice.items())]
        estimate = {
            "share": float(np.average(rows.is_narrowest, weights=rows["size"])),
            self.cost: float(np.average(rows.cost, weights=rows["size"])),
        }
        if self.cost == "time":
            bits = [self.recipes[name].fprop.schemes[1].bits_per_value for name in choice.values()]
            memory = np.nan_to_num(bits, nan=ASSUMED_BITS) @ rows.weight_values / 16
            estimate["weight_memory"] = float(memory / rows.weight_values.sum()) if memory else 1.0
        return estimate

    def describe(self, choice: RecipeByLayer) -> tuple[str, str]:
        """Returns phrases for a choice's share in the narrowest recipe, and for its cost against bf16."""
        estimate, narrowest = self.estimate(choice), " or ".join(self.narrowest)
        if self.cost == "time":
            whole = "covered FLOPs"
            time, memory = estimate["time"], estimate["weight_memory"]
            cost = f"{time:.2f}× the matmul time and {memory:.2f}× the weights' memory"
        else:
            whole, cost = "cache", f"{estimate['cache_memory']:.2f}× the cache's memory"
        return f"{percent(estimate['share'])} of the {whole} in {narrowest}", cost

    def measure(self, plan: PlanLike) -> dict[str, Any]:
        """Returns the row that it adds to `points`, from running a plan on the held-out batches.

        The plan must be made of the candidates.
        """
        resolved = plan_of_whole_stacks(plan, self._runner.model)
        for layer, recipe in self.fixed.items():
            if effective_recipe(resolved, layer, bool(recipe and recipe.convolutions)) != recipe:
                raise ValueError(f"{layer} was not searched, so a plan cannot change it. Use lab.compare.")
        choice = {
            layer: self._candidate_name(resolved[layer] or RECIPES["fp32"], layer)
            for layer in self.choices[0]
        }
        return self.add(EDITED, choice)

    def _candidate_name(self, recipe: Recipe, layer: str) -> str:
        for name, known in self.recipes.items():
            if recipe == known or (
                not is_attention(layer) and for_linear_layer(recipe) == self._for_linear_layers[name]
            ):
                return name
        raise ValueError(f"{layer} would be {recipe.name}, which is no candidate. Use lab.compare.")

    def add(self, family: str, choice: RecipeByLayer) -> dict[str, Any]:
        """Returns the row that it adds to `points`, from measuring this choice."""
        kl, loss_gap = self.quality(choice)
        self.choices.append({layer: choice[layer] for layer in self.allowed.index})
        self._rows_measured.append(
            {"family": family, **self.estimate(choice), "kl": kl, "loss_gap": loss_gap}
        )
        return self._rows_measured[-1]

    def quality(self, choice: RecipeByLayer) -> tuple[float, float]:
        """Returns a choice's mean KL on the held-out batches, and its mean absolute change of the loss."""
        key, runner = tuple(sorted(choice.items())), self._runner
        if key not in self._measured:
            runner.require_unchanged()
            self._baselines = self._baselines or list(map(runner.step, self._held_out))
            run = settled_run(runner, self.plan_of(choice))
            if run.plan.has_delayed_scaling:  # scales update only while training
                runner.step(self._held_out[0], run, training=True)
            own_rows = []
            for batch, exact in zip(self._held_out, self._baselines, strict=True):
                change = output_metrics(exact, runner.step(batch, run))
                own_rows.append((change["kl"], abs(change["loss_change"]), exact.positions))
            rows = np.array([row for rank in runner.gathered(own_rows) for row in rank])
            rows = rows[rows[:, 2] != 0]  # a batch that is all padding has no positions
            self._measured[key] = tuple(np.average(rows[:, :2], axis=0, weights=rows[:, 2]).tolist())
        return self._measured[key]

    def _title(self) -> str:
        return f"A plan for {len(self.choices[0])} layers, measured on held-out batches"

    def _rows(self) -> Iterator[tuple[str, str]]:
        points, counts = self.points, pd.Series(self.choices[0]).value_counts()
        chosen, metric = points.iloc[0], self.metric
        yield "layers", ", ".join(f"{count} in {name}" for name, count in counts.items())
        yield from self._work.rows()
        share, cost = self.describe(self.choices[0])
        yield "share", share
        rivals = points[points.family == ENDS][metric]
        gap = f"{chosen[metric]:.3g}"
        if len(rivals):
            gap += f" (the first and last layers kept wide, at this cost: {rivals.iloc[0]:.3g})"
        yield metric.replace("kl", "KL").replace("_", " "), gap
        yield "loss change", f"{self.verified['loss_change']:+.3g}"
        yield "gradient cosine", f"{self.verified['grad_cosine']:.3f}"
        yield "estimates, against bf16", cost
        yield from (("note", note) for note in self.notes)


def for_linear_layer(recipe: Recipe) -> Recipe:
    """Returns the recipe without its settings for attention, which is a preset if that is all they added."""
    if not recipe.covers_attention:
        return recipe
    plain = replace(recipe, attention=None, kv_cache=None)
    return next((preset for preset in RECIPES.values() if replace(plain, name=preset.name) == preset), plain)


def effective_recipe(plan: Plan, layer: str, is_convolution: bool) -> Recipe | None:
    """Returns what the plan does to a linear layer, or None if it rounds nothing there."""
    chosen = plan.recipe_for(layer, is_convolution)
    chosen = chosen and for_linear_layer(chosen)
    return None if chosen == RECIPES["fp32"] else chosen


def caveats(result: Search, gpu: GPU | None) -> Iterator[str]:
    """Yields a note if even the widest candidate does harm, or if GPU kernels would refuse some shapes."""
    widest = next(iter(result.recipes))
    harm = result.scores.forward.xs(widest, level="recipe")
    if result.metric == "kl" and harm.max() > HARMFUL["kl"]:
        size = f"by a KL of about {harm.max():.2g}"
        yield f"{widest} itself harms {harm.idxmax()}, {size}. Add 'fp32' to the candidates."
    shapes, narrow = result.scores[["outputs", "inputs"]], result.narrowest[0]
    # Without a GPU the misfits are searched like any layer, and with one they are kept wide.
    tried = {layer: narrow if gpu else name for layer, name in result.choices[0].items()}
    misfits = [
        layer
        for layer, name in tried.items()
        if (shapes.loc[layer, name] % result.recipes[name].side_multiple).any()
    ]
    if misfits:
        which = f"the shapes of {len(misfits)} layers, such as" if len(misfits) > 1 else "the shape of"
        which += f" {misfits[0]}"
        way_out = f"so on {gpu} the plan keeps that wide" if gpu else "so an export may too. Pass hardware="
        yield f"GPU kernels refuse {which}, {way_out}."


def plan_of_whole_stacks(plan: PlanLike, model: nn.Module) -> Plan:
    """Returns the plan for this model, and refuses one that gives a stack's experts different recipes."""
    layers = Layers(model)
    resolved = Plan(plan, layers)
    for stack, count in layers.stacks.items():
        for expert in (joined(stack, str(number)) for number in range(count)):
            if resolved[expert] != resolved[stack]:
                raise ValueError(
                    f"A search plans all the experts of {stack!r} together, so it cannot single out "
                    f"{expert!r}. Name the whole stack, or try the plan with lab.compare."
                )
    return resolved
