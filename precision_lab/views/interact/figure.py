"""Bars and curves in the house style, for numbers of your own."""

import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd

from precision_lab.core.common import display
from ..shared.marks import Spec, finite, label, line, row_bars, row_notes, vertical_line
from ..shared.panels import Panel, axis, compose, row_axis
from ..shared.style import CLIPPED, ROUNDED, SERIES, TEXT, plain_text


def _axis(title: str, percent: bool = False, log: bool = False) -> Spec:
    scale = {"type": "log", "nticks": 6} if log else {}
    return axis(plain_text(title), tickformat=",.3~p" if percent else ",~g") | scale


def bars_figure(
    values: Mapping[Any, float] | pd.Series,
    title: str = "",
    unit: str = "",
    percent: bool = False,
    limit: float | None = None,
) -> Spec:
    """Returns a bar for each value, with its number. Those past `limit` are marked.

    An infinite bar fills the axis. A NaN has no size, and so no bar.
    """
    series = pd.Series(values, dtype=float)
    right = max(abs(value) for value in (*series, limit or 0, 0) if math.isfinite(value)) or 1
    lengths = series.fillna(0).clip(-right, right)
    colors = [CLIPPED if limit is not None and value > limit else ROUNDED for value in series]
    numbers = [display.percent(value) if percent else display.number(value, 4) for value in series]
    clear_of_the_limit = [limit if limit and 0 < limit - end < right / 8 else end for end in lengths.clip(0)]
    traces = [row_bars(lengths, colors), row_notes(numbers, 0) | {"x": clear_of_the_limit, "textfont": {}}]
    x = _axis(unit, percent) | {"range": [min([0, *lengths]) * 1.2, right * 1.2]}
    y = row_axis(series.index, range=[len(series) - 0.4, -0.9])
    shapes, labels = [], []
    if limit is not None:
        written = display.percent(limit) if percent else display.number(limit)
        shapes.append(vertical_line(limit, TEXT, "above", dash="dash"))
        labels.append(label(f" limit: {written} ", limit, "left" if limit < right * 0.9 else "right"))
    longest = max((len(str(name)) for name in series.index), default=0)
    panel = Panel(plain_text(title), traces, x, y, shapes, labels)
    return compose(panel, height=110 + 38 * len(series), l=20 + 8 * longest)


def curves_figure(
    table: pd.DataFrame, title: str = "", unit: str = "", percent: bool = False, log: str = ""
) -> Spec:
    """Returns a line for each column, against the index. `log` names the log axes: "x", "y" or "xy"."""
    hover, marker = "%{fullData.name}: %{y} at %{x}", {"size": 8} if len(table) <= 20 else None
    traces = [
        line(table[name], color, plain_text(name), hover, marker, dash=dash, width=3)
        for name, (color, dash) in zip(table, cycle(SERIES))
    ]
    x = _axis(table.index.name or "", log="x" in log)
    if len(table) <= 8:
        x["tickvals"] = finite(table.index)
    panel = Panel(plain_text(title), traces, x, _axis(unit, percent, log="y" in log))
    return compose(panel.at((0.02, 1)), height=320)
