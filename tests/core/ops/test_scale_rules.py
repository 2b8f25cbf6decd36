"""Scales that take more than an amax: a function, "mse", and the variants of NVFP4."""

import math
import random

import numpy as np
import pytest
import torch
from oracles import plain_ops
from oracles.plain_ops import INFO, assert_same_bits, numpy

import precision_lab as lab


def clip_a_little(blocks):
    return blocks.abs().amax(-1) * 0.15  # a division by a number rounds differently on CUDA


NVFP4_VARIANTS = [
    lab.SCHEMES["nvfp4_4over6"],
    lab.Scheme("e2m1", (16, 16), "e4m3", four_over_six="mse"),
    lab.Scheme("e2m1", (1, 16), "e4m3", four_over_six="mse", row_scaled=True),
    lab.Scheme("e2m1", (1, 16), "ue5m3", row_scaled=True),
    lab.Scheme("e2m1", (1, 16), "ue5m3"),
]
SCHEMES = [
    *NVFP4_VARIANTS,
    lab.Scheme("e4m3", (1, 128), "pow2", amax_epsilon=3.0),
    lab.Scheme("int3", (1, 32), "mse", zero_point=True, convention="torchao"),
    lab.Scheme("int4", (-1, 1), zero_point=True),
    lab.Scheme("nf4", (1, 64), "mse"),
    lab.Scheme("e2m1", (1, 32), clip_a_little),
]


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).exp()


@pytest.mark.parametrize("block", [None, (1, -1), (-1, 1), (1, 32), (16, 16), (3, 5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_function_gives_each_block_its_scale(block, transposed, device):
    x = heavy_tailed(70, 19).T if transposed else heavy_tailed(19, 70)
    q = lab.quantize(x.to(device), lab.Scheme("e2m1", block, clip_a_little))
    for place, tile in plain_ops.tiles(x.shape, block):
        scale = numpy(clip_a_little(x[tile].flatten()))
        assert_same_bits(q.scales[place], scale)
        assert_same_bits(
            q.values[tile], np.float32(plain_ops.round_to(INFO["e2m1"], numpy(x[tile]) / scale)) * scale
        )
    assert q.stats.clipped_fraction >= q.scales.numel() / x.numel()


def test_a_function_may_give_a_block_of_zeros_a_scale_of_zero(device):
    x = torch.tensor([[0.0, 0.0], [1.5, 3.0]], device=device)
    q = lab.quantize(x, lab.Scheme("e2m1", (1, 2), lambda blocks: blocks.abs().amax(-1, keepdim=True) / 2))
    assert torch.equal(q.values, x) and q.stats.rel_error == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda blocks: blocks.abs().amax(), r"returned shape \(\) for blocks of shape \(8, 32\)"),
        (lambda blocks: blocks.abs().amax(0), "Reduce the last axis only"),
        (lambda blocks: 1.0, "must return a tensor of real numbers, not float"),
        (lambda blocks: blocks.amin(-1), "must not be negative"),
        (lambda blocks: blocks.amax(-1) / 0, "returned inf for block 0"),
        (lambda blocks: blocks.abs_().amax(-1), "changed its input"),
    ],
)
def test_a_wrong_function_is_named_and_loses_nothing(function, message):
    x = torch.randn(4, 64)
    before = x.clone()
    with pytest.raises((TypeError, ValueError), match=f"scale function <lambda>.*{message}"):
        lab.quantize(x, lab.Scheme("e2m1", (1, 32), function))
    assert torch.equal(x, before)


def test_a_function_is_saved_by_name_and_never_exported():
    scheme = lab.Scheme("e2m1", (1, 32), clip_a_little)
    recipe = lab.recipe("mxfp4", name="mine", fprop=lab.Product(scheme, scheme))
    assert lab.Recipe.from_json(recipe.to_json(), [clip_a_little]) == recipe
    with pytest.raises(ValueError, match="uses the function 'clip_a_little'"):
        lab.Recipe.from_json(recipe.to_json())
    with pytest.raises(lab.Unsupported, match="your function clip_a_little"):
        lab.export(recipe, "te")


