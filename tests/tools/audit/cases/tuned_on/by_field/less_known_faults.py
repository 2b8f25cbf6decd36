"""Less famous precision faults and healthy programs. The code and the labels are model-written."""

import copy
import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault, healthy
from torch import nn

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3 = torch.float8_e4m3fn


def _mlp(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


# Language models


@fault("absorbed_update", "cumsum", also=("rounded_then_widened", "index_collision"))
def nucleus_size(fixed):
    """A bf16 cumulative probability is blind to single tail tokens (NVIDIA/Megatron-LM#7182)."""
    logits = (2.5 * torch.randn(8, 8192)).to(BF16)

    def run():
        ranked = logits.sort(-1, descending=True).values
        probs = (ranked.float() if fixed else ranked).softmax(-1)
        mass = probs.cumsum(-1)  # culprit
        dropped = (mass > 0.995).roll(1, -1)
        dropped[:, 0] = False
        return (~dropped).sum(-1)

    return run


@fault("rounded_then_widened", "_log_softmax")
def smc_particle_posterior(fixed):
    """Token log-probabilities are emitted in bf16, then summed in fp32 (genlm/genlm-backend#66)."""
    logits = (2 * torch.randn(16, 12, 512)).to(BF16)
    tokens = torch.randint(512, (16, 12, 1))
    proposal = logits.float().log_softmax(-1).gather(-1, tokens).sum((1, 2)) + 0.5 * torch.randn(16)

    def run():
        log_probs = (logits.float() if fixed else logits).log_softmax(-1)  # culprit
        target = log_probs.float().gather(-1, tokens).sum((1, 2))  # culprit
        return (target - proposal).softmax(0)

    return run


@fault("bad_scale", "_to_copy", also=("underflow",))
def fp8_attention_tail(fixed):
    """Unscaled attention weights flush in E4M3, but the normaliser counts them (ROCm/FlyDSL#1020)."""
    q, k = 0.5 * torch.randn(16, 32), torch.randn(2048, 32)
    q[:, 0], k[:, 0] = 4, 0
    k[0] = 0
    k[0, 0] = 10.5
    q, k, v = q.to(BF16), k.to(BF16), (1 + torch.randn(2048, 32)).to(BF16)
    lift = 256.0 if fixed else 1.0

    def run():
        scores = q.float() @ k.float().T / math.sqrt(32)
        weights = (scores - scores.amax(-1, keepdim=True)).exp() * lift
        total = weights.sum(-1, keepdim=True)
        codes = weights.to(E4M3)  # culprit
        return (codes.float() @ v.float() / total).to(BF16)

    return run


@fault("index_collision", "_to_copy", "mul", also=("narrowed_input", "rounded_then_widened"))
def alibi_absolute_positions(fixed):
    """Keys share a bf16 ALiBi bias (the rounding that NVIDIA/TensorRT-Model-Connect#667 describes)."""
    q = torch.randn(8, 1, 16).to(BF16)
    k, v = torch.randn(2, 8, 700, 16).to(BF16)
    slopes = (2.0 ** -torch.arange(1, 9)).view(8, 1, 1).to(BF16)

    def run():
        positions = torch.arange(k.shape[1])
        if fixed:
            bias = slopes.float() * (positions - positions[-1])
        else:
            places = positions.to(BF16)  # culprit
            bias = slopes * places  # culprit
        scores = q.float() @ k.float().mT / 4 + bias.float()
        return scores.softmax(-1).to(BF16) @ v

    return run


# Reinforcement learning


@fault("cancellation", "sub", "exp")
def reverse_kl_estimate(fixed):
    """exp(d) - d - 1 loses the KL between nearby policies in fp32 (unslothai/unsloth-zoo#1240)."""
    reference = -3 * torch.rand(8, 48)
    policy = reference + 0.002 * torch.randn(8, 48)
    mask = torch.arange(48) < torch.randint(24, 49, (8, 1))

    def run():
        delta = reference - policy
        kl = delta.expm1() - delta if fixed else delta.exp() - delta - 1  # culprit
        return 0.04 * kl * mask / mask.sum(-1, keepdim=True)

    return run


@fault("overflow", "add_", "add")
def observation_normaliser_steps(fixed):
    """An int32 step count passes 2^31 (Unity-Technologies/ml-agents#4605; mechanism inferred)."""
    steps = torch.tensor(2**31 - 700, dtype=torch.int64 if fixed else torch.int32)
    centre, spread = torch.randn(6), 0.5 + torch.rand(6)
    squares = spread.square() * steps
    batches = centre + spread * torch.randn(4, 256, 6)
    actor = _mlp(6, 16, 2)

    @torch.no_grad()
    def run():
        count, actions = steps.clone(), []
        for batch in batches:
            count += len(batch)  # culprit
            variance = (squares + (batch - centre).square().sum(0)) / count
            actions.append(actor(((batch - centre) / variance.sqrt()).clamp(-5, 5)))
        return torch.stack(actions)

    return run


@fault("absorbed_update", "index_add_", also=("cancellation",))
def replay_sum_tree(fixed):
    """An fp32 sum tree that is updated by differences drifts from its leaves (instadeepai/flashbax#52)."""
    order = torch.randperm(256).view(8, 32)
    rounds = torch.stack([scale * torch.rand(8, 32) for scale in (200, 5, 0.01)])

    def run():
        tree = torch.zeros(512, dtype=FP64 if fixed else FP32)
        for priorities in rounds:
            for slots, new in zip(order, priorities.to(tree.dtype), strict=True):
                nodes = slots + 256
                change = new - tree[nodes]
                tree[nodes] = new
                for _ in range(8):
                    nodes = nodes // 2
                    tree.index_add_(0, nodes, change)  # culprit
        return (tree[256:] / tree[1]).float()

    return run


@fault("rounded_then_widened", "addmm", also=("cancellation",))
def critic_head_advantages(fixed):
    """Values near 40 leave a bf16 head before the fp32 temporal differences (no report)."""
    features = torch.randn(33, 8, 32).tanh().to(BF16)
    head = nn.Linear(32, 1)
    nn.init.constant_(head.bias, 40.0)
    head = head.to(BF16).to(FP32 if fixed else BF16)
    rewards = 0.4 + 0.3 * torch.randn(32, 8)

    @torch.no_grad()
    def run():
        values = head(features.to(head.weight.dtype)).float().squeeze(-1)  # culprit
        running, advantages = torch.zeros(8), []
        for t in reversed(range(32)):
            running = rewards[t] + 0.99 * values[t + 1] - values[t] + 0.99 * 0.95 * running
            advantages.append(running)
        return torch.stack(advantages[::-1])

    return run


# Optimisers


@fault("absorbed_update", "mul_")
def weight_decay_skipped(fixed):
    """The Adam step is compensated, but decay multiplies bf16 weights by 0.999 (Nerogar/OneTrainer#996)."""
    start = torch.randn(16, 32).to(BF16)
    grads = torch.randn(60, 16, 32).to(BF16)

    def run():
        weight = start.clone()
        first, second, carry = (torch.zeros(16, 32) for _ in range(3))
        for step, grad in enumerate(grads, 1):
            first.lerp_(grad.float(), 0.1)
            second.lerp_(grad.float().square(), 0.01)
            update = first / (1 - 0.9**step) / ((second / (1 - 0.99**step)).sqrt() + 1e-8)
            if fixed:
                update += 0.1 * weight.float()
            else:
                weight.mul_(1 - 0.01 * 0.1)  # culprit
            wanted = weight.float() + carry - 0.01 * update
            weight.copy_(wanted)
            carry = wanted - weight.float()
        return weight

    return run


@fault("narrowed_input", "_to_copy")
def adam_betas_in_bf16(fixed):
    """Adam's betas reach the kernel in bf16, which changes its horizon (tenstorrent/tt-metal#55935)."""
    betas = torch.tensor([0.9, 0.998])
    grads = 0.1 + 0.1 * torch.randn(120, 8, 8)
    resumed = torch.full((8, 8), 1.0)

    def run():
        beta1, beta2 = betas if fixed else betas.to(BF16).float()  # culprit
        moved, first, second = torch.zeros(8, 8), torch.zeros(8, 8), resumed
        for grad in grads:
            first = beta1 * first + (1 - beta1) * grad
            second = beta2 * second + (1 - beta2) * grad * grad
            moved.addcdiv_(first, second.sqrt() + 1e-8, value=-1e-3)
        return moved

    return run


@fault("overflow", "pow")
def sharded_gradient_clip(fixed):
    """Each shard's fp16 gradient norm is squared before the reduction (facebookresearch/fairscale#263)."""
    model = _mlp(16, 32, 4).to(FP16)
    x, y = torch.randn(64, 16).to(FP16), (2 + torch.randn(64, 4)).to(FP16)

    def run():
        loss = F.mse_loss(model(x).float(), y.float()) * 512
        grads = torch.autograd.grad(loss, list(model.parameters()))
        total = 0
        for shard in (grads[:2], grads[2:]):
            local = torch.stack([(g.float() if fixed else g).norm() for g in shard]).norm()
            total = total + local**2  # culprit
        factor = (512 / (total.sqrt() + 1e-6)).clamp(max=1)
        return torch.cat([(g * factor).flatten() for g in grads])

    return run


@fault("rounded_then_widened", "mm")
def shampoo_factor(fixed):
    """Shampoo's Gram matrix is formed in bf16 and decomposed in fp32 (no report)."""
    left, right = torch.linalg.qr(torch.randn(16, 16)).Q, torch.linalg.qr(torch.randn(64, 16)).Q
    grad = (left * torch.logspace(0, -1.7, 16) @ right.T).to(BF16)

    def run():
        g = grad.float() if fixed else grad
        factor = (g @ g.T).float()  # culprit
        values, basis = torch.linalg.eigh(factor + 1e-4 * torch.eye(16))
        root = basis * values.abs().rsqrt() @ basis.T
        return -0.01 * root @ grad.float()

    return run


# Quantisation


@fault("bad_scale", "clamp", also=("overflow",))
def int32_bias_of_dead_channels(fixed):
    """Tiny weights give a bias scale at which the bias is clipped to int32 (microsoft/onnxruntime#22020)."""
    x, weight, bias = torch.randn(16, 32), 0.2 * torch.randn(24, 32), torch.randn(24)
    weight[::8] *= 1e-7

    def run():
        x_scale, w_scale = x.abs().max() / 127, weight.abs().amax(1) / 127
        if fixed:
            w_scale = torch.maximum(w_scale, 1.01 * bias.abs() / (x_scale * 2**31))
        x_codes = (x / x_scale).round().to(torch.int8)
        w_codes = (weight / w_scale[:, None]).round().to(torch.int8)
        b_scale = x_scale * w_scale
        b_levels = (bias.double() / b_scale).round()
        b_codes = b_levels.clamp(-(2**31), 2**31 - 1).to(torch.int32)  # culprit
        return (x_codes.long() @ w_codes.long().T + b_codes) * b_scale

    return run


@fault("bad_scale", "clamp", "round", "_to_copy", also=("overflow",))
def mxfp8_nearest_exponent(fixed):
    """A power-of-two block scale is rounded to nearest, so block maxima saturate (ml-explore/mlx#4353)."""
    x, weight = torch.randn(32, 128), 0.02 * torch.distributions.Laplace(0.0, 1.0).sample((64, 128))

    def run():
        blocks = weight.view(64, 4, 32)
        exponent = (blocks.abs().amax(-1, keepdim=True) / 448).log2()
        scale = (exponent.ceil() if fixed else exponent.round()).exp2()  # culprit
        codes = (blocks / scale).clamp(-448, 448).to(E4M3)  # culprit
        return F.linear(x, (codes.float() * scale).flatten(1))

    return run


@fault("bad_scale", "clamp", also=("overflow",))
def one_signed_groups(fixed):
    """A range that leaves out zero needs a zero point outside uint8 (openvinotoolkit/nncf#4074)."""
    x, weight = torch.randn(16, 64), 0.1 * torch.randn(32, 64)
    weight[::8, :16] = 0.15 + 0.1 * torch.rand(4, 16)

    def run():
        groups = weight.view(32, 4, 16)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        if fixed:
            low, high = low.clamp(max=0), high.clamp(min=0)
        scale = (high - low) / 255
        zero = (-low / scale).round().clamp(0, 255)  # culprit
        codes = ((groups / scale).round() + zero).clamp(0, 255).to(torch.uint8)  # culprit
        return F.linear(x, ((codes - zero) * scale).flatten(1))

    return run


@fault("underflow", "mul", also=("bad_scale", "rounded_then_widened"))
def q8_block_scale_product(fixed):
    """Two fp16 block scales are multiplied before they are widened (ikawrakow/ik_llama.cpp#2498)."""
    w_codes = torch.randint(-127, 128, (48, 8, 32), dtype=torch.int8)
    x_codes = torch.randint(-127, 128, (8, 32), dtype=torch.int8)
    w_scales = (2e-4 + 3e-4 * torch.rand(48, 8)).to(FP16)
    x_scales = (7e-5 + 3e-4 * torch.rand(8)).to(FP16)

    def run():
        dots = (w_codes.int() * x_codes.int()).sum(-1)
        scales = w_scales.float() * x_scales.float() if fixed else w_scales * x_scales  # culprit
        return (dots * scales.float()).sum(-1)

    return run


# Vision


@fault("narrowed_input", "_to_copy", also=("index_collision",))
def flow_warp_grid(fixed):
    """A sampling grid is cast to the features' bf16 (tenstorrent/tt-metal#28001)."""
    features = F.interpolate(torch.randn(1, 4, 6, 40), (24, 160), mode="bicubic").to(BF16)
    flow = 1.5 * torch.randn(1, 24, 160, 2)

    def run():
        rows, columns = torch.meshgrid(torch.arange(24), torch.arange(160), indexing="ij")
        pixels = torch.stack([columns, rows], -1) + flow
        grid = 2 * pixels / torch.tensor([159, 23]) - 1
        source = features.float() if fixed else features
        grid = grid.to(source.dtype)  # culprit
        return F.grid_sample(source.float(), grid.float(), align_corners=True).to(BF16)

    return run


@fault("underflow", "add", "div", also=("absorbed_update",))
def saturation_of_black_pixels(fixed):
    """The guard of 1e-8 is zero in fp16, so letterbox pixels get NaN saturation (kornia/kornia#4560)."""
    image = F.pad(torch.rand(2, 3, 20, 32), (0, 0, 2, 2)).to(FP16)

    def run():
        value = image.amax(1)
        chroma = value - image.amin(1)
        divisor = torch.where(value == 0, 1.0, value) if fixed else value + 1e-8  # culprit
        saturation = chroma / divisor  # culprit
        return torch.stack([(1.2 * saturation).clamp(0, 1), value], 1)

    return run


@fault("overflow", "sum")
def dice_cardinality(fixed):
    """A large class's pixels sum past fp16's range (qubvel-org/segmentation_models.pytorch#463)."""
    labels = (torch.rand(1, 256, 256) > 0.75).long() * torch.randint(1, 3, (1, 256, 256))
    target = F.one_hot(labels, 3).permute(0, 3, 1, 2).to(FP16)
    logits = (3 * target + torch.randn(1, 3, 256, 256)).to(FP16)

    def run():
        probs = (logits.float() if fixed else logits).softmax(1)
        overlap = (probs * target).sum((0, 2, 3))
        cardinality = (probs + target).sum((0, 2, 3))  # culprit
        return 1 - 2 * (overlap / cardinality.clamp_min(1e-4))

    return run


@fault("rounded_then_widened", "convolution", "mul", "sub", also=("cancellation",))
def ssim_moments(fixed):
    """SSIM's local moments are stored in bf16 (Lightning-AI/torchmetrics#1290; mechanism inferred)."""
    clean = 0.3 + 0.12 * F.interpolate(torch.randn(2, 1, 10, 10), (32, 32), mode="bilinear")
    a, b = clean.to(BF16), (clean + 0.04 * torch.randn_like(clean)).to(BF16)
    taps = torch.tensor([1.0, 4, 6, 4, 1]) / 16
    window = torch.outer(taps, taps)[None, None]

    def run():
        x, y = (a.float(), b.float()) if fixed else (a, b)
        stacked = torch.cat([x, y, x * x, y * y, x * y])  # culprit
        mx, my, xx, yy, xy = F.conv2d(stacked, window.to(x.dtype)).float().chunk(5)  # culprit
        vx, vy, cov = xx - mx * mx, yy - my * my, xy - mx * my  # culprit
        luminance = (2 * mx * my + 1e-4) / (mx * mx + my * my + 1e-4)
        return luminance * (2 * cov + 9e-4) / (vx + vy + 9e-4)

    return run


# Audio


@fault("overflow", "pow", "mul")
def pcm_frame_energy(fixed):
    """int16 samples are squared in int16, and the louder ones wrap (librosa/librosa#1656)."""
    envelope = 20 + 70 * torch.hann_window(8000)
    pcm = (envelope * torch.randn(8000)).round().to(torch.int16)

    def run():
        frames = (pcm.float() if fixed else pcm).unfold(0, 400, 160)
        power = frames**2  # culprit
        return power.float().mean(-1).sqrt() / 32768

    return run


@fault("cancellation", "sub", "cumsum", also=("absorbed_update", "rounded_then_widened"))
def integrate_and_fire(fixed):
    """Tokens are differences of long fp32 prefix sums (after modelscope/FunASR#1811)."""
    alphas = 0.2 + 0.5 * torch.rand(150_000)
    hidden = 0.5 + torch.randn(150_000, 2)

    def run():
        a, h = (alphas.double(), hidden.double()) if fixed else (alphas, hidden)
        level = a.cumsum(0)  # culprit
        integral = (a[:, None] * h).cumsum(0)  # culprit
        whole = level.floor()
        fires = (whole[1:] > whole[:-1]).nonzero()[:, 0] + 1
        excess = level[fires] - whole[fires]  # culprit
        edges = integral[fires] - excess[:, None] * h[fires]  # culprit
        return (edges[1:] - edges[:-1]).float()  # culprit

    return run


@fault("narrowed_input", "_to_copy")
def iir_coefficients(fixed):
    """A fourth-order low-pass takes its coefficients as fp32 (WebAudio/web-audio-api#631)."""
    angle = 2 * math.pi * 450 / 44100
    alpha, cos = math.sin(angle) / math.sqrt(2), math.cos(angle)
    g, a1, a2 = (1 - cos) / 2 / (1 + alpha), -2 * cos / (1 + alpha), (1 - alpha) / (1 + alpha)
    feedforward = [g * g * n for n in (1, 4, 6, 4, 1)]
    feedback = [1, 2 * a1, 2 * a2 + a1 * a1, 2 * a1 * a2, a2 * a2]
    design = torch.tensor([feedforward, feedback], dtype=FP64)
    wave = 0.3 * torch.randn(2, 2048)

    def run():
        coefficients = design if fixed else design.float()  # culprit
        top, bottom = torch.fft.rfft(coefficients.double(), 4096)
        spectrum = torch.fft.rfft(wave.double(), 4096) * top / bottom
        return torch.fft.irfft(spectrum)[:, :2048].float()

    return run


@fault("underflow", "pow", "mul")
def quiet_power_spectrum(fixed):
    """A quiet fp16 spectrum squares to zero (adobe-research/convmelspec#3; mechanism inferred)."""
    wave = (torch.logspace(-1.3, -2.9, 4096) * torch.randn(1, 1, 4096)).to(FP16)
    phase = 2 * math.pi * torch.arange(1, 65)[:, None] * torch.arange(128) / 128
    kernels = (torch.cat([phase.cos(), phase.sin()]) * torch.hann_window(128) / 64)[:, None].to(FP16)

    def run():
        spectrum = F.conv1d(wave, kernels, stride=64)[0]
        real, imaginary = (spectrum.float() if fixed else spectrum).chunk(2)
        power = real**2 + imaginary**2  # culprit
        bands = power.float().view(16, 4, -1).mean(1)
        return 10 * (bands + 1e-10).log10()

    return run


# Diffusion


@fault("narrowed_input", "_to_copy", "rsub", also=("cancellation",))
def add_noise_early_steps(fixed):
    """Cumulative alphas are cast to the latents' bf16, where the first are 1 (huggingface/diffusers#9004)."""
    schedule = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    latents, noise = (0.6 * torch.randn(16, 4, 8, 8)).to(BF16), torch.randn(16, 4, 8, 8).to(BF16)
    timesteps = torch.randint(20, (16,))

    def run():
        alphas = schedule if fixed else schedule.to(latents.dtype)  # culprit
        signal = alphas[timesteps].view(-1, 1, 1, 1)
        sigma = (1 - signal).sqrt()  # culprit
        return (signal.sqrt() * latents + sigma * noise).to(latents.dtype)

    return run


@fault("index_collision", "_to_copy", "mul", "argmin", also=("narrowed_input",))
def scheduler_step_lookup(fixed):
    """Timesteps merge in bf16, and the lookup finds the wrong step (review of Comfy-Org/ComfyUI#16001)."""
    noise, net = torch.randn(8, 16), _mlp(16, 32, 16)
    base = torch.linspace(1, 0, 121)
    schedule = 12 * base / (1 + 11 * base)

    @torch.no_grad()
    def run():
        sigmas = schedule if fixed else schedule.to(BF16)  # culprit
        timesteps = sigmas[:-1] * 1000  # culprit
        x = noise
        for t in timesteps:
            index = int((timesteps - t).abs().argmin())  # culprit
            x = x + (sigmas[index + 1] - sigmas[index]).float() * (x + net(x))
        return x

    return run


@fault("absorbed_update", "lerp_", "_foreach_lerp_")
def ema_in_weight_dtype(fixed):
    """An average of the weights is kept in 16 bits and stops (d8ahazard/sd_dreambooth_extension#1417)."""
    initial = nn.Linear(16, 16, bias=False).to(BF16).float()
    clean, noise = torch.randn(2, 64, 16)
    noisy = 0.6 * clean + 0.8 * noise

    def run():
        model = copy.deepcopy(initial)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.2)
        average = model.weight.detach().to(FP32 if fixed else BF16, copy=True)
        for _ in range(80):
            optimiser.zero_grad()
            F.mse_loss(model(noisy), noise).backward()
            optimiser.step()
            average.lerp_(model.weight.detach().to(average.dtype), 0.001)  # culprit
        return average

    return run


