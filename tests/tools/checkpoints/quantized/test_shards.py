"""A quantised weight whose parts lie in other shards, or are lost."""

import json

import pytest
import torch
from builders.compressed_checkpoints import compress
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file, save_file

import precision_lab as lab

SCHEMES = {
    "int8": ({"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": False}, "int-quantized"),
    "int8 per tensor": ({"type": "int", "num_bits": 8, "symmetric": False}, "int-quantized"),
    "int4": (preset_name_to_scheme("W4A16_ASYM", ["Linear"]).weights, None),
    "nvfp4": (preset_name_to_scheme("NVFP4", ["Linear"]).weights, None),
    "fp8": (preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).weights, "float-quantized"),
}


def scattered(folder, scheme, has_index=False):
    """Returns the weight as compressed-tensors reads it, and a shard for each of its parts, codes first."""
    arguments, layout = SCHEMES[scheme]
    model = torch.nn.Sequential(torch.nn.Linear(256, 24, bias=False))
    compress(model, folder, {"Linear": arguments}, layout).decompress_model(model)
    stored = load_file(folder / "model.safetensors")
    names = sorted(stored, key=lambda name: not name.endswith(("weight", "packed")))
    files = [f"model-{n + 1:05}-of-{len(names):05}.safetensors" for n in range(len(names))]
    if has_index:
        files = [f"{name}.safetensors" for name in names]
        index = {"weight_map": dict(zip(names, files, strict=True))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, file in zip(names, files, strict=True):
        save_file({name: stored[name], f"norm.{file}": torch.ones(1)}, folder / file)
    (folder / "model.safetensors").unlink()
    return model[0].weight, [folder / file for file in files]


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_shard_finds_its_weights_parts_in_the_others(scheme, has_index, tmp_path):
    expected, (first, *_) = scattered(tmp_path, scheme, has_index)
    loaded = lab.load(first)
    assert set(loaded) == {"0.weight", f"norm.{first.name}"}
    assert torch.equal(loaded["0.weight"].to(expected.dtype), expected)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("scheme", ["int8", "int4", "nvfp4", "fp8"])
def test_a_weight_is_left_out_if_a_shard_with_one_of_its_parts_is_lost(scheme, has_config, tmp_path):
    _, (first, *others) = scattered(tmp_path, scheme)
    if not has_config:
        (tmp_path / "config.json").unlink()
    for shard in others:
        whole = shard.read_bytes()
        for lose in shard.unlink, lambda shard=shard: shard.write_bytes(b"cut short"):
            lose()
            loaded = lab.load(first)
            assert "0.weight" in loaded.skipped or loaded["0.weight"].dtype == torch.int8
        shard.write_bytes(whole)


@pytest.mark.parametrize("scheme", ["int8", "int8 per tensor", "int4"])
def test_the_config_shows_that_zero_points_are_lost(scheme, tmp_path):
    _, shards = scattered(tmp_path, scheme)
    stored = {name: x for shard in shards for name, x in load_file(shard).items() if "zero" not in name}
    save_file(stored, tmp_path / "copy.safetensors")
    assert "without the zero_point" in lab.load(tmp_path / "copy.safetensors").skipped["0.weight"]


def test_each_group_of_a_config_has_its_own_needs(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 8) for _ in range(2)))
    symmetric = {"type": "int", "num_bits": 8, "group_size": 32}
    groups = {"Linear": symmetric | {"symmetric": False}, "re:1$": symmetric}
    compress(model, tmp_path, groups, "int-quantized").decompress_model(model)
    assert all(torch.equal(lab.load(tmp_path)[f"{n}.weight"], model[n].weight) for n in range(2))
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_1"]["weights"]["actorder"] = "group"
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = lab.load(tmp_path)
    assert "0.weight" in loaded and "without the g_idx" in loaded.skipped["1.weight"]


def test_fp8_with_no_scale_is_a_plain_cast_only_if_nothing_else_is_scaled(tmp_path):
    codes = torch.randn(4, 8).to(torch.float8_e4m3fn)
    save_file({"a.weight": codes}, tmp_path / "a.safetensors")
    assert torch.equal(lab.load(tmp_path)["a.weight"], codes)
    save_file({"b.weight": codes, "b.weight_scale": torch.ones(())}, tmp_path / "b.safetensors")
    assert "scale is missing" in lab.load(tmp_path).skipped["a.weight"]
