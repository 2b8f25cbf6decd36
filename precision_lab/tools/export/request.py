"""A plan that is being exported to one target, and the checks that all targets share."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from precision_lab.core.common.errors import Unsupported
from precision_lab.core.formats import ListedFormat
from precision_lab.core.ops.attention.settings import Attention
from precision_lab.core.recipes import RECIPES, Recipe
from precision_lab.core.recipes.storage import Encoder
from precision_lab.models.emulation.plan import Plan, PlanLike
from precision_lab.models.tracing.layers import (
    ATTENTION,
    CONVOLUTIONS,
    Layers,
    is_attention,
    is_matrix,
    joined,
    layer_name,
    prefixes,
)
from .planned_recipe import PlannedRecipe


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False  # MultiheadAttention multiplies its out_proj's weight, and never calls the module
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _has_custom_forward(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False  # its products are out of sight, under `emulate` too
    return not type(module).forward.__module__.startswith("torch.nn.")


def _holds_bare_weights(module: nn.Module) -> bool:
    return not _is_linear(module) and not isinstance(module, (nn.Embedding, nn.EmbeddingBag, *CONVOLUTIONS))


def _may_attend(module: nn.Module) -> bool:
    """Returns whether the module could compute attention. Only a run tells whether it does."""
    if isinstance(module, nn.MultiheadAttention):
        return True
    return _has_custom_forward(module) and not _is_linear(module)


def _without_wide_heads(recipe: Recipe) -> Recipe:
    return replace(recipe, wide_heads=False)


def _with_named_heads(plan: Plan, layers: Layers, target: str) -> Plan:
    """Returns an equivalent plan without `wide_heads`, in which the head and the routers have entries.

    Exported code goes by names alone.
    """
    unquantised = {recipe.unquantised for recipe in plan.recipes.values() if recipe.wide_heads}
    wanted = {name: recipe for name in (*layers.modules, *sorted(layers.weights)) if (recipe := plan[name])}
    wide = {name for name, recipe in wanted.items() if recipe in unquantised}
    # An entry covers all that is inside it, so a weight in there needs its own to stay as it was.
    inside = {name for name in layers.weights if wide.intersection(prefixes(name))}
    entries = plan.recipes | {name: recipe for name, recipe in wanted.items() if name in wide | inside}
    named = Plan({glob: _without_wide_heads(recipe) for glob, recipe in entries.items()}, layers)
    for name in sorted(inside & wanted.keys()):
        if named[name] != _without_wide_heads(wanted[name]):
            longest = max(named.globs_for(name), key=len)
            raise Unsupported(
                f"{target} cannot express wide_heads for {name!r}: the glob {longest!r} would win over "
                "that name. Write the glob with fewer characters."
            )
    return named


class Request:
    """A plan, a target and optionally a model. Making it raises `Unsupported` if a shared check fails.

    `recipes` are the plan's distinct recipes, and `globs` gives the recipe of each entry. `quantised`,
    `attending` and `fp8_attention` are the recipes that have scales, attention and quantised attention.

    `linears` names the layers that are converted as modules. `bare_weights` names the weights outside any
    linear layer, embedding or convolution, which are converted where they are multiplied. `stacks` gives the
    number of experts in each 3-D weight. `layers` is None without a model.
    """

    def __init__(self, plan: PlanLike, target: str, model: nn.Module | None) -> None:
        self.target = target
        self.layers = None if model is None else Layers(model)
        globs = plan if isinstance(plan, Mapping) else {"*": plan}
        self._plan = Plan(globs, globs if self.layers is None else self.layers)
        asked = set(self._plan.recipes.values())
        self._wide_head_recipes = {recipe.unquantised for recipe in asked if recipe.wide_heads} - asked
        if self.layers is not None and any(recipe.wide_heads for recipe in asked):
            self._plan = _with_named_heads(self._plan, self.layers, target)
        self._find_layers()
        self._collect_recipes()
        self._check()

    def _find_layers(self) -> None:
        """Sorts the model's layers by how they are converted. Without a model, every collection is empty."""
        self.modules: dict[str, Any] = {} if self.layers is None else self.layers.modules
        self.stacks = {} if self.layers is None else self.layers.stacks
        self.weights = {
            layer_name(joined(name, parameter_name)): parameter
            for name, module in self.modules.items()
            for parameter_name, parameter in module.named_parameters(recurse=False)
            if is_matrix(parameter)
        }
        self.linears = [name for name, module in self.modules.items() if _is_linear(module)]
        self.bare_weights = [name for name in self.weights if _holds_bare_weights(self.owner(name))]
        self.attention_sites = [
            joined(name, ATTENTION) for name, module in self.modules.items() if _may_attend(module)
        ]

    def _collect_recipes(self) -> None:
        self._by_recipe: dict[Recipe, PlannedRecipe] = {}
        for glob, recipe in self._plan.recipes.items():
            if recipe not in self._by_recipe:
                self._by_recipe[recipe] = self._new_planned_recipe(glob, recipe)
                self._check_recipe(self._by_recipe[recipe])
        self.recipes = list(self._by_recipe.values())
        self.globs = {glob: self._by_recipe[recipe] for glob, recipe in self._plan.recipes.items()}
        self.quantised = [planned for planned in self.recipes if planned.is_quantised]
        self.attending = [planned for planned in self.recipes if planned.recipe.attention]
        if self.layers is not None:
            reached = {self[site] for site in self.attention_sites}
            self.attending = [planned for planned in self.attending if planned in reached]
        self.fp8_attention = [planned for planned in self.attending if planned.attention.is_narrow]

    def _check(self) -> None:
        for planned in self.attending:
            self._check_attention(planned)
        self._check_globs_for_attention()
        for stack in self.stacks:
            self._check_experts(stack)
        if self.target != "torch":  # which refuses every quantised recipe
            self._check_convolutions()
            if self.layers is not None:
                self._check_layers(self.layers)

    def __getitem__(self, layer: str) -> PlannedRecipe | None:
        """Returns the layer's recipe, or None. A stack has the recipe that all its experts share."""
        recipe = self._plan[joined(layer, "0") if layer in self.stacks else layer]
        return self._by_recipe[recipe] if recipe else None

    def owner(self, layer: str) -> nn.Module:
        """Returns the module that holds this layer's weight."""
        assert self.layers is not None
        return self.layers.modules[self.layers.owner(layer)]

    def globs_covering(self, layers: Iterable[str]) -> set[str]:
        """Returns the globs of the plan that cover any of these layers."""
        return {glob for layer in layers for glob in self._plan.globs_for(layer)}

    @property
    def may_have_bare_products(self) -> bool:
        """Whether a weight may be multiplied outside a Linear. Any code but torch's own can do that."""
        return (
            self.layers is None
            or bool(self.bare_weights)
            or any(_has_custom_forward(module) for module in self.modules.values())
        )

    @property
    def may_have_experts(self) -> bool:
        """Whether the model may multiply a stack of experts. Separate experts can be stacked as it runs."""
        return self.layers is None or bool(self.stacks) or any("expert" in name for name in self.weights)

    def require_known_heads(self) -> None:
        """Refuses `wide_heads` without a model. With a model, entries for the heads have replaced it."""
        for planned in self.recipes:
            if planned.recipe.wide_heads:
                raise planned.refusal(
                    "wide_heads needs the model, to find its head and routers. "
                    "Pass model, or set wide_heads=False and name them in the plan"
                )

    def _experts(self, stack: str) -> list[str]:
        return [joined(stack, str(i)) for i in range(self.stacks[stack])]

    def _new_planned_recipe(self, glob: str, recipe: Recipe) -> PlannedRecipe:
        taken = {planned.label for planned in self._by_recipe.values()}
        label, number = str(recipe.name), 1
        while label in taken:
            number += 1
            label = f"{recipe.name}_{number}"
        where = next((name for name in self.linears if self._plan[name] == recipe), glob)
        return PlannedRecipe(recipe, label, where, self.target, recipe in self._wide_head_recipes)

    def _check_recipe(self, planned: PlannedRecipe) -> None:
        """Refuses the settings that no target has, and those that only the target "torch" has."""
        recipe = planned.recipe
        encoder = Encoder()
        recipe.stored(encoder)
        if encoder.functions:
            raise planned.refusal(f"it uses your function {min(encoder.functions)}, which cannot be exported")
        if recipe.kv_cache:
            raise planned.refusal("it has a kv_cache. Exports are for trainers, which keep no cache")
        for name, tensor, cast in recipe.casts():
            if isinstance(cast.scheme.format, ListedFormat):
                raise planned.refusal(
                    f"{name} {tensor} is {cast.scheme!r}. Exports are for trainers, "
                    "which have no integer or look-up format"
                )
        if recipe.param_dtype != recipe.output_dtype:
            raise planned.refusal("param_dtype and output_dtype differ, and a layer has one dtype")
        if self.target != "torch":  # which has further unquantised settings, and checks them itself
            if recipe.cast_inputs:
                raise planned.refusal(
                    'cast_inputs belongs to an FSDP policy, which the target "torch" writes'
                )
            if not planned.is_quantised:
                planned.require(RECIPES["fp32"])

    def _check_attention(self, planned: PlannedRecipe) -> None:
        if not planned.attention.is_narrow:
            way_out = "Unquantised attention runs in one dtype, which is the recipe's own if that has 16 bits"
            planned.require_attention(Attention(planned.attention_dtype), way_out)
        elif self.target != "te":
            reason = 'its attention is quantised, which only the target "te" can express'
            if self.target == "megatron":
                reason += ": fp8_dot_product_attention has no flag"
            if self.layers is None:
                reason += ". If the plan gives it only to linear layers, pass model"
            site = next((site for site in self.attention_sites if self[site] is planned), None)
            raise planned.refusal(reason, site)

    def _check_globs_for_attention(self) -> None:
        in_effect = self.globs_covering(self.attention_sites)
        for glob, planned in self.globs.items():
            if is_attention(glob) and planned.is_quantised and not planned.recipe.attention:
                raise planned.refusal("it names attention, which follows only a recipe with attention=", glob)
            if is_attention(glob) and self.layers is not None and glob not in in_effect:
                raise planned.refusal("it names no module that can compute attention", glob)

    def _check_experts(self, stack: str) -> None:
        """Refuses a stack whose experts have different recipes."""
        first, *others = self._experts(stack)
        for expert in others:
            if self[expert] is not self[first]:
                # The refusal names whichever of the two has a recipe.
                name, other = (expert, first) if self[expert] else (first, expert)
                planned = self[name]
                assert planned
                raise planned.refusal(
                    f"it shares a stack with {other!r}, whose recipe differs. "
                    f"Give all of {stack!r} one recipe",
                    name,
                )

    def _check_convolutions(self) -> None:
        reason = "it has no quantised convolution. Use a recipe without convolutions=True"
        # A bare weight with more than two axes can be a filter too, and only a run would tell.
        filters = [name for name in self.weights if isinstance(self.owner(name), CONVOLUTIONS)]
        filters += [name for name in self.bare_weights if self.weights[name].dim() > 2]
        for planned in self.quantised:
            if not planned.recipe.convolutions:
                continue
            if self.layers is None:
                raise planned.refusal(reason)
            for name in filters:
                if self[name] is planned:
                    raise planned.refusal(f"{reason} for this layer", name)

    def _check_layers(self, layers: Layers) -> None:
        """Refuses a quantised entry that would convert nothing, and a shape that the kernels do not take."""
        experts = [expert for stack in self.stacks for expert in self._experts(stack)]
        usable = list(self.weights) if self._borrows_weights() else self.bare_weights
        in_effect = self.globs_covering([*self.linears, *usable, *experts])
        in_effect |= {
            glob for glob in self.globs_covering(self.attention_sites) if self.globs[glob].recipe.attention
        }
        for glob, planned in self.globs.items():
            # A weight that is no parameter is named by its shape, and only a run can find it.
            found_by_running = glob in layers and glob not in self.modules and glob[-1:].isdigit()
            if planned.is_quantised and glob not in in_effect and not found_by_running:
                raise planned.refusal("it holds no Linear, Conv1D or bare weight to convert", glob)
        for name in self.linears:
            if (of_layer := self[name]) and of_layer.is_quantised:
                of_layer.require_sides(name, tuple(self.modules[name].weight.shape))

    def _borrows_weights(self) -> bool:
        """Returns whether a module reads a child's weight, as a head that is tied to an embedding may."""
        for module in self.modules.values():
            if _has_custom_forward(module) and list(module.children()):
                forward = inspect.unwrap(type(module).forward)
                if inspect.isfunction(forward) and "weight" in forward.__code__.co_names:
                    return True
        return False
