"""The Attention tab's sentence. It names a cause only with the measured effect of taking that cause away."""

import math
from typing import Any

import pandas as pd

from precision_lab.core.common.display import counted, percent
from precision_lab.core.ops.attention.settings import FIXED_P_SCALE, TILE, get_attention
from precision_lab.tools.compare.result import NOTICEABLE
from .numbers import IEEE_SUMS, AttentionStudy

CASTS = {
    "cache_error": ("the KV cache", "a cache that loses nothing"),
    "qk_error": ("casting Q and K", "leaving them uncast"),
    "v_error": ("casting V", "leaving it uncast"),
    "p_error": ("casting P", "leaving it uncast"),
    "output_error": ("rounding the output", "leaving it unrounded"),
}


def _helps(before: float, after: float) -> bool:
    """Returns whether the error falls by a noticeable share of its square."""
    return after < before * math.sqrt(1 - NOTICEABLE)


def describe(study: AttentionStudy, table: pd.DataFrame, settings: dict[str, Any]) -> str:
    """Returns the total error at the longest context, and its largest cause."""
    keys, total, gpu = int(table.index[-1]), table.rel_error.iloc[-1], settings.get("hardware")
    start = f"At {counted(keys, 'key')} the output"
    if total == 0:
        return f"{start} is exact."
    start += f" is off by {percent(total)}." if math.isfinite(total) else " has no finite relative error."
    cause = table.iloc[-1].drop("rel_error").idxmax()
    with_ieee_sums = study.rel_error(keys, **settings | IEEE_SUMS)
    if cause != "accumulation_error":
        name, change = CASTS[cause]
        before, after = with_ieee_sums, study.error_without(cause, keys, **settings)
        experiment = f"{change} takes the error from {percent(before)} to {percent(after)}"
        if cause == "p_error" and (clipping := _clipping(study, keys, settings)):
            return f"{start} {clipping}"
        if gpu:
            experiment = f"with IEEE sums, {experiment}"
    elif not gpu:
        return f"{start} No cast loses as much as float32 arithmetic does."
    else:
        name, before, after = f"{gpu}'s accumulator", total, with_ieee_sums
        experiment = f"the error is {percent(after)} with IEEE sums"
        promoted = settings | {"promote_every": TILE}
        if not settings.get("promote_every") and _can_promote(study, promoted):
            error = study.rel_error(keys, **promoted)
            experiment += f", and {percent(error)} with promotion every {TILE} keys"
    if _helps(before, after):
        return f"{start} The largest cause is {name}: {experiment}."
    return f"{start} No single cause explains that. The likeliest is {name}, but {experiment}."


def _clipping(study: AttentionStudy, keys: int, settings: dict[str, Any]) -> str:
    """Returns the sentences on cuDNN's clipping of P, or "" unless a fixed scale for P helps."""
    if settings.get("p_scale") or not get_attention(settings["inputs"]).can_clip_p:
        return ""
    fixed = study.rel_error(keys, **settings | {"p_scale": FIXED_P_SCALE})
    if not _helps(study.rel_error(keys, **settings), fixed):
        return ""
    return (
        "cuDNN's kernel clips P, because it takes the scale from the normalised P. "
        f"With P's scale at × {FIXED_P_SCALE}, the error is {percent(fixed)}."
    )


def _can_promote(study: AttentionStudy, settings: dict[str, Any]) -> bool:
    try:
        return study.can_run(**settings)
    except ValueError:  # a recipe's own tile need not fit the interval
        return False
