"""Precision faults from many fields, and healthy programs. The code and the labels are model-written.

These were written without sight of the auditor, and estimate how it does on new code. Fit no rule to one of
them. The cases that it was built on are in `tuned_on`.
"""

import copy
import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault, healthy
from torch import nn

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3 = torch.float8_e4m3fn


def _w(rows, columns, dtype=FP32):
    return (torch.randn(rows, columns) / columns**0.5).to(dtype)


def _mlp(a, b, c, dtype=FP32):
    return nn.Sequential(nn.Linear(a, b), nn.SiLU(), nn.Linear(b, c)).to(dtype)


# Language models


@fault("index_collision", "_to_copy", "topk", also=("narrowed_input", "rounded_then_widened"))
def router_probabilities_tie(fixed):
    """Router probabilities are cast to bf16 before top-k, and near ties pick other experts
    (ViperEkura/AstrAI#57).
    """
    x, gate, experts = torch.randn(256, 32).to(BF16), _w(64, 32) * 0.05, torch.randn(64, 16).to(BF16)

    def run():
        p = F.linear(x.float(), gate).softmax(-1)
        if not fixed:
            p = p.to(BF16)  # culprit
        weights, ids = p.topk(2)  # culprit
        weights = (weights / weights.sum(-1, keepdim=True)).to(BF16)
        return (experts[ids] * weights[..., None]).sum(1)

    return run


@fault("narrowed_input", "_to_copy", also=("index_collision",))
def correction_bias_follows_logits(fixed):
    """A router's fp32 correction bias is cast to bf16, which reorders experts (review of
    sgl-project/sglang#40149).
    """
    x, gate, bias, experts = torch.randn(128, 32), _w(32, 32), 7 + 0.05 * torch.randn(32), torch.randn(32, 16)

    def run():
        scores = F.linear(x, gate).sigmoid()
        b = bias if fixed else bias.to(BF16)  # culprit
        ids = (scores + b).topk(4).indices
        return (experts[ids] * scores.gather(1, ids)[..., None]).sum(1)

    return run


@fault("rounded_then_widened", "mm", "_to_copy", also=("cancellation",))
def token_probability_from_narrow_head(fixed):
    """The vocabulary projection is stored in bf16 before token probabilities are formed
    (AI-Hypercomputer/maxtext#5231).
    """
    h, head = (1 + torch.randn(48, 64)).to(BF16), (0.4 + 2 * _w(300, 64)).to(BF16)

    def run():
        logits = h.float() @ head.float().T if fixed else (h @ head.T).float()  # culprit
        return (logits - logits.logsumexp(-1, keepdim=True)).exp()

    return run


@fault("index_collision", "arange", "_to_copy", also=("narrowed_input", "cancellation"))
def alibi_distances(fixed):
    """ALiBi distances come from bf16 positions, so recent keys share one bias (no report)."""
    q, k, v = (torch.randn(4, n, 16).to(BF16) for n in (1, 1500, 1500))
    slopes = torch.tensor([0.5, 0.25, 0.125, 0.0625])[:, None, None]

    def run():
        pos = torch.arange(1500).to(FP32 if fixed else BF16)  # culprit
        scores = q.float() @ k.float().mT / 4 + slopes * (pos - pos[-1])
        return scores.softmax(-1).to(BF16) @ v

    return run


@fault("overflow", "_to_copy")
def token_shard_too_narrow(fixed):
    """Token ids of a 50,000-word vocabulary are packed as int16 and look up the wrong rows (no report)."""
    ids, table, head = torch.randint(50000, (4, 32)), torch.randn(50000, 8), _w(4, 8)

    def run():
        shard = ids.to(torch.int32 if fixed else torch.int16)  # culprit
        return F.linear(table[shard.long()].mean(1), head)

    return run


@fault("underflow", "exp", "cumprod", also=("overflow",))
def gated_linear_attention_decay(fixed):
    """A chunk's cumulative decay reaches zero in fp32 and keys are divided by it (no report)."""
    q, k, v = torch.randn(3, 64, 8)
    gate = F.logsigmoid(torch.randn(64) - 2)

    def run():
        total = gate.cumsum(0)
        if fixed:
            return ((q @ k.T) * (total[:, None] - total).tril().exp()).tril() @ v
        decay = total.exp()[:, None]  # culprit
        return ((q * decay) @ (k / decay).T).tril() @ v

    return run


# Reinforcement learning


