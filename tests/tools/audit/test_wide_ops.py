"""Plain forms of norms, recurrent layers and optimiser steps."""

import copy

import pytest
import torch
from stand_ins.aten_kernels import registered
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import precision_lab as lab
from precision_lab.tools.audit.replaying.wide_ops import call_wide

aten = torch.ops.aten
F64 = torch.float64


def leaves(*shapes):
    return [torch.randn(shape, dtype=F64, requires_grad=True) for shape in shapes]


@torch.no_grad()
def wide(op, *args, **kwargs):
    return call_wide(op.default, args, kwargs, F64)


@pytest.mark.parametrize("training", [False, True])
def test_cudnn_batch_norm(training):
    x, weight, bias, grad = leaves((4, 3, 5), 3, 3, (4, 3, 5))
    before = torch.randn(3, dtype=F64), torch.rand(3, dtype=F64)
    running = [each.clone() for each in before]
    mean, var = (x.mean((0, 2)), x.var((0, 2), correction=0)) if training else before
    expected = (x - mean[:, None]) * ((var + 1e-3).rsqrt() * weight)[:, None] + bias[:, None]
    out, *saved = wide(aten.cudnn_batch_norm, x, weight, bias, *running, training, 0.25, 1e-3)
    assert_close(out, expected)
    if training:
        grads = wide(aten.cudnn_batch_norm_backward, x, grad, weight, *running, *saved, 1e-3, torch.empty(0))
        assert_close(grads, torch.autograd.grad(expected, [x, weight, bias], grad))
    assert_close(running[1], before[1].lerp(x.var((0, 2)), 0.25 * training))


def test_reserved_space_of_any_size_passes_through_a_replay():
    def forward(a):
        statistics = a.running_mean, a.running_var, True, a.exponential_average_factor, a.epsilon
        results = torch.native_batch_norm(a.input, a.weight, a.bias, *statistics)
        return *results, torch.ones(a.input.nbytes, dtype=torch.uint8)

    def backward(a):
        assert a.reserveSpace.all()
        rest = a.weight, None, None, a.save_mean, a.save_var, True, a.epsilon, [True] * 3
        return aten.native_batch_norm_backward(a.grad_output, a.input, *rest)

    def fused(x, weight, bias):
        return torch.cudnn_batch_norm(x, weight, bias, torch.zeros(3), torch.ones(3), True, 0.1, 1e-5)[0]

    tensors = [torch.randn(8, 3, 5).half(), torch.randn(3), torch.randn(3)]
    with registered(
        {aten.cudnn_batch_norm.default: forward, aten.cudnn_batch_norm_backward.default: backward}
    ):
        checked = lab.assert_accurate(fused, *(x.requires_grad_() for x in tensors))
    assert len(checked) == 4 and 0 < checked[0].error < 2**-11


@pytest.mark.parametrize("shape", [[5], [3, 5], [2, 3, 5]])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(shape, weighted):
    x, weight, grad = leaves((2, 3, 5), shape, (2, 3, 5))
    wanted, weight = ([x, weight], weight) if weighted else ([x], None)
    expected = F.rms_norm(x, shape, weight, 2.0**-23)
    out, rstd = wide(aten._fused_rms_norm, x, shape, weight, None)
    grads = wide(aten._fused_rms_norm_backward, grad, x, shape, rstd, weight, [True, weighted])
    assert_close([out, *grads[: len(wanted)]], [expected, *torch.autograd.grad(expected, wanted, grad)])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        (0, nn.RNN, {"nonlinearity": "relu"}),
        (1, nn.RNN, {"bias": False}),
        (2, nn.LSTM, {"bidirectional": True, "batch_first": True}),
        (2, nn.LSTM, {"proj_size": 2, "bias": False}),
        (3, nn.GRU, {"bidirectional": True}),
    ],
)
def test_cudnn_recurrent_layers(mode, kind, options, packed):
    layers = kind(5, 4, 2, **options, dtype=F64)
    count, weights = len(layers.all_weights), list(layers.parameters())
    x, hx, cx = leaves((6, 5) if packed else (3, 3, 5), (count, 3, layers.proj_size or 4), (count, 3, 4))
    states, cx = ([hx, cx], cx) if kind is nn.LSTM else ([hx], None)
    sizes = [3, 2, 1] if packed else []
    given = nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)) if packed else x
    expected, last = layers(given, tuple(states) if kind is nn.LSTM else hx)
    expected = [expected.data if packed else expected, *(last if kind is nn.LSTM else [last])]
    front = x, weights, len(weights) // count, None, hx, cx
    back = mode, 4, layers.proj_size, 2, layers.batch_first, 0.0, True, layers.bidirectional, sizes, None
    results = wide(aten._cudnn_rnn, *front, *back)
    assert_close(results, expected)

    incoming = [torch.randn_like(each) for each in expected[:2]]
    *grads, of_weights = wide(
        aten._cudnn_rnn_backward, *front, None, *incoming, None, *back, None, [True] * 4
    )
    exact = torch.autograd.grad(expected[:2], [x, *states, *weights], incoming)
    assert_close([*grads[: 1 + len(states)], *of_weights], list(exact))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bidirectional": True, "batch_first": True}])
def test_an_lstm_on_the_cpu_is_followed(options):
    layers, x = nn.LSTM(5, 4, 2, **options), torch.randn(7, 3, 5, requires_grad=True)

    def step(layers, x):
        out, (_, cell) = layers(x)
        return out, *torch.autograd.grad(out.square().sum() + cell.sum(), [x, *layers.parameters()])

    report = lab.audit(step, layers, x)
    assert not report.unshadowed and not report.findings and 0 < max(report.errors.values()) < 1e-5
    checked = lab.assert_accurate(layers, x, reference=copy.deepcopy(layers))
    assert len(checked) == 4 + len(list(layers.parameters()))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("fused", [False, True])
def test_steps_under_a_gradient_scaler_are_followed(kind, fused):
    weight, x = nn.Parameter(torch.randn(64)), torch.randn(64)
    optimizer, scaler = kind([weight], 0.1, fused=fused), torch.amp.GradScaler("cpu")

    def steps():
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale((weight - x).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    report = lab.audit(steps)
    assert not report.findings and not report.unshadowed and 0 < max(report.errors.values()) < 1e-5


def test_a_fused_step_gets_its_counters_in_float32():
    """CUDA's kernel reads their memory as float32, whatever their dtype."""

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten._fused_adam_.default:
                seen.extend([args[0][0].dtype, args[5][0].dtype])
            return func(*args, **kwargs or {})

    seen, (weight, grad, mean, square) = [], torch.tensor([[1.0], [3], [0], [0]], dtype=F64)
    settings = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 0, "amsgrad": False, "maximize": False}
    tensors = [weight], [grad], [mean], [square], [], [torch.tensor(1.0, dtype=F64)]
    with Watch():
        call_wide(aten._fused_adam_.tensor_lr, tensors, settings | {"lr": torch.tensor(0.1, dtype=F64)}, F64)
    assert seen == [F64, torch.float32] and float(weight) == pytest.approx(0.9, rel=1e-12)