@fault("index_collision", "lt", "_to_copy", also=("narrowed_input",))
def denoising_mask_threshold(fixed):
    """A time just below 1 ties with a bf16 mask, so the first step is skipped (NVlabs/Sana#424)."""
    latents, net = torch.randn(12, 16), _mlp(16, 32, 16)
    conditioned = (torch.arange(12) < 2)[:, None].to(FP32 if fixed else BF16)
    base = torch.linspace(1, 0, 9)
    sigmas = 3 * base / (1 + 2 * base)

    @torch.no_grad()
    def run():
        x = latents
        for i in range(8):
            moving = sigmas[i] - 1e-6 < 1 - conditioned  # culprit
            x = torch.where(moving, x + (sigmas[i + 1] - sigmas[i]) * (x + net(x)), x)
        return x

    return run


# Graphs


@fault("absorbed_update", "index_add_")
def scatter_mean_of_hubs(fixed):
    """A hub's fp16 degree stops at 2048, which inflates its mean (rusty1s/pytorch_scatter#269)."""
    target = torch.cat([torch.zeros(2400, dtype=torch.long), torch.arange(1, 16).repeat(40)])
    messages = (0.5 + torch.randn(3000, 8)).to(FP16)

    def run():
        dtype = FP32 if fixed else messages.dtype
        total = torch.zeros(16, 8).index_add_(0, target, messages.float())
        degree = torch.zeros(16, dtype=dtype)
        degree.index_add_(0, target, torch.ones(3000, dtype=dtype))  # culprit
        return (total / degree.clamp(min=1)[:, None]).to(FP16)

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def node_ids_as_features(fixed):
    """Node ids near 67 million travel as an fp32 feature, and merge (awslabs/graphstorm#704)."""
    offset = 67_000_000
    ids = offset + torch.randperm(500)[:96]
    table, edges = nn.Embedding(512, 8), torch.randint(96, (2, 300))

    @torch.no_grad()
    def run():
        store = {"id": ids if fixed else ids.to(FP32)}  # culprit
        states = table(store["id"].long() - offset)
        return states.index_add(0, edges[1], states[edges[0]], alpha=0.25)

    return run


