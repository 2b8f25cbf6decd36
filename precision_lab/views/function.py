"""Controls for a function of your own."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import ipywidgets as widgets
from plotly.graph_objects import Figure

from precision_lab.core.common.display import number
from precision_lab.core.common.errors import error_text
from .shared.controls import buttons, checkbox, row, slider
from .shared.view import Drawing, View


def option_label(value: Any) -> str:
    return number(value, 12) if isinstance(value, float) else str(value)


class FunctionView(View):
    """A control for parameter argument of `show`, above the figure and the sentence that it returns."""

    gives_code = False  # the cell above is its code

    def __init__(self, show: Callable[..., tuple[Any, str]], options: Mapping[str, Sequence[Any]]) -> None:
        super().__init__()
        parameters = inspect.signature(show).parameters
        self._show, self._defaults = show, {name: parameter.default for name, parameter in parameters.items()}
        if unknown := options.keys() - parameters.keys():
            raise TypeError(f"{show.__name__} has no argument {min(unknown)!r}.")
        self._options = {name: list(values) for name, values in options.items()}

    @property
    def choices(self) -> dict[str, Sequence[Any]]:
        """Every value of each control."""
        return {name: self._options.get(name, (False, True)) for name in self.controls}

    def as_html(self) -> str:
        """Returns what the view shows beside its sentence and its figure, such as a table."""
        return self._detail.value

    def _control(self, name: str) -> widgets.Widget:
        label = name.replace("_", " ").capitalize()
        default, values = self._defaults[name], self._options.get(name)
        if values is None:
            return checkbox(label, default)
        options = [(option_label(value), value) for value in values]
        first = default if default in values else values[0]
        if len(values) > 5 and all(isinstance(value, Real) for value in values):
            return slider(label, options, first)
        return buttons(label, options, first)

    def build(self) -> list[widgets.Widget]:
        names = [
            name
            for name, default in self._defaults.items()
            if name in self._options or isinstance(default, bool)
        ]
        self.controls = {name: self._control(name) for name in names}
        return [row(*self.controls.values())]

    def draw(self) -> Drawing:
        settings = {name: self[name] for name in self.controls}
        try:
            shown, sentence = self._show(**settings)
        except Exception as error:
            first_line, _, rest = error_text(error).partition("\n")
            if not rest:
                raise
            raise ValueError(first_line) from error  # torch's messages can run to pages
        spec: dict[str, Any]
        if isinstance(shown, Figure):
            self._detail.value = ""
            spec = json.loads(shown.to_json())
        else:
            self._detail.value = "" if shown is None else shown._repr_html_()
            spec = {"data": [], "layout": {"height": 0}}
        spec["layout"]["font"] = spec["layout"].get("font", {}) | {"size": 15}  # for a projector
        return Drawing(spec, sentence, "", "")
