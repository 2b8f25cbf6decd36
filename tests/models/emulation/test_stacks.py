"""A stack whose experts share their casts and products gives what its experts give in turn."""

import pytest
import torch
from stand_ins.pretend_gpu import pretend_gpu
from torch import nn
from torch.nn import functional

import precision_lab as lab


class Stack(nn.Module):
    """Uses its experts once for each list of ends."""

    def __init__(self, side=32):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.experts = nn.Parameter(torch.randn(4, side, side, generator=generator) / side**0.5)

    def forward(self, x, *uses):
        for ends in uses:
            x = functional.grouped_mm(x, self.experts.mT, offs=torch.tensor(ends, dtype=torch.int32))
        return x


class Picked(Stack):
    """Gathers an expert for each token, and adds up the results for each list of choices."""

    def forward(self, x, *uses):
        return sum(torch.bmm(self.experts[torch.tensor(ids)], x[..., None])[..., 0] for ids in uses)


def step(model, recipe, x, uses, **settings):
    x = x.clone().requires_grad_()
    with lab.emulate(model, recipe, **settings):
        y = model(x, *uses)
        y.square().sum().backward()
    return y, x.grad, model.experts.grad


@pytest.mark.parametrize(
    ("kind", "side", "recipe", "uses"),
    [
        (Stack, 32, "nvfp4", [(5, 5, 16, 16), (4, 8, 12, 16)]),
        (Picked, 32, "nvfp4", [[0] * 8 + [1] * 8, [0] * 8 + [2] * 8]),
        (Stack, 128, "fp16", [(4, 8, 12, 16)]),
        (Stack, 128, lab.recipe("mxfp8", param_dtype="bf16"), [(4, 8, 12, 16)]),
    ],
)
def test_capturing_an_expert_changes_no_bit(kind, side, recipe, uses):
    """A captured expert makes the experts take turns."""
    x = torch.randn(16, side)
    together, in_turn = (step(kind(side), recipe, x, uses, capture=names) for names in ((), "experts.0"))
    assert all(map(torch.equal, together, in_turn))


def test_evaluation_starts_no_history_for_an_idle_expert():
    def scales_of_x(validates):
        model, x = Stack(), torch.ones(16, 32)
        with lab.emulate(model, "fp8") as run:
            model(x, [16] * 4).sum().backward()
            if validates:
                with torch.no_grad():
                    model(1000 * x, [8, 16, 16, 16])
            model(x, [8, 16, 16, 16]).sum().backward()
        return [run.state_dict()["scalers"][f"experts.{n}"]["x"]["encode_scale"] for n in (0, 1)]

    assert scales_of_x(False) == [448, 448]
    # As in Transformer Engine, an expert that has trained remembers what it met in evaluation.
    assert scales_of_x(True) == [pytest.approx(0.448), 448]


def test_picked_experts_run_on_a_gpu():
    x, uses = torch.randn(6, 32), [[3, 1, 3, 0, 1, 1]]
    expected = step(Picked(), "mxfp8", x, uses)
    with pretend_gpu():
        found = [y.cpu() for y in step(Picked().to("cuda"), "mxfp8", x.cuda(), uses)]
    for y, reference in zip(found, expected, strict=True):
        assert (y - reference).norm() < 0.02 * reference.norm()


@pytest.mark.parametrize("counts", [[24], [8, 0, 37, 16]])
def test_each_experts_last_tokens_are_rotated_as_if_padded(counts):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Parameter(torch.randn(len(counts), 32, 32))

        def forward(self, x):
            return torch.nn.functional.grouped_mm(x, self.up.mT, offs=torch.tensor(counts).cumsum(0).int())

    rotated = lab.Scheme("e2m1", (1, 16), "e4m3", hadamard=True)
    model, (x, dy) = Stack(), torch.randn(2, sum(counts), 32)
    with lab.emulate(model, lab.recipe("nvfp4", wgrad=lab.Product(rotated, rotated))):
        model(x).backward(dy)
    for got, *own in zip(model.up.grad, dy.split(counts), x.split(counts), strict=True):
        left, right = (torch.cat([part, torch.zeros(48 - len(part), 32)]) for part in own)
        torch.testing.assert_close(got, lab.gemm(left.T, right, inputs=rotated).values, atol=1e-4, rtol=0)
