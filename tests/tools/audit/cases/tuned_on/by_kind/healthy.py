"""Healthy programs, which must get no finding. The code is model-written."""

import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import healthy
from torch import nn

BF16 = torch.bfloat16
FP16 = torch.float16
E4M3 = torch.float8_e4m3fn


def gradients(loss, module):
    loss.backward()
    return [p.grad for p in module.parameters()]


@healthy
def relu_classifier_under_autocast():
    net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    x, y, opt = torch.randn(64, 32), torch.randint(10, (64,)), torch.optim.SGD(net.parameters(), 0.1)

    def run():
        with torch.autocast("cpu", BF16):
            loss = F.cross_entropy(net(x), y)
        loss.backward()
        opt.step()
        return loss, list(net.parameters())

    return run


@healthy
def conv_batch_norm_pool_step():
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(200, 4),
    )
    x, y = torch.randn(8, 3, 12, 12), torch.randint(4, (8,))

    def run():
        with torch.autocast("cpu", BF16):
            loss = F.cross_entropy(net(x), y)
        return gradients(loss, net)

    return run


@healthy
def causal_attention_with_an_infinite_mask():
    q, k, v = torch.randn(3, 2, 16, 32).half()
    future = torch.ones(16, 16, dtype=torch.bool).triu(1)
    return lambda: (q @ k.mT / math.sqrt(32)).masked_fill(future, -math.inf).softmax(-1) @ v


@healthy
def kahan_sum_in_bf16():
    rows = torch.rand(300, 8).bfloat16()

    def run():
        total, carry = torch.zeros(2, 8, dtype=BF16)
        for row in rows:
            y = row - carry
            new = total + y
            carry, total = (new - total) - y, new
        return total

    return run


@healthy
def fp8_linear_with_fresh_scales():
    x, w = torch.rand(16, 64) * 30, torch.rand(32, 64) * 0.01

    def run():
        sx, sw = x.abs().max() / 448, w.abs().max() / 448
        return (x / sx).to(E4M3).float() @ (w / sw).to(E4M3).float().T * (sx * sw)

    return run


@healthy
def int8_weights_by_channel():
    w, x = torch.randn(32, 64) * torch.logspace(-3, 0, 32)[:, None], torch.randn(8, 64).bfloat16()

    def run():
        scale = w.abs().amax(1) / 127
        q = (w / scale[:, None]).round().clamp(-128, 127).to(torch.int8)
        return F.linear(x, q.bfloat16()) * scale.bfloat16()

    return run


@healthy
def peaked_softmax_with_vanishing_tails():
    logits, values = (torch.randn(8, 256) * 12).half(), torch.randn(256, 8).half()
    return lambda: logits.softmax(-1) @ values


@healthy
def master_weights_with_small_steps():
    layer, x = nn.Linear(16, 16).bfloat16(), torch.randn(32, 16).bfloat16()
    masters = [p.detach().float() for p in layer.parameters()]

    def run():
        for _ in range(5):
            layer.zero_grad()
            grads = gradients(layer(x).float().square().mean(), layer)
            for p, master, g in zip(layer.parameters(), masters, grads, strict=True):
                p.data.copy_(master.add_(g, alpha=-1e-3))
        return masters

    return run


@healthy
def greedy_decoding_with_a_clear_winner():
    table = torch.randn(200, 64).bfloat16()
    hidden = table[:16] + 0.2 * torch.randn(16, 64).bfloat16()
    return lambda: (hidden @ table.T).float().argmax(-1)


@healthy
def lstm_step_in_bf16():
    cell, xs = nn.LSTMCell(8, 16).bfloat16(), torch.randn(6, 4, 8).bfloat16()

    def run():
        state = None
        for x in xs:
            state = cell(x, state)
        return gradients(state[0].float().square().sum(), cell)

    return run


