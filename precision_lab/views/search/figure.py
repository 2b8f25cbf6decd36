"""Panels about a search: the frontier, and one plan layer by layer."""

import math
from collections.abc import Collection

import pandas as pd
from plotly.colors import sample_colorscale

from precision_lab.tools.search.assignment import RecipeByLayer
from precision_lab.tools.search.result import CHOSEN, EDITED, ENDS, RANDOM, SEARCHED, UNIFORM, Search
from ..shared.layer_grid import GAPS, LayerGrid
from ..shared.marks import Spec, heatmap, label, line, points, vertical_line
from ..shared.panels import Panel, axis, compose
from ..shared.style import CLEAR, SMALL, TEXT, plain_text, shortened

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


def _family_trace(search: Search, family: str, plans: pd.DataFrame) -> Spec:
    color, symbol, mode = FAMILIES[family]
    name, dash = (f"{family} layers wide", "dash") if family == ENDS else (family, "solid")
    hovers = [
        f"{plan.family}: {plan[search.metric]:.3g}, with {plan.share:.0%} narrowest"
        for _, plan in plans.iterrows()
    ]
    marker = {"color": color, "symbol": symbol, "size": 18 if family == CHOSEN else 10}
    trace = line(plans.set_index(search.cost)[search.metric], color, name, hovers, marker, dash=dash)
    commonest_recipes = [plain_text(pd.Series(search.choices[point]).mode()[0]) for point in plans.index]
    trace |= {"mode": mode, "text": commonest_recipes, "textposition": "top center", "cliponaxis": False}
    return trace | {"customdata": plans.index.tolist()}


def frontier_panel(search: Search, selected: int | None = None) -> Panel:
    """Returns the plans that `search` measured, as quality against estimated cost. `selected` is ringed."""
    plans, metric, traces = search.points, search.metric, []
    if selected is not None:
        x, y = plans[search.cost][selected], plans[metric][selected]
        traces.append(points([x], [y], CLEAR, size=26, line={"color": TEXT, "width": 2}))
    for family in FAMILIES:
        # The line through the searched plans also passes through the chosen one.
        families = [SEARCHED, CHOSEN] if family == SEARCHED else [family]
        members = plans[plans.family.isin(families)].sort_values(search.cost)
        if not members.empty:
            traces.append(_family_trace(search, family, members))
    digits = ".0e" if plans[metric].abs().min() < 1e-4 else "~g"  # longer labels would not fit
    title = "KL, nats" if metric == "kl" else "change of the loss"
    quality = axis(title, type="log", dtick="D2", tickformat=digits)
    cost = "estimated matmul time" if search.cost == "time" else "the cache's memory"
    return Panel("Quality against cost, on held-out batches", traces, axis(f"{cost} ÷ bf16"), quality)


def unmeasured_at(frontier: Panel, cost: float) -> Panel:
    """Returns the frontier, with a line at the cost of a plan whose quality is not known yet."""
    shapes = [vertical_line(cost, FAMILIES[EDITED][0], dash="dot")]
    return frontier._replace(shapes=shapes, labels=[label("your edit", cost, "right", bottom=0)])


def plan_panel(
    search: Search, choice: RecipeByLayer, outlined: Collection[str], fixed: Collection[str]
) -> Panel:
    """Returns a map of each layer's recipe. The `fixed` layers, which can take no other, carry a cross."""
    grid, names = LayerGrid(choice), list(search.recipes)
    shades = sample_colorscale(list(SHADES), len(names))
    scores = search.scores.forward.xs(search.narrowest[0], level="recipe").to_dict()

    def hover(layer: str) -> str:
        score = f"Its forward score in {search.narrowest[0]} is {scores[layer]:.2g}"
        return f"{plain_text(f'{layer}: {choice[layer]}')}<br>{plain_text(score)}"

    scale = [[at / (len(names) - 1), shade] for at, shade in enumerate(shades)]
    recipes = grid.rows_of(lambda layer: names.index(choice[layer]))
    cells = heatmap(recipes, (0, len(names) - 1), scale, grid.rows_of(hover, ""), **GAPS)
    square: Spec = {"symbol": "square", "size": 14, "line": {"color": TEXT, "width": 1}}
    key = [
        points([math.nan], [math.nan], shade, plain_text(shortened(name, LABEL_LETTERS)), **square)
        for name, shade in zip(names, shades, strict=True)
    ]
    if fixed:
        rows, blocks = zip(*(grid.cells[layer] for layer in fixed), strict=True)
        edge = {"color": "white", "width": 1}
        key.append(points(blocks, rows, "#333333", "cannot change", symbol="x", size=9, line=edge))
    traces = [cells, *(entry | {"legend": "legend2"} for entry in key)]
    x, y = grid.axes(LABEL_LETTERS, most_ticks=10)
    still = {"fixedrange": True}  # a click that slips must not zoom
    return Panel(
        "The plan", traces, x | still, y | still | {"tickfont": SMALL}, grid.frames(outlined, OUTLINE, 2)
    )


def frontier_beside_plan(frontier: Panel, plan: Panel) -> Spec:
    height, legend = max(400, 160 + 20 * len(plan.y["tickvals"])), {"x": 0, "xanchor": "left"}
    spec = compose(frontier.at((0, 0.37)), plan.at((0.6, 1)), height=height, legend=legend, t=52)
    # The key has a whole line above the titles, so it fits however narrow the map is.
    key = {
        "x": 0.98,
        "xanchor": "right",
        "y": 1,
        "yanchor": "top",
        "itemclick": False,
        "itemdoubleclick": False,
    }
    spec["layout"]["legend2"] = spec["layout"]["legend"] | key
    return spec
