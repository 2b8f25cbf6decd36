"""What a recipe's `attention` and `kv_cache` accept."""

from dataclasses import replace
from typing import Any

from ..ops.attention.settings import FIXED_P, Attention, get_attention, has_one_scale, like_transformer_engine
from ..ops.custom import Custom, as_scheme
from ..ops.delayed import Delayed
from ..ops.quantizer import Quantizer
from ..ops.scheme import Scheme
from ..ops.user_function import asks_for

CALIBRATION_MARGIN = 1  # later tokens may be twice as large as those that set the scale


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
    """Returns a cast that takes its scale from the first call. The run never adds to that history."""
    return Delayed(scheme.format, history=2, margin=CALIBRATION_MARGIN)


def _cast_of_cache(given: Any) -> Quantizer:
    """Returns the cast of cached K or V. Refuses a cast that would change tokens already stored."""
    if isinstance(given, Delayed):
        if given != _calibrated(given.scheme):
            raise ValueError(
                "A cache cannot change its scale, so it takes no Delayed. Use 'fp8' to calibrate one."
            )
        return given
    scheme = as_scheme(given)
    if isinstance(given, str) and scheme.scale_format:  # NVFP4's second level would span all the tokens
        scheme = replace(scheme, row_scaled=True)
    if has_one_scale(scheme) and scheme == Scheme(scheme.format):
        return _calibrated(scheme)
    spans_tokens = scheme.block[0] != 1 if scheme.block else has_one_scale(scheme)
    has_tensor_scale = scheme.scale_format and not scheme.row_scaled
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
        return f"{cast.format}, with a scale from the first tokens that it stores"
    if cast.scheme.scale == 1:
        return f"{cast.describe()}, with a scale of 1"
    return cast.describe()
