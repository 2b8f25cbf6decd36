"""A recipe as Transformer Engine's `CustomRecipe`, with the qfactory that gives each tensor its quantizer.

The library keeps two copies of a tensor. The rowwise one serves the first product that uses the tensor, and
the columnwise one the second. A `HybridQuantizer` gives each copy a quantizer of its own.
"""

from dataclasses import replace
from textwrap import indent
from typing import Any, NamedTuple

from precision_lab.core.formats import E4M3, E5M2
from precision_lab.core.ops.casts.scheme import Scheme, get_scheme
from precision_lab.core.recipes import OPERANDS, Product, Recipe
from ..planned_recipe import PlannedRecipe
from ..script import Code, call, member
from ..settings import UNQUANTISED, settings
from .builtin import TeRecipe, epsilon_keywords, is_square, split_accumulators

# For each tensor: the library's name for it, and the products of its rowwise and columnwise copies.
_ROLES = {
    "x": ("input", "fprop", "wgrad"),
    "weight": ("weight", "fprop", "dgrad"),
    "dy": ("grad_output", "dgrad", "wgrad"),
}
_FACTORY = """def {name}(role):
    tensor = role.tensor_type if role else None
{branches}
    return te.IdentityQuantizer()  # for a layer's results, which stay unquantised"""


class Offer(NamedTuple):
    """A quantizer of the library, and the cast that it makes."""

    quantizer: Code
    cast: Scheme
    family: str  # only operands of one family can be multiplied


def _identity(wanted: Scheme, recipe: Recipe) -> Offer:
    # Only an fp32 model has a narrower dtype to multiply in.
    if recipe.param_dtype.name == "fp32" and wanted.format.name in ("bf16", "fp16"):
        quantizer = call("te.IdentityQuantizer", dtype=wanted.format.dtype)
        return Offer(quantizer, get_scheme(wanted.format), wanted.format.name)
    return Offer(call("te.IdentityQuantizer"), UNQUANTISED, "unquantised")


def _float8(wanted: Scheme) -> Offer:
    format = E5M2 if wanted.format == E5M2 else E4M3
    dtype, has_square_blocks = member("te.DType", f"kFloat8{format.name.upper()}"), is_square(wanted)
    if str(wanted.scale).startswith("e8m0"):
        quantizer = call("te.MXFP8Quantizer", fp8_dtype=dtype, with_2d_quantization=has_square_blocks)
        return Offer(quantizer, Scheme(format, (32 if has_square_blocks else 1, 32), "e8m0_up"), "MXFP8")
    has_pow2_scales = wanted.scale == "pow2"
    cast = Scheme(format, scale="pow2" if has_pow2_scales else "fp32", amax_epsilon=wanted.amax_epsilon)
    keywords = {"fp8_dtype": dtype, "force_pow_2_scales": has_pow2_scales, **epsilon_keywords(wanted)}
    if wanted.block is None:
        quantizer = call("te.Float8CurrentScalingQuantizer", **keywords, device="cuda")
        return Offer(quantizer, cast, "FP8 per tensor")
    layout = {"block_scaling_dim": 2 if has_square_blocks else 1, "rowwise": True, "columnwise": True}
    quantizer = call("te.Float8BlockQuantizer", **keywords, **layout)
    return Offer(quantizer, replace(cast, block=(128 if has_square_blocks else 1, 128)), "FP8 in blocks")


