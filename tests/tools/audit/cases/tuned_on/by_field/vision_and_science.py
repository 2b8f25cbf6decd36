"""Precision faults and healthy programs, mostly from vision and science.

The code and the labels are model-written.
"""

import copy
import math

import torch
import torch.nn.functional as F
from tools.audit.cases.registry import fault, healthy
from torch import nn

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def _weight(rows, columns):
    return torch.randn(rows, columns) / columns**0.5


def _smooth(channels, height, width, cells=6):
    """A smooth random picture with values in about [0, 1]."""
    coarse = torch.rand(1, channels, cells, cells)
    return F.interpolate(coarse, (height, width), mode="bicubic", align_corners=True).clamp(0, 1)


@fault("overflow", "mul", "add")
def detection_matching_iou(fixed):
    """Areas of large fp16 boxes are infinite, which spoils the matching cost (pytorch/vision#3383)."""
    corner = torch.rand(12, 2) * 300
    truth = torch.cat([corner, corner + 40 + torch.rand(12, 2) * 320], 1)
    boxes = (truth.repeat(4, 1) + 6 * torch.randn(48, 4)).to(FP16)
    truth = truth.to(FP16)
    scores = torch.rand(48, 1).to(FP16)

    def run():
        a, b = (boxes.float(), truth.float()) if fixed else (boxes, truth)
        area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])  # culprit
        area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])  # culprit
        sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
        sides = sides.clamp(min=0)
        shared = sides[..., 0] * sides[..., 1]  # culprit
        union = area_a[:, None] + area_b - shared  # culprit
        return -scores - 2 * shared / union

    return run


@fault("overflow", "sub", "pow")
def psnr_of_byte_images(fixed):
    """Errors of uint8 images wrap when subtracted and squared (Lightning-AI/torchmetrics#2787)."""
    clean = torch.cat([_smooth(3, 32, 32) for _ in range(4)]) * 255
    noise = torch.tensor([4.0, 6, 8, 10]).view(4, 1, 1, 1) * torch.randn(4, 3, 32, 32)
    restored = (clean + noise).round().clamp(0, 255).to(torch.uint8)
    clean = clean.round().to(torch.uint8)

    def run():
        a, b = (restored.float(), clean.float()) if fixed else (restored, clean)
        error = a - b  # culprit
        squared = error.pow(2)  # culprit
        mse = squared.sum((1, 2, 3)) / a[0].numel()
        return 10 * torch.log10(255.0**2 / mse)

    return run


@fault("overflow", "mul")
def matthews_on_pixels(fixed):
    """The product of two int64 covariances of counts wraps (scikit-learn/scikit-learn#9622, in NumPy)."""
    masks = (torch.rand(6, 160, 160) < 0.45).long()
    logits = (2.0 * masks - 1) + 0.8 * torch.randn(6, 160, 160)

    def run():
        matrix = torch.zeros(2, 2, dtype=torch.long)
        for mask, logit in zip(masks, logits, strict=True):
            matrix += torch.bincount((2 * mask + (logit > 0)).flatten(), minlength=4).view(2, 2)
        if fixed:
            matrix = matrix.double()
        true, predicted, n = matrix.sum(1), matrix.sum(0), matrix.sum()
        joint = matrix.trace() * n - (true * predicted).sum()
        spread_true = n * n - (true * true).sum()
        spread_predicted = n * n - (predicted * predicted).sum()
        product = spread_true * spread_predicted  # culprit
        return joint / product.sqrt()

    return run


