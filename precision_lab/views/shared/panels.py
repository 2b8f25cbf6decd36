"""Axes, panels, and their assembly into a figure."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from precision_lab.core.common.display import percent
from .marks import UNMEASURED_TICKS, Spec, Ticks, label, tick_marks
from .style import CLEAR, GRID, ROUNDED, SMALL, TEXT, plain_text, power_of_two

Span = tuple[float, float]
LEGEND_MARGIN = 80  # pixels under a figure that has a legend
_LEGEND = {"orientation": "h", "traceorder": "normal", "yref": "container"}
_LEGEND_BELOW = {"x": 0.5, "xanchor": "center", "y": 0, "yanchor": "bottom"}


class Panel(NamedTuple):
    """One pair of axes with its title and traces. `x` and `y` are plotly's settings for the axes."""

    title: str
    traces: list[Spec]
    x: Spec
    y: Spec
    shapes: Sequence[Spec] = ()  # in the x axis's units, and from 0 to 1 upwards unless their "yref" is "y"
    labels: Sequence[Spec] = ()
    across: Span = (0, 1)
    up: Span = (0, 1)

    def at(self, across: Span = (0, 1), up: Span = (0, 1)) -> "Panel":
        """Returns the panel in this part of its figure, whose sides run from 0 to 1."""
        return self._replace(across=across, up=up)


def axis(title: str = "", span: Span | None = None, ticks: Ticks | None = None, **settings: Any) -> Spec:
    if title:
        settings["title"] = {"text": title, "standoff": 8, "font": SMALL}
    if span:
        settings["range"] = list(span)
    return settings if ticks is None else settings | tick_marks(ticks)


def row_axis(names: Iterable[str], chosen: int | None = None, **settings: Any) -> Spec:
    """Returns a y axis with a row for each name, from the top down. The `chosen` row stands out."""
    ticks = dict(enumerate(map(plain_text, names)))
    if chosen is not None:
        ticks[chosen] = f"<b>▸ {ticks[chosen]}</b>"
    return axis("", (len(ticks) - 0.4, -0.6), ticks, showgrid=False, ticklabelstandoff=4) | settings


def percent_ticks(fractions: Iterable[float]) -> Ticks:
    return {fraction: percent(fraction) for fraction in fractions}


def log2(values: Any) -> Any:
    """Returns log2 of an array or a series, with no warning for values that have none."""
    with np.errstate(all="ignore"):
        return np.log2(values.astype(float))


def log2_ticks(low: float, high: float, count: int = 8) -> Ticks:
    """Returns ticks for an axis that holds log2 of its values."""
    step = 2 ** math.ceil(math.log2(max((high - low) / count, 1)))
    return {at: power_of_two(at) for at in range(math.ceil(low / step) * step, math.floor(high) + 1, step)}


def log2_axis(traces: Iterable[Spec], ticks: int = 4) -> Spec:
    """Returns the y axis for traces that hold log2 of their values, with room around them."""
    logs = [log for trace in traces for log in trace["y"] if log is not None] or [0.0]
    low, high = math.floor(min(logs)) - 1, math.ceil(max(logs)) + 1
    return axis("", (low, high), log2_ticks(low, high, ticks))


def legend_at(right: float, bottom: float) -> Spec:
    """Returns settings that move a legend among the panels. Under a tall figure it can be out of sight."""
    return {"x": right, "xanchor": "right", "y": bottom, "yref": "paper", "font": SMALL}


def compose(*panels: Panel, height: int = 360, legend: Spec | None = None, **margin: int) -> Spec:
    """Returns one figure of all the panels. Its height and its margins l, r, t and b are in pixels."""
    data, shapes, labels = [], [], []
    axes: Spec = {"xaxis": {"visible": False}, "yaxis": {"visible": False}}  # for a figure with no panel
    for position, panel in enumerate(panels):
        suffix = str(position + 1) if position else ""
        x, y = f"x{suffix}", f"y{suffix}"
        style = {"gridcolor": GRID, "zeroline": False, **UNMEASURED_TICKS}
        axes[f"xaxis{suffix}"] = style | {"domain": panel.across, "anchor": y} | panel.x
        axes[f"yaxis{suffix}"] = style | {"domain": panel.up, "anchor": x} | panel.y
        data += [trace | {"xaxis": x, "yaxis": y} for trace in panel.traces]
        for shape in panel.shapes:
            references = {"xref": x, "yref": y if "yref" in shape else f"{y} domain"}
            shapes.append({"y0": 0, "y1": 1, "layer": "below"} | shape | references)
        title = label(f"<b>{panel.title}</b>", 0, "left", bottom=1, xref=f"{x} domain")
        labels += [{"xref": x, "yref": f"{y} domain"} | each for each in (title, *panel.labels)]
    bottom = LEGEND_MARGIN if any(trace.get("showlegend", True) for trace in data) else 45
    layout = {
        "template": "none",
        "height": height,
        "margin": {"l": 60, "r": 20, "t": 30, "b": bottom, "autoexpand": False} | margin,
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font": {"color": TEXT, "size": 13, "family": "system-ui, sans-serif"},
        "legend": _LEGEND | _LEGEND_BELOW | (legend or {}),
        "modebar": {"bgcolor": CLEAR, "color": TEXT, "activecolor": ROUNDED, "orientation": "v"},
        "barmode": "stack",
        "uirevision": "keep the zoom",
        "shapes": shapes,
        "annotations": labels,
    }
    return {"data": data, "layout": layout | axes}
