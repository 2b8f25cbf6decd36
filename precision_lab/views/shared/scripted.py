"""Widgets with a script or styles of their own, which also work on a busy machine.

An anywidget whose script takes over 2 s to load drops every message from the kernel from then on.
So the anywidgets here never change, and all that does change belongs to an ordinary box.
"""

from functools import cache
from importlib.resources import files

import ipywidgets as widgets
import traitlets
from anywidget import AnyWidget

_RENDER_THE_BOX = """
export default {
  render: async ({ model, el }) => render(await model.widget_manager.get_model(model.get("box_id")), el),
};
"""


@cache
def source_of(*names: str) -> str:
    """Returns the text of these scripts or styles, which lie beside this file."""
    return "\n".join((files(__package__) / name).read_text("utf-8") for name in names)


class Assets(AnyWidget):
    """A widget that shows nothing, and brings the explorer's styles into the page."""

    _esm = "export default {};"
    _css = source_of("explorer.css")


assets = cache(Assets)


class _Script(AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    box_id = traitlets.Unicode().tag(sync=True)


class ScriptedBox(widgets.Box):
    """A box that is drawn by the function `render(model, el)` of its scripts. The model is the box's."""

    def __init__(self, *scripts: str) -> None:
        super().__init__(layout={"overflow": "visible"})
        self.children = [_Script(_esm=source_of(*scripts) + _RENDER_THE_BOX, box_id=self.model_id)]