@fault("overflow", "bmm")
def relu_linear_attention(fixed):
    """The normaliser of ReLU linear attention over 1,024 pixels leaves fp16 (mit-han-lab/efficientvit#15)."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Conv2d(16, 96, 1, bias=False)

        def forward(self, x):
            qkv = self.qkv(x).view(2, 48, -1).transpose(1, 2)
            q, k, v = (qkv.float() if fixed else qkv).chunk(3, -1)
            memory = k.relu().transpose(1, 2) @ F.pad(v, (0, 1), value=1.0)
            out = q.relu() @ memory  # culprit
            return (out[..., :-1] / (out[..., -1:] + 1e-4)).to(x.dtype)

    layer = Attention().to(FP16)
    x = (7 * torch.randn(1, 16, 32, 32) + 2 * torch.randn(1, 16, 1, 1)).to(FP16)

    def run():
        with torch.no_grad():
            return layer(x)

    return run


@fault("underflow", "add", "div", also=("absorbed_update",))
def saturation_of_letterboxed_image(fixed):
    """An epsilon of 1e-8 is zero in fp16, so black borders get a saturation of 0/0 (kornia/kornia#4560)."""
    image = F.pad(0.1 + 0.8 * _smooth(3, 24, 32), (0, 0, 4, 4)).to(FP16)

    def run():
        value, low = image.amax(1), image.amin(1)
        divisor = value + 1e-8  # culprit
        if fixed:
            divisor = torch.where(value == 0, 1.0, value)
        saturation = (value - low) / divisor  # culprit
        return F.avg_pool2d(torch.stack([saturation, value], 1), 4)

    return run


@fault("underflow", "exp")
def sinkhorn_domain_transport(fixed):
    """The fp32 Gibbs kernel is zero for an outlying point, and the scalings blow up (PythonOT/POT#336)."""
    source, target = torch.rand(24, 2), torch.rand(20, 2)
    source[5] = torch.tensor([2.8, 2.7])

    def run():
        logits = -(source[:, None] - target).square().sum(-1) / 0.05
        if fixed:
            g = torch.zeros(20)
            for _ in range(30):
                f = -math.log(24) - (logits + g).logsumexp(1)
                g = -math.log(20) - (logits + f[:, None]).logsumexp(0)
            plan = (logits + f[:, None] + g).exp()
        else:
            kernel = logits.exp()  # culprit
            v = torch.ones(20)
            for _ in range(30):
                u = (1 / 24) / (kernel @ v)
                v = (1 / 20) / (kernel.T @ u)
            plan = u[:, None] * kernel * v
        return 24 * plan @ target

    return run


@fault("underflow", "_to_copy", "convolution_backward", also=("rounded_then_widened",))
def dense_loss_without_scaler(fixed):
    """Per-pixel gradients of a lightly weighted loss flush to zero in fp16 with no loss scale (no report)."""
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 2, 1))
    images = torch.randn(2, 3, 48, 48)
    target = net(images).detach() + 0.02 * images[:, :2] + 0.02 * torch.randn(2, 2, 48, 48)
    scale = 65536.0 if fixed else 1.0

    def run():
        net.zero_grad()
        with torch.autocast("cpu", dtype=FP16):
            flow = net(images)  # culprit
        loss = 0.005 * F.mse_loss(flow.float(), target)  # culprit
        (loss * scale).backward()
        return net[0].weight.grad / scale

    return run


@fault("underflow", "mul", "pow")
def pearson_of_flat_predictions(fixed):
    """A product of small fp16 variances flushes (Lightning-AI/torchmetrics#1725, mechanism inferred)."""
    signal = torch.randn(256, 4)
    returns = (0.02 * signal).to(FP16)
    forecast = ((0.6 * signal + 0.8 * torch.randn(256, 4)) * torch.tensor([0.008, 0.015, 0.03, 0.2])).to(FP16)

    def run():
        x, y = (forecast.float(), returns.float()) if fixed else (forecast, returns)
        x, y = x - x.mean(0), y - y.mean(0)
        covariance = (x * y).mean(0)
        spread = x.square().mean(0) * y.square().mean(0)  # culprit
        return (covariance / spread.sqrt()).clamp(-1, 1)

    return run


