"""The panel that ranks schemes on one tensor."""

import math

import numpy as np
import pandas as pd

from precision_lab.core.common.display import number, percent
from ..shared.style import CLIPPED, FLUSHED, ROUNDED, Panel, Spec, finite, plain_text, row_axis, text_column

LONGEST_LABEL = 22
CAUSES = {"rounded": (ROUNDED, ""), "flushed": (FLUSHED, "."), "clipped": (CLIPPED, "/")}


def _ticks(top: float) -> list[float]:
    """Returns round numbers from 0 to `top`, leaving the rest of the axis free for text."""
    decade = 10 ** math.floor(math.log10(top / 5))
    step = next(factor * decade for factor in (1, 2, 5, 10) if top / (factor * decade) < 7)
    return np.arange(0, top, step).tolist()


def _note(row: pd.Series) -> str:
    bits = "bits not given" if math.isnan(row.bits_per_value) else f"{number(row.bits_per_value)} bits"
    if math.isinf(row.balanced_error):
        return f"overflows · {bits}"
    parts = f"rows {percent(row.row_error)}, whole {percent(row.rel_error)}"
    return f"{percent(row.balanced_error)} ({parts}) · {bits}"


def _cause_bars(table: pd.DataFrame, cause: str) -> Spec:
    error = table[f"balanced_{cause}"]
    color, pattern = CAUSES[cause]
    part_of_bar = error * (error / table.balanced_error)  # the causes' squares add up to the total's
    return {
        "type": "bar",
        "orientation": "h",
        "name": cause,
        "y": list(range(len(table))),
        "x": finite(part_of_bar),
        "customdata": list(map(percent, error)),
        "marker": {"color": color, "pattern": {"shape": pattern, "size": 6, "fillmode": "overlay"}},
        "hovertemplate": f"{cause} values alone: %{{customdata}}<extra></extra>",
    }


def _short_label(scheme: str) -> str:
    if scheme.startswith("Scheme("):
        return "custom"
    return scheme if len(scheme) <= LONGEST_LABEL else f"{scheme[: LONGEST_LABEL - 1]}…"


def labels_width(table: pd.DataFrame) -> float:
    """Returns the share of a figure's width to leave for the schemes' names."""
    longest = max((len(_short_label(scheme)) for scheme in table.index), default=0)
    return max(0.07, 0.009 * longest - 0.03)


def schemes_panel(table: pd.DataFrame, chosen: str | None = None) -> Panel:
    """Returns a bar for each row of `studies.compare_schemes`, with the least error first."""
    # Errors that print alike keep their order, so that a tie does not look like a ranking.
    table = table.sort_values(
        "balanced_error", kind="stable", key=lambda errors: errors.map("{:.3g}".format).map(float)
    )
    labels = []
    for scheme in table.index:
        name = plain_text(_short_label(scheme))
        labels.append(f"<b>▸ {name}</b> " if scheme == chosen else f"{name} ")
    right = 1.04 * max(filter(math.isfinite, table.balanced_error), default=0) or 1.0
    notes = text_column([_note(row) for _, row in table.iterrows()], right)
    ticks = _ticks(right)
    return Panel(
        "Balanced error, of the rows and the whole",
        [*(_cause_bars(table, cause) for cause in CAUSES), notes],
        {"range": [0, 1.9 * right], "tickvals": ticks, "ticktext": list(map(percent, ticks))},
        row_axis(labels),
    )
