"""Ops and models under CUDA's rules. See `stand_ins/pretend_gpu.py` for what that can show."""

from unittest import mock

import pytest
import torch
from stand_ins import operand_kernels
from stand_ins.pretend_gpu import pretend_gpu

import precision_lab as lab


@pytest.mark.parametrize("recipe", lab.RECIPES)
def test_the_host_does_not_wait_for_each_layer(recipe):
    def waits(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(layers))).cuda()
        x = torch.ones(32, 32, device="cuda", requires_grad=True)
        with lab.emulate(model, recipe):
            gpu.waits = 0
            model(x).sum().backward()
        return gpu.waits

    with pretend_gpu() as gpu:
        assert waits(1) == waits(4)


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(lambda x: lab.cast(x, "e4m3", "stochastic", seed=1), id="cast"),
        pytest.param(lambda x: lab.quantize(x, "mxfp8").values, id="quantize"),
        pytest.param(lambda x: lab.gemm(x, x, inputs="fp8", backend="emulated").values, id="gemm"),
    ],
)
def test_an_op_leaves_the_cpus_result_on_the_gpu(op):
    x = torch.randn(32, 32)
    expected = op(x)
    with pretend_gpu():
        got = op(x.cuda())
        assert got.is_cuda and torch.equal(got.cpu(), expected)
        with pytest.raises(RuntimeError, match="device"):
            got + expected
        with pytest.raises(TypeError, match="device"):
            got.numpy()


@pytest.mark.parametrize(
    "scheme", ["fp8", "fp8_rowwise", "nvfp4", lab.Scheme("e4m3", (32, 1), rounding="stochastic")], ids=str
)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[0].T.bfloat16()])
def test_a_large_tensor_is_quantised_as_an_operand_is(scheme, view, monkeypatch):
    monkeypatch.setattr("precision_lab.core.kernels.calls.LARGE", 100)
    x, seed = view(torch.randn(2, 40, 72)), None if isinstance(scheme, str) else 3
    expected = lab.quantize(x, scheme, seed)
    with pretend_gpu(), mock.patch.object(operand_kernels, "cast", wraps=operand_kernels.cast) as cast:
        got = lab.quantize(x.cuda(), scheme, seed)
        for name in "values", "elements", "scales":
            assert torch.equal(getattr(got, name).cpu(), getattr(expected, name))
        assert cast.called and got.stats.rel_error == pytest.approx(expected.stats.rel_error)
