"""The export to Megatron-LM (megatron-core 0.21): flags, and a per-layer config where layers differ."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from precision_lab.core.formats import FP32
from precision_lab.core.ops.casts.delayed import Delayed
from precision_lab.core.recipes import RECIPES
from precision_lab.models.tracing.layers import is_attention
from .megatron_names import EXPERTS, HEAD, ROUTER, MegatronLocation, locate_layers, weights_without_location
from .planned_recipe import PlannedRecipe
from .request import Request
from .te.builtin import builtin_recipe, nearest_builtin
from .te.write import only_delayed

# Megatron's name for each of Transformer Engine's classes, and the preset that has the class's defaults.
_KINDS = {
    "DelayedScaling": ("delayed", "fp8"),
    "Float8CurrentScaling": ("tensorwise", "fp8_current"),
    "Float8BlockScaling": ("blockwise", "fp8_block"),
    "MXFP8BlockScaling": ("mxfp8", "mxfp8"),
    "NVFP4BlockScaling": ("nvfp4", "nvfp4"),
}
# Experts' tokens are padded for the flags' recipe, to a multiple of this many rows, and otherwise of 16.
_ALIGNMENTS = {"mxfp8": 32, "nvfp4": 128}
# Megatron builds a recipe with its defaults and then sets attributes. These still take effect that late.
_LATE_ATTRIBUTES = (
    "backward_override",
    "enable_2d_quantization",
    "nvfp4_4over6",
    "nvfp4_4over6_e4m3_use_256",
    "nvfp4_4over6_err_mode",
)


class Quantisation(NamedTuple):
    """Megatron's recipe and format, and the attributes that only a layer's own config can set."""

    name: str
    format: str
    attributes: tuple[tuple[str, Any], ...] = ()


Mode = Quantisation | None  # None is for an unquantised layer
ModesByModule = dict[str, dict[str, Mode]]  # by Megatron's name within a block, and then the block's number


def _require_room_for_hadamard(planned: PlannedRecipe) -> None:
    """Refuses the settings that clash with NVFP4's Hadamard transform.

    In Megatron the quantizer of x always has the transform, even where no product uses its result.
    """
    x = planned.recipe.fprop.schemes[0]
    for clashes, setting in (
        (x.four_over_six, "four_over_six for x"),
        (x.row_scaled, "row_scaled"),
        (planned.dtype == "fp16", "fp16"),
    ):
        if clashes:
            raise planned.refusal(f"{setting} needs NVFP4's Hadamard transform off, and no flag does that")


def _mode(planned: PlannedRecipe) -> Quantisation:
    """Returns the Megatron recipe that computes a quantised recipe exactly, or raises `Unsupported`."""
    wanted = nearest_builtin(planned)
    name, preset = _KINDS[wanted.kind]
    format = wanted.keywords["fp8_format"]
    if name == "delayed":  # whose settings all have flags
        builtin_recipe(planned)  # refuses what DelayedScaling cannot compute
        return Quantisation(name, format.name.lower())
    default = nearest_builtin(replace(planned, recipe=RECIPES[preset]))
    if name == "nvfp4":
        format = default.keywords["fp8_format"]  # which is that of the scales, and has no flag
        _require_room_for_hadamard(planned)
    changed = {
        key: value
        for key, value in wanted.keywords.items()
        if key in _LATE_ATTRIBUTES and value != default.keywords[key]
    }
    offered = default._replace(keywords=default.keywords | changed | {"fp8_format": format})
    planned.require(offered.computed())
    return Quantisation(name, format.name.lower(), tuple(changed.items()))


def _modes_by_module(
    request: Request, locations: list[MegatronLocation], modes: dict[PlannedRecipe | None, Mode]
) -> ModesByModule:
    """Returns the mode of each linear layer in Megatron. Refuses layers that it fuses, if theirs differ."""
    by_module: ModesByModule = {}
    first_layers: dict[tuple[str, str], str] = {}
    for location in locations:
        if location.is_gate:
            continue
        name, block, module = location
        mode = modes.get(request[name])
        blocks = by_module.setdefault(module, {})
        if block not in blocks:
            blocks[block] = mode
            first_layers[module, block] = name
        elif blocks[block] != mode:
            other = first_layers[module, block]
            if not request[name]:  # the refusal names a layer that has a recipe
                name, other = other, name
            culprit = request[name]
            assert culprit
            raise culprit.refusal(
                f"it is fused into {module} with {other!r}, whose recipe differs. Give them one recipe", name
            )
    return by_module


def _rules(by_module: ModesByModule, base: Mode) -> Iterator[tuple[str, Mode]]:
    """Yields a glob and a mode for the layers that differ from `base`, the mode of the flags.

    In Megatron the first glob that matches wins, and a layer that none matches follows the flags.
    """
    for module, blocks in by_module.items():
        usual = Counter(blocks.values()).most_common(1)[0][0]
        yield from (
            (f"decoder.layers.{block}.{module}", mode) for block, mode in blocks.items() if mode != usual
        )
        if usual != base:
            yield f"decoder.layers.*.{module}", usual


def _config(mode: Mode) -> dict[str, Any]:
    """Returns the mode as the `training_recipe` of a config in precision.yaml."""
    if mode is None:
        return {}
    if mode.name == "delayed":  # it exists only as the flags' recipe, which this leaves in force
        return {"override_quantized_autocast": False}
    attributes = {"recipe_attrs": dict(mode.attributes)} if mode.attributes else {}
    if mode.name == "nvfp4":
        return {"fp4_quantization_recipe": "nvfp4", **attributes}
    return {"fp8_quantization_recipe": mode.name, "fp8_format": mode.format, **attributes}


def _config_name(mode: Mode) -> str:
    if mode is None:
        return "unquantised"
    return "_".join([mode.name, mode.format, *(f"{key}_{value}" for key, value in mode.attributes)])


def _yaml(rules: list[tuple[str, Mode]]) -> Iterator[str]:
    """Yields the lines of bash that write precision.yaml."""
    keys = {mode: _config_name(mode) for _, mode in rules}
    yield "cat > precision.yaml <<'END'\nconfigs:"
    for mode, key in keys.items():
        yield f"  {key}:\n    transformer_engine_config_type: TEQuantizationParams"
        yield f"    training_recipe: {json.dumps(_config(mode))}"
    yield "matchers:"
    for i, (pattern, mode) in enumerate(rules):
        yield f'  rule{i}: {{type: glob, enabled: true, pattern: "{pattern}", config: {keys[mode]}}}'
    yield "END"


def _model_dtype(request: Request, of_layers: list[PlannedRecipe]) -> str | None:
    """Returns the one dtype that these recipes and all attention ask for, or None if they leave it open."""
    wishes = [(planned, planned.dtype) for planned in of_layers]
    for planned in request.attending:
        if not planned.leaves_dtype_open or planned.attention_dtype != FP32:
            wishes.append((planned, planned.attention_dtype.name))
    if not wishes:
        return None
    first, wanted = wishes[0]
    for planned, dtype in wishes:
        if dtype != wanted:
            prefix = "" if dtype == planned.dtype else f"its attention is {dtype}, but "
            raise planned.refusal(f"{prefix}a model has one dtype, and {first.where!r} asks for {wanted}")
    return wanted


def _dtype_flags(request: Request, locations: list[MegatronLocation]) -> list[str]:
    with_dtype = [planned for planned in request.recipes if not planned.leaves_dtype_open]
    of_routers = {request[name] for name, _, module in locations if module == ROUTER}
    of_others = {request[name] for name, _, module in locations if module != ROUTER}
    router = next(iter(of_routers)) if len(of_routers) == 1 else None
    flags = []
    if router and router in with_dtype and router.dtype == "fp32" and router not in of_others:
        with_dtype.remove(router)
        flags.append("--moe-router-dtype fp32")
    # A recipe for attention alone gives no layer its dtype.
    for_attention = {
        planned for planned in with_dtype if planned in request.attending or is_attention(planned.where)
    }
    only_for_attention = for_attention - of_others - of_routers
    dtype = _model_dtype(request, [planned for planned in with_dtype if planned not in only_for_attention])
    if dtype is None:
        flags.append("# The recipe leaves the dtype open. Keep your own flag: nvfp4 needs bf16.")
    elif dtype != "fp32":
        flags.append(f"--{dtype}")
    return flags


def _expert_flags(by_module: ModesByModule, base: Quantisation) -> Iterator[str]:
    experts = [mode for module in EXPERTS for mode in by_module.get(module, {}).values()]
    if experts:
        yield "--moe-grouped-gemm  # routers, and the gates of shared experts, stay unquantised"
    if any(mode and _ALIGNMENTS.get(mode.name, 16) > _ALIGNMENTS.get(base.name, 16) for mode in experts):
        yield "--moe-use-grouped-tensor  # pads the tokens of experts enough for every recipe"


def _commonest_mode(by_module: ModesByModule) -> Mode:
    """Returns the quantisation that most layers have, without the attributes that no flag can set."""
    counts = Counter(
        mode._replace(attributes=()) for blocks in by_module.values() for mode in blocks.values() if mode
    )
    return counts.most_common(1)[0][0] if counts else None


def _recipe_flags(base: Quantisation) -> Iterator[str]:
    yield "--transformer-impl transformer_engine"
    if base.name == "nvfp4":
        yield "--fp4-format e2m1 --fp4-recipe nvfp4"
    else:
        yield f"--fp8-format {base.format} --fp8-recipe {base.name}"


def _history_flags(cast: Delayed) -> Iterator[str]:
    yield f"--fp8-amax-history-len {cast.history} --fp8-amax-compute-algo {cast.algo}"
    yield f"--fp8-margin {cast.margin}"


def _script(flags: list[str], rules: list[tuple[str, Mode]]) -> str:
    lines = ['# For megatron-core 0.21. Add "${PRECISION_ARGS[@]}" to the arguments of pretrain_gpt.py.']
    if rules:
        lines += _yaml(rules)
    lines += ["PRECISION_ARGS=(", *(f"  {flag}" for flag in flags), ")"]
    return "\n".join(lines) + "\n"


def write(request: Request) -> str:
    """Returns bash that sets PRECISION_ARGS, and writes precision.yaml if layers differ from those flags."""
    modes: dict[PlannedRecipe | None, Mode] = {planned: _mode(planned) for planned in request.quantised}
    locations = locate_layers(request)
    delayed = only_delayed(request)
    flags = _dtype_flags(request, locations)
    by_module = _modes_by_module(request, locations, modes)
    head_mode = by_module.pop(HEAD, {}).get("")

    base = modes[delayed] if delayed else _commonest_mode(by_module)  # the mode that the flags set
    if head_mode and (head := request["lm_head"]):
        if head_mode != Quantisation("mxfp8", "e4m3") or delayed:
            raise head.refusal_to_quantise(
                f"{HEAD} is unquantised, or plain mxfp8 in a model without delayed scaling", "lm_head"
            )
        if base is None or base.name != "nvfp4":  # the head can be mxfp8 only under mxfp8's or nvfp4's flags
            base = head_mode

    if base:
        flags += _recipe_flags(base)
        flags += _expert_flags(by_module, base)
    if delayed and isinstance(cast := delayed.scaled_cast, Delayed):
        flags += _history_flags(cast)
    if head_mode:
        flags.append("--fp8-output-proj  # needs --untie-embeddings-and-output-weights")
    elif base:
        flags.append(f"# {HEAD} (lm_head) stays unquantised.")
    flags += (f"# Megatron has no layer for {name!r}." for name in weights_without_location(request))
    rules = list(_rules(by_module, base))
    if rules:
        flags.append("--te-precision-config-file precision.yaml")
    if any("*" not in pattern for pattern, _ in rules):
        flags.append("--pipeline-model-parallel-size 1  # each stage would number its layers from 0")
    return _script(flags, rules)
