"""The emulation against what an NVIDIA H200 gave, with cuBLAS 13.1, cuDNN 9.19 and Transformer Engine 2.21.

`h200.npz` keeps small parts of the recordings in ../shared/reference/h200. FP8 is stored as uint8, and bf16
as int16.

- `cublas/FORMAT/MxKxN/DATA/`: four rows of `a` and of `b` (N × K), and that corner of the whole product.
- `linear/`: the fourth step of a bf16 `te.Linear`, with eight rows of each result. `earlier_amaxes` are those
  of x and dy in the first three steps.
- `attention/MASK/`: one head of `te.DotProductAttention` under delayed scaling, as FP8 elements. `scales` are
  those of Q, K and V, of P and of the output. The gradients' scales were 1.
"""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from oracles import cudnn_attention
from stand_ins.adders import H100
from stand_ins.cuda_card import cuda_stand_in
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import precision_lab as lab

KEPT = np.load(Path(__file__).with_name("h200.npz"))
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def tensor(array, fp8=E4M3):
    x = torch.from_numpy(array)
    return x.view({torch.uint8: fp8, torch.int16: torch.bfloat16}.get(x.dtype, x.dtype))


def equal_share(got, recorded):
    return float((got.detach().bfloat16() == recorded.bfloat16()).double().mean())


@pytest.mark.parametrize(
    ("case", "result", "settings"),
    [
        ("e4m3/2048x4096x2048/rand", "fast", {}),
        ("e4m3/2048x4096x2048/rand", "split", {"promote_every": 128}),
        ("e4m3/64x1024x64/randn", "fast", {}),
        ("e4m3/16x8192x16/rand", "fast", {"split_k": 2816}),
        ("e4m3/16x8192x16/rand", "split", {"promote_every": 128}),
        ("bf16/1024x1024x1024/rand", "out", {}),
        ("fp16/1024x1024x1024/randn", "out", {}),
    ],
)
def test_gemm_gives_the_bits_of_cublas(case, result, settings):
    a, b, recorded = (tensor(KEPT[f"cublas/{case}/{name}"]).float() for name in ("a", "b", result))
    assert torch.equal(lab.gemm(a, b.T, inputs=case[:4], hardware="h100", **settings).values, recorded)


@pytest.mark.parametrize(
    ("case", "result", "split_k"),
    [("16x8192x16", "fast", 2816), ("16x8192x16", "split", None), ("2048x4096x2048", "fast", None)],
)
def test_a_real_result_reports_the_split_that_the_card_made(case, result, split_k):
    a, b, recorded = (tensor(KEPT[f"cublas/e4m3/{case}/rand/{name}"]).float() for name in ("a", "b", result))
    with cuda_stand_in() as card:
        card.adder = Mock(cores=H100, return_value=recorded.repeat(4, 4).double().numpy())
        product = lab.gemm(a.repeat(4, 1), b.repeat(4, 1).T, inputs="e4m3", backend="torch")
        assert product.split_k == split_k
        assert ("separate sums of 2,816 terms" in str(product)) == bool(split_k)


@pytest.mark.parametrize("preset", ["fp8", "fp8_current", "fp8_block"])
def test_a_layer_gives_the_bits_of_transformer_engine(preset):
    layer = nn.Linear(256, 128, bias=False, dtype=torch.bfloat16)
    layer.weight.data, x, dy = (tensor(KEPT[f"linear/{name}"]) for name in ("weight", "x", "dy"))
    earlier = [
        (torch.full_like(x, a), torch.full_like(dy, b)) for a, b in KEPT["linear/earlier_amaxes"].tolist()
    ]
    with lab.emulate(layer, lab.recipe(preset, hardware="h100")):
        for inputs, gradient in *earlier, (x, dy):
            y = layer(inputs.requires_grad_())
            results = y, *torch.autograd.grad(y, (inputs, layer.weight), gradient)
    for name, got in zip(("y", "dx", "dw"), results, strict=True):
        assert torch.equal(got[:8], tensor(KEPT[f"linear/{preset}/{name}"])), name


class Attend(nn.Module):
    def forward(self, q, k, v, causal):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


class AttendByHand(nn.Module):
    def forward(self, q, k, v, causal):
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~seen(q, k, causal), -torch.inf).softmax(-1) @ v


def seen(q, k, causal):
    everything = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    return everything.tril() if causal else everything


