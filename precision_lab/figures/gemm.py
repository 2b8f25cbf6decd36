"""Panels about a matrix product."""

import math

import pandas as pd

from .style import ACCUMULATION, CLIPPED, INPUT, OUTPUT, TEXT, Panel, Spec, axis_title, finite

STAGES = {
    "input_error": ("inputs", INPUT, "circle"),
    "accumulation_error": ("accumulation", ACCUMULATION, "square"),
    "output_error": ("output", OUTPUT, "diamond"),
}
ERROR_AXIS: Spec = {
    "type": "log",
    "range": [-8.5, 0.5],
    "tickvals": [10.0**e for e in range(-8, 1, 2)],
    "ticktext": ["10⁻⁸", "10⁻⁶", "0.01%", "1%", "100%"],
    **axis_title("relative error"),
}


def error_line(errors: pd.Series, name: str, color: str, symbol: str, **line: object) -> Spec:
    """An error against K. A log axis cannot show zero, so the legend says so."""
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": name + (" (none)" if len(errors) and not errors.any() else ""),
        "x": errors.index.tolist(),
        "y": finite(errors),
        "line": {"color": color, **line},
        "marker": {"symbol": symbol, "size": 7},
        "hovertemplate": f"{name}: %{{y:.3g}} at K = %{{x:,}}<extra></extra>",
    }


def k_axis(lengths: pd.Index) -> Spec:
    return {
        "type": "log",
        "tickvals": lengths.tolist(),
        "tickformat": "d",
        **axis_title("K, the terms in each sum"),
    }


def stages_panel(table: pd.DataFrame) -> Panel:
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
    return Panel("Error against float64, by cause", [total, *lines, marks], k_axis(table.index), ERROR_AXIS)
