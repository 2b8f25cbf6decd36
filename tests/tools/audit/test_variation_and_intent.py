"""A signal that is lost on an offset is a fault. A solver's residual and stochastic rounding are not."""

import pytest
import torch
from torch.nn import functional as F

import precision_lab as lab

BF16 = torch.bfloat16

OFFSETS = {
    "added": lambda x: 101_325 + 20 * x,
    "tiny signal": lambda x: 1e6 + x,
    "one for each column": lambda x: torch.linspace(1e3, 1e4, x.shape[1]) + x,
    "one for each row": lambda x: torch.linspace(1e3, 1e4, len(x))[:, None] + x,
    "with a few far values": lambda x: (1057 + x).where(x < 2.6, 225),
    "after a norm": lambda x: 2000 + x * (x * x).mean(0).add(100).rsqrt() * 10,
    "a decay near 1": lambda x: (-1e-3 * x.abs()).exp(),
}


@pytest.mark.parametrize("shape", [(16, 16), (200, 200)])
@pytest.mark.parametrize("offset", OFFSETS)
def test_a_signal_that_collapses_on_an_offset_is_a_fault(offset, shape):
    x = torch.randn(shape)
    report = lab.audit(lambda: OFFSETS[offset](x).to(BF16).float())
    assert [finding.op for finding in report.findings] == ["aten._to_copy"]
    assert report.errors["the result"] < 0.005 and report.errors["the variation in the result"] > 0.8
    assert "float32" in report.findings[0].fix and lab.audit(OFFSETS[offset], x).verdict == "clean"


def test_a_signal_that_is_lost_before_it_is_averaged_is_a_fault():
    readings = 101_325 + 20 * torch.randn(64, 4)
    report = lab.audit(lambda: readings.to(BF16).float().mean(1))
    assert report.verdict == "faulty" and report.errors["the variation in the result"] == pytest.approx(1)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: 10 + x,
        lambda x: F.layer_norm(x, (64,)).var(1),
        lambda x: x.softmax(1).sum(1),
        lambda x: (x + 30 * torch.eye(1, 64, dtype=x.dtype)).softmax(1),
        lambda x: x.exp() / (x.exp() + 1e-6),
        lambda x: x.sin() ** 2 + x.cos() ** 2,
    ],
)
def test_a_result_that_keeps_its_variation_or_has_none_is_clean(call, dtype):
    assert lab.audit(call, torch.randn(32, 64).to(dtype)).verdict == "clean"


def conjugate_gradients(a, b, steps):
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(steps):
        image, before = a @ direction, residual @ residual
        length = before / (direction @ image)
        x = x + length * direction
        residual = residual - length * image
        direction = residual + (residual @ residual / before) * direction
    return x, residual


def square_root(a, steps):
    root = a
    for _ in range(steps):
        root = (root + a / root) / 2
    return root


@pytest.mark.parametrize("steps", [14, 20, 30])
@pytest.mark.parametrize(
    "measure",
    [
        lambda a, b, x, updated: (a @ x - b).norm() / b.norm(),
        lambda a, b, x, updated: b - a @ x,
        lambda a, b, x, updated: F.mse_loss(a @ x, b),
        lambda a, b, x, updated: updated @ updated,
    ],
)
def test_a_converged_solvers_residual_is_no_fault(measure, steps):
    a, b = torch.randn(96, 96), torch.randn(96)
    a = a @ a.T / 96 + torch.eye(96)

    def solve():
        x, updated = conjugate_gradients(a, b, steps)
        return x, measure(a, b, x, updated)

    report = lab.audit(solve)
    assert report.verdict == "clean" and report.errors["the result[0]"] < 1e-5


def test_a_solver_that_converges_only_in_float64_is_not_clean():
    a, b = torch.randn(24, 24), torch.randn(24).to(BF16)
    a = (a @ a.T / 24 + 1e-3 * torch.eye(24)).to(BF16)
    report = lab.audit(lambda: (a @ conjugate_gradients(a, b, 60)[0] - b).norm() / b.norm())
    assert report.result > 0.5 and report.verdict != "clean"


def test_the_last_step_of_a_fixed_point_iteration_is_no_fault():
    def iterate(x):
        new = x
        for _ in range(20):
            old, new = new, (0.5 * new + x).tanh()
        return (new - old).norm() / new.norm()

    assert lab.audit(iterate, torch.randn(256)).verdict == "clean"


def streamed_variance(x):
    mean = mean_square = torch.zeros(x.shape[1])
    for row in 1000 + x:
        mean, mean_square = 0.7 * mean + 0.3 * row, 0.7 * mean_square + 0.3 * row * row
    return mean_square - mean * mean


def distance_to_rest(x):
    start, velocity = 1e5 + x, 0.01 * x
    position = start
    for _ in range(20):
        position, velocity = position + velocity, 0.8 * velocity
    return position - start


def derivative_of_a_root(x):
    return (square_root(x.abs() + 1 + 1e-6, 8) - square_root(x.abs() + 1, 8)) * 1e6


@pytest.mark.parametrize("call", [streamed_variance, distance_to_rest, derivative_of_a_root])
def test_a_cancellation_after_a_loop_is_still_a_fault(call):
    assert lab.audit(call, torch.randn(80, 16)).verdict == "faulty"


def spacing(x):
    return torch.exp2(x.abs().log2().floor() - 7)


def with_random_bits(x, bits=16):
    noisy = x.view(torch.int32) + torch.randint(1 << bits, x.shape, dtype=torch.int32)
    return (noisy & -(1 << 16)).view(torch.float32)


def with_dither(x, width=1.0):
    return x + width * (torch.rand_like(x) - 0.5) * spacing(x)


def by_choosing_a_neighbour(x):
    near = x.to(BF16)
    far = near.nextafter(torch.where(x > near, torch.inf, -torch.inf).to(BF16))
    return torch.where(torch.rand_like(x) < (x - near) / (far.float() - near), far, near)


def with_our_cast(x):
    return lab.cast(x, "bf16", rounding="stochastic", seed=int(torch.randint(1 << 30, ())))


def with_our_quantiser(x):
    scheme = lab.Scheme("bf16", scale=1, rounding="stochastic")
    return lab.quantize(x, scheme, seed=int(torch.randint(1 << 30, ()))).values


def audit_of_training(rounding, steps):
    start, gradient = torch.randn(256).to(BF16), torch.randn(256)

    def train():
        weight = start
        for _ in range(steps):
            weight = rounding(weight.float() - 1e-3 * gradient).to(BF16)
        return weight

    return lab.audit(train), start.float() - steps * 1e-3 * gradient


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize(
    "rounding", [with_random_bits, with_dither, by_choosing_a_neighbour, with_our_cast, with_our_quantiser]
)
def test_stochastic_rounding_is_no_fault(rounding, steps):
    report, exact = audit_of_training(rounding, steps)
    assert report.verdict != "faulty"
    assert report.errors["the result"] >= 0.99 * (report.result - exact).norm() / exact.norm()


@pytest.mark.parametrize(
    "rounding",
    [
        lambda x: x,
        lambda x: lab.quantize(x, "bf16").values,
        lambda x: with_random_bits(x, bits=8),
        lambda x: with_dither(x, width=0.1),
        lambda x: x + 1e-3 * torch.rand_like(x),
    ],
)
def test_rounding_that_is_not_random_enough_is_a_fault(rounding):
    assert audit_of_training(rounding, 100)[0].verdict == "faulty"
