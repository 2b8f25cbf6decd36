"""Bash runs each export, and Megatron's parsers read it."""

import argparse
import subprocess
import sys
import typing
from dataclasses import replace
from pathlib import Path

import pytest
import typing_extensions
from tools.export.export_checks import FAMILIES, HOSTILE, WIDE, Bare, delayed, language_model
from torch import nn

import precision_lab as lab
from precision_lab.tools.export.export import export

SOURCE = Path(__file__).parents[4] / "build" / "megatron"
sys.path.append(str(SOURCE))
typing.override = typing_extensions.override  # all that Megatron's imports need from Python 3.12

from megatron.core.extensions.transformer_engine import TEQuantizationParams  # noqa: E402
from megatron.core.quantization.utils import get_quant_config_or_none, load_quantization_recipe  # noqa: E402
from megatron.core.transformer.moe.moe_utils import get_align_size_for_quantization  # noqa: E402
from megatron.training.arguments import add_megatron_arguments  # noqa: E402

PARSER = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
PLACES = ["self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"]
LLAMA = [
    [f"self_attn.{part}_proj" for part in "qkv"],
    ["self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
]
GPT2 = [["attn.c_attn"], ["attn.c_proj"], ["mlp.c_fc"], ["mlp.c_proj"]]
EXPERTS = ["mlp.experts.linear_fc1", "mlp.experts.linear_fc2"]
SHARED = ["mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2"]
LATENT = [f"self_attention.linear_{part}_proj" for part in ("q", "q_down", "q_up", "kv_down", "kv_up")]
MEANS = {
    "fp8": "delayed hybrid",
    "fp8_current": "tensorwise hybrid",
    "fp8_block": "blockwise e4m3",
    "mxfp8": "mxfp8 e4m3",
    "nvfp4": "nvfp4",
    "bf16": None,
}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments(plan, model=None):
    script = export(plan, "megatron", model) + 'echo "${PRECISION_ARGS[@]}"'
    return PARSER.parse_args(subprocess.check_output(["bash", "-ec", script], text=True).split())


def precision(args, block, place):
    """What a layer runs under: the flags' autocast, unless its own config overrides that."""
    outer = args.fp4_recipe if args.fp4 else args.fp8 and f"{args.fp8_recipe} {args.fp8}"
    rules = args.te_precision_config_file and load_quantization_recipe(args.te_precision_config_file)
    if not (config := get_quant_config_or_none(f"decoder.layers.{block}.{place}", rules)):
        return outer
    own = TEQuantizationParams.parse_from_config(config).training_recipe
    if not (own.override_quantized_autocast if outer else own.override_nonquantized_autocast):
        return outer
    fp8 = own.fp8_quantization_recipe
    name = f"{fp8} {own.fp8_format}" if fp8 else own.fp4_quantization_recipe
    return (name, own.recipe_attrs) if own.recipe_attrs else name


@pytest.mark.parametrize("name", MEANS)
def test_presets_need_only_flags(name):
    args = arguments(name)
    assert precision(args, 0, PLACES[0]) == MEANS[name] and args.te_precision_config_file is None
    assert (args.bf16, args.fp16, args.fp8_output_proj) == (name == "bf16", False, False)


def test_delayed_settings_and_dtype():
    for recipe, expected in (
        ("fp8", (1024, "max", 0)),
        (delayed(history=8, algo="most_recent", margin=2), (8, "most_recent", 2)),
    ):
        args = arguments(lab.recipe(recipe, param_dtype="fp16", output_dtype="fp16", name=HOSTILE[1]))
        assert (args.fp8_amax_history_len, args.fp8_amax_compute_algo, args.fp8_margin) == expected
        assert args.fp16


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "fp8_block"])
@pytest.mark.parametrize(("dequantized", "override"), [(True, "dequantized"), (False, "high_precision")])
def test_an_unquantised_backward_pass_is_an_attribute_of_each_layer(name, dequantized, override):
    recipe = lab.recipe(name, dgrad=WIDE, wgrad=WIDE, dequantized_backward=dequantized)
    args = arguments({"*": recipe, "*.o_proj": name})
    changed = MEANS[name], {"backward_override": override}
    assert [precision(args, 3, place) for place in PLACES] == [changed, MEANS[name], changed, changed]


