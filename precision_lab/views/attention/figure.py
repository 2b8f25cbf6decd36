"""Panels about attention."""

import math

import pandas as pd

from precision_lab.core.ops.casts.quantize import Quantized
from ..shared.error_lines import cause_lines, error_axis, gpu_labels, gpu_lines, length_axis, real_line
from ..shared.marks import Spec, label, tick_marks, zone
from ..shared.panels import LEGEND_MARGIN, Panel, compose, log2_ticks
from ..shared.style import ACCUMULATION, GRID, INPUT, OUTPUT, SMALL, SUBNORMAL, plain_text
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
WHERE = "%{x:,} keys"


def _error_axis(totals: pd.DataFrame | pd.Series) -> Spec:
    logs = [math.log10(error) for error in totals.to_numpy().ravel() if 0 < error < math.inf]
    low, high = min(logs, default=0) - 0.3, max(logs, default=0) + 0.3
    return error_axis(min(LOWEST, low), max(HIGHEST, high))


def _keys_axis(lengths: pd.Index, room: float = 0.0) -> Spec:
    ticks, least_ratio = [lengths[-1]], (lengths[-1] / lengths[0]) ** (1 / 4.5)
    for length in reversed(lengths[:-1]):
        if ticks[-1] / length > least_ratio:
            ticks.append(length)
    texts = {tick: f"{tick:,}" if tick % 1024 else f"{tick // 1024}k" for tick in ticks}
    return length_axis("keys", lengths, texts, room)


def causes_panel(table: pd.DataFrame) -> Panel:
    """Returns the figure of `studies.AttentionStudy.errors`: each cause's error as the context grows."""
    y = _error_axis(table.rel_error)
    return Panel("Error by cause", cause_lines(table, WHERE, CAUSES, y), _keys_axis(table.index), y)


def totals_panel(table: pd.DataFrame, real: pd.DataFrame | None = None, chosen: str | None = None) -> Panel:
    """Returns the figure of `studies.AttentionStudy.compare_gpus`, with stars for its `real_kernels`.

    Each line has a colour of its own, unless one column is `chosen`. The others are then grey.
    """
    traces = gpu_lines(table, WHERE, [[name] for name in table], chosen)
    if real is not None:
        for name, symbol in zip(real, REAL_SYMBOLS, strict=False):
            traces.append(real_line(real[name], WHERE, f"real {name}, {real.attrs['format']}", symbol))
    x, y = _keys_axis(table.index, 0.5), _error_axis(pd.concat([table, real], axis=1))
    return Panel("Total error on each GPU", traces, x, y, labels=gpu_labels(table, y, chosen))


def shaded_where_repeated(panel: Panel, own_keys: int, keys: int) -> Panel:
    """Returns the panel, shaded at the lengths at which the head's own keys repeat."""
    if own_keys >= keys:
        return panel
    labels = [label("repeated", math.log10(own_keys), "left", font=SMALL), *panel.labels]
    return panel._replace(shapes=[zone(own_keys, keys, GRID, 0.5)], labels=labels)


def probabilities_panel(p: Quantized) -> Panel:
    """Returns the histogram of P's magnitudes, with labels that fit a narrow panel."""
    panel = magnitudes_panel(p)
    where = f" in {plain_text(p.scheme.format.name)}'s range" if has_one_range(p) else ""
    low, high = panel.x["range"]
    x, y = panel.x | tick_marks(log2_ticks(low, high, 5)), panel.y | {"title": {"text": ""}}
    labels = [each | {"font": {"size": 11}} for each in panel.labels]
    return panel._replace(title=f"Counts of P{where}", x=x, y=y, labels=labels)


def overview(causes: Panel, gpus: Panel, probabilities: Panel | None) -> Spec:
    """Returns the figure of the explorer's Attention tab."""
    panels = [causes.at((0, 0.47)), gpus.at((0.55, 1))]
    if probabilities:
        panels = [causes.at((0, 0.25)), gpus.at((0.315, 0.61)), probabilities.at((0.675, 1))]
    entries = sum(trace.get("showlegend", True) for panel in panels for trace in panel.traces)
    second_line = 20 if entries > 7 else 0
    legend = {"x": 0, "xanchor": "left", "font": SMALL}
    return compose(*panels, height=305, legend=legend, b=LEGEND_MARGIN + second_line)
