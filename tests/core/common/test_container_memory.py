"""The files follow the kernel's cgroup-v2.rst and cgroup-v1/memory.rst. Sizes are in tenths of a GB."""

import types

import psutil
import pytest
import torch

import precision_lab as lab
from precision_lab.core.common import memory

UNIT = 10**8
V1 = "5:cpu,cpuacct:/other\n4:memory:/pod/box\n1:name=systemd:/other\n0::/\n"
V2 = "0::/pod/box\n"
NO_V1_LIMIT = "9223372036854771712"
V1_STAT = {"cache": 1, "inactive_file": 1, "total_cache": 9, "total_inactive_file": 4, "total_active_file": 3}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def text(value):
        if isinstance(value, dict):
            return "\n".join(f"{key} {size * UNIT}" for key, size in value.items())
        return value if isinstance(value, str) else value * UNIT

    def enter(own, groups, swap=0):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=500 * UNIT))
        monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(free=swap * UNIT))
        monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
        monkeypatch.setattr(memory, "ALL_GROUPS", tmp_path)
        if own:
            (tmp_path / "own").write_text(own)
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / group / f"memory.{name}").write_text(f"{text(value)}\n")

    return enter


def v1(limit, usage, **more):
    return {"limit_in_bytes": limit, "usage_in_bytes": usage, **more}


def v2(limit, usage, **more):
    return {"max": limit, "current": usage, **more}


@pytest.mark.parametrize(
    ("own", "groups", "swap", "free"),
    [
        (None, {}, 10, 510),
        ("0::/\n", {"": v2(20, 5)}, 0, 15),
        (V2, {"pod/box": v2("max", 5), "other": v2(1, 0)}, 0, 500),
        (V2, {"pod/box": v2(900, 5)}, 0, 500),
        (V2, {"pod/box": v2(20, 5), "pod": v2(40, 32)}, 0, 8),
        # Shared memory is part of "file", and cannot be dropped.
        (V2, {"pod": v2(20, 20, stat={"file": 12, "shmem": 5, "inactive_file": 4, "active_file": 3})}, 0, 7),
        (V2, {"pod/box": v2(20, 5)}, 10, 25),
        (V2, {"pod/box": v2(20, 5), "pod": {"swap.max": 3, "swap.current": 1}}, 10, 17),
        (V1, {"memory/pod/box": v1(NO_V1_LIMIT, 5), "memory/other": v1(1, 0)}, 0, 500),
        (V1, {"memory": v1(20, 5)}, 0, 15),  # Docker mounts the container's own group at the top
        (V1, {"memory/pod/box": v1(NO_V1_LIMIT, 5), "memory/pod": v1(20, 19, stat=V1_STAT)}, 0, 8),
        (V1, {"memory": v1(20, 5) | {"memsw.limit_in_bytes": 24, "memsw.usage_in_bytes": 6}}, 10, 18),
    ],
)
def test_the_tightest_limit_decides(container, own, groups, swap, free):
    container(own, groups, swap)
    memory.require_memory("This", free * UNIT)
    with pytest.raises(MemoryError, match=f"and {free / 10} GB is free"):
        memory.require_memory("This", free * UNIT + 1)


def test_a_full_container_refuses_what_the_machine_could_hold(container):
    container(V2, {"pod/box": v2(20, 21)})
    with pytest.raises(MemoryError, match=r"and 0\.0 GB is free"):
        lab.quantize(torch.ones(1).expand(10**4, 10**4), "mxfp8")
