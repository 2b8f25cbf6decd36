"""Estimates of what a layer costs under a recipe, against bf16: its time, or the memory of its cache."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from precision_lab.core.ops.casts.custom import element_bits
from precision_lab.core.recipes import OPERANDS, Recipe
from precision_lab.models.tracing.layers import is_attention

ASSUMED_BITS = 8  # for a function that does not give its own


def _time_at(bits: int) -> float:
    """Returns the time of a product at this width.

    A tensor core's peak rate doubles when the width halves.
    """
    return float(2 ** np.ceil(np.log2(bits)) / 16)


def relative_time(recipe: Recipe) -> float:
    """Returns the time of a linear layer under the recipe.

    Decoding waits for the weights, so an inference recipe is timed by their width.
    """
    if recipe.is_for_inference:
        return _time_at(element_bits(recipe.fprop.schemes[1]) or ASSUMED_BITS)
    widths = [
        max(element_bits(scheme) or ASSUMED_BITS for scheme in getattr(recipe, name).schemes)
        for name in OPERANDS
    ]
    return float(np.mean(list(map(_time_at, widths))))


def attention_time(recipe: Recipe) -> float:
    """Returns the time of attention, from the width of its operands. A narrow cache saves no matmul time."""
    return _time_at(recipe.attention.bits) if recipe.attention else 1.0


def cache_memory(recipe: Recipe) -> float:
    """Returns the size of the KV cache, with its scales."""
    bits = [cast.scheme.bits_per_value for cast in recipe.kv_cache or ()] or [16]
    return float(np.nan_to_num(bits, nan=ASSUMED_BITS).mean() / 16)


def costs(recipe: Recipe) -> tuple[float, float, float]:
    """Returns the times of a linear layer and of attention and the cache's size, which order recipes."""
    return relative_time(recipe), attention_time(recipe), cache_memory(recipe)


def with_costs(
    scores: pd.DataFrame, recipes: Mapping[str, Recipe], narrowest: list[str], of_cache: bool
) -> pd.DataFrame:
    """Returns the scores with each row's `cost`, the `size` that weighs it, and `is_narrowest`.

    A row counts as narrowest, and so toward a budget's share, if its recipe is one of `narrowest` and saves
    something in that layer.
    """
    of_attention = cache_memory if of_cache else attention_time
    row_costs = [
        (of_attention if is_attention(layer) else relative_time)(recipes[name])
        for layer, name in scores.index
    ]
    cost = pd.Series(row_costs, scores.index)
    is_named = scores.index.get_level_values("recipe").isin(narrowest)
    return scores.assign(
        cost=cost,
        size=scores.cached_values if of_cache else scores.flops,
        is_narrowest=is_named & (cost < cost.groupby("layer").transform("max")),
    )
