"""Colours, axes and the assembly of panels into a figure.

Panels are plain dicts, because validating a plotly figure takes longer than the ops it shows.
"""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from precision_lab.core.common.display import power

Spec = dict[str, Any]

# Okabe and Ito's palette, which colour-blind readers can tell apart. Each colour has one meaning.
CLIPPED, FLUSHED, ROUNDED, SUBNORMAL = "#D55E00", "#CC79A7", "#2A85C2", "#8CCBF0"
INPUT, ACCUMULATION, OUTPUT, SCALE = ROUNDED, "#E69F00", "#009E73", "#009E73"
TEXT, GRID, CLEAR = "#7F7F7F", "rgba(127,127,127,0.2)", "rgba(0,0,0,0)"  # these read on white and on black
# For lines that differ only in their name.
SERIES = [
    ("#2A85C2", "solid"),
    ("#E69F00", "dash"),
    ("#009E73", "dot"),
    ("#CC79A7", "dashdot"),
    ("#D55E00", "longdash"),
]

UNMEASURED_TICKS = {"ticklabeloverflow": "allow", "tickangle": 0}  # measuring labels is much of a redraw


class Panel(NamedTuple):
    """One pair of axes with its title and traces. `x` and `y` are plotly's settings for the axes."""

    title: str
    traces: list[Spec]
    x: Spec
    y: Spec
    shapes: Sequence[Spec] = ()  # in the x axis's units, from the panel's bottom to its top
    labels: Sequence[Spec] = ()  # likewise


Placed = tuple[Panel, tuple[float, float], tuple[float, float]]  # with its span across and up, from 0 to 1


def plain_text(text: str) -> str:
    """Returns a user's text, escaped so that plotly reads it neither as markup nor as a formula."""
    return escape(text, quote=False).replace("$", "&#36;")


def last_letters(text: str, longest: int) -> str:
    """Returns the text, cut from the left to at most `longest` letters with an ellipsis."""
    return text if len(text) <= longest else f"…{text[1 - longest :]}"


def finite(values: Iterable[float]) -> list[float | None]:
    """Returns the values as a list for JSON, with None in place of each NaN and infinity."""
    return [value if math.isfinite(value) else None for value in map(float, values)]


def power_of_two(exponent: int) -> str:
    return "1" if exponent == 0 else power(2, exponent)


def log2_ticks(low: float, high: float, count: int = 8) -> Spec:
    """Returns ticks for an axis that holds log2 of its values."""
    step = 2 ** math.ceil(math.log2(max((high - low) / count, 1)))
    ticks = list(range(math.ceil(low / step) * step, math.floor(high) + 1, step))
    return {"tickvals": ticks, "ticktext": list(map(power_of_two, ticks))}


def log2_axis(values: Any, ticks: int = 4) -> Spec:
    """Returns an axis for log2 of these values, with room around them."""
    logs = [log for log in log2(values) if log is not None] or [0.0]
    low, high = math.floor(min(logs)) - 1, math.ceil(max(logs)) + 1
    return {"range": [low, high], **log2_ticks(low, high, ticks)}


def log2(values: Any) -> list[float | None]:
    """Returns log2 of each value, with None where that is not finite."""
    with np.errstate(all="ignore"):
        return finite(np.log2(np.asarray(values, float)))


