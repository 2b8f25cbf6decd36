"""The faults of public bug reports, rebuilt in a few lines, each beside its fix."""

import copy

import torch
from tools.audit.cases.registry import fault, healthy
from torch import nn
from torch.nn import functional as F

import precision_lab as lab

BF16, FP16 = torch.bfloat16, torch.float16


def jsd(student, teacher, beta):
    p, q = teacher.log_softmax(-1), student.log_softmax(-1)
    if beta in (0, 1):
        p, q = (q, p) if beta else (p, q)
        return (p.exp() * (p - q)).sum(-1).mean()
    mixture = torch.logaddexp(p, q) - 0.6931471805599453
    return 0.5 * (p.exp() * (p - mixture) + q.exp() * (q - mixture)).sum(-1).mean()


def jsd_inputs(logit_std, closeness=None, tokens=64, hidden=64, vocabulary=1024):
    x, t = torch.randn(tokens, hidden), torch.randn(tokens, hidden)
    w, v = (torch.randn(vocabulary, hidden) * logit_std / hidden**0.5 for _ in range(2))
    t, v = (t, v) if closeness is None else (x + closeness * t, w)
    return x.to(BF16).requires_grad_(), t.to(BF16), w.to(BF16), v.to(BF16)


def jsd_loss(x, t, w, v, beta, fixed):
    def head(states, weight):
        return states.float() @ weight.float().T if fixed else (states @ weight.T).float()

    return jsd(head(x, w), head(t, v), beta)


def _jsd_step(fixed, beta, *settings):
    inputs = jsd_inputs(*settings)
    return lambda: jsd_loss(*inputs, beta, fixed).backward()


@fault("rounded_then_widened", "mm")
def jsd_large_logits(fixed):
    return _jsd_step(fixed, 1, 30)


@fault("rounded_then_widened", "mm")
def jsd_forward_kl(fixed):
    return _jsd_step(fixed, 0, 30)


@fault("rounded_then_widened", "mm")
def jsd_symmetric(fixed):
    return _jsd_step(fixed, 0.5, 10)


@fault("rounded_then_widened", "mm")
def jsd_close_teacher(fixed):
    return _jsd_step(fixed, 0.5, 3, 0.1)


@fault("rounded_then_widened", "mm")
def jsd_very_close_teacher(fixed):
    return _jsd_step(fixed, 0.5, 3, 0.01)


@healthy
def jsd_small_logits():
    return _jsd_step(False, 0.5, 1)


