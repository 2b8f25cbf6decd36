"""Tensors that are not read yet, and their names."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .pickles import Inert

# Left out of names, so that a whole pickled module reads like its state dict.
MODULE_FIELDS = ("_modules", "_parameters", "_buffers")
# Containers that refer to each other can give a tensor more names than any machine could list.
MOST_REPEATED_ITEMS = 500_000


class Encoding(NamedTuple):
    """The format and the size of a quantised weight, as the file stores it."""

    format: str
    element_bits: int
    bits_per_value: float  # with its scales and zero points
    is_transposed: bool = False  # whether its product sums over the last axis but one


class LazyTensor(NamedTuple):
    """A tensor that is not read yet. `shape` and `dtype` describe what `read()` will return."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    note: str = ""
    offset: int = 0  # the offset and the strides place a pickled tensor in its storage
    strides: tuple[int, ...] = ()
    encoding: Encoding | None = None
    is_part: bool = False  # whether it belongs to a quantised weight, as scales do
    header: Mapping[str, str] | None = None  # the metadata of its safetensors file

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Skipped:
    """An entry that cannot be given as a tensor. The reason completes the sentence "The tensor is ..."."""

    reason: str


Entries = dict[str, LazyTensor | Skipped]


class Unreadable(ValueError):
    """A file cannot be read. The message names the file and the cause."""


class Undecoded(Exception):
    """One tensor cannot be dequantised. The message completes "The tensor is"."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns an error from parsing into `Unreadable`, since damage can trip a parser anywhere."""
    try:
        yield
    except (Unreadable, PermissionError, FileNotFoundError, ImportError, MemoryError):
        raise
    except NotImplementedError as error:
        raise Unreadable(f"{what} may be intact, but is in a form that is not supported: {error}.") from error
    except RecursionError as error:
        raise Unreadable(f"{what} is nested too deeply to read. Save a flatter state dict.") from error
    except Exception as error:
        raise Unreadable(f"{what} is truncated or damaged ({type(error).__name__}: {error}).") from error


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