@fault("cancellation", "sub", "mean", also=("rounded_then_widened",))
def group_baseline_in_reward_dtype(fixed):
    """A bf16 group mean is subtracted from nearly equal rewards (OpenRLHF/OpenRLHF#1334)."""
    rewards, logits = (3 + 0.04 * torch.randn(16, 8)).to(BF16), torch.randn(16, 8)

    def run():
        r = rewards.float() if fixed else rewards
        centred = r - r.mean(-1, keepdim=True)  # culprit
        advantage = centred / (r.std(-1, keepdim=True) + 1e-9)
        z = logits.clone().requires_grad_()
        (-(F.logsigmoid(z) * advantage).mean()).backward()
        return z.grad

    return run


@fault("rounded_then_widened", "_log_softmax", also=("cancellation",))
def actor_kl_from_narrow_log_probs(fixed):
    """The actor's log-softmax stays in bf16 and the KL penalty is mostly rounding (OpenRLHF/OpenRLHF#634)."""
    base = torch.randn(64, 500)
    new, old = (base + 0.05 * torch.randn(64, 500)).to(BF16), base.to(BF16)
    actions = torch.randint(500, (64, 1))

    def log_prob(z):
        return (z.float() if fixed else z).log_softmax(-1).gather(1, actions).float()  # culprit

    def run():
        return -0.1 * (log_prob(new) - log_prob(old))

    return run


@fault("absorbed_update", "add_", "add", also=("cancellation",))
def priority_tree_drifts(fixed):
    """An fp32 sum tree is updated by differences and keeps the error of past large priorities
    (instadeepai/flashbax#52).
    """
    stream = torch.rand(60, 16) * 0.01
    stream[:20:4] *= 3e5

    def run():
        dtype = FP64 if fixed else FP32
        leaves, parents = torch.zeros(16, dtype=dtype), torch.zeros(4, dtype=dtype)
        for new in stream.to(dtype):
            parents += (new - leaves).view(4, 4).sum(1)  # culprit
            leaves = new
        return leaves / parents.sum()

    return run


@fault("absorbed_update", "lerp_")
def polyak_target_frozen(fixed):
    """A bf16 target critic ignores most of each soft update (no report)."""
    online, obs = _w(8, 32, BF16), torch.randn(16, 32)
    start = (online + 0.3 * _w(8, 32)).to(BF16)

    def run():
        target = start.to(FP32 if fixed else BF16).clone()
        for _ in range(200):
            target.lerp_(online.to(target.dtype), 0.005)  # culprit
        return 0.99 * F.linear(obs, target.float()).amax(-1)

    return run


@fault("overflow", "sub")
def frame_difference_bonus(fixed):
    """A pixel-change reward subtracts uint8 frames, which wrap (no report)."""
    frames = (120 + 10 * torch.randn(9, 1, 24, 24)).to(torch.uint8)

    def run():
        x = frames.float() if fixed else frames
        change = (x[1:] - x[:-1]).abs()  # culprit
        return F.avg_pool2d(change.float() / 255, 4)

    return run


# Optimisers


@fault("absorbed_update", "mul_")
def decoupled_decay_does_nothing(fixed):
    """Multiplying bf16 weights by 1 - lr * decay leaves them unchanged (Nerogar/OneTrainer#996)."""
    start, grads = _w(16, 16, BF16), torch.randn(150, 16, 16).to(BF16)
    grads[:, 4:] = 0

    def run():
        p = start.to(FP32 if fixed else BF16).clone()
        for g in grads:
            p.mul_(1 - 1e-2 * 0.1)  # culprit
            p.add_(g.sign(), alpha=-1e-2)
        return p

    return run


@fault("absorbed_update", "addcmul_", "mul_")
def second_moment_never_decays(fixed):
    """A bf16 second moment with beta 0.999 never falls after gradients shrink (Nerogar/OneTrainer#1005)."""
    grads, state = (0.1 * torch.randn(300, 64)).to(BF16), (0.5 + torch.rand(64)).to(BF16)

    def run():
        v = state.to(FP32 if fixed else BF16).clone()
        for g in grads.to(v.dtype):
            v.mul_(0.999).addcmul_(g, g, value=0.001)  # culprit
        return -1e-3 * g / (v.sqrt() + 1e-8)

    return run


