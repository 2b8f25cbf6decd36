"""Panels about a watched run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.core.common.display import number, percent
from precision_lab.tools.watch.log import Log
from ..shared.marks import NOT_IN_LEGEND, Spec, Ticks, colorbar, heatmap, label, line, points
from ..shared.panels import Panel, axis, compose, log2, log2_axis
from ..shared.style import CALM, CLIPPED, HOT, ROUNDED, SCALE, TEXT, WARM, plain_text, shortened
from .numbers import WatchMaps, extremes, scalar_curves

THIRDS = (0, 0.27), (0.365, 0.635), (0.73, 1)
MARGINS: Spec = {"l": 150, "r": 62, "t": 24, "b": 38}  # shared, so that the steps of both figures line up
MOST_SCALARS, TICK_FONT = 9, {"size": 11}


def _times(ratio: float) -> str:
    return f"× {number(ratio)}" if ratio >= 1 else f"÷ {number(1 / ratio)}"


def _short(layer: str, length: int = 20) -> str:
    return plain_text(shortened(layer or "the model", length))


def _step_axis(first: float, last: float) -> Spec:
    ticks = {"dtick": 1} if last - first < 5 else {"nticks": 5}
    return axis("step", (first - 0.5, last + 0.5), tickformat=",d") | ticks


def _row_count(maps: WatchMaps) -> int:
    return math.ceil(len(maps.layers) / maps.layers_per_row)


def _hover(cells: pd.DataFrame, as_text: Callable[[float], str]) -> list[str]:
    # Many cells repeat one measurement, so each text is made once.
    measurements = list(zip(cells.layer.tolist(), cells.step.tolist(), cells.value.tolist(), strict=True))
    texts = {
        (layer, step, value): f"{_short(layer, 80)}<br>{as_text(value)} at step {step:,}"
        for layer, step, value in set(measurements)
    }
    return [texts[measurement] for measurement in measurements]


def _heatmap(
    maps: WatchMaps, measure: str, as_text: Callable[[float], str], ticks: Ticks, *colours: str
) -> Spec:
    """Returns a map of one measure, on a logarithmic scale with one of the colours at each tick.

    A value beyond the ticks has the nearest tick's colour.
    """
    cells, stops = maps.cells[maps.cells.measure == measure], np.log2(list(ticks))
    shape = _row_count(maps), len(maps.edges) - 1
    z, text = np.full(shape, np.nan), np.full(shape, "", object)
    z[cells.row, cells.column] = np.log2(cells.value.clip(min(ticks), max(ticks))).round(2)
    text[cells.row, cells.column] = _hover(cells, as_text)
    fractions = (stops - stops[0]) / (stops[-1] - stops[0])
    scale = [list(pair) for pair in zip(fractions.tolist(), colours, strict=True)]
    texts = dict(zip(stops, ticks.values(), strict=True))
    bar = colorbar(texts, thickness=8, xpad=4, ypad=4, tickfont=TICK_FONT)
    x, y = (maps.edges - 0.5).tolist(), [edge - 0.5 for edge in range(shape[0] + 1)]
    return heatmap(z, (stops[0], stops[-1]), scale, text.tolist(), x=x, y=y, colorbar=bar)


def _unmeasured_spikes(maps: WatchMaps) -> Spec:
    """Returns marks for the spikes known only by their amax. A click passes through to the cell beneath."""
    cells = maps.cells[maps.cells.measure == "overshoot"]
    sizes = (3 + 1.5 * np.log2(cells.value)).clip(3, 12).round(1).tolist()
    return points(cells.step, cells.row, CLIPPED, symbol="triangle-up", size=sizes, line={"width": 0})


def run_maps(maps: WatchMaps, layer: str | None = None) -> Spec:
    """Returns the error, scale and clipping maps of `studies.watch_maps`, with a mark on `layer`'s row."""
    limit, rows = maps.limit, _row_count(maps)
    errors = {limit / 2: percent(float(f"{limit / 2:.2g}")), limit: "unsafe"}
    errors[max(1, 4 * limit)] = f"{max(1, 4 * limit):.0%}"
    scales = {1 / 64: "÷ 64", 1: "same", 64: "× 64"}
    shares = {1e-7: "0", 1e-4: "0.01%", 0.1: "10%"}
    heatmaps = {
        f"Error of {maps.tensor}": _heatmap(maps, "error", percent, errors, CALM, WARM, HOT),
        "Scale, against its first": _heatmap(maps, "scale", _times, scales, ROUNDED, CALM, SCALE),
        "Share clipped": _heatmap(maps, "clipped", percent, shares, CALM, WARM, CLIPPED),
    }
    labelled_rows = range(0, rows, math.ceil(rows / 7) or 1)
    names = {row: _short(maps.layers[row * maps.layers_per_row]) for row in labelled_rows}
    marks = []
    if layer in maps.layers:
        chosen = maps.layers.index(layer) // maps.layers_per_row
        names = {row: name for row, name in names.items() if abs(row - chosen) > rows / 11}
        names[chosen] = f"<b>{_short(layer)}</b>"
        marks = [label("▸", 0, "right", xref="x domain", xshift=3, yref="y", y=chosen, yanchor="middle")]
    x = _step_axis(int(maps.edges[0]), int(maps.edges[-1]) - 1) | {"showgrid": False}
    y = axis("", (rows - 0.5, -0.5), names, showgrid=False, tickfont=TICK_FONT, ticklabelstandoff=8)
    panels: list[Panel] = []
    for (title, cells), across in zip(heatmaps.items(), THIRDS, strict=True):
        cells["colorbar"]["x"] = across[1]
        panels.append(Panel(title, [cells], x, y | {"showticklabels": not panels}, across=across))
    panels[-1].traces.append(_unmeasured_spikes(maps))
    return compose(panels[0]._replace(labels=marks), *panels[1:], height=205, **MARGINS)


