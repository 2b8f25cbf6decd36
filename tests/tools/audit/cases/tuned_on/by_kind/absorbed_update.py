"""Faults of the kind "absorbed_update", each with its fix. The code and the labels are model-written."""

import torch
from tools.audit.cases.registry import fault
from torch import nn

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32


def gradients(loss, module):
    loss.backward()
    return [p.grad for p in module.parameters()]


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


@fault("absorbed_update", "addmm")
def adapter_merged_into_bf16_weights(fixed):
    w, a, b = torch.randn(32, 32).bfloat16(), torch.randn(4, 32).bfloat16(), torch.randn(32, 4).bfloat16()

    def run():
        dtype = FP32 if fixed else BF16
        merged = w.to(dtype, copy=True).addmm_(b.to(dtype), a.to(dtype), alpha=3e-4)
        return merged - w

    return run


@fault("absorbed_update", "add", "_foreach_add")
def momentum_sgd_on_fp16_scales(fixed):
    gain = nn.Parameter(torch.full((32,), 4.0, dtype=FP32 if fixed else FP16))
    opt = torch.optim.SGD([gain], lr=1e-3, momentum=0.5, foreach=True)

    def run():
        for _ in range(80):
            gain.grad = torch.full_like(gain, 0.375)
            opt.step()
        return 4 - gain

    return run


@fault("absorbed_update", "index_put")
def expert_load_histogram(fixed):
    choice = torch.multinomial(torch.tensor([8.0, 4, 1, 1]), 2048, replacement=True)

    def run():
        load = torch.zeros(4, dtype=FP32 if fixed else BF16)
        return load.index_put_((choice,), load.new_ones(2048), accumulate=True) / 2048

    return run


@fault("absorbed_update", "add")
def running_mean_of_observations(fixed):
    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.full((8,), 10.0))
            self.count = 1000

        def forward(self, x):
            self.count += 1
            self.mean += (x - self.mean) / self.count

    tracker, xs = Tracker().to(FP32 if fixed else BF16), (20 + torch.randn(200, 8)).bfloat16()

    def run():
        for x in xs:
            tracker(x)
        return tracker.mean

    return run


@fault("absorbed_update", "add")
def zeroth_order_gradient_estimate(fixed):
    w, directions = torch.randn(64), torch.randn(16, 64)

    def loss(p):
        return 5000 + p.square().mean(-1)

    def run():
        p, z = (w.double(), directions.double()) if fixed else (w, directions)
        return (loss(p + 1e-3 * z) - loss(p - 1e-3 * z)) / 2e-3

    return run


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