@fault("overflow", "sum")
def int8_adjacency_degree(fixed):
    """Rows of an int8 adjacency matrix are summed in int8 (pik-copan/pyunicorn#53)."""
    links = torch.rand(200, 200) < 0.05
    links[:3] = torch.rand(3, 200) < 0.8
    adjacency = (links | links.T | torch.eye(200, dtype=torch.bool)).to(torch.int8)
    signal = 1 + torch.randn(200, 4)

    def run():
        degree = adjacency.sum(1, dtype=torch.int32 if fixed else adjacency.dtype)  # culprit
        walk = adjacency.float() / degree[:, None]
        x = signal
        for _ in range(3):
            x = 0.85 * walk @ x + 0.15 * signal
        return x

    return run


@fault("underflow", "exp")
def edge_softmax_global_max(fixed):
    """One maximum for all edges empties some neighbourhoods (JuliaGraphs/GraphNeuralNetworks.jl#244)."""
    source, target = torch.randint(40, (160,)), torch.arange(40).repeat(4)
    states, left, right = torch.randn(40, 8), 2 * torch.randn(40), 2 * torch.randn(40)
    right[7] = 104

    def run():
        scores = F.leaky_relu(left[source] + right[target], 0.2)
        if fixed:
            peak = torch.zeros(40).scatter_reduce(0, target, scores, "amax", include_self=False)[target]
        else:
            peak = scores.max()
        weights = (scores - peak).exp()  # culprit
        total = torch.zeros(40).index_add(0, target, weights)
        attention = weights / torch.where(total > 0, total, 1.0)[target]
        return torch.zeros(40, 8).index_add(0, target, attention[:, None] * states[source])

    return run


