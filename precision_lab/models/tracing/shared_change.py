"""A change to the whole process, which stays in place for as long as anything needs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


class SharedChange:
    """A change that `make(undo)` makes for its first user, and that is undone when the last one leaves."""

    def __init__(self, make: Callable[[ExitStack], None]) -> None:
        self._make = make
        self._users = 0
        self._undo, self._lock = ExitStack(), threading.RLock()

    @property
    def is_held(self) -> bool:
        return self._users > 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                with ExitStack() as undo:
                    self._make(undo)
                    self._undo = undo.pop_all()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()