@fault("cancellation", "rsub", "sub", "pow", also=("narrowed_input", "rounded_then_widened"))
def bias_correction_on_device(fixed):
    """Adam's 1 - beta**step is formed in fp32 with beta very near one (no report)."""
    grads, start = torch.randn(5, 32), torch.zeros(32)

    def run():
        p, v = start.clone(), torch.zeros(32)
        for i, g in enumerate(grads, 1):
            v = 0.999999 * v + 1e-6 * g * g
            step = torch.full((), i, dtype=FP32)
            correction = -(step * math.log(0.999999)).expm1() if fixed else 1 - 0.999999**step  # culprit
            p -= 1e-3 * g / (v / correction).sqrt()
        return p

    return run


@fault("overflow", "pow", "sum")
def global_norm_clips_to_zero(fixed):
    """The squared norm of fp16 gradients is infinite, so clipping zeroes them (no report)."""
    net, x, y = _mlp(16, 32, 8, FP16), torch.randn(64, 16).half(), (8 + torch.randn(64, 8)).half()

    def run():
        model = copy.deepcopy(net)
        F.mse_loss(model(x).float(), y.float(), reduction="sum").backward()
        grads = [p.grad.float() if fixed else p.grad for p in model.parameters()]
        norm = torch.stack([g.pow(2).sum() for g in grads]).sum().sqrt()  # culprit
        return torch.cat([g.flatten() for g in grads]) / norm.clamp(min=1)

    return run


@fault("underflow", "pow", "mul")
def factored_moments_vanish(fixed):
    """Adafactor squares small fp16 gradients to zero before taking row and column means (no report)."""
    grad = (2e-4 * torch.randn(32, 48)).half()

    def run():
        square = (grad.float() if fixed else grad).pow(2).float() + 1e-30  # culprit
        row, column = square.mean(1, keepdim=True), square.mean(0, keepdim=True)
        return grad.float() * (row / row.mean()).rsqrt() * column.rsqrt()

    return run


# Quantisation


@fault("bad_scale", "clamp", also=("overflow",))
def bias_scale_too_small(fixed):
    """Tiny weights give a bias scale at which the int32 bias clips (microsoft/onnxruntime#22020)."""
    x, w, b = torch.randn(8, 16), _w(6, 16), torch.randn(6)
    w[:2] *= 1e-8

    def run():
        sx, sw = x.abs().max() / 127, w.abs().amax(1) / 127
        if fixed:
            sw = torch.maximum(sw, b.abs() / (sx * 2e9))
        qb = (b / (sx * sw)).round().clamp(-(2**31), 2**31 - 128).to(torch.int32)  # culprit
        return ((x / sx).round() @ (w / sw[:, None]).round().T + qb) * (sx * sw)

    return run


@fault("bad_scale", "clamp")
def range_excludes_zero(fixed):
    """The zero point of an all-positive range is clamped without widening the scale
    (Jermmy/pytorch-quantization-demo#5).
    """
    x, w = 0.25 + torch.rand(32, 32), _w(8, 32)

    def run():
        low, high = x.min(), x.max()
        scale = (high if fixed else high - low) / 255
        zero = 0 if fixed else (-low / scale).round().clamp(0, 255)  # culprit
        codes = (x / scale + zero).round().clamp(0, 255).to(torch.uint8)  # culprit
        return F.linear((codes.float() - zero) * scale, w)

    return run


@fault("bad_scale", "_to_copy", "clamp", also=("underflow",))
def amax_floor_flushes_gradients(fixed):
    """An amax floor of 1e-4 flushes tiny FP8 gradient blocks (no report)."""
    grad, x = 4e-10 * torch.randn(32, 128), torch.randn(32, 16)

    def run():
        scale = grad.abs().amax(1, keepdim=True).clamp(min=1e-20 if fixed else 1e-4) / 448  # culprit
        codes = (grad / scale).to(E4M3)  # culprit
        return (codes.float() * scale).T @ x

    return run


@fault("bad_scale", "clamp", "_to_copy", also=("overflow",))
def fused_shards_share_first_scale(fixed):
    """Fused q, k and v weights are all quantised to FP8 with the scale of q (no report)."""
    shards, x = torch.stack([_w(16, 32) * s for s in (1, 1.3, 2.5)]), torch.randn(8, 32)

    def run():
        scales = shards.abs().amax((1, 2)) / 448
        scale = scales.max() if fixed else scales[0]
        codes = (shards.flatten(0, 1) / scale).clamp(-448, 448).to(E4M3)  # culprit
        return F.linear(x, codes.float()) * scale

    return run


