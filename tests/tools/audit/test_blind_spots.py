"""Faults that a plain float64 shadow would repeat or never see, at several magnitudes."""

import copy
import inspect
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import precision_lab as lab

BF16, FP16 = torch.bfloat16, torch.float16


def named(report):
    assert report.verdict == "faulty", report
    return report.findings[0].kind, report.findings[0].op.removeprefix("aten.")


def relative_error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("top", [65504 - 1000, 60000.0, torch.tensor(65504.0)])
def test_a_clamp_that_is_there_for_the_format_hides_no_overflow(top):
    x, w = (300 * torch.randn(16, 64)).half(), (30 * torch.randn(64, 16)).half()
    report = lab.audit(lambda: (x @ w).clamp(-top, top))
    assert named(report) == ("overflow", "mm")
    assert report.errors["the result"] >= relative_error(report.result, x.double() @ w.double()) > 0.2


def test_a_clamp_before_a_narrowing_cast_is_blamed():
    x = 1e5 * torch.randn(64)
    report = lab.audit(lambda: x.clamp(-65504, 65504).half())
    assert named(report) == ("overflow", "clamp") and "only because of fp16" in report.findings[0].explanation


@pytest.mark.parametrize("top", [1, 6, 30, 1e4])
def test_a_clamp_that_is_part_of_the_function_stays(top):
    x = (top * torch.randn(256)).half()
    assert lab.audit(lambda: (x * 1.1).clamp(-top, top)).verdict == "clean"


@pytest.mark.slow
def test_t5_overflows_in_fp16():
    model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").requires_grad_(False)
    ids = AutoTokenizer.from_pretrained("google/flan-t5-small")(lab.samples.text()[:150], return_tensors="pt")
    assert lab.audit(model.encoder, ids.input_ids).verdict == "clean"
    report = lab.audit(model.half().encoder, ids.input_ids)
    assert named(report)[0] == "overflow" and "DenseReluDense.wo" in report.findings[0].module


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.uint8, 40), (torch.int16, 400), (torch.int32, 10**5), (torch.int64, 10**10)]
)
def test_integer_arithmetic_that_wraps(dtype, size):
    a, weights = torch.randint(size // 2, size, (64,)).to(dtype), torch.rand(64)
    report = lab.audit(lambda: (a * a).float() * weights)
    assert named(report) == ("overflow", "mul") and "wrap around" in report.findings[0].explanation
    assert ("x.double()" if dtype == torch.int64 else "x.long()") in report.findings[0].fix
    assert lab.audit(lambda: (a // (size // 8)).square().float() * weights).verdict == "clean"


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_a_cast_that_wraps(dtype):
    x = 300 * torch.rand(64)
    assert named(lab.audit(lambda: x.to(dtype))) == ("overflow", "_to_copy")
    assert lab.audit(lambda: x.clamp(max=127).to(dtype)).verdict == "clean"


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_hash_may_wrap(dtype):
    ids, table = torch.randint(2**30, (64,), dtype=dtype), torch.randn(100, 4)
    report = lab.audit(lambda: table[(ids * 1103515245 * 2654435 + 12345) % 100] * 2)
    assert report.verdict == "inconclusive" and "aten.mul" in report.reason


QUANTISERS = {
    "round first": lambda x, scale, top: (x / scale).round().clamp(-top, top) * scale,
    "clamp first": lambda x, scale, top: (x * (1 / scale)).clamp(-top, top).round() * scale,
    "zero point": lambda x, scale, top: (((x / scale).round() + top).clamp(0, 2 * top) - top) * scale,
    "straight through": lambda x, scale, top: x + ((x / scale).round().clamp(-top, top) * scale - x).detach(),
}


@pytest.mark.parametrize("top", [7, 15, 20, 31, 63, 127, 1000])
@pytest.mark.parametrize("style", QUANTISERS)
def test_a_quantiser_is_known_by_its_form(top, style):
    x = torch.randn(64, 64)

    def quantised(shrink):
        return lab.audit(lambda: QUANTISERS[style](x, x.abs().max() / top / shrink, top))

    assert named(quantised(8)) == ("bad_scale", "clamp")
    assert not quantised(1).findings


@pytest.mark.parametrize("rows", [2_000, 10_000])
def test_a_loss_inside_one_kernel(rows):
    norm, x = nn.LayerNorm(64).bfloat16(), (torch.randn(rows, 64) + torch.randn(64)).bfloat16()
    report = lab.audit(lambda: norm(x).sum().backward())
    if relative_error(norm.weight.grad, F.layer_norm(x.double(), (64,)).sum(0)) < 0.02:
        pytest.skip("this torch adds LayerNorm's gradient in float32")
    assert named(report) == ("absorbed_update", "native_layer_norm_backward")
    assert report.findings[0].evidence["error_with_wide_accumulator"] < 0.01


@pytest.mark.parametrize("mean", [150, 500, 3000])
def test_a_one_pass_variance_in_fp32(mean):
    x = mean + torch.randn(16, 256)
    report = lab.audit(lambda: x.square().mean(1) - x.mean(1).square())
    assert named(report) == ("cancellation", "sub") and "two passes" in report.findings[0].fix
    assert lab.audit(lambda: (x - x.mean(1, keepdim=True)).square().mean(1)).verdict == "clean"


@pytest.mark.parametrize("dropped", [14, 16, 19])
def test_rounding_by_bit_tricks(dropped):
    x = torch.randn(64)

    def drift(store):
        total = x
        for _ in range(100):
            total = store(total * 1.01 + 0.01)
        return total

    def truncate(y):
        return (y.view(torch.int32) & -(1 << dropped)).view(torch.float32)

    report = lab.audit(drift, truncate)
    assert named(report)[1] == "bitwise_and" and not report.unshadowed
    assert report.findings[0].source == f"{__file__}:{inspect.getsourcelines(truncate)[1] + 1}"
    assert report.errors["the result"] >= relative_error(report.result, drift(lambda y: y.double()))


@pytest.mark.parametrize(
    "through",
    [
        lambda y: torch.from_numpy(y.numpy() * 2) + 1,
        lambda y: torch.tensor(y.tolist()) + 1,
        lambda y: np.sqrt(np.abs(y.numpy())),
        lambda y: sum(y.tolist()) / 3,
    ],
)
def test_a_result_that_leaves_torch_is_never_clean(through):
    x = torch.randn(64)
    report = lab.audit(lambda: through(x * 1.1))
    assert report.verdict == "inconclusive" and report.unshadowed
    assert named(lab.audit(lambda: through((x * 300).half().square().float()))) == ("overflow", "pow")


@pytest.mark.parametrize("read", [torch.Tensor.numpy, torch.Tensor.tolist, lambda y: y.sum().item()])
def test_a_result_that_is_only_read_can_be_clean(read):
    x = torch.rand(64)
    assert lab.audit(lambda: read(x * 1.1)).verdict == "clean"


def test_a_scalar_that_comes_back_is_judged():
    x = torch.full((64,), 300.0).half()
    assert named(lab.audit(lambda: x / x.square().sum().item())) == ("overflow", "pow")


def test_a_numpy_function_is_inconclusive():
    report = lab.audit(lambda x: (x * x).sum(), np.full(8, 200, np.float16))
    assert report.verdict == "inconclusive" and "NumPy" in report.reason


def test_an_eight_bit_optimiser_is_listed():
    from torchao.optim import AdamW8bit

    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    optimizer = AdamW8bit(layer.parameters())

    def train():
        for _ in range(3):
            layer(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    report = lab.audit(train)
    assert report.verdict == "inconclusive" and "codebook" in str(report.unshadowed)


def test_a_nan_that_float64_repeats_is_not_clean():
    report = lab.audit(lambda x: (x - 5).sqrt(), torch.rand(4))
    assert report.verdict == "inconclusive" and "NaN" in report.reason


@pytest.mark.parametrize(
    "quantise",
    [
        lambda x, s: (x.clamp(-127 * s, 127 * s) / s).round() * s,
        lambda x, s: ((x / s).round() * s).clamp(-127 * s, 127 * s),
        lambda x, s: (
            torch.minimum(torch.maximum((x / s).round(), torch.tensor(-127.0)), torch.tensor(127.0)) * s
        ),
    ],
)
def test_a_quantiser_with_its_clamp_elsewhere(quantise):
    x = torch.randn(64, 64)
    assert named(lab.audit(lambda: quantise(x, x.abs().max() / 127 / 8)))[0] == "bad_scale"
    assert not lab.audit(lambda: quantise(x, x.abs().max() / 127)).findings


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (x / 100).round() * 100,
        lambda x: x / n.sqrt() if torch.isfinite(n := (300 * x).half().square().sum()) else x * 0,
        lambda x: (torch.rand(1000, dtype=BF16) < 1e-3).float().mean(),
    ],
)
def test_what_no_replay_can_settle_is_inconclusive(call):
    assert lab.audit(call, torch.randn(64)).verdict == "inconclusive"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (x * 255).round().clamp(0, 255) / 255,
        lambda x: x - (x / 0.7).round() * 0.7,
        lambda x: (x / (s := x.abs().max() / 3)).round().clamp(-3, 3) * s,
        lambda x: (x * 2e4).clamp(max=6e4 - 1).half().clamp(max=40000),
    ],
)
def test_rounding_that_is_meant_is_not_accused(call):
    assert not lab.audit(call, torch.randn(64, 64).clamp(-2.9, 2.9)).findings


