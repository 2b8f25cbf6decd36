"""What the tensor tab says: what a recipe did, which recipe wins, and what became of one value."""

import math

import pandas as pd

from precision_lab.core.common.display import counted, listed, number, percent, share_of
from precision_lab.core.ops.casts.explain import Explanation, FunctionExplanation
from precision_lab.core.ops.casts.quantize import Quantized
from .ranking import CAUSES, TIE, leaders

SCALES = {
    "fp8": "one scale for the tensor",
    "fp8_rowwise": "a power-of-two scale for each row",
    "fp8_block": "a power-of-two scale for each 128 values",
    "mxfp8": "an E8M0 scale for each 32 values",
    "mxfp4": "an E8M0 scale for each 32 values",
    "nvfp4": "an E4M3 scale for each 16 values",
}
DOING = {"rounded": "rounding", "flushed": "flushing to zero", "clipped": "clipping"}


def _squared_errors(row: pd.Series) -> pd.Series:
    return pd.Series({cause: row[f"balanced_{cause}"] ** 2 for cause in CAUSES})


def main_cause(row: pd.Series) -> str:
    """Returns the cause of most of a `scheme_row`'s error, however few values it touches."""
    return {
        "rounded": "rounding",
        "flushed": f"flushing {share_of(row.flushed_fraction, row['count'])} to zero",
        "clipped": f"clipping {share_of(row.clipped_fraction, row['count'])}",
    }[_squared_errors(row).idxmax()]


def effect(q: Quantized, row: pd.Series, name: str) -> str:
    """Returns a sentence on what the quantisation did. `row` is its `scheme_row`."""
    stats = q.stats
    if not stats.count:
        return "This tensor is empty."
    if stats.nonfinite_count == stats.count:
        return "This tensor has no finite value, so there is no error to measure."
    aside = ""
    if stats.nonfinite_count:
        aside = f" ({counted(stats.nonfinite_count, 'NaN or infinite input')} aside)"
    if stats.overflow_fraction:
        return f"{name} turns {share_of(stats.overflow_fraction, stats.count)} into infinity or NaN{aside}."
    if stats.rel_error == 0:
        return f"{name} holds every value of this tensor exactly{aside}."
    return (
        f"{name} has a balanced error of {percent(row.balanced_error)} (rows {percent(row.row_error)}, "
        f"whole {percent(row.rel_error)}), mostly from {main_cause(row)}{aside}."
    )


def _contest(table: pd.DataFrame) -> str:
    """Returns the outcome among recipes of one width."""
    best = leaders(table)
    others = table.drop(index=best)
    if not others.empty:
        loser = others.balanced_error.idxmin()
        excess = _squared_errors(table.loc[loser]) - _squared_errors(table.loc[best[0]])
        reason = f"{loser} loses more to {DOING[excess.idxmax()]}"
        if len(best) == 1:
            return f"{best[0]} wins with {SCALES[best[0]]}, as {reason}"
        return f"{listed(best)} tie, and {reason}"
    everyone = "both" if len(table) == 2 else "all"
    if not table.balanced_error.any():
        return f"{everyone} are exact"
    if all(_squared_errors(row).idxmax() == "rounded" for _, row in table.iterrows()):
        return f"{everyone} tie, as no scale can add mantissa bits"
    return f"{everyone} tie"


def winners(table: pd.DataFrame) -> str:
    """Returns sentences on which of the presets win at each width, and why."""
    if not 0 < table.balanced_error.max() < math.inf:
        return ""
    wide, narrow = (table[table.element_bits == bits] for bits in (8, 4))
    price, least = "", wide.balanced_error.min()
    if least and (ratio := narrow.balanced_error.min() / least) > TIE:
        price = f" the error is {number(ratio, 2)} times as large, and"
    return f"Of the training presets, at 8 bits {_contest(wide)}. At 4 bits{price} {_contest(narrow)}."


def standing(row: pd.Series, presets: pd.DataFrame) -> str:
    """Returns how a scheme fares against the best preset that takes at most half a bit more a value."""
    if not 0 < row.balanced_error < math.inf:
        return ""
    if math.isnan(row.bits_per_value):
        return "Give its size, as in lab.Custom(function, bits=4.5), to hold it against presets of that size."
    fitting = presets[presets.bits_per_value <= max(row.bits_per_value + 0.5, presets.bits_per_value.min())]
    name = fitting.balanced_error.idxmin()
    rival = presets.loc[name]
    if not rival.balanced_error:
        return f"{name} is exact, with {number(rival.bits_per_value)} bits."
    ratio = row.balanced_error / rival.balanced_error
    outcome = "ties with" if 1 / TIE <= ratio <= TIE else f"has {number(ratio, 2)} times the error of"
    return (
        f"With {number(row.bits_per_value)} bits it {outcome} {name} ({number(rival.bits_per_value)} bits), "
        "the best training preset near or below that size."
    )


def value_story(value: Explanation | FunctionExplanation) -> str:
    """Returns a sentence that follows one value through its scale and its cast."""
    start = f"The value at {list(value.index)}"
    if value.outcome == "not finite":
        return f"{start} is {number(value.input)} already."
    if isinstance(value, FunctionExplanation):
        steps = f"{value.name} turns {number(value.input, 5)} into {number(value.value, 5)}"
    else:
        shift = f" + {number(value.zero_point)}" if value.zero_point else ""
        steps = (
            f"{number(value.input, 5)} × {number(value.encode_scale, 4)}{shift} = {number(value.scaled, 4)}, "
            f"stored as {number(value.element, 6)}, giving {number(value.value, 5)}"
        )
    if value.outcome == "overflowed":
        return f"{start} overflows: {steps}."
    if value.outcome == "exact":
        return f"{start} is exact: {steps}."
    if not value.input:
        return f"{start} does not stay zero: {steps}."
    return f"{start} is {value.outcome}: {steps} ({percent(abs(value.value / value.input - 1))} off)."
