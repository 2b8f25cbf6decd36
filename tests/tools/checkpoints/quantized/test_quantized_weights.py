import cProfile
import json
import pstats
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from builders.compressed_checkpoints import compress
from builders.modelopt_checkpoints import EXPERT_RECIPES, LLAMA_RECIPES
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme
from harness.processes import TESTS, require_sources, run_python
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import precision_lab as lab
from precision_lab.models.emulation.plan import Plan

E4M3 = torch.float8_e4m3fn


def written(folder, tensors, block=None, **configs):
    save_file(tensors, folder / "model.safetensors")
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return lab.load(folder, block)


def error(got, exact):
    return float((got - exact).norm() / exact.norm())


def fp8(*shape):
    return torch.randn(shape).to(E4M3)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def spread(scales, block, shape):
    return torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]


# compressed-tensors


def preset(name):
    return preset_name_to_scheme(name, ["Linear"]).weights


def integers(bits, **arguments):
    return {"type": "int", "num_bits": bits, **arguments}


COMPRESSED = {
    "fp8 tensor": (preset("FP8"), "float-quantized", "float8_e4m3fn", "tensor"),
    "fp8 channel": (preset("FP8_DYNAMIC"), "float-quantized", "float8_e4m3fn", "row"),
    "fp8 group": ({"type": "float", "group_size": 64}, "float-quantized", "float8_e4m3fn", "1×64 block"),
    "fp8 block": (preset("FP8_BLOCK"), "float-quantized", "float8_e4m3fn", "128×128 block"),
    "mxfp8": (preset("MXFP8"), None, "float8_e4m3fn", "1×32 block"),
    "int8": (preset("W8A8"), "int-quantized", "int8", "row"),
    "int8 zeros": (integers(8, group_size=32, symmetric=False), "int-quantized", "int8", "1×32 block"),
    "int4": (preset("W4A16"), None, "int4", "1×128 block"),
    "int4 zeros": (preset("W4A16_ASYM"), None, "int4", "1×128 block"),
    "int4 row zeros": (integers(4, strategy="channel", symmetric=False), None, "int4", "row"),
    "int4 tensor zero": (integers(4, strategy="tensor", symmetric=False), None, "int4", "tensor"),
    **{
        f"packed int{bits}": (
            integers(bits, group_size=32, symmetric=False),
            None,
            f"int{bits}",
            "1×32 block",
        )
        for bits in (2, 3, 5, 6, 7, 8)
    },
    "nvfp4": (preset("NVFP4"), None, "NVFP4", "1×16 block"),
    "mxfp4": (preset("MXFP4"), None, "MXFP4", "1×32 block"),
    "mxfp6": (preset("MXFP6A16"), None, "MXFP6", "1×32 block"),
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_against_its_own_decompressor(case, tmp_path):
    arguments, layout, format, per = COMPRESSED[case]
    model = torch.nn.Sequential(torch.nn.Linear(256, 198), torch.nn.Linear(128, 128))
    original = model[0].weight.data.normal_().clone()
    compress(model, tmp_path, {"Linear": arguments}, layout).decompress_model(model)
    loaded = lab.load(tmp_path)
    assert not loaded.skipped and "0.weight_packed" not in loaded and "0.weight_scale" in loaded.parts
    assert f"from {format} " in loaded.notes["0.weight"] and f"per {per}" in loaded.notes["0.weight"]
    for name, layer in model.named_children():
        got = loaded[f"{name}.weight"]
        assert (got.shape, got.dtype) == (loaded.shapes[f"{name}.weight"], torch.float32)
        # The library rounds the small floats' products to bfloat16.
        assert torch.equal(got.to(layer.weight.dtype), layer.weight)
    assert error(loaded["0.weight"], original) < 0.5
    encoding = loaded.encodings["0.weight"]
    assert str(encoding.element_bits) in format and 0 < encoding.bits_per_value - encoding.element_bits < 1.5
    if case != "fp8 block":  # its 198 rows are also two blocks of 99
        (tmp_path / "config.json").unlink()
        assert torch.equal(lab.load(tmp_path)["0.weight"], loaded["0.weight"])


def test_each_group_of_a_mixed_config_has_its_own_block(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 192) for _ in range(2)))
    blocks = {"0": [128, 128], "re:1$": [96, 128]}
    weights = {
        name: {"type": "float", "strategy": "block", "block_structure": b} for name, b in blocks.items()
    }
    compress(model, tmp_path, weights, "float-quantized").decompress_model(model)
    assert all(torch.equal(lab.load(tmp_path)[f"{n}.weight"], model[n].weight) for n in range(2))