@healthy
def dropout_and_residual_in_fp16():
    layer, x = nn.Linear(32, 32).half(), torch.randn(16, 32).half()
    return lambda: F.layer_norm(x + F.dropout(F.gelu(layer(x)), 0.2), (32,))


@healthy
def exact_difference_of_stored_neighbours():
    prices = 1000 + 0.01 * torch.randn(256).cumsum(0)
    return lambda: (prices[1:] - prices[:-1]).std()


@healthy
def transformer_layer_under_autocast():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, 0.1, "gelu", batch_first=True), torch.randn(4, 12, 32)
    target = torch.randn(4, 12, 32)

    def run():
        with torch.autocast("cpu", BF16):
            loss = F.mse_loss(layer(x), target)
        return gradients(loss, layer)

    return run


@healthy
def fp16_step_with_a_grad_scaler():
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    x, y = torch.randn(32, 16), torch.randint(4, (32,))
    opt, scaler = torch.optim.SGD(net.parameters(), 0.1, 0.9), torch.amp.GradScaler("cpu", 1024.0)

    def run():
        with torch.autocast("cpu", FP16):
            loss = F.cross_entropy(net(x), y)
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        return list(net.parameters())

    return run


@healthy
def max_pooled_features_in_bf16():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)).bfloat16()
    x = torch.randn(4, 3, 14, 14).bfloat16()
    return lambda: net(x).mean((2, 3))


@healthy
def padding_mask_that_overflows_harmlessly():
    scores, v = (torch.randn(8, 16) - 20).half(), torch.randn(16, 8).half()
    mask = torch.zeros(16).half()
    mask[12:] = torch.finfo(FP16).min
    return lambda: (scores + mask).softmax(-1) @ v


@healthy
def sigmoid_whose_exp_saturates():
    x = torch.linspace(-30, 30, 128).half()
    return lambda: 1 / (1 + (-x).exp())


@healthy
def rms_norm_with_fp32_statistics():
    x, gain = (torch.randn(8, 64) * 400).half(), torch.rand(64).half()

    def run():
        h = x.float()
        return gain * (h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).half()

    return run


@healthy
def blockwise_fp8_with_an_empty_block():
    w = torch.randn(16, 32) * torch.logspace(-4, 2, 16)[:, None]
    w[5] = 0

    def run():
        scale = w.abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
        return (w / scale).to(E4M3).float() * scale

    return run


@healthy
def int8_matmul_with_int32_accumulation():
    x, w = torch.randn(16, 64), torch.randn(64, 16)

    def run():
        sx, sw = x.abs().amax(1, True) / 127, w.abs().amax(0, True) / 127
        qx, qw = (x / sx).round().to(torch.int8), (w / sw).round().to(torch.int8)
        return (qx.int() @ qw.int()) * sx * sw

    return run


@healthy
def short_positions_fit_in_bf16():
    table = torch.randn(256, 8).bfloat16()
    return lambda: table[torch.arange(200, dtype=BF16).long()]


@healthy
def online_softmax_over_blocks():
    scores, v = (4 * torch.randn(4, 128)).bfloat16(), torch.randn(128, 8).bfloat16()

    def run():
        top, total, out = torch.full((4, 1), -math.inf), torch.zeros(4, 1), torch.zeros(4, 8)
        for s, block in zip(scores.float().split(16, 1), v.split(16), strict=True):
            new = top.maximum(s.amax(1, True))
            p, fade = (s - new).exp(), (top - new).exp()
            top, total, out = new, total * fade + p.sum(1, True), out * fade + (p.bfloat16() @ block).float()
        return (out / total).bfloat16()

    return run


@healthy
def weight_split_into_high_and_low_halves():
    w, x = torch.randn(32, 32), torch.randn(8, 32)

    def run():
        high = w.bfloat16()
        low = (w - high.float()).bfloat16()
        return x @ high.float() + x @ low.float()

    return run


