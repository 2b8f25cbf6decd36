"""A range of bytes, in a file or in memory."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import torch


class Span(io.RawIOBase):
    """A range of bytes that reads like a file of its own, and keeps nothing open or mapped between reads."""

    def __init__(self, source: Path | bytes, start: int = 0, size: int | None = None) -> None:
        whole = source.stat().st_size if isinstance(source, Path) else len(source)
        self.source, self.start = source, start
        self.size = whole if size is None else size
        self.position = 0

    def part(self, offset: int, size: int) -> "Span":
        """Returns a range within this one. Raises `EOFError` if it does not fit."""
        if not 0 <= offset <= offset + size <= self.size:
            raise EOFError(f"needs bytes {offset:,} to {offset + size:,}, and has {self.size:,}")
        return Span(self.source, self.start + offset, size)

    def stream(self) -> BinaryIO:
        """Returns a buffered reader, which suits many small reads."""
        if isinstance(self.source, Path):
            return io.BufferedReader(self.part(0, self.size))
        return io.BytesIO(self.source[self.start : self.start + self.size])

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        """Returns a copy of all the bytes, as a flat tensor of this dtype.

        A memory-mapped tensor would crash the process once its file is overwritten.
        """
        data = torch.empty(self.size, dtype=torch.uint8)
        self.part(0, self.size).readinto(data.numpy())
        return data.view(dtype)

    def _open_source(self) -> io.BufferedIOBase:
        return self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source)

    def readinto(self, buffer: Any) -> int:
        with self._open_source() as file:
            file.seek(self.start + self.position)
            count = file.readinto(memoryview(buffer)[: max(self.size - self.position, 0)])
        self.position += count
        return count

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        self.position = max(origins[whence] + offset, 0)
        return self.position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