# Metrics


@fault("overflow", "mul")
def matthews_denominator(fixed):
    """The product of two covariances of counts passes int64 (scikit-learn/scikit-learn#9622)."""
    truth = torch.randint(2, (100_000,))
    guess = torch.where(torch.rand(100_000) < 0.1, 1 - truth, truth)

    def run():
        matrix = torch.bincount(2 * truth + guess, minlength=4).view(2, 2)
        if fixed:
            matrix = matrix.double()
        actual, predicted, n = matrix.sum(1), matrix.sum(0), matrix.sum()
        shared = matrix.trace() * n - (actual * predicted).sum()
        spread_a, spread_p = n * n - (actual * actual).sum(), n * n - (predicted * predicted).sum()
        product = spread_a * spread_p  # culprit
        return shared / product.double().sqrt()

    return run


@fault("index_collision", "sigmoid", also=("absorbed_update", "overflow", "underflow"))
def auroc_of_saturated_scores(fixed):
    """An fp32 sigmoid maps large outlier scores to 1, and they tie (kkirchheim/pytorch-ood#144)."""
    logits = torch.cat([4.5 * torch.randn(128, 56), 3.8 * torch.randn(128, 56)])

    def run():
        log_probs = logits.log_softmax(-1)
        terms = (0.1 * log_probs).exp() * (1 - log_probs.exp()) ** 0.1
        scores = terms.mean(-1) if fixed else terms.sum(-1)
        if scores.max() > 1:
            scores = scores.sigmoid()  # culprit
        known, novel = scores.chunk(2)
        return ((novel[:, None] > known).float() + 0.5 * (novel[:, None] == known)).mean()

    return run


