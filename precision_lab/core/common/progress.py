"""A progress bar for long work."""

import sys
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import Any, TextIO

from tqdm import tqdm

QUIET_SECONDS = 2.0
WITH_TOTAL, WITHOUT_TOTAL = "{desc} |{bar:30}| {n}/{total}, {remaining} left", "{desc} {n}"


class _Bar(tqdm):
    """tqdm's text bar. Its widget would show as an error once it is closed and the notebook is reloaded."""

    monitor_interval = 0  # the monitor is a thread that outlives the bar


_Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method


def _watched_stream() -> TextIO | None:
    """Returns the stream that a person is looking at, or None outside a notebook and a terminal."""
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return sys.stdout  # a notebook paints stderr red
    return sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None


class Progress:
    """A progress bar, which is updated by calling it with (done, total).

    It shows only in a notebook or a terminal, and only once the work has taken `QUIET_SECONDS`.
    """

    def __init__(self, label: str) -> None:
        self._label, self._quiet_until = label, time.monotonic() + QUIET_SECONDS
        self._stream = _watched_stream()
        self._bar: Any = None

    def __call__(self, done: int, total: int | None = None) -> None:
        if done == total:
            self.clear()
        elif self._bar is not None:
            self._bar.total = total or self._bar.total
            self._bar.update(done - self._bar.n)
        elif self._stream and time.monotonic() >= self._quiet_until:
            self._bar = _Bar(
                desc=self._label,
                initial=done,
                total=total,
                bar_format=WITH_TOTAL if total else WITHOUT_TOTAL,
                file=self._stream,
                leave=False,
                miniters=1,
                position=0,  # nested bars share a line, since a notebook cannot move the cursor up
            )

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def counting(total: int, report: Callable[[int, int], object]) -> Callable[[], object]:
    """Returns a function that reports one more piece of work as done."""
    done = count(1)
    return lambda: report(next(done), total)
