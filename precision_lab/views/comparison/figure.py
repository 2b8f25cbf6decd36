"""The maps of a comparison of recipes."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd

from precision_lab.core.common.display import percent
from precision_lab.core.common.errors import require_choice
from precision_lab.models.tracing.layers import is_attention
from precision_lab.tools.compare.result import Comparison
from ..shared.layer_grid import kind_and_block, layer_grid, row_kinds
from ..shared.style import ROUNDED, Panel, Spec, alone, axis_title, finite, plain_text

CAUSES = {"share": ("x", "weight"), "gradient_share": ("gradient_x", "gradient_weight", "gradient_dy")}
SHARE_COLOURS = [[0, "rgba(127,127,127,0.12)"], [0.3, "#F0B35B"], [1, "#C23B00"]]
METRICS = {
    "rel_error": "Relative error",
    "scale": "Largest scale",
    "flushed_fraction": "Share flushed",
    "clipped_fraction": "Share clipped",
}
ROWS = "x", "weight", "dy"
ATTENTION_ROWS = "cached_k", "cached_v", "q", "k", "v", "qkv", "p", "out", "do", "ds", "dqkv"
ATTENTION_PARTS = {"x": "Q, P and the output", "weight": "K and V", "dy": "its gradients"}


def layer_matrix(comparison: Comparison, recipe: str, metric: str = "rel_error") -> pd.DataFrame:
    """Returns the metric with a row for each tensor as it is first cast, and a column for each layer.

    The layers are in the order in which they run.

    The last row of the errors is the parameters' gradient, which all the casts before it affect.
    """
    require_choice("recipe", recipe, list(comparison.runs))
    require_choice("metric", metric, METRICS)
    casts = comparison.tensors.loc[recipe][metric]
    matrix = casts.groupby(["tensor", "layer"], sort=False).first().unstack(sort=False)
    attention_rows = [tensor for tensor in ATTENTION_ROWS if tensor in matrix.index]
    has_weights = "x" in matrix.index or not attention_rows
    linear_rows = []
    if has_weights:
        linear_rows = [tensor for tensor in ROWS if comparison.has_gradients or tensor != "dy"]
    matrix = matrix.reindex(index=linear_rows + attention_rows, columns=casts.index.unique("layer"))
    if has_weights and comparison.has_gradients and metric == "rel_error":
        matrix.loc["gradient"] = comparison.layers.loc[recipe].grad_error
    return matrix


def metric_text(metric: str, value: float) -> str:
    """Returns a scale as a number, and any other metric as a percentage."""
    return f"{value:.3g}" if metric == "scale" else percent(value)


def _heatmap(rows: pd.DataFrame, first_row: int, colorscale: str, colorbar: Spec, metric: str) -> Spec:
    """Returns a trace with logarithmic colours, over at most four decades, or twelve for scales."""
    values = rows.to_numpy(float)
    logs = np.log10(values[np.isfinite(values) & (values > 0)])
    least, high = (float(logs.min()), float(logs.max())) if logs.size else (-3, 0.0)
    most_decades = 12 if metric == "scale" else 4
    low = min(max(least, high - most_decades), high - 0.3)

    def hover(tensor: str, layer: str, value: float) -> str:
        return "" if np.isnan(value) else f"{tensor} of {plain_text(layer)}: {metric_text(metric, value)}"

    with np.errstate(divide="ignore"):
        z = np.log10(values).clip(low, high)
    ticks = np.linspace(low, high, 2 if len(rows) == 1 else 4)
    labels = [metric_text(metric, float(f"{10**tick:.2g}")) for tick in ticks]
    return {
        "type": "heatmap",
        "z": [finite(row) for row in z],
        "y": [first_row + edge - 0.5 for edge in range(len(rows) + 1)],
        "text": [
            [hover(tensor, layer, value) for layer, value in row.items()] for tensor, row in rows.iterrows()
        ],
        "hoverinfo": "text",
        "hoverongaps": False,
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


def layer_heatmap(matrix: pd.DataFrame, recipe: str, metric: str) -> Spec:
    """Returns the figure of a `layer_matrix`.

    The gradient's row has colours of its own, because its error is far above any single cast's.
    """
    cast_rows = len(matrix.drop(index="gradient", errors="ignore"))
    has_gradient = cast_rows < len(matrix)
    upper_bar = {"len": 0.75 if has_gradient else 1, "y": 1, "yanchor": "top"}
    traces = [_heatmap(matrix[:cast_rows], 0, "Viridis", upper_bar, metric)]
    if has_gradient:
        lower_bar = {"len": 0.25, "y": 0, "yanchor": "bottom"}
        traces.append(_heatmap(matrix[cast_rows:], cast_rows, "Cividis", lower_bar, metric))
    title = f"{METRICS[metric]} under {recipe}"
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
    spec = alone(Panel(plain_text(title), traces, x, y), max(290, 90 + 22 * len(matrix)), left=0.03)
    spec["layout"]["margin"]["r"] = 100
    return spec


def cause_cells(comparison: Comparison, recipe: str) -> dict[tuple[int, int], str]:
    """Returns the layer at each (row, column) of the map, whose rows are projections and columns blocks."""
    require_choice("recipe", recipe, list(comparison.runs))
    run = comparison.runs[recipe]
    with_a_share = set(comparison.causes.layer[comparison.causes.recipe == recipe])
    as_they_ran = [run.layers.stack_of(site) for site, _ in run.work.covered]
    in_order = dict.fromkeys([*as_they_ran, *sorted(with_a_share)])
    grid = layer_grid([layer for layer in in_order if layer in with_a_share])
    rows = {kind: row for row, kind in enumerate(row_kinds(grid))}
    return {(rows[kind], block): layer for (kind, block), layer in grid.items()}


def _short_names(layers: list[str]) -> list[str]:
    """Returns each layer's name after its block's number, or its whole kind where two would be the same."""
    kinds = [kind_and_block(layer)[0] for layer in layers]
    ends = [kind.rpartition("*.")[2] for kind in kinds]
    names = [end if ends.count(end) == 1 else kind for end, kind in zip(ends, kinds, strict=True)]
    return [name if len(name) <= 40 else f"{name[:12]}…{name[-27:]}" for name in names]


def cause_map(comparison: Comparison, recipe: str, column: str, selected: Collection[str]) -> Spec:
    """Returns the map of each layer's share of the gap, with a frame around the `selected` layers.

    The colour follows the square root of a share, so that small causes show beside a large one.
    """
    cells = cause_cells(comparison, recipe)
    causes = comparison.causes[comparison.causes.recipe == recipe].set_index("layer")
    shares, records = causes[column].to_dict(), causes.to_dict("index")
    height = max((row for row, _ in cells), default=0) + 1
    width = max((block for _, block in cells), default=0) + 1
    grid = [[cells.get((row, block)) for block in range(width)] for row in range(height)]

    def hover(layer: str) -> str:
        names = ATTENTION_PARTS if is_attention(layer) else {}
        parts = []
        for part in CAUSES[column]:
            tensor = part.removeprefix("gradient_")
            parts.append(f"{names.get(tensor, tensor)} {percent(records[layer][part])}")
        return f"{plain_text(layer)}<br>{percent(shares[layer])} of the gap: {'; '.join(parts)}"

    top = max(shares.values(), default=0) or 1
    ticks = [float(f"{top * fraction:.1g}") for fraction in (0, 1 / 16, 1 / 4, 0.66)]
    heatmap = {
        "type": "heatmap",
        "z": [[None if layer is None else shares[layer] ** 0.5 for layer in row] for row in grid],
        "text": [["" if layer is None else hover(layer) for layer in row] for row in grid],
        "hoverinfo": "text",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": top**0.5,
        "xgap": 2,
        "ygap": 2,
        "colorscale": SHARE_COLOURS,
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "x": 1,
            "tickvals": [tick**0.5 for tick in ticks],
            "ticktext": list(map(percent, ticks)),
        },
        "showlegend": False,
    }
    names = _short_names([next((layer for layer in row if layer is not None), "") for row in grid])
    y = {
        "tickvals": list(range(height)),
        "ticktext": list(map(plain_text, names)),
        "autorange": "reversed",
        "showgrid": False,
    }
    x = {"showgrid": False, "tickformat": "d", "dtick": math.ceil(width / 15), **axis_title("block")}
    frames = [
        {"type": "rect", "yref": "y", "layer": "above", "line": {"color": ROUNDED, "width": 3}}
        | {"x0": block - 0.5, "x1": block + 0.5, "y0": row - 0.5, "y1": row + 0.5}
        for (row, block), layer in cells.items()
        if layer in selected
    ]
    affected = "gradients" if column == "gradient_share" else "outputs"
    title = plain_text(f"Each layer's share of {recipe}'s gap in the {affected}")
    spec = alone(Panel(title, [heatmap], x, y, frames), 90 + 24 * max(height, 4))
    spec["layout"]["margin"] |= {"l": 20 + 7 * max(map(len, names)), "r": 80}
    return spec
