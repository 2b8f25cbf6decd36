"""Faults of the kind "cancellation", each with its fix. The code and the labels are model-written."""

import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault


@fault("cancellation", "sub", "add")
def pairwise_distances_by_expansion(fixed):
    x = 300 + 0.05 * torch.randn(24, 16)

    def run():
        if fixed:
            return (x[:, None] - x).square().sum(-1)
        norms = x.square().sum(1)
        return (norms[:, None] + norms - 2 * x @ x.T).clamp(min=0)

    return run


@fault("cancellation", "rsub")
def opacity_of_thin_samples(fixed):
    density, step = torch.rand(8, 32) * 1e-4, 1e-3
    return lambda: -torch.expm1(-density * step) if fixed else 1 - torch.exp(-density * step)


@fault("cancellation", "rsub")
def cosine_distance_of_near_duplicates(fixed):
    a = torch.randn(16, 64).bfloat16()
    b = a + 0.05 * torch.randn_like(a)

    def run():
        p, q = (a.float(), b.float()) if fixed else (a, b)
        return 1 - F.cosine_similarity(p, q)

    return run


@fault("cancellation", "sub")
def kl_estimator_near_the_reference(fixed):
    log_ratio = (0.03 * torch.randn(8, 32)).bfloat16()

    def run():
        r = log_ratio.float() if fixed else log_ratio
        return r.exp() - r - 1

    return run


@fault("cancellation", "sub")
def window_energy_from_prefix_sums(fixed):
    power = torch.cat([1e3 * torch.rand(512), 1e-2 * torch.rand(512)])

    def run():
        if fixed:
            return power[513:].unfold(0, 4, 1).sum(1)
        total = power.cumsum(0)
        return total[516:] - total[512:-4]

    return run


@fault("cancellation", "rsub")
def tanh_backward_from_its_output(fixed):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.tanh()
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, y = ctx.saved_tensors
            return grad / x.cosh().square() if fixed else grad * (1 - y * y)

    x = (2.5 + torch.rand(128)).bfloat16().requires_grad_()
    return lambda: torch.autograd.grad(Tanh.apply(x).sum(), x)


@fault("cancellation", "sub")
def entropy_of_confident_predictions(fixed):
    logits = (torch.randn(16, 32) + 10).bfloat16()
    logits[:, 0] = 18

    def run():
        z = logits.float() if fixed else logits
        return z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)

    return run


@fault("cancellation", "add", "sub")
def near_root_of_a_quadratic(fixed):
    b, c = 3000 + 2000 * torch.rand(32), 0.5 + torch.rand(32)

    def run():
        root = (b * b - 4 * c).sqrt()
        return -2 * c / (b + root) if fixed else (-b + root) / 2

    return run


@fault("cancellation", "sub", "sum")
def polygon_area_in_map_coordinates(fixed):
    angle = torch.arange(6) * math.pi / 3
    points = 30000 + 1000 * torch.rand(8, 1, 2) + 4 * torch.stack([angle.cos(), angle.sin()], 1)

    def run():
        x, y = (points - points[:, :1] if fixed else points).unbind(-1)
        return (x * y.roll(-1, 1) - y * x.roll(-1, 1)).sum(1) / 2

    return run


@fault("cancellation", "sub")
def bin_likelihood_in_the_upper_tail(fixed):
    y = 5.2 + torch.rand(64)

    def cdf(z):
        return 0.5 * torch.erfc(-z / math.sqrt(2))

    def run():
        return cdf(0.25 - y) - cdf(-0.25 - y) if fixed else cdf(y + 0.25) - cdf(y - 0.25)

    return run


@fault("cancellation", "sub")
def negatives_as_total_minus_self(fixed):
    z = F.normalize(torch.randn(16, 256), dim=1)

    def run():
        e = (z @ z.T / 0.055).exp()
        return e.fill_diagonal_(0).sum(1) if fixed else e.sum(1) - e.diagonal()

    return run
