import copy
import random
import threading

import pandas as pd
import pytest
import torch
from torch import nn

import precision_lab as lab
from precision_lab.core.kernels.cpu import quantize


class Transposed(nn.Module):
    """It stores its weight as GPT-2 does."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 16)

    def forward(self, x):
        return x @ self.weight


@pytest.fixture
def measured(monkeypatch):
    """The size of each tensor whose scales and statistics are worked out."""
    sizes, real = [], quantize.quantize_stack
    monkeypatch.setattr(
        quantize, "quantize_stack", lambda size, *rest: sizes.append(size) or real(size, *rest)
    )
    return sizes


def step(model, run, x):
    x = x.clone().requires_grad_()
    with run:
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, (x, model.weight), y.detach().sin())


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", list(lab.RECIPES))
@pytest.mark.parametrize("make", [nn.Linear, Transposed])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_results_and_statistics_are_those_without_a_cache(recipe, make, tokens, measured):
    model = make(200, 168)  # neither side is whole blocks
    cached, uncached = lab.emulate(model, recipe), lab.emulate(model, recipe, cache_mb=0)
    for x in torch.randn(3, tokens, 200):
        expected = step(model, uncached, x)
        measured.clear()
        assert_same(step(model, cached, x), expected)
    assert measured and model.weight.numel() not in measured
    pd.testing.assert_frame_equal(cached.table(), uncached.table(), check_exact=True)


@pytest.mark.parametrize("seed", range(40))
def test_any_scheme_gives_the_product_of_the_quantised_values(seed):
    pick = random.Random(seed).choice
    block = pick([None, (1, -1), (-1, 1), (1, 1), (1, 8), (1, 32), (3, 48), (16, 16), (128, 1), (1, 1000)])
    scheme = lab.Scheme(
        pick(["e4m3", "e5m2", "e2m1", "fp16"]),
        block,
        pick(["fp32", "pow2", "e8m0_up", "e8m0_floor", "e4m3"]),
        pick(["nearest_even", "nearest_even", "up", "nearest_away"]),
    )
    product, inputs = lab.Product("fp32", scheme), pick([130, 131, 256, 1100])
    model = pick([Transposed, lambda *sides: nn.Linear(*sides, bias=False)])(inputs, pick([127, 144]))
    model.weight.data *= torch.randn(len(model.weight), 1).mul(3).exp()
    model.to(dtype := pick([torch.float32, torch.float32, torch.bfloat16, torch.float16]))
    weight = model.weight.T if isinstance(model, Transposed) else model.weight
    values = lab.quantize(weight, scheme).values.double()
    with lab.emulate(model, lab.Recipe("any", product, product, product)), torch.no_grad():
        for tokens in 2, 1, 8, 9, 3:
            x = torch.randn(tokens, inputs).to(dtype)
            bound = (x.double().abs() @ values.abs().T) * (2e-6 + torch.finfo(dtype).eps)
            assert ((model(x) - x.double() @ values.T).abs() <= bound + 1e-7).all()


def _on_another_thread(weight):
    thread = threading.Thread(target=lambda: weight.data[-1, -1].fill_(9))
    thread.start()
    thread.join()


WRITES = {
    "an optimiser's": lambda w, _: w.detach().add_(0.01),
    "doubling through .data": lambda w, _: w.data.mul_(2),
    "negating": lambda w, _: w.data.neg_(),
    "two signs": lambda w, _: w.data[7, 1:18:16].neg_(),
    "new memory": lambda w, _: setattr(w, "data", w.data * 3),
    "two rows swapped": lambda w, _: w.data[:2].copy_(w.data[:2].flip(0)),
    "columns rolled": lambda w, _: w.data.copy_(w.data.roll(64, 1)),
    "one value, through an old array": lambda _, array: array.__setitem__((100, 100), 50),
    "the last bit of one value": lambda _, array: array.view("int32")[-1, -1:].__ixor__(1),
    "a NaN": lambda w, _: w.data[3, 3].fill_(torch.nan),
    "on another thread": lambda w, _: _on_another_thread(w),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("recipe", ["fp8_current", "mxfp8"])
@pytest.mark.parametrize("tokens", [1, 32])
def test_no_write_goes_unseen(write, recipe, tokens, measured):
    model, x = nn.Linear(256, 128), torch.randn(tokens, 256)
    array = model.weight.detach().numpy()
    with lab.emulate(model, recipe) as run, torch.no_grad():
        model(x), model(x)
        WRITES[write](model.weight, array)
        measured.clear()
        got = model(x)
    assert model.weight.numel() in measured
    with lab.emulate(model, recipe) as fresh, torch.no_grad():
        assert_same(got, model(x))
    pd.testing.assert_series_equal(run.table().iloc[-1, 1:], fresh.table().iloc[-1, 1:], check_names=False)


def test_dgrad_sees_a_write_after_the_forward_pass():
    model, x = nn.Linear(256, 128), torch.randn(4, 256, requires_grad=True)
    with lab.emulate(model, "fp8_block"):
        y = model(x).sum()
        (before,) = torch.autograd.grad(y, x, retain_graph=True)
        model.weight.data.mul_(1024)
        assert_same(torch.autograd.grad(y, x)[0], before * 1024)


def test_the_cache_keeps_to_its_budget(measured):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(5))), torch.randn(1, 256)
    each = 8 * (256 * 256 // 32 + 256)  # two scales for each block, and a fingerprint for each row
    with lab.emulate(model, "mxfp8", cache_mb=3.5 * each / 1e6), torch.no_grad():
        for _ in range(3):
            model[0].weight.data.mul_(0.5)
            model(x)
            measured.clear()
            model(x)
            assert measured.count(256 * 256) == 2
    with pytest.raises(ValueError, match="cache_mb must be a number of megabytes"):
        lab.emulate(model, "mxfp8", cache_mb=-1)


def test_a_copy_of_the_cache_starts_empty():
    model = nn.Linear(256, 128)
    with lab.emulate(model, "mxfp8", cache_mb=1) as run:
        model(torch.randn(1, 256))
    copied = copy.deepcopy(run.weights)
    assert run.weights and not copied and copied.megabytes == 1


@pytest.mark.parametrize("make", [nn.Linear, Transposed])
def test_a_few_rows_give_the_bits_of_gemm_on_any_number_of_threads(make):
    model, x, threads = make(1000, 300), torch.randn(3, 1000), torch.get_num_threads()
    weight, bias = (model.weight, None) if make is Transposed else (model.weight.T, model.bias)
    try:
        torch.set_num_threads(1)
        expected = lab.gemm(x, weight, bias, inputs="fp8").values
        torch.set_num_threads(2)
        with lab.emulate(model, "fp8_current"), torch.no_grad():
            assert_same([model(x), model(x)], [expected, expected])
    finally:
        torch.set_num_threads(threads)
