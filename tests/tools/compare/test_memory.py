"""`compare` and its causes hold little memory, and give the results that they would give with more."""

from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from builders import moe
from harness.live_tensors import llama_peaks
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import precision_lab as lab
from precision_lab.models.scoring import sensitivities
from precision_lab.models.scoring.isolated_pass import isolated_pass
from precision_lab.models.scoring.stretches import stretches


@pytest.mark.parametrize(
    ("name", "shrink", "gradients", "limits"),
    [
        ("1B", 16, False, (9, 11)),
        ("8B", 32, True, (76, 40)),
        pytest.param("8B", 16, False, (24, 34), marks=pytest.mark.slow),
    ],
)
def test_a_llama_fits_in_proportion(name, shrink, gradients, limits):
    model = nn.Linear(64, 64).bfloat16()  # compiling the kernels leaves tensors in reference cycles
    assert len(lab.compare(model, [torch.randn(64, 64)], "fp8", lambda y, _: y.square().sum()).causes)
    peaks = llama_peaks(name, shrink, gradients, ["fp8"])
    assert all(limit / 2 < peak < limit for peak, limit in zip(peaks, limits, strict=True)), peaks


def cross_entropy(output, batch):
    return functional.cross_entropy(output, batch[1])


class Network(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.layers, self.wiring = nn.ModuleList(nn.Linear(32, 32) for _ in range(5)), wiring

    def forward(self, x):
        return self.wiring(x, *self.layers)


def batches():
    return [(torch.randn(64, 32), torch.randint(32, (64,)))]


def skipping(x, a, b, c, d, e):
    skip = b(a(x).tanh())
    return e((d(c(skip.tanh()).tanh()) + skip).tanh())


def out_of_order(x, a, b, c, d, e):
    first, apart, unused = b(a(x).tanh()), c(x), d(x)
    return e(first.tanh() * apart.sigmoid()) + unused.detach()


def attending(x, a, b, c, d, e):
    q, k, v = (layer(x)[None, None] for layer in (a, b, c))
    return e(d(x + functional.scaled_dot_product_attention(q, k, v)[0, 0]).tanh())


def checkpointed(x, a, b, c, d, e):
    return e(checkpoint(lambda h: d(c(b(h).tanh()).tanh()), a(x), use_reentrant=False))


def partly_frozen(x, a, b, c, d, e):
    x = a(x).tanh()
    with torch.no_grad():
        gate = b(x).sigmoid()
    return e(d(c(x * gate).tanh()).tanh())


WIRINGS = {
    "a layer used twice": lambda x, a, b, c, d, e: c(a(b(a(x).relu_()).tanh()).relu_()),
    "a skip": skipping,
    "branches": out_of_order,
    "attention": attending,
    "a checkpoint": checkpointed,
    "no_grad": partly_frozen,
}


@pytest.mark.parametrize("case", [*WIRINGS, "experts"])
def test_cutting_the_backward_pass_changes_no_cause(case, monkeypatch):
    torch.manual_seed(0)
    recipes = [lab.recipe("mxfp4", attention="fp8" if case == "attention" else None)]
    if case == "experts":
        arguments = moe.small("mixtral"), [moe.batch()], recipes
    else:
        arguments = Network(WIRINGS[case]), batches(), recipes, cross_entropy
    expected, made = lab.compare(*arguments).causes, []

    def at_every_cut(sizes, cuts, limit):
        made.extend(stretches(sizes, cuts, 0))
        return made

    monkeypatch.setattr(sensitivities, "BYTES_PER_VALUE", 1 << 30)
    monkeypatch.setattr(sensitivities, "stretches", at_every_cut)
    pd.testing.assert_frame_equal(lab.compare(*arguments).causes, expected, rtol=1e-4)
    assert len(made) > 1


def test_a_stretch_is_as_long_as_its_limit_and_the_cuts_allow():
    assert stretches([1, 1, 1, 9], {1, 2, 3}, 2) == [slice(3, None), slice(2, 3), slice(0, 2)]
    assert stretches([1, 1, 1, 1], {3}, 2) == [slice(3, None), slice(0, 3)]


def written_in_place(a, b):
    return (a * b).add_(1).square()


def written_through_data(a, b):
    product = a * b
    product.data.round_()
    return product.square()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (functional.silu(a) * b).T[2:] @ functional.gelu(b * a[0], approximate="tanh"),
        lambda a, b: functional.silu(a + b, inplace=True).square(),
        lambda a, b: (torch.complex(a, b) * torch.complex(b, a)).conj().exp().imag,
        written_in_place,
        written_through_data,
    ],
)
def test_computing_a_saved_tensor_again_changes_no_bit(function):
    leaves, gradients = [torch.randn(9, 7, requires_grad=True) for _ in range(2)], []
    for context in nullcontext(), isolated_pass(nn.Identity(), widen=False, gradients=True, remakes=True):
        with context:
            gradients.append(torch.stack(torch.autograd.grad(function(*leaves).sum(), leaves)))
    assert torch.equal(*gradients)


def test_a_write_to_a_saved_tensor_is_still_refused():
    model = Network(lambda x, a, b, *_: b(a(x).sigmoid().mul_(2)))
    with pytest.raises(RuntimeError, match="inplace operation"):
        lab.compare(model, batches(), "fp8", cross_entropy)


def test_a_model_may_take_gradients_of_its_own():
    model = Network(lambda x, a, b, *_: b(a(torch.func.grad(lambda x: x.sin().sum())(x)).tanh()))
    assert lab.compare(model, batches(), "fp8", cross_entropy).causes.share.sum() == pytest.approx(2)


def test_the_callers_hooks_for_saved_tensors_stay_in_force():
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(1) or x.detach(), lambda x: x):
        lab.compare(Network(skipping), batches(), "fp8", cross_entropy)
    assert packed


def test_cuda_gets_repeated_heads_since_it_fuses_no_shared_ones_in_float32():
    class Heads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.scaled_dot_product_attention:
                self.of_keys = args[1].shape[1]
            return func(*args, **(kwargs or {}))

    inputs = torch.randn(1, 4, 8, 16), *torch.randn(2, 1, 2, 8, 16)
    expected = functional.scaled_dot_product_attention(*inputs, enable_gqa=True)
    with pretend_gpu():
        for device, count in ("cpu", 2), ("cuda", 4):
            with Heads() as heads, isolated_pass(nn.Identity(), widen=False, gradients=True):
                got = functional.scaled_dot_product_attention(
                    *(x.to(device) for x in inputs), enable_gqa=True
                )
            assert heads.of_keys == count and torch.allclose(got.cpu(), expected, atol=1e-6)
