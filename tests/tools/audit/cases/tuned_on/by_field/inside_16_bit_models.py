"""Precision faults and healthy programs inside 16-bit models. The code and the labels are model-written."""

import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault, healthy

BF, HF, SP, DP = torch.bfloat16, torch.float16, torch.float32, torch.float64
U8, I16, I32, E4 = torch.uint8, torch.int16, torch.int32, torch.float8_e4m3fn


def _r(dt, *shape, s=1.0):
    return (torch.randn(*shape) * s).bfloat16().to(dt)


def _w(dt, rows, cols=32, s=1.0):
    return _r(dt, rows, cols, s=s / cols**0.5)


def _norm(x):
    return F.layer_norm(x, x.shape[-1:])


def _mlp(dt, n=32, out=32):
    up, down = _w(dt, 48, n), _w(dt, out, 48)
    return lambda x: F.linear(F.gelu(F.linear(x, up)), down)


def _block(dt):
    qkv, proj, mlp = _w(dt, 96), _w(dt, 32), _mlp(dt)

    def forward(x):
        q, k, v = F.linear(_norm(x), qkv).chunk(3, -1)
        x = x + F.linear((q @ k.mT / 32**0.5).softmax(-1) @ v, proj)
        return x + mlp(_norm(x))

    return forward


def _encoder(dt, *shape):
    x, block = _r(dt, *shape, 32), _block(dt)
    return lambda: _norm(block(x))


def _convs(dt, cin, cout):
    a, b = _r(dt, 8, cin, 3, 3, s=0.3), _r(dt, cout, 8, 3, 3, s=0.12)
    return lambda x: F.conv2d(F.silu(F.conv2d(x, a, padding=1)), b, padding=1)


@fault("overflow", "add")
def detector_union_of_large_boxes(fixed):
    """Two fp16 areas fit but their sum does not, so the largest boxes get IoU 0 (pytorch/vision#3383)."""
    enc, w, size = _encoder(HF, 64), _w(HF, 2, s=0.1), torch.linspace(20, 205, 64).round().to(HF)[:, None]

    def run():
        wh = (size * F.linear(enc(), w).exp()).to(SP if fixed else HF)
        inter = torch.minimum(wh, size).prod(-1)
        union = wh.prod(-1) + size[:, 0].to(wh.dtype).square() - inter  # culprit
        return inter / union

    return run


@fault("overflow", "sum", "add")
def loud_stereo_downmix(fixed):
    """The int16 sum of two channels wraps on the loudest samples (corrscope/corrscope#63)."""
    pcm, block = (torch.randn(2048, 1) * 6500 + torch.randn(2048, 2) * 500).short(), _block(BF)

    def run():
        mono = pcm.sum(-1, dtype=I32 if fixed else I16)  # culprit
        return block((mono.to(SP) / 16384).to(BF).view(64, 32))

    return run


@fault("overflow", "mul")
def depth_contrast_stretch(fixed):
    """An int16 stretch multiplies before it divides and wraps on far pixels (numpy/numpy#10782)."""
    depth, net = torch.randint(0, 140, (1, 1, 24, 24)).to(I16), _convs(BF, 1, 4)

    def run():
        d = depth.to(SP) if fixed else depth
        stretched = (d - d.min()) * 255  # culprit
        return net((stretched.to(SP) / (d.max() - d.min()) / 255).to(BF))

    return run


@fault("overflow", "mul")
def brightness_in_percent(fixed):
    """An integer brightness wraps the highlights of a dark uint8 frame (LCAV/LenslessPiCam#173)."""
    img, net = torch.randint(0, 4, (1, 3, 24, 24)).to(U8), _convs(HF, 3, 3)
    img[..., 4:8, 4:8] = 9

    def run():
        lit = (img.to(SP) if fixed else img) * 80  # culprit
        return net((lit.to(SP) / 100).to(HF)).sigmoid()

    return run


@fault("overflow", "__lshift__", "bitwise_left_shift", also=("index_collision",))
def colour_mask_to_instance(fixed):
    """Shifting a uint8 colour channel drops it, merging instances (open-edge-platform/datumaro#317)."""
    enc, table, rgb = _encoder(BF, 64), _r(BF, 512, 32), torch.randint(0, 200, (64, 2)).to(U8)
    rgb[:, 1] = torch.arange(64) > 55
    mlp = _mlp(BF)

    def run():
        c = rgb.long() if fixed else rgb
        ids = c[:, 0] + (c[:, 1] << 8)  # culprit
        return mlp(enc() + table[ids.long()])

    return run


