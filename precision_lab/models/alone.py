"""The effect of a layer that no probe shows, measured by running the model with only that layer quantised."""

import copy
from collections.abc import Callable, Collection, Mapping
from glob import escape
from typing import Any

import numpy as np

from ..common.progress import Progress, counting
from ..recipes import RECIPES, Recipe
from .capture import Use
from .measuring import measure, settled_run
from .model_runner import ModelRunner

PASSES = 128  # beyond about this many, fewer batches are used

Choose = Callable[[Use], Recipe | None]  # the recipe that a candidate gives a use
Key = tuple[str, str]  # a layer and a candidate


def _plan_for(uses: Collection[Use], choose: Choose, others: Collection[str]) -> dict[str, Recipe]:
    """Returns the plan that gives these uses their recipes, and leaves the layers inside them unquantised."""
    plan = {
        name: chosen
        for use in uses
        if (chosen := choose(use)) and (chosen.convolutions or not use.is_convolution)
        for name in use.fused or [use.site]
    }
    inside = [other for other in others for name in plan if other.startswith(f"{name}." if name else "")]
    return {
        escape(name) or "*": chosen
        for name, chosen in (dict.fromkeys(inside, RECIPES["fp32"]) | plan).items()
    }


def _gaps(runner: ModelRunner, batches: list[Any], plans: list[dict[str, Recipe]], gradients: bool) -> Any:
    """Returns a row for each plan, with its effects on the outputs and on the gradients, or else NaN."""
    runner = copy.copy(runner)
    runner.gradients &= gradients
    runs = {str(number): settled_run(runner, plan) for number, plan in enumerate(plans)}
    for run in runs.values():
        run.reached_all = True  # a batch need not use the layer
    summary = measure(runner, batches, runs, counting(len(batches) * len(runs), Progress("layers"))).summary
    if runner.has_logits:
        forward = summary.kl
    else:
        forward = (summary.output_error if summary.output_error.notna().any() else summary.loss_change) ** 2
    gaps = np.stack([forward, summary.grad_error**2], 1)
    return np.where(np.isnan(gaps), [np.inf, np.inf if runner.gradients else np.nan], gaps.clip(min=0))


def measure_alone(
    runner: ModelRunner,
    batches: list[Any],
    missed: list[dict[str, list[Use]]],
    candidates: Mapping[str, Choose],
    scored: Collection[Key],
    gradients: bool,
) -> dict[Key, np.ndarray]:
    """Returns `_gaps` for the layers that each batch `missed`, under each candidate that has scored them."""
    uses: dict[str, dict[Use, None]] = {}
    needed = set()  # each layer's first batch
    for rank in runner.gathered(missed):
        for number, layers in enumerate(rank):
            needed |= {number for layer in layers if layer not in uses}
            for layer, own in layers.items():
                uses.setdefault(layer, {}).update(dict.fromkeys(own))
    others = {layer for layer, _ in scored}
    plans = {
        (layer, name): _plan_for(uses[layer], candidates[name], others)
        for layer, name in scored
        if layer in uses
    }
    plans = {key: plan for key, plan in plans.items() if plan}
    if not plans:
        return {}
    batches = [
        batch for number, batch in enumerate(batches) if number in needed or number < PASSES // len(plans)
    ]
    # Unused outputs and adapters that start at zero get no gradient either, and one pass clears them all.
    together = [
        {glob: chosen for key, plan in plans.items() if key[1] == name for glob, chosen in plan.items()}
        for name in {name: None for _, name in plans}
    ]
    if not _gaps(runner, batches, together, False)[:, 0].any():
        return dict.fromkeys(plans, np.array([0, np.nan]))
    return dict(zip(plans, _gaps(runner, batches, list(plans.values()), gradients), strict=True))
