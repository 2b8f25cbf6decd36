"""Faults of the kind "rounded_then_widened", each with its fix. The code and the labels are model-written."""

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault
from torch import nn

FP32 = torch.float32


@fault("rounded_then_widened", "addmm", "_to_copy")
def router_probabilities(fixed):
    gate = nn.Linear(32, 8).bfloat16()
    gate.bias.data += 90
    x = (2 * torch.randn(32, 32)).bfloat16()

    def run():
        logits = F.linear(x.float(), gate.weight.float(), gate.bias.float()) if fixed else gate(x).float()
        return logits.softmax(-1)

    return run


@fault("rounded_then_widened", "sum", "_to_copy")
def preference_loss_from_sequence_sums(fixed):
    token_logps = (-3 - torch.rand(2, 16, 256)).bfloat16()

    def run():
        chosen, rejected = token_logps.sum(-1, dtype=FP32) if fixed else token_logps.sum(-1).float()
        return -F.logsigmoid(0.5 * (chosen - rejected))

    return run


@fault("rounded_then_widened", "cumsum", "_to_copy")
def oscillator_phase(fixed):
    increments = (0.5 + torch.rand(4, 512)).bfloat16()
    return lambda: (increments.float().cumsum(1) if fixed else increments.cumsum(1).float()).sin()


@fault("rounded_then_widened", "bmm", "_to_copy")
def attention_with_an_fp32_softmax(fixed):
    q, k = ((4 + torch.randn(2, 16, 64)).bfloat16() for _ in range(2))
    v = torch.randn(2, 16, 64).bfloat16()

    def run():
        scores = q.float() @ k.float().mT if fixed else (q @ k.mT).float()
        return (scores / 8).softmax(-1).bfloat16() @ v

    return run


@fault("rounded_then_widened", "add", "_to_copy")
def residual_sum_before_an_fp32_norm(fixed):
    stream, branch = (100 + 0.5 * torch.randn(8, 64)).bfloat16(), torch.randn(8, 64).bfloat16()
    return lambda: F.layer_norm(stream.float() + branch if fixed else (stream + branch).float(), (64,))


@fault("rounded_then_widened", "logsumexp", "_to_copy")
def log_partition_saved_for_backward(fixed):
    class LogPartition(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            lse = z.float().logsumexp(-1, True) if fixed else z.logsumexp(-1, True).float()
            ctx.save_for_backward(z, lse)
            return lse

        @staticmethod
        def backward(ctx, grad):
            z, lse = ctx.saved_tensors
            return (grad * (z.float() - lse).exp()).to(z.dtype)

    z = (70 + 2 * torch.randn(16, 64)).bfloat16().requires_grad_()
    return lambda: torch.autograd.grad(LogPartition.apply(z).sum(), z)


@fault("rounded_then_widened", "mul", "_to_copy")
def flow_time_scaled_before_widening(fixed):
    t, freqs = torch.rand(16).bfloat16(), torch.logspace(0, -2, 16)

    def run():
        steps = t.float() * 1000 if fixed else (t * 1000).float()
        return (steps[:, None] * freqs).cos()

    return run


@fault("rounded_then_widened", "convolution", "_to_copy")
def depth_head_then_surface_slopes(fixed):
    head, x = nn.Conv2d(4, 1, 3).bfloat16(), (0.3 * torch.randn(2, 4, 12, 12)).bfloat16()
    head.bias.data.fill_(40)

    def run():
        depth = F.conv2d(x.float(), head.weight.float(), head.bias.float()) if fixed else head(x).float()
        return depth.diff(dim=-1)

    return run


@fault("rounded_then_widened", "mean", "_to_copy")
def pooled_rewards_then_group_advantages(fixed):
    token_rewards = (6 + 0.5 * torch.randn(4, 8, 64)).bfloat16()

    def run():
        r = token_rewards.mean(-1, dtype=FP32) if fixed else token_rewards.mean(-1).float()
        return (r - r.mean(1, True)) / (r.std(1, keepdim=True) + 1e-4)

    return run


@fault("rounded_then_widened", "sigmoid", "_to_copy")
def forget_gate_widened_for_the_recurrence(fixed):
    logits, x = (5 + torch.rand(32)).bfloat16(), torch.rand(300, 32)

    def run():
        gate = logits.float().sigmoid() if fixed else logits.sigmoid().float()
        return (gate ** torch.arange(300)[:, None] * x).sum(0)

    return run


@fault("rounded_then_widened", "_log_softmax", "_to_copy")
def token_log_probs_widened_for_the_ratio(fixed):
    logits, tokens = (12 * torch.randn(64, 256)).bfloat16(), torch.randint(256, (64, 1))
    old = logits.float().log_softmax(-1).gather(1, tokens)

    def run():
        logps = logits.log_softmax(-1, dtype=FP32) if fixed else logits.log_softmax(-1).float()
        return (logps.gather(1, tokens) - old).exp()

    return run


@fault("rounded_then_widened", "mm", "_to_copy", "copy")
def gram_matrix_copied_into_an_fp32_solver(fixed):
    x = (torch.randn(64, 1) + 0.12 * torch.randn(64, 8)).bfloat16()
    rhs, hessian = torch.randn(8, 4), torch.empty(8, 8)

    def run():
        hessian.copy_(x.float().T @ x.float() if fixed else x.T @ x)
        return torch.linalg.solve(hessian, rhs)

    return run
