"""Panels about a matrix product."""

import math
from itertools import cycle

import pandas as pd

from precision_lab.core.common.display import percent
from precision_lab.core.ops.products.explain_step import StepExplanation
from ..shared.style import (
    ACCUMULATION,
    CLIPPED,
    FLUSHED,
    INPUT,
    OUTPUT,
    SERIES,
    TEXT,
    Panel,
    Placed,
    Spec,
    axis_title,
    compose,
    finite,
    plain_text,
    with_legend_at,
)
from .step_figure import step_panel

STAGES = {
    "input_error": ("inputs", INPUT, "circle"),
    "accumulation_error": ("accumulation", ACCUMULATION, "square"),
    "output_error": ("output", OUTPUT, "diamond"),
}
GPU_SYMBOLS = "circle", "square-open", "triangle-down", "diamond-open", "cross"
# A line that several GPUs share takes the style of the first of them here.
GPU_LINES = dict(zip(("ada", "h100", "b200", "a100", "v100"), SERIES, strict=True))
LOWEST, HIGHEST = -8.5, 0.5  # log10 of the errors shown
ERROR_AXIS: Spec = {
    "type": "log",
    "range": [LOWEST, HIGHEST],
    "tickvals": [10.0**e for e in range(-8, 1, 2)],
    "ticktext": [percent(10.0**e) for e in range(-8, 1, 2)],
    "tickfont": {"size": 12},  # at any larger size they overrun the margin
}


def error_line(errors: pd.Series, name: str, color: str, symbol: str, **line: object) -> Spec:
    """Returns a trace of an error against K. A log axis cannot show zero, so the legend says "(none)"."""
    is_all_zero = len(errors) > 0 and not errors.any()
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": f"{name} (none)" if is_all_zero else name,
        "x": errors.index.tolist(),
        "y": finite(errors),
        "line": {"color": color, **line},
        "marker": {"symbol": symbol, "size": 7},
        "hovertemplate": f"{name}: %{{y:.3g}} at K = %{{x:,}}<extra></extra>",
    }


def off_axis_note(error: float) -> str:
    """Returns what to add to the label of a line that ends where a log axis cannot show it."""
    return {0: " (exact)", math.inf: " (∞)"}.get(error, "")


def _k_axis(lengths: pd.Index, room: float = 0.0) -> Spec:
    """Returns the axis of the sums' lengths. `room` is the share to add on the right, for labels."""
    first_and_last = lengths[[0, -1]] if len(lengths) else (16, 1024)
    low, high = (math.log10(max(k, 1)) for k in first_and_last)
    ticks = [4**e for e in range(16) if low <= math.log10(4**e) <= high] or lengths.tolist()
    span = [low - 0.1, high + 0.1 + room * max(high - low, 0.3)]
    return {
        "type": "log",
        "range": span,
        "tickvals": ticks,
        "tickformat": ",d",
        **axis_title("K, the terms in each sum"),
    }


def stages_panel(table: pd.DataFrame) -> Panel:
    """Returns the error from the inputs, the accumulation and the output, against K."""
    total = error_line(table.rel_error, "total", TEXT, "circle", width=9) | {"mode": "lines", "opacity": 0.35}
    overflowed = table.index[table.rel_error == math.inf].tolist()
    marks = {
        "type": "scatter",
        "mode": "markers",
        "name": "overflowed",
        "x": overflowed,
        "y": [2] * len(overflowed),
        "marker": {"symbol": "x", "size": 11, "color": CLIPPED},
        "hovertemplate": "overflowed at K = %{x:,}<extra></extra>",
    }
    lines = [error_line(table[column], *style) for column, style in STAGES.items()]
    return Panel("Error against float64, by cause", [total, *lines, marks], _k_axis(table.index), ERROR_AXIS)


def _real_line(values: pd.Series) -> Spec:
    return error_line(values, "real kernel", FLUSHED, "", dash="dot") | {
        "marker": {"symbol": "star", "size": 11}
    }


def gpus_panel(table: pd.DataFrame, chosen: str | None = None, real: pd.DataFrame | None = None) -> Panel:
    """Returns each GPU's accumulation error against K. GPUs that give the same errors share a line.

    Each line has a colour of its own, unless one GPU is `chosen`. The others are then grey.
    """
    gpus_by_errors: dict[bytes, list[str]] = {}
    for name in table:
        gpus_by_errors.setdefault(table[name].to_numpy().tobytes(), []).append(name)
    traces, ends = [], []
    for names, symbol in zip(gpus_by_errors.values(), cycle(GPU_SYMBOLS)):
        errors, label = table[names[0]], plain_text(", ".join(names))
        if chosen is None:
            color, dash = next((style for gpu, style in GPU_LINES.items() if gpu in names), (TEXT, "solid"))
        else:
            color = ACCUMULATION if chosen in names else TEXT
            dash = "solid"
        line = error_line(errors, label, color, symbol, dash=dash, width=1 if color == TEXT else 2.5)
        traces.append(line | {"showlegend": False})
        last = float(errors.iloc[-1])
        height = math.log10(last) if last else LOWEST
        height = min(max(height, LOWEST + 0.3), HIGHEST - 0.3)
        ends.append((height, label + off_axis_note(last), color))
    labels, height = [], -math.inf
    for end, label, color in sorted(ends):
        height = max(end, height + (0.7 if chosen else 1))  # keeps neighbours apart
        position = {"x": math.log10(max(table.index[-1], 1)), "y": (height - LOWEST) / (HIGHEST - LOWEST)}
        frame = {} if chosen else {"bordercolor": color, "borderwidth": 2}  # text takes the theme's colour
        labels.append(
            {"text": label, **position, **frame, "xshift": 8, "xanchor": "left", "yanchor": "middle"}
        )
    if real is not None:
        traces.append(_real_line(real.accumulation_error))
    title = "Accumulation error of each GPU" if gpus_by_errors else "No GPU's tensor cores run this"
    return Panel(title, traces, _k_axis(table.index, 0.4), ERROR_AXIS, labels=labels)


def _speed_panel(emulated: pd.DataFrame, real: pd.DataFrame) -> Panel:
    lines = [error_line(emulated.milliseconds, "emulation", TEXT, "circle"), _real_line(real.milliseconds)]
    lines[1]["showlegend"] = False
    y = {"type": "log", "nticks": 5, "tickformat": "~g", **axis_title("ms")}
    return Panel("Time of one product", lines, _k_axis(real.index), y)


def overview(
    table: pd.DataFrame,
    gpus: pd.DataFrame,
    chosen: str | None,
    step: StepExplanation | None,
    real: pd.DataFrame | None,
) -> Spec:
    """Returns the figure of the explorer's GEMM tab."""
    lower: list[Placed] = []
    if step:
        lower.append((step_panel(step), (0, 1 if real is None else 0.64), (0, 0.37)))
    if real is not None:
        lower.append((_speed_panel(table, real), (0.74 if step else 0, 1), (0, 0.37)))
    up = (0.6 if lower else 0, 1)
    upper: list[Placed] = [(stages_panel(table), (0, 1), up)]
    if not gpus.empty or real is not None:
        upper = [(stages_panel(table), (0, 0.44), up), (gpus_panel(gpus, chosen, real), (0.52, 1), up)]
    if not lower:
        return compose(upper, 300)
    spec = with_legend_at(1, 0.435, compose([*upper, *lower], 520))
    spec["layout"]["margin"]["b"] = 45
    return spec