@fault("absorbed_update", "sub_")
def denoiser_weight_average(fixed):
    """A bf16 average of the weights ignores most updates (d8ahazard/sd_dreambooth_extension#1417)."""
    start = _weight(16, 16).to(BF16)
    drift = 0.1 * torch.randn(16, 16)
    snapshots = (start + torch.linspace(0.5, 1, 200).view(-1, 1, 1) * drift).to(BF16)
    probe = torch.randn(8, 16).to(BF16)

    def run():
        shadow = start.to(FP32 if fixed else BF16, copy=True)
        for weight in snapshots:
            shadow.sub_((1 - 0.999) * (shadow - weight))  # culprit
        return F.linear(probe, shadow.to(BF16))

    return run


@fault("absorbed_update", "index_add_")
def graph_mean_readout(fixed):
    """The fp16 node count of a large graph stops at 2,048 (rusty1s/pytorch_scatter#269)."""
    batch = torch.repeat_interleave(torch.tensor([300, 2200, 900, 2350]))
    nodes = (torch.randn(len(batch), 8) + torch.randn(4, 8)[batch]).to(FP16)
    head = _weight(3, 8).to(FP16)

    def run():
        x = nodes.tanh()
        if fixed:
            x = x.float()
        count = x.new_zeros(4).index_add_(0, batch, x.new_ones(len(batch)))  # culprit
        total = x.new_zeros(4, 8).scatter_add_(0, batch[:, None].expand_as(x), x)
        return F.linear((total / count.clamp(min=1)[:, None]).to(FP16), head)

    return run


@fault("absorbed_update", "add", also=("rounded_then_widened", "index_collision"))
def subpixel_warp(fixed):
    """Sub-pixel flow is lost when added to large fp16 pixel coordinates (pytorch/pytorch#94816)."""
    frame = F.avg_pool1d(torch.randn(2, 4, 1283), 4, 1).to(FP16)
    flow = (0.3 * torch.randn(4, 1280)).to(FP16)

    def run():
        columns = torch.arange(1280, dtype=FP32 if fixed else FP16)
        x = columns + flow  # culprit
        x = x.float() / 1279 * 2 - 1
        y = torch.linspace(-1, 1, 4)[:, None].expand_as(x)
        grid = torch.stack([x, y], -1)[None]
        return F.grid_sample(frame[None].float(), grid, padding_mode="border", align_corners=True).to(FP16)

    return run


@fault("absorbed_update", "_to_copy", "add", also=("rounded_then_widened", "narrowed_input", "bad_scale"))
def style_adapter_merged_into_fp8(fixed):
    """An adapter merged into FP8 rounds away (lllyasviel/stable-diffusion-webui-forge#1504, inferred)."""
    base = (2 * _weight(64, 64)).to(E4M3)
    down, up = _weight(4, 64), 0.015 * torch.randn(64, 4)
    x = torch.randn(16, 64)

    def run():
        plain = F.linear(x, base.float())
        if fixed:
            styled = plain + F.linear(F.linear(x, down), up)
        else:
            merged = (base.float() + up @ down).to(E4M3)  # culprit
            styled = F.linear(x, merged.float())
        return plain + 7.5 * (styled - plain)

    return run


@fault("absorbed_update", "add_")
def tracer_advection(fixed):
    """Slow tracers far from the origin lose part of each fp32 Euler step (no report)."""
    start = 600 + 400 * torch.rand(64, 2)
    current = 0.3 * torch.randn(64, 2)

    def run():
        position = start.to(FP64 if fixed else FP32, copy=True)
        for step in range(200):
            velocity = current * (1 + 0.002 * math.sin(step / 20))
            position.add_(velocity, alpha=0.01)  # culprit
        return (position - start).float()

    return run


@fault("cancellation", "sub")
def ssim_of_bright_scans(fixed):
    """Local fp32 variances of bright, flat images are mostly rounding error (chaofengc/IQA-PyTorch#125)."""
    scan = 2000 + 30 * _smooth(1, 40, 40, 3)
    denoised = scan + 4 * torch.randn(1, 1, 40, 40)

    def run():
        x, y = (scan.double(), denoised.double()) if fixed else (scan, denoised)
        taps = (-(torch.arange(-5, 6, dtype=x.dtype) ** 2) / 4.5).softmax(0)
        window = torch.outer(taps, taps)[None, None]
        mx, my, xx, yy, xy = F.conv2d(torch.cat([x, y, x * x, y * y, x * y]), window)
        vx = xx - mx * mx  # culprit
        vy = yy - my * my  # culprit
        cov = xy - mx * my  # culprit
        c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
        return ((2 * mx * my + c1) / (mx * mx + my * my + c1) * (2 * cov + c2) / (vx + vy + c2)).float()

    return run