@fault("overflow", "exp")
def gate_gradient_behind_where(fixed):
    """A hand-written ELU's unused branch overflows and makes some gradients NaN (no report)."""
    enc, w, mlp = _encoder(HF, 32), _w(HF, 32, s=4), _mlp(HF)

    def run():
        h = F.linear(enc(), w).requires_grad_()
        y = F.elu(h) if fixed else torch.where(h > 0, h, h.exp() - 1)  # culprit
        return torch.autograd.grad(mlp(y).square().sum() / 16, h)[0]

    return run


@fault("overflow", "sum")
def masked_pooling_of_long_documents(fixed):
    """The fp16 token sum of an outlier channel overflows in the longest document (no report)."""
    enc, bias = _encoder(HF, 4, 192), torch.zeros(32).to(HF)
    bias[3] = 400
    mask = (torch.arange(192) < torch.tensor([40, 90, 120, 192])[:, None])[..., None]

    def run():
        total = ((enc() + bias) * mask).sum(1, dtype=SP if fixed else HF)  # culprit
        return F.normalize((total / mask.sum(1)).to(HF), dim=-1)

    return run


@fault("overflow", "cumsum")
def duration_offsets_in_samples(fixed):
    """Sample offsets of the last phonemes wrap in int16 (no report)."""
    enc, mlp, frames = _encoder(BF, 48), _mlp(BF), torch.randint(2, 5, (48,)) * 256

    def run():
        ends = frames.cumsum(0, dtype=I32 if fixed else I16)  # culprit
        return mlp(enc() + (ends.to(SP) / 24000).to(BF)[:, None])

    return run


@fault("underflow", "add")
def tied_candidates_normalised(fixed):
    """The 1e-8 guard is zero in fp16, so a group of tied candidates is NaN (lightonai/pylate#239)."""
    docs, block, q = _r(HF, 8, 4, 6, 32), _block(HF), _r(HF, 5, 32)
    docs[2] = docs[2, 0].clone()

    def run():
        s = (F.normalize(block(docs), dim=-1) @ q.T).amax(2).sum(-1).to(SP if fixed else HF)
        low, high = s.aminmax(dim=1, keepdim=True)
        return ((s - low) / (high - low + 1e-8)).log_softmax(-1)  # culprit

    return run


@fault("underflow", "add", "mul", "pow")
def rmsprop_with_dead_units(fixed):
    """RMSProp's epsilon vanishes in fp16 where the gradient is zero (google-deepmind/optax#1784)."""
    enc, w0, y, live = _encoder(HF, 32), _w(HF, 16), _r(HF, 32, 16), torch.arange(16) > 1

    def run():
        h, w, nu = enc(), w0.clone().requires_grad_(), 0
        for _ in range(3):
            g = torch.autograd.grad(((F.linear(h, w) - y) * live).square().sum(), w)[0].to(
                SP if fixed else HF
            )
            nu = 0.9 * nu + 0.1 * g * g  # culprit
            step = g * (nu + 1e-8).rsqrt()  # culprit
            w = (w - 0.003 * step).to(HF).detach().requires_grad_()
        return w.detach()

    return run


@fault("underflow", "add", "clamp", "clamp_min")
def empty_sentence_embedding(fixed):
    """The norm's guard is zero in fp16, so empty sentences are NaN (MinishLab/model2vec#369)."""
    table, ids, mlp = _r(HF, 50, 32), torch.randint(1, 50, (24, 6)), _mlp(HF)
    table[0], ids[::9] = 0, 0

    def run():
        e = mlp(table[ids]).mean(1).to(SP if fixed else HF)
        return (e / (e.norm(dim=-1, keepdim=True) + 1e-32)).to(HF)  # culprit

    return run


