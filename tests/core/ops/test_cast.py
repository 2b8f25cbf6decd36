import itertools
import random

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from oracles.plain_ops import INFO, MODES, assert_same_bits, describe, round_to

import precision_lab as lab

ML_DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def probes(info, dtype, limit=2**18):
    """Every code point (a sample above `limit`), every midpoint, the neighbours of both, and the specials."""
    count = 2 ** (info.k - 1)
    codes = np.arange(count) if count <= limit else np.random.default_rng(0).integers(0, count - 1, 2000)
    with np.errstate(all="ignore"):
        low, high = (gfloat.decode_ndarray(info, np.minimum(codes + step, count - 1)) for step in (0, 1))
        half_step = 2.0 ** (np.floor(np.log2(info.max)) - info.precision)
        edges = [
            info.max,
            info.max + half_step,
            info.max * 2,
            info.smallest / 2,
            1e-45,
            3.4e38,
            np.inf,
            np.nan,
        ]
        points = np.concatenate([low, (low + high) / 2, edges]).astype(dtype)
        points = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))])
    return np.concatenate([points, -points])


def check_against_gfloat(format, info, x, device):
    can_overflow = info.num_nans > 0 or info.domain == gfloat.Domain.Extended
    for rounding, saturate in itertools.product(MODES, (True, False) if can_overflow else (True,)):
        got = lab.cast(torch.from_numpy(x).to(device), format, rounding, saturate)
        assert_same_bits(got, round_to(info, x, rounding, saturate))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name == "tf32" else name for name in INFO]
)
def test_equals_gfloat(name, dtype, device, request):
    interpreted = "triton" in request.node.name
    check_against_gfloat(name, INFO[name], probes(INFO[name], dtype, 256 if interpreted else 2**18), device)


@pytest.mark.parametrize("seed", range(12))
def test_custom_formats_equal_gfloat(seed, device):
    pick = random.Random(seed)
    exponent_bits, mantissa_bits = pick.randint(2, 8), [0, 1, 5, 12, 22, 23][seed % 6]
    specials = "ieee" if exponent_bits == 8 else pick.choice(["ieee", "fn", "fnuz", "none"])
    bias = 127 if exponent_bits == 8 else pick.randint(-3, 2**exponent_bits)
    format, info = (make(exponent_bits, mantissa_bits, bias, specials) for make in (lab.Format, describe))
    assert (format.max, format.min_subnormal) == (info.max, info.smallest)
    for dtype in np.float32, np.float64:
        check_against_gfloat(format, info, probes(info, dtype, 256)[::3].copy(), device)


@pytest.mark.parametrize("mantissa_bits", range(1, 24))
def test_saturating_changes_nothing_within_the_range(mantissa_bits):
    """The two round in different ways. The larger ranges lie either side of the limit of splitting."""
    ulps = torch.arange(-4096, 4096, dtype=torch.int32)
    ties = (2 * ulps + 1) << max(22 - mantissa_bits, 0)
    for top in 8, min(103 + mantissa_bits, 127), min(104 + mantissa_bits, 127):
        format = lab.Format(4, mantissa_bits, 14 - top)
        powers = torch.tensor([format.min_normal, 2.0 ** (top - 1), 2.0**top]).view(torch.int32)
        x = (powers[:, None] + torch.cat([ulps, ties - 1, ties, ties + 1])).view(torch.float32)
        x = x[x.abs() <= format.max]
        assert_same_bits(lab.cast(x, format, saturate=True), lab.cast(x, format, saturate=False))


@pytest.mark.parametrize("name", ML_DTYPES)
def test_equals_ml_dtypes(name, device):
    x, saturate = probes(INFO[name], np.float32), INFO[name].k < 8
    if saturate:  # these have no NaN, where the library keeps it
        x = x[~np.isnan(x)]
    with np.errstate(all="ignore"):
        expected = x.astype(ML_DTYPES[name]).astype(np.float32)
    assert_same_bits(lab.cast(torch.from_numpy(x).to(device), name, saturate=saturate), expected)


@pytest.mark.parametrize("name", INFO)
def test_default_overflow_depends_on_width(name):
    got = lab.cast(torch.tensor([1e300, -np.inf], dtype=torch.float64), name)
    limit = INFO[name].max if INFO[name].k <= 8 else np.inf
    assert got.tolist() == [limit, -limit]


