"""safetensors and NumPy files, whose headers their own libraries parse."""

import io
import math
import weakref
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from precision_lab.core.common.display import dtype_name
from ..entries import Entries, LazyTensor, Skipped
from .span import Span

SAFETENSORS_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "BOOL": "bool"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    "F4": "float4_e2m1fn_x2",
}
MOST_OPEN_FILES = 16
CHUNK = 1 << 18  # bytes at a time, since a zip member cannot be read in place
# NumPy saves the types of ml_dtypes under descriptions that it cannot read back. These two are each one
# type's alone, and are read as the unsigned integer of their size.
EXTENSION_TYPES = {b"'<f1'": (b"'|u1'", torch.float8_e5m2), b"'<V2'": (b"'<u2'", torch.bfloat16)}


@lru_cache(MOST_OPEN_FILES)
def _opened(path: Path, version: object, backend: str = "pread") -> Any:
    """Returns an open file, since the library parses the whole header at each opening.

    "pread" copies the bytes, while a memory-mapped tensor would crash once its file is overwritten.
    """
    from safetensors import safe_open  # only this format needs it

    return safe_open(path, "pt", backend=backend)


def read_safetensors(path: Path) -> Entries:
    version = object()  # so that a file that is written again is opened again

    def read(name: str, is_fp4: bool) -> torch.Tensor:
        if is_fp4:  # on which "pread" fails in safetensors 0.8
            return _opened(path, version, "mmap").get_tensor(name).clone()
        return _opened(path, version).get_tensor(name)

    weakref.finalize(read, _opened.cache_clear)  # no file outlives its tensors
    file = _opened(path, version)
    entries, header = Entries(), file.metadata()
    for name in file.offset_keys():
        stored = file.get_slice(name)
        shape, code = tuple(stored.get_shape()), stored.get_dtype()
        if code == "F4":  # the header counts values, and torch counts pairs
            shape = (*shape[:-1], shape[-1] // 2)
        if code in SAFETENSORS_DTYPES:
            dtype = getattr(torch, SAFETENSORS_DTYPES[code])
            entries[name] = LazyTensor(shape, dtype, partial(read, name, code == "F4"), header=header)
        else:
            entries[name] = Skipped(f"packed {code} values")
    return entries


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
