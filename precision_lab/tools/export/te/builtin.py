"""A recipe as an instance of one of Transformer Engine's five recipe classes."""

from typing import Any, NamedTuple

from precision_lab.core.formats import E5M2
from precision_lab.core.ops.attention.settings import Attention
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.ops.casts.scheme import Scheme
from precision_lab.core.recipes import OPERANDS, Recipe
from ..importing import TE_SHORT_NAMES, TE_TENSORS, read, read_attention
from ..planned_recipe import PlannedRecipe
from ..script import Code, call, member
from ..settings import UNQUANTISED, settings


class TeRecipe(NamedTuple):
    """The name of a recipe class of Transformer Engine, and the settings that an instance is given.

    A setting whose default comes from an environment variable is always spelled out.
    """

    kind: str
    keywords: dict[str, Any]
    assigned: dict[str, Any]  # attributes that layers read, and that the constructor does not take
    derived: dict[str, Any]  # attributes that the constructor computes from the keywords

    def _instance(self) -> Code:
        return Code(self.kind, **self.keywords | self.derived | self.assigned)

    def computed(self) -> Recipe:
        """Returns the recipe that the library would compute with these settings."""
        return read(self.kind, self._instance())

    def computed_attention(self) -> Attention:
        """Returns the attention that the library would compute. The keywords must include `fp8_dpa`."""
        attention = read_attention(self.kind, self._instance())
        assert attention
        return attention


def is_square(scheme: Scheme) -> bool:
    """Returns whether the scheme's blocks span more than one row."""
    return bool(scheme.block and scheme.block[0] > 1)


def epsilon_keywords(scheme: Scheme) -> dict[str, float]:
    """Returns the keyword `amax_epsilon`, or no keyword if the scheme has the default."""
    return {"amax_epsilon": scheme.amax_epsilon} if scheme.amax_epsilon else {}


def split_accumulators(recipe: Recipe, always: bool = False) -> dict[str, Code]:
    """Returns the `fp8_gemm_*` setting of each product. `always` splits every accumulator."""
    splits = {name: always or bool(getattr(recipe, name).split_accumulator) for name in OPERANDS}
    return {
        f"fp8_gemm_{name}": call("recipes.MMParams", use_split_accumulator=split)
        for name, split in splits.items()
    }


def _tensor_schemes(recipe: Recipe) -> tuple[Scheme, Scheme, Scheme]:
    """Returns the schemes of x, the weight and dy. A built-in class has one quantizer for each."""
    return *recipe.fprop.schemes, recipe.dgrad.schemes[0]


def _common_keywords(recipe: Recipe) -> dict[str, Any]:
    wanted, override = settings(recipe), None
    if wanted["dgrad dy"] == UNQUANTISED:
        override = "dequantized" if wanted["dequantized_backward"] else "high_precision"
    format = "HYBRID" if _tensor_schemes(recipe)[2].format == E5M2 else "E4M3"
    return {"fp8_format": member("recipes.Format", format), "backward_override": override}


def history_keywords(delayed: Delayed) -> dict[str, Any]:
    return {"margin": delayed.margin, "amax_history_len": delayed.history, "amax_compute_algo": delayed.algo}


def _delayed(recipe: Recipe, delayed: Delayed) -> TeRecipe:
    keywords = _common_keywords(recipe) | {"backward_override": None} | history_keywords(delayed)
    return TeRecipe("DelayedScaling", keywords, {}, {})


def _mxfp8(recipe: Recipe) -> TeRecipe:
    keywords = _common_keywords(recipe) | {"enable_2d_quantization": is_square(_tensor_schemes(recipe)[1])}
    return TeRecipe("MXFP8BlockScaling", keywords, {}, {})


def _scope(activations: bool, weights: bool) -> str:
    if activations:
        return "all" if weights else "activations"
    return "weights" if weights else "none"


