"""Panels about a search: the frontier, and one plan layer by layer."""

import re

import pandas as pd

from ..planning.assignment import Choice
from ..planning.result import CHOSEN, EDITED, ENDS, RANDOM, SEARCHED, UNIFORM, Search
from .style import CLEAR, TEXT, Panel, Spec, axis_title, finite, plain_text

FAMILIES = {
    RANDOM: ("#999999", "x", "markers"),
    ENDS: ("#E69F00", "square", "lines+markers"),
    SEARCHED: ("#2A85C2", "circle", "lines+markers"),
    UNIFORM: ("#009E73", "diamond", "markers+text"),
    CHOSEN: ("#2A85C2", "star", "markers"),
    EDITED: ("#CC79A7", "triangle-up", "markers"),
}
SHADES = "#D9E8F5", "#6BAED6", "#08519C"  # darker is narrower


def frontier_panel(search: Search, selected: int | None = None) -> Panel:
    points, metric, traces = search.points, search.metric, []
    for family, (color, symbol, mode) in FAMILIES.items():
        rows = points[points.family.isin([family, CHOSEN if family == SEARCHED else family])].sort_values(
            "time"
        )
        commonest = [plain_text(pd.Series(search.choices[at]).mode()[0]) for at in rows.index]
        traces += [
            {
                "type": "scatter",
                "mode": mode,
                "name": family + " layers wide" * (family == ENDS),
                "x": finite(rows.time),
                "y": finite(rows[metric]),
                "customdata": rows.index.tolist(),
                "text": commonest,
                "textposition": "top center",
                "hovertext": [
                    f"{r.family}: {r[metric]:.3g}, with {r.share:.0%} of the FLOPs narrowest"
                    for _, r in rows.iterrows()
                ],
                "hoverinfo": "text",
                "cliponaxis": False,
                "line": {"color": color, "dash": "dash" if family == ENDS else "solid"},
                "marker": {"color": color, "symbol": symbol, "size": 18 if family == CHOSEN else 10},
            }
        ] * (len(rows) > 0)
    if selected is not None:
        ring = {"size": 26, "color": CLEAR, "line": {"color": TEXT, "width": 2}}
        at = {"x": finite([points.time[selected]]), "y": finite([points[metric][selected]])}
        traces.insert(
            0,
            {
                "type": "scatter",
                "mode": "markers",
                "marker": ring,
                "showlegend": False,
                "hoverinfo": "skip",
                **at,
            },
        )
    y = {
        "type": "log",
        "dtick": "D2",
        "tickformat": "~g",
        **axis_title("KL, nats" if metric == "kl" else "change of the loss"),
    }
    return Panel(
        "Quality against cost, on held-out batches", traces, axis_title("estimated matmul time ÷ bf16"), y
    )


def layer_grid(layers: list[str]) -> dict[tuple[str, int], str]:
    """A row for each kind of layer, and a column for each block."""
    grid = {}
    for layer in layers:
        block = re.search(r"(?<![^.])(0|[1-9]\d*)(?![^.])", layer)
        kind = f"{layer[: block.start()]}*{layer[block.end() :]}" if block else layer
        grid[kind, int(block[0]) if block else 0] = layer
    return grid


def plan_panel(search: Search, choice: Choice) -> Panel:
    grid, names = layer_grid(list(choice)), list(search.recipes)
    kinds, blocks = list(dict.fromkeys(kind for kind, _ in grid)), range(max(block for _, block in grid) + 1)
    cells = [[grid.get((kind, block)) for block in blocks] for kind in kinds]

    def described(layer: str) -> str:
        alone = search.scores.forward[layer, search.narrowest[0]]
        return plain_text(f"{layer}: {choice[layer]}. In {search.narrowest[0]} it scores {alone:.2g}")

    heatmap: Spec = {
        "type": "heatmap",
        "z": [[None if layer is None else names.index(choice[layer]) for layer in row] for row in cells],
        "text": [["" if layer is None else described(layer) for layer in row] for row in cells],
        "hoverinfo": "text",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": len(names) - 1,
        "xgap": 2,
        "ygap": 2,
        "colorscale": [[at / 2, shade] for at, shade in enumerate(SHADES)],
        "showscale": False,
        "showlegend": False,
    }
    y = {
        "tickvals": list(range(len(kinds))),
        "ticktext": [plain_text(kind.rpartition("*.")[2][-22:]) for kind in kinds],
        "autorange": "reversed",
        "showgrid": False,
    }
    x = {"showgrid": False, "tickformat": "d", "dtick": -(-len(blocks) // 10), **axis_title("block")}
    return Panel(plain_text(f"The plan, from light to dark: {', '.join(names)}"), [heatmap], x, y)
