"""Set A: 36 faults with their fixes, and 12 healthy programs."""

import math

import torch
import torch.nn.functional as F
from registry import fault, healthy
from torch import nn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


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


@fault("absorbed_update", "lerp")
def ema_of_weights(fixed):
    start = (1 + torch.rand(128)).bfloat16()
    online = start * 1.5

    def run():
        ema = start.to(FP32 if fixed else BF16, copy=True)
        for _ in range(300):
            ema.lerp_(online.to(ema.dtype), 0.001)
        return ema

    return run


@fault("absorbed_update", "add")
def sample_counter_after_a_long_run(fixed):
    seen = torch.tensor(2**24, dtype=torch.int64 if fixed else FP32)

    def run():
        before = seen.item()
        for _ in range(50):
            seen.add_(1)
        return int(seen.item() - before)

    return run


@fault("absorbed_update", "add")
def epoch_loss_meter(fixed):
    losses = (2 + 0.3 * torch.rand(800)).bfloat16()

    def run():
        total = torch.zeros((), dtype=FP32 if fixed else BF16)
        for loss in losses:
            total += loss
        return total.item() / len(losses)

    return run


@fault("absorbed_update", "sub")
def decoupled_weight_decay(fixed):
    p = torch.randn(16, 16).bfloat16().to(FP32 if fixed else BF16)

    def run():
        for _ in range(150):
            p.sub_(p, alpha=1e-2 * 0.1)
        return p

    return run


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


@fault("index_collision", "_to_copy")
def token_ids_through_a_pipeline_buffer(fixed):
    table, ids = nn.Embedding(2048, 8), torch.arange(1000, 1064)
    return lambda: table(ids.to(torch.int32 if fixed else BF16).long())


@fault("index_collision", "arange")
def diagonal_mask_from_float_positions(fixed):
    def run():
        i = torch.arange(400, dtype=torch.int64 if fixed else BF16)
        return (i[:, None] == i).sum(1)

    return run


@fault("index_collision", "add")
def edge_keys_in_fp32(fixed):
    row, col = torch.arange(9000, 9008).repeat_interleave(16), torch.arange(16).repeat(8)

    def run():
        keys = row * 10000 + col if fixed else row.float() * 10000 + col.float()
        return keys.unique().numel()

    return run


@fault("index_collision", "cumsum")
def expert_slots_from_a_running_count(fixed):
    routed, tokens = torch.ones(600).bfloat16(), torch.randn(600, 4)

    def run():
        slots = (routed.long() if fixed else routed).cumsum(0).long() - 1
        return torch.zeros(640, 4).index_add(0, slots, tokens)

    return run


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