def _four_over_six(x: Scheme, weight: Scheme) -> dict[str, str]:
    """Returns the four-over-six keywords. A setting that concerns neither tensor keeps its default."""
    at_256 = (not scheme.four_over_six or scheme.scale_max == 256 for scheme in (x, weight))
    return {
        "nvfp4_4over6": _scope(bool(x.four_over_six), bool(weight.four_over_six)),
        "nvfp4_4over6_e4m3_use_256": _scope(*at_256),
        "nvfp4_4over6_err_mode": (x.four_over_six or weight.four_over_six or "mae").upper(),
    }


def _nvfp4_qparams(
    is_rotated: bool = False, is_stochastic: bool = False, has_square_blocks: bool = False
) -> Code:
    return call(
        "recipes.QParams",
        random_hadamard_transform=is_rotated,
        stochastic_rounding=is_stochastic,
        fp4_2d_quantization=has_square_blocks,
    )


def _nvfp4(recipe: Recipe) -> TeRecipe:
    x, weight, dy = _tensor_schemes(recipe)
    is_rotated, is_stochastic = bool(recipe.wgrad.schemes[0].hadamard), dy.rounding == "stochastic"
    keywords = _common_keywords(recipe) | {
        "fp8_format": member("recipes.Format", "UE5M3" if x.scale == "ue5m3" else "E4M3"),
        "disable_rht": not is_rotated,
        "disable_stochastic_rounding": not is_stochastic,
        "disable_2d_quantization": not is_square(weight),
        "row_scaled_activation": x.row_scaled,
        **_four_over_six(x, weight),
    }
    qparams = (  # of x, the weight and dy
        _nvfp4_qparams(is_rotated=is_rotated),
        _nvfp4_qparams(has_square_blocks=is_square(weight)),
        _nvfp4_qparams(is_rotated=is_rotated, is_stochastic=is_stochastic),
    )
    derived = {f"fp4_quant_{tensor}": code for tensor, code in zip(TE_TENSORS, qparams, strict=True)}
    return TeRecipe("NVFP4BlockScaling", keywords, {}, derived)


def _float8(recipe: Recipe, layout: Scheme) -> TeRecipe:
    keywords = _common_keywords(recipe)
    has_pow2_scales = layout.scale == "pow2"
    if layout.block:
        kind = "Float8BlockScaling"
        keywords["use_f32_scales"] = not has_pow2_scales
        # At most one tensor may have square blocks.
        tensors = zip(TE_SHORT_NAMES, _tensor_schemes(recipe), strict=True)
        square_tensor = next((name for name, scheme in tensors if is_square(scheme)), None)
        for name in TE_SHORT_NAMES:
            keywords[f"{name}_block_scaling_dim"] = 2 if name == square_tensor else 1
    else:
        kind = "Float8CurrentScaling"
        keywords["use_power_2_scales"] = has_pow2_scales
    assigned = {
        f"fp8_quant_{tensor}": call(
            "recipes.QParams", power_2_scale=scheme.scale == "pow2", **epsilon_keywords(scheme)
        )
        for tensor, scheme in zip(TE_TENSORS, _tensor_schemes(recipe), strict=True)
    }
    return TeRecipe(kind, keywords | split_accumulators(recipe, always=bool(layout.block)), assigned, {})


def nearest_builtin(planned: PlannedRecipe) -> TeRecipe:
    """Returns the `TeRecipe` that comes closest to a quantised recipe. It may compute something else."""
    recipe, cast = planned.recipe, planned.scaled_cast
    assert cast
    if isinstance(cast, Delayed):
        return _delayed(recipe, cast)
    if planned.is_mx:
        return _mxfp8(recipe)
    return _nvfp4(recipe) if cast.scheme.scale_format else _float8(recipe, cast.scheme)


def builtin_recipe(planned: PlannedRecipe) -> TeRecipe:
    """Returns the `TeRecipe` that computes a quantised recipe exactly, or raises `Unsupported`."""
    nearest = nearest_builtin(planned)
    planned.require(nearest.computed())
    return nearest
