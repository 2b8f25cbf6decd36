"""The panel about cast inputs."""

import math

from ..common.display import percent
from ..ops.inputs import CastInputs
from .style import CLIPPED, ROUNDED, TEXT, Panel, Spec, alone, axis_title, plain_text


def leaves(result: CastInputs) -> Spec:
    rows, errors = list(range(len(result.leaves))), [leaf.max_error for leaf in result.leaves]
    sizes = [math.log10(error) for error in errors if 0 < error < math.inf]
    low, high = math.floor(min([-4, *sizes])) - 1, math.ceil(max([2, *sizes]))
    ends = [min(max(error, 10.0**low), 10.0**high) for error in errors]
    notes = []
    for leaf in result.leaves:
        loss = f"off by up to {leaf.max_error:.3g}, relative error {percent(leaf.rel_error)}"
        notes.append(
            f"  {leaf.dtypes}: "
            + (leaf.action if leaf.action != "cast" else "overflows" if math.isinf(leaf.max_error) else loss)
        )
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "x": ends,
        "marker": {"color": [CLIPPED if math.isinf(error) else ROUNDED for error in errors]},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    text: Spec = {
        "type": "scatter",
        "mode": "text",
        "y": rows,
        "x": ends,
        "text": notes,
        "textposition": "middle right",
    }
    text |= {"textfont": {"color": TEXT, "size": 12}, "hoverinfo": "skip", "showlegend": False}
    x = {
        "type": "log",
        "range": [low, high + (high - low) * 0.9],
        "tickvals": [10.0**e for e in range(low + 1, high + 1)],
    }
    y = {
        "tickvals": rows,
        "ticktext": [plain_text(leaf.path) + " " for leaf in result.leaves],
        "automargin": True,
    }
    x |= {"tickformat": "~g", **axis_title("largest absolute change")}
    y |= {"range": [len(rows) - 0.4, -0.6], "showgrid": False}
    spec = alone(Panel("What each input lost", [bars, text], x, y), height=100 + 30 * len(rows))
    spec["layout"]["margin"]["autoexpand"] = True  # paths can be long
    return spec
