"""Controls that open a file of tensors, by its path on the kernel's machine or by upload, and go back."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import ipywidgets as widgets

from precision_lab.core.common.display import number, percent
from precision_lab.core.common.errors import error_text
from precision_lab.tools.checkpoints.load import load
from ..shared.controls import Message, button, row
from ..shared.scripted import ScriptedBox
from ..watch.log_follower import is_log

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
    """A button that brings a file of any size from the browser's machine to the kernel's.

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


class Opener(widgets.VBox):
    """The row of controls that opens a file, and hands its contents to `show(tensors, path)`.

    `show` may refuse them by raising, and what was open then stays open. For a log, `tensors` is None. Each
    entry of `ways_back` is a button that returns to tensors which need no file, with None for the samples.
    """

    def __init__(
        self, show: Callable[[Any, str | None], None], path: str, ways_back: Mapping[str, Any]
    ) -> None:
        self._show = show
        hint = "The path of a checkpoint, a model's folder, .npy or a log"
        self.path = widgets.Text(path, placeholder=hint, continuous_update=False, layout={"width": "380px"})
        self.status = Message()
        self.upload = Upload(self._open_upload, self.status)
        self.back = {label: button(label, partial(self._go_back, x)) for label, x in ways_back.items()}
        self.path.observe(self.open_path, "value")
        controls = self.path, button("Open", self.open_path), self.upload, *self.back.values(), self.status
        super().__init__([row(*controls)])

    def open_path(self, _: Any = None) -> None:
        if path := self.path.value.strip().strip("\"'"):  # "Copy as path" adds quotes
            try:
                self._open(path)
                self.status.clear()
            except Exception as error:
                self.status.refuse(error_text(error))

    def _open(self, path: str) -> None:
        self.status.tell("Opening…")
        self._show(None if is_log(path) else load(path), path)

    def _open_upload(self, path: Path) -> None:
        self._open(str(path))
        self._name_what_is_open(str(path))
        self.status.tell("Kept until the kernel stops.")

    def _go_back(self, tensors: Any) -> None:
        self._show(tensors, None)
        self._name_what_is_open("")
        self.status.clear()

    def _name_what_is_open(self, path: str) -> None:
        self.path.unobserve(self.open_path, "value")
        self.path.value = path
        self.path.observe(self.open_path, "value")
