"""Controls that open a file of tensors: by its path on the kernel's machine, or by upload."""

from collections.abc import Callable
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ipywidgets as widgets

from ..loading import Tensors, load
from .view import row


class Opener(widgets.VBox):
    """`show(tensors, path)` may refuse them by raising. What was open then stays open."""

    def __init__(self, show: Callable[[Tensors, str], None], path: str) -> None:
        self._show = show
        self._upload_folder: TemporaryDirectory[str] | None = None
        hint = "The path of a checkpoint, a model's folder, or .npy"
        self.path = widgets.Text(path, placeholder=hint, continuous_update=False, layout={"width": "420px"})
        button = widgets.Button(description="Open", layout={"width": "auto"})
        # Jupyter's server drops a larger message.
        self.upload = widgets.FileUpload(description="Upload, to 10 MB", layout={"width": "auto"})
        self.status = widgets.HTML()
        self.path.observe(lambda _: self.open_path(), "value")
        self.upload.observe(self._uploaded, "value")
        button.on_click(lambda _: self.open_path())
        super().__init__([row(self.path, button, self.upload, self.status)])

    def open_path(self) -> None:
        if path := self.path.value.strip().strip("\"'"):  # "Copy as path" adds quotes
            self._try(lambda: self._show(load(path), path))

    def _uploaded(self, _: Any) -> None:
        def keep_and_show() -> None:
            file, folder = self.upload.value[0], TemporaryDirectory()
            path = Path(folder.name, Path(file.name).name)
            path.write_bytes(file.content)
            self._show(load(path), path.name)
            self._upload_folder = folder  # tensors are read on demand, so it lasts until the next upload

        if self.upload.value:
            self._try(keep_and_show)
            self.upload.value = ()

    def _try(self, action: Callable[[], None]) -> None:
        self.status.value = "Opening…"
        try:
            action()
            self.status.value = ""
        except Exception as error:
            self.status.value = f'<div class="plab-error" role="alert">{escape(str(error))}</div>'