@fault("underflow", "prod")
def canary_sequence_probability(fixed):
    """Long products of fp32 probabilities are 0 (microsoft/responsible-ai-toolbox-privacy#6)."""
    enc, w, ids = _encoder(BF, 12, 24), _w(BF, 128), torch.randint(128, (12, 24, 1))
    pad = torch.arange(24) >= torch.tensor([8] * 5 + [12] * 5 + [24] * 2)[:, None]

    def run():
        p = F.linear(enc(), w).to(SP).softmax(-1).gather(-1, ids)[..., 0].masked_fill(pad, 1)
        return p.log().sum(-1) if fixed else p.prod(-1).log()  # culprit

    return run


@fault("underflow", "exp")
def equivalent_action_log_prob(fixed):
    """Summing unlikely equivalent actions as probabilities gives log 0 (recursionpharma/gflownet#48)."""
    enc, w = _encoder(HF, 32), _w(HF, 32, s=4.5)

    def run():
        lp = F.linear(enc(), w).log_softmax(-1).view(32, 16, 2)
        return lp.logsumexp(-1) if fixed else lp.exp().sum(-1).log()  # culprit

    return run


@fault("underflow", "pow", "mul")
def quiet_frames_gain_control(fixed):
    """Squares of quiet fp16 frames are zero, so gain control overshoots on them (no report)."""
    wave, mlp = _r(HF, 48, 32, s=0.125), _mlp(HF)
    wave[::8] = (wave[::8] / 2048).half()

    def run():
        power = wave.to(SP if fixed else HF).square().mean(-1, keepdim=True)  # culprit
        return mlp((wave / (power.sqrt() + 1e-5)).to(HF))

    return run


@fault("absorbed_update", "embedding_dense_backward")
def frequent_token_gradient(fixed):
    """The most frequent token's bf16 gradient row stops growing (tenstorrent/tt-metal#53386)."""
    table, ids, block, y = _r(BF, 40, 32), torch.randint(40, (64, 32)), _block(BF), _r(BF, 32)
    ids[:, 12:] = 0

    def run():
        t = table.to(SP if fixed else BF).clone().requires_grad_()
        h = F.embedding(ids, t).to(BF)  # culprit
        return torch.autograd.grad(F.mse_loss(block(h).to(SP), y.to(SP).expand(64, 32, 32)), t)[0]

    return run


@fault("absorbed_update", "index_put", "index_put_")
def weighted_score_histogram(fixed):
    """A sequential scatter stalls in the busiest bin; reported in fp32 (jax-ml/jax#18440)."""
    enc, w, bins = _encoder(BF, 32, 32), _w(BF, 1), torch.randint(16, (1024,))
    bins[:700] = 5

    def run():
        p = F.linear(enc(), w).sigmoid().flatten().to(SP if fixed else BF)
        return p.new_zeros(16).index_put((bins,), p, accumulate=True)  # culprit

    return run


@fault("absorbed_update", "add")
def streaming_feature_centre(fixed):
    """A row-by-row bf16 sum stalls in the channels with a large mean (jax-ml/ml_dtypes#63)."""
    enc, bias = _encoder(BF, 10, 50), (torch.arange(32) % 8 == 0).to(BF) * 3

    def run():
        h = (enc() * 0.25 + bias).flatten(0, 1)
        total = torch.zeros(32, dtype=SP if fixed else BF)
        for row in h:
            total = total + row  # culprit
        return total / 500

    return run


@fault("absorbed_update", "add")
def alignment_scan(fixed):
    """A bf16 scan of alignment weights drifts on late frames (tensorflow/tensorflow#115731)."""
    enc, w = _encoder(BF, 2, 360), _w(BF, 1, s=0.5)

    def run():
        alpha = F.linear(enc(), w).sigmoid()[..., 0]
        total, out = torch.zeros(2, dtype=SP if fixed else BF), []
        for a in alpha.unbind(1):
            total = total + a  # culprit
            out.append(total)
        return torch.stack(out)

    return run


@fault("absorbed_update", "lerp_")
def target_network_gains(fixed):
    """Polyak averaging leaves the large entries of a bf16 target where they were (no report)."""
    enc, start = _encoder(BF, 32), torch.where(torch.arange(32) < 6, 1.0, 0.0).to(BF)
    online = start + 0.25

    def run():
        target = start.to(SP if fixed else BF).clone()
        for _ in range(60):
            target.lerp_(online.to(target.dtype), 0.01)  # culprit
        return enc() * target.to(BF)

    return run


