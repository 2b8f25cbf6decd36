"""Run by `test_porting.py` in a process of its own. Bash runs each export, and Megatron's parsers read it."""

import argparse
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import typing_extensions
from test_porting import HOSTILE, delayed
from torch import nn

import precision_lab as lab
from precision_lab.porting import export

SOURCE = Path(__file__).parents[2] / "build" / "megatron"
sys.path.append(str(SOURCE))
typing.override = typing_extensions.override  # all that Megatron's imports need from Python 3.12

from megatron.core.extensions.transformer_engine import TEQuantizationParams  # noqa: E402
from megatron.core.quantization.utils import get_quant_config_or_none, load_quantization_recipe  # noqa: E402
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
    return f"{fp8} {own.fp8_format}" if fp8 else own.fp4_quantization_recipe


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


def test_the_module_names_are_megatrons():
    for file, attributes in {
        "models/gpt/gpt_model.py": ["decoder", "output_layer"],
        "transformer/transformer_block.py": ["layers"],
        "transformer/transformer_layer.py": ["self_attention", "mlp"],
        "transformer/attention.py": ["linear_qkv", "linear_proj"],
        "transformer/mlp.py": ["linear_fc1", "linear_fc2"],
    }.items():
        source = (SOURCE / "megatron" / "core" / file).read_text("utf-8")
        assert all(f"self.{attribute} = " in source for attribute in attributes)
