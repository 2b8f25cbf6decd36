import json

import pytest
import torch

import precision_lab as lab


@pytest.mark.parametrize("name", lab.RECIPES)
def test_presets_survive_json(name):
    assert lab.Recipe.from_json(lab.recipe(name).to_json()) == lab.recipe(name)


def test_a_custom_recipe_survives_json_as_windows_saves_it():
    format = lab.Format(3, 4, name="mine")
    gpu = lab.GPU("h100", lab.TensorCore((format, "e4m3"), 8, 20))
    product = lab.Product(lab.Delayed(format, 4), lab.Scheme("e4m3", scale=0.5), "fp16")
    custom = lab.recipe("fp8_rowwise", fprop=product, hardware=gpu, cast_inputs=True, keep="rope", name="x")
    assert lab.Recipe.from_json("\ufeff" + custom.to_json().replace("\n", "\r\n")) == custom


def test_version_1_loads_whole():
    scheme = {"type": "Scheme", "format": "e4m3", "block": [1, 32], "scale": "e8m0_up"}
    scheme |= {"rounding": "nearest_even", "hadamard": False, "saturate": True}
    delayed = {"type": "Delayed", "format": "e5m2", "history": 4, "algo": "max", "margin": 1}
    product = {
        "type": "Product",
        "left": delayed,
        "right": scheme,
        "accumulate": "fp32",
        "split_accumulator": True,
    }
    stored = {
        "type": "Recipe",
        "name": "r",
        "fprop": product,
        "dgrad": product,
        "wgrad": product,
        "hardware": None,
    }
    stored |= {
        "param_dtype": "bf16",
        "output_dtype": "fp32",
        "cast_inputs": True,
        "keep": ["a"],
        "notices": [],
    }
    text = json.dumps({"version": 1, "recipe": stored}, indent=2)
    assert lab.Recipe.from_json(text).to_json() == text


def test_fp16_means_float16():
    fp16 = lab.recipe("fp16")
    assert {
        fp16.param_dtype.dtype,
        fp16.output_dtype.dtype,
        *(c.format.dtype for _, _, c in fp16.casts()),
    } == {torch.float16}


def test_a_dtype_overrides_with_a_notice_and_keeps_the_recipe():
    with pytest.warns(lab.Notice, match="stay mxfp8"):
        resolved = lab.recipe("mxfp8", dtype=torch.bfloat16)
    assert resolved.param_dtype.name == "bf16" and resolved.wgrad == lab.RECIPES["mxfp8"].wgrad
    assert "overrides" in repr(resolved)
    with pytest.warns(lab.Notice):
        assert lab.recipe("fp16", dtype="bf16").fprop == lab.RECIPES["bf16"].fprop


def test_turning_fp8_off():
    for name in "fp8", "mxfp8", "nvfp4":
        with pytest.raises(ValueError, match=f"turned off under {name}"):
            lab.recipe(name, fp8=False)
    for name in "fp32", "fp16":
        with pytest.warns(lab.Notice, match="changes nothing"):
            assert lab.recipe(name, fp8=False) == lab.RECIPES[name]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.recipe("fp7"), "fp32, tf32"),
        (lambda: lab.recipe("fp8", margin=1), "part of a recipe 'margin'"),
        (lambda: lab.recipe("fp8", hardware="a100"), "no tensor core"),
        (lambda: lab.recipe("fp8", dtype="e4m3"), "fp32, bf16, fp16"),
        (lambda: lab.recipe("fp8", fprop=lab.Product(lab.Delayed(history=2), "fp8")), "one amax history"),
        (lambda: lab.Recipe.from_json('{"version": 2}'), "version 1"),
        (lambda: lab.Recipe.from_json('{"version": 1, "recipe": {"type": "os"}}'), "malformed"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
