"""Which recipes a searched layer may take, and the reasons in words."""

from precision_lab.models.tracing.layers import is_attention
from precision_lab.tools.search.result import Search


class PlanRules:
    """The limits that a search puts on edits to its plans: tied layers, pins and shapes."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._units = {layer: unit for unit in search.units for layer in unit}
        self._allowed = search.allowed.to_dict("index")

    def unit(self, layer: str) -> list[str]:
        """Returns the layer, and those that are tied to it."""
        return self._units[layer]

    def options(self, layer: str) -> list[str]:
        """Returns the names of the recipes that the layer, and all those tied to it, may take."""
        unit = self.unit(layer)
        return [name for name in self._search.recipes if all(self._allowed[member][name] for member in unit)]

    def explain(self, layer: str) -> str:
        """Returns what the layer is tied to and why it cannot take some recipes, or "" for a free layer."""
        sentences = []
        if others := [_beside(layer, member) for member in self.unit(layer) if member != layer]:
            named = (
                " and ".join(others) if len(others) < 3 else f"{others[0]} and {len(others) - 1} more layers"
            )
            sentences.append(f"{layer} is tied to {named}: the search's groups give them one recipe.")
        if pinned := [member for member in (layer, *self.unit(layer)) if member in self._search.pinned]:
            recipe = self._search.pinned[pinned[0]]
            sentences.append(f"{pinned[0]} is pinned to {recipe}, by the search's pinned argument.")
        else:
            sentences += self._refusals(layer)
        return " ".join(sentences)

    def _is_only_for_pins(self, recipe: str) -> bool:
        pinned = self._search.pinned
        return recipe in pinned.values() and not self._search.allowed[recipe].drop(list(pinned)).any()

    def _refusals(self, layer: str) -> list[str]:
        search, sentences = self._search, []
        needs: dict[str, list[str]] = {}  # by the layer and its shape
        for name, recipe in search.recipes.items():
            if name in self.options(layer):
                continue
            culprit = next(member for member in (layer, *self.unit(layer)) if not self._allowed[member][name])
            scores = search.scores.loc[culprit, name]
            if self._is_only_for_pins(name):
                sentences.append(f"{name} is only for the layers that are pinned to it.")
            elif scores.is_convolution and not recipe.convolutions:
                sentences.append(f"{culprit} is a convolution, which {name} does not cover.")
            elif is_attention(culprit):
                sentences.append(f"{culprit} is attention, which {name} does not cover.")
            elif recipe.has_narrow_attention and not recipe.is_narrow:
                sentences.append(f"{name} is for attention.")
            else:
                shape = f"{culprit} is {scores.outputs:.0f} × {scores.inputs:.0f}"
                needs.setdefault(shape, []).append(f"of {recipe.side_multiple} for {name}")
        for shape, multiples in needs.items():
            sentences.append(f"{shape}, and GPU kernels need multiples {' and '.join(multiples)}.")
        return sentences


def _beside(layer: str, other: str) -> str:
    """Returns the other layer's name, without the parent that the two share."""
    parent, _, own = other.rpartition(".")
    return own if parent == layer.rpartition(".")[0] else other
