"""Precision faults and healthy programs, many of them in quantisers and backward passes.

The code and the labels are model-written.
"""

import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault, healthy

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _leaf(x):
    return x.detach().clone().requires_grad_()


def _weight(rows, columns, dtype=FP32):
    return (torch.randn(rows, columns) / columns**0.5).to(dtype)


@fault("overflow", "sub")
def nibbles_minus_unsigned_zero(fixed):
    """Unpacked 4-bit codes lose their zero point while unsigned, and wrap (tile-ai/tilelang#2947)."""
    x, w = torch.randn(8, 32), _weight(16, 32)
    low, high = w.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    zero = (-low / step).round().to(torch.uint8)
    codes = ((w / step).round() + zero).clamp(0, 15).to(torch.uint8)
    packed = codes[:, ::2] | (codes[:, 1::2] << 4)

    def run():
        q = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        if fixed:
            q = q.float()
        centred = q - zero  # culprit
        return F.linear(x, centred * step)

    return run


@fault("bad_scale", "clamp", also=("overflow",))
def unsigned_zero_in_signed_grid(fixed):
    """A 6-bit export adds an unsigned zero point and clamps to the signed range (intel/auto-round#2273)."""
    x, w = torch.randn(8, 64), _weight(16, 64)

    def run():
        groups = w.view(16, 2, 32)
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        step = (high - low) / 63
        zero = torch.round(-low / step) - (32 if fixed else 0)
        q = torch.clamp(torch.round(groups / step) + zero, -32, 31).to(torch.int8)  # culprit
        return x @ ((q - zero) * step).flatten(1).T

    return run


@fault("overflow", "_to_copy", also=("bad_scale",))
def integer_bias_of_a_dead_channel(fixed):
    """A tiny weight scale sends the quantised bias beyond int32 (Samsung/ONE#3480)."""
    x, w, b = torch.randn(8, 32), _weight(12, 32), torch.randn(12)
    w[3] *= 1e-8

    def run():
        sx = x.abs().max() / 127
        sw = w.abs().amax(1) / 127
        if fixed:
            sw = sw.clamp(min=1e-5)
        qx, qw = (x / sx).round().int(), (w / sw[:, None]).round().int()
        qb = (b / (sx * sw)).round().to(torch.int32)  # culprit
        return ((qx @ qw.T).float() + qb) * (sx * sw)

    return run


@fault("bad_scale", "clamp", also=("overflow",))
def shared_exponent_rounded_down(fixed):
    """An MXFP8 block's power-of-two scale is rounded down, so its largest entries saturate (no report)."""
    x = torch.randn(16, 128)

    def run():
        blocks = x.view(-1, 32)
        exponent = torch.log2(blocks.abs().amax(1, keepdim=True) / 448)
        scale = torch.exp2(exponent.ceil() if fixed else exponent.floor())
        q = (blocks / scale).clamp(-448, 448).to(E4M3)  # culprit
        return (q.float() * scale).view_as(x)

    return run


@fault("bad_scale", "clamp", "clamp_")
def straight_through_with_frozen_range(fixed):
    """A 5-bit QAT activation keeps the range seen in warm-up, and clips grown activations (no report)."""
    x, w = torch.randn(32, 32), _weight(8, 32)
    warm_up = 0.3 * x.abs().max()

    def run():
        step = (x.abs().max() if fixed else warm_up) / 15
        levels = (x / step).clamp(-15, 15)  # culprit
        levels = levels + (levels.round() - levels).detach()
        p = _leaf(w)
        y = F.linear(levels * step, p)
        y.square().mean().backward()
        return y.detach()

    return run


@fault("bad_scale", "argmin", "div", also=("underflow",))
def codebook_with_one_absmax(fixed):
    """A 5-bit codebook shares one absmax with an outlier row, so other rows become zero (no report)."""
    x = torch.randn(32, 32) * 0.02
    x[5] *= 600
    book = torch.linspace(-1, 1, 31)
    book = book.sign() * book.abs() ** 1.3

    def run():
        top = x.abs().amax(1, keepdim=True) if fixed else x.abs().max()
        unit = x / top  # culprit
        codes = (unit[..., None] - book).abs().argmin(-1).to(torch.uint8)  # culprit
        return F.rms_norm(book[codes.long()] * top, (32,), eps=1e-8)

    return run


