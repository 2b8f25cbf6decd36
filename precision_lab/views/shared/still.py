"""What a saved notebook shows in place of a widget whose kernel is gone.

JupyterLab saves only a widget's id, and later prints "model not found" whatever else that output holds.
So a second output holds a still of the widget, which stays out of the page until that happens.
"""

import os
import threading
from collections.abc import Iterator
from html import escape

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from precision_lab.core.common.display import html_block, number
from .plot import Plot
from .scripted import source_of

NOTE = "This is a saved copy. Run the notebook's cells to use the controls."
PAUSE_SECONDS = 1.0  # the still is renewed once the widget rests, so that it never delays a redraw

# The rules are nested, so that those of an old notebook cannot restyle a live widget.
_STYLE = f"<style>.plab-still {{ {source_of('explorer.css', 'still.css')} }}</style>"
_SCRIPT = f"<script>{{ {source_of('page_plotly.js', 'still.js')} }}</script>"


def _on_show(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    """Yields the widget and those inside it, but no closed tab, folded section or outdated figure."""
    if widget.layout.display == "none" or "plab-stale" in widget._dom_classes:
        return
    yield widget
    children = getattr(widget, "children", ())
    if isinstance(widget, widgets.Tab | widgets.Accordion):
        children = [child for index, child in enumerate(children) if index == widget.selected_index]
    for child in children:
        yield from _on_show(child)


def _html(widget: widgets.Widget) -> str:
    """Returns the HTML of a figure, a text or a control's setting, and "" for any other widget."""
    if isinstance(widget, Plot):
        # In single quotes, JSON's many double quotes need no escaping.
        spec = escape(widget.spec, quote=False).replace("'", "&#39;")
        return f"<div data-figure='{spec}'></div>" if spec else ""
    if isinstance(widget, widgets.HTML):
        return f"<div>{widget.value}</div>"
    if isinstance(widget, widgets.Checkbox):
        setting = "yes" if widget.value else "no"
    elif isinstance(widget, widgets.FloatText):
        setting = number(widget.value, 12)
    else:
        setting = getattr(widget, "label", None) or ""
    if not setting:
        return ""
    name = f"{escape(widget.description)}: " if widget.description else ""
    return f'<span class="plab-setting">{name}<b>{escape(setting)}</b></span> '


class _Still:
    """The output that holds a box's still, and follows the box as it changes."""

    def __init__(self, box: widgets.Box) -> None:
        self._box, self._output = box, DisplayHandle()
        self._timer: threading.Timer | None = None
        self._output.display(self._take(), raw=True)

    def _take(self) -> dict[str, str]:
        shown = list(_on_show(self._box))
        for widget in shown:
            if isinstance(widget, widgets.Box | widgets.ValueWidget):  # not assets(), which outlives the box
                widget.observe(self._changed)  # a second call for the same widget adds nothing
        body = f'<p class="plab-saved">{NOTE}</p>{"".join(map(_html, shown))}'
        # A notebook that is not trusted loses the template tag and the script, and so shows the text.
        content = _STYLE + html_block(f'<div class="plab">{body}</div>')
        return {"text/html": f'<div class="plab-still"><template>{content}</template>{_SCRIPT}</div>'}

    def _changed(self, _: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(PAUSE_SECONDS, lambda: self._output.update(self._take(), raw=True))
        self._timer.daemon = True
        self._timer.start()


class BoxWithStill(widgets.VBox):
    """A box whose settings, text and figure can still be read when its notebook is opened again."""

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_() | {"text/plain": "[interactive figure]"}, raw=True)
        if "VOILA_REQUEST_URL" not in os.environ:  # a served page is never saved
            _Still(self)  # the widgets that it observes keep it alive
