import math
import random

import numpy as np
import pytest
import torch
from oracles import plain_ops
from oracles.plain_ops import INFO, assert_same_bits, numpy, round_to

import precision_lab as lab
from precision_lab.views.tensor.ranking import TRAINING_PRESETS


def relative(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("format", ["fp16", "bf16", "e5m2"])
def test_a_narrow_accumulator_rounds_after_every_product(format, device):
    a, b, c = torch.randn(2, 1, 11, 23), torch.randn(3, 23, 70), torch.randn(70)
    got = lab.gemm(a.to(device), b.to(device), c.to(device), "fp32", format, backend="emulated").values
    total = round_to(INFO[format], numpy(c))
    for k in range(23):
        total = round_to(INFO[format], total + numpy(a[..., k, None].double() * b[:, None, k].double()))
    assert_same_bits(got, total)


@pytest.mark.parametrize("name", TRAINING_PRESETS)
def test_blocks_run_along_k_in_both_operands(name):
    a, b, scheme = torch.randn(9, 300).pow(3), torch.randn(300, 7).pow(3), lab.SCHEMES[name]
    left, right = (
        plain_ops.quantize(numpy(x), scheme.format.name, scheme.block, scheme.scale)[0] for x in (a, b.T)
    )
    expected = torch.from_numpy(left.astype(np.float64) @ right.T)
    g = lab.gemm(a, b, inputs=name)
    assert relative(g.values, expected) < 1e-6
    assert g.stats.input_error == pytest.approx(relative(expected, a.double() @ b.double()))


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((2, 4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0, 4, 5), (5, 3)),
    ],
)
@pytest.mark.parametrize("accumulate", ["fp32", "fp16"])
def test_shapes_follow_matmul(shapes, accumulate):
    a, b = (torch.randint(-4, 5, shape).float() for shape in shapes)
    c = torch.randint(-4, 5, (a @ b).shape).float()
    g = lab.gemm(a, b, c, accumulate=accumulate)
    assert torch.equal(g.values, a @ b + c) and g.stats.rel_error == 0


def test_each_stage_gets_its_own_error():
    a, b = torch.randn(16, 512), torch.randn(512, 16)
    for stage, settings in {
        "input_error": {"inputs": "bf16"},
        "accumulation_error": {"inputs": "fp32", "accumulate": "bf16"},
        "output_error": {"inputs": "fp32", "out": "bf16"},
    }.items():
        g = lab.gemm(a, b, **settings)
        assert g.stats.rel_error == pytest.approx(relative(g.values, a.double() @ b.double()))
        errors = {
            name: getattr(g.stats, name) for name in ("input_error", "accumulation_error", "output_error")
        }
        assert errors.pop(stage) == pytest.approx(g.stats.rel_error, rel=1e-3)
        assert all(error < 1e-6 for error in errors.values())


def test_keeping_the_accumulator_is_one_toggle():
    hidden, head = torch.tensor([[1.0, 1.0]]), torch.tensor([[32, 0.125], [32, 0]]).T
    assert lab.gemm(hidden, head, out="fp32").values.tolist() == [[32.125, 32]]
    assert lab.gemm(hidden, head, out="bf16").values.tolist() == [[32, 32]]


def test_overflow_is_blamed_on_the_stage_where_it_happens():
    a = torch.full((1, 64), 40.0)
    stats = lab.gemm(a, a.T, inputs="fp16", accumulate="fp16").stats
    assert (stats.input_error, stats.accumulation_error, stats.output_error) == (0, math.inf, 0)
    assert stats.nonfinite_count == 1


def test_an_infinity_that_the_cast_hides_is_counted():
    assert (
        lab.gemm(torch.tensor([[math.inf], [1]]), torch.ones(1, 3), inputs="e4m3").stats.nonfinite_count == 3
    )


def test_hadamard_cancels():
    a, b = torch.randn(8, 70), torch.randn(70, 8)
    assert lab.gemm(a, b, inputs=lab.Scheme("fp16", (1, 16), hadamard=True)).stats.rel_error < 2.0**-7


def test_the_reference_waits_until_read_and_survives_changed_operands():
    a, b = torch.randn(8, 8), torch.randn(8, 8)
    exact = a.double() @ b.double()
    g = lab.gemm(a, b)
    assert "exact" not in vars(g)
    expected = relative(g.values, exact)
    a.data.zero_()
    g.values.relu_()
    assert g.stats.rel_error == pytest.approx(expected)