@fault("absorbed_update", "add", also=("cancellation", "rounded_then_widened"))
def mask_bias_on_empty_rows(fixed):
    """A mask of -1e4 swallows the scores of rows that are masked throughout (no report)."""
    enc, qkv, mlp = _encoder(HF, 32), _w(HF, 96), _mlp(HF)
    mask = (torch.arange(32) < 5).to(HF)[:, None] * -1e4

    def run():
        q, k, v = F.linear(enc(), qkv).chunk(3, -1)
        s = (q @ k.T / 32**0.5).to(SP if fixed else HF) + mask  # culprit
        return mlp(s.softmax(-1).to(HF) @ v)

    return run


@fault("absorbed_update", "add_")
def odometry_far_from_origin(fixed):
    """Slow vehicles far from the origin lose part of every fp32 step (no report)."""
    mlp, obs, origin = _mlp(BF, out=2), _r(BF, 40, 16, 32), torch.zeros(16, 2).to(SP)
    origin[:3] = 4e5

    def run():
        pos = origin.to(DP if fixed else SP).clone()
        for o in obs:
            pos.add_((1 + 0.1 * mlp(o)).to(SP), alpha=0.04)  # culprit
        return pos - origin

    return run


@fault("cancellation", "sub")
def mel_bins_at_the_floor(fixed):
    """Bins near the log floor lose their one-pass fp32 variance (k2-fsa/sherpa-onnx#3857)."""
    mel, block = torch.randn(64, 32) * 2 - 6, _block(HF)
    mel[:, -3:] = -15.94 + 0.006 * torch.randn(64, 3)
    mel = mel.to(SP)

    def run():
        mean = mel.mean(0)
        var = mel.var(0, correction=0) if fixed else mel.square().mean(0) - mean.square()  # culprit
        return block(((mel - mean) / (var.clamp(min=0).sqrt() + 1e-3)).to(HF))

    return run


@fault("cancellation", "sub", "add")
def near_duplicate_distances(fixed):
    """The expanded distance is noise for near-duplicate items (spotify/annoy#314)."""
    enc, noise = _encoder(BF, 48), _r(SP, 48, 32, s=0.5)
    noise[::6] /= 512

    def run():
        a = enc().to(SP)
        b = a + noise
        norms = (a * a).sum(-1) + (b * b).sum(-1)
        d = (a - b).square().sum(-1) if fixed else norms - 2 * (a * b).sum(-1)  # culprit
        return d.clamp(min=0).sqrt().reciprocal()

    return run


@fault("cancellation", "sub", "add")
def ray_distance_to_ground(fixed):
    """A ray's root cancels for low cameras (ebruneton/precomputed_atmospheric_scattering#21)."""
    enc, w, height = _encoder(HF, 64), _w(HF, 1), torch.logspace(0.5, 4, 64).to(SP)

    def run():
        mu = 0.5 + 0.4 * F.linear(enc(), w).sigmoid()[:, 0].to(SP)
        b, c = (6.36e6 + height) * mu, height * (2 * 6.36e6 + height)
        root = (b * b - c).sqrt()  # culprit
        return (c / (b + root) if fixed else b - root) / height  # culprit

    return run


@fault("cancellation", "rsub", "sub", also=("rounded_then_widened", "absorbed_update"))
def survival_of_confident_spans(fixed):
    """bf16 probabilities round to 1 and the clamp below 1 does nothing (fastino-ai/GLiNER2#155)."""
    enc, w = _encoder(BF, 48), _w(BF, 8, s=3)

    def run():
        p = F.linear(enc(), w).to(SP if fixed else BF).sigmoid()  # culprit
        return (1 - p.clamp(max=1 - 1e-6)).log()  # culprit

    return run


@fault("cancellation", "sub", also=("absorbed_update", "rounded_then_widened"))
def small_box_widths(fixed):
    """Small far boxes get wrong widths from their fp16 corners (Megvii-BaseDetection/YOLOX#1592)."""
    enc, w = _encoder(HF, 64), _w(HF, 2, s=0.2)
    centre, size = (
        torch.linspace(20, 1200, 64).round().to(HF)[:, None],
        torch.tensor([40, 90, 60, 3]).repeat(16)[:, None],
    )

    def run():
        wh = (F.linear(enc(), w).exp() * size).to(SP if fixed else HF)
        low, high = centre - wh / 2, centre + wh / 2  # culprit
        inter = torch.minimum(high - low, size).prod(-1)  # culprit
        return inter / (wh.prod(-1) + size[:, 0] ** 2 - inter)

    return run


