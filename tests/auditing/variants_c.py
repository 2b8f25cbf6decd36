"""Set C: 36 faults with their fixes, and 12 healthy programs."""

import math

import torch
import torch.nn.functional as F
from registry import fault, healthy
from torch import nn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3 = torch.float8_e4m3fn


def gradients(loss, module):
    loss.backward()
    return [p.grad for p in module.parameters()]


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


@fault("absorbed_update", "add")
def euler_sampler_with_many_steps(fixed):
    start = (2 + 2 * torch.rand(4, 16)).bfloat16()

    def run():
        x = start.float() if fixed else start
        for _ in range(250):
            x = x + x.tanh() * (1 / 250)
        return x.bfloat16()

    return run


@fault("absorbed_update", "embedding_dense_backward")
def gradient_of_a_frequent_token(fixed):
    table = nn.Embedding(2, 8, dtype=FP32 if fixed else BF16)
    ids, upstream = (torch.rand(2048) < 0.05).long(), torch.rand(2048, 8).bfloat16()
    return lambda: gradients((table(ids) * upstream).sum(), table)


@fault("absorbed_update", "add")
def simulation_clock_in_fp32(fixed):
    def run():
        clock = torch.tensor(40000.0, dtype=torch.float64 if fixed else FP32)
        samples = []
        for _ in range(200):
            clock = clock + 1e-3
            samples.append((5 * clock).sin())
        return torch.stack(samples)

    return run


@fault("absorbed_update", "addcmul")
def adagrad_accumulator_stalls(fixed):
    grads = (0.5 + 0.2 * torch.rand(400, 16)).bfloat16()
    state = torch.full((16,), 128.0, dtype=FP32 if fixed else BF16)

    def run():
        for g in grads:
            state.addcmul_(g, g)
        return 0.01 * state.rsqrt()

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


@fault("index_collision", "_to_copy")
def scheduler_step_found_by_equality(fixed):
    timesteps = torch.arange(999, 899, -1)

    def run():
        schedule = timesteps.to(FP32 if fixed else BF16)
        return [int((schedule == t).nonzero()[0]) for t in schedule[:12]]

    return run


@fault("index_collision", "_to_copy", "copy")
def top_k_indices_packed_with_their_scores(fixed):
    logits = torch.randn(4, 12000).half()

    def run():
        values, ids = logits.topk(16)
        packet = torch.empty(2, 4, 16, dtype=FP32 if fixed else FP16)
        packet[0], packet[1] = values, ids
        return logits.gather(1, packet[1].long())

    return run


@fault("index_collision", "add")
def cache_positions_from_a_half_offset(fixed):
    offset, keys = torch.tensor(2560.0, dtype=FP32 if fixed else FP16), torch.randn(32, 4)

    def run():
        positions = offset + torch.arange(32)
        return torch.zeros(64, 4).index_copy_(0, positions.long() % 64, keys)

    return run


@fault("index_collision", "_to_copy", "cat")
def user_ids_concatenated_with_features(fixed):
    users, features = 90_000_000 + torch.arange(32), torch.randn(32, 3)

    def run():
        rows = torch.cat([users[:, None], features.double() if fixed else features], 1)
        return (rows[:, None, 0] == rows[:, 0]).sum().item()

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