@fault("underflow", "mul", "pow")
def pearson_of_small_values(fixed):
    """Products of small fp16 deviations vanish (Lightning-AI/torchmetrics#1922)."""
    truth = torch.randn(256, 4)
    size = torch.tensor([1e-2, 1e-3, 2e-4, 1e-4])
    preds, target = (size * (truth + torch.randn(256, 4))).to(FP16), (size * truth).to(FP16)

    def run():
        x, y = (preds.float(), target.float()) if fixed else (preds, target)
        x, y = x - x.mean(0), y - y.mean(0)
        xy, xx, yy = x * y, x * x, y * y  # culprit
        return xy.float().sum(0) / (xx.float().sum(0) * yy.float().sum(0)).sqrt()

    return run


@fault("cancellation", "sub")
def mmd_of_close_sets(fixed):
    """Three nearly equal fp32 kernel means are combined into a small discrepancy (gchq/coreax#855)."""
    data = torch.randn(128, 2)
    candidates = data + 0.03 * torch.randn(6, 128, 2)

    def kernel_mean(a, b):
        distances = (a[..., :, None, :] - b[..., None, :, :]).square().sum(-1)
        return (-distances / 8).exp().mean((-1, -2))

    def run():
        x, y = (data.double(), candidates.double()) if fixed else (data, candidates)
        within, across = kernel_mean(x, x) + kernel_mean(y, y), kernel_mean(x, y)
        squared = within - 2 * across  # culprit
        return squared.sqrt().float()

    return run


