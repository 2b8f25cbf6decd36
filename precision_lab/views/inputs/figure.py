"""The figure about cast inputs."""

import math

import pandas as pd

from precision_lab.core.common.display import number, percent
from precision_lab.core.ops.casts.inputs import CastInputs, Leaf
from ..shared.marks import Spec, row_bars, row_notes
from ..shared.panels import Panel, axis, compose, percent_ticks, row_axis
from ..shared.style import ROUNDED, TEXT, shortened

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
    where = shortened(result, LONGEST_RESULT) or "the result"
    if math.isinf(error):
        return f"breaks {where} (input {_own_loss(leaf)})"
    effect = f"{percent(error)} in {where}" if error else "no effect"
    return f"{effect} (input {_own_loss(leaf)})"


def inputs_figure(result: CastInputs, effects: pd.DataFrame | None = None) -> Spec:
    """Returns a bar for each input in the result of `lab.cast_inputs`.

    With `effects`, from `studies.InputEffects.table`, a bar shows the input's effect and not its own error.
    """
    errors = [
        leaf.rel_error if effects is None or leaf.action != "cast" else float(effects.error[leaf.path])
        for leaf in result.leaves
    ]
    lengths = [min(max(error, LOWEST * 1.1), HIGHEST) if error else math.nan for error in errors]
    hovers = [f"{leaf.dtypes}, off by {percent(leaf.rel_error)} itself" for leaf in result.leaves]
    notes = [_note(leaf, effects) for leaf in result.leaves]
    paths = [shortened(leaf.path, LONGEST_PATH) for leaf in result.leaves]
    title, color = "How far the results move when one input alone is cast", ROUNDED
    if effects is None:
        title, color = "Each input's own relative error, which does not predict its effect", TEXT
    x = axis("", (math.log10(LOWEST), math.log10(HIGHEST * 1.01)), percent_ticks([1e-4, 0.01, 1]), type="log")
    traces = [row_bars(lengths, color, hover=hovers), row_notes(notes, HIGHEST)]
    left, right = (max(map(len, texts), default=0) * PIXELS_PER_LETTER + 20 for texts in (paths, notes))
    return compose(
        Panel(title, traces, x, row_axis(paths)), height=65 + 26 * len(paths), l=left, r=right, b=30
    )
