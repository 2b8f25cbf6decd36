"""safetensors and NumPy files, whose headers their own libraries check."""

import io
import json
import math
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from ..common.display import dtype_name
from .entries import Entries, LazyTensor, Skipped
from .span import Span

SAFETENSORS_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "BOOL": "bool"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    "F4": "float4_e2m1fn_x2",
}
CHUNK = 1 << 18  # bytes at a time, since a zip member cannot be read in place
# NumPy saves the types of ml_dtypes under descriptions that it cannot read back. These two are each one
# type's alone, and are read as the unsigned integer of their size.
EXTENSION_TYPES = {b"'<f1'": (b"'|u1'", torch.float8_e5m2), b"'<V2'": (b"'<u2'", torch.bfloat16)}


def read_safetensors(path: Path) -> Entries:
    from safetensors import safe_open  # only this format needs it

    # The library checks the header, but parses it again at each opening, and does not tell the offsets.
    with safe_open(path, "pt", backend="pread") as file:
        names = file.offset_keys()
    whole = Span(path)
    length = int.from_bytes(whole.part(0, 8).readall(), "little")
    header = json.load(whole.part(8, length).stream())

    def entry(description: dict[str, Any]) -> LazyTensor | Skipped:
        if description["dtype"] not in SAFETENSORS_DTYPES:
            return Skipped(f"packed {description['dtype']} values")
        shape, dtype = tuple(description["shape"]), getattr(torch, SAFETENSORS_DTYPES[description["dtype"]])
        if description["dtype"] == "F4":  # the header counts values, and torch counts pairs
            shape = (*shape[:-1], shape[-1] // 2)
        start, end = description["data_offsets"]
        return LazyTensor(
            shape,
            dtype,
            lambda: whole.part(8 + length + start, end - start).values(dtype).view(shape),
            header=header.get("__metadata__"),
        )

    return {name: entry(header[name]) for name in names}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any], torch.dtype | None]:
    """Returns the shape, whether the order is Fortran's, the dtype to read, and any extension type meant."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    length = file.read(2 if is_version_1 else 4)
    text = file.read(int.from_bytes(length, "little"))
    extension_dtype = None
    for description, (readable, dtype) in EXTENSION_TYPES.items():
        if description in text:
            text, extension_dtype = text.replace(description, readable), dtype
    parse = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    return *parse(io.BytesIO(length + text)), extension_dtype


def _array(open_file: Callable[[], IO[bytes]], size: int) -> LazyTensor | Skipped:
    """Returns the array in a .npy file of `size` bytes."""
    with open_file() as file:
        shape, is_fortran, dtype, extension_dtype = _header(file)
        start = file.tell()
    if dtype == np.dtype("V1"):
        return Skipped(
            "an array of one-byte values whose type NumPy did not record, as with E4M3. "
            "Save it as safetensors, or as float32"
        )
    if dtype.kind not in "biufc" or not hasattr(torch, dtype.name):
        return Skipped(f"an array of {dtype}")
    needed = start + math.prod(shape) * dtype.itemsize
    if size < needed:
        raise EOFError(f"needs {needed:,} bytes, and has {size:,}")

    def read() -> torch.Tensor:
        data = np.empty(needed - start, np.uint8)
        with open_file() as file:
            file.read(start)
            for at in range(0, len(data), CHUNK):
                data[at : at + CHUNK] = np.frombuffer(file.read(min(CHUNK, len(data) - at)), np.uint8)
        array = data.view(dtype).reshape(shape, order="F" if is_fortran else "C")
        x = torch.from_numpy(array.astype(np.dtype(dtype.name), copy=False))
        return x.view(extension_dtype) if extension_dtype else x

    if extension_dtype:
        note = f"read as {dtype_name(extension_dtype)}, which is what ml_dtypes saves in this way"
        return LazyTensor(shape, extension_dtype, read, note)
    return LazyTensor(shape, getattr(torch, dtype.name), read)


def read_npy(path: Path) -> LazyTensor | Skipped:
    return _array(lambda: path.open("rb"), path.stat().st_size)


def read_npz(path: Path) -> Entries:
    archive = zipfile.ZipFile(Span(path).stream())  # keeps the directory, and no open file
    members = (info for info in archive.infolist() if info.filename.endswith(".npy"))
    return {
        info.filename.removesuffix(".npy"): _array(partial(archive.open, info), info.file_size)
        for info in members
    }
