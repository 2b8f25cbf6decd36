"""Errors against the length of a sum, by cause and by GPU. The GEMM and Attention tabs both draw these.

`where` is the hover text's template for a position on the x axis, such as "K = %{x:,}".
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import pandas as pd

from .marks import NOT_IN_LEGEND, Spec, Ticks, label, line, points
from .panels import axis, percent_ticks
from .style import ACCUMULATION, CLIPPED, FLUSHED, SERIES, SMALL, TEXT, plain_text

GPU_SYMBOLS = "circle", "square-open", "triangle-down", "diamond-open", "cross"
# A line that several GPUs share takes the style of the first of them here.
GPU_LINES = dict(zip(("ada", "h100", "b200", "a100", "v100"), SERIES, strict=True))
ALIKE = 0.02  # GPUs whose errors differ by less than this share a label
LINE_HEIGHT = 0.08  # of a label, as a share of the panel's height
OFF_THE_AXIS = {0: " (exact)", math.inf: " (∞)"}


def error_axis(low: float, high: float) -> Spec:
    """Returns a logarithmic axis from 10 ** low to 10 ** high."""
    decades = range(math.floor(high), math.ceil(low) - 1, -math.ceil((high - low) / 6))
    ticks = percent_ticks(10.0**decade for decade in decades)
    return axis("", (low, high), ticks, type="log", tickfont=SMALL)  # larger ticks overrun the margin


def length_axis(title: str, lengths: pd.Index, ticks: Ticks, room: float) -> Spec:
    """Returns a logarithmic axis. `room` is the share to add on the right, for labels."""
    low, high = (math.log10(max(length, 1)) for length in lengths[[0, -1]])
    return axis(title, (low - 0.15, high + 0.15 + room * max(high - low, 0.3)), ticks, type="log")


def error_line(errors: pd.Series, where: str, name: str, color: str, symbol: str, **style: object) -> Spec:
    """Returns a line of errors. A logarithmic axis cannot show zero, so the legend then says "(none)"."""
    entry, marker = name if errors.any() else f"{name} (none)", {"symbol": symbol, "size": 7}
    return line(errors, color, entry, f"{name}: %{{y:.3g}} at {where}", marker, **style)


def real_line(errors: pd.Series, where: str, name: str, symbol: str = "star") -> Spec:
    """Returns the line of a real kernel."""
    stars = {"marker": {"symbol": symbol, "size": 11}}
    return error_line(errors, where, name, FLUSHED, symbol, dash="dot") | stars


def cause_lines(table: pd.DataFrame, where: str, causes: Mapping[str, Sequence[str]], y: Spec) -> list[Spec]:
    """Returns lines for `rel_error` and its causes. `causes` has each one's name, colour, symbol and dash."""
    total = error_line(table.rel_error, where, "total", TEXT, "circle", width=9)
    traces: list[Spec] = [total | {"opacity": 0.35}]
    for column, (name, color, symbol, dash) in causes.items():
        if column in table:
            traces.append(error_line(table[column], where, name, color, symbol, dash=dash))
            if 0 < table[column].max() < 10 ** y["range"][0]:
                traces[-1]["name"] += " (below the axis)"
    if lengths := table.index[table.rel_error == math.inf].tolist():
        heights, hover = [1.5] * len(lengths), f"overflowed at {where}"
        traces.append(points(lengths, heights, CLIPPED, "overflowed", hover, symbol="x", size=11))
    return traces


def _gpu_style(names: Sequence[str], chosen: str | None) -> tuple[str, str]:
    """Returns the GPUs' own colour and dash. Once a GPU is `chosen`, it alone is not grey."""
    if chosen is None:
        return next((style for gpu, style in GPU_LINES.items() if gpu in names), (TEXT, "solid"))
    return ACCUMULATION if chosen in names else TEXT, "solid"


def gpu_lines(table: pd.DataFrame, where: str, groups: Iterable[list[str]], chosen: str | None) -> list[Spec]:
    """Returns a line for each group of the table's columns, which are GPUs with the same errors."""
    traces = []
    for names, symbol in zip(groups, cycle(GPU_SYMBOLS)):
        (color, dash), name = _gpu_style(names, chosen), plain_text(", ".join(names))
        width = 1 if color == TEXT else 2.5
        drawn = error_line(table[names[0]], where, name, color, symbol, dash=dash, width=width)
        traces.append(drawn | NOT_IN_LEGEND)
    return traces


def gpu_labels(table: pd.DataFrame, y: Spec, chosen: str | None) -> list[Spec]:
    """Returns a label for the end of each line. None overlap.

    Lines that end together share a label, unless their own colours tell them apart.
    """

    def can_share(name: str, other: str) -> bool:
        if chosen is None:
            return table[name].equals(table[other])
        return table[name].iloc[-1] <= table[other].iloc[-1] * (1 + ALIKE)

    groups: list[tuple[float, list[str]]] = []
    for error, name in sorted((table[name].iloc[-1], name) for name in table):
        if not groups or not can_share(name, groups[-1][1][0]):
            groups.append((error, []))
        groups[-1][1].append(name)
    (low, high), labels, free_from = y["range"], [], 0.0
    for error, names in groups:
        names = sorted(names, key=list(table).index)
        lines = [plain_text(", ".join(names[start : start + 2])) for start in range(0, len(names), 2)]
        end = min((math.log10(error) - low) / (high - low), 0.95) if error else 0
        bottom = max(end - LINE_HEIGHT * len(lines) / 2, free_from)
        free_from = bottom + LINE_HEIGHT * len(lines)
        # Text takes the theme's colour, so a frame carries the line's.
        style = {"font": SMALL} if chosen else {"bordercolor": _gpu_style(names, None)[0], "borderwidth": 2}
        text, x = "<br>".join(lines) + OFF_THE_AXIS.get(error, ""), math.log10(max(table.index[-1], 1))
        labels.append(label(text, x, "left", bottom, xshift=8) | style)
    return labels
