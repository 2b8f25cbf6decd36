"""Panels about whole models: the layer × tensor heatmap, and training curves."""

import numpy as np
import pandas as pd

from ..common.errors import require_choice
from ..models.compare import Comparison
from .style import (
    CLEAR,
    SERIES,
    TEXT,
    Panel,
    Spec,
    alone,
    axis_title,
    compose,
    finite,
    log2,
    log2_axis,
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


def training_curves(log: pd.DataFrame, steps: int | None = None) -> Spec:
    """Means over short windows of steps. The band spans the first recipe's seeds."""
    last = steps or int(log.step.max()) + 1
    window = max(last // 60, 1)
    means = log.groupby(["recipe", "seed", log.step // window * window + window // 2], sort=False).mean()
    first, seed = log.recipe.iloc[0], log.seed.iloc[0]
    seeds = means.loss[first].unstack("seed")
    edge = {
        "type": "scatter",
        "mode": "lines",
        "x": seeds.index.tolist(),
        "line": {"color": CLEAR},
        "hoverinfo": "skip",
    }
    band = {
        "fill": "tonexty",
        "fillcolor": "rgba(127,127,127,0.25)",
        "name": f"{plain_text(first)} over {seeds.shape[1]} seeds",
    }
    noise = [
        edge | {"y": finite(seeds.min(axis=1)), "showlegend": False},
        edge | band | {"y": finite(seeds.max(axis=1))},
    ]

    def lines(column: str) -> list[Spec]:
        traces = []
        for number, name in enumerate(log.recipe.unique()):
            values, (color, dash) = means[column][name][seed], SERIES[number % len(SERIES)]
            traces.append(
                {
                    "type": "scatter",
                    "mode": "lines",
                    "name": plain_text(name),
                    "legendgroup": str(number),
                    "showlegend": column == "loss",
                    "x": values.index.tolist(),
                    "y": log2(values) if column == "dy_scale" else finite(values),
                    "line": {"color": color, "dash": dash},
                }
            )
        return traces

    x, share = {"range": [0, last], "nticks": 4}, {"tickformat": ".2~p", "rangemode": "tozero", "nticks": 4}
    loss = {
        "type": "log",
        "tickvals": [m * 10.0**e for e in range(-3, 3) for m in (1, 2, 5)],
        "tickformat": "~g",
        **axis_title("nats"),
    }
    diverged = ", ".join(map(plain_text, log.recipe[~np.isfinite(log.loss)].unique()))
    note = [
        {"text": f"not finite: {diverged}", "x": last, "xanchor": "right", "font": {"color": TEXT}}
    ] * bool(diverged)
    traces = (noise if seeds.shape[1] > 1 else []) + lines("loss")
    small = [
        Panel("Largest dy scale", lines("dy_scale"), x, log2_axis(means.dy_scale)),
        Panel("Clipped", lines("clipped_fraction"), x, share),
        Panel("Flushed", lines("flushed_fraction"), x, share),
        Panel("Updates lost", lines("updates_lost"), x, share),
    ]
    placed = [(panel, (0.275 * i, 0.275 * i + 0.175), (0, 0.26)) for i, panel in enumerate(small)]
    return compose(
        [
            (
                Panel("Training loss", traces, x | {"nticks": 8} | axis_title("step"), loss, labels=note),
                (0, 1),
                (0.45, 1),
            ),
            *placed,
        ],
        500,
    )
