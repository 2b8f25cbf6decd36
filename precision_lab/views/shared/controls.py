"""Compact controls, and the line of text that answers them."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

FULL_DESCRIPTION = {"description_width": "initial"}
_COMPACT = {"layout": {"width": "auto"}, "style": FULL_DESCRIPTION}


class _Choice(widgets.DOMWidget):
    """A choice of one option, at first `value` if that is given. `text_of` gives the label of a value."""

    def __init__(
        self, description: str, options: Any, value: Any = ..., text_of: Callable[[Any], str] | None = None
    ) -> None:
        self._text_of = text_of or str
        if text_of:
            options = [(text_of(option), option) for option in options]
        chosen = {} if value is ... else {"value": value}
        super().__init__(description=description, options=options, **chosen, **_COMPACT)

    def offer(self, value: Any) -> None:
        """Adds the value to the options if they lack it. ipywidgets then chooses the first option."""
        options: list[Any] = [each if isinstance(each, tuple) else (str(each), each) for each in self.options]
        if all(value != known for _, known in options):
            self.options: Any = [*options, (self._text_of(value), value)]


class Dropdown(_Choice, widgets.Dropdown):
    pass


class Buttons(_Choice, widgets.ToggleButtons):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.style.button_width = "auto"


def button(description: str, action: Callable[[], object], primary: bool = False) -> widgets.Button:
    style = "primary" if primary else ""
    control = widgets.Button(description=description, button_style=style, layout={"width": "auto"})
    control.on_click(lambda _: action())
    return control


def checkbox(description: str, value: bool = False) -> widgets.Checkbox:
    return widgets.Checkbox(description=description, value=value, indent=False, **_COMPACT)


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children).add_class("plab-row")


def set_visible(widget: widgets.Widget, is_visible: bool) -> None:
    widget.layout.display = None if is_visible else "none"


class Message(widgets.HTML):
    """A line of text that answers the controls above it. `text` is what it says."""

    text = ""

    def tell(self, text: str, warning: str = "") -> None:
        """Shows a hint. A `warning` goes before it, and makes the whole line stand out."""
        self._show(f"{warning} {text}".strip(), 'class="plab-warning"' if warning else 'class="plab-hint"')

    def warn(self, text: str) -> None:
        self.tell("", text)

    def answer(self, text: str) -> None:
        self._show(text, 'class="plab-answer"')

    def refuse(self, text: str) -> None:
        self._show(text, 'class="plab-error" role="alert"')

    def clear(self) -> None:
        self.tell("")

    def _show(self, text: str, attributes: str) -> None:
        self.text, self.value = text, f"<div {attributes}>{escape(text)}</div>" if text else ""
