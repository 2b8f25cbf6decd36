"""The error after each op of an audited call."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from precision_lab.core.common.display import percent
from ..shared.marks import Spec, label, points, vertical_line
from ..shared.panels import Panel, axis, compose
from ..shared.style import CLIPPED, ROUNDED, plain_text

MOST_POINTS, MOST_LABELS = 400, 18
LOWEST, HIGHEST, NOT_FINITE = -6, 1, 2  # in decades
TICKS = {LOWEST: "≤ 10⁻⁶", -4: "0.01%", -2: "1%", 0: "100%", NOT_FINITE: "NaN, ∞"}


def _height(error: float) -> float:
    return min(math.log10(max(error, 10.0**LOWEST)), HIGHEST) if math.isfinite(error) else NOT_FINITE


def _short_name(op: str) -> str:
    name = op.partition(".")[2].strip("_")
    return plain_text(name.replace("_backward_data", "′").replace("_backward", "′")[:14])


def _hover(step: pd.Series) -> str:
    error = percent(step.rel_error) if math.isfinite(step.rel_error) else "NaN or infinite"
    heading = f"{step['op']} {step['module']} ({step['dtype']}): {error}"
    return f"{plain_text(heading)}<br>{plain_text(step['source'])}"


def errors_figure(table: pd.DataFrame, marks: Sequence[tuple[int, str]] = ()) -> Spec:
    """Returns the figure of an audit's `table()`, with a line at each (position, label) of `marks`.

    Where several ops share a point, it shows the worst of them.
    """
    count, marked = len(table), dict(marks)
    ops_per_point = math.ceil(count / MOST_POINTS) or 1
    shown = table.loc[table.rel_error.groupby(np.arange(count) // ops_per_point).idxmax()]
    heights, hovers = map(_height, shown.rel_error), [_hover(step) for _, step in shown.iterrows()]
    dots = points(shown.index, heights, ROUNDED, hover=hovers, size=8 if len(shown) < 80 else 5)
    if count <= MOST_LABELS:
        dots["mode"] = "markers+text"
        dots["text"] = ["" if at in marked else _short_name(op) for at, op in shown.op.items()]
        dots["textposition"] = ["top center" if i % 2 else "bottom center" for i in range(len(shown))]
    lines, labels = [], []
    for rank, (at, op) in enumerate(marks, 1):  # the first is named at the top, the others numbered below
        text, bottom = (f" 1. {plain_text(op)} ", None) if rank == 1 else (f" {rank} ", 0)
        labels.append(label(text, at, "left" if at < count / 2 else "right", bottom, font={"color": CLIPPED}))
        lines.append(vertical_line(at, CLIPPED, width=2))
    room = max(count / 25, 0.6)
    x = axis("Ops, in the order they ran", (-room, count - 1 + room), showgrid=False)
    x["showticklabels"] = count > MOST_LABELS
    y = axis("", (LOWEST - 1.2, NOT_FINITE + 1.4), TICKS)
    return compose(Panel("Error against float64 after each op", [dots], x, y, lines, labels), height=260)
