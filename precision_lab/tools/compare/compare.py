"""How far each recipe moves a model's loss, outputs and gradients."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from precision_lab.core.common.progress import Progress, counting
from precision_lab.core.recipes import is_one_recipe, recipe
from precision_lab.models.emulation.emulate import Emulation
from precision_lab.models.emulation.plan import Plan, PlanLike
from precision_lab.models.scoring.capture import Reach
from precision_lab.models.scoring.measuring import measure, settled_run
from precision_lab.models.scoring.model_runner import ModelRunner, as_batches
from precision_lab.models.scoring.outputs import LossFunction
from precision_lab.models.tracing.layers import Layers
from .result import YARDSTICK, Comparison


def _named(recipes: Any, layers: Layers) -> dict[str, PlanLike]:
    """Returns the recipes and plans that `compare` was given, each under a name of its own."""
    if isinstance(recipes, Mapping):
        if any("*" in name or name in layers.modules for name in recipes):
            raise ValueError("This mapping looks like one plan, not like named recipes. Pass [plan].")
        return dict(recipes)
    named: dict[str, PlanLike] = {}
    for plan in [recipes] if is_one_recipe(recipes) else recipes:
        if isinstance(plan, str):
            name = plan
        elif isinstance(plan, Mapping):
            name = "plan"
        else:
            name = recipe(plan).name
        taken = name in named or (name == YARDSTICK and plan != YARDSTICK)
        named[f"{name} {len(named) + 1}" if taken else name] = plan
    return named


def _with_yardstick(plans: dict[str, PlanLike], layers: Layers) -> dict[str, PlanLike]:
    """Returns the plans with the yardstick first. It covers convolutions and attention if any plan does."""
    reach = Reach.of(chosen for plan in plans.values() for chosen in Plan(plan, layers).recipes.values())
    others = {name: plan for name, plan in plans.items() if not name == plan == YARDSTICK}
    return {YARDSTICK: recipe(YARDSTICK, **reach.settings(YARDSTICK)), **others}


def compare(
    model: nn.Module,
    batches: Iterable[Any],
    recipes: Iterable[PlanLike] | Mapping[str, PlanLike],
    loss_fn: LossFunction | None = None,
    backend: str = "auto",
    progress: Callable[[int, int], object] | None = None,
    gradients: bool = True,
) -> Comparison:
    """Returns each recipe's loss, outputs and gradients, measured against the model's own in float32.

    bf16 is measured too, as a yardstick.

    A batch is a mapping of keyword arguments, a tuple of arguments, or a tensor. The loss is the output's
    `loss`, or else `loss_fn(output, batch)`, in which case only a tuple's first item goes to the model.
    With `gradients=False` only forward passes run, so the model may be frozen and need give no loss.
    `progress(done, total)` is called after each pass, in place of the default bar.
    """
    batches, layers = as_batches(batches), Layers(model)
    asked = _named(recipes, layers)
    plans = _with_yardstick(asked, layers)
    runner = ModelRunner(model, loss_fn, batches[0], gradients)
    # A card with no bf16 kernel must not refuse a yardstick that nobody asked for.
    runs: dict[str, Emulation] = {
        name: settled_run(runner, plan, backend if name in asked or backend == "emulated" else "auto")
        for name, plan in plans.items()
    }
    advance = counting(len(batches) * len(runs), progress or Progress("compare"))
    return Comparison(measure(runner, batches, runs, advance), runs, runner, batches)
