"""Panels about one quantised tensor."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from precision_lab.core.common.display import counted, number, percent
from precision_lab.core.ops.casts.custom import Custom
from precision_lab.core.ops.casts.quantize import Quantized
from ..shared.marks import Spec, colorbar, finite, heatmap, label, row_bars, row_notes, trace, zone
from ..shared.panels import Panel, axis, compose, legend_at, log2_ticks, percent_ticks, row_axis
from ..shared.style import CLIPPED, FLUSHED, ROUNDED, SMALL, SUBNORMAL, plain_text
from .numbers import BINS_PER_OCTAVE, as_matrix, block_map, magnitude_histogram

MAP_TITLES = {
    "error": "Relative error",
    "scale": "Block scales",
    "flushed": "Share flushed to zero",
    "magnitude": "Largest magnitude",
}
BIN = 1 / BINS_PER_OCTAVE  # the width of a histogram's bar, in octaves
CAUSES = {"rounded": (ROUNDED, ""), "flushed": (FLUSHED, "."), "clipped": (CLIPPED, "/")}
LONGEST_LABEL = 22


def has_one_range(q: Quantized) -> bool:
    """Returns whether all the scaled values can be drawn against one range.

    A user's function has no known range, and a zero point gives each block a range of its own.
    """
    return not isinstance(q.scheme, Custom) and not q.scheme.zero_point


def magnitudes_panel(q: Quantized) -> Panel:
    """Returns a histogram of the scaled magnitudes, against the format's range where that is known.

    The zones in which values are flushed or clipped are marked.
    """
    return _range_panel(q) if has_one_range(q) else _outcome_panel(q)


def _bins(
    counts: pd.Series, color: str | list[str], what: str = "", ends: Sequence[float] = (-math.inf, math.inf)
) -> Spec:
    """Returns the bars of a `magnitude_histogram`. The bins at `ends` also hold all that lies beyond them."""
    hovers = []
    for top, count in counts.items():
        least, most = 0 if top == ends[0] else 2 ** (top - BIN), math.inf if top == ends[1] else 2**top
        hovers.append(f"From {number(least)} to {number(most)}: {count:,}{what}")
    x, marker = finite(counts.index.to_numpy() - BIN / 2), {"color": color, "line": {"width": 0}}
    return trace("bar", hover=hovers, x=x, y=counts.tolist(), width=BIN, marker=marker)


def _histogram_axes(q: Quantized, counts: pd.Series, low: float, high: float) -> tuple[Spec, Spec]:
    """Returns the axes, with a caption that counts the values which no bar holds."""
    zeros = q.stats.count - q.stats.nonfinite_count - int(counts.sum())
    hidden = [counted(zeros, "zero")] if zeros else []
    if q.stats.nonfinite_count:
        hidden.append(f"{q.stats.nonfinite_count:,} NaN or ∞")
    caption = "|value|" if isinstance(q.scheme, Custom) else "|value| ÷ scale"
    if hidden:
        caption += f" (not drawn: {', '.join(hidden)})"
    decades = math.log10(max(q.stats.count, 10))
    y = axis("values", (-0.3, decades * 1.4), type="log", dtick=math.ceil(decades / 3))
    return axis(caption, (low, high), log2_ticks(low, high)), y


def _share_label(name: str, share: float, x: float, side: str) -> Spec:
    return label(f"{name}<br>{percent(share)}", x, side, font=SMALL)


def _outcome_panel(q: Quantized) -> Panel:
    """Returns a histogram of all the magnitudes, with those that were flushed to zero drawn over it."""
    counts, flushed = magnitude_histogram(q), magnitude_histogram(q, only_flushed=True)
    low, high = (counts.index.min() - 2, counts.index.max() + 2) if len(counts) else (-8, 8)
    unstacked = {"base": 0}
    bars = [_bins(counts, ROUNDED, " in all") | unstacked, _bins(flushed, FLUSHED, " flushed") | unstacked]
    labels = [
        _share_label("flushed", q.stats.flushed_fraction, low, "left"),
        _share_label("clipped", q.stats.clipped_fraction, high, "right"),
    ]
    x, y = _histogram_axes(q, counts, low, high)
    return Panel("Magnitudes, and those flushed to zero", bars, x, y, labels=labels)


def _range_panel(q: Quantized) -> Panel:
    """Returns a histogram of the scaled magnitudes, coloured by where they fall in the format's range."""
    format, counts, stats = q.scheme.format, magnitude_histogram(q), q.stats
    bottom, normal, top = map(math.log2, (format.min_subnormal / 2, format.min_normal, format.max))
    if top - bottom < 64 or counts.empty:  # the axis depends on the format alone, so it stays put
        margin = max(5, (top - bottom) / 3)
        low, high = bottom - margin, top + margin
    else:
        low, high = max(counts.index.min(), -160) - 8, counts.index.max() + 8
    # What lies off the axis is piled up at its ends.
    ends = top + np.ceil((low - top) / BIN + 1) * BIN, top + np.floor((high - top) / BIN) * BIN
    counts = counts.groupby(np.clip(counts.index, *ends)).sum()
    zones = np.searchsorted([bottom, normal, top], counts.index.to_numpy() - BIN / 2)
    bars = _bins(counts, np.array([FLUSHED, SUBNORMAL, ROUNDED, CLIPPED])[zones].tolist(), ends=ends)
    too_large = "clipped" if q.scheme.saturate else "overflows"
    shapes, labels = [], []
    for name, share, color, start, stop in (
        ("flushed", stats.flushed_fraction, FLUSHED, low, min(bottom, high)),
        ("subnormal", stats.subnormal_fraction, SUBNORMAL, max(bottom, low), min(normal, high)),
        (too_large, stats.clipped_fraction + stats.overflow_fraction, CLIPPED, max(top, low), high),
    ):
        if start < stop:
            edge, side = (stop, "right") if name == too_large else (start, "left")
            shapes.append(zone(start, stop, color, 0.16))
            labels.append(_share_label(name, share, edge, side))
    x, y = _histogram_axes(q, counts, low, high)
    return Panel(f"Magnitudes against {plain_text(format.name)}'s range", [bars], x, y, shapes, labels)