# Scientific code


@fault("narrowed_input", "_to_copy", "sub", also=("cancellation",))
def total_energy_labels(fixed):
    """Total energies are cast to fp32 before the atoms' references are removed (torchmd/torchmd-net#275)."""
    references = torch.tensor([-13.6131, -1029.8631, -1485.3025, -2042.6112], dtype=FP64)
    species = torch.randint(4, (32, 48))
    energies = references[species].sum(1) + 0.2 * torch.randn(32, dtype=FP64)
    descriptors, model = torch.randn(32, 48, 8), _mlp(8, 16, 1)

    def run():
        offsets = references[species].sum(1)
        if fixed:
            labels = (energies - offsets).float()
        else:
            totals, offsets = energies.float(), offsets.float()  # culprit
            labels = totals - offsets  # culprit
        loss = F.mse_loss(model(descriptors).mean((1, 2)), labels)
        return torch.autograd.grad(loss, model[0].weight)[0]

    return run


@fault("cancellation", "sub", "lgamma")
def negative_binomial_large_theta(fixed):
    """Log-gammas of a large dispersion are subtracted in fp32 (cellarium-ai/cellarium-ml#171)."""
    mean = 1 + 8 * torch.rand(32, 24)
    counts, theta = torch.poisson(mean), torch.logspace(3.5, 4.7, 24)

    def run():
        if fixed:
            ratio = (counts + theta - 0.5) * (counts / theta).log1p() - counts
        else:
            ratio = (counts + theta).lgamma() - theta.lgamma() - counts * theta.log()  # culprit
        tail = (counts + theta) * (mean / theta).log1p()
        return ratio + counts * mean.log() - (counts + 1).lgamma() - tail

    return run


