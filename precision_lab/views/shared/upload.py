"""A button that brings a file of any size from the browser's machine to the kernel's."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from precision_lab.core.common.display import number, percent
from precision_lab.core.common.errors import error_text
from .scripted import ScriptedBox
from .view import Message

PIECE_BYTES = 4 << 20


@cache
def _uploads() -> TemporaryDirectory[str]:
    """Returns the folder for uploads. It lasts as long as the kernel, so a view's code can find its file."""
    return TemporaryDirectory(prefix="precision-lab-")


@dataclass
class Transfer:
    upload: float  # the browser's tag for it
    path: Path
    size: int


class Upload(ScriptedBox):
    """The Upload button.

    It reports its progress in `status`, and then calls `arrived` with the whole file's path. `arrived` may
    refuse the file by raising.
    """

    def __init__(self, arrived: Callable[[Path], None], status: Message) -> None:
        super().__init__("upload.js")
        self._arrived, self._status = arrived, status
        self._transfer: Transfer | None = None
        self.on_msg(self._received)

    def _received(self, _: Any, message: dict[str, Any], buffers: Sequence[memoryview]) -> None:
        try:
            if "name" in message:
                self._begin(message["upload"], message["name"], message["size"])
            elif self._transfer and self._transfer.upload == message["upload"]:
                if "failure" in message or not any(piece.nbytes for piece in buffers):
                    raise ValueError(f"The browser could not read {self._transfer.path.name} to its end.")
                self._append(self._transfer, buffers[0])
        except Exception as error:
            self._discard()
            self._status.refuse(error_text(error))

    def _begin(self, upload: float, name: str, size: int) -> None:
        self._discard()
        if size > (free := shutil.disk_usage(_uploads().name).free):
            raise ValueError(
                f"{name} has {number(size / 1e6)} MB, and the kernel's disk has {number(free / 1e6)} MB free."
            )
        self._transfer = Transfer(upload, Path(mkdtemp(dir=_uploads().name), Path(name).name), size)
        self._append(self._transfer, b"")

    def _append(self, transfer: Transfer, piece: bytes | memoryview) -> None:
        with transfer.path.open("ab") as file:
            file.write(piece)
            done = file.tell()
        if done < transfer.size:
            self._status.tell(f"Uploading {transfer.path.name}: {percent(round(done / transfer.size, 2))}")
            self.send({"upload": transfer.upload, "start": done, "stop": done + PIECE_BYTES})
        else:
            self._arrived(transfer.path)
            self._transfer = None

    def _discard(self) -> None:
        if self._transfer and self._transfer.path.is_file():
            self._transfer.path.unlink()
        self._transfer = None
