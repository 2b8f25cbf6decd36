"""`search`: a recipe for each layer, within a budget."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from precision_lab.core.common.display import percent
from precision_lab.core.common.errors import Unsupported, require_choice
from precision_lab.core.common.progress import Progress, counting
from precision_lab.core.hardware import GPU, get_gpu
from precision_lab.core.ops.attention.settings import Attention
from precision_lab.core.ops.casts.custom import element_bits
from precision_lab.core.recipes import RECIPES, Notice, Recipe, RecipeLike, is_one_recipe, recipe
from precision_lab.models.emulation.plan import Plan, is_head_or_router
from precision_lab.models.scoring.capture import Reach, Use
from precision_lab.models.scoring.model_runner import ModelRunner, as_batches
from precision_lab.models.scoring.outputs import LossFunction
from precision_lab.models.scoring.scores import effect, score, survey
from precision_lab.models.tracing.layers import is_attention
from precision_lab.tools.compare.compare import compare
from .assignment import FUSED, Assignment, units_of
from .costs import ASSUMED_BITS, costs, relative_time, with_costs
from .result import (
    CHOSEN,
    ENDS,
    RANDOM,
    SEARCHED,
    UNIFORM,
    Search,
    caveats,
    effective_recipe,
    for_linear_layer,
    plan_of_whole_stacks,
)

QUALITIES = "kl", "loss_gap"
BUDGETS = "share", "time", "cache_memory", *QUALITIES
FRONTIER = 0.2, 0.4, 0.6, 0.8, 0.92  # of the way from the widest plan's cost to the narrowest's
ATTEMPTS = 6  # at a limit on quality


def _budget(budget: float | Mapping[str, float]) -> tuple[str, float]:
    """Returns the kind of a budget, and its limit."""
    items = list(budget.items()) if isinstance(budget, Mapping) else [("share", budget)]
    if len(items) != 1:
        raise ValueError('A budget is a share such as 0.75, or one limit such as {"kl": 0.05}.')
    kind, limit = items[0]
    require_choice("budget", kind, BUDGETS)
    largest, allowed = (1, "from 0 to 1") if kind == "share" else (1e30, "at least 0")
    if not isinstance(limit, Real) or not 0 <= float(limit) <= largest:
        raise ValueError(f"A budget's {kind} must be {allowed}, not {limit!r}.")
    return kind, float(limit)


def _runnable(candidate: Recipe, gpu: GPU | None) -> Recipe:
    """Returns the recipe, or raises `Unsupported` if the GPU lacks its formats."""
    if relative_time(candidate) <= 1:  # float32 needs no tensor core
        replace(candidate, hardware=gpu)  # raises Unsupported
    return candidate


def _candidates(given: Any, gpu: GPU | None, notes: list[str]) -> list[Recipe]:
    """Returns the candidates that the GPU can run, and adds to `notes` what was left out or assumed.

    bf16 is added if all are narrow and alike, since there would be nothing to trade.
    """
    recipes = []
    for candidate in map(recipe, [given] if is_one_recipe(given) else given):
        try:
            recipes.append(_runnable(candidate, gpu))
        except Unsupported as reason:
            notes.append(f"{candidate.name} is left out: {reason}")
            warnings.warn(notes[-1], Notice, stacklevel=3)
    for candidate in recipes:
        if unsized := {str(cast) for _, _, cast in candidate.casts() if element_bits(cast.scheme) is None}:
            notes.append(
                f"The function {min(unsized)} is taken to cost {ASSUMED_BITS} bits a value. "
                "Give its own with lab.Custom(function, bits=...)."
            )
            warnings.warn(notes[-1], Notice, stacklevel=3)
    widths = set(map(costs, recipes))
    if len(widths) == 1 and min(max(widths)) < 1:
        recipes.insert(0, recipe("bf16"))
    elif len(widths) < 2:
        raise ValueError(" ".join(["The candidates need a recipe that is narrower than the others.", *notes]))
    if _differ_in_cache(recipes):
        return _differing_only_in_cache(recipes)
    return [_covering(candidate, Reach.of(recipes)) for candidate in recipes]


def _differ_in_cache(recipes: list[Recipe]) -> bool:
    """Returns whether the cache is what the recipes trade in attention, and not its products' width."""
    products = {each.attention if each.attention and each.attention.is_narrow else None for each in recipes}
    return len(products) == 1 and len({each.kv_cache for each in recipes}) > 1