def test_a_buffer_that_is_reassigned_is_judged():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("value", torch.ones(8))

        def forward(self, x):
            self.value = self.value * 0.999 + x * 0.001
            return x + 1

    x = torch.full((8,), 2.0)
    assert named(lab.audit(Average().to(BF16), x.to(BF16)))[0] == "absorbed_update"
    assert lab.audit(Average(), x).verdict == "clean"


def test_a_number_that_is_assigned_is_followed():
    def complement():
        z = torch.zeros(4, dtype=BF16)
        z[:] = 0.999
        return 1 - z

    assert named(lab.audit(complement))[0] == "narrowed_input"


def test_a_deep_copy_is_followed():
    x = torch.full((4,), 300.0).half()
    report = lab.audit(lambda: deque([copy.deepcopy(x * x).sqrt()]))
    assert named(report) == ("overflow", "mul") and not report.unshadowed


def test_large_negative_values_are_no_mask():
    x = (-1e4 * (1 + torch.rand(64))).to(BF16)
    assert lab.audit(lambda: x * 1.003, tolerance=1e-4).verdict == "faulty"


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Rprop])
def test_a_bias_before_a_norm_is_not_accused(steps, optimizer):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU()), torch.randn(4, 3, 8, 8)
    stepper = optimizer(model.parameters(), 1e-3)

    def train():
        for _ in range(steps):
            stepper.zero_grad()
            (model(x) - 1).square().mean().backward()
            stepper.step()

    assert not lab.audit(train).findings