@healthy
def newton_iteration_that_has_converged():
    a = (1 + 8 * torch.rand(64)).half()

    def run():
        root = a.clone()
        for _ in range(20):
            root -= (root * root - a) / (2 * root)
        return root

    return run


@healthy
def language_model_step_in_bf16():
    net = nn.Sequential(
        nn.Embedding(64, 32), nn.LayerNorm(32), nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 64)
    ).bfloat16()
    tokens = torch.randint(64, (65,))
    labels = tokens[1:].masked_fill(torch.arange(64) < 8, -100)
    return lambda: gradients(F.cross_entropy(net(tokens[:-1]).float(), labels), net)


@healthy
def adamw_with_clipping_under_autocast():
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
    x, y, opt = torch.randn(32, 16), torch.randn(32, 4), torch.optim.AdamW(net.parameters(), 1e-3)

    def run():
        for _ in range(3):
            opt.zero_grad()
            with torch.autocast("cpu", BF16):
                loss = F.smooth_l1_loss(net(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            opt.step()
        return loss, list(net.parameters())

    return run


@healthy
def fused_causal_attention_backward():
    qkv, upstream = (
        torch.randn(3, 1, 2, 24, 16).bfloat16().requires_grad_(),
        torch.randn(1, 2, 24, 16).bfloat16(),
    )
    return lambda: torch.autograd.grad(F.scaled_dot_product_attention(*qkv, is_causal=True), qkv, upstream)


@healthy
def rotary_embedding_with_fp32_angles():
    q = torch.randn(64, 32).bfloat16()

    def run():
        angles = torch.arange(4000, 4064)[:, None] * 10000 ** (-torch.arange(16) / 16)
        cos, sin, (a, b) = angles.cos().bfloat16(), angles.sin().bfloat16(), q.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    return run


@healthy
def two_pass_variance_far_from_zero():
    x = 1000 + torch.randn(8, 128)
    return lambda: (x - x.mean(1, True)).square().mean(1)


@healthy
def gaussian_kernel_with_flushed_tails():
    x, values = torch.linspace(-8, 8, 64).half(), torch.rand(64, 4).half()

    def run():
        kernel = (-(x[:, None] - x).square()).exp()
        return kernel @ values / kernel.sum(1, True)

    return run


@healthy
def delayed_scaling_with_a_margin():
    history, x = torch.tensor([3.6, 3.9, 3.4]), torch.randn(16, 64)

    def run():
        scale = 448 / (4 * history.max())
        return (x * scale).clamp(-448, 448).to(E4M3).bfloat16() / scale

    return run


@healthy
def straight_through_uint8_activations():
    layer, x = nn.Linear(16, 16), torch.randn(32, 16)

    def run():
        h = layer(x).relu()
        scale = h.detach().max() / 255
        quantised = (h.detach() / scale).round().to(torch.uint8) * scale
        return gradients((h + (quantised - h).detach()).square().mean(), layer)

    return run


@healthy
def top_k_filter_with_infinite_logits():
    logits = (3 * torch.randn(4, 128)).half()

    def run():
        z = logits.float() / 0.7
        return z.masked_fill(z < z.topk(8).values[:, -1:], -math.inf).log_softmax(-1).exp()

    return run


@healthy
def stacked_lstm_in_fp16():
    lstm, x = nn.LSTM(8, 16, 2).half(), torch.randn(8, 4, 8).half()
    return lambda: gradients(lstm(x)[0].float().square().sum(), lstm)


@healthy
def image_bytes_normalised_in_bf16():
    pixels = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    net = nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2)
    ).bfloat16()
    return lambda: net((pixels.bfloat16() / 255 - 0.5) / 0.25)


@healthy
def series_whose_last_terms_vanish():
    x = torch.rand(64).half()

    def run():
        total, term = torch.ones_like(x), torch.ones_like(x)
        for n in range(1, 24):
            term = term * x / n
            total += term
        return total

    return run
