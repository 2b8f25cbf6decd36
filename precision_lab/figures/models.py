"""The curves of a training run."""

import numpy as np
import pandas as pd

from .style import (
    CLEAR,
    SERIES,
    TEXT,
    Panel,
    Spec,
    axis_title,
    compose,
    finite,
    log2,
    log2_axis,
    plain_text,
)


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
