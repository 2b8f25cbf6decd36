"""Block scales in rows and in cuBLAS's tiles, quantised, tiled and read back by torchao."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

import precision_lab as lab


def tiled(scales):
    return to_blocked(scales).view(-(-len(scales) // 128) * 128, -1)


def nvfp4(weight):
    return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))


def as_modelopt(folder, quantized, scales):
    stored = {"weight": quantized.qdata, "weight_scale": scales, "weight_scale_2": quantized.per_tensor_scale}
    save_file(stored, folder / "model.safetensors")
    return lab.load(folder)


WEIGHTS = {
    "normal": torch.randn,
    "rows and columns": lambda n, k: torch.randn(n, k) * 4 ** torch.randn(n, 1) * 2 ** torch.randn(k),
    "pruned blocks": lambda n, k: torch.randn(n, k) * (torch.rand(n, k // 16) > 0.3).repeat_interleave(16, 1),
    "block diagonal": lambda n, k: (
        torch.randn(n, k) * (1 + 30 * (torch.arange(n)[:, None] * 2 // n == torch.arange(k) * 2 // k))
    ),
}


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("shape", [(512, 64), (256, 256), (128, 144), (200, 128), (3, 48), (1280, 576)])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_nvfp4_in_either_order(kind, shape, is_tiled, tmp_path):
    quantized = nvfp4(WEIGHTS[kind](*shape))
    loaded = as_modelopt(tmp_path, quantized, tiled(quantized.scale) if is_tiled else quantized.scale)
    assert torch.equal(loaded["weight"], quantized.dequantize()) and loaded.shapes["weight"] == shape


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("rows", [48, 256])
def test_scales_that_are_padded_to_sixteen_columns(rows, is_tiled, tmp_path):
    quantized = nvfp4(torch.randn(rows, 128))
    scales = pad(quantized.scale.view(torch.uint8), (0, 8)).view(torch.float8_e4m3fn)
    loaded = as_modelopt(tmp_path, quantized, tiled(scales) if is_tiled else scales)
    assert torch.equal(loaded["weight"], quantized.dequantize())


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_mx_in_either_order(dtype, is_tiled, tmp_path):
    quantized = MXTensor.to_mx(WEIGHTS["rows and columns"](256, 256), dtype)
    scales = quantized.scale.view(torch.uint8)
    stored = {"weight": quantized.qdata, "weight_scale": tiled(scales) if is_tiled else scales}
    save_file(stored, tmp_path / "model.safetensors")
    assert torch.equal(lab.load(tmp_path)["weight"], quantized.dequantize())


@pytest.mark.parametrize("is_tiled", [False, True])
def test_the_scales_alone_tell_the_order(is_tiled, tmp_path):
    quantized = nvfp4(WEIGHTS["rows and columns"](256, 128))
    quantized.qdata.random_()
    loaded = as_modelopt(tmp_path, quantized, tiled(quantized.scale) if is_tiled else quantized.scale)
    assert torch.equal(loaded["weight"], quantized.dequantize())


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("rows", [128, 72])
def test_a_stack_of_experts_in_either_order(rows, is_tiled, tmp_path):
    quantized = nvfp4(torch.randn(2 * rows, 128))
    scales = torch.stack([tiled(each) if is_tiled else each for each in quantized.scale.chunk(2)])
    stored = {"weight": quantized.qdata.view(2, rows, -1), "weight_scale": scales}
    save_file(stored | {"weight_scale_2": quantized.per_tensor_scale}, tmp_path / "model.safetensors")
    loaded = lab.load(tmp_path)
    if is_tiled and rows == 72:  # each expert is padded
        assert "not decoded" in loaded.skipped["weight"]
    else:
        assert torch.equal(loaded["weight"], quantized.dequantize().view(2, rows, -1))


def test_an_order_that_cannot_be_told_is_refused(tmp_path):
    # The largest of some uniform values says nothing about the others.
    quantized = nvfp4(torch.rand(256, 256) - 0.5)
    for scales in tiled(quantized.scale), quantized.scale:
        with pytest.raises(ValueError, match=r"weight is ambiguous.*in rows or in cuBLAS's tiles"):
            as_modelopt(tmp_path, quantized, scales)["weight"]
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    assert torch.equal(lab.load(tmp_path)["weight"], quantized.dequantize())
