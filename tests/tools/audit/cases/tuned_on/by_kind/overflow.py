"""Faults of the kind "overflow", each with its fix. The code and the labels are model-written."""

import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault
from torch import nn

FP16 = torch.float16
FP32 = torch.float32


def gradients(loss, module):
    loss.backward()
    return [p.grad for p in module.parameters()]


@fault("overflow", "sum")
def global_norm_clipping(fixed):
    grads = [(torch.randn(64, 64) * 6).half() for _ in range(3)]

    def run():
        total = sum((g.float() if fixed else g).square().sum() for g in grads).sqrt()
        factor = (1 / (total + 1e-6)).clamp(max=1)
        return [g * factor for g in grads]

    return run


@fault("overflow", "mm")
def feed_forward_output_projection(fixed):
    up, down = nn.Linear(32, 128, bias=False).half(), nn.Linear(128, 32, bias=False).half()
    up.weight.data *= 400
    down.weight.data *= 1200
    x = torch.randn(8, 32).half()

    def run():
        h = up(x).relu()
        y = F.linear(h.float(), down.weight.float()) if fixed else down(h)
        return F.layer_norm(x + y, (32,)).half()

    return run


@fault("overflow", "exp")
def contrastive_loss_at_low_temperature(fixed):
    a = F.normalize(torch.randn(16, 32), dim=1)
    b = F.normalize(a + 0.04 * torch.randn(16, 32), dim=1)
    a[8:] = a[:8]

    def run():
        logits = a @ b.T / 0.01
        if fixed:
            return F.cross_entropy(logits, torch.arange(16))
        e = logits.exp()
        return -(e.diagonal() / e.sum(1)).log().mean()

    return run


@fault("overflow", "prod")
def box_iou_in_pixels(fixed):
    corner = torch.rand(24, 2) * 100
    a = torch.cat([corner, corner + 280 + 100 * torch.rand(24, 2)], 1).half()
    b = a + 30

    def run():
        p, q = (a.float(), b.float()) if fixed else (a, b)
        inter = (p[:, 2:].minimum(q[:, 2:]) - p[:, :2].maximum(q[:, :2])).clamp(min=0).prod(1)
        return inter / ((p[:, 2:] - p[:, :2]).prod(1) + (q[:, 2:] - q[:, :2]).prod(1) - inter)

    return run


@fault("overflow", "mul")
def fused_gelu_backward(fixed):
    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.gelu(x, approximate="tanh")

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].to(FP32 if fixed else FP16)
            t = torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
            slope = 0.5 * x * ((1 - t * t) * (0.79788456 + 0.1070322243 * x * x)) + 0.5 * (1 + t)
            return grad * slope.to(grad.dtype)

    x = torch.randn(8, 32).half()
    x[:, 3] = 900
    x.requires_grad_()
    return lambda: torch.autograd.grad(Gelu.apply(x).sum(), x)


@fault("overflow", "_to_copy")
def bf16_encoder_into_an_fp16_decoder(fixed):
    hidden = (torch.randn(8, 32) * 2e4).bfloat16()
    hidden[:, 7] = 1.5e5
    head = nn.Linear(32, 8).half()
    return lambda: head(F.rms_norm(hidden, (32,)).half() if fixed else F.rms_norm(hidden.half(), (32,)))


@fault("overflow", "exp")
def decay_matrix_masked_after_exp(fixed):
    log_decay, v = -4 * torch.rand(64), torch.randn(64, 8)
    past = torch.ones(64, 64).tril()

    def run():
        total = log_decay.cumsum(0)
        gaps = total[:, None] - total
        return (gaps.masked_fill(past == 0, -math.inf).exp() if fixed else gaps.exp() * past) @ v

    return run


@fault("overflow", "sum")
def masked_mean_over_an_image(fixed):
    loss, valid = (0.2 * torch.rand(300, 300)).half(), (torch.rand(300, 300) < 0.9).half()
    return lambda: ((loss * valid).sum() / valid.sum(dtype=FP32 if fixed else FP16)).item()


@fault("overflow", "_to_copy")
def unsigned_range_for_signed_storage(fixed):
    x = torch.rand(16, 32) * 6

    def run():
        scale = (127 if fixed else 255) / x.amax(1, keepdim=True)
        return (x * scale).round().to(torch.int8) / scale

    return run


@fault("overflow", "bmm")
def style_gram_matrix_under_autocast(fixed):
    features = (12 * torch.randn(2, 8, 40, 40)).relu()

    def run():
        f = features.flatten(2)
        with torch.autocast("cpu", FP16):
            return (f / 40) @ (f / 40).mT if fixed else f @ f.mT / 1600

    return run


@fault("overflow", "add")
def ranks_summed_before_averaging(fixed):
    buckets = (3000 * torch.randn(256) + 300 * torch.randn(16, 256)).half()

    def run():
        total = torch.zeros_like(buckets[0])
        for bucket in buckets:
            total.add_(bucket / 16 if fixed else bucket)
        return total if fixed else total.div_(16)

    return run


@fault("overflow", "_linalg_det", "linalg_det")
def log_of_a_determinant(fixed):
    a = torch.randn(48, 96)
    covariance = a @ a.T
    return lambda: (torch.linalg.slogdet(covariance)[1] if fixed else covariance.det().log()).item()


@fault("overflow", "mm", "sum")
def static_loss_scale_on_a_summed_loss(fixed):
    layer, x = nn.Linear(8, 4).half(), (1 + torch.randn(128, 8)).half()
    scale = 16 if fixed else 2048

    def run():
        loss = (layer(x).float() - 1).square().sum()
        return [g.float() / scale for g in gradients(loss * scale, layer)]

    return run
