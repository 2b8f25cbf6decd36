"""Following a log that is still being written."""

import os
from pathlib import Path
from typing import Any

from precision_lab.tools.watch.log import Log

TAIL_BYTES = 256  # the last bytes read are kept, to tell a file that grew from one that was replaced


def is_log(path: Any) -> bool:
    """Returns whether this is the path of a log, by its suffix or by how the file starts."""
    if not isinstance(path, str | os.PathLike):
        return False
    path = Path(path).expanduser()
    if path.suffix == ".jsonl":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(11) == b'{"version":'


class LogFollower:
    """A reader of a growing log, which no other thread shares. `log` is None until the file has a header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log: Log | None = None
        self._size, self._tail = 0, b""

    def read(self) -> bool:
        """Returns whether the file has changed, and reads what is new. A replaced file is read afresh."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            had_log = self.log is not None
            self.log, self._size, self._tail = None, 0, b""
            return had_log
        with file:
            file.seek(self._size - len(self._tail))
            is_same = file.read(len(self._tail)) == self._tail
            size = file.seek(0, os.SEEK_END)
            if is_same and size == self._size:
                return False
            file.seek(max(size - TAIL_BYTES, 0))
            self._size, self._tail = size, file.read(min(size, TAIL_BYTES))
        if self.log and is_same:
            self.log.refresh()
        else:
            self.log = None  # also if the new file is refused
            self.log = Log(self.path) if size else None
        return True
