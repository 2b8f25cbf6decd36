"""What the view of a watched run says."""

import math

import pandas as pd

from precision_lab.core.common.display import counted, number, percent
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.tools.watch.verdict import Verdict
from ..shared.style import some_of
from .numbers import WatchMaps

NAMED = 3  # layers in a sentence
CHOICES = {
    "bf16_updates_lost": "bf16 weights lose {} of the updates",
    "bf16_variance_updates_lost": "a bf16 second moment loses {} of its own",
    "bf16_state_error": "bf16 optimiser state puts the update {} off",
    "fp8_state_error": "8-bit state puts it {} off",
    "bf16_gradient_sum_error": "summing gradients in bf16 errs by {}",
    "fp16_flushed_fraction": "fp16 flushes {} of dy",
    "fp16_headroom": "dy can grow {} times before fp16 overflows",
}


def plan_sentence(verdict: Verdict, recipe: str) -> str:
    if recipe not in verdict.typical_errors:
        return f"Nothing has been measured under {recipe}."
    wide = [layer or "the model" for layer in verdict.wide_layers(recipe)]
    return f"Plan to start from: {recipe}, with {some_of(wide, NAMED) if wide else 'no layer'} in bf16."


def maps_hint(maps: WatchMaps) -> str:
    layers, steps = maps.layers_per_row, int(maps.edges[1] - maps.edges[0])
    hint = "Click a cell to see its layer below."
    if layers > 1 or steps > 1:
        hint += f" A cell is the worst of {counted(layers, 'layer')} and {counted(steps, 'step')}."
    hint += " A measured step's colour lasts until the next, and spikes are drawn over it."
    if (maps.cells.measure == "overshoot").any():
        hint += " ▲ is a spike known only by its amax."
    return hint


def history_sentence(history: pd.DataFrame, recipe: str, delayed: Delayed | None) -> str:
    """Returns how often the tensor clips in the replay, or its amax's range if there is no replay."""
    amaxes = history.amax.dropna()
    if amaxes.empty:
        return "This tensor has no finite amax."
    if delayed is None:
        span = f"from {number(amaxes.min())} to {number(amaxes.max())}, at step {amaxes.idxmax():,}"
        return f"Its amax runs {span}. The log gives no delayed scale of {recipe} to replay."
    overshoots = history.overshoot.dropna()
    clipping = overshoots[overshoots > 1 + 1e-6]  # beyond the rounding of the scale itself
    if clipping.empty:
        return "In this replay no step clips."
    worst = clipping.max()
    return (
        f"It clips in {len(clipping):,} of {counted(len(amaxes), 'step')}. "
        f"At step {clipping.idxmax():,} the amax is {number(worst)} times too large, "
        f"which a margin of {delayed.margin + math.ceil(math.log2(worst) - 1e-6)} would hold."
    )


def choices_sentence(scalars: pd.DataFrame) -> str:
    """Returns the latest measured cost of each of `CHOICES`, or "" if the log has none."""
    known = scalars.set_index("step").filter(list(CHOICES)).select_dtypes("number").dropna(how="all")
    if known.empty:
        return ""
    parts = [
        CHOICES[name].format(number(value) if name == "fp16_headroom" else percent(value))
        for name, value in known.iloc[-1].dropna().items()
    ]
    return f"Other choices, as measured at step {known.index[-1]:,}: {'; '.join(parts)}."