def test_four_over_six_for_weights_is_an_attribute_of_each_layer():
    base = lab.recipe("nvfp4")
    weight = replace(base.fprop.right, four_over_six="mse")
    recipe = replace(base, fprop=replace(base.fprop, right=weight), dgrad=replace(base.dgrad, right=weight))
    # The scope of the bound of 256 then takes in no tensor that has four over six.
    changed = {"nvfp4_4over6": "weights", "nvfp4_4over6_e4m3_use_256": "activations"}
    assert precision(arguments(recipe), 0, PLACES[0]) == ("nvfp4", changed | {"nvfp4_4over6_err_mode": "MSE"})


def test_wide_heads_leave_the_dtype_and_the_routers_alone():
    args = arguments(lab.recipe("mxfp8", wide_heads=True), language_model("Mixtral"))
    assert precision(args, 0, EXPERTS[0]) == MEANS["mxfp8"]
    assert not args.fp8_output_proj and args.moe_router_dtype is None
    assert arguments(
        {"*": lab.recipe("mxfp8", wide_heads=True), "*.o_proj": "bf16"}, language_model("Llama")
    ).bf16


def skeleton(names):
    model = nn.Module()
    for name in names:
        module = model
        for part in name.split(".")[:-1]:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.add_module(name.split(".")[-1], nn.Linear(32, 32))
    return model


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("options", [list(MEANS), ["nvfp4", "mxfp8", "bf16"]])
@pytest.mark.parametrize(("blocks", "members"), [("model.layers", LLAMA), ("transformer.h", GPT2)])
def test_a_plan_reaches_each_fused_layer(blocks, members, options, with_model):
    picks = {(i, j): options[(i * i + j) % len(options)] for i in range(12) for j in range(4)}
    plan = {f"{blocks}.{i}.{member}": name for (i, j), name in picks.items() for member in members[j]}
    args = arguments(plan, skeleton(plan) if with_model else None)
    assert all(precision(args, i, PLACES[j]) == MEANS[name] for (i, j), name in picks.items())
    assert args.bf16 and not (args.fp4 and args.fp8)


def test_globs_and_the_output_layer():
    args = arguments({"*.mlp": "fp8_current", "model.layers.1": "nvfp4", "lm_head": "mxfp8"})
    assert args.fp8_output_proj and args.fp8_recipe == "mxfp8"
    found = [[precision(args, block, place) for place in PLACES] for block in (1, 10)]
    assert found == [["nvfp4"] * 4, [None, None, "tensorwise hybrid", "tensorwise hybrid"]]


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, "Qwen2Moe"])
def test_a_plan_reaches_each_stack_of_experts(family, with_model):
    model = language_model(family, num_hidden_layers=3) if with_model else None
    plan = {"*.experts": "mxfp8", "model.layers.1.mlp.experts.down_proj": "nvfp4", "*.o_proj": "fp8_current"}
    args = arguments(plan, model)
    found = [[precision(args, block, place) for place in EXPERTS] for block in (0, 1)]
    assert found == [["mxfp8 e4m3", "mxfp8 e4m3"], ["mxfp8 e4m3", "nvfp4"]] and args.moe_grouped_gemm
    assert precision(args, 0, PLACES[1]) == "tensorwise hybrid"
    if family in ("DeepseekV3", "Qwen2Moe"):
        assert [precision(args, 0, place) for place in SHARED] == [None, None]


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize(
    ("family", "shared"), [("DeepseekV3", "shared_experts"), ("Qwen2Moe", "shared_expert")]
)
def test_shared_experts_have_their_own_recipe(family, shared, with_model):
    plan = {"*.experts": "nvfp4", f"*.{shared}": "mxfp8"}
    args = arguments(plan, language_model(family) if with_model else None)
    assert [precision(args, 0, place) for place in EXPERTS + SHARED] == ["nvfp4"] * 2 + ["mxfp8 e4m3"] * 2


