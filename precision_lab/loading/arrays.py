"""safetensors and NumPy files, through their own libraries."""

import math
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from .entries import Entries, Entry, Skipped

SAFETENSORS_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "BOOL": "bool"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}


def read_safetensors(path: Path) -> Entries:
    from safetensors import safe_open  # only this format needs it

    # A mapped tensor would crash the process once its file is overwritten.
    opened = partial(safe_open, path, "pt", backend="pread")

    def read(name: str) -> torch.Tensor:
        with opened() as file:
            return file.get_tensor(name)

    def entry(name: str, shape: list[int], dtype: str) -> Entry | Skipped:
        if dtype not in SAFETENSORS_DTYPES:
            return Skipped(f"packed {dtype} values")
        return Entry(tuple(shape), getattr(torch, SAFETENSORS_DTYPES[dtype]), partial(read, name))

    with opened() as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: entry(name, part.get_shape(), part.get_dtype()) for name, part in slices.items()}


def _array(opened: Callable[[], IO[bytes]], size: int) -> Entry | Skipped:
    with opened() as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.kind not in "biufc" or not hasattr(torch, dtype.name):
            return Skipped(f"an array of {dtype}")
        if size < (needed := file.tell() + math.prod(shape) * dtype.itemsize):
            raise EOFError(f"needs {needed:,} bytes, and has {size:,}")

    def read() -> torch.Tensor:
        with opened() as file:
            return torch.from_numpy(npy.read_array(file).astype(np.dtype(dtype.name), copy=False))

    return Entry(shape, getattr(torch, dtype.name), read)


def read_npy(path: Path) -> Entry | Skipped:
    return _array(lambda: path.open("rb"), path.stat().st_size)


def read_npz(path: Path) -> Entries:
    def member(name: str) -> IO[bytes]:
        with zipfile.ZipFile(path) as archive:  # the file stays open until the member is closed
            return archive.open(name)

    with zipfile.ZipFile(path) as archive:
        sizes = {info.filename: info.file_size for info in archive.infolist()}
    return {name[:-4]: _array(partial(member, name), sizes[name]) for name in sizes if name.endswith(".npy")}
