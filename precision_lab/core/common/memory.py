"""Refusing work that cannot fit. Linux would promise the memory, and kill the process on using it."""

import math
import re
from pathlib import Path

import psutil
import torch

ALWAYS_FITS = 1 << 28  # bytes. Below this nothing is checked, since checking costs more than a small op.
OWN_GROUPS, ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:  # another system, or a file of the other cgroup version
        return ""


def _cgroups() -> list[Path]:
    """Returns the folders of this process's memory cgroups, of either version, and of their parents.

    A container may see only the top folder.
    """
    memberships = re.findall(
        r"^\d+:(|[^:\n]*\bmemory\b[^:\n]*):/(.*)$", _read_or_empty(OWN_GROUPS), re.MULTILINE
    )
    folders = []
    for mount, path in memberships:
        folders += [ALL_GROUPS / mount / group for group in (Path(path), *Path(path).parents)]
    return folders


def _bytes_below_limit(group: Path, limit: str, usage: str) -> float:
    most, used = _read_or_empty(group / f"memory.{limit}"), _read_or_empty(group / f"memory.{usage}")
    return int(most) - int(used or 0) if most.isdigit() else math.inf


def _page_cache_bytes(group: Path) -> int:
    """Returns the size of the group's page cache, which counts as used but can be dropped for room.

    In cgroup version 1, the entries that begin with "total_" include the group's children.
    """
    stat = dict(re.findall(r"(\w+) (\d+)", _read_or_empty(group / "memory.stat")))
    return sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))


def _free_bytes() -> float:
    """Returns the free memory plus the free swap, within the machine's size and every container's limits."""
    memory, swap = psutil.virtual_memory().available, psutil.swap_memory().free
    memory_and_swap = math.inf  # cgroup version 1 limits the sum of the two
    for group in _cgroups():
        cache = _page_cache_bytes(group)
        room_v2 = _bytes_below_limit(group, "max", "current")
        room_v1 = _bytes_below_limit(group, "limit_in_bytes", "usage_in_bytes")
        memory = min(memory, room_v2 + cache, room_v1 + cache)
        swap = min(swap, max(_bytes_below_limit(group, "swap.max", "swap.current"), 0))
        room_with_swap = _bytes_below_limit(group, "memsw.limit_in_bytes", "memsw.usage_in_bytes")
        memory_and_swap = min(memory_and_swap, room_with_swap + cache)
    return max(min(memory + swap, memory_and_swap), 0)


def require_memory(what: str, size: int, device: torch.device | None = None) -> None:
    """Raises `MemoryError` if `size` bytes would not fit in the CPU's memory.

    Other devices are not checked, since CUDA refuses at once by itself.
    """
    is_checked = size > ALWAYS_FITS and (device is None or device.type == "cpu")
    if is_checked and size > (free := _free_bytes()):
        raise MemoryError(f"{what} needs about {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free.")
