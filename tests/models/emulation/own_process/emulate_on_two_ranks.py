"""Run by torchrun: two ranks that share each batch must equal one process that takes all of it."""

import copy
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from builders import moe
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import precision_lab as lab

dist.init_process_group("gloo")
torch.manual_seed(0)
world, batches = dist.group.WORLD, torch.randn(3, 64, 32) * torch.rand(3, 64, 1) * 9
original = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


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


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


# 48 hidden units leave each rank 24, so blocks straddle the shards. One rank holds the largest weights.
uneven = torch.nn.Sequential(
    torch.nn.Linear(32, 48), torch.nn.ReLU(), torch.nn.Linear(48, 32), torch.nn.Linear(32, 8)
)
uneven[0].weight.data[24:] *= 20
for name in "fp8", "fp8_current", "fp8_rowwise", "mxfp8", "nvfp4":
    # Seeds depend on the rank, and the ranks that share a weight draw as the first does.
    plan = {"*": name, "3": "mxfp8"}
    with mock.patch.object(dist, "get_rank", lambda: 0):
        expected, whole = train(copy.deepcopy(uneven), plan, batches, None)
    got, table = train(tensor_parallel(copy.deepcopy(uneven)), plan, batches, None)
    assert all(
        (ours - theirs).norm() < 1e-6 * theirs.norm() for ours, theirs in zip(got, expected, strict=True)
    ), name
    assert table.amax.equals(whole.amax) and table.scale.equals(whole.scale), name

# Each rank has tokens for an expert that the other never runs.
stack, counts = moe.Stack("slices", inputs=32), [[32, 32, 0, 0], [0, 32, 32, 0]][dist.get_rank()]
with lab.emulate(stack, "fp8", group=world) as run:
    for x in batches:
        stack(x * (1 + dist.get_rank()), counts).sum().backward()
states = [None, None]
dist.all_gather_object(states, run.state_dict())
assert states[0] == states[1] and sorted(states[0]["scalers"]) == ["up.0", "up.1", "up.2"]
shared = max(batches[:, 32:].abs().max(), 2 * batches[:, :32].abs().max())
assert max(states[0]["scalers"]["up.1"]["x"]["amax_history"]) == shared

sharded_stack = fully_shard(moe.Stack("grouped_mm", inputs=32), mesh=init_device_mesh("cpu", (2,)))
with lab.emulate(sharded_stack, {"up.1": "mxfp8"}) as run:
    sharded_stack(batches[0], counts).sum().backward()
assert set(run.table().layer) == {"up.1"} and run.coverage == 0.5

# Expert parallelism: each rank multiplies its own two experts, which keep their numbers in the whole stack.
spread = moe.Stack("local", inputs=32)
spread.up = torch.nn.Parameter(distribute_tensor(spread.up.data, init_device_mesh("cpu", (2,)), [Shard(0)]))
moe.SPELLINGS["local"] = lambda x, w, counts: moe.SPELLINGS["grouped_mm"](x, w.to_local(), counts)
with lab.emulate(spread, "fp8", group=world) as run:
    spread(batches[0], [40, 24]).sum().backward()
assert (
    list(run.table().layer.unique()) == [f"up.{2 * dist.get_rank() + i}" for i in (0, 1)]
    and run.coverage == 1
)


def cross_entropy(output, batch):
    return torch.nn.functional.cross_entropy(output, batch[1])


# compare and search under FSDP2. Blocks of 32 rows never cross the ranks' halves of a batch.
labelled = [(x, torch.randint(32, (64,), generator=torch.Generator().manual_seed(0))) for x in batches]
halves = [tuple(part.chunk(2)[dist.get_rank()] for part in batch) for batch in labelled]
for gradients in True, False:
    alone = lab.compare(original, labelled, ["mxfp4"], cross_entropy, gradients=gradients)
    model = sharded(copy.deepcopy(original))
    together = lab.compare(model, halves, ["mxfp4"], cross_entropy, gradients=gradients)
    columns = ["kl", "loss_change", "perplexity", "top1_agreement", "coverage"]
    columns += ["grad_error", "grad_bias"] if gradients else []
    assert np.allclose(together.summary.loc["mxfp4", columns], alone.summary.loc["mxfp4", columns], 1e-3)
    assert np.allclose(together.causes.share, alone.causes.share, atol=0.05)
    assert together.headline("mxfp4") == alone.headline("mxfp4") and all(
        p.grad is None for p in model.parameters()
    )
searches = [
    lab.search(*pair, ["mxfp4"], 0.5, loss_fn=cross_entropy)
    for pair in ((original, labelled), (model, halves))
]
assert searches[0].plan == searches[1].plan and np.allclose(*(each.points.kl[0] for each in searches), 1e-3)

narrow = copy.deepcopy(original).bfloat16()
alone = lab.compare(narrow, labelled, ["mxfp4"], cross_entropy).summary.loc["mxfp4"]
with pytest.raises(lab.Unsupported, match="param_dtype="):
    lab.compare(sharded(copy.deepcopy(narrow)), halves, ["mxfp4"], cross_entropy)
model = sharded(narrow, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32))
together = lab.compare(model, halves, ["mxfp4"], cross_entropy).summary.loc["mxfp4"]
assert np.allclose(together[["kl", "grad_error"]], alone[["kl", "grad_error"]], 1e-2)
dist.barrier()
os._exit(0)  # torch's gloo threads can abort a normal exit while FSDP2's mesh still holds the group