@fault("cancellation", "_euclidean_dist", "_cdist_forward", "mm")
def kernel_smoother_on_map_coordinates(fixed):
    """cdist expands the square, and near points far from the origin lose it (pytorch/pytorch#42479)."""
    origin = torch.tensor([410.0, 530.0])
    stations, sites = origin + 10 * torch.rand(64, 2), origin + 10 * torch.rand(40, 2)
    readings = torch.randn(64)
    mode = "donot_use_mm_for_euclid_dist" if fixed else "use_mm_for_euclid_dist_if_necessary"

    def run():
        distance = torch.cdist(sites, stations, compute_mode=mode)  # culprit
        r = math.sqrt(3) * distance / 0.8
        weights = (1 + r) * (-r).exp()
        return weights @ readings / weights.sum(1)

    return run


@fault("cancellation", "sub", "add")
def negative_binomial_case_counts(fixed):
    """Large fp32 log-gamma values cancel in a count likelihood (pyro-ppl/numpyro#563, in JAX)."""
    mean = (10.5 + 2 * torch.rand(48)).exp()
    counts = (mean * (1 + 0.1 * torch.randn(48))).round()

    def run():
        k, mu = (counts.double(), mean.double()) if fixed else (counts, mean)
        r = torch.full_like(k, 80.0)
        choose = torch.lgamma(k + r) - torch.lgamma(k + 1) - torch.lgamma(r)  # culprit
        log_prob = choose - r * (mu / r).log1p() - k * (r / mu).log1p()  # culprit
        return -log_prob.float()

    return run


@fault("cancellation", "add", "erf", also=("underflow",))
def censored_regression_gradient(fixed):
    """1 + erf loses the lower tail in a censored normal likelihood (pytorch/pytorch#52973)."""
    x = torch.randn(32, 4)
    weight = torch.tensor([0.2, -0.1, 0.1, 0.1], requires_grad=True)
    limit = x @ weight.detach() - torch.linspace(2, 5.1, 32)

    def run():
        z = limit - x @ weight
        if fixed:
            log_cdf = torch.special.log_ndtr(z)
        else:
            cdf = 0.5 * (1 + torch.erf(z / math.sqrt(2)))  # culprit
            log_cdf = cdf.log()
        return torch.autograd.grad(-log_cdf.mean(), weight)[0]

    return run


@fault("rounded_then_widened", "sum", also=("absorbed_update", "index_collision"))
def late_interaction_scores(fixed):
    """MaxSim sums near 30 are stored in bf16 before an fp32 softmax over documents (lightonai/pylate#237)."""
    topic = torch.randn(32)
    queries = F.normalize(topic + 0.4 * torch.randn(4, 32, 32), dim=-1).to(BF16)
    documents = F.normalize(topic + 0.4 * torch.randn(16, 24, 32), dim=-1).to(BF16)

    def run():
        best = torch.einsum("qid,pjd->qpij", queries, documents).amax(-1)
        scores = best.sum(-1, dtype=FP32 if fixed else BF16)  # culprit
        return scores.float().softmax(-1)

    return run


@fault("rounded_then_widened", "add", "_to_copy", also=("absorbed_update", "narrowed_input", "cancellation"))
def conformer_energies(fixed):
    """Self energies are added in fp32, which blurs the gaps between conformers (aiqm/torchani#199)."""
    species = torch.randint(4, (40,))
    self_energy = torch.tensor([-0.600953, -38.083161, -54.707758, -75.194466], dtype=FP64)
    features = torch.randn(40, 16) + 0.1 * torch.randn(12, 40, 16)
    hidden, out = _weight(32, 16), 0.02 * _weight(1, 32)

    def run():
        learned = F.linear(F.celu(F.linear(features, hidden), 0.1), out).sum((1, 2))
        shift = self_energy[species].sum()
        dtype = FP64 if fixed else FP32
        total = learned.to(dtype) + shift.to(dtype)  # culprit
        kcal = total.double() * 627.5095
        return kcal - kcal.min()

    return run


