"""The named recipes, and resolving one against explicit settings."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, TypeGuard

from ..common.errors import require_choice
from ..formats import FORMATS, FP32, Format, FormatLike
from ..ops.casts.custom import as_scheme
from ..ops.casts.delayed import Delayed
from ..ops.casts.scheme import SCHEMES, Scheme, scheme_name
from .definition import OPERANDS, Notice, Product, Recipe, as_dtype
from .storage import Encoder, UserFunction

_NEVER_SPLIT = False, False, False
_ALWAYS_SPLIT = True, True, True


def _preset(name: str, x: Any, weight: Any, dy: Any, split: tuple[bool, ...] = (False, True, True)) -> Recipe:
    """Returns a recipe with one cast for each tensor. `split` is each product's `split_accumulator`."""
    split_fprop, split_dgrad, split_wgrad = split
    return Recipe(
        name,
        fprop=Product(x, weight, split_accumulator=split_fprop),
        dgrad=Product(dy, weight, split_accumulator=split_dgrad),
        wgrad=Product(dy, x, split_accumulator=split_wgrad),
    )


def _plain(name: str, operands: FormatLike, dtype: Format) -> Recipe:
    """Returns a recipe with no scales, whose operands all have one format."""
    base = _preset(name, operands, operands, operands, _NEVER_SPLIT)
    return replace(base, param_dtype=dtype, output_dtype=dtype)


def _nvfp4() -> Recipe:
    x = SCHEMES["nvfp4"]
    dy = replace(x, rounding="stochastic")
    base = _preset("nvfp4", x, replace(x, block=(16, 16)), dy, _NEVER_SPLIT)
    return replace(base, wgrad=Product(replace(dy, hadamard=True), replace(x, hadamard=True)))


def _inference(name: str, x: str, weight: str) -> Recipe:
    """Returns a recipe as servers run it. They have no backward pass, so it quantises only fprop."""
    wide = Product(FP32, FP32)
    return Recipe(name, Product(x, weight), wide, wide, wide_heads=True)


RECIPES = {
    preset.name: preset
    for preset in (
        _plain("fp32", "fp32", FP32),
        _plain("tf32", "tf32", FP32),
        _plain("fp16", "fp16", FORMATS["fp16"]),
        _plain("bf16", "bf16", FORMATS["bf16"]),
        _preset("fp8", Delayed("e4m3"), Delayed("e4m3"), Delayed("e5m2")),
        _preset("fp8_current", "fp8", "fp8", Scheme("e5m2")),
        _preset("fp8_rowwise", "fp8_rowwise", "fp8_rowwise", "fp8_rowwise"),
        _preset("fp8_block", "fp8_block", Scheme("e4m3", (128, 128), "pow2"), "fp8_block", _ALWAYS_SPLIT),
        _preset("mxfp8", "mxfp8", "mxfp8", "mxfp8"),
        _preset("mxfp4", "mxfp4", "mxfp4", "mxfp4", _NEVER_SPLIT),
        _nvfp4(),
        _inference("w8a8", "int8", "int8"),
        _inference("w4a16", "bf16", "int4"),
        _inference("nvfp4_inference", "nvfp4", "nvfp4"),
    )
}
# The recipe "fp8" is delayed scaling, but the scheme "fp8" is current scaling.
_BY_NAME = RECIPES | {"fp8_delayed": RECIPES["fp8"]}
_PARTS = [*(field.name for field in fields(Recipe) if field.name != "notices"), "accumulate"]
RecipeLike = Recipe | str | Scheme | UserFunction


def is_one_recipe(given: Any) -> TypeGuard[RecipeLike]:
    """Returns whether the argument stands for a single recipe, and not for several."""
    return isinstance(given, Recipe | str | Scheme) or callable(given)


def _everywhere(given: Scheme | UserFunction) -> Recipe:
    """Returns the recipe in which all six operands get one scheme or function."""
    scheme = as_scheme(given)
    name = scheme_name(scheme) or getattr(scheme, "name", scheme.describe())
    return _preset(f"{name} everywhere" if name in RECIPES else name, scheme, scheme, scheme)


def name_if_preset(given: Recipe) -> Recipe | str:
    """Returns the recipe's name if it is an unchanged preset, and otherwise the recipe itself."""
    return given.name if given == RECIPES.get(given.name) else given


