"""The safetensors files of torchao, against its own `dequantize`."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

import precision_lab as lab

ASYMMETRIC, FP4 = ao.MappingType.ASYMMETRIC, torch.float4_e2m1fn_x2


def mx(dtype, **options):
    return lambda x: MXTensor.to_mx(x, dtype, **options)


def nvfp4(**options):
    return lambda x: NVFP4Tensor.to_nvfp4(x, **options)


def intx(dtype, **options):
    return lambda x: ao.IntxUnpackedToInt8Tensor.from_hp(x, [1] * (x.ndim - 1) + [32], dtype, **options)


QUANTIZERS = {
    "fp8 row": (ao.Float8Tensor.from_hp, 8),
    "fp8 tensor": (lambda x: ao.Float8Tensor.from_hp(x, torch.float8_e5m2, ao.PerTensor()), 8),
    "fp8 column": (lambda x: ao.Float8Tensor.from_hp(x, granularity=ao.PerRow(-2)), 8),
    "int8 row": (lambda x: ao.Int8Tensor.from_hp(x, ao.PerRow()), 8),
    "int8 zeros": (lambda x: ao.Int8Tensor.from_hp(x, ao.PerRow(), mapping_type=ASYMMETRIC), 8),
    "int8 tensor": (lambda x: ao.Int8Tensor.from_hp(x, ao.PerTensor()), 8),
    "int3 zeros": (intx(torch.int3, mapping_type=ASYMMETRIC), 3),
    "mxfp8": (mx(torch.float8_e4m3fn), 8),
    "mxfp8 tiled": (mx(torch.float8_e4m3fn, is_swizzled_scales=True), 8),
    "mxfp4": (mx(FP4), 4),
    "mxfp4 tiled": (mx(FP4, is_swizzled_scales=True), 4),
    "nvfp4": (nvfp4(), 4),
    "nvfp4 tiled": (nvfp4(per_tensor_scale=torch.tensor(2**-6), is_swizzled_scales=True), 4),
}


@pytest.mark.parametrize("shape", [(128, 128), (200, 96), (2, 128, 64)])
@pytest.mark.parametrize("case", QUANTIZERS)
def test_each_class_of_tensor(case, shape, tmp_path):
    quantize, bits = QUANTIZERS[case]
    weight = quantize(torch.randn(shape) * 2 ** torch.randn(*shape[:-1], 1))
    stored, header = flatten_tensor_state_dict({"l.weight": weight})
    save_file(stored, tmp_path / "model.safetensors", header)
    loaded = lab.load(tmp_path)
    assert torch.equal(loaded["l.weight"], weight.dequantize()) and loaded.shapes["l.weight"] == shape
    assert set(loaded) - loaded.parts == {"l.weight"} and loaded.encodings["l.weight"].element_bits == bits


@pytest.mark.parametrize(
    ("quantize", "lost", "reason"),
    [
        (mx("fp6_e2m3"), "", "MXTensor, in a layout that is not decoded"),
        (QUANTIZERS["fp8 row"][0], "header", "a class that no header names"),
        (QUANTIZERS["fp8 row"][0], "scale", "scale is missing"),
        (QUANTIZERS["int8 zeros"][0], "zero_point", "without its zero_point"),
        (QUANTIZERS["nvfp4 tiled"][0], "per_tensor_scale", "without its per_tensor_scale"),
    ],
)
def test_what_cannot_be_decoded_is_left_out(quantize, lost, reason, tmp_path):
    stored, header = flatten_tensor_state_dict(
        {"l.weight": quantize(torch.randn(8, 64)), "l.bias": torch.ones(8)}
    )
    stored.pop(f"l._weight_{lost}", None)
    save_file(stored, tmp_path / "model.safetensors", None if lost == "header" else header)
    assert reason in lab.load(tmp_path).skipped["l.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("config", [ao.Float8WeightOnlyConfig, ao.Int8WeightOnlyConfig])
def test_a_model_that_transformers_saved_in_shards(config, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 32}
    wide = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    wide.save_pretrained(tmp_path / "wide")
    settings = transformers.TorchAoConfig(config(version=2))
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "wide", quantization_config=settings)
    model.save_pretrained(tmp_path / "narrow", max_shard_size=4200)
    whole = lab.load(tmp_path / "narrow")
    by_shard = {
        name: x for file in tmp_path.glob("narrow/*.safetensors") for name, x in lab.load(file).items()
    }
    assert len(whole.encodings) == 7 and not whole.skipped
    for name, weight in model.state_dict().items():
        assert torch.equal(whole[name], weight.dequantize()) and torch.equal(by_shard[name], whole[name])
