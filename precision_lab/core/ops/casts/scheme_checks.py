"""Checks the settings of a `Scheme`, alone and together. Each refusal says what to do instead."""

from collections.abc import Hashable
from numbers import Integral, Real
from typing import Any

from ...common.errors import require_choice, require_integer
from ...formats import FORMATS, NF4, IntegerFormat
from ...kernels.maths.arithmetic import FLOAT32_MAX, FLOAT32_MIN_NORMAL
from .hadamard import SIZES
from .user_function import asks_for, function_name

CONVENTIONS = ("torchao", "compressed_tensors")


def checked_block(block: Any) -> tuple[int, int] | None:
    if block is None:
        return None
    if not isinstance(block, tuple | list) or len(block) != 2 or 0 in block:
        raise ValueError(
            f"block must be None or (rows, columns), each positive or -1 for all, not {block!r}."
        )
    rows, columns = (require_integer("A block's side", side, -1) for side in block)
    return None if rows == columns == -1 else (rows, columns)


def checked_scale(scale: Any, block: tuple[int, int] | None, rules: Any) -> Any:
    if isinstance(scale, Real) and not isinstance(scale, bool):
        scale = float(scale)
        if not 2.0**-128 <= scale <= 2.0**127:
            raise ValueError(f"A fixed scale must be between 2^-128 and 2^127, not {scale!r}.")
        if block is not None:
            raise ValueError("A fixed scale is the same for every block. Use block=None, or a scale rule.")
    elif not callable(scale):
        require_choice("scale rule", scale, rules)
    elif asks_for(scale, "layer") or asks_for(scale, "state"):
        raise TypeError(
            f"The scale function {function_name(scale)} asks for layer or state, and gets only the blocks. "
            "A whole quantiser can have both."
        )
    elif not isinstance(scale, Hashable):
        raise TypeError(f"A scale function must be hashable, and a {type(scale).__name__} is not. Use a def.")
    return scale


def checked_hadamard(hadamard: Any) -> bool | int:
    """Returns the checked setting. 16 becomes True, so that both spellings make one scheme."""
    if isinstance(hadamard, bool):
        return hadamard
    if not isinstance(hadamard, Integral) or hadamard not in SIZES:
        sizes = ", ".join(map(str, SIZES))
        raise ValueError(f"hadamard must be False, True (which is 16) or one of {sizes}, not {hadamard!r}.")
    return True if hadamard == SIZES[0] else int(hadamard)


def checked_epsilon(epsilon: Any) -> float:
    is_number = isinstance(epsilon, Real) and not isinstance(epsilon, bool)
    if not is_number or not (epsilon == 0 or FLOAT32_MIN_NORMAL <= epsilon <= FLOAT32_MAX):
        raise ValueError(f"amax_epsilon must be 0 or a positive normal float32, not {epsilon!r}.")
    return float(epsilon)


def checked_tensor_scale(scale: Any) -> float | None:
    is_number = isinstance(scale, Real) and not isinstance(scale, bool)
    if scale is not None and not (is_number and 2.0**-100 <= scale <= 2.0**100):
        raise ValueError(f"tensor_scale must be None or a number from 2^-100 to 2^100, not {scale!r}.")
    return None if scale is None else float(scale)


def checked_scale_max(scale_max: Any, scale_format: Any) -> int | None:
    """Returns the checked setting.

    The scale format's largest value becomes None, so that both spellings make one scheme.
    """
    if scale_max is None:
        return None
    if scale_format is None:
        raise ValueError(
            "scale_max bounds the block scales of scale='e4m3' or 'ue5m3', and of no other rule."
        )
    if isinstance(scale_max, float) and scale_max.is_integer():
        scale_max = int(scale_max)
    bound = require_integer("scale_max", scale_max, 1, int(scale_format.max))
    return None if bound == scale_format.max else bound


def _check_rule(scheme: Any) -> None:
    format, scale = scheme.format, scheme.scale
    if isinstance(scale, str) and (format.max < 1 or scheme.amax_divisor > FLOAT32_MAX):
        raise ValueError(f"scale={scale!r} cannot aim at {format}'s largest value, {format.max:.3g}.")
    if scale == "mse" and (scheme.rounding == "stochastic" or not scheme.saturate):
        raise ValueError(
            "scale='mse' clips where that lowers the error, so it needs saturate=True "
            "and a rounding that is not stochastic."
        )
    if scheme.tensor_scale and (not scheme.scale_format or scheme.row_scaled):
        raise ValueError(
            "tensor_scale fixes the second level of scale='e4m3' or 'ue5m3', without row_scaled."
        )
    if scheme.amax_epsilon and (scale not in ("fp32", "pow2") or scheme.zero_point):
        raise ValueError("amax_epsilon applies only to scale='fp32' or 'pow2', with no zero point.")


def _check_integers(scheme: Any) -> None:
    is_integer = isinstance(scheme.format, IntegerFormat)
    if scheme.zero_point and not is_integer:
        raise ValueError(f"zero_point needs one of int2 to int8, not {scheme.format}.")
    if scheme.convention is not None:
        require_choice("convention", scheme.convention, CONVENTIONS)
        if not is_integer and (scheme.format, scheme.convention) != (NF4, "torchao"):
            raise ValueError(f"convention={scheme.convention!r} has no meaning for {scheme.format}.")
    for name in "zero_point", "convention":
        if getattr(scheme, name) and scheme.scale not in ("fp32", "mse"):
            raise ValueError(f"{name} needs scale='fp32' or 'mse'.")


def _check_nvfp4(scheme: Any) -> None:
    """Refuses the NVFP4 settings that Transformer Engine refuses."""
    is_nvfp4 = scheme.format == FORMATS["e2m1"] and scheme.scale_format is not None
    if scheme.row_scaled and not (is_nvfp4 and scheme.block == (1, 16)):
        raise ValueError("row_scaled needs NVFP4: e2m1 in blocks of (1, 16), with scale='e4m3' or 'ue5m3'.")
    if scheme.four_over_six is None:
        return
    require_choice("four_over_six error", scheme.four_over_six, ("mae", "mse"))
    if not is_nvfp4 or scheme.scale != "e4m3" or scheme.block not in ((1, 16), (16, 16)):
        raise ValueError("four_over_six needs e2m1 in blocks of (1, 16) or (16, 16), with scale='e4m3'.")
    if scheme.hadamard or scheme.rounding != "nearest_even":
        raise ValueError(
            "four_over_six needs rounding='nearest_even' and no hadamard, as in Transformer Engine."
        )


def check_together(scheme: Any) -> None:
    _check_rule(scheme)
    _check_integers(scheme)
    _check_nvfp4(scheme)