def _curve(values: pd.Series, name: str, color: str, logarithmic: bool = True, **style: Any) -> Spec:
    values = extremes(values)
    hovers = [f"{name}: {number(value, 4)} at step {step:,}" for step, value in values.items()]
    heights, marker = log2(values) if logarithmic else values, {"color": color, "size": 5}
    curve = line(heights, color, name, hovers, marker, width=1.5, **style)
    return curve | NOT_IN_LEGEND | {"mode": "lines" if len(values) > 1 else "markers"}


def _scalar_panel(name: str, values: pd.Series, x: Spec) -> Panel:
    """Returns one scalar's curve.

    If a number that is logged on every step stops being finite, a label says where, since the curve would
    only end there.
    """
    finite_steps = values.index[np.isfinite(values)]
    was_on_every_step = (values.index - 1).isin(finite_steps) & (values.index - 2).isin(finite_steps)
    broken = values.index[np.isinf(values) | (values.isna() & was_on_every_step)]
    labels = [label(f"no finite value at step {step:,}", sum(x["range"]) / 2) for step in broken[:1]]
    curve = _curve(values, plain_text(name), ROUNDED, logarithmic=False)
    return Panel(plain_text(name), [curve], x, {"nticks": 4, "tickformat": ".3~g"}, labels=labels)


def history_figure(history: pd.DataFrame, log: Log | None = None) -> Spec:
    """Returns the figure of `studies.layer_history`, beside the `loss` of the log if it has one."""
    return layer_panels(history, log.scalars() if log else pd.DataFrame())


def layer_panels(history: pd.DataFrame, scalars: pd.DataFrame) -> Spec:
    """Returns a figure of one tensor's amax and scale, and of the run's loss if there is one."""
    x = _step_axis(int(history.index.min()), int(history.index.max()))
    amaxes = [_curve(history.amax, "amax", TEXT)]
    scales = [_curve(history.scale, "measured scale", SCALE) | {"mode": "markers"}]
    amax_title, scale_title = "amax", "Largest scale"
    if "overshoot" in history:
        amaxes.append(_curve(history.clips_above, "clips above", CLIPPED, dash="dot"))
        scales.append(_curve(history.replayed_scale, "replayed scale", SCALE))
        amax_title = f'amax, <span style="color:{CLIPPED}">and where it clips</span>'
        scale_title = "Scale (● as measured)"
    panels = [
        Panel(amax_title, amaxes, x, log2_axis(amaxes)),
        Panel(scale_title, scales, x, log2_axis(scales)),
    ]
    if "loss" in scalars:
        curves = scalar_curves(scalars[["step", "loss"]])
        panels += [_scalar_panel(name, values, x) for name, values in curves.items()]
    return compose(*map(Panel.at, panels, THIRDS), height=160, **MARGINS)


def scalars_figure(log: Log) -> Spec:
    """Returns a small panel for each of the first nine numbers of `log.scalars()`."""
    scalars = log.scalars()
    curves = list(scalar_curves(scalars).items())[:MOST_SCALARS]
    if not curves:
        raise ValueError("The log has no scalars to draw.")
    x, rows = _step_axis(int(scalars.step.min()), int(scalars.step.max())), math.ceil(len(curves) / 3)
    height, panels = 190 * rows - 70, []
    for position, (name, values) in enumerate(curves):
        row, column = divmod(position, 3)
        top = 1 - row * 190 / height
        panels.append(_scalar_panel(name, values, x).at(THIRDS[column], (max(top - 120 / height, 0), top)))
    return compose(*panels, height=height + 75)
