"""Tensors that are not read yet, and the errors of reading them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Encoding(NamedTuple):
    """The format and the size of a quantised weight, as the file stores it."""

    format: str
    element_bits: int
    bits_per_value: float  # with its scales and zero points
    is_transposed: bool = False  # whether its product sums over the last axis but one


class LazyTensor(NamedTuple):
    """A tensor that is not read yet. `shape` and `dtype` describe what `read()` will return."""

    shape: Shape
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
