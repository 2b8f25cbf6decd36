"""Memory for results. Fresh pages, or a launch that writes zeros, can cost more than a kernel."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

HUGE_PAGE_BYTES = 1 << 22
KEPT_BUFFERS = 8
ZEROS_AT_ONCE = 256  # tensors, unless they would have more values than this:
MOST_ZEROS = 1 << 18


class Recycler:
    """The last few buffers that were lent out, each of which is lent again once it is free."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buffers: list[tuple[np.ndarray, weakref.ref[memoryview]]] = []  # each with its last view

    def take(self, size: int) -> memoryview:
        """Returns a view of at least `size` bytes. They are free again once nothing refers to the view."""
        with self._lock:
            for index, (buffer, lent_view) in enumerate(self._buffers):
                if lent_view() is None and size <= len(buffer) < 1.5 * size:
                    del self._buffers[index]
                    break
            else:
                buffer = np.empty(size, np.uint8)
            view = buffer.data
            self._buffers = [*self._buffers, (buffer, weakref.ref(view))][-KEPT_BUFFERS:]
            return view


_shared: weakref.WeakValueDictionary[str, Recycler] = weakref.WeakValueDictionary()


def keep_recycling() -> Recycler:
    """Returns the shared recycler.

    Buffers are recycled for as long as a caller holds it, and released after.
    """
    return _shared.setdefault("recycler", Recycler())


def _recyclable(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    # NumPy asks for huge pages and torch does not. Faulting in small pages takes longer than the kernels.
    count, recycler = math.prod(shape), _shared.get("recycler")
    size = count * dtype.itemsize + 64
    memory = recycler.take(size) if recycler else np.empty(size, np.uint8).data
    to_cache_line = -np.asarray(memory).ctypes.data % 64
    aligned = torch.frombuffer(memory, dtype=dtype, count=count, offset=to_cache_line)
    return aligned.as_strided(shape, strides).detach()


def allocator(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], torch.Tensor]:
    """Returns a function that gives uninitialised dense tensors, as `empty_like` does."""
    if device.type == "cpu" and math.prod(shape) * dtype.itemsize >= HUGE_PAGE_BYTES:
        return partial(_recyclable, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def empty_like(x: torch.Tensor, dtype: torch.dtype, recycled_from: int = HUGE_PAGE_BYTES) -> torch.Tensor:
    """Returns uninitialised memory with the shape and strides of a dense tensor.

    On the CPU, a result of at least `recycled_from` bytes comes from NumPy, and may be recycled.
    """
    if x.numel() * dtype.itemsize < recycled_from or not x.is_cpu:
        return torch.empty_like(x, dtype=dtype)
    return _recyclable(x.shape, x.stride(), dtype)


def copy_of(x: torch.Tensor) -> torch.Tensor:
    dense = x.is_contiguous() or x.mT.is_contiguous()
    return empty_like(x, x.dtype).copy_(x) if dense and x.nbytes >= HUGE_PAGE_BYTES else x.clone()


class Zeros:
    """Hands out small tensors of zeros for kernels to add to, made many at a time. Threads may share it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._spare: dict[tuple[torch.device, int, int], Iterator[torch.Tensor]] = {}

    def take(self, device: torch.device, rows: int, columns: int) -> torch.Tensor:
        key = device, rows, columns
        if key in self._spare:
            for zeros in self._spare[key]:
                return zeros
        count = min(max(MOST_ZEROS // (rows * columns), 1), ZEROS_AT_ONCE)
        with torch.inference_mode(False):  # they may outlast it
            first, *others = torch.zeros(count, rows, columns, dtype=self._dtype, device=device).unbind()
        self._spare[key] = iter(others)
        return first
