"""Masks, caches and tensor subclasses that do not mean what their values say."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import precision_lab as lab


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def fused(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, mask)


def hand_written(q, k, v, mask):
    return (q @ k.mT / 32**0.5).masked_fill(~mask, torch.finfo(q.dtype).min).softmax(-1) @ v


def qkv(queries, keys):
    torch.manual_seed(0)
    return torch.randn(1, 2, queries, 32), *torch.randn(2, 1, 2, keys, 32)


def emulated(function, *args, **settings):
    with lab.emulate(model := Calls(function), lab.recipe("fp32", **settings)):
        return model(*args)


def off_by(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("queries", [4, 12])
@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_torchs_causal_biases_are_the_masks_that_they_stand_for(bias, queries):
    inputs = qkv(queries, 12)
    seen = torch.ones(queries, 12, dtype=torch.bool).tril(12 - queries if bias is causal_lower_right else 0)
    expected, mask = fused(*inputs, seen), bias(queries, 12)
    assert off_by(lab.attention(*inputs, "fp32", mask=mask).values, expected) < 1e-6
    assert off_by(emulated(fused, *inputs, mask, attention="fp32"), expected) < 1e-6
    for settings in {"attention": "fp8"}, {"kv_cache": "fp8"}:
        spelled_out = emulated(fused, *inputs, seen, **settings)
        assert off_by(emulated(fused, *inputs, mask, **settings), spelled_out) < 1e-6


def test_a_subclass_keeps_its_own_meaning_of_a_product():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is functional.linear:
                return func(args[0].as_subclass(torch.Tensor) * 2, *args[1:])
            return super().__torch_function__(func, types, args, kwargs)

    layer, x = nn.Linear(32, 32), torch.randn(8, 32)
    with lab.emulate(layer, "mxfp8"):
        assert torch.equal(layer(x.as_subclass(Doubled)), layer(2 * x))


@pytest.mark.parametrize("inputs", ["fp8", "int8", "nvfp4"])
def test_keys_that_no_query_sees_set_no_scale(inputs):
    (q, k, v), seen = qkv(64, 64), (torch.arange(64) < 40)[None]
    loud = [torch.where(seen.T, x, 50 * x) for x in (k, v)]
    expected = lab.attention(q, k, v, inputs, mask=seen).values
    assert torch.equal(lab.attention(q, *loud, inputs, mask=seen).values, expected)
    for spelling in fused, hand_written:
        settings = lab.Attention(inputs)
        quiet, got = (emulated(spelling, q, *each, seen, attention=settings) for each in ((k, v), loud))
        assert torch.equal(got, quiet)


@pytest.mark.parametrize("first", [1, 0.02, 0])
def test_decoding_from_a_quiet_first_token_gives_what_one_pass_does(first):
    q, k, v = qkv(32, 32)
    k[:, :, 0] *= first
    v[:, :, 0] *= first
    whole = emulated(fused, q, k, v, torch.ones(32, 32, dtype=torch.bool).tril(), kv_cache="fp8")
    with lab.emulate(model := Calls(fused), lab.recipe("fp32", kv_cache="fp8")) as run:
        steps = [model(q[:, :, i : i + 1], k[:, :, : i + 1], v[:, :, : i + 1], None) for i in range(32)]
    assert off_by(torch.cat(steps, 2), whole) < 1e-3 and not run.table().clipped_fraction.any()


def test_a_cache_with_a_fixed_second_level_never_changes_a_stored_token():
    scheme = lab.Scheme("e2m1", (1, 16), "e4m3", tensor_scale=0.01)
    q, k, v = qkv(32, 32)
    stored = [lab.quantize(x, scheme).restored for x in (k, v)]
    assert off_by(emulated(fused, q, k, v, None, kv_cache=scheme), fused(q, *stored, None)) < 1e-6


def test_a_cache_is_refused_under_latent_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16, "num_hidden_layers": 1}
    config = transformers.DeepseekV3Config(
        **sizes, num_attention_heads=2, num_key_value_heads=2, kv_lora_rank=16, q_lora_rank=16
    )
    model = transformers.DeepseekV3ForCausalLM(config).eval()
    with pytest.raises(lab.Unsupported, match="latent") as refusal:
        lab.emulate(model, lab.recipe("fp32", kv_cache="fp8"))
    way_out = eval(str(refusal.value).partition("latent: ")[2].rstrip("."))
    with lab.emulate(model, way_out) as run:
        model(torch.arange(8)[None])
    changed = run.table().query("rel_error > 0")
    assert changed[["layer", "tensor"]].values.tolist() == [["model.layers.0.self_attn.kv_b_proj", "x"]]
