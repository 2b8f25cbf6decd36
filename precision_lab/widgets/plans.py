"""The view of a search: pick a point of the frontier, edit its plan, and measure it again."""

from typing import Any

import ipywidgets as widgets

from ..common.display import percent
from ..figures.plans import frontier_panel, layer_grid, plan_panel
from ..figures.style import compose
from ..planning.result import EDITED, Search
from ..recipes import Recipe, recipe_code
from .view import Drawing, View, buttons, dropdown, row

HINT = "Click a point to see its plan. Click a cell, or pick a layer above, to change that layer's recipe."


class SearchView(View):
    """`plan` is the plan on show, edits included."""

    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search, self._selected, self._choice = search, 0, dict(search.choices[0])

    @property
    def plan(self) -> dict[str, str | Recipe]:
        return self._search.plan_of(self._choice)

    def build(self) -> list[widgets.Widget]:
        layers = list(self._choice)
        c = self.controls = {
            "layer": dropdown("Layer", layers),
            "recipe": buttons("Recipe", list(self._search.recipes), self._choice[layers[0]]),
        }
        self._measure_button = widgets.Button(description="Measure", button_style="primary")
        self._measure_button.on_click(lambda _: self.measure())
        self.note(HINT)
        return [row(c["layer"], c["recipe"], self._measure_button)]

    def _unit(self, layer: str) -> list[str]:
        return next(unit for unit in self._search.units if layer in unit)

    def _options(self, layer: str) -> list[str]:
        allowed = self._search.allowed.loc[self._unit(layer)].all()
        return list(allowed.index[allowed])

    def control_changed(self, name: str) -> None:
        layer = self["layer"]
        self.note(HINT)
        if name == "recipe" and self["recipe"] in self._options(layer):
            self._choice |= dict.fromkeys(self._unit(layer), self["recipe"])
        elif name == "recipe":
            self.note(f"{layer} is pinned, or its shape rules {self['recipe']} out.")
        self.controls["recipe"].value = self._choice[layer]

    def point_clicked(self, point: int) -> None:
        self._selected, self._choice = point, dict(self._search.choices[point])
        self._changed("point", None)

    def heatmap_clicked(self, row: float, column: float) -> None:
        grid = layer_grid(list(self._choice))
        kind = list(dict.fromkeys(kind for kind, _ in grid))[round(row)]
        if (layer := grid.get((kind, round(column)))) is not None:
            options = self._options(layer)
            following = options[(options.index(self._choice[layer]) + 1) % len(options)]
            self._choice |= dict.fromkeys(self._unit(layer), following)
            self.controls["layer"].value = layer
            self._changed("cell", None)

    def measure(self) -> None:
        with self.showing_errors():
            self.note("Running the held-out batches…")
            self._search.add(EDITED, self._choice)
            self.point_clicked(len(self._search.choices) - 1)

    def draw(self) -> Drawing:
        search, point = self._search, self._search.points.iloc[self._selected]
        edited, estimate = self._choice != search.choices[self._selected], search.estimate(self._choice)
        self._measure_button.disabled = not edited
        quality = f"{'KL' if search.metric == 'kl' else 'loss gap'} is {point[search.metric]:.3g}"
        sentence = (
            f"This {EDITED if edited else point.family} plan has {percent(estimate['share'])} of the FLOPs "
            f"in {' or '.join(search.narrowest)}, for an estimated {estimate['time']:.2f}× of bf16's matmul "
            f"time and {estimate['weight_memory']:.2f}× of its weights' memory. "
            + ("Press Measure for its quality." if edited else f"Its {quality}.")
        )
        plan = plan_panel(search, self._choice)
        height = max(420, 130 + 20 * len(plan.y["tickvals"]))
        spec = compose(
            [(frontier_panel(search, self._selected), (0, 0.42), (0, 1)), (plan, (0.58, 1), (0, 1))], height
        )
        return Drawing(spec, sentence, "quality measured · cost estimated", _code(self.plan))


def _code(plan: dict[str, Any]) -> str:
    return (
        "plan = {\n"
        + "".join(f"    {layer!r}: {recipe_code(recipe)},\n" for layer, recipe in plan.items())
        + "}"
    )