@fault("cancellation", "rsub", "sub")
def thin_fog_opacity(fixed):
    """1 - exp(-density) loses thin fog in bf16, and those rays get wrong colours (no report)."""
    enc, w, scale = _encoder(BF, 24, 16), _w(BF, 4), torch.ones(24, 1, 1).to(BF) / 8
    scale[::6] = 2**-9

    def run():
        out = F.linear(enc(), w)
        tau = F.softplus(out[..., :1]) * scale
        alpha = -torch.expm1(-tau) if fixed else 1 - torch.exp(-tau)  # culprit
        weight = alpha * (tau - tau.cumsum(1)).exp()
        return (weight * out[..., 1:].sigmoid()).sum(1) / weight.sum(1)

    return run


@fault("cancellation", "sub", also=("rounded_then_widened",))
def span_means_from_prefix_sums(fixed):
    """Short late spans are differences of large bf16 prefix sums (no report)."""
    enc, mlp, edges = _encoder(BF, 200), _mlp(BF), torch.tensor([0, 20, 45, 70, 100, 130, 160, 162, 197, 199])

    def run():
        c = F.softplus(enc()).to(SP if fixed else BF).cumsum(0)  # culprit
        spans = c[edges[1:]] - c[edges[:-1]]  # culprit
        return mlp((spans / edges.diff()[:, None]).to(BF))

    return run


@fault("rounded_then_widened", "logsumexp", "_to_copy")
def saved_softmax_statistics(fixed):
    """Attention is recomputed from a statistic kept in bf16 (tenstorrent/tt-metal#41683)."""
    enc, qkv, mlp, gain = _encoder(BF, 32), _w(BF, 96), _mlp(BF), torch.ones(32, 1).to(SP) / 6
    shift = (torch.arange(32) % 6 == 0).to(SP)[:, None] * 70

    def run():
        q, k, v = F.linear(enc(), qkv).chunk(3, -1)
        s = q.to(SP) @ k.to(SP).T * gain + shift
        saved = s.logsumexp(-1, keepdim=True).to(SP if fixed else BF)  # culprit
        return mlp((s - saved.to(SP)).exp().to(BF) @ v)

    return run


@fault("rounded_then_widened", "mul", also=("narrowed_input",))
def exp_through_exp2(fixed):
    """The argument of exp2 is rounded to bf16 before the fp32 kernel (tinygrad/tinygrad#7219)."""
    enc, w, logs = _encoder(BF, 32), _w(BF, 16), _r(BF, 32, 16, s=10)
    truth = logs.to(DP).exp().to(SP)

    def run():
        arg = logs.to(SP if fixed else BF) * math.log2(math.e)  # culprit
        return F.linear(enc(), w).sigmoid() * (arg.to(SP).exp2() / truth)

    return run


@fault("rounded_then_widened", "logsumexp", also=("cancellation",))
def token_losses_quantised(fixed):
    """The bf16 log-normaliser quantises the per-token losses (google-deepmind/optax#1020)."""
    enc, w, y = _encoder(BF, 64), _w(BF, 16, s=0.5), torch.randint(16, (64, 1))
    cached = _r(BF, 64, 16) + (torch.arange(64) % 5 == 0)[:, None] * 70
    cached = cached.bfloat16().to(BF)

    def run():
        weight = F.linear(enc(), w).sigmoid().mean(-1, keepdim=True)
        z = cached.to(SP if fixed else BF).logsumexp(-1, keepdim=True)  # culprit
        return weight * (z.to(SP) - cached.gather(1, y).to(SP))

    return run


@fault("rounded_then_widened", "_to_copy", "sigmoid", also=("narrowed_input",))
def recurrent_gate_round_trip(fixed):
    """A gate passes through bf16 on its way into an fp32 state (after sgl-project/sglang#40362)."""
    enc, w, bias = _encoder(BF, 128), _w(BF, 32, s=0.1), torch.where(torch.arange(32) < 6, 6.5, 1.0).to(SP)

    def run():
        h = enc()
        gate = (F.linear(h, w).to(SP) + bias).sigmoid().to(SP if fixed else BF).to(SP)  # culprit
        state = torch.zeros(32, dtype=SP)
        for g, v in zip(gate, F.softplus(h), strict=True):
            state = g * state + v
        return state

    return run