@fault("bad_scale", "_to_copy", also=("underflow",))
def unscaled_e5m2_gradient(fixed):
    """A linear layer's backward casts its incoming gradient to E5M2 with a scale of one (no report)."""
    x, w, up = torch.randn(32, 16), _weight(8, 16), torch.randn(32, 8) * 6e-6

    class Linear8(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a)
            return a @ b.T

        @staticmethod
        def backward(ctx, g):
            scale = 32768 / g.abs().max() if fixed else 1.0
            q = (g * scale).to(E5M2)  # culprit
            return None, q.float().T @ ctx.saved_tensors[0] / scale

    def run():
        p = _leaf(w)
        Linear8.apply(x, p).backward(up)  # culprit
        return p.grad

    return run


@fault("overflow", "_to_copy", also=("bad_scale",))
def kv_cache_scaled_to_128(fixed):
    """An int8 value cache maps each token's absmax to 128, which wraps when positive (no report)."""
    x, attention = torch.randn(48, 32), torch.randn(4, 48).softmax(-1)

    def run():
        gain = (127 if fixed else 128) / x.abs().amax(-1, keepdim=True)
        cache = torch.round(x * gain).to(torch.int8)  # culprit
        return attention @ (cache / gain)

    return run


@fault("bad_scale", "round", "_to_copy", also=("underflow",))
def scale_floor_flushes_adapter(fixed):
    """A floor of 1e-3 on a 7-bit scale rounds most of a small adapter to zero (no report)."""
    x, w = torch.randn(8, 32), torch.randn(16, 32) * 4e-4

    def run():
        step = (w.abs().amax(1, keepdim=True) / 63).clamp(min=1e-12 if fixed else 1e-3)
        q = (w / step).round().clamp(-64, 63).to(torch.int8)  # culprit
        return F.linear(x, q.float()) * step.T

    return run


@fault("bad_scale", "clamp", also=("overflow",))
def three_bit_zero_point_clipped(fixed):
    """A 3-bit quantiser clips its zero point for all-positive gains, and then its codes (no report)."""
    x = 1 + 0.5 * torch.rand(8, 32)

    def run():
        low, high = x.aminmax(dim=1, keepdim=True)
        step = (high - low) / 7
        zero = (-low / step).round()
        if not fixed:
            zero = zero.clamp(0, 7)  # culprit
        q = (x / step + zero).round().clamp(0, 7).to(torch.uint8)  # culprit
        return (q - zero) * step

    return run


@fault("underflow", "_to_copy", also=("bad_scale",))
def block_scales_stored_in_half(fixed):
    """The scales of an 8-bit second moment are stored in fp16, where most are zero (no report)."""
    x = (0.5 + torch.rand(16, 32)) * torch.logspace(-7, -4.5, 16)[:, None]

    def run():
        step = x.amax(1, keepdim=True) / 255
        codes = (x / step).round().to(torch.uint8)
        stored = step.to(FP32 if fixed else FP16)  # culprit
        return (codes.float() * stored.float()).sqrt()

    return run


@fault("overflow", "sum", "_to_copy")
def int16_dot_accumulator(fixed):
    """An int8 retrieval kernel sums its products in int16 (no report)."""
    x = F.normalize(torch.randn(24, 64), dim=1)

    def run():
        step = x.abs().max() / 127
        q = (x / step).round().to(torch.int16)
        dots = (q[:, None] * q[None]).sum(-1, dtype=torch.int32 if fixed else torch.int16)  # culprit
        return dots * step**2

    return run


@fault("overflow", "pow", "mul")
def frame_loudness_of_pcm(fixed):
    """int16 samples are squared for a frame's RMS (librosa/librosa#1656)."""
    pcm = (torch.randn(2048) * 90).to(torch.int16)

    def run():
        frames = (pcm.float() if fixed else pcm).unfold(0, 256, 128)
        power = frames**2  # culprit
        return power.float().mean(1).abs().sqrt()

    return run


@fault("overflow", "add")
def stereo_downmix(fixed):
    """Loud int16 channels are added before they are halved (tmick0/spectrogram#3)."""
    tone = torch.sin(torch.arange(1024) * 0.07)
    left, right = (tone * 18000).to(torch.int16), (tone * 15500).to(torch.int16)

    def run():
        mono = ((left.float() if fixed else left) + right) / 2  # culprit
        return torch.fft.rfft(mono / 32768 * torch.hann_window(1024)).abs()

    return run


