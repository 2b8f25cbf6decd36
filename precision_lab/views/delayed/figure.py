"""Panels about delayed scaling over steps."""

import pandas as pd

from precision_lab.core.common.display import number, percent
from ..shared.style import (
    CLIPPED,
    FLUSHED,
    ROUNDED,
    SCALE,
    TEXT,
    Panel,
    Placed,
    Spec,
    axis_title,
    compose,
    finite,
    log2,
    log2_axis,
    vertical_line,
)


def _line(
    values: pd.Series, name: str, color: str, logarithmic: bool = False, dash: str = "solid", marker: str = ""
) -> Spec:
    return {
        "type": "scatter",
        "mode": "lines+markers" if marker else "lines",
        "name": name,
        "x": values.index.tolist(),
        "y": log2(values) if logarithmic else finite(values),
        "customdata": [number(value, 5) if logarithmic else percent(value) for value in values],
        "line": {"color": color, "dash": dash, "shape": "linear" if marker else "hvh"},
        "marker": {"size": 5, "symbol": marker or "circle"},
        "hovertemplate": f"{name}: %{{customdata}} at step %{{x}}<extra></extra>",
    }


def steps(table: pd.DataFrame) -> Spec:
    """Returns the figure of `studies.delayed_scaling`: the amax, the scale and the errors at each step."""
    events = table.event[table.event != ""]
    lines = [vertical_line(step, color=TEXT, dash="dot", width=1) for step in events.index]
    labels = [{"text": name, "x": x, "yanchor": "bottom"} for x, name in events.items()]
    x = {"range": [-1, float(table.index.max()) + 1], "matches": "x3", "showticklabels": False}
    amax = [
        _line(table.amax, "amax", TEXT, logarithmic=True, marker="circle"),
        _line(table.clips_above, "clips above", CLIPPED, logarithmic=True, dash="dash"),
    ]
    losses = [
        _line(table.rel_error, "whole error", ROUNDED, marker="circle"),
        _line(table.row_error, "rows' error", ROUNDED, dash="dot"),
        _line(table.clipped_fraction, "clipped", CLIPPED, marker="triangle-up"),
        _line(table.flushed_fraction, "flushed", FLUSHED, marker="triangle-down"),
    ]
    scale = [_line(table.encode_scale, "encode scale", SCALE, logarithmic=True) | {"showlegend": False}]
    last_x = {"range": x["range"], **axis_title("step")}
    amax_axis = log2_axis([*table.amax, *table.clips_above])
    share_axis = {"range": [-0.05, 1.05], "tickformat": ".0%"}
    top = Panel("amax and the limit", amax, x, amax_axis, lines, labels)
    middle = Panel("Encode scale", scale, x, log2_axis(table.encode_scale, 3), lines)
    bottom = Panel("Errors, and the shares of values lost", losses, last_x, share_axis, lines)
    placed: list[Placed] = [
        (top, (0, 1), (0.69, 1)),
        (middle, (0, 1), (0.42, 0.6)),
        (bottom, (0, 1), (0, 0.33)),
    ]
    spec = compose(placed, height=350)
    spec["layout"]["margin"] |= {"t": 22, "b": 62}
    return spec