def _cache_of(recipe: Recipe) -> Any:
    """Returns the recipe's cache, or else the dtype that its K and V would be stored in."""
    return recipe.kv_cache or recipe.output_dtype


def _differing_only_in_cache(recipes: list[Recipe]) -> list[Recipe]:
    """Returns the recipes with one setting for the linear layers, and with a cache for each."""
    linear = [replace(for_linear_layer(each), name="") for each in recipes]
    is_shared = all(each == linear[0] for each in linear)
    if not is_shared and any(each.is_narrow for each in recipes):
        raise ValueError(
            "The candidates differ both in their linear layers, which cost time, and in their KV caches, "
            "which cost memory. Search the layers first, and then the cache with that plan as pinned."
        )
    base = recipes[0] if is_shared else RECIPES["fp32"]
    return [
        replace(base, name=each.name, attention=each.attention, kv_cache=_cache_of(each)) for each in recipes
    ]


def _covering(candidate: Recipe, reach: Reach) -> Recipe:
    """Returns a wide recipe extended to the convolutions or attention that are searched, to keep those wide.

    Any other recipe is returned as it is.
    """
    if candidate.is_narrow or candidate.covers_attention:
        return candidate
    attention = Attention(candidate.fprop.left) if reach.attention else None
    return replace(candidate, convolutions=candidate.convolutions or reach.convolutions, attention=attention)


def _as_pin(glob: str, pin: Recipe, offered: list[Recipe]) -> Recipe:
    """Returns a pinned recipe, which keeps wide whatever else is searched, as the wide candidates do."""
    if not _differ_in_cache(offered):
        return _covering(pin, Reach.of(offered))
    if not is_attention(glob) and not pin.kv_cache:
        return pin
    return replace(offered[0], name=pin.name, kv_cache=_cache_of(pin))


def _by_name(recipes: Iterable[Recipe]) -> dict[str, Recipe]:
    """Returns the recipes by name, the widest first."""
    named: dict[str, Recipe] = {}
    for candidate in sorted(recipes, key=costs, reverse=True):
        if named.setdefault(candidate.name, candidate) != candidate:
            raise ValueError(f"Two recipes are named {candidate.name}. Use lab.recipe(..., name=...).")
    return named


def _allowed(
    scores: pd.DataFrame,
    recipes: dict[str, Recipe],
    offered: list[Recipe],
    pins: Plan,
    heads: Collection[str],
    gpu: GPU | None,
) -> pd.DataFrame:
    """Returns whether each layer may have each recipe."""
    for_linear_layers = [
        each for each in offered if each.is_narrow or not each.has_narrow_attention
    ] or offered

    def fits(layer: str, candidate: Recipe) -> bool:
        sides = scores.outputs[layer, candidate.name], scores.inputs[layer, candidate.name]
        in_shape = gpu is None or not any(side % candidate.side_multiple for side in sides)
        if pinned := pins[layer]:
            return in_shape and candidate == pinned
        return (
            in_shape
            and candidate in offered
            and (candidate.covers_attention or not is_attention(layer))
            and (is_attention(layer) or candidate in for_linear_layers)
            and not (candidate.wide_heads and layer in heads)
            and (candidate.convolutions or not scores.is_convolution[layer, candidate.name])
        )

    layers = scores.index.unique("layer")
    return pd.DataFrame(
        {name: [fits(layer, candidate) for layer in layers] for name, candidate in recipes.items()}, layers
    )


def _shapes(runner: ModelRunner, batches: list[Any], reach: Reach, pins: Plan) -> pd.DataFrame:
    """Returns each layer's shape, and its FLOPs and cached values in a mean batch."""
    uses = [use for batch in batches for use in survey(runner, batch, reach)]
    # Attention under a pin that does not cover it is left to torch.
    uses = [
        use
        for use in uses
        if not (use.is_attention and pins[use.site] and not pins.recipe_for_attention(use.site))
    ]
    ranks = runner.gathered(uses)
    if not uses:
        raise ValueError("The model ran no product with a weight, so there is nothing to choose.")
    by_layer = (
        pd.DataFrame([use for rank in ranks for use in rank])
        .drop(columns="site")
        .groupby("layer", sort=False)
    )
    totals = by_layer[["flops", "cached_values"]].sum() / (len(batches) * len(ranks))
    return by_layer.first().assign(**totals)


