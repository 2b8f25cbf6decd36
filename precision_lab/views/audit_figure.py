"""The error after each op of an audited call."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from precision_lab.core.common.display import percent
from .shared.style import CLIPPED, ROUNDED, Panel, Spec, axis_title, plain_text, vertical_line

MOST_POINTS, MOST_LABELS = 400, 18
LOWEST, HIGHEST, NOT_FINITE = -6, 1, 2  # in decades
TICKS = {LOWEST: "≤ 10⁻⁶", -4: "0.01%", -2: "1%", 0: "100%", NOT_FINITE: "NaN, ∞"}


def _height(error: float) -> float:
    if not math.isfinite(error):
        return NOT_FINITE
    return min(math.log10(max(error, 10.0**LOWEST)), HIGHEST)


def _short_name(op: str) -> str:
    name = op.partition(".")[2].strip("_")
    return name.replace("_backward_data", "′").replace("_backward", "′")[:14]


def _hover(step: pd.Series) -> str:
    error = percent(step.rel_error) if math.isfinite(step.rel_error) else "NaN or infinite"
    heading = f"{step['op']} {step['module']} ({step['dtype']}): {error}"
    return f"{plain_text(heading)}<br>{plain_text(step['source'])}"


def _finding_label(rank: int, position: int, op: str, op_count: int) -> Spec:
    """Returns the first finding's rank and op at the top of the panel, or another's rank at the bottom."""
    label = {
        "x": position,
        "xanchor": "left" if position < op_count / 2 else "right",
        "font": {"color": CLIPPED},
    }
    if rank == 1:
        return label | {"text": f" {rank}. {plain_text(op)} "}
    return label | {"text": f" {rank} ", "y": 0, "yanchor": "bottom"}


def errors_panel(steps: pd.DataFrame, marks: Sequence[tuple[int, str]]) -> Panel:
    """Returns the error after each op. Where several ops share a point, it shows the worst of them.

    `marks` are the position and the op of each finding.
    """
    ops_per_point = math.ceil(len(steps) / MOST_POINTS) or 1
    shown = steps.loc[steps.rel_error.groupby(np.arange(len(steps)) // ops_per_point).idxmax()]
    marked = {position for position, _ in marks}
    is_labelled = len(steps) <= MOST_LABELS
    points = {
        "type": "scatter",
        "mode": "markers+text" if is_labelled else "markers",
        "x": shown.index.tolist(),
        "y": [_height(error) for error in shown.rel_error],
        "text": ["" if at in marked else plain_text(_short_name(op)) for at, op in shown.op.items()],
        "textposition": ["top center" if i % 2 else "bottom center" for i in range(len(shown))],
        "hovertext": [_hover(step) for _, step in shown.iterrows()],
        "hoverinfo": "text",
        "marker": {"color": ROUNDED, "size": 8 if len(shown) < 80 else 5},
        "showlegend": False,
    }
    lines = [vertical_line(position, color=CLIPPED, width=2) for position, _ in marks]
    labels = [_finding_label(rank, position, op, len(steps)) for rank, (position, op) in enumerate(marks, 1)]
    margin = max(len(steps) / 25, 0.6)
    x = {
        "range": [-margin, len(steps) - 1 + margin],
        "showgrid": False,
        "showticklabels": not is_labelled,
        **axis_title("Ops, in the order they ran"),
    }
    y = {"range": [LOWEST - 1.2, NOT_FINITE + 1.4], "tickvals": list(TICKS), "ticktext": list(TICKS.values())}
    return Panel("Error against float64 after each op", [points], x, y, lines, labels)