@fault("rounded_then_widened", "mul", also=("narrowed_input",))
def sigma_scaled_before_widening(fixed):
    """A bf16 sigma times 1000 is rounded before the fp32 time embedding (kohya-ss/musubi-tuner#729)."""
    x, block, sigma = _r(BF, 16, 8, 32), _block(BF), torch.rand(16).pow(3).bfloat16().to(BF)
    freq = torch.logspace(0, -4, 16).to(SP)

    def run():
        t = sigma.to(SP if fixed else BF) * 1000  # culprit
        angle = t.to(SP)[:, None] * freq
        return block(x + torch.cat([angle.sin(), angle.cos()], -1).to(BF)[:, None])

    return run


@fault("narrowed_input", "_to_copy")
def forecast_context_with_high_level(fixed):
    """Series with a high level lose their shape when cast before scaling (TimeCopilot/timecopilot#307)."""
    series, block = torch.randn(12, 8, 32), _block(BF)
    series[::5] += 150
    series = series.to(SP)

    def run():
        x = series.to(SP if fixed else BF).to(SP)  # culprit
        return block(((x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True)).to(BF))

    return run


@fault("narrowed_input", "_to_copy")
def retention_decay_rates(fixed):
    """The slowest heads' decay rates round to 1 in bf16 (after fkodom/yet-another-retnet#25)."""
    enc, gamma, lag = (
        _encoder(BF, 256),
        (1 - 2 ** -torch.linspace(3, 10, 8)).to(SP),
        torch.arange(255, -1, -1),
    )

    def run():
        g = gamma.to(SP if fixed else BF)  # culprit
        decay = (g.to(SP)[:, None] ** lag).to(BF)
        return decay @ F.softplus(enc())

    return run


@fault("narrowed_input", "_to_copy")
def distant_chain_coordinates(fixed):
    """Atoms far from the origin lose their local distances in bf16 (RosettaCommons/foundry#236)."""
    xyz, block, centres = torch.randn(48, 3).cumsum(0), _block(BF), torch.linspace(0, 6, 32).to(SP)
    xyz[40:] += 300
    xyz = xyz.to(SP)

    def run():
        p = xyz.to(SP if fixed else BF)  # culprit
        d = p.diff(dim=0).norm(dim=-1, keepdim=True)
        return block((-(d - centres).square()).exp().to(BF))

    return run


@fault("narrowed_input", "_to_copy")
def sampling_grid_in_model_dtype(fixed):
    """A warp's grid is cast to bf16 and misses pixels near the border (no report)."""
    img, net = _r(BF, 1, 3, 4, 256), _convs(BF, 3, 4)
    grid = F.affine_grid(torch.tensor([[[0.97, 0, 0.01], [0, 1, 0]]]), [1, 4, 4, 256], align_corners=True).to(
        SP
    )

    def run():
        g = grid.to(SP if fixed else BF)  # culprit
        return F.grid_sample(net(img).to(SP), g.to(SP), align_corners=True).to(BF)

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def neighbour_indices_take_distance_dtype(fixed):
    """Neighbour indices above 256 alias in the distances' bf16 (RosettaCommons/foundry#236)."""
    enc, mlp, near = _encoder(BF, 300), _mlp(BF), (torch.arange(298)[:, None] + torch.arange(-2, 2))

    def run():
        h = enc()
        idx = torch.where(near >= 0, near.to(SP if fixed else BF), 0).long()  # culprit
        return mlp(h[idx].mean(1))

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def tokens_sorted_by_bf16_key(fixed):
    """Sort keys above 256 tie in bf16 and tokens come back out of order (tenstorrent/tt-metal#51562)."""
    enc, mlp, order = _encoder(BF, 320), _mlp(BF), torch.randperm(320)

    def run():
        back = order.to(SP if fixed else BF).argsort(stable=True)  # culprit
        return mlp(enc()[order])[back]

    return run