def _unsearched(
    shapes: pd.DataFrame, offered: list[Recipe], pins: Plan, heads: Collection[str], model: nn.Module
) -> dict[str, Recipe | None]:
    """Returns the layers in which the candidates have nothing to trade, each with its recipe or None."""
    if _differ_in_cache(offered):
        shared = plan_of_whole_stacks(offered[0], model)
        return {
            layer: effective_recipe(pins if pins[layer] else shared, layer, use.is_convolution)
            for layer, use in shapes[shapes.cached_values == 0].iterrows()
        }
    narrow = [each for each in offered if each.is_narrow]
    if narrow and all(each.wide_heads for each in narrow):  # a deployed model's head stays as it is
        return {layer: None for layer in shapes.index if layer in heads and not pins[layer]}
    return {}


def _for_each_recipe(shapes: pd.DataFrame, recipes: Iterable[str]) -> pd.DataFrame:
    if shapes.empty:
        raise ValueError("The model ran no layer in which the candidates differ.")
    index = pd.MultiIndex.from_product([shapes.index, list(recipes)], names=["layer", "recipe"])
    return shapes.loc[index.get_level_values("layer")].set_axis(index)


def _limited(assignment: Assignment, kind: str, limit: float) -> tuple[np.ndarray, float]:
    """Returns the values whose total a budget of share or cost bounds, and the bound, if it can be met."""
    values, bound = (-assignment.share, -limit) if kind == "share" else (assignment.cost, limit)
    if (best := assignment.total(values, assignment.best(values))) > bound + 1e-9:
        raise ValueError(
            f"A {kind} of {percent(limit)} is out of reach: the candidates, pins and shape rules allow "
            f"{percent(abs(best))}."
        )
    return values, bound


def _choose(assignment: Assignment, result: Search, kind: str, limit: float) -> np.ndarray:
    """Returns the least harmful solution that meets the budget."""
    if kind not in QUALITIES:
        return assignment.solve(assignment.harm, *_limited(assignment, kind, limit))

    def measured(columns: np.ndarray) -> float:
        kl, loss_gap = result.quality(assignment.choice(columns))
        return loss_gap if kind == "loss_gap" else kl

    kept = assignment.best(assignment.forward)
    least = measured(kept)
    if not least <= limit:
        hint = ""
        if kind == "kl" and result.metric != "kl":
            hint = " The model gives no logits, so limit its loss_gap."
        raise ValueError(f"A {kind} of {limit:.3g} is out of reach: the widest plan has {least:.3g}.{hint}")
    # The scores only estimate the whole, so the cost is bisected against measurements.
    failed = assignment.total(assignment.cost, assignment.best(assignment.cost))
    passed = assignment.total(assignment.cost, kept)
    for attempt in range(ATTEMPTS + 1):
        cost = (failed + passed) / 2 if attempt else failed
        columns = assignment.solve(assignment.harm, assignment.cost, cost)
        if measured(columns) <= limit:
            kept, passed = columns, cost
        else:
            failed = cost
    return kept


def _in_layers(layers: Collection[str], chosen: Recipe) -> Callable[[Use], Recipe | None]:
    return lambda use: chosen if use.layer in layers else None


def _add_frontier(result: Search, assignment: Assignment, advance: Callable[[], object]) -> None:
    """Measures a searched plan and two simpler rivals at each cost of `FRONTIER`."""
    dearest = assignment.total(assignment.cost, assignment.best(assignment.harm))
    cheapest = assignment.total(assignment.cost, assignment.best(assignment.cost))
    generator = np.random.default_rng(0)
    for fraction in FRONTIER:
        cost = dearest + fraction * (cheapest - dearest)
        result.add(SEARCHED, assignment.choice(assignment.solve(assignment.harm, assignment.cost, cost)))
        result.add(ENDS, assignment.choice(assignment.first_and_last(cost)))
        result.add(RANDOM, assignment.choice(assignment.at_random(cost, generator)))
        advance()


