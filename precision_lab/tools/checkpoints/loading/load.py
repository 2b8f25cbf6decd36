"""`load`, and the same view of a state dict."""

import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from .config import BlockArgument, BlockChooser, Config, read_config
from .entries import flatten
from .files import read_files, read_other_shards
from .folders import chosen_files
from .layouts import decoded
from .tensors import Tensors

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]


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