def kept_head(mask):
    """The head's dequantised tensors by name, and the scales of Q, K and V, of P and of the output."""
    scales = KEPT[f"attention/{mask}/scales"].tolist()
    by_name = dict.fromkeys("qkv", scales[0]) | {"o": scales[2]}
    head = {}
    for name in "q", "k", "v", "o", "do", "dq", "dk", "dv":
        if (key := f"attention/{mask}/{name}") in KEPT:
            head[name] = tensor(KEPT[key], E4M3 if name in by_name else E5M2).float()[None, None]
            head[name] /= by_name.get(name, 1)
    return head, scales


def shares(results, head):
    named = zip(("o", "dq", "dk", "dv"), results, strict=True)
    return {
        name: equal_share(x[:, :, : head[name].shape[2]], head[name]) for name, x in named if name in head
    }


@pytest.mark.parametrize("model", [Attend(), AttendByHand()], ids=["fused", "by hand"])
@pytest.mark.parametrize("mask", ["causal", "full"])
def test_attention_gives_the_bits_of_cudnn_under_its_scales(mask, model):
    head, scales = kept_head(mask)
    qkv, p, out = (lab.Scheme("e4m3", scale=1 / scale) for scale in scales)
    casts = dict.fromkeys("qkv", qkv) | dict.fromkeys(("do", "ds", "dqkv"), "e5m2")
    attention = replace(
        lab.recipe("fp32", attention="fp8_dpa").attention, **casts, p=p, out=out, scales="tensor"
    )
    inputs = [head[name].requires_grad_() for name in "qkv"]
    with lab.emulate(model, lab.recipe("fp8", attention=attention, hardware="h100")):
        y = model(*inputs, mask == "causal")
        found = shares([y, *torch.autograd.grad(y, inputs, head["do"])], head)
    assert min(found.values()) > 0.97, found


@pytest.mark.parametrize("mask", ["causal", "full"])
def test_the_oracle_of_the_other_tests_is_cudnn_but_for_its_sums(mask):
    head, (_, p_scale, o_scale) = kept_head(mask)
    inputs = [head[name] for name in "qkv"]
    settings = seen(*inputs[:2], mask == "causal"), 128**-0.5, p_scale
    output = cudnn_attention.fp8(cudnn_attention.forward(*inputs, *settings)[0], o_scale, E4M3)
    gradients, _ = cudnn_attention.backward(*inputs, head["o"], head["do"], *settings, 1, E5M2)
    found = shares([output, *(cudnn_attention.fp8(x, 1, E5M2) for x in gradients)], head)
    assert min(found.values()) > 0.95, found


def whole_recording(reference, mask):
    recording = reference("h200/te_attention.npz")
    names = "q", "k", "v", "do", "o", "dq", "dk", "dv"
    return {name: tensor(recording[f"{mask}/{name}"]).view(1, -1, 2, 128).transpose(1, 2) for name in names}


@pytest.mark.parametrize(("hardware", "least"), [(None, 0.96), ("h100", 0.999)])
@pytest.mark.parametrize("mask", ["causal", "full"])
def test_the_preset_is_delayed_scaling_once_it_has_settled(reference, mask, hardware, least):
    heads = whole_recording(reference, mask)
    result = lab.attention(*(heads[name] for name in "qkv"), "fp8_dpa", mask == "causal", hardware)
    assert equal_share(result.values, heads["o"]) > least
    assert ("of P is clipped" in str(result)) == (result.stats.p_clipped_fraction > 0.3) == (mask == "full")


@pytest.mark.parametrize("mask", ["causal", "full"])
def test_four_delayed_steps_end_as_the_cards_did_and_name_the_clipping(reference, mask):
    heads, model = whole_recording(reference, mask), Attend()
    x, dy = lab.Delayed("e4m3", 1), lab.Delayed("e5m2", 1)
    products = lab.Product(x, x), lab.Product(dy, x), lab.Product(dy, x)
    inputs = [heads[name].requires_grad_() for name in "qkv"]
    with lab.emulate(model, lab.Recipe("recorded", *products, hardware="h100", attention="fp8")) as run:
        for _ in range(4):
            y = model(*inputs, mask == "causal")
        # The card's gradients kept their first scales, since no linear layer was there to update them.
        found = shares([y, *torch.autograd.grad(y, inputs, heads["do"])], heads)
    assert found["o"] > 0.999 and min(found.values()) > 0.98, found
    assert ("P is clipped in 1 attention" in str(run)) == (mask == "full")
