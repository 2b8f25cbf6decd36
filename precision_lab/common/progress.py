"""A progress line for long work."""

import sys
import time

QUIET_SECONDS, WIDTH = 2.0, 30


class Progress:
    """Call it with (done, total). It shows in a notebook or a terminal, once the work has taken a while."""

    def __init__(self, label: str) -> None:
        self._label, self._next, self._shown = label, time.monotonic() + QUIET_SECONDS, 0
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self._stream = sys.stdout if in_notebook else sys.stderr if on_terminal else None

    def __call__(self, done: int, total: int | None = None) -> None:
        if done == total:
            self.clear()
        elif self._stream and time.monotonic() >= self._next:
            filled = WIDTH * done // (total or 1)
            count = f"{'█' * filled}{'·' * (WIDTH - filled)} {done}/{total}" if total else str(done)
            print(line := f"\r{self._label} {count}", end="", file=self._stream, flush=True)
            self._next, self._shown = time.monotonic() + 0.2, len(line)

    def clear(self) -> None:
        if self._shown:
            print(f"\r{' ' * self._shown}\r", end="", file=self._stream, flush=True)
        self._shown = 0
