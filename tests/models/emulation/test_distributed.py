from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness.processes import torchrun

from precision_lab.models.tracing.shards import gathered

pytestmark = pytest.mark.slow


def test_ddp_fsdp2_and_tensor_parallelism_equal_one_process():
    torchrun(Path(__file__).parent / "own_process" / "emulate_on_two_ranks.py")


@pytest.mark.parametrize(("device", "current"), [("cuda:3", torch.device("cuda:3")), ("cpu", -1)])
def test_objects_are_gathered_on_the_ranks_own_gpu(device, current, monkeypatch):
    events = []

    @contextmanager
    def on_device(chosen):
        events.append(chosen)
        yield
        events.append("restored")

    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 2)
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *_: events.append("gathered"))
    gathered("value", "group", torch.device(device))
    assert events == [current, "gathered", "restored"]
