"""Run by torchrun, with a folder for the logs. Two watching ranks must find what one process finds."""

import os
import sys
import warnings
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from tools.watch.twin_trainings import rows, values, watched_twin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import precision_lab as lab
from precision_lab.tools.watch import log_format, measurer

dist.init_process_group("gloo", timeout=timedelta(seconds=60))  # a rank that hangs then fails
folder, rank, mesh = Path(sys.argv[1]), dist.get_rank(), init_device_mesh("cpu", (2,))


def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


def replicated():
    return DistributedDataParallel(plain())


def sharded(is_compiled=False):
    model = plain()
    if is_compiled:
        model[0] = torch.compile(model[0], backend="eager")
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-4)


def accumulating(model, optimizer, step):
    for part in range(2):
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(part == 1)
        with model.no_sync() if hasattr(model, "no_sync") and not part else nullcontext():
            model(rows(10 * step + 2 * part + rank) * (1 + rank)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def alone(model, optimizer, step):
    for part, owner in product(range(2), range(2)):
        model(rows(10 * step + 2 * part + owner) * (1 + owner)).square().sum().backward()
    for parameter in model.parameters():
        parameter.grad /= 2
    optimizer.step()
    optimizer.zero_grad()


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-3, 0, equal_nan=True), (ours, theirs)


COLUMNS = ["step", "count", "amax", "rel_error", "row_error", "overshoot"]
recipes = "fp8", "mxfp8"
whole = watched_twin(plain, alone, sgd, recipes=recipes)
for make in replicated, sharded:
    w = watched_twin(make, accumulating, sgd, recipes=recipes, log=folder / f"{make.__name__}.jsonl")
    # A delayed scale's first step has no history, so each batch has a scale of its own in both.
    assert_same(w.table()[COLUMNS], whole.table()[COLUMNS])
    assert_same(w.log.amaxes(), whole.log.amaxes())
    assert_same(*(each.log.scalars()[["fp16_headroom", "bf16_updates_lost"]] for each in (w, whole)))
    assert w.log.scalars().bf16_gradient_sum_error.between(2**-10, 2**-7).all() and not w.log.unseen

# Only the first rank has the log, from which both must take their step and their scales.
model = replicated()
optimizer = sgd(model)
for steps in range(1), range(1, 3):
    with lab.watch(model, recipes, optimizer, 2, folder / "resumed.jsonl") as w:
        for step in steps:
            accumulating(model, optimizer, step)
assert_same(*(each.table().query("step == 2")[COLUMNS] for each in (w, whole)))

for make in (
    lambda: torch.compile(replicated(), backend="eager"),
    lambda: DistributedDataParallel(torch.compile(plain(), backend="eager")),
    lambda: sharded(is_compiled=True),
):
    table = watched_twin(make, accumulating, sgd).table()
    assert table.groupby("layer").size().to_dict() == {"0": 6, "2": 6}
    assert set(table.query("layer == '0' and tensor == 'x'")["count"]) == {2 * 32 * 32}


class Experts(nn.Module):
    """Each rank has tokens for an expert that the other never runs."""

    def __init__(self):
        super().__init__()
        self.stack, self.listed = (
            nn.Parameter(torch.randn(2, 32, 32)),
            nn.ModuleList(map(nn.Linear, [32] * 2, [32] * 2)),
        )

    def forward(self, x):
        return self.listed[rank](x @ self.stack[rank].T)


w = watched_twin(lambda: DistributedDataParallel(Experts(), find_unused_parameters=True), accumulating, sgd)
assert w.log.amaxes().shape == (3, 12) and not w.log.unseen and not w.log.notes
assert w.log.amaxes()["stack.1", "x"][1] == 2 * torch.cat([rows(11), rows(13)]).abs().max()


def train(make, has_optimizer, fault=None):
    """The fault begins on one rank, at one step."""
    model = make()
    optimizer = sgd(model)
    watching = lab.watch(model, ["fp8"], optimizer if has_optimizer else None, 2) if fault else None
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        for step in range(-1, 5):
            if fault and fault[:2] == (rank, step):
                undo.enter_context(mock.patch.object(*fault[2:], side_effect=OSError(28, "No space left")))
            if step < 0:
                undo.enter_context(watching or nullcontext())
            else:
                accumulating(model, optimizer, step)
    assert not fault or "No space left" in watching.stopped
    return list(map(values, model.parameters()))


for make, has_optimizer in product((replicated, sharded, lambda: sharded(is_compiled=True)), (True, False)):
    expected = train(make, has_optimizer)
    for fault in (
        (0, -1, log_format.LogWriter, "_write"),
        (0, 1, log_format.LogWriter, "_write"),
        (1, 2, measurer.Measurer, "see"),
    ):
        assert all(map(torch.equal, train(make, has_optimizer, fault), expected))
dist.barrier()
os._exit(0)  # torch's gloo threads can abort a normal exit while FSDP2's mesh still holds the group
