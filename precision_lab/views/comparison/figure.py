"""The maps of a comparison of recipes."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from precision_lab.core.common.display import percent
from precision_lab.core.common.errors import require_choice
from precision_lab.models.tracing.layers import is_attention
from precision_lab.tools.compare.result import Comparison
from ..shared.layer_grid import GAPS, LayerGrid
from ..shared.marks import Spec, colorbar, heatmap
from ..shared.panels import Panel, axis, compose, row_axis
from ..shared.style import CALM, HOT, ROUNDED, WARM, plain_text

CAUSES = {"share": ("x", "weight"), "gradient_share": ("gradient_x", "gradient_weight", "gradient_dy")}
SHARE_COLOURS = [[0, CALM], [0.3, WARM], [1, HOT]]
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

    The layers are in the order in which they run. The last row of the errors is the parameters' gradient,
    which all the casts before it affect.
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


def _heatmap(rows: pd.DataFrame, first_row: int, colorscale: str, metric: str, **bar: object) -> Spec:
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
    logs_at_ticks = np.linspace(low, high, 2 if len(rows) == 1 else 4)
    ticks = {tick: metric_text(metric, float(f"{10**tick:.2g}")) for tick in logs_at_ticks}
    hovers = [
        [hover(tensor, layer, value) for layer, value in row.items()] for tensor, row in rows.iterrows()
    ]
    edges = [first_row + edge - 0.5 for edge in range(len(rows) + 1)]
    return heatmap(z, (low, high), colorscale, hovers, y=edges, ygap=3, colorbar=colorbar(ticks, **bar))


def layers_map(comparison: Comparison, recipe: str, metric: str = "rel_error") -> Spec:
    """Returns a layer × tensor map of "rel_error", "scale", "flushed_fraction" or "clipped_fraction"."""
    return layer_heatmap(layer_matrix(comparison, recipe, metric), recipe, metric)


def layer_heatmap(matrix: pd.DataFrame, recipe: str, metric: str) -> Spec:
    """Returns the figure of a `layer_matrix`.

    The gradient's row has colours of its own, because its error is far above any single cast's.
    """
    casts = matrix.drop(index="gradient", errors="ignore")
    has_gradient = len(casts) < len(matrix)
    traces = [_heatmap(casts, 0, "Viridis", metric, len=0.75 if has_gradient else 1, y=1, yanchor="top")]
    if has_gradient:
        traces.append(_heatmap(matrix[-1:], len(casts), "Cividis", metric, len=0.25, y=0, yanchor="bottom"))
    named = (len(matrix.columns) * eighth // 8 for eighth in (1, 3, 5, 7))
    ticks = {at: plain_text(".".join(matrix.columns[at].split(".")[-3:])) for at in named}
    x = axis("layers, in order", ticks=ticks, showgrid=False)
    panel = Panel(plain_text(f"{METRICS[metric]} under {recipe}"), traces, x, row_axis(matrix.index))
    return compose(panel.at((0.03, 1)), height=max(290, 90 + 22 * len(matrix)), r=100)


def cause_grid(comparison: Comparison, recipe: str) -> LayerGrid:
    """Returns the layers that have a share of the recipe's gap, in the order in which they ran."""
    require_choice("recipe", recipe, list(comparison.runs))
    run = comparison.runs[recipe]
    with_a_share = set(comparison.causes.layer[comparison.causes.recipe == recipe])
    as_they_ran = [run.layers.stack_of(site) for site, _ in run.work.covered]
    return LayerGrid(layer for layer in [*as_they_ran, *sorted(with_a_share)] if layer in with_a_share)


def causes_map(
    comparison: Comparison, recipe: str, gradients: bool = False, selected: Collection[str] = ()
) -> Spec:
    """Returns a block × projection map of each layer's share of the gap. `selected` layers are framed.

    The colour follows the square root of a share, so that small causes show beside a large one.
    """
    if gradients and not comparison.has_gradients:
        raise ValueError("This comparison was made with gradients=False.")
    grid, column = cause_grid(comparison, recipe), "gradient_share" if gradients else "share"
    causes = comparison.causes[comparison.causes.recipe == recipe].set_index("layer")
    shares, records = causes[column].to_dict(), causes.to_dict("index")

    def hover(layer: str) -> str:
        names = ATTENTION_PARTS if is_attention(layer) else {}
        parts = []
        for part in CAUSES[column]:
            tensor = part.removeprefix("gradient_")
            parts.append(f"{names.get(tensor, tensor)} {percent(records[layer][part])}")
        return f"{plain_text(layer)}<br>{percent(shares[layer])} of the gap: {'; '.join(parts)}"

    top = max(shares.values(), default=0) or 1
    ticks = [float(f"{top * fraction:.1g}") for fraction in (0, 1 / 16, 1 / 4, 0.66)]
    bar = colorbar({tick**0.5: percent(tick) for tick in ticks})
    roots, hovers = grid.rows_of(lambda layer: shares[layer] ** 0.5), grid.rows_of(hover, "")
    cells = heatmap(roots, (0, top**0.5), SHARE_COLOURS, hovers, colorbar=bar, **GAPS)
    x, y = grid.axes(longest_name=40, most_ticks=15)
    affected = "gradients" if gradients else "outputs"
    title = plain_text(f"Each layer's share of {recipe}'s gap in the {affected}")
    panel = Panel(title, [cells], x, y, grid.frames(selected, ROUNDED, 3))
    return compose(panel, height=90 + 24 * max(grid.height, 4), l=20 + 7 * max(map(len, y["ticktext"])), r=80)
