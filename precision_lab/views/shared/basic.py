"""Bars and curves in the house style, for numbers of your own."""

import math
from itertools import cycle

import pandas as pd

from precision_lab.core.common import display
from .style import CLIPPED, ROUNDED, SERIES, TEXT, Panel, Spec, axis_title, finite, plain_text, vertical_line


def _axis(title: str, percent: bool, log: bool) -> Spec:
    axis: Spec = {"tickformat": ",.3~p" if percent else ",~g", **axis_title(plain_text(title))}
    if log:
        axis |= {"type": "log", "nticks": 6}
    return axis


def bars_panel(values: pd.Series, title: str, unit: str, percent: bool, limit: float | None) -> Panel:
    """Returns a bar for each value, with its number, so that a tiny or non-finite value still reads.

    An infinite bar fills the axis. A NaN has no size, and so no bar.
    """
    sizes = [abs(value) for value in (*values, limit or 0) if math.isfinite(value)]
    right = max(sizes, default=0) or 1
    labels = [f" {display.percent(value) if percent else display.number(value, 4)}" for value in values]
    bars: Spec = {
        "type": "bar",
        "orientation": "h",
        "x": values.fillna(0).clip(-right, right).tolist(),
        "y": list(range(len(values))),
        "hoverinfo": "skip",
        "marker": {
            "color": [CLIPPED if limit is not None and value > limit else ROUNDED for value in values]
        },
        "showlegend": False,
    }
    ends = [max(end, 0) for end in bars["x"]]
    clear_of_the_limit = [limit if limit and 0 < limit - end < right / 8 else end for end in ends]
    text = {
        "type": "scatter",
        "mode": "text",
        "text": labels,
        "textposition": "middle right",
        "x": clear_of_the_limit,
        "y": bars["y"],
        "hoverinfo": "skip",
        "showlegend": False,
    }
    traces = [bars, text]
    names = [f"{plain_text(str(name))} " for name in values.index]
    y = {"tickvals": bars["y"], "ticktext": names, "range": [len(values) - 0.4, -0.9], "showgrid": False}
    x = {
        "range": [min([0, *bars["x"]]) * 1.2, right * 1.2],
        **_axis(unit, percent, log=False),
    }
    if limit is None:
        return Panel(plain_text(title), traces, x, y)
    line = vertical_line(limit, color=TEXT, dash="dash") | {"layer": "above"}
    written = display.percent(limit) if percent else display.number(limit)
    label = {"text": f" limit: {written} ", "x": limit, "xanchor": "left" if limit < right * 0.9 else "right"}
    return Panel(plain_text(title), traces, x, y, [line], [label])


def curves_panel(table: pd.DataFrame, title: str, unit: str, percent: bool, log: str) -> Panel:
    traces = [
        {
            "type": "scatter",
            "mode": "lines+markers" if len(table) <= 20 else "lines",
            "name": plain_text(str(name)),
            "x": finite(table.index),
            "y": finite(table[name]),
            "line": {"color": color, "dash": dash, "width": 3},
            "marker": {"size": 8},
        }
        for name, (color, dash) in zip(table, cycle(SERIES))
    ]
    x = _axis(str(table.index.name or ""), percent=False, log="x" in log)
    if len(table) <= 8:
        x["tickvals"] = finite(table.index)
    return Panel(plain_text(title), traces, x, _axis(unit, percent, log="y" in log))