def recipe_code(given: RecipeLike) -> str:
    """Returns Python source that gives this recipe to a `precision_lab` call."""
    short = name_if_preset(recipe(given))
    if isinstance(short, str):
        return repr(short)
    encoder = Encoder()
    text = json.dumps(short.stored(encoder))
    if not encoder.functions:
        return f"lab.Recipe.from_json({text!r})"
    functions = ", ".join(f"{name!r}: {name if name.isidentifier() else '...'}" for name in encoder.functions)
    return f"lab.Recipe.from_json({text!r}, {{{functions}}})"


def _as_recipe(preset: RecipeLike) -> Recipe:
    if isinstance(preset, Recipe):
        return preset
    if isinstance(preset, Scheme) or callable(preset):
        return _everywhere(preset)
    name = preset.lower() if isinstance(preset, str) else preset
    require_choice("recipe", name, _BY_NAME)
    return _BY_NAME[name]


def _check_fp8_switch(base: Recipe, fp8: bool | None) -> None:
    if fp8 is None or fp8 == base.is_narrow:
        return
    if base.is_narrow:
        raise ValueError(
            f"FP8 cannot be turned off under {base.name}. Choose fp32, bf16 or fp16 to train without it."
        )
    raise ValueError(f"FP8 cannot be turned on under {base.name}. Choose fp8 or mxfp8 to train with it.")


def _parts_for_dtype(base: Recipe, dtype: Format) -> dict[str, Any]:
    """Returns the fields that change with the dtype. A low-precision recipe keeps its products."""
    parts: dict[str, Any] = {"param_dtype": dtype, "output_dtype": dtype}
    if not base.is_narrow:
        parts |= dict.fromkeys(OPERANDS, Product(dtype, dtype))
    return parts


def recipe(
    preset: RecipeLike, dtype: FormatLike | None = None, fp8: bool | None = None, **parts: Any
) -> Recipe:
    """Returns a preset with these settings applied. Every function that takes a recipe resolves it here.

    `preset` is a name or a `Recipe`. A scheme or a function in its place is used for all six operands.
    The recipe "fp8" is delayed scaling, and is also accepted as "fp8_delayed". Current scaling, which is
    what the scheme "fp8" does, is the recipe "fp8_current".

    `dtype` overrides the parameter and output dtypes, with a `Notice`. A low-precision recipe keeps its
    products. `fp8=False` is an error under a low-precision preset and a `Notice` under the others. `parts`
    replace fields of the `Recipe`, and `accumulate` among them sets the accumulator of all three products.

    >>> recipe("fp16").param_dtype.dtype, recipe("fp8", hardware="h100").dgrad.split_accumulator
    (torch.float16, True)
    """
    base = _as_recipe(preset)
    notices = []
    _check_fp8_switch(base, fp8)
    if fp8 is False:
        notices.append(f"{base.name} does not use FP8, so turning it off changes nothing.")
    if dtype is not None:
        format = as_dtype(dtype)
        if format != base.param_dtype or format != base.output_dtype:
            kept = f"; its products stay {base.name}" if base.is_narrow else ""
            notices.append(f"dtype {format} overrides {base.name}'s {base.param_dtype}{kept}.")
            parts = _parts_for_dtype(base, format) | parts
    accumulate = parts.pop("accumulate", None)
    if accumulate:
        for name in OPERANDS:
            parts[name] = replace(parts.get(name, getattr(base, name)), accumulate=accumulate)
    for name in parts:
        require_choice("part of a recipe", name, _PARTS)
    for notice in notices:
        warnings.warn(notice, Notice, stacklevel=2)
    if not parts and not notices:
        return base
    return replace(base, **parts, notices=(*base.notices, *notices))


def named_recipes(recipes: Iterable[RecipeLike]) -> dict[str, Recipe]:
    """Returns the resolved recipes by name. Raises `ValueError` if there are none, or two share a name."""
    chosen = list(map(recipe, [recipes] if is_one_recipe(recipes) else recipes))
    named = {resolved.name: resolved for resolved in chosen}
    if len(named) != len(chosen) or not chosen:
        raise ValueError("Give at least one recipe, and each its own name: lab.recipe(..., name=...).")
    return named
