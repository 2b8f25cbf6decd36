"""A folder from `torch.distributed.checkpoint`: a pickled index, and a `torch.save` of each chunk."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..entries import LazyTensor, Shape, Skipped, Unreadable, reading
from .folders import require_shard
from .pickles import Inert
from .span import Span
from .torch_file import read_pickled

DIFFERS = "differs between ranks. Load one rank's index, such as __0.metadata"


class Chunk(NamedTuple):
    """The part of a tensor that one rank saved."""

    path: Path
    span: Span


Copies = dict[Shape, list[Chunk]]  # by their offsets in the whole tensor, where several ranks may save one


def _parse(chunk: Chunk) -> Any:
    with reading(chunk.path):
        return read_pickled(chunk.span)


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().contiguous().view(torch.uint8)


def _agreed(name: str, copies: list[Chunk]) -> torch.Tensor:
    """Returns the values that every copy holds. Ranks that save on their own may each hold other values."""
    x: torch.Tensor = _parse(copies[0]).read()
    if not all(torch.equal(_bytes_of(x), _bytes_of(_parse(other).read())) for other in copies[1:]):
        raise Unreadable(f"{name} {DIFFERS}.")
    return x


def _assembled(name: str, shape: Shape, chunks: Copies, stored: int) -> LazyTensor | Skipped:
    """Returns the whole tensor that the chunks make up. `stored` is the number of values that they hold."""
    if stored < math.prod(shape):
        return Skipped(f"incomplete: the files hold {stored:,} of its {math.prod(shape):,} values")
    copies = next(iter(chunks.values()), [])
    first = _parse(copies[0]) if copies and copies[0].span.stream().read(2) == b"PK" else None
    if not isinstance(first, LazyTensor):
        return Skipped("not stored as dense chunks in torch.save's format")
    if first.shape == shape:
        return first._replace(read=partial(_agreed, name, copies)) if copies[1:] else first

    def read() -> torch.Tensor:
        whole = torch.zeros(shape, dtype=first.dtype)
        for offsets, copies in chunks.items():
            x = _agreed(name, copies)
            whole[tuple(slice(at, at + n) for at, n in zip(offsets, x.shape, strict=True))] = x
        return whole

    return LazyTensor(shape, first.dtype, read, first.note)


def _size(pickled: Inert | None) -> Shape:
    return tuple(pickled.args[0]) if pickled else ()


def read_distributed(indices: list[Path]) -> dict[str, Any]:
    """Returns the checkpoint's tensors and other objects by name, given its index or its ranks' indices."""
    chunks: dict[str, Copies] = defaultdict(lambda: defaultdict(list))
    # Each chunk's offsets and sizes. Ranks that save on their own may give one name several shapes.
    places: dict[tuple[str, Shape], set[tuple[Shape, Shape]]] = defaultdict(set)
    shapes: dict[str, Shape] = {}
    for metadata in indices:
        with reading(metadata):
            index = read_pickled(Span(metadata)).state
        for name, description in index["state_dict_metadata"].items():
            if description.name.endswith("TensorStorageMetadata"):
                shapes[name] = _size(description.state["size"])
                for chunk in (each.state for each in description.state["chunks"]):
                    places[name, shapes[name]].add((_size(chunk["offsets"]), _size(chunk["sizes"])))
        for item, location in index["storage_data"].items():
            path = require_shard(metadata.parent / location.state["relative_path"])
            if transforms := location.state.get("transform_descriptors"):
                raise Unreadable(f"{path} was written through {transforms}. Save it without extensions.")
            with reading(path):
                span = Span(path).part(location.state["offset"], location.state["length"])
            chunks[item.state["fqn"]][_size(item.state.get("offset"))].append(Chunk(path, span))
    stored = {name: sum(math.prod(sizes) for _, sizes in places[name, shapes[name]]) for name in shapes}
    if indices[1:] and any(stored[name] > math.prod(shapes[name]) for name in shapes):
        raise Unreadable(
            f"The ranks' chunks in {indices[0].parent} overlap, as when a save with more ranks has left its "
            "files there. Remove the files of the ranks that the last save did not have."
        )
    tree = {name: _assembled(name, shapes[name], chunks[name], stored[name]) for name in shapes}
    for name in (name for name in chunks if name not in shapes):  # pickled objects, such as an _extra_state
        first, *others = chunks[name][()]
        is_agreed = all(other.span.stream().read() == first.span.stream().read() for other in others)
        tree[name] = _parse(first) if is_agreed else Skipped(f"an object that {DIFFERS}")
    return tree
