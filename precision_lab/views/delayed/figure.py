"""The figure about delayed scaling over steps."""

import pandas as pd

from precision_lab.core.common.display import number, percent
from ..shared.marks import NOT_IN_LEGEND, Spec, label, line, vertical_line
from ..shared.panels import Panel, axis, compose, log2, log2_axis
from ..shared.style import CLIPPED, FLUSHED, ROUNDED, SCALE, TEXT

SIZES = "amax", "clips_above", "encode_scale"  # drawn as their log2. The other columns are shares.


def steps_figure(table: pd.DataFrame) -> Spec:
    """Returns the figure of `studies.delayed_scaling`: the amax, the scale and the errors at each step."""

    def curve(column: str, name: str, color: str, symbol: str = "", dash: str = "solid") -> Spec:
        values, is_size = table[column], column in SIZES
        hover = [
            f"{name}: {number(y, 5) if is_size else percent(y)} at step {x:g}" for x, y in values.items()
        ]
        marker, shape = ({"size": 5, "symbol": symbol}, "linear") if symbol else (None, "hvh")
        return line(log2(values) if is_size else values, color, name, hover, marker, dash=dash, shape=shape)

    amax = [curve("amax", "amax", TEXT, "circle"), curve("clips_above", "clips above", CLIPPED, dash="dash")]
    scale = [curve("encode_scale", "encode scale", SCALE) | NOT_IN_LEGEND]
    losses = [
        curve("rel_error", "whole error", ROUNDED, "circle"),
        curve("row_error", "rows' error", ROUNDED, dash="dot"),
        curve("clipped_fraction", "clipped", CLIPPED, "triangle-up"),
        curve("flushed_fraction", "flushed", FLUSHED, "triangle-down"),
    ]
    events, span = table.event[table.event != ""], (-1, float(table.index.max()) + 1)
    lines = [vertical_line(step, TEXT, dash="dot", width=1) for step in events.index]
    labels = [label(name, step, bottom=1) for step, name in events.items()]
    x, shares = axis("", span, matches="x3", showticklabels=False), axis("", (-0.05, 1.05), tickformat=".0%")
    top = Panel("amax and the limit", amax, x, log2_axis(amax), lines, labels, up=(0.69, 1))
    middle = Panel("Encode scale", scale, x, log2_axis(scale, 3), lines, up=(0.42, 0.6))
    bottom = Panel("Errors, and the shares of values lost", losses, axis("step", span), shares, lines)
    return compose(top, middle, bottom.at(up=(0, 0.33)), height=350, t=22, b=62)