def search(
    model: nn.Module,
    batches: Iterable[Any],
    candidates: Iterable[RecipeLike] = ("bf16", "nvfp4"),
    budget: float | Mapping[str, float] = 0.75,
    *,
    pinned: Mapping[str, RecipeLike] | None = None,
    groups: Iterable[Iterable[str]] = FUSED,
    hardware: GPU | str | None = None,
    held_out: Iterable[Any] | None = None,
    loss_fn: LossFunction | None = None,
    gradient_weight: float = 0.2,
    progress: Callable[[int, int], object] | None = None,
) -> Search:
    """Returns a plan, with the candidate for each layer that keeps the model closest to float32 in a budget.

    `budget` is the share of the covered FLOPs to run in the narrowest candidate, or one of {"share": ...},
    {"time": ...} (estimated matmul time against bf16), {"kl": ...} and {"loss_gap": ...}. Candidates that
    differ in their KV caches have {"cache_memory": ...} in place of time. Batches and `loss_fn` are as for
    `compare`. Without `held_out`, the last quarter of the batches verifies the plan.

    `pinned` is a plan for layers that are not searched. The layers of each of `groups` get one recipe.
    `hardware` leaves out the formats that this GPU lacks, and the layers whose shapes its kernels refuse.
    `gradient_weight` is the gradients' share of a layer's score; the rest is its effect on the outputs.
    """
    kind, limit = _budget(budget)
    gpu = None if hardware is None else get_gpu(hardware)
    if not 0 <= gradient_weight <= 1:
        raise ValueError(f"gradient_weight must be from 0 to 1, not {gradient_weight!r}.")
    batches = as_batches(batches)
    runner = ModelRunner(model, loss_fn, batches[0])
    if held_out is None:
        if len(batches) < 2:
            raise ValueError(
                "search needs two batches or more, or held_out, to verify its plan on other data."
            )
        split = len(batches) - max(len(batches) // 4, 1)
        batches, held_out = batches[:split], batches[split:]
    notes: list[str] = []
    offered = _candidates(candidates, gpu, notes)
    reach, of_cache = Reach.of(offered), _differ_in_cache(offered)
    if kind == ("time" if of_cache else "cache_memory"):
        differ = "only in their KV caches" if of_cache else "in their products"
        raise ValueError(f"The candidates differ {differ}, so their {kind} cannot be a budget.")
    pinned = {glob: _as_pin(glob, recipe(pin), offered) for glob, pin in (pinned or {}).items()}
    pins = plan_of_whole_stacks(pinned, runner.model)
    heads = [layer for layer in runner.layers if is_head_or_router(layer, runner.layers)]
    shapes = _shapes(runner, batches, reach, pins)
    unsearched = _unsearched(shapes, offered, pins, heads, runner.model)
    fixed = {name: chosen for layer, chosen in unsearched.items() for name in shapes.fused[layer] or [layer]}
    shapes = shapes.drop(list(unsearched))
    used_pins = [_runnable(pin, gpu) for layer in shapes.index if (pin := pins[layer])]
    recipes = _by_name([*offered, *used_pins])
    narrowest = [candidate.name for candidate in offered if costs(candidate) == min(map(costs, offered))]
    advance = counting(len(batches) + len(FRONTIER) + 3, progress or Progress("search"))

    scores = with_costs(_for_each_recipe(shapes, recipes), recipes, narrowest, of_cache)
    units = units_of(scores.index.unique("layer"), groups)
    allowed = _allowed(scores, recipes, offered, pins, heads, gpu)
    assignment_from = partial(
        Assignment.of,
        recipes=recipes,
        units=units,
        allowed=allowed,
        gradient_weight=gradient_weight,
    )
    if kind not in QUALITIES:  # before the scoring, which takes most of the time
        _limited(assignment_from(scores.assign(forward=0.0, gradient=0.0)), kind, limit)
    choices = {name: _in_layers(shapes.index, candidate) for name, candidate in recipes.items()}
    effects = score(runner, batches, choices, reach, advance)
    scores = scores.assign(forward=effect(effects, "forward"), gradient=effect(effects, "gradient"))
    assignment = assignment_from(scores)
    result = Search(scores, recipes, units, allowed, narrowest, notes, runner, as_batches(held_out))
    result.cost, result.fixed = "cache_memory" if of_cache else "time", fixed
    result.pinned = {layer: pin.name for layer in allowed.index if (pin := pins[layer])}

    chosen = _choose(assignment, result, kind, limit)
    result.add(CHOSEN, assignment.choice(chosen))
    notes += caveats(result, gpu)
    rival_cost = assignment.total(assignment.cost, chosen)
    result.add(ENDS, assignment.choice(assignment.first_and_last(rival_cost)))
    advance()
    comparison = compare(model, result._held_out, [result.plan], loss_fn, progress=lambda *_: None)
    result.verified = comparison.summary.iloc[-1].to_dict()
    result._work = comparison.runs["plan"].work
    advance()
    _add_frontier(result, assignment, advance)
    for candidate in offered:
        is_another = np.array(list(recipes)) != candidate.name
        result.add(UNIFORM, assignment.choice(assignment.best(is_another)))
    advance()
    return result