@fault("overflow", "mul")
def matthews_from_int32_counts(fixed):
    """The product of two int32 counts wraps and flips the correlation (haifengl/smile#879)."""
    counts = torch.tensor([[52000, 900, 300], [49000, 7000, 800], [4000, 90, 70], [5100, 60, 40]]).int()

    def run():
        tp, tn, fp, fn = counts.long() if fixed else counts
        top = tp * tn - fp * fn  # culprit
        margins = torch.stack([tp + fp, tp + fn, tn + fp, tn + fn]).float()
        return top / margins.sqrt().prod(0)

    return run


@fault("overflow", "sub")
def stereo_view_error(fixed):
    """uint8 views are subtracted for an RMSE, and negative differences wrap (song2yu/Mono2Stereo#13)."""
    truth = torch.randint(30, 220, (4, 3, 16, 16), dtype=torch.uint8)
    made = (truth + 6 * torch.randn(truth.shape)).clamp(0, 255).to(torch.uint8)

    def run():
        gap = (made.float() if fixed else made) - truth  # culprit
        return gap.float().square().mean((1, 2, 3)).sqrt()

    return run


@fault("overflow", "mul", "add", also=("index_collision",))
def edge_keys_in_int32(fixed):
    """Edges are sorted by row * nodes + column in int32, which wraps on a large graph (no report)."""
    edges, weights = torch.randint(90000, (2, 200), dtype=torch.int32), torch.rand(200)

    def run():
        row, column = edges.long() if fixed else edges
        key = row * 90000 + column  # culprit
        return weights[key.argsort()]

    return run


@fault("overflow", "mul")
def keypoint_box_areas(fixed):
    """fp16 box areas overflow, and large objects get a keypoint similarity of one (no report)."""
    sides, miss = (60 + 300 * torch.rand(24, 2)).half(), (torch.rand(24, 17) * 30).half()

    def run():
        s = sides.float() if fixed else sides
        area = s[:, 0] * s[:, 1]  # culprit
        return torch.exp(-miss.square() / (0.01 * area[:, None])).mean(1)

    return run


@fault("overflow", "reciprocal", "atan2_backward", also=("underflow",))
def phase_loss_backward(fixed):
    """The backward of atan2 inverts a tiny squared magnitude in fp16 (pytorch/pytorch#193040)."""
    spectrum, target = (0.02 * torch.randn(2, 128)).half(), torch.randn(128).half()
    spectrum[:, :4] = 2e-3

    def run():
        p = _leaf(spectrum)
        real, imaginary = p.float() if fixed else p
        phase = torch.atan2(imaginary, real)  # culprit
        (-torch.cos(phase - target)).mean().backward()
        return p.grad

    return run


@fault("overflow", "pow", "mul")
def hand_written_ratio_backward(fixed):
    """A division's backward squares the denominator, which overflows fp32 (nntrainer/nntrainer#4336)."""
    a, b = torch.exp(42 + 2 * torch.rand(64)), torch.exp(43 + 2 * torch.rand(64))

    class Ratio(torch.autograd.Function):
        @staticmethod
        def forward(ctx, top, bottom):
            ctx.save_for_backward(top, bottom)
            return top / bottom

        @staticmethod
        def backward(ctx, g):
            top, bottom = ctx.saved_tensors
            if fixed:
                return None, -g * (top / bottom) / bottom
            return None, -g * top / bottom.pow(2)  # culprit

    def run():
        gain = _leaf(torch.zeros(64))
        Ratio.apply(a, b * gain.exp()).sum().backward()  # culprit
        return gain.grad

    return run


@fault("cancellation", "add", also=("rounded_then_widened",))
def expm1_gradient_from_output(fixed):
    """The gradient of expm1 is formed as its bf16 output plus one (tenstorrent/tt-metal#56351)."""
    x, up = (-3 - 3 * torch.rand(128)).to(BF16), torch.randn(128).to(BF16)

    def run():
        p = _leaf(x)
        y = p.exp() if fixed else torch.expm1(p)  # culprit
        y.backward(up)
        return p.grad

    return run


@fault("cancellation", "tanh_backward", also=("rounded_then_widened",))
def soft_cap_backward(fixed):
    """The backward of a bf16 soft cap takes one minus the square of a rounded tanh (no report)."""
    x, up = (64 + 32 * torch.rand(8, 32)).to(BF16), torch.randn(8, 32).to(BF16)

    def run():
        p = _leaf(x)
        capped = 32 * torch.tanh((p.float() if fixed else p) / 32)  # culprit
        (capped * up).sum().backward()
        return p.grad

    return run