@fault("bad_scale", "round", also=("underflow",))
def depthwise_filters_one_scale(fixed):
    """One int8 scale for folded depthwise filters rounds the small channels to zero (no report)."""
    gain = torch.logspace(-2.5, 1, 8)[:, None, None, None]
    w, x = torch.randn(8, 1, 3, 3) * gain, torch.randn(2, 8, 10, 10)

    def run():
        scale = (w.abs().amax((1, 2, 3), keepdim=True) if fixed else w.abs().max()) / 127
        codes = (w / scale).round().clamp(-127, 127).to(torch.int8)  # culprit
        return F.conv2d(x, codes * scale, groups=8) / gain[:, 0]

    return run


@fault("overflow", "reciprocal", "div", "mul", also=("bad_scale",))
def inverse_scale_in_half(fixed):
    """The reciprocal of a small fp16 quantisation scale is infinite (pytorch/ao#1770)."""
    x, w = torch.randn(16, 64), _w(8, 64)
    x[:4] *= 3e-4
    x = x.half()

    def run():
        scale = (x.float() if fixed else x).abs().amax(1, keepdim=True) / 127
        codes = (x * scale.reciprocal()).round().clamp(-127, 127)  # culprit
        return F.linear(F.normalize(codes.float() * scale.float()), w)

    return run


# Vision


@fault("overflow", "sum")
def dice_over_large_image(fixed):
    """The fp16 pixel sums of a soft Dice score are infinite (qubvel-org/segmentation_models.pytorch#463)."""
    mask = (torch.rand(2, 320, 320) < 0.45).half()
    logits = (4 * mask - 2 + torch.randn(2, 320, 320)).half()

    def run():
        p = (logits.float() if fixed else logits).sigmoid()
        return 1 - 2 * ((p * mask).sum((1, 2)) / (p + mask).sum((1, 2)))  # culprit

    return run


@fault("index_collision", "arange", "_to_copy", also=("narrowed_input",))
def box_mask_grid(fixed):
    """A pixel grid in the boxes' fp16 merges columns beyond 2048 (kornia/kornia#4336)."""
    left = 2048 + 2 * torch.randint(1000, (24, 1))
    left, right, row = left.half(), (left + 10).half(), torch.rand(4096, 3)

    def run():
        xs = torch.arange(4096, dtype=FP32 if fixed else FP16)  # culprit
        return ((xs >= left) & (xs <= right)).float() @ row

    return run


@fault("overflow", "mm")
def byte_mask_iou(fixed):
    """The intersection of uint8 masks is a uint8 product (ultralytics/ultralytics#15783)."""
    a, b = (torch.rand(2, 5, 1600) < 0.5).to(torch.uint8)

    def run():
        x, y = (a.float(), b.float()) if fixed else (a, b)
        shared = x @ y.T  # culprit
        return shared / (x.sum(1)[:, None] + y.sum(1) - shared + 1e-7)

    return run


@fault("narrowed_input", "_to_copy", also=("index_collision",))
def flow_warp_grid(fixed):
    """A warp's sampling grid is cast to the features' bf16 (no report)."""
    features = F.avg_pool2d(torch.randn(1, 3, 12, 204), 5, 1).to(BF16)
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 3, 8, 200], align_corners=True)
    flow = 0.01 * torch.randn(1, 8, 200, 2)

    def run():
        where = grid + flow
        if not fixed:
            where = where.to(BF16)  # culprit
        return F.grid_sample(features.float(), where.float(), align_corners=True).to(BF16)

    return run


@fault("cancellation", "rsub", "sub", "sigmoid", also=("rounded_then_widened",))
def focal_loss_hard_negatives(fixed):
    """One minus a bf16 sigmoid misstates the focal loss of confident false positives (no report)."""
    logits = (3.5 + 2.4 * torch.rand(128)).to(BF16)

    def run():
        p = logits.sigmoid()  # culprit
        log_miss = F.logsigmoid(-logits) if fixed else (1 - p).log()  # culprit
        return -0.75 * p.square() * log_miss

    return run


# Audio


@fault("overflow", "add", "sum")
def stereo_downmix(fixed):
    """Loud int16 channels are summed in int16 before onset detection (CPJKU/SuperFlux#1)."""
    pcm = (19000 * (0.07 * torch.arange(2048)).sin() + 500 * torch.randn(2, 2048)).to(torch.int16)

    def run():
        mono = pcm.sum(0, dtype=torch.int32 if fixed else torch.int16) / 2  # culprit
        return torch.fft.rfft(mono.view(8, 256) / 32768).abs().diff(dim=0).relu().sum(1)

    return run


