"""The view of a comparison of recipes on a model."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ..common.display import percent
from ..figures.comparison import METRICS, layer_heatmap, layer_matrix
from ..models.compare import YARDSTICK, Comparison
from .tensor import RECIPES
from .view import Drawing, View, buttons, dispose, dropdown, row


class ComparisonView(View):
    """`open_tensors` makes the explorer that a click opens, which is then `explorer`."""

    def __init__(self, comparison: Comparison, open_tensors: Callable[[dict[str, Any]], Any]) -> None:
        super().__init__()
        self._comparison, self._open_tensors = comparison, open_tensors
        self.explorer: Any = None

    def build(self) -> list[widgets.Widget]:
        names = list(self._comparison.runs)
        c = self.controls = {
            "recipe": buttons("Recipe", names, names[-1]),
            "metric": dropdown("Show", [(title, key) for key, title in METRICS.items()]),
        }
        return [widgets.HTML(self._comparison._repr_html_()), row(c["recipe"], c["metric"])]

    def draw(self) -> Drawing:
        name, metric = self["recipe"], self["metric"]
        matrix = self._matrix = layer_matrix(self._comparison, name, metric)
        overall = self._comparison.summary.loc[name]
        tensor, layer = matrix.drop(index="gradient", errors="ignore").stack().idxmax()
        yardstick = (
            ""
            if name == YARDSTICK
            else f", {overall.grad_error_vs_bf16:.3g} times as much as {YARDSTICK} does"
        )
        sentence = (
            f"{name} changes the gradient by {percent(overall.grad_error)}{yardstick}; the worst cast is "
            f"{tensor} of {layer} ({METRICS[metric].lower()} {percent(matrix.loc[tensor, layer])})."
        )
        self.note("Click a cell to open that tensor in the explorer.")
        run = self._comparison.runs[name]
        backends = " + ".join(dict.fromkeys(entry[0][-1] for entry in run.entries))
        code = f"print(comparison)\nlab.figures.layers(comparison, {name!r}, {metric!r}).show()"
        return Drawing(
            layer_heatmap(matrix, f"{METRICS[metric]} under {name}"),
            sentence,
            f"{backends} · {run.device}",
            code,
        )

    def heatmap_clicked(self, row: float, column: float) -> None:
        with self.showing_errors():
            layer, tensor = self._matrix.columns[round(column)], self._matrix.index[round(row)]
            self.note(f"Running the first batch again to capture {layer}…")
            tensors = {f"{name} of {layer}": x for name, x in self._comparison.capture(layer).items()}
            self.children = [child for child in self.children if child is not self.explorer]
            if self.explorer:
                dispose(self.explorer)
            self.explorer = self._open_tensors(tensors)
            preset = {"fp8_current": "fp8"}.get(self["recipe"], self["recipe"])
            chosen = f"{tensor} of {layer}"
            self.explorer.tensor.set(
                tensor=chosen if chosen in tensors else next(iter(tensors)),
                recipe=preset if preset in RECIPES else "fp8",
            )
            self.children = [*self.children, self.explorer]
            self.note(f"Below: the tensors of {layer}, in full precision.")