def compose(panels: Sequence[Placed], height: int) -> Spec:
    """Returns one figure, `height` pixels tall, that holds all the panels."""
    layout: Spec = {
        "template": "none",
        "height": height,
        "margin": {"l": 60, "r": 20, "t": 30, "b": 45, "autoexpand": False},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font": {"color": TEXT, "size": 13, "family": "system-ui, sans-serif"},
        "legend": {
            "orientation": "h",
            "x": 0.5,
            "xanchor": "center",
            "y": 0,
            "yanchor": "bottom",
            "yref": "container",
            "traceorder": "normal",
        },
        "modebar": {"bgcolor": CLEAR, "color": TEXT, "activecolor": ROUNDED, "orientation": "v"},
        "barmode": "stack",
        "uirevision": "keep the zoom",
        "shapes": [],
        "annotations": [],
    }
    data = []
    for position, (panel, across, up) in enumerate(panels):
        suffix = str(position + 1) if position else ""
        x, y = f"x{suffix}", f"y{suffix}"
        axis = {"gridcolor": GRID, "zeroline": False, **UNMEASURED_TICKS}
        layout[f"xaxis{suffix}"] = {**axis, "domain": across, "anchor": y, **panel.x}
        layout[f"yaxis{suffix}"] = {**axis, "domain": up, "anchor": x, **panel.y}
        data += [{**trace, "xaxis": x, "yaxis": y} for trace in panel.traces]
        references = {"xref": x, "yref": f"{y} domain"}
        layout["shapes"] += [
            {**references, "y0": 0, "y1": 1, "layer": "below", **shape} for shape in panel.shapes
        ]
        title = {
            "text": f"<b>{panel.title}</b>",
            "xref": f"{x} domain",
            "x": 0,
            "xanchor": "left",
            "yanchor": "bottom",
        }
        for label in title, *panel.labels:
            layout["annotations"].append(
                {**references, "y": 1, "yanchor": "top", "showarrow": False, **label}
            )
    if any(trace.get("showlegend", True) for trace in data):
        layout["margin"]["b"] = 80
    return {"data": data, "layout": layout}


def alone(panel: Panel, height: int = 360, left: float = 0.0) -> Spec:
    """Returns a figure of one panel. `left` is the share of the width to leave free for labels."""
    return compose([(panel, (left, 1), (0, 1))], height)


def blank(height: int) -> Spec:
    """Returns an empty figure, for a view that has nothing to draw yet."""
    spec = compose([], height)
    spec["layout"] |= {"xaxis": {"visible": False}, "yaxis": {"visible": False}}
    return spec


def with_legend_at(right: float, bottom: float, spec: Spec) -> Spec:
    """Returns the figure with its legend moved among the panels.

    Under a tall figure, the legend can be out of sight.
    """
    position = {"x": right, "xanchor": "right", "y": bottom, "yref": "paper", "font": {"size": 12}}
    spec["layout"]["legend"] |= position
    return spec


def forget_zoom_with(zoom_key: str, spec: Spec) -> Spec:
    """Returns the figure with axes that keep a zoom until `zoom_key` or their own range changes."""
    axes = {
        name: axis | {"uirevision": f"{zoom_key} {axis.get('range')}"}
        for name, axis in spec["layout"].items()
        if name.startswith(("xaxis", "yaxis"))
    }
    return spec | {"layout": spec["layout"] | axes}


def text_column(notes: Sequence[str], x: float) -> Spec:
    """Returns a trace that writes a note, starting at x, on each row of horizontal bars."""
    return {
        "type": "scatter",
        "mode": "text",
        "y": list(range(len(notes))),
        "x": [x] * len(notes),
        "text": [f"  {plain_text(note)}" for note in notes],
        "textposition": "middle right",
        "textfont": {"color": TEXT, "size": 12},
        "cliponaxis": False,
        "hoverinfo": "skip",
        "showlegend": False,
    }


def row_axis(labels: Sequence[str]) -> Spec:
    """Returns the y axis of horizontal bars, with the first label at the top."""
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": list(labels),
        "range": [len(labels) - 0.4, -0.6],
        "showgrid": False,
    }


def vertical_line(x: float, **style: object) -> Spec:
    """Returns a shape for `Panel.shapes`, from the panel's bottom to its top."""
    return {"type": "line", "x0": x, "x1": x, "line": style}


def axis_title(text: str) -> Spec:
    return {"title": {"text": text, "standoff": 8, "font": {"size": 12}}}
