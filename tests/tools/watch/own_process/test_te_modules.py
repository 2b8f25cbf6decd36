"""Run by `test_libraries.py` in a process of its own. Transformer Engine's real modules train under a watch,
with stand-ins for their CUDA kernels."""

from contextlib import nullcontext

import pytest
import torch
from stand_ins import operand_kernels
from stand_ins.te_training_on_cpu import te
from tools.watch.twin_trainings import first_amaxes, rows, true_amaxes, watched_twin
from torch import nn
from transformer_engine.common import recipe

import precision_lab as lab
from precision_lab.core import kernels

PLAIN = {"bias": False, "device": "cpu"}
NORMED = PLAIN | {"normalization": "RMSNorm"}
COUNTS = [16, 0, 16]


@pytest.fixture(autouse=True)
def _cpu_kernels(monkeypatch):
    """Every tensor here claims to be on a GPU."""
    load = kernels.drivers.load
    monkeypatch.setattr(kernels.drivers, "driver_for", lambda x, job: load("cpu." + job))
    monkeypatch.setattr(
        kernels.drivers, "load", lambda name: operand_kernels if name == "gpu.operands" else load(name)
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        te.quantization.FP8GlobalStateManager.reset()
        self.linear, self.experts = te.Linear(32, 32, **PLAIN), te.GroupedLinear(3, 32, 32, **PLAIN)
        self.qk = te.LayerNormLinear(32, 32, parameters_split=("query", "key"), **NORMED)
        self.mlp = te.LayerNormMLP(32, 64, activation="relu", **NORMED)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 4)

    def forward(self, x):
        return self.mlp(self.qk(self.experts(self.linear(x), m_splits=COUNTS)))


def linear(weight):
    layer = nn.Linear(*weight.T.shape, bias=False)
    layer.weight.data.copy_(weight.detach())
    return layer


def in_plain_torch(model):
    weights = dict(model.named_parameters())
    weights |= {"linear": model.linear.weight, "qk": torch.cat([model.qk.query_weight, model.qk.key_weight])}
    names = "linear", "experts.weight0", "experts.weight2", "qk", "mlp.fc1_weight", "mlp.fc2_weight"

    def norm(x, module):
        return x * (x.square().mean(1, keepdim=True) + module.eps).rsqrt() * module.layer_norm_weight

    def run(layers):
        first, left, right, qk, up, down = layers
        x = torch.cat(
            [expert(part) for expert, part in zip((left, right), first(rows(0)).chunk(2), strict=True)]
        )
        down(up(norm(qk(norm(x, model.qk)), model.mlp)).relu()).square().mean().backward()

    found = true_amaxes(nn.ModuleList(linear(weights[name]) for name in names), run)
    return {(names[int(at)], tensor): amax for (at, tensor), amax in found.items()}


@pytest.mark.parametrize("scaling", [None, recipe.DelayedScaling, recipe.Float8CurrentScaling])
def test_modules(scaling):
    def step(model, optimizer, number):
        with te.autocast(recipe=scaling()) if scaling else nullcontext():
            y = model(rows(number))
        y.square().sum().div(y.numel()).backward()
        optimizer.step()
        optimizer.zero_grad()

    w, expected = watched_twin(Model, step), in_plain_torch(Model())
    del expected["mlp.fc1_weight", "dy"], expected["mlp.fc2_weight", "x"]
    assert expected == first_amaxes(w, 0.5 if scaling else 1e-5) and not w.log.notes
    assert w.log.unseen == ["experts.weight1", "dy of mlp.fc1_weight", "x of mlp.fc2_weight"]
    assert w.log.amaxes().shape == (3, 16) and w.log.amaxes().notna().all(axis=None)
    assert w.table().rel_error.min() > 0.01  # the tensors have not been cast already


@pytest.mark.parametrize("name", ["linear", "experts", "qk", "mlp"])
def test_the_other_tools_refuse_these_modules_and_point_to_watch(name):
    model, x = nn.Sequential(nn.Linear(32, 32), getattr(Model(), name)), torch.randn(32, 32)
    for call in (
        lambda: lab.emulate(model, "nvfp4"),
        lambda: lab.compare(model, [x], ["nvfp4"], lambda y, _: y.sum()),
        lambda: lab.search(model, [x, x], ["bf16", "nvfp4"], loss_fn=lambda y, _: y.sum()),
    ):
        with pytest.raises(lab.Unsupported, match=r"1 is a \w+ of Transformer Engine.* lab\.watch"):
            call()
