"""Panels about a watched run."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from precision_lab.core.common.display import number, percent
from ..shared.style import (
    CLIPPED,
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
    plain_text,
)
from .numbers import WatchMaps, extremes, scalar_curves

CALM, WARM, HOT = "rgba(127,127,127,0.16)", "#F0B35B", "#C23B00"
THIRDS = (0, 0.27), (0.365, 0.635), (0.73, 1)
MARGINS = {"l": 150, "r": 62, "t": 24, "b": 38}  # shared, so that the steps of both figures line up
MOST_SCALARS = 9


def _times(ratio: float) -> str:
    return f"× {number(ratio)}" if ratio >= 1 else f"÷ {number(1 / ratio)}"


def _short(layer: str, length: int = 20) -> str:
    """Returns the end of a long name, from a dot if it has one."""
    if len(layer) > length:
        end = layer[-length:]
        layer = f"…{end.partition('.')[2] or end[1:]}"
    return plain_text(layer or "the model")


def _step_axis(first: float, last: float) -> Spec:
    ticks = {"dtick": 1} if last - first < 5 else {"nticks": 5}
    return {"range": [first - 0.5, last + 0.5], "tickformat": ",d", **ticks, **axis_title("step")}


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
    maps: WatchMaps,
    measure: str,
    as_text: Callable[[float], str],
    ticks: dict[float, str],
    colours: list[str],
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
    return {
        "type": "heatmap",
        "x": (maps.edges - 0.5).tolist(),
        "y": [edge - 0.5 for edge in range(shape[0] + 1)],
        "z": [finite(row) for row in z],
        "text": text.tolist(),
        "hoverinfo": "text",
        "hoverongaps": False,
        "zmin": stops[0],
        "zmax": stops[-1],
        "colorscale": [list(pair) for pair in zip(fractions.tolist(), colours, strict=True)],
        "colorbar": {
            "thickness": 8,
            "outlinewidth": 0,
            "xpad": 4,
            "ypad": 4,
            "tickfont": {"size": 11},
            "tickvals": stops.tolist(),
            "ticktext": list(ticks.values()),
        },
        "showlegend": False,
    }


def _unmeasured_spikes(maps: WatchMaps) -> Spec:
    """Returns marks for the spikes known only by their amax. A click passes through to the cell beneath."""
    cells = maps.cells[maps.cells.measure == "overshoot"]
    return {
        "type": "scatter",
        "mode": "markers",
        "x": cells.step.tolist(),
        "y": cells.row.tolist(),
        "marker": {
            "symbol": "triangle-up",
            "color": CLIPPED,
            "size": (3 + 1.5 * np.log2(cells.value)).clip(3, 12).round(1).tolist(),
            "line": {"width": 0},
        },
        "hoverinfo": "skip",
        "showlegend": False,
    }


def run_maps(maps: WatchMaps, layer: str | None = None) -> Spec:
    """Returns the maps of error, scale and clipping side by side, with a mark beside the row of `layer`."""
    limit, rows = maps.limit, _row_count(maps)
    errors = {limit / 2: percent(float(f"{limit / 2:.2g}")), limit: "unsafe"}
    errors[max(1, 4 * limit)] = f"{max(1, 4 * limit):.0%}"
    scales = {1 / 64: "÷ 64", 1: "same", 64: "× 64"}
    shares = {1e-7: "0", 1e-4: "0.01%", 0.1: "10%"}
    heatmaps = {
        f"Error of {maps.tensor}": _heatmap(maps, "error", percent, errors, [CALM, WARM, HOT]),
        "Scale, against its first": _heatmap(maps, "scale", _times, scales, [ROUNDED, CALM, SCALE]),
        "Share clipped": _heatmap(maps, "clipped", percent, shares, [CALM, WARM, CLIPPED]),
    }
    labelled_rows = range(0, rows, math.ceil(rows / 7) or 1)
    names = {row: _short(maps.layers[row * maps.layers_per_row]) for row in labelled_rows}
    marks = []
    if layer in maps.layers:
        chosen = maps.layers.index(layer) // maps.layers_per_row
        names = {row: name for row, name in names.items() if abs(row - chosen) > rows / 11}
        names[chosen] = f"<b>{_short(layer)}</b>"
        marks = [{"text": "▸", "xref": "x domain", "x": 0, "xanchor": "right", "xshift": 3}]
        marks[0] |= {"yref": "y", "y": chosen, "yanchor": "middle"}
    panels: list[Placed] = []
    for (title, heatmap), across in zip(heatmaps.items(), THIRDS, strict=True):
        is_first, is_last = across == THIRDS[0], across == THIRDS[-1]
        heatmap["colorbar"]["x"] = across[1]
        x = _step_axis(int(maps.edges[0]), int(maps.edges[-1]) - 1) | {"showgrid": False}
        y: Spec = {"range": [rows - 0.5, -0.5], "showgrid": False, "showticklabels": is_first}
        y |= {"tickvals": list(names), "ticktext": list(names.values()), "tickfont": {"size": 11}}
        y["ticklabelstandoff"] = 8
        traces = [heatmap, _unmeasured_spikes(maps)] if is_last else [heatmap]
        panels.append((Panel(title, traces, x, y, labels=marks if is_first else ()), across, (0, 1)))
    spec = compose(panels, 205)
    spec["layout"]["margin"] |= MARGINS
    return spec


def _curve(values: pd.Series, name: str, color: str, logarithmic: bool, **style: object) -> Spec:
    points = extremes(values)
    return {
        "type": "scatter",
        "mode": "lines" if len(points) > 1 else "markers",
        "name": name,
        "x": points.index.tolist(),
        "y": log2(points) if logarithmic else finite(points),
        "text": [number(value, 4) for value in points],
        "line": {"color": color, "width": 1.5},
        "marker": {"color": color, "size": 5},
        "hovertemplate": "%{fullData.name}: %{text} at step %{x}<extra></extra>",
        "showlegend": False,
        **style,
    }


def _log2_axis_of(curves: list[Spec]) -> Spec:
    return log2_axis([2.0**y for curve in curves for y in curve["y"] if y is not None])


def _scalar_panel(name: str, values: pd.Series, x: Spec) -> Panel:
    """Returns one scalar's curve.

    If a number that is logged on every step stops being finite, a label says where, since the curve would
    only end there.
    """
    finite_steps = values.index[np.isfinite(values)]
    was_on_every_step = (values.index - 1).isin(finite_steps) & (values.index - 2).isin(finite_steps)
    broken = values.index[np.isinf(values) | (values.isna() & was_on_every_step)]
    labels = [{"text": f"no finite value at step {step:,}", "x": sum(x["range"]) / 2} for step in broken[:1]]
    curve = _curve(values, plain_text(name), ROUNDED, logarithmic=False)
    return Panel(plain_text(name), [curve], x, {"nticks": 4, "tickformat": ".3~g"}, labels=labels)


def layer_panels(history: pd.DataFrame, scalars: pd.DataFrame | None = None) -> Spec:
    """Returns a figure of one tensor's amax and scale, and of the run's loss if there is one."""
    x = _step_axis(int(history.index.min()), int(history.index.max()))
    amaxes = [_curve(history.amax, "amax", TEXT, logarithmic=True)]
    scales = [_curve(history.scale, "measured scale", SCALE, logarithmic=True, mode="markers")]
    titles = "amax", "Largest scale"
    if "overshoot" in history:
        dashed = {"color": CLIPPED, "width": 1.5, "dash": "dot"}
        amaxes.append(_curve(history.clips_above, "clips above", CLIPPED, logarithmic=True, line=dashed))
        scales.append(_curve(history.replayed_scale, "replayed scale", SCALE, logarithmic=True))
        titles = (
            f'amax, <span style="color:{CLIPPED}">and where it clips</span>',
            "Scale (● as measured)",
        )
    panels = [
        Panel(title, curves, x, _log2_axis_of(curves))
        for title, curves in zip(titles, (amaxes, scales), strict=True)
    ]
    if scalars is not None and "loss" in scalars:
        curves = scalar_curves(scalars[["step", "loss"]])
        panels += [_scalar_panel(name, values, x) for name, values in curves.items()]
    spec = compose([(panel, across, (0, 1)) for panel, across in zip(panels, THIRDS, strict=False)], 160)
    spec["layout"]["margin"] |= MARGINS
    return spec


def scalar_panels(scalars: pd.DataFrame) -> Spec:
    """Returns a small panel for each of the first `MOST_SCALARS` numbers."""
    curves = list(scalar_curves(scalars).items())[:MOST_SCALARS]
    if not curves:
        raise ValueError("The log has no scalars to draw.")
    x, rows = _step_axis(int(scalars.step.min()), int(scalars.step.max())), math.ceil(len(curves) / 3)
    height, panels = 190 * rows - 70, []
    for position, (name, values) in enumerate(curves):
        row, column = divmod(position, 3)
        top = 1 - row * 190 / height
        panels.append((_scalar_panel(name, values, x), THIRDS[column], (max(top - 120 / height, 0), top)))
    return compose(panels, height + 75)
