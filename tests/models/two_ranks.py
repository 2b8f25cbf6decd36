"""Run by torchrun: two ranks that share each batch must equal one process that takes all of it."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import precision_lab as lab

dist.init_process_group("gloo")
torch.manual_seed(0)
world, batches = dist.group.WORLD, torch.randn(3, 64, 32) * torch.rand(3, 64, 1) * 9
original = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, name, data, group):
    with lab.emulate(model, name, group=group) as run:
        for x in data:
            model(x).square().sum().backward()
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()], run.table(group)


for name in "fp8", "mxfp8":
    expected, whole = train(copy.deepcopy(original), name, batches, None)
    for wrap in torch.nn.parallel.DistributedDataParallel, sharded:
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions:
            got, merged = train(
                wrap(copy.deepcopy(original)), name, batches.chunk(2, 1)[dist.get_rank()], world
            )
        assert sum(len(call.args) == 3 for call in reductions.call_args_list) == (6 if name == "fp8" else 0)
        for ours, theirs in zip(got, expected, strict=True):
            assert (2 * ours - theirs).norm() < 1e-5 * theirs.norm(), (name, wrap)
        for column in "amax", "scale", "rel_error", "clipped_fraction":
            torch.testing.assert_close(
                *(torch.tensor(t[column].to_numpy()) for t in (merged, whole)), rtol=1e-4, atol=0
            )
dist.barrier()
os._exit(0)  # torch's gloo threads can abort a normal exit while FSDP2's mesh still holds the group
