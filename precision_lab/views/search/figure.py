"""Panels about a search: the frontier, and one plan layer by layer."""

import math
from collections.abc import Collection, Sequence

import pandas as pd
from plotly.colors import sample_colorscale

from precision_lab.tools.search.assignment import RecipeByLayer
from precision_lab.tools.search.result import CHOSEN, EDITED, ENDS, RANDOM, SEARCHED, UNIFORM, Search
from ..shared.layer_grid import layer_grid, row_kinds
from ..shared.style import (
    CLEAR,
    TEXT,
    Panel,
    Spec,
    axis_title,
    compose,
    finite,
    last_letters,
    plain_text,
    vertical_line,
)

FAMILIES = {
    RANDOM: ("#999999", "pentagon", "markers"),
    ENDS: ("#E69F00", "square", "lines+markers"),
    SEARCHED: ("#2A85C2", "circle", "lines+markers"),
    UNIFORM: ("#009E73", "diamond", "markers+text"),
    CHOSEN: ("#2A85C2", "star", "markers"),
    EDITED: ("#CC79A7", "triangle-up", "markers"),
}
SHADES = "rgb(217,232,245)", "rgb(107,174,214)", "rgb(8,81,156)"  # darker is narrower
OUTLINE, LABEL_LETTERS = "#E69F00", 25


def _family_trace(search: Search, family: str, points: pd.DataFrame) -> Spec:
    color, symbol, mode = FAMILIES[family]
    commonest_recipes = [plain_text(pd.Series(search.choices[point]).mode()[0]) for point in points.index]
    return {
        "type": "scatter",
        "mode": mode,
        "name": f"{family} layers wide" if family == ENDS else family,
        "x": finite(points[search.cost]),
        "y": finite(points[search.metric]),
        "customdata": points.index.tolist(),
        "text": commonest_recipes,
        "textposition": "top center",
        "hovertext": [
            f"{point.family}: {point[search.metric]:.3g}, with {point.share:.0%} narrowest"
            for _, point in points.iterrows()
        ],
        "hoverinfo": "text",
        "cliponaxis": False,
        "line": {"color": color, "dash": "dash" if family == ENDS else "solid"},
        "marker": {"color": color, "symbol": symbol, "size": 18 if family == CHOSEN else 10},
    }


def _ring(x: float, y: float) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": finite([x]),
        "y": finite([y]),
        "marker": {"size": 26, "color": CLEAR, "line": {"color": TEXT, "width": 2}},
        "showlegend": False,
        "hoverinfo": "skip",
    }


def frontier_panel(search: Search, selected: int | None = None) -> Panel:
    """Returns each measured plan's quality against its cost, with a ring around the `selected` point."""
    points, metric = search.points, search.metric
    traces = []
    if selected is not None:
        traces.append(_ring(points[search.cost][selected], points[metric][selected]))
    for family in FAMILIES:
        # The line through the searched plans also passes through the chosen one.
        families = [SEARCHED, CHOSEN] if family == SEARCHED else [family]
        members = points[points.family.isin(families)].sort_values(search.cost)
        if not members.empty:
            traces.append(_family_trace(search, family, members))
    y = {
        "type": "log",
        "dtick": "D2",
        "tickformat": ".0e" if points[metric].abs().min() < 1e-4 else "~g",  # longer labels would not fit
        **axis_title("KL, nats" if metric == "kl" else "change of the loss"),
    }
    cost = "estimated matmul time" if search.cost == "time" else "the cache's memory"
    return Panel("Quality against cost, on held-out batches", traces, axis_title(f"{cost} ÷ bf16"), y)


def _shortened(name: str) -> str:
    return plain_text(last_letters(name, LABEL_LETTERS))


def _row_label(kind: str, kinds: list[str]) -> str:
    """Returns the kind's name within its block.

    If an encoder and a decoder both have that name, the stack's name is put before it.
    """
    path, _, name = kind.rpartition("*.")
    namesakes = [other.split(".") for other in kinds if other != kind and other.rpartition("*.")[2] == name]
    stacks = [part for part in path.split(".") if part and any(part not in other for other in namesakes)]
    if not stacks:
        while len(name) > LABEL_LETTERS and "." in name:
            name = name.partition(".")[2]
        return _shortened(name)
    stack = stacks[0][:7]
    return plain_text(f"{stack}…{name[len(stack) + 1 - LABEL_LETTERS :]}")


