"""A recipe's arithmetic as named settings, by which exports and imports compare two recipes."""

from typing import Any

from precision_lab.core.ops.casts.scheme import get_scheme
from precision_lab.core.recipes import OPERANDS, Recipe

UNQUANTISED = get_scheme("fp32")  # rounds nothing, so the product runs in the model's own dtype
MX_RULES = {"RCEIL": "e8m0_up", "FLOOR": "e8m0_floor"}  # the scale rules of MX formats, by torchao's names


def settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that decide the numbers of a recipe's products, by names such as "fprop x".

    Two recipes that spell the same arithmetic in different ways give equal results.
    """
    result: dict[str, Any] = {}
    for name, tensor, cast in recipe.casts():
        dtype = recipe.param_dtype if tensor == "weight" else recipe.output_dtype
        result[f"{name} {tensor}"] = UNQUANTISED if cast == get_scheme(dtype) else cast
        if (name, tensor) == ("fprop", "weight"):  # a refusal names the first difference, so it comes early
            fprop_rounds = result["fprop x"] != UNQUANTISED or result["fprop weight"] != UNQUANTISED
            result["dequantized_backward"] = recipe.dequantized_backward and fprop_rounds
    for name in OPERANDS:
        product = getattr(recipe, name)
        # Only Ada and Hopper have short sums, and only for FP8 without MX scales.
        may_have_short_sums = all(
            scheme.format.bits == 8 and scheme.scale not in MX_RULES.values() for scheme in product.schemes
        )
        result[f"{name} accumulate"] = product.accumulate
        result[f"{name} split_accumulator"] = may_have_short_sums and product.split_accumulator
    return result
