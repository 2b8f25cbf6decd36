"""`load`, and the lazy mapping of tensors that it returns."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from precision_lab.core.common.display import Displayed, counted, dtype_name
from precision_lab.core.common.memory import require_memory
from .entries import Entries, LazyTensor, Skipped
from .files.folders import chosen_files
from .files.readers import flatten, read_files, read_other_shards
from .quantized.chooser import BlockArgument, BlockChooser
from .quantized.config import Config, read_config
from .quantized.layouts import decoded

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]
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


def load(path: str | os.PathLike[str], block: BlockArgument = None, dequantize: bool = True) -> Tensors:
    """Returns the tensors of a file or a folder, on the CPU, with quantised weights dequantised to float32.

    It reads safetensors, `torch.save` files, distributed checkpoints, Hugging Face folders, .npy and .npz.
    A weight whose block neither the config nor the shapes settle is skipped, and looking it up raises an
    error. `block` settles it: (rows, columns), or a mapping from names with wildcards to such blocks.
    With `dequantize=False`, every tensor is given as it is stored.
    """
    if block is not None and not dequantize:
        raise ValueError("block has no effect with dequantize=False. Leave out one of them.")
    source, full_path = os.fspath(path), Path(path).expanduser().absolute()
    is_folder = full_path.is_dir()
    files, unread = chosen_files(full_path) if is_folder else ([full_path], [])
    entries = read_files(files)
    if dequantize:
        config = read_config(full_path if is_folder else full_path.parent)
        other_shards, config.missing_shard = ({}, "") if is_folder else read_other_shards(full_path)
        entries = decoded(entries, BlockChooser(config, block), other_shards)
    tensors = Tensors(entries, source, unread)
    if not tensors:
        reasons = "".join(f" {name} is {reason}." for name, reason in islice(tensors.skipped.items(), 3))
        raise ValueError(f"{tensors.source} holds no tensor that can be read.{reasons}")
    return tensors


def as_tensors(checkpoint: Checkpoint, label: str) -> Tensors:
    """Returns a path or a state dict as `load` would give it. `label` names a state dict in reports."""
    if isinstance(checkpoint, str | os.PathLike):
        return load(checkpoint)
    if isinstance(checkpoint, Tensors):
        return checkpoint
    if not isinstance(checkpoint, Mapping):
        kind = type(checkpoint).__name__
        raise TypeError(f"A checkpoint is a path or a state dict, such as model.state_dict(), not {kind}.")
    if any(isinstance(x, torch.Tensor) and x.is_meta for x in checkpoint.values()):
        raise ValueError("The state dict is on the meta device, so it holds no values to check.")
    entries = decoded(flatten(checkpoint), BlockChooser(Config(), None), {})
    tensors = Tensors(entries, label)
    if not tensors:
        raise ValueError("The state dict holds no tensor.")
    return tensors