@pytest.mark.parametrize("with_model", [False, True])
def test_latent_attention(with_model):
    for rank, places, first in (32, LATENT[1:], "q_a_proj"), (None, [LATENT[0], *LATENT[3:]], "q_proj"):
        model = language_model("DeepseekV3", q_lora_rank=rank) if with_model else None
        plan = {"*.experts": "nvfp4", f"*.{first}": "mxfp8"}
        if not with_model:  # which leaves open that q_proj is fused with these
            plan |= {"*.[kv]_proj": plan.get("*.q_proj", "bf16")}
        found = [precision(arguments(plan, model), 0, place) for place in places]
        assert found[0] == "mxfp8 e4m3" and not any(found[1:])


def test_experts_that_are_modules_share_a_layer():
    names = [f"model.layers.0.mlp.experts.{i}.{part}_proj" for i in (0, 1) for part in ("up", "down")]
    args = arguments({"*.down_proj": "mxfp8"}, skeleton(names))
    assert [precision(args, 0, place) for place in EXPERTS] == [None, "mxfp8 e4m3"]
    with pytest.raises(lab.Unsupported, match=r"experts.1.up_proj': it is fused into mlp.experts.linear_fc1"):
        export({"*.experts.1": "mxfp8"}, "megatron", skeleton(names))


@pytest.mark.parametrize(("others", "experts"), [("fp8", "mxfp8"), ("mxfp8", "nvfp4"), ("nvfp4", "mxfp8")])
def test_tokens_are_padded_enough_for_the_experts_recipe(others, experts):
    args = arguments({"*": others, "*.experts": experts})
    assert get_align_size_for_quantization(args) % {"mxfp8": 32, "nvfp4": 128}[experts] == 0
    assert args.moe_use_grouped_tensor == (others != "nvfp4")


@pytest.mark.parametrize(("family", "router"), [("Mixtral", "mlp.gate"), ("GptOss", "mlp.router")])
def test_routers_are_never_quantised(family, router):
    model, name = language_model(family), f"model.layers.0.{router}"
    with pytest.raises(lab.Unsupported, match=f"'{name}': .*router.*{{'{name}': 'bf16'}}"):
        export("mxfp8", "megatron", model)
    with pytest.raises(lab.Unsupported, match="never quantises a router"):
        export({name: "mxfp8"}, "megatron")
    assert "routers" in export("mxfp8", "megatron")
    for given in model, None:
        assert arguments({"*": "mxfp8", name: "bf16"}, given).moe_router_dtype is None
        args = arguments({"*": "bf16", "*.experts": "mxfp8", f"*.{router}": "fp32"}, given)
        assert args.bf16 and args.moe_router_dtype == "fp32"


def test_weights_without_a_place_are_named():
    model = language_model("Llama")
    model.positions = Bare(None, 16, 64)
    assert "no layer for 'positions.w'" in export("mxfp8", "megatron", model)
    model.model.layers[0].mlp.extra = Bare(None, 64, 64)
    with pytest.raises(lab.Unsupported, match=r"'model.layers.0.mlp.extra.w': only Llama"):
        export("mxfp8", "megatron", model)
    model.model.layers[0].mlp.extra = Bare(None, 4, 64, 64)
    with pytest.raises(lab.Unsupported, match=r"extra.w': its experts would follow the flags"):
        export({"*.self_attn": "mxfp8"}, "megatron", model)
    with pytest.raises(lab.Unsupported, match="Name the whole stack"):
        export({"*.experts.down_proj.3": "mxfp8"}, "megatron")


def test_the_module_names_are_megatrons():
    for file, attributes in {
        "models/gpt/gpt_model.py": ["decoder", "output_layer"],
        "transformer/transformer_block.py": ["layers"],
        "transformer/transformer_layer.py": ["self_attention", "mlp"],
        "transformer/attention.py": ["linear_qkv", "linear_proj"],
        "transformer/mlp.py": ["linear_fc1", "linear_fc2"],
        "transformer/multi_latent_attention.py": [place.split(".")[1] for place in LATENT],
        "transformer/moe/moe_layer.py": ["router", "experts", "shared_experts"],
        "transformer/moe/experts.py": ["linear_fc1", "linear_fc2"],
    }.items():
        source = (SOURCE / "megatron" / "core" / file).read_text("utf-8")
        assert all(f"self.{attribute} = " in source for attribute in attributes)