@fault("absorbed_update", "embedding_dense_backward")
def token_type_gradient(fixed):
    """A two-row bf16 embedding sums thousands of gradients in its own dtype (no report)."""
    table, ids = _weight(2, 16, BF16), torch.randint(2, (3000,))
    up = (0.01 + 0.01 * torch.randn(3000, 16)).to(BF16)

    def run():
        p = _leaf(table)
        y = F.embedding(ids, p.float() if fixed else p)  # culprit
        (y * up).sum().backward()
        return p.grad

    return run


@fault("underflow", "_to_copy", "mul")
def regulariser_without_loss_scale(fixed):
    """A lightly weighted loss sends gradients below fp16's range into a half layer (no report)."""
    x, w = torch.randn(128, 32).half(), _weight(32, 32, FP16)

    def run():
        p, scale = _leaf(w), 65536.0 if fixed else 1.0
        features = F.linear(x, p).float()  # culprit
        (features.square().mean() * (5e-5 * scale)).backward()
        return p.grad.float() / scale

    return run


@fault("overflow", "mm")
def static_loss_scale_weight_gradient(fixed):
    """A static loss scale overflows the fp16 weight gradient of a value head (no report)."""
    x, w, returns = (3 + torch.randn(64, 16)).half(), _weight(1, 16, FP16), 8 + torch.randn(64, 1)

    def run():
        p, scale = _leaf(w), 128.0 if fixed else 4096.0
        value = F.linear(x, p)  # culprit
        (F.mse_loss(value.float(), returns) * scale).backward()
        return p.grad.float() / scale

    return run


@fault("underflow", "prod")
def joint_action_ratio(fixed):
    """A policy ratio multiplies many fp32 probabilities, which reach zero (no report)."""
    old = torch.rand(16, 48) * 0.2 + 0.04
    new = old * (1 + 0.02 * torch.randn(16, 48))

    def run():
        if fixed:
            return (new / old).log().sum(1).exp()
        return new.prod(1) / old.prod(1)  # culprit

    return run


@fault("underflow", "pow", "mul")
def factored_moment_in_half(fixed):
    """A factored optimiser squares small fp16 gradients, and most squares vanish (no report)."""
    grad = (torch.randn(32, 32) * 1.2e-4).half()

    def run():
        g = grad.float() if fixed else grad
        squares = (g * g).float() + 1e-30  # culprit
        rows, columns = squares.mean(1, keepdim=True), squares.mean(0)
        return g.float() * (rows / rows.mean()).rsqrt() * columns.rsqrt()

    return run


@fault("underflow", "exp")
def sinkhorn_kernel(fixed):
    """The Gibbs kernel of a far point is all zero in fp32 (no report)."""
    cost = torch.rand(12, 12) * 0.2
    cost[4] += 6

    def run():
        c = cost - cost.amin(1, keepdim=True) if fixed else cost
        kernel, v = torch.exp(-c / 0.05), torch.ones(12)  # culprit
        for _ in range(20):
            u = 1 / (kernel @ v)
            v = 1 / (kernel.T @ u)
        return u[:, None] * kernel * v

    return run


@fault("cancellation", "sub")
def narrow_lognormal_width(fixed):
    """The width of a narrow size distribution is a difference of fp32 moments (HajimeKawahara/exojax#748)."""
    radius, spread = 20 + 60 * torch.rand(32), 1.002 + 0.003 * torch.rand(32)

    def run():
        s = spread.log().square()
        mean = radius * torch.exp(3.5 * s)
        if fixed:
            return mean * torch.expm1(s).sqrt()
        return (radius**2 * torch.exp(8 * s) - mean**2).sqrt()  # culprit

    return run


@fault("cancellation", "sub", "add")
def neighbour_distances(fixed):
    """Distances to close neighbours are expanded into norms and a dot product (spotify/annoy#314)."""
    items = 0.7 + 0.002 * torch.randn(40, 8)
    query = 0.7 + 0.002 * torch.randn(8)

    def run():
        if fixed:
            return (items - query).norm(dim=1)
        squared = items.square().sum(1) + query @ query - 2 * (items @ query)  # culprit
        return squared.clamp(min=0).sqrt()

    return run


