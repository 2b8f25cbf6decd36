"""What a product costs besides its arithmetic, in things that can be counted."""

import cProfile
import pstats
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from stand_ins.cuda_card import cuda_stand_in
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import precision_lab as lab
from precision_lab.core.kernels import drivers

RECIPES = ["fp8", "fp8_current", "fp8_rowwise", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]
SIDE, TOKENS = 128, 256


class Experts(nn.Module):
    """A stack whose first expert is idle. The others have from a few tokens to many."""

    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, SIDE, SIDE) / 16)
        self.register_buffer("ends", (TOKENS * torch.linspace(0, 1, count) ** 9).int())

    def forward(self, x):
        return functional.grouped_mm(x, self.weight.mT, offs=self.ends)


def layers(count, bias=True):
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias) for _ in range(count)))


def python_calls(model, recipe, backward):
    """The calls of a pass, once everything has been decided. The weights change before each step."""
    x, profile = torch.randn(TOKENS, SIDE, requires_grad=True), cProfile.Profile()
    with lab.emulate(model, recipe) if recipe else nullcontext():
        for is_counted in False, False, True:
            with profile if is_counted else nullcontext():
                y = model(x)
                if backward:
                    y.backward(y.detach())
            if backward:
                torch._foreach_mul_([parameter.data for parameter in model.parameters()], 1.01)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("backward", "most"), [(False, 100), (True, 300)])
def test_a_layer_takes_few_python_calls(recipe, backward, most):
    """The step itself takes about 50 more, which a model's many layers share."""
    extra = python_calls(layers(48), recipe, backward) - python_calls(layers(48), None, backward)
    assert 20 < extra / 48 <= most


@pytest.mark.parametrize("recipe", RECIPES)
def test_python_does_as_much_for_128_experts_as_for_8(recipe, monkeypatch):
    monkeypatch.setattr(
        "precision_lab.core.kernels.allocation.HUGE_PAGE_BYTES", 1 << 40
    )  # large buffers take a few more
    monkeypatch.setattr("precision_lab.core.kernels.allocation.MOST_ZEROS", 1 << 20)
    assert python_calls(Experts(8), recipe, True) == python_calls(Experts(128), recipe, True)


class Launches(TorchDispatchMode):
    """Counts the ops that would launch a kernel. A product gives zeros, since only its launch matters."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        self.card.launches += not (op.is_view or "empty" in name or name == "_unsafe_view")
        if "scaled_mm" in name:
            return torch.zeros(len(args[0]), args[1].shape[1], dtype=args[9], device="cuda")
        return op(*args, **(kwargs or {}))


@contextmanager
def counting_h100():
    """A pretended H100 on which the Triton drivers do all but run their kernels."""
    pytest.importorskip("triton")
    real = {name: drivers.load(name) for name in ("gpu.operands", "gpu.product")}
    card = SimpleNamespace(launches=0)

    def launch(*_):
        card.launches += 1

    with (
        pretend_gpu(capability=(9, 0)) as card.gpu,
        mock.patch.object(drivers, "load", real.__getitem__),
        mock.patch.object(real["gpu.operands"].Launch, "__call__", launch),
        mock.patch.object(real["gpu.operands"], "_stream_of", lambda x: "pretended"),
        mock.patch.object(torch.version, "cuda", "13.0"),
        Launches(card),
    ):
        yield card


def launches_and_waits(card, model, recipe):
    """Those of one step, once everything has been decided."""
    x = torch.ones(TOKENS - 3, SIDE, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with lab.emulate(model.cuda().bfloat16(), recipe):
        for _ in range(2):
            card.launches = card.gpu.waits = 0
            torch.autograd.grad(model(x), [x, *model.parameters()], x)
        return card.launches, card.gpu.waits


@pytest.mark.parametrize("recipe", [*RECIPES, "bf16", "w4a16"])
def test_a_layers_step_takes_few_launches_and_no_wait(recipe):
    with counting_h100() as card:
        (few, _), (many, waits) = (launches_and_waits(card, layers(n, False), recipe) for n in (2, 6))
        (few_biased, _), (many_biased, _) = (launches_and_waits(card, layers(n), recipe) for n in (2, 6))
    assert 6 <= (many - few) / 4 <= (many_biased - few_biased) / 4 <= 12 and waits == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stack_takes_as_many_launches_for_128_experts_as_for_8_and_no_wait(recipe):
    with counting_h100() as card:
        few, many, deep = (
            launches_and_waits(card, nn.Sequential(*map(Experts, counts)), recipe)
            for counts in ([8], [128], [8, 8])
        )
    assert few == many and many[1] == 0 and deep[0] - few[0] <= (27 if recipe == "nvfp4" else 12)


@pytest.mark.parametrize(
    ("recipe", "read", "written"),
    [
        ("fp8", 5, 6),
        ("fp8_current", 5, 6),
        ("fp8_rowwise", 6, 6),
        ("fp8_block", 6, 6),
        ("mxfp8", 6, 12),
        ("nvfp4", 6, 12),
        ("bf16", 5, 0),
    ],
)
def test_casts_write_only_what_the_products_read(recipe, read, written):
    """x, the weight and dy have the same size here, and each is an operand twice. So 6 is a byte for each."""
    layer, x = nn.Linear(SIDE, SIDE).bfloat16(), torch.randn(SIDE, SIDE).bfloat16().requires_grad_()
    with (
        cuda_stand_in() as card,
        mock.patch.object(card.triton, "cast", wraps=card.triton.cast) as cast,
        lab.emulate(layer, recipe),
    ):
        layer(x).backward(x.detach())
    operands = [operand for call in cast.call_args_list for operand in call.args[1]]
    assert len(operands) == read
    assert sum(target.nbytes for _, targets, *_ in operands for target in targets) == written * x.numel()
