"""The export to Megatron-LM (megatron-core 0.21): flags, and a per-layer config where layers differ."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..formats import E5M2
from ..models.plan import matches
from ..recipes import RECIPES, Delayed
from .request import Choice, Request
from .te import nearest, only_delayed

MAX_BLOCKS = 256  # how deep a model is taken to be when none is given
HEAD = "output_layer"
_QKV, _PROJ = "self_attention.linear_qkv", "self_attention.linear_proj"
_FC1, _FC2 = "mlp.linear_fc1", "mlp.linear_fc2"
_FAMILIES = {
    "model.layers": {
        **{f"self_attn.{part}_proj": _QKV for part in "qkv"},
        "self_attn.o_proj": _PROJ,
        "mlp.gate_proj": _FC1,
        "mlp.up_proj": _FC1,
        "mlp.down_proj": _FC2,
    },
    "transformer.h": {"attn.c_attn": _QKV, "attn.c_proj": _PROJ, "mlp.c_fc": _FC1, "mlp.c_proj": _FC2},
}
_MEMBERS = {name: fused for members in _FAMILIES.values() for name, fused in members.items()}
_UNKNOWN = "only Llama's and GPT-2's linear layers have a known name in Megatron"
# Megatron's name for each of Transformer Engine's classes, and the preset that has the class's defaults.
_KINDS = {
    "DelayedScaling": ("delayed", "fp8"),
    "Float8CurrentScaling": ("tensorwise", "fp8_current"),
    "Float8BlockScaling": ("blockwise", "fp8_block"),
    "MXFP8BlockScaling": ("mxfp8", "mxfp8"),
    "NVFP4BlockScaling": ("nvfp4", "nvfp4"),
}
Mode = tuple[str, str] | None  # Megatron's recipe and format, or None for an unquantised layer


def _mode(choice: Choice) -> Mode:
    kind, keywords, _ = nearest(choice)
    (name, preset), format = _KINDS[kind], keywords["fp8_format"].name.lower()
    if name != "delayed":  # whose settings all have flags; the others offer only the format of dy
        base = RECIPES[preset]
        dy = E5M2 if format == "hybrid" else base.fprop.schemes[0].format
        dgrad, wgrad = (replace(p, left=replace(p.schemes[0], format=dy)) for p in (base.dgrad, base.wgrad))
        choice.require(replace(base, dgrad=dgrad, wgrad=wgrad))
    return name, format


def _layer_names(request: Request) -> list[str]:
    if request.has_model:
        return list(request.layers)
    strays = []
    for blocks, members in _FAMILIES.items():
        names = [f"{blocks}.{i}.{member}" for i in range(MAX_BLOCKS) for member in members] + ["lm_head"]
        strays.append([glob for glob in request.globs if not any(matches(glob, name) for name in names)])
        if not strays[-1]:  # "*" alone does not say that there is a head to quantise
            return (
                names
                if any(matches(glob, "lm_head") for glob in request.globs if glob != "*")
                else names[:-1]
            )
    stray = min(strays, key=len)[0]
    raise request.globs[stray].refusal(_UNKNOWN, stray)


def _fuse(request: Request, modes: dict[Choice | None, Mode]) -> dict[str, dict[str, Mode]]:
    """The mode of each of Megatron's linear layers, by its place in a block and the block's number."""
    fused: dict[str, dict[str, Mode]] = {}
    first: dict[tuple[str, str], str] = {}
    for name in _layer_names(request):
        parts, choice = (
            re.fullmatch(r"(?:model\.|transformer\.)?(?:layers|h)\.([0-9]+)\.(.+)", name),
            request[name],
        )
        if name == "lm_head":
            place, block = HEAD, ""
        elif parts and parts[2] in _MEMBERS:
            place, block = _MEMBERS[parts[2]], parts[1]
        elif choice:
            raise choice.refusal(_UNKNOWN, name)
        else:
            continue
        other = first.setdefault((place, block), name)
        if fused.setdefault(place, {}).setdefault(block, modes.get(choice)) != modes.get(choice):
            name, other = (name, other) if choice else (other, name)
            culprit = request[name]
            assert culprit
            raise culprit.refusal(f"it is fused into {place} with {other!r}, whose recipe differs", name)
    return fused


def _rules(fused: dict[str, dict[str, Mode]], base: Mode) -> Iterator[tuple[str, Mode]]:
    """The first pattern that matches wins, and a layer that none matches follows the flags."""
    for place, blocks in fused.items():
        usual = Counter(blocks.values()).most_common(1)[0][0]
        yield from ((f"decoder.layers.{i}.{place}", mode) for i, mode in blocks.items() if mode != usual)
        if usual != base:
            yield f"decoder.layers.*.{place}", usual


def _config(mode: Mode) -> dict[str, Any]:
    if mode is None:
        return {}
    if mode[0] == "delayed":  # it exists only as the flags' recipe, which this leaves in force
        return {"override_quantized_autocast": False}
    if mode[0] == "nvfp4":
        return {"fp4_quantization_recipe": "nvfp4"}
    return {"fp8_quantization_recipe": mode[0], "fp8_format": mode[1]}


def _yaml(rules: list[tuple[str, Mode]]) -> Iterator[str]:
    keys = {mode: "_".join(mode or ["unquantised"]) for _, mode in rules}
    yield "cat > precision.yaml <<'END'\nconfigs:"
    for mode, key in keys.items():
        yield f"  {key}:\n    transformer_engine_config_type: TEQuantizationParams"
        yield f"    training_recipe: {json.dumps(_config(mode))}"
    yield "matchers:"
    for i, (pattern, mode) in enumerate(rules):
        yield f'  rule{i}: {{type: glob, enabled: true, pattern: "{pattern}", config: {keys[mode]}}}'
    yield "END"


def _dtype_flags(request: Request) -> list[str]:
    """A quantised recipe in fp32 rounds nothing, so it takes the model's dtype as it does under `emulate`."""
    fixed = [choice for choice in request.choices.values() if choice.dtype != "fp32" or not choice.scaled]
    for choice in fixed:
        if choice.dtype != fixed[0].dtype:
            raise choice.refusal(f"a model has one dtype, and {fixed[0].where!r} asks for {fixed[0].dtype}")
    if not fixed:
        return ["# The recipe leaves the dtype open. Keep your own flag: nvfp4 needs bf16."]
    return [f"--{fixed[0].dtype}"] if fixed[0].dtype != "fp32" else []


