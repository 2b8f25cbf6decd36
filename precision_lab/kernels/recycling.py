"""Reuses large CPU buffers. Fresh pages can cost more than the kernel that fills them."""

import threading
import weakref

import numpy as np

KEPT_BUFFERS = 8


class Recycler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._buffers: list[tuple[np.ndarray, weakref.ref[memoryview]]] = []  # with who was last lent each

    def take(self, size: int) -> memoryview:
        """At least `size` bytes. They are free again once nothing refers to the view."""
        with self._lock:
            free = (
                i
                for i, (b, lent) in enumerate(self._buffers)
                if lent() is None and size <= len(b) < 1.5 * size
            )
            index = next(free, None)
            buffer = np.empty(size, np.uint8) if index is None else self._buffers.pop(index)[0]
            view = buffer.data
            self._buffers = [*self._buffers, (buffer, weakref.ref(view))][-KEPT_BUFFERS:]
            return view


_shared: weakref.WeakValueDictionary[str, Recycler] = weakref.WeakValueDictionary()


def keep_recycling() -> Recycler:
    """Buffers are recycled for as long as the caller holds the result, and released after."""
    return _shared.setdefault("recycler", Recycler())


def allocate(size: int) -> memoryview:
    recycler = _shared.get("recycler")
    return recycler.take(size) if recycler else np.empty(size, np.uint8).data
