"""Compact controls, and changes to a control that has been built."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets


def _compact() -> dict[str, Any]:
    return {"layout": {"width": "auto"}, "style": {"description_width": "initial"}}


def dropdown(description: str, options: Any, value: Any = None) -> widgets.Dropdown:
    chosen = {} if value is None else {"value": value}
    return widgets.Dropdown(description=description, options=options, **chosen, **_compact())


def buttons(
    description: str, options: Any, value: Any, tooltips: Sequence[str] = ()
) -> widgets.ToggleButtons:
    control = widgets.ToggleButtons(
        description=description, options=options, value=value, tooltips=tooltips, **_compact()
    )
    control.style.button_width = "auto"
    return control


def button(description: str, action: Callable[[], object], primary: bool = False) -> widgets.Button:
    control = widgets.Button(
        description=description, button_style="primary" if primary else "", layout={"width": "auto"}
    )
    control.on_click(lambda _: action())
    return control


def checkbox(description: str, value: bool = False) -> widgets.Checkbox:
    return widgets.Checkbox(description=description, value=value, indent=False, **_compact())


def slider(description: str, options: Any, value: Any) -> widgets.SelectionSlider:
    return widgets.SelectionSlider(
        description=description, options=options, value=value, style={"description_width": "initial"}
    )


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children).add_class("plab-row")


def set_visible(widget: widgets.Widget, is_visible: bool) -> None:
    widget.layout.display = None if is_visible else "none"


def offer(control: Any, label: str, value: Any) -> None:
    """Adds the value to a dropdown or a row of buttons, unless it is there. The selection stays."""
    options = [option if isinstance(option, tuple) else (str(option), option) for option in control.options]
    if all(value != known for _, known in options):
        chosen = control.value
        with control.hold_trait_notifications():
            control.options = [*options, (label, value)]
        control.value = chosen
