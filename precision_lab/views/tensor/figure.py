"""Panels about one quantised tensor."""

import math

import numpy as np
import pandas as pd

from precision_lab.core.common.display import counted, number, percent
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.quantize import Quantized
from ..shared.style import (
    CLIPPED,
    FLUSHED,
    ROUNDED,
    SUBNORMAL,
    UNMEASURED_TICKS,
    Panel,
    Spec,
    axis_title,
    compose,
    finite,
    log2_ticks,
    plain_text,
    with_legend_at,
)
from .numbers import BINS_PER_OCTAVE, as_matrix, block_map, magnitude_histogram
from .ranking_figure import labels_width, schemes_panel

MAP_TITLES = {
    "error": "Relative error",
    "scale": "Block scales",
    "flushed": "Share flushed to zero",
    "magnitude": "Largest magnitude",
}


def _count_axis(q: Quantized) -> Spec:
    decades = math.log10(max(q.stats.count, 10))
    return {
        "type": "log",
        "range": [-0.3, decades * 1.4],
        "dtick": math.ceil(decades / 3),
        **axis_title("values"),
    }


def _with_undrawn_counts(caption: str, q: Quantized, counts: pd.Series) -> str:
    zeros = q.stats.count - q.stats.nonfinite_count - int(counts.sum())
    hidden = [counted(zeros, "zero")] if zeros else []
    if q.stats.nonfinite_count:
        hidden.append(f"{q.stats.nonfinite_count:,} NaN or ∞")
    return caption + (f" (not drawn: {', '.join(hidden)})" if hidden else "")


def has_one_range(q: Quantized) -> bool:
    """Returns whether all the scaled values can be drawn against one range.

    A user's function has no known range, and a zero point gives each block a range of its own.
    """
    return not isinstance(q.scheme, Custom) and not q.scheme.zero_point


def magnitudes_panel(q: Quantized) -> Panel:
    """Returns a histogram of the magnitudes, against the format's range where that is known."""
    return _range_panel(q) if has_one_range(q) else _outcome_panel(q)


def _outcome_panel(q: Quantized) -> Panel:
    """Returns a histogram of all the magnitudes, with those that were flushed to zero drawn over it."""
    counts, width = magnitude_histogram(q), 1 / BINS_PER_OCTAVE
    low, high = (counts.index.min() - 2, counts.index.max() + 2) if len(counts) else (-8, 8)
    bars = [
        {
            "type": "bar",
            "x": finite(series.index.to_numpy() - width / 2),
            "y": series.tolist(),
            "width": width,
            "base": 0,  # on a logarithmic axis the flushed values lie over the others, and not on top of them
            "marker": {"color": color, "line": {"width": 0}},
            "customdata": [f"{number(2 ** (top - width))} to {number(2**top)}" for top in series.index],
            "hovertemplate": f"From %{{customdata}}: %{{y:,}} {name}<extra></extra>",
            "showlegend": False,
        }
        for name, series, color in (
            ("in all", counts, ROUNDED),
            ("flushed", magnitude_histogram(q, only_flushed=True), FLUSHED),
        )
    ]
    labels = [
        {"text": f"{name}<br>{percent(share)}", "x": x, "xanchor": side, "align": side, "font": {"size": 12}}
        for name, share, x, side in (
            ("flushed", q.stats.flushed_fraction, low, "left"),
            ("clipped", q.stats.clipped_fraction, high, "right"),
        )
    ]
    caption = _with_undrawn_counts(
        "|value|" if isinstance(q.scheme, Custom) else "|value| ÷ scale", q, counts
    )
    x_axis = {"range": [low, high], **log2_ticks(low, high), **axis_title(caption)}
    return Panel("Magnitudes, and those flushed to zero", bars, x_axis, _count_axis(q), [], labels)


