"""What a recipe's `attention` and `kv_cache` accept."""

import math
from dataclasses import replace
from typing import Any

from ..ops.attention.settings import FIXED_P, Attention, get_attention, has_one_scale, like_transformer_engine
from ..ops.casts.custom import Custom, as_scheme
from ..ops.casts.delayed import Delayed, Quantizer
from ..ops.casts.scheme import Scheme
from ..ops.casts.user_function import asks_for

CALIBRATION_MARGIN = 1  # later tokens may be twice as large before the scale has to move


def as_attention(given: Any, forward: Quantizer, backward: Quantizer) -> Attention | None:
    """Returns the `Attention` that a recipe's `attention` argument stands for, or None.

    `forward` and `backward` are the recipe's casts of x and dy. Transformer Engine's attention has delayed
    scaling if both of them are delayed, and current scaling otherwise.
    """
    if given is None:
        return None
    if given not in ("fp8", "fp8_fixed_p"):
        return get_attention(given)
    if not (forward.has_state and backward.has_state):
        forward, backward = Scheme("e4m3"), Scheme("e5m2")
    attention = like_transformer_engine(forward, backward)
    return attention if given == "fp8" else replace(attention, p=FIXED_P)


def _calibrated(scheme: Scheme) -> Delayed:
    """Returns the cast whose scale `fitted_scale` keeps in step with the tokens."""
    return Delayed(scheme.format, history=2, margin=CALIBRATION_MARGIN)


def fitted_scale(cast: Delayed, encode_scale: float, largest: float) -> float:
    """Returns a cache's encode scale once it holds this magnitude. A scale of 0 stands for none yet.

    It moves only by powers of two, which leave the values of the earlier tokens as they were.
    """
    if not 0 < largest < math.inf or 0 < encode_scale * largest <= cast.format.max:
        return encode_scale
    start, wanted = encode_scale or 1.0, cast.format.max * 2.0**-cast.margin / largest
    return min(start * 2.0 ** math.floor(math.log2(wanted / start)), 2.0**126)


def _cast_of_cache(given: Any) -> Quantizer:
    """Returns the cast of cached K or V. Refuses a cast that would change tokens already stored."""
    if isinstance(given, Delayed):
        if given != _calibrated(given.scheme):
            raise ValueError("A cache keeps no history of amaxes, so it takes no Delayed. Use 'fp8'.")
        return given
    scheme = as_scheme(given)
    if isinstance(given, str) and scheme.scale_format:  # NVFP4's second level would span all the tokens
        scheme = replace(scheme, row_scaled=True)
    if has_one_scale(scheme) and scheme == Scheme(scheme.format):
        return _calibrated(scheme)
    spans_tokens = scheme.block[0] != 1 if scheme.block else has_one_scale(scheme)
    has_tensor_scale = scheme.scale_format and not (scheme.row_scaled or scheme.tensor_scale)
    if spans_tokens or has_tensor_scale or scheme.rounding == "stochastic":
        raise ValueError(
            f"A cache stores each token once, and this cast changes as more arrive: {scheme.describe()}. "
            "Use a fixed scale, 'fp8' for a calibrated one, or blocks within a token."
        )
    if isinstance(scheme, Custom) and asks_for(scheme.function, "state"):
        raise ValueError(f"A cache keeps no state for a function, and {scheme} asks for one.")
    return scheme


def as_kv_cache(given: Any) -> tuple[Quantizer, Quantizer] | None:
    """Returns the casts of K and of V that a recipe's `kv_cache` argument stands for, or None."""
    if given is None:
        return None
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise ValueError(f"kv_cache must be one cast, or a pair for K and V, not {len(pair)} of them.")
    return _cast_of_cache(pair[0]), _cast_of_cache(pair[1])


def describe_cache(cast: Quantizer) -> str:
    if cast.has_state:
        return f"{cast.format}, with a power-of-two scale that fits all its tokens"
    if cast.scheme.scale == 1:
        return f"{cast.describe()}, with a scale of 1"
    return cast.describe()
