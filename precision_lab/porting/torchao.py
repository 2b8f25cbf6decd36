"""The export to torchao 0.18."""

from typing import Any

from ..formats import E4M3, get_format
from ..recipes import OPERANDS
from .importing import AO_PRODUCTS, REFUSED, UNQUANTISED, read, settings
from .request import Choice, Request
from .script import IMPORTS, Code, call, join, member, preparation, table

_HEADER = f"""# For torchao 0.18. Before sharding or compiling the model, or making its optimizer:
#     model = prepare(model)
{IMPORTS}
from torchao import float8"""

_MX_IMPORTS = """
from torchao.prototype.moe_training.config import MXFP8TrainingOpConfig
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.mx_formats import ScaleCalculationMode
from torchao.quantization.quantize_.common import KernelPreference"""

_CONVERT = """def convert(old, config):
    return float8.convert_to_float8_training(old, config=config)"""

_CONVERT_MX = """def convert(old, config):
    if isinstance(config, float8.Float8LinearConfig):
        return float8.convert_to_float8_training(old, config=config)
    layer = MXFP8Linear(  # quantize_(model, config) would leave the bias out
        old.in_features,
        old.out_features,
        device="meta",
        kernel_preference=config.kernel_preference,
        scale_calculation_mode=config.scale_calculation_mode,
        wgrad_with_hp=config.wgrad_with_hp,
    )
    layer.weight, layer.bias = old.weight, old.bias
    return layer"""


def _float8(choice: Choice) -> dict[str, Any]:
    recipe, wanted, keywords = choice.recipe, settings(choice.recipe), {}
    # A tensor has one format in both of its products, and a product casts both operands or neither.
    given = ((tensor, get_format(cast.format)) for _, tensor, cast in recipe.casts())
    formats = {tensor: format for tensor, format in given if format.bits == 8 and format.dtype}
    for name, (gemm, *operands) in AO_PRODUCTS.items():
        product, off = getattr(recipe, name), wanted[f"{name} {OPERANDS[name][0]}"] == UNQUANTISED
        for operand, tensor, scheme in zip(operands, OPERANDS[name], product.schemes, strict=True):
            by_row = scheme.block is not None and not off
            keywords[f"cast_config_{operand}"] = call(
                "float8.CastConfig",
                scaling_type=member("float8.ScalingType", "DISABLED" if off else "DYNAMIC"),
                scaling_granularity=member(
                    "float8.ScalingGranularity", "AXISWISE" if by_row else "TENSORWISE"
                ),
                target_dtype=formats.get(tensor, E4M3).dtype,
            )
        fast = not product.split_accumulator
        keywords[f"gemm_config_{gemm}"] = call("float8.Float8GemmConfig", use_fast_accum=fast)
    powers = getattr(choice.scaled, "scale", None) == "pow2"
    return {**keywords, "round_scales_to_power_of_2": powers, "emulate": Code("EMULATE")}


def _config(choice: Choice) -> Code:
    if getattr(choice.scaled, "scale", None) == "e4m3":
        raise choice.refusal(f"its NVFP4TrainingConfig is another recipe: {REFUSED['NVFP4TrainingConfig']}")
    if choice.is_mx:
        mode = "FLOOR" if choice.recipe.fprop.schemes[0].scale == "e8m0_floor" else "RCEIL"
        module, kind = "", "MXFP8TrainingOpConfig"
        keywords: dict[str, Any] = {
            "kernel_preference": Code("KernelPreference.EMULATED if EMULATE else KernelPreference.AUTO"),
            "scale_calculation_mode": member("ScaleCalculationMode", mode),
            "wgrad_with_hp": settings(choice.recipe)["wgrad dy"] == UNQUANTISED,
        }
    else:
        module, kind, keywords = "float8.", "Float8LinearConfig", _float8(choice)
    choice.require(read(kind, Code(kind, **keywords)))
    return call(module + kind, **keywords)


def write(request: Request) -> str:
    recipes = table("RECIPES", (f"{choice.label!r}: {_config(choice)}" for choice in request.quantised))
    mx = any(choice.is_mx for choice in request.quantised)
    return join(
        _HEADER + _MX_IMPORTS * mx,
        f"EMULATE = not torch.cuda.is_available()  # the same casts, with float32 products\n{recipes}",
        *preparation(request, _CONVERT_MX if mx else _CONVERT),
    )