@fault("cancellation", "rsub", "sub")
def small_rotation_jacobian(fixed):
    """The SO(3) Jacobian's coefficient takes one minus the cosine of a small fp32 angle (no report)."""
    omega = torch.randn(32, 3) * 1e-3

    def run():
        angle = omega.norm(dim=1)
        top = 2 * torch.sin(angle / 2) ** 2 if fixed else 1 - angle.cos()  # culprit
        return top / angle**2

    return run


@fault("cancellation", "sub", also=("rounded_then_widened", "absorbed_update"))
def segment_pooling_by_prefix_sums(fixed):
    """Graphs are pooled as differences of one fp16 prefix sum over the batch's nodes (no report)."""
    nodes = (1 + torch.rand(1024, 8)).half()

    def run():
        prefix = F.pad((nodes.float() if fixed else nodes).cumsum(0), (0, 0, 1, 0))[::4]
        return (prefix[1:] - prefix[:-1]) / 4  # culprit

    return run


@fault("narrowed_input", "_to_copy", also=("cancellation",))
def noise_schedule_in_latent_dtype(fixed):
    """Cumulative alphas are cast to bf16, so early steps add no noise (huggingface/diffusers#9004)."""
    alphas = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)
    clean, noise = (0.2 * torch.randn(6, 64)).to(BF16), torch.randn(6, 64).to(BF16)

    def run():
        a = alphas[:6, None].to(FP32 if fixed else BF16)  # culprit
        return a.sqrt().to(BF16) * clean + (1 - a).sqrt().to(BF16) * noise

    return run


@fault("narrowed_input", "_to_copy", also=("cancellation",))
def adam_betas_in_parameter_dtype(fixed):
    """Adam's betas take the parameters' dtype, where 0.999 is one (FluxML/Optimisers.jl#215)."""
    betas, grads = torch.tensor([0.9, 0.999]), torch.randn(6, 64).to(BF16)

    def run():
        b1, b2 = betas.to(FP32 if fixed else BF16)  # culprit
        m, v, moved = torch.zeros(3, 64)
        for t, g in enumerate(grads.float(), 1):
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            moved = moved - 1e-3 * m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + 1e-8)
        return moved

    return run


@fault("narrowed_input", "_to_copy", also=("index_collision",))
def warp_grid_in_feature_dtype(fixed):
    """A sampling grid is cast to fp16 for a wide feature map (no report)."""
    image, grid = torch.randn(1, 2, 4, 512).half(), torch.rand(1, 8, 32, 2) * 1.9 - 0.95

    def run():
        where = grid.to(FP32 if fixed else FP16)  # culprit
        return F.grid_sample(image.float(), where.float(), align_corners=False)

    return run


@fault("narrowed_input", "_to_copy", also=("cancellation",))
def total_energies_as_targets(fixed):
    """Total energies are cast to fp32 before their reference is removed (no report)."""
    energy, predicted = -41000 + 0.2 * torch.randn(32, dtype=FP64), 0.1 * torch.randn(32)

    def run():
        target = (energy + 41000).float() if fixed else energy.float() + 41000  # culprit
        p = _leaf(predicted)
        F.mse_loss(p, target).backward()
        return p.grad

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def node_ids_as_features(fixed):
    """Node ids beyond 2**24 are stored as fp32 features and merge (awslabs/graphstorm#704)."""
    ids, table = 67_000_000 + torch.randperm(120), torch.randn(128, 8)

    def run():
        stored = ids if fixed else ids.to(FP32)  # culprit
        return table[stored.long() - 67_000_000]

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def flow_step_lookup(fixed):
    """bf16 timesteps merge, and the nearest-step lookup takes the wrong one (Comfy-Org/ComfyUI#16001)."""
    base = torch.linspace(1, 0.01, 121)
    sigmas = 8 * base / (1 + 7 * base)
    signal = torch.randn(121, 8)

    def run():
        steps = (sigmas * 1000).to(FP32 if fixed else BF16)  # culprit
        return signal[(steps[:, None] - steps).abs().argmin(1)]

    return run


@fault("index_collision", "sigmoid", also=("rounded_then_widened",))
def auroc_of_saturated_scores(fixed):
    """A bf16 sigmoid ties confident scores before they are ranked for an AUROC (no report)."""
    positive, negative = (7.5 + torch.randn(64)).to(BF16), (6 + torch.randn(64)).to(BF16)

    def run():
        logits = torch.stack([positive, negative])
        a, b = (logits.float() if fixed else logits).sigmoid()  # culprit
        return ((a[:, None] > b).float() + 0.5 * (a[:, None] == b)).mean()

    return run


