"""The export to torchao 0.18."""

from dataclasses import replace
from typing import Any

import torch

from precision_lab.core.formats import E4M3, Format, get_format
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.recipes import OPERANDS, RECIPES
from .generated.preparation import imports, preparation
from .importing import AO_PRODUCTS, REFUSED, read
from .planned_recipe import PlannedRecipe
from .request import Request
from .script import Code, call, join, member, select, table
from .settings import UNQUANTISED, settings

_HEADER = """# For torchao 0.18. Before sharding or compiling the model, or making its optimizer:
#     model = prepare(model)
{imports}
from torchao import float8
from torchao.float8.float8_linear import Float8Linear
#if grouped
from torchao.prototype import moe_training
#end
#if mx
from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.mx_formats import ScaleCalculationMode
from torchao.quantization.quantize_.common import KernelPreference
#end"""

_LIBRARY = """
#if mx
def mx_options(config):
    names = "kernel_preference", "scale_calculation_mode", "wgrad_with_hp"
    return {name: getattr(config, name) for name in names}


#end
def under_recipe(config, forward, input):
    return forward(input.contiguous())  # the MX casts take no other layout


def new_layer(old, config):
    shape = {"in_features": old.in_features, "out_features": old.out_features, "bias": False}
#if mx
    if isinstance(config, MXFP8TrainingOpConfig):  # quantize_(model, config) would leave the bias out
        return MXFP8Linear(**shape, device="meta", **mx_options(config))
#end
    return Float8Linear(**shape, device="meta", config=config)
#if bare


SIDE_MULTIPLE = 128


def multiply(weight, x, matrices, sizes):
    config = RECIPES[weight.choice]
#if grouped
    if len(sizes) > 1 and x.dtype == torch.bfloat16:  # the grouped kernels write no other dtype
        ends = torch.tensor(sizes, device=x.device).cumsum(0, dtype=torch.int32)
#if mx
        if isinstance(config, MXFP8TrainingOpConfig):
            return moe_training._to_mxfp8_then_scaled_grouped_mm(x, matrices.mT, ends, **mx_options(config))
#end
#if rowwise
        if weight.choice in GROUPED_ROWWISE and not EMULATE:  # this kernel has no emulation
            return moe_training._to_fp8_rowwise_then_scaled_grouped_mm(
                x, matrices.mT, ends, pad_token_groups_for_grouped_mm=False
            )
#end
#end
    layer = new_layer(torch.nn.Linear(matrices.shape[2], matrices.shape[1], device="meta"), config)
    pairs = zip(matrices, x.split(sizes))
    return torch.cat([torch.func.functional_call(layer, {"weight": w}, rows) for w, rows in pairs])
#end"""

# What the row-wise grouped kernel computes: it has no split accumulator, though the preset has.
_GROUPED_ROWWISE = replace(
    RECIPES["fp8_rowwise"],
    **{name: replace(getattr(RECIPES["fp8_rowwise"], name), split_accumulator=False) for name in OPERANDS},
)


def _is_float(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point


def _cast_config(scheme: Scheme, format: Format, is_disabled: bool) -> Code:
    is_by_row = scheme.block is not None and not is_disabled
    return call(
        "float8.CastConfig",
        scaling_type=member("float8.ScalingType", "DISABLED" if is_disabled else "DYNAMIC"),
        scaling_granularity=member("float8.ScalingGranularity", "AXISWISE" if is_by_row else "TENSORWISE"),
        target_dtype=format.dtype,
    )


def _float8_keywords(planned: PlannedRecipe) -> dict[str, Any]:
    """Returns the keywords of the `Float8LinearConfig` that comes closest to the recipe."""
    recipe, wanted = planned.recipe, settings(planned.recipe)
    # In torchao, a tensor has one format in both of its products.
    formats = {}
    for _, tensor, cast in recipe.casts():
        format = get_format(cast.format)
        if format.bits == 8 and _is_float(format.dtype):
            formats[tensor] = format
    keywords = {}
    for name, (gemm, *operands) in AO_PRODUCTS.items():
        product, tensors = getattr(recipe, name), OPERANDS[name]
        is_disabled = wanted[f"{name} {tensors[0]}"] == UNQUANTISED  # it casts both operands or neither
        for operand, tensor, scheme in zip(operands, tensors, product.schemes, strict=True):
            keywords[f"cast_config_{operand}"] = _cast_config(scheme, formats.get(tensor, E4M3), is_disabled)
        is_fast = not product.split_accumulator
        keywords[f"gemm_config_{gemm}"] = call("float8.Float8GemmConfig", use_fast_accum=is_fast)
    has_pow2_scales = getattr(planned.scaled_cast, "scale", None) == "pow2"
    return {**keywords, "round_scales_to_power_of_2": has_pow2_scales, "emulate": Code("EMULATE")}


def _config(planned: PlannedRecipe) -> Code:
    """Returns the code of the config that computes the recipe exactly, or raises `Unsupported`."""
    if planned.scaled_cast and planned.scaled_cast.scheme.scale_format:
        nearest = f"its NVFP4TrainingConfig is another recipe: {REFUSED['NVFP4TrainingConfig']}"
        raise planned.refusal(f"it has no [{planned.scaled_cast.describe()}], and {nearest}")
    if planned.is_mx:
        mode = "FLOOR" if planned.recipe.fprop.schemes[0].scale == "e8m0_floor" else "RCEIL"
        module, kind = "", "MXFP8TrainingOpConfig"
        keywords: dict[str, Any] = {
            "kernel_preference": Code("KernelPreference.EMULATED if EMULATE else KernelPreference.AUTO"),
            "scale_calculation_mode": member("ScaleCalculationMode", mode),
            "wgrad_with_hp": settings(planned.recipe)["wgrad dy"] == UNQUANTISED,
        }
    else:
        module, kind, keywords = "float8.", "Float8LinearConfig", _float8_keywords(planned)
    planned.require(read(kind, Code(kind, **keywords)))
    return call(module + kind, **keywords)


def write(request: Request) -> str:
    lines = [
        "EMULATE = not torch.cuda.is_available()  # the same casts, with float32 products",
        table("RECIPES", (f"{planned.label!r}: {_config(planned)}" for planned in request.quantised)),
    ]
    rowwise_labels = [
        planned.label
        for planned in request.quantised
        if settings(planned.recipe) == settings(_GROUPED_ROWWISE)
    ]
    has_mx = any(planned.is_mx for planned in request.quantised)
    features = {
        "mx": has_mx,
        "rowwise": bool(rowwise_labels),
        "grouped": request.may_have_experts and (has_mx or bool(rowwise_labels)),
    }
    if rowwise_labels and request.may_have_experts:
        lines.append(f"GROUPED_ROWWISE = {rowwise_labels!r}")
    header = select(_HEADER, **features).format(imports=imports(request))
    return join(header, "\n".join(lines), *preparation(request, _LIBRARY, **features))