def map_panel(q: Quantized, show: str = "error") -> Panel:
    """Returns a map of the tensor's "error", "scale", "flushed" share or "magnitude"."""
    cells, (height, width) = block_map(q, show)
    rows, columns = as_matrix(q.values).shape
    z = cells.double().numpy()
    finite_z = z[np.isfinite(z)]
    low, high = (float(finite_z.min()), float(finite_z.max())) if finite_z.size else (0.0, 1.0)
    if show in ("scale", "magnitude"):  # their cells hold log2
        z, low, high = z.round(2), math.floor(low), math.floor(high) + 1
        bar, value = colorbar(log2_ticks(low, high, 5), xpad=6, ypad=0), "2^%{z:.2f}"
    else:
        round_limits = 1e-4, 1e-3, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1
        low, high = 0, next((limit for limit in round_limits if high <= limit), high)
        z = np.minimum(z, high).round(4 - math.ceil(math.log10(high)))  # an overflow takes the top colour
        bar, value = colorbar(tickformat=".2~%", xpad=6, ypad=0), "%{z:.3~%}"
    hover = f"{value} near row %{{y:.0f}}, column %{{x:.0f}}"
    grid = {"x0": width / 2, "dx": width, "y0": height / 2, "dy": height}
    caption = f"column (cells of {min(height, rows):,} × {min(width, columns):,})"
    x, y = axis(caption, (0, columns), showgrid=False), axis("row", (rows, 0), showgrid=False)
    return Panel(MAP_TITLES[show], [heatmap(z, (low, high), "Viridis", hover, colorbar=bar, **grid)], x, y)


def _ranking_note(row: pd.Series) -> str:
    bits = "bits not given" if math.isnan(row.bits_per_value) else f"{number(row.bits_per_value)} bits"
    if math.isinf(row.balanced_error):
        return f"overflows · {bits}"
    parts = f"rows {percent(row.row_error)}, whole {percent(row.rel_error)}"
    return f"{percent(row.balanced_error)} ({parts}) · {bits}"


def _short_label(scheme: str) -> str:
    if scheme.startswith("Scheme("):
        return "custom"
    return scheme if len(scheme) <= LONGEST_LABEL else f"{scheme[: LONGEST_LABEL - 1]}…"


def schemes_panel(table: pd.DataFrame, chosen: str | None = None) -> Panel:
    """Returns a bar for each scheme in the table of `studies.compare_schemes`, with the least error first."""
    # Errors that print alike keep their order, so that a tie does not look like a ranking.
    table = table.iloc[np.argsort([float(f"{error:.3g}") for error in table.balanced_error], kind="stable")]
    traces = []
    for cause, (color, shape) in CAUSES.items():
        errors = table[f"balanced_{cause}"]
        lengths = errors * (errors / table.balanced_error)  # the causes' squares add up to the total's
        hovers = [f"{cause} values alone: {percent(error)}" for error in errors]
        pattern = {"shape": shape, "size": 6, "fillmode": "overlay"}
        traces.append(row_bars(lengths, color, cause, hovers, pattern=pattern))
    right = 1.04 * max(filter(math.isfinite, table.balanced_error), default=0) or 1.0
    traces.append(row_notes([_ranking_note(row) for _, row in table.iterrows()], right))
    # The ticks are round numbers that end with the bars, and leave the rest of the axis to the notes.
    decade = 10 ** math.floor(math.log10(right / 5))
    step = next(factor * decade for factor in (1, 2, 5, 10) if right / (factor * decade) < 7)
    x = axis("", (0, 1.9 * right), percent_ticks(np.arange(0, right, step)))
    names = list(map(_short_label, table.index))
    y = row_axis(names, table.index.get_loc(chosen) if chosen in table.index else None)
    room_for_names = max(0.07, 0.009 * max(map(len, names), default=0) - 0.03)
    return Panel("Balanced error, of the rows and the whole", traces, x, y, across=(room_for_names, 1))


def overview(q: Quantized, table: pd.DataFrame, show: str, chosen: str) -> Spec:
    """Returns the figure of the explorer's Tensor tab. `table` ranks the schemes, and `chosen` is q's row."""
    # Seven rows fit. Each further one adds to the ranking's height alone.
    extra = 16 * max(len(table) - 7, 0)
    inner = 312 + extra
    lower, upper = (0, (115 + extra) / inner), ((190 + extra) / inner, 1)
    cells, ranking = map_panel(q, show), schemes_panel(table, chosen)
    cells.traces[0]["colorbar"] |= {"y": 1, "yanchor": "top", "len": 1 - upper[0]}
    panels = magnitudes_panel(q).at((0, 0.47), upper), cells.at((0.57, 1), upper), ranking._replace(up=lower)
    return compose(*panels, height=inner + 48, legend=legend_at(1.09, lower[1] - 0.015), t=22, r=65, b=26)