@fault("index_collision", "_to_copy", also=("narrowed_input",))
def match_ids_beside_scores(fixed):
    """Document ids above 2**24 merge when packed in an fp32 array (jina-ai/serve#241)."""
    enc, q, ids = _encoder(HF, 64), _r(HF, 32), torch.arange(64) + 2**24 - 48

    def run():
        h = enc()
        packed = torch.stack([ids.to(DP if fixed else SP), (h @ q).to(SP)], -1)  # culprit
        rows = (packed[:, 0].long() - ids[0]) % 64
        return h[rows] * (packed[:, 1:] / 8).sigmoid().to(HF)

    return run


@fault("index_collision", "add", "mul", also=("absorbed_update", "rounded_then_widened"))
def pillar_cell_numbers(fixed):
    """Flattened fp16 cell numbers merge in the last rows of the grid (no report)."""
    enc, canvas, cell = _encoder(HF, 96), _r(HF, 2601, 32), torch.randint(50, (96, 2)).to(HF)

    def run():
        c = cell.to(SP if fixed else HF)
        flat = c[:, 0] * 50 + c[:, 1]  # culprit
        return F.silu(enc() + canvas[flat.long()])

    return run


@fault("bad_scale", "clamp", "_to_copy", also=("overflow",))
def power_of_two_scale_rounded_down(fixed):
    """A scale rounded down to a power of two clips in FP8 (after uxlfoundation/oneDNN#5626)."""
    enc, mlp = _encoder(BF, 32), _mlp(BF)

    def run():
        h = enc().to(SP)
        e = (h.abs().amax(-1, keepdim=True) / 448).log2()
        s = (e.ceil() if fixed else e.floor()).exp2()
        q = (h / s).clamp(-448, 448).to(E4)  # culprit
        return mlp((q.to(SP) * s).to(BF))

    return run


@fault("bad_scale", "_to_copy", also=("underflow",))
def fp8_gradient_with_unit_scale(fixed):
    """An FP8 gradient keeps its initial scale of 1, which flushes lightly weighted tokens (no report)."""
    enc, w, y, weight = _encoder(BF, 32), _w(BF, 16), _r(BF, 32, 16), torch.ones(32, 1).to(BF)
    weight[::6] = 2**-11

    def run():
        g = ((F.linear(enc(), w) - y) * weight).to(SP)
        s = g.abs().amax() / 448 if fixed else 1.0
        q = (g / s).to(E4)  # culprit
        return F.normalize((q.to(SP) * s).to(BF) @ w, dim=-1)

    return run


@fault("bad_scale", "round", "_to_copy", also=("underflow",))
def one_stream_sets_the_batch_scale(fixed):
    """One outlier stream sets the int8 scale and flushes the quiet streams (k2-fsa/sherpa-onnx#3857)."""
    enc, mlp, gain = _encoder(HF, 8, 8), _mlp(HF), torch.tensor([256, 128, 128, 128, 128, 128, 1, 2]).to(HF)

    def run():
        h = (enc() * gain[:, None, None]).to(SP)
        s = (h.abs().amax((1, 2), keepdim=True) if fixed else h.abs().amax()) / 127
        q = (h / s).round().clamp(-127, 127)  # culprit
        return mlp(_norm(q * s).to(HF))

    return run


@fault("bad_scale", "clamp")
def value_cache_scale_from_prefill(fixed):
    """The prefill's int8 scale clips a few later, larger values (no report)."""
    enc, qkv, mlp, gain = (
        _encoder(HF, 40),
        _w(HF, 96),
        _mlp(HF),
        1 + 3 * (torch.arange(40) > 33).to(HF)[:, None],
    )

    def run():
        q, k, v = F.linear(enc(), qkv).chunk(3, -1)
        v = (v * gain).to(SP)
        s = (v.abs().amax(-1, keepdim=True) if fixed else v[:16].abs().amax()) / 127
        v = ((v / s).round().clamp(-127, 127) * s).to(HF)  # culprit
        return mlp(F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True))

    return run


@healthy
def three_bf16_blocks():
    enc, a, b = _encoder(BF, 2, 24), _block(BF), _block(BF)
    return lambda: b(a(enc()))


@healthy
def fp16_detector_decode():
    img, net = _r(HF, 1, 3, 16, 16), _convs(HF, 3, 5)

    def run():
        out = net(img)
        return torch.cat([out[:, :4].clamp(max=4.135).exp(), out[:, 4:].sigmoid()], 1)

    return run


