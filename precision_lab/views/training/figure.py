"""The curves of a training run."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..shared.marks import Spec, label, line
from ..shared.panels import LEGEND_MARGIN, Panel, axis, compose, log2, log2_axis
from ..shared.style import CLEAR, SERIES, plain_text

LEGEND_PIXELS = 760
WEIGHT_LABELS = {
    "master": "master weights",
    "nearest": "rounding to nearest",
    "stochastic": "stochastic rounding",
}


class Curve(NamedTuple):
    """One recipe with one way to keep the weights."""

    label: str
    recipe: str
    weights: str  # a key of WEIGHT_LABELS
    rows: pd.DataFrame  # from its first seed
    all_seeds: pd.DataFrame


def curves_of(log: pd.DataFrame) -> list[Curve]:
    """Returns the log's curves, each labelled with what tells it from the others."""
    log = log.reset_index(drop=True)
    # Older logs lack these columns.
    flags = log.reindex(columns=["master_weights", "stochastic_rounding"])
    weights = np.select(
        [flags.stochastic_rounding.eq(True), flags.master_weights.eq(False)],
        ["stochastic", "nearest"],
        "master",
    )
    several_recipes, several_weights = log.recipe.nunique() > 1, len(set(weights)) > 1
    curves = []
    for (recipe, weights_kind), rows in log.groupby([log.recipe, weights], sort=False):
        name = WEIGHT_LABELS[weights_kind] if several_weights else recipe
        if several_weights and several_recipes:
            name = f"{recipe} with {name}"
        curves.append(Curve(name, recipe, weights_kind, rows[rows.seed == rows.seed.iloc[0]], rows))
    return curves


def _means(rows: pd.DataFrame, column: str, window: int) -> pd.Series:
    """Returns each window's mean, at the middle of its steps."""
    means = rows[["step", column]].groupby(rows.step // window).mean()
    return means.set_index("step")[column]


def _seed_band(curve: Curve, window: int) -> list[Spec]:
    """Returns the traces that shade the span of the seeds' losses, or no trace for a single seed."""
    losses = {seed: _means(rows, "loss", window) for seed, rows in curve.all_seeds.groupby("seed")}
    if len(losses) < 2:
        return []
    seeds, name = pd.DataFrame(losses), f"{plain_text(curve.label)} over {len(losses)} seeds"
    fill = {"fill": "tonexty", "fillcolor": "rgba(127,127,127,0.25)"}
    return [line(seeds.min(axis=1), CLEAR), line(seeds.max(axis=1), CLEAR, name) | fill]


def _lines(curves: list[Curve], column: str, window: int) -> list[Spec]:
    traces = []
    for number, curve in enumerate(curves):
        values, hover = _means(curve.rows, column, window), "%{fullData.name}: %{y} at step %{x}"
        if column == "dy_scale":
            values, hover = log2(values), "%{fullData.name}: 2^%{y:.2f} at step %{x}"
        lap, style = divmod(number, len(SERIES))  # when the colours repeat, their dashes do not
        # Stochastic rounding follows the master weights so closely that it would hide a thin line.
        is_underlay = curve.weights == "master" and any(other.weights == "stochastic" for other in curves)
        color, dash = SERIES[style][0], SERIES[(style + lap) % len(SERIES)][1]
        width, opacity = (6, 0.45) if is_underlay else (2, 1)
        trace = line(values, color, plain_text(curve.label), hover, dash=dash, width=width)
        traces.append(
            trace | {"legendgroup": str(number), "showlegend": column == "loss", "opacity": opacity}
        )
    return traces


def _loss_panel(curves: list[Curve], last: int, window: int) -> Panel:
    traces = _seed_band(curves[0], window) + _lines(curves, "loss", window)
    drawn = [loss for trace in traces for loss in trace["y"] if loss] or [1.0]
    y = axis("nats", type="log", tickformat="~g")
    if 4 < max(drawn) / min(drawn) < 1000:  # plotly's own ticks suit narrower and wider ranges
        y["tickvals"] = [m * 10.0**e for e in range(-4, 5) for m in (1, 2, 5)]
    ended = [plain_text(curve.label) for curve in curves if not np.isfinite(curve.rows.loss).all()]
    labels = [label(f"not finite: {', '.join(ended)}", last, "right")] if ended else []
    return Panel("Training loss", traces, axis("step", (0, last), nticks=8), y, labels=labels)


def _legend_rows(names: list[str]) -> int:
    """Returns an estimate of the legend's rows on a laptop's screen.

    plotly wraps a legend into columns as wide as its widest entry.
    """
    widths = [45 + 7 * len(name) for name in names]
    if sum(widths) <= LEGEND_PIXELS:
        return 1
    return math.ceil(len(names) / max(LEGEND_PIXELS // max(widths), 1))


def training_curves(log: pd.DataFrame, steps: int | None = None) -> Spec:
    """Returns the curves of a log from `train` or `read_log`, as means over short windows of steps.

    A band spans the seeds of the first curve. Logs of several recipes can be joined with `pandas.concat`.
    `steps` is the length of the axis, for a training that is still under way.
    """
    curves, last = curves_of(log), steps or int(log.step.max()) + 1
    window, x = max(last // 60, 1), {"range": [0, last], "nticks": 4}

    def shares(title: str, column: str, least_top: float = 0) -> Panel:
        y = {"tickformat": ".2~p", "rangemode": "tozero", "nticks": 4}
        traces = _lines(curves, column, window)
        largest = max((abs(share) for trace in traces for share in trace["y"] if share), default=0)
        if largest <= least_top:
            top = least_top or 0.01
            y["range"] = [-0.05 * top, top]
        return Panel(title, traces, x, y)

    scales = _lines(curves, "dy_scale", window)
    small = [
        Panel("Largest dy scale", scales, x, log2_axis(scales)),
        shares("Clipped", "clipped_fraction"),
        shares("Flushed", "flushed_fraction"),
    ]
    if "movement_lost" in log:
        # The least top keeps float32's own rounding from filling the panel.
        small.append(shares("Movement lost", "movement_lost", least_top=0.01))
    else:
        small.append(shares("Weights unchanged", "updates_lost"))
    left, right, low, high = (0.62, 0.77), (0.85, 1), (0, 0.38), (0.62, 1)
    corners = [(left, high), (right, high), (left, low), (right, low)]
    small = [panel.at(*corner) for panel, corner in zip(small, corners, strict=True)]
    loss = _loss_panel(curves, last, window)
    extra = 22 * (_legend_rows([trace["name"] for trace in loss.traces if "name" in trace]) - 1)
    return compose(loss.at((0, 0.54)), *small, height=340 + extra, b=LEGEND_MARGIN + extra)