def _range_panel(q: Quantized) -> Panel:
    """Returns a histogram of the scaled magnitudes, coloured by where they fall in the format's range."""
    format, counts, width = q.scheme.format, magnitude_histogram(q), 1 / BINS_PER_OCTAVE
    bottom, normal, top = map(math.log2, (format.min_subnormal / 2, format.min_normal, format.max))
    if top - bottom < 64 or counts.empty:  # the axis depends on the format alone, so it stays put
        margin = max(5, (top - bottom) / 3)
        low, high = bottom - margin, top + margin
    else:
        low, high = max(counts.index.min(), -160) - 8, counts.index.max() + 8
    # What lies off the axis is piled up at its ends.
    first_bin = top + np.ceil((low - top) / width + 1) * width
    last_bin = top + np.floor((high - top) / width) * width
    counts = counts.groupby(np.clip(counts.index, first_bin, last_bin)).sum()
    tops = counts.index.to_numpy()
    zones = np.searchsorted([bottom, normal, top], tops - width / 2)
    too_large = "clipped" if q.scheme.saturate else "overflows"

    def span(bin_top: float) -> str:
        least = 0 if bin_top == first_bin else 2 ** (bin_top - width)
        most = math.inf if bin_top == last_bin else 2**bin_top
        return f"{number(least)} to {number(most)}"

    bars = {
        "type": "bar",
        "x": finite(tops - width / 2),
        "y": counts.tolist(),
        "width": width,
        "marker": {
            "color": np.array([FLUSHED, SUBNORMAL, ROUNDED, CLIPPED])[zones].tolist(),
            "line": {"width": 0},
        },
        "customdata": list(map(span, tops)),
        "hovertemplate": "From %{customdata}: %{y:,}<extra></extra>",
        "showlegend": False,
    }
    stats = q.stats
    shapes, labels = [], []
    for name, share, color, start, stop in (
        ("flushed", stats.flushed_fraction, FLUSHED, low, min(bottom, high)),
        ("subnormal", stats.subnormal_fraction, SUBNORMAL, max(bottom, low), min(normal, high)),
        (too_large, stats.clipped_fraction + stats.overflow_fraction, CLIPPED, max(top, low), high),
    ):
        if start < stop:
            shapes.append(
                {
                    "type": "rect",
                    "x0": start,
                    "x1": stop,
                    "fillcolor": color,
                    "opacity": 0.16,
                    "line": {"width": 0},
                }
            )
            side, x = ("right", stop) if name == too_large else ("left", start)
            labels.append(
                {
                    "text": f"{name}<br>{percent(share)}",
                    "x": x,
                    "xanchor": side,
                    "align": side,
                    "font": {"size": 12},
                }
            )
    caption = _with_undrawn_counts("|value| ÷ scale", q, counts)
    return Panel(
        f"Magnitudes against {plain_text(format.name)}'s range",
        [bars],
        {"range": [low, high], **log2_ticks(low, high), **axis_title(caption)},
        _count_axis(q),
        shapes,
        labels,
    )


def map_panel(q: Quantized, show: str, colorbar: Spec) -> Panel:
    """Returns a heatmap of the tensor. `show` is a key of `MAP_TITLES`."""
    cells, (height, width) = block_map(q, show)
    rows, columns = as_matrix(q.values).shape
    z, logarithmic = cells.double().numpy(), show in ("scale", "magnitude")
    finite_z = z[np.isfinite(z)]
    low, high = (float(finite_z.min()), float(finite_z.max())) if finite_z.size else (0.0, 1.0)
    if logarithmic:
        low, high = math.floor(low), math.floor(high) + 1
        ticks, hover_value = log2_ticks(low, high, 5), "2^%{z:.2f}"
    else:
        round_limits = 1e-4, 1e-3, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1
        low, high = 0, next((limit for limit in round_limits if high <= limit), high)
        ticks, hover_value = {"tickformat": ".2~%"}, "%{z:.3~%}"
        z = np.minimum(z, high)  # an overflowed cell takes the top colour
    heatmap = {
        "type": "heatmap",
        "z": [finite(row) for row in z.round(2 if logarithmic else 4 - math.ceil(math.log10(high)))],
        "x0": width / 2,
        "dx": width,
        "y0": height / 2,
        "dy": height,
        "zmin": low,
        "zmax": high,
        "colorscale": "Viridis",
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "xpad": 6,
            "ypad": 0,
            **UNMEASURED_TICKS,
            **ticks,
            **colorbar,
        },
        "hovertemplate": f"{hover_value} near row %{{y:.0f}}, column %{{x:.0f}}<extra></extra>",
        "showlegend": False,
    }
    caption = f"column (cells of {min(height, rows):,} × {min(width, columns):,})"
    return Panel(
        MAP_TITLES[show],
        [heatmap],
        {"showgrid": False, "range": [0, columns], **axis_title(caption)},
        {"showgrid": False, "range": [rows, 0], **axis_title("row")},
    )


def overview(q: Quantized, table: pd.DataFrame, show: str, chosen: str) -> Spec:
    """Returns the figure of the explorer's Tensor tab. `table` ranks the schemes, and `chosen` is q's row."""
    # Seven rows fit. Each further one adds to the ranking's height alone.
    extra = 16 * max(len(table) - 7, 0)
    inner = 312 + extra
    ranking_top, upper = (115 + extra) / inner, ((190 + extra) / inner, 1)
    colorbar = {"y": 1, "yanchor": "top", "len": 1 - upper[0], "x": 1}
    spec = compose(
        [
            (magnitudes_panel(q), (0, 0.47), upper),
            (map_panel(q, show, colorbar), (0.57, 1), upper),
            (schemes_panel(table, chosen), (labels_width(table), 1), (0, ranking_top)),
        ],
        height=inner + 48,
    )
    spec["layout"]["margin"] |= {"t": 22, "r": 65, "b": 26}
    return with_legend_at(1.09, ranking_top - 0.015, spec)
