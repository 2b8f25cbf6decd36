"""Each layer's share of a recipe's gap, and the plan that keeps some layers wide."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from glob import escape
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.core.recipes import Recipe, recipe
from precision_lab.models.emulation.emulate import Emulation
from precision_lab.models.emulation.plan import Plan, require_matches
from precision_lab.models.scoring.capture import Reach, Use
from precision_lab.models.scoring.model_runner import ModelRunner
from precision_lab.models.scoring.replays import TENSORS
from precision_lab.models.scoring.scores import score
from precision_lab.models.tracing.layers import is_attention, joined

COLUMNS = ["share", "x", "weight", "gradient_share", "gradient_x", "gradient_weight", "gradient_dy"]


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


def find_causes(
    runner: ModelRunner, batches: list[Any], runs: Mapping[str, Emulation], advance: Callable[[], object]
) -> pd.DataFrame:
    """Returns a row for each recipe and layer, with the largest share of each recipe first."""
    reach = Reach.of(chosen for run in runs.values() for chosen in run.plan.recipes.values())
    candidates = {name: partial(_recipe_of, run.plan) for name, run in runs.items()}
    scores = score(runner, batches, candidates, reach, advance, detailed=True)
    outputs = _as_shares(pd.DataFrame({tensor: scores[f"forward {tensor}"] for tensor in TENSORS[:2]}))
    gradient_parts = {
        f"gradient_{tensor}": scores[f"gradient {tensor}"] + scores[f"gradient_by_forward {tensor}"]
        for tensor in TENSORS
    }
    gradients = _as_shares(pd.DataFrame(gradient_parts))
    gradients = gradients.assign(gradient_share=gradients.sum(axis=1))
    if not runner.gradients:
        gradients *= np.nan
    table = outputs.assign(share=outputs.sum(axis=1)).join(gradients).reset_index()
    table = table.assign(order=table.recipe.map(list(runs).index))
    table = table.sort_values(["order", "share"], ascending=[True, False])
    return table[["recipe", "layer", *COLUMNS]].reset_index(drop=True)


def _wider(chosen: Recipe, site: str) -> Recipe:
    """Returns the preset that rounds nothing which this recipe does not.

    That is the recipe's own dtype, or fp32 if the site has no narrower cast to remove.
    """
    is_narrow = chosen.has_narrow_attention if is_attention(site) else chosen.is_narrow
    preset = chosen.param_dtype.name if is_narrow and chosen.param_dtype == chosen.output_dtype else "fp32"
    attention = preset if chosen.attention else "fp32" if chosen.kv_cache else None
    return recipe(preset, convolutions=chosen.convolutions, attention=attention)


def widened(run: Emulation, layers: Iterable[str]) -> dict[str, Recipe]:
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


def plan_keeping_wide(run: Emulation, layers: Iterable[str]) -> dict[str, Recipe]:
    """Returns the run's plan with these layers, and all inside them, wide, whichever globs name them."""
    plan = run.plan
    for name, wide in widened(run, layers).items():
        if plan[name] != wide:
            aliases = list(map(escape, run.layers.aliases(name)))
            others = {glob: chosen for glob, chosen in plan.recipes.items() if glob not in aliases}
            plan = Plan(others | {escape(name): wide}, run.layers)
    return dict(plan.recipes)
