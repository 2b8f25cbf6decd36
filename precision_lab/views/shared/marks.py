"""What is drawn in a panel: traces, shapes and labels.

They are plotly's plain dicts, because validating a plotly figure takes longer than the ops it shows.
A trace is in the legend if it has a `name`. Its `hover` is a text for each point, one plotly template for all
of them, or None, which also lets clicks through to what lies beneath.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from .style import SMALL, TEXT, plain_text

Spec = dict[str, Any]
Hover = str | Sequence[Any] | None
Ticks = Mapping[Any, str]  # each tick's text, by its position

NOT_IN_LEGEND = {"showlegend": False}
UNMEASURED_TICKS = {"ticklabeloverflow": "allow", "tickangle": 0}  # measuring labels is much of a redraw


def finite(values: Iterable[float]) -> list[float | None]:
    """Returns the values as a list for JSON, with None in place of each NaN and infinity."""
    return [value if math.isfinite(value) else None for value in map(float, values)]


def tick_marks(ticks: Ticks) -> Spec:
    return {"tickvals": finite(ticks), "ticktext": list(ticks.values())}


def trace(kind: str, name: str = "", hover: Hover = None, **settings: Any) -> Spec:
    settings |= {"name": name} if name else NOT_IN_LEGEND
    if hover is None:
        settings["hoverinfo"] = "skip"
    elif isinstance(hover, str):
        settings["hovertemplate"] = f"{hover}<extra></extra>"
    else:
        settings |= {"text" if kind == "heatmap" else "hovertext": list(hover), "hoverinfo": "text"}
    return {"type": kind, **settings}


def line(
    values: pd.Series,
    color: str,
    name: str = "",
    hover: Hover = None,
    marker: Spec | None = None,
    **style: Any,
) -> Spec:
    """Returns a line of the values against their index. It has a gap where one is not finite."""
    drawn = {"mode": "lines+markers", "marker": marker} if marker else {"mode": "lines"}
    x, y = finite(values.index), finite(values)
    return trace("scatter", name, hover, x=x, y=y, line={"color": color, **style}, **drawn)


def points(
    x: Iterable[float], y: Iterable[float], color: str, name: str = "", hover: Hover = None, **marker: Any
) -> Spec:
    marker["color"] = color
    return trace("scatter", name, hover, mode="markers", x=finite(x), y=finite(y), marker=marker)


def row_bars(
    lengths: Iterable[float], color: str | list[str], name: str = "", hover: Hover = None, **marker: Any
) -> Spec:
    """Returns a horizontal bar for each row of a `row_axis`."""
    x, marker["color"] = finite(lengths), color
    return trace("bar", name, hover, orientation="h", x=x, y=list(range(len(x))), marker=marker)


def row_notes(notes: Sequence[str], x: float) -> Spec:
    """Returns a trace that writes a note, starting at x, on each row of a `row_axis`."""
    position = {"x": [x] * len(notes), "y": list(range(len(notes))), "textposition": "middle right"}
    text = [f"  {plain_text(note)}" for note in notes]
    font = SMALL | {"color": TEXT}
    return trace("scatter", mode="text", text=text, textfont=font, cliponaxis=False) | position


def colorbar(ticks: Ticks | None = None, **settings: Any) -> Spec:
    style = {"thickness": 10, "outlinewidth": 0, "x": 1, **UNMEASURED_TICKS}
    return style | (tick_marks(ticks) if ticks else {}) | settings


def heatmap(
    rows: Iterable[Iterable[float]],
    limits: tuple[float, float],
    colorscale: Any,
    hover: Hover,
    **settings: Any,
) -> Spec:
    """Returns a map whose colours span `limits`, with a gap for each NaN. Give a `colorbar` to show one."""
    settings |= {"z": [finite(row) for row in rows], "zmin": limits[0], "zmax": limits[1]}
    settings |= {"colorscale": colorscale, "showscale": "colorbar" in settings, "hoverongaps": False}
    return trace("heatmap", hover=hover, **settings)


def vertical_line(x: float, color: str, layer: str = "below", **style: Any) -> Spec:
    """Returns a shape from the panel's bottom to its top."""
    return {"type": "line", "x0": x, "x1": x, "layer": layer, "line": {"color": color, **style}}


def zone(start: float, stop: float, color: str, opacity: float) -> Spec:
    """Returns a shape that shades a span of the x axis."""
    return {
        "type": "rect",
        "x0": start,
        "x1": stop,
        "fillcolor": color,
        "opacity": opacity,
        "line": {"width": 0},
    }


def label(text: str, x: float, side: str = "center", bottom: float | None = None, **settings: Any) -> Spec:
    """Returns text that has its `side` at x. It hangs from the panel's top, unless its `bottom` is given."""
    height = {"y": 1, "yanchor": "top"} if bottom is None else {"y": bottom, "yanchor": "bottom"}
    return {"text": text, "x": x, "xanchor": side, "align": side, "showarrow": False, **height, **settings}
