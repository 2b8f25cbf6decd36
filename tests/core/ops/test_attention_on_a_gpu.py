"""What can be counted of attention on a GPU: its products' dtypes, its launches and its waits."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import precision_lab as lab
from precision_lab.core import kernels
from precision_lab.core.kernels.layout import KeyTiles
from precision_lab.core.ops.attention import arguments, passes
from precision_lab.core.ops.attention.casting import Caster
from precision_lab.core.ops.attention.products import Products

BF16, FP32 = torch.bfloat16, torch.float32


class Ops(TorchDispatchMode):
    """Counts torch's ops that are no views, and its matrix products by the dtype of their operands."""

    def __init__(self):
        super().__init__()
        self.count, self.products = 0, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.products[args[0].dtype] += 1
        return op(*args, **(kwargs or {}))


@contextmanager
def counted(capability=(9, 0)):
    with pretend_gpu(capability=capability) as gpu, Ops() as ops:
        yield gpu, ops


def inputs(queries=40, keys=300, channels=32):
    return torch.randn(2, 4, queries, channels), *torch.randn(2, 2, 2, keys, channels)


def off_by(got, expected):
    return float((got.cpu() - expected).norm() / expected.norm())


class Fused(nn.Module):
    def forward(self, q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class HandWritten(nn.Module):
    def forward(self, q, k, v):
        scores = q.unflatten(1, (2, -1)) @ k[:, :, None].mT / 4
        return (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)


def step(model, tensors, run):
    """The output and the gradients of Q, K and V."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    with run:
        y = model(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, tensors[0])]


@pytest.mark.parametrize(
    ("how", "in_bf16"),
    [
        *((name, ["Q·Kᵀ", "P·V"]) for name in ("bf16", "fp8", "fp8_dpa", "fp8_block", "mxfp8", "nvfp4")),
        (lab.Scheme("e4m3", (16, 16), "pow2"), ["Q·Kᵀ", "P·V"]),  # its rows are padded
        (lab.Attention("fp8", v="fp16"), ["Q·Kᵀ"]),
        (lab.Attention("fp8", tile=16), ["Q·Kᵀ"]),
        (lab.Attention("fp8", q="int8", k="int8"), ["P·V"]),
        ("fp8_flash", []),
    ],
    ids=lambda how: how if isinstance(how, str) else "",
)
def test_what_is_exact_in_bf16_runs_in_bf16_and_the_kernel_says_so(how, in_bf16):
    tensors = inputs()
    expected = lab.attention(*tensors, how)
    with counted() as (gpu, ops):
        got = lab.attention(*(x.cuda() for x in tensors), how)
        assert gpu.waits == 0 and (ops.products[BF16], ops.products[FP32]) == (len(in_bf16), 2 - len(in_bf16))
        assert [name for name in ("Q·Kᵀ", "P·V") if name in got.kernel] == in_bf16
        assert ("bf16" in got.kernel) == bool(in_bf16)
        difference, causes = off_by(got.values, expected.values), got.stats.causes
    assert difference < expected.stats.p_error / 10  # a few probabilities lie on a tie
    assert causes["p_error"] == pytest.approx(expected.stats.p_error)


@pytest.mark.parametrize(("backend", "capability"), [("emulated", (9, 0)), ("auto", (7, 5))])
@pytest.mark.parametrize(
    "how", ["fp8", "fp8_dpa", lab.Attention("fp8", p=lab.Scheme("e4m3", hadamard=True), normalize_p=True)]
)
def test_the_emulated_backend_and_an_older_card_keep_ieee_sums(how, backend, capability):
    tensors = inputs()
    expected = lab.attention(*tensors, how)
    with counted(capability) as (gpu, ops):
        got = lab.attention(*(x.cuda() for x in tensors), how, backend=backend)
        assert gpu.waits == 0 and set(ops.products) == {FP32} and got.kernel == expected.kernel
        assert torch.equal(got.values.cpu(), expected.values)


@pytest.mark.parametrize(
    ("model", "attention", "backend", "products"),
    [
        (Fused(), "fp8", "auto", {BF16: 7}),
        (Fused(), "fp8", "emulated", {FP32: 7}),
        (Fused(), "mxfp8", "auto", {BF16: 6, FP32: 1}),  # the tiles' maxima lie along the sum of V's gradient
        # The model's own first product runs too, and its own steps follow the cast of the scores' gradient.
        (HandWritten(), "fp8", "auto", {BF16: 4, FP32: 3}),
    ],
)
def test_a_recipes_attention_runs_in_bf16_both_ways_without_a_wait(model, attention, backend, products):
    tensors, recipe = inputs(100, 100), lab.recipe("fp32", attention=attention)
    expected, exact = (step(model, tensors, run) for run in (lab.emulate(model, recipe), torch.enable_grad()))
    with counted() as (gpu, ops):
        run = lab.emulate(model, recipe, backend)
        got = step(model, [x.cuda() for x in tensors], run)
        assert gpu.waits == 0 and ops.products == products
        assert ("bf16 tensor cores" in str(run)) == (backend == "auto")
        got = [x.cpu() for x in got]
    for ours, theirs, unquantised in zip(got, expected, exact, strict=True):
        assert off_by(ours, theirs) < off_by(theirs, unquantised) / 10


@pytest.mark.parametrize(("attention", "recomputed_bands"), [("fp8_dpa", 2), ("fp8", 0)])
def test_only_the_bands_that_cannot_be_kept_for_an_amax_are_computed_again(
    attention, recomputed_bands, monkeypatch
):
    """Delayed scaling needs no amax beforehand."""
    model, tensors, recipe = Fused(), inputs(512, 512, 8), lab.recipe("fp8", attention=attention)
    monkeypatch.setattr(arguments, "CPU_BAND", 8 * 128 * 512)  # four bands

    def step_keeping(bands):
        monkeypatch.setattr(passes, "KEPT_BANDS", bands)
        with Ops() as ops:
            return step(model, tensors, lab.emulate(model, recipe)), ops.products.total()

    (whole, fewest), (parts, more) = step_keeping(4), step_keeping(2)
    assert all(map(torch.equal, whole, parts)) and (fewest, more) == (7 * 4, 7 * 4 + 3 * recomputed_bands)


@pytest.mark.parametrize(
    "settings",
    [
        {"inputs": "fp8", "hardware": "h100"},
        {"inputs": "fp8_dpa", "hardware": "h100", "promote_every": 256},
        {"inputs": "nvfp4", "hardware": "b200"},
    ],
)
def test_the_launches_on_emulated_tensor_cores_do_not_grow_with_the_keys(settings):
    def launches(keys):
        tensors = inputs(4, keys)
        expected = lab.attention(*tensors, **settings).values
        with counted() as (gpu, ops):
            got = lab.attention(*(x.cuda() for x in tensors), **settings).values
            counts = gpu.launches, ops.count
            assert gpu.waits == 0 and torch.equal(got.cpu(), expected)
        return counts

    assert launches(256) == launches(4096)


@pytest.mark.parametrize("device", ["triton", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("has_full_tiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("how", "gpu", "promote_every", "forwards"),
    [
        ("fp8", "h100", None, False),
        ("fp8", "h100", None, True),
        ("fp8", "h100", 128, False),
        ("fp8", "h100", 128, True),
        ("mxfp8", "h100", 32, False),
        ("mxfp8", "b200", None, True),
        ("nvfp4", "b200", None, False),
        ("bf16", "a100", None, False),
    ],
)
def test_triton_adds_the_tiles_of_keys_to_the_cpus_bits(
    how, gpu, promote_every, forwards, has_full_tiles, device, monkeypatch
):
    if has_full_tiles:
        monkeypatch.setattr("precision_lab.core.kernels.gpu.tensor_core.MOST_WARPS", 0)
    settings = lab.Attention(how, tile=64, promote_every=promote_every)
    programs = settings.core_programs(lab.GPUS[gpu])
    products, program = Products(Caster(settings), programs), programs.output
    p, v = torch.rand(1, 1, 2, 3, 140), torch.randn(1, 1, 1, 2, 140) + 0.5
    rescales = None if promote_every == 32 else torch.rand(1, 1, 2, 3, 2)

    def product(device):
        a, b = (
            products.operand(products.caster.store(name, x.to(device)), program, position).core.contiguous()
            for position, (name, x) in enumerate([("p", p), ("v", v)])
        )
        tiles, factors = (
            KeyTiles(64, 64, promote_every or 0, forwards),
            None if rescales is None else rescales.to(device),
        )
        return kernels.tiled_product(a, b, program.step, program.grid, tiles, factors).cpu()

    got = product(device)
    monkeypatch.setattr(kernels.drivers, "driver_for", lambda x, job: kernels.drivers.load("cpu." + job))
    assert torch.equal(got, product("cpu")) and got.all()
