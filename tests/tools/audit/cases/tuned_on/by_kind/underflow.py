"""Faults of the kind "underflow", each with its fix. The code and the labels are model-written."""

import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault
from torch import nn

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32


def gradients(loss, module):
    loss.backward()
    return [p.grad for p in module.parameters()]


@fault("underflow", "clamp_min", "div")
def normalize_padded_embeddings(fixed):
    x = torch.randn(8, 32).half()
    x[5:] = 0
    return lambda: F.normalize(x, dim=1, eps=1e-4 if fixed else 1e-12).sum(0)


@fault("underflow", "prod")
def perplexity_from_a_product(fixed):
    p = torch.rand(4, 96) * 0.2 + 0.01
    return lambda: (-p.log().mean(1)).exp() if fixed else p.prod(1).pow(-1 / 96)


@fault("underflow", "_to_copy")
def autocast_backward_without_loss_scale(fixed):
    net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
    x, y = torch.randn(64, 16), torch.randn(64, 16)
    scale = 2.0**16 if fixed else 1.0

    def run():
        with torch.autocast("cpu", FP16):
            out = net(x)
        loss = 5e-6 * F.mse_loss(out.float(), y)
        return [g / scale for g in gradients(loss * scale, net)]

    return run


@fault("underflow", "_softmax")
def log_of_softmax(fixed):
    logits, target = (torch.randn(16, 100) * 7).half(), torch.randint(100, (16,))
    return lambda: F.nll_loss(logits.log_softmax(-1) if fixed else logits.softmax(-1).log(), target)


@fault("underflow", "mul", "_foreach_mul")
def gradients_unscaled_in_place(fixed):
    scaled = [(torch.randn(16, 16) * 1e-3).half() for _ in range(3)]

    def run():
        grads = [g.to(FP32 if fixed else FP16, copy=True) for g in scaled]
        torch._foreach_mul_(grads, 2.0**-16)
        return grads

    return run


@fault("underflow", "cumprod")
def parallel_scan_divides_by_the_decay(fixed):
    gate, x = 0.1 + 0.3 * torch.rand(128, 4), torch.randn(128, 4)

    def run():
        if fixed:
            total = gate.log().cumsum(0).T
            return ((total[:, :, None] - total[:, None]).tril().exp().tril() @ x.T[..., None])[..., 0].T
        decay = gate.cumprod(0)
        return decay * (x / decay).cumsum(0)

    return run


@fault("underflow", "addcmul")
def rmsprop_with_half_state(fixed):
    p = nn.Parameter(torch.zeros(64, dtype=FP32 if fixed else FP16))
    p.grad = (3e-4 * torch.randn(64)).half().to(p.dtype)
    opt = torch.optim.RMSprop([p], lr=1e-3, eps=1e-6)

    def run():
        opt.step()
        return p

    return run


@fault("underflow", "div")
def mean_divides_before_it_sums(fixed):
    errors = (torch.rand(40000) * 1.5e-3).half()
    return lambda: errors.sum() / len(errors) if fixed else (errors / len(errors)).sum()


@fault("underflow", "exp")
def graph_softmax_with_one_global_maximum(fixed):
    node = torch.arange(8).repeat_interleave(6)
    scores = torch.randn(48) + 25 * node

    def run():
        top = torch.zeros(8).scatter_reduce(0, node, scores, "amax", include_self=False)
        e = (scores - (top[node] if fixed else scores.max())).exp()
        return e / torch.zeros(8).scatter_add(0, node, e)[node]

    return run


@fault("underflow", "add")
def dice_smoothing_on_an_empty_mask(fixed):
    truth = (torch.rand(4, 64) < 0.3).half()
    truth[2] = 0
    predicted = truth * (torch.rand(4, 64) < 0.8)

    def run():
        p, t = (predicted.float(), truth.float()) if fixed else (predicted, truth)
        return ((2 * (p * t).sum(1) + 1e-8) / (p.sum(1) + t.sum(1) + 1e-8)).mean()

    return run


@fault("underflow", "pow")
def psnr_of_a_close_reconstruction(fixed):
    clean = (torch.rand(3, 16, 16) * 0.05).half()
    restored = clean + (2e-4 * (torch.rand(3, 16, 16) - 0.5)).half()

    def run():
        residual = (restored - clean).to(FP32 if fixed else FP16)
        return -10 * math.log10(max(residual.pow(2).float().mean().item(), 1e-12))

    return run


@fault("underflow", "_to_copy")
def gradient_compression_hook(fixed):
    w, x = nn.Parameter(torch.randn(16, 16)), torch.randn(8, 16)
    w.register_hook(lambda g: g.to(BF16 if fixed else FP16).float())
    return lambda: torch.autograd.grad((x @ w).tanh().mean() * 1e-6, w)