@fault("rounded_then_widened", "convolution", also=("cancellation",))
def normals_from_depth_head(fixed):
    """A depth head writes bf16, and the fp32 surface normals made from it are terraced (no report)."""
    features = _smooth(8, 40, 40, 4).to(BF16)
    weight, bias = (0.3 * torch.randn(1, 8, 1, 1)).to(BF16), torch.tensor([10.0]).to(BF16)

    def run():
        dtype = FP32 if fixed else BF16
        depth = F.conv2d(features.to(dtype), weight.to(dtype), bias.to(dtype))  # culprit
        depth = depth.float()[0, 0]
        dx, dy = depth[1:-1, 2:] - depth[1:-1, :-2], depth[2:, 1:-1] - depth[:-2, 1:-1]
        return F.normalize(torch.stack([-dx, -dy, depth[1:-1, 1:-1] * 2 / 60], -1), dim=-1)

    return run


@fault("narrowed_input", "_to_copy", also=("cancellation",))
def ddim_tail_with_cast_schedule(fixed):
    """The cumulative alphas are cast to the sample's fp16 before 1 - alpha (huggingface/diffusers#3005)."""
    schedule = (1 - torch.linspace(3e-4, 0.02, 1000)).cumprod(0)
    steps = torch.tensor([0, 1, 2, 3, 5, 8, 12, 20])
    noisy = (0.05 * torch.randn(8, 64)).to(FP16)
    clean = (noisy + (1 - schedule[steps, None]).sqrt() * torch.randn(8, 64)).to(FP16)

    def run():
        alphas = schedule if fixed else schedule.to(noisy.dtype)  # culprit
        alpha = alphas[steps, None]
        noise = (noisy - alpha.sqrt() * clean) / (1 - alpha).sqrt()
        return noise.to(FP16)

    return run


@fault("narrowed_input", "_to_copy")
def mass_spectrum_encoder(fixed):
    """Peak masses take the model's fp16 before their sinusoidal encoding (wfondrie/depthcharge#82)."""

    class PeakEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(32, 16)

        def forward(self, mz, intensity):
            dtype = self.project.weight.dtype
            if not fixed:
                mz = mz.to(dtype)  # culprit
            angles = mz[..., None] * (2 * math.pi / torch.logspace(0.5, 4, 16))
            encoded = torch.cat([angles.sin(), angles.cos()], -1).to(dtype)
            return self.project(encoded) * intensity[..., None]

    encoder = PeakEncoder().to(FP16)
    mz, intensity = 150 + 1700 * torch.rand(4, 30), torch.rand(4, 30).to(FP16)

    def run():
        with torch.no_grad():
            return encoder(mz, intensity)

    return run


@fault("narrowed_input", "_to_copy")
def forecaster_context_cast(fixed):
    """A series with a high level is cast to bf16 before it is standardised (TimeCopilot/timecopilot#307)."""
    series = 900 + 25 * (torch.arange(96) / 4 + 6 * torch.rand(6, 1)).sin() + 4 * torch.randn(6, 96)
    embed, head = _weight(32, 96).to(BF16), _weight(12, 32).to(BF16)

    def run():
        context = series if fixed else series.to(BF16)  # culprit
        context = context.float()
        level, spread = context.mean(-1, keepdim=True), context.std(-1, keepdim=True)
        tokens = ((context - level) / spread).to(BF16)
        return F.linear(F.gelu(F.linear(tokens, embed)), head).float() * spread

    return run


