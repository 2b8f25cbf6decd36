"""Reuses large CPU buffers. Fresh pages can cost more than the kernel that fills them."""

import threading
import weakref

import numpy as np

KEPT_BUFFERS = 8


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


def allocate(size: int) -> memoryview:
    recycler = _shared.get("recycler")
    return recycler.take(size) if recycler else np.empty(size, np.uint8).data
