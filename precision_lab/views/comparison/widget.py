"""The view of a comparison: which layers cause a recipe's gap, and what keeping them wide would do."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import ipywidgets as widgets

from precision_lab.core.common.display import percent
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.recipes import OPERANDS, Recipe
from precision_lab.tools.compare.result import Comparison
from ..shared.controls import Buttons, button, set_visible
from ..shared.view import Drawing, View
from ..sources.own_schemes import Offered
from .figure import CAUSES, METRICS, cause_grid, causes_map, layer_heatmap, layer_matrix, metric_text

SHOWN = {
    "share": "Causes",
    "gradient_share": "Causes in gradients",
    "rel_error": "Error",
    "scale": "Scale",
    "clipped_fraction": "Clipped",
    "flushed_fraction": "Flushed",
}
HINT = "Click cells to select layers to keep wide. A cell's share is an estimate; hover for its parts."
FIRST_CAST_IN = {"x": "fprop", "weight": "fprop", "dy": "dgrad"}


def _first_cast(tensor: str, recipe: Recipe, recipe_code: str, layer: str) -> Offered:
    """Returns the scheme with which the recipe first casts this tensor of the layer."""
    product = FIRST_CAST_IN[tensor]
    side = OPERANDS[product].index(tensor)
    scheme = getattr(recipe, product).schemes[side]
    code = f"{recipe_code}.{product}.schemes[{side}]"
    if isinstance(scheme, Custom):
        return Offered(scheme.in_layer(layer), f"{code}.in_layer({layer!r})")
    return Offered(scheme, code) if callable(scheme.scale) else Offered.spelled_out(scheme)


class ComparisonView(View):
    """A map of a comparison's layers, in which the `selected` ones can be kept wide and measured again.

    A click on a tensor's cell calls `open_tensors(tensors, code)`, whose result is shown as `explorer`.
    """

    def __init__(self, comparison: Comparison, open_tensors: Callable[[dict[str, Any], str], Any]) -> None:
        super().__init__()
        self._comparison, self._open_tensors = comparison, open_tensors
        self._picked: list[str] | None = None  # None stands for the top cause
        self._opened: tuple[str, str] | None = None  # the layer and the tensor in the explorer

    def build(self) -> list[widgets.Widget]:
        names = list(self._comparison.runs)
        shown = [key for key in SHOWN if self._comparison.has_gradients or key != "gradient_share"]
        recipe, metric = Buttons("Recipe", names, names[-1]), Buttons("Show", shown, "share", SHOWN.get)
        self._keep_button = button("Keep the selected layers wide", self.keep_wide, primary=True)
        return [self.row_of(self._keep_button, recipe=recipe, metric=metric)]

    def stand_alone(self) -> Self:
        super().stand_alone()
        self.children = [*self.children, widgets.HTML(self._comparison._repr_html_())]
        return self

    @property
    def selected(self) -> list[str]:
        if self._picked is not None:
            return self._picked
        top = self._comparison.top_cause(self["recipe"], self["metric"] == "gradient_share")
        return [] if top is None else [top]

    def control_changed(self, name: str) -> None:
        if name == "recipe":
            self._picked = None
            if self._opened:
                self._open(*self._opened)
        if self["metric"] in CAUSES:
            self._close_explorer()

    def draw(self) -> Drawing:
        shows_causes = self["metric"] in CAUSES
        set_visible(self._keep_button, shows_causes)
        return self._draw_causes() if shows_causes else self._draw_casts()

    def _badge(self, text: str) -> str:
        run = self._comparison.runs[self["recipe"]]
        backends = run.entries.backends()
        return f"{text} · {' + '.join(backends)} · {run.device}"

    # Causes

    def _draw_causes(self) -> Drawing:
        comparison, name, column, selected = self._comparison, self["recipe"], self["metric"], self.selected
        gradients = column == "gradient_share"
        causes = comparison.causes[comparison.causes.recipe == name].set_index("layer")
        is_measured = self._picked is None or comparison.has_measured(name, selected)
        if is_measured:
            sentence = comparison.harm_of_bf16 + comparison.headline(name, self._picked, gradients)
        elif selected:
            count = f"{selected[0]} has" if len(selected) == 1 else f"These {len(selected)} layers have"
            share = percent(causes[column][selected].sum())
            sentence = f"{count} an estimated {share} of {name}'s gap. Press the button to measure that."
        else:
            sentence = "No layer is selected."
        self._keep_button.disabled = is_measured or not selected
        self.note.tell(HINT)
        code = [f"lab.figures.causes(comparison, {name!r}, {gradients=}, selected={selected!r}).show()"]
        if selected:
            code.append(f"print(comparison.headline({name!r}, {selected!r}, {gradients=}))")
            code.append(f"plan = comparison.plan_keeping_wide({name!r}, {selected!r})")
        spec = causes_map(comparison, name, gradients, selected)
        return Drawing(spec, sentence, self._badge("measured" if is_measured else "estimated"), code)

    def keep_wide(self) -> None:
        """Measures the recipe with the selected layers wide."""
        with self.showing_errors():
            self._keep_button.disabled = True
            self.note.tell("Running the batches again…")
            self._comparison.keep_wide(self["recipe"], self.selected)
            self.refresh()

    # Each cast's own statistics

    def _draw_casts(self) -> Drawing:
        name, metric = self["recipe"], self["metric"]
        matrix = self._matrix = layer_matrix(self._comparison, name, metric)
        casts = matrix.drop(index="gradient", errors="ignore").stack().dropna()
        measure, as_text = METRICS[metric].lower(), partial(metric_text, metric)
        if casts.empty or casts.min() == casts.max():
            value = 0 if casts.empty else casts.max()
            sentence = f"Under {name}, the {measure} is {as_text(value)} for every cast."
        else:
            tensor, layer = casts.idxmax()
            sentence = (
                f"Under {name}, the {measure} runs from {as_text(casts.min())} to {as_text(casts.max())} "
                f"({tensor} of {layer}). That describes each tensor alone: Causes shows which matter."
            )
        if not self._opened:
            self.note.tell("Click a cell to open that tensor in the explorer.")
        code = [f"lab.figures.layers(comparison, {name!r}, {metric!r}).show()"]
        return Drawing(layer_heatmap(matrix, name, metric), sentence, self._badge("measured"), code)

    def heatmap_clicked(self, row: float, column: float) -> None:
        if self["metric"] not in CAUSES:
            self._open(self._matrix.columns[round(column)], self._matrix.index[round(row)])
        elif (layer := cause_grid(self._comparison, self["recipe"]).layer_at(row, column)) is not None:
            others = [other for other in self.selected if other != layer]
            self._picked = others if layer in self.selected else [*others, layer]
            self.refresh()

    def _close_explorer(self) -> None:
        self._opened = None
        self.show_below(None)

    def _open(self, layer: str, tensor: str) -> None:
        """Shows the very tensors that the recipe cast in the first batch, under its casts."""
        name = self["recipe"]
        self._close_explorer()
        self.note.tell(f"Running the first batch again to capture {layer}…")
        tensors = self._comparison.capture(layer, name)
        if not tensors:
            self.note.tell(
                f"{layer} is not cast in the first batch under {name}, so there is nothing to open."
            )
            return
        recipe = self._comparison.runs[name].plan[layer]
        assert recipe
        explorer = self._open_tensors(tensors, f"comparison.capture({layer!r}, {name!r})")
        recipe_code = f"comparison.runs[{name!r}].plan[{layer!r}]"
        if "q" in tensors:
            explorer.attention.show(recipe, recipe_code, layer)
            explorer.tabs.selected_index = explorer.tabs.children.index(explorer.attention)
        else:
            tensor = tensor if tensor in tensors else "x"  # the gradient's row has no cast of its own
            casts = {operand: _first_cast(operand, recipe, recipe_code, layer) for operand in FIRST_CAST_IN}
            explorer.tensor.show(tensor, casts)
            explorer.gemm.show("x", "weight", recipe, (casts["x"], casts["weight"]))
        self._opened = layer, tensor
        self.show_below(explorer)
        self.note.tell(
            f"Below: {layer} in the first batch, under {name}. A cell is a mean over all the batches."
        )
