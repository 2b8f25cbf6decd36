"""A plotly figure that is redrawn in place.

plotly's own FigureWidget takes 3 s to import beside JupyterLab, sends 5 MB of plotly.js for every figure,
and answers each update with two messages of its own. This uses the plotly.js that the page already has,
and sends one message a redraw.
"""

import json
from collections.abc import Callable
from typing import Any

import traitlets
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from .marks import Spec
from .scripted import ScriptedBox


class Plot(ScriptedBox):
    """A figure that reports each click by calling `clicked`.

    A click on a heatmap gives `{x, y, trace}`. One on a point whose `customdata` is an integer gives
    `{point}`.
    """

    spec = traitlets.Unicode().tag(sync=True)
    plotly_version = traitlets.Unicode(get_plotlyjs_version()).tag(sync=True)

    def __init__(self, clicked: Callable[[dict[str, Any]], None]) -> None:
        super().__init__("page_plotly.js", "plot.js")
        self._clicked = clicked
        self.on_msg(self._received)

    def draw(self, spec: Spec, zoom_key: str = "") -> Spec:
        """Returns the figure as drawn: an axis keeps a zoom until `zoom_key` or its own range changes."""
        axes = {
            name: axis | {"uirevision": f"{zoom_key} {axis.get('range')}"}
            for name, axis in spec["layout"].items()
            if name.startswith(("xaxis", "yaxis"))
        }
        spec = spec | {"layout": spec["layout"] | axes}
        self.spec = json.dumps(spec, separators=(",", ":"), allow_nan=False)
        return spec

    def _received(self, _: Any, message: dict[str, Any], __: Any) -> None:
        if "needs_plotly" in message:
            self.send({}, [get_plotlyjs().encode()])
        else:
            self._clicked(message)
