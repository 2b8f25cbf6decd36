"""Tensors and models on Apple's MPS give the CPU's results, on MPS. The device is `pretend_gpu`'s."""

import copy

import pandas as pd
import pytest
import torch
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn

import precision_lab as lab
from precision_lab.tools.train.model import TinyTransformer, tokens
from precision_lab.views.tensor.numbers import MAPS
from precision_lab.views.tensor.ranking import scheme_row


@pytest.fixture(autouse=True)
def _mps():
    with pretend_gpu("mps"):
        yield


def assert_same_on_mps(got, expected):
    assert got.is_mps and expected.is_cpu and got.dtype == expected.dtype
    assert torch.equal(got.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cast_and_its_gradient(dtype):
    x = torch.randn(20, 33).to(dtype)
    there = x.to("mps").requires_grad_()
    got = lab.cast(there.T, "e4m3", "stochastic", seed=1)
    assert_same_on_mps(got, lab.cast(x.T, "e4m3", "stochastic", seed=1))
    got.sum().backward()
    assert_same_on_mps(there.grad, torch.ones_like(x))


@pytest.mark.parametrize(
    "scheme", [*lab.SCHEMES, "fp16", lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True)], ids=str
)
def test_quantize_and_its_studies(scheme):
    whole = torch.randn(48, 80)
    for view in (lambda x: x), (lambda x: x.T), (lambda x: x[3:, ::2]), (lambda x: x[0, 0]):
        got, expected = (lab.quantize(view(x), scheme) for x in (whole.to("mps"), whole))
        for name in "values", "elements", "scales", "restored":
            assert_same_on_mps(getattr(got, name), getattr(expected, name))
        assert got.stats == expected.stats and repr(got.explain(0)) == repr(expected.explain(0))
        assert scheme_row(got) == scheme_row(expected)
        assert lab.studies.magnitude_histogram(got).equals(lab.studies.magnitude_histogram(expected))
        for show in MAPS:
            torch.testing.assert_close(
                *(lab.studies.block_map(q, show)[0] for q in (got, expected)), equal_nan=True
            )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulate": "bf16"},
        {"inputs": "fp8", "hardware": "h100"},
        {"inputs": "nvfp4", "hardware": "b200"},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1, 1e-25])
def test_gemm(settings, size):
    operands = size * torch.randn(2, 20, 64), torch.randn(64, 5), size * torch.randn(5)
    got, expected = lab.gemm(*(x.to("mps") for x in operands), **settings), lab.gemm(*operands, **settings)
    assert_same_on_mps(got.values, expected.values)
    assert got.stats == expected.stats and torch.equal(got.exact, expected.exact) and got.milliseconds() > 0


def test_delayed_scaling():
    x, scalers = torch.randn(8, 8), (lab.DelayedScaler(), lab.DelayedScaler())
    for step in 1, 5, 2:
        assert_same_on_mps(
            scalers[0].quantize(step * x.to("mps")).values, scalers[1].quantize(step * x).values
        )
        for scaler in scalers:
            scaler.update()
    assert scalers[0].state_dict() == scalers[1].state_dict()


@pytest.mark.parametrize(("format", "dtype"), [("bf16", torch.bfloat16), ("e5m2", torch.float32)])
@pytest.mark.parametrize("size", [1, 1e-25])
def test_cast_inputs_holds_fp8_in_float32(format, dtype, size):
    x = size * torch.randn(50)
    for absent in torch.float64, torch.float8_e5m2:  # what `cast_inputs` must do without
        with pytest.raises(TypeError, match="MPS has no"):
            x.to("mps").to(absent)
    got, expected = lab.cast_inputs([x.to("mps")], format), lab.cast_inputs([x], format)
    assert_same_on_mps(got.tree[0], expected.tree[0].to(dtype))
    assert got.leaves[0].rel_error == expected.leaves[0].rel_error > 0


@pytest.mark.slow
def test_the_explorer(short_contexts):
    x = torch.randn(64, 96)
    got, expected = (lab.explore(y, inputs={"x": y}) for y in (x.to("mps"), x))
    for there, here in zip(got.tabs.children, expected.tabs.children, strict=True):
        there.start()
        here.start()
        assert not there.error and there.sentence == here.sentence != ""


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "mxfp8", "nvfp4"])
def test_emulate(recipe):
    def two_steps(device):
        model = TinyTransformer().to(device)
        with lab.emulate(model, recipe) as run:
            for step in range(2):
                (loss := model(tokens(2, 0, step).to(device))).backward()
        return [loss, *(p.grad for p in model.parameters())], run.table()

    (got, table), (expected, expected_table) = two_steps("mps"), two_steps("cpu")
    for pair in zip(got, expected, strict=True):
        assert_same_on_mps(*pair)
    pd.testing.assert_frame_equal(table, expected_table)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compare(dtype):
    here = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 64)).to(dtype)
    there, ids = copy.deepcopy(here).to("mps"), tokens(2, 0, 0)

    def loss(logits, batch):
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten())

    got = lab.compare(there, [ids.to("mps")], ["nvfp4"], loss)
    expected = lab.compare(here, [ids], ["nvfp4"], loss)
    pd.testing.assert_frame_equal(got.summary, expected.summary)
    pd.testing.assert_frame_equal(got.causes, expected.causes)
    assert all(p.is_mps and p.dtype == dtype for p in there.parameters())
