"""The view of a search: pick a point of the frontier, edit its plan, and measure it again."""

import math

import ipywidgets as widgets

from precision_lab.core.recipes import Recipe, recipe_code
from precision_lab.tools.search.result import EDITED, Search
from ..shared.controls import Buttons, Dropdown, Message, button
from ..shared.layer_grid import LayerGrid
from ..shared.view import Drawing, View
from .figure import frontier_beside_plan, frontier_panel, plan_panel, unmeasured_at
from .rules import PlanRules

HINT = "Click a point to see its plan. Click a cell, or pick a layer above, to change that layer's recipe."
EDITS_AT_RISK = (
    "Your edits are not measured yet. Press Measure to keep them as a point, "
    "or Discard edits to open the point that you clicked."
)


class SearchView(View):
    """A search's frontier beside an editor of one plan. `plan` is the plan on show, edits included."""

    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search, self._rules, self._choice = search, PlanRules(search), dict(search.choices[0])
        self._selected = 0  # the point on show, or the one that the edits started from
        self._requested: int | None = None  # a point that was clicked while there were edits
        self._fixed = [layer for layer in self._choice if len(self._rules.options(layer)) == 1]
        self.message = Message().add_class("plab-message")
        self.add_class("plab-editor")

    @property
    def plan(self) -> dict[str, str | Recipe]:
        return self._search.plan_of(self._choice)

    @property
    def is_measured(self) -> bool:
        return self._choice == self._search.choices[self._selected]

    def build(self) -> list[widgets.Widget]:
        layers = list(self._choice)
        recipe = Buttons("Recipe", list(self._search.recipes), self._choice[layers[0]])
        self._measure_button = button("Measure", self.measure, primary=True)
        self._discard_button = button("Discard edits", self.discard)
        self.message.tell(HINT)
        buttons = self._measure_button, self._discard_button
        return [self.row_of(*buttons, layer=Dropdown("Layer", layers), recipe=recipe), self.message]

    def control_changed(self, name: str) -> None:
        """Follows a control or a click. A click's `name` is "point" on the frontier, "cell" in the plan."""
        layer, self._requested = self["layer"], None
        if name == "point":
            self.message.tell(HINT)
        elif name == "layer":
            self.message.tell(self._rules.explain(layer) or HINT)
        elif name == "cell":
            self._edit(layer, self._next_recipe(layer))
        else:
            self._edit(layer, self["recipe"])
        self.controls["recipe"].value = self._choice[layer]

    def _next_recipe(self, layer: str) -> str:
        options, current = self._rules.options(layer), self._choice[layer]
        if current not in options:  # `Search.measure` can add a plan that breaks the rules
            return options[0]
        return options[(options.index(current) + 1) % len(options)]

    def _edit(self, layer: str, recipe: str) -> None:
        options = self._rules.options(layer)
        if recipe not in options or len(options) == 1:
            self.message.warn(self._rules.explain(layer))
            return
        self.message.tell(self._rules.explain(layer) or HINT)
        self._choice |= dict.fromkeys(self._rules.unit(layer), recipe)
        if not self.is_measured and self._choice in self._search.choices:
            self._selected = self._search.choices.index(self._choice)

    def heatmap_clicked(self, row: float, column: float) -> None:
        if (layer := LayerGrid(self._choice).layer_at(row, column)) is not None:
            with self._drawing_once():
                self.controls["layer"].value = layer
                self._changed("cell", None)

    def point_clicked(self, point: int) -> None:
        if self.is_measured:
            self._open(point)
        else:
            self._requested = point
            self.message.warn(EDITS_AT_RISK)

    def _open(self, point: int) -> None:
        self._selected, self._choice = point, dict(self._search.choices[point])
        self._changed("point", None)

    def discard(self) -> None:
        self._open(self._selected if self._requested is None else self._requested)

    def measure(self) -> None:
        if self.is_measured:  # a double click's second half arrives once the first has finished
            return
        self._measure_button.disabled = True
        self.message.tell("Running the held-out batches…")
        with self.showing_errors():
            try:
                self._search.add(EDITED, self._choice)
            finally:
                self._measure_button.disabled = False
                self.message.tell(HINT)
            self._open(len(self._search.choices) - 1)

    def _quality(self) -> str:
        if not self.is_measured:
            return "Press Measure for its quality."
        search = self._search
        name, values = "KL" if search.metric == "kl" else "loss gap", search.points[search.metric]
        if not math.isfinite(values[self._selected]):
            return f"Its {name} is not finite, so it has no point on the left."
        against = f", against {values[0]:.3g} for the chosen plan" if self._selected else ""
        return f"Its {name} is {values[self._selected]:.3g}{against}."

    def draw(self) -> Drawing:
        search, measured = self._search, self.is_measured
        self._measure_button.disabled = self._discard_button.disabled = measured
        if measured:
            family, frontier = search.points.family[self._selected], frontier_panel(search, self._selected)
        else:
            estimate = search.estimate(self._choice)[search.cost]
            family, frontier = EDITED, unmeasured_at(frontier_panel(search), estimate)
        share, cost = search.describe(self._choice)
        sentence = (
            f"This {family} plan has {share}. Against bf16, it takes an estimated {cost}. {self._quality()}"
        )
        plan = plan_panel(search, self._choice, self._rules.unit(self["layer"]), self._fixed)
        label = f"quality {'measured' if measured else 'unknown'} · cost estimated"
        entries = [f"    {layer!r}: {recipe_code(recipe)}," for layer, recipe in self.plan.items()]
        return Drawing(frontier_beside_plan(frontier, plan), sentence, label, ["plan = {", *entries, "}"])