@fault("underflow", "prod")
def flow_jacobian_product(fixed):
    """A coupling cell takes the log of a product of 112 slopes (ndeutschmann/zunis#28)."""
    context, points = torch.randn(24, 16), torch.rand(24, 112)
    conditioner = nn.Linear(16, 112 * 8)

    @torch.no_grad()
    def run():
        heights = (2.6 * conditioner(context)).view(24, 112, 8).softmax(-1) * 8
        slopes = heights.gather(-1, (points * 8).long()[..., None]).squeeze(-1)
        if fixed:
            return slopes.log().sum(-1)
        return slopes.prod(-1).log()  # culprit

    return run


@fault("absorbed_update", "add_", "add")
def simulation_clock(fixed):
    """An fp32 clock rounds each step of 0.3 s the same way, and the forcing drifts (erf-model/ERF#3161)."""
    column, profile = torch.zeros(24), torch.linspace(1, 0, 24)

    def run():
        time = torch.tensor(20000.0, dtype=FP64 if fixed else FP32)
        heat = column
        for _ in range(200):
            forcing = (time * (2 * math.pi / 100)).sin().float()
            heat = heat + 0.3 * (forcing * profile - 0.2 * heat)
            time += 0.3  # culprit
        return heat

    return run


# Healthy programs


@healthy
def bf16_encoder_with_padding():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, norm_first=True).to(BF16)
    x = torch.randn(3, 20, 32).to(BF16)
    padding = torch.arange(20) >= torch.tensor([[20], [13], [6]])

    def run():
        return layer(layer(x, src_key_padding_mask=padding), src_key_padding_mask=padding).detach()

    return run


@healthy
def fp16_mobile_block():
    net = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.ReLU6(),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 10),
    ).to(FP16)
    pixels = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)

    @torch.no_grad()
    def run():
        return net(((pixels.float() / 255 - 0.45) / 0.225).to(FP16))

    return run


@healthy
def loss_scaled_training():
    initial, x, labels = _mlp(16, 32, 5), torch.randn(4, 32, 16), torch.randint(5, (4, 32))

    def run():
        model = copy.deepcopy(initial)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batch, target in zip(x, labels, strict=True):
            optimiser.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                logits = model(batch)
            (F.cross_entropy(logits.float(), target) * 1024).backward()
            for parameter in model.parameters():
                parameter.grad /= 1024
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
        return model[0].weight.detach()

    return run


@healthy
def clipped_policy_gradient():
    policy, states, actions = _mlp(8, 32, 4), torch.randn(128, 8), torch.randint(4, (128, 1))
    old, returns = math.log(0.25) + 0.3 * torch.randn(128), 5 + 2 * torch.randn(128)

    def run():
        advantages = (returns - returns.mean()) / (returns.std() + 1e-8)
        ratio = (policy(states).log_softmax(-1).gather(1, actions)[:, 0] - old).exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        return torch.autograd.grad(loss, policy[0].weight)[0]

    return run


@healthy
def hashed_trigram_embedding():
    tokens, table = torch.randint(50_000, (4, 24)), torch.randn(1024, 16).to(BF16)

    def run():
        state = torch.full((4, 22), 1469598103934665603)
        for shift in range(3):
            state = (state ^ tokens[:, shift : shift + 22]) * 1099511628211
        return F.embedding((state >> 24) & 1023, table).mean(1)

    return run


@healthy
def top_two_experts():
    x, router = torch.randn(48, 32).to(BF16), 0.3 * torch.randn(6, 32)
    experts = nn.ModuleList(_mlp(32, 32, 32) for _ in range(6)).to(BF16)

    @torch.no_grad()
    def run():
        scores, chosen = F.linear(x.float(), router).topk(2)
        gates, mixed = scores.softmax(-1), torch.zeros(48, 32)
        for number, expert in enumerate(experts):
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            mixed.index_add_(0, rows, expert(x[rows]).float() * gates[rows, slots, None])
        return x + mixed.to(BF16)

    return run