def _nvfp4(wanted: Scheme, product: str) -> Offer:
    has_square_blocks, is_stochastic = is_square(wanted), wanted.rounding == "stochastic"
    is_rotated = bool(wanted.hadamard) and product == "wgrad"  # where both operands are columnwise copies
    rounding = "stochastic" if is_stochastic else "nearest_even"
    cast = Scheme(
        "e2m1",
        (16 if has_square_blocks else 1, 16),
        "e4m3",
        rounding,
        is_rotated,
        row_scaled=wanted.row_scaled,
    )
    keywords: dict[str, Any] = {
        "with_2d_quantization": has_square_blocks,
        "stochastic_rounding": is_stochastic,
    }
    keywords |= {"with_rht": is_rotated, "with_post_rht_amax": is_rotated}
    if wanted.row_scaled:
        keywords["row_scaled_nvfp4"] = True
    if wanted.four_over_six:
        cast = replace(cast, four_over_six=wanted.four_over_six, scale_max=256 if wanted.scale_max else None)
        keywords |= {"nvfp4_use_4over6": True, "nvfp4_4over6_err_mode": wanted.four_over_six.upper()}
        keywords["nvfp4_e4m3_max"] = cast.scale_max or 448
    if wanted.scale == "ue5m3":
        cast = replace(cast, scale="ue5m3")
        keywords["scale_dtype"] = member("te.DType", "kFloat8UE5M3")
    family = "NVFP4 with ue5m3 scales" if cast.scale == "ue5m3" else "NVFP4"
    return Offer(call("te.NVFP4Quantizer", **keywords), cast, family)


def _nearest_offer(wanted: Scheme, product: str, recipe: Recipe) -> Offer:
    if wanted.format.bits > 8:
        return _identity(wanted, recipe)
    return _float8(wanted) if wanted.format.bits > 4 else _nvfp4(wanted, product)


def _offers(planned: PlannedRecipe) -> dict[tuple[str, str], Offer]:
    """Returns the offer for each (product, tensor). Raises `Unsupported` unless all match the recipe."""
    recipe, wanted = planned.recipe, settings(planned.recipe)
    offers, products = {}, {}
    for name, tensors in OPERANDS.items():
        left, right = (_nearest_offer(wanted[f"{name} {tensor}"], name, recipe) for tensor in tensors)
        for tensor, offer in zip(tensors, (left, right), strict=True):
            planned.require_setting(f"{name} {tensor}", offer.cast)
            offers[name, tensor] = offer
        if left.family != right.family:
            raise planned.refusal(
                f"{name} multiplies {tensors[0]} ({left.family}) by {tensors[1]} ({right.family}), "
                "and its GEMMs need both operands of one kind"
            )
        is_split = left.family == "FP8 in blocks" or getattr(recipe, name).split_accumulator
        products[name] = Product(left.cast, right.cast, split_accumulator=is_split)
    fprop, dgrad, wgrad = products.values()
    planned.require(Recipe("", fprop, dgrad, wgrad, dequantized_backward=recipe.dequantized_backward))
    return offers


def _for_both_copies(rowwise: Offer, columnwise: Offer, from_rowwise: bool) -> Code:
    """Returns the code of one quantizer that makes a tensor's rowwise and columnwise copies."""
    # A quantizer with the Hadamard transform leaves its rowwise copy unrotated.
    if not from_rowwise and rowwise.cast == replace(columnwise.cast, hadamard=False):
        return columnwise.quantizer
    return call(
        "te.HybridQuantizer",
        rowwise_quantizer=rowwise.quantizer,
        columnwise_quantizer=columnwise.quantizer,
        columnwise_source="rowwise_dequantized" if from_rowwise else "original",
    )


def custom_recipe(planned: PlannedRecipe, name: str) -> tuple[str, TeRecipe]:
    """Returns the source of a qfactory called `name`, and the `CustomRecipe` that uses it.

    The recipe must have no delayed scaling.
    """
    offers, branches = _offers(planned), []
    for tensor, (role, first, second) in _ROLES.items():
        rowwise, columnwise = offers[first, tensor], offers[second, tensor]
        from_rowwise = (
            planned.recipe.dequantized_backward and first == "fprop" and rowwise.cast != UNQUANTISED
        )
        quantizer = _for_both_copies(rowwise, columnwise, from_rowwise)
        branches.append(f"if tensor == {role!r}:\n" + indent(f"return {quantizer}", "    "))
    factory = _FACTORY.format(name=name, branches=indent("\n".join(branches), "    "))
    keywords = {"qfactory": Code(name), "backward_override": None}
    return factory, TeRecipe("CustomRecipe", keywords, split_accumulators(planned.recipe), {})
