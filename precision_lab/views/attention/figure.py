"""Panels about attention."""

import math
from itertools import cycle

import pandas as pd

from precision_lab.core.common.display import percent
from precision_lab.core.ops.casts.quantize import Quantized
from ..gemm.figure import GPU_LINES, GPU_SYMBOLS, error_line, off_axis_note
from ..shared.style import (
    ACCUMULATION,
    CLIPPED,
    FLUSHED,
    GRID,
    INPUT,
    OUTPUT,
    SUBNORMAL,
    TEXT,
    Panel,
    Placed,
    Spec,
    axis_title,
    compose,
    log2_ticks,
    plain_text,
)
from ..tensor.figure import has_one_range, magnitudes_panel

CAUSES = {
    "cache_error": ("KV cache", INPUT, "cross", "dashdot"),
    "qk_error": ("Q and K", INPUT, "circle", "solid"),
    "v_error": ("V", INPUT, "triangle-up-open", "dash"),
    "p_error": ("P", SUBNORMAL, "triangle-down", "solid"),
    "accumulation_error": ("accumulation", ACCUMULATION, "square", "solid"),
    "output_error": ("output", OUTPUT, "diamond", "solid"),
}
REAL_SYMBOLS = "star", "star-open", "asterisk-open"
LOWEST, HIGHEST = -4.3, 0.4  # log10 of the errors shown, unless a total lies beyond
ALIKE = 0.02  # GPUs whose errors differ by less than this share a label


def _error_axis(totals: pd.DataFrame | pd.Series) -> Spec:
    logs = [math.log10(error) for error in totals.to_numpy().ravel() if 0 < error < math.inf]
    low = min([LOWEST, *(log - 0.3 for log in logs)])
    high = max([HIGHEST, *(log + 0.3 for log in logs)])
    decades_per_tick = math.ceil((high - low) / 6)
    ticks = [10.0**decade for decade in range(math.floor(high), math.ceil(low) - 1, -decades_per_tick)]
    labels = {"tickvals": ticks, "ticktext": list(map(percent, ticks)), "tickfont": {"size": 12}}
    return {"type": "log", "range": [low, high], **labels}


def _keys_axis(lengths: pd.Index, room: float = 0.0) -> Spec:
    """Returns the axis of context lengths. `room` is the share to add on the right, for labels."""
    low, high = (math.log10(length) for length in lengths[[0, -1]])
    ticks = [lengths[-1]]
    for length in reversed(lengths[:-1]):
        if math.log10(ticks[-1] / length) > (high - low) / 4.5:
            ticks.append(length)
    return {
        "type": "log",
        "range": [low - 0.15, high + 0.15 + room * max(high - low, 0.3)],
        "tickvals": list(map(int, ticks)),
        "ticktext": [f"{tick:,}" if tick % 1024 else f"{tick // 1024}k" for tick in ticks],
        **axis_title("keys"),
    }


def _line(errors: pd.Series, name: str, color: str, symbol: str, **line: object) -> Spec:
    hover = f"{name}: %{{y:.3g}} at %{{x:,}} keys<extra></extra>"
    return error_line(errors, name, color, symbol, **line) | {"hovertemplate": hover}


def _repeated_zone(lengths: pd.Index, own_keys: int | None) -> tuple[list[Spec], list[Spec]]:
    """Returns the shapes and labels that shade the lengths at which the head's own keys repeat."""
    if own_keys is None or own_keys >= lengths[-1]:
        return [], []
    zone = {"type": "rect", "x0": own_keys, "x1": int(lengths[-1]), "fillcolor": GRID, "opacity": 0.5}
    label = {"text": "repeated", "x": math.log10(own_keys), "xanchor": "left", "font": {"size": 12}}
    return [zone | {"line": {"width": 0}}], [label]


def causes_panel(table: pd.DataFrame, own_keys: int | None = None) -> Panel:
    """Returns the error from each cause against the context's length, shaded beyond `own_keys`."""
    y = _error_axis(table.rel_error)
    total = _line(table.rel_error, "total", TEXT, "circle", width=9) | {"opacity": 0.35}
    traces, floor = [total], 10 ** y["range"][0]
    for column, (name, color, symbol, dash) in CAUSES.items():
        if column in table:
            line = _line(table[column], name, color, symbol, dash=dash)
            if 0 < table[column].max() < floor:
                line["name"] += " (below the axis)"
            traces.append(line)
    if overflowed := table.index[table.rel_error == math.inf].tolist():
        marks = {"type": "scatter", "mode": "markers", "name": "overflowed", "hoverinfo": "x+name"}
        position = {"x": overflowed, "y": [1.5] * len(overflowed)}
        traces.append(marks | position | {"marker": {"symbol": "x", "size": 11, "color": CLIPPED}})
    shapes, labels = _repeated_zone(table.index, own_keys)
    return Panel("Error by cause", traces, _keys_axis(table.index), y, shapes, labels)


