"""`interact`: controls for a function of your own."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import ipywidgets as widgets
from plotly.graph_objects import Figure

from precision_lab.core.common.display import number
from precision_lab.core.common.errors import error_text
from ..shared.controls import FULL_DESCRIPTION, Buttons, checkbox
from ..shared.view import Drawing, View


def option_label(value: Any) -> str:
    return number(value, 12) if isinstance(value, float) else str(value)


class FunctionView(View):
    """A control for each argument of `show`, above the figure and the sentence that it returns."""

    gives_code = False  # the cell above is its code

    def __init__(self, show: Callable[..., tuple[Any, str]], options: Mapping[str, Sequence[Any]]) -> None:
        super().__init__()
        parameters = inspect.signature(show).parameters
        self._show, self._defaults = show, {name: parameter.default for name, parameter in parameters.items()}
        if unknown := options.keys() - parameters.keys():
            raise TypeError(f"{show.__name__} has no argument {min(unknown)!r}.")
        self._options = {name: list(values) for name, values in options.items()}
        self.add_class("plab-large")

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
            return widgets.SelectionSlider(
                description=label, options=options, value=first, style=FULL_DESCRIPTION
            )
        return Buttons(label, options, first)

    def build(self) -> list[widgets.Widget]:
        defaults = self._defaults
        names = [name for name in defaults if name in self._options or isinstance(defaults[name], bool)]
        return [self.row_of(**{name: self._control(name) for name in names})]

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
        return Drawing(spec, sentence)


def interact(show: Callable[..., tuple[Any, str]], /, **options: Sequence[Any]) -> FunctionView:
    """Returns a widget with a control for each of the given arguments of `show`.

    `show` returns a figure, or anything that shows as HTML, and a sentence.
    Each keyword lists the choices for an argument, and an argument with a bool default gets a checkbox.
    """
    return FunctionView(show, options).stand_alone()