@healthy
def master_weight_training():
    enc, w0, y = _encoder(BF, 32), _w(SP, 8), torch.randint(8, (32,))

    def run():
        w = w0.clone().requires_grad_()
        opt = torch.optim.SGD([w], lr=0.1, momentum=0.9)
        for _ in range(4):
            opt.zero_grad()
            F.cross_entropy(F.linear(enc(), w.to(BF)).to(SP), y).backward()
            opt.step()
        return w.detach()

    return run


@healthy
def hashed_bigram_embedding():
    ids, table, block = torch.randint(50000, (33,)).to(I32), _r(BF, 256, 32), _block(BF)
    return lambda: block(table[((ids[1:] * 1103515245 + ids[:-1]) & 255).long()])


@healthy
def fp8_rows_well_scaled():
    enc, mlp = _encoder(BF, 32), _mlp(BF)

    def run():
        h = enc().to(SP)
        s = h.abs().amax(-1, keepdim=True) / 448
        return h.to(BF) + mlp(((h / s).clamp(-448, 448).to(E4).to(SP) * s).to(BF))

    return run


@healthy
def int8_weight_only_head():
    enc, w = _encoder(HF, 32), _w(SP, 64)

    def run():
        s = w.abs().amax(-1, keepdim=True) / 127
        q = (w / s).round().clamp(-127, 127).to(torch.int8)
        return F.linear(enc(), q.to(HF) * s.to(HF))

    return run


@healthy
def top_two_experts():
    enc, router, experts = _encoder(HF, 16), _w(SP, 4), [_mlp(HF) for _ in range(4)]

    def run():
        h = enc()
        top, idx = F.linear(h.to(SP), router).topk(2)
        gate = torch.zeros(16, 4, dtype=HF).scatter(1, idx, top.softmax(-1).to(HF))
        return h + sum(gate[:, i, None] * e(h) for i, e in enumerate(experts))

    return run


@healthy
def sharp_softmax_with_dead_tail():
    enc, w, table = _encoder(HF, 32), _w(HF, 64, s=5), _r(HF, 64, 32)
    return lambda: F.linear(enc(), w).softmax(-1) @ table


@healthy
def whitening_with_its_residual():
    enc = _encoder(BF, 64)

    def run():
        q, r = torch.linalg.qr(enc().to(SP)[:, :8])
        q = q * r.diagonal().sign()
        return torch.cat([q, q.T @ q - torch.eye(8)])

    return run


@healthy
def clipped_policy_gradient():
    enc, w, old, adv = _encoder(HF, 32), _w(HF, 4, s=0.3), torch.full((32, 4), -1.386), _r(SP, 32, 4)

    def run():
        p = w.clone().requires_grad_()
        ratio = (F.linear(enc(), p).to(SP).log_softmax(-1) - old).exp()
        return torch.autograd.grad(torch.minimum(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean(), p)[0]

    return run


@healthy
def image_decoder_to_bytes():
    z, net = _r(HF, 1, 4, 16, 16), _convs(HF, 4, 3)
    return lambda: ((net(z).to(SP) / 2 + 0.5).clamp(0, 1) * 255).round().to(U8)


@healthy
def compensated_feature_sum():
    enc = _encoder(BF, 96)

    def run():
        total, carry = torch.zeros(32, dtype=BF), torch.zeros(32, dtype=BF)
        for row in F.softplus(enc()):
            y = row - carry
            t = total + y
            carry, total = (t - total) - y, t
        return total

    return run


@healthy
def exact_small_positions():
    x, block = _r(BF, 200, 32), _block(BF)

    def run():
        angle = torch.arange(200).to(BF).to(SP)[:, None] * torch.logspace(0, -3, 32)
        return block(x + angle.sin().to(BF))

    return run


@healthy
def causal_mask_at_dtype_minimum():
    enc, qkv, mask = _encoder(HF, 32), _w(HF, 96), torch.full((32, 32), -65504.0).triu(1).to(HF)

    def run():
        q, k, v = F.linear(enc(), qkv).chunk(3, -1)
        return (q @ k.T / 32**0.5 + mask).softmax(-1) @ v

    return run


@healthy
def euler_sampler_with_wide_state():
    noise, block = _r(SP, 16, 32), _block(BF)

    def run():
        x = noise
        for _ in range(8):
            x = x - 0.05 * block(x.to(BF)).to(SP)
        return x

    return run
