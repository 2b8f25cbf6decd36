"""Advice works when it is followed, and a finding names the layers or parameters that are harmed."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import precision_lab as lab

BF16, FP16 = torch.bfloat16, torch.float16


def sigmoid(x):
    return x.exp() / (1 + x.exp())


def reverse_kl(logits):
    student, teacher = logits.softmax(-1).chunk(2)
    return (student * (student / teacher).log()).sum(-1)


def one_pass_norm(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean).rsqrt()


def two_pass_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred * centred).mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize(
    ("call", "mean", "spread", "dtype"),
    [
        (sigmoid, 0, 8, FP16),
        (lambda x: x.sigmoid() * 1e4, -18, 0.3, FP16),
        (reverse_kl, 0, 6, FP16),
        (one_pass_norm, 20, 1, BF16),
    ],
)
def test_float32_is_advised_where_no_formula_helps(call, mean, spread, dtype):
    x = (mean + spread * torch.randn(16, 256)).to(dtype)
    fixes = [finding.fix for finding in lab.audit(call, x).findings]
    assert fixes and all(re.fullmatch(r"Compute th\w+ steps? in float32(?!.* or ).*", fix) for fix in fixes)
    assert lab.audit(lambda: call(x.float()).to(dtype)).verdict == "clean"


@pytest.mark.parametrize(
    ("mean", "dtype", "works"),
    [(20, BF16, False), (20, FP16, True), (200, FP16, False), (500, torch.float32, True)],
)
def test_two_passes_are_advised_only_where_they_work(mean, dtype, works):
    x = (mean + torch.randn(16, 256)).to(dtype)
    assert ("two passes" in lab.audit(one_pass_norm, x).findings[0].fix) == works
    assert (lab.audit(two_pass_norm, x).errors["the result"] < 0.02) == works


def test_a_cure_is_not_advised_if_the_code_needs_the_value_that_it_skips():
    def log_of_the_mean(x):
        terms = x.exp()
        return terms.sum(1).log(), terms.mean(1).log()

    x = (6 * torch.randn(16, 64)).half()
    assert "logsumexp" in lab.audit(lambda: x.exp().sum(1).log()).findings[0].fix
    assert lab.audit(lambda: (x.logsumexp(1), x.exp().mean(1).log())).verdict == "faulty"
    assert "logsumexp" not in lab.audit(log_of_the_mean, x).findings[0].fix


def test_a_polynomials_coefficients_are_kept_out_of_the_cast():
    coefficients, x = torch.tensor([1e-9, -3e-7, 2e-4, 0.1, 1]), torch.linspace(0, 900, 128)

    def polynomial(dtype):
        y = torch.zeros_like(x)
        for coefficient in coefficients.to(dtype):
            y = y * x + coefficient
        return y

    (finding,) = lab.audit(polynomial, FP16).findings
    assert (
        finding.fix == "Leave these values out of the cast: keep them in float32 until after they are used."
    )
    assert lab.audit(polynomial, torch.float32).verdict == "clean"


@pytest.mark.parametrize("weight", [1e-3, 1e-5])
def test_the_advised_loss_scale_works(weight):
    first, second = (torch.randn(2, 64, 64) / 8).requires_grad_().unbind()
    x, target = torch.randn(2, 256, 64)

    def gradient(scale):
        prediction = (x.half() @ first.half()).tanh() @ second.half()
        loss = weight * F.mse_loss(prediction.float(), target)
        return torch.autograd.grad(loss * scale, first)[0] / scale

    advice = re.match(r"Multiply the loss by ([\d,]+),", lab.audit(gradient, 1.0).findings[0].fix)
    assert lab.audit(gradient, float(advice[1].replace(",", ""))).verdict == "clean"


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32), norm

    def forward(self, x):
        return self.norm(self.linear(x))


@pytest.mark.parametrize("harmed", [[0], [3], [1, 4]])
@pytest.mark.parametrize(("dtype", "bias"), [(torch.float32, 1000), (FP16, 300)])
def test_a_finding_names_the_layers_that_do_the_harm(harmed, dtype, bias):
    model = nn.Sequential(*(Block(one_pass_norm) for _ in range(6))).to(dtype)
    for layer in harmed:
        model[layer].linear.bias.data += bias
    finding = lab.audit(model, torch.randn(8, 32).to(dtype)).findings[0]
    assert finding.module == ", ".join(map(str, harmed))


@pytest.mark.parametrize("foreach", [False, True])
def test_the_one_parameter_that_cannot_move_is_named(foreach):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).to(BF16)
    for parameter in model.parameters():
        parameter.data *= 0.05
    model[3].bias.data += 1
    optimizer, x = torch.optim.Adam(model.parameters(), 1e-3, foreach=foreach), torch.randn(8, 32).to(BF16)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)

    def step():
        model(x)
        optimizer.step()

    (finding,) = lab.audit(step).findings
    assert (finding.kind, finding.module) == ("absorbed_update", "3")
    assert "100% of them change nothing. The error of the change in 3.bias is 100%" in finding.explanation


def test_the_one_gradient_that_is_harmed_is_named():
    class Gate(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.weight, self.size = nn.Parameter(torch.ones(32, dtype=FP16)), size

        def forward(self, x):
            return (self.weight * (x * self.size)).float().sum()

    gates = nn.ModuleList(map(Gate, [1, 1, 2000, 1]))
    x = 1 + torch.rand(64, 32).half()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gates = gates

        def forward(self):
            sum(gate(x) for gate in self.gates).backward()

    (finding,) = lab.audit(Model()).findings
    assert finding.module == "gates.2" and "the gradient of gates.2.weight" in finding.explanation
