import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracles import plain_ops
from oracles.plain_ops import INFO, assert_same_bits, numpy

import precision_lab as lab
from precision_lab.core import kernels
from precision_lab.views.tensor.ranking import TRAINING_PRESETS

BLOCKS = [None, (1, -1), (-1, 1), (1, 16), (1, 32), (32, 1), (1, 128), (16, 16), (128, 128), (3, 5), (7, -1)]
RULES = ["fp32", "pow2", "e8m0_up", "e8m0_floor", "e4m3"]


def heavy_tailed(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(2).exp()


def expected_stats(x, values, elements, scaled, info):
    finite = np.isfinite(x)
    exact, got = x[finite].astype(np.float64), values[finite].astype(np.float64)
    error, norm = got - exact, np.linalg.norm(exact) or 1
    flushed = (got == 0) & (exact != 0)
    clipped = (np.abs(scaled[finite]) > info.max * (1 + 1e-6)) & ~flushed
    return {
        "nonfinite_count": (~finite).sum(),
        "amax": np.fmax.reduce(np.abs(x), None),
        "clipped_fraction": clipped.sum() / x.size,
        "flushed_fraction": flushed.sum() / x.size,
        "subnormal_fraction": ((np.abs(elements[finite]) < info.smallest_normal) & (got != 0)).sum() / x.size,
        "rel_error": np.linalg.norm(error) / norm,
        "clipped_error": np.linalg.norm(error[clipped]) / norm,
        "flushed_error": np.linalg.norm(error[flushed]) / norm,
        "rounded_error": np.linalg.norm(error[~clipped & ~flushed]) / norm,
    }, error


def check(x, format, block, rule):
    q = lab.quantize(x, lab.Scheme(format, block, rule))
    matrix = numpy(x.float()).reshape(-1, x.shape[-1])
    values, elements, scales, scaled = plain_ops.quantize(matrix, format, block, rule)
    assert_same_bits(q.scales, scales)
    assert_same_bits(q.elements, elements.reshape(x.shape))
    assert_same_bits(q.values, values.reshape(x.shape))
    stats, error = expected_stats(matrix, values, elements, scaled, INFO[format])
    assert {name: getattr(q.stats, name) for name in stats} == pytest.approx(stats, rel=1e-5, abs=0)
    assert q.stats.bias == pytest.approx(error.mean(), abs=1e-5 * np.abs(error).mean())
    return q


@pytest.mark.parametrize("seed", range(55))
def test_random_problems_equal_the_oracle(seed, device):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    shape = [pick.choice([1, 2, 17, 33, 70, 150]) for _ in range(pick.choice([1, 2, 2, 2]))]
    x = heavy_tailed(*[2] * pick.choice([0, 0, 2]), *shape) * pick.choice([1, 1, 1e-20, 1e20])
    x = x.to(device, pick.choice([torch.float32, torch.bfloat16, torch.float64]))
    x = pick.choice([x, x.transpose(0, -1), x.transpose(0, -1), x[..., ::2]])
    before = x.clone()
    check(
        x,
        pick.choice(["e4m3", "e5m2", "e2m1", "e3m2", "e4m3fnuz", "fp16"]),
        BLOCKS[seed % 11],
        RULES[seed % 5],
    )
    assert torch.equal(x, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((3, 40_001), (1, -1)),
        ((3, 40_001), (2, 1000)),
        ((1500, 70), (-1, 1)),
        ((65, 16_500), (-1, 1)),
        ((300, 300), (200, 200)),
    ],
)
def test_blocks_and_rows_larger_than_a_tile(shape, block, device, request):
    if shape[0] == 65 and "triton" in request.node.name:
        pytest.skip("too large for the interpreter")
    check(heavy_tailed(*shape).to(device), "e4m3", block, "e4m3")


@pytest.mark.parametrize("magnitude", [1e-42, 1e-38, 1e-22, 1e19, 1e37])
@pytest.mark.parametrize("name", TRAINING_PRESETS)
def test_statistics_at_the_ends_of_float32(name, magnitude, device):
    scheme = lab.SCHEMES[name]
    x = (torch.randn(8, 200, dtype=torch.float64) * magnitude).float()
    if name == "nvfp4" and magnitude < 1e-36:
        # Its tensor scale is at its limit here, so the stored 6s come back too small and count as clipped.
        q = lab.quantize(x.to(device), name)
        assert q.stats.rel_error == pytest.approx((q.values.cpu().double() - x).norm() / x.double().norm())
    else:
        check(x.to(device), scheme.format.name, scheme.block, scheme.scale)