@healthy
def rowwise_fp8_linear():
    x = (torch.randn(16, 64) * torch.logspace(-2, 2, 16)[:, None]).to(BF16)
    weight = (0.05 * torch.randn(32, 64)).to(BF16)

    def quantise(t):
        scale = t.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
        return (t.float() / scale).clamp(-448, 448).to(E4M3), scale

    def run():
        (a, a_scale), (b, b_scale) = quantise(x), quantise(weight)
        return (a.float() @ b.float().T * a_scale * b_scale.T).to(BF16)

    return run


@healthy
def asymmetric_int8_layer():
    x, weight = torch.randn(16, 64).relu() - 0.2, 0.1 * torch.randn(24, 64)

    def run():
        step = (x.max() - x.min()) / 255
        zero = (-x.min() / step).round()
        codes = ((x / step).round() + zero).clamp(0, 255).to(torch.uint8)
        w_step = weight.abs().amax(1) / 127
        w_codes = (weight / w_step[:, None]).round().clamp(-127, 127).to(torch.int8)
        sums = codes.int() @ w_codes.int().T - zero.int() * w_codes.sum(1)
        return sums * step * w_step

    return run


@healthy
def conjugate_gradients_to_convergence():
    factor, rhs = torch.randn(24, 96), torch.randn(24)
    system = factor @ factor.T / 96 + torch.eye(24)

    def run():
        x, residual, direction = torch.zeros(24), rhs, rhs
        for _ in range(24):
            image, before = system @ direction, residual @ residual
            step = before / (direction @ image)
            x, residual = x + step * direction, residual - step * image
            direction = residual + residual @ residual / before * direction
            if (rhs - system @ x).norm() < 1e-5 * rhs.norm():
                break
        return x

    return run


@healthy
def kahan_sgd_in_bf16():
    start = (1 + 0.1 * torch.randn(128)).to(BF16)
    grads = (1 + 0.5 * torch.randn(200, 128)).to(BF16)

    def run():
        weight, carry = start.clone(), torch.zeros_like(start)
        for grad in grads:
            carry.add_(grad, alpha=-1e-3)
            before = weight.clone()
            weight.add_(carry)
            carry.add_(before.sub_(weight))
        return weight

    return run


@healthy
def limiter_and_pcm_export():
    time = torch.arange(4000) / 16000
    wave = 0.7 * (2 * math.pi * 220 * time).sin() + 0.2 * torch.randn(2, 4000)

    def run():
        limited = (1.2 * wave).clamp(-1, 1)
        pcm = (limited * 32767).round().to(torch.int16)
        mono = (pcm[0].int() + pcm[1].int()) // 2
        return mono.float() / 32767

    return run


@healthy
def guided_ddim_with_clipping():
    net, noise, prompt = _mlp(16, 32, 16).to(FP16), torch.randn(8, 16), torch.randn(16)
    alphas = torch.linspace(0.1, 0.995, 9)

    @torch.no_grad()
    def run():
        x = noise
        for i in range(8):
            plain, prompted = net(torch.stack([x, x + prompt]).to(FP16)).float()
            eps = plain + 3 * (prompted - plain)
            clean = ((x - (1 - alphas[i]).sqrt() * eps) / alphas[i].sqrt()).clamp(-1, 1)
            x = alphas[i + 1].sqrt() * clean + (1 - alphas[i + 1]).sqrt() * eps
        return x

    return run


@healthy
def log_domain_sinkhorn():
    a, b = 2 * torch.randn(24, 2), 2 * torch.randn(24, 2)

    def run():
        kernel = -(a[:, None] - b).square().sum(-1) / 0.25
        u, v = torch.zeros(24, 1), torch.zeros(1, 24)
        for _ in range(30):
            u = -(kernel + v).logsumexp(1, keepdim=True)
            v = -(kernel + u).logsumexp(0, keepdim=True)
        return (kernel + u + v).exp() @ b

    return run


@healthy
def bf16_graph_convolution():
    edges, x = torch.randint(60, (2, 240)), torch.randn(60, 16).to(BF16)
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2)).to(BF16)

    @torch.no_grad()
    def run():
        degree = torch.bincount(edges[1], minlength=60).clamp(min=1)[:, None]
        h = x
        for layer in layers:
            gathered = torch.zeros_like(h).index_add_(0, edges[1], h[edges[0]])
            h = F.layer_norm(h + F.elu(layer(gathered / degree)), (16,))
        return h

    return run


@fault("overflow", "mul", also=("index_collision",))
def flat_edge_keys(fixed):
    """The flat index of an adjacency entry wraps in 32 bits, so edges decode wrongly (igraph/igraph#1190;
    mechanism adapted).
    """
    row, column = torch.randint(60000, (2, 200), dtype=torch.int32)
    x = torch.randn(60000, 2)

    def run():
        keys = ((row.long() if fixed else row) * 60000 + column).sort().values.long()  # culprit
        return (x[keys // 60000] * x[keys % 60000]).sum(1)

    return run