def _rope_scores(narrowed, length=8192):
    inv_freq, positions = 10000 ** -torch.arange(0, 1, 1 / 64), torch.arange(float(length))
    q, k = torch.randn(64, 128), torch.randn(1024, 128)

    def cast(name, x):
        return x.to(BF16).float() if name == narrowed else x

    def rotate(x, at):
        angles = at[:, None] * cast("inv_freq", inv_freq)
        cos, sin, (a, b) = cast("tables", angles.cos()), cast("tables", angles.sin()), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def scores():
        at = cast("positions", positions)
        return rotate(q, at[-64:]) @ rotate(k, at[:: length // 1024]).T

    return scores


@fault("narrowed_input", "_to_copy")
def rope_frequencies_cast(fixed):
    return _rope_scores(None if fixed else "inv_freq", 131072)


@fault("index_collision", "_to_copy")
def rope_positions_cast(fixed):
    return _rope_scores(None if fixed else "positions")


@healthy
def rope_tables_cast():
    return _rope_scores("tables")


@fault("dtype_mismatch", "rotary_kernel")
def kernel_that_requires_fp32_tables(fixed):
    def rotary_kernel(x, cos):
        assert cos.dtype == torch.float32
        return x * cos

    x, cos = torch.randn(8), torch.rand(8)
    return lambda: rotary_kernel(x, cos if fixed else cos.to(BF16))


@fault("dtype_mismatch", "convolution", "conv2d")
def fp32_pixels(fixed):
    tower, pixels = nn.Conv2d(3, 8, 4, 4).to(BF16), torch.rand(1, 3, 16, 16)
    return lambda: tower(pixels.to(BF16) if fixed else pixels)


@fault("dtype_mismatch", "native_layer_norm")
def fp32_position_embedding(fixed):
    norm, x, positions = nn.LayerNorm(16).to(BF16), torch.randn(4, 16).to(BF16), torch.randn(4, 16)
    return lambda: norm(x + (positions.to(BF16) if fixed else positions))


def _stale_amax(std, stale):
    w = torch.randn(256, 256) * std

    def quantise():
        scale = 448 / (0.091 if stale else w.abs().max())
        return (w * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale

    return quantise


@fault("bad_scale", "clamp")
def stale_amax_clips(fixed):
    return _stale_amax(0.05, not fixed)


@fault("bad_scale", "_to_copy")
def stale_amax_flushes(fixed):
    return _stale_amax(2e-7, not fixed)


@healthy
def stale_amax_1000_times_too_large():
    return _stale_amax(2e-5, True)


@fault("bad_scale", "quantize")
def stale_delayed_scaler(fixed):
    scaler, w = lab.DelayedScaler(), torch.randn(64, 64) * 0.2
    scaler.quantize(w if fixed else w / 10)
    scaler.update()
    return lambda: scaler.quantize(w).values.sum(0)


@fault("overflow", "pow")
def rms_norm_in_fp16(fixed):
    x = torch.tensor([300, 1, 2, 3], dtype=FP16)

    def norm():
        y = x.float() if fixed else x
        return (y * torch.rsqrt(y.pow(2).mean() + 1e-6)).to(FP16)

    return norm


@fault("overflow", "add")
def most_negative_mask(fixed):
    scores, mask = torch.tensor([-20, -21], dtype=FP16), torch.full((2,), -65504, dtype=FP16)
    return lambda: ((scores.float() if fixed else scores) + mask).softmax(-1)


@fault("overflow", "mm")
def attention_scaled_late(fixed):
    q = torch.full((1, 64), 40, dtype=FP16)
    k = torch.cat([q, q / 2])
    return lambda: ((q / 8) @ k.T if fixed else q @ k.T / 8).softmax(-1)


@fault("underflow", "addcmul", "add")
def adam_in_fp16(fixed):
    p = nn.Parameter(torch.ones(3, dtype=torch.float32 if fixed else FP16))
    p.grad = torch.tensor([0, 1e-3, 1]).to(p)
    return torch.optim.Adam([p], 1e-3).step


@fault("underflow", "_to_copy")
def gradient_stored_before_scaling(fixed):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            gradient = logits.float().softmax(-1)
            gradient[0, 0] -= 1
            ctx.gradient = gradient / 32768 if fixed else (gradient / 32768).half()
            return -logits.float().log_softmax(-1)[0, 0] / 32768

        @staticmethod
        def backward(ctx, scale):
            return (ctx.gradient * scale).half()

    logits = torch.zeros(1, 4096, dtype=FP16, requires_grad=True)
    return lambda: (Fused.apply(logits) * 1024).backward()


@fault("underflow", "exp")
def mixture_of_probabilities(fixed):
    a, b = torch.tensor([0.0, -1, -120]), torch.tensor([-1.0, 0, -120])

    def loss():
        p, q = a.log_softmax(-1), b.log_softmax(-1)
        mixture = (0.5 * p.exp() + 0.5 * q.exp()).log()
        return 0.5 * (p.exp() * (p - mixture) + q.exp() * (q - mixture)).sum()

    return (lambda: jsd(a, b, 0.5)) if fixed else loss


@fault("absorbed_update", "addcdiv")
def norm_weights_that_never_move(fixed):
    def train():
        p = nn.Parameter(torch.tensor([1, 0.01], dtype=torch.float32 if fixed else BF16))
        optimizer = torch.optim.AdamW([p], 1e-4, weight_decay=0)
        for _ in range(100):
            p.grad = torch.ones_like(p)
            optimizer.step()
        return p

    return train


@fault("absorbed_update", "add")
def gradients_accumulated_in_bf16(fixed):
    p = nn.Parameter(torch.ones(1, dtype=torch.float32 if fixed else BF16))

    def accumulate():
        for _ in range(1024):
            (p * 2.0**-10).sum().backward()

    return accumulate


@fault("cancellation", "sub")
def variance_in_one_pass(fixed):
    x = torch.tensor([99.99, 100.01])
    return lambda: (x - x.mean()).pow(2).mean() if fixed else x.pow(2).mean() - x.mean().pow(2)


def _true_class_gradient(logit, fixed):
    logits = torch.tensor([logit, 0], dtype=BF16)

    def gradient():
        p = logits.float().softmax(-1)
        buffer = torch.empty_like(logits).copy_(p)
        buffer[0] = (p[0] if fixed else buffer[0].float()) - 1
        return buffer

    return gradient


@fault("cancellation", "sub")
def true_class_gradient(fixed):
    return _true_class_gradient(7, fixed)


@fault("cancellation", "sub")
def true_class_gradient_less_confident(fixed):
    return _true_class_gradient(4.5, fixed)


@fault("rounded_then_widened", "mm")
def bf16_policy_head(fixed):
    h, w = torch.ones(1, 2, dtype=BF16), torch.tensor([[32, 0.125], [32, 0]], dtype=BF16)
    return lambda: (h.float() @ w.float().T if fixed else (h @ w.T).float()).log_softmax(-1)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.tensor([10000 ** (-2 / 128)]))

    def forward(self, positions):
        return (positions * self.inv_freq.float()).cos()


@fault("narrowed_input", "_to_copy")
def buffer_cast_before_the_call(fixed):
    rotary, positions = Rotary() if fixed else Rotary().to(BF16), torch.tensor([8191.0])
    return lambda: rotary(positions)


@fault("narrowed_input", "_to_copy")
def buffer_cast_in_the_call(fixed):
    rotary, positions = Rotary(), torch.tensor([8191.0])
    return lambda: (rotary if fixed else copy.deepcopy(rotary).to(BF16))(positions)


@fault("narrowed_input", "_to_copy")
def diffusion_timestep(fixed):
    t = torch.tensor([937.0, 999.0])
    return lambda: t.cos().to(BF16) if fixed else t.to(BF16).cos()


@fault("index_collision", "arange")
def positions_in_bf16(fixed):
    frequency = torch.ones(1, dtype=BF16)
    return lambda: (torch.arange(256, 258, dtype=torch.float32 if fixed else BF16) * frequency).cos()


@fault("bad_scale", "div")
def amax_of_zero(fixed):
    x = torch.tensor([[0.0, 0], [1, 2]])

    def quantise():
        scale = x.abs().amax(1, keepdim=True).clamp(min=1e-12 * fixed) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    return quantise


@fault("bad_scale", "_to_copy")
def wrong_maximum_for_fnuz(fixed):
    x = torch.tensor([0.25, 0.5, 0.75, 1])

    def quantise():
        scale = (240 if fixed else 448) / x.abs().max()
        return (x * scale).to(torch.float8_e4m3fnuz).float() / scale

    return quantise


@fault("dtype_mismatch", "mm")
def fp32_norm_before_a_bf16_head(fixed):
    x, weight, head = torch.randn(1, 8).to(BF16), torch.ones(8), torch.randn(4, 8).to(BF16)

    def forward():
        hidden = weight * (x * x.pow(2).mean(-1, keepdim=True).rsqrt())
        return F.linear(hidden.to(BF16) if fixed else hidden, head)

    return forward