@fault("absorbed_update", "add_", "lerp_")
def target_network_stalls(fixed):
    """A bf16 target network loses its Polyak updates (no report)."""
    start = _weight(16, 16, BF16)
    online = (start + 0.06 * torch.randn(16, 16)).to(BF16)

    def run():
        target = start.to(FP32 if fixed else BF16, copy=True)
        for _ in range(150):
            target.lerp_(online.to(target.dtype), 0.005)  # culprit
        return target

    return run


@fault("absorbed_update", "add", "add_")
def simulation_clock(fixed):
    """An fp32 clock advances by a step close to its own spacing, and the forcing drifts (no report)."""
    start, dt = 1000 + 20 * torch.rand(8), torch.full((8,), 0.0013)

    def run():
        t = start.double() if fixed else start
        for _ in range(200):
            t = t + dt  # culprit
        return torch.sin(math.pi * (t - start))

    return run


@fault("absorbed_update", "add", "add_")
def beam_scores_in_bf16(fixed):
    """A long hypothesis's bf16 score stops counting likely tokens (no report)."""
    steps = (-0.1 * torch.rand(120, 4)).to(BF16)
    steps[:10] -= 2

    def run():
        score = torch.zeros(4, dtype=FP32 if fixed else BF16)
        for logp in steps:
            score = score + logp  # culprit
        return score / 120**0.6

    return run


@fault("rounded_then_widened", "mm")
def contrastive_similarities(fixed):
    """bf16 cosine similarities are widened and then divided by a small temperature (no report)."""
    centre = torch.randn(64)
    a, b = F.normalize(centre + 0.35 * torch.randn(2, 24, 64), dim=-1).to(BF16)

    def run():
        similarity = a.float() @ b.float().T if fixed else (a @ b.T).float()  # culprit
        return (similarity / 0.01).softmax(1)

    return run


@fault("rounded_then_widened", "sum", also=("cancellation",))
def sequence_ratio_from_bf16_sums(fixed):
    """Sequence log-probabilities are summed in bf16 and widened for an importance ratio (no report)."""
    old = (-2 * torch.rand(16, 96)).to(BF16)
    new = (old + 0.02 * torch.randn(16, 96)).to(BF16)

    def run():
        totals = torch.stack([new, old]).sum(-1, dtype=FP32 if fixed else BF16).float()  # culprit
        return (totals[0] - totals[1]).exp()

    return run


@fault("rounded_then_widened", "mul", "mm", also=("narrowed_input",))
def fourier_features_of_rays(fixed):
    """Random Fourier angles are formed in fp16 and widened for the sine (no report)."""
    points, bands = torch.rand(64, 3).half(), (torch.randn(3, 16) * 150).half()

    def run():
        angle = points.float() @ bands.float() if fixed else (points @ bands).float()  # culprit
        return torch.cat([angle.sin(), angle.cos()], 1)

    return run


@healthy
def packed_int4_layer():
    x, w = torch.randn(8, 64), _weight(16, 64)

    def run():
        g = w.view(-1, 16)
        low, high = g.aminmax(dim=1, keepdim=True)
        step = (high - low) / 15
        q = ((g - low) / step).round().clamp(0, 15).to(torch.uint8)
        packed = q[:, ::2] | (q[:, 1::2] << 4)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        return x @ (codes * step + low).view_as(w).T

    return run


@healthy
def tiled_fp8_weights():
    x, w = torch.randn(8, 64), _weight(32, 64)

    def run():
        tiles = w.view(2, 16, 4, 16)
        scale = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
        q = (tiles / scale).clamp(-448, 448).to(E4M3)
        return x @ (q.float() * scale).view_as(w).T

    return run


@healthy
def six_bit_qat_step():
    x, w, y = torch.randn(32, 32), _weight(8, 32), torch.randn(32, 8)

    def run():
        p = _leaf(w)
        step = p.detach().abs().amax(1, keepdim=True) / 31
        q = p + ((p / step).round().clamp(-32, 31) * step - p).detach()
        F.mse_loss(F.linear(x, q), y).backward()
        return p.grad

    return run


