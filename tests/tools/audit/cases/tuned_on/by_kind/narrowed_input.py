"""Faults of the kind "narrowed_input", each with its fix. The code and the labels are model-written."""

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault
from torch import nn

BF16 = torch.bfloat16
FP32 = torch.float32


@fault("narrowed_input", "_to_copy")
def sampling_grid_in_the_feature_dtype(fixed):
    features, grid = torch.randn(1, 2, 128, 128).bfloat16(), torch.rand(1, 8, 8, 2) * 0.45 + 0.5

    def run():
        points = grid if fixed else grid.to(features.dtype)
        return F.grid_sample(features.float(), points.float(), align_corners=False)

    return run


@fault("narrowed_input", "_to_copy")
def noise_schedule_follows_the_latents(fixed):
    alphas = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    noise, t = torch.randn(8, 32).bfloat16(), torch.arange(8)

    def run():
        table = alphas if fixed else alphas.to(noise.dtype)
        return (1 - table[t]).sqrt()[:, None].to(noise.dtype) * noise

    return run


@fault("narrowed_input", "_to_copy")
def regression_labels_follow_the_model(fixed):
    labels, head = 2000 + 3 * torch.randn(64), nn.Linear(8, 1).bfloat16()
    x = torch.randn(64, 8).bfloat16()

    def run():
        out = head(x).squeeze(1)
        y = labels if fixed else labels.to(out.dtype)
        return F.mse_loss(out.float(), (y.float() - 2000) / 3, reduction="none")

    return run


@fault("narrowed_input", "_to_copy")
def world_to_camera_under_autocast(fixed):
    points = torch.tensor([900.0, 700.0, 500.0]) + 3 * torch.randn(32, 3)
    rotation = torch.linalg.qr(torch.randn(3, 3)).Q
    shift = -rotation @ points.mean(0)

    def run():
        with torch.autocast("cpu", BF16, enabled=not fixed):
            return F.linear(points, rotation, shift)

    return run


@fault("narrowed_input", "_to_copy", "copy")
def rollout_log_probs_in_a_bf16_buffer(fixed):
    old = -40 - 20 * torch.rand(64)
    new, buffer = old + 0.05 * torch.randn(64), torch.empty(64, dtype=FP32 if fixed else BF16)
    advantage = torch.randn(64)
    return lambda: -(new - buffer.copy_(old)).exp() * advantage


@fault("narrowed_input", "_to_copy")
def routing_bias_cast_to_the_activations(fixed):
    bias, logits = 12 + 0.05 * torch.randn(16), (0.2 * torch.randn(64, 16)).bfloat16()
    outputs = torch.randn(16, 8)

    def run():
        correction = bias if fixed else bias.type_as(logits)
        return outputs[(logits.float().sigmoid() + correction).topk(2).indices].sum(1)

    return run


@fault("narrowed_input", "_to_copy")
def sensor_readings_cast_before_standardising(fixed):
    pressure, net = 1013 + 0.4 * torch.randn(16, 8), nn.Linear(8, 4).half()

    def run():
        x = pressure if fixed else pressure.half()
        return net(((x - 1013) / 0.4).half())

    return run


@fault("narrowed_input", "_to_copy")
def discount_factor_as_a_half_tensor(fixed):
    gamma, rewards = torch.tensor(0.998), torch.rand(4, 500).bfloat16()

    def run():
        g = gamma if fixed else gamma.to(rewards)
        return rewards.float() @ g.float() ** torch.arange(500)

    return run


@fault("narrowed_input", "_to_copy")
def fourier_features_of_half_coordinates(fixed):
    class Encoder(nn.Module):
        def forward(self, points):
            angles = points[..., None] * 2.0 ** torch.arange(12)
            return torch.cat([angles.sin(), angles.cos()], -1).half()

    encoder, points = Encoder(), 1 + 2 * torch.rand(16, 3)
    if not fixed:
        encoder.register_forward_pre_hook(lambda _, args: tuple(a.half() for a in args))
    return lambda: encoder(points)


@fault("narrowed_input", "_to_copy")
def batch_norm_statistics_cast_with_the_model(fixed):
    norm = nn.BatchNorm1d(16).eval()
    norm.running_mean.uniform_(40, 60)
    norm.running_var.fill_(0.25)
    x = (norm.running_mean + 0.5 * torch.randn(8, 16)).bfloat16()
    return lambda: (norm if fixed else norm.to(BF16))(x)


@fault("narrowed_input", "_to_copy")
def additive_bias_cast_for_fused_attention(fixed):
    q, k, v = torch.randn(3, 1, 2, 16, 16).bfloat16()
    bias = 300 + torch.randn(16, 16)

    def run():
        mask = bias - bias.amax(-1, True) if fixed else bias
        return F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype))

    return run


@fault("narrowed_input", "_to_copy")
def high_pass_filter_under_autocast(fixed):
    signal, taps = (torch.arange(256) * 0.05).sin().view(1, 1, -1), torch.tensor([[[1.0, -2, 1]]])

    def run():
        with torch.autocast("cpu", BF16, enabled=not fixed):
            return F.conv1d(signal, taps)

    return run
