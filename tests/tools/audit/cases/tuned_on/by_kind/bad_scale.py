"""Faults of the kind "bad_scale", each with its fix. The code and the labels are model-written."""

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2


@fault("bad_scale", "clamp", "_to_copy", "div")
def int8_calibrated_on_a_warm_up_batch(fixed):
    stale, x = (0.2 * torch.randn(32, 32)).abs().max() / 127, torch.randn(32, 32)

    def run():
        scale = x.abs().max() / 127 if fixed else stale
        return (x / scale).round().clamp(-127, 127).to(torch.int8) * scale

    return run


@fault("bad_scale", "_to_copy", "mul")
def e5m2_range_for_an_e4m3_tensor(fixed):
    w = torch.randn(32, 32)

    def run():
        scale = torch.finfo(E4M3 if fixed else E5M2).max / w.abs().max()
        return (w * scale).to(E4M3).float() / scale

    return run


@fault("bad_scale", "div")
def affine_quantiser_on_a_constant_group(fixed):
    w = torch.randn(8, 32)
    w[3] = 0.75

    def run():
        low, high = w.aminmax(dim=1, keepdim=True)
        scale = (high - low) / 255
        if fixed:
            scale = scale.clamp(min=1e-8)
        return ((w - low) / scale).round().clamp(0, 255) * scale + low

    return run


@fault("bad_scale", "round", "_to_copy", "div")
def four_bit_range_for_int8_weights(fixed):
    w, x = torch.randn(32, 64), torch.randn(8, 64)

    def run():
        scale = w.abs().max() / (127 if fixed else 7)
        return F.linear(x, (w / scale).round().to(torch.int8).float()) * scale

    return run


@fault("bad_scale", "_to_copy", "div")
def kv_cache_with_the_default_scale(fixed):
    values, weights = torch.randn(32, 16) * 600, torch.randn(4, 32).softmax(-1)

    def run():
        scale = values.abs().max() / 448 if fixed else 1.0
        return weights @ ((values / scale).to(E4M3).float() * scale)

    return run


@fault("bad_scale", "clamp", "_to_copy", "div")
def fused_projection_keeps_one_shard_scale(fixed):
    shards = [torch.randn(16, 32) * s for s in (0.02, 0.05, 0.1)]

    def run():
        scales = torch.stack([w.abs().max() / 127 for w in shards])
        scale = scales.max() if fixed else scales[0]
        return (torch.cat(shards) / scale).round_().clamp_(-127, 127).to(torch.int8).float().mul_(scale)

    return run


@fault("bad_scale", "_to_copy", "mul")
def scale_and_its_inverse_swapped(fixed):
    w = 0.02 * torch.randn(32, 32)

    def run():
        inverse = w.abs().max() / 448
        scale = inverse.reciprocal() if fixed else inverse
        return (w * scale).to(E4M3).float() / scale

    return run


@fault("bad_scale", "_to_copy", "div")
def gradient_quantised_with_the_forward_scale(fixed):
    class FakeFp8(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.scale = x.abs().max() / 448
            return (x / ctx.scale).to(E4M3).float() * ctx.scale

        @staticmethod
        def backward(ctx, grad):
            scale = grad.abs().max() / 448 if fixed else ctx.scale
            return (grad / scale).to(E4M3).float() * scale

    x, upstream = torch.randn(16, 32, requires_grad=True), 5e-6 * torch.randn(16, 32)
    return lambda: torch.autograd.grad(FakeFp8.apply(x), x, upstream)


@fault("bad_scale", "clamp", "_to_copy", "mul")
def amax_without_the_absolute_value(fixed):
    x = torch.randn(16, 32) - 2

    def run():
        scale = 448 / (x.abs() if fixed else x).max()
        return (x * scale).clamp(-448, 448).to(E4M3).float() / scale

    return run


@fault("bad_scale", "fake_quantize_per_channel_affine_cachemask", "fake_quantize_per_channel_affine")
def channel_scales_on_the_wrong_axis(fixed):
    w = torch.randn(16, 16) * torch.logspace(-2, 0, 16)[:, None]
    zero = torch.zeros(16, dtype=torch.int32)
    return lambda: torch.fake_quantize_per_channel_affine(
        w, w.abs().amax(1) / 127, zero, 0 if fixed else 1, -127, 127
    )


@fault("bad_scale", "_to_copy", "mul")
def amax_history_lags_a_gradient_spike(fixed):
    history, grad = torch.tensor([0.011, 0.009, 0.012, 0.01]), 0.02 * torch.randn(16, 32)
    x = torch.randn(16, 4)

    def run():
        amax = history.max().maximum(grad.abs().max()) if fixed else history.max()
        scale = 240 / amax
        return ((grad * scale).to(torch.float8_e4m3fnuz).float() / scale).T @ x

    return run
