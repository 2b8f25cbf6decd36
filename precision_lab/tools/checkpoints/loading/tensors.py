"""The lazy mapping that `load` returns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import torch

from precision_lab.core.common.display import Displayed, counted, dtype_name
from precision_lab.core.common.memory import require_memory
from .entries import Entries, LazyTensor, Skipped

MOST_ROWS_SHOWN = 20


class LeftOut(KeyError, ValueError):
    """The error from looking up a tensor that was skipped. The message gives the reason."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes


class Tensors(Displayed, Mapping[str, torch.Tensor]):
    """A mapping from names to tensors. Each look-up reads the file again, and nothing is kept.

    `shapes`, `dtypes` and `notes` describe what a look-up gives. `skipped` says what is left out, and why.
    `encodings` says how each dequantised weight is stored, and `parts` names their scales and zero points.
    """

    def __init__(self, entries: Entries, source: str, unread: Sequence[str] = ()) -> None:
        self._entries = {name: entry for name, entry in entries.items() if isinstance(entry, LazyTensor)}
        self.unread_files = list(unread)
        self.encodings = {name: entry.encoding for name, entry in self._entries.items() if entry.encoding}
        self.parts = {name for name, entry in self._entries.items() if entry.is_part}
        self.source = source
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.dtypes = {name: entry.dtype for name, entry in self._entries.items()}
        self.notes = {name: entry.note for name, entry in self._entries.items() if entry.note}
        self.skipped = {name: entry.reason for name, entry in entries.items() if isinstance(entry, Skipped)}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self.skipped:
            raise LeftOut(f"{name} is {self.skipped[name]}.")
        entry = self._entries[name]
        require_memory(f"Reading {name}", entry.size)
        return entry.read()

    def __contains__(self, name: object) -> bool:
        return name in self._entries  # Mapping's own would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _title(self) -> str:
        values = sum(map(math.prod, self.shapes.values()))
        return f"{self.source}: {counted(len(self), 'tensor')}, {counted(values, 'value')}"

    def _rows(self) -> Iterator[tuple[str, str, str, str]]:
        for name, entry in islice(self._entries.items(), MOST_ROWS_SHOWN):
            shape = "×".join(map(str, entry.shape)) or "scalar"
            yield name, shape, dtype_name(entry.dtype), entry.note
        if len(self) > MOST_ROWS_SHOWN:
            yield f"and {len(self) - MOST_ROWS_SHOWN:,} more", "", "", ""
        for name, reason in islice(self.skipped.items(), MOST_ROWS_SHOWN):
            yield name, "", "", f"skipped: {reason}"

    def _footnotes(self) -> Iterator[str]:
        if len(self.skipped) > MOST_ROWS_SHOWN:
            yield f"{len(self.skipped) - MOST_ROWS_SHOWN:,} more are skipped."
        if self.unread_files:
            names = ", ".join(self.unread_files[:MOST_ROWS_SHOWN])
            yield f"The folder has {counted(len(self.unread_files), 'other file')} to load by name: {names}"