@fault("overflow", "pow", "mul")
def frame_energy_of_pcm(fixed):
    """Frame RMS squares int16 samples in their own type (librosa/librosa#1656)."""
    pcm = (75 * torch.randn(4096)).to(torch.int16)

    def run():
        frames = (pcm.float() if fixed else pcm).unfold(0, 256, 128)
        return frames.pow(2).float().mean(1).sqrt()  # culprit

    return run


@fault("overflow", "_to_copy", also=("bad_scale",))
def full_scale_sample_clicks(fixed):
    """A peak-normalised sample of 1.0 times 32768 wraps in int16 (microsoft/VibeVoice#281)."""
    wave = torch.randn(8000)
    wave[100] = 5

    def run():
        pcm = (wave / wave.abs().max() * (32767 if fixed else 32768)).to(torch.int16)  # culprit
        return pcm.float() / 32768

    return run


@fault("underflow", "pow", "_to_copy", "mul")
def quiet_bins_to_decibels(fixed):
    """Quiet spectral magnitudes square to zero in fp16 before the decibel scale
    (adobe-research/convmelspec#3; mechanism inferred).
    """
    magnitude = (torch.logspace(0, -4, 64) * (0.5 + torch.rand(20, 64))).half()

    def run():
        power = (magnitude.float() if fixed else magnitude).pow(2)  # culprit
        return 10 * (power.float() + 1e-10).log10()

    return run


@fault("rounded_then_widened", "_to_copy", also=("narrowed_input", "index_collision"))
def excitation_phase_stored_narrow(fixed):
    """An accumulated phase is stored in bf16 before its sine is taken (tenstorrent/tt-xla#5332)."""
    f0, conv = 110 + 5 * torch.rand(1, 1, 1200), nn.Conv1d(1, 4, 5, bias=False)

    def run():
        phase = (f0 / 24000).cumsum(-1) * (2 * math.pi)
        if not fixed:
            phase = phase.to(BF16)  # culprit
        return conv(phase.float().sin()).detach()

    return run


# Diffusion


@fault("narrowed_input", "_to_copy", also=("cancellation",))
def add_noise_adds_none(fixed):
    """Cumulative alphas cast to bf16 are one at early steps, so no noise is added
    (huggingface/diffusers#9004).
    """
    alphas = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    x, noise = (0.1 * torch.randn(12, 64)).to(BF16), torch.randn(12, 64).to(BF16)

    def run():
        a = (alphas if fixed else alphas.to(BF16))[:12, None]  # culprit
        return a.sqrt().to(BF16) * x + (1 - a).sqrt().to(BF16) * noise  # culprit

    return run


@fault("index_collision", "_to_copy", "argmin", also=("narrowed_input",))
def schedule_lookup_ties(fixed):
    """Neighbouring bf16 timesteps coincide, so a lookup finds the wrong sigma (review of
    Comfy-Org/ComfyUI#16001; adapted to a weighted loss).
    """
    s = torch.linspace(1, 0, 121)
    sigmas, errors = 12 * s / (1 + 11 * s), torch.randn(24, 16)

    def run():
        timesteps = (sigmas * 1000).to(FP32 if fixed else BF16)  # culprit
        index = (timesteps[1:25, None] - timesteps).abs().argmin(1)  # culprit
        sigma = sigmas[index]
        return (1 - sigma) / sigma * errors.square().mean(1)

    return run


@fault("narrowed_input", "_to_copy", "mul", also=("rounded_then_widened",))
def sigma_cast_before_scaling(fixed):
    """Sigma is cast to bf16 and then scaled to a timestep (Tencent-Hunyuan/UniRL#438)."""
    sigma, net = torch.rand(10), _mlp(64, 32, 16, BF16)
    freqs = (-math.log(10000) * torch.arange(32) / 32).exp()

    def run():
        t = (sigma if fixed else sigma.to(BF16)) * 1000  # culprit
        angle = t.float()[:, None] * freqs
        return net(torch.cat([angle.cos(), angle.sin()], -1).to(BF16)).detach()

    return run


