"""Controls that open a file of tensors, by its path on the kernel's machine or by upload, and go back."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from precision_lab.core.common.errors import error_text
from precision_lab.tools.checkpoints.load import load
from ..shared.controls import button, row
from ..shared.upload import Upload
from ..shared.view import Message
from ..watch.log_follower import is_log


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
            self.status.tell("Opening…")
            try:
                self._show(None if is_log(path) else load(path), path)
                self.status.clear()
            except Exception as error:
                self.status.refuse(error_text(error))

    def _open_upload(self, path: Path) -> None:
        self.status.tell("Opening…")
        self._show(None if is_log(path) else load(path), str(path))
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