@pytest.mark.parametrize("name", lab.SCHEMES)
def test_a_nan_is_counted_and_harms_nothing_else(name, device):
    x = torch.randn(5, 70, device=device)
    x[1, 3] = 0
    clean = lab.quantize(x, name)
    x[1, 3] = math.nan
    q = lab.quantize(x, name)
    assert q.stats.nonfinite_count == 1 and "NaN" in repr(q)
    assert torch.equal(q.values.isnan(), x.isnan()) and torch.equal(q.values.nan_to_num(0), clean.values)
    assert q.stats.rel_error == pytest.approx(clean.stats.rel_error)


def test_an_infinity_is_counted_and_leaves_the_scale_at_one(device):
    q = lab.quantize(torch.tensor([1.0, -math.inf], device=device), "fp8")
    assert (q.values.tolist(), q.scales.item()) == ([1, -448], 1)
    assert (q.stats.nonfinite_count, q.stats.amax, q.stats.rel_error) == (1, math.inf, 0)


def test_overflow_is_not_clipping(device):
    x = torch.tensor([1.0, 7e4, 1e-9, 1e-5], device=device)
    stats = lab.quantize(x, "fp16").stats
    assert (stats.overflow_fraction, stats.clipped_fraction, stats.rel_error) == (0.25, 0, math.inf)
    assert (stats.flushed_fraction, stats.subnormal_fraction) == (0.25, 0.25)
    assert lab.quantize(x, lab.Scheme("fp16", scale=1, saturate=True)).stats.clipped_fraction == 0.25


def test_current_scaling_never_reports_clipping():
    assert lab.quantize(heavy_tailed(4000, 3), lab.Scheme("e4m3", (1, -1))).stats.clipped_fraction == 0


def test_a_fixed_scale_is_a_decode_scale():
    q = lab.quantize(torch.tensor([8.0, 4000.0]), lab.Scheme("e4m3", scale=4))
    assert (q.scales.item(), q.elements.tolist(), q.values.tolist()) == (4, [2, 448], [8, 1792])


def test_a_plain_cast_of_float64_rounds_once():
    x = torch.tensor([1 + 2.0**-8 + 2.0**-40, math.nan], dtype=torch.float64)
    assert lab.quantize(x, "bf16").values[0] == 1 + 2.0**-7


def test_block_scaling_caps_its_scale_at_the_largest_value_of_bfloat16_input():
    q = lab.quantize(torch.full((1, 4), 1e-38, dtype=torch.bfloat16), lab.Scheme("e4m3", (1, 128)))
    assert q.scales.item() == np.float32(1) / np.float32(INFO["bf16"].max)


@pytest.mark.parametrize("block", [(1, 16), (16, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_hadamard_is_undone_by_restored(block, transposed):
    x = torch.randn(37, 53).T if transposed else torch.randn(2, 21, 37)
    q = lab.quantize(x, lab.Scheme("fp16", block, hadamard=True))
    assert (q.values - x).norm() > x.norm() / 2
    assert (q.restored - x).norm() < 2.0**-8 * x.norm()


def test_hadamard_runs_along_column_blocks():
    x = torch.randn(32, 48).bfloat16()
    down, across = (lab.Scheme("e2m1", block, "e4m3", hadamard=True) for block in ((16, 1), (1, 16)))
    assert_same_bits(lab.quantize(x, down).values, lab.quantize(x.T.contiguous(), across).values.T)


def test_stochastic_rounding_is_the_same_on_any_driver_and_layout(device, monkeypatch):
    x, schemes = (
        torch.randn(40, 70),
        [lab.Scheme("e2m1", block, "e4m3", "stochastic") for block in (None, (1, 16))],
    )
    got = [[lab.quantize(y.to(device), s, seed=9).values for y in (x, x.T.contiguous().T)] for s in schemes]
    monkeypatch.undo()
    for scheme, results in zip(schemes, got, strict=True):
        for values in results:
            assert_same_bits(values, lab.quantize(x, scheme, seed=9).values)


def test_stochastic_rounding_averages_to_the_input():
    x, scheme = torch.randn(8, 64), lab.Scheme("e2m1", (1, 32), "e8m0_up", "stochastic")
    draws = [lab.quantize(x, scheme, seed=seed) for seed in range(400)]
    mean = torch.stack([q.values for q in draws]).mean(0)
    assert (mean - x).norm() / x.norm() < 1.3 * draws[0].stats.rel_error / 400**0.5
    unseeded = lab.quantize(x, scheme)
    assert torch.equal(lab.quantize(x, scheme, seed=unseeded.seed).values, unseeded.values)


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (4, 0), (2, 0, 3)])
@pytest.mark.parametrize(
    "scheme", [*lab.SCHEMES, lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True)], ids=str
)
def test_empty_tensors_and_scalars(scheme, shape):
    q = lab.quantize(torch.ones(shape), scheme)
    assert q.values.shape == q.elements.shape == shape
    assert q.stats.rel_error < 1e-6 and "relative error" in repr(q)