@fault("absorbed_update", "sub_")
def shadow_weights_in_half(fixed):
    """An fp16 EMA of a denoiser rounds its updates away (d8ahazard/sd_dreambooth_extension#1417)."""
    start, drift, x = _w(16, 32, FP16), 0.2 * _w(16, 32), torch.randn(8, 32)
    live = (start + drift).half()

    def run():
        shadow = start.to(FP32 if fixed else FP16).clone()
        for _ in range(400):
            shadow.sub_(0.001 * (shadow - live))  # culprit
        return F.linear(x, shadow.float())

    return run


@fault("overflow", "convolution")
def decoder_activations_exceed_half(fixed):
    """A VAE decoder's convolution leaves fp16's range just before a group norm (no report)."""
    x, w = (5000 * torch.randn(1, 8, 8, 8)).half(), (0.6 * torch.randn(8, 8, 3, 3)).half()

    def run():
        dtype = FP32 if fixed else FP16
        h = F.conv2d(x.to(dtype), w.to(dtype), padding=1)  # culprit
        return F.silu(F.group_norm(h, 4))

    return run


# Graphs


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def node_ids_as_features(fixed):
    """Node ids near 67 million are stored among fp32 features and merge (awslabs/graphstorm#704)."""
    ids, table = 67_000_000 + torch.randperm(200)[:64], torch.randn(208, 8)

    def run():
        stored = ids if fixed else ids.to(FP32)  # culprit
        return table[stored.long() - 67_000_000]

    return run


@fault("absorbed_update", "add_", "add")
def hub_neighbour_sum(fixed):
    """A sparse product sums a hub's neighbours one by one in fp16 (dmlc/dgl#4674)."""
    messages, w = (0.6 + 0.02 * torch.rand(1100, 16)).half(), _w(4, 16)

    def run():
        total = torch.zeros(16, dtype=FP32 if fixed else FP16)
        for message in messages.unbind():
            total += message  # culprit
        return F.linear(total.float() / 1100, w)

    return run


@fault("absorbed_update", "index_add_")
def scatter_mean_count(fixed):
    """The fp16 counts and sums of a scatter mean stop growing (rusty1s/pytorch_scatter#269)."""
    x, graph = (0.3 + torch.randn(9000)).half(), torch.randint(3, (9000,))

    def run():
        src = x.float() if fixed else x
        total = src.new_zeros(3).index_add_(0, graph, src)  # culprit
        count = src.new_zeros(3).index_add_(0, graph, torch.ones_like(src))  # culprit
        return total / count

    return run


# Metrics


@fault("cancellation", "sub")
def streaming_r2(fixed):
    """R2's total sum of squares is a difference of fp32 running sums (pytorch/ignite#3836)."""
    y = 400 + torch.randn(8, 64, 6)
    prediction = y + 0.7 * torch.randn(8, 64, 6)

    def run():
        first = second = residual = 0
        for p, t in zip(prediction, y.double() if fixed else y, strict=True):
            first, second = first + t.sum(0), second + t.square().sum(0)
            residual = residual + (p - t).square().sum(0)
        return 1 - residual / (second - first.square() / 512)  # culprit

    return run


@fault("index_collision", "sigmoid", also=("rounded_then_widened", "absorbed_update"))
def outlier_scores_saturate(fixed):
    """Large outlier scores pass through a sigmoid and tie before AUROC (kkirchheim/pytorch-ood#144)."""
    known, unknown = 17 + 2 * torch.randn(100), 20 + 2 * torch.randn(100)

    def run():
        a, b = (known / 100, unknown / 100) if fixed else (known.sigmoid(), unknown.sigmoid())  # culprit
        return (b[:, None] > a).float().mean() + 0.5 * (b[:, None] == a).float().mean()

    return run


@fault("overflow", "mul")
def matthews_products(fixed):
    """The product of int32 confusion counts wraps and flips the correlation (haifengl/smile#879)."""
    batches = (torch.tensor([5000, 500, 500, 5000]) + torch.randint(50, (10, 4))).int()

    def run():
        tp, fp, fn, tn = batches.sum(0, dtype=torch.int64 if fixed else torch.int32)
        numerator = tp * tn - fp * fn  # culprit
        return numerator / torch.stack([tp + fp, tp + fn, tn + fp, tn + fn]).float().sqrt().prod()

    return run