@fault("index_collision", "sigmoid", also=("overflow", "absorbed_update"))
def anomaly_auroc(fixed):
    """A sigmoid maps large fp32 scores to 1, so their ranks tie (Lightning-AI/torchmetrics#2819)."""
    labels = torch.rand(400) < 0.3
    scores = 14.2 + 2 * torch.randn(400) + 2 * labels

    def run():
        ranked = scores if fixed else scores.sigmoid()  # culprit
        ranked, order = ranked.sort(descending=True)
        ends = F.pad((ranked[1:] != ranked[:-1]).nonzero()[:, 0], (0, 1), value=399)
        hits = labels[order].cumsum(0)[ends]
        alarms = ends + 1 - hits
        return torch.trapezoid(F.pad(hits / hits[-1], (1, 0)), F.pad(alarms / alarms[-1], (1, 0)))

    return run


@fault("index_collision", "cat", "_to_copy", also=("narrowed_input",))
def ids_batched_with_features(fixed):
    """Ids above 2**24 pass through one fp32 batch tensor and merge (chanzuckerberg/cellxgene-census#554)."""
    first = 20_000_000
    ids = first + torch.randperm(256)[:64]
    dense = torch.randn(64, 4)
    shard, mix = torch.randn(260, 8), _weight(8, 4)

    def run():
        if fixed:
            keys, features = ids, dense
        else:
            batch = torch.cat([ids[:, None], dense], 1)  # culprit
            keys, features = batch[:, 0].long(), batch[:, 1:]  # culprit
        return (F.embedding(keys - first, shard) * F.linear(features, mix)).sum(-1)

    return run


@fault("index_collision", "arange", "_to_copy", also=("narrowed_input",))
def atom_neighbour_indices(fixed):
    """Neighbour indices take the bf16 of the distances, so atoms alias (RosettaCommons/foundry#236)."""
    chain = torch.arange(300)
    bonded = (chain[:, None] - chain).abs() <= 2
    states = torch.randn(300, 16).to(BF16)

    def run():
        index = torch.arange(300, dtype=FP32 if fixed else states.dtype)  # culprit
        candidates = torch.where(bonded, index, math.inf)
        neighbours = candidates.topk(3, largest=False).values.long().clamp(max=299)
        return states + states[neighbours].mean(1)

    return run


@fault("bad_scale", "round", "clamp", "_to_copy", also=("underflow",))
def boxes_and_scores_share_a_scale(fixed):
    """One uint8 scale for pixel boxes and class scores flushes every score (ultralytics/ultralytics#1695)."""
    features = torch.randn(100, 16)
    box_head, class_head = _weight(4, 16), 2 * _weight(6, 16)

    def run():
        boxes = F.linear(features, box_head).sigmoid() * (1 if fixed else 640)
        out = torch.cat([boxes, F.linear(features, class_head).sigmoid()], 1)
        scale = out.max() / 255
        codes = (out / scale).round().clamp(0, 255).to(torch.uint8)  # culprit
        decoded = codes * scale
        return torch.cat([decoded[:, :4] / (1 if fixed else 640), decoded[:, 4:]], 1)

    return run


@fault("bad_scale", "clamp", also=("overflow",))
def int32_bias_of_faint_channels(fixed):
    """Tiny weight scales make the int32 bias of a few channels clip (microsoft/onnxruntime#22020)."""
    x = torch.rand(1, 16, 8, 8)
    weight, bias = 0.3 * torch.randn(16, 1, 3, 3), torch.randn(16)
    weight[[3, 11]] *= 1e-6
    bias[[3, 11]] = torch.tensor([0.9, -0.7])

    def run():
        x_scale = x.max() / 255
        w_scale = weight.abs().amax((1, 2, 3)) / 127
        if fixed:
            w_scale = torch.maximum(w_scale, 1.01 * bias.abs() / (x_scale * 2**31))
        x_codes = (x / x_scale).round()
        w_codes = (weight / w_scale.view(-1, 1, 1, 1)).round().clamp(-127, 127)
        b_scale = x_scale * w_scale
        b_codes = (bias / b_scale).double().round().clamp(-(2**31), 2**31 - 1).to(torch.int32)  # culprit
        total = F.conv2d(x_codes, w_codes, groups=16) + b_codes.view(-1, 1, 1)
        return total * b_scale.view(-1, 1, 1)

    return run


