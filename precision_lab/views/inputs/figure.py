"""The figure about cast inputs."""

import math

import pandas as pd

from precision_lab.core.common.display import number, percent
from precision_lab.core.ops.casts.inputs import CastInputs, Leaf
from ..shared.style import ROUNDED, TEXT, Panel, Spec, alone, last_letters, plain_text, row_axis, text_column

LOWEST, HIGHEST = 1e-5, 3.0  # the errors shown. A bar beyond them stops there, and its text has the number.
LONGEST_PATH, LONGEST_RESULT = 32, 20
PIXELS_PER_LETTER = 7


def _own_loss(leaf: Leaf) -> str:
    if math.isinf(leaf.max_error):
        return "overflows"
    return f"off by up to {number(leaf.max_error)}" if leaf.max_error else "exact"


def _note(leaf: Leaf, effects: pd.DataFrame | None) -> str:
    if leaf.action != "cast":
        return leaf.action
    if effects is None:
        loss = _own_loss(leaf)
        return f"{percent(leaf.rel_error)}, {loss}" if 0 < leaf.rel_error < math.inf else loss
    error, result = effects.loc[leaf.path]
    where = last_letters(result, LONGEST_RESULT) or "the result"
    if math.isinf(error):
        return f"breaks {where} (input {_own_loss(leaf)})"
    effect = f"{percent(error)} in {where}" if error else "no effect"
    return f"{effect} (input {_own_loss(leaf)})"


def leaves(result: CastInputs, effects: pd.DataFrame | None) -> Spec:
    """Returns a bar for each cast input: its effect, from `InputEffects.table`, or else its own error."""
    rows = list(range(len(result.leaves)))
    errors = [
        leaf.rel_error if effects is None or leaf.action != "cast" else float(effects.error[leaf.path])
        for leaf in result.leaves
    ]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "x": [min(max(error, LOWEST * 1.1), HIGHEST) if error else None for error in errors],
        "marker": {"color": TEXT if effects is None else ROUNDED},
        "hovertext": [f"{leaf.dtypes}, off by {percent(leaf.rel_error)} itself" for leaf in result.leaves],
        "hoverinfo": "text",
        "showlegend": False,
    }
    notes = [_note(leaf, effects) for leaf in result.leaves]
    paths = [last_letters(leaf.path, LONGEST_PATH) for leaf in result.leaves]
    ticks = [1e-4, 0.01, 1]
    x = {
        "type": "log",
        "range": [math.log10(LOWEST), math.log10(HIGHEST * 1.01)],
        "tickvals": ticks,
        "ticktext": list(map(percent, ticks)),
    }
    y = row_axis([f"{plain_text(path)} " for path in paths])
    title = (
        "Each input's own relative error, which does not predict its effect"
        if effects is None
        else "How far the results move when one input alone is cast"
    )
    spec = alone(Panel(title, [bars, text_column(notes, HIGHEST)], x, y), height=65 + 26 * len(rows))
    left, right = (max(map(len, texts), default=0) * PIXELS_PER_LETTER + 20 for texts in (paths, notes))
    spec["layout"]["margin"] |= {"l": left, "r": right, "b": 30}
    return spec