@pytest.mark.parametrize("is_set", [True, False])
def test_activation_ordering(is_set, tmp_path):
    codes, zeros = (torch.randint(-8, 8, (10, width), dtype=torch.int8) for width in (96, 3))
    scales, groups = torch.rand(10, 3), (torch.randperm(96) if is_set else torch.arange(96)) // 32
    stored = {
        "weight_packed": pack_to_int32(codes, 4),
        "weight_zero_point": pack_to_int32(zeros, 4, packed_dim=0),
        "weight_scale": scales,
        "weight_shape": torch.tensor([10, 96]),
        "weight_g_idx": groups.int() if is_set else torch.full((96,), -1, dtype=torch.int32),
    }
    columns = [(codes[:, at] - zeros[:, group]) * scales[:, group] for at, group in enumerate(groups)]
    assert torch.equal(written(tmp_path, stored)["weight"], torch.stack(columns, 1))


# ModelOpt


@pytest.fixture(scope="module")
def modelopt_folder(tmp_path_factory):
    require_sources("modelopt")
    folder = tmp_path_factory.mktemp("modelopt")
    run_python(TESTS / "builders" / "modelopt_checkpoints.py", folder)
    return folder


def most_error(recipe):
    """A little over what rounding to the format costs these weights. A wrong reading costs far more."""
    if "INT8" in recipe:
        return 0.02
    return 0.15 if "4" in recipe else 0.03


@pytest.mark.parametrize("recipe", LLAMA_RECIPES)
def test_modelopt_layers(recipe, modelopt_folder):
    loaded, original = (
        lab.load(modelopt_folder / f"llama_{recipe}"),
        load_file(modelopt_folder / "llama.safetensors"),
    )
    assert len(loaded.encodings) == 7 and not loaded.skipped
    for name, expected in load_file(modelopt_folder / f"llama_{recipe}" / "expected.weights").items():
        assert torch.equal(loaded[name], expected)
    # Under smoothing, most layers' factors move into their neighbours.
    is_smoothed = "AWQ" in recipe or "SMOOTH" in recipe
    for name in ["model.layers.0.self_attn.o_proj.weight"] if is_smoothed else loaded.encodings:
        factors = loaded.get(name.replace(".weight", ".pre_quant_scale"), 1)
        assert error(loaded[name] * factors, original[name]) < most_error(recipe)
        assert ("pre_quant_scale" in loaded.notes[name]) == is_smoothed


@pytest.mark.parametrize("recipe", EXPERT_RECIPES)
def test_modelopt_experts(recipe, modelopt_folder):
    loaded, original = (
        lab.load(modelopt_folder / f"gpt_oss_{recipe}"),
        load_file(modelopt_folder / "gpt_oss.safetensors"),
    )
    for name in "model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj":
        assert error(loaded[name], original[name]) < most_error(recipe)


