"""The recipe that a Transformer Engine or torchao object stands for, read from its attributes alone."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from precision_lab.core.common.errors import Unsupported
from precision_lab.core.ops.attention.settings import Attention, like_transformer_engine
from precision_lab.core.ops.casts.delayed import Delayed, Quantizer
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.recipes import OPERANDS, RECIPES, Product, Recipe
from .settings import MX_RULES, UNQUANTISED, settings

# Transformer Engine's two sets of names for x, the weight and dy.
TE_TENSORS = ("fwd_inp", "fwd_weight", "bwd_grad")
TE_SHORT_NAMES = ("x", "w", "grad")
# With other values than these, the environment overrides what `fp8_dpa` computes.
ATTENTION_VARIABLES = {
    "NVTE_DPA_FP8_RECIPE": "",
    "NVTE_FP8_DPA_BWD": "1",
    "NVTE_DPA_FP8CS_O_in_F16": "1",
    "NVTE_DPA_FP8DS_AMAX_HISTLEN": "1",
}
_FOUR_OVER_SIX_SCOPES = {"fwd_inp": ("activations", "all"), "fwd_weight": ("weights", "all"), "bwd_grad": ()}
# Float8LinearConfig's names for each product, and for its operands in the order of OPERANDS.
AO_PRODUCTS = {
    "fprop": ("output", "input", "weight"),
    "dgrad": ("grad_input", "grad_output", "weight_for_grad_input"),
    "wgrad": ("grad_weight", "grad_output_for_grad_weight", "input_for_grad_weight"),
}
_NO_FP8_DPA = {
    "MXFP8BlockScaling": "its kernel casts P in a way of its own, and Q, K and V anew for the backward pass",
    "NVFP4BlockScaling": "Transformer Engine has no NVFP4 attention",
    "Float8BlockScaling": "Transformer Engine has no attention with these blocks",
}
_FIXED_SPLIT_ACCUMULATOR = {"fprop": False, "dgrad": True, "wgrad": True}  # where a library offers no choice


def _require_defaults(source: Any, **defaults: Any) -> None:
    """Raises `Unsupported` if one of these attributes of `source` differs from its default."""
    for name, default in defaults.items():
        if (value := getattr(source, name, default)) != default:  # older versions lack the newer settings
            raise Unsupported(f"A recipe cannot express {name}={value!r}.")


def _nvfp4_cast(source: Any, tensor: str) -> Scheme:
    qparams = getattr(source, f"fp4_quant_{tensor}")
    rounding = "stochastic" if qparams.stochastic_rounding else "nearest_even"
    block = (16 if qparams.fp4_2d_quantization else 1, 16)
    row_scaled = tensor == "fwd_inp" and getattr(source, "row_scaled_activation", False)
    scale = source.fp8_format.name.lower()
    cast = Scheme("e2m1", block, scale, rounding, qparams.random_hadamard_transform, row_scaled=row_scaled)
    scopes = _FOUR_OVER_SIX_SCOPES[tensor]
    if (scope := getattr(source, "nvfp4_4over6", "none")) not in scopes:
        return cast
    for clashes, way_out in (
        (cast.hadamard, "disable_rht=True"),
        (scale != "e4m3", "fp8_format=E4M3"),
        (qparams.stochastic_rounding, "stochastic_rounding=False"),
    ):
        if clashes:
            raise Unsupported(f"nvfp4_4over6={scope!r} needs {way_out}, here as in Transformer Engine.")
    scale_max = 256 if source.nvfp4_4over6_e4m3_use_256 in scopes else None
    return replace(cast, four_over_six=source.nvfp4_4over6_err_mode.lower(), scale_max=scale_max)


def _te_formats(source: Any) -> tuple[str, str]:
    """Returns the FP8 format of the forward pass, and that of the gradients."""
    return "e4m3", "e5m2" if source.fp8_format.name == "HYBRID" else "e4m3"


def _te_delayed(source: Any, format: str) -> Delayed:
    _require_defaults(source, scaling_factor_compute_algo=None)
    if callable(source.amax_compute_algo):
        raise Unsupported("A recipe cannot express a function as amax_compute_algo.")
    return Delayed(format, source.amax_history_len, source.amax_compute_algo, source.margin)


def read_attention(kind: str, source: Any) -> Attention | None:
    """Returns the attention that `fp8_dpa` computes, or None if it is off.

    Attention reads none of the QParams.
    """
    if not getattr(source, "fp8_dpa", False):
        return None
    forward, backward = _te_formats(source)
    if kind == "DelayedScaling":
        return like_transformer_engine(_te_delayed(source, forward), _te_delayed(source, backward))
    if kind != "Float8CurrentScaling":
        raise Unsupported(f"A recipe cannot express fp8_dpa=True under {kind}: {_NO_FP8_DPA[kind]}.")
    scale = "pow2" if source.use_power_2_scales else "fp32"
    return like_transformer_engine(Scheme(forward, scale=scale), Scheme(backward, scale=scale))


def _te_cast(kind: str, source: Any, format: str, tensor: str, short_name: str) -> Quantizer:
    """Returns one tensor's cast. A layer reads the tensor's QParams, whatever the constructor was told."""
    if kind == "DelayedScaling":
        return _te_delayed(source, format)
    if kind == "MXFP8BlockScaling":
        is_square = tensor == "fwd_weight" and getattr(source, "enable_2d_quantization", False)
        return Scheme(format, (32 if is_square else 1, 32), "e8m0_up")
    if kind == "NVFP4BlockScaling":
        return _nvfp4_cast(source, tensor)
    qparams = getattr(source, f"fp8_quant_{tensor}")
    block = None
    if kind == "Float8BlockScaling":
        is_square = getattr(source, f"{short_name}_block_scaling_dim") == 2
        block = (128 if is_square else 1, 128)
    scale = "pow2" if qparams.power_2_scale else "fp32"
    return Scheme(format, block, scale, amax_epsilon=getattr(qparams, "amax_epsilon", 0.0))


def _te_products(kind: str, source: Any) -> Iterator[Product]:
    _require_defaults(source, fp8_mha=False)
    forward_only = getattr(source, "backward_override", None) in ("high_precision", "dequantized")
    if not forward_only:
        _require_defaults(source, backward_override=None)
    forward, backward = _te_formats(source)
    tensors = zip((forward, forward, backward), TE_TENSORS, TE_SHORT_NAMES, strict=True)
    x, weight, dy = (_te_cast(kind, source, format, tensor, short) for format, tensor, short in tensors)
    # The Hadamard transform reaches only a tensor's columnwise copy.
    row_x, row_weight, row_dy = (
        replace(cast, hadamard=False) if isinstance(cast, Scheme) else cast for cast in (x, weight, dy)
    )
    for name, pair in zip(OPERANDS, ((row_x, row_weight), (row_dy, weight), (dy, x)), strict=True):
        gemm = getattr(source, f"fp8_gemm_{name}", None)
        if forward_only and name != "fprop":
            yield Product(UNQUANTISED, UNQUANTISED)
        else:
            is_split = gemm.use_split_accumulator if gemm else _FIXED_SPLIT_ACCUMULATOR[name]
            yield Product(*pair, split_accumulator=is_split)


def _float8_products(_: str, source: Any) -> Iterator[Product]:
    def cast(config: Any) -> Scheme:
        if config.scaling_type.name == "DISABLED":
            return UNQUANTISED
        block = (1, -1) if config.scaling_granularity.name == "AXISWISE" else None
        return Scheme(config.target_dtype, block, "pow2" if source.round_scales_to_power_of_2 else "fp32")

    for gemm, *operands in AO_PRODUCTS.values():
        left, right = (cast(getattr(source, f"cast_config_{operand}")) for operand in operands)
        is_fast = getattr(source, f"gemm_config_{gemm}").use_fast_accum
        yield Product(left, right, split_accumulator=not is_fast and left != UNQUANTISED)


def _mx_products(_: str, source: Any) -> Iterator[Product]:
    if (mode := source.scale_calculation_mode.name) not in MX_RULES:
        raise Unsupported(f"A recipe cannot express scale_calculation_mode={mode}.")
    for name in OPERANDS:
        is_wide = name == "wgrad" and source.wgrad_with_hp
        cast = UNQUANTISED if is_wide else Scheme("e4m3", (1, 32), MX_RULES[mode])
        yield Product(cast, cast, split_accumulator=_FIXED_SPLIT_ACCUMULATOR[name] and not is_wide)


_READERS = {
    "DelayedScaling": _te_products,
    "Float8CurrentScaling": _te_products,
    "Float8BlockScaling": _te_products,
    "MXFP8BlockScaling": _te_products,
    "NVFP4BlockScaling": _te_products,
    "Float8LinearConfig": _float8_products,
    "MXFP8TrainingOpConfig": _mx_products,
}
REFUSED = {
    "CustomRecipe": "its qfactory is arbitrary code",
    "NVFP4TrainingConfig": "it keeps block scales above 2^-6 and draws Hadamard signs for each layer",
}


def read(kind: str, source: Any) -> Recipe:
    """Returns the recipe that `source` computes, taking it as an instance of the class named `kind`."""
    fprop, dgrad, wgrad = _READERS[kind](kind, source)
    dequantized = getattr(source, "backward_override", None) == "dequantized"
    recipe = Recipe(kind, fprop, dgrad, wgrad, dequantized_backward=dequantized)
    # A library's recipe says nothing of heads, so it never stands for a preset that keeps them wide.
    presets = (preset for preset in RECIPES.values() if not preset.wide_heads)
    recipe = next((preset for preset in presets if settings(preset) == settings(recipe)), recipe)
    attention = read_attention(kind, source)
    return replace(recipe, attention=attention) if attention else recipe


def _require_no_override_of_attention() -> None:
    for variable, default in ATTENTION_VARIABLES.items():
        if (value := os.environ.get(variable, default)) != default:
            raise Unsupported(f"A recipe cannot express fp8_dpa=True with {variable}={value}. Unset it.")


def import_recipe(source: Any) -> Recipe:
    """Returns the recipe that a Transformer Engine recipe or a torchao training config computes.

    The result is a preset where one matches. A setting that no recipe can express raises `Unsupported`.
    """
    for kind in (cls.__name__ for cls in type(source).__mro__):
        if kind in REFUSED:
            raise Unsupported(f"A recipe cannot express {kind}: {REFUSED[kind]}.")
        if kind in _READERS:
            if getattr(source, "fp8_dpa", False):
                _require_no_override_of_attention()
            return read(kind, source)
    raise TypeError(f"Cannot import a {type(source).__name__}. Pass an instance of: {', '.join(_READERS)}.")
