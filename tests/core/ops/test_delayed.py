import io
import json

import pytest
import torch

import precision_lab as lab


def step(scaler, x):
    q = scaler.quantize(x)
    scaler.update()
    return q


@pytest.mark.parametrize(("record_amax", "clipped", "error"), [(False, 0.65, 0.68), (True, 0, 0.0265)])
def test_a_stale_amax_clips_loaded_weights(record_amax, clipped, error):
    scaler, loaded = lab.DelayedScaler(), torch.randn(256, 256) * 0.2
    step(scaler, (torch.randn(256, 256) * 0.02).index_fill(0, torch.tensor(0), 0.091).clamp(-0.091, 0.091))
    assert scaler.copy_in(loaded, record_amax).stats.clipped_fraction == pytest.approx(0.65, rel=0.02)
    scaler.update()
    stats = scaler.quantize(loaded).stats
    assert (stats.clipped_fraction, stats.rel_error) == pytest.approx((clipped, error), rel=0.02)


def test_a_step_with_no_amax_does_not_age_the_history():
    scaler = lab.DelayedScaler(history=2)
    step(scaler, torch.tensor([4.0]))
    for _ in range(3):
        step(scaler, torch.zeros(2))
    assert (scaler.encode_scale, scaler.amax_history.tolist()) == (112, [0, 4])


def test_a_step_keeps_its_largest_amax_and_skips_nan():
    scaler = lab.DelayedScaler(history=1, margin=1)
    for values in [1.0], [-8.0, torch.nan], [2.0]:
        scaler.quantize(torch.tensor(values))
    scaler.update()
    assert scaler.encode_scale == 28


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("store", [through_torch, lambda state: json.loads(json.dumps(state))])
def test_a_resumed_run_equals_an_uninterrupted_one(store):
    batches = [torch.randn(32) * 3 ** (t % 5) for t in range(12)]
    whole, resumed = (lab.DelayedScaler("e5m2", 4, margin=1) for _ in range(2))
    for x in batches[:5]:
        step(whole, x)
    whole.quantize(batches[4] * 7)  # in the middle of a step
    resumed.load_state_dict(store(whole.state_dict()))
    for x in batches[5:]:
        assert torch.equal(step(whole, x).values, step(resumed, x).values)


VERSION_1 = {
    "version": 1,
    "format": {"exponent_bits": 4, "mantissa_bits": 3, "bias": 7, "specials": "fn"},
    "history": 2,
    "algo": "max",
    "margin": 0,
    "encode_scale": 112.0,
    "amax_history": [0.0, 4.0],
}


def test_version_1_loads_whole():
    scaler = lab.DelayedScaler(history=2)
    scaler.load_state_dict(VERSION_1)
    assert scaler.state_dict() == VERSION_1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"margin": 1}, "margin=1"),
        ({"amax_history": [1.0]}, "2 numbers"),
        ({"encode_scale": 0}, "positive"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    scaler = lab.DelayedScaler(history=2)
    before = scaler.state_dict()
    with pytest.raises(ValueError, match=message):
        scaler.load_state_dict(VERSION_1 | change)
    assert scaler.state_dict() == before