def _key_entry(name: str, marker: Spec, cells: Sequence[tuple[int, int]] = ()) -> Spec:
    """Returns an entry of the plan's key, which also marks these cells. Clicks pass through it to the map."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "legend": "legend2",
        "x": [block for _, block in cells] or [None],
        "y": [row for row, _ in cells] or [None],
        "marker": marker,
        "hoverinfo": "skip",
    }


def _outline(cells: Sequence[tuple[int, int]]) -> Spec:
    corners = (-0.5, -0.5), (-0.5, 0.5), (0.5, 0.5), (0.5, -0.5), (-0.5, -0.5)
    x: list[float | None] = []
    y: list[float | None] = []
    for row, block in cells:
        x += [*(block + across for across, _ in corners), None]
        y += [*(row + down for _, down in corners), None]
    line = {"color": OUTLINE, "width": 2}
    return {
        "type": "scatter",
        "mode": "lines",
        "x": x,
        "y": y,
        "line": line,
        "hoverinfo": "skip",
        "showlegend": False,
    }


def plan_panel(
    search: Search, choice: RecipeByLayer, outlined: Collection[str], fixed: Collection[str]
) -> Panel:
    """Returns a map of each layer's recipe. The `fixed` layers, which can take no other, carry a cross."""
    grid, names = layer_grid(list(choice)), list(search.recipes)
    kinds, blocks = row_kinds(grid), range(max(block for _, block in grid) + 1)
    cells = [[grid.get((kind, block)) for block in blocks] for kind in kinds]
    cell_of = {layer: (kinds.index(kind), block) for (kind, block), layer in grid.items()}
    shades = sample_colorscale(list(SHADES), len(names))
    scores = search.scores.forward.xs(search.narrowest[0], level="recipe").to_dict()

    def hover(layer: str) -> str:
        score = f"Its forward score in {search.narrowest[0]} is {scores[layer]:.2g}"
        return f"{plain_text(f'{layer}: {choice[layer]}')}<br>{plain_text(score)}"

    heatmap: Spec = {
        "type": "heatmap",
        "z": [[None if layer is None else names.index(choice[layer]) for layer in row] for row in cells],
        "text": [["" if layer is None else hover(layer) for layer in row] for row in cells],
        "hoverinfo": "text",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": len(names) - 1,
        "xgap": 2,
        "ygap": 2,
        "colorscale": [[at / (len(names) - 1), shade] for at, shade in enumerate(shades)],
        "showscale": False,
        "showlegend": False,
    }
    square = {"symbol": "square", "size": 14, "line": {"color": TEXT, "width": 1}}
    key = [
        _key_entry(_shortened(name), square | {"color": shade})
        for name, shade in zip(names, shades, strict=True)
    ]
    if fixed:
        cross = {"symbol": "x", "size": 9, "color": "#333333", "line": {"color": "white", "width": 1}}
        key.append(_key_entry("cannot change", cross, [cell_of[layer] for layer in fixed]))
    fixed_axis = {"showgrid": False, "fixedrange": True}  # a click that slips must not zoom
    y = {
        "tickvals": list(range(len(kinds))),
        "ticktext": [_row_label(kind, kinds) for kind in kinds],
        "tickfont": {"size": 12},
    }
    x = {"tickformat": "d", "dtick": math.ceil(len(blocks) / 10), **axis_title("block")}
    return Panel(
        "The plan",
        [heatmap, *key, _outline([cell_of[layer] for layer in outlined])],
        x | fixed_axis | {"range": [-0.55, len(blocks) - 0.45]},
        y | fixed_axis | {"range": [len(kinds) - 0.45, -0.55]},
    )


def unmeasured_at(frontier: Panel, cost: float) -> Panel:
    """Returns the frontier, with a line at the cost of a plan whose quality is not known yet."""
    line = vertical_line(cost, color=FAMILIES[EDITED][0], dash="dot")
    return frontier._replace(
        shapes=[line],
        labels=[{"text": "your edit", "x": cost, "y": 0, "yanchor": "bottom", "xanchor": "right"}],
    )


def frontier_beside_plan(frontier: Panel, plan: Panel) -> Spec:
    height = max(400, 160 + 20 * len(plan.y["tickvals"]))
    spec = compose([(frontier, (0, 0.37), (0, 1)), (plan, (0.6, 1), (0, 1))], height)
    layout = spec["layout"]
    # The key has a whole line above the titles, so it fits however narrow the map is.
    layout["margin"]["t"] = 52
    position = {"x": 0.98, "xanchor": "right", "y": 1, "yanchor": "top"}
    layout["legend2"] = layout["legend"] | position | {"itemclick": False, "itemdoubleclick": False}
    layout["legend"] |= {"x": 0, "xanchor": "left"}
    return spec
