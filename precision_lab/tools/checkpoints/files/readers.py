"""From a path to its entries: which reader each file needs, and the name that each tensor gets."""

import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..entries import Entries, LazyTensor, Skipped, Unreadable, reading
from .arrays import read_npy, read_npz, read_safetensors
from .distributed import read_distributed
from .folders import RANK_METADATA, RANK_SHARD, other_shards, require_shard, weight_map
from .pickles import Inert
from .span import Span
from .torch_file import is_archived_pickle, read_pickled

# Left out of names, so that a whole pickled module reads like its state dict.
MODULE_FIELDS = ("_modules", "_parameters", "_buffers")
# Containers that refer to each other can give a tensor more names than any machine could list.
MOST_REPEATED_ITEMS = 500_000


def _from_bytes(data: bytes) -> LazyTensor:
    return LazyTensor((len(data),), torch.uint8, lambda: torch.tensor(np.frombuffer(data, np.uint8)))


def _children(node: Inert | Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> list[tuple[str | None, Any]]:
    """Returns a container's items, each after the part that it adds to a name, or None if it adds none."""
    if isinstance(node, Inert):
        # An object with __slots__, such as a DTensor, has two dicts of attributes.
        has_slots = isinstance(node.state, list) and [type(part) for part in node.state[1:]] == [dict]
        states = node.state if has_slots else [node.state]
        return [(None, part) for part in (node.args, *states, node.items)]
    items = node.items() if isinstance(node, Mapping) else enumerate(node)
    return [(None if key in MODULE_FIELDS else str(key), child) for key, child in items]


def flatten(tree: Any, bare_name: str = "tensor") -> Entries:
    """Returns every tensor of the tree under each of its dotted paths.

    A name that is taken gets "#2", "#3" and so on. A tensor that is in no container is named `bare_name`.
    """
    entries: Entries = {}
    taken: Counter[str] = Counter()
    first_paths: dict[int, tuple[Any, tuple[str, ...]]] = {}  # holding a container keeps its id its own
    passed_over: set[int] = set()  # the containers that the walk is inside of, and those with no tensor
    repeated_items = 0

    def add(path: tuple[str, ...], entry: LazyTensor | Skipped) -> None:
        name = wanted = ".".join(path) or bare_name
        while name in entries:
            taken[wanted] += 1
            name = f"{wanted}#{taken[wanted] + 1}"
        entries[name] = entry

    def enter(node: Any, path: tuple[str, ...], note: str) -> None:
        nonlocal repeated_items
        is_repeat, count_before = id(node) in first_paths, len(entries)
        _, first_path = first_paths.setdefault(id(node), (node, path))
        if is_repeat and repeated_items > MOST_REPEATED_ITEMS:
            add(path, Skipped(f"one name too many for {'.'.join(first_path)}, where its tensors are"))
            return
        if isinstance(node, Inert) and node.name.endswith(("Tensor", "_in_reduce_ex")):
            note = f"one part of a {node.name}, as stored"
        children = _children(node)
        if is_repeat:
            repeated_items += len(children)
        passed_over.add(id(node))
        for key, child in children:
            walk(child, path if key is None else (*path, key), note)
        if is_repeat or len(entries) > count_before:
            passed_over.remove(id(node))

    def walk(node: Any, path: tuple[str, ...], note: str) -> None:
        if isinstance(node, torch.Tensor):
            node = LazyTensor(tuple(node.shape), node.dtype, node.detach)
        elif isinstance(node, io.BytesIO):
            node = _from_bytes(node.getvalue())
        elif isinstance(node, Inert) and node.name == "_io.BytesIO":
            node = _from_bytes(node.state[0])
        if isinstance(node, LazyTensor) and note and not node.note:
            node = node._replace(note=note)
        if isinstance(node, LazyTensor | Skipped):
            add(path, node)
        elif isinstance(node, Inert | Mapping | list | tuple) and id(node) not in passed_over:
            enter(node, path, note)

    walk(tree, (), "")
    return entries


def read_files(paths: list[Path]) -> Entries:
    """Returns the entries of all the files. If any names overlap, each gets its file's name as a prefix."""
    if len(paths) == 1 or re.fullmatch(RANK_METADATA, paths[0].name):
        return _read_file(*paths)
    files = {path.name: _read_file(path) for path in paths}
    merged = {name: entry for entries in files.values() for name, entry in entries.items()}
    return merged if len(merged) == sum(map(len, files.values())) else flatten(files)


def _require_whole_tensors(index: Path, tensors: list[LazyTensor]) -> None:
    """Raises `Unreadable` if the ranks of a HuggingFaceStorageWriter wrote their pieces over each other."""
    if any("DCP_SHARDING_INFO" in (entry.header or {}) for entry in tensors):
        saved = json.loads(index.read_bytes()).get("metadata", {}).get("total_size", 0)
        if sum(entry.size for entry in tensors) < saved:
            raise Unreadable(
                f"The shards hold less than the {saved:,} bytes that {index} records, as when several ranks "
                "write to one file. Save with save_distributed=True and enable_consolidation=True."
            )


def _read_shards(path: Path) -> Entries:
    """Returns the entries of the shards that an index file lists."""
    shard_of = weight_map(path)
    shards = {
        shard: _read_file(require_shard(path.parent / shard)) for shard in dict.fromkeys(shard_of.values())
    }
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise Unreadable(f"{name} is missing from the shard {shard}, where {path} places it.")
    everything = {name: entry for entries in shards.values() for name, entry in entries.items()}
    _require_whole_tensors(path, [entry for entry in everything.values() if isinstance(entry, LazyTensor)])
    return everything | {name: shards[shard][name] for name, shard in shard_of.items()}


def _parse(path: Path, *other_ranks: Path) -> Any:
    """Returns the file's contents, with lazy tensors in them.

    The reader is chosen mostly by the first bytes, because suffixes such as .bin and .ckpt say little.
    """
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if path.suffix == ".distcp":
        raise Unreadable(f"{path} is one rank's part of a distributed checkpoint. Pass its folder.")
    if re.fullmatch(RANK_SHARD, path.name):
        raise Unreadable(
            f"{path} holds one rank's pieces of tensors, and no file records the tensors' whole shapes or "
            "the number of ranks. Save with enable_consolidation=True, or join the files in a new folder "
            "with torch's consolidate_safetensors_files."
        )
    if path.name.endswith(".metadata"):
        return read_distributed([path, *other_ranks])
    if path.suffix.lower() == ".json":
        return _read_shards(path)
    if head.startswith(b"\x93NUMPY"):
        return read_npy(path)
    if head[8:9] == b"{" and head[7] == 0:  # a length in eight bytes, and then JSON
        return read_safetensors(path)
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if not any(map(is_archived_pickle, archive.namelist())):
                return read_npz(path)
    if len(head) < 9:
        raise EOFError(f"it has {len(head)} bytes")
    if not head.startswith((b"PK", b"\x80")):
        raise Unreadable(f"{path} is not a safetensors, torch or NumPy file: it starts with {head[:24]!r}.")
    return read_pickled(Span(path))


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _read_unchanged(path: Path, stamp: tuple[int, int], entry: LazyTensor) -> torch.Tensor:
    if _size_and_time(path) != stamp:
        raise Unreadable(f"{path} has changed since it was opened. Load it again.")
    with reading(path):
        return entry.read()


def _read_file(path: Path, *other_ranks: Path) -> Entries:
    stamp = _size_and_time(path)
    with reading(path):
        entries = flatten(_parse(path, *other_ranks), path.stem)
    for name, entry in entries.items():
        if isinstance(entry, LazyTensor):
            entries[name] = entry._replace(read=partial(_read_unchanged, path, stamp, entry))
    return entries


def read_other_shards(path: Path) -> tuple[Entries, str]:
    """Returns the entries of the shards that belong with a file, and the name of one that cannot be read."""
    entries, missing = Entries(), ""
    for shard in other_shards(path):
        try:
            entries |= _read_file(shard)
        except (OSError, Unreadable):
            missing = shard.name
    return entries, missing
