"""Widgets that need no kernel: every setting is drawn beforehand, and `pages.js` shows the chosen one."""

import itertools
import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from IPython import get_ipython
from IPython.display import HTML, display

from precision_lab.views.interact.widget import FunctionView, option_label
from precision_lab.views.number_line.widget import NumberLine

LessonView = NumberLine | FunctionView


def stored_states(controls: str, states: Mapping[str, Mapping[str, Any]]) -> str:
    """Returns the HTML of a widget that shows one of its states, each a sentence, a spec and a detail.

    A state's key is the position of each control's choice, joined by commas.
    """
    data = json.dumps(states, separators=(",", ":")).replace("<", "\\u003c")  # or it could end its script
    return (
        f'<div class="static-widget"><form>{controls}</form><p class="sentence"></p>'
        '<div class="figure"></div><div class="detail"></div>'
        f'<script type="application/json">{data}</script></div>'
    )


def _buttons(name: str, control: Any, choices: Sequence[Any]) -> str:
    def label(value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        return option_label(value)

    buttons = "".join(
        f'<label><input type="radio" name="{escape(name)}" value="{at}"'
        f"{' checked' if value == control.value else ''}><span>{escape(label(value))}</span></label>"
        for at, value in enumerate(choices)
    )
    return f"<fieldset><legend>{escape(control.description)}</legend>{buttons}</fieldset>"


def with_every_setting(view: LessonView) -> str:
    """Returns the view as HTML that holds its drawing for every combination of the choices."""
    choices = view.choices
    controls = "".join(_buttons(name, view.controls[name], values) for name, values in choices.items())
    states = {}
    for chosen in itertools.product(*map(enumerate, choices.values())):
        view.set(**{name: value for name, (_, value) in zip(choices, chosen, strict=True)})
        if view.error:
            raise ValueError(view.error)
        key = ",".join(str(at) for at, _ in chosen)
        states[key] = {"sentence": view.sentence, "spec": view.spec, "detail": view.as_html()}
    return stored_states(controls, states)


def replace_live_widgets() -> None:
    """Makes the lessons' widgets display as static HTML, for the rest of this kernel's life."""
    formatter = get_ipython().display_formatter.ipython_display_formatter
    for kind in NumberLine, FunctionView:
        formatter.for_type(kind, lambda view: display(HTML(with_every_setting(view))))