@pytest.mark.parametrize("seed", range(8))
def test_mse_comes_close_to_a_search_of_every_scale(seed, device):
    pick, zero_point = random.Random(seed).choice, seed % 2 == 1
    bits, block = pick([2, 3, 4]), [(1, 32), (1, -1), None, (4, 20)][seed // 2]
    x = heavy_tailed(4, 150) * pick([1, 1e-25, 1e25])
    q = lab.quantize(x.to(device), lab.Scheme(f"int{bits}", block, "mse", zero_point=zero_point))
    got = least = unclipped = 0
    for _, tile in plain_ops.tiles(x.shape, block):
        exact = numpy(x[tile])
        tried = [
            plain_ops.integer_block(exact, bits, zero_point, kept / 128)[0] for kept in range(128, 0, -1)
        ]
        ours, *errors = (
            np.square(np.float64(each) - exact).sum() for each in (numpy(q.values[tile]), *tried)
        )
        assert min(errors) * (1 - 1e-9) <= ours <= errors[0] * (1 + 1e-9)
        got, least, unclipped = got + ours, least + min(errors), unclipped + errors[0]
    assert got < 1.03 * least and got < unclipped


@pytest.mark.parametrize("format", ["e2m1", "e4m3", "nf4", "int8"])
def test_mse_is_never_worse_than_the_amax(format):
    x = heavy_tailed(300, 64)
    clipped, plain = (
        (lab.quantize(x, lab.Scheme(format, (1, -1), rule)).values - x).double().norm(dim=1)
        for rule in ("mse", "fp32")
    )
    assert (clipped <= plain * (1 + 1e-6)).all() and clipped.sum() < plain.sum()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_driver_and_layout_gives_the_same_bits(scheme, device, monkeypatch):
    x = heavy_tailed(21, 70).bfloat16()
    x[2], x[3, 3] = 0, math.nan
    got = [lab.quantize(y.to(device), scheme) for y in (x, x.float().T.contiguous().T)]
    monkeypatch.undo()
    expected = lab.quantize(x.float(), scheme)
    for q in got:
        assert_same_bits(q.scales, expected.scales)
        assert_same_bits(q.values, expected.values)
        assert vars(q.stats) == pytest.approx(vars(expected.stats), rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_cached_weight_gives_the_product_of_its_quantised_values(scheme):
    layer, product = torch.nn.Linear(200, 168, bias=False), lab.Product("fp32", scheme)
    run = lab.emulate(layer, lab.Recipe("weights only", product, product, product))
    forward, backward = (lab.quantize(w, scheme).values for w in (layer.weight, layer.weight.T))
    for tokens in 2, 2, 40:
        x, dy = torch.randn(tokens, 200, requires_grad=True), torch.randn(tokens, 168)
        with run:
            y = layer(x)
            (dx,) = torch.autograd.grad(y, x, dy)
        for got, expected in (y, x @ forward.T), (dx, dy @ backward.T):
            assert (got - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("scheme", NVFP4_VARIANTS[:3], ids=str)
def test_a_tensor_core_applies_the_second_level(scheme):
    a, b = heavy_tailed(2, 9, 64), heavy_tailed(64, 20)
    ideal, real = (lab.gemm(a, b, inputs=scheme, hardware=gpu).values for gpu in (None, "b200"))
    assert (real - ideal).norm() < 1e-6 * ideal.norm()


@pytest.mark.parametrize("scheme", [*SCHEMES[:-1], lab.Scheme("int4", (1, 64), hadamard=64)], ids=str)
def test_settings_are_stored_printed_and_explained(scheme):
    product = lab.Product(scheme, scheme)
    recipe = lab.Recipe("stored", product, product, product)
    assert lab.Recipe.from_json(recipe.to_json()) == recipe and eval(repr(scheme), vars(lab)) == scheme
    q = lab.quantize(heavy_tailed(35, 6).T, scheme)
    steps = [q.explain(i) for i in range(210)]
    assert [step.value for step in steps] == q.values.flatten().tolist()
    assert [step.outcome for step in steps].count("clipped") / 210 == q.stats.clipped_fraction
    for shape in (), (0, 5), (4, 0):
        assert lab.quantize(torch.ones(shape), scheme).values.shape == shape


@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
def test_a_hadamard_size_spreads_an_outlier_over_that_many(size):
    x = torch.zeros(1, 512)
    x[0, 300] = size**0.5
    scheme = lab.Scheme("fp32", scale=1, hadamard=size)
    run = torch.arange(512) // size == 300 // size
    assert torch.equal(lab.quantize(x, scheme).values[0].abs(), run.float())
    a, b = torch.randn(5, 333), torch.randn(333, 7)  # the end is no whole run
    assert lab.gemm(a, b, inputs=scheme).stats.rel_error < 2.0**-7
    assert (lab.quantize(a, scheme).restored - a).norm() < 2.0**-8 * a.norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hadamard": 24}, "16, 32, 64, 128, 256"),
        ({"scale": "mse", "rounding": "stochastic"}, "not stochastic"),
        ({"scale": lambda blocks, state: blocks.amax(-1)}, "gets only the blocks"),
        ({"four_over_six": True}, "mae, mse"),
        ({"four_over_six": "mae", "scale": "ue5m3"}, "scale='e4m3'"),
        ({"four_over_six": "mae", "hadamard": True}, "no hadamard"),
        ({"row_scaled": True, "block": (16, 16)}, r"\(1, 16\)"),
        ({"scale_max": 512}, "448"),
        ({"scale_max": 256, "scale": "fp32"}, "of no other rule"),
        ({"amax_epsilon": 1e-6}, "only to scale='fp32' or 'pow2'"),
        ({"amax_epsilon": -1, "scale": "fp32"}, "positive"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.Scheme(**{"format": "e2m1", "block": (1, 16), "scale": "e4m3"} | settings)


def test_operands_need_the_same_hadamard_size():
    with pytest.raises(ValueError, match="both operands"):
        lab.Product(*(lab.Scheme("int8", hadamard=size) for size in (32, 64)))