def _end_labels(table: pd.DataFrame, y: Spec) -> list[Spec]:
    """Returns a label for each line's end. Lines that end together share one, and none overlap."""
    low, high = y["range"]
    groups: list[tuple[float, list[str]]] = []
    for name, error in table.iloc[-1].sort_values(kind="stable").items():
        if not groups or error > groups[-1][0] * (1 + ALIKE):
            groups.append((error, []))
        groups[-1][1].append(plain_text(str(name)))
    labels, free_from, line_height = [], 0.0, 0.075
    for error, names in groups:
        names.sort(key=lambda name: name != "IEEE")
        lines = [", ".join(names[start : start + 2]) for start in range(0, len(names), 2)]
        end = min((math.log10(error) - low) / (high - low), 0.95) if error else 0
        bottom = max(end - line_height * len(lines) / 2, free_from)
        free_from = bottom + line_height * len(lines)
        text = "<br>".join(lines) + off_axis_note(error)
        position = {"x": math.log10(table.index[-1]), "y": bottom, "xanchor": "left", "yanchor": "bottom"}
        labels.append({"text": text, **position, "xshift": 6, "align": "left", "font": {"size": 12}})
    return labels


def gpus_panel(
    table: pd.DataFrame,
    chosen: str | None = None,
    real: pd.DataFrame | None = None,
    own_keys: int | None = None,
) -> Panel:
    """Returns the total error on each GPU against the context's length.

    Each line has a colour of its own, unless one column is `chosen`. The others are then grey.
    """
    traces = []
    for name, symbol in zip(table, cycle(GPU_SYMBOLS)):
        if chosen is None:
            color, dash = GPU_LINES.get(name, (TEXT, "solid"))
        else:
            color = ACCUMULATION if name == chosen else TEXT
            dash = "solid"
        width = 1 if color == TEXT else 2.5
        line = _line(table[name], plain_text(name), color, symbol, dash=dash, width=width)
        traces.append(line | {"showlegend": False})
    if real is not None:
        for name, symbol in zip(real, REAL_SYMBOLS, strict=False):
            line = _line(real[name], f"real {name}, {real.attrs['format']}", FLUSHED, symbol, dash="dot")
            traces.append(line | {"marker": {"symbol": symbol, "size": 11}})
    y = _error_axis(pd.concat([table, real], axis=1))
    shapes, labels = _repeated_zone(table.index, own_keys)
    x = _keys_axis(table.index, 0.5)
    return Panel("Total error on each GPU", traces, x, y, shapes, labels + _end_labels(table, y))


def probabilities_panel(p: Quantized) -> Panel:
    """Returns the histogram of P's magnitudes, with labels that fit a narrow panel."""
    panel = magnitudes_panel(p)
    title = "Counts of P"
    if has_one_range(p):
        title += f" in {plain_text(p.scheme.format.name)}'s range"
    low, high = panel.x["range"]
    labels = [label | {"font": {"size": 11}} for label in panel.labels]
    x, y = panel.x | log2_ticks(low, high, 5), panel.y | axis_title("")
    return panel._replace(title=title, x=x, y=y, labels=labels)


def overview(causes: Panel, gpus: Panel, probabilities: Panel | None) -> Spec:
    """Returns the figure of the explorer's Attention tab."""
    placed: list[Placed] = [(causes, (0, 0.47), (0, 1)), (gpus, (0.55, 1), (0, 1))]
    if probabilities:
        placed = [
            (causes, (0, 0.25), (0, 1)),
            (gpus, (0.315, 0.61), (0, 1)),
            (probabilities, (0.675, 1), (0, 1)),
        ]
    spec = compose(placed, 305)
    spec["layout"]["legend"] |= {"x": 0, "xanchor": "left", "font": {"size": 12}}
    in_legend = [trace for trace in spec["data"] if trace.get("showlegend", True)]
    if len(in_legend) > 7:  # the legend takes two lines
        spec["layout"]["margin"]["b"] += 20
    return spec
