"""The maps of a comparison of recipes."""

import numpy as np
import pandas as pd

from ..common.errors import require_choice
from ..models.compare import Comparison
from .style import (
    Panel,
    Spec,
    alone,
    axis_title,
    finite,
    plain_text,
)

METRICS = {
    "rel_error": "Relative error",
    "flushed_fraction": "Share flushed",
    "clipped_fraction": "Share clipped",
}
# Each tensor as it is first cast, and last the parameters' gradient, which all the casts before it affect.
ROWS = ("x", "weight", "dy", "gradient")


def layer_matrix(comparison: Comparison, recipe: str, metric: str = "rel_error") -> pd.DataFrame:
    """A row for each tensor and a column for each emulated layer, in the order in which they run."""
    require_choice("recipe", recipe, list(comparison.runs))
    require_choice("metric", metric, METRICS)
    casts = comparison.tensors.loc[recipe][metric]
    matrix = casts.groupby(["tensor", "layer"], sort=False).first().unstack(sort=False)
    matrix = matrix.reindex(index=list(ROWS), columns=casts.index.unique("layer"))
    if metric != "rel_error":
        return matrix.drop(index="gradient")
    matrix.loc["gradient"] = comparison.layers.loc[recipe].grad_error
    return matrix


def _heat(rows: pd.DataFrame, first_row: int, colorscale: str, colorbar: Spec) -> Spec:
    """The colours are logarithmic, over at most four decades."""
    values = rows.to_numpy(float)
    known = np.log10(values[np.isfinite(values) & (values > 0)])
    high = float(known.max()) if known.size else 0.0
    low = min(max(float(known.min()) if known.size else -3, high - 4), high - 0.3)
    with np.errstate(divide="ignore"):
        z = np.log10(values).clip(low, high)
    ticks = np.linspace(low, high, 2 if len(rows) == 1 else 4)
    labels = [f"{10**tick:.0%}" if tick > -1 else f"{100 * 10**tick:.2g}%" for tick in ticks]
    return {
        "type": "heatmap",
        "z": [finite(row) for row in z],
        "y": [first_row + edge - 0.5 for edge in range(len(rows) + 1)],
        "text": [
            [f"{tensor} of {plain_text(name)}: {v:.3%}" for name, v in row.items()]
            for tensor, row in rows.iterrows()
        ],
        "hoverinfo": "text",
        "zmin": low,
        "zmax": high,
        "ygap": 3,
        "colorscale": colorscale,
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "x": 1,
            "tickvals": finite(ticks),
            "ticktext": labels,
            **colorbar,
        },
        "showlegend": False,
    }


def layer_heatmap(matrix: pd.DataFrame, title: str) -> Spec:
    """The gradient has colours of its own, because its error is far above any single cast's."""
    share = 3 / len(matrix)
    traces = [_heat(matrix[:3], 0, "Viridis", {"len": share, "y": 1, "yanchor": "top"})]
    if share < 1:
        traces.append(_heat(matrix[3:], 3, "Cividis", {"len": 1 - share, "y": 0, "yanchor": "bottom"}))
    names = list(matrix.columns)
    shown = sorted({len(names) * eighth // 8 for eighth in (1, 3, 5, 7)})
    short = [plain_text(".".join(names[i].split(".")[-3:])) for i in shown]
    x = {"tickvals": shown, "ticktext": short, "showgrid": False, **axis_title("layers, in order")}
    y = {
        "tickvals": list(range(len(matrix))),
        "ticktext": list(matrix.index),
        "autorange": "reversed",
        "showgrid": False,
    }
    spec = alone(Panel(plain_text(title), traces, x, y), 290, left=0.03)
    spec["layout"]["margin"]["r"] = 100
    return spec