@pytest.mark.parametrize("value", [1.03, -1.1, 2.0**-12, 300.0])
def test_stochastic_rounding_is_unbiased(value, device):
    x = torch.full((100_000,), value, device=device)
    got = lab.cast(x, "e4m3", "stochastic", seed=1).double()
    low, high = (round_to(INFO["e4m3"], [value], way)[0] for way in ("down", "up"))
    assert set(got.unique().tolist()) == {low, high}
    assert abs(got.mean() - value) < 4 * ((value - low) * (high - value) / len(x)) ** 0.5


def test_stochastic_draws_are_independent():
    x = torch.full((2**18,), 1.0625)
    first, second = (lab.cast(x, "e4m3", "stochastic", seed=seed) for seed in (0, 1))
    shifted = [first.roll(lag) for lag in (1, 2, 16, 256, 2048, 65536)]
    correlations = torch.corrcoef(torch.stack([first, second, second.roll(1), *shifted]))[0, 1:]
    assert correlations.abs().max() < 4 / len(x) ** 0.5


def test_stochastic_rounding_leaves_the_grid_alone(device):
    x = lab.cast(torch.randn(5000, device=device), "e5m2")
    assert_same_bits(lab.cast(x, "e5m2", "stochastic", seed=3), x)


def test_a_seed_gives_the_same_bits_on_any_driver_and_layout(device, monkeypatch):
    x = torch.randn(70, 90)
    got = [lab.cast(y.to(device), "e2m1", "stochastic", seed=5) for y in (x, x.T.contiguous().T, x.double())]
    monkeypatch.undo()
    for result in got:
        assert_same_bits(result, lab.cast(x, "e2m1", "stochastic", seed=5))


def test_without_a_seed_each_call_differs_and_torch_is_undisturbed():
    x = torch.randn(1000)
    state = torch.get_rng_state()
    assert not torch.equal(lab.cast(x, "e2m1", "stochastic"), lab.cast(x, "e2m1", "stochastic"))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float64])
def test_any_dtype_and_strides(dtype, device):
    base = torch.randn(6, 10, 14, device=device).to(dtype)
    before = base.double()
    for x in (
        base,
        base[0].T,
        base.permute(2, 0, 1),
        base[::2, 1:, ::3],
        base[0, 0].expand(3, -1),
        base[0, 0, 0],
    ):
        got = lab.cast(x, torch.float8_e4m3fn)
        assert got.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
        assert_same_bits(got, round_to(INFO["e4m3"], x.double().cpu().reshape(-1)).reshape(x.shape))
    assert torch.equal(base.double(), before)


def test_a_lazily_negated_view_is_read_as_torch_reads_it():
    assert lab.cast(torch.tensor([1 + 2j]).conj().imag, "bf16").tolist() == [-2.0]


def test_a_view_of_freed_memory_is_refused():
    view = torch.ones(4096)[1024:]
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        lab.cast(view, "e4m3")


def test_large_results_behave_like_any_tensor():
    x = torch.randn(1200, 1000, requires_grad=True)
    got = lab.cast(x.T, "bf16")
    assert torch.equal(got, x.T.bfloat16().float())
    got.mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0, 2)])
def test_empty(shape):
    assert lab.cast(torch.empty(shape), "e4m3").shape == shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.cast(torch.ones(1), "fp9"), "fp9.*e4m3, e5m2"),
        (lambda: lab.cast(torch.ones(1), torch.int8), "torch.int8.*bf16"),
        (lambda: lab.cast(torch.ones(1), "bf16", "even"), "even.*nearest_even"),
        (lambda: lab.cast(torch.ones(1), "e2m1", saturate=False), "neither infinity nor NaN"),
        (lambda: lab.cast(torch.ones(1), "bf16", seed=1), "no effect"),
        (lambda: lab.cast(torch.arange(3), "bf16"), "int64"),
        (lambda: lab.cast(torch.ones(1, dtype=torch.complex64), "bf16"), "complex64"),
        (lambda: lab.cast([1.0], "bf16"), "not list"),
        (lambda: lab.cast(torch.ones(1, device="meta"), "bf16"), "on meta"),
        (lambda: lab.cast(torch.eye(2).to_sparse(), "bf16"), "sparse"),
        (lambda: lab.Format(9, 3), "exponent_bits.*1 to 8"),
        (lambda: lab.Format(8, 3, specials="fn"), "outside float32"),
        (lambda: lab.Format(1, 0), "no number but zero"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
