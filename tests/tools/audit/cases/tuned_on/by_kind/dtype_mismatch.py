"""Faults of the kind "dtype_mismatch", each with its fix. The code and the labels are model-written."""

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault
from torch import nn

BF16 = torch.bfloat16
FP32 = torch.float32


@fault("dtype_mismatch", "mm")
def fp32_adapter_on_a_half_model(fixed):
    base, a, b = nn.Linear(16, 16).half(), nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)
    x = torch.randn(4, 16).half()
    return lambda: base(x) + b(a(x.float() if fixed else x)).half()


@fault("dtype_mismatch", "bmm")
def attention_weights_left_in_fp32(fixed):
    q, k, v = torch.randn(3, 2, 8, 16).bfloat16()

    def run():
        weights = (q @ k.mT / 4).softmax(-1, dtype=FP32)
        return (weights.to(v.dtype) if fixed else weights) @ v

    return run


@fault("dtype_mismatch", "index_put")
def image_features_into_text_embeddings(fixed):
    text, image, slots = torch.randn(12, 8).bfloat16(), torch.randn(4, 8), torch.arange(12) % 3 == 0

    def run():
        merged = text.clone()
        merged[slots] = image.to(text.dtype) if fixed else image
        return merged

    return run


@fault("dtype_mismatch", "addmm")
def default_initial_state_for_a_gru_cell(fixed):
    cell, x = nn.GRUCell(8, 16).bfloat16(), torch.randn(4, 8).bfloat16()
    return lambda: cell(x, x.new_zeros(4, 16) if fixed else torch.zeros(4, 16))


@fault("dtype_mismatch", "index_add")
def experts_combined_with_fp32_weights(fixed):
    x, weights, rows = torch.randn(6, 8).bfloat16(), torch.rand(6, 1), torch.tensor([0, 2, 2, 3, 1, 0])

    def run():
        weighted = x * weights
        return x.new_zeros(4, 8).index_add_(0, rows, weighted.to(x.dtype) if fixed else weighted)

    return run


@fault("dtype_mismatch", "mm")
def custom_backward_outside_autocast(fixed):
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return x @ w.T

        @staticmethod
        def backward(ctx, grad):
            (w,) = ctx.saved_tensors
            return grad @ (w.to(grad.dtype) if fixed else w), None

    x, w = torch.randn(4, 16, requires_grad=True), torch.randn(8, 16)

    def run():
        with torch.autocast("cpu", BF16):
            y = Project.apply(x, w)
        return torch.autograd.grad(y.sum(), x)

    return run


@fault("dtype_mismatch", "lerp")
def fp32_average_of_half_weights(fixed):
    average, weight = torch.randn(8, 8), torch.randn(8, 8).half()
    return lambda: average.lerp_(weight.float() if fixed else weight, 0.01)


@fault("dtype_mismatch", "convolution")
def blur_kernel_built_on_the_fly(fixed):
    image = torch.rand(1, 1, 12, 12).half()

    def run():
        taps = (-torch.linspace(-2, 2, 5).square()).softmax(0)
        kernel = taps.outer(taps)[None, None]
        return F.conv2d(image, kernel.to(image) if fixed else kernel)

    return run


@fault("dtype_mismatch", "addmm")
def float64_time_features(fixed):
    mlp, t = nn.Linear(16, 8), torch.tensor([3, 250, 800])
    freqs = torch.logspace(0, -4, 16, dtype=torch.float64)

    def run():
        features = t.outer(freqs).sin()
        return mlp(features.float() if fixed else features)

    return run


@fault("dtype_mismatch", "grid_sampler_2d")
def flow_warp_with_a_default_grid(fixed):
    image, flow = torch.rand(1, 2, 6, 6).half(), (0.1 * torch.randn(1, 6, 6, 2)).half()

    def run():
        axis = torch.linspace(-1, 1, 6)
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1) + flow
        return F.grid_sample(image.float() if fixed else image, grid, align_corners=True)

    return run


@fault("dtype_mismatch", "baddbmm")
def alibi_slopes_left_in_fp32(fixed):
    q, k = torch.randn(2, 2, 8, 16).bfloat16()
    alibi = torch.tensor([0.5, 0.25]).view(2, 1, 1) * torch.arange(8)
    return lambda: (alibi.to(q.dtype) if fixed else alibi).baddbmm(q, k.mT, alpha=0.25).softmax(-1)


@fault("dtype_mismatch", "scatter")
def dense_gates_from_an_fp32_softmax(fixed):
    logits = torch.randn(8, 6).bfloat16()

    def run():
        top, experts = logits.topk(2)
        gates = top.float().softmax(-1)
        return torch.zeros_like(logits).scatter(1, experts, gates.type_as(logits) if fixed else gates)

    return run