def test_autocast_and_matmul_precision_change_nothing():
    a, b = torch.randn(64, 256), torch.randn(256, 64)
    expected = lab.gemm(a, b, inputs="fp32").values
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert torch.equal(lab.gemm(a, b, inputs="fp32").values, expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": torch.ones(3, 2)}, "K must be the same"),
        ({"a": torch.ones(2, 2, 2), "b": torch.ones(3, 2, 2)}, "do not broadcast"),
        ({"c": torch.ones(3)}, "c has shape"),
        ({"b": torch.ones(2, 2).int()}, "b must hold"),
        ({"inputs": ("bf16",)}, "or a pair"),
        ({"inputs": (lab.Scheme("e4m3", hadamard=True), "fp8")}, "both operands"),
        ({"backend": "cublas"}, "auto, emulated, torch"),
        ({"backend": "torch"}, "need CUDA tensors"),
        ({"seed": 1}, "no effect"),
    ],
)
def test_bad_input_names_the_cause(arguments, message):
    with pytest.raises((TypeError, ValueError, lab.Unsupported), match=message):
        lab.gemm(**{"a": torch.ones(2, 2), "b": torch.ones(2, 2)} | arguments)


@pytest.mark.parametrize("hardware", [None, "b200"])
def test_delayed_scalers_scale_the_operands_and_record_their_amax(hardware):
    a, b, scalers = (
        torch.randn(8, 64) * 1e-4,
        torch.randn(64, 8) * 1e4,
        (lab.DelayedScaler(), lab.DelayedScaler()),
    )
    assert lab.gemm(a, b, inputs=scalers, hardware=hardware).stats.rel_error > 0.9
    for scaler in scalers:
        scaler.update()
    current = lab.gemm(a, b, inputs="fp8", hardware=hardware)
    assert torch.equal(lab.gemm(a, b, inputs=scalers, hardware=hardware).values, current.values)


@pytest.mark.parametrize("seed", range(12))
def test_split_k_adds_separate_sums_in_float32(seed):
    pick = random.Random(seed)
    settings = pick.choice(
        [
            {"inputs": "e4m3", "hardware": "h100"},
            {"inputs": "e4m3", "hardware": "ada", "promote_every": 64},
            {"inputs": "mxfp8", "hardware": "b200"},
            {"inputs": "fp8_block", "hardware": "h100"},
            {"inputs": "bf16", "accumulate": "bf16"},
            {"inputs": "fp16", "accumulate": "fp16", "hardware": "t4"},
        ]
    )
    k, split_k = pick.randint(1, 900), 128 * pick.randint(1, 4)
    a, b, c = torch.rand(2, 1, 5, k), torch.rand(3, k, 4), torch.randn(4)
    parts = zip(a.split(split_k, -1), b.split(split_k, -2), strict=True)
    expected = sum(lab.gemm(left, right, **settings).values for left, right in parts) + c
    product = lab.gemm(a, b, c, **settings, split_k=split_k)
    assert torch.equal(product.values, expected) and product.split_k == split_k


def test_split_k_starts_each_part_from_zero():
    ones = torch.ones(1, 1024)
    assert lab.gemm(ones, ones.T, accumulate="bf16", split_k=256).values.item() == 1024
    assert lab.gemm(ones, ones.T, split_k=100).values.item() == 1024
    product = lab.gemm(ones, ones.T, inputs="e4m3", hardware="h100", split_k=512)
    assert [product.explain(0, step).terms[0] for step in (15, 16, 17)] == [480, 0, 32]
    assert "separate sums of 512 terms" in product.kernel


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split_k": 0}, "split_k must be"),
        ({"split_k": 100, "hardware": "h100"}, "multiple of 32"),
        ({"split_k": 64, "hardware": "h100", "promote_every": 128}, "multiple of 128"),
        ({"split_k": 128, "backend": "torch"}, "chooses where to split K"),
    ],
)
def test_a_split_that_cannot_take_effect_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        lab.gemm(torch.ones(1, 512), torch.ones(512, 1), inputs="fp8", **settings)