@fault("cancellation", "sub", "avg_pool2d", also=("rounded_then_widened",))
def ssim_of_bright_patches(fixed):
    """SSIM's local variances are differences of fp16 moments (no report)."""
    a = (0.8 + 0.02 * torch.randn(1, 1, 32, 32)).half()
    b = (a + 0.02 * torch.randn(1, 1, 32, 32)).half()

    def run():
        x, y = (a.float(), b.float()) if fixed else (a, b)
        mx, my, xx, yy, xy = (F.avg_pool2d(t, 7, 1) for t in (x, y, x * x, y * y, x * y))  # culprit
        vx, vy, cov = xx - mx * mx, yy - my * my, xy - mx * my  # culprit
        return (2 * mx * my + 1e-4) / (mx * mx + my * my + 1e-4) * (2 * cov + 9e-4) / (vx + vy + 9e-4)

    return run


# Scientific code


@fault("narrowed_input", "_to_copy", also=("cancellation",))
def energies_cast_before_reference(fixed):
    """Total energies are cast to fp32 before the reference is subtracted (torchmd/torchmd-net#275)."""
    energy, x, w = -59455 + 0.2 * torch.randn(32, dtype=FP64), torch.randn(32, 8), 0.05 * _w(1, 8)

    def run():
        target = (energy + 59455).float() if fixed else energy.float() + 59455  # culprit
        p = w.clone().requires_grad_()
        F.mse_loss(F.linear(x, p)[:, 0], target).backward()
        return p.grad

    return run


@fault("absorbed_update", "add", also=("cancellation", "rounded_then_widened"))
def self_energy_shift(fixed):
    """Large self energies are added to a network's fp32 output and blur conformer energies
    (aiqm/torchani#199).
    """
    features, net, shift = torch.randn(16, 12, 8), _mlp(8, 16, 1), torch.full((16,), -2300.5)

    def run():
        energy = 0.01 * net(features).sum((1, 2)).detach()
        total = (energy.double() if fixed else energy) + shift  # culprit
        return 627.5 * (total - total[0])  # culprit

    return run


@fault("cancellation", "rsub", "sub", "exp")
def nested_sampling_shells(fixed):
    """A prior shell's volume is one minus the exponential of a tiny shrinkage (handley-lab/blackjax#61)."""
    shrink, log_like = -(0.2 + torch.rand(200)) * 4e-6, torch.randn(200)

    def run():
        shell = -shrink.expm1() if fixed else 1 - shrink.exp()  # culprit
        return (shrink.cumsum(0) + shell.log() + log_like).softmax(0)

    return run


@fault("cancellation", "sub")
def particle_cell_spread(fixed):
    """A cell's weighted momentum spread is E[x^2] - E[x]^2 in fp32 (review of
    berceanu/openPMD-resampler#3).
    """
    p, weight, cell = 2000 + 8 * torch.randn(600), torch.rand(600), torch.randint(12, (600,))

    def average(v):
        return torch.zeros(12).index_add_(0, cell, weight * v) / torch.zeros(12).index_add_(0, cell, weight)

    def run():
        mean = average(p)
        var = average((p - mean[cell]).square()) if fixed else average(p * p) - mean * mean  # culprit
        return var.clamp_min(0).sqrt()

    return run


@fault("underflow", "prod")
def sequence_likelihood_product(fixed):
    """A mixture's site likelihoods are multiplied in fp32 and vanish for some sequences (no report)."""
    sites = 0.05 + 0.3 * torch.rand(16, 3, 61)

    def run():
        log_like = sites.log().sum(-1) if fixed else sites.prod(-1).log()  # culprit
        return log_like.logsumexp(-1) - math.log(3)

    return run


# Healthy programs


@healthy
def bf16_encoder_block():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True).to(BF16)
    x = torch.randn(2, 12, 32).to(BF16)
    return lambda: layer(x).detach()


@healthy
def half_conv_classifier():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU6(), nn.AdaptiveAvgPool2d(2)).half()
    image, head = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8), _w(5, 32, FP16)
    return lambda: F.linear(net((image / 127.5 - 1).half()).flatten(1), head).softmax(-1).detach()


@healthy
def master_weight_training():
    net, x, y = _mlp(16, 32, 4), torch.randn(64, 16), torch.randint(4, (64,))

    def run():
        model = copy.deepcopy(net)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(4):
            optimiser.zero_grad()
            with torch.autocast("cpu", dtype=BF16):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimiser.step()
        return model[2].weight.detach()

    return run


@healthy
def clipped_policy_objective():
    old, advantage = -3 * torch.rand(128), torch.randn(128)
    new = old + 0.3 * torch.randn(128)

    def run():
        z = new.clone().requires_grad_()
        ratio = (z - old).exp()
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()).backward()
        return z.grad

    return run


