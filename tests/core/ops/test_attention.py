"""`lab.attention`, against torch and against a literal online softmax that uses torch's own FP8 dtype."""

import gc
import random
import weakref

import pytest
import torch
from oracles import cudnn_attention
from torch.nn.functional import scaled_dot_product_attention

import precision_lab as lab
from precision_lab.core.ops.attention import arguments


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def inputs(queries=40, keys=300, heads=(4, 2), width=32):
    q = normal(2, heads[0], queries, width, seed=1)
    return q, normal(2, heads[1], keys, width, seed=2), normal(2, heads[1], keys, width, seed=3) + 0.3


def off_by(got, expected):
    return float((got.double() - expected).norm() / expected.double().norm())


def e4m3(x, axes=None):
    scale = 448 / (x.abs().amax(axes, keepdim=True) if axes else x.abs().max())
    return (x * scale).to(torch.float8_e4m3fn).float() / scale


def online(q, k, v, seen, p_scale, tile=128):
    """From the last tile to the first, in float64 but for the cast of P."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
    scores = (q.double() @ k.mT / q.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf)
    largest, total, output = torch.full_like(scores[..., :1], -1e300), 0, 0
    for start in reversed(range(0, k.shape[-2], tile)):
        part = scores[..., start : start + tile]
        new = torch.maximum(largest, part.amax(-1, keepdim=True))
        p, rescale, largest = (part - new).exp(), (largest - new).exp(), new
        stored = (p * p_scale).float().to(torch.float8_e4m3fn).double() / p_scale
        output = output * rescale + stored @ v[..., start : start + tile, :]
        total = total * rescale + p.sum(-1, keepdim=True)
    return output / total


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(arguments, "CPU_BAND", 2000)
    monkeypatch.setattr(arguments, "FEWEST_ROWS", 6)


@pytest.mark.parametrize("seed", range(40))
def test_without_casts_it_is_torchs_attention(seed, small_bands):
    pick = random.Random(seed)
    queries, keys, group, heads = (
        pick.randint(1, 150),
        pick.randint(1, 290),
        pick.randint(1, 3),
        pick.randint(1, 2),
    )
    batch = pick.choice([(), (2,), (2, 3)])
    q = normal(*batch, heads * group, queries, 8, seed=seed)
    k, v = normal(*batch, heads, keys, 8, seed=seed + 1), normal(*batch, heads, keys, pick.choice([8, 5]))
    causal, window, scale = pick.random() < 0.5, pick.choice([None, 1, 30]), pick.choice([None, 0.7])
    shape = [*(pick.choice([n, 1]) for n in (*batch, heads * group, queries)), keys][pick.randint(0, 2) :]
    mask = pick.choice([None, normal(*shape) > 0, normal(*shape)])

    behind = torch.arange(queries)[:, None] - torch.arange(keys)
    seen = (behind.abs() < (window or 1e9)) & (behind >= 0 if causal else True)
    bias = torch.zeros(queries, keys).masked_fill(~seen, -torch.inf)
    if mask is not None:
        bias = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    wide = (x.double() for x in (q, k, v, bias))
    expected = scaled_dot_product_attention(*wide, scale=scale, enable_gqa=True)
    a = lab.attention(q, k, v, "fp32", causal, mask=mask, window=window, scale=scale)
    torch.testing.assert_close(a.values, expected.float(), atol=2e-5, rtol=0)
    torch.testing.assert_close(a.exact, expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("settings", "axes", "p_scale"),
    [
        ({}, None, 448),
        ({"scales": "head", "p_scale": 256}, (2, 3), 256),
        ({"scales": "token", "p_scale": 1}, (3,), 1),
    ],
)
def test_fp8_is_an_online_softmax(causal, settings, axes, p_scale, small_bands):
    q, k, v = inputs(queries=200)
    seen = torch.ones(200, 300, dtype=torch.bool)
    used = slice(200 if causal else None)  # keys that no query sees set no scale
    stored = (e4m3(x[:, :, used], axes) for x in (q, k, v))
    expected = online(*stored, (seen.tril() if causal else seen)[:, used], p_scale)
    a = lab.attention(q, k, v, "fp8", causal, **settings)
    assert off_by(a.values, expected) < a.stats.p_error / 30  # a few probabilities lie on a tie


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"inputs": "fp8_dpa"},
        {"inputs": "mxfp8", "hardware": "b200"},
        {"inputs": "fp8", "hardware": "h100", "promote_every": 256, "window": 90},
        {"inputs": "fp8_rowwise", "hardware": "ada"},
    ],
)
def test_the_bands_change_nothing(settings, request):
    q, k, v = inputs(queries=400, keys=400)
    whole = lab.attention(q, k, v, causal=True, **settings)
    request.getfixturevalue("small_bands")
    assert (
        off_by(lab.attention(q, k, v, causal=True, **settings).values, whole.values)
        < whole.stats.p_error / 30
    )


@pytest.mark.parametrize(
    ("inputs_", "hardware", "every"),
    [
        ("e4m3", "h100", None),
        ("e4m3", "h100", 64),
        ("fp8_rowwise", "ada", None),
        ("mxfp8", "b200", None),
        ("fp8_block", "h100", None),
        ("bf16", "a100", None),
        ("mxfp8", "h100", 32),
    ],
)
def test_with_equal_scores_the_sum_is_gemms(inputs_, hardware, every):
    v = normal(4096, 16) + 0.5
    a = lab.attention(torch.zeros(3, 32), torch.zeros(4096, 32), v, inputs_, False, hardware, every)
    g = lab.gemm(torch.ones(3, 4096), v, inputs=inputs_, hardware=hardware, promote_every=every)
    if every or inputs_ == "fp8_block":  # promoted sums differ only by the order of float32 additions
        assert off_by(a.values * 4096, g.values) < 1e-6
    else:
        backwards = v.unflatten(0, (-1, 128)).flip(0).flatten(0, 1)
        g = lab.gemm(torch.ones(3, 4096), backwards, inputs=inputs_, hardware=hardware)
        assert torch.equal(a.values * 4096, g.values)


def test_the_running_sum_is_rescaled_inside_the_accumulator():
    q, k, v = (lab.cast(x, "e4m3") for x in (normal(5, 32), 2 * normal(512, 32, seed=1), normal(512, 8) + 1))
    scores = lab.gemm(q, k.T, inputs="e4m3", hardware="h100").values * 0.125
    largest, total, output = torch.full((5, 1), -1e30), 0, torch.zeros(5, 8)
    for start in 384, 256, 128, 0:
        new = torch.maximum(largest, scores[:, start : start + 128].amax(-1, keepdim=True))
        p, rescale, largest = (scores[:, start : start + 128] - new).exp(), (largest - new).exp(), new
        output = lab.gemm(p, v[start : start + 128], output * rescale, inputs="e4m3", hardware="h100").values
        total = total * rescale + p.sum(-1, keepdim=True)
    a = lab.attention(q, k, v, "e4m3", hardware="h100", scale=0.125)
    assert off_by(a.values, output / total) < a.stats.accumulation_error / 20


def test_hopper_loses_a_long_sum_and_promotion_keeps_it():
    q, k, v = normal(4, 64), normal(1 << 16, 64, seed=1), normal(1 << 16, 16, seed=2) + 0.5
    fast, rare, often = (
        lab.attention(q, k, v, "fp8", False, "h100", every).stats for every in (None, 4096, 128)
    )
    assert fast.accumulation_error > 0.2 > 5 * rare.rel_error and often.rel_error < 0.004 < rare.rel_error
    assert fast.qk_error == often.qk_error and fast.p_error == often.p_error


@pytest.mark.parametrize(
    ("cast", "cause"),
    [("q", "qk_error"), ("k", "qk_error"), ("p", "p_error"), ("v", "v_error"), ("out", "output_error")],
)
def test_a_lone_cast_is_the_whole_error(cast, cause):
    q, k, v = inputs()
    stats = lab.attention(q, k, v, lab.Attention("fp32", **{cast: "fp8"}), causal=True).stats
    assert getattr(stats, cause) == pytest.approx(stats.rel_error, rel=1e-3) and stats.rel_error > 1e-3
    assert all(error < 1e-6 for name, error in stats.causes.items() if name != cause)


def test_removing_the_keys_mean_removes_its_error():
    q, k, v = inputs()
    k = k + 20 * normal(32, seed=9)
    plain, smooth = (
        lab.attention(q, k, v, lab.Attention("fp32", k="fp8"), smooth_k=on) for on in (False, True)
    )
    assert smooth.stats.rel_error < plain.stats.rel_error / 8


def test_scaling_p_saves_the_small_probabilities():
    k, v = torch.zeros(4096, 1), torch.ones(4096, 1)
    k[-1] = 8  # every other probability is 0.0003 of this one, below E4M3's range
    unscaled, scaled = (lab.attention(torch.ones(1, 1), k, v, "e4m3", p_scale=factor) for factor in (1, 256))
    assert unscaled.stats.p_error > 0.5 > 0.02 > scaled.stats.p_error
    assert [p.stats.flushed_fraction for p in unscaled.probabilities()] == [4095 / 4096]


@pytest.mark.parametrize("how", [lab.Attention("fp8", scales="head"), lab.Scheme("e4m3", (16, -1)), "mxfp8"])
def test_no_scale_reaches_from_one_head_into_another(how):
    q, k, v = inputs(queries=21, keys=37, heads=(2, 2), width=24)
    loud = [x * torch.tensor([1, 1e3])[:, None, None] for x in (q, k, v)]
    assert torch.equal(lab.attention(*loud, how).values[:, 0], lab.attention(q, k, v, how).values[:, 0])


@pytest.mark.parametrize("how", ["bf16", "fp8", "fp8_dpa", "fp8_flash", "nvfp4", "int8"])
@pytest.mark.parametrize("hardware", [None, "b200"])
def test_a_row_with_no_key_gives_zeros(how, hardware):
    if (how, hardware) == ("int8", "b200"):
        return
    q, k, v = inputs(keys=70)
    mask = normal(40, 70) > 0
    mask[7] = False
    a = lab.attention(q, k, v, how, hardware=hardware, mask=mask)
    assert not a.values[:, :, 7].any() and 0 < a.stats.rel_error < 0.3 and a.stats.accumulation_error < 0.01


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_tensors(queries, keys):
    q, k, v = inputs(queries, keys)
    a = lab.attention(q, k, v, "fp8", hardware="h100")
    assert torch.equal(a.values, torch.zeros_like(q)) and a.stats.rel_error == a.stats.p_error == 0


@pytest.mark.slow
def test_nothing_as_large_as_the_scores_is_made():
    class Largest(torch.overrides.TorchFunctionMode):
        values = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            Largest.values = max(Largest.values, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q, k, v = normal(3, 4096, 8)
    with Largest():
        assert lab.attention(q, k, v, "fp8_dpa", window=3000).stats.p_error
    assert Largest.values <= 4096 * 64


def test_statistics_describe_the_tensors_as_they_were():
    q, k, v = inputs()
    expected, a = lab.attention(q, k, v, "fp8").stats.causes, lab.attention(q.requires_grad_(), k, v, "fp8")
    k.zero_(), a.values.zero_()
    assert a.stats.causes == expected and not a.values.requires_grad and "from P" in str(a)


def test_a_function_a_rotation_and_a_seed():
    q, k, v = inputs()
    same = lab.attention(q, k, v, lambda matrix: matrix.bfloat16().float())
    assert torch.equal(same.values, lab.attention(q, k, v, "bf16").values)
    rotated = lab.Scheme("e4m3", hadamard=32)
    how = lab.Attention("fp8", q=rotated, k=rotated)
    assert (
        off_by(lab.attention(q, k, v, how, hardware="b200").values, lab.attention(q, k, v, how).values) < 1e-3
    )
    noisy = lab.Scheme("e4m3", rounding="stochastic")
    first, again, other = (lab.attention(q, k, v, noisy, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.values, again.values) and not torch.equal(first.values, other.values)
    assert first.stats.accumulation_error < first.stats.p_error / 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.ones(2, 2, 300, 16)}, "same number of channels"),
        ({"v": torch.ones(2, 2, 299, 32)}, "same number of tokens"),
        ({"q": torch.ones(2, 3, 40, 32)}, "must divide those of q"),
        ({"q": torch.ones(3, 4, 40, 32)}, "batch axes do not broadcast"),
        ({"q": torch.ones(32)}, "axis of tokens"),
        ({"mask": torch.ones(41, 300)}, "do not broadcast"),
        ({"mask": torch.ones(40, 300, dtype=torch.int64)}, "mask must be"),
        ({"window": 0}, "window must be"),
        ({"promote_every": 128}, "Name the GPU"),
        ({"hardware": "h100", "promote_every": 96}, "must divide tile=128"),
        ({"hardware": "a100"}, "a100 has no tensor core"),
        ({"hardware": "h100", "scales": "token"}, "change every 1 along K"),
        ({"inputs": "mxfp8", "scales": "head"}, "one scale that is taken"),
        ({"inputs": lab.Delayed()}, "steps of a run"),
        ({"p_scale": 0}, "p_scale must be"),
        ({"seed": 1}, "no effect"),
    ],
)
def test_refusals(changes, message):
    arguments = dict(zip("qkv", inputs(), strict=True)) | {"inputs": "fp8"} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        lab.attention(**arguments)


def test_every_driver_runs_the_online_softmax(device):
    q, k, v = (x[:1] for x in inputs(queries=6, keys=140, heads=(2, 1)))
    expected = online(*map(e4m3, (q, k, v)), torch.tensor(True), 256)
    a = lab.attention(*(x.to(device) for x in (q, k, v)), "fp8_flash", hardware="b200", out="fp32")
    assert off_by(a.values.cpu(), expected) < a.stats.p_error / 20


def test_a_result_frees_its_tensors_without_the_garbage_collector():
    gc.disable()
    try:
        result = lab.attention(*inputs(), "fp8", hardware="h100")
        stats, exact = result.stats, weakref.ref(result.exact)
        del result
        assert stats.qk_error > 0  # the statistics outlive it
        del stats
        assert exact() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("keys", [3, 300])
def test_an_overflow_of_q_and_k_is_theirs_alone_however_few_the_keys(keys):
    q, k, v = torch.randn(2, 4), torch.randn(keys, 4), torch.randn(keys, 4)
    stats = lab.attention(q * 1e8, k * 1e8, v, "fp16").stats
    assert [name for name, error in stats.causes.items() if error] == ["qk_error"]
    q[0, 0] = torch.nan
    result = lab.attention(q, k, v)
    assert result.exact[0].isnan().all() and result.stats.rel_error < 2**-6


@pytest.mark.parametrize("hardware", [None, "b200"])
def test_fp8_flash_has_one_scale_for_the_queries_of_a_kv_head(hardware):
    q, k, v = inputs(queries=37)
    q[:, 0] *= 3  # the first head then sets the scale of the second too
    grouped = e4m3(q.unflatten(1, (2, 2)), (2, 3, 4)).flatten(1, 2)
    expected = online(grouped, e4m3(k, (2, 3)), e4m3(v, (2, 3)), torch.ones(37, 300, dtype=torch.bool), 256)
    a = lab.attention(q, k, v, "fp8_flash", hardware=hardware, out="fp32")
    assert off_by(a.values, expected) < a.stats.p_error / 10


@pytest.mark.parametrize("seed", range(8))
def test_fp8_dpa_is_cudnns_order_of_work(seed, small_bands):
    pick = random.Random(seed)
    queries, keys, causal = pick.randint(1, 300), pick.randint(200, 800), seed % 2 == 1
    q, k, v = inputs(queries, keys)
    scale = 448 / max(x.abs().max() for x in (q, k, v))
    stored = [cudnn_attention.fp8(x, scale, torch.float8_e4m3fn) for x in (q, k, v)]
    seen = torch.ones(queries, keys, dtype=torch.bool)
    settings = seen.tril() if causal else seen, 32**-0.5
    amax = cudnn_attention.forward(*stored, *settings, 1)[1]
    expected = cudnn_attention.forward(*stored, *settings, 448 / amax)[0]
    a = lab.attention(q, k, v, "fp8_dpa", causal, hardware=pick.choice([None, "b200"]), out="fp32")
    assert off_by(a.values, expected) < a.stats.p_error / 30
    assert (a.stats.p_clipped_fraction > 1e-4) != causal


@pytest.mark.parametrize("settings", [{"normalize_p": True}, {"ds": "mxfp8"}])
def test_cudnns_kernel_refuses_what_it_has_not(settings):
    with pytest.raises(ValueError, match="kernel='cudnn'"):
        lab.Attention("fp8", kernel="cudnn", **settings)
