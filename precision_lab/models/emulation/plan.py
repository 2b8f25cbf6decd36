"""Which recipe each module gets."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from precision_lab.core.common.files import save_text
from precision_lab.core.common.globs import by_precedence, covers, matches
from precision_lab.core.formats import FP32
from precision_lab.core.recipes import Recipe, RecipeLike, name_if_preset, recipe
from precision_lab.core.recipes.storage import (
    Encoder,
    Functions,
    MissingFunction,
    functions_by_name,
    parse_json,
)
from ..tracing.layers import ATTENTION, Layers, is_attention, joined, prefixes

PLAN_VERSION = 1
PlanLike = RecipeLike | Mapping[str, RecipeLike]
HEADS = ("lm_head", "head", "embed_out", "output", "output_layer", "proj_out", "classifier", "score")
GATES = ("gate", "shared_expert_gate")  # beside experts. Elsewhere a gate is a part of the MLP.


def is_head_or_router(layer: str, layers: Layers) -> bool:
    """Returns whether this is one of the layers that deployed models leave wide."""
    parts = layer.split(".")
    if "router" in parts:
        return True
    if parts[-1] in GATES:
        parent = layers.modules.get(".".join(parts[:-1]))
        return parent is not None and any("expert" in name for name, _ in parent.named_children())
    if any(part.isdigit() for part in parts[:-1]):  # it is inside one of the repeated blocks
        return False
    owner = layers.modules.get(layer)
    declared = getattr(layers.model, "get_output_embeddings", lambda: None)()
    return (declared is not None and owner is declared) or any(part in HEADS for part in parts)


def require_matches(globs: Collection[str], names: Collection[str]) -> None:
    """Raises `ValueError` for a glob that covers none of these names."""
    for glob in globs:
        known = [joined(name, ATTENTION) for name in names] if is_attention(glob) else names
        if glob not in names and not any(covers(glob, name) for name in known):
            examples = ", ".join([name for name in names if name][:8])
            raise ValueError(f"{glob!r} matches no module. The model's modules begin: {examples}.")


class Plan:
    """The recipe of each layer, looked up from a mapping of {glob: recipe}.

    Where globs overlap, the most specific one wins, and of equals the later one.

    Given a model's `Layers`, a glob that matches any of a layer's names covers that layer.
    """

    def __init__(self, plan: PlanLike, names: Collection[str]) -> None:
        globs = plan if isinstance(plan, Mapping) else {"*": plan}
        if not all(isinstance(glob, str) for glob in globs):
            raise TypeError(f"A plan's keys must be module globs, not {list(globs)!r}.")
        require_matches(globs, names)
        self.recipes = {glob: recipe(value) for glob, value in globs.items()}
        self._aliases = names.aliases if isinstance(names, Layers) else lambda name: [name]
        self._layers = names if isinstance(names, Layers) else None
        self._ranks = {glob: rank for rank, glob in enumerate(by_precedence(self.recipes))}
        self._wildcard_globs = [glob for glob in self.recipes if re.search(r"[*?\[]", glob)]
        self._recipe_by_layer: dict[str, Recipe | None] = {}
        self._idle_heads = [
            chosen.unquantised
            for chosen in self.recipes.values()
            if chosen.wide_heads and chosen.param_dtype == chosen.output_dtype == FP32
        ]
        for glob, chosen in self.recipes.items():
            for alias in self._aliases(glob):
                if self.recipes.get(alias, chosen) != chosen:
                    raise ValueError(f"{glob!r} and {alias!r} are one layer, so they need one recipe.")

    @property
    def has_delayed_scaling(self) -> bool:
        return any(chosen.stateful for chosen in self.recipes.values())

    @property
    def covers_attention(self) -> bool:
        return any(chosen.covers_attention for chosen in self.recipes.values())

    def recipe_for_attention(self, site: str) -> Recipe | None:
        chosen = self[site]
        return chosen if chosen and chosen.covers_attention else None

    def recipe_for(self, layer: str, convolution: bool) -> Recipe | None:
        """Returns the recipe that a product of this layer follows, or None.

        A convolution follows only a recipe that asks for convolutions. A wide head that nothing would round
        follows none, so that it does not count as covered.
        """
        chosen = self[layer]
        if chosen is None or self.is_idle_head(layer):
            return None
        return chosen if chosen.convolutions or not convolution else None

    def is_idle_head(self, layer: str) -> bool:
        return self[layer] in self._idle_heads

    def globs_for(self, layer: str) -> list[str]:
        """Returns every glob that covers the layer, whichever of them wins."""
        # A searched plan names every layer, so plain names are looked up and not matched in turn.
        return [
            glob
            for name in self._aliases(layer)
            for glob in prefixes(name) + self._wildcard_globs
            if glob in self.recipes and covers(glob, name)
        ]

    def __getitem__(self, layer: str) -> Recipe | None:
        if layer not in self._recipe_by_layer:
            winner = min(self.globs_for(layer), key=self._ranks.__getitem__, default=None)
            self._recipe_by_layer[layer] = None if winner is None else self._recipe_under(winner, layer)
        return self._recipe_by_layer[layer]

    def _recipe_under(self, glob: str, layer: str) -> Recipe:
        """Returns the glob's recipe, unquantised for a head or router that the recipe leaves wide."""
        chosen = self.recipes[glob]
        if not chosen.wide_heads or self._layers is None or not is_head_or_router(layer, self._layers):
            return chosen
        # A glob that names the head or router outright, or one that the layer is a part of, overrides that.
        names = [name for alias in self._aliases(layer) for name in prefixes(alias)]
        is_named = not glob.endswith("*") and any(
            matches(glob, name) and is_head_or_router(name, self._layers) for name in names
        )
        return chosen if is_named else chosen.unquantised


def save_plan(plan: PlanLike, path: str | Path) -> Path:
    """Returns the path, after writing a recipe or a plan there as JSON, whole or not at all.

    Presets and functions are written by name.
    """
    encoder = Encoder()

    def stored(given: RecipeLike) -> Any:
        chosen = name_if_preset(recipe(given))
        return chosen if isinstance(chosen, str) else chosen.stored(encoder)

    globs = plan if isinstance(plan, Mapping) else {"*": plan}
    data = {"version": PLAN_VERSION, "plan": {glob: stored(given) for glob, given in globs.items()}}
    encoder.require_names()
    return save_text(path, json.dumps(data, indent=2) + "\n")


def load_plan(path: str | Path, functions: Functions = ()) -> dict[str, Recipe]:
    """Returns the plan in a file from `save_plan`.

    A file that holds `Recipe.to_json()` is the plan {"*": recipe}.

    `functions` are those that the plan names, in a list or by name.
    """
    functions = functions_by_name(functions)
    try:
        data = parse_json(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
        if not isinstance(data, dict) or data.get("version") != PLAN_VERSION:
            raise ValueError(f'it needs "version": {PLAN_VERSION}')
        globs = {"*": data} if "recipe" in data else data.get("plan")
        if not isinstance(globs, dict):
            raise ValueError('it needs "plan": {module glob: recipe}')
        return {
            glob: recipe(stored) if isinstance(stored, str) else Recipe.from_stored(stored, functions)
            for glob, stored in globs.items()
        }
    except MissingFunction as error:
        raise MissingFunction(f"{path} cannot be loaded by itself. {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a plan: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(key for key, _ in pairs)
    for key, count in counts.items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)
