"""A plotly figure that is redrawn in place.

plotly's own FigureWidget takes 3 s to import beside JupyterLab, sends 5 MB of plotly.js for every figure,
and answers each update with two messages of its own. This sends the library once and one message a redraw.
"""

import json
from functools import cache
from importlib.resources import files

import traitlets
from anywidget import AnyWidget

from ..figures.style import Spec

_ANNOUNCE = """
;globalThis.precisionLabPlotly = window.Plotly;
dispatchEvent(new Event("plab-plotly"));
export default {};
"""


class Assets(AnyWidget):
    """plotly.js, from the installed plotly package, and the explorer's styles. It shows nothing."""

    _esm = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8") + _ANNOUNCE
    _css = (files(__package__) / "explorer.css").read_text("utf-8")


assets = cache(Assets)


class Plot(AnyWidget):
    _esm = (files(__package__) / "plot.js").read_text("utf-8")
    spec = traitlets.Unicode().tag(sync=True)

    def draw(self, spec: Spec) -> None:
        self.spec = json.dumps(spec, separators=(",", ":"), allow_nan=False)
