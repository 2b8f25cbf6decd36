"""What Transformer Engine's Python lets a recipe ask for, and its kernels then refuse."""

from collections.abc import Iterator

from precision_lab.core.formats import E5M2
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.recipes import OPERANDS, Recipe
from ..planned_recipe import PlannedRecipe
from .builtin import is_square


def _bfloat16_only_feature(recipe: Recipe) -> str | None:
    """Returns the name of a feature of the recipe whose kernel takes only bfloat16, or None."""
    dy, x = recipe.wgrad.schemes
    if x.row_scaled:
        return "row_scaled x in wgrad"
    return "Hadamard transform" if dy.hadamard else None


def conditions(planned: PlannedRecipe) -> Iterator[str]:
    """Yields comments for the script, on needs of the kernels that only a run can check."""
    if feature := _bfloat16_only_feature(planned.recipe):
        yield f"# The {feature} of {planned.label!r} needs the model in bfloat16."
    if any(cast.scheme.scale == "ue5m3" for _, _, cast in planned.recipe.casts()):
        yield f"# The UE5M3 scales of {planned.label!r} need compute capability 10.7 and CUDA 13.4."


def _row_scaled_obstacles(tensor: str, scheme: Scheme, is_columnwise: bool) -> Iterator[str]:
    if tensor != "x":
        yield "is row_scaled, which its recipes have only for x"
    for clashes, setting in (
        (scheme.hadamard, "hadamard"),
        (scheme.rounding == "stochastic", "stochastic rounding"),
        (scheme.scale == "ue5m3", "ue5m3 scales"),
        (scheme.four_over_six and is_columnwise, "four_over_six"),
    ):
        if clashes:
            yield f"has both row_scaled and {setting}, and no kernel has the two together"


def _nvfp4_obstacles(recipe: Recipe, product: str, tensor: str, scheme: Scheme) -> Iterator[str]:
    if is_square(scheme) and tensor != "weight":
        yield "has 16×16 blocks, which its NVFP4 kernels have only for weights"
    is_columnwise = product != "fprop" and tensor != "dy"
    if scheme.row_scaled:
        yield from _row_scaled_obstacles(tensor, scheme, is_columnwise)
    # These kernels make a columnwise copy only together with the rowwise one.
    if is_columnwise and (scheme.row_scaled or (scheme.four_over_six and is_square(scheme))):
        forward = recipe.fprop.right if tensor == "weight" else recipe.fprop.left
        if forward != scheme or recipe.dequantized_backward:
            setting = "row_scaled" if scheme.row_scaled else "four_over_six in 16×16 blocks"
            yield f"has {setting}, which needs the same scheme in fprop, and no dequantized_backward"


def _obstacles(recipe: Recipe) -> Iterator[str]:
    """Yields each reason why the kernels cannot run the recipe."""
    for name in OPERANDS:
        left, right = getattr(recipe, name).schemes
        if left.format == right.format == E5M2:
            yield f"both operands of {name} are e5m2, and cuBLAS needs one in e4m3"
        if left.block == right.block == (128, 128):
            yield f"both operands of {name} have 128×128 blocks, and cuBLAS needs one with 1×128"
    for name, tensor, cast in recipe.casts():
        if cast.scheme.scale_format:
            for obstacle in _nvfp4_obstacles(recipe, name, tensor, cast.scheme):
                yield f"{name} {tensor} {obstacle}"
    if (feature := _bfloat16_only_feature(recipe)) and recipe.param_dtype.name == "fp16":
        yield f"its kernel for the {feature} takes bf16, and the recipe's dtype is fp16"


def require_kernels(planned: PlannedRecipe) -> None:
    """Refuses a recipe that no kernel runs, although the library has a quantizer for each of its casts."""
    if reason := next(_obstacles(planned.recipe), None):
        raise planned.refusal(reason)