@pytest.mark.parametrize("kept", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("recipe", ["INT4_AWQ", "INT8_WEIGHT_ONLY", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"])
def test_either_of_modelopts_configs_is_enough(recipe, kept, modelopt_folder, tmp_path):
    for file in "model.safetensors", kept:
        shutil.copy(modelopt_folder / f"llama_{recipe}" / file, tmp_path)
    alone, name = lab.load(tmp_path / "model.safetensors"), "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(alone[name], lab.load(modelopt_folder / f"llama_{recipe}")[name])


# gpt-oss, DeepSeek and Mistral


@pytest.mark.parametrize("joint", ["_", "."])
def test_gpt_oss(joint, tmp_path):
    blocks, scales = random_bytes(2, 6, 3, 16), random_bytes(2, 6, 3, low=110, high=140)
    loaded = written(tmp_path, {f"mlp{joint}blocks": blocks, f"mlp{joint}scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(loaded["mlp"], expected if joint == "_" else expected.mT)
    assert loaded.shapes["mlp"] == loaded["mlp"].shape and loaded.encodings["mlp"].bits_per_value == 4.25


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_fp4_under_another_dtype(dtype, tmp_path):
    pairs, exponents = random_bytes(4, 32), random_bytes(4, 2, low=120, high=130)
    stored = {"w1.weight": pairs.view(dtype), "w1.scale": exponents.view(torch.float8_e8m0fnu)}
    loaded = written(tmp_path, stored, config={"quantization_config": {"weight_block_size": [128, 128]}})
    codes = np.stack([pairs.numpy() % 16, pairs.numpy() // 16], -1).reshape(4, 64)
    values = torch.tensor(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    assert torch.equal(loaded["w1.weight"], values * spread(2 ** (exponents - 127.0), (1, 32), (4, 64)))


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_the_fp8_blocks_of_transformers(scale_format, tmp_path):
    class Quantizer:
        quantization_config = FineGrainedFP8Config(scale_fmt=scale_format)

    weight = torch.randn(256, 384) * spread(4 ** torch.randn(2, 3), (128, 128), (256, 384))
    stored = Fp8Quantize(Quantizer()).convert({"l.weight": weight})
    loaded = written(
        tmp_path, stored, config={"quantization_config": Quantizer.quantization_config.to_dict()}
    )
    assert error(loaded["l.weight"], weight) < 0.03 and "from config.json" in loaded.notes["l.weight"]


def test_mistral(tmp_path):
    values, scales = fp8(192, 300), torch.rand(2, 3)
    stored = {"wq.weight": values, "wq.qscale_weight": scales, "wq.qscale_act": torch.tensor(9.0)}
    stored |= {"wk.weight": values.clone(), "wk.qscale_weight": torch.tensor(0.5, dtype=torch.bfloat16)}
    about = {"qformat_weight": "fp8_e4m3", "block_size_out": 128, "block_size_in": 128}
    loaded = written(tmp_path, stored, params={"quantization": about})
    assert torch.equal(loaded["wq.weight"], values.float() * spread(scales, (128, 128), (192, 300)))
    assert torch.equal(loaded["wk.weight"], values.float() / 2) and "params.json" in loaded.notes["wq.weight"]


# Blocks are not guessed


@pytest.mark.parametrize(
    ("shape", "grid", "block", "named"),
    [
        ((192, 300), (2, 3), (128, 128), "96×100 block.*128×128 block"),
        ((8, 192), (8, 2), (1, 96), "1×96 block.*1×128 block"),
        ((8, 8), (8,), (8, 1), "per row.*per column"),
        ((1536, 8), (3,), (512, 8), "fused"),
        ((1536, 8), (3, 1), (512, 8), "512×8 block.*fused"),
    ],
)
def test_an_ambiguous_weight_is_refused_alone_until_a_block_is_given(shape, grid, block, named, tmp_path):
    values, scales = fp8(*shape), torch.rand(grid)
    stored = {"a.weight": values, "a.weight_scale": scales, "b": fp8(2, 2), "b_scale": torch.ones(1)}
    loaded = written(tmp_path, stored)
    assert "a.weight" not in dict(loaded) and loaded["b"].dtype == torch.float32
    with pytest.raises(ValueError, match=rf"a.weight is ambiguous.*{named}.*block="):
        loaded["a.weight"]
    expected = values.float() * spread(scales.view(-(-shape[0] // block[0]), -1), block, shape)
    for given in block, {"a.*": block}:
        assert torch.equal(lab.load(tmp_path, block=given)["a.weight"], expected)


@pytest.mark.parametrize(
    ("globs", "wins_the_tie"),
    [
        (["*", "enc.*", "enc.q*", "*.k*", "de*"], "de*"),
        (["de*", "*.k*", "enc.q*", "enc.*", "*"], "*.k*"),
        (["enc.q*", "*.k*", "*", "de*", "enc.*"], "de*"),
    ],
)
def test_overlapping_globs_rank_as_those_of_a_plan(globs, wins_the_tie, tmp_path):
    winners = {"head": "*", "enc.v": "enc.*", "enc.q": "enc.q*", "mid.k": "*.k*", "dec.v": "de*"}
    winners["dec.k"] = wins_the_tie
    # A block of any of these heights fits 100 rows with 2 scales, so only the ranking can choose.
    heights = dict(zip(globs, (50, 60, 70, 80, 90), strict=True))
    stored = {f"{layer}.weight": torch.ones(100, 8).to(E4M3) for layer in winners}
    stored |= {f"{layer}.weight_scale": torch.tensor([[1.0], [2.0]]) for layer in winners}
    loaded = written(tmp_path, stored, block={glob: (height, -1) for glob, height in heights.items()})
    recipes = dict(zip(globs, ("fp32", "bf16", "fp16", "mxfp8", "nvfp4"), strict=True))
    plan = Plan(recipes, list(winners))
    for layer, glob in winners.items():
        assert loaded[f"{layer}.weight"][:, 0].tolist() == [1] * heights[glob] + [2] * (100 - heights[glob])
        assert plan[layer].name == recipes[glob]


def test_a_fused_qkv_has_a_scale_for_each_projection(tmp_path):
    values, scales = fp8(1536, 64), torch.tensor([1.0, 2.0, 3.0])
    stored = {"attn.qkv_proj.weight": values, "attn.qkv_proj.weight_scale": scales}
    q, k, v = values.float().split([1024, 256, 256])
    given = written(tmp_path, stored, block=([1024, 256, 256], -1))
    heads = {"hidden_size": 64, "head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    for loaded in given, lab.load(tmp_path, block=([1024, 256, 256], 64)):
        assert torch.equal(loaded["attn.qkv_proj.weight"], torch.cat([q, 2 * k, 3 * v]))
    loaded = written(tmp_path, stored, config=heads)
    assert torch.equal(loaded["attn.qkv_proj.weight"], torch.cat([q, 2 * k, 3 * v]))


def test_a_config_that_contradicts_the_scales_or_is_broken(tmp_path):
    stored = {"a": fp8(256, 256), "a_scale": torch.ones(4, 4), "b": fp8(8, 8), "b_scale": torch.ones(8)}
    loaded = written(tmp_path, stored, config={"quantization_config": {"weight_block_size": [128, 128]}})
    assert "config.json gives the block (128, 128)" in loaded.skipped["a"]
    assert "64×64 block (from block=)" in lab.load(tmp_path, block=(64, 64)).notes["a"]
    for text in "{", "[]", '{"quantization_config": {"weight_block_size": [0, 0]}}':
        (tmp_path / "config.json").write_text(text)
        assert (
            "a" in (loaded := lab.load(tmp_path)) and "config.json could not be used" in loaded.skipped["b"]
        )


@pytest.mark.parametrize("block", [(3, 3), {"other": (1, -1)}, 128, (0, 1), "row", (1.5, 2), ([], -1)])
def test_a_block_without_effect_is_refused(block, tmp_path):
    with pytest.raises(ValueError, match=r"fits the scales of no|A block is"):
        written(tmp_path, {"a": fp8(8, 8), "a_scale": torch.ones(8)}, block)


# Layouts that are not decoded


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


UNDECODED = {
    "GPTQ": {"qweight": words(8, 4), "qzeros": words(1, 1), "scales": torch.ones(1, 4)},
    "bitsandbytes": {"weight": random_bytes(32, 1), "weight.absmax": torch.ones(1)},
    "of bitsandbytes": {"weight": torch.ones(16, 1).bfloat16(), "weight.absmax": torch.ones(1)},
    "layout of bitsandbytes": {"weight": random_bytes(4, 8).char(), "SCB": torch.ones(4)},
    "HQQ": {"W_q": random_bytes(4, 8), "scale": torch.ones(8, 1)},
    "Marlin": {"weight_packed": words(4, 8), "scale_packed": torch.ones(1, 8)},
    "LUT-B": {"weight_packed": random_bytes(4, 16), "weight_scale": random_bytes(4, 1)}
    | {"weight_codebook": torch.ones(8)},
    "uint8": {"weight": random_bytes(4, 8), "weight_scale": torch.ones(1)},
    "int32": {"weight": words(4, 8), "weight_scale": torch.ones(4, 1)},
    "int8": {"weight": random_bytes(4, 128).char(), "weight_scale_inv": torch.ones(4, 2)},
    "scale is missing": {"weight_packed": random_bytes(4, 8)},
    "its tensor's scale": {"weight": random_bytes(4, 8), "weight_scale": fp8(4, 1)},
    "dense packing": {"weight_packed": words(4, 13), "weight_scale": torch.ones(4, 1)}
    | {"weight_shape": torch.tensor([4, 128])},
}


@pytest.mark.parametrize("reason", UNDECODED)
def test_other_layouts_are_left_out_with_the_reason(reason, tmp_path):
    stored = {f"l.{name}": x for name, x in UNDECODED[reason].items()} | {"norm": torch.ones(2)}
    loaded = written(tmp_path, stored)
    ((name, why),) = loaded.skipped.items()
    assert reason in why and next(iter(stored)) not in loaded
    with pytest.raises(ValueError, match=reason):
        loaded[name]
    assert all(map(torch.equal, map(lab.load(tmp_path, dequantize=False).get, stored), stored.values()))


@pytest.mark.parametrize("mark", ["tensor", "header"])
def test_block_scales_that_may_be_tiled_are_left_out(mark, tmp_path):
    stored = {
        "a.weight": random_bytes(128, 32),
        "a.weight_scale": fp8(128, 4),
        "a.weight_scale_2": torch.ones(()),
    }
    stored |= {"b.weight": fp8(4, 4), "b.weight_scale": torch.ones(())}
    if mark == "tensor":
        stored |= {"a.comfy_quant": random_bytes(8), "b.comfy_quant": random_bytes(8)}
    save_file(
        stored, tmp_path / "a.safetensors", {"_quantization_metadata": "{}"} if mark == "header" else None
    )
    loaded = lab.load(tmp_path)
    assert "ComfyUI" in loaded.skipped["a.weight"] and list(loaded.encodings) == ["b.weight"]


def test_integers_with_no_known_scale_have_a_note(tmp_path):
    loaded = written(tmp_path, {"l.weight": words(4, 8).view(torch.uint32), "l.scales": torch.ones(4, 1)})
    assert "as stored" in loaded.notes["l.weight"]


def test_work_is_linear_in_the_number_of_quantised_layers(tmp_path):
    def work(count):
        names = [f"layers.{n}" for n in range(count)]
        stored = {f"{name}.weight": fp8(2, 64) for name in names}
        stored |= {f"{name}.weight_scale": torch.ones(2, 2) for name in names}
        about = {
            "config_groups": {"all": {"targets": names, "weights": {"group_size": 32}}},
            "quantized_layers": {name: {"quant_algo": "MXFP8", "group_size": 32} for name in names},
        }
        written(tmp_path, stored, config={"quantization_config": about})
        with cProfile.Profile() as profile:
            assert len(dict(lab.load(tmp_path))) == 2 * count
        return pstats.Stats(profile).total_calls

    assert work(120) < 4.2 * work(30)