def test_explain_walks_one_value():
    q = lab.quantize(torch.tensor([[1.0, 2.0], [2.6, 896.0], [1e-9, 7.0]]), "fp8_rowwise")
    step = q.explain((1, 0))
    assert (step.block, step.block_amax, step.encode_scale, step.scale) == ((1, 0), 896, 0.5, 2)
    assert (step.below, step.above, step.element, step.value) == (1.25, 1.375, 1.25, 2.5)
    assert [q.explain(i).outcome for i in (0, 2, -2)] == ["exact", "rounded", "flushed"]
    assert q.explain(torch.tensor([1, -2])) == step
    for index in (3, 0), (0.5, 1), (1,):
        with pytest.raises(IndexError, match="not one element"):
            q.explain(index)


@pytest.mark.parametrize(
    "scheme", [*lab.SCHEMES, lab.Scheme("e2m1", (4, 1), "e4m3", "stochastic", True)], ids=str
)
def test_explain_agrees_with_the_statistics(scheme):
    q = lab.quantize(heavy_tailed(35, 6).T, scheme)
    outcomes = [q.explain(i).outcome for i in range(210)]
    assert outcomes.count("clipped") / 210 == q.stats.clipped_fraction
    assert outcomes.count("flushed") / 210 == q.stats.flushed_fraction


def test_explain_notices_a_changed_input():
    x = torch.randn(4, 4)
    q = lab.quantize(x, "fp8_rowwise")
    x.data.neg_()
    with pytest.raises(RuntimeError, match="changed in place"):
        q.explain(0)


def test_zeros_survive_a_cpu_that_flushes_subnormals():
    torch.set_flush_denormal(True)
    try:
        assert not lab.quantize(torch.zeros(2, 64), "mxfp8").values.any()
    finally:
        torch.set_flush_denormal(False)


def test_a_scheme_prints_as_the_code_that_builds_it():
    custom = lab.Scheme(lab.Format(3, 4), (2, -1), "pow2", "up", hadamard=True, saturate=False)
    for scheme in (*lab.SCHEMES.values(), custom, lab.Scheme("fp16", scale=0.5, saturate=True)):
        assert eval(repr(scheme), vars(lab)) == scheme


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.quantize(torch.ones(1), "int9"), "int9.*fp8, fp8_rowwise"),
        (lambda: lab.quantize(torch.ones(1).bool(), "fp8"), "torch.bool"),
        (lambda: lab.quantize(torch.tensor([1e300], dtype=torch.float64), "fp8"), "outside float32"),
        (lambda: lab.quantize(torch.tensor([1e-300], dtype=torch.float64), "fp8"), "outside float32"),
        (lambda: lab.Scheme("e4m3", scale="e8m0"), "e8m0_up, e8m0_floor"),
        (lambda: lab.Scheme("e4m3", block=32), "rows, columns"),
        (lambda: lab.Scheme("e4m3", block=(0, 32)), "rows, columns"),
        (lambda: lab.Scheme("e4m3", scale=0.0), "fixed scale"),
        (lambda: lab.Scheme("e4m3", (1, 32), scale=2.0), "same for every block"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_extra_memory_is_under_three_times_the_input():
    script = """
import re, torch, precision_lab as lab
status = lambda key: 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
x = torch.ones(5000, 4001)
rotated = lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True)
cases = [(x, "nvfp4"), (x.T, "fp8_rowwise"), (x.half(), "mxfp8")]
cases += [(x.double(), "fp8"), (x.double(), "bf16"), (x.bfloat16(), rotated), (x.T, rotated)]
lab.quantize(x[:99], rotated)
for y, scheme in cases:
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    lab.quantize(y, scheme).stats
    print((status("VmHWM") - before) / x.nbytes)
"""
    ratios = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert [1 < float(ratio) < 3 for ratio in ratios.split()] == [True] * 7, ratios


def test_another_librarys_result_gets_the_same_statistics(device):
    x = heavy_tailed(90, 100).to(device)
    x[3, 3] = math.nan
    q = lab.quantize(x, "nvfp4")
    assert kernels.measure(x, q.elements, q.values, q.scheme.grid).tolist() == pytest.approx(
        q.totals.tolist(), rel=1e-4
    )