@fault("bad_scale", "_to_copy", also=("underflow",))
def embedding_gradients_sent_as_fp8(fixed):
    """Pooled-embedding gradients cross ranks in E5M2 with a scale of 1, and many flush (no report)."""

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx, pooled):
            return pooled.clone()

        @staticmethod
        def backward(ctx, grad):
            scale = 57344 / grad.abs().amax(1, keepdim=True).clamp(min=1e-20) if fixed else 1.0
            wire = (grad * scale).to(E5M2)  # culprit
            return wire.float() / scale

    table = (0.1 * torch.randn(50, 16)).requires_grad_()
    items, users = torch.randint(50, (512, 3)), 0.2 * torch.randn(512, 16)
    clicks = (torch.rand(512) < 0.3).float()

    def run():
        pooled = Exchange.apply(F.embedding(items, table).sum(1))  # culprit
        loss = F.binary_cross_entropy_with_logits((pooled * users).sum(1), clicks, reduction="sum") / 8192
        return torch.autograd.grad(loss, table)[0]

    return run


@fault("bad_scale", "clamp", "_to_copy", also=("overflow",))
def fp8_calibrated_on_last_step(fixed):
    """An E4M3 scale taken at the last denoising step clips the noisier early steps (no report)."""
    sigmas = torch.tensor([2.6, 1.8, 1.2, 0.6, 0.1])
    latents = torch.randn(32, 32) + sigmas.view(-1, 1, 1) * torch.randn(5, 32, 32)
    weight = _weight(32, 32)

    def run():
        amax = (latents if fixed else latents[-1]).abs().max()
        scale = 448 / amax
        outputs = []
        for latent in latents:
            codes = (latent * scale).clamp(-448, 448).to(E4M3)  # culprit
            outputs.append(F.linear(codes.float() / scale, weight))
        return torch.stack(outputs)

    return run


@healthy
def autocast_convnet_training():
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.GroupNorm(4, 16),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    )
    images, labels = torch.randn(8, 3, 16, 16), torch.randint(5, (8,))

    def run():
        model = copy.deepcopy(net)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
        losses = []
        for _ in range(3):
            optimiser.zero_grad()
            with torch.autocast("cpu", dtype=BF16):
                loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        return torch.stack(losses)

    return run


@healthy
def fp16_graph_attention():
    nodes, weight = torch.randn(60, 16).to(FP16), _weight(16, 16).to(FP16)
    attend = _weight(2, 16).to(FP16)
    source, target = torch.randint(60, (360,)), torch.arange(60).repeat(6)

    def run():
        h = F.linear(nodes, weight)
        left, right = F.linear(h, attend).unbind(1)
        logits = F.leaky_relu(left[source] + right[target], 0.2)
        peak = logits.new_full((60,), -math.inf).scatter_reduce(0, target, logits, "amax")
        mass = (logits - peak[target]).exp()
        share = mass / mass.new_zeros(60).index_add(0, target, mass)[target]
        return F.elu(torch.zeros_like(h).index_add(0, target, share[:, None] * h[source]))

    return run


@healthy
def spatial_hash_encoding():
    points, table = torch.rand(200, 3), (0.1 * torch.randn(4, 1024, 2)).to(FP16)
    primes = torch.tensor([73856093, 19349663, 83492791], dtype=torch.int32)

    def run():
        levels = []
        for level, resolution in enumerate((16, 64, 256, 1024)):
            mixed = (points * resolution).floor().int() * primes
            slot = (mixed[:, 0] ^ mixed[:, 1] ^ mixed[:, 2]) & 1023
            levels.append(table[level][slot.long()])
        return torch.cat(levels, 1)

    return run


