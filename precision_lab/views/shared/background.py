"""Views that go on working after their cell has ended."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Self
from weakref import WeakValueDictionary

from IPython import get_ipython

from .view import View

SECONDS_PER_REDRAW = 0.5
WORK_PER_REDRAW = 10  # times as long as a redraw takes, so that a large figure leaves time for the work

_last_started: "WeakValueDictionary[Any, Any]" = WeakValueDictionary()


class BackgroundView(View):
    """A view whose work has a thread of its own, so that the controls are heard meanwhile."""

    def __init__(self) -> None:
        self._stop, self._thread = threading.Event(), threading.Thread()
        super().__init__()
        request = getattr(get_ipython(), "parent_header", None) or {}
        self.cell: str | None = request.get("metadata", {}).get("cellId")  # not every front end tells it

    def take_over_cell(self, topic: object = None) -> Self | None:
        """Returns the view on this topic that the cell started earlier, if it had to be stopped.

        Running a cell again removes its earlier view from the page, and that view's Stop button too.
        """
        key = type(self), self.cell, topic
        earlier, _last_started[key] = _last_started.get(key), self
        if earlier is None or not earlier.is_running:
            return None
        earlier.stop()
        return earlier

    def run(self, work: Callable[[], None]) -> None:
        """Starts the work, and returns at once."""

        def target() -> None:
            with self.showing_errors():
                work()
            self.show_running(False)

        self._stop.clear()
        self.show_running(True)
        self._thread = threading.Thread(target=target, daemon=True)
        self._thread.start()

    def show_running(self, is_running: bool) -> None:
        """Updates the buttons that start and stop the work."""

    def step_through(self, steps: Iterable[object]) -> None:
        """Takes the steps until they end or the view is stopped, and redraws now and then."""
        next_redraw = time.monotonic() + SECONDS_PER_REDRAW
        for _ in steps:
            if self._stop.is_set():
                return
            if (start := time.monotonic()) > next_redraw:
                self.refresh()
                next_redraw = start + max(SECONDS_PER_REDRAW, WORK_PER_REDRAW * (time.monotonic() - start))

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """Ends the work after the step that is under way."""
        self._stop.set()

    def wait(self) -> None:
        """Blocks until the work has ended."""
        if self.is_running:
            self._thread.join()

    def close(self) -> None:
        self._stop.set()
        super().close()