@healthy
def blockwise_fp8_weights():
    w, x = _w(32, 128) * torch.logspace(-3, 1, 32)[:, None], torch.randn(8, 128)

    def run():
        blocks = w.view(32, 4, 32)
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return F.linear(x, ((blocks / scale).clamp(-448, 448).to(E4M3).float() * scale).flatten(1))

    return run


@healthy
def integer_matmul_with_wide_accumulator():
    x, w = torch.randn(8, 64), _w(16, 64)

    def run():
        sx, sw = x.abs().amax(1, keepdim=True) / 127, w.abs().amax(1, keepdim=True) / 127
        a, b = (x / sx).round().to(torch.int8), (w / sw).round().to(torch.int8)
        return (a.int() @ b.int().T) * sx * sw.T

    return run


@healthy
def spatial_hash_encoding():
    cells, table = torch.randint(2048, (64, 3), dtype=torch.int32), torch.randn(4096, 4).half()

    def run():
        key = (cells[:, 0] * 73856093) ^ (cells[:, 1] * 19349663) ^ (cells[:, 2] * 83492791)
        return table[(key & 4095).long()]

    return run


@healthy
def wide_router_narrow_experts():
    x, gate, experts = torch.randn(32, 16).to(BF16), _w(8, 16), (torch.randn(8, 16, 16) / 4).to(BF16)

    def run():
        top, ids = F.linear(x.float(), gate).topk(2)
        out = torch.einsum("tkoi,ti->tko", experts[ids], x)
        return x + (out * top.softmax(-1).to(BF16)[..., None]).sum(1)

    return run


@healthy
def conjugate_gradient_solve():
    m, b = _w(24, 24), torch.randn(24)
    a = m @ m.T + 2 * torch.eye(24)

    def run():
        x, r, p = torch.zeros(24), b, b
        for _ in range(12):
            step = (r @ r) / (p @ a @ p)
            x, nxt = x + step * p, r - step * (a @ p)
            p, r = nxt + (nxt @ nxt) / (r @ r) * p, nxt
        return x, b - a @ x

    return run


@healthy
def compensated_bf16_sum():
    steps = (1e-3 * (1 + torch.rand(200, 16))).to(BF16)

    def run():
        total, carry = torch.ones(16, dtype=BF16), torch.zeros(16, dtype=BF16)
        for step in steps:
            y = step - carry
            new = total + y
            carry, total = (new - total) - y, new
        return total

    return run


@healthy
def log_spectrum_with_dynamic_range():
    pcm = (9000 * (0.3 * torch.arange(4096)).sin() + 30 * torch.randn(4096)).to(torch.int16)

    def run():
        power = (
            torch.stft(pcm / 32768, 256, window=torch.hann_window(256), return_complex=True).abs().square()
        )
        level = power.clamp(min=1e-10).log10()
        return ((torch.maximum(level, level.max() - 8) + 4) / 4).half()

    return run


@healthy
def guided_sampler_with_wide_latents():
    net, start, prompt = _mlp(16, 32, 16, BF16), torch.randn(4, 16), torch.randn(4, 16)

    def run():
        x = start
        for _ in range(10):
            free, guided = net(torch.stack([x, x + prompt]).to(BF16)).detach().float()
            x = x - 0.1 * (free + 3 * (guided - free))
        return x.clamp(-1, 1)

    return run


@healthy
def low_degree_graph_convolution():
    x, w = torch.randn(64, 16).half(), _w(8, 16, FP16)
    source, target = torch.randint(64, (2, 256))

    def run():
        degree = torch.bincount(target, minlength=64).clamp(min=1)
        return F.linear(x + torch.zeros_like(x).index_add_(0, target, x[source]) / degree[:, None], w).relu()

    return run


@healthy
def centred_correlation():
    a = (50 + 5 * torch.randn(512, 4)).half()
    b = (a + 3 * torch.randn(512, 4)).half()

    def run():
        x, y = a.float() - a.float().mean(0), b.float() - b.float().mean(0)
        return F.cosine_similarity(x, y, dim=0).clamp(-1, 1)

    return run


@healthy
def masked_half_attention():
    q, k, v = torch.randn(3, 2, 24, 16).half()
    future = torch.ones(24, 24, dtype=torch.bool).triu(1)
    return lambda: ((q / 4) @ k.mT).masked_fill(future, torch.finfo(FP16).min).softmax(-1) @ v