@healthy
def int8_pointwise_block():
    x, weight, bias = (3 * torch.randn(64, 32)).clamp(0, 6), _weight(24, 32), 0.2 * torch.randn(24)

    def run():
        x_scale, w_scale = 6 / 255, weight.abs().amax(1) / 127
        x_codes = (x / x_scale).round().clamp(0, 255).to(torch.uint8)
        w_codes = (weight / w_scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        total = x_codes.int() @ w_codes.int().T + (bias / (x_scale * w_scale)).round().int()
        return F.relu6(total * (x_scale * w_scale))

    return run


@healthy
def rowwise_fp8_embedding_bags():
    table = torch.randn(200, 32) * torch.logspace(-3, 0, 200)[:, None]
    bags = torch.randint(200, (32, 5))

    def run():
        scale = table.abs().amax(1, keepdim=True) / 448
        codes = (table / scale).clamp(-448, 448).to(E4M3)
        return F.embedding_bag(bags, codes.float() * scale, mode="mean").to(BF16)

    return run


@healthy
def log_mel_with_dynamic_range():
    time = torch.arange(4000) / 16000
    wave = F.pad(0.4 * (2 * math.pi * 440 * time).sin() + 0.01 * torch.randn(4000), (0, 2400))
    bank = (1 - (torch.arange(201.0) - torch.linspace(8, 190, 20)[:, None]).abs() / 10).clamp(min=0)

    def run():
        window = torch.hann_window(400, dtype=wave.dtype)
        power = torch.stft(wave, 400, 160, window=window, return_complex=True).abs().square()
        level = (bank @ power).clamp(min=1e-10).log10()
        return ((torch.maximum(level, level.max() - 8) + 4) / 4).to(FP16)

    return run


@healthy
def conjugate_gradient_solve():
    inputs, observed = 4 * torch.rand(40, 2), torch.randn(40)

    def run():
        kernel = (-(inputs[:, None] - inputs).square().sum(-1)).exp() + torch.eye(40)
        solution, residual, direction = torch.zeros_like(observed), observed, observed
        for _ in range(40):
            size = residual @ residual
            if size < 1e-9:
                break
            image = kernel @ direction
            step = size / (direction @ image)
            solution, residual = solution + step * direction, residual - step * image
            direction = residual + (residual @ residual) / size * direction
        return torch.stack([solution, observed - kernel @ solution])

    return run


@healthy
def anchor_decoding_and_top_k():
    centres, sizes = 640 * torch.rand(300, 2), 32 + 200 * torch.rand(300, 2)
    deltas, logits = (0.4 * torch.randn(300, 4)).to(FP16), (torch.randn(300) - 3).to(FP16)

    def run():
        best, keep = logits.topk(20)
        shift, growth = deltas[keep].float().chunk(2, 1)
        middle = centres[keep] + shift * sizes[keep]
        half = 0.5 * sizes[keep] * growth.clamp(max=math.log(1000 / 16)).exp()
        boxes = torch.cat([middle - half, middle + half], 1).clamp(0, 640)
        return torch.cat([boxes / 640, best.float().sigmoid()[:, None]], 1)

    return run


@healthy
def bf16_flow_sampler():
    noise = torch.randn(8, 16)
    up, down = _weight(48, 17).to(BF16), _weight(16, 48).to(BF16)

    def run():
        sample, times = noise, torch.linspace(1, 0, 9)
        for i in range(8):
            x = torch.cat([sample, times[i].expand(8, 1)], 1).to(BF16)
            velocity = F.linear(F.silu(F.linear(x, up)), down)
            sample = sample + (times[i + 1] - times[i]) * velocity.float()
        return (sample / 4 + 0.5).clamp(0, 1)

    return run


@healthy
def mixture_responsibilities():
    means = 12 * torch.randn(5, 3)
    data = means[torch.arange(200) % 5] + torch.randn(200, 3)

    def run():
        centres = means + 0.5
        for _ in range(4):
            joint = -0.5 * (data[:, None] - centres).square().sum(-1)
            share = (joint - joint.logsumexp(1, keepdim=True)).exp()
            centres = share.T @ data / share.sum(0)[:, None]
        return centres

    return run