def write(request: Request) -> str:
    modes: dict[Choice | None, Mode] = {choice: _mode(choice) for choice in request.quantised}
    flags, delayed, fused = _dtype_flags(request), only_delayed(request), _fuse(request, modes)
    head = fused.pop(HEAD, {}).get("")
    used = Counter(mode for blocks in fused.values() for mode in blocks.values() if mode)
    base = modes[delayed] if delayed else max(used, key=used.__getitem__, default=None)
    if head and (choice := request["lm_head"]):
        if head != ("mxfp8", "e4m3") or delayed:
            raise choice.refusal(
                f"{HEAD} is unquantised, or mxfp8 in a model without delayed scaling", "lm_head"
            )
        base = base if base and base[0] == "nvfp4" else head  # the flags under which it can be mxfp8
    if base:
        flags.append("--transformer-impl transformer_engine")
        kind = (
            "--fp4-format e2m1 --fp4-recipe" if base[0] == "nvfp4" else f"--fp8-format {base[1]} --fp8-recipe"
        )
        flags.append(f"{kind} {base[0]}")
    if delayed and isinstance(how := delayed.scaled, Delayed):
        flags.append(f"--fp8-amax-history-len {how.history} --fp8-amax-compute-algo {how.algo}")
        flags.append(f"--fp8-margin {how.margin}")
    if head:
        flags.append("--fp8-output-proj  # needs --untie-embeddings-and-output-weights")
    elif base:
        flags.append(f"# {HEAD} (lm_head) stays unquantised.")
    if rules := list(_rules(fused, base)):
        flags.append("--te-precision-config-file precision.yaml")
    if any("*" not in pattern for pattern, _ in rules):
        flags.append("--pipeline-model-parallel-size 1  # each stage would number its layers from 0")
    lines = ['# For megatron-core 0.21. Add "${PRECISION_ARGS[@]}" to the arguments of pretrain_gpt.py.']
    lines += [*(_yaml(rules) if rules else ()), "PRECISION_ARGS=(", *(f"  {flag}" for flag in flags), ")"]
    return "\n".join(lines) + "\n"