@healthy
def mu_law_round_trip():
    x = 0.8 * torch.sin(torch.arange(1024) * 0.05)

    def run():
        codes = ((x.sign() * torch.log1p(255 * x.abs()) / math.log(256) + 1) * 127.5).round().to(torch.uint8)
        y = codes / 127.5 - 1
        return y.sign() * torch.expm1(y.abs() * math.log(256)) / 255

    return run


@healthy
def spatial_hash_lookup():
    cells, table = torch.randint(2048, (128, 3), dtype=torch.int32), torch.randn(1024, 4)

    def run():
        mixed = cells[:, 0] * 73856093 ^ cells[:, 1] * 19349663 ^ cells[:, 2] * 83492791
        return table[(mixed & 1023).long()]

    return run


@healthy
def clipped_policy_step():
    x, w, advantage = torch.randn(64, 16), _weight(4, 16), torch.randn(64, 4)
    old = (x @ w.T + 0.3 * torch.randn(64, 4)).log_softmax(1)

    def run():
        p = _leaf(w)
        ratio = ((x @ p.T).log_softmax(1) - old).exp()
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)).mean().backward()
        return p.grad

    return run


@healthy
def half_convolution_block():
    x = torch.randn(2, 4, 12, 12).half()
    net = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.Hardswish()).half()

    def run():
        with torch.no_grad():
            return net(x)

    return run


@healthy
def bf16_gated_block_backward():
    x, up, down = torch.randn(16, 32).to(BF16), _weight(128, 32, BF16), _weight(32, 64, BF16)

    def run():
        p = _leaf(up)
        gate, value = F.linear(F.rms_norm(x, (32,), eps=1e-6), p).chunk(2, -1)
        (x + F.linear(F.silu(gate) * value, down)).float().square().mean().backward()
        return p.grad

    return run


@healthy
def conjugate_gradients():
    m, b = _weight(24, 24), torch.randn(24)
    a = m @ m.T + 2 * torch.eye(24)

    def run():
        x, r, d = torch.zeros(24), b, b
        for _ in range(12):
            ad, size = a @ d, r @ r
            step = size / (d @ ad)
            x, r = x + step * d, r - step * ad
            d = r + (r @ r) / size * d
        return x

    return run


@healthy
def compensated_bf16_descent():
    start, updates = torch.randn(64).to(BF16), (1e-3 + 1e-3 * torch.randn(60, 64)).to(BF16)

    def run():
        p, carry = start, torch.zeros_like(start)
        for u in updates:
            carry = carry + u
            moved = p + carry
            p, carry = moved, carry + (p - moved)
        return p

    return run


@healthy
def normalised_graph_convolution():
    x, w, edges = torch.randn(48, 16).half(), _weight(16, 16, FP16), torch.randint(48, (2, 200))

    def run():
        source, sink = edges
        degree = torch.bincount(sink, minlength=48).clamp(min=1)
        total = torch.zeros(48, 16).index_add(0, sink, F.linear(x, w)[source].float())
        return (total / degree[:, None]).relu().half()

    return run


@healthy
def euler_sampler_to_pixels():
    noise, w, sigmas = torch.randn(8, 32), _weight(32, 32, BF16), torch.linspace(1, 0, 13)

    def run():
        x = noise
        for i in range(12):
            x = x + (sigmas[i + 1] - sigmas[i]) * F.linear(x.to(BF16), w).tanh().float()
        return ((x / 6 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)

    return run


@healthy
def log_spectrum_with_floor():
    pcm = (4000 * torch.sin(torch.arange(2048) * 0.2) + 20 * torch.randn(2048)).to(torch.int16)

    def run():
        power = torch.fft.rfft((pcm / 32768).unfold(0, 128, 64) * torch.hann_window(128)).abs().square()
        level = power.clamp(min=1e-10).log10()
        return torch.maximum(level, level.max() - 6)

    return run


@healthy
def nucleus_filter():
    logits = (4 * torch.randn(4, 256)).half()

    def run():
        ranked = logits.float().sort(descending=True).values
        p = ranked.softmax(-1)
        return ranked.masked_fill(p.cumsum(-1) - p > 0.9, -math.inf).softmax(-1)

    return run


@healthy
def decayed_returns():
    rewards, alive = torch.randn(100, 8), (torch.rand(100, 8) > 0.05).float()

    def run():
        total, out = torch.zeros(8), []
        for t in reversed(range(100)):
            total = rewards[t] + 0.97 * alive[t] * total
            out.append(total)
        returns = torch.stack(out)
        return (returns - returns.mean()) / (returns.std() + 1e-8)

    return run
