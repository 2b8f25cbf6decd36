"""Panels about whole models: the layer × tensor heatmap, and training curves."""

import numpy as np
import pandas as pd

from ..errors import require_choice
from ..models.compare import Comparison
from .style import CLEAR, TEXT, Panel, Spec, alone, axis_title, compose, finite, log2, log2_axis, plain_text

METRICS = {
    "rel_error": "Relative error",
    "flushed_fraction": "Share flushed",
    "clipped_fraction": "Share clipped",
}
# Each tensor as it is first cast, and last the parameters' gradient, which all the casts before it affect.
ROWS = ("x", "weight", "dy", "gradient")
RECIPE_STYLES = [
    ("#2A85C2", "solid"),
    ("#E69F00", "dash"),
    ("#009E73", "dot"),
    ("#CC79A7", "dashdot"),
    ("#D55E00", "longdash"),
]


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


def layer_heatmap(matrix: pd.DataFrame, title: str) -> Spec:
    """The colours are logarithmic, because a gradient's error is far above a single cast's."""
    names, values = list(map(plain_text, matrix.columns)), matrix.to_numpy(float)
    known = np.log10(values[np.isfinite(values) & (values > 0)])
    high = float(known.max()) if known.size else 0.0
    low = min(max(float(known.min()) if known.size else -3, high - 4), high - 0.5)
    with np.errstate(divide="ignore"):
        z = np.log10(values).clip(low, high)
    ticks = [
        t
        for t in np.log10(
            np.outer(10.0 ** np.arange(-12, 4), [1, 3] if high - low > 1 else [1, 2, 5]).flatten()
        )
        if low <= t <= high
    ]
    heatmap = {
        "type": "heatmap",
        "z": [finite(row) for row in z],
        "text": [
            [f"{tensor} of {name}: {v:.3%}" for name, v in zip(names, row, strict=True)]
            for tensor, row in zip(matrix.index, values, strict=True)
        ],
        "hoverinfo": "text",
        "zmin": low,
        "zmax": high,
        "ygap": 3,
        "colorscale": "Viridis",
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "x": 1,
            "tickvals": finite(ticks),
            "ticktext": [f"{10**t * 100:.2g}%" if t < 0 else f"{10**t:.0%}" for t in ticks],
        },
        "showlegend": False,
    }
    shown = list(range(0, len(names), max(len(names) // 5, 1)))[:5]
    x = {
        "tickvals": shown,
        "ticktext": [names[i][-22:] for i in shown],
        "showgrid": False,
        **axis_title("layers, in order"),
    }
    y = {
        "tickvals": list(range(len(matrix))),
        "ticktext": list(matrix.index),
        "autorange": "reversed",
        "showgrid": False,
    }
    spec = alone(Panel(plain_text(title), [heatmap], x, y), 270, left=0.03)
    spec["layout"]["margin"]["r"] = 70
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
            values, (color, dash) = means[column][name][seed], RECIPE_STYLES[number % len(RECIPE_STYLES)]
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

    x, share = {"range": [0, last], "nticks": 4}, {"tickformat": ".2~%", "rangemode": "tozero", "nticks": 4}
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
    placed = [(panel, (0.27 * i, 0.27 * i + 0.19), (0, 0.26)) for i, panel in enumerate(small)]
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
